//! Sorts each row's keys, joined with their columns in 64-bit entries so that equal keys keep their order.
//!
//! Short rows are sorted by comparison and long ones by radix. When few are kept, keys above the last that can still
//! be kept are skipped a vector at a time.

use tilewright_graph::{ReduceOp, Sort};

use super::program::{Program, Tile};
use super::{Io, Kernel, carve, carved, fold, part, tasks_for};
use crate::isa::{Isa, dispatch};
use crate::pool::Scratch;

/// Fewer entries are sorted by comparison.
const MIN_RADIX: usize = 256;
/// Selection pays when a row is this many times longer than what is kept.
const MIN_SURPLUS: usize = 8;
/// Keys that selection skips together.
const GROUP: usize = 32;

pub struct SortKernel {
    keys: Program,
    keep: usize,
    /// The most entries that a task holds.
    room: usize,
    tasks: usize,
    isa: Isa,
}

fn entry(key: u32, column: usize) -> u64 {
    u64::from(key) << 32 | column as u64
}

impl SortKernel {
    pub fn new(Sort { keys, keep }: &Sort, isa: Isa, threads: usize) -> Self {
        let room = if keep * MIN_SURPLUS <= keys.width() { 2 * keep + 2 * GROUP } else { keys.width() };
        let (room, tasks) = (room.min(keys.width()), tasks_for(keys, threads).min(keys.rows()));
        SortKernel { keys: Program::new(keys, isa), keep: *keep, room, tasks, isa }
    }

    /// Fills `entries` with those that may be among a row's smallest, and returns how many there are.
    fn collect(&self, row: usize, io: &Io, entries: &mut [u64], scratch: &mut [u32]) -> usize {
        let (width, mut count, mut limit) = (self.keys.expr.width(), 0, u64::MAX);
        for tile in self.keys.tiles(Tile::row(row, 0..width)) {
            let keys = self.keys.run(&io.inputs, &tile, scratch);
            dispatch!(self.isa, _simd => {
                if self.room == width {
                    for ((slot, &key), column) in entries[count..].iter_mut().zip(keys).zip(tile.columns) {
                        *slot = entry(key, column);
                    }
                    count += keys.len();
                } else {
                    for (first, keys) in tile.columns.step_by(GROUP).zip(keys.chunks(GROUP)) {
                        if entry(fold::line(ReduceOp::Min, keys) as u32, first) >= limit {
                            continue;
                        }
                        if count + GROUP > self.room {
                            limit = *entries[..count].select_nth_unstable(self.keep - 1).1;
                            count = self.keep;
                        }
                        for (column, &key) in (first..).zip(keys) {
                            entries[count] = entry(key, column);
                            count += usize::from(entries[count] < limit);
                        }
                    }
                }
            });
        }
        count
    }
}

/// Sorts entries by their keys, `BITS` at a time from the lowest, and returns them in one of the two slices.
fn radix<'a, const BITS: usize, const BINS: usize>(mut entries: &'a mut [u64], mut spare: &'a mut [u64]) -> &'a [u64] {
    let digit = |entry: u64, pass: usize| (entry >> (32 + pass * BITS)) as usize % BINS;
    let mut counts = [[0u32; BINS]; 4];
    for &entry in entries.iter() {
        (0..32usize.div_ceil(BITS)).for_each(|pass| counts[pass][digit(entry, pass)] += 1);
    }
    for (pass, starts) in counts[..32usize.div_ceil(BITS)].iter_mut().enumerate() {
        if starts[digit(entries[0], pass)] as usize == entries.len() {
            continue;
        }
        starts.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for &entry in entries.iter() {
            let start = &mut starts[digit(entry, pass)];
            spare[*start as usize] = entry;
            *start += 1;
        }
        std::mem::swap(&mut entries, &mut spare);
    }
    entries
}

impl Kernel for SortKernel {
    fn phases(&self) -> Vec<usize> {
        vec![self.tasks]
    }

    fn scratch_words(&self) -> usize {
        2 * carved(2 * self.room) + self.keys.scratch_words()
    }

    fn run(&self, _: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        let mut rest = scratch.block.as_mut();
        let [entries, spare]: [&mut [u64]; 2] = [(); 2].map(|()| carve(&mut rest, 2 * self.room));
        for row in part(self.keys.expr.rows(), self.tasks, task) {
            let count = self.collect(row, io, entries, rest);
            let entries = &mut entries[..count];
            let sorted = if count < MIN_RADIX || self.room < self.keys.expr.width() {
                if self.keep < count {
                    entries.select_nth_unstable(self.keep);
                }
                entries[..self.keep].sort_unstable();
                entries
            } else if count < 1 << 12 {
                radix::<8, 256>(entries, &mut spare[..count])
            } else {
                radix::<11, 2048>(entries, &mut spare[..count])
            };
            // SAFETY: each row belongs to one task.
            let out: &mut [u32] = unsafe { io.outputs[0].get_mut(row * self.keep, self.keep) };
            out.iter_mut().zip(sorted).for_each(|(out, &entry)| *out = entry as u32);
        }
    }
}
