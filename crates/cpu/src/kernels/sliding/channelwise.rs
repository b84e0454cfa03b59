//! Pooling and depthwise convolution: vectors run along the channels, and each is folded over the taps in a register.

use bytemuck::cast_slice_mut;
use fearless_simd::prelude::*;
use smallvec::SmallVec;
use tilewright_graph::{Fold, ReduceOp, Sliding};

use super::windows::Windows;
use super::{Blocking, Finish, Method};
use crate::isa::{Isa, dispatch};
use crate::kernels::Io;
use crate::kernels::fold::max;
use crate::kernels::program::{Tile, unrolled};

/// The results that wait for the epilogue together.
const BLOCK_VALUES: usize = 4096;

pub struct Channelwise {
    windows: Windows,
    count: usize,
    channels: usize,
    is_max: bool,
    /// The weights' input, their first element, and the step between taps.
    weights: Option<[usize; 3]>,
    isa: Isa,
}

/// Where a tap's pixel is from a window's origin, and where its weights are.
type Tap = (usize, usize);

/// Evenly spaced windows, from some channel on.
#[derive(Clone, Copy)]
struct Source<'a> {
    image: &'a [f32],
    origin: usize,
    step: usize,
    weights: &'a [f32],
    taps: &'a [Tap],
}

impl Channelwise {
    pub fn new(sliding: &Sliding, isa: Isa) -> Self {
        let weights = if let Fold::Weighted(weights) = &sliding.fold { weights.as_load() } else { None };
        Channelwise {
            windows: Windows::new(sliding),
            count: sliding.windows(),
            channels: sliding.channels(),
            is_max: sliding.fold == Fold::Plain(ReduceOp::Max),
            weights: weights.map(|(input, view)| [input, view.offset, view.strides[0]]),
            isa,
        }
    }

    fn block(&self) -> usize {
        (BLOCK_VALUES / self.channels).max(12)
    }

    /// Folds `V` vectors of channels of each of `N` windows, into rows of `out` that are `pitch` apart.
    #[inline(always)]
    fn vectors<S: Simd, const N: usize, const V: usize>(
        &self,
        simd: S,
        Source { image, origin, step, weights, taps }: Source,
        (out, pitch): (&mut [f32], usize),
    ) {
        let (lanes, span) = (S::f32s::LEN, (N - 1) * step + V * S::f32s::LEN);
        let mut folded = [[S::f32s::splat(simd, if self.is_max { f32::NEG_INFINITY } else { 0.0 }); V]; N];
        macro_rules! fold {
            (|$weight:pat_param| $weights:expr, |$folded:ident, $x:ident, $v:pat_param| $result:expr) => {
                for &(pixel, $weight) in taps {
                    let (pixels, _weights) = (&image[origin.wrapping_add(pixel)..][..span], $weights);
                    unrolled!(at in [0 1 2 3 4 5 6 7 8 9 10 11] < N * V => {
                        let (i, v, first) = (at / V % N, at % V, at / V * step + at % V * lanes);
                        // SAFETY: `pixels` reaches to the end of the last window's last vector.
                        let $x = S::f32s::from_slice(simd, unsafe { pixels.get_unchecked(first..first + lanes) });
                        let ($folded, $v) = (folded[i][v], (_weights, v));
                        folded[i][v] = $result;
                    });
                }
            };
        }
        if self.weights.is_some() {
            fold!(|weight| &weights[weight..][..V * lanes], |sum, x, (weights, v)| {
                x.mul_add(S::f32s::from_slice(simd, &weights[v * lanes..][..lanes]), sum)
            });
        } else if self.is_max {
            fold!(|_| (), |top, x, _| max::<S>(top, x));
        } else {
            fold!(|_| (), |sum, x, _| sum + x);
        }
        unrolled!(at in [0 1 2 3 4 5 6 7 8 9 10 11] < N * V => {
            folded[at / V % N][at % V].store_slice(&mut out[at / V * pitch + at % V * lanes..][..lanes])
        });
    }

