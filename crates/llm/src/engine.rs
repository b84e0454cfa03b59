//! Runs a decoder over sequences that share a paged KV cache.
//!
//! A step takes a flat list of tokens. Positions and page tables are data, so one program serves every step with about
//! as many tokens, and only the drawn tokens come back.

use std::num::NonZeroUsize;

use bytemuck::{cast_slice, cast_slice_mut};
use lru::LruCache;
use tilewright_tensor::{
    DType, Device, Draw, MAX_POSITION, Pages, Program, Sampler, SamplerLayout, SamplerRow, Sampling, Tensor, ensure,
};

use crate::{Decoder, Error, Result};

/// Positions in a page: enough that one head's keys are a run that memory streams well.
const PAGE: usize = 64;
/// Programs kept, each with its own working memory.
const PROGRAMS: NonZeroUsize = NonZeroUsize::new(8).unwrap();
/// The sequence of a token that only pads a step.
const PADDING: u32 = u32::MAX;
/// The distinct tokens that penalties have room for at first. Each doubling of the room takes a new program.
const PENALISED: usize = 1024;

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

/// A decoder on a device, with the cache for a fixed number of sequences.
pub struct Engine {
    decoder: Decoder,
    device: Device,
    context: usize,
    pools: Vec<Tensor>,
    /// By the bucketed number of tokens, and the sampler's stages and bucketed number of draws.
    programs: LruCache<(usize, SamplerLayout), Program>,
    sampler: Sampler,
    lengths: Vec<usize>,
    /// Each sequence's tokens, with room for a whole context.
    texts: Vec<u32>,
    /// Where each sequence's answer starts.
    answers: Vec<usize>,
    free_pages: Vec<u32>,
    tables: Vec<u32>,
    batch: Batch,
}

/// One step's inputs and outputs, kept so that steps allocate nothing.
#[derive(Default)]
struct Batch {
    tokens: Vec<u32>,
    sequences: Vec<u32>,
    positions: Vec<u32>,
    wanted: Vec<u32>,
    draws: Vec<Draw>,
}

/// Rounds a count up by at most a quarter, to one of four values in each doubling.
fn bucket(count: usize) -> usize {
    count.next_multiple_of((1 << count.ilog2() >> 2).max(1))
}

impl Engine {
    /// The most tokens in one step.
    pub const MAX_STEP: usize = 512;

    /// Makes room for `sequences` sequences of up to `context` tokens each.
    pub fn new(decoder: &Decoder, device: &Device, sequences: usize, context: usize) -> Result<Engine> {
        ensure!(
            (1..=Self::MAX_STEP).contains(&sequences),
            "there can be 1 to {} sequences, not {sequences}",
            Self::MAX_STEP
        );
        ensure!((1..=MAX_POSITION).contains(&context), "the context can be 1 to {MAX_POSITION} tokens, not {context}");
        let (config, pages) = (decoder.config(), sequences * context.div_ceil(PAGE));
        let pools = (0..config.layers)
            .map(|_| device.state(decoder.cache_dtype(), [pages, 2, config.kv_heads, PAGE, config.head_dim]));
        Ok(Engine {
            decoder: decoder.clone(),
            device: device.clone(),
            context,
            pools: pools.collect::<Result<_, _>>()?,
            programs: LruCache::new(PROGRAMS),
            sampler: Sampler::with_capacity(config.vocabulary, PENALISED),
            lengths: vec![0; sequences],
            texts: vec![0; sequences * context],
            answers: vec![0; sequences],
            free_pages: (0..pages as u32).rev().collect(),
            tables: vec![0; pages],
            batch: Batch::default(),
        })
    }

    fn table(&self, sequence: usize) -> usize {
        sequence * self.context.div_ceil(PAGE)
    }

    /// Forgets every sequence.
    pub fn clear(&mut self) {
        self.answers.fill(0);
        for sequence in (0..self.lengths.len()).rev() {
            let held = std::mem::take(&mut self.lengths[sequence]).div_ceil(PAGE);
            self.free_pages.extend(self.tables[self.table(sequence)..][..held].iter().rev());
        }
    }

    /// Appends any number of tokens to a sequence, in as many steps as it takes, and draws the next.
    pub fn feed(&mut self, request: Request) -> Result<Draw> {
        self.check(&request)?;
        let mut draw = Draw::default();
        for tokens in request.tokens.chunks(Self::MAX_STEP) {
            draw = self.step(&[Request { tokens, ..request }])?[0];
        }
        Ok(draw)
    }

    fn check(&self, request: &Request) -> Result<()> {
        let (&Request { sequence, tokens, sampling, .. }, vocabulary) = (request, self.decoder.config().vocabulary);
        ensure!(
            sequence < self.lengths.len(),
            "there is no sequence {sequence}; the engine has {}",
            self.lengths.len()
        );
        ensure!(!tokens.is_empty(), "the prompt has no tokens");
        let largest = tokens.iter().max().map_or(0, |&token| token as usize);
        ensure!(largest < vocabulary, "token {largest} is outside the model's vocabulary of {vocabulary}");
        sampling.check(vocabulary)?;
        let (tokens, context) = (self.lengths[sequence] + tokens.len(), self.context);
        if tokens <= context { Ok(()) } else { Err(Error::TooLong { tokens, context }) }
    }

