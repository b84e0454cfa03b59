//! The programs: making them, and one run of one.

use bytemuck::{cast_slice, cast_slice_mut};
use tilewright_tensor::{DType, Draw, Program, SamplerLayout, SamplerRow, Tensor};

use super::batch::{Shape, bucket, reset, table_pages};
use super::demands::{self, Additions, Demands};
use super::pages::PAGE;
use super::{Engine, Request};
use crate::Result;

/// What a run is for.
pub enum Goal<'a> {
    /// A token after each request.
    Draws(&'a [&'a Demands]),
    /// Appends to `values`, for each token, the log-probability of the `next` one, or without those all logits.
    Each { next: Option<&'a [u32]>, values: &'a mut Vec<f32> },
}

/// What a program makes of the logits.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Ending {
    Draws(SamplerLayout, Additions),
    Scores,
    Logits,
}

impl Engine {
    /// Takes a step for which there is room. If it fails, the sequences stay as they were.
    pub(super) fn run(&mut self, requests: &[Request], goal: Goal) -> Result<()> {
        for request in requests {
            let sequence = &mut self.sequences[request.sequence];
            // As much as its page table covers, so that steps of one program allocate nothing.
            let room = table_pages((sequence.tokens.len() + request.tokens.len()).div_ceil(PAGE));
            sequence.tokens.reserve(room * PAGE - sequence.tokens.len());
            sequence.pages.reserve(room - sequence.pages.len());
            sequence.tokens.extend(request.tokens);
            sequence.pages.resize_with(sequence.tokens.len().div_ceil(PAGE), || self.cache.allocator.take());
        }
        let result = self.launch(requests, goal);
        for request in requests {
            let (sequence, allocator) = (&mut self.sequences[request.sequence], &mut self.cache.allocator);
            if result.is_err() {
                sequence.tokens.truncate(sequence.tokens.len() - request.tokens.len());
                sequence.pages.drain(sequence.tokens.len().div_ceil(PAGE)..).for_each(|page| allocator.release(page));
            } else if !request.is_answer {
                sequence.answer = sequence.tokens.len();
                sequence.publish(allocator);
            }
        }
        result
    }

    fn launch(&mut self, requests: &[Request], goal: Goal) -> Result<()> {
        let count: usize = requests.iter().map(|request| request.tokens.len()).sum();
        let (rows, wants_all) = (bucket(requests.len()), matches!(goal, Goal::Each { .. }));
        let wanted = if wants_all { bucket(count) } else { rows };
        let longest = requests.iter().map(|request| self.sequences[request.sequence].pages.len()).max().unwrap_or(1);
        let shape = Shape { tokens: bucket(count), tables: [rows, table_pages(longest)], wanted };
        let ending = match goal {
            Goal::Draws(demands) => Ending::Draws(self.set_sampler(requests, rows)?, self.set_demands(demands, rows)),
            Goal::Each { next, .. } => next.map_or(Ending::Logits, |_| Ending::Scores),
        };
        let key = (shape, ending);
        if !self.programs.contains(&key) {
            let (inputs, output) = self.graph(shape, &key.1, &self.cache.pools)?;
            let program = Program::new(&self.device, &Vec::from_iter(&inputs), &[&output])?;
            self.decoder.mark_placed(&self.device);
            self.programs.put(key.clone(), program);
        }
        let program = self.programs.get_mut(&key).expect("it was just put there");
        self.batch.fill(requests, &self.sequences, shape, wants_all);
        match goal {
            Goal::Draws(_) => {
                reset(&mut self.draws, rows * (1 + self.alternatives), Draw::default());
                let inputs = self.batch.bytes([self.sampler.bytes(), cast_slice(&self.masks)]);
                let count = inputs.len() - usize::from(self.masks.is_empty());
                program.run(&inputs[..count], &mut [cast_slice_mut(&mut self.draws)])?;
            }
            Goal::Each { next, values } => {
                let (start, width) = (values.len(), next.map_or(self.decoder.config().vocabulary, |_| 1));
                let mut next = next.unwrap_or_default().to_vec();
                next.resize(wanted, 0);
                values.resize(start + wanted * width, 0.0);
                let [inputs @ .., _] = self.batch.bytes([cast_slice(&next), &[]]);
                program.run(&inputs, &mut [cast_slice_mut(&mut values[start..])])?;
                values.truncate(start + count * width);
            }
        }
        Ok(())
    }

    /// Gives the sampler a row for each request, and repeats the last up to `rows`.
    fn set_sampler(&mut self, requests: &[Request], rows: usize) -> Result<SamplerLayout> {
        self.sampler.set((0..rows).map(|row| {
            let Request { sequence, is_answer, sampling, .. } = requests[row.min(requests.len() - 1)];
            let (text, start) = (&self.sequences[sequence].tokens, self.sequences[sequence].answer);
            let (prompt, answer) = text.split_at(if is_answer { start } else { text.len() });
            SamplerRow { sampling, prompt, answer, stream: text.len() as u64 }
        }))?;
        Ok(self.sampler.layout())
    }

    /// A program's inputs and its output.
    pub(super) fn graph(&self, shape: Shape, ending: &Ending, pools: &[Tensor]) -> Result<(Vec<Tensor>, Tensor)> {
        let (inputs, logits) = shape.graph(&self.decoder, pools)?;
        let last = match ending {
            Ending::Draws(..) => self.sampler.placeholder(),
            _ => Tensor::placeholder(DType::U32, [shape.wanted, 1]),
        };
        let masks =
            matches!(ending, Ending::Draws(_, Additions { has_masks: true, .. })).then(|| demands::masks_for(&logits));
        let logits = masks.iter().fold(logits, |logits, masks| demands::masked(&logits, masks));
        let output = match ending {
            Ending::Draws(_, Additions { has_alternatives: true, .. }) => {
                Tensor::concat(&[self.sampler.draws_from(&logits, &last), demands::likeliest(&logits)], 0)
            }
            Ending::Draws(..) => self.sampler.draws_from(&logits, &last),
            Ending::Scores => logits.gather(1, &last).squeeze(1) - logits.logsumexp(1),
            Ending::Logits => logits,
        };
        Ok((inputs.into_iter().chain([last]).chain(masks).collect(), output))
    }
}
