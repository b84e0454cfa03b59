//! Reductions across threads: shuffles as far as the subgroup reaches, shared memory beyond.
//!
//! The whole block must call them together. They work for any subgroup size, and always join in the same order.

use tilewright_graph::DType;

use super::{Builder, Val};

impl Builder {
    /// Joins a tuple of values over each *team*, a run of `team` threads, and gives every thread its team's result.
    /// `team` is a power of two or the whole block. `join` is commutative.
    pub fn all_reduce<'k, const N: usize>(
        &'k self,
        team: u32,
        mut values: [Val<'k>; N],
        join: impl Fn([Val<'k>; N], [Val<'k>; N]) -> [Val<'k>; N],
    ) -> [Val<'k>; N] {
        let reach = team.min(self.capabilities.subgroup);
        for bit in 0..reach.ilog2() {
            values = join(values, values.map(|value| value.shuffle(1 << bit)));
        }
        if reach == team {
            return values;
        }
        let (thread, parts) = (self.thread(), team / reach);
        let tables = values.map(|value| self.shared(value.dtype(), self.threads() / reach));
        for (table, value) in tables.iter().zip(values) {
            table.store(thread / reach, &[value], Some((thread % reach).equals(0)));
        }
        self.barrier();
        let first = if team == self.threads() { self.uint(0) } else { thread / team * parts };
        let joined = self.fold(parts, |part| tables.map(|table| table.get(first + part)), join);
        self.guard_reuse();
        joined
    }

    /// Sums each of several floats over the block; their count is a power of two, at most the block's size. Thread
    /// `i` gets the sums of `values[i * group..][..group]`, while there are any.
    ///
    /// Each shuffle round also halves the values that a thread carries, so `n` sums cost about `n` shuffles in all.
    /// The exchange ends when the returned function is called; other work can go in between.
    pub fn sum_each<'k>(&'k self, mut values: Vec<Val<'k>>, group: u32) -> impl FnOnce() -> Vec<Val<'k>> {
        let (thread, count, subgroup) = (self.thread(), values.len() as u32, self.capabilities.subgroup);
        // Which of the sums `values[0]` belongs to, and whether no other thread holds the same.
        let (mut first, mut writes) = (self.uint(0), self.constant(DType::Bool, 1));
        for mask in (0..subgroup.ilog2()).map(|bit| 1 << bit) {
            let lower = (thread & mask).equals(0);
            if let [value] = &mut values[..] {
                (*value, writes) = (*value + value.shuffle(mask), writes & lower);
                continue;
            }
            let (low, high) = values.split_at(values.len() / 2);
            first = first + lower.select(0, low.len() as u32);
            values =
                low.iter().zip(high).map(|(&a, &b)| lower.select(a, b) + lower.select(b, a).shuffle(mask)).collect();
        }
        let parts = self.threads() / subgroup;
        let table = self.shared(DType::F32, parts * count);
        table.store(thread / subgroup * count + first, &values, Some(writes));
        move || {
            self.barrier();
            let mine = thread % (count / group) * group;
            let add = |a: [Val<'k>; 1], b: [Val<'k>; 1]| [a[0] + b[0]];
            let sums =
                (0..group).map(|i| self.fold(parts, |part| [table.get(part * count + mine + i)], add)[0]).collect();
            self.guard_reuse();
            sums
        }
    }

    /// Joins `item(0)` to `item(count - 1)`: as a tree when they are few, else in a loop.
    pub fn fold<'k, const N: usize>(
        &'k self,
        count: u32,
        item: impl Fn(Val<'k>) -> [Val<'k>; N],
        join: impl Fn([Val<'k>; N], [Val<'k>; N]) -> [Val<'k>; N],
    ) -> [Val<'k>; N] {
        if count > 32 {
            let total = item(self.uint(0)).map(|value| self.variable(value));
            self.repeat(1, count, 1, |i| {
                total.iter().zip(join(total.map(|sum| sum.get()), item(i))).for_each(|(sum, value)| sum.set(value));
            });
            return total.map(|sum| sum.get());
        }
        let mut level: Vec<_> = (0..count).map(|i| item(self.uint(i))).collect();
        while level.len() > 1 {
            level = level.chunks(2).map(|pair| pair.get(1).map_or(pair[0], |&other| join(pair[0], other))).collect();
        }
        level[0]
    }

    /// In a loop, keeps the next round's stores to shared memory behind this round's loads.
    fn guard_reuse(&self) {
        if self.state.borrow().scopes.iter().any(|scope| scope.is_loop) {
            self.barrier();
        }
    }
}
