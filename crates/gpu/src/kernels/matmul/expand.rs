//! Many rows times quantised weights: one launch writes both operands out as bf16, for any tiled engine to multiply.
//!
//! The copies last for one step, in memory that all steps share.

use tilewright_graph::packed::{PANEL, Packing, SLAB};
use tilewright_graph::{ALIGNMENT, DType, Expr, Matmul, Result, Term, TermOp, View};
use tilewright_kernel::{Usage, Val};

use crate::kernels::frame::Region;
use crate::kernels::loader::Loader;
use crate::kernels::tiles::packed::Rows;
use crate::kernels::{Frame, Input, Recipe, Site, Sizes, Slot};

/// The fewest rows for which the copies pay, and the most room that those of weights may take.
const MIN_ROWS: usize = 129;
const MAX_BYTES: usize = 256 << 20;
/// The values of the left operand that a thread rounds.
const RUN: u32 = 8;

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
    let expand = site.kernel("matmul_expand", 256, Sizes::Variable, |f| {
        f.k.wait();
        let first = round(f, &matmul.a, copies[0]);
        matrices(matmul).zip(&copies[1..]).fold(first, |first, (matrix, &to)| first + decode(f, matrix, to, first))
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

/// Stores floats as bf16 from the `first`th element of a copy.
fn store<'k>(f: &Frame<'k>, to: Region, first: Val<'k>, values: &[Val<'k>]) {
    let words = Vec::from_iter(values.chunks(2).map(|pair| pair[0].pack(DType::BF16, pair[1])));
    f.region(to, DType::U32, Usage::WRITE).store(first / 2, &words, None);
}

/// Has the first blocks copy the left operand, and returns their number.
fn round(f: &Frame, a: &Expr, to: Region) -> usize {
    let (k, a, count) = (f.k, Loader::new(f, a), a.rows() * a.width() / RUN as usize);
    let index = k.block() * k.threads() + k.thread();
    k.when(index.lt(f.variable_size(count)), || {
        store(f, to, index * RUN, &a.row(index * RUN / a.width()).at(index * RUN % a.width(), RUN));
    });
    count.div_ceil(k.threads() as usize)
}

/// The same for a matrix and the blocks from `first`. A thread takes one slab of one row, and a warp that of a panel.
fn decode(f: &Frame, (input, packing): (usize, Packing), to: Region, first: usize) -> usize {
    let (k, slabs, count) =
        (f.k, f.variable_size(packing.depth / SLAB), packing.panels() * PANEL * packing.depth / SLAB);
    let (block, blocks) = (k.block() - f.variable_size(first), count.div_ceil(k.threads() as usize));
    let index = (block * k.threads() + k.thread()) / PANEL as u32;
    let (row, slab) = (index / slabs * PANEL as u32 + k.thread() % PANEL as u32, index % slabs);
    k.when(block.lt(f.variable_size(blocks)) & row.lt(f.variable_size(packing.rows)), || {
        let rows = Rows::new(f.input(input), packing, k.uint(0), row, 1);
        store(f, to, (row * slabs + slab) * SLAB as u32, &rows.values(&rows.fetch(slab), 0, 0..SLAB));
    });
    blocks
}
