//! `embed`: texts to vectors, as JSON Lines.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, sync_channel};

use clap::{ArgGroup, Args};
use serde_json::{Value, json};
use tilewright::tasks::{EmbedOptions, Embedder, Embedding, Pooling};

use crate::lines::{self, Line};
use crate::{Options, Result, note, write_json};

/// The most lines that are read ahead, and sorted into batches together.
const WINDOW: usize = 1024;

#[derive(Args)]
#[command(group(ArgGroup::new("texts").required(true)))]
pub struct Arguments {
    /// An ONNX file with tokenizer.json beside it, its folder, or a name on the Hugging Face hub
    model: PathBuf,
    /// The texts; write one that starts with a hyphen as --text=-5
    #[arg(long, group = "texts", num_args = 1..)]
    text: Vec<String>,
    /// Read lines such as {"id": 7, "text": "..."} from a file, or from standard input with -
    #[arg(long, group = "texts", value_name = "FILE")]
    input_file: Option<PathBuf>,
    /// mean, cls, last or max [default: as the model's files say]
    #[arg(long)]
    pooling: Option<Pooling>,
    /// Whether to scale vectors to length 1 [default: as the model's files say]
    #[arg(long, value_name = "true|false", num_args = 0..=1, default_missing_value = "true")]
    normalize: Option<bool>,
    /// The most tokens of a text that are read [default: as the model's files say]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
}

/// An id with its text, or why it has none.
type Job = (Value, std::result::Result<String, String>);

#[derive(serde::Serialize)]
struct Report<'a> {
    id: &'a Value,
    embedding: Vec<f32>,
    tokens: usize,
    truncated: bool,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let &Arguments { pooling, normalize, max_tokens, .. } = arguments;
    let settings = EmbedOptions { model: crate::onnx::options(options), pooling, normalize, max_tokens };
    let device = options.open(options.device)?;
    let device = if arguments.text.is_empty() { device } else { device.expecting(1) };
    let embedder = Embedder::load(&options.hub(), &arguments.model, &device, settings)?;
    if embedder.assumes_pooling() {
        note("note: the model has no modules.json to say how it pools, so the mean is taken; see --pooling");
    }
    let (mut count, mut failed, mut cut) = (0, 0, 0);
    let mut answer = |jobs: Vec<Job>| -> Result<()> {
        let texts: Vec<_> = jobs.iter().filter_map(|(_, text)| text.as_ref().ok()).collect();
        let mut embeddings = embedder.embed(&texts)?.into_iter();
        for (id, text) in &jobs {
            count += 1;
            if let Err(error) = text {
                failed += 1;
                note(&format!("id {id}: {error}"));
                write_json(out, &json!({ "id": id, "error": error }))?;
            } else if let Some(Embedding { vector, tokens, truncated }) = embeddings.next() {
                cut += usize::from(truncated);
                write_json(out, &Report { id, embedding: vector, tokens, truncated })?;
            }
        }
        Ok(out.flush()?)
    };
    answer((1..).zip(&arguments.text).map(|(id, text)| (Value::from(id), Ok(text.clone()))).collect())?;
    if let Some(lines) = arguments.input_file.as_deref().map(read_ahead) {
        // Whatever has come is answered at once, so a program can write a line and wait for its vector.
        while let Ok(first) = lines.recv() {
            let (mut jobs, mut window) = (Vec::new(), [first].into_iter().chain(lines.try_iter()).take(WINDOW));
            let read = window.try_for_each(|job| job.map(|job| jobs.push(job)));
            answer(jobs).and(read.map_err(Into::into))?;
        }
    }
    if cut > 0 {
        note(&format!("note: {cut} of {count} texts were cut to {} tokens", embedder.max_tokens()));
    }
    if failed == 0 { Ok(()) } else { Err(format!("{failed} of {count} lines failed").into()) }
}

fn read_ahead(path: &Path) -> Receiver<std::result::Result<Job, String>> {
    let ((sender, receiver), path) = (sync_channel(WINDOW), path.to_owned());
    std::thread::spawn(move || {
        let read = || -> Result<()> {
            for line in lines::read(&path)? {
                let Line { id, fields } = line?;
                let text = fields.and_then(|mut fields| match fields.shift_remove("text") {
                    Some(Value::String(text)) => Ok(text),
                    _ => Err("it has no string `text`".into()),
                });
                sender.send(Ok((id, text)))?;
            }
            Ok(())
        };
        _ = read().map_err(|error| sender.send(Err(error.to_string())));
    });
    receiver
}
