//! `bench`: times a model, or single ops.

mod crossover;
mod decisions;
mod jit;
mod model;
mod onnx;
pub mod ops;

use std::io::Write;
use std::time::Instant;

use clap::{Args, Subcommand};

use crate::{Options, Result};

#[derive(Args)]
#[group(skip)]
#[command(subcommand_negates_reqs = true, disable_help_subcommand = true)]
pub struct Arguments {
    #[command(subcommand)]
    target: Option<Target>,
    #[command(flatten)]
    model: model::Arguments,
    #[command(flatten)]
    onnx: onnx::Arguments,
}

#[derive(Subcommand)]
enum Target {
    /// Time single tensor ops
    Ops(ops::Arguments),
    /// Time compiling, finding and launching a user's kernel
    Jit(jit::Arguments),
    /// Time `auto`, the 5× rule and every fixed choice of device, over sizes
    Crossover(crossover::Arguments),
    /// Time the selector's decisions
    Decisions,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    match &arguments.target {
        Some(Target::Jit(arguments)) => jit::run(arguments, options, out),
        Some(Target::Crossover(arguments)) => crossover::run(arguments, options, out),
        Some(Target::Decisions) => decisions::run(options, out),
        Some(Target::Ops(arguments)) => ops::run(arguments, options, out),
        None => match &arguments.model {
            model::Arguments { model: Some(model), iterations, warmup, profile, .. }
                if arguments.onnx.apply_to(model) =>
            {
                if profile.is_wanted() {
                    return Err("to time an ONNX model's kernels, use `inspect MODEL --profile`".into());
                }
                let repeats = onnx::Repeats { warmup: *warmup, iterations: iterations.map(usize::from) };
                onnx::run(model, &arguments.onnx, repeats, options, out)
            }
            language => model::run(language, options, out),
        },
    }
}

/// The wall-clock times of one piece of work, the wait for the device included.
#[derive(serde::Serialize)]
pub struct Timing {
    name: String,
    device: String,
    min_us: f64,
    pub median_us: f64,
    mean_us: f64,
    p99_us: f64,
}

impl Timing {
    pub fn new(name: &str, device: &str, mut times: Vec<f64>) -> Timing {
        times.sort_by(f64::total_cmp);
        let percentile = |share: f64| times[((times.len() as f64 * share).ceil() as usize).max(1) - 1];
        Timing {
            name: name.into(),
            device: device.into(),
            min_us: times[0],
            median_us: percentile(0.5),
            mean_us: times.iter().sum::<f64>() / times.len() as f64,
            p99_us: percentile(0.99),
        }
    }
}

/// Gives the MB of a GPU's memory that have been taken since this call.
pub fn memory_gauge(device: &tilewright::Device) -> impl Fn() -> Option<f64> {
    let before = device.is_gpu().then(|| device.free_memory()).flatten();
    move || Some(before?.saturating_sub(device.free_memory()?) as f64 / 1e6)
}

/// Does `work` and adds its microseconds to `times`.
pub fn time<T>(times: &mut Vec<f64>, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    times.push(start.elapsed().as_secs_f64() * 1e6);
    result
}
