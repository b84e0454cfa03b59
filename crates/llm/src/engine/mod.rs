//! Runs a decoder over sequences that share a paged KV cache.
//!
//! A step takes a flat list of tokens. Positions and page tables are data, so one program serves every step with about
//! as many tokens, and only the drawn tokens come back.

mod batch;
mod cache;
mod demands;
mod pages;
mod run;
mod warm;

use std::num::NonZeroUsize;

use lru::LruCache;
use tilewright_tensor::{Device, Draw, MAX_POSITION, Program, Sampler, Sampling, ensure};

use self::batch::{Batch, Shape};
use self::cache::Cache;
pub(crate) use self::demands::Demands;
use self::pages::{PAGE, Sequence};
use self::run::{Ending, Goal};
use crate::{Decoder, Error, Result};

/// Programs kept, each with its own working memory.
const PROGRAMS: NonZeroUsize = NonZeroUsize::new(16).unwrap();
/// The pages that the cache starts with.
const FIRST_PAGES: usize = 32;
/// The distinct tokens that penalties have room for at first. Each doubling of the room takes a new program.
const PENALISED: usize = 1024;
/// The most logits that one step computes when every token's are wanted.
const MAX_LOGITS: usize = 1 << 25;

/// More tokens for one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The sequence's index.
    pub sequence: usize,
    /// At least one token.
    pub tokens: &'a [u32],
    /// Whether they continue the answer, which the presence and frequency penalties see. Other tokens are prompt, and
    /// the answer starts anew after them.
    pub is_answer: bool,
    /// How to draw the token that follows them. The seed and that token's position decide the draw.
    pub sampling: &'a Sampling,
}

/// A decoder on a device, with a fixed number of sequences and a cache that grows as they do.
pub struct Engine {
    decoder: Decoder,
    device: Device,
    context: usize,
    cache: Cache,
    sequences: Vec<Sequence>,
    /// They are bound to the pools, and go when those grow.
    programs: LruCache<(Shape, Ending), Program>,
    sampler: Sampler,
    batch: Batch,
    draws: Vec<Draw>,
    /// The last step's masks, if it had any.
    masks: Vec<u32>,
    /// How many alternatives it found for each row. They follow the rows' own draws.
    alternatives: usize,
}

impl Engine {
    /// The most tokens in one step.
    pub const MAX_STEP: usize = 512;
    /// The fewest tokens that a cache has memory for.
    pub(crate) const LEAST_CACHE: usize = PAGE;

    /// An engine for `sequences` sequences of up to `context` tokens each. It fails at once if the weights do not fit.
    pub fn new(decoder: &Decoder, device: &Device, sequences: usize, context: usize) -> Result<Engine> {
        let (config, most) = (decoder.config(), Self::MAX_STEP);
        ensure!((1..=most).contains(&sequences), "there can be 1 to {most} sequences, not {sequences}");
        // Positions that have an embedding end where it does.
        let most = if config.rope_frequencies.is_empty() { config.context } else { MAX_POSITION };
        ensure!((1..=most).contains(&context), "the context can be 1 to {most} tokens, not {context}");
        let device = decoder.place(device)?;
        decoder.check_fit(&device, Self::LEAST_CACHE)?;
        Ok(Engine {
            decoder: decoder.clone(),
            device,
            context,
            cache: Cache::new(sequences * context.div_ceil(PAGE)),
            sequences: (0..sequences).map(|_| Sequence::new()).collect(),
            programs: LruCache::new(PROGRAMS),
            sampler: Sampler::with_capacity(config.vocabulary, PENALISED),
            batch: Batch::default(),
            draws: Vec::new(),
            masks: Vec::new(),
            alternatives: 0,
        })
    }

    /// The tokens that the cache has memory for now.
    pub fn capacity(&self) -> usize {
        self.cache.allocator.len() * PAGE
    }

