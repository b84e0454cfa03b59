//! The engine for Hopper's tensor cores.
//!
//! One block stays on each multiprocessor and takes tile after tile. One thread keeps the copy engine filling a ring of
//! slabs, straight through the ends of tiles, while each warpgroup multiplies 64 rows from shared memory. Operands that
//! are wider than 16 bits, or that the copy engine cannot address, are first copied as planes.

use tilewright_graph::{DType, Result};
use tilewright_kernel::ir::{Left, Matrix};
use tilewright_kernel::{Capabilities, Val, Variable};

use super::choice::{Cost, LAUNCH, Problem};
use super::job::{Item, Job};
use crate::kernels::tiles::fragment::values;
use crate::kernels::tiles::planes::Planes;
use crate::kernels::tiles::ring::{GROUP, GROUP_ROWS, Ring, Source, Stage, Tiles};
use crate::kernels::{Frame, Recipe, Sizes};

const SLAB: u32 = 64;

fn stage_bytes(problem: &Problem, tile: [u32; 2]) -> u32 {
    problem.total(tile, |operand, rows| 2 * rows * SLAB * Planes::of(operand.dtype, problem.dtype()).count)
}

fn stages(problem: &Problem, tile: [u32; 2], device: Capabilities) -> u32 {
    ((device.shared_bytes - 1024) / stage_bytes(problem, tile)).min(8)
}

pub fn offers(problem: &Problem, device: Capabilities) -> Vec<([u32; 2], Cost)> {
    // Planes of f16 would be a widened copy of what may be weights.
    if problem.is_split() && problem.operands().any(|operand| operand.dtype == DType::F16) {
        return Vec::new();
    }
    let copies = problem.operands().filter(|operand| !Source::is_direct(operand, problem.dtype())).map(|operand| {
        let matrices: usize = operand.batch.iter().filter(|axis| axis.stride > 0).map(|axis| axis.size).product();
        let bytes = operand.dtype.size() + 2 * Planes::of(operand.dtype, problem.dtype()).count as usize;
        (matrices * operand.rows.size * operand.depth.size * bytes) as f64 / f64::from(13 * device.processors)
    });
    let extra = copies.reduce(|a, b| a + b).map_or(0.0, |copying| LAUNCH + copying)
        + if problem.is_split() { LAUNCH } else { 0.0 };
    let offer = |tile: [u32; 2]| {
        let sums = tile[1] / 2 * problem.b.len() as u32;
        let multiplying =
            0.82 * f64::from(tile[0] * tile[1]) * problem.products() as f64 / f64::from(device.matrix_rate);
        let per_depth = multiplying + f64::from(stage_bytes(problem, tile) / SLAB) / 144.0;
        let cost = Cost { slab: SLAB, per_depth, per_store: 0.7, per_slab: 45.0, fixed: 1000.0, resident: 1, extra };
        (sums << u32::from(problem.is_split()) <= 128 && stages(problem, tile, device) >= 2).then_some((tile, cost))
    };
    [[128, 256], [128, 192], [128, 128], [64, 256], [128, 64], [64, 128], [64, 64]]
        .into_iter()
        .filter_map(offer)
        .collect()
}

