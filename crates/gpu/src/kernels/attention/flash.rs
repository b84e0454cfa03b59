//! The running softmax of a tile of queries, on the fragments in which tensor cores leave their scores.
//!
//! Each warp owns sixteen queries and each thread parts of two, so a row's maximum takes two shuffles, and the weights
//! are already laid out as the left operand of the product with the values.

use std::f32::consts::LOG2_E;

use tilewright_kernel::{Val, Variable};

use super::dense::{Dense, Scores};
use crate::kernels::Frame;
use crate::kernels::loader::{Loader, vector_width};
use crate::kernels::tiles::fragment::{self, values};
use crate::kernels::tiles::planes::Planes;

/// Heads are taken in sections whose keys and values fit in this much of L2.
const SECTION_BYTES: usize = 24 << 20;

/// A block's queries.
pub struct Block<'a, 'k> {
    f: &'a Frame<'k>,
    dense: &'a Dense<'a>,
    scores: Scores<'k>,
    pub head: Val<'k>,
    pub kv_head: Val<'k>,
    pub first_query: Val<'k>,
    /// The keys that any of them sees, from the start of a tile.
    pub keys: [Val<'k>; 2],
}

impl<'a, 'k> Block<'a, 'k> {
    /// The number of blocks of this many queries.
    pub fn count(dense: &Dense, queries: u32) -> usize {
        dense.heads * dense.queries.div_ceil(queries as usize)
    }

    /// For tiles of `[queries, keys]`. Within a section, the last queries go first: they see the most keys.
    pub fn new(f: &'a Frame<'k>, dense: &'a Dense<'a>, [queries, keys]: [u32; 2]) -> Self {
        let head_bytes = dense.keys * (dense.dims[0] + dense.dims[1]) * dense.dtype().size();
        let most = (SECTION_BYTES / head_bytes * dense.group).clamp(1, dense.heads);
        let section = f.variable_size((1..=most).rfind(|&heads| dense.heads.is_multiple_of(heads)).unwrap_or(1));
        let (scores, tiles, block) =
            (dense.scores(f), f.variable_size(dense.queries.div_ceil(queries as usize)), f.k.block());
        let (head, first_query) =
            (block / section / tiles * section + block % section, (tiles - 1 - block / section % tiles) * queries);
        let last = (first_query + queries).min(scores.queries) - 1;
        let keys = [scores.visible(first_query)[0] / keys * keys, scores.visible(last)[1]];
        Block { f, dense, head, kv_head: head / scores.group, first_query, keys, scores }
    }

    /// This thread's state, with sums for values that are padded to `dim`.
    pub fn softmax(&'a self, dim: u32) -> Softmax<'a, 'k> {
        let (f, k) = (self.f, self.f.k);
        let first = self.first_query + k.thread() / 32 * 16;
        let queries = [0, 8].map(|more| (first + fragment::origin(k).0 + more).min(self.scores.queries - 1));
        Softmax {
            block: self,
            first,
            queries,
            visible: queries.map(|query| self.scores.visible(query)),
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
    /// Takes the products with the keys from `start`, and returns their weights: for each 16 keys, a fragment of each
    /// plane. `before_scaling` runs just before the sums so far are scaled to match.
    pub fn weights(
        &self,
        start: Val<'k>,
        products: &[Variable<'k>],
        planes: Planes,
        before_scaling: impl FnOnce(),
    ) -> Vec<Vec<[Val<'k>; 4]>> {
        let (k, work) = (self.block.f.k, self.block.dense.work);
        // With nothing added to the scores, the scale can wait until the maximum is taken off.
        let is_plain = work.mask.is_none()
            && work.scoring.soft_cap_bits.is_none()
            && f32::from_bits(work.scoring.scale_bits) > 0.0;
        let scores = if is_plain { values(products) } else { self.adjusted(start, &values(products)) };
        let scores = self.hidden(start, scores);
        let factor = if is_plain { self.block.scores.scale * LOG2_E } else { k.float(LOG2_E) };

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

    /// Divides by the totals and stores.
    pub fn finish(&self) {
        let Block { f, dense, scores, head, .. } = self.block;
        let (k, dim, out) = (f.k, f.variable_size(dense.dims[1]), f.output(0, dense.dtype()));
        let shares = [0, 1].map(|row| {
            let [total] = k.all_reduce(4, [self.totals[row].get()], |a, b| [a[0] + b[0]]);
            total.equals(0.0).select(0.0, k.float(1.0) / total)
        });
        let results: Vec<_> =
            self.sums.iter().enumerate().map(|(i, sum)| (sum.get() * shares[half(i)]).cast(dense.dtype())).collect();
        for run in fragment::runs(k, &results, vector_width(&dense.work.v, 4)) {
            let query = self.first + run.row;
            out.store(
                (*head * scores.queries + query) * dim + run.column,
                &run.values,
                Some(query.lt(scores.queries) & run.column.lt(dim)),
            );
        }
    }
}