    /// Gives the cache memory for this many tokens now, and never more. A step that would need more is refused with
    /// [`Error::CacheFull`]. What sequences do not need keeps the prefixes of earlier ones.
    pub fn fix_capacity(&mut self, tokens: usize) -> Result<()> {
        let (pages, now) = (tokens.div_ceil(PAGE), self.cache.allocator.len());
        ensure!(pages >= now.max(1), "a cache of {} tokens cannot be made one of {tokens}", self.capacity());
        self.decoder.check_fit(&self.device, (pages - now).saturating_mul(PAGE))?;
        self.grow_to(pages)?;
        self.cache.limit = pages;
        Ok(())
    }

    /// The tokens that a sequence holds; none if there is no such sequence.
    pub fn tokens(&self, sequence: usize) -> &[u32] {
        self.sequences.get(sequence).map_or(&[], |sequence| &sequence.tokens)
    }

    /// Forgets every sequence, and every prefix.
    pub fn clear(&mut self) {
        self.sequences.iter_mut().for_each(|sequence| sequence.release(&mut self.cache.allocator, false));
        self.cache.allocator.clear();
    }

    /// Empties a sequence. Its tokens can be found by [`Engine::begin`] until their memory is needed.
    pub fn release(&mut self, sequence: usize) {
        if let Some(sequence) = self.sequences.get_mut(sequence) {
            sequence.release(&mut self.cache.allocator, false);
        }
    }

    /// Starts a sequence anew for a prompt, with as much of it as the cache holds from any sequence, present or past.
    /// Returns how many tokens that is; the rest, at least one, are still to be fed.
    pub fn begin(&mut self, sequence: usize, prompt: &[u32]) -> Result<usize> {
        self.check_sequence(sequence)?;
        self.check_tokens(prompt, 0)?;
        let (sequence, is_long) = (&mut self.sequences[sequence], self.decoder.config().is_long(prompt.len()));
        sequence.restart(&mut self.cache.allocator, &prompt[..prompt.len() - 1], is_long);
        Ok(sequence.tokens.len())
    }

    /// Appends any number of tokens to a sequence, in as many steps as it takes, and draws the next.
    pub fn feed(&mut self, request: Request) -> Result<Draw> {
        self.prepare(&[request])?;
        let mut draw = Draw::default();
        for tokens in request.tokens.chunks(Self::MAX_STEP) {
            draw = self.step(&[Request { tokens, ..request }])?[0];
        }
        Ok(draw)
    }

    /// Appends tokens to several sequences at once, and draws each one's next. A step that is refused changes nothing.
    pub fn step(&mut self, requests: &[Request]) -> Result<&[Draw]> {
        self.step_with(requests, &[])
    }

    /// The same, with demands for the first of the requests.
    pub(crate) fn step_with(&mut self, requests: &[Request], demands: &[&Demands]) -> Result<&[Draw]> {
        let count: usize = requests.iter().map(|request| request.tokens.len()).sum();
        ensure!(
            !requests.is_empty() && count <= Self::MAX_STEP,
            "a step takes 1 to {} tokens, not {count}",
            Self::MAX_STEP
        );
        self.prepare(requests)?;
        self.run(requests, Goal::Draws(demands))?;
        Ok(&self.draws[..requests.len()])
    }

    /// Appends tokens to a sequence, and gives the logits that follow each, a row of the vocabulary's size for each.
    pub fn logits(&mut self, sequence: usize, tokens: &[u32]) -> Result<Vec<f32>> {
        self.each_token(sequence, tokens, None)
    }

    /// Appends all but the last of the tokens to a sequence, and gives the log-probability of each but the first.
    pub fn score(&mut self, sequence: usize, tokens: &[u32]) -> Result<Vec<f32>> {
        ensure!(tokens.len() > 1, "scoring takes at least two tokens, not {}", tokens.len());
        self.check_tokens(&tokens[tokens.len() - 1..], 0)?;
        self.each_token(sequence, &tokens[..tokens.len() - 1], Some(&tokens[1..]))
    }

