//! The engine for Hopper's tensor cores where the left operand is gathered or the job is small.
//!
//! Every thread starts asynchronous copies of 16 bytes into a ring of slabs, several slabs ahead, and each warpgroup
//! multiplies 64 rows from there. Weights are on their way before the wait for earlier launches. Blocks are small, so
//! that one's epilogue runs beside another's products, and the next launch finds room to start. Unless it is transposed, the
//! right operand's rows are put in such an order that a thread's sums are neighbouring columns, and go out without a shuffle.

use tilewright_graph::{DType, Result};
use tilewright_kernel::ir::{Left, Matrix, Tile, TileMap};
use tilewright_kernel::{Array, Capabilities, Val};

use super::choice::{Cost, Problem};
use super::job::{Job, Sums};
use crate::kernels::tiles::fragment::values;
use crate::kernels::tiles::operand::{Operand, Piece, Reader, pieces};
use crate::kernels::tiles::ring::{GROUP, GROUP_ROWS};
use crate::kernels::{Frame, Recipe, Sizes};

const SLAB: u32 = TileMap::LINE;
/// The elements in one copy.
const RUN: u32 = 8;

/// A transposed right operand has a line for each depth, in panels of 64 columns.
const PANEL_WORDS: u32 = SLAB * TileMap::LINE_WORDS;

fn stage_bytes(problem: &Problem, [rows, columns]: [u32; 2]) -> u32 {
    2 * (rows + if problem.b[0].is_transposed() { columns.next_multiple_of(TileMap::LINE) } else { columns }) * SLAB
}

/// Blocks whose registers fit on a multiprocessor together.
fn by_registers([rows, columns]: [u32; 2]) -> u32 {
    (65536 / (2 * rows * (columns / 2 + 60))).max(1)
}

/// The stages of the ring, for this many slabs and blocks.
fn stages(stage_bytes: u32, slabs: u32, blocks: usize, device: Capabilities) -> u32 {
    // Where blocks are few, none hides another's waits.
    let is_few = blocks <= 3 * device.processors as usize / 2;
    let most = if is_few { (device.shared_bytes / 2 - 1024) / stage_bytes } else { 0 };
    most.clamp(3, 9).min(slabs)
}

/// Whether the operand comes in asynchronous copies. Otherwise it goes through registers, an element at a time.
fn is_copied(operand: &Operand) -> bool {
    operand.aligns_to(RUN as usize)
}

/// Whether it beats the other engines of the tensor cores wherever it has an offer. They overtake it on deep products.
pub fn is_preferred(problem: &Problem) -> bool {
    problem.sliding.is_some() || problem.k < 2048
}

pub fn offers(problem: &Problem, device: Capabilities) -> Vec<([u32; 2], Cost)> {
    let (Some(a), [b]) = (&problem.a, &problem.b[..]) else { return Vec::new() };
    if problem.is_split() || !is_copied(b) || a.is_transposed() {
        return Vec::new();
    }
    let offer = |tile @ [rows, columns]: [u32; 2]| {
        let multiplying = 0.2 * f64::from(rows * columns) / f64::from(device.matrix_rate);
        let gathering = if is_copied(a) { 0.02 * f64::from(a.windows.is_some()) } else { 0.2 };
        let per_depth = multiplying + f64::from(rows + columns) / 40.0 + gathering * f64::from(rows);
        // A block's start is work too, which small tiles repeat.
        let per_store = 2.0 + 480.0 / f64::from(rows * columns);
        let resident = by_registers(tile).min(device.shared_bytes / (3 * stage_bytes(problem, tile))) as usize;
        let cost = Cost { slab: SLAB, per_depth, per_store, per_slab: 200.0, fixed: 0.0, resident, extra: 0.0 };
        (tile, cost)
    };
    let widths = [16, 32, 48, 64, 80, 96, 128, 256];
    widths.into_iter().flat_map(|columns| [[128, columns], [64, columns]]).map(offer).collect()
}

