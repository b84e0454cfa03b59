//! Sums without packing, for products so thin that each element of the larger operand is used only a few times.
//!
//! The right operand is read once, where it lies and in the order in which it lies: as dot products if its depths are
//! neighbours, else as multiples of its lines.

use bytemuck::cast_slice;
use fearless_simd::prelude::*;
use tilewright_graph::{Expr, Matmul};

use super::{Blocking, Method, Sums};
use crate::isa::{Isa, dispatch};
use crate::kernels::program::{Program, Tile, is_transposed, loads, transposed};
use crate::kernels::{Io, carve, pieces};
use crate::memory::prefetch;

/// The most rows, or columns, of a thin product.
const THIN: usize = 4;
/// The rows of a block if it is the columns that are few.
const BLOCK_ROWS: usize = 32;
/// The depths that are summed in one go, and the sums that are held.
const RUN: usize = 4096;
const SUMS: usize = 8192;
/// The lines that are added to the sums at once.
const LINES: usize = 8;
/// How far ahead a stream is asked for, in bytes.
const READ_AHEAD: usize = 2048;

pub struct Direct {
    a: Program,
    /// Each right operand, and whether it is taken as `[depth, columns]`.
    matrices: Vec<(Program, bool)>,
    blocking: Blocking,
    m: usize,
    isa: Isa,
}

fn columns(matrix: &Expr) -> usize {
    matrix.dims[matrix.dims.len() - 2]
}

impl Direct {
    pub fn suits(matmul: &Matmul, matrices: &[&Expr]) -> bool {
        matmul.m() <= THIN || matrices.iter().all(|matrix| columns(matrix) <= THIN)
    }

    pub fn new(matmul: &Matmul, operands: &[&Expr], isa: Isa, threads: usize) -> Self {
        let (m, run) = (matmul.m(), if matmul.a.is_row_wise() { matmul.a.width() } else { matmul.a.width().min(RUN) });
        let widest = operands.iter().map(|matrix| columns(matrix)).max().unwrap_or(1);
        let rows = m.min(BLOCK_ROWS);
        let strip = (SUMS / rows).min(widest).next_multiple_of(16);
        let mut blocking = Blocking { rows, strip, granule: 16 };
        let matrices = operands.iter().map(|&matrix| {
            if columns(matrix) > THIN && loads(matrix).any(is_transposed) {
                blocking.granule =
                    widest.div_ceil(widest.div_ceil(strip).next_multiple_of(threads)).next_multiple_of(16);
                (Program::with_tile(&transposed(matrix), [(SUMS / strip).next_multiple_of(LINES), strip], isa), true)
            } else {
                (Program::with_tile(matrix, [(RUN / run).max(THIN), run], isa), false)
            }
        });
        Direct { matrices: matrices.collect(), a: Program::with_tile(&matmul.a, [rows, run], isa), blocking, m, isa }
    }
}

impl Method for Direct {
    fn blocking(&self) -> Blocking {
        self.blocking
    }

    fn scratch_words(&self) -> usize {
        self.a.scratch_words() + self.matrices.iter().map(|(matrix, _)| matrix.scratch_words()).max().unwrap_or(0)
    }

