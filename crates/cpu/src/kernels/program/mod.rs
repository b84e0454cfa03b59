//! Runs a fused expression one term, or one chain of terms, at a time, over a tile that is small enough to stay in L1.
//!
//! A tile is a stretch of one long row, many short rows, or a rectangle if some load is transposed. Its values lie row
//! after row, so arithmetic is one loop whatever its shape.

pub mod arithmetic;
mod chain;
mod code;
mod link;
mod load;
mod machine;
mod run;
mod vectors;

use std::ops::Range;

use tilewright_graph::{Expr, TermOp, View};

use self::chain::Target;
use self::code::{Action, Code};
use self::run::{Output, Run};
pub(crate) use self::vectors::{Floats, unrolled};
use super::{carved, copy, pieces, store};
use crate::isa::{Isa, dispatch};
use crate::memory::Region;

/// The values computed at once, unless terms need the whole row.
pub const STRETCH: usize = 1024;
/// The same, where few terms need room for their values.
const LONG_STRETCH: usize = 4096;
/// The same, where values go from memory to memory through registers alone.
const STREAMED_STRETCH: usize = 32 << 10;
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
    chain_words: usize,
}

/// A part of an expression's space.
#[derive(Clone, Default)]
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

impl<'a, T: AsRef<[Region]> + ?Sized> From<&'a T> for Sources<'a> {
    fn from(inputs: &'a T) -> Self {
        Sources { inputs: inputs.as_ref(), products: (&[], [0; 2]) }
    }
}

impl Program {
    /// A program for stretches of single rows.
    pub fn new(expr: &Expr, isa: Isa) -> Program {
        Program::with_tile(expr, [1, if expr.is_row_wise() { expr.width() } else { expr.width().min(STRETCH) }], isa)
    }

    pub fn with_tile(expr: &Expr, tile: [usize; 2], isa: Isa) -> Program {
        Program::with_code(expr, tile, Code::new(expr, false, tile[0], isa), isa)
    }

    /// A program for results that wait in a block of at most this many rows and columns.
    pub fn epilogue(expr: &Expr, [rows, columns]: [usize; 2], isa: Isa) -> Program {
        let (code, stretch) = (Code::new(expr, false, rows, isa), expr.width().min(columns).min(STRETCH));
        let area = if code.stored() == 0 && expr.dtype().size() == 4 {
            STREAMED_STRETCH
        } else {
            area(&code).min(2 * STRETCH)
        };
        Program::with_code(expr, [(area / stretch).min(rows), stretch], code, isa)
    }

    /// A program that gives the fold of a stretch of a row, for an elementwise expression that ends in a reduction.
    pub fn folding(expr: &Expr, isa: Isa) -> Program {
        let code = Code::new(expr, true, 1, isa);
        Program::with_code(expr, [1, stretch(expr, &code)], code, isa)
    }

    /// A program with the tiles that suit it. If `per_row`, it gives one value for each row, which the row shares.
    pub fn tiled(expr: &Expr, per_row: bool, isa: Isa) -> Program {
        let (code, width) = (Code::new(expr, per_row, expr.rows(), isa), expr.width());
        let (area, stretch) = match (loads(expr).any(is_transposed), expr.is_row_wise()) {
            // Rows that are only read lose less to L2 than to starting each small tile.
            (false, true) if code.stored() == 0 => (4 * LONG_STRETCH, width),
            (false, true) => (area(&code), width),
            (false, false) => (area(&code), stretch(expr, &code)),
            (true, true) => (RECTANGLE[0] * width.min(STRETCH), width),
            (true, false) => {
                let area = RECTANGLE[0] * RECTANGLE[1];
                (area, width.min(area / expr.rows().min(RECTANGLE[0]).next_power_of_two()))
            }
        };
        Program::with_code(expr, [(area / stretch).clamp(1, expr.rows()), stretch], code, isa)
    }

    fn with_code(expr: &Expr, [height, stretch]: [usize; 2], code: Code, isa: Isa) -> Program {
        let words = expr.terms.iter().map(|term| term.dtype.words()).max().unwrap_or(1);
        let (slot_words, chain_words) = (carved(height * stretch * words), code.chain_words());
        Program { expr: expr.clone(), height, stretch, isa, code, slot_words, chain_words }
    }

    pub fn scratch_words(&self) -> usize {
        // One more slot holds elements between being collected and being widened.
        (self.code.slots + 1) * self.slot_words + self.chain_words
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
        let own = &scratch[result.slot * self.slot_words..][..run.words(result)];
        run.in_place(result, false).map_or(own, |(words, _)| words)
    }

    /// The same, with the step between their rows. A plain load of neighbouring words is not copied.
    pub fn lines<'a>(
        &self,
        sources: impl Into<Sources<'a>>,
        tile: &Tile,
        scratch: &'a mut [u32],
    ) -> (&'a [u32], usize) {
        let (sources, len) = (sources.into(), tile.columns.len());
        let (run, result) = (Run { program: self, sources, tile }, self.code.result());
        if let Some(lines) = run.in_place(result, true) {
            return lines;
        }
        (self.run(sources, tile, scratch), len * self.expr.dtype().words())
    }

    /// Writes the result's words for a tile to the start of `out`.
    pub fn run_into<'a>(&self, sources: impl Into<Sources<'a>>, tile: &Tile, scratch: &mut [u32], out: &mut [u32]) {
        Run { program: self, sources: sources.into(), tile }.all(scratch, Some(Output::Dense(out)));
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
        if dtype.size() == 4 && matches!(self.code.result().action, Action::Chain(_)) {
            // SAFETY: the caller's.
            let target = unsafe { Target::within(&to, [rows, len], [first, pitch]) };
            return Run { program: self, sources, tile }.all(scratch, Some(Output::Rows(target)));
        } else if dtype.size() == 4 && !self.code.result().per_row {
            let (words, step) = self.lines(sources, tile, scratch);
            return dispatch!(self.isa, _simd => for row in 0..rows {
                // SAFETY: the caller's.
                copy(&words[row * step..][..len], unsafe { to.get_mut(first + row * pitch, len) });
            });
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

/// The columns in a tile of an expression whose rows may be cut.
fn stretch(expr: &Expr, code: &Code) -> usize {
    let is_streamed =
        code.stored() == 0 && expr.dtype().size() >= 4 && loads(expr).all(|view| view.column_stride() <= 1);
    let most = if is_streamed { STREAMED_STRETCH } else { area(code) };
    // An even number of equal stretches shares out better than a short last one.
    let count = if expr.width() > most { expr.width().div_ceil(most).next_multiple_of(2) } else { 1 };
    expr.width().div_ceil(count).next_multiple_of(256).min(expr.width())
}

/// The values in a tile.
fn area(code: &Code) -> usize {
    match code.stored() {
        0 | 1 => LONG_STRETCH,
        2 | 3 => LONG_STRETCH / 2,
        _ => STRETCH,
    }
}
