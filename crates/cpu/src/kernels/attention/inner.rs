//! Attention's arithmetic on one block of positions.
//!
//! Many queries lie across the lanes of a panel: both products are then the matmul's micro-kernel, and the softmax
//! needs no sum across lanes. A few queries are taken one by one, with a head's values across the lanes.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use tilewright_graph::{DType, math};

use crate::kernels::micro::{self, CHUNK, F32};
use crate::kernels::rows::Softmax;
use crate::kernels::{carve, carved};

/// Positions in a block.
pub const BLOCK: usize = 64;
/// The widest panel.
const MAX_WIDTH: usize = 32;

/// Queries of one sequence, with their running softmaxes.
pub struct Queries {
    count: usize,
    /// The first position that each does not see.
    pub ends: [u32; MAX_WIDTH],
    max: [f32; MAX_WIDTH],
    total: [f32; MAX_WIDTH],
}

impl Queries {
    pub fn new(count: usize) -> Self {
        Queries { count, ends: [0; MAX_WIDTH], max: [Softmax::EMPTY.max; MAX_WIDTH], total: [0.0; MAX_WIDTH] }
    }

    pub fn softmax(&self, query: usize) -> Softmax {
        Softmax { max: self.max[query], total: self.total[query] }
    }
}

/// A task's arrays. Heads are padded to whole chunks.
pub struct Workspace<'a> {
    dim: usize,
    width: usize,
    /// Scaled queries and their weighted sums: `[dim][width]` across lanes, else `[width][dim]`.
    q: &'a mut [f32],
    sums: &'a mut [f32],
    /// Keys, then values, as `[dim / CHUNK][BLOCK][CHUNK]`.
    cached: [&'a mut [f32]; 2],
    scores: &'a mut [f32],
}

impl<'a> Workspace<'a> {
    fn sizes(dim: usize, width: usize) -> [usize; 5] {
        let padded = dim.next_multiple_of(CHUNK);
        [padded * width, padded * width, padded * BLOCK, padded * BLOCK, (BLOCK * width).max(dim)]
    }

    pub fn words(dim: usize, width: usize) -> usize {
        Self::sizes(dim, width).into_iter().map(carved).sum()
    }

    pub fn carve(rest: &mut &'a mut [u32], dim: usize, width: usize) -> Self {
        let [q, sums, keys, values, scores] = Self::sizes(dim, width).map(|words| carve(rest, words));
        if !dim.is_multiple_of(CHUNK) {
            keys.fill(0.0);
            values.fill(0.0);
        }
        Workspace { dim, width, q, sums, cached: [keys, values], scores }
    }

    fn padded(&self) -> usize {
        self.dim.next_multiple_of(CHUNK)
    }

    fn is_across_lanes(&self, queries: &Queries) -> bool {
        queries.count * 3 > self.width
    }

    /// Where a query's first value is in `q` and `sums`, and the step to its next.
    fn layout(&self, queries: &Queries, query: usize) -> (usize, usize) {
        if self.is_across_lanes(queries) { (query, self.width) } else { (query * self.padded(), 1) }
    }

    /// Sets up one query; they come in order.
    pub fn start(&mut self, queries: &Queries, query: usize, q: &[f32], scale: f32) {
        if query == 0 {
            let used = self.padded() * if self.is_across_lanes(queries) { self.width } else { queries.count };
            self.q[..used].fill(0.0);
            self.sums[..used].fill(0.0);
        }
        let (first, step) = self.layout(queries, query);
        self.q[first..].iter_mut().step_by(step).zip(q).for_each(|(slot, value)| *slot = value * scale);
    }

    /// A query's weighted sums.
    pub fn result(&mut self, queries: &Queries, query: usize) -> &mut [f32] {
        let ((first, step), out) = (self.layout(queries, query), &mut self.scores[..self.dim]);
        out.iter_mut().zip(self.sums[first..].iter().step_by(step)).for_each(|(out, sum)| *out = *sum);
        out
    }

    /// Widens stored keys (`which` is 0) or values into the block, from position `first`.
    #[inline(always)]
    pub fn fill(&mut self, which: usize, first: usize, dtype: DType, rows: &[u8]) {
        let (slots, _) = cast_slice_mut::<f32, u32>(self.cached[which]).as_chunks_mut::<CHUNK>();
        let (size, whole) = (dtype.size(), self.dim / CHUNK);
        for (position, row) in (first..).zip(rows.chunks_exact(self.dim * size)) {
            for chunk in 0..whole {
                dtype.decode(&row[chunk * CHUNK * size..][..CHUNK * size], &mut slots[chunk * BLOCK + position]);
            }
            if whole * CHUNK < self.dim {
                dtype.decode(&row[whole * CHUNK * size..], &mut slots[whole * BLOCK + position][..self.dim % CHUNK]);
            }
        }
    }

