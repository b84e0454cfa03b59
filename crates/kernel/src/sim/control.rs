//! Control flow. The threads of a *strand* go in step; a fork starts another strand, and strands take turns.
//!
//! The youngest strand that can run does, and a turn ends at every arrival at a signal. So a strand that feeds the others
//! always runs as far ahead as its signals let it, which is when a missing wait shows.

use super::block::{Machine, Outcome};
use crate::ir::{Matrix, Statement};

/// A body under way.
struct Frame<'a> {
    rest: &'a [Statement],
    active: Vec<bool>,
    /// The loop that it belongs to, and each thread's next counter.
    repeats: Option<(&'a Statement, Vec<u32>)>,
}

impl<'a> Machine<'a> {
    pub fn run_strands(&mut self) -> Outcome {
        let mut strands =
            vec![vec![Frame { rest: &self.kernel.body, active: vec![true; self.threads], repeats: None }]];
        let mut turn = strands.len();
        while !strands.is_empty() {
            turn = turn.checked_sub(1).ok_or("every thread waits for a signal that cannot come")?;
            let mut strand = std::mem::take(&mut strands[turn]);
            let has_moved = self.advance(&mut strand, &mut strands)?;
            strands[turn] = strand;
            if has_moved {
                strands.retain(|strand| !strand.is_empty());
                turn = strands.len();
            }
        }
        Ok(())
    }

    /// Runs a strand for one turn, and returns whether it did anything.
    fn advance(&mut self, strand: &mut Vec<Frame<'a>>, others: &mut Vec<Vec<Frame<'a>>>) -> Result<bool, String> {
        let mut has_moved = false;
        while let Some(frame) = strand.last_mut() {
            let Some((statement, rest)) = frame.rest.split_first().filter(|_| frame.active.contains(&true)) else {
                if !self.next_round(frame) {
                    strand.pop();
                }
                continue;
            };
            if matches!(statement, Statement::Matrix(Matrix::Await { signal, parity }) if !self.has_passed(*signal, *parity, &frame.active)?)
            {
                return Ok(has_moved);
            }
            (frame.rest, has_moved) = (rest, true);
            let taking = |condition| {
                frame.active.iter().zip(self.words(condition)).map(|(&on, &holds)| on && holds != 0).collect()
            };
            match statement {
                Statement::If(condition, body) => {
                    let active = taking(*condition);
                    strand.push(Frame { rest: body, active, repeats: None });
                }
                Statement::Fork(condition, body) => {
                    let active: Vec<bool> = taking(*condition);
                    frame.active.iter_mut().zip(&active).for_each(|(stays, leaves)| *stays &= !leaves);
                    others.push(vec![Frame { rest: body, active, repeats: None }]);
                    break;
                }
                Statement::Loop { start, .. } => {
                    let (active, repeats) = (frame.active.clone(), Some((statement, self.words(*start).to_vec())));
                    strand.push(Frame { rest: &[], active, repeats });
                }
                _ => {
                    self.statement(statement, &frame.active)?;
                    if let Statement::Matrix(Matrix::Arrive { .. }) = statement {
                        break;
                    }
                }
            }
        }
        Ok(has_moved || strand.is_empty())
    }

    /// Starts a loop's body again, if any thread is still in the loop.
    fn next_round(&mut self, frame: &mut Frame<'a>) -> bool {
        let Some((Statement::Loop { counter, end, step, body, .. }, next)) = &mut frame.repeats else { return false };
        for (thread, (next, active)) in next.iter_mut().zip(&mut frame.active).enumerate() {
            self.values[counter.0 * self.threads + thread] = *next;
            *active &= *next < self.words(*end)[thread];
            *next = next.wrapping_add(self.words(*step)[thread]);
        }
        frame.rest = body;
        frame.active.contains(&true)
    }
}
