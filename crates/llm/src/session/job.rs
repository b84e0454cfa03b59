//! One request's answer, as far as it has come.

use tilewright_tensor::{Draw, ensure};

use super::{Event, Extras, Ticket};
use crate::engine::Demands;
use crate::text::TextStream;
use crate::{Completion, Finish, Model, Prompt, Request, Result, Sampling, Settings};

pub struct Job {
    pub ticket: Ticket,
    /// The prompt, then the answer.
    tokens: Vec<u32>,
    prompt_len: usize,
    /// The most tokens that both may have.
    limit: usize,
    sampling: Sampling,
    stream: TextStream,
    logprobs: Vec<f32>,
    extras: Extras,
    /// What the engine is asked of the next draw.
    pub demands: Demands,
}

impl Job {
    pub fn new(
        ticket: Ticket,
        model: &Model,
        prompt: &Prompt,
        settings: &Settings,
        mut extras: Extras,
        context: usize,
    ) -> Result<Job> {
        settings.sampling.check(model.decoder().config().vocabulary)?;
        let (count, most) = (extras.alternatives, Extras::MAX_ALTERNATIVES);
        ensure!(count <= most, "a token comes with at most {most} alternatives, not {count}");
        let allowed = extras.constraint.as_mut().map(|constraint| constraint.allowed()).transpose()?;
        Ok(Job {
            demands: Demands { allowed, wants_alternatives: count > 0 },
            extras,
            ticket,
            tokens: prompt.ids().into(),
            prompt_len: prompt.ids().len(),
            limit: prompt.ids().len().saturating_add(settings.max_tokens).min(context),
            sampling: settings.sampling.clone(),
            stream: TextStream::new(model.tokenizer(), prompt, &settings.stop)?,
            logprobs: Vec::new(),
        })
    }

    pub fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_len]
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn is_full(&self) -> bool {
        self.tokens.len() >= self.limit
    }

    /// Up to `room` of the tokens that follow the `fed` ones. Prompt and answer go apart, for the penalties' sake.
    pub fn request(&self, sequence: usize, fed: usize, room: usize) -> Request<'_> {
        let is_answer = fed >= self.prompt_len;
        let end = if is_answer { self.tokens.len() } else { self.prompt_len };
        Request { sequence, tokens: &self.tokens[fed..end.min(fed + room)], is_answer, sampling: &self.sampling }
    }

    /// Adds the token that was drawn after all it has.
    pub fn accept(&mut self, draw: Draw, likeliest: &[Draw], model: &Model) -> Result<Event> {
        ensure!(
            !draw.log_probability.is_nan(),
            "the model's output is not a number: its weights are damaged, or overflow this precision"
        );
        self.tokens.push(draw.token);
        self.logprobs.push(draw.log_probability);
        let is_end =
            model.decoder().config().end_tokens.contains(&draw.token) || model.tokenizer().ends().contains(&draw.token);
        let mut text = if is_end { String::new() } else { self.stream.push(draw.token)?.to_owned() };
        let is_over = is_end || self.stream.is_stopped || self.is_full();
        if is_over {
            text += self.stream.flush(model.tokenizer())?;
        }
        let reason = if is_end || self.stream.is_stopped { Finish::Stop } else { Finish::Length };
        if let Some(constraint) = self.extras.constraint.as_mut().filter(|_| !is_over) {
            constraint.accept(draw.token)?;
            self.demands.allowed = Some(constraint.allowed()?);
        }
        let possible = likeliest.iter().filter(|other| other.log_probability > f32::NEG_INFINITY);
        let alternatives = possible.take(self.extras.alternatives).copied().collect();
        Ok(Event { token: Some(draw), alternatives, text, completion: is_over.then(|| self.completion(reason)) })
    }

    pub fn completion(&self, finish_reason: Finish) -> Completion {
        Completion {
            text: self.stream.text().into(),
            token_ids: self.tokens[self.prompt_len..].into(),
            logprobs: self.logprobs.clone(),
            finish_reason,
        }
    }

    /// Ends it with no further token.
    pub fn end(&self, reason: Finish) -> (Ticket, Result<Event>) {
        let completion = Some(self.completion(reason));
        (self.ticket, Ok(Event { token: None, alternatives: Vec::new(), text: String::new(), completion }))
    }
}
