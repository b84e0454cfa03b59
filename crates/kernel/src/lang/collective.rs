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
        values: [Val<'k>; N],
        join: impl Fn([Val<'k>; N], [Val<'k>; N]) -> [Val<'k>; N],
    ) -> [Val<'k>; N] {
        let tuple = |values: &[Val<'k>]| std::array::from_fn(|i| values[i]);
        // Nothing uses the prefix, so it is dropped, and any identity will do.
        tuple(&self.scan(team, 1, values.into(), &values, |a, b| join(tuple(a), tuple(b)).into())[1])
    }

    /// Joins a tuple over each team, and gives every thread two results: for the members before it, and for all.
    ///
    /// A team's members are `spacing` threads apart, a power of two, so that many teams interleave. Otherwise as
    /// [`Builder::all_reduce`].
    pub fn scan<'k>(
        &'k self,
        team: u32,
        spacing: u32,
        mut total: Vec<Val<'k>>,
        identity: &[Val<'k>],
        join: impl Fn(&[Val<'k>], &[Val<'k>]) -> Vec<Val<'k>>,
    ) -> [Vec<Val<'k>>; 2] {
        let (thread, span) = (self.thread(), team * spacing);
        let only_if = |condition: Val<'k>, values: &[Val<'k>]| -> Vec<_> {
            values.iter().zip(identity).map(|(&value, &identity)| condition.select(value, identity)).collect()
        };
        let shuffled =
            |values: &[Val<'k>], bit: u32| -> Vec<_> { values.iter().map(|v| v.shuffle(1 << bit)).collect() };
        let reach = span.min(self.capabilities.subgroup).max(spacing);
        let mut prefix = identity.to_vec();
        for bit in spacing.ilog2()..reach.ilog2() {
            let other = shuffled(&total, bit);
            prefix = join(&only_if(!(thread & (1 << bit)).equals(0), &other), &prefix);
            total = join(&total, &other);
        }
        // Each run of `unit` threads has its teams' results. A round through shared memory joins `parts` such runs.
        let mut unit = reach;
        while unit < span {
            let left = span / unit;
            let parts = if left > 32 && left.is_multiple_of(16) { 16 } else { left };
            let tables: Vec<_> =
                total.iter().map(|v| self.shared(v.dtype(), self.threads() / unit * spacing)).collect();
            let (run, slot) = (thread / unit, thread % spacing);
            for (table, &value) in tables.iter().zip(&total) {
                table.store(run * spacing + slot, &[value], Some((thread % unit).lt(spacing)));
            }
            self.barrier();
            // Where parts are many, the members that can shuffle share the reading.
            let readers = if parts > 8 && parts.is_power_of_two() { (reach / spacing).min(parts) } else { 1 };
            let first = if unit * parts == self.threads() { self.uint(0) } else { run / parts * parts };
            let read = (0..parts).step_by(readers as usize).map(|i| {
                let part = first + thread / spacing % readers + i;
                let values: Vec<_> = tables.iter().map(|table| table.get(part * spacing + slot)).collect();
                (only_if(part.lt(run), &values), values)
            });
            let (earlier, all): (Vec<_>, Vec<_>) = read.unzip();
            let [earlier, all] = [earlier, all].map(|items| {
                let bits = spacing.ilog2()..(spacing * readers).ilog2();
                bits.fold(tree(items, |a, b| join(a, b)), |values, bit| join(&values, &shuffled(&values, bit)))
            });
            (prefix, total, unit) = (join(&earlier, &prefix), all, unit * parts);
            self.guard_reuse();
        }
        [prefix, total]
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
        tree((0..count).map(|i| item(self.uint(i))).collect(), |&a, &b| join(a, b))
    }

    /// In a loop, keeps the next round's stores to shared memory behind this round's loads.
    fn guard_reuse(&self) {
        if self.state.borrow().scopes.iter().any(|scope| scope.is_loop) {
            self.barrier();
        }
    }
}

/// Joins neighbours until one item is left.
fn tree<T: Clone>(mut level: Vec<T>, join: impl Fn(&T, &T) -> T) -> T {
    while level.len() > 1 {
        level =
            level.chunks(2).map(|pair| pair.get(1).map_or(pair[0].clone(), |other| join(&pair[0], other))).collect();
    }
    level.remove(0)
}
