//! Times an ONNX model, and sets the ways to run it side by side.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Args;
use tilewright::onnx::{self, Model};
use tilewright::{DType, Device, DeviceName, Tensor};

use super::{Timing, memory_gauge, time};
use crate::inspect::counted;
use crate::onnx::{Described, Inputs, by_name, locate};
use crate::{Options, Result, write_json};

/// Unless a number is given, runs go on for this many seconds, within these counts.
const SECONDS: f64 = 1.0;
const RUNS: std::ops::RangeInclusive<usize> = 5..=1000;

#[derive(Args)]
#[group(id = "onnx")]
#[command(next_help_heading = "Options for ONNX models")]
pub struct Arguments {
    /// Run on the CPU, on the GPU op by op, and on the GPU as one graph, and compare the outputs with the CPU's
    #[arg(long)]
    compare: bool,
    /// The largest relative error that --compare accepts [default: 1e-4, or 1e-2 in half precision]
    #[arg(long, value_name = "ERROR", requires = "compare")]
    tolerance: Option<f64>,
    #[command(flatten)]
    inputs: Inputs,
}

/// How often to run.
#[derive(Clone, Copy)]
pub struct Repeats {
    pub warmup: usize,
    pub iterations: Option<usize>,
}

#[derive(serde::Serialize)]
struct Row {
    #[serde(flatten)]
    timing: Timing,
    open_ms: f64,
    /// The first run, which also compiles and moves the weights.
    compile_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    device_mb: Option<f64>,
    nodes: usize,
    kernels: BTreeMap<String, usize>,
    outputs: Vec<Output>,
    #[serde(skip_serializing_if = "Option::is_none")]
    speed_up: Option<f64>,
    #[serde(skip)]
    values: Vec<Vec<f64>>,
    #[serde(skip)]
    has_halves: bool,
}

#[derive(serde::Serialize)]
struct Output {
    #[serde(flatten)]
    described: Described,
    #[serde(flatten)]
    difference: Option<Difference>,
}

#[derive(serde::Serialize)]
struct Difference {
    max_difference: f64,
    mean_difference: f64,
    relative_error: f64,
}

impl Arguments {
    /// Whether these are for an ONNX model, by its name or by an option that only those take.
    pub fn apply_to(&self, model: &Path) -> bool {
        self.compare || !self.inputs.is_empty() || model.extension().is_some_and(|end| end.eq_ignore_ascii_case("onnx"))
    }
}

struct Bench<'a> {
    path: PathBuf,
    inputs: &'a Inputs,
    repeats: Repeats,
}

impl Bench<'_> {
    fn measure(&self, name: &str, device: &Device, options: onnx::Options) -> Result<Row> {
        let (mut times, mut once, taken) = (Vec::new(), Vec::new(), memory_gauge(device));
        let model = time(&mut once, || Model::open(&self.path, device, options))?;
        let inputs = self.inputs.make(model.inputs())?;
        let run = || model.run_values(&inputs).and_then(|outputs| device.eval(&[]).map(|()| outputs));
        let outputs = by_name(model.outputs(), &time(&mut once, run)?);
        let values = outputs.iter().map(|(_, tensor)| tensor.to_f64()).collect::<tilewright::Result<Vec<_>>>()?;
        if let Some(((name, _), _)) = outputs.iter().zip(&values).find(|(_, values)| values.iter().any(|x| x.is_nan()))
        {
            return Err(format!("the output `{name}` holds NaN").into());
        }
        (0..self.repeats.warmup).try_for_each(|_| run().map(drop))?;
        let start = Instant::now();
        let is_short = |runs| runs < *RUNS.start() || runs < *RUNS.end() && start.elapsed().as_secs_f64() < SECONDS;
        while self.repeats.iterations.map_or(is_short(times.len()), |wanted| times.len() < wanted) {
            time(&mut times, run)?;
        }

        let device_mb = taken();
        let (mut kernels, mut has_halves) = (BTreeMap::new(), false);
        for planned in model.plans(&inputs)? {
            let place = if planned.device == *device { "" } else { " on cpu" };
            for work in planned.plan.steps.iter().map(|step| step.work.to_string()) {
                *kernels.entry(format!("{}{place}", work.split(' ').next().unwrap_or_default())).or_default() += 1;
            }
            has_halves |= planned.plan.values.iter().any(|value| matches!(value.ty.dtype(), DType::F16 | DType::BF16));
        }
        let output = |named: &(String, Tensor)| Output { described: Described::new(named), difference: None };
        Ok(Row {
            timing: Timing::new(name, device.name(), times),
            open_ms: once[0] / 1e3,
            compile_ms: once[1] / 1e3,
            nodes: model.summary().operators.values().sum(),
            outputs: outputs.iter().map(output).collect(),
            speed_up: None,
            device_mb,
            kernels,
            values,
            has_halves,
        })
    }
}