    fn sum(&self, matrix: usize, Sums { tile, values, pitch, .. }: Sums, _: bool, io: &Io, mut rest: &mut [u32]) {
        let ((b, is_by_depth), depth) = (&self.matrices[matrix], self.a.expr.width());
        let (for_a, first) = (carve(&mut rest, self.a.scratch_words()), tile.rows.start / self.m * columns(&b.expr));
        let values = &mut values[..tile.rows.len() * pitch];
        values.fill(0.0);
        for depths in pieces(0..depth, self.a.stretch) {
            let (a, a_pitch) =
                self.a.lines(&io.inputs, &Tile { rows: tile.rows.clone(), columns: depths.clone() }, for_a);
            let (lines, along) = if *is_by_depth { (&depths, &tile.columns) } else { (&tile.columns, &depths) };
            for piece in b.tiles(Tile { rows: first + lines.start..first + lines.end, columns: along.clone() }) {
                let ((words, b_pitch), skipped) =
                    (b.lines(&io.inputs, &piece, rest), piece.rows.start - first - lines.start);
                let b = Matrix { values: cast_slice(words), pitch: b_pitch, lines: piece.rows.len(), len: along.len() };
                let a = Matrix { values: cast_slice(a), pitch: a_pitch, lines: tile.rows.len(), len: depths.len() };
                if *is_by_depth {
                    dispatch!(self.isa, simd => add_multiples(simd, a, skipped, b, values, pitch));
                } else {
                    dispatch!(self.isa, simd => add_dots(simd, a, b, &mut values[skipped..], pitch));
                }
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Matrix<'a> {
    values: &'a [f32],
    pitch: usize,
    lines: usize,
    len: usize,
}

impl<'a> Matrix<'a> {
    #[inline(always)]
    fn line(self, line: usize) -> &'a [f32] {
        &self.values[line * self.pitch..][..self.len]
    }
}

/// Adds the dot product of each line of `a` with each line of `b` to a row of `sums`.
#[inline(always)]
fn add_dots<S: Simd>(simd: S, a: Matrix, b: Matrix, sums: &mut [f32], pitch: usize) {
    for column in 0..b.lines {
        for row in 0..a.lines {
            let (held, streamed) =
                if a.lines > THIN { (b.line(column), a.line(row)) } else { (a.line(row), b.line(column)) };
            sums[row * pitch + column] += dot(simd, held, streamed);
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, held: &[f32], streamed: &[f32]) -> f32 {
    let (lanes, mut sums) = (S::f32s::LEN, [S::f32s::splat(simd, 0.0); 4]);
    let (mut xs, mut ys) = (held.chunks_exact(4 * lanes), streamed.chunks_exact(4 * lanes));
    for (x, y) in xs.by_ref().zip(ys.by_ref()) {
        prefetch(y, READ_AHEAD, 16 * lanes);
        for (way, sum) in sums.iter_mut().enumerate() {
            let [x, y] = [&x[way * lanes..][..lanes], &y[way * lanes..][..lanes]];
            *sum = S::f32s::from_slice(simd, x).mul_add(S::f32s::from_slice(simd, y), *sum);
        }
    }
    let (xs, ys) = (xs.remainder().chunks_exact(lanes), ys.remainder().chunks_exact(lanes));
    let tail: f32 = xs.remainder().iter().zip(ys.remainder()).map(|(x, y)| x * y).sum();
    if held.len() < lanes {
        return tail;
    }
    for (x, y) in xs.zip(ys) {
        sums[0] = S::f32s::from_slice(simd, x).mul_add(S::f32s::from_slice(simd, y), sums[0]);
    }
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum() + tail
}

/// Adds the lines of `b` to each row of `sums`, times that row of `a`'s values from the `first`th.
#[inline(always)]
fn add_multiples<S: Simd>(simd: S, a: Matrix, first: usize, b: Matrix, sums: &mut [f32], pitch: usize) {
    let whole = b.lines / LINES * LINES;
    for line in (0..whole).step_by(LINES) {
        for (row, sums) in sums.chunks_exact_mut(pitch).enumerate() {
            add_lines::<S, LINES>(simd, &a.line(row)[first + line..], b, line, &mut sums[..b.len]);
        }
    }
    for line in whole..b.lines {
        for (row, sums) in sums.chunks_exact_mut(pitch).enumerate() {
            add_lines::<S, 1>(simd, &a.line(row)[first + line..], b, line, &mut sums[..b.len]);
        }
    }
}

#[inline(always)]
fn add_lines<S: Simd, const N: usize>(simd: S, factors: &[f32], b: Matrix, first: usize, sums: &mut [f32]) {
    let (lanes, factors): (_, [f32; N]) = (S::f32s::LEN, std::array::from_fn(|i| factors[i]));
    let lines: [&[f32]; N] = std::array::from_fn(|i| &b.line(first + i)[..sums.len()]);
    let whole = sums.len() / lanes * lanes;
    for at in (0..whole).step_by(lanes) {
        let mut sum = S::f32s::splat(simd, 0.0);
        for (line, &factor) in lines.iter().zip(&factors) {
            sum = S::f32s::from_slice(simd, &line[at..at + lanes]).mul_add(factor, sum);
        }
        let out = &mut sums[at..at + lanes];
        (S::f32s::from_slice(simd, out) + sum).store_slice(out);
    }
    for (at, out) in sums.iter_mut().enumerate().skip(whole) {
        *out += lines.iter().zip(&factors).map(|(line, factor)| line[at] * factor).sum::<f32>();
    }
}
