//! Winograd's F(4×4, 3×3): a patch of 4 by 4 outputs from 36 products for each pair of channels, in place of 144.
//!
//! The 6 by 6 inputs of each patch are transformed straight into the micro-kernel's layout, as 36 left operands. Each
//! meets its own transformed weights, and the 36 sums are transformed back. The interpolation points are 0, ±5/8, ±3/2
//! and infinity, which round less than the usual whole numbers.
//!
//! The transforms would spread an infinity or NaN over a patch, so such a patch is redone tap by tap.

use std::ops::Range;

use fearless_simd::prelude::*;
use tilewright_graph::{DType, Expr, Fold, Slide, Sliding, View};

use super::{Blocking, Finish, Finisher, Method};
use crate::isa::{Isa, dispatch};
use crate::kernels::column::{Panel, Staged, column, tiles};
use crate::kernels::micro::{self, CHUNK, Out};
use crate::kernels::program::Tile;
use crate::kernels::{Io, Packing, carve, carved, part, pieces};
use crate::memory::prefetch;

pub const POINTS: usize = 36;
const A: f32 = 0.625;
const B: f32 = 1.5;
/// The room for a block's transformed inputs.
const BLOCK_BYTES: usize = 384 << 10;
const STRIP: usize = 128;

pub struct Winograd {
    /// The image's input and view, and each axis' slide and size.
    input: usize,
    view: View,
    axes: [(Slide, usize); 2],
    batch: usize,
    channels: usize,
    weights: (usize, Packing),
    /// Where the plain weights are.
    plain: View,
    block: usize,
    isa: Isa,
}

/// An image of the batch, and the output at a patch's corner.
type Patch = (usize, [usize; 2]);

#[inline(always)]
fn plus<S: Simd>(simd: S, factor: f32, x: S::f32s, sum: S::f32s) -> S::f32s {
    x.mul_add(S::f32s::splat(simd, factor), sum)
}

#[inline(always)]
fn forward<S: Simd>(simd: S, d: [S::f32s; 6]) -> [S::f32s; 6] {
    let (both, either) = (A * A * B * B, -(A * A + B * B));
    let (even_a, odd_a) = (plus(simd, -B * B, d[2], d[4]), plus(simd, -B * B, d[1], d[3]));
    let (even_b, odd_b) = (plus(simd, -A * A, d[2], d[4]), plus(simd, -A * A, d[1], d[3]));
    [
        plus(simd, both, d[0], plus(simd, either, d[2], d[4])),
        plus(simd, A, odd_a, even_a),
        plus(simd, -A, odd_a, even_a),
        plus(simd, B, odd_b, even_b),
        plus(simd, -B, odd_b, even_b),
        plus(simd, both, d[1], plus(simd, either, d[3], d[5])),
    ]
}

#[inline(always)]
fn back<S: Simd>(simd: S, m: [S::f32s; 6]) -> [S::f32s; 4] {
    let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
    [
        m[0] + even_a + even_b,
        plus(simd, A, odd_a, odd_b * B),
        plus(simd, A * A, even_a, even_b * (B * B)),
        plus(simd, A * A * A, odd_a, plus(simd, B * B * B, odd_b, m[5])),
    ]
}

/// Packs one panel. `weight(column, depth)` is a plain weight; the panel's depth is point after point.
pub fn pack(channels: usize, [columns, width]: [usize; 2], weight: impl Fn(usize, usize) -> f32, out: &mut [u32]) {
    let (a, b, padded) = (f64::from(A), f64::from(B), channels.next_multiple_of(CHUNK));
    let [zero, at_a, at_b] =
        [a * a * b * b, 2.0 * a * a * (a * a - b * b), 2.0 * b * b * (b * b - a * a)].map(f64::recip);
    let spread = |g: [f64; 3]| {
        let (even_a, even_b) = (g[0] + a * a * g[2], g[0] + b * b * g[2]);
        let (odd_a, odd_b) = (a * g[1], b * g[1]);
        [
            g[0] * zero,
            (even_a + odd_a) * at_a,
            (even_a - odd_a) * at_a,
            (even_b + odd_b) * at_b,
            (even_b - odd_b) * at_b,
            g[2],
        ]
    };
    out.fill(0);
    let mut lines = vec![0; POINTS * width];
    for channel in 0..channels {
        for column in 0..columns {
            let rows =
                [0, 1, 2].map(|y| spread([0, 1, 2].map(|x| weight(column, (3 * y + x) * channels + channel).into())));
            for x in 0..6 {
                for (y, value) in spread(rows.map(|row| row[x])).into_iter().enumerate() {
                    lines[(6 * y + x) * width + column] = (value as f32).to_bits();
                }
            }
        }
        for (point, line) in lines.chunks(width).enumerate() {
            out[(point * padded + channel) * width..][..width].copy_from_slice(line);
        }
    }
}