fn difference(got: &[f64], want: &[f64]) -> Difference {
    let gaps = got.iter().zip(want).map(|(a, b)| if a == b { 0.0 } else { (a - b).abs() });
    let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|value| value * value).sum::<f64>().sqrt();
    let (error, size) = (norm(&mut gaps.clone()), norm(&mut want.iter().copied().filter(|value| value.is_finite())));
    Difference {
        max_difference: gaps.clone().fold(0.0, f64::max),
        mean_difference: gaps.sum::<f64>() / want.len().max(1) as f64,
        relative_error: if got.len() != want.len() {
            f64::INFINITY
        } else if error == 0.0 {
            0.0
        } else {
            error / size
        },
    }
}

pub fn run(
    model: &Path,
    arguments: &Arguments,
    repeats: Repeats,
    options: &Options,
    out: &mut impl Write,
) -> Result<()> {
    let bench = Bench { path: locate(model, options)?, inputs: &arguments.inputs, repeats };
    let whole = onnx::Options { precision: options.precision(), op_by_op: false };
    if !arguments.compare {
        return report(&[("run", Ok(bench.measure("run", &options.open_fastest()?, whole)?))], options, out);
    }
    // Each way gets a device of its own, so that it compiles its own kernels. The CPU is the reference, in full precision.
    let gpu =
        if matches!(options.device, DeviceName::Auto | DeviceName::Cpu) { DeviceName::Cuda(0) } else { options.device };
    let ways = [
        ("cpu", DeviceName::Cpu, onnx::Options { precision: whole.precision.map(|_| DType::F32), ..whole }),
        ("op by op", gpu, onnx::Options { op_by_op: true, ..whole }),
        ("graph", gpu, whole),
    ];
    let mut rows =
        ways.map(|(name, device, way)| (name, options.open(device).and_then(|d| bench.measure(name, &d, way))));
    let mut faults =
        Vec::from_iter(rows.iter().filter(|(_, row)| row.is_err()).map(|(name, _)| format!("{name} failed")));
    if let [(_, Ok(cpu)), others @ ..] = &mut rows {
        for row in others.iter_mut().filter_map(|(_, row)| row.as_mut().ok()) {
            let tolerance = arguments.tolerance.unwrap_or(if row.has_halves { 1e-2 } else { 1e-4 });
            row.speed_up = Some(cpu.timing.median_us / row.timing.median_us);
            for ((output, got), want) in row.outputs.iter_mut().zip(&row.values).zip(&cpu.values) {
                let error = output.difference.insert(difference(got, want)).relative_error;
                if error.is_nan() || error > tolerance {
                    let (way, name) = (&row.timing.name, &output.described.name);
                    faults.push(format!("{way} gives `{name}` a relative error of {error:.1e}, over {tolerance:e}"));
                }
            }
        }
    }
    report(&rows, options, out)?;
    if faults.is_empty() { Ok(()) } else { Err(faults.join("; ").into()) }
}

fn report(rows: &[(&str, Result<Row>)], options: &Options, out: &mut impl Write) -> Result<()> {
    if options.json {
        let row = |(name, row): &(&str, Result<Row>)| match row {
            Ok(row) => serde_json::json!(row),
            Err(error) => serde_json::json!({ "name": name, "error": error.to_string() }),
        };
        return write_json(out, &Vec::from_iter(rows.iter().map(row)));
    }
    writeln!(
        out,
        "name      device  nodes kernels  open ms  compile ms       min µs    median µs       p99 µs  speed-up"
    )?;
    for (name, row) in rows {
        let Ok(Row { timing, open_ms, compile_ms, nodes, kernels, speed_up, .. }) = row else { continue };
        let (Timing { device, min_us, median_us, p99_us, .. }, kernels) = (timing, kernels.values().sum::<usize>());
        let speed_up = speed_up.map_or(String::new(), |factor| format!(" {factor:8.2}×"));
        write!(out, "{name:9} {device:7} {nodes:5} {kernels:7} {open_ms:8.1} {compile_ms:11.1} ")?;
        writeln!(out, "{min_us:12.1} {median_us:12.1} {p99_us:12.1}{speed_up}")?;
    }
    if let [_, (_, Ok(each)), (_, Ok(whole))] = rows {
        writeln!(out, "\nThe graph is {:.2}× as fast as op by op.", each.timing.median_us / whole.timing.median_us)?;
    }
    for (name, row) in rows {
        match row {
            Ok(row) => writeln!(out, "\n{name}: {}", counted(&row.kernels))?,
            Err(error) => writeln!(out, "\n{name} failed: {error}")?,
        }
        for Output { described, difference } in row.iter().flat_map(|row| &row.outputs) {
            write!(out, "  {described}")?;
            if let Some(Difference { max_difference: max, mean_difference: mean, relative_error: error }) = difference {
                write!(out, "  largest difference {max:.1e}, mean {mean:.1e}, relative error {error:.1e}")?;
            }
            writeln!(out)?;
        }
    }
    Ok(())
}
