//! Expressions that fold rows which are too long to hold, or which lie across memory.
//!
//! Each reduction is a pass over an elementwise expression, in which earlier reductions have become loads of their
//! results. A task takes its rows through every pass while they are in cache. If rows are too few for the threads, each
//! task folds a share of the columns instead, and every pass is a phase.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use smallvec::SmallVec;
use tilewright_graph::{DType, Expr, Map, ReduceOp, TermOp, View};

use super::lines::Lines;
use super::map::Piece;
use super::program::{Program, STRETCH, Tile, is_transposed, loads, transposed};
use super::{Io, Kernel, carve, convert, fold, part, tasks_for};
use crate::Isa;
use crate::memory::Region;
use crate::pool::Scratch;

/// Longer rows do not stay in L1.
const MAX_HELD: usize = 4096;
/// Costly values of rows up to this length are kept between passes, not computed again.
const MAX_KEPT: usize = 256 << 10;
/// Totals that are kept side by side, so that narrow lines still fill vectors.
const MIN_TOTALS: usize = 128;

pub struct ReduceKernel {
    passes: Vec<Pass>,
    result: Piece,
    /// The rows as `[outer, inner]`, where `inner` neighbours share vectors, and their length as `n`.
    lines: Lines,
    /// The shares into which columns are cut.
    shares: usize,
    result_tasks: usize,
    isa: Isa,
}

struct Pass {
    op: ReduceOp,
    /// The values to fold, or along a row the fold of each stretch of them.
    values: Program,
    identity: u64,
    /// Computes the values, if later terms read them too.
    keeper: Option<Program>,
}

impl ReduceKernel {
    /// The kernel, if the map is better off with it. `shared` is the input that stands for [`Io::shared`].
    pub fn new(Map { expr, per_row }: &Map, shared: usize, isa: Isa, threads: usize) -> Option<Self> {
        let is_across = loads(expr).filter(|view| is_transposed(view)).count()
            > loads(expr).filter(|view| view.column_stride() == 1 && !view.strides.ends_with(&[0, 1])).count()
            && expr.width() * expr.outer_dims().last()? >= MIN_TOTALS;
        let swaps = expr.terms.iter().any(|term| matches!(term.op, TermOp::RowSwap(..)));
        if !expr.reduces() || swaps || !is_across && expr.width() <= MAX_HELD {
            return None;
        }
        let inner = if is_across { *expr.outer_dims().last()? } else { 1 };
        let tasks = tasks_for(expr, threads);
        // Whole lines stream better than strips of them, so threads share out the reduced axis where they can.
        let lines = Lines::of([expr.rows() / inner, expr.width(), inner], tasks, 1);
        let is_even = lines.tasks >= tasks.min(4 * threads) || lines.strips().is_multiple_of(threads);
        let shares = if is_even { 1 } else { tasks.min(threads).min(lines.n) };

        let (mut rest, mut passes) = (expr.clone(), Vec::new());
        for id in 0..rest.terms.len() {
            let TermOp::RowReduce(op, argument) = rest.terms[id].op else { continue };
            let is_first = passes.iter().all(|pass: &Pass| pass.keeper.is_none());
            let keeper = (inner == 1 && is_first && is_worth_keeping(&rest, id, argument)).then(|| {
                let values = Expr { dims: rest.dims.clone(), terms: rest.terms[..=argument].to_vec() };
                let mut view = View::dense(&rest.dims);
                if shares == 1 {
                    view.strides.iter_mut().rev().skip(1).for_each(|stride| *stride = 0);
                }
                rest.terms[argument].op = TermOp::Load { input: shared + 1, view };
                Program::tiled(&values, false, isa)
            });
            let up_to = |last: usize| Expr { dims: rest.dims.clone(), terms: rest.terms[..=last].to_vec() };
            let values = if inner > 1 {
                lines.program(&transposed(&up_to(argument)), isa)
            } else {
                Program::folding(&up_to(id), isa)
            };
            let (dtype, strides) = (rest.terms[id].dtype, View::dense(&[expr.outer_dims(), &[1]].concat()).strides);
            let offset = passes.len() * expr.rows() * 8 / dtype.size();
            rest.terms[id].op = TermOp::Load { input: shared, view: View { offset, strides } };
            passes.push(Pass { op, values, keeper, identity: op.identity(fold::total_type(dtype)) });
        }
        if *per_row {
            *rest.dims.last_mut()? = 1;
        }
        let result = Piece::dense(&rest, *per_row, isa);
        Some(ReduceKernel { passes, result_tasks: result.tasks(threads), result, lines, shares, isa })
    }