pub fn build(job: &Job) -> Result<Recipe> {
    let (problem, tile @ [rows, columns]) = (&job.problem, job.choice.tile);
    let depth = problem.depth_per_split(job.choice.splits).min(problem.k) as u32;
    let (slabs, stage_words) = (depth.div_ceil(SLAB), stage_bytes(problem, tile) / 4);
    let stages = stages(4 * stage_words, slabs, job.items(), job.site.capabilities);
    // A stage is refilled one round after it was multiplied, so one is never in flight.
    let (ahead, used) = (if stages == slabs { stages } else { stages - 1 }, depth.next_multiple_of(16).min(SLAB));
    job.site.kernel("matmul_pipelined", rows / GROUP_ROWS * GROUP, Sizes::Variable, |f| {
        let (k, item) = (f.k, job.item(f, f.k.block()));
        let (ring, [start, end]) = (k.shared(DType::U32, stages * stage_words), item.depths);
        let feeds = problem.operands().zip([(item.row, rows, 0), (item.column, columns, rows)]);
        let feeds = feeds.map(|(operand, (first, lines, line))| {
            let reader = operand.reader(f, item.batch);
            Feed { f, operand, reader, ring, first, lines, at: line * TileMap::LINE_WORDS, used }
        });
        let feeds = Vec::from_iter(feeds);
        let (early, late): (Vec<_>, Vec<_>) = feeds.iter().partition(|feed| feed.at > 0 && feed.is_settled());
        feeds.iter().for_each(Feed::prepare);

        k.repeat(0, ahead, 1, |slab| early.iter().for_each(|feed| feed.fill(slab * stage_words, start + slab * SLAB)));
        k.wait();
        let fill = |slab| {
            late.iter().for_each(|feed| feed.fill(k.uint(stage_words) * slab, start + k.uint(SLAB) * slab));
            k.matrix(Matrix::FetchCommit);
        };
        // With constant depths, the taps of single elements are constants too.
        if late.iter().all(|feed| is_copied(feed.operand)) {
            k.repeat(0, ahead, 1, fill);
        } else {
            (0..ahead).for_each(|slab| fill(k.uint(slab)));
        }

        let (sums, reading, filling) =
            (f.zeros(columns / 2), k.variable(k.uint(0)), k.variable(k.uint(ahead * stage_words)));
        k.repeat(start, end, SLAB, |depth| {
            k.matrix(Matrix::FetchWait(ahead - 1));
            k.barrier();
            let (stage, group) = (reading.get(), k.thread() / GROUP * (GROUP_ROWS * TileMap::LINE_WORDS));
            k.matrix(Matrix::GroupFence);
            for word in (0..used / 2).step_by(8) {
                let a = Tile { at: ring.place(stage + group + word), transposed: None };
                let transposed = problem.b[0].is_transposed().then_some(PANEL_WORDS);
                let within = if transposed.is_some() { 2 * word * TileMap::LINE_WORDS } else { word };
                let b = Tile { at: ring.place(stage + feeds[1].at + within), transposed };
                k.group_multiply(problem.dtype(), &sums, Left::Tile(a), b, f.always());
            }
            k.matrix(Matrix::GroupCommit);
            if ahead < slabs {
                let (next, to) = (depth + ahead * SLAB, filling.get());
                k.when(next.lt(end), || feeds.iter().for_each(|feed| feed.fill(to, next)));
                filling.set(stage);
            }
            k.matrix(Matrix::FetchCommit);
            reading.set(stage.equals((stages - 1) * stage_words).select(0, stage + stage_words));
            k.matrix(Matrix::GroupWait(0));
        });

        if problem.b[0].is_transposed() {
            job.finish_fragments(f, item, (k.thread() / 32 * 16, k.uint(0)), &[vec![values(&sums)]]);
            return job.items();
        }
        let (row, lane) = (k.thread() / 32 * 16 + k.thread() % 32 / 4, k.thread() % 4);
        let mut results = Vec::new();
        for (first, half) in (0..columns).step_by(32).flat_map(|first| [(first, 0), (first, 1)]) {
            let len = (columns - first).min(32) / 4;
            let own = Vec::from_iter((0..len).map(|i| sums[(first / 2 + i / 2 * 4 + 2 * half + i % 2) as usize].get()));
            let vector = job.vector().min(len);
            results.extend((0..).zip(own.chunks(vector as usize)).map(|(i, values)| Sums {
                row: row + 8 * half,
                column: lane * len + (first + i * vector),
                products: vec![values.to_vec()],
            }));
        }
        job.finish(f, item, results);
        job.items()
    })
}