    /// Folds the channels of `N` windows, `V` vectors at a time, into rows of `out`.
    #[inline(never)]
    fn windows<S: Simd, const N: usize, const V: usize>(&self, simd: S, source: Source, out: &mut [f32]) {
        let (size, width) = (V * S::f32s::LEN, out.len() / N);
        simd.vectorize(
            #[inline(always)]
            || {
                // The last vectors overlap those before them.
                for channel in (0..width.div_ceil(size)).map(|index| (index * size).min(width - size)) {
                    let (origin, weights) = (source.origin.wrapping_add(channel), source.weights.get(channel..));
                    let source = Source { origin, weights: weights.unwrap_or(&[]), ..source };
                    self.vectors::<S, N, V>(simd, source, (&mut out[channel..], width));
                }
            },
        )
    }

    /// Folds one window of fewer channels than a vector has.
    fn narrow(&self, Source { image, origin, weights, taps, .. }: Source, out: &mut [f32]) {
        for (channel, out) in out.iter_mut().enumerate() {
            let values = taps.iter().map(|&(pixel, weight)| {
                image[origin.wrapping_add(pixel) + channel] * weights.get(weight + channel).unwrap_or(&1.0)
            });
            let larger = |a: f32, b: f32| if a > b || a.is_nan() { a } else { b };
            *out = if self.is_max { values.fold(f32::NEG_INFINITY, larger) } else { values.fold(0.0, |a, b| a + b) };
        }
    }

    /// Folds the first of `count` windows, or the first few, with enough sums at once to keep the processor busy.
    /// Returns how many.
    #[inline(always)]
    fn some<S: Simd>(&self, simd: S, source: Source, [count, width]: [usize; 2], out: &mut [f32]) -> usize {
        let taken = if count >= 4 && width >= S::f32s::LEN { 4 } else { 1 };
        let out = &mut out[..taken * width];
        match (taken, width / S::f32s::LEN) {
            (_, 0) => self.narrow(source, out),
            (4, 1) => self.windows::<S, 4, 1>(simd, source, out),
            (4, _) => self.windows::<S, 4, 2>(simd, source, out),
            (_, 1..4) => self.windows::<S, 1, 1>(simd, source, out),
            (_, 4..16) => self.windows::<S, 1, 4>(simd, source, out),
            _ => self.windows::<S, 1, 8>(simd, source, out),
        }
        taken
    }
}

impl Method for Channelwise {
    fn blocking(&self) -> Blocking {
        let (rows, depth) = (self.count, 4 * self.windows.taps.len());
        Blocking { rows, band: rows, block: self.block(), granules: [1, 64], strip: self.channels, depth }
    }

    fn scratch_words(&self) -> usize {
        self.block() * self.channels
    }

    fn fold(&self, block: &Tile, _: bool, io: &Io, scratch: &mut [u32], finish: Finish) {
        let (image, first, width) = (self.windows.image(io), block.columns.start, block.columns.len());
        let results: &mut [f32] = cast_slice_mut(&mut scratch[..block.rows.len() * width]);
        let (weights, pitch) = self.weights.map_or((&[][..], 0), |[input, offset, pitch]| {
            (io.inputs[input].get(offset + first, (self.windows.taps.len() - 1) * pitch + width), pitch)
        });
        let tap = |tap: usize| (self.windows.taps[tap], tap * pitch);
        let mut taps = SmallVec::<Tap, 64>::new();
        dispatch!(self.isa, simd => self.windows.visit(block.rows.clone(), #[inline(always)] |run| {
            taps.clear();
            match run.inside {
                Some(inside) => taps.extend(inside.iter().copied().map(tap)),
                None => taps.extend((0..self.windows.taps.len()).map(tap)),
            }
            let mut window = run.windows.start;
            while window < run.windows.end {
                let origin = run.origin.wrapping_add(first + (window - run.windows.start) * run.step);
                let source = Source { image, origin, step: run.step, weights, taps: &taps };
                let row = block.rows.start + window;
                let count = self.some(simd, source, [run.windows.end - window, width], &mut results[window * width..]);
                finish.streams.expect(row..row + count, block.columns.clone());
                window += count;
            }
        }));
        finish.run(block.clone(), results, width);
    }
}
