//! Many rows times quantised weights: one launch writes both operands out as bf16, for any tiled engine to multiply.
//!
//! The copies last for one step, in memory that all steps share.

use tilewright_graph::packed::{PANEL, Packing, SLAB};
use tilewright_graph::{ALIGNMENT, DType, Expr, Matmul, Result, Term, TermOp, View};
use tilewright_kernel::{Array, Usage};

use crate::kernels::frame::Region;
use crate::kernels::loader::Loader;
use crate::kernels::tiles::packed::{Rows, pairs};
use crate::kernels::{Frame, Input, Recipe, Site, Sizes, Slot};

/// The fewest rows for which the copies pay, and the most room that those of weights may take.
const MIN_ROWS: usize = 129;
const MAX_BYTES: usize = 256 << 20;
/// The values of the left operand that a thread rounds.
const RUN: u32 = 8;
/// A block's warps, each of which decodes a slab; the words of one as bf16; and those of a row of them, with padding.
const SLABS: u32 = 8;
const SLAB_WORDS: u32 = SLAB as u32 / 2;
const PITCH: u32 = SLABS * SLAB_WORDS + 4;

fn matrices(matmul: &Matmul) -> impl Iterator<Item = (usize, Packing)> {
    matmul.branches.iter().flat_map(|branch| branch.packed()).map(|(input, _, packing)| (input, packing))
}

pub fn serves(matmul: &Matmul) -> bool {
    matmul.m() >= MIN_ROWS && matrices(matmul).map(|(_, b)| 2 * b.rows * b.depth).sum::<usize>() <= MAX_BYTES
}

pub fn build(site: &Site, matmul: &Matmul) -> Result<Vec<Recipe>> {
    // To the engines, the copies are more inputs.
    let (mut dense, mut widened, mut scratch, mut copies) =
        (matmul.clone(), site.clone(), Region::default(), Vec::new());
    dense.branches.iter_mut().for_each(|branch| branch.layouts.clear());
    for expr in [&mut dense.a].into_iter().chain(dense.branches.iter_mut().flat_map(|branch| &mut branch.matrices)) {
        let op = TermOp::Load { input: widened.inputs.len(), view: View::dense(&expr.dims) };
        expr.terms = vec![Term { op, dtype: DType::BF16 }];
        widened.inputs.push(Input { dtype: DType::BF16, is_weight: false, settled: false });
        copies.push(scratch.next(2 * expr.rows() * expr.width()));
    }
    let expand = site.kernel("matmul_expand", 32 * SLABS, Sizes::Variable, |f| {
        f.k.wait();
        let (first, stage) = (round(f, &matmul.a, copies[0]), f.k.shared(DType::U32, PANEL as u32 * PITCH));
        matrices(matmul)
            .zip(&copies[1..])
            .fold(first, |first, (matrix, &to)| first + decode(f, matrix, to, first, stage))
    });
    let taken = (scratch.offset + scratch.bytes).next_multiple_of(ALIGNMENT);
    let moved = super::tiled(&widened, &dense)?.into_iter().map(|mut recipe| {
        for slot in &mut recipe.slots {
            match slot {
                Slot::Input(index) if *index >= site.inputs.len() => {
                    *slot = Slot::Scratch(copies[*index - site.inputs.len()])
                }
                Slot::Scratch(region) => region.offset += taken,
                _ => {}
            }
        }
        Recipe { scratch_bytes: recipe.scratch_bytes + taken, ..recipe }
    });
    Ok([expand?].into_iter().chain(moved).collect())
}

/// Has the first blocks copy the left operand, and returns their number.
fn round(f: &Frame, a: &Expr, to: Region) -> usize {
    let (k, a, count) = (f.k, Loader::new(f, a), a.rows() * a.width() / RUN as usize);
    let index = k.block() * k.threads() + k.thread();
    k.when(index.lt(f.variable_size(count)), || {
        let values = a.row(index * RUN / a.width()).at(index * RUN % a.width(), RUN);
        f.region(to, DType::U32, Usage::WRITE).store(index * (RUN / 2), &pairs(&values), None);
    });
    count.div_ceil(k.threads() as usize)
}

/// The same for a matrix and the blocks from `first`. A block takes some slabs of a panel: a warp decodes one for all its
/// rows, and then stores all of them for some rows, since only long runs are written fast.
fn decode<'k>(f: &Frame<'k>, (input, packing): (usize, Packing), to: Region, first: usize, stage: Array<'k>) -> usize {
    let (k, stretches) = (f.k, packing.depth.div_ceil(SLAB * SLABS as usize));
    let (block, blocks) = (k.block() - f.variable_size(first), packing.panels() * stretches);
    let [rows, slabs, stretches] = [packing.rows, packing.depth / SLAB, stretches].map(|size| f.variable_size(size));
    let (first_row, first_slab) = (block / stretches * PANEL as u32, block % stretches * SLABS);
    let (lane, warp) = (k.thread() % 32, k.thread() / 32);
    k.when(block.lt(f.variable_size(blocks)), || {
        let own = Rows::new(f.input(input), packing, k.uint(0), first_row + lane, 1);
        let values = own.values(&own.fetch((first_slab + warp).min(slabs - 1)), 0, 0..SLAB);
        stage.store(lane * PITCH + warp * SLAB_WORDS, &pairs(&values), None);
        k.barrier();
        for row in (0..PANEL as u32).step_by(SLABS as usize).map(|first| warp + first) {
            let at = ((first_row + row) * slabs + first_slab) * SLAB_WORDS + lane * 4;
            let is_live = (first_row + row).lt(rows) & (first_slab + lane * 4 / SLAB_WORDS).lt(slabs);
            f.region(to, DType::U32, Usage::WRITE).store(
                at,
                &stage.load(row * PITCH + lane * 4, 4, None),
                Some(is_live),
            );
        }
    });
    blocks
}
