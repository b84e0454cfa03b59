//! The `tilewright` command.

mod bench;
mod cache;
mod chat;
mod check;
mod devices;
mod embed;
mod generate;
mod inspect;
mod language;
mod lines;
mod onnx;
mod options;
mod perplexity;
mod photos;
mod profile;
mod run;
mod sampling;
mod serve;
mod tokenize;
mod warmup;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::filter::LevelFilter;

use self::options::Options;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Runs language models and ONNX models, compiled whole for this machine's CPU or GPU.
#[derive(Parser)]
#[command(name = "tilewright", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// Stream a model's answer to a prompt
    #[command(
        after_help = "Example:\n  tilewright generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt \"Why is the sky blue?\""
    )]
    Generate(generate::Arguments),
    /// Talk with a model in the terminal
    #[command(after_help = "Example:\n  tilewright chat HuggingFaceTB/SmolLM2-135M-Instruct")]
    Chat(chat::Arguments),
    /// Answer the OpenAI API
    #[command(after_help = "Example:\n  tilewright serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000")]
    Serve(serve::Arguments),
    /// Measure how well a model predicts a text
    #[command(after_help = "Example:\n  tilewright perplexity model.gguf --file book.txt")]
    Perplexity(perplexity::Arguments),
    /// Turn texts into vectors
    #[command(after_help = "Example:\n  tilewright embed Xenova/all-MiniLM-L6-v2 --text \"A cat sat.\"")]
    Embed(embed::Arguments),
    /// Say what photos show
    #[command(after_help = "Example:\n  tilewright classify resnet50.onnx cat.jpg --labels imagenet.txt")]
    Classify(photos::Classify),
    /// Find objects in photos with a YOLOv8 or YOLO11 model
    #[command(after_help = "Example:\n  tilewright detect yolo11n.onnx holiday/ --output-dir drawn/")]
    Detect(photos::Detect),
    /// Run an ONNX model on NumPy arrays
    #[command(after_help = "Example:\n  tilewright run model.onnx --input images=photo.npy --output result.npz")]
    Run(run::Arguments),
    /// List an ONNX model's inputs, outputs and operators, and all that is not supported
    #[command(after_help = "Example:\n  tilewright inspect Xenova/all-MiniLM-L6-v2 --plan --shape input_ids=1x16")]
    Inspect(inspect::Arguments),
    /// Print the ids of a text's tokens
    Tokenize(tokenize::Arguments),
    /// Time a language model's prefill and decoding, an ONNX model, or single ops
    #[command(after_help = "Example:\n  tilewright bench bench/models/llama-1b --random-weights --device cuda")]
    Bench(bench::Arguments),
    /// Compile a model's GPU kernels ahead, into the kernel cache
    #[command(after_help = "Example:\n  tilewright warmup HuggingFaceTB/SmolLM2-135M-Instruct --device cuda")]
    Warmup(warmup::Arguments),
    /// Show or empty the kernel cache
    #[command(subcommand)]
    Cache(cache::Action),
    /// Compare a device with the reference, and report its speed
    #[command(after_help = "Example:\n  tilewright check --device wgpu")]
    Check(check::Arguments),
    /// List the devices, their measured rates, and why any cannot be used
    Devices,
}

fn main() -> ExitCode {
    let Cli { command, options } = Cli::parse();
    start_log();
    let out = &mut std::io::stdout().lock();
    let result = match command {
        Command::Generate(arguments) => generate::run(&arguments, &options, out),
        Command::Chat(arguments) => chat::run(&arguments, &options, out),
        Command::Serve(arguments) => serve::run(&arguments, &options, out),
        Command::Perplexity(arguments) => perplexity::run(&arguments, &options, out),
        Command::Embed(arguments) => embed::run(&arguments, &options, out),
        Command::Classify(arguments) => photos::classify(&arguments, &options, out),
        Command::Detect(arguments) => photos::detect(&arguments, &options, out),
        Command::Run(arguments) => run::run(&arguments, &options, out),
        Command::Inspect(arguments) => inspect::run(&arguments, &options, out),
        Command::Tokenize(arguments) => tokenize::run(&arguments, &options, out),
        Command::Bench(arguments) => bench::run(&arguments, &options, out),
        Command::Warmup(arguments) => warmup::run(&arguments, &options, out),
        Command::Cache(action) => cache::run(&action, &options, out),
        Command::Check(arguments) => check::run(&arguments, &options, out),
        Command::Devices => devices::run(&options, out),
    };
    match result.and_then(|()| Ok(out.flush()?)) {
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_none_or(|error| error.kind() != ErrorKind::BrokenPipe) =>
        {
            note(&format!("error: {error}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Logs to standard error, from the level in `TILEWRIGHT_LOG`.
fn start_log() {
    let name = std::env::var("TILEWRIGHT_LOG").ok().filter(|name| !name.is_empty());
    let level = name.map_or(Ok(LevelFilter::WARN), |name| name.parse()).unwrap_or_else(|_| {
        note("note: TILEWRIGHT_LOG is ignored; it takes off, error, warn, info, debug or trace");
        LevelFilter::WARN
    });
    let log = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr);
    log.without_time().with_target(false).log_internal_errors(false).init();
}

/// Writes a line to standard error, which may be closed.
fn note(line: &str) {
    _ = writeln!(std::io::stderr(), "{line}");
}

/// Writes one line of JSON.
fn write_json(out: &mut impl Write, value: &impl serde::Serialize) -> Result<()> {
    Ok(writeln!(out, "{}", serde_json::to_string(value)?)?)
}
