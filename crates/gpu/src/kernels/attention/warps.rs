//! Attention over a paged cache of 16-bit values, on tensor cores that a warp drives.
//!
//! A warp takes up to sixteen queries that share a cached head: a token's group of heads, or those of a few tokens. Keys
//! and values go from memory straight into fragments, 16 bytes a load, since a product does not care in which order its
//! depths come. Where such tiles are too few to fill the device, warps and blocks take turns at a tile's positions. Wider
//! queries, and their weights, are multiplied as planes.

use tilewright_graph::{DType, Expr, Result};
use tilewright_kernel::{Array, MatrixUnit, Val, Variable};

use super::paged::{Cache, Layout};
use crate::kernels::loader::{Loader, Team};
use crate::kernels::tiles::fragment::values;
use crate::kernels::{Frame, Recipe, Site, Sizes, softmax};

/// The depths that a lane loads at once, and those of the four lanes of a row.
const RUN: u32 = 8;
const CHUNK: u32 = 4 * RUN;

pub struct Warps<'a> {
    layout: Layout<'a>,
    dim: u32,
    /// The type of the cache, and the planes of it that hold a query.
    dtype: DType,
    planes: usize,
    /// A tile's tokens, and the heads of each.
    tokens: u32,
    heads: u32,
    /// The positions that a warp takes at once, and the values of each that a lane loads at once.
    keys: u32,
    run: u32,
    /// The warps of a block that share a tile.
    sharers: u32,
}

/// One of a thread's two queries.
struct Query<'k> {
    /// Its row of the output, and its token's place in the cache.
    row: Val<'k>,
    cache: Cache<'k>,
    is_live: Val<'k>,
    values: Vec<Val<'k>>,
}

impl<'a> Warps<'a> {
    /// `None` where the device, the cache's type or its shape does not serve.
    pub fn new(site: &Site, layout: Layout<'a>) -> Option<Self> {
        let (a, device) = (layout.attention, site.capabilities);
        let (shape, dtype, tokens) = (a.pool_shape, a.k.dtype(), a.q.dims[0]);
        let needed = if dtype == DType::F16 { MatrixUnit::WarpF16 } else { MatrixUnit::Warp };
        let fits = shape.dim.is_multiple_of(CHUNK as usize) && shape.dim <= 256 && shape.page_size.is_multiple_of(16);
        let positions = (a.table_shape[1] * shape.page_size).min(a.scoring.window.unwrap_or(usize::MAX));
        // A lone token with a short context is done sooner a query at a time.
        let is_small = tokens == 1 && positions <= 512;
        if device.matrix < needed || dtype.size() != 2 || !fits || is_small {
            return None;
        }
        let planes = if a.q.dtype() == dtype { 1 } else { 2 + usize::from(dtype == DType::BF16) };
        let (group, most) = (a.q.dims[1] / shape.heads, if shape.dim * planes > 256 { 8 } else { 16 });
        let heads = (1..=most).rfind(|&heads| group.is_multiple_of(heads))?;
        // Tokens of different sequences share nothing.
        let together = if tokens > 2 * a.table_shape[0] { most / heads } else { 1 };
        let keys = if shape.dim <= 64 && shape.page_size.is_multiple_of(32) { 32 } else { 16 };
        let (tiles, steps) = (tokens.div_ceil(together) * a.q.dims[1] / heads, positions.div_ceil(keys));
        let wanted = (9 * device.processors as usize / tiles).clamp(1, steps.next_power_of_two());
        let room = device.shared_bytes as usize / (4 * together * heads * (shape.dim + 4));
        let sharers = 1 << wanted.min(8).min(room).ilog2();
        let teams = layout.teams.with_splits(1 << (wanted as u32 / sharers).clamp(1, 32).ilog2());
        let [dim, tokens, heads, keys] = [shape.dim, together, heads, keys].map(|size| size as u32);
        let run = if dim.is_multiple_of(8 * RUN) { RUN } else { RUN / 2 };
        Some(Warps { layout: Layout { teams, ..layout }, dim, dtype, planes, tokens, heads, keys, run, sharers })
    }

