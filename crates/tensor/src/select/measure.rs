//! Measuring a device's rates, by timing small plans through the calls that users make.

use std::time::Instant;

use tilewright_graph::{DType, Result};

use super::rates::CACHE_BYTES;
use super::{Link, Rates, Workload};
use crate::{Device, Tensor, plan};

/// Where rates are kept among a device's choices. It changes with the way in which they are measured.
const KEY: &str = "rates 2";
/// A probe is repeated for about this long, and the fastest time counts.
const PROBE_SECONDS: f64 = 2e-3;
const REPEATS: std::ops::Range<usize> = 4..200;
/// Matrices grow until their product takes this long.
const MATMUL_SECONDS: f64 = 1e-3;
/// The time to compile a kernel, where every probe's was cached already.
const USUAL_COMPILE: f64 = 0.03;
/// The steps in the probe for [`Rates::step`].
const CHAIN: usize = 9;

impl Device {
    /// Its rates: those that the disk cache has for this hardware, or else [measured](Device::measure_rates) now.
    pub fn rates(&self) -> Result<Rates> {
        self.known_rates().map_or_else(|| self.measure_rates(), Ok)
    }

    /// Measures its rates, and keeps them. The machine should be otherwise idle.
    pub fn measure_rates(&self) -> Result<Rates> {
        let rates = Probes { device: self.concrete(), compiling: 0.0, kernels: 0 }.measure()?;
        self.set_rates(&rates).map(|()| rates)
    }

    /// Keeps these rates in place of measured ones, for every `auto` that is opened later on this hardware.
    pub fn set_rates(&self, rates: &Rates) -> Result<()> {
        let text = serde_json::to_string(rates).unwrap_or_default();
        crate::ensure!(parse(&text).is_some(), "rates must be finite and above 0, and times finite and not negative");
        self.set_choice(KEY, &text);
        Ok(())
    }

    fn known_rates(&self) -> Option<Rates> {
        parse(&self.choice(KEY)?)
    }
}

fn parse(text: &str) -> Option<Rates> {
    serde_json::from_str(text).ok().filter(Rates::are_valid)
}

struct Probes<'a> {
    device: &'a Device,
    /// The seconds spent on this many kernels.
    compiling: f64,
    kernels: usize,
}

