//! Attention over the paged cache.
//!
//! A block serves one head of one token. Its threads form teams that each hold a whole head, 16 bytes a thread, and
//! walk their own cached positions with a running softmax; the teams' results are then joined. A token's own key and
//! value come from its expressions, not from the cache. So a lone token needs no launch to store them first, and its
//! block fetches cached keys and values before the wait. When tokens are too few to fill the device, several blocks
//! share a head's positions and one more launch joins them.

use tilewright_graph::{DType, Expr, PagedAttention, Result};
use tilewright_kernel::{Array, Builder, Usage, Val};

use super::loader::{Loader, Team, vector_width};
use super::{Frame, Recipe, Site, Sizes, softmax};

pub const NAMES: &[&str] = &["paged_store", "paged_attention", "paged_join"];

/// The most blocks that share a head.
const MAX_SPLITS: usize = 16;
/// The positions that a team fetches at once.
const DEPTH: u32 = 4;

pub fn build(site: &Site, attention: &PagedAttention) -> Result<Vec<Recipe>> {
    let (tokens, rows) = (attention.q.dims[0], attention.q.rows());
    let limit = 16 / attention.k.dtype().size();
    let vector =
        [&attention.q, &attention.k, &attention.v].map(|expr| vector_width(expr, limit)).into_iter().min().unwrap_or(1);
    let lanes = (attention.pool_shape.dim as u32).div_ceil(vector).next_power_of_two();
    let splits = 1 << (site.capabilities.processors as usize / rows).clamp(1, MAX_SPLITS).ilog2();
    // Without shuffles every sum needs shared memory for each thread, which bounds the block.
    let is_wide = splits > 1 && site.capabilities.subgroup > 1;
    let threads = site.block_of((lanes as usize).max(if is_wide { 256 } else { 128 }));
    tilewright_graph::ensure!(
        lanes <= threads,
        "heads of {} values do not fit this device's blocks",
        attention.pool_shape.dim
    );
    let layout = Layout { attention, vector, lanes, splits, stores_own: tokens == 1 };

    let mut recipes = Vec::new();
    if !layout.stores_own {
        recipes.push(site.kernel("paged_store", threads, Sizes::Fixed, |f| layout.store(f))?);
    }
    recipes.push(site.kernel("paged_attention", threads, Sizes::Fixed, |f| layout.attend(f))?);
    if splits > 1 {
        let threads = site.block_of(attention.pool_shape.dim);
        recipes.push(site.kernel("paged_join", threads, Sizes::Fixed, |f| layout.join_splits(f))?);
    }
    Ok(recipes)
}

struct Layout<'a> {
    attention: &'a PagedAttention,
    /// A team has `lanes` threads, each with `vector` values of a head.
    vector: u32,
    lanes: u32,
    /// Blocks per head.
    splits: u32,
    stores_own: bool,
}

/// One token's view of one cached head, from one thread.
struct Cache<'k> {
    pool: Array<'k>,
    tables: Array<'k>,
    pages: Val<'k>,
    table: Val<'k>,
    head: Val<'k>,
    position: Val<'k>,
    /// False for padding.
    is_real: Val<'k>,
}

