//! `--profile`: where a model's time goes, as a table and as a trace.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use tilewright::{Timed, write_whole};

use crate::Result;

#[derive(Args)]
#[group(id = "profiling")]
pub struct Arguments {
    /// Time each kernel
    #[arg(long)]
    profile: bool,
    /// Time each kernel, and write them in their order as a trace that Perfetto opens
    #[arg(long, value_name = "FILE.json")]
    trace: Option<PathBuf>,
}

/// Equal kernels of equal steps.
#[derive(serde::Serialize)]
pub struct Row {
    step: String,
    kernel: String,
    count: usize,
    total_us: f64,
}

fn micros(timed: &Timed) -> f64 {
    timed.time.as_secs_f64() * 1e6
}

impl Arguments {
    pub fn is_wanted(&self) -> bool {
        self.profile || self.trace.is_some()
    }

    /// Writes the trace, if one is wanted, with a track for each named run.
    pub fn save(&self, runs: &[(&str, &[Timed])]) -> Result<()> {
        let Some(path) = &self.trace else { return Ok(()) };
        let mut events = Vec::new();
        for (track, (name, timed)) in runs.iter().enumerate() {
            events.push(json!({ "ph": "M", "name": "thread_name", "pid": 0, "tid": track, "args": { "name": name } }));
            timed.iter().fold(0.0, |start, timed| {
                events.push(json!({
                    "ph": "X", "name": timed.step, "pid": 0, "tid": track, "ts": start, "dur": micros(timed),
                    "args": { "kernel": timed.kernel },
                }));
                start + micros(timed)
            });
        }
        Ok(write_whole(path, |file| Ok(serde_json::to_writer(file, &json!({ "traceEvents": events }))?))?)
    }
}

/// The longest first.
pub fn rows(timed: &[Timed]) -> Vec<Row> {
    let mut sorted = Vec::from_iter(timed);
    sorted.sort_by_key(|timed| (&timed.step, &timed.kernel));
    let rows = sorted.chunk_by(|a, b| (&a.step, &a.kernel) == (&b.step, &b.kernel)).map(|same| Row {
        step: same[0].step.clone(),
        kernel: same[0].kernel.clone(),
        count: same.len(),
        total_us: same.iter().copied().map(micros).sum(),
    });
    let mut rows = Vec::from_iter(rows);
    rows.sort_by(|a, b| b.total_us.total_cmp(&a.total_us));
    rows
}

pub fn print(out: &mut impl Write, name: &str, rows: &[Row]) -> Result<()> {
    let all: f64 = rows.iter().map(|row| row.total_us).sum();
    writeln!(out, "\n{name}: {} kernels, {all:.1} µs", rows.iter().map(|row| row.count).sum::<usize>())?;
    writeln!(out, "{:>10} {:>6} {:>6} {:>9}  step", "µs", "share", "count", "µs each")?;
    for Row { step, kernel, count, total_us } in rows {
        let (share, each) = (100.0 * total_us / all.max(f64::MIN_POSITIVE), total_us / *count as f64);
        writeln!(out, "{total_us:10.1} {share:5.1}% {count:6} {each:9.1}  {step}  ({kernel})")?;
    }
    Ok(())
}
