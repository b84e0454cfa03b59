//! `run`: an ONNX model, from NumPy files to a NumPy archive.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use tilewright::onnx::Value;
use tilewright::{DType, Device, save_npz};

use crate::onnx::{self, Described};
use crate::{Options, Result, write_json};

#[derive(Args)]
pub struct Arguments {
    /// An .onnx file, its folder, or its name on the Hugging Face hub
    model: PathBuf,
    /// An input, from a NumPy file; a model with one input needs no name
    #[arg(long = "input", value_name = "NAME=FILE.npy")]
    inputs: Vec<String>,
    /// Where to write the outputs, as one array for each name [default: print them]
    #[arg(long, value_name = "FILE.npz")]
    output: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let (path, device) = (onnx::locate(&arguments.model, options)?, options.open(options.device)?.expecting(1));
    let model = onnx::open(&path, &device, options, false)?;
    let inputs = onnx::load(model.inputs(), &arguments.inputs)?;
    let inputs = Vec::from_iter(inputs.into_iter().map(|input| input.map_or(Value::Absent, Value::Tensor)));
    let mut outputs = onnx::by_name(model.outputs(), &model.run_values(&inputs)?);
    // NumPy has no bf16, and f32 holds it exactly.
    outputs.iter_mut().filter(|(_, x)| x.dtype() == DType::BF16).for_each(|(_, x)| *x = x.cast(DType::F32));
    if let Some(file) = &arguments.output {
        save_npz(file, std::collections::BTreeMap::from_iter(outputs.clone()))?;
    }
    if options.json {
        let mut rows = Vec::new();
        for output in &outputs {
            let mut row = serde_json::to_value(Described::new(output))?;
            if arguments.output.is_none() {
                row["values"] = match output.1.dtype().is_float() {
                    true => json!(output.1.to_f64()?),
                    false => json!(output.1.cast(DType::I64).to_vec::<i64>()?),
                };
            }
            rows.push(row);
        }
        // `auto` places each plan on its own, so a GPU is named if it computed any output.
        let gpu = outputs.iter().filter_map(|(_, output)| output.device()).find(Device::is_gpu);
        let device = if device.is_gpu() { device } else { gpu.map_or_else(|| device.host(), Ok)? };
        return write_json(out, &json!({ "device": device.name(), "outputs": rows }));
    }
    for output in &outputs {
        writeln!(out, "{}", Described::new(output))?;
        if arguments.output.is_none() {
            writeln!(out, "{}", output.1.to(&device)?)?;
        }
    }
    Ok(())
}