    fn each_token(&mut self, sequence: usize, tokens: &[u32], next: Option<&[u32]>) -> Result<Vec<f32>> {
        let request = Request { sequence, tokens, is_answer: false, sampling: &Sampling::default() };
        self.prepare(&[request])?;
        let chunk = (1 << (MAX_LOGITS / self.decoder.config().vocabulary).max(1).ilog2()).min(Self::MAX_STEP);
        let mut values = Vec::new();
        for (tokens, start) in tokens.chunks(chunk).zip((0..).step_by(chunk)) {
            let next = next.map(|next| &next[start..][..tokens.len()]);
            self.run(&[Request { tokens, ..request }], Goal::Each { next, values: &mut values })?;
        }
        Ok(values)
    }

    fn check_sequence(&self, sequence: usize) -> Result<()> {
        let count = self.sequences.len();
        ensure!(sequence < count, "there is no sequence {sequence}; the engine has {count}");
        Ok(())
    }

    /// Whether these tokens can follow `held` others.
    pub(crate) fn check_tokens(&self, tokens: &[u32], held: usize) -> Result<()> {
        let vocabulary = self.decoder.config().vocabulary;
        ensure!(!tokens.is_empty(), "the prompt has no tokens");
        let largest = tokens.iter().max().map_or(0, |&token| token as usize);
        ensure!(largest < vocabulary, "token {largest} is outside the model's vocabulary of {vocabulary}");
        let (tokens, context) = (held + tokens.len(), self.context);
        if tokens <= context { Ok(()) } else { Err(Error::TooLong { tokens, context }) }
    }

    /// Checks requests of any length, and readies the cache for them.
    fn prepare(&mut self, requests: &[Request]) -> Result<()> {
        let mut pages = 0;
        for (index, &Request { sequence, tokens, sampling, .. }) in requests.iter().enumerate() {
            self.check_sequence(sequence)?;
            let is_new = requests[..index].iter().all(|other| other.sequence != sequence);
            ensure!(is_new, "sequence {sequence} is in the step twice");
            let held = &self.sequences[sequence];
            self.check_tokens(tokens, held.tokens.len())?;
            sampling.check(self.decoder.config().vocabulary)?;
            let needed = (held.tokens.len() + tokens.len()).div_ceil(PAGE);
            let kept = if self.turns_long(sequence, tokens) {
                self.cache.allocator.unshared(&held.pages)
            } else {
                held.pages.len()
            };
            pages += needed - kept;
        }
        self.make_room(pages)?;
        for request in requests {
            if self.turns_long(request.sequence, request.tokens) {
                self.lengthen(request.sequence)?;
            }
        }
        Ok(())
    }

    /// Makes this many pages available.
    fn make_room(&mut self, pages: usize) -> Result<()> {
        if let more @ 1.. = pages.saturating_sub(self.cache.allocator.available()) {
            let size_for = |more| self.cache.size_for(more, &self.decoder, &self.device);
            let first = FIRST_PAGES.min(self.cache.limit).saturating_sub(self.cache.allocator.len());
            self.grow_to(size_for(more.max(first)).or_else(|_| size_for(more))?)?;
        }
        Ok(())
    }

    fn grow_to(&mut self, pages: usize) -> Result<()> {
        self.programs.clear();
        self.cache.grow_to(pages, &self.decoder, &self.device)
    }

    /// Whether these tokens take a sequence past the length at which LongRoPE changes all its keys.
    fn turns_long(&self, sequence: usize, tokens: &[u32]) -> bool {
        let held = &self.sequences[sequence];
        !held.is_long && self.decoder.config().is_long(held.tokens.len() + tokens.len())
    }

    /// Computes a sequence's keys and values again with the long frequencies.
    fn lengthen(&mut self, sequence: usize) -> Result<()> {
        let held = &mut self.sequences[sequence];
        let (tokens, answer) = (held.tokens.clone(), held.answer);
        held.release(&mut self.cache.allocator, true);
        for tokens in tokens.chunks(Self::MAX_STEP) {
            self.run(
                &[Request { sequence, tokens, is_answer: false, sampling: &Sampling::default() }],
                Goal::Draws(&[]),
            )?;
        }
        self.sequences[sequence].answer = answer;
        Ok(())
    }
}
