//! Matmul over packed panels, for any number of rows.
//!
//! A task takes a block of rows, sized for L2, and a run of panels. It evaluates the left operand once, walks each
//! panel with every tile of the block, and runs the epilogue on the sums while they are in cache. With one row this is
//! a single pass over the weights in address order, which is what memory serves fastest.

use std::ops::Range;

use bytemuck::cast_slice;
use fearless_simd::dispatch;
use tilewright_graph::{Expr, Matmul, TermOp, View};

use super::micro::{self, CHUNK};
use super::program::{Program, Sources, Tile};
use super::{Io, Kernel, Packing, carve, carved, pieces};
use crate::Isa;
use crate::memory::Region;
use crate::pool::Scratch;

/// The room for a block of the left operand.
const BLOCK_BYTES: usize = 384 << 10;
const MAX_BLOCK_TILES: usize = 16;
/// Columns whose sums wait for the epilogue together.
const STRIP: usize = 256;
/// Multiply-adds that are worth handing to another thread.
const MIN_TASK: usize = 16 << 10;

pub struct MatmulKernel {
    a: Program,
    branches: Vec<Branch>,
    tasks: Vec<Task>,
    /// Panels to pack in every run, as (branch, matrix, panel).
    unpacked: Vec<(usize, usize, usize)>,
    shared_bytes: usize,
    block_rows: usize,
    isa: Isa,
}

struct Branch {
    matrices: Vec<Matrix>,
    epilogue: Program,
}

struct Matrix {
    input: usize,
    packing: Packing,
    first_panels: View,
    home: Home,
}

/// Where a matrix's panels are.
#[derive(Clone, Copy)]
enum Home {
    /// In the nth packed weight.
    Weight(usize),
    /// At this byte of the shared memory.
    Shared(usize),
}

struct Task {
    rows: Range<usize>,
    branch: usize,
    columns: Range<usize>,
}

impl MatmulKernel {
    pub fn new(matmul: &Matmul, is_weight: impl Fn(usize) -> bool, isa: Isa, threads: usize) -> Self {
        let (m, depth, width, tile) = (matmul.m(), matmul.a.width(), 2 * isa.lanes(), micro::max_rows(isa.lanes()));
        let (mut weights, mut shared_bytes, mut unpacked, mut branches) = (0.., 0, Vec::new(), Vec::new());
        for (b, branch) in matmul.branches.iter().enumerate() {
            let matrices = branch.matrices.iter().enumerate().map(|(index, matrix)| {
                let (input, packing) = Packing::of(matrix, width);
                if is_weight(input) {
                    return Matrix {
                        input,
                        first_panels: packing.first_panels(),
                        packing,
                        home: Home::Weight(weights.next().unwrap_or(0)),
                    };
                }
                let home = Home::Shared(shared_bytes);
                shared_bytes += packing.bytes();
                unpacked.extend((0..packing.panels()).map(|panel| (b, index, panel)));
                Matrix { input, first_panels: packing.first_panels(), packing, home }
            });
            branches.push(Branch { matrices: matrices.collect(), epilogue: Program::new(&branch.epilogue, isa) });
        }
        let most_rows = (BLOCK_BYTES / (4 * depth * tile)).clamp(2, MAX_BLOCK_TILES) * tile;
        let block_rows = m.div_ceil(m.div_ceil(most_rows)).next_multiple_of(tile);
        let tasks = tasks(matmul, block_rows, width, threads);
        MatmulKernel { a: Program::new(&matmul.a, isa), branches, tasks, unpacked, shared_bytes, block_rows, isa }
    }

    fn padded_depth(&self) -> usize {
        self.a.expr.width().next_multiple_of(CHUNK)
    }

    /// The block's tiles: each one's first row in the block, and its padded height.
    fn tiles(&self, rows: usize) -> impl Iterator<Item = (usize, usize)> {
        pieces(0..rows, micro::max_rows(self.isa.lanes())).map(|tile| (tile.start, micro::tile_rows(tile.len())))
    }

    fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.branches.iter().flat_map(|branch| &branch.matrices)
    }

    fn sums_words(&self) -> usize {
        self.branches.iter().map(|branch| branch.matrices.len()).max().unwrap_or(0) * self.block_rows * STRIP
    }

    /// Evaluates rows of the left operand into the micro-kernel's layout, with zeros for padding.
    fn stage(&self, rows: Range<usize>, io: &Io, block: &mut [u32], scratch: &mut [u32]) {
        let (depth, padded) = (self.a.expr.width(), self.padded_depth());
        for (first, height) in self.tiles(rows.len()) {
            let (tile, _) = block[first * padded..][..height * padded].as_chunks_mut::<CHUNK>();
            if depth < padded || first + height > rows.len() {
                tile.fill([0; CHUNK]);
            }
            for row in 0..height.min(rows.len() - first) {
                for columns in pieces(0..depth, self.a.stretch) {
                    let (whole, rest) = self
                        .a
                        .run(&io.inputs, &Tile::row(rows.start + first + row, columns.clone()), scratch)
                        .as_chunks();
                    let at = |chunk: usize| (columns.start / CHUNK + chunk) * height + row;
                    whole.iter().enumerate().for_each(|(chunk, words)| tile[at(chunk)] = *words);
                    if !rest.is_empty() {
                        tile[at(whole.len())][..rest.len()].copy_from_slice(rest);
                    }
                }
            }
        }
    }

    fn multiply(&self, task: &Task, io: &Io, scratch: &mut Scratch) {
        let mut rest = scratch.block.as_mut();
        let (depth, width, branch) = (self.padded_depth(), 2 * self.isa.lanes(), &self.branches[task.branch]);
        let block: &mut [u32] = carve(&mut rest, self.block_rows * depth);
        let sums: &mut [f32] = carve(&mut rest, self.sums_words());
        if scratch.holds.replace(task.rows.start) != Some(task.rows.start) {
            self.stage(task.rows.clone(), io, block, rest);
        }
        let (block, pitch): (&[f32], _) = (cast_slice(block), self.block_rows * STRIP);
        let (batch_dims, m) = self.a.expr.outer_dims().split_at(self.a.expr.dims.len() - 2);
        for strip in pieces(task.columns.clone(), STRIP) {
            for (matrix, sums) in branch.matrices.iter().zip(sums.chunks_mut(pitch)) {
                let (packed, first_panel) =
                    (matrix.packed(io), matrix.first_panels.position(batch_dims, task.rows.start / m[0]));
                for column in strip.clone().step_by(width) {
                    let panel = matrix.packing.panel(&packed, first_panel + column / width);
                    for (first, height) in self.tiles(task.rows.len()) {
                        let (a, out) = (&block[first * depth..], &mut sums[first * STRIP + column - strip.start..]);
                        dispatch!(self.isa.0, simd => micro::tile(simd, matrix.packing.dtype, height, a, panel, out, STRIP));
                    }
                }
            }
            let expr = &branch.epilogue.expr;
            for row in task.rows.clone() {
                let products = (cast_slice(&sums[(row - task.rows.start) * STRIP..]), [pitch, STRIP]);
                let (sources, tile) = (Sources { inputs: &io.inputs, products }, Tile::row(row, strip.clone()));
                let place = [row * expr.width() + strip.start, expr.width()];
                // SAFETY: tasks cover disjoint rows and columns of each output.
                unsafe { branch.epilogue.store(sources, &tile, rest, io.outputs[task.branch], place) };
            }
        }
    }
}

impl Matrix {
    fn packed(&self, io: &Io) -> Region {
        match self.home {
            Home::Weight(index) => io.weights[index],
            Home::Shared(offset) => io.shared.part(offset, self.packing.bytes()),
        }
    }
}

/// Cuts the work into tasks that shrink toward the end, so that threads read long runs and still finish together.
fn tasks(matmul: &Matmul, block_rows: usize, width: usize, threads: usize) -> Vec<Task> {
    let all_columns: usize = matmul.branches.iter().map(|branch| branch.epilogue.width() * branch.matrices.len()).sum();
    let mut left = matmul.a.rows() * all_columns;
    let mut tasks = Vec::new();
    for rows in pieces(0..matmul.a.rows(), matmul.m()).flat_map(|matrix| pieces(matrix, block_rows)) {
        for (index, branch) in matmul.branches.iter().enumerate() {
            let (n, per_column, mut start) = (branch.epilogue.width(), rows.len() * branch.matrices.len(), 0);
            while start < n {
                let share = if threads == 1 { left } else { (left / (2 * threads)).max(MIN_TASK / matmul.a.width()) };
                let end = n.min(start + (share / per_column).max(1).next_multiple_of(width));
                tasks.push(Task { rows: rows.clone(), branch: index, columns: start..end });
                left -= (end - start) * per_column;
                start = end;
            }
        }
    }
    tasks
}

impl Kernel for MatmulKernel {
    fn phases(&self) -> Vec<usize> {
        vec![self.unpacked.len(), self.tasks.len()]
    }

    fn scratch_words(&self) -> usize {
        let programs = self.branches.iter().map(|branch| &branch.epilogue).chain([&self.a]);
        carved(self.block_rows * self.padded_depth())
            + carved(self.sums_words())
            + programs.map(Program::scratch_words).max().unwrap_or(0)
    }

    fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    fn weights(&self) -> Vec<(usize, &Packing)> {
        self.matrices()
            .filter(|matrix| matches!(matrix.home, Home::Weight(_)))
            .map(|matrix| (matrix.input, &matrix.packing))
            .collect()
    }

    fn reads_plain(&self, wanted: usize) -> bool {
        let loads = |expr: &Expr| {
            expr.terms.iter().any(
                |term| matches!(term.op, TermOp::Load { input, .. } | TermOp::Gather { input, .. } if input == wanted),
            )
        };
        loads(&self.a.expr)
            || self.branches.iter().any(|branch| loads(&branch.epilogue.expr))
            || self.matrices().any(|matrix| matrix.input == wanted && matches!(matrix.home, Home::Shared(_)))
    }

    fn run(&self, phase: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        if phase == 1 {
            return self.multiply(&self.tasks[task], io, scratch);
        }
        let (branch, matrix, panel) = self.unpacked[task];
        let matrix = &self.branches[branch].matrices[matrix];
        matrix.packing.pack(io.inputs[matrix.input], matrix.packed(io), panel);
    }
}
