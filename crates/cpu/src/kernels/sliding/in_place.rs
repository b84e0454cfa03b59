//! Convolution to few channels, where gathering the windows would cost as much as multiplying them.
//!
//! Evenly spaced windows are read where they lie, through a table of distances, so the image may be in any layout and
//! the depth needs no padding. The panels are the matmul's.

use bytemuck::cast_slice_mut;
use fearless_simd::prelude::*;
use tilewright_graph::{DType, Fold, Sliding};

use super::windows::{Run, Windows};
use super::{Blocking, Finish, Method};
use crate::isa::{Isa, dispatch};
use crate::kernels::micro::{self, CHUNK};
use crate::kernels::program::{Tile, unrolled};
use crate::kernels::streams::{Streams, Wishes};
use crate::kernels::{Io, Packing, pieces};
use crate::memory::prefetch_line;

const MAX_COLUMNS: usize = 128;
/// The most weights, all of which each tile reads.
const MAX_WEIGHTS: usize = 96 << 10;
/// In shorter lines too many windows are at an edge, where they go one by one.
const MIN_LINE: usize = 64;
/// The tiles that meet a panel while it is in L1, if their values are no more than this.
const GROUP: usize = 8;
const GROUP_VALUES: usize = 3 << 10;
const BLOCK_VALUES: usize = 6 << 10;

pub struct InPlace {
    windows: Windows,
    count: usize,
    channels: usize,
    n: usize,
    /// Every depth.
    table: Vec<Depth>,
    /// The distances at which a window's pixels or planes are new to the cache: those of its last line of taps.
    leading: Vec<usize>,
    /// The table's least and greatest distance.
    reach: [u32; 2],
    weights: (usize, Packing),
    isa: Isa,
}

/// A value's distance from its window's origin, and where its weights are in a panel.
type Depth = [u32; 2];

/// Some windows' share of the image, which starts at the first one's origin plus `skipped`.
#[derive(Clone, Copy)]
struct Source<'a> {
    values: &'a [f32],
    skipped: u32,
    step: usize,
    tiles: usize,
    /// Memory to ask for meanwhile.
    wishes: &'a [*const u32],
}

/// The sums of `ROWS` windows with `VECTORS` of a panel's two vectors of columns.
///
/// # Safety
/// For every depth, the source has each window's value, and the panel has its weights.
#[inline(always)]
unsafe fn sum<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    Source { values, skipped, step, wishes, .. }: Source,
    depths: &[Depth],
    panel: &[f32],
    (out, pitch): (&mut [f32], usize),
) {
    let (lanes, mut sums) = (S::f32s::LEN, [[S::f32s::splat(simd, 0.0); VECTORS]; ROWS]);
    macro_rules! add {
        ($depth:expr) => {
            // SAFETY: the caller's.
            unsafe {
                let [distance, place] = $depth;
                let (first, mut weights) = (values.as_ptr().add((distance - skipped) as usize), sums[0]);
                for (i, vector) in weights.iter_mut().enumerate() {
                    let start = place as usize + i * lanes;
                    *vector = S::f32s::from_slice(simd, panel.get_unchecked(start..start + lanes));
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let x = S::f32s::splat(simd, *first.add(row * step));
                    for (sum, weights) in sums.iter_mut().zip(&weights) {
                        *sum = weights.mul_add(x, *sum);
                    }
                }
            }
        };
    }
    let (pairs, odd) = depths.as_chunks::<2>();
    let mut wishes = wishes.iter();
    for pair in pairs {
        if let Some(&line) = wishes.next() {
            prefetch_line(line);
        }
        add!(pair[0]);
        add!(pair[1]);
    }
    for &depth in odd {
        add!(depth);
    }
    wishes.for_each(|&line| prefetch_line(line));
    unrolled!(row < ROWS => unrolled!(i in [0 1] < VECTORS => {
        sums[row % ROWS][i % VECTORS].store_slice(&mut out[row * pitch + i * lanes..][..lanes])
    }));
}

/// Hands out a list in this many parts.
#[inline(always)]
fn shares<'a, T>(mut list: &'a [T], parts: usize) -> impl FnMut() -> &'a [T] {
    let each = (list.len() as u32).div_ceil(parts as u32) as usize;
    move || list.split_off(..each.min(list.len())).unwrap_or(&[])
}

