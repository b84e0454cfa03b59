//! Attention for one query at a time, on any device.
//!
//! A block's threads form teams that each hold a whole head, 16 bytes a thread, and walk their own positions with a
//! running softmax; the teams' results are then joined. When queries are too few to fill the device, several blocks
//! share a query's positions and one more launch joins them.

use tilewright_graph::{DType, Result, ensure};
use tilewright_kernel::{Array, Usage, Val};

use crate::kernels::loader::Team;
use crate::kernels::tiles::fragment::values;
use crate::kernels::{Frame, Recipe, Site, Sizes, softmax};

/// The most blocks that share a query.
const MAX_SPLITS: usize = 16;
/// The positions that a team fetches at once.
const DEPTH: u32 = 4;

#[derive(Clone, Copy)]
pub struct Teams {
    pub threads: u32,
    /// A team has `lanes` threads, each with `vector` values of a head.
    pub lanes: u32,
    pub vector: u32,
    /// Blocks per query.
    pub splits: u32,
    rows: usize,
    /// The sizes of a key and of a value.
    dims: [usize; 2],
    output: DType,
    pub order: Order,
}

/// The heads and the queries of a sequence, if the output has each query's heads side by side.
#[derive(Clone, Copy, Default)]
pub struct Order(pub Option<[usize; 2]>);

impl Order {
    /// The output's row for a query of a head, which is counted through the whole batch.
    pub fn row<'k>(self, f: &Frame<'k>, head: Val<'k>, [query, queries]: [Val<'k>; 2]) -> Val<'k> {
        let Some([heads, _]) = self.0 else { return head * queries + query };
        let heads = f.variable_size(heads);
        (head / heads * queries + query) * heads + head % heads
    }
}

impl Teams {
    /// For `rows` queries. `keys` is how many each sees, where that is known ahead.
    pub fn new(
        site: &Site,
        rows: usize,
        dims: [usize; 2],
        vector: u32,
        keys: Option<usize>,
        output: DType,
    ) -> Result<Teams> {
        let (widest, processors) = (dims[0].max(dims[1]), site.capabilities.processors as usize);
        let lanes = widest.div_ceil(vector as usize).next_power_of_two();
        let splits = keys.map_or(processors / rows, |keys| (4 * processors / rows).min(keys * lanes / 2048));
        let splits = 1 << splits.clamp(1, MAX_SPLITS).ilog2();
        // Without shuffles every sum needs shared memory for each thread, which bounds the block.
        let is_wide = rows < processors && site.capabilities.subgroup > 1 && (splits > 1 || keys.is_some());
        let threads = site.block_of(lanes.max(if is_wide { 256 } else { 128 }));
        ensure!(lanes <= threads as usize, "heads of {widest} values do not fit this device's blocks");
        Ok(Teams { threads, lanes: lanes as u32, vector, splits, rows, dims, output, order: Order::default() })
    }

    pub fn with_splits(self, splits: u32) -> Teams {
        Teams { splits, ..self }
    }

