//! Continuous batching: requests come and go between steps, and share each step and the cache's prefixes.

mod job;

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tilewright_tensor::{Draw, ensure};

use self::job::Job;
use crate::{Completion, Engine, Error, Finish, Model, Prompt, Request, Result, Settings};

/// Names a request in its session. Later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

/// What a step added to an answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// The token drawn, unless the answer ended without one.
    pub token: Option<Draw>,
    /// The likeliest tokens in its place, as many as [`Extras::alternatives`], the likeliest first.
    pub alternatives: Vec<Draw>,
    /// The text that is now certain, in whole characters. It may be empty.
    pub text: String,
    /// The whole answer, in its last event.
    pub completion: Option<Completion>,
}

/// Limits the tokens of one answer, as a grammar does. Log-probabilities are then among the tokens that it allows.
pub trait Constraint: Send {
    /// A bit for each token that may come next: token `t` is bit `t % 32` of word `t / 32`. At least one is set.
    fn allowed(&mut self) -> Result<Vec<u32>>;
    /// Hears which token was drawn, unless the answer ends with it.
    fn accept(&mut self, token: u32) -> Result<()>;
}

/// What a request can ask for beyond its [`Settings`].
#[derive(Default)]
pub struct Extras {
    /// Which tokens may be drawn.
    pub constraint: Option<Box<dyn Constraint>>,
    /// How many of the likeliest tokens each [`Event`] lists.
    pub alternatives: usize,
}

impl Extras {
    /// The most [alternatives](Extras::alternatives).
    pub const MAX_ALTERNATIVES: usize = 20;
}

/// Ends a session's requests from any thread, or from a signal's handler.
#[derive(Clone, Default)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    /// The requests that the session has now end before its next step, with the text that they have.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Answers many requests at a time, and computes again only what follows a prefix that an earlier one had.
///
/// ```no_run
/// # fn run(model: &tilewright_llm::Model) -> tilewright_llm::Result<()> {
/// let mut session = model.session(8, None)?;
/// for text in ["Once upon a time", "The capital of Peru is"] {
///     session.submit(&model.tokenizer().encode(text)?, &model.settings())?;
/// }
/// while !session.is_idle() {
///     for (ticket, event) in session.step() {
///         println!("{ticket:?} {}", event?.text);
///     }
/// }
/// # Ok(())
/// # }
/// ```
pub struct Session {
    model: Model,
    engine: Engine,
    context: usize,
    waiting: VecDeque<Job>,
    /// With their sequences, oldest first.
    running: Vec<(usize, Job)>,
    /// Sequences without a job. The last may still hold its tokens, for a prompt that goes on from them.
    free: Vec<usize>,
    /// Memory ran out, so nothing starts until something ends.
    is_crowded: bool,
    chunk: usize,
    tickets: u64,
    reused: usize,
    canceller: Canceller,
}

type Events = Vec<(Ticket, Result<Event>)>;

impl Session {
    pub(crate) fn new(model: &Model, sequences: usize, context: usize) -> Result<Session> {
        Ok(Session {
            engine: Engine::new(model.decoder(), model.device(), sequences, context)?,
            model: model.clone(),
            context,
            waiting: VecDeque::new(),
            running: Vec::new(),
            free: (0..sequences).rev().collect(),
            is_crowded: false,
            chunk: Engine::MAX_STEP,
            tickets: 0,
            reused: 0,
            canceller: Canceller::default(),
        })
    }

    /// The most tokens in a prompt and its answer together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// See [`Engine::fix_capacity`]. When the cache is full, the youngest request waits for room and then goes on.
    pub fn fix_capacity(&mut self, tokens: usize) -> Result<()> {
        self.engine.fix_capacity(tokens)
    }

    /// While any answer is being drawn, a step takes at most this many tokens of prompts, so that it stays short.
    pub fn set_chunk(&mut self, tokens: usize) {
        self.chunk = tokens.clamp(1, Engine::MAX_STEP);
    }

    /// How many requests have begun and not ended.
    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// How many requests have not ended.
    pub fn pending(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.pending() == 0
    }

    /// How many tokens of all prompts so far were found in the cache.
    pub fn reused_tokens(&self) -> usize {
        self.reused
    }

    /// A handle that ends its requests.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Checks a request and puts it in the queue.
    pub fn submit(&mut self, prompt: &Prompt, settings: &Settings) -> Result<Ticket> {
        self.submit_with(prompt, settings, Extras::default())
    }

    /// The same, with a constraint or alternatives.
    pub fn submit_with(&mut self, prompt: &Prompt, settings: &Settings, extras: Extras) -> Result<Ticket> {
        let (tokens, context) = (prompt.ids().len(), self.context.min(settings.context.unwrap_or(usize::MAX)));
        if tokens > context {
            return Err(Error::TooLong { tokens, context });
        }
        self.engine.check_tokens(prompt.ids(), 0)?;
        if self.is_idle() {
            self.canceller.0.store(false, Ordering::Relaxed);
        }
        self.tickets += 1;
        self.waiting.push_back(Job::new(Ticket(self.tickets), &self.model, prompt, settings, extras, context)?);
        Ok(Ticket(self.tickets))
    }

