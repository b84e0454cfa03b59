//! `perplexity`, by the method of llama.cpp, so that figures can be set side by side: the text is cut into chunks of
//! one context each, and the second half of each chunk is scored.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use indicatif::{ProgressBar, ProgressIterator};
use tilewright::llm::{Engine, Request, Sampling};

use crate::language::{ModelOptions, read_text};
use crate::{Options, Result, write_json};

const CONTEXT: usize = 512;
/// The shortest chunk that has a token to score.
const SHORTEST: usize = 3;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,
    /// The text, as UTF-8
    #[arg(long, visible_alias = "text-file", alias = "input-file")]
    file: PathBuf,
    /// Tokens in a chunk [default: 512, or fewer if the model or the text has]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(SHORTEST as i64..))]
    context: Option<u32>,
    /// The most chunks to score [default: all]
    #[arg(long, value_name = "N")]
    chunks: Option<std::num::NonZeroUsize>,
}

#[derive(serde::Serialize)]
struct Report<'a> {
    perplexity: f64,
    standard_error: f64,
    /// Those that were scored.
    tokens: usize,
    chunks: usize,
    context: usize,
    device: &'a str,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let (text, model) = (read_text(&arguments.file)?, arguments.model.load(options)?);
    let (all, start) = (model.tokenizer().encode_plain(&text)?, model.tokenizer().encode_plain("")?);
    let context = arguments.context.map_or(CONTEXT.min(model.decoder().config().context), |tokens| tokens as usize);
    let context = context.min(all.ids().len());
    if context < SHORTEST {
        return Err(
            format!("{} has {context} tokens, and at least {SHORTEST} are needed", arguments.file.display()).into()
        );
    }
    let mut engine = Engine::new(model.decoder(), model.device(), 1, context)?;
    let chunks = all.ids().chunks_exact(context).take(arguments.chunks.map_or(usize::MAX, usize::from));
    let (count, mut losses) = (chunks.len(), Vec::new());
    for chunk in chunks.progress_with(ProgressBar::new(count as u64)) {
        // Where the model starts a text with a token of its own, that takes the place of each chunk's first.
        let chunk = [start.ids().first().map_or(&chunk[..1], std::slice::from_ref), &chunk[1..]].concat();
        let (seen, scored) = chunk.split_at(context / 2);
        engine.clear();
        engine.feed(Request { sequence: 0, tokens: seen, is_answer: false, sampling: &Sampling::default() })?;
        losses.extend(engine.score(0, scored)?.into_iter().map(|log_probability| -f64::from(log_probability)));
    }
    let (tokens, mean) = (losses.len(), losses.iter().sum::<f64>() / losses.len() as f64);
    if !mean.is_finite() {
        return Err("the model's output is not finite: its weights are damaged, or overflow this precision".into());
    }
    let variance = losses.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / (tokens - 1).max(1) as f64;
    let (perplexity, standard_error) = (mean.exp(), mean.exp() * (variance / tokens as f64).sqrt());
    if options.json {
        let device = model.device().name();
        return write_json(out, &Report { perplexity, standard_error, tokens, chunks: count, context, device });
    }
    Ok(writeln!(
        out,
        "perplexity {perplexity:.4} ± {standard_error:.4} ({tokens} tokens in {count} chunks of {context})"
    )?)
}