pub fn build(job: &Job) -> Result<Vec<Recipe>> {
    let (problem, tile, device, mut scratch) = (&job.problem, job.choice.tile, job.site.capabilities, job.scratch);
    let reads = [problem.n.div_ceil(tile[1] as usize), problem.m.div_ceil(tile[0] as usize)];
    let sources = problem.operands().enumerate().map(|(index, operand)| {
        // Beside f32, 16-bit operands are weights, which are read where they are if they can be.
        Source::new(operand, problem.dtype(), if problem.is_split() { 1 } else { reads[index.min(1)] }, &mut scratch)
    });
    let sources: Vec<_> = sources.collect();
    let blocks = job.items().min(device.processors as usize);

    let product = job.site.kernel("matmul_wgmma", (tile[0] / GROUP_ROWS + 1) * GROUP, Sizes::Variable, |f| {
        let (k, mut words) = (f.k, 0);
        let slabs = sources.iter().enumerate().map(|(index, source)| {
            let tiles = source.tiles(f, [tile[index.min(1)], SLAB]);
            words += tiles.words();
            (words - tiles.words(), tiles)
        });
        let slabs: Vec<_> = slabs.collect();
        let [ring] = Ring::set_up(f, [(stages(problem, tile, device), words)]);
        let (items, step) = (f.variable_size(job.items()), f.variable_size(blocks));
        k.wait();

        Ring::start_producer(f, || {
            let count = k.variable(k.uint(0));
            k.repeat(k.block(), items, step, |index| {
                let item = job.item(f, index);
                let batches: Vec<_> = slabs.iter().map(|(_, tiles)| tiles.locate(item.batch)).collect();
                k.repeat(item.depths[0], item.depths[1], SLAB, |depth| {
                    let stage = ring.to_fill(count.get());
                    for (index, ((at, tiles), batch)) in slabs.iter().zip(&batches).enumerate() {
                        tiles.copy(&stage, *at, *batch, if index == 0 { item.row } else { item.column }, depth);
                    }
                    count.set(count.get() + 1);
                });
            });
        });
        let consumer = Consumer { f, job, ring: &ring, slabs: &slabs, count: k.variable(k.uint(0)) };
        k.repeat(k.block(), items, step, |index| consumer.tile(job.item(f, index)));
        blocks
    });
    Source::copies(job.site, &sources).into_iter().chain([product]).collect()
}

struct Consumer<'a, 'k> {
    f: &'a Frame<'k>,
    job: &'a Job<'a>,
    ring: &'a Ring<'a, 'k>,
    /// Each operand's place in a stage, and its tiles.
    slabs: &'a [(u32, Tiles<'a, 'k>)],
    /// Stages read so far.
    count: Variable<'k>,
}

impl<'k> Consumer<'_, 'k> {
    fn tile(&self, item: Item<'k>) {
        let (f, k) = (self.f, self.f.k);
        let zeros = || self.slabs[1..].iter().map(|_| f.zeros(self.job.choice.tile[1] / 2)).collect::<Vec<_>>();
        let (sums, partial) = (zeros(), self.job.problem.is_split().then(zeros));
        k.repeat(item.depths[0], item.depths[1], SLAB, |depth| {
            let count = self.count.get();
            let stage = self.ring.to_read(count);
            if let Some(partial) = &partial {
                // While one warpgroup adds, the other has the tensor cores.
                self.multiply(&stage, partial, !f.always());
                k.matrix(Matrix::GroupWait(0));
                self.ring.release(count, f.always());
                sums.iter()
                    .flatten()
                    .zip(partial.iter().flatten())
                    .for_each(|(sum, partial)| sum.set(sum.get() + partial.get()));
            } else {
                self.multiply(&stage, &sums, f.always());
                k.matrix(Matrix::GroupWait(1));
                self.ring.release(count - 1, !depth.equals(item.depths[0]));
            }
            self.count.set(count + 1);
        });
        if partial.is_none() {
            k.matrix(Matrix::GroupWait(0));
            self.ring.release(self.count.get() - 1, f.always());
        }
        let sums = sums.iter().map(|sums| values(sums)).collect();
        self.job.finish_fragments(f, item, (k.thread() / 32 * 16, k.uint(0)), &[sums]);
    }

    /// Starts a slab's products, which replace the sums unless `accumulate` holds.
    fn multiply(&self, stage: &Stage<'k>, sums: &[Vec<Variable<'k>>], accumulate: Val<'k>) {
        let (k, (a_at, a)) = (self.f.k, &self.slabs[0]);
        k.matrix(Matrix::GroupFence);
        for ((b_at, b), sums) in self.slabs[1..].iter().zip(sums) {
            let steps = a
                .planes()
                .products(b.planes())
                .into_iter()
                .flat_map(|planes| (0..SLAB).step_by(16).map(move |depth| (planes, depth)));
            for (index, ((i, j), depth)) in steps.enumerate() {
                let (left, right) =
                    (a.at(stage, *a_at, i, k.thread() / GROUP, depth), b.at(stage, *b_at, j, k.uint(0), depth));
                k.group_multiply(
                    a.planes().dtype,
                    sums,
                    Left::Tile(left),
                    right,
                    if index == 0 { accumulate } else { self.f.always() },
                );
            }
        }
        k.matrix(Matrix::GroupCommit);
    }
}
