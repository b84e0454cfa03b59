//! Convolution as a matmul whose left operand is gathered, a block of windows at a time, into the micro-kernel's layout.

use std::ops::Range;

use tilewright_graph::Sliding;

use super::windows::{Run, Windows};
use super::{Blocking, Finish, Method};
use crate::isa::{Isa, dispatch};
use crate::kernels::column::{Panel, Staged, column, tiles};
use crate::kernels::micro::{self, CHUNK, Out};
use crate::kernels::program::Tile;
use crate::kernels::{Io, Packing, carve, carved, pieces};

/// Weights up to this size stay in L2, so blocks can be small enough for L1.
const CACHED_WEIGHTS: usize = 256 << 10;
const SMALL_BLOCK_BYTES: usize = 24 << 10;
/// Other blocks are as large as this allows, and this much of their depth is in use at once.
const BLOCK_BYTES: usize = 2 << 20;
const ACTIVE_BYTES: usize = 256 << 10;
const MAX_BLOCK_ROWS: usize = 204;
const STRIP: usize = 256;

pub struct Direct {
    windows: Windows,
    count: usize,
    groups: usize,
    channels: usize,
    n: usize,
    /// A window as stretches that are contiguous in the image: each one's distance from the origin, and its length.
    stretches: Vec<(usize, usize)>,
    weights: (usize, Packing),
    /// The byte of the shared memory at which the panels are, unless they are a weight's.
    panels: Option<usize>,
    block: usize,
    isa: Isa,
}

impl Direct {
    pub fn new(sliding: &Sliding, weights: (usize, Packing), panels: Option<usize>, isa: Isa) -> Self {
        let (windows, channels, mut stretches) = (Windows::new(sliding), sliding.channels(), Vec::new());
        for &tap in &windows.taps {
            match stretches.last_mut() {
                Some((start, len)) if usize::wrapping_add(*start, *len) == tap => *len += channels,
                _ => stretches.push((tap, channels)),
            }
        }
        let (groups, tile) = (sliding.groups(), micro::max_rows(isa.lanes()));
        let tile_bytes = 4 * tile * (channels * windows.taps.len()).next_multiple_of(CHUNK);
        let room = if weights.1.bytes() / groups <= CACHED_WEIGHTS { SMALL_BLOCK_BYTES } else { BLOCK_BYTES };
        let (n, block) = (sliding.epilogue.width(), (room / tile_bytes).clamp(2, MAX_BLOCK_ROWS / tile) * tile);
        Direct { windows, count: sliding.windows(), groups, channels, n, stretches, weights, panels, block, isa }
    }

    fn depth(&self) -> usize {
        (self.channels * self.windows.taps.len()).next_multiple_of(CHUNK)
    }

    fn pitch(&self) -> usize {
        self.n.next_multiple_of(2 * self.isa.lanes()).min(STRIP)
    }

    /// Where taps do not fill whole chunks, a tile's windows are first put together as lines.
    fn lines_words(&self) -> usize {
        if self.channels.is_multiple_of(CHUNK) { 0 } else { micro::max_rows(self.isa.lanes()) * (self.depth() + CHUNK) }
    }

    /// Gathers one tile's windows, from the group whose first channel is `channel`.
    #[inline(always)]
    fn stage(
        &self,
        image: &[f32],
        channel: usize,
        windows: Range<usize>,
        lines: &mut [f32],
        tile: &mut [[f32; CHUNK]],
    ) {
        let (height, each, pitch) = (tile.len() * CHUNK / self.depth(), self.channels / CHUNK, self.depth() + CHUNK);
        if windows.len() < height {
            tile.fill([0.0; CHUNK]);
        }
        if !lines.is_empty() {
            self.windows.visit(
                windows.clone(),
                #[inline(always)]
                |run| self.assemble(image, channel, run, lines),
            );
            for (row, line) in lines.chunks(pitch).take(windows.len()).enumerate() {
                tile[row..].iter_mut().step_by(height).zip(line.as_chunks().0).for_each(|(out, chunk)| *out = *chunk);
            }
            return;
        }
        self.windows.visit(
            windows,
            #[inline(always)]
            |run| {
                let mut inside = run.inside.map(|taps| taps.iter().peekable());
                for ((tap, &distance), out) in
                    self.windows.taps.iter().enumerate().zip(tile.chunks_exact_mut(each * height))
                {
                    if inside.as_mut().is_some_and(|inside| inside.next_if_eq(&&tap).is_none()) {
                        out.chunks_exact_mut(height).for_each(|rows| rows[run.windows.clone()].fill([0.0; CHUNK]));
                        continue;
                    }
                    let first = run.origin.wrapping_add(distance) + channel;
                    for (i, row) in run.windows.clone().enumerate() {
                        let (chunks, _) = image[first + i * run.step..][..self.channels].as_chunks();
                        chunks.iter().enumerate().for_each(|(at, chunk)| out[at * height + row] = *chunk);
                    }
                }
            },
        );
    }

