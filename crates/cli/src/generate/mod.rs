//! `generate`: one answer as it comes, or one for each line of a file.

mod many;

use std::io::Write;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use tilewright::llm::{Completion, Message, Prompt, Tokenizer};

use crate::language::{AnswerOptions, ModelOptions, print_answer, read_text};
use crate::{Options, Result, note, write_json};

#[derive(Args)]
#[command(group(ArgGroup::new("text").required(true)))]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,
    /// What to ask
    #[arg(long, group = "text", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a UTF-8 file
    #[arg(long, group = "text", value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// Answer JSON Lines that have `prompt` or `messages`, and perhaps `id`; - is standard input
    #[arg(long, group = "text", value_name = "FILE")]
    input_file: Option<PathBuf>,
    /// How many of those lines are answered at a time
    #[arg(long, value_name = "N", default_value = "32", conflicts_with_all = ["prompt", "prompt_file"])]
    batch: NonZeroUsize,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    #[command(flatten)]
    answer: AnswerOptions,
}

#[derive(serde::Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    completion: &'a Completion,
    prompt_ids: &'a [u32],
    device: &'a str,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    // Files are opened first, so that a wrong name costs no download.
    let text = arguments.prompt_file.as_deref().map(read_text).transpose()?.or(arguments.prompt.clone());
    let lines = arguments.input_file.as_deref().map(crate::lines::read).transpose()?;
    let model =
        arguments.model.load_for(text.as_ref().map_or(u64::MAX, |text| arguments.answer.steps(text)), options)?;
    if !arguments.raw && arguments.is_raw(model.tokenizer()) {
        note("note: the model has no chat template, so it continues the prompt as with --raw");
    }
    if let Some(lines) = lines {
        return many::run(&model, arguments, lines, out);
    }
    let prompt = arguments.encode(model.tokenizer(), &text.unwrap_or_default())?;
    let settings = arguments.answer.settings(&model);
    if options.json {
        let completion = &model.generate(&prompt, &settings, |_| ControlFlow::Continue(()))?;
        return write_json(out, &Report { completion, prompt_ids: prompt.ids(), device: model.device().name() });
    }
    arguments.answer.note_cut(&print_answer(out, |on_text| model.generate(&prompt, &settings, on_text))?);
    Ok(())
}

impl Arguments {
    fn is_raw(&self, tokenizer: &Tokenizer) -> bool {
        self.raw || (!tokenizer.has_template() && self.answer.system.is_none())
    }

    fn encode(&self, tokenizer: &Tokenizer, text: &str) -> Result<Prompt> {
        if self.is_raw(tokenizer) {
            return Ok(tokenizer.encode(text)?);
        }
        let messages: Vec<_> = self.answer.system.iter().map(Message::system).chain([Message::user(text)]).collect();
        Ok(tokenizer.encode_chat(&messages)?)
    }
}