// The transforms go down the columns of arrays of rows.
#[allow(clippy::needless_range_loop)]
impl Winograd {
    /// Whether it applies, and takes fewer cycles than the direct way by a rough count.
    pub fn pays(sliding: &Sliding, isa: Isa) -> bool {
        let is_plain = |slide: &Slide| (slide.taps, slide.stride, slide.dilation) == (3, 1, 1);
        let (Fold::Matrix(weights), [down, across]) = (&sliding.fold, &sliding.slides[..]) else { return false };
        let (channels, n, lanes) = (sliding.channels(), sliding.epilogue.width(), isa.lanes());
        let (padded, patches) =
            (channels.next_multiple_of(CHUNK), down.outputs.div_ceil(4) * across.outputs.div_ceil(4));
        let patches = patches * sliding.image.dims[0];
        // Reading the transformed weights from memory costs as much as this many patches.
        let products = POINTS * padded * n * (patches + 12) / (2 * lanes);
        let cycles = products + patches * (150 * padded + 100 * n) / lanes;
        let fits = is_plain(down) && is_plain(across) && sliding.groups() == 1 && weights.dtype() == DType::F32;
        fits && channels >= 8 && cycles < 9 * channels * n * (sliding.windows() + 12) / (2 * lanes)
    }

    pub fn new(sliding: &Sliding, matrix: &Expr, isa: Isa) -> Self {
        let ((input, view), channels, tile) = (sliding.source(), sliding.channels(), micro::max_rows(isa.lanes()));
        let (weights, packing) = Packing::of(matrix, 2 * isa.lanes());
        let packing = packing.transformed(channels);
        // Weights that do not stay in L2 should meet many patches each time that they are read.
        let tiles = BLOCK_BYTES / (4 * POINTS * tile * channels.next_multiple_of(CHUNK));
        let tiles = match packing.bytes() >> 10 {
            ..256 => tiles.clamp(1, 48 / tile),
            256..1024 => tiles.clamp(2, 4),
            _ => 60 / tile,
        };
        Winograd {
            input,
            view: view.clone(),
            axes: [0, 1].map(|axis| (sliding.slides[axis], sliding.image.dims[axis + 1])),
            batch: sliding.image.dims[0],
            channels,
            weights: (weights, packing),
            plain: matrix.as_load().expect("weights are plain loads").1.clone(),
            block: tiles * tile,
            isa,
        }
    }

    fn depth(&self) -> usize {
        self.channels.next_multiple_of(CHUNK)
    }

    /// Patches down an image, and across it.
    fn grid(&self) -> [usize; 2] {
        self.axes.map(|(slide, _)| slide.outputs.div_ceil(4))
    }

    fn patch(&self, index: usize) -> Patch {
        let [down, across] = self.grid();
        (index / across / down, [index / across % down * 4, index % across * 4])
    }

    /// The steps from point to point among the inputs and among the sums, which keep them out of each other's cache sets.
    fn planes(&self) -> [usize; 2] {
        [self.depth(), 2 * self.isa.lanes()].map(|len| (self.block * len) | CHUNK)
    }

    /// Where each row and each column of a patch's inputs is, if it is inside the image.
    #[inline(always)]
    fn lines(&self, (image, corner): Patch) -> [[Option<usize>; 6]; 2] {
        let mut lines = [[None; 6]; 2];
        for (axis, start) in [self.view.offset + image * self.view.strides[0], 0].into_iter().enumerate() {
            for (tap, line) in lines[axis].iter_mut().enumerate() {
                let at = self.axes[axis].0.position(corner[axis], tap);
                *line = (at < self.axes[axis].1).then(|| start + at * self.view.strides[axis + 1]);
            }
        }
        lines
    }

    /// Asks for the inputs of a later patch, less those that it shares with the one before.
    fn read_ahead(&self, image: &[f32], index: usize) {
        let patch = self.patch(index);
        let [rows, columns] = self.lines(patch);
        for row in rows.iter().flatten().filter(|_| patch.0 < self.batch) {
            columns[2..].iter().flatten().for_each(|column| prefetch(image, 4 * (row + column), 4 * self.channels));
        }
    }

    /// Says where a patch's results will go.
    fn expect(&self, finish: &Finisher, index: usize, columns: Range<usize>) {
        let ((image, [y, x]), [height, len]) = (self.patch(index), self.axes.map(|(slide, _)| slide.outputs));
        for first in (y..height.min(y + 4)).map(|y| (image * height + y) * len + x) {
            finish.streams.expect(first..first + (len - x).min(4), columns.clone());
        }
    }