    fn rows(&self) -> usize {
        self.lines.outer * self.lines.inner
    }

    /// The expression's rows that a strip has.
    fn rows_of(&self, strip: usize) -> Range<usize> {
        let (outer, columns) = self.lines.strip(strip);
        outer * self.lines.inner + columns.start..outer * self.lines.inner + columns.end
    }

    /// The rows of kept values: one for each task, or all if columns are shared out.
    fn kept_rows(&self) -> usize {
        let count = if self.shares == 1 { self.lines.tasks } else { self.rows() };
        if self.passes.iter().any(|pass| pass.keeper.is_some()) { count } else { 0 }
    }

    /// The step's inputs, and after them the kept values that this task reads.
    fn inputs(&self, task: usize, io: &Io) -> SmallVec<Region, 32> {
        let (row_bytes, mut inputs) = (4 * self.lines.n, SmallVec::from(&io.inputs[..]));
        if self.kept_rows() > 0 {
            let (first, rows) = if self.shares == 1 { (task, 1) } else { (0, self.rows()) };
            inputs.push(io.shared.part(self.kept_start() + first * row_bytes, rows * row_bytes));
        }
        inputs
    }

    fn kept_start(&self) -> usize {
        (8 * self.partials(if self.shares == 1 { 0 } else { self.shares })).next_multiple_of(64)
    }

    /// The totals of a strip's rows, over a share of their columns.
    fn fold<'a>(
        &self,
        pass: &Pass,
        [strip, share]: [usize; 2],
        inputs: &[Region],
        mut rest: &'a mut [u32],
    ) -> &'a [u64] {
        let (Lines { n, inner, .. }, dtype) = (self.lines, pass.values.expr.dtype());
        let ((outer, columns), along) = (self.lines.strip(strip), part(n, self.shares, share));
        let totals: &mut [u64] = carve(&mut rest, 2 * STRETCH);
        let totals = &mut totals[..if inner == 1 { 1 } else { MIN_TOTALS.next_multiple_of(columns.len()) }];
        totals.fill(pass.identity);
        let (len, rows) = (columns.len(), outer * n + along.start..outer * n + along.end);
        for tile in pass.values.tiles(if inner == 1 { Tile::row(outer, along) } else { Tile { rows, columns } }) {
            if let Some(keeper) = &pass.keeper {
                for tile in keeper.tiles(tile.clone()) {
                    let first = if self.shares == 1 { 0 } else { outer * n } + tile.columns.start;
                    // SAFETY: these kept values belong to this task.
                    unsafe { keeper.store(inputs.into(), &tile, rest, inputs[inputs.len() - 1], [first, n]) };
                }
            }
            fold::columns(self.isa, pass.op, dtype, pass.values.run(inputs, &tile, rest), totals);
        }
        let (totals, others) = totals.split_at_mut(len);
        if !others.is_empty() {
            fold::columns(self.isa, pass.op, fold::total_type(dtype), cast_slice(others), totals);
        }
        totals
    }

    /// Stores a pass's results for these rows.
    ///
    /// # Safety
    /// No other task of the phase uses those rows' results.
    unsafe fn publish(&self, pass: usize, rows: Range<usize>, totals: &[u64], io: &Io) {
        let dtype: DType = self.passes[pass].values.expr.dtype().computed();
        let first = 2 * pass * self.rows() + rows.start * dtype.words();
        // SAFETY: the caller's.
        let out = unsafe { io.shared.get_mut(first, rows.len() * dtype.words()) };
        convert(self.isa, fold::total_type(dtype), dtype, out, cast_slice(totals));
    }

    /// Where a share's totals start, after every pass's results.
    fn partials(&self, share: usize) -> usize {
        (self.passes.len() + share) * self.rows()
    }

    fn run_whole(&self, task: usize, io: &Io, scratch: &mut [u32]) {
        let inputs = self.inputs(task, io);
        for strip in part(self.lines.strips(), self.lines.tasks, task) {
            let rows = self.rows_of(strip);
            for (index, pass) in self.passes.iter().enumerate() {
                // SAFETY: each strip belongs to one task.
                unsafe { self.publish(index, rows.clone(), self.fold(pass, [strip, 0], &inputs, scratch), io) };
            }
            for tile in self.result.program.tiles(Tile { rows, columns: 0..self.result.program.expr.width() }) {
                // SAFETY: as above.
                unsafe { self.result.store(&tile, &inputs, io.outputs[0], scratch) };
            }
        }
    }
}