    pub fn build(&self, site: &Site) -> [Option<Result<Recipe>>; 2] {
        let threads = 32 * if self.sharers > 1 { self.sharers } else { 4 };
        [
            Some(site.kernel("paged_attention_mma", threads, Sizes::Fixed, |f| self.attend(f))),
            self.layout.teams.join_splits(site),
        ]
    }

    /// The rows of a fragment that a thread has queries for.
    fn halves(&self) -> usize {
        (self.tokens * self.heads).div_ceil(8) as usize
    }

    /// A row of q, k or v at these columns.
    fn evaluate<'k>(f: &Frame<'k>, expr: &Expr, row: Val<'k>, columns: &[Val<'k>]) -> Vec<Val<'k>> {
        let loader = Loader::new(f, expr);
        let row = loader.row(row).reduced(Team { size: 4, member: f.k.thread() % 4, vector: RUN });
        columns.iter().flat_map(|&column| row.at(column, RUN)).collect()
    }

    /// The columns from which a thread has runs of a query or a key.
    fn depths<'k>(&self, f: &Frame<'k>) -> Vec<Val<'k>> {
        (0..self.dim).step_by(CHUNK as usize).map(|first| f.k.thread() % 4 * RUN + first).collect()
    }

    /// The same for its weighted sums.
    fn columns<'k>(&self, f: &Frame<'k>) -> Vec<Val<'k>> {
        let firsts = (0..self.dim)
            .step_by(8 * self.run as usize)
            .flat_map(|first| (first..first + 2 * self.run).step_by(RUN as usize));
        firsts.map(|first| f.k.thread() % 4 * (2 * self.run) + first).collect()
    }

    /// Each plane's words for pairs of floats, the smallest plane first.
    fn split<'k>(&self, floats: &[Val<'k>]) -> Vec<Vec<Val<'k>>> {
        let (mut planes, mut rest) = (Vec::new(), floats.to_vec());
        for _ in 0..self.planes {
            let words = Vec::from_iter(rest.chunks(2).map(|pair| pair[0].pack(self.dtype, pair[1])));
            rest = Vec::from_iter(
                (0u32..).zip(rest).map(|(i, value)| value - words[i as usize / 2].element(self.dtype, i % 2)),
            );
            planes.insert(0, words);
        }
        planes
    }

    fn attend<'k>(&self, f: &Frame<'k>) -> usize {
        let (k, layout, a, splits) = (f.k, &self.layout, self.layout.attention, self.layout.teams.splits);
        let (all_heads, per_block) = (a.q.dims[1] as u32, k.threads() / 32 / self.sharers);
        let (across, down) = (all_heads / self.heads, a.q.dims[0].div_ceil((self.tokens * per_block) as usize));
        let tokens = if layout.stores_own { k.uint(1) } else { f.variable_size(a.q.dims[0]) };
        let (split, block, warp) = (k.block() % splits, k.block() / splits, k.thread() / 32);
        // The last tokens go first: they see the most keys.
        let first_token =
            ((f.variable_size(down - 1) - block / across) * per_block + warp / self.sharers) * self.tokens;
        let first_head = block % across * self.heads;
        let kv_head = first_head / (all_heads / a.pool_shape.heads as u32);
        let locate = |row: Val<'k>| {
            let token = first_token + row / self.heads;
            let is_live = row.lt(self.tokens * self.heads) & token.lt(tokens);
            let token = if self.tokens == 1 { first_token } else { token }.min(tokens - 1);
            (token, token * all_heads + first_head + row % self.heads, is_live)
        };

        k.wait();
        let queries = (0..self.halves() as u32).map(|half| {
            let (token, row, is_live) = locate(k.thread() % 32 / 4 + 8 * half);
            Query {
                row,
                cache: layout.cache(f, token, kv_head),
                is_live,
                values: Self::evaluate(f, &a.q, row, &self.depths(f)),
            }
        });
        let queries = Vec::from_iter(queries);
        let planes = Vec::from_iter(queries.iter().map(|query| self.split(&query.values)));
        let table =
            (self.sharers > 1).then(|| k.shared(DType::F32, self.sharers * self.tokens * self.heads * (self.dim + 4)));
        let turn = warp % self.sharers * splits + split;

        // The queries of one sequence, which see these positions.
        let pass = |cache: &Cache<'k>, [first, end]: [Val<'k>; 2], are_active: &[Val<'k>]| {
            let start = |query: &Query<'k>| {
                let own = if layout.stores_own { self.own(f, query, turn.equals(0)) } else { vec![k.float(f32::MIN)] };
                Vec::from_iter(
                    (0..2 + self.dim as usize / 4).map(|i| k.variable(own.get(i).copied().unwrap_or(k.float(0.0)))),
                )
            };
            let states = Vec::from_iter(queries.iter().map(start));
            let step = |start| self.absorb(f, (cache, start, [first, end]), &queries, &planes, &states);
            let (start, stride) = ((first / self.keys + turn) * self.keys, self.sharers * splits * self.keys);
            // A lone token's first step stands outside the loop, so that its loads can move above the wait.
            layout.stores_own.then(|| step(start));
            k.repeat(start + if layout.stores_own { stride } else { 0 }, end, stride, step);
            self.finish(f, (table, split), (&queries, are_active), &states, |row| locate(row).1);
        };
        if self.tokens == 1 {
            pass(
                &queries[0].cache,
                layout.seen(f, &queries[0].cache),
                &Vec::from_iter(queries.iter().map(|query| query.is_live)),
            );
        } else {
            self.for_each_sequence(f, &queries, pass);
        }
        if layout.stores_own {
            layout.store_lone(
                f,
                kv_head,
                split.equals(0) & (first_head % (all_heads / a.pool_shape.heads as u32)).equals(0),
            );
        }
        down * (across * splits) as usize
    }

    /// Makes a pass for each sequence that the tile's tokens belong to, and one for padding.
    fn for_each_sequence<'k>(
        &self,
        f: &Frame<'k>,
        queries: &[Query<'k>],
        pass: impl Fn(&Cache<'k>, [Val<'k>; 2], &[Val<'k>]),
    ) {
        const PADDING: u32 = u32::MAX - 1;
        const DONE: u32 = u32::MAX;
        let k = f.k;
        let least = |values: Vec<Val<'k>>| {
            let own = values.into_iter().fold(k.uint(DONE), Val::min);
            [4, 8, 16].into_iter().fold(own, |least, mask| least.min(least.shuffle(mask)))
        };
        let own =
            |query: &Query<'k>| query.is_live.select(query.cache.is_real.select(query.cache.table, PADDING), DONE);
        let waiting = Vec::from_iter(queries.iter().map(|query| k.variable(own(query))));
        k.repeat(0, self.tokens, 1, |_| {
            let table = least(values(&waiting));
            k.when(table.lt(DONE), || {
                let are_active = Vec::from_iter(waiting.iter().map(|own| own.get().equals(table)));
                let edge = |which: usize, flip: u32| {
                    let edges = queries.iter().map(|query| self.layout.seen(f, &query.cache)[which] ^ flip);
                    least(edges.zip(&are_active).map(|(edge, is_active)| is_active.select(edge, DONE)).collect()) ^ flip
                };
                waiting.iter().zip(&are_active).for_each(|(own, is_active)| own.set(is_active.select(DONE, own.get())));
                pass(&Cache { table, ..queries[0].cache }, [edge(0, 0), edge(1, u32::MAX)], &are_active);
                (self.sharers > 1).then(|| k.barrier());
            });
        });
    }

    /// A lone token's partial softmax over itself, in which only one warp counts it.
    fn own<'k>(&self, f: &Frame<'k>, query: &Query<'k>, is_counted: Val<'k>) -> Vec<Val<'k>> {
        let (k, a, Cache { head, is_real, .. }) = (f.k, self.layout.attention, query.cache);
        let key = Self::evaluate(f, &a.k, head, &self.depths(f));
        let product = query.values.iter().zip(key).fold(k.float(0.0), |sum, (&q, key)| q.mul_add(key, sum));
        let score = self.layout.score(k.all_reduce(4, [product], |a, b| [a[0] + b[0]])[0]);
        // Each of a row's four lanes carries a part of the total.
        let sums = [k.float(0.25)].into_iter().chain(Self::evaluate(f, &a.v, head, &self.columns(f)));
        [is_real.select(score, 0.0)]
            .into_iter()
            .chain(sums.map(|sum| (is_counted & is_real).select(sum, 0.0)))
            .collect()
    }

    /// Adds the positions from `start` to each query's maximum, total weight and weighted sums.
    fn absorb<'k>(
        &self,
        f: &Frame<'k>,
        (cache, start, [first, end]): (&Cache<'k>, Val<'k>, [Val<'k>; 2]),
        queries: &[Query<'k>],
        planes: &[Vec<Vec<Val<'k>>>],
        states: &[Vec<Variable<'k>>],
    ) {
        let (k, dim, run) = (f.k, self.dim, self.run as usize);
        let (row, pair, [keys_at, values_at]) =
            (k.thread() % 32 / 4, k.thread() % 4 * 2, self.layout.locate(cache, start, start.lt(end)));
        let load = |at: Val<'k>, key: Val<'k>, count: u32| {
            cache.pool.words(at + key * dim, count, (start + key).lt(end) & !(start + key).lt(first))
        };
        let keys = (0..self.keys).step_by(8).map(|eight| {
            Vec::from_iter(self.depths(f).into_iter().flat_map(|depth| load(keys_at + depth, row + eight, RUN)))
        });
        let keys = Vec::from_iter(keys);
        // For each pair of positions that is the thread's, all its columns.
        let pairs = (0..self.keys).step_by(8).map(|eight| {
            let [low, high] = [0, 1].map(|more| {
                let columns = (0..dim).step_by(8 * run).map(|first| row * self.run + first);
                Vec::from_iter(columns.flat_map(|column| load(values_at + column, pair + (eight + more), self.run)))
            });
            Vec::from_iter(
                low.into_iter()
                    .zip(high)
                    .flat_map(|(low, high)| [0x5410, 0x7632].map(|names| low.pick_bytes(high, names))),
            )
        });
        let pairs = Vec::from_iter(pairs);
        // Four sums of a product whose left operand has, for each query and plane, a word for each of the right's.
        let product = |left: &[Vec<Vec<Val<'k>>>], right: &[Val<'k>]| {
            let sums = f.zeros(4);
            for (plane, word) in
                (0..self.planes).flat_map(|plane| (0..right.len()).step_by(2).map(move |word| (plane, word)))
            {
                let a = [0, 1, 2, 3].map(|i| left.get(i % 2).map_or(k.uint(0), |planes| planes[plane][word + i / 2]));
                k.multiply(self.dtype, &sums, a, [right[word], right[word + 1]]);
            }
            values(&sums)
        };
        let products = Vec::from_iter(keys.iter().map(|key| product(planes, key)));

        let softmaxes = queries.iter().zip(states).enumerate().map(|(half, (query, state))| {
            let [first, end] = self.layout.seen(f, &query.cache);
            let scores = (0..self.keys / 4).map(|i| {
                let score = self.layout.score(products[i as usize / 2][2 * half + i as usize % 2]);
                (start + pair + (i / 2 * 8 + i % 2) - first).lt(end - first).select(score, f32::NEG_INFINITY)
            });
            let scores = Vec::from_iter(scores);
            let [maximum] =
                k.all_reduce(4, [scores.iter().fold(state[0].get(), |top, &score| top.max(score))], |a, b| {
                    [a[0].max(b[0])]
                });
            let (decay, weights) = (
                softmax::weight(state[0].get(), maximum),
                Vec::from_iter(scores.iter().map(|&score| softmax::weight(score, maximum))),
            );
            state[0].set(maximum);
            state[1].set(weights.iter().fold(state[1].get() * decay, |total, &weight| total + weight));
            (decay, self.split(&weights))
        });
        let (decays, weights): (Vec<_>, Vec<_>) = softmaxes.unzip();
        for column in 0..dim as usize / 8 {
            let sums = product(&weights, &Vec::from_iter(pairs.iter().map(|columns| columns[column])));
            for (i, sum) in sums.into_iter().enumerate().take(2 * states.len()) {
                let total = states[i / 2][2 + column / run * 2 * run + i % 2 * run + column % run];
                total.set(total.get().mul_add(decays[i / 2], sum));
            }
        }
    }

    /// Stores the active queries' results, or this block's part of them. `row_of` gives the output's row for a tile's.
    fn finish<'k>(
        &self,
        f: &Frame<'k>,
        (table, split): (Option<Array<'k>>, Val<'k>),
        (queries, are_active): (&[Query<'k>], &[Val<'k>]),
        states: &[Vec<Variable<'k>>],
        row_of: impl Fn(Val<'k>) -> Val<'k>,
    ) {
        let (k, rows, pitch, output) = (f.k, self.tokens * self.heads, self.dim + 4, self.layout.attention.output);
        for (half, ((query, &is_active), state)) in (0u32..).zip(queries.iter().zip(are_active).zip(states)) {
            let (state, row) = (values(state), k.thread() % 32 / 4 + 8 * half);
            let [total] = k.all_reduce(4, [state[1]], |a, b| [a[0] + b[0]]);
            let runs = self.columns(f).into_iter().zip(state[2..].chunks(RUN as usize));
            let Some(table) = table else {
                let share = total.equals(0.0).select(0.0, k.float(1.0) / total);
                for (column, sums) in runs {
                    let results = Vec::from_iter(sums.iter().map(|&sum| (sum * share).cast(output)));
                    f.output(0, output).store(query.row * self.dim + column, &results, Some(is_active));
                }
                continue;
            };
            let at = (k.thread() / 32 * rows + row) * pitch;
            let head = [state[0], total, is_active.select(1.0, 0.0), total];
            table.store(at, &head, Some(row.lt(rows) & (k.thread() % 4).equals(0)));
            runs.for_each(|(column, sums)| table.store(at + column + 4, sums, Some(row.lt(rows))));
        }
        let Some(table) = table else { return };
        k.barrier();
        k.repeat(k.thread(), rows * self.dim, k.threads(), |index| {
            let (at, column) = (index / self.dim * pitch, index % self.dim);
            let part = |warp: u32, word: Val<'k>| table.get(at + word + warp * rows * pitch);
            let maxima = Vec::from_iter((0..self.sharers).map(|warp| part(warp, k.uint(0))));
            let maximum = maxima.iter().fold(maxima[0], |top, &maximum| top.max(maximum));
            let [total, sum] = [k.uint(1), column + 4].map(|word| {
                (0u32..).zip(&maxima).fold(k.float(0.0), |sum, (warp, &own)| {
                    softmax::weight(own, maximum).mul_add(part(warp, word), sum)
                })
            });
            let deliver =
                || self.layout.teams.deliver(f, (row_of(index / self.dim), split), column, [maximum, total, sum]);
            k.when(part(0, k.uint(2)).equals(1.0), deliver);
        });
    }
}
