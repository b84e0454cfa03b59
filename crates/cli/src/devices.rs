use std::io::Write;

use tilewright::{Device, DeviceName, Hardware, Program, Tensor};

use crate::bench::{Timing, time};
use crate::{Options, Result, write_json};

#[derive(serde::Serialize)]
struct Entry {
    name: String,
    usable: bool,
    /// The hardware, or why it cannot be used.
    description: String,
    #[serde(flatten)]
    rates: Option<Rates>,
}

#[derive(serde::Serialize)]
struct Rates {
    memory_gb_per_s: f64,
    matmul_gflop_per_s: f64,
    launch_us: f64,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let gpus =
        (0..Device::cuda_count().unwrap_or(0).max(1)).map(|index| (format!("cuda:{index}"), DeviceName::Cuda(index)));
    let others =
        (0..Device::wgpu_adapters().len().max(1)).map(|index| (format!("wgpu:{index}"), DeviceName::Wgpu(index)));
    let names = [("cpu".into(), DeviceName::Cpu)].into_iter().chain(gpus).chain(others);
    let entries =
        names.map(|(name, which)| match options.open(which).and_then(|device| Ok((measure(&device)?, device))) {
            Ok((rates, device)) => {
                Entry { name, usable: true, description: device.description().into(), rates: Some(rates) }
            }
            Err(error) => Entry { name, usable: false, description: error.to_string(), rates: None },
        });
    if options.json {
        return write_json(out, &entries.collect::<Vec<_>>());
    }
    for Entry { name, description, rates, .. } in entries {
        match rates {
            Some(Rates { memory_gb_per_s, matmul_gflop_per_s, launch_us }) => {
                writeln!(out, "{name:7} {description}")?;
                writeln!(
                    out,
                    "{:7} memory {memory_gb_per_s:.0} GB/s, f32 matmul {matmul_gflop_per_s:.0} GFLOP/s, launch {launch_us:.1} µs",
                    ""
                )?;
            }
            None => writeln!(out, "{name:7} not usable: {description}")?,
        }
    }
    Ok(())
}

/// Rates that our own matmul reaches, at sizes past the device's caches.
fn measure(device: &Device) -> Result<Rates> {
    let (wide, side) = match device.capabilities().map(|gpu| gpu.hardware) {
        Some(Hardware::Software) => (1024, 256),
        Some(Hardware::Discrete) => (65_536, 4096),
        Some(Hardware::Integrated) | None => (16_384, 1024),
    };
    Ok(Rates {
        memory_gb_per_s: (wide * 4096 * 4) as f64 / matmul_us(device, 1, wide, 4096)? / 1e3,
        matmul_gflop_per_s: 2.0 * (side as f64).powi(3) / matmul_us(device, side, side, side)? / 1e3,
        launch_us: matmul_us(device, 1, 1, 1)?,
    })
}

fn matmul_us(device: &Device, m: usize, n: usize, k: usize) -> Result<f64> {
    let (x, weight) = (Tensor::uniform([m, k], 1).to(device)?, Tensor::uniform([n, k], 2).into_weight());
    let mut program = Program::new(device, &[], &[&x.linear(&weight).slice(0, 0..1).slice(1, 0..1)])?;
    let mut times = Vec::new();
    (0..9).try_for_each(|_| time(&mut times, || program.run(&[], &mut [&mut [0; 4]])))?;
    Ok(Timing::new("matmul", device.name(), times).median_us)
}
