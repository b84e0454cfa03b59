//! `warmup`: compiles a model's kernels into the disk cache.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use serde_json::json;
use tilewright::llm::{Config, Decoder, Engine};
use tilewright::onnx::Value;
use tilewright::{Counters, Device};

use crate::language::Quant;
use crate::onnx::{self, Inputs};
use crate::sampling::SamplingOptions;
use crate::{Options, Result, cache, note, write_json};

#[derive(Args)]
pub struct Arguments {
    /// A language model or an ONNX file, here or on the Hugging Face hub
    model: PathBuf,
    /// Make up a language model's weights, so that only config.json is needed
    #[arg(long)]
    random_weights: bool,
    #[command(flatten)]
    quant: Quant,
    /// The most sequences that a language model will decode together
    #[arg(long, value_name = "N", default_value = "1")]
    batch: NonZeroUsize,
    /// The most tokens in prompt and answer together [default: the model's own limit]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    sampling: SamplingOptions,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let device = options.open_fastest()?;
    if device.name() == "cpu" {
        note("note: the CPU compiles no kernels, so this only checks the model");
    } else {
        cache::required()?.check()?;
    }
    let is_onnx =
        !arguments.inputs.is_empty() || arguments.model.extension().is_some_and(|end| end.eq_ignore_ascii_case("onnx"));
    let start = if is_onnx { arguments.onnx(&device, options)? } else { arguments.language(&device, options)? };
    let (seconds, Counters { compiles, disk_hits, .. }) = (start.elapsed().as_secs_f64(), device.counters());
    if options.json {
        return write_json(
            out,
            &json!({ "device": device.name(), "compiles": compiles, "disk_hits": disk_hits, "seconds": seconds }),
        );
    }
    Ok(writeln!(
        out,
        "{}: {compiles} kernels compiled and {disk_hits} found on disk, in {seconds:.2} s",
        device.name()
    )?)
}

/// Each warms up one kind of model, and returns the time at which the model was open.
impl Arguments {
    fn language(&self, device: &Device, options: &Options) -> Result<Instant> {
        let (hub, storage) = (options.hub(), self.quant.storage(options));
        let decoder = if self.random_weights {
            Decoder::random_with(Config::read(&hub.resolve_config(&self.model)?)?, storage, 0)?
        } else {
            Decoder::load_with(&hub.resolve_if(&self.model, Config::read)?, storage)?
        };
        let (start, config) = (Instant::now(), decoder.config());
        let mut engine = Engine::new(&decoder, device, self.batch.get(), self.context.unwrap_or(config.context))?;
        Ok(engine.warm_up(&self.sampling.settings(&config.sampling)).map(|()| start)?)
    }

    fn onnx(&self, device: &Device, options: &Options) -> Result<Instant> {
        let model = onnx::open(&onnx::locate(&self.model, options)?, device, options, false)?;
        let (inputs, start) = (self.inputs.make(model.inputs())?, Instant::now());
        let meta = |input: &Value| if let Value::Tensor(tensor) = input { Some(tensor.to_meta()) } else { None };
        let metas: Option<Vec<_>> = inputs.iter().map(meta).collect();
        let outputs = metas.and_then(|metas| model.forward(&metas).ok());
        if outputs.is_none_or(|outputs| device.warm_up(&Vec::from_iter(&outputs)).is_err()) {
            model.run_values(&inputs)?;
            note("note: this model cannot be planned from its inputs' shapes alone, so it was run once");
        }
        Ok(start)
    }
}
