//! `tokenize`: a text's token ids.

use std::io::Write;
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use tilewright::llm::{Config, Tokenizer};

use crate::language::read_text;
use crate::{Options, Result, write_json};

#[derive(Args)]
#[command(group(ArgGroup::new("source").required(true)))]
pub struct Arguments {
    /// A GGUF file, a model folder, or a name on the Hugging Face hub
    model: PathBuf,
    /// The text, read as `generate --raw` reads a prompt
    #[arg(long, group = "source", allow_hyphen_values = true)]
    text: Option<String>,
    /// Read the text from a UTF-8 file
    #[arg(long, group = "source")]
    file: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let text = arguments.file.as_deref().map(read_text).transpose()?.or(arguments.text.clone());
    let tokenizer = Tokenizer::load(&options.hub().resolve_if(&arguments.model, Config::read)?)?;
    write_json(out, &tokenizer.encode(&text.unwrap_or_default())?.ids())
}