impl Layout<'_> {
    fn team<'k>(&self, k: &'k Builder) -> Team<'k> {
        Team { size: self.lanes, member: k.thread() % self.lanes, vector: self.vector }
    }

    /// The thread's first column of a head, and whether the head reaches that far.
    fn column<'k>(&self, f: &Frame<'k>) -> (Val<'k>, Val<'k>) {
        let (dim, column) = (self.attention.pool_shape.dim as u32, self.team(f.k).member * self.vector);
        if self.lanes * self.vector == dim {
            (column, f.always())
        } else {
            (column.min(dim - self.vector), column.lt(dim))
        }
    }

    /// The thread's part of one row of q, k or v.
    fn head_of<'k>(&self, f: &Frame<'k>, expr: &Expr, row: Val<'k>) -> Vec<Val<'k>> {
        Loader::new(f, expr).row(row).reduced(self.team(f.k)).at(self.column(f).0, self.vector)
    }

    fn cache<'k>(&self, f: &Frame<'k>, token: Val<'k>, head: Val<'k>, usage: Usage) -> Cache<'k> {
        let a = self.attention;
        let [sequences, pages] = a.table_shape.map(|size| f.variable_size(size));
        let (sequence, position) = (f.input(a.sequences).get(token), f.input(a.positions).get(token));
        Cache {
            pool: f.input_as(a.pool, |_| usage),
            tables: f.input(a.tables),
            pages: f.variable_size(a.pool_shape.pages),
            table: sequence * pages,
            head,
            position,
            is_real: sequence.lt(sequences) & position.lt(pages * a.pool_shape.page_size as u32),
        }
    }

    /// Where the thread's part of the key and of the value at `position` are, if `live`.
    fn locate<'k>(&self, f: &Frame<'k>, cache: &Cache<'k>, position: Val<'k>, live: Val<'k>) -> [Val<'k>; 2] {
        let shape = self.attention.pool_shape;
        let (page_size, value_offset) = (shape.page_size as u32, shape.value_offset() as u32);
        let page = cache.tables.load(cache.table + position / page_size, 1, Some(live))[0].min(cache.pages - 1);
        let slot = cache.head * page_size + position % page_size;
        let key = page * (2 * value_offset) + slot * shape.dim as u32 + self.column(f).0;
        [key, key + value_offset]
    }

    fn store_own<'k>(&self, f: &Frame<'k>, cache: &Cache<'k>, key: &[Val<'k>], value: &[Val<'k>], live: Val<'k>) {
        let live = live & cache.is_real & self.column(f).1;
        for (at, values) in self.locate(f, cache, cache.position, live).into_iter().zip([key, value]) {
            cache.pool.store(at, values, Some(live));
        }
    }

    /// Stores every token's keys and values, a team to a head.
    fn store(&self, f: &Frame) -> usize {
        let (k, a, teams) = (f.k, self.attention, f.k.threads() / self.lanes);
        let (index, rows, heads) =
            (k.block() * teams + k.thread() / self.lanes, f.variable_size(a.k.rows()), a.pool_shape.heads as u32);
        let row = index.min(rows - 1);
        k.wait();
        let cache = self.cache(f, row / heads, row % heads, Usage::WRITE);
        self.store_own(f, &cache, &self.head_of(f, &a.k, row), &self.head_of(f, &a.v, row), index.lt(rows));
        a.k.rows().div_ceil(teams as usize)
    }

    fn attend<'k>(&self, f: &Frame<'k>) -> usize {
        let (k, a) = (f.k, self.attention);
        let (heads, kv_heads, teams) = (a.q.dims[1] as u32, a.pool_shape.heads as u32, k.threads() / self.lanes);
        let (row, split, team) = (k.block() / self.splits, k.block() % self.splits, k.thread() / self.lanes);
        let (token, kv_head) = (row / heads, row % heads / (heads / kv_heads));
        k.wait();
        let cache = self.cache(
            f,
            token,
            kv_head,
            Usage { written: self.stores_own, settled: self.stores_own, streamed: false },
        );
        let cached = cache.is_real.select(cache.position, 0);

        let q = self.head_of(f, &a.q, row);
        let [own_key, own_value] = [&a.k, &a.v].map(|expr| self.head_of(f, expr, token * kv_heads + kv_head));
        let score = |key: &[Val<'k>]| {
            let product = q.iter().zip(key).fold(k.float(0.0), |sum, (&q, &key)| q.mul_add(key, sum));
            let sum = k.all_reduce(self.lanes, [self.column(f).1.select(product, 0.0)], |a, b| [a[0] + b[0]])[0];
            sum * f32::from_bits(a.scale_bits)
        };
        // Every team starts from the token's own score, which keeps its maximum finite; one team counts the token.
        let is_first = split.equals(0) & team.equals(0);
        let own = [k.float(1.0)]
            .into_iter()
            .chain(own_value.iter().copied())
            .map(|value| (is_first & cache.is_real).select(value, 0.0));
        let state: Vec<_> = [cache.is_real.select(score(&own_key), 0.0)]
            .into_iter()
            .chain(own)
            .map(|value| k.variable(value))
            .collect();

        let tile = |start| {
            let positions = (0..DEPTH).map(|i| start + team + i * teams);
            let fetched = positions.map(|position: Val<'k>| {
                let live = position.lt(cached);
                (live, self.locate(f, &cache, position, live).map(|at| cache.pool.load(at, self.vector, Some(live))))
            });
            let fetched: Vec<_> = fetched.collect();
            let scores: Vec<_> =
                fetched.iter().map(|(live, [key, _])| live.select(score(key), f32::NEG_INFINITY)).collect();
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
        tile(split * (teams * DEPTH));
        k.repeat((split + self.splits) * (teams * DEPTH), cached, self.splits * teams * DEPTH, tile);

        self.join_teams(f, state.iter().map(|variable| variable.get()).collect());
        if self.stores_own {
            self.store_own(f, &cache, &own_key, &own_value, is_first & (row % (heads / kv_heads)).equals(0));
        }
        a.q.rows() * self.splits as usize
    }

    /// Joins the block's partial softmaxes: by shuffles within a subgroup, then through shared memory.
    fn join_teams<'k>(&self, f: &Frame<'k>, mut state: Vec<Val<'k>>) {
        let (k, dim) = (f.k, self.attention.pool_shape.dim as u32);
        let reach = k.capabilities().subgroup.max(self.lanes);
        for bit in self.lanes.ilog2()..reach.ilog2() {
            state = softmax::join(&state, &state.iter().map(|value| value.shuffle(1 << bit)).collect::<Vec<_>>());
        }
        let (parts, part, (column, live)) = (k.threads() / reach, k.thread() / reach, self.column(f));
        let (totals, values) = (k.shared(DType::F32, parts * 2), k.shared(DType::F32, parts * dim));
        totals.store(part * 2, &state[..2], Some((k.thread() % reach).equals(0)));
        values.store(part * dim + column, &state[2..], Some((k.thread() % reach).lt(self.lanes) & live));
        k.barrier();
        let partial =
            |part: Val<'k>, column| [totals.get(part * 2), totals.get(part * 2 + 1), values.get(part * dim + column)];
        self.for_each_column(f, parts, partial, |column, joined| {
            if self.splits == 1 {
                return self.finish(f, column, joined);
            }
            let (scratch, start) = (self.scratch(f, Usage::WRITE), k.block() * (dim + 2));
            scratch.set(start + column + 2, joined[2]);
            (0..2).for_each(|i| scratch.store(start + i, &[joined[i as usize]], Some(column.equals(0))));
        });
    }

    fn join_splits<'k>(&self, f: &Frame<'k>) -> usize {
        let (k, scratch) = (f.k, self.scratch(f, Usage::READ));
        k.wait();
        let partial = |split: Val<'k>, column: Val<'k>| {
            let start = (k.block() * self.splits + split) * (self.attention.pool_shape.dim as u32 + 2);
            [scratch.get(start), scratch.get(start + 1), scratch.get(start + column + 2)]
        };
        self.for_each_column(f, self.splits, partial, |column, joined| self.finish(f, column, joined));
        self.attention.q.rows()
    }

    /// Each block's maximum, total weight and weighted values.
    fn scratch<'k>(&self, f: &Frame<'k>, usage: Usage) -> Array<'k> {
        f.scratch(self.attention.q.rows() * self.splits as usize * (self.attention.pool_shape.dim + 2), usage)
    }

    /// Joins `parts` partial softmaxes of each column of a head, a thread to a column.
    fn for_each_column<'k>(
        &self,
        f: &Frame<'k>,
        parts: u32,
        partial: impl Fn(Val<'k>, Val<'k>) -> [Val<'k>; 3],
        then: impl Fn(Val<'k>, [Val<'k>; 3]),
    ) {
        f.k.repeat(f.k.thread(), self.attention.pool_shape.dim as u32, f.k.threads(), |column| {
            let join = |a: [Val<'k>; 3], b: [Val<'k>; 3]| std::array::from_fn(|i| softmax::join(&a, &b)[i]);
            then(column, f.k.fold(parts, |part| partial(part, column), join));
        });
    }

    fn finish<'k>(&self, f: &Frame<'k>, column: Val<'k>, [_, total, value]: [Val<'k>; 3]) {
        let (dtype, dim) = (self.attention.output, self.attention.pool_shape.dim as u32);
        f.output(0, dtype).set(f.k.block() * dim + column, total.equals(0.0).select(0.0, value / total).cast(dtype));
    }
}
