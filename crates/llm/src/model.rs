use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use tilewright_tensor::{DType, Device};

use crate::files::Files;
use crate::{Chat, Decoder, Engine, Event, Prompt, Request, Result, Sampling, Session, Storage, Tokenizer};

/// The most prompts that [`Model::generate_batch`] answers at a time.
const BATCH: usize = 32;

/// A decoder with its tokenizer, on a device. Clones are cheap, and threads can share one.
///
/// Each call here starts with an empty cache, so it gives the same bits every time. A [`Session`] keeps its cache.
#[derive(Clone)]
pub struct Model {
    decoder: Decoder,
    tokenizer: Arc<Tokenizer>,
    device: Device,
}

/// How to generate. The default is greedy; [`Model::settings`] has the model's own sampling.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// The most tokens in prompt and answer together; by default, what the model was made for.
    pub context: Option<usize>,
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// The answer ends before the first of these strings.
    pub stop: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Settings { max_tokens: 1024, context: None, sampling: Sampling::default(), stop: Vec::new() }
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    /// The model ended it, a stop string came, or the caller broke off.
    Stop,
    /// It reached `max_tokens` or filled the context.
    Length,
}

/// A whole answer.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Completion {
    /// Its text, without end tokens or stop strings.
    pub text: String,
    /// Every token drawn, an end token included.
    pub token_ids: Vec<u32>,
    /// Each one's log-probability under the model, before any penalty, temperature or filter.
    pub logprobs: Vec<f32>,
    /// Why it ended.
    pub finish_reason: Finish,
}

impl Model {
    /// Opens a model folder or a GGUF file; see [`Storage::precision`]. Weights move to the device on first use, but
    /// a model that will not fit there is refused at once.
    pub fn load(model: &Path, device: &Device, precision: Option<DType>) -> Result<Model> {
        Model::load_with(model, device, Storage { precision, quant: None })
    }

    /// The same, with every choice of how to hold it.
    pub fn load_with(model: &Path, device: &Device, storage: Storage) -> Result<Model> {
        let (files, decoder, device) = Model::open(model, device, storage)?;
        Ok(Model { decoder, tokenizer: Arc::new(Tokenizer::of(&files)?), device })
    }

    /// The same, but the weights move to the device at once, while another thread builds the tokenizer. A first answer
    /// then starts sooner.
    pub fn load_ready(model: &Path, device: &Device, storage: Storage) -> Result<Model> {
        let (files, decoder, device) = Model::open(model, device, storage)?;
        let tokenizer = std::thread::scope(|scope| {
            let Ok(helper) = std::thread::Builder::new().spawn_scoped(scope, || Tokenizer::of(&files)) else {
                return Tokenizer::of(&files);
            };
            let first = Request { sequence: 0, tokens: &[0], is_answer: false, sampling: &Sampling::default() };
            let moved = Engine::new(&decoder, &device, 1, 1).and_then(|mut engine| engine.feed(first));
            let tokenizer = helper.join().unwrap_or_else(|why| std::panic::resume_unwind(why))?;
            moved.map(|_| tokenizer)
        })?;
        Ok(Model { decoder, tokenizer: Arc::new(tokenizer), device })
    }

    fn open(model: &Path, device: &Device, storage: Storage) -> Result<(Files, Decoder, Device)> {
        let files = Files::open(model)?;
        let decoder = Decoder::of(&files, storage)?;
        let device = decoder.place(device)?;
        decoder.check_fit(&device, Engine::LEAST_CACHE)?;
        Ok((files, decoder, device))
    }

    /// Its tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Its decoder.
    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The tokens that end an answer.
    pub fn end_tokens(&self) -> Vec<u32> {
        let (config, mut tokens) = (self.decoder.config(), self.tokenizer.ends().to_vec());
        tokens.extend(config.end_tokens.iter().filter(|token| !self.tokenizer.ends().contains(token)));
        tokens.retain(|&token| (token as usize) < config.vocabulary);
        tokens
    }

    /// The default settings, with the sampling that the model's makers give.
    pub fn settings(&self) -> Settings {
        Settings { sampling: self.decoder.config().sampling.clone(), ..Settings::default() }
    }

    /// Continues a prompt. `on_text` gets the text as it comes, in whole characters, and can break off.
    pub fn generate(
        &self,
        prompt: &Prompt,
        settings: &Settings,
        on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        self.session_for(std::slice::from_ref(prompt), settings)?.generate(prompt, settings, on_text)
    }

    /// Continues a prompt a token at a time. Dropping the iterator cancels the rest.
    pub fn stream(&self, prompt: &Prompt, settings: &Settings) -> Result<impl Iterator<Item = Result<Event>> + use<>> {
        let mut session = self.session_for(std::slice::from_ref(prompt), settings)?;
        session.submit(prompt, settings)?;
        let steps = std::iter::from_fn(move || (!session.is_idle()).then(|| session.step()));
        Ok(steps.flatten().map(|(_, event)| event))
    }

    /// Continues several prompts side by side.
    pub fn generate_batch(&self, prompts: &[Prompt], settings: &Settings) -> Result<Vec<Completion>> {
        let mut session = self.session_for(prompts, settings)?;
        prompts.iter().try_for_each(|prompt| session.submit(prompt, settings).map(drop))?;
        let mut done = Vec::new();
        while !session.is_idle() {
            for (ticket, event) in session.step() {
                done.extend(event?.completion.map(|completion| (ticket, completion)));
            }
        }
        done.sort_by_key(|(ticket, _)| *ticket);
        Ok(done.into_iter().map(|(_, completion)| completion).collect())
    }

    /// The log-probability of each token but the first, given those before it.
    pub fn score(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        Engine::new(&self.decoder, &self.device, 1, self.decoder.config().context)?.score(0, tokens)
    }

    /// Starts a conversation, which the model's chat template lays out.
    pub fn chat(&self, system: Option<&str>, settings: Settings) -> Result<Chat> {
        Chat::new(self, system, settings)
    }

    /// Compiles the kernels that a [session](Model::session) of this many sequences needs with these settings.
    pub fn warm_up(&self, sequences: usize, settings: &Settings) -> Result<()> {
        let context = settings.context.unwrap_or(self.decoder.config().context);
        Engine::new(&self.decoder, &self.device, sequences, context)?.warm_up(&settings.sampling)
    }

    /// A session for up to `sequences` requests at a time. The context is by default what the model was made for.
    pub fn session(&self, sequences: usize, context: Option<usize>) -> Result<Session> {
        Session::new(self, sequences, context.unwrap_or(self.decoder.config().context))
    }

    /// A session no larger than these prompts and their answers need.
    fn session_for(&self, prompts: &[Prompt], settings: &Settings) -> Result<Session> {
        let longest = prompts.iter().map(|prompt| prompt.ids().len()).max().unwrap_or(0);
        let needed = longest.saturating_add(settings.max_tokens).max(1);
        let context = settings.context.unwrap_or(self.decoder.config().context);
        Session::new(self, prompts.len().clamp(1, BATCH), context.min(needed))
    }
}
