//! Times a language model's prefill and decoding.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use tilewright::llm::{Config, Decoder, Engine, Request, Sampling};
use tilewright::{Draw, random_key};

use super::{Timing, memory_gauge, time};
use crate::language::Quant;
use crate::{Options, Result, profile, write_json};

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
    #[command(flatten)]
    pub profile: profile::Arguments,
}

#[derive(serde::Serialize)]
struct Row {
    #[serde(flatten)]
    timing: Timing,
    tokens_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    device_mb: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    profile: Vec<profile::Row>,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let (model, device) = (arguments.model.as_ref().ok_or("name a model")?, options.open_fastest()?);
    let taken = memory_gauge(&device);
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

    let prompts = (0..batch).map(|sequence| Vec::from_iter((0..prompt_tokens).map(|at| token(sequence, at))));
    let (prompts, sampling) = (Vec::from_iter(prompts), &Sampling::default());
    let prompt = |engine: &mut Engine, sequence: usize| {
        engine.feed(Request { sequence, tokens: &prompts[sequence], is_answer: false, sampling })
    };
    let step = |engine: &mut Engine, last: &[Draw], times: &mut Vec<f64>| {
        let tokens = last.iter().map(|draw| std::slice::from_ref(&draw.token)).enumerate();
        let requests =
            Vec::from_iter(tokens.map(|(sequence, tokens)| Request { sequence, tokens, is_answer: true, sampling }));
        time(times, || engine.step(&requests)).map(<[Draw]>::to_vec)
    };

    let (mut prefill, mut decode) = (Vec::new(), Vec::new());
    for run in 0..arguments.warmup.saturating_add(arguments.iterations.map_or(5, usize::from)) {
        if run == arguments.warmup {
            (prefill, decode) = (Vec::new(), Vec::new());
        }
        engine.clear();
        let mut draws = Vec::new();
        for sequence in 0..batch {
            draws.push(time(&mut prefill, || prompt(&mut engine, sequence))?);
        }
        for _ in 0..steps {
            draws = step(&mut engine, &draws, &mut decode)?;
        }
        if draws.iter().any(|draw| !draw.log_probability.is_finite()) {
            return Err("the model's output is not finite, so its times would mean nothing".into());
        }
    }

    let mut timed = [Vec::new(), Vec::new()];
    if arguments.profile.is_wanted() {
        engine.clear();
        (1..batch).try_for_each(|sequence| prompt(&mut engine, sequence).map(drop))?;
        let (draw, in_prefill) = tilewright::profile(|| prompt(&mut engine, 0));
        let draws = vec![draw?; batch];
        let (drawn, in_decode) = tilewright::profile(|| step(&mut engine, &draws, &mut Vec::new()));
        timed = drawn.map(|_| [in_prefill, in_decode])?;
        arguments.profile.save(&[("prefill", &timed[0]), ("decode", &timed[1])])?;
    }

    let rows = [("prefill", prefill, prompt_tokens, &timed[0]), ("decode", decode, batch, &timed[1])];
    let rows = rows.map(|(name, times, tokens, timed)| {
        let timing = Timing::new(name, device.name(), times);
        Row {
            tokens_per_second: tokens as f64 * 1e6 / timing.median_us,
            timing,
            device_mb: taken(),
            profile: profile::rows(timed),
        }
    });
    if options.json {
        return write_json(out, &rows);
    }
    writeln!(
        out,
        "{:8} {:7} {:>12} {:>12} {:>12} {:>10}",
        "name", "device", "min µs", "median µs", "p99 µs", "tokens/s"
    )?;
    for Row { timing: Timing { name, device, min_us, median_us, p99_us, .. }, tokens_per_second, .. } in &rows {
        writeln!(out, "{name:8} {device:7} {min_us:12.1} {median_us:12.1} {p99_us:12.1} {tokens_per_second:10.1}")?;
    }
    let mut profiled = rows.iter().filter(|row| !row.profile.is_empty());
    profiled.try_for_each(|row| profile::print(out, &row.timing.name, &row.profile))
}
