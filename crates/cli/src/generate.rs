use std::io::{Read, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use tilewright::llm::{Completion, Config, Finish, Message, Model, Prompt, Settings, Tokenizer};

use crate::sampling::SamplingOptions;
use crate::{Options, Result, note, write_json};

/// The largest prompt file: several times what the longest contexts hold.
const MAX_PROMPT_BYTES: u64 = 32 << 20;

#[derive(Args)]
#[command(group(ArgGroup::new("text").required(true)))]
pub struct Arguments {
    /// A model folder, or a name on the Hugging Face hub
    model: PathBuf,
    /// What to ask
    #[arg(long, group = "text", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a UTF-8 file
    #[arg(long, group = "text", value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// Instructions that come before the prompt
    #[arg(long, conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens in prompt and answer together [default: the model's own limit]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The most tokens in the answer
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_tokens)]
    max_tokens: usize,
    /// End the answer before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    #[command(flatten)]
    sampling: SamplingOptions,
}

#[derive(serde::Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    completion: &'a Completion,
    prompt_ids: &'a [u32],
    device: &'a str,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let text = match &arguments.prompt_file {
        Some(path) => read_prompt(path).map_err(|error| format!("{}: {error}", path.display()))?,
        None => arguments.prompt.clone().unwrap_or_default(),
    };
    let device = options.open(options.device)?;
    let model = Model::load(&options.hub().resolve_if(&arguments.model, Config::read)?, &device, options.precision())?;
    let prompt = encode(model.tokenizer(), arguments, text)?;
    let settings = Settings {
        max_tokens: arguments.max_tokens,
        context: arguments.context,
        sampling: arguments.sampling.settings(),
        stop: arguments.stop.clone(),
    };

    if options.json {
        let completion = &model.generate(&prompt, &settings, |_| ControlFlow::Continue(()))?;
        return write_json(out, &Report { completion, prompt_ids: prompt.ids(), device: device.name() });
    }
    let mut written = Ok(());
    let completion = model.generate(&prompt, &settings, |text| {
        written = out.write_all(text.as_bytes()).and_then(|()| out.flush());
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    written.and_then(|()| writeln!(out))?;
    if completion.finish_reason == Finish::Length {
        let limit = if completion.token_ids.len() == settings.max_tokens { "--max-tokens" } else { "--context" };
        note(&format!("note: the answer was cut off after {} tokens by {limit}", completion.token_ids.len()));
    }
    Ok(())
}

/// The file's text, the same whichever system's editor saved it.
fn read_prompt(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    if std::fs::File::open(path)?.take(MAX_PROMPT_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_PROMPT_BYTES {
        return Err(format!("a prompt can have at most {} MiB", MAX_PROMPT_BYTES >> 20).into());
    }
    let text = String::from_utf8(bytes).map_err(|error| format!("it is not UTF-8 ({error}); save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

fn encode(tokenizer: &Tokenizer, arguments: &Arguments, text: String) -> Result<Prompt> {
    if arguments.raw {
        return Ok(tokenizer.encode(&text)?);
    }
    if !tokenizer.has_template() && arguments.system.is_none() {
        note("note: the model has no chat template, so it continues the prompt as with --raw");
        return Ok(tokenizer.encode(&text)?);
    }
    let messages: Vec<_> = arguments.system.iter().map(Message::system).chain([Message::user(text)]).collect();
    Ok(tokenizer.encode_chat(&messages)?)
}
