//! Attention's arithmetic on one block of positions.
//!
//! Many queries lie across the lanes of a panel: both products are then the matmul's micro-kernel, and the softmax
//! needs no sum across lanes. For a few queries, see [`each`].

mod each;

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use tilewright_graph::{DType, math};

pub use self::each::Ahead;
use self::each::{MAX_GROUP, Rows, SCORE_WORDS};
use super::Problem;
use crate::isa::{Isa, dispatch};
use crate::kernels::micro::{self, CHUNK, F32};
use crate::kernels::program::{Floats, unrolled};
use crate::kernels::softmax::Softmax;
use crate::kernels::transpose::transpose;
use crate::kernels::{carve, carved, decode};
use crate::memory::Region;

/// Positions in a block.
pub const BLOCK: usize = 64;
/// The widest panel.
const MAX_WIDTH: usize = 32;

/// Queries of one sequence, with their running softmaxes.
pub struct Queries {
    /// The number of the first, among those that share its head.
    pub first: usize,
    pub count: usize,
    /// The first position that each sees, and the first after it that it does not.
    starts: [u32; MAX_WIDTH],
    ends: [u32; MAX_WIDTH],
    max: [f32; MAX_WIDTH],
    total: [f32; MAX_WIDTH],
}

impl Queries {
    pub fn new(first: usize) -> Self {
        let (starts, ends) = ([0; MAX_WIDTH], [0; MAX_WIDTH]);
        Queries { first, count: 0, starts, ends, max: [Softmax::EMPTY.max; MAX_WIDTH], total: [0.0; MAX_WIDTH] }
    }

    pub fn push(&mut self, visible: Range<usize>) {
        (self.starts[self.count], self.ends[self.count]) = (visible.start as u32, visible.end as u32);
        self.count += 1;
    }

    /// The positions that any of them sees.
    pub fn span(&self) -> Range<usize> {
        let [starts, ends] =
            [&self.starts, &self.ends].map(|edges| edges[..self.count].iter().map(|&edge| edge as usize));
        starts.min().unwrap_or(0)..ends.max().unwrap_or(0)
    }

    pub fn softmax(&self, query: usize) -> Softmax {
        Softmax { max: self.max[query], total: self.total[query] }
    }

    /// Turns a panel of scores into weights, and returns the factors by which earlier weights have shrunk.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, scores: &mut [f32], seen: &Seen) -> [S::f32s; 2] {
        let (lanes, len) = (S::f32s::LEN, scores.len() / (2 * S::f32s::LEN));
        // Two positions go together.
        macro_rules! load {
            ($type:ident, $from:expr, [$($at:literal)*]) => { [$(S::$type::from_slice(simd, &$from[$at * lanes..][..lanes])),*] };
        }
        if seen.starts[..self.count].iter().zip(&seen.ends).any(|(&start, &end)| start > 0 || (end as usize) < len) {
            let (starts, ends) = (load!(u32s, seen.starts, [0 1]), load!(u32s, seen.ends, [0 1]));
            for (position, row) in (0u32..).zip(scores.chunks_exact_mut(2 * lanes)) {
                for (i, score) in load!(f32s, row, [0 1]).into_iter().enumerate() {
                    let is_seen = starts[i].simd_le(position) & ends[i].simd_gt(position);
                    is_seen
                        .select(score, S::f32s::splat(simd, f32::NEG_INFINITY))
                        .store_slice(&mut row[i * lanes..][..lanes]);
                }
            }
        }
        let before = load!(f32s, self.max, [0 1 0 1]);
        let mut max = before;
        for rows in scores.chunks_exact(4 * lanes) {
            let scores = load!(f32s, rows, [0 1 2 3]);
            unrolled!(i in [0 1 2 3] < 4 => max[i] = scores[i].simd_gt(max[i]).select(scores[i], max[i]));
        }
        let max = [max[0].max(max[2]), max[1].max(max[3])];
        macro_rules! weights {
            ($scores:expr) => {{
                let mut less = $scores;
                unrolled!(i in [0 1 2 3] < 4 => less[i] -= max[i % 2]);
                math::softmax_exp(Floats(simd, less)).1
            }};
        }
        let (decay, old) = (weights!(before), load!(f32s, self.total, [0 1]));
        let mut total = [old[0] * decay[0], old[1] * decay[1]];
        for rows in scores.chunks_exact_mut(4 * lanes) {
            let weights = weights!(load!(f32s, rows, [0 1 2 3]));
            unrolled!(i in [0 1 2 3] < 4 => weights[i].store_slice(&mut rows[i * lanes..][..lanes]));
            total = [total[0] + (weights[0] + weights[2]), total[1] + (weights[1] + weights[3])];
        }
        for i in 0..2 {
            max[i].store_slice(&mut self.max[i * lanes..][..lanes]);
            total[i].store_slice(&mut self.total[i * lanes..][..lanes]);
        }
        [decay[0], decay[1]]
    }
}

