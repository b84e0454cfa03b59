//! A block of positions for a few queries, with a head's values across the lanes.
//!
//! This is decoding, where each key is used only a few times. So keys and values are read where they lie, once for all
//! the queries that see the same ones, and the next block is asked for evenly through the work.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use fearless_simd::prelude::*;
use fearless_simd::{f32x8, f32x16};
use tilewright_graph::DType;

use super::{BLOCK, Queries, Seen, Workspace, adjust};
use crate::Isa;
use crate::kernels::decode;
use crate::kernels::micro::CHUNK;
use crate::memory::{Region, prefetch};

/// The most queries that go together.
pub const MAX_GROUP: usize = 4;
/// The positions whose weighted values are summed in one chain.
const STRETCH: usize = 8;

/// For each query and position, eight parts of its score.
type Partial = [[[f32; 8]; BLOCK]; MAX_GROUP];
/// The room for those, and for the scores.
pub const SCORE_WORDS: usize = size_of::<Partial>() / 4 + MAX_GROUP * BLOCK;

/// Memory that will be read soon.
#[derive(Clone, Copy)]
pub struct Ahead {
    region: Region,
    asked: usize,
}

impl Default for Ahead {
    fn default() -> Self {
        Ahead::new(Region::EMPTY)
    }
}

impl Ahead {
    pub fn new(region: Region) -> Self {
        Ahead { region, asked: 0 }
    }

    /// The bytes to ask for in each of this many steps.
    fn share(&self, steps: usize) -> usize {
        self.region.len().div_ceil(steps).next_multiple_of(64)
    }

    #[inline(always)]
    fn ask(&mut self, bytes: usize) {
        let bytes = bytes.min(self.region.len() - self.asked);
        prefetch(self.region.get::<u8>(0, 0), self.asked, bytes);
        self.asked += bytes;
    }
}

/// A block's keys or values, a row for each position, of whole chunks.
#[derive(Clone, Copy)]
pub struct Rows {
    pub region: Region,
    pub dtype: DType,
    /// In bytes.
    pub pitch: usize,
}

/// Calls `function::<S, COUNT>` with a number of queries, and with the rows' type as a constant.
macro_rules! specialised {
    ($function:ident($simd:ident, $count:expr, $rows:expr, $($argument:expr),*)) => {
        match $count {
            1 => specialised!(@ $function 1 ($simd, $rows, $($argument),*)),
            2 => specialised!(@ $function 2 ($simd, $rows, $($argument),*)),
            3 => specialised!(@ $function 3 ($simd, $rows, $($argument),*)),
            _ => specialised!(@ $function MAX_GROUP ($simd, $rows, $($argument),*)),
        }
    };
    (@ $function:ident $count:tt ($simd:ident, $rows:expr, $($argument:expr),*)) => {
        match $rows.dtype {
            DType::BF16 => $function::<S, $count>($simd, Rows { dtype: DType::BF16, ..$rows }, $($argument),*),
            DType::F16 => $function::<S, $count>($simd, Rows { dtype: DType::F16, ..$rows }, $($argument),*),
            _ => $function::<S, $count>($simd, Rows { dtype: DType::F32, ..$rows }, $($argument),*),
        }
    };
}

#[inline(always)]
fn chunk<S: Simd>(simd: S, dtype: DType, bytes: &[u8]) -> f32x16<S> {
    let mut words = [0; CHUNK];
    decode(Isa(simd.level(), false), dtype, &bytes[..CHUNK * dtype.size()], &mut words);
    f32x16::load_array_ref(simd, &bytemuck::cast(words))
}

/// Leaves, for each position and query, products whose lanes add up to the score.
#[inline(always)]
fn multiply<S: Simd, const COUNT: usize>(
    simd: S,
    keys: Rows,
    positions: Range<usize>,
    q: &[[f32; CHUNK]],
    partial: &mut Partial,
    next: &mut Ahead,
) {
    let (chunks, size, share) = (q.len() / COUNT, CHUNK * keys.dtype.size(), next.share(positions.len().div_ceil(2)));
    for first in positions.clone().step_by(2) {
        next.ask(share);
        let pair = [first, (first + 1).min(positions.end - 1)];
        let [low, high] = pair.map(|at| keys.region.get::<u8>(at * keys.pitch, chunks * size).chunks_exact(size));
        let mut sums = [[f32x16::splat(simd, 0.0); 2]; COUNT];
        for ((low, high), q) in low.zip(high).zip(q.as_chunks::<COUNT>().0) {
            let keys = [chunk(simd, keys.dtype, low), chunk(simd, keys.dtype, high)];
            for (sums, q) in sums.iter_mut().zip(q) {
                let q = f32x16::load_array_ref(simd, q);
                *sums = [keys[0].mul_add(q, sums[0]), keys[1].mul_add(q, sums[1])];
            }
        }
        for (sums, partial) in sums.iter().zip(partial.iter_mut()) {
            for (sum, at) in sums.iter().zip(pair) {
                let (low, high) = sum.split();
                (low + high).store_slice(&mut partial[at]);
            }
        }
    }
}

