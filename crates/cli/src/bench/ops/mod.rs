//! Times single ops through the public interface, on inputs that are already on the device.

mod case;
mod inputs;
mod kernels;
mod sets;
mod spec;

use std::io::Write;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use clap::{Args, Command, FromArgMatches};
use tilewright::{DType, Device, Tensor};

use self::case::{Case, engine_name};
use self::sets::Set;
use super::Timing;
use crate::{Options, Result, note, write_json};

const CASES: &str = "\
A case is OP:TYPE:SIZES with options, all joined by colons. TYPE is f32, f16 or bf16.
  matmul     [Bx]MxNxK  nn|nt|tn|tt  engine=fma|streaming|mma|wgmma  tile=ROWSxCOLUMNS
  mixed      B1xB0xMxNxK  engine=  tile=
  linear     MxNxK
  attention  BATCHxHEADSxKVHEADSxQUERIESxKEYSxDIM  causal
  softmax logsoftmax sum mean max argmax cumsum sort topk  SHAPE  axis=N  t  (topk: k=N)
  rmsnorm layernorm rope silu gelu exp tanh transpose  SHAPE  t
  add mul swiglu  SHAPE  t  with=SHAPE
  embedding  IDSxROWSxWIDTH
  gather     ROWSxCOLUMNSxTAKEN
  sample     ROWSxVOCABULARY  temperature=  top-k=  top-p=  min-p=
`kernel=TILE` times the guide's own kernel for add (LEN), softmax (no TILE), matmul (ROWSxCOLUMNSxDEPTH) or causal
attention (QUERIESxKEYS).
`t` stores the first operand transposed. Values are normal, or with `uniform` from 0 to 1.

Example:
  tilewright bench ops --case matmul:bf16:nt:4096x4096x4096 --case sum:f32:4096x512:axis=0";

#[derive(Args)]
#[command(after_help = CASES)]
pub struct Arguments {
    /// A list of cases; may be given several times [default: table, if no case is named]
    #[arg(long)]
    set: Vec<Set>,
    /// One case; may be given several times
    #[arg(long, value_name = "SPEC")]
    case: Vec<Case>,
    /// Only the cases whose names hold this text; may be given several times
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Print the cases' names, and time nothing
    #[arg(long)]
    list: bool,
    /// Timed runs of each case
    #[arg(long, value_name = "N", default_value = "200")]
    iterations: NonZeroUsize,
    /// Runs before those
    #[arg(long, value_name = "N", default_value_t = 10)]
    warmup: usize,
    /// Ends warming up, or a timing that has three runs, after this long
    #[arg(long, value_name = "MS", default_value_t = 100)]
    budget_ms: u64,
}

#[derive(serde::Serialize)]
pub struct Row {
    #[serde(flatten)]
    timing: Timing,
    /// One run's share of many in a row, without the host's work.
    device_us: f64,
    tflop_per_s: Option<f64>,
    engines: Vec<String>,
    /// Some elements of the result, for a peer to check.
    positions: Vec<u32>,
    samples: Vec<f32>,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let cases = arguments.cases()?;
    if arguments.list {
        let names: Vec<_> = cases.iter().map(|case| &*case.name).collect();
        return if options.json { write_json(out, &names) } else { Ok(writeln!(out, "{}", names.join("\n"))?) };
    }
    let rows = time_each(arguments, &cases, &options.open_fastest()?, options, out)?;
    if options.json {
        write_json(out, &rows)?;
    }
    all_ran(&cases, &rows)
}

/// Times the cases of these names, and prints their table unless JSON is wanted.
pub fn report(names: &[String], device: &Device, options: &Options, out: &mut impl Write) -> Result<Vec<Row>> {
    let cases: Vec<Case> = names.iter().map(|name| name.parse()).collect::<std::result::Result<_, _>>()?;
    if cases.is_empty() {
        return Ok(Vec::new());
    }
    let arguments =
        Arguments::from_arg_matches(&Arguments::augment_args(Command::new("ops")).get_matches_from(["ops"]))?;
    let rows = time_each(&arguments, &cases, device, options, out)?;
    all_ran(&cases, &rows).map(|()| rows)
}