    pub fn team<'k>(&self, f: &Frame<'k>) -> Team<'k> {
        Team { size: self.lanes, member: f.k.thread() % self.lanes, vector: self.vector }
    }

    /// The thread's first column of a head of `dim` values, and whether the head reaches that far.
    pub fn column<'k>(&self, f: &Frame<'k>, dim: usize) -> (Val<'k>, Val<'k>) {
        let (dim, column) = (dim as u32, self.team(f).member * self.vector);
        if self.lanes * self.vector == dim {
            (column, f.always())
        } else {
            (column.min(dim - self.vector), column.lt(dim))
        }
    }

    /// The product of a query and a key, from each thread's part of them.
    pub fn dot<'k>(&self, f: &Frame<'k>, q: &[Val<'k>], key: &[Val<'k>]) -> Val<'k> {
        let product = q.iter().zip(key).fold(f.k.float(0.0), |sum, (&q, &key)| q.mul_add(key, sum));
        f.k.all_reduce(self.lanes, [self.column(f, self.dims[0]).1.select(product, 0.0)], |a, b| [a[0] + b[0]])[0]
    }

    /// Does one split of one query's work over a range of positions, from a partial softmax whose maximum is finite.
    /// `fetch(position, live)` gives the thread's part of a key and a value, and `score(key, position)` the score.
    pub fn attend<'k>(
        &self,
        f: &Frame<'k>,
        (row, split): (Val<'k>, Val<'k>),
        start: Vec<Val<'k>>,
        [first, end]: [Val<'k>; 2],
        fetch: impl Fn(Val<'k>, Val<'k>) -> [Vec<Val<'k>>; 2],
        score: impl Fn(&[Val<'k>], Val<'k>) -> Val<'k>,
    ) {
        let (k, teams) = (f.k, self.threads / self.lanes);
        let state: Vec<_> = start.into_iter().map(|value| k.variable(value)).collect();
        let tile = |start: Val<'k>| {
            let positions = (0..DEPTH).map(|i| start + k.thread() / self.lanes + i * teams);
            let fetched: Vec<_> = positions.map(|position| (position, fetch(position, position.lt(end)))).collect();
            let scores = fetched
                .iter()
                .map(|(position, [key, _])| position.lt(end).select(score(key, *position), f32::NEG_INFINITY));
            let scores: Vec<_> = scores.collect();
            let maximum = scores.iter().fold(state[0].get(), |maximum, &score| maximum.max(score));
            let decay = softmax::weight(state[0].get(), maximum);
            let mut sums: Vec<_> = state[1..].iter().map(|sum| sum.get() * decay).collect();
            for (&score, (_, [_, value])) in scores.iter().zip(&fetched) {
                let weight = softmax::weight(score, maximum);
                sums[0] = sums[0] + weight;
                sums[1..].iter_mut().zip(value).for_each(|(sum, &value)| *sum = weight.mul_add(value, *sum));
            }
            state.iter().zip([maximum].into_iter().chain(sums)).for_each(|(variable, value)| variable.set(value));
        };
        // The first tile stands outside the loop, so that its loads can move above the wait.
        tile(first + split * (teams * DEPTH));
        k.repeat(first + (split + self.splits) * (teams * DEPTH), end, self.splits * teams * DEPTH, tile);
        self.join_teams(f, row, split, values(&state));
    }

    /// Joins the block's partial softmaxes: by shuffles within a subgroup, then through shared memory.
    fn join_teams<'k>(&self, f: &Frame<'k>, row: Val<'k>, split: Val<'k>, mut state: Vec<Val<'k>>) {
        let (k, dim) = (f.k, self.dims[1] as u32);
        let reach = k.capabilities().subgroup.max(self.lanes);
        for bit in self.lanes.ilog2()..reach.ilog2() {
            state = softmax::join(&state, &state.iter().map(|value| value.shuffle(1 << bit)).collect::<Vec<_>>());
        }
        let (parts, part, (column, live)) = (k.threads() / reach, k.thread() / reach, self.column(f, self.dims[1]));
        let (totals, values) = (k.shared(DType::F32, parts * 2), k.shared(DType::F32, parts * dim));
        totals.store(part * 2, &state[..2], Some((k.thread() % reach).equals(0)));
        values.store(part * dim + column, &state[2..], Some((k.thread() % reach).lt(self.lanes) & live));
        k.barrier();
        let partial =
            |part: Val<'k>, column| [totals.get(part * 2), totals.get(part * 2 + 1), values.get(part * dim + column)];
        self.for_each_column(f, parts, partial, |column, joined| self.deliver(f, (row, split), column, joined));
    }

    /// Stores one column of a query's result, or of a split's partial softmax.
    pub fn deliver<'k>(&self, f: &Frame<'k>, (row, split): (Val<'k>, Val<'k>), column: Val<'k>, joined: [Val<'k>; 3]) {
        if self.splits == 1 {
            return self.finish(f, row, column, joined);
        }
        let (scratch, start) = (self.scratch(f, Usage::WRITE), (row * self.splits + split) * (self.dims[1] as u32 + 2));
        scratch.set(start + column + 2, joined[2]);
        (0..2).for_each(|i| scratch.store(start + i, &[joined[i as usize]], Some(column.equals(0))));
    }

    /// The launch that joins the splits, if there are any.
    pub fn join_splits(&self, site: &Site) -> Option<Result<Recipe>> {
        (self.splits > 1)
            .then(|| site.kernel("attention_join", site.block_of(self.dims[1]), Sizes::Fixed, |f| self.join_row(f)))
    }

    fn join_row<'k>(&self, f: &Frame<'k>) -> usize {
        let (k, scratch) = (f.k, self.scratch(f, Usage::READ));
        k.wait();
        let partial = |split: Val<'k>, column: Val<'k>| {
            let start = (k.block() * self.splits + split) * (self.dims[1] as u32 + 2);
            [scratch.get(start), scratch.get(start + 1), scratch.get(start + column + 2)]
        };
        self.for_each_column(f, self.splits, partial, |column, joined| self.finish(f, k.block(), column, joined));
        self.rows
    }

    /// Each block's maximum, total weight and weighted values.
    fn scratch<'k>(&self, f: &Frame<'k>, usage: Usage) -> Array<'k> {
        f.scratch(self.rows * self.splits as usize * (self.dims[1] + 2), usage)
    }

    /// Joins `parts` partial softmaxes of each column of a head, a thread to a column.
    fn for_each_column<'k>(
        &self,
        f: &Frame<'k>,
        parts: u32,
        partial: impl Fn(Val<'k>, Val<'k>) -> [Val<'k>; 3],
        then: impl Fn(Val<'k>, [Val<'k>; 3]),
    ) {
        f.k.repeat(f.k.thread(), self.dims[1] as u32, f.k.threads(), |column| {
            let join = |a: [Val<'k>; 3], b: [Val<'k>; 3]| std::array::from_fn(|i| softmax::join(&a, &b)[i]);
            then(column, f.k.fold(parts, |part| partial(part, column), join));
        });
    }

    fn finish<'k>(&self, f: &Frame<'k>, row: Val<'k>, column: Val<'k>, [_, total, value]: [Val<'k>; 3]) {
        let result = total.equals(0.0).select(0.0, value / total).cast(self.output);
        let row = self.order.0.map_or(row, |[_, queries]| {
            let queries = f.variable_size(queries);
            self.order.row(f, row / queries, [row % queries, queries])
        });
        f.output(0, self.output).set(row * self.dims[1] as u32 + column, result);
    }
}