/// The positions in a block, and from where to where in it each query sees.
struct Seen {
    len: usize,
    starts: [u32; MAX_WIDTH],
    ends: [u32; MAX_WIDTH],
}

impl Seen {
    /// The weighted sums of `ROWS` of a value's elements, for when one that is hidden may be infinite or NaN: a weight
    /// of zero does not remove that.
    #[cold]
    fn weigh<const ROWS: usize>(&self, values: &[f32], weights: &[f32], width: usize) -> [[f32; MAX_WIDTH]; ROWS] {
        let sum = |row: usize, query: usize| {
            let positions = self.starts[query] as usize..self.ends[query] as usize;
            positions.map(|position| values[position * CHUNK + row] * weights[position * width + query]).sum()
        };
        std::array::from_fn(|row| std::array::from_fn(|query| if query < width { sum(row, query) } else { 0.0 }))
    }
}

/// A task's arrays. Heads are padded to whole chunks.
pub struct Workspace<'a> {
    problem: &'a Problem,
    isa: Isa,
    width: usize,
    padded: [usize; 2],
    /// Scaled queries and their weighted sums: `[dim][width]` across lanes, else `[width][dim]`.
    q: &'a mut [f32],
    sums: &'a mut [f32],
    /// Keys, then values: `[dim / CHUNK][BLOCK][CHUNK]` across lanes, else `[BLOCK][dim]` if they need a copy.
    cached: [&'a mut [f32]; 2],
    /// Whether the queries lie across the lanes. If not, where their keys and values are, and room to rearrange them.
    is_across: bool,
    sources: [Rows; 2],
    turns: &'a mut [f32],
    scores: &'a mut [f32],
    /// A row for each query: its values on the way in, its mask for a block, and its result on the way out.
    rows: &'a mut [f32],
    /// Whether the block's masks hold anything but zeros.
    is_masked: bool,
    /// The next block's keys and values, which a few queries ask memory for while they work on this one.
    pub ahead: [Ahead; 2],
}

impl<'a> Workspace<'a> {
    fn sizes(problem: &Problem, isa: Isa) -> [usize; 7] {
        let ([key, value], width) = (problem.dims.map(|dim| dim.next_multiple_of(CHUNK)), 2 * isa.lanes());
        let (scores, rows) = (SCORE_WORDS.max(2 * BLOCK * width), key.max(value).max(BLOCK) * width);
        [key * width, value * width, key * BLOCK, value * BLOCK, scores, rows, key * MAX_GROUP]
    }

    pub fn words(problem: &Problem, isa: Isa) -> usize {
        Self::sizes(problem, isa).into_iter().map(carved).sum()
    }

    pub fn carve<'b: 'a>(rest: &mut &'b mut [u32], problem: &'a Problem, isa: Isa) -> Self {
        let [q, sums, keys, values, scores, rows, turns] = Self::sizes(problem, isa).map(|words| carve(rest, words));
        let (padded, cached) = (problem.dims.map(|dim| dim.next_multiple_of(CHUNK)), [keys, values]);
        Workspace {
            problem,
            isa,
            width: 2 * isa.lanes(),
            padded,
            q,
            sums,
            cached,
            is_across: false,
            sources: [Rows { region: Region::EMPTY, dtype: DType::F32, pitch: 0 }; 2],
            turns,
            scores,
            rows,
            is_masked: false,
            ahead: Default::default(),
        }
    }

    /// Where a query's values go before [`Workspace::start`].
    pub fn query(&mut self, query: usize) -> &mut [u32] {
        let row = &mut self.rows[query * self.padded[0]..][..self.padded[0]];
        row[self.problem.dims[0]..].fill(0.0);
        cast_slice_mut(row)
    }

    /// Whether these are enough to lie across the lanes.
    pub fn goes_across(&self, queries: &Queries) -> bool {
        queries.count * 3 > self.width
    }

