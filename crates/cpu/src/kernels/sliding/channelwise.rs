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
use crate::kernels::program::Tile;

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
        (BLOCK_VALUES / self.channels).max(1)
    }

    /// Folds one vector of channels of each of `N` windows.
    #[inline(always)]
    fn vectors<S: Simd, const N: usize>(
        &self,
        simd: S,
        (image, origin, apart): (&[f32], usize, usize),
        weights: &[f32],
        taps: &[Tap],
    ) -> [S::f32s; N] {
        let load = |from: &[f32], at: usize| S::f32s::from_slice(simd, &from[at..at + S::f32s::LEN]);
        let mut folded = [S::f32s::splat(simd, if self.is_max { f32::NEG_INFINITY } else { 0.0 }); N];
        for &(pixel, weight) in taps {
            let weight = if self.weights.is_some() { load(weights, weight) } else { S::f32s::splat(simd, 1.0) };
            for (i, folded) in folded.iter_mut().enumerate() {
                let x = load(image, origin.wrapping_add(pixel) + i * apart);
                *folded = if self.is_max { max::<S>(*folded, x) } else { x.mul_add(weight, *folded) };
            }
        }
        folded
    }

    /// Folds the channels of `N` windows, `step` apart, into rows of `out`.
    #[inline(always)]
    fn windows<S: Simd, const N: usize>(
        &self,
        simd: S,
        (image, origin, step): (&[f32], usize, usize),
        weights: &[f32],
        taps: &[Tap],
        out: &mut [f32],
    ) {
        let (lanes, width) = (S::f32s::LEN, out.len() / N);
        if width < lanes {
            for (i, out) in out.iter_mut().enumerate() {
                let (first, channel) = (origin.wrapping_add(i / width * step + i % width), i % width);
                let values = taps.iter().map(|&(pixel, weight)| {
                    image[first.wrapping_add(pixel)] * weights.get(weight + channel).unwrap_or(&1.0)
                });
                let larger = |a: f32, b: f32| if a > b || a.is_nan() { a } else { b };
                *out =
                    if self.is_max { values.fold(f32::NEG_INFINITY, larger) } else { values.fold(0.0, |a, b| a + b) };
            }
            return;
        }
        // The last vector overlaps the one before it.
        for channel in (0..width).step_by(lanes).map(|channel| channel.min(width - lanes)) {
            let (source, weights) =
                ((image, origin.wrapping_add(channel), step), weights.get(channel..).unwrap_or(&[]));
            for (i, folded) in self.vectors::<S, N>(simd, source, weights, taps).into_iter().enumerate() {
                folded.store_slice(&mut out[i * width + channel..][..lanes]);
            }
        }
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
            let mut origin = run.origin.wrapping_add(first);
            for out in results[run.windows.start * width..run.windows.end * width].chunks_mut(4 * width) {
                if out.len() == 4 * width {
                    self.windows::<_, 4>(simd, (image, origin, run.step), weights, &taps, out);
                    origin = origin.wrapping_add(4 * run.step);
                    continue;
                }
                for out in out.chunks_mut(width) {
                    self.windows::<_, 1>(simd, (image, origin, 0), weights, &taps, out);
                    origin = origin.wrapping_add(run.step);
                }
            }
        }));
        finish.run(block.clone(), results, width);
    }
}