    /// Ends a request, frees its place, and returns its answer so far; `None` if it has ended already.
    pub fn cancel(&mut self, ticket: Ticket) -> Option<Completion> {
        let job = match self.running.iter().position(|(_, job)| job.ticket == ticket) {
            Some(index) => self.retire(index),
            None => self.waiting.remove(self.waiting.iter().position(|job| job.ticket == ticket)?)?,
        };
        Some(job.completion(Finish::Stop))
    }

    /// Runs the model once: a token for each answer, and pieces of prompts in the room that is left. An error ends
    /// the request that it is given for.
    pub fn step(&mut self) -> Vec<(Ticket, Result<Event>)> {
        let mut events = Events::new();
        if self.canceller.0.swap(false, Ordering::Relaxed) {
            while !self.running.is_empty() {
                events.push(self.retire(0).end(Finish::Stop));
            }
            events.extend(self.waiting.drain(..).map(|job| job.end(Finish::Stop)));
        }
        self.admit(&mut events);
        let requests = requests(&self.running, &self.engine, self.room());
        let demands = Vec::from_iter(self.running.iter().take(requests.len()).map(|(_, job)| &job.demands));
        if !requests.is_empty() {
            match self.engine.step_with(&requests, &demands).map(<[Draw]>::to_vec) {
                Ok(draws) => self.accept(&draws, &mut events),
                Err(error) => self.recover(error, &mut events),
            }
        }
        events
    }

    /// Continues one prompt in a session that is idle, as [`Model::generate`] does.
    pub fn generate(
        &mut self,
        prompt: &Prompt,
        settings: &Settings,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        ensure!(self.is_idle(), "the session is busy with other requests");
        let ticket = self.submit(prompt, settings)?;
        loop {
            let Some((_, event)) = self.step().pop() else { continue };
            let Event { text, completion, .. } = event?;
            let is_broken_off = !text.is_empty() && on_text(&text).is_break();
            if let Some(completion) = completion.or_else(|| is_broken_off.then(|| self.cancel(ticket))?) {
                return Ok(completion);
            }
        }
    }

    /// The tokens that the next step may take.
    fn room(&self) -> usize {
        let is_answering = |(sequence, job): &&(usize, Job)| self.engine.tokens(*sequence).len() >= job.prompt().len();
        match self.running.iter().filter(is_answering).count() {
            0 => Engine::MAX_STEP,
            answers => (answers + self.chunk).min(Engine::MAX_STEP),
        }
    }

    /// Starts requests while the next step has room for them, and no sooner, so that they find more in the cache.
    fn admit(&mut self, events: &mut Events) {
        let mut tokens: usize = self.running.iter().map(|(at, job)| job.len() - self.engine.tokens(*at).len()).sum();
        let room = self.room();
        while tokens < room
            && !self.is_crowded
            && let Some(&sequence) = self.free.last()
            && let Some(job) = self.waiting.pop_front()
        {
            if job.is_full() {
                events.push(job.end(Finish::Length));
                continue;
            }
            match self.engine.begin(sequence, job.prompt()) {
                Ok(reused) => {
                    (tokens, self.reused) = (tokens + job.len() - reused, self.reused + reused);
                    self.free.pop();
                    self.running.push((sequence, job));
                }
                Err(error) => events.push((job.ticket, Err(error))),
            }
        }
    }

    /// Gives each job that has fed all its tokens the next one.
    fn accept(&mut self, draws: &[Draw], events: &mut Events) {
        let mut index = 0;
        for (row, &draw) in draws.iter().enumerate() {
            let (sequence, job) = &mut self.running[index];
            index += 1;
            if self.engine.tokens(*sequence).len() == job.len() {
                let event = job.accept(draw, self.engine.alternatives(row), &self.model);
                let goes_on = event.as_ref().is_ok_and(|event| event.completion.is_none());
                events.push((job.ticket, event));
                if !goes_on {
                    index -= 1;
                    self.retire(index);
                }
            }
        }
    }

    /// After a step that failed, makes room if that would help, and else ends the youngest request.
    fn recover(&mut self, error: Error, events: &mut Events) {
        let kept = self.free.last().copied().filter(|&sequence| !self.engine.tokens(sequence).is_empty());
        match (error.is_lack_of_room(), kept, self.running.len() - 1) {
            (true, Some(sequence), _) => self.engine.release(sequence),
            (true, None, youngest @ 1..) => {
                let job = self.retire(youngest);
                self.waiting.push_front(job);
                self.is_crowded = true;
            }
            (.., youngest) => events.push((self.retire(youngest).ticket, Err(error))),
        }
    }

    fn retire(&mut self, index: usize) -> Job {
        let (sequence, job) = self.running.remove(index);
        if let Some(&earlier) = self.free.last() {
            self.engine.release(earlier);
        }
        self.free.push(sequence);
        self.is_crowded = false;
        job
    }
}

/// What the oldest jobs have yet to feed, as far as one step takes it.
fn requests<'a>(running: &'a [(usize, Job)], engine: &Engine, mut room: usize) -> Vec<Request<'a>> {
    let requests = running.iter().map_while(|(sequence, job)| {
        let request = (room > 0).then(|| job.request(*sequence, engine.tokens(*sequence).len(), room))?;
        room -= request.tokens.len();
        Some(request)
    });
    requests.collect()
}
