use std::ops::ControlFlow;
use std::path::Path;

use tilewright_tensor::{DType, Device, ensure};

use crate::text::TextStream;
use crate::{Decoder, Engine, Error, Prompt, Request, Result, Sampling, Tokenizer};

/// A decoder with its tokenizer, on a device. Threads can share one.
pub struct Model {
    decoder: Decoder,
    tokenizer: Tokenizer,
    device: Device,
}

/// How to generate.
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
    /// Opens a model folder; see [`Decoder::load`] for `precision`. Weights move to the device on first use.
    pub fn load(folder: &Path, device: &Device, precision: Option<DType>) -> Result<Model> {
        Ok(Model {
            decoder: Decoder::load(folder, precision)?,
            tokenizer: Tokenizer::load(folder)?,
            device: device.clone(),
        })
    }

    /// Its tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Its decoder.
    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    /// Continues a prompt. `on_text` gets the text as it comes, in whole characters, and can break off.
    pub fn generate(
        &self,
        prompt: &Prompt,
        settings: &Settings,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        let (config, tokens) = (self.decoder.config(), prompt.ids().len());
        let context = settings.context.unwrap_or(config.context);
        ensure!(tokens > 0, "the prompt has no tokens");
        if tokens > context {
            return Err(Error::TooLong { tokens, context });
        }
        settings.sampling.check(config.vocabulary)?;
        let mut stream = TextStream::new(&self.tokenizer, prompt, &settings.stop)?;
        let budget = settings.max_tokens.min(context - tokens);
        let mut engine = Engine::new(&self.decoder, &self.device, 1, tokens + budget)?;
        let (mut token_ids, mut logprobs, mut finish_reason) = (Vec::new(), Vec::new(), Finish::Length);
        while token_ids.len() < budget && finish_reason == Finish::Length {
            let tokens = token_ids.last().map_or(prompt.ids(), std::slice::from_ref);
            let is_answer = !token_ids.is_empty();
            let draw = engine.feed(Request { sequence: 0, tokens, is_answer, sampling: &settings.sampling })?;
            ensure!(
                !draw.log_probability.is_nan(),
                "the model's output is not a number: its weights are damaged, or overflow this precision"
            );
            token_ids.push(draw.token);
            logprobs.push(draw.log_probability);
            if config.end_tokens.contains(&draw.token)
                || self.tokenizer.is_end(draw.token)
                || stream.push(draw.token, &mut on_text)?.is_break()
            {
                finish_reason = Finish::Stop;
            }
        }
        Ok(Completion { text: stream.finish(&mut on_text)?, token_ids, logprobs, finish_reason })
    }
}
