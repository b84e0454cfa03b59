//! `devices`: what this machine has, with rates that are measured anew and kept for `auto`.

use std::io::Write;

use tilewright::select::{Rates, Target};
use tilewright::{Device, DeviceName};

use crate::{Options, Result, write_json};

#[derive(serde::Serialize)]
struct Entry {
    name: String,
    usable: bool,
    /// The hardware, or why it cannot be used.
    description: String,
    #[serde(flatten)]
    rates: Option<Shown>,
    /// The CPU on one thread.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tiers: Vec<Entry>,
}

#[derive(serde::Serialize)]
struct Shown {
    memory_gb_per_s: f64,
    cache_gb_per_s: f64,
    elementwise_gop_per_s: f64,
    functions_g_per_s: f64,
    matmul_gflop_per_s: f64,
    launch_us: f64,
    #[serde(flatten)]
    gpu: Option<ShownOfGpu>,
}

#[derive(serde::Serialize)]
struct ShownOfGpu {
    f16_matmul_gflop_per_s: f64,
    upload_gb_per_s: f64,
    download_gb_per_s: f64,
    transfer_us: f64,
    start_ms: f64,
    compile_ms: f64,
}

impl Shown {
    fn new(rates: Rates) -> Shown {
        Shown {
            memory_gb_per_s: rates.memory / 1e9,
            cache_gb_per_s: rates.cache_read / 1e9,
            elementwise_gop_per_s: rates.elementwise / 1e9,
            functions_g_per_s: rates.functions / 1e9,
            matmul_gflop_per_s: rates.matmul / 1e9,
            launch_us: rates.launch * 1e6,
            gpu: rates.link.map(|link| ShownOfGpu {
                f16_matmul_gflop_per_s: rates.narrow_matmul / 1e9,
                upload_gb_per_s: link.upload / 1e9,
                download_gb_per_s: link.download / 1e9,
                transfer_us: link.latency * 1e6,
                start_ms: rates.start * 1e3,
                compile_ms: rates.compile * 1e3,
            }),
        }
    }
}

impl Entry {
    fn measure(name: String, device: tilewright::Result<Device>) -> Entry {
        let (description, rates) = match device.and_then(|device| Ok((device.measure_rates()?, device))) {
            Ok((rates, device)) => (device.description().into(), Some(Shown::new(rates))),
            Err(error) => (error.to_string(), None),
        };
        Entry { name, usable: rates.is_some(), description, rates, tiers: Vec::new() }
    }

    fn print(&self, out: &mut impl Write) -> Result<()> {
        let Entry { name, description, rates, tiers, .. } = self;
        let Some(rates) = rates else { return Ok(writeln!(out, "{name:8} not usable: {description}")?) };
        writeln!(
            out,
            "{name:8} {description}\n{:8} memory {:.0} GB/s, cache {:.0} GB/s, elementwise {:.0} Gop/s, functions {:.2} G/s, \
             f32 matmul {:.0} GFLOP/s, launch {:.1} µs",
            "",
            rates.memory_gb_per_s,
            rates.cache_gb_per_s,
            rates.elementwise_gop_per_s,
            rates.functions_g_per_s,
            rates.matmul_gflop_per_s,
            rates.launch_us
        )?;
        if let Some(gpu) = &rates.gpu {
            writeln!(
                out,
                "{:8} f16 matmul {:.0} GFLOP/s, upload {:.1} GB/s, download {:.1} GB/s, a transfer {:.0} µs, start {:.0} ms, \
                 a compile {:.0} ms",
                "",
                gpu.f16_matmul_gflop_per_s,
                gpu.upload_gb_per_s,
                gpu.download_gb_per_s,
                gpu.transfer_us,
                gpu.start_ms,
                gpu.compile_ms
            )?;
        }
        tiers.iter().try_for_each(|tier| tier.print(out))
    }
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let auto = options.open(DeviceName::Auto)?;
    let tiers = [Target::Simd, Target::Scalar].map(|tier| Entry::measure(tier.to_string(), auto.device_of(tier)));
    let mut entries = vec![Entry { tiers: tiers.into(), ..Entry::measure("cpu".into(), auto.host()) }];
    let nvidia = (0..Device::cuda_count().unwrap_or(0).max(1)).map(DeviceName::Cuda);
    for name in nvidia.chain((0..Device::wgpu_adapters().len().max(1)).map(DeviceName::Wgpu)) {
        entries.push(Entry::measure(Target::Gpu(name).to_string(), Device::open(name, None)));
    }
    if options.json { write_json(out, &entries) } else { entries.iter().try_for_each(|entry| entry.print(out)) }
}
