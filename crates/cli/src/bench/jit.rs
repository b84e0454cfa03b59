//! `bench jit`: what a user's kernel costs to compile, to find again and to launch.

use std::hint::black_box;
use std::io::Write;
use std::num::NonZeroUsize;
use std::sync::Barrier;
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use tilewright::tile::{Const, Input, Kernel, Output, Partition};
use tilewright::{DType, Device, Tensor};

use super::{Timing, time};
use crate::{Options, Result, write_json};

/// New kernels for each row that compiles.
const KERNELS: usize = 15;
/// Lookups in one sample, since one takes less than the clock can tell.
const BATCH: usize = 100;
const THREADS: [usize; 5] = [1, 2, 4, 8, 16];
const CONTEST: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Arguments {
    /// Timed launches, and samples of lookups
    #[arg(long, value_name = "N", default_value = "1000")]
    iterations: NonZeroUsize,
    /// Launches before those
    #[arg(long, value_name = "N", default_value_t = 20)]
    warmup: usize,
}

#[derive(serde::Serialize)]
struct Row {
    #[serde(flatten)]
    timing: Timing,
    /// Kernels compiled during the timed work.
    compiles: usize,
    hits_per_s: Option<f64>,
}

/// Each salt makes another kernel.
fn add(z: Output, x: Input, y: Input, salt: usize) {
    z.store(x.load_like(&z) + y.load_like(&z) + salt);
}

struct Bench {
    device: Device,
    x: Tensor,
    y: Tensor,
}

impl Bench {
    fn output(&self) -> Partition {
        Partition::like(&self.x, [64])
    }

    fn launch(&self, salt: usize) -> Result<Tensor> {
        let z = Kernel::new(add).launch(&self.device, self.output(), (&self.x, &self.y, Const(salt)))?;
        self.device.eval(&[&z])?;
        Ok(z)
    }

    fn warm_up(&self, [x, y]: [&Tensor; 2], salt: usize) -> Result<()> {
        Ok(Kernel::new(add).warm_up(&self.device, Partition::like(x, [64]), (x, y, Const(salt)))?)
    }

    /// Times `count` samples, in each of which `work` runs `batch` times.
    fn row<T>(&self, name: &str, [count, batch]: [usize; 2], work: impl Fn(usize) -> Result<T>) -> Result<Row> {
        let (mut times, before) = (Vec::new(), self.device.counters().compiles);
        for sample in 0..count {
            time(&mut times, || {
                (0..batch).try_for_each(|_| work(black_box(sample)).map(|result| drop(black_box(result))))
            })?;
        }
        let timing = Timing::new(name, self.device.name(), times.iter().map(|time| time / batch as f64).collect());
        Ok(Row { timing, compiles: self.device.counters().compiles - before, hits_per_s: None })
    }

    /// Threads that all look up one kernel.
    fn contest(&self, threads: usize, salt: usize) -> Result<Row> {
        let (gate, before) = (Barrier::new(threads), self.device.counters());
        let look_up = || {
            gate.wait();
            let (mut times, start) = (Vec::new(), Instant::now());
            while start.elapsed() < CONTEST {
                time(&mut times, || {
                    (0..BATCH).for_each(|_| _ = black_box(self.warm_up([&self.x, &self.y], black_box(salt))))
                });
            }
            (times, start, Instant::now())
        };
        let all = std::thread::scope(|scope| {
            Vec::from_iter((0..threads).map(|_| scope.spawn(look_up)))
                .into_iter()
                .map(|thread| thread.join())
                .collect::<std::result::Result<Vec<_>, _>>()
        });
        let (all, after) = (all.map_err(|_| "a thread of the benchmark failed")?, self.device.counters());
        let span = all
            .iter()
            .map(|it| it.2)
            .max()
            .zip(all.iter().map(|it| it.1).min())
            .map_or(CONTEST, |(end, start)| end - start);
        let times = all.into_iter().flat_map(|(times, ..)| times).map(|time| time / BATCH as f64).collect();
        Ok(Row {
            timing: Timing::new(
                &format!("hit, {threads} thread{}", if threads == 1 { "" } else { "s" }),
                self.device.name(),
                times,
            ),
            compiles: after.compiles - before.compiles,
            hits_per_s: Some((after.memory_hits - before.memory_hits) as f64 / span.as_secs_f64()),
        })
    }
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let device = Device::open_with_cache(options.device, options.threads(), None)?.concrete().clone();
    let [x, y] = [1, 3].map(|step| Tensor::from(Vec::from_iter((0..256u16).map(|i| f32::from(i * step)))).to(&device));
    let (bench, iterations) = (Bench { x: x?, y: y?, device }, arguments.iterations.get());
    // Kernels that no earlier run has left in the driver's own cache. Sums with these are exact in f32.
    let salt = SystemTime::UNIX_EPOCH.elapsed()?.as_micros() as usize % (1 << 23);
    let meta = [&bench.x, &bench.y].map(Tensor::to_meta);

    let mut rows = vec![
        bench.row("first kernel", [1, 1], |_| bench.launch(salt))?,
        bench.row("cold call", [KERNELS, 1], |i| bench.launch(salt + 1 + i))?,
        bench.row("warm-up", [KERNELS, 1], |i| bench.warm_up(meta.each_ref(), salt + 1 + KERNELS + i))?,
        bench.row("warmed first call", [KERNELS, 1], |i| bench.launch(salt + 1 + KERNELS + i))?,
    ];
    let resized = |i: usize| Tensor::placeholder(DType::F32, [256 + 8 * (i + 1)]);
    rows.push(bench.row("new size", [KERNELS, 1], |i| bench.warm_up([&resized(i), &resized(i)], salt))?);
    (0..arguments.warmup).try_for_each(|_| bench.launch(salt).map(drop))?;
    rows.push(bench.row("launch and wait", [iterations, 1], |_| bench.launch(salt))?);
    let call = |_| Ok(Kernel::new(add).call(bench.output(), (&bench.x, &bench.y, Const(salt))).to(&bench.device)?);
    rows.push(bench.row("call and evaluate", [iterations, 1], call)?);
    let key = |_| Ok(Kernel::new(add).key_hash(&bench.output(), &(&bench.x, &bench.y, Const(salt)))?);
    rows.push(bench.row("key", [iterations, BATCH], key)?);
    for threads in THREADS {
        rows.push(bench.contest(threads, salt)?);
    }
    let want = (&bench.x + &bench.y + salt).to(&Device::cpu()?)?;
    if bench.launch(salt)?.to_vec::<f32>()? != want.to_vec::<f32>()? {
        return Err("the kernel gave a wrong result, so its times mean nothing".into());
    }

    if options.json {
        return write_json(out, &rows);
    }
    let [min, median, p99] = ["min µs", "median µs", "p99 µs"];
    writeln!(out, "{:18} {min:>11} {median:>11} {p99:>11} compiles {:>12} on {:?}", "name", "hits/s", bench.device)?;
    for Row { timing: Timing { name, min_us, median_us, p99_us, .. }, compiles, hits_per_s } in rows {
        let rate = hits_per_s.map_or(String::new(), |rate| format!("{rate:12.0}"));
        writeln!(out, "{name:18} {min_us:11.3} {median_us:11.3} {p99_us:11.3} {compiles:8} {rate}")?;
    }
    Ok(())
}