    /// Transforms one patch into a row of a tile of this height, which starts `out`.
    #[inline(always)]
    fn stage<S: Simd>(&self, simd: S, image: &[f32], patch: Patch, height: usize, out: &mut [f32]) {
        let (lanes, zero, plane) = (S::f32s::LEN, S::f32s::splat(simd, 0.0), self.planes()[0]);
        let [rows, columns] = self.lines(patch);
        let is_inside = rows.iter().chain(&columns).all(Option::is_some);
        let (corner, [down, along]) =
            (rows[0].unwrap_or(0) + columns[0].unwrap_or(0), [1, 2].map(|axis| self.view.strides[axis]));
        for channel in (0..self.depth()).step_by(lanes) {
            let count = self.channels.saturating_sub(channel);
            let mut across = [[zero; 6]; 6];
            if is_inside && count >= lanes {
                let values = &image[corner + channel..][..5 * (down + along) + lanes];
                for (y, across) in across.iter_mut().enumerate() {
                    let mut pixels = [zero; 6];
                    for (x, pixel) in pixels.iter_mut().enumerate() {
                        let at = y * down + x * along;
                        // SAFETY: `values` reaches to the end of the last pixel's vector.
                        *pixel = S::f32s::from_slice(simd, unsafe { values.get_unchecked(at..at + lanes) });
                    }
                    *across = forward(simd, pixels);
                }
            } else if count > 0 {
                let is_real = S::u32s::from_fn(simd, |lane| lane as u32).simd_lt(count.min(lanes) as u32);
                for (across, row) in across.iter_mut().zip(rows) {
                    let mut pixels = [zero; 6];
                    for (pixel, column) in pixels.iter_mut().zip(columns) {
                        let Some((row, column)) = row.zip(column) else { continue };
                        let at = row + column + channel;
                        *pixel = match image.get(at..at + lanes) {
                            Some(values) => is_real.select(S::f32s::from_slice(simd, values), zero),
                            None => S::f32s::from_fn(simd, |lane| if lane < count { image[at + lane] } else { 0.0 }),
                        };
                    }
                    *across = forward(simd, pixels);
                }
            }
            let out = &mut out[channel / CHUNK * height * CHUNK + channel % CHUNK..][..(POINTS - 1) * plane + lanes];
            for x in 0..6 {
                let column = [across[0][x], across[1][x], across[2][x], across[3][x], across[4][x], across[5][x]];
                for (y, value) in forward(simd, column).into_iter().enumerate() {
                    // SAFETY: `out` reaches to the end of the last point's vector.
                    value.store_slice(unsafe {
                        out.get_unchecked_mut((6 * y + x) * plane..(6 * y + x) * plane + lanes)
                    });
                }
            }
        }
    }

    /// Transforms one vector of a patch's sums into its outputs, and returns whether they are all finite.
    #[inline(always)]
    fn restore<S: Simd>(&self, simd: S, sums: &[f32], out: &mut [f32], [down, across]: [usize; 2]) -> bool {
        let (lanes, zero, plane) = (S::f32s::LEN, S::f32s::splat(simd, 0.0), self.planes()[1]);
        let (sums, out) = (&sums[..(POINTS - 1) * plane + lanes], &mut out[..3 * (down + across) + lanes]);
        let (mut rows, mut probe) = ([[zero; 4]; 6], zero);
        for (y, row) in rows.iter_mut().enumerate() {
            let mut points = [zero; 6];
            for (x, point) in points.iter_mut().enumerate() {
                // SAFETY: `sums` reaches to the end of the last point's vector.
                *point = S::f32s::from_slice(simd, unsafe {
                    sums.get_unchecked((6 * y + x) * plane..(6 * y + x) * plane + lanes)
                });
            }
            *row = back(simd, points);
        }
        for x in 0..4 {
            let column = back(simd, [rows[0][x], rows[1][x], rows[2][x], rows[3][x], rows[4][x], rows[5][x]]);
            probe += (column[0] + column[1]) + (column[2] + column[3]);
            for (y, value) in column.into_iter().enumerate() {
                let at = y * down + x * across;
                // SAFETY: `out` reaches to the end of the last output's vector.
                value.store_slice(unsafe { out.get_unchecked_mut(at..at + lanes) });
            }
        }
        !(probe * 0.0).is_nan().any_true()
    }

