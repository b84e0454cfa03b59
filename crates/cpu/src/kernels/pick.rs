use bytemuck::{Pod, Zeroable, cast_slice};
use tilewright_graph::{DType, Pick, ReduceOp, math};

use super::program::{Program, Tile};
use super::softmax::Softmax;
use super::{Io, Kernel, carve, carved, fold, part, pieces, store};
use crate::isa::{Isa, dispatch};
use crate::pool::Scratch;

/// Rows are cut into parts of about this length, whatever the number of threads.
const PART: usize = 8192;

/// Finds a candidate in each part of each row, then each row's winner.
pub struct PickKernel {
    scores: Program,
    logits: Program,
    parts: usize,
    isa: Isa,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Candidate {
    score: f32,
    index: u32,
    logit: f32,
    softmax: Softmax,
}

/// Whether a later score beats an earlier one.
fn beats(later: f32, earlier: f32) -> bool {
    !earlier.is_nan() && (later > earlier || later.is_nan())
}

impl PickKernel {
    pub fn new(pick: &Pick, isa: Isa) -> Self {
        let (scores, logits) = (Program::new(&pick.scores, isa), Program::new(&pick.logits, isa));
        PickKernel { scores, logits, parts: pick.scores.width().div_ceil(PART), isa }
    }

    fn candidate(&self, task: usize, io: &Io, mut rest: &mut [u32]) -> Candidate {
        let (row, columns) = (task / self.parts, part(self.scores.expr.width(), self.parts, task % self.parts));
        let weights: &mut [f32] = carve(&mut rest, self.scores.stretch);
        let for_scores = carve(&mut rest, self.scores.scratch_words());
        let mut best = Candidate { softmax: Softmax::EMPTY, ..Candidate::zeroed() };
        for stretch in pieces(columns.clone(), self.scores.stretch) {
            let scores: &[f32] = cast_slice(self.scores.run(&io.inputs, &Tile::row(row, stretch.clone()), for_scores));
            let logits: &[f32] = cast_slice(self.logits.run(&io.inputs, &Tile::row(row, stretch.clone()), rest));
            let weights = &mut weights[..logits.len()];
            weights.copy_from_slice(logits);
            let score = dispatch!(self.isa, _simd => {
                best.softmax.absorb(weights);
                fold::line(ReduceOp::Max, scores) as f32
            });
            if stretch.start == columns.start || beats(score, best.score) {
                let at = scores.iter().position(|&other| other == score || other.is_nan()).unwrap_or(0);
                best = Candidate { score, index: (stretch.start + at) as u32, logit: logits[at], ..best };
            }
        }
        best
    }
}

impl Kernel for PickKernel {
    fn phases(&self) -> Vec<usize> {
        vec![self.scores.expr.rows() * self.parts, 1]
    }

    fn scratch_words(&self) -> usize {
        carved(self.scores.stretch) + self.scores.scratch_words() + self.logits.scratch_words()
    }

    fn shared_bytes(&self) -> usize {
        self.scores.expr.rows() * self.parts * size_of::<Candidate>()
    }

    fn run(&self, phase: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        if phase == 0 {
            let candidate = self.candidate(task, io, scratch.block.as_mut());
            // SAFETY: each task has its own slot.
            unsafe { io.shared.get_mut(task, 1)[0] = candidate };
            return;
        }
        for row in 0..self.scores.expr.rows() {
            let candidates: &[Candidate] = io.shared.get(row * self.parts, self.parts);
            let best = candidates[1..].iter().fold(candidates[0], |mut best, &other| {
                best.softmax.join(other.softmax);
                if beats(other.score, best.score) { Candidate { softmax: best.softmax, ..other } } else { best }
            });
            let log_probability = best.logit - best.softmax.max - math::log(best.softmax.total);
            // SAFETY: this phase has one task.
            unsafe { store(self.isa, io.outputs[0], DType::U32, row * 2, &[best.index, log_probability.to_bits()]) };
        }
    }
}
