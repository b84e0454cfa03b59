//! Runs a fused expression one term at a time, over a tile that is small enough to stay in L1.
//!
//! A tile is a stretch of one long row, many short rows, or a rectangle if some load is transposed. Its values lie row
//! after row, so arithmetic is one loop whatever its shape.

pub mod arithmetic;
mod code;
mod load;

use std::ops::Range;

use bytemuck::cast_slice;
use tilewright_graph::{Expr, TermOp, View};

use self::code::{Code, Instruction};
use self::load::Walk;
use super::{carved, fold, pieces, store};
use crate::Isa;
use crate::memory::Region;

/// The values computed at once, unless terms need the whole row.
pub const STRETCH: usize = 1024;
/// The rows and columns of a tile that has a transposed load.
const RECTANGLE: [usize; 2] = [32, 128];

pub struct Program {
    pub expr: Expr,
    /// The most rows and columns in a tile.
    pub height: usize,
    pub stretch: usize,
    isa: Isa,
    code: Code,
    slot_words: usize,
}

/// A part of an expression's space.
#[derive(Clone)]
pub struct Tile {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Tile {
    pub fn row(row: usize, columns: Range<usize>) -> Tile {
        Tile { rows: row..row + 1, columns }
    }
}

/// What loads read.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub inputs: &'a [Region],
    /// A matmul's sums for the tile, and the steps between their matrices and between their rows.
    pub products: (&'a [u32], [usize; 2]),
}

impl<'a> From<&'a Vec<Region>> for Sources<'a> {
    fn from(inputs: &'a Vec<Region>) -> Self {
        Sources { inputs, products: (&[], [0; 2]) }
    }
}

impl Program {
    /// A program for stretches of single rows.
    pub fn new(expr: &Expr, isa: Isa) -> Program {
        Program::with_tile(expr, [1, Program::best_row(expr)], isa)
    }

    /// A program with the tiles that suit its loads.
    pub fn tiled(expr: &Expr, isa: Isa) -> Program {
        Program::with_tile(expr, Program::best_tile(expr), isa)
    }

    pub fn with_tile(expr: &Expr, tile: [usize; 2], isa: Isa) -> Program {
        Program::with_code(expr, tile, Code::new(expr, false), isa)
    }

    /// A program that gives one value for each row, which the whole row shares.
    pub fn per_row(expr: &Expr, isa: Isa) -> Program {
        Program::with_code(expr, Program::best_tile(expr), Code::new(expr, true), isa)
    }

    fn with_code(expr: &Expr, [height, stretch]: [usize; 2], code: Code, isa: Isa) -> Program {
        let words = expr.terms.iter().map(|term| term.dtype.words()).max().unwrap_or(1);
        Program { expr: expr.clone(), height, stretch, isa, code, slot_words: carved(height * stretch * words) }
    }

    fn best_row(expr: &Expr) -> usize {
        if expr.is_row_wise() { expr.width() } else { expr.width().min(STRETCH) }
    }

    fn best_tile(expr: &Expr) -> [usize; 2] {
        let (area, stretch) = if !loads(expr).any(is_transposed) {
            (STRETCH, Program::best_row(expr))
        } else if expr.is_row_wise() {
            (RECTANGLE[0] * expr.width().min(STRETCH), expr.width())
        } else {
            let area = RECTANGLE[0] * RECTANGLE[1];
            (area, expr.width().min(area / expr.rows().min(RECTANGLE[0]).next_power_of_two()))
        };
        [(area / stretch).clamp(1, expr.rows()), stretch]
    }

    pub fn scratch_words(&self) -> usize {
        // One more slot holds elements between being collected and being widened.
        (self.code.slots + 1) * self.slot_words
    }

    /// The tiles that cover a part of the space, in row-major order.
    pub fn tiles(&self, Tile { rows, columns }: Tile) -> impl Iterator<Item = Tile> + use<> {
        let stretch = self.stretch;
        pieces(rows, self.height).flat_map(move |rows| {
            pieces(columns.clone(), stretch).map(move |columns| Tile { rows: rows.clone(), columns })
        })
    }

    /// The result's words for a tile.
    pub fn run<'a>(&self, sources: impl Into<Sources<'a>>, tile: &Tile, scratch: &'a mut [u32]) -> &'a [u32] {
        let (run, result) = (Run { program: self, sources: sources.into(), tile }, self.code.result());
        run.all(scratch, None);
        run.in_place(result).unwrap_or_else(|| &scratch[result.slot * self.slot_words..][..run.words(result)])
    }