/// [`sum`] for each of the source's tiles, as a function of its own, so that it has all the registers.
#[inline(never)]
unsafe fn sized<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    source: Source,
    depths: &[Depth],
    panel: &[f32],
    (out, pitch): (&mut [f32], usize),
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let mut shares = shares(source.wishes, source.tiles);
            for first in (0..source.tiles).map(|tile| tile * ROWS) {
                let values = source.values.get(first * source.step..).unwrap_or(&[]);
                let (source, out) = (Source { values, wishes: shares(), ..source }, (&mut out[first * pitch..], pitch));
                // SAFETY: the caller's.
                unsafe { sum::<S, ROWS, VECTORS>(simd, source, depths, panel, out) }
            }
        },
    )
}

type Sum<S> = unsafe fn(S, Source, &[Depth], &[f32], (&mut [f32], usize));

fn kernel<S: Simd, const VECTORS: usize>(_: S, rows: usize) -> Sum<S> {
    match rows {
        1 => sized::<S, 1, VECTORS>,
        4 => sized::<S, 4, VECTORS>,
        8 if const { micro::max_rows(S::f32s::LEN) > 6 } => sized::<S, 8, VECTORS>,
        12 if const { micro::max_rows(S::f32s::LEN) > 6 } => sized::<S, 12, VECTORS>,
        _ => sized::<S, 6, VECTORS>,
    }
}

fn reach(depths: &[Depth]) -> [u32; 2] {
    depths.iter().fold([u32::MAX, 0], |[low, high], &[distance, _]| [low.min(distance), high.max(distance)])
}

impl InPlace {
    pub fn suits(sliding: &Sliding) -> bool {
        let Fold::Matrix(weights) = &sliding.fold else { return false };
        let (view, n) = (sliding.source().1, sliding.epilogue.width());
        let is_long = sliding.as_rows().is_some() || sliding.slides[sliding.slides.len() - 1].outputs >= MIN_LINE;
        let spans = sliding.axes().map(|(slide, _, stride)| stride.saturating_mul(slide.taps * slide.dilation));
        let span = spans.fold(sliding.channels() * view.column_stride(), usize::saturating_add);
        // Planes are read a cache line each, so there must be few.
        let is_near = (view.column_stride() <= 1 || sliding.channels() <= 4) && span <= u32::MAX as usize;
        let is_small = sliding.groups() == 1 && n <= MAX_COLUMNS && n * weights.width() <= MAX_WEIGHTS;
        is_long && is_near && is_small && [sliding.image.dtype(), weights.dtype()] == [DType::F32; 2]
    }

    pub fn new(sliding: &Sliding, weights: (usize, Packing), isa: Isa) -> Self {
        let (windows, channels, step) = (Windows::new(sliding), sliding.channels(), sliding.source().1.column_stride());
        let distances = windows.taps.iter().flat_map(|tap| (0..channels).map(move |channel| tap + channel * step));
        let table =
            distances.enumerate().map(|(depth, distance)| [distance, depth * 2 * isa.lanes()].map(|it| it as u32));
        let (table, n) = (Vec::from_iter(table), sliding.epilogue.width());
        let (taps, across) = (&windows.taps, sliding.slides[sliding.slides.len() - 1].taps);
        let down = sliding.slides.iter().rev().nth(1).map_or(1, |slide| slide.stride);
        let planes = 0..if step > 1 { channels } else { 1 };
        let lines = taps.iter().step_by(across).rev().take(down);
        let leading = lines.flat_map(|tap| planes.clone().map(move |plane| tap + plane * step)).collect();
        InPlace { windows, count: sliding.windows(), channels, n, reach: reach(&table), table, leading, weights, isa }
    }

    /// Lists the memory that the windows after these will read first.
    #[inline(always)]
    fn wish(&self, wishes: &mut Wishes, image: &[f32], [origin, step, count]: [usize; 3]) {
        for distance in &self.leading {
            let next = origin.wrapping_add(*distance).wrapping_add((count * step).max(64));
            match step <= 2 * self.channels.max(16) {
                true => wishes.add(image, next, count * step),
                false => (0..count).for_each(|i| wishes.add(image, next.wrapping_add(i * step), self.channels)),
            }
        }
    }

