//! The engine for any shape on any device: plain f32 multiply-adds.
//!
//! A block of 16 by 16 threads owns a tile of the output, and each thread a grid of sums in it. Slabs of both
//! operands are staged in shared memory depth-major, so that a thread reads its rows and columns as vectors. The
//! next slab is fetched into registers while this one is multiplied.

use tilewright_graph::{DType, Result};
use tilewright_kernel::{Array, Capabilities, Usage, Val};

use super::choice::{Cost, Problem};
use super::job::{Item, Job, Sums};
use crate::kernels::tiles::fragment::values;
use crate::kernels::tiles::operand::{Operand, Piece, Reader, pieces};
use crate::kernels::{Frame, Recipe, Sizes};

const SIDE: u32 = 16;
const THREADS: u32 = SIDE * SIDE;

/// The depth of a slab. Small tiles take deep ones, to wait for memory less often.
fn slab_depth(tile: [u32; 2], matrices: usize) -> u32 {
    (1024 / tile[0].max(tile[1] * matrices.next_power_of_two() as u32)).max(16)
}

/// Padding spreads the transposing stores over the banks.
fn pitch(rows: u32) -> u32 {
    rows + 4
}

pub fn offers(problem: &Problem, device: Capabilities) -> Vec<([u32; 2], Cost)> {
    let matrices = problem.b.len();
    let tiles =
        [[128, 128], [128, 64], [64, 128], [64, 64], [32, 64], [64, 32], [32, 32], [16, 64], [64, 16], [16, 16]];
    let offer = |tile: [u32; 2]| {
        let (depth, rows, columns) = (slab_depth(tile, matrices), tile[0] / SIDE, tile[1] / SIDE * matrices as u32);
        let fits =
            rows * columns <= 64 && problem.total(tile, |_, rows| 4 * depth * pitch(rows)) <= device.shared_bytes;
        let loads = problem.total(tile, |operand, rows| rows / operand.vector());
        // Multiply-adds take turns with loads from shared memory and with staging.
        let per_depth =
            1.6 * f64::from(rows * columns) + 4.0 * f64::from(rows + columns) + 0.1 * f64::from(loads) + 2.0;
        let resident = if rows * columns > 16 { 2 } else { 4 };
        fits.then_some((
            tile,
            Cost { slab: depth, per_depth, per_store: 0.25, per_slab: 280.0, fixed: 500.0, resident, extra: 0.0 },
        ))
    };
    tiles.into_iter().filter_map(offer).collect()
}

pub fn build(job: &Job) -> Result<Recipe> {
    job.site.kernel("matmul_fma", THREADS, Sizes::Variable, |f| {
        f.k.wait();
        multiply(f, job, job.item(f, f.k.block()));
        job.items()
    })
}

/// Redoes the items that tensor cores have flagged.
pub fn repair(job: &Job) -> Result<Recipe> {
    job.site.kernel("matmul_repair", THREADS, Sizes::Variable, |f| {
        let (k, warps, blocks) =
            (f.k, job.choice.warps(), job.items().min(2 * job.site.capabilities.processors as usize));
        let flags = f.region(job.flags.unwrap_or_default(), DType::U32, Usage::READ);
        k.wait();
        k.repeat(k.block(), f.variable_size(job.items()), f.variable_size(blocks), |index| {
            let any = flags.load(index * warps, warps, None).into_iter().fold(k.uint(0), |any, flag| any | flag);
            k.when(!any.equals(0), || {
                multiply(f, job, job.item(f, index));
                k.barrier();
            });
        });
        blocks
    })
}

