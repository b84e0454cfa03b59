//! The engine for tensor cores that a warp drives, on any NVIDIA GPU and any layout.
//!
//! Threads fetch the next slab into registers while warps multiply this one, and split it into planes on its way to
//! shared memory. So it needs no launch before it, and no operand is copied.

use tilewright_graph::Result;
use tilewright_kernel::Capabilities;

use super::choice::{Cost, LAUNCH, Problem};
use super::job::Job;
use crate::kernels::tiles::fragment::values;
use crate::kernels::tiles::planes::Planes;
use crate::kernels::tiles::staged::{self, Staged};
use crate::kernels::{Recipe, Sizes};

/// Two warps down a tile, and four across.
pub const WARPS: u32 = 8;

/// The depth of a slab: as much as registers can fetch ahead.
fn slab_depth(problem: &Problem, tile: [u32; 2]) -> u32 {
    if problem.total(tile, |operand, rows| rows * operand.dtype.size() as u32) <= 512 { 64 } else { 32 }
}

pub fn offers(problem: &Problem, device: Capabilities) -> Vec<([u32; 2], Cost)> {
    let offer = |tile: [u32; 2]| {
        let (depth, sums) = (slab_depth(problem, tile), tile[0] * tile[1] * problem.b.len() as u32 / (32 * WARPS));
        let bytes = problem.total(tile, |operand, rows| Staged::bytes(operand, problem.dtype(), [rows, depth]));
        let multiplying =
            f64::from(tile[0] * tile[1]) * problem.products() as f64 / (0.5 * f64::from(device.matrix_rate));
        let planes = problem.total(tile, |operand, rows| rows * Planes::of(operand.dtype, problem.dtype()).count);
        let per_depth = multiplying
            + 0.035 * f64::from(planes)
            + 0.1 * f64::from(problem.total(tile, |operand, rows| rows / operand.vector()));
        let (resident, extra) = (if sums > 32 { 1 } else { 2 }, if problem.is_split() { LAUNCH } else { 0.0 });
        let cost = Cost { slab: depth, per_depth, per_store: 0.45, per_slab: 350.0, fixed: 450.0, resident, extra };
        (sums <= 64 && bytes <= device.shared_bytes).then_some((tile, cost))
    };
    [[128, 128], [64, 128], [128, 64], [64, 64], [32, 128], [32, 64]].into_iter().filter_map(offer).collect()
}

pub fn build(job: &Job) -> Result<Recipe> {
    let (problem, [rows, columns]) = (&job.problem, job.choice.tile);
    let (dtype, depth) = (problem.dtype(), slab_depth(problem, job.choice.tile));
    job.site.kernel("matmul_mma", 32 * WARPS, Sizes::Variable, |f| {
        let (k, item) = (f.k, job.item(f, f.k.block()));
        let a = problem.a.iter().map(|a| (Staged::new(f, a, item.batch, dtype, [rows, depth]), item.row));
        let b = problem.b.iter().map(|b| (Staged::new(f, b, item.batch, dtype, [columns, depth]), item.column));
        let slabs: Vec<_> = a.chain(b).collect();
        let fetch = |start| slabs.iter().map(|(slab, first)| slab.fetch(*first, start)).collect::<Vec<_>>();
        let stage =
            |fetched: Vec<Vec<_>>| slabs.iter().zip(fetched).for_each(|((slab, _), fetched)| slab.stage(&fetched));
        let (row, column) = (k.thread() / 32 % 2 * (rows / 2), k.thread() / 64 * (columns / 4));
        // By sixteen rows, then by matrix.
        let sums: Vec<Vec<_>> =
            (0..rows / 32).map(|_| problem.b.iter().map(|_| f.zeros(columns / 8)).collect()).collect();

        k.wait();
        stage(fetch(item.depths[0]));
        k.repeat(item.depths[0], item.depths[1], depth, |start| {
            let next = fetch(start + depth);
            k.barrier();
            for depth in (0..depth).step_by(16) {
                let b = slabs[1..]
                    .iter()
                    .map(|(slab, _)| Vec::from_iter((0..columns / 64).map(|j| slab.fragments(column + 16 * j, depth))));
                let b: Vec<_> = b.collect();
                for (i, sums) in (0u32..).zip(&sums) {
                    let a = slabs[0].0.fragments(row + 16 * i, depth);
                    let pairs = sums.iter().zip(&b).flat_map(|(sums, b)| sums.chunks(8).zip(b));
                    pairs.for_each(|(sums, b)| staged::multiply(f, dtype, sums, &a, b));
                }
            }
            k.barrier();
            stage(next);
        });
        let sums: Vec<_> = sums.iter().map(|matrices| matrices.iter().map(|sums| values(sums)).collect()).collect();
        job.finish_fragments(f, item, (row, column), &sums);
        job.items()
    })
}