    /// The same, with the step between their rows. A plain load of neighbouring words is not copied.
    pub fn lines<'a>(
        &self,
        sources: impl Into<Sources<'a>>,
        tile: &Tile,
        scratch: &'a mut [u32],
    ) -> (&'a [u32], usize) {
        let (sources, len) = (sources.into(), tile.columns.len());
        if let Some((input, view @ View { strides, .. })) = self.expr.as_load()
            && let (&[.., size, _], &[.., pitch, 1]) = (&self.expr.dims[..], &strides[..])
            && self.expr.dtype().size() == 4
            && tile.rows.start % size + tile.rows.len() <= size
        {
            let first = view.position(self.expr.outer_dims(), tile.rows.start) + tile.columns.start;
            return (sources.inputs[input].get(first, (tile.rows.len() - 1) * pitch + len), pitch);
        }
        (self.run(sources, tile, scratch), len * self.expr.dtype().words())
    }

    /// Writes the result's words for a tile to the start of `out`.
    pub fn run_into<'a>(&self, sources: impl Into<Sources<'a>>, tile: &Tile, scratch: &mut [u32], out: &mut [u32]) {
        Run { program: self, sources: sources.into(), tile }.all(scratch, Some(out));
    }

    /// Stores a tile's results from the `first`th element of `to`, with rows `pitch` elements apart.
    ///
    /// # Safety
    /// No other task of the phase touches those elements.
    pub unsafe fn store(
        &self,
        sources: Sources,
        tile: &Tile,
        scratch: &mut [u32],
        to: Region,
        [first, pitch]: [usize; 2],
    ) {
        let (dtype, rows) = (self.expr.dtype(), tile.rows.len());
        let len = if self.code.result().per_row { 1 } else { tile.columns.len() };
        let len = if rows == 1 || pitch == len { len * rows } else { len };
        if dtype.size() >= 4 && (rows == 1 || pitch * rows == len) {
            // SAFETY: the caller's.
            let out = unsafe { to.get_mut(first * dtype.words(), len * dtype.words()) };
            return self.run_into(sources, tile, scratch, out);
        }
        for (row, words) in self.run(sources, tile, scratch).chunks_exact(len * dtype.words()).enumerate() {
            // SAFETY: the caller's.
            unsafe { store(self.isa, to, dtype, first + row * pitch, words) };
        }
    }
}

/// The views through which an expression loads.
pub fn loads(expr: &Expr) -> impl Iterator<Item = &View> {
    expr.terms.iter().filter(|term| matches!(term.op, TermOp::Load { .. })).filter_map(|term| term.op.view())
}

/// An elementwise expression with its last two axes exchanged.
pub fn transposed(expr: &Expr) -> Expr {
    let (mut expr, last) = (expr.clone(), expr.dims.len() - 1);
    expr.dims.swap(last - 1, last);
    for term in &mut expr.terms {
        if let TermOp::Index(view) | TermOp::Load { view, .. } | TermOp::Gather { view, .. } = &mut term.op {
            view.strides.swap(last - 1, last);
        }
    }
    expr
}

/// Whether neighbouring rows are closer in memory than neighbouring columns.
pub fn is_transposed(view: &View) -> bool {
    matches!(view.strides[..], [.., row, column] if 0 < row && row < column)
}

/// A program at work on one tile.
struct Run<'p, 'a> {
    program: &'p Program,
    sources: Sources<'a>,
    tile: &'p Tile,
}