/// One operand's way into the ring: a line of 64 depths for each row, whose runs are permuted by the line's number.
struct Feed<'f, 'k> {
    f: &'f Frame<'k>,
    operand: &'f Operand,
    reader: Reader<'k>,
    ring: Array<'k>,
    /// The block's first row, and how many it has.
    first: Val<'k>,
    lines: u32,
    /// Its first word in a stage, which is 0 for the left operand.
    at: u32,
    /// The depths of a slab that are multiplied.
    used: u32,
}

impl<'k> Feed<'_, 'k> {
    fn is_settled(&self) -> bool {
        self.f.site.inputs[self.operand.input].settled
    }

    /// This thread's runs: each with its row and its depth in a slab, and its word in a stage.
    fn runs(&self) -> Vec<(Val<'k>, Val<'k>, Val<'k>, Val<'k>)> {
        let k = self.f.k;
        let place = |Piece { line, along, live }: Piece<'k>| {
            if self.operand.is_transposed() {
                let within = line * TileMap::LINE_WORDS + ((along / RUN % 8) ^ (line % 8)) * 4;
                return (self.first + along, line, along / TileMap::LINE * PANEL_WORDS + within + self.at, live);
            }
            // Of each 32 columns, or of the last 16, a thread's sums are pairs that are 8 apart.
            let share = if self.lines.is_multiple_of(32) { k.uint(8) } else { line.lt(self.lines - 16).select(8, 4) };
            let column = line / 32 * 32 + line % 8 / 2 * share + line % 32 / 8 * 2 + line % 2;
            let word = line * TileMap::LINE_WORDS + ((k.thread() % 8) ^ (k.thread() / 8 % 8)) * 4 + self.at;
            (self.first + if self.at == 0 { line } else { column }, along, word, live)
        };
        pieces(self.f, self.operand.as_stored(self.lines, SLAB), RUN).into_iter().map(place).collect()
    }

    /// Works out what does not depend on the depth, outside every loop.
    fn prepare(&self) {
        for (row, depth, ..) in self.runs() {
            let (line, along) = self.operand.as_stored(row, depth);
            self.reader.locate(line, along);
        }
    }

    /// Starts bringing the slab from `depth` on to the stage whose first word is `stage`.
    fn fill(&self, stage: Val<'k>, depth: Val<'k>) {
        let (k, len) = (self.f.k, self.operand.as_stored(self.operand.rows, self.operand.depth).1.size);
        if is_copied(self.operand) {
            // Narrow pixels fill only part of a cache line, whose rest the next taps find in L1.
            let is_kept = self.operand.windows.as_ref().is_some_and(|windows| windows.channels.size < 32);
            for (row, within, word, live) in self.runs() {
                let (line, along) = self.operand.as_stored(row, depth + within);
                let (index, exists) = self.reader.locate(line, along);
                let count =
                    if len.is_multiple_of(RUN as usize) { k.uint(RUN) } else { self.reader.rest(along).min(RUN) };
                let (bytes, to) = (exists.select(count * 2, 0), self.ring.place(stage + word));
                k.when(live, || self.reader.array.fetch(index, bytes, to, is_kept));
            }
            return;
        }
        // Neighbouring threads take neighbouring rows, which are neighbours in an image of planes.
        let line = k.thread() % self.lines;
        for half in 0..2 {
            k.when((k.thread() / self.lines).equals(half), || {
                let run = |run: u32| {
                    let piece = Piece { line, along: k.uint(run * RUN), live: self.f.always() };
                    (run, self.reader.pairs((self.first, depth), piece, RUN))
                };
                for (run, words) in Vec::from_iter((half..self.used / RUN).step_by(2).map(run)) {
                    self.ring.store(stage + line * TileMap::LINE_WORDS + ((line % 8) ^ run) * 4, &words, None);
                }
            });
        }
    }
}
