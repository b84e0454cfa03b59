//! `bench decisions`: how long the selector takes to choose.

use std::hint::black_box;
use std::io::Write;

use tilewright::DeviceName;
use tilewright::select::{Candidate, Complexity, Link, Policy, Rates, Selector, Target, Workload};

use super::{Timing, time};
use crate::{Options, Result, write_json};

/// Decisions are timed in batches of this many, since reading the clock takes about as long as one.
const BATCH: u64 = 1000;
const BATCHES: usize = 200;

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    // All four targets are weighed on any machine: where there is no GPU, one is made up.
    let mut candidates = options.open(DeviceName::Auto)?.selector()?.candidates().to_vec();
    if !candidates.iter().any(|candidate| matches!(candidate.target, Target::Gpu(_))) {
        let rates = Rates { launch: 1e-5, link: Some(Link::new(32e9)), ..Rates::new(20e12, 1e12) };
        candidates.push(Candidate::new(Target::Gpu(DeviceName::Cuda(0)), rates));
    }
    let (selector, mut rows) = (Selector::new(candidates, Policy::Fastest)?, Vec::new());
    for size in [1_000, 1_000_000, 1_000_000_000] {
        rows.push(measure(&format!("elementwise {size}"), &selector, || Workload::elementwise(black_box(size), 2)));
    }
    for side in [32, 1024, 10_000_000] {
        let work = || Workload::matmul(black_box(side), black_box(side), black_box(side));
        rows.push(measure(&format!("matmul {side}"), &selector, work));
    }
    for class in [Complexity::Low, Complexity::Medium, Complexity::High] {
        let work = || Workload::of_class(black_box(class), black_box(1_000_000));
        rows.push(measure(&format!("class {class:?}").to_lowercase(), &selector, work));
    }
    if options.json {
        return write_json(out, &rows);
    }
    writeln!(out, "{:24} {:8} {:>8} {:>10} {:>8}", "name", "choice", "min ns", "median ns", "p99 ns")?;
    for Timing { name, device, min_us, median_us, p99_us, .. } in rows {
        writeln!(out, "{name:24} {device:8} {:8.1} {:10.1} {:8.1}", min_us * 1e3, median_us * 1e3, p99_us * 1e3)?;
    }
    Ok(())
}

/// Describing the work is part of each decision.
fn measure(name: &str, selector: &Selector, work: impl Fn() -> Workload) -> Timing {
    let mut times = Vec::new();
    for _ in 0..BATCHES {
        time(&mut times, || (0..BATCH).for_each(|_| _ = black_box(black_box(selector).choose(&work()))));
    }
    Timing::new(name, &selector.choose(&work()).to_string(), times.iter().map(|time| time / BATCH as f64).collect())
}
