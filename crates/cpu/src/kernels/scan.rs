//! Running folds. Along a leading axis, neighbouring columns share a vector.

use tilewright_graph::{ReduceOp, Scan};

use super::lines::Lines;
use super::program::{Program, STRETCH};
use super::{Io, Kernel, carve, convert, fold, store};
use crate::Isa;
use crate::pool::Scratch;

pub struct ScanKernel {
    op: ReduceOp,
    program: Program,
    lines: Lines,
    identity: u64,
    isa: Isa,
}

impl ScanKernel {
    pub fn new(Scan { op, expr }: &Scan, isa: Isa, threads: usize) -> Self {
        let (lines, identity) = (Lines::new(expr, threads), op.identity(fold::total_type(expr.dtype())));
        ScanKernel { op: *op, program: lines.program(expr, isa), lines, identity, isa }
    }
}

impl Kernel for ScanKernel {
    fn phases(&self) -> Vec<usize> {
        vec![self.lines.tasks]
    }

    fn scratch_words(&self) -> usize {
        4 * STRETCH + self.program.scratch_words()
    }

    fn run(&self, _: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        let (mut rest, dtype, to) = (scratch.block.as_mut(), self.program.expr.dtype(), io.outputs[0]);
        let totals: &mut [u64] = carve(&mut rest, 2 * STRETCH);
        let [running, rounded]: [&mut [u32]; 2] = [(); 2].map(|()| carve(&mut rest, STRETCH));
        let (width, is_last_axis) = (self.program.expr.width(), self.lines.inner == 1);
        self.lines.tiles(task, |tile, [_, along]| {
            let (words, len) = (self.program.run(&io.inputs, tile, rest), tile.columns.len());
            let totals = &mut totals[..if is_last_axis { 1 } else { len }];
            let rows = if !is_last_axis && len == width { tile.rows.len() } else { 1 };
            for (row, words) in words.chunks_exact(rows * len * dtype.words()).enumerate() {
                if along == 0 && (is_last_axis || row == 0) {
                    totals.fill(self.identity);
                }
                let (first, count) = ((tile.rows.start + row) * width + tile.columns.start, words.len());
                if dtype.size() >= 4 {
                    // SAFETY: each tile belongs to one task.
                    fold::scan(self.isa, self.op, dtype, words, totals, unsafe {
                        to.get_mut(first * dtype.words(), count)
                    });
                } else {
                    fold::scan(self.isa, self.op, dtype, words, totals, &mut running[..count]);
                    convert(self.isa, dtype.computed(), dtype, &mut rounded[..count], &running[..count]);
                    // SAFETY: as above.
                    unsafe { store(self.isa, to, dtype, first, &rounded[..count]) };
                }
            }
        });
    }
}
