//! `inspect`: what an ONNX model holds, and how it would run.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;
use tilewright::onnx::{Dim, Port, Summary};
use tilewright::select::{Choice, Estimate};

use crate::onnx::{self, Inputs};
use crate::{Options, Result, profile, write_json};

#[derive(Args)]
pub struct Arguments {
    /// An .onnx file, its folder, or its name on the Hugging Face hub
    model: PathBuf,
    /// Run it once, and list the fused steps, their devices, and why each plan ends
    #[arg(long)]
    plan: bool,
    /// With --plan, how often the model will run, which `auto` weighs setup against [default: again and again]
    #[arg(long, value_name = "N", requires = "plan")]
    runs: Option<std::num::NonZeroU64>,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    profile: profile::Arguments,
}

#[derive(serde::Serialize)]
struct Plan {
    device: String,
    steps: Vec<String>,
    ends_because: String,
    /// What `auto` weighed.
    costs: Vec<Cost>,
}

#[derive(serde::Serialize)]
struct Cost {
    target: String,
    chosen: bool,
    compute_us: f64,
    transfer_us: f64,
    setup_us: f64,
    obstacle: Option<&'static str>,
}

fn costs(choice: &Choice) -> Vec<Cost> {
    let cost = |estimate: &Estimate| Cost {
        target: estimate.target.to_string(),
        chosen: estimate.target == choice.target,
        compute_us: estimate.compute * 1e6,
        transfer_us: estimate.transfer * 1e6,
        setup_us: estimate.setup * 1e6,
        obstacle: estimate.obstacle,
    };
    choice.estimates.iter().map(cost).collect()
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let path = onnx::locate(&arguments.model, options)?;
    let (summary, mut plans) = (Summary::read(&path)?, Vec::new());
    if arguments.plan {
        let device = options.open(options.device)?;
        let device = arguments.runs.map_or(device.clone(), |runs| device.expecting(runs.get()));
        let model = onnx::open(&path, &device, options, false)?;
        for planned in model.plans(&arguments.inputs.make(model.inputs())?)? {
            let steps = planned.plan.steps.iter().map(|step| step.work.to_string()).collect();
            let costs = planned.choice.as_ref().map(costs).unwrap_or_default();
            plans.push(Plan { device: planned.device.name().into(), steps, ends_because: planned.reason, costs });
        }
    }
    let profiled = arguments.profile.is_wanted().then(|| time_kernels(&path, arguments, options)).transpose()?;
    let Summary {
        producer, opsets, inputs, outputs, metadata, operators, rewritten, weight_bytes, unsupported, ..
    } = &summary;
    if options.json {
        let [inputs, outputs] = [inputs, outputs].map(|ports| Vec::from_iter(ports.iter().map(port)));
        let mut all = json!({
            "producer": producer, "opsets": opsets, "inputs": inputs, "outputs": outputs, "metadata": metadata,
            "weight_bytes": weight_bytes, "operators": operators, "rewritten": rewritten, "unsupported": unsupported,
        });
        if arguments.plan {
            all["plans"] = json!(plans);
        }
        if let Some(rows) = profiled {
            all["profile"] = json!(rows);
        }
        return write_json(out, &all);
    }
    writeln!(out, "producer     {producer}\nopsets       {}", counted(opsets))?;
    writeln!(out, "weights      {}", indicatif::HumanBytes(*weight_bytes as u64))?;
    inputs.iter().try_for_each(|port| writeln!(out, "input        {port}"))?;
    outputs.iter().try_for_each(|port| writeln!(out, "output       {port}"))?;
    metadata.iter().try_for_each(|(key, value)| writeln!(out, "metadata     {key}: {value:.100}"))?;
    writeln!(out, "nodes        {}: {}", operators.values().sum::<usize>(), counted(operators))?;
    if unsupported.is_empty() {
        writeln!(out, "rewritten    {}: {}", rewritten.values().sum::<usize>(), counted(rewritten))?;
    }
    unsupported.iter().try_for_each(|(what, count)| writeln!(out, "unsupported  {what} ({count})"))?;
    for (number, Plan { device, steps, ends_because, costs }) in (1..).zip(&plans) {
        writeln!(out, "\nplan {number} on {device}, {} steps, until {ends_because}", steps.len())?;
        for Cost { target, chosen, compute_us, transfer_us, setup_us, obstacle } in costs {
            let verdict = obstacle.unwrap_or(if *chosen { "chosen" } else { "" });
            let line = format!("{compute_us:.1} µs, transfer {transfer_us:.1} µs, setup {setup_us:.0} µs  {verdict}");
            writeln!(out, "  predicted on {target:7}  compute {}", line.trim_end())?;
        }
        steps.iter().try_for_each(|step| writeln!(out, "  {step}"))?;
    }
    profiled.map_or(Ok(()), |rows| profile::print(out, "profile", &rows))
}

fn time_kernels(path: &Path, arguments: &Arguments, options: &Options) -> Result<Vec<profile::Row>> {
    let model = onnx::open(path, &options.open(options.device)?, options, false)?;
    let inputs = arguments.inputs.make(model.inputs())?;
    model.run_values(&inputs)?;
    let (outputs, timed) = tilewright::profile(|| model.run_values(&inputs));
    outputs?;
    arguments.profile.save(&[("run", &timed)])?;
    Ok(profile::rows(&timed))
}

/// As in `Conv 53, Relu 49`.
pub fn counted(counts: &BTreeMap<String, impl std::fmt::Display>) -> String {
    Vec::from_iter(counts.iter().map(|(name, count)| format!("{name} {count}"))).join(", ")
}

fn port(port: &Port) -> serde_json::Value {
    let dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => json!(size),
        Dim::Named(name) => json!(name),
        Dim::Any => json!(null),
    };
    json!({
        "name": port.name,
        "dtype": port.dtype.map(|dtype| dtype.to_string()),
        "shape": port.shape.as_ref().map(|dims| Vec::from_iter(dims.iter().map(dim))),
        "sequence": port.is_sequence,
        "optional": port.is_optional,
    })
}