    fn block(&self) -> usize {
        let tile = micro::max_rows(self.isa.lanes());
        (BLOCK_VALUES / self.n).clamp(if self.windows.taps.len() > 1 { 192 } else { tile }, 384) / tile * tile
    }
}

impl Method for InPlace {
    fn blocking(&self) -> Blocking {
        let (rows, granules) = (self.count, [micro::max_rows(self.isa.lanes()), MAX_COLUMNS]);
        Blocking { rows, band: rows, block: self.block(), granules, strip: MAX_COLUMNS, depth: self.table.len() }
    }

    fn scratch_words(&self) -> usize {
        self.block() * self.n.next_multiple_of(self.isa.lanes())
    }

    fn packing(&self) -> Option<&(usize, Packing)> {
        Some(&self.weights)
    }

    fn fold(&self, block: &Tile, _: bool, io: &Io, scratch: &mut [u32], finish: Finish) {
        let (sums, pitch) = (cast_slice_mut::<_, f32>(scratch), self.n.next_multiple_of(self.isa.lanes()));
        let (mut wishes, mut listed) = (Wishes::NONE, Vec::new());
        dispatch!(self.isa, simd => self.windows.visit(block.rows.clone(), #[inline(always)] |run| {
            listed.clear();
            for tap in run.inside.into_iter().flatten() {
                listed.extend_from_slice(&self.table[tap * self.channels..][..self.channels]);
            }
            let (first, out) = (block.rows.start + run.windows.start, (&mut sums[run.windows.start * pitch..], pitch));
            self.sum_run(simd, (&run, &listed), (io, &finish.streams.at(first, 0), &mut wishes), out);
        }));
        finish.run(block.clone(), sums, pitch);
    }
}

impl InPlace {
    /// Sums a run of windows. `listed` has the depths that are inside the image, unless all are.
    #[inline(always)]
    fn sum_run<S: Simd>(
        &self,
        simd: S,
        (run, listed): (&Run, &[Depth]),
        (io, later, wishes): (&Io, &Streams, &mut Wishes),
        (sums, pitch): (&mut [f32], usize),
    ) {
        let (lanes, most, image) = (S::f32s::LEN, micro::max_rows(S::f32s::LEN), self.windows.image(io));
        let (depths, [low, high]) = run.inside.map_or((&self.table[..], self.reach), |_| (listed, reach(listed)));
        let (panel_len, len) = (self.table.len().next_multiple_of(CHUNK) * 2 * lanes, run.windows.len());
        let group = (GROUP_VALUES / (most * (self.leading.len() * run.step + self.n))).clamp(1, GROUP);
        let mut row = 0;
        while row < len {
            // The last tile overlaps the one before it, if there is one.
            let mut heights = [1, 4, 6, 8, 12].into_iter().filter(|&height| height <= len.min(most));
            let height = heights.clone().find(|&height| height >= len - row).or(heights.next_back()).unwrap_or(1);
            row = row.min(len - height);
            let tiles = ((len - row) / most).clamp(1, group);
            let (count, origin) = (tiles * height, run.origin.wrapping_add(row * run.step));
            let values = match depths.is_empty() {
                true => &[][..],
                false => {
                    &image[origin.wrapping_add(low as usize)..][..(high - low) as usize + (count - 1) * run.step + 1]
                }
            };
            wishes.clear();
            self.wish(wishes, image, [origin, run.step, count]);
            later.parts(row..row + count, 0..self.n, |array, first, len| wishes.add(array, first, len));
            let mut shares = shares(wishes.lines(), self.n.div_ceil(2 * lanes));
            for (panel, columns) in pieces(0..self.n, 2 * lanes).enumerate() {
                let source = Source { values, skipped: low, step: run.step, tiles, wishes: shares() };
                let panel = io.weights[0].get(panel * panel_len, panel_len);
                let sum =
                    if columns.len() > lanes { kernel::<_, 2>(simd, height) } else { kernel::<_, 1>(simd, height) };
                // SAFETY: `values` reaches from the least distance to the greatest of the last window, and the table's
                // places are those of a whole panel's depths.
                unsafe { sum(simd, source, depths, panel, (&mut sums[row * pitch + columns.start..], pitch)) }
            }
            row += count;
        }
    }
}
