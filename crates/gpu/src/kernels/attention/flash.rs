//! The running softmax of a tile of queries, on the fragments in which tensor cores leave their scores.
//!
//! Each warp owns sixteen queries and each thread parts of two, so a row's maximum takes two shuffles, and the weights
//! are already laid out as the left operand of the product with the values.

use std::f32::consts::LOG2_E;

use tilewright_graph::{DType, Result};
use tilewright_kernel::{Usage, Val, Variable};

use super::dense::{Dense, Scores};
use crate::kernels::frame::Region;
use crate::kernels::loader::{Loader, vector_width};
use crate::kernels::tiles::fragment::{self, values};
use crate::kernels::tiles::planes::{self, Planes};
use crate::kernels::{Frame, Recipe, Site};

/// Heads are taken in sections whose keys and values fit in this much of L2.
const SECTION_BYTES: usize = 24 << 20;

/// The most blocks that share a tile of queries.
const MAX_SPLITS: usize = 32;

/// For each sixteen keys, a fragment of each plane.
pub type Weights<'k> = Vec<Vec<[Val<'k>; 4]>>;

/// How blocks share the work.
pub struct Grid<'a> {
    dense: &'a Dense<'a>,
    /// Queries and keys in a tile.
    tile: [u32; 2],
    /// Blocks that share a tile's keys, when tiles are too few to fill the device.
    splits: usize,
    /// With splits, each block's partial softmaxes; with planes, a flag for each of its warps.
    partials: Option<Region>,
    flags: Option<Region>,
}

impl<'a> Grid<'a> {
    /// `scratch` has not been used yet. A multiprocessor holds `resident` blocks.
    pub fn new(site: &Site, dense: &'a Dense<'a>, tile: [u32; 2], resident: usize, scratch: &mut Region) -> Self {
        let mut grid = Grid { dense, tile, splits: 1, partials: None, flags: None };
        let most =
            (resident * site.capabilities.processors as usize / grid.blocks()).min(dense.keys / (2 * tile[1]) as usize);
        grid.splits = 1 << most.clamp(1, MAX_SPLITS).ilog2();
        grid.partials =
            (grid.splits > 1).then(|| scratch.next(4 * dense.work.q.rows() * grid.splits * (dense.dims[1] + 2)));
        grid.flags =
            (dense.dtype() == DType::F32).then(|| scratch.next(4 * dense.heads * grid.warps_per_head() * grid.splits));
        grid
    }

    fn tiles(&self) -> usize {
        self.dense.queries.div_ceil(self.tile[0] as usize)
    }

    fn warps_per_head(&self) -> usize {
        self.tiles() * self.tile[0] as usize / 16
    }

    pub fn blocks(&self) -> usize {
        self.dense.heads * self.tiles() * self.splits
    }

    /// The launches that join splits and redo what planes could not, where those are needed.
    pub fn last_launches(&self, site: &Site) -> Vec<Result<Recipe>> {
        let join = self.dense.teams(site).map(|teams| teams.with_splits(self.splits as u32).join_splits(site));
        let repair = self.flags.map(|flags| self.dense.repair(site, flags, self.warps_per_head(), self.splits as u32));
        join.unwrap_or_else(|error| Some(Err(error))).into_iter().chain(repair).collect()
    }

    /// This block's share. Within a section of heads the last queries go first: they see the most keys.
    pub fn block<'k>(&'a self, f: &'a Frame<'k>) -> Block<'a, 'k> {
        let (dense, [queries, keys], splits) = (self.dense, self.tile, self.splits as u32);
        let head_bytes = dense.keys * (dense.dims[0] + dense.dims[1]) * dense.dtype().size();
        let most = (SECTION_BYTES / head_bytes * dense.group).clamp(1, dense.heads);
        let section = f.variable_size((1..=most).rfind(|&heads| dense.heads.is_multiple_of(heads)).unwrap_or(1));
        let (scores, tiles, index, split) =
            (dense.scores(f), f.variable_size(self.tiles()), f.k.block() / splits, f.k.block() % splits);
        let (head, first_query) =
            (index / section / tiles * section + index % section, (tiles - 1 - index / section % tiles) * queries);
        let end = scores.visible((first_query + queries).min(scores.queries) - 1)[1];
        let start = scores.visible(first_query)[0].min(end) / keys * keys;
        let share = (end - start + (keys * splits - 1)) / (keys * splits) * keys;
        let keys =
            if splits == 1 { [start, end] } else { [split, split + 1].map(|split| (start + split * share).min(end)) };
        Block { f, grid: self, dense, head, kv_head: head / scores.group, first_query, keys, split, scores }
    }
}

