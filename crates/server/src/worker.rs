//! The thread that owns the session. Between two steps it takes in new requests and drops those whose client has left.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use tilewright::llm::{self, Event, Extras, Model, Prompt, Session, Settings, Ticket};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::Options;
use crate::error::{Error, Result};
use crate::metrics::Metrics;

/// The tokens of prompts that a step on the CPU takes beside running answers, which wait for it.
const CPU_CHUNK: usize = 64;

/// One answer to compute.
pub struct Job {
    pub prompt: Prompt,
    pub settings: Settings,
    pub extras: Extras,
}

/// An event, with the index of its job in the request.
pub type Update = (usize, llm::Result<Event>);

/// A step's updates, each with where it goes.
type Deliveries = Vec<(UnboundedSender<Update>, Update)>;

struct Order {
    jobs: Vec<Job>,
    arrived: Instant,
    accepted: oneshot::Sender<llm::Result<()>>,
    updates: UnboundedSender<Update>,
}

struct Client {
    index: usize,
    updates: UnboundedSender<Update>,
    /// Until its first token.
    arrived: Option<Instant>,
}

/// The thread ends when this is dropped.
pub struct Worker(UnboundedSender<Order>);

impl Worker {
    pub fn start(model: &Model, options: &Options, metrics: Arc<Metrics>) -> llm::Result<Worker> {
        let mut session = model.session(options.batch, options.context)?;
        options.cache_tokens.map(|tokens| session.fix_capacity(tokens)).transpose()?;
        if !model.device().is_gpu() {
            session.set_chunk(CPU_CHUNK);
        }
        let first = Settings { max_tokens: 1, ..Settings::default() };
        session.generate(&Prompt::from_ids(vec![0]), &first, |_| std::ops::ControlFlow::Continue(()))?;
        let ((sender, orders), (outbox, steps)) = (unbounded_channel(), unbounded_channel());
        tokio::spawn(deliver(steps));
        let work = move || Loop { session, clients: HashMap::new(), outbox, metrics }.run(orders);
        let started = std::thread::Builder::new().name("tilewright-session".into()).stack_size(8 << 20).spawn(work);
        started.map_err(|error| tilewright::Error::Device(format!("cannot start the model's thread: {error}")))?;
        Ok(Worker(sender))
    }

    pub fn is_alive(&self) -> bool {
        !self.0.is_closed()
    }

    /// Queues all the jobs or none. Dropping the receiver cancels them.
    pub async fn submit(&self, jobs: Vec<Job>, arrived: Instant) -> Result<UnboundedReceiver<Update>> {
        let ((accepted, verdict), (updates, receiver)) = (oneshot::channel(), unbounded_channel());
        self.0.send(Order { jobs, arrived, accepted, updates }).map_err(|_| ended())?;
        verdict.await.map_err(|_| ended())?.map_err(Error::refused).map(|()| receiver)
    }
}

/// Waking a client from the model's thread is a system call, so that thread wakes only this task.
async fn deliver(mut steps: UnboundedReceiver<Deliveries>) {
    while let Some(deliveries) = steps.recv().await {
        deliveries.into_iter().for_each(|(client, update)| _ = client.send(update));
    }
}

pub fn ended() -> Error {
    Error::internal("the model's thread has ended")
}

struct Loop {
    session: Session,
    clients: HashMap<Ticket, Client>,
    outbox: UnboundedSender<Deliveries>,
    metrics: Arc<Metrics>,
}

impl Loop {
    fn run(mut self, mut orders: UnboundedReceiver<Order>) {
        loop {
            if self.session.is_idle() {
                let Some(order) = orders.blocking_recv() else { return };
                self.take(order);
            }
            while let Ok(order) = orders.try_recv() {
                self.take(order);
            }
            for (ticket, _) in self.clients.extract_if(|_, client| client.updates.is_closed()) {
                self.session.cancel(ticket);
                self.metrics.cancelled.inc();
            }
            self.step();
        }
    }

    fn take(&mut self, Order { jobs, arrived, accepted, updates }: Order) {
        let (mut tickets, mut tokens) = (Vec::new(), 0);
        let verdict = jobs.into_iter().try_for_each(|Job { prompt, settings, extras }| {
            tokens += prompt.ids().len();
            self.session.submit_with(&prompt, &settings, extras).map(|ticket| tickets.push(ticket))
        });
        for (index, ticket) in tickets.into_iter().enumerate() {
            match verdict {
                Ok(()) => {
                    _ = self.clients.insert(ticket, Client { index, updates: updates.clone(), arrived: Some(arrived) })
                }
                Err(_) => _ = self.session.cancel(ticket),
            }
        }
        self.metrics.prompt_tokens.inc_by(if verdict.is_ok() { tokens as u64 } else { 0 });
        _ = accepted.send(verdict);
    }

    fn step(&mut self) {
        let (reused, metrics) = (self.session.reused_tokens(), &*self.metrics);
        let events = self.session.step();
        metrics.reused_tokens.inc_by((self.session.reused_tokens() - reused) as u64);
        metrics.running.set(self.session.running() as i64);
        metrics.waiting.set((self.session.pending() - self.session.running()) as i64);
        let mut deliveries = Deliveries::with_capacity(events.len());
        for (ticket, event) in events {
            let Some(client) = self.clients.get_mut(&ticket) else { continue };
            if let Some(arrived) = client.arrived.take() {
                metrics.first_token.observe(arrived.elapsed().as_secs_f64());
            }
            match &event {
                Ok(event) => metrics.generated_tokens.inc_by(event.token.is_some().into()),
                Err(_) => metrics.failed.inc(),
            };
            let is_over = !event.as_ref().is_ok_and(|event| event.completion.is_none());
            deliveries.push((client.updates.clone(), (client.index, event)));
            if is_over {
                self.clients.remove(&ticket);
            }
        }
        _ = self.outbox.send(deliveries);
    }
}
