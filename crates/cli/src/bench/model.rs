//! Times a language model's prefill and decoding.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use tilewright::llm::{Config, Decoder, Engine, Request, Sampling};
use tilewright::random_key;

use super::{Timing, time};
use crate::language::Quant;
use crate::{Options, Result, write_json};

#[derive(Args)]
pub struct Arguments {
    /// A GGUF or ONNX file, a model folder, or a name on the Hugging Face hub
    #[arg(required = true)]
    pub model: Option<PathBuf>,
    /// Make up the weights, so that only config.json is needed
    #[arg(long)]
    random_weights: bool,
    #[command(flatten)]
    quant: Quant,
    /// The length of each prompt
    #[arg(long, value_name = "N", default_value = "256")]
    prompt_tokens: NonZeroUsize,
    /// Decoding steps after the prompt
    #[arg(long, value_name = "N", default_value = "32")]
    max_tokens: NonZeroUsize,
    /// Sequences decoded together
    #[arg(long, value_name = "N", default_value = "1")]
    batch: NonZeroUsize,
    /// Timed runs [default: 5, or for an ONNX model a second's worth]
    #[arg(long, value_name = "N")]
    pub iterations: Option<NonZeroUsize>,
    /// Runs before those, which compile and are not timed
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub warmup: usize,
}

#[derive(serde::Serialize)]
struct Row {
    #[serde(flatten)]
    timing: Timing,
    tokens_per_second: f64,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let (model, device) = (arguments.model.as_ref().ok_or("name a model")?, options.open(options.device)?);
    let storage = arguments.quant.storage(options);
    let decoder = if arguments.random_weights {
        Decoder::random_with(Config::read(&options.hub().resolve_config(model)?)?, storage, 0)?
    } else {
        Decoder::load_with(&options.hub().resolve_if(model, Config::read)?, storage)?
    };
    let (prompt_tokens, steps, batch) =
        (arguments.prompt_tokens.get(), arguments.max_tokens.get(), arguments.batch.get());
    let mut engine = Engine::new(&decoder, &device, batch, prompt_tokens.saturating_add(steps))?;
    let token = |sequence: usize, position: usize| {
        random_key(sequence as u64, position as u64)[0] % decoder.config().vocabulary as u32
    };

    let (mut prefill, mut decode) = (Vec::new(), Vec::new());
    for run in 0..arguments.warmup.saturating_add(arguments.iterations.map_or(5, usize::from)) {
        if run == arguments.warmup {
            (prefill, decode) = (Vec::new(), Vec::new());
        }
        engine.clear();
        let (sampling, mut draws) = (&Sampling::default(), Vec::new());
        for sequence in 0..batch {
            let tokens: Vec<_> = (0..prompt_tokens).map(|position| token(sequence, position)).collect();
            draws.push(time(&mut prefill, || {
                engine.feed(Request { sequence, tokens: &tokens, is_answer: false, sampling })
            })?);
        }
        for _ in 0..steps {
            let last = draws.clone();
            let requests = last.iter().enumerate().map(|(sequence, draw)| Request {
                sequence,
                tokens: std::slice::from_ref(&draw.token),
                is_answer: true,
                sampling,
            });
            let requests: Vec<_> = requests.collect();
            draws = time(&mut decode, || engine.step(&requests))?.to_vec();
        }
        if draws.iter().any(|draw| !draw.log_probability.is_finite()) {
            return Err("the model's output is not finite, so its times would mean nothing".into());
        }
    }

    let rows = [("prefill", prefill, prompt_tokens), ("decode", decode, batch)].map(|(name, times, tokens)| {
        let timing = Timing::new(name, device.name(), times);
        Row { tokens_per_second: tokens as f64 * 1e6 / timing.median_us, timing }
    });
    if options.json {
        return write_json(out, &rows);
    }
    writeln!(
        out,
        "{:8} {:7} {:>12} {:>12} {:>12} {:>10}",
        "name", "device", "min µs", "median µs", "p99 µs", "tokens/s"
    )?;
    for Row { timing: Timing { name, device, min_us, median_us, p99_us, .. }, tokens_per_second } in rows {
        writeln!(out, "{name:8} {device:7} {min_us:12.1} {median_us:12.1} {p99_us:12.1} {tokens_per_second:10.1}")?;
    }
    Ok(())
}