/// A block's queries.
pub struct Block<'a, 'k> {
    f: &'a Frame<'k>,
    grid: &'a Grid<'a>,
    dense: &'a Dense<'a>,
    scores: Scores<'k>,
    split: Val<'k>,
    pub head: Val<'k>,
    pub kv_head: Val<'k>,
    pub first_query: Val<'k>,
    /// Its keys, from the start of a tile.
    pub keys: [Val<'k>; 2],
}

impl<'a, 'k> Block<'a, 'k> {
    /// This thread's state, with sums for values that are padded to `dim`.
    pub fn softmax(&'a self, dim: u32) -> Softmax<'a, 'k> {
        let (f, k) = (self.f, self.f.k);
        let first = self.first_query + k.thread() / 32 * 16;
        let queries = [0, 8].map(|more| (first + fragment::origin(k).0 + more).min(self.scores.queries - 1));
        Softmax {
            block: self,
            first,
            queries,
            visible: queries.map(|query| self.scores.visible(query).map(|edge| edge.min(self.keys[1]))),
            maxima: [(); 2].map(|()| k.variable(k.float(f32::MIN))),
            totals: f.zeros(2),
            sums: f.zeros(dim / 2),
            mask: self.dense.work.mask.as_ref().map(|mask| Loader::new(f, mask)),
        }
    }
}

pub struct Softmax<'a, 'k> {
    block: &'a Block<'a, 'k>,
    /// The warp's first query, and this thread's two with the keys that they see.
    first: Val<'k>,
    queries: [Val<'k>; 2],
    visible: [[Val<'k>; 2]; 2],
    maxima: [Variable<'k>; 2],
    /// The thread's share of each query's total weight.
    totals: Vec<Variable<'k>>,
    /// The weighted values, to which the caller adds.
    pub sums: Vec<Variable<'k>>,
    mask: Option<Loader<'a, 'k>>,
}

/// Which of a thread's two queries a fragment's `i`th sum belongs to.
fn half(i: usize) -> usize {
    i / 2 % 2
}

impl<'k> Softmax<'_, 'k> {
    /// Whether nothing is added to the scores, so that their scale can wait until the maximum is taken off.
    fn is_plain(&self) -> bool {
        let work = self.block.dense.work;
        work.mask.is_none() && work.scoring.soft_cap_bits.is_none() && f32::from_bits(work.scoring.scale_bits) > 0.0
    }

    fn deferred_scale(&self) -> Val<'k> {
        if self.is_plain() { self.block.scores.scale } else { self.block.f.k.float(1.0) }
    }

    /// Takes the products with the keys from `start`, and returns their weights. `before_scaling` runs just before the
    /// sums so far are scaled to match.
    pub fn weights(
        &self,
        start: Val<'k>,
        products: &[Variable<'k>],
        planes: Planes,
        before_scaling: impl FnOnce(),
    ) -> Weights<'k> {
        let (k, factor) = (self.block.f.k, self.deferred_scale() * LOG2_E);
        let scores = self
            .hidden(start, if self.is_plain() { values(products) } else { self.adjusted(start, &values(products)) });
        let maxima = [0, 1].map(|row| {
            let own = scores
                .iter()
                .enumerate()
                .filter(|(i, _)| half(*i) == row)
                .fold(self.maxima[row].get(), |top, (_, &score)| top.max(score));
            k.all_reduce(4, [own], |a, b| [a[0].max(b[0])])[0]
        });
        let weight = |score: Val<'k>, row: usize| ((score - maxima[row]) * factor).exp2();
        let decays = [0, 1].map(|row| weight(self.maxima[row].get(), row));
        let weights: Vec<_> = scores.iter().enumerate().map(|(i, &score)| weight(score, half(i))).collect();
        for row in 0..2 {
            let own = weights.iter().enumerate().filter(|(i, _)| half(*i) == row);
            self.totals[row].set(own.fold(self.totals[row].get() * decays[row], |total, (_, &weight)| total + weight));
            self.maxima[row].set(maxima[row]);
        }
        before_scaling();
        self.sums.iter().enumerate().for_each(|(i, sum)| sum.set(sum.get() * decays[half(i)]));
        let fragment = |words: Vec<Val<'k>>| std::array::from_fn(|i| words[i]);
        weights.chunks(8).map(|weights| planes.split(weights).0.into_iter().map(fragment).collect()).collect()
    }

    /// The key of the `i`th sum.
    fn key(&self, start: Val<'k>, i: usize) -> Val<'k> {
        start + fragment::origin(self.block.f.k).1 + (i / 4 * 8 + i % 2) as u32
    }

    /// Products, scaled, capped and masked.
    fn adjusted(&self, start: Val<'k>, products: &[Val<'k>]) -> Vec<Val<'k>> {
        let Block { scores, head, dense, .. } = self.block;
        let mut adjusted: Vec<_> = products.iter().map(|&product| scores.of(product)).collect();
        if let Some((mask, expr)) = self.mask.as_ref().zip(dense.work.mask.as_ref()) {
            let (rows, run) =
                (self.queries.map(|query| mask.row(*head * scores.queries + query)), vector_width(expr, 2));
            for (i, scores_here) in (0..).step_by(run as usize).zip(adjusted.chunks_mut(run as usize)) {
                let added = rows[half(i)].at(self.key(start, i).min(scores.keys - run), run);
                scores_here.iter_mut().zip(added).for_each(|(score, added)| *score = *score + added);
            }
        }
        adjusted
    }

    /// Scores with those of unseen keys at minus infinity. Most tiles have none, and skip the comparisons.
    fn hidden(&self, start: Val<'k>, scores: Vec<Val<'k>>) -> Vec<Val<'k>> {
        let k = self.block.f.k;
        let variables: Vec<_> = scores.iter().map(|&score| k.variable(score)).collect();
        k.when(start.lt(self.visible[1][0]) | self.visible[0][1].lt(start + 2 * scores.len() as u32), || {
            for (i, (variable, &score)) in variables.iter().zip(&scores).enumerate() {
                let [first, end] = self.visible[half(i)];
                variable.set((self.key(start, i) - first).lt(end - first).select(score, f32::NEG_INFINITY));
            }
        });
        values(&variables)
    }