    pub fn start(&mut self, queries: &Queries) {
        let (dim, scale) = (self.padded[0], self.problem.scale);
        self.is_across = self.goes_across(queries);
        let (used, rest) = self.rows.split_at_mut(queries.count * dim);
        dispatch!(self.isa, _simd => used.iter_mut().for_each(|value| *value *= scale));
        for which in (0..2).filter(|&which| self.padded[which] > self.problem.dims[which]) {
            self.cached[which].fill(0.0);
        }
        if self.is_across {
            rest[..(self.width - queries.count) * dim].fill(0.0);
            transpose(self.isa, [self.width, dim], (cast_slice(self.rows), dim), (cast_slice_mut(self.q), self.width));
            self.sums.fill(0.0);
        } else {
            self.q[..used.len()].copy_from_slice(used);
            self.sums[..queries.count * self.padded[1]].fill(0.0);
        }
    }

    /// Where a query's mask for the next block goes.
    pub fn mask(&mut self, query: usize) -> &mut [u32] {
        cast_slice_mut(&mut self.rows[query * BLOCK..][..BLOCK])
    }

    /// Takes the masks of a block of `len` positions, and says whether they leave any to see. `distinct` is the number of
    /// queries, or 1 if the first one's stands for all.
    pub fn accept_masks(&mut self, queries: &Queries, distinct: usize, len: usize) -> bool {
        let (given, others) = self.rows.as_chunks_mut::<BLOCK>().0[..queries.count].split_at_mut(distinct);
        dispatch!(self.isa, _simd => {
            let has_other = |than: f32| given.iter().any(|row| row[..len].iter().fold(false, |any, &bias| any | (bias != than)));
            self.is_masked = has_other(0.0);
            if self.is_masked {
                others.fill(given[0]);
            }
            has_other(f32::NEG_INFINITY)
        })
    }

    /// Takes the block that another has fetched, where the queries of both lie across the lanes.
    pub fn take_block(&mut self, from: &mut Self) {
        std::mem::swap(&mut self.cached, &mut from.cached);
    }

    /// Each query's weighted sums.
    pub fn results(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let (pitch, dim) = (self.padded[1], self.problem.dims[1]);
        let rows = if self.is_across {
            transpose(
                self.isa,
                [pitch, self.width],
                (cast_slice(self.sums), self.width),
                (cast_slice_mut(self.rows), pitch),
            );
            &mut *self.rows
        } else {
            &mut *self.sums
        };
        rows.chunks_exact_mut(pitch).map(move |row| &mut row[..dim])
    }

    /// Takes all of a block's keys (`which` is 0) or values, from memory that stays as it is until they are absorbed.
    pub fn lend(&mut self, which: usize, dtype: DType, region: Region, pitch: usize) {
        if self.is_across || self.padded[which] > self.problem.dims[which] {
            return self.fill(which, 0, dtype, region.get(0, region.len()), pitch);
        }
        self.sources[which] = Rows { region, dtype, pitch: pitch * dtype.size() };
    }

    /// Widens keys (`which` is 0) or values, `pitch` elements apart, into the block from position `first`.
    pub fn fill(&mut self, which: usize, first: usize, dtype: DType, rows: &[u8], pitch: usize) {
        #[inline(always)]
        fn typed(
            isa: Isa,
            dtype: DType,
            rows: &[u8],
            [dim, pitch, down, across]: [usize; 4],
            slots: &mut [[u32; CHUNK]],
        ) {
            let (size, whole) = (dtype.size(), dim / CHUNK);
            for (position, row) in rows.chunks(pitch * size).enumerate() {
                for chunk in 0..whole {
                    decode(
                        isa,
                        dtype,
                        &row[chunk * CHUNK * size..][..CHUNK * size],
                        &mut slots[chunk * across + position * down],
                    );
                }
                if whole * CHUNK < dim {
                    decode(
                        isa,
                        dtype,
                        &row[whole * CHUNK * size..dim * size],
                        &mut slots[whole * across + position * down][..dim % CHUNK],
                    );
                }
            }
        }
        let [down, across] = if self.is_across { [1, BLOCK] } else { [self.padded[which] / CHUNK, 1] };
        let slots = &mut cast_slice_mut::<f32, u32>(self.cached[which]).as_chunks_mut::<CHUNK>().0[first * down..];
        let shape = [self.problem.dims[which], pitch, down, across];
        dispatch!(self.isa, _simd => match dtype {
            DType::BF16 => typed(self.isa, DType::BF16, rows, shape, slots),
            DType::F16 => typed(self.isa, DType::F16, rows, shape, slots),
            _ => typed(self.isa, DType::F32, rows, shape, slots),
        });
        let region = Region::of(cast_slice(self.cached[which]));
        self.sources[which] = Rows { region, dtype: DType::F32, pitch: 4 * self.padded[which] };
    }