/// The rows of the cases that do not fail.
fn time_each(
    arguments: &Arguments,
    cases: &[Case],
    device: &Device,
    options: &Options,
    out: &mut impl Write,
) -> Result<Vec<Row>> {
    compile(cases, device);
    let width = cases.iter().map(|case| case.name.len()).max().unwrap_or(0);
    if !options.json {
        let [min, median, p99, share, rate] = ["min µs", "median µs", "p99 µs", "device µs", "TFLOP/s"];
        writeln!(out, "{:width$} {min:>10} {median:>10} {p99:>10} {share:>10} {rate:>8} on {device:?}", "name")?;
    }
    let mut rows = Vec::new();
    for case in cases {
        let Ok(row) = arguments.measure(case, device).inspect_err(|error| note(&format!("{}: {error}", case.name)))
        else {
            continue;
        };
        if !options.json {
            let Row { timing: Timing { name, min_us, median_us, p99_us, .. }, device_us, .. } = &row;
            let rate = row.tflop_per_s.map_or(String::new(), |rate| format!("{rate:8.3} {}", row.engines.join(" ")));
            writeln!(out, "{name:width$} {min_us:10.1} {median_us:10.1} {p99_us:10.1} {device_us:10.1} {rate}")?;
        }
        rows.push(row);
    }
    Ok(rows)
}

fn all_ran(cases: &[Case], rows: &[Row]) -> Result<()> {
    match cases.len() - rows.len() {
        0 => Ok(()),
        failed => Err(format!("{failed} of {} cases failed", cases.len()).into()),
    }
}

/// Compiles the cases' kernels on all cores, before anything is timed.
fn compile(cases: &[Case], device: &Device) {
    let next = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(case) = cases.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let inputs = case.inputs.iter().map(|input| Tensor::placeholder(input.dtype, &input.shape[..]));
                    // A failure shows again when the case runs.
                    _ = device.engines(&Vec::from_iter(&(case.build)(&inputs.collect::<Vec<_>>())));
                }
            });
        }
    });
}

impl Arguments {
    fn cases(&self) -> Result<Vec<Case>> {
        let sets = if self.set.is_empty() && self.case.is_empty() { &[Set::Table] } else { &self.set[..] };
        let named = sets.iter().flat_map(|set| set.names()).map(|name| name.parse());
        let mut cases: Vec<Case> = named.collect::<std::result::Result<_, _>>()?;
        cases.extend_from_slice(&self.case);
        cases.retain(|case| self.only.is_empty() || self.only.iter().any(|text| case.name.contains(text)));
        if cases.is_empty() { Err("no case's name holds the text of --only".into()) } else { Ok(cases) }
    }

    fn measure(&self, case: &Case, device: &Device) -> Result<Row> {
        let inputs = case.inputs.iter().zip(0..).map(|(input, stream)| input.tensor(stream).to(device));
        let inputs = inputs.collect::<tilewright::Result<Vec<_>>>()?;
        let compared = case.compared(&inputs)?.to(device)?;
        let positions = inputs::positions(compared.count());
        let picked = compared.reshape([compared.count()]).take(&Tensor::from(positions.clone()));
        let samples = picked.cast(DType::F32).to(device)?.to_vec::<f32>()?;
        if !samples.iter().all(|sample| sample.is_finite()) {
            return Err("the result is not finite, so its times would mean nothing".into());
        }
        drop(compared);

        let timing = self.repeat(case, device, self.iterations.get(), || {
            let start = Instant::now();
            device.eval(&Vec::from_iter(&(case.build)(&inputs)))?;
            Ok(start.elapsed())
        })?;
        let runs = match timing.median_us {
            ..100.0 => 200,
            ..10_000.0 => 20,
            _ => 1,
        };
        let results = (case.build)(&inputs);
        let results = Vec::from_iter(&results);
        let device_us = self.repeat(case, device, 15, || device.time(&results, runs))?.median_us;
        let (tflop_per_s, engines) = (case.flop.map(|flop| flop / device_us / 1e6), device.engines(&results)?);
        let engines = engines.into_iter().map(engine_name).collect();
        Ok(Row { timing, device_us, tflop_per_s, engines, positions, samples })
    }

    /// The times that `work` gives, after warming up.
    fn repeat(
        &self,
        case: &Case,
        device: &Device,
        iterations: usize,
        mut work: impl FnMut() -> tilewright::Result<Duration>,
    ) -> Result<Timing> {
        let (mut times, budget) = (Vec::new(), Duration::from_millis(self.budget_ms));
        for (least, most) in [(1, self.warmup), (3, iterations)] {
            let start = Instant::now();
            times.clear();
            while times.len() < most && (times.len() < least || start.elapsed() < budget) {
                times.push(work()?.as_secs_f64() * 1e6);
            }
        }
        Ok(Timing::new(&case.name, device.name(), times))
    }
}