    /// Stores the results, or this split's part of them.
    pub fn finish(&self) {
        let Block { f, grid, dense, scores, head, split, .. } = *self.block;
        let (k, dim, sums) = (f.k, f.variable_size(dense.dims[1]), values(&self.sums));
        let totals = [0, 1].map(|row| k.all_reduce(4, [self.totals[row].get()], |a, b| [a[0] + b[0]])[0]);
        let locate =
            |down: Val<'k>| (head * scores.queries + self.first + down, (self.first + down).lt(scores.queries));
        if let Some(flags) = grid.flags {
            let index = (head * f.variable_size(grid.warps_per_head()) + self.first / 16) * grid.splits as u32 + split;
            planes::flag(f, f.region(flags, DType::U32, Usage::WRITE), index, sums.iter().copied());
        }
        if let Some(partials) = grid.partials {
            let scratch = f.region(partials, DType::F32, Usage::WRITE);
            let store = |down, at: Val<'k>, value, live: Val<'k>| {
                let (row, is_real) = locate(down);
                scratch.store((row * grid.splits as u32 + split) * (dim + 2) + at, &[value], Some(is_real & live));
            };
            fragment::runs(k, &sums, 1)
                .into_iter()
                .for_each(|run| store(run.row, run.column + 2, run.values[0], run.column.lt(dim)));
            for (row, (down, column)) in
                [0, 8].map(|more| (fragment::origin(k).0 + more, fragment::origin(k).1)).into_iter().enumerate()
            {
                store(
                    down,
                    k.uint(0),
                    (self.maxima[row].get() * self.deferred_scale()).max(f32::MIN),
                    column.equals(0),
                );
                store(down, k.uint(1), totals[row], column.equals(0));
            }
            return;
        }
        let shares = totals.map(|total| total.equals(0.0).select(0.0, k.float(1.0) / total));
        let results: Vec<_> =
            sums.iter().enumerate().map(|(i, &sum)| (sum * shares[half(i)]).cast(dense.dtype())).collect();
        for run in fragment::runs(k, &results, vector_width(&dense.work.v, 16 / dense.dtype().size())) {
            let (row, is_real) =
                (dense.order().row(f, head, [self.first + run.row, scores.queries]), locate(run.row).1);
            f.output(0, dense.dtype()).store(row * dim + run.column, &run.values, Some(is_real & run.column.lt(dim)));
        }
    }
}
