//! A block of positions for a few queries, one by one, with a head's values across the lanes.
//!
//! This is decoding, where each key is used only a few times, so the next block is asked for evenly through the work.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::{BLOCK, Queries, Seen, Workspace, adjust};
use crate::kernels::micro::CHUNK;
use crate::memory::{Region, prefetch};

/// Sums that are carried side by side.
const WAYS: usize = 8;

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

/// Sums of neighbouring lanes: those of `a`, and then those of `b`.
#[inline(always)]
fn halved<S: Simd>(a: f32x16<S>, b: f32x16<S>) -> f32x16<S> {
    a.unzip_low(b) + a.unzip_high(b)
}

impl Workspace<'_> {
    #[inline(always)]
    pub(super) fn absorb_each<S: Simd>(&mut self, simd: S, queries: &mut Queries, seen: &Seen) {
        let ([padded, padded_value], zero) = (self.padded, f32x16::splat(simd, 0.0));
        let [keys, values] = [0, 1].map(|which| self.cached[which].as_chunks::<CHUNK>().0.as_chunks::<BLOCK>().0);
        let [mut next_keys, mut next_values] = self.ahead;
        let key_share = next_keys.share(queries.count * BLOCK / WAYS);
        let value_share = next_values.share(queries.count * values.len() * BLOCK / (2 * WAYS));
        for query in 0..queries.count {
            let (start, seen) = (seen.starts[query] as usize, seen.ends[query] as usize);
            let (q, _) = self.q[query * padded..][..padded].as_chunks::<CHUNK>();
            let mut scores = [f32::NEG_INFINITY; BLOCK];
            for (index, out) in scores.as_chunks_mut::<CHUNK>().0.iter_mut().enumerate().take(seen.div_ceil(CHUNK)) {
                let mut halves = [zero; CHUNK / WAYS];
                for (half, first) in halves.iter_mut().zip([index * CHUNK, index * CHUNK + WAYS]) {
                    next_keys.ask(key_share);
                    let mut s = [zero; WAYS];
                    for (q, keys) in q.iter().zip(keys) {
                        for (sum, key) in s.iter_mut().zip(&keys[first..first + WAYS]) {
                            *sum = f32x16::load_array_ref(simd, key).mul_add(f32x16::load_array_ref(simd, q), *sum);
                        }
                    }
                    *half = halved(
                        halved(halved(s[0], s[1]), halved(s[2], s[3])),
                        halved(halved(s[4], s[5]), halved(s[6], s[7])),
                    );
                }
                halved(halves[0], halves[1]).store_slice(out);
            }
            adjust(self.problem, &mut scores, &self.rows[query * BLOCK..]);
            if seen - start < BLOCK {
                scores[..start].fill(f32::NEG_INFINITY);
                scores[seen..].fill(f32::NEG_INFINITY);
            }
            let mut softmax = queries.softmax(query);
            let decay = softmax.absorb(&mut scores);
            (queries.max[query], queries.total[query]) = (softmax.max, softmax.total);

            for (out, values) in self.sums[query * padded_value..][..padded_value].chunks_exact_mut(CHUNK).zip(values) {
                let ((values, last_values), (weights, last_weights)) =
                    (values[start..seen].as_chunks::<{ 2 * WAYS }>(), scores[start..seen].as_chunks::<{ 2 * WAYS }>());
                let mut s = [zero; WAYS];
                for (values, weights) in values.iter().zip(weights) {
                    next_values.ask(value_share);
                    for way in 0..2 * WAYS {
                        s[way % WAYS] = f32x16::load_array_ref(simd, &values[way]).mul_add(weights[way], s[way % WAYS]);
                    }
                }
                for (value, &weight) in last_values.iter().zip(last_weights) {
                    s[0] = f32x16::load_array_ref(simd, value).mul_add(weight, s[0]);
                }
                let total = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
                f32x16::from_slice(simd, out).mul_add(decay, total).store_slice(out);
            }
        }
    }
}
