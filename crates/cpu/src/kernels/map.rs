use tilewright_graph::Map;

use super::program::Program;
use super::{Io, Kernel, part, store};
use crate::Isa;
use crate::pool::Scratch;

/// Terms times elements that are worth handing to another thread.
const MIN_TASK: usize = 32 << 10;

/// Stores an expression, stretch by stretch.
pub struct MapKernel {
    program: Program,
    per_row: bool,
    isa: Isa,
    stretches_per_row: usize,
    tasks: usize,
}

impl MapKernel {
    pub fn new(map: &Map, isa: Isa, threads: usize) -> Self {
        let (expr, program) = (&map.expr, Program::new(&map.expr, isa));
        let stretches_per_row = expr.width().div_ceil(program.stretch);
        let work = (expr.rows() * expr.width()).saturating_mul(expr.terms.len());
        let tasks = (work / MIN_TASK).clamp(1, (expr.rows() * stretches_per_row).min(4 * threads));
        MapKernel { program, per_row: map.per_row, isa, stretches_per_row, tasks }
    }
}

impl Kernel for MapKernel {
    fn phases(&self) -> Vec<usize> {
        vec![self.tasks]
    }

    fn scratch_words(&self) -> usize {
        self.program.scratch_words()
    }

    fn run(&self, _: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        let Program { expr, stretch, .. } = &self.program;
        for index in part(expr.rows() * self.stretches_per_row, self.tasks, task) {
            let (row, start) = (index / self.stretches_per_row, index % self.stretches_per_row * stretch);
            let words =
                self.program.run(&io.inputs, row, start..expr.width().min(start + stretch), scratch.block.as_mut());
            let (first, words) = if self.per_row { (row, &words[..1]) } else { (row * expr.width() + start, words) };
            // SAFETY: each stretch belongs to one task, and a row that is reduced is one stretch.
            unsafe { store(self.isa, io.outputs[0], expr.dtype(), first, words) };
        }
    }
}