    /// Adds the block, which holds these positions, to every query.
    pub fn absorb<S: Simd>(&mut self, simd: S, queries: &mut Queries, positions: Range<usize>) {
        // What lies past them gets no weight, but NaN times zero is not zero.
        self.cached[1].chunks_exact_mut(BLOCK * CHUNK).for_each(|chunk| chunk[positions.len() * CHUNK..].fill(0.0));
        let seen = queries.ends.map(|end| (end as usize).saturating_sub(positions.start).min(positions.len()) as u32);
        if !self.is_across_lanes(queries) {
            simd.vectorize(
                #[inline(always)]
                || self.absorb_each(simd, queries, &seen),
            );
        } else if const { micro::max_rows(S::f32s::LEN) >= 8 } {
            simd.vectorize(
                #[inline(always)]
                || self.absorb_panel::<S, 8>(simd, queries, &seen),
            );
        } else {
            simd.vectorize(
                #[inline(always)]
                || self.absorb_panel::<S, 4>(simd, queries, &seen),
            );
        }
    }

    #[inline(always)]
    fn absorb_panel<S: Simd, const ROWS: usize>(&mut self, simd: S, queries: &mut Queries, seen: &[u32; MAX_WIDTH]) {
        let (lanes, width) = (S::f32s::LEN, 2 * S::f32s::LEN);
        let scores = &mut self.scores[..BLOCK * width];
        for (tile, out) in scores.chunks_exact_mut(ROWS * width).enumerate() {
            let sums = micro::multiply::<S, F32, ROWS, false, false>(
                simd,
                &self.cached[0][tile * ROWS * CHUNK..],
                BLOCK * CHUNK,
                cast_slice(self.q),
            );
            sums.as_flattened().iter().zip(out.chunks_exact_mut(lanes)).for_each(|(sum, out)| sum.store_slice(out));
        }

        let (mut max, mut decay) = (queries.max, [0.0; MAX_WIDTH]);
        for (position, row) in (0u32..).zip(scores.chunks_exact_mut(width)) {
            for lane in 0..width {
                row[lane] = if position < seen[lane] { row[lane] } else { f32::NEG_INFINITY };
                max[lane] = if row[lane] > max[lane] { row[lane] } else { max[lane] };
            }
        }
        for lane in 0..width {
            decay[lane] = math::exp(queries.max[lane] - max[lane]);
        }
        let mut total = [0.0; MAX_WIDTH];
        for row in scores.chunks_exact_mut(width) {
            for lane in 0..width {
                row[lane] = math::exp(row[lane] - max[lane]);
                total[lane] += row[lane];
            }
        }
        queries.max = max;
        for lane in 0..width {
            queries.total[lane] = queries.total[lane] * decay[lane] + total[lane];
        }

        let decay = [S::f32s::from_slice(simd, &decay[..lanes]), S::f32s::from_slice(simd, &decay[lanes..width])];
        for (tile, out) in self.sums.chunks_exact_mut(ROWS * width).enumerate() {
            let values = &self.cached[1][tile * ROWS / CHUNK * BLOCK * CHUNK + tile * ROWS % CHUNK..];
            let sums = micro::multiply::<S, F32, ROWS, true, false>(simd, values, CHUNK * CHUNK, cast_slice(scores));
            for (i, (sum, out)) in sums.as_flattened().iter().zip(out.chunks_exact_mut(lanes)).enumerate() {
                S::f32s::from_slice(simd, out).mul_add(decay[i % 2], *sum).store_slice(out);
            }
        }
    }

    #[inline(always)]
    fn absorb_each<S: Simd>(&mut self, simd: S, queries: &mut Queries, seen: &[u32; MAX_WIDTH]) {
        const WAYS: usize = 4;
        let (padded, zero) = (self.padded(), f32x16::splat(simd, 0.0));
        let [keys, values] = [0, 1].map(|which| self.cached[which].as_chunks::<CHUNK>().0.as_chunks::<BLOCK>().0);
        for (query, &seen) in seen[..queries.count].iter().enumerate() {
            let seen = seen as usize;
            let (q, _) = self.q[query * padded..][..padded].as_chunks::<CHUNK>();
            let mut scores = [f32::NEG_INFINITY; BLOCK];
            for first in (0..seen).step_by(WAYS) {
                let mut sums = [zero; WAYS];
                for (q, keys) in q.iter().zip(keys) {
                    for way in 0..WAYS {
                        sums[way] = f32x16::load_array_ref(simd, &keys[first + way])
                            .mul_add(f32x16::load_array_ref(simd, q), sums[way]);
                    }
                }
                for way in 0..WAYS {
                    scores[first + way] = sums[way].reduce_sum();
                }
            }
            scores[seen..].fill(f32::NEG_INFINITY);
            let mut softmax = queries.softmax(query);
            let decay = softmax.absorb(&mut scores);
            (queries.max[query], queries.total[query]) = (softmax.max, softmax.total);

            for (out, values) in self.sums[query * padded..][..padded].chunks_exact_mut(CHUNK).zip(values) {
                let mut sums = [zero; WAYS];
                for first in (0..seen).step_by(WAYS) {
                    for way in 0..WAYS {
                        sums[way] =
                            f32x16::load_array_ref(simd, &values[first + way]).mul_add(scores[first + way], sums[way]);
                    }
                }
                f32x16::from_slice(simd, out)
                    .mul_add(decay, (sums[0] + sums[1]) + (sums[2] + sums[3]))
                    .store_slice(out);
            }
        }
    }
}