    /// Appends tokens to several sequences at once, and draws each one's next. A step that is refused changes nothing.
    pub fn step(&mut self, requests: &[Request]) -> Result<&[Draw]> {
        let count: usize = requests.iter().map(|request| request.tokens.len()).sum();
        for (index, request) in requests.iter().enumerate() {
            self.check(request)?;
            ensure!(
                requests[..index].iter().all(|other| other.sequence != request.sequence),
                "sequence {} is in the step twice",
                request.sequence
            );
        }
        ensure!((1..=Self::MAX_STEP).contains(&count), "a step takes 1 to {} tokens, not {count}", Self::MAX_STEP);
        let sizes = (bucket(count), bucket(requests.len()));
        self.set_sampler(requests, sizes.1)?;
        let key = (sizes.0, self.sampler.layout());
        if !self.programs.contains(&key) {
            let program = self.compile(sizes)?;
            self.programs.put(key, program);
        }

        self.batch.fill(requests, &self.lengths, sizes);
        for &Request { sequence, tokens, is_answer, .. } in requests {
            let (start, table) = (self.lengths[sequence], self.table(sequence));
            self.lengths[sequence] += tokens.len();
            if !is_answer {
                self.answers[sequence] = self.lengths[sequence];
            }
            for page in start.div_ceil(PAGE)..self.lengths[sequence].div_ceil(PAGE) {
                self.tables[table + page] =
                    self.free_pages.pop().expect("the pool holds every sequence at full length");
            }
        }
        let Batch { tokens, sequences, positions, wanted, draws } = &mut self.batch;
        let inputs = [tokens, sequences, positions, &mut self.tables, wanted].map(|words| cast_slice(words));
        let inputs = [inputs[0], inputs[1], inputs[2], inputs[3], inputs[4], self.sampler.bytes()];
        self.programs.get_mut(&key).expect("it was just put there").run(&inputs, &mut [cast_slice_mut(draws)])?;
        Ok(&draws[..requests.len()])
    }

    /// Gives the sampler a row for each request, and repeats the last up to `draws`.
    fn set_sampler(&mut self, requests: &[Request], draws: usize) -> Result<()> {
        // Past a sequence's length, so that they count only if the step is taken.
        for &Request { sequence, tokens, .. } in requests {
            self.texts[sequence * self.context + self.lengths[sequence]..][..tokens.len()].copy_from_slice(tokens);
        }
        let rows = (0..draws).map(|draw| {
            let Request { sequence, tokens, is_answer, sampling } = requests[draw.min(requests.len() - 1)];
            let text = &self.texts[sequence * self.context..][..self.lengths[sequence] + tokens.len()];
            let (prompt, answer) = text.split_at(if is_answer { self.answers[sequence] } else { text.len() });
            SamplerRow { sampling, prompt, answer, stream: text.len() as u64 }
        });
        Ok(self.sampler.set(rows)?)
    }

    fn compile(&self, (count, draws): (usize, usize)) -> Result<Program> {
        let words = |shape: &[usize]| Tensor::placeholder(DType::U32, shape);
        let (tokens, wanted, settings) = (words(&[count]), words(&[draws]), self.sampler.placeholder());
        let pages = Pages {
            tables: words(&[self.lengths.len(), self.table(1)]),
            sequences: words(&[count]),
            positions: words(&[count]),
        };
        let drawn = self.sampler.draws_from(&self.decoder.logits(&tokens, &pages, &self.pools, &wanted)?, &settings);
        let inputs = [&tokens, &pages.sequences, &pages.positions, &pages.tables, &wanted, &settings];
        Ok(Program::new(&self.device, &inputs, &[&drawn])?)
    }
}

impl Batch {
    /// Lays out the requests, padded to `count` tokens and `draws` draws.
    fn fill(&mut self, requests: &[Request], lengths: &[usize], (count, draws): (usize, usize)) {
        fn reset<T: Clone>(values: &mut Vec<T>, len: usize, value: T) {
            values.clear();
            values.resize(len, value);
        }
        reset(&mut self.tokens, count, 0);
        reset(&mut self.sequences, count, PADDING);
        reset(&mut self.positions, count, 0);
        reset(&mut self.wanted, draws, 0);
        reset(&mut self.draws, draws, Draw::default());
        let mut at = 0;
        for (draw, &Request { sequence, tokens, .. }) in requests.iter().enumerate() {
            for (position, &token) in (lengths[sequence]..).zip(tokens) {
                (self.tokens[at], self.sequences[at], self.positions[at]) = (token, sequence as u32, position as u32);
                at += 1;
            }
            self.wanted[draw] = at as u32 - 1;
        }
    }
}