impl<'a> Run<'_, 'a> {
    fn columns(&self, instruction: &Instruction) -> usize {
        if instruction.per_row { 1 } else { self.tile.columns.len() }
    }

    fn words(&self, instruction: &Instruction) -> usize {
        self.tile.rows.len() * self.columns(instruction) * instruction.dtype.words()
    }

    fn position(&self, view: &View, row: usize) -> usize {
        view.position(self.program.expr.outer_dims(), row) + self.tile.columns.start * view.column_stride()
    }

    /// An instruction's words, if they already lie in order somewhere.
    #[inline(always)]
    fn in_place(&self, instruction: &Instruction) -> Option<&'a [u32]> {
        let (rows, len) = (&self.tile.rows, self.tile.columns.len());
        match instruction.op.as_ref()? {
            TermOp::Load { input, view } if instruction.dtype.size() >= 4 => {
                let is_line = rows.len() == 1 && (instruction.per_row || view.column_stride() == 1);
                let is_dense = instruction.is_dense && len == self.program.expr.width();
                let first = || self.position(view, rows.start) * instruction.dtype.words();
                (is_line || is_dense).then(|| self.sources.inputs[*input].get(first(), self.words(instruction)))
            }
            TermOp::Product(matrix) => {
                let (sums, [step, pitch]) = self.sources.products;
                (rows.len() == 1 || pitch == len).then(|| &sums[matrix * step..][..rows.len() * len])
            }
            _ => None,
        }
    }

    fn all(&self, scratch: &mut [u32], mut result: Option<&mut [u32]>) {
        let (Code { instructions, slots }, pitch) = (&self.program.code, self.program.slot_words);
        let (scratch, spare) = scratch.split_at_mut(slots * pitch);
        for (at, instruction) in instructions.iter().enumerate() {
            let result = result.take_if(|_| at + 1 == instructions.len());
            let is_load = matches!(instruction.op, Some(TermOp::Load { .. } | TermOp::Product(_)));
            if is_load && result.is_none() && self.in_place(instruction).is_some() {
                continue;
            }
            let (before, rest) = scratch.split_at_mut(instruction.slot * pitch);
            let (own, after) = rest.split_at_mut(pitch);
            let mut arguments: [&[u32]; 3] = [&[]; 3];
            for (words, &at) in arguments.iter_mut().zip(&instruction.arguments) {
                let argument = &instructions[at];
                *words =
                    self.in_place(argument).unwrap_or_else(|| match argument.slot.checked_sub(instruction.slot + 1) {
                        Some(slot) => &after[slot * pitch..][..self.words(argument)],
                        None => &before[argument.slot * pitch..][..self.words(argument)],
                    });
            }
            self.one(instruction, arguments, spare, &mut result.unwrap_or(own)[..self.words(instruction)]);
        }
    }

    #[inline(always)]
    fn one(&self, instruction: &Instruction, arguments: [&[u32]; 3], spare: &mut [u32], out: &mut [u32]) {
        let (isa, dtype, len) = (self.program.isa, instruction.dtype, self.columns(instruction));
        let argument = || &self.program.code.instructions[instruction.arguments[0]];
        match &instruction.op {
            None => load::spread(isa, dtype, arguments[0], out),
            Some(TermOp::Const(word)) => load::spread(isa, dtype, &cast_slice(&[*word])[..dtype.words()], out),
            Some(TermOp::Index(view)) => self.walk(view, len, |walk, at| load::positions(isa, walk, &mut out[at])),
            Some(TermOp::Load { input, view }) => self.walk(view, len, |walk, at| {
                let out = &mut out[at.start * dtype.words()..at.end * dtype.words()];
                load::elements(isa, self.sources.inputs[*input], dtype, walk, spare, out);
            }),
            Some(TermOp::Gather { input, view, rows, stride, .. }) => self.walk(view, len, |walk, at| {
                let indices = if argument().per_row { at.start / len..at.end / len } else { at.clone() };
                let table = load::Table { from: self.sources.inputs[*input], dtype, rows: *rows, stride: *stride };
                let out = &mut out[at.start * dtype.words()..at.end * dtype.words()];
                table.gather(isa, walk, &arguments[0][indices], spare, out);
            }),
            Some(TermOp::Product(matrix)) => {
                let (sums, [step, pitch]) = self.sources.products;
                let walk = Walk { start: matrix * step, lines: self.tile.rows.len(), pitch, len, step: 1 };
                load::elements(isa, Region::of(cast_slice(sums)), dtype, walk, spare, out);
            }
            Some(TermOp::RowReduce(op, _)) => fold::rows(isa, *op, dtype, arguments[0], out),
            Some(op) => arithmetic::apply(isa, op, [argument().dtype, dtype], arguments, out),
        }
    }

    /// Visits the runs of the tile's rows that are evenly spaced in a view, with their elements' places in the tile.
    #[inline(always)]
    fn walk(&self, view: &View, len: usize, mut visit: impl FnMut(Walk, Range<usize>)) {
        let (outer, rows) = (self.program.expr.outer_dims(), &self.tile.rows);
        let (size, pitch) = outer.last().map_or((1, 0), |&size| (size, view.strides[outer.len() - 1]));
        let mut row = rows.start;
        while row < rows.end {
            let lines = if rows.len() == 1 { 1 } else { (size - row % size).min(rows.end - row) };
            let walk = Walk { start: self.position(view, row), lines, pitch, len, step: view.column_stride() };
            visit(walk, (row - rows.start) * len..(row + lines - rows.start) * len);
            row += lines;
        }
    }
}