    /// Puts each window of a run into its line.
    #[inline(always)]
    fn assemble(&self, image: &[f32], channel: usize, run: Run, lines: &mut [f32]) {
        let (depth, mut origin) = (self.depth(), run.origin.wrapping_add(channel));
        for line in lines.chunks_exact_mut(depth + CHUNK).take(run.windows.end).skip(run.windows.start) {
            if let Some(inside) = run.inside {
                line.fill(0.0);
                for &tap in inside {
                    let pixel = &image[origin.wrapping_add(self.windows.taps[tap])..][..self.channels];
                    line[tap * self.channels..][..self.channels].copy_from_slice(pixel);
                }
            } else {
                // Whole chunks are copied, and what follows overwrites their excess.
                let mut filled = 0;
                for &(distance, len) in &self.stretches {
                    for at in (0..len).step_by(CHUNK) {
                        let (from, to) = (&image[origin.wrapping_add(distance) + at..], &mut line[filled + at..]);
                        match from.first_chunk::<CHUNK>() {
                            Some(chunk) => to[..CHUNK].copy_from_slice(chunk),
                            None => to[..from.len()].copy_from_slice(from),
                        }
                    }
                    filled += len;
                }
                line[filled..][..CHUNK].fill(0.0);
            }
            origin = origin.wrapping_add(run.step);
        }
    }
}

impl Method for Direct {
    fn blocking(&self) -> Blocking {
        let (lanes, rows) = (self.isa.lanes(), self.groups * self.count);
        let granules = [micro::max_rows(lanes), 2 * lanes];
        Blocking { rows, band: self.count, block: self.block, granules, strip: STRIP, depth: self.depth() }
    }

    fn scratch_words(&self) -> usize {
        carved(self.block * self.depth()) + carved(self.block * self.pitch()) + carved(self.lines_words())
    }

    fn packing(&self) -> Option<&(usize, Packing)> {
        Some(&self.weights)
    }

    fn fold(&self, block: &Tile, is_staged: bool, io: &Io, mut rest: &mut [u32], finish: Finish) {
        let (depth, rows, packing, width) = (self.depth(), block.rows.len(), &self.weights.1, 2 * self.isa.lanes());
        let staged: &mut [f32] = carve(&mut rest, self.block * depth);
        let (sums, lines): (&mut [f32], _) =
            (carve(&mut rest, self.block * self.pitch()), carve(&mut rest, self.lines_words()));
        let (group, first, image) =
            (block.rows.start / self.count, block.rows.start % self.count, self.windows.image(io));
        for (row, height) in tiles(if is_staged { 0 } else { rows }, self.isa.lanes()) {
            let (windows, tile) =
                (first + row..first + rows.min(row + height), &mut staged[row * depth..][..height * depth]);
            dispatch!(self.isa, _simd => self.stage(image, group * self.channels, windows, lines, tile.as_chunks_mut().0));
        }
        let (packed, start) = self.panels.map_or_else(|| (&io.weights[0], 0), |start| (&io.shared, start / 4));
        let run = depth.div_ceil(depth.div_ceil(ACTIVE_BYTES / (4 * rows))).next_multiple_of(CHUNK);
        let (words, first) = (|depths: usize| packing.bytes_for(depths) / 4, packing.first_panels().strides[0] * group);
        for strip in pieces(block.columns.clone(), STRIP) {
            let pitch = strip.len().next_multiple_of(width);
            let parts =
                pieces(0..depth, run).flat_map(|run| pieces(strip.clone(), width).map(move |it| (run.clone(), it)));
            for (run, columns) in parts {
                let panel = (first + columns.start / width) * depth + run.start;
                let panel = Panel {
                    words: packed.get(start + words(panel), words(run.len())),
                    dtype: packing.dtype,
                    first_depth: run.start,
                    columns: columns.len(),
                    to_next: words(depth),
                };
                let later = if run.end == depth {
                    finish.streams.at(block.rows.start, columns.start)
                } else {
                    Default::default()
                };
                let out = Out { sums: &mut sums[columns.start - strip.start..], pitch, adds: run.start > 0 };
                column(self.isa, Staged { values: staged, rows, depth }, panel, out, &later);
            }
            finish.run(Tile { rows: block.rows.clone(), columns: strip }, sums, pitch);
        }
    }
}