fn multiply<'k>(f: &Frame<'k>, job: &Job, item: Item<'k>) {
    let (k, [rows, columns], depth) = (f.k, job.choice.tile, slab_depth(job.choice.tile, job.problem.b.len()));
    let a = job.problem.a.iter().map(|a| Slab::new(f, a, item.batch, item.row, k.thread() / SIDE, [rows, depth]));
    let b = job.problem.b.iter().map(|b| Slab::new(f, b, item.batch, item.column, k.thread() % SIDE, [columns, depth]));
    let slabs: Vec<_> = a.chain(b).collect();
    let (a, b) = (&slabs[0], &slabs[1..]);
    let sums: Vec<Vec<_>> = (0..a.each).map(|_| b.iter().map(|b| f.zeros(b.each)).collect()).collect();

    slabs
        .iter()
        .zip(Vec::from_iter(slabs.iter().map(|slab| slab.fetch(item.depths[0]))))
        .for_each(|(slab, values)| slab.stage(values));
    k.repeat(item.depths[0], item.depths[1], depth, |start| {
        let next: Vec<_> = slabs.iter().map(|slab| slab.fetch(start + depth)).collect();
        k.barrier();
        for depth in 0..depth {
            let (xs, ws) = (a.read(depth), b.iter().map(|b| b.read(depth)).collect::<Vec<_>>());
            for (sums, &x) in sums.iter().zip(&xs) {
                sums.iter().flatten().zip(ws.iter().flatten()).for_each(|(sum, &w)| sum.set(w.mul_add(x, sum.get())));
            }
        }
        k.barrier();
        slabs.iter().zip(next).for_each(|(slab, values)| slab.stage(values));
    });

    let vector = job.vector().min(b[0].each.min(4)) as usize;
    let places = (0..a.each).flat_map(|i| (0..b[0].each).step_by(vector).map(move |j| (i, j)));
    let results = places.map(|(i, j)| {
        let products = sums[i as usize].iter().map(|sums| values(&sums[j as usize..][..vector])).collect();
        Sums { row: a.owned(i), column: b[0].owned(j), products }
    });
    job.finish(f, item, results);
}

/// A block's rows of one operand, a slab at a time.
struct Slab<'f, 'k> {
    operand: &'f Operand,
    reader: Reader<'k>,
    pieces: Vec<Piece<'k>>,
    shared: Array<'k>,
    first: Val<'k>,
    /// The thread's place along this side of the block, how many rows it owns, and the length of the runs it copies.
    lane: Val<'k>,
    each: u32,
    run: u32,
}

impl<'f, 'k> Slab<'f, 'k> {
    fn new(
        f: &Frame<'k>,
        operand: &'f Operand,
        batch: Val<'k>,
        first: Val<'k>,
        lane: Val<'k>,
        [rows, depth]: [u32; 2],
    ) -> Self {
        let (run, shared) = (operand.vector().min(rows * depth / THREADS), f.k.shared(DType::F32, depth * pitch(rows)));
        let pieces = if operand.is_transposed() {
            pieces(f, (depth, rows), run)
        } else {
            // Sixteen depths of many rows at a time, since deeper runs of few rows would share banks.
            let folded = pieces(f, (rows * depth / 16, 16), run).into_iter();
            folded
                .map(|piece| Piece { line: piece.line % rows, along: piece.line / rows * 16 + piece.along, ..piece })
                .collect()
        };
        Slab { operand, reader: operand.reader(f, batch), pieces, shared, first, lane, each: rows / SIDE, run }
    }

    /// The thread's `i`th row. Rows come in runs of four, so that neighbouring threads read neighbouring vectors.
    fn owned(&self, i: u32) -> Val<'k> {
        let run = self.each.min(4);
        self.lane * run + (i / run * run * SIDE + i % run)
    }

    fn fetch(&self, depth: Val<'k>) -> Vec<Vec<Val<'k>>> {
        self.pieces
            .iter()
            .map(|&piece| self.reader.floats(self.operand.as_stored(self.first, depth), piece, self.run))
            .collect()
    }

    fn stage(&self, fetched: Vec<Vec<Val<'k>>>) {
        let pitch = pitch(self.each * SIDE);
        for (piece, values) in self.pieces.iter().zip(fetched) {
            if self.operand.is_transposed() {
                self.shared.store(piece.line * pitch + piece.along, &values, None);
            } else {
                (0u32..)
                    .zip(values)
                    .for_each(|(i, value)| self.shared.set((piece.along + i) * pitch + piece.line, value));
            }
        }
    }

    /// The thread's rows at one depth of the staged slab.
    fn read(&self, depth: u32) -> Vec<Val<'k>> {
        let run = self.each.min(4);
        let runs = (0..self.each).step_by(run as usize);
        runs.flat_map(|i| self.shared.load(self.owned(i) + depth * pitch(self.each * SIDE), run, None)).collect()
    }
}