impl Probes<'_> {
    fn measure(mut self) -> Result<Rates> {
        let is_gpu = self.device.is_gpu();
        let (is_fast, threads) = (self.device.is_real_gpu(), self.device.threads());
        // The CPU's smallest probe is one that its threads share, so that waking them is part of a launch.
        let small = if threads > 1 { 1 << 15 } else { 1 << 10 };
        let mut add = |count| -> Result<_> {
            let (a, b) = (self.filled([count], DType::F32)?, self.filled([count], DType::F32)?);
            self.time(|| &a + &b).map(|(work, seconds)| (work.written, seconds))
        };
        let (small, cached, large) = (add(small)?, add(1 << 17)?, add(if is_fast { 1 << 24 } else { 1 << 22 })?);
        // Each byte that an addition writes stands for two that it reads.
        let adding = rate(cached.0 - small.0, cached.1, small.1);
        let launch = (small.1 - small.0 / adding).max(small.1 / 4.0);
        let rest = rate(3.0 * large.0 - CACHE_BYTES, large.1, launch + CACHE_BYTES / 3.0 / adding);
        let memory = rest.min(3.0 * adding.max(large.0 / large.1));
        let [cache_read, cache_write] = if is_gpu {
            // No probe that fits takes much longer than its launch.
            [memory; 2]
        } else {
            let x = self.filled([1 << 18], DType::F32)?;
            let (work, seconds) = self.time(|| x.sum(0))?;
            let read = rate(work.read, seconds, launch).max(2.2 * adding);
            [read, (adding.recip() - 2.0 / read).recip()]
        };

        let x = self.filled([if is_fast { 1 << 22 } else { threads.max(2) << 15 }], DType::F32)?;
        let (work, seconds) = self.time(|| (0..8).fold(x.clone(), |y, _| y * &x + &x))?;
        let elementwise = rate(work.elementwise, seconds, launch);
        let (work, seconds) = self.time(|| (0..if is_fast { 4 } else { 1 }).fold(x.clone(), |x, _| x.tanh()))?;
        let functions = rate(work.functions, seconds, launch);
        let x = self.filled([8, 8], DType::F32)?;
        let mut chain = |steps| self.time(|| (0..steps).fold(x.clone(), |y, _| y.matmul(&x))).map(|(_, time)| time);
        let step = (chain(CHAIN)? - chain(1)?).max(0.0) / (CHAIN - 1) as f64;

        let matmul = self.matmul(DType::F32, launch)?;
        // The CPU widens narrow operands, and multiplies them as f32.
        let narrow_matmul = if is_gpu { self.matmul(DType::F16, launch)? } else { matmul };
        let compile = match self.kernels {
            0 if is_gpu => self.device.known_rates().map_or(USUAL_COMPILE, |known| known.compile),
            kernels => self.compiling / kernels.max(1) as f64,
        };
        let (start, link) = (self.device.start_seconds(), is_gpu.then(|| self.link()).transpose()?);
        Ok(Rates {
            elementwise,
            functions,
            matmul,
            narrow_matmul,
            memory,
            cache_read,
            cache_write,
            launch,
            step,
            start,
            compile,
            link,
        })
    }

    fn filled(&self, shape: impl AsRef<[usize]>, dtype: DType) -> Result<Tensor> {
        Tensor::full(dtype, shape, 0.125).to(self.device)
    }

    /// What `build` computes, and the time that evaluating it takes.
    fn time(&mut self, build: impl Fn() -> Tensor) -> Result<(Workload, f64)> {
        let (device, start, before) = (self.device, Instant::now(), self.device.kernels_compiled());
        device.warm_up(&[&build()])?;
        if let kernels @ 1.. = device.kernels_compiled() - before {
            (self.compiling, self.kernels) = (self.compiling + start.elapsed().as_secs_f64(), self.kernels + kernels);
        }
        Ok((Workload::of_plan(&plan(&[&build()])?), fastest(|| device.eval(&[&build()]))?))
    }

    fn matmul(&mut self, dtype: DType, launch: f64) -> Result<f64> {
        // Many threads reach their rate only with a large share each.
        let mut side = (64 * self.device.threads()).clamp(128, 1024).next_power_of_two();
        loop {
            let x = self.filled([side, side], dtype)?;
            let (work, seconds) = self.time(|| x.matmul(&x))?;
            if seconds > MATMUL_SECONDS || side >= 2048 {
                return Ok(rate(work.matmul + work.narrow_matmul, seconds, launch));
            }
            side *= if seconds < MATMUL_SECONDS / 32.0 { 4 } else { 2 };
        }
    }

    fn link(&self) -> Result<Link> {
        let both_ways = |count: usize| -> Result<[f64; 2]> {
            let values = std::sync::Arc::new(vec![1f32; count]);
            let upload = || Tensor::from_shared(DType::F32, [count], values.clone()).to(self.device);
            let there = upload()?;
            Ok([fastest(|| upload().map(drop))?, fastest(|| there.to_bytes().map(drop))?])
        };
        let (count, [up, down]) = (1 << 20, both_ways(64)?);
        let ([slow_up, slow_down], bytes) = (both_ways(count)?, (count * size_of::<f32>()) as f64);
        Ok(Link {
            upload: rate(bytes, slow_up, up),
            download: rate(bytes, slow_down, down),
            latency: (up + down) / 2.0,
        })
    }
}

/// The rate of the part of a time that is not overhead. Noise may leave no such part, so it is at least a tenth.
fn rate(amount: f64, seconds: f64, overhead: f64) -> f64 {
    amount / (seconds - overhead).max(seconds / 10.0).max(1e-9)
}

fn fastest(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let (begin, mut least) = (Instant::now(), f64::INFINITY);
    for repeat in 0..REPEATS.end {
        if repeat >= REPEATS.start && begin.elapsed().as_secs_f64() > PROBE_SECONDS {
            break;
        }
        let start = Instant::now();
        run()?;
        least = least.min(start.elapsed().as_secs_f64());
    }
    Ok(least)
}