/// Whether the argument of the reduction `id` has a costly function in it, and is read again.
fn is_worth_keeping(expr: &Expr, id: usize, argument: usize) -> bool {
    let mut is_costly = Vec::new();
    for (term, is_uniform) in expr.terms[..=argument].iter().zip(expr.uniform_terms()) {
        is_costly
            .push(!is_uniform && (matches!(term.op, TermOp::Unary(..)) || term.op.arguments().any(|id| is_costly[id])));
    }
    let is_read = expr.terms[id + 1..].iter().any(|term| term.op.arguments().any(|other| other == argument));
    is_costly[argument] && is_read && expr.terms[argument].dtype.size() == 4 && expr.width() <= MAX_KEPT
}

impl Kernel for ReduceKernel {
    fn phases(&self) -> Vec<usize> {
        if self.shares == 1 {
            return vec![self.lines.tasks];
        }
        let passes = self.passes.iter().flat_map(|_| [self.lines.strips() * self.shares, 1]);
        passes.chain([self.result_tasks]).collect()
    }

    fn scratch_words(&self) -> usize {
        let programs = self.passes.iter().flat_map(|pass| pass.keeper.iter().chain([&pass.values]));
        programs
            .map(|program| 2 * STRETCH + program.scratch_words())
            .fold(self.result.program.scratch_words(), usize::max)
    }

    fn shared_bytes(&self) -> usize {
        self.kept_start() + 4 * self.kept_rows() * self.lines.n
    }

    fn run(&self, phase: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        let scratch = scratch.block.as_mut();
        match self.passes.get(phase / 2) {
            _ if self.shares == 1 => self.run_whole(task, io, scratch),
            None => self.result.run([task, self.result_tasks], &self.inputs(task, io), io.outputs[0], scratch),
            Some(pass) if phase.is_multiple_of(2) => {
                let (strip, share) = (task / self.shares, task % self.shares);
                let (totals, first) =
                    (self.fold(pass, [strip, share], &self.inputs(task, io), scratch), self.rows_of(strip).start);
                // SAFETY: each strip and share belongs to one task.
                unsafe { io.shared.get_mut(self.partials(share) + first, totals.len()) }.copy_from_slice(totals);
            }
            Some(pass) => {
                // SAFETY: this phase has one task.
                let all: &mut [u64] = unsafe { io.shared.get_mut(self.partials(0), self.shares * self.rows()) };
                let (totals, others) = all.split_at_mut(self.rows());
                let dtype = fold::total_type(pass.values.expr.dtype());
                fold::columns(self.isa, pass.op, dtype, cast_slice_mut(others), totals);
                // SAFETY: as above.
                unsafe { self.publish(phase / 2, 0..self.rows(), totals, io) };
            }
        }
    }
}
