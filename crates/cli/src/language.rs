//! What the commands for language models share.

use std::io::{Read, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use clap::Args;
use tilewright::llm::{Completion, Config, Finish, Model, Settings, Storage};
use tilewright::{Device, Format};

use crate::sampling::SamplingOptions;
use crate::{Options, Result, note};

/// The largest text file: several times what the longest contexts hold.
pub const MAX_TEXT_BYTES: u64 = 32 << 20;

#[derive(Args)]
pub struct Quant {
    /// Quantise the weights as they load: q8_0, q4_0, q4_1, q5_0, q5_1, q2_k to q6_k, iq4_nl or iq4_xs
    #[arg(long, value_name = "FORMAT")]
    quant: Option<Format>,
}

impl Quant {
    /// The model, which is downloaded if need be.
    pub fn load(&self, model: &Path, device: &Device, options: &Options) -> Result<Model> {
        Ok(Model::load_ready(&options.hub().resolve_if(model, Config::read)?, device, self.storage(options))?)
    }

    pub fn storage(&self, options: &Options) -> Storage {
        Storage { precision: options.precision(), quant: self.quant }
    }
}

#[derive(Args)]
pub struct ModelOptions {
    /// A GGUF file, a model folder, or a name on the Hugging Face hub such as owner/name or owner/name:Q4_K_M
    model: PathBuf,
    #[command(flatten)]
    quant: Quant,
}

impl ModelOptions {
    pub fn load(&self, options: &Options) -> Result<Model> {
        self.load_for(u64::MAX, options)
    }

    /// The same, on the device that suits this many steps.
    pub fn load_for(&self, steps: u64, options: &Options) -> Result<Model> {
        self.quant.load(&self.model, &options.open(options.device)?.expecting(steps), options)
    }
}

#[derive(Args)]
pub struct AnswerOptions {
    /// Instructions that come first
    #[arg(long, allow_hyphen_values = true)]
    pub system: Option<String>,
    /// The most tokens in prompt and answer together [default: the model's own limit]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_tokens)]
    max_tokens: usize,
    /// End an answer before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    #[command(flatten)]
    sampling: SamplingOptions,
}

impl AnswerOptions {
    /// About how many decoding steps' worth of work answering this prompt is.
    pub fn steps(&self, prompt: &str) -> u64 {
        /// A token has about four bytes, and costs an eighth as much in a prompt as in an answer.
        const BYTES_PER_STEP: usize = 32;
        let bytes = prompt.len() + self.system.as_ref().map_or(0, String::len);
        self.max_tokens.saturating_add(bytes / BYTES_PER_STEP) as u64
    }

    pub fn settings(&self, model: &Model) -> Settings {
        let sampling = self.sampling.settings(&model.decoder().config().sampling);
        Settings { max_tokens: self.max_tokens, context: self.context, sampling, stop: self.stop.clone() }
    }

    /// Says why an answer was cut off, if it was.
    pub fn note_cut(&self, completion: &Completion) {
        if let (Finish::Length, tokens) = (completion.finish_reason, completion.token_ids.len()) {
            let limit = if tokens == self.max_tokens { "--max-tokens" } else { "--context" };
            note(&format!("note: the answer was cut off after {tokens} tokens by {limit}"));
        }
    }
}

/// Prints the text that `answer` hands out, as it comes, and then a newline. It breaks off if that fails.
pub fn print_answer<T>(
    out: &mut impl Write,
    answer: impl FnOnce(&mut dyn FnMut(&str) -> ControlFlow<()>) -> tilewright::llm::Result<T>,
) -> Result<T> {
    let mut written = Ok(());
    let result = answer(&mut |text| {
        written = out.write_all(text.as_bytes()).and_then(|()| out.flush());
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    written.and_then(|()| writeln!(out))?;
    Ok(result)
}

/// A file's text, the same whichever system's editor saved it.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || -> Result<String> {
        let mut bytes = Vec::new();
        if std::fs::File::open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_TEXT_BYTES {
            return Err(format!("a text can have at most {} MiB", MAX_TEXT_BYTES >> 20).into());
        }
        let text = String::from_utf8(bytes).map_err(|error| format!("it is not UTF-8 ({error}); save it as UTF-8"))?;
        Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
    };
    Ok(read().map_err(|error| format!("{}: {error}", path.display()))?)
}