    /// Computes some columns of a patch from the plain weights.
    #[cold]
    fn redo(&self, io: &Io, patch: Patch, columns: Range<usize>, out: &mut [f32], [down, across]: [usize; 2]) {
        let [image, weights]: [&[f32]; 2] =
            [self.input, self.weights.0].map(|i| io.inputs[i].get(0, io.inputs[i].len() / 4));
        let ([rows, lines], step) = (self.lines(patch), self.plain.column_stride());
        for (y, x, column) in (0..16).flat_map(|at| columns.clone().map(move |column| (at / 4, at % 4, column))) {
            let (first, mut sum) = (self.plain.offset + column * self.plain.strides[1], 0f32);
            for tap in 0..9 {
                let pixel = rows[y + tap / 3].zip(lines[x + tap % 3]).map(|(row, column)| &image[row + column..]);
                // Nothing undoes a NaN.
                for channel in (0..self.channels).take(if sum.is_nan() { 0 } else { usize::MAX }) {
                    sum += pixel.map_or(0.0, |pixel| pixel[channel])
                        * weights[first + (tap * self.channels + channel) * step];
                }
            }
            out[y * down + x * across + column - columns.start] = sum;
        }
    }
}

impl Method for Winograd {
    fn blocking(&self) -> Blocking {
        let (rows, lanes) = (self.batch * self.grid()[0] * self.grid()[1], self.isa.lanes());
        let granules = [micro::max_rows(lanes), 2 * lanes];
        Blocking { rows, band: rows, block: self.block, granules, strip: STRIP, depth: POINTS * self.depth() }
    }

    fn scratch_words(&self) -> usize {
        self.planes().iter().map(|plane| carved(POINTS * plane)).sum::<usize>() + 16 * self.block * STRIP
    }

    fn packing(&self) -> Option<&(usize, Packing)> {
        Some(&self.weights)
    }

    fn fold(&self, block: &Tile, is_staged: bool, io: &Io, mut rest: &mut [u32], finish: Finish) {
        let (depth, rows, lanes, planes) = (self.depth(), block.rows.len(), self.isa.lanes(), self.planes());
        let [staged, sums]: [&mut [f32]; 2] = planes.map(|plane| carve(&mut rest, POINTS * plane));
        let (outputs, width): (&mut [f32], _) = (carve(&mut rest, 16 * self.block * STRIP), 2 * lanes);
        let image = io.inputs[self.input].get(0, io.inputs[self.input].len() / 4);
        for (first, height) in tiles(if is_staged { 0 } else { rows }, lanes) {
            dispatch!(self.isa, simd => for row in 0..height {
                // Rows that pad a tile repeat the last.
                let patch = self.patch(block.rows.start + (first + row).min(rows - 1));
                self.stage(simd, image, patch, height, &mut staged[first * depth + row * CHUNK..]);
            });
        }
        for strip in pieces(block.columns.clone(), STRIP) {
            // The block's patches side by side, as four rows of outputs.
            let pitch = strip.len().next_multiple_of(lanes);
            let steps = [4 * rows * pitch, pitch];
            for columns in pieces(strip.clone(), width) {
                for point in 0..POINTS {
                    for index in part(rows, POINTS, point).map(|row| block.rows.start + row) {
                        self.expect(finish, index, columns.clone());
                        if columns.start == block.columns.start {
                            self.read_ahead(image, index + rows);
                        }
                    }
                    let words = io.weights[0].get((columns.start * POINTS + point * width) * depth, depth * width);
                    let panel = Panel {
                        words,
                        dtype: DType::F32,
                        first_depth: 0,
                        columns: columns.len(),
                        to_next: words.len(),
                    };
                    let out = Out { sums: &mut sums[point * planes[1]..], pitch: width, adds: false };
                    column(
                        self.isa,
                        Staged { values: &staged[point * planes[0]..], rows, depth },
                        panel,
                        out,
                        &Default::default(),
                    );
                }
                dispatch!(self.isa, simd => for row in 0..rows {
                    for vector in pieces(columns.clone(), lanes) {
                        let out = &mut outputs[4 * row * pitch + vector.start - strip.start..];
                        if !self.restore(simd, &sums[row * width + vector.start - columns.start..], out, steps) {
                            self.redo(io, self.patch(block.rows.start + row), vector, out, steps);
                        }
                    }
                });
            }
            let ([height, len], mut row) = (self.axes.map(|(slide, _)| slide.outputs), 0);
            while row < rows {
                let (image, [y, x]) = self.patch(block.rows.start + row);
                let count = (len - x).min(4 * (rows - row));
                for down in 0..(height - y).min(4) {
                    let first = (image * height + y + down) * len + x;
                    let tile = Tile { rows: first..first + count, columns: strip.clone() };
                    finish.run(tile, &outputs[down * steps[0] + 4 * row * pitch..], pitch);
                }
                row += count.div_ceil(4);
            }
        }
    }
}
