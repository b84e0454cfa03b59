//! `check`: compares a device with the f64 reference, and then times it.

mod cases;

use std::io::Write;

use clap::Args;
use tilewright::{Device, Hardware, reference};

use self::cases::Case;
use crate::bench::ops;
use crate::{Options, Result, write_json};

#[derive(Args)]
pub struct Arguments {
    /// Only the checks whose names hold this text; may be given several times
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Leave out the speed report
    #[arg(long)]
    no_speed: bool,
}

#[derive(serde::Serialize)]
struct Outcome {
    name: String,
    passed: bool,
    /// Absent if the case did not run, or gave an infinity or NaN in the wrong place.
    relative_error: Option<f64>,
    tolerance: f64,
    fault: Option<String>,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let (device, mut outcomes) = (options.open(options.device)?, Vec::new());
    let mut cases = cases::all(&device)?;
    cases.retain(|case| arguments.only.is_empty() || arguments.only.iter().any(|text| case.name.contains(text)));
    if cases.is_empty() {
        return Err("no check's name holds the text of --only".into());
    }
    let system = format!("{} {}", std::env::consts::OS, std::env::consts::ARCH);
    if !options.json {
        writeln!(out, "tilewright {} on {system}, {device:?}\n", env!("CARGO_PKG_VERSION"))?;
        writeln!(out, "{:44} {:>8} {:>9}", "check", "error", "tolerance")?;
    }
    for case in cases {
        let outcome = compare(case, &device);
        if !options.json {
            let Outcome { name, passed, relative_error, tolerance, fault } = &outcome;
            let error = relative_error.map_or("-".into(), |error| format!("{error:.1e}"));
            let verdict =
                if *passed { "ok".into() } else { format!("FAILED {}", fault.as_deref().unwrap_or_default()) };
            writeln!(out, "{name:44} {error:>8} {tolerance:9.0e} {verdict}")?;
        }
        outcomes.push(outcome);
    }
    let (count, failed) = (outcomes.len(), outcomes.iter().filter(|outcome| !outcome.passed).count());
    if !options.json {
        writeln!(out, "\n{} of {count} checks passed\n", count - failed)?;
    }
    // Times of wrong results would mean nothing.
    let names = if arguments.no_speed || failed > 0 { Vec::new() } else { timed_cases(&device) };
    let speed = ops::report(&names, &device, options, out)?;
    if options.json {
        let (name, description) = (device.name(), device.description());
        let report = serde_json::json!({ "system": system, "device": name, "description": description, "checks": outcomes, "speed": speed });
        write_json(out, &report)?;
    }
    if failed > 0 { Err(format!("{failed} of {count} checks failed on {}", device.name()).into()) } else { Ok(()) }
}

fn compare(Case { name, result, tolerance }: Case, device: &Device) -> Outcome {
    let measured = || -> Result<f64> {
        let want = reference(&[&result])?.remove(0);
        relative_error(&result.to(device)?.to_f64()?, &want)
    };
    let measured = measured().map_err(|error| error.to_string());
    let relative_error = measured.clone().ok();
    Outcome {
        name,
        passed: relative_error.is_some_and(|error| error <= tolerance),
        relative_error,
        tolerance,
        fault: measured.err(),
    }
}

/// Infinities and NaN must match exactly.
fn relative_error(got: &[f64], want: &[f64]) -> Result<f64> {
    let (mut error, mut size) = (0.0, 0.0);
    for (index, (&got, &want)) in got.iter().zip(want).enumerate() {
        if got.is_finite() && want.is_finite() {
            (error, size) = (error + (got - want).powi(2), size + want * want);
        } else if got != want && !(got.is_nan() && want.is_nan()) {
            return Err(format!("element {index} is {got}, not {want}").into());
        }
    }
    Ok(if error == 0.0 { 0.0 } else { (error / size).sqrt() })
}

/// A launch, memory's rate and arithmetic's, at sizes that take a moment.
fn timed_cases(device: &Device) -> Vec<String> {
    let side = match device.capabilities().map(|gpu| gpu.hardware) {
        _ if device.name() == "sim" => return Vec::new(),
        Some(Hardware::Software) => 128,
        Some(Hardware::Integrated) | None => 1024,
        Some(Hardware::Discrete) => 4096,
    };
    let mut names =
        vec!["add:f32:1".into(), format!("add:f32:{}", side * 8192), format!("matmul:bf16:nt:1x{}x4096", side * 16)];
    names.extend(["f32", "f16", "bf16"].map(|dtype| format!("matmul:{dtype}:nt:{side}x{side}x{side}")));
    names.extend([
        format!("mixed:1x1x{}x{side}x{side}", side / 8),
        format!("attention:f16:1x8x8x{0}x{0}x128:causal", side / 2),
    ]);
    names
}

#[cfg(test)]
mod tests {
    use super::relative_error;

    #[test]
    fn a_misplaced_nan_or_infinity_never_passes() {
        assert_eq!(relative_error(&[3.0, 5.0, f64::NAN], &[3.0, 4.0, f64::NAN]).unwrap(), 0.2);
        assert!(relative_error(&[1.0], &[0.0]).unwrap().is_infinite());
        for pair in [[f64::NAN, 1.0], [1.0, f64::NAN], [f64::INFINITY, f64::NEG_INFINITY], [f64::MAX, f64::INFINITY]] {
            assert!(relative_error(&pair[..1], &pair[1..]).is_err(), "{pair:?}");
        }
    }
}