    /// Adds the block, which holds these positions, to every query.
    pub fn absorb(&mut self, queries: &mut Queries, positions: Range<usize>) {
        let len = positions.len();
        // What lies past them gets no weight, but NaN times zero is not zero.
        if self.is_across && !len.is_multiple_of(CHUNK) {
            for chunk in self.cached.iter_mut().flat_map(|cached| cached.as_chunks_mut::<{ BLOCK * CHUNK }>().0) {
                chunk[len * CHUNK..len.next_multiple_of(CHUNK) * CHUNK].fill(0.0);
            }
        }
        let within = |edge: u32| edge.saturating_sub(positions.start as u32).min(len as u32);
        let seen = Seen { len, starts: queries.starts.map(within), ends: queries.ends.map(within) };
        if self.is_across {
            dispatch!(self.isa, simd => self.absorb_across(simd, queries, &seen));
        } else {
            dispatch!(self.isa, simd => self.absorb_each(simd, queries, &seen));
        }
    }

    #[inline(always)]
    fn absorb_across<S: Simd>(&mut self, simd: S, queries: &mut Queries, seen: &Seen) {
        if const { micro::max_rows(S::f32s::LEN) >= 8 } {
            self.absorb_panel::<S, 8>(simd, queries, seen);
        } else {
            self.absorb_panel::<S, 4>(simd, queries, seen);
        }
    }

    #[inline(always)]
    fn absorb_panel<S: Simd, const ROWS: usize>(&mut self, simd: S, queries: &mut Queries, seen: &Seen) {
        let (lanes, width) = (S::f32s::LEN, 2 * S::f32s::LEN);
        let (scores, mask) = self.scores.split_at_mut(seen.len.next_multiple_of(CHUNK) * width);
        for (tile, out) in scores.chunks_exact_mut(ROWS * width).enumerate() {
            let sums = micro::multiply::<S, F32, ROWS, false>(
                simd,
                &self.cached[0][tile * ROWS * CHUNK..],
                BLOCK * CHUNK,
                cast_slice(self.q),
                || (),
            );
            sums.as_flattened().iter().zip(out.chunks_exact_mut(lanes)).for_each(|(sum, out)| sum.store_slice(out));
        }
        if self.is_masked {
            transpose(
                self.isa,
                [width, scores.len() / width],
                (cast_slice(self.rows), BLOCK),
                (cast_slice_mut(mask), width),
            );
        }
        adjust(self.problem, scores, self.is_masked.then_some(mask));

        let decay = queries.weigh(simd, scores, seen);
        for (tile, out) in self.sums.chunks_exact_mut(ROWS * width).enumerate() {
            let values = &self.cached[1][tile * ROWS / CHUNK * BLOCK * CHUNK + tile * ROWS % CHUNK..];
            let mut sums =
                micro::multiply::<S, F32, ROWS, true>(simd, values, CHUNK * CHUNK, cast_slice(scores), || ());
            let mut all = sums[0];
            for sum in &sums[1..] {
                all = [all[0] + sum[0], all[1] + sum[1]];
            }
            if (all[0] + all[1]).is_nan().any_true() {
                let exact: [_; ROWS] = seen.weigh(values, scores, width);
                for (sum, exact) in sums.iter_mut().zip(&exact) {
                    *sum =
                        [S::f32s::from_slice(simd, &exact[..lanes]), S::f32s::from_slice(simd, &exact[lanes..width])];
                }
            }
            for (i, (sum, out)) in sums.as_flattened().iter().zip(out.chunks_exact_mut(lanes)).enumerate() {
                S::f32s::from_slice(simd, out).mul_add(decay[i % 2], *sum).store_slice(out);
            }
        }
    }
}

/// Caps scores and adds their mask, where there are those.
#[inline(always)]
fn adjust(problem: &Problem, scores: &mut [f32], mask: Option<&[f32]>) {
    if let Some(cap) = problem.soft_cap {
        for score in scores.iter_mut() {
            *score = cap * math::tanh(*score / cap);
        }
    }
    if let Some(mask) = mask {
        scores.iter_mut().zip(mask).for_each(|(score, bias)| *score += bias);
    }
}