/// Adds the weighted values to each query's sums, which first shrink.
#[inline(always)]
fn accumulate<S: Simd, const COUNT: usize>(
    simd: S,
    values: Rows,
    positions: Range<usize>,
    (weights, decays): (&[[f32; BLOCK]; MAX_GROUP], [f32; MAX_GROUP]),
    out: &mut [[f32; CHUNK]],
    next: &mut Ahead,
) {
    let (chunks, size) = (out.len() / COUNT, CHUNK * values.dtype.size());
    let (share, len) =
        (next.share(chunks * positions.len().div_ceil(STRETCH)), (positions.len() - 1) * values.pitch + size);
    for index in 0..chunks {
        let bytes = values.region.get::<u8>(positions.start * values.pitch + index * size, len);
        let mut sums = [f32x16::splat(simd, 0.0); COUNT];
        for first in (0..positions.len()).step_by(STRETCH) {
            next.ask(share);
            // Each stretch has sums of its own, so that one need not wait for the one before.
            let mut own = [f32x16::splat(simd, 0.0); COUNT];
            for at in first..positions.len().min(first + STRETCH) {
                let value = chunk(simd, values.dtype, &bytes[at * values.pitch..]);
                for (sum, weights) in own.iter_mut().zip(weights) {
                    *sum = value.mul_add(weights[(positions.start + at) % BLOCK], *sum);
                }
            }
            sums.iter_mut().zip(own).for_each(|(sum, own)| *sum += own);
        }
        for (query, sum) in sums.into_iter().enumerate() {
            let out = &mut out[query * chunks + index];
            f32x16::load_array_ref(simd, out).mul_add(decays[query], sum).store_slice(out);
        }
    }
}

/// The sum of each of eight vectors' lanes.
#[inline(always)]
fn totals<S: Simd>(simd: S, vectors: &[[f32; 8]; 8]) -> f32x8<S> {
    /// Sums of neighbouring lanes: those of `a`, and then those of `b`.
    #[inline(always)]
    fn halved<S: Simd>(a: f32x8<S>, b: f32x8<S>) -> f32x8<S> {
        a.unzip_low(b) + a.unzip_high(b)
    }
    let mut pairs = [f32x8::splat(simd, 0.0); 4];
    for (sum, [a, b]) in pairs.iter_mut().zip(vectors.as_chunks().0) {
        *sum = halved(f32x8::load_array_ref(simd, a), f32x8::load_array_ref(simd, b));
    }
    halved(halved(pairs[0], pairs[1]), halved(pairs[2], pairs[3]))
}

impl Workspace<'_> {
    #[inline(always)]
    pub(super) fn absorb_each<S: Simd>(&mut self, simd: S, queries: &mut Queries, seen: &Seen) {
        let ([keys, values], [mut next_keys, mut next_values]) = (self.sources, self.ahead);
        let ([chunks, value_chunks], mut end) = (self.padded.map(|padded| padded / CHUNK), 0);
        let (partial, rest) = self.scores.split_at_mut(size_of::<Partial>() / 4);
        let partial: &mut Partial = bytemuck::from_bytes_mut(cast_slice_mut(partial));
        let scores: &mut [[f32; BLOCK]; MAX_GROUP] = rest.as_chunks_mut().0.first_chunk_mut().expect("there is room");
        while end < queries.count {
            let visible = |query: usize| seen.starts[query] as usize..seen.ends[query] as usize;
            let (first, positions) = (end, visible(end));
            let count = (first..queries.count).take(MAX_GROUP).take_while(|&query| visible(query) == positions).count();
            end += count;
            if positions.is_empty() {
                continue;
            }
            // The queries take turns, chunk by chunk.
            let (q, turns) = (self.q.as_chunks::<CHUNK>().0, &mut self.turns.as_chunks_mut().0[..count * chunks]);
            for (index, turns) in turns.chunks_exact_mut(count).enumerate() {
                (first..).zip(turns).for_each(|(query, turn)| *turn = q[query * chunks + index]);
            }
            specialised!(multiply(simd, count, keys, positions.clone(), turns, partial, &mut next_keys));
            let mut decays = [0.0; MAX_GROUP];
            for (((query, partial), scores), decay) in (first..end).zip(&*partial).zip(&mut *scores).zip(&mut decays) {
                for (vectors, out) in partial.as_chunks().0.iter().zip(scores.as_chunks_mut::<8>().0) {
                    totals(simd, vectors).store_slice(out);
                }
                adjust(self.problem, scores, self.is_masked.then(|| &self.rows[query * BLOCK..]));
                if positions.len() < BLOCK {
                    scores[..positions.start].fill(f32::NEG_INFINITY);
                    scores[positions.end..].fill(f32::NEG_INFINITY);
                }
                let mut softmax = queries.softmax(query);
                *decay = softmax.absorb(scores);
                (queries.max[query], queries.total[query]) = (softmax.max, softmax.total);
            }
            let sums = &mut self.sums.as_chunks_mut().0[first * value_chunks..end * value_chunks];
            specialised!(accumulate(simd, count, values, positions, (scores, decays), sums, &mut next_values));
        }
    }
}
