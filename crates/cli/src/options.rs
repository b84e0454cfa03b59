//! The options that every command takes.

use std::num::NonZeroUsize;
use std::sync::Mutex;

use clap::{Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use tilewright::llm::{Hub, Progress};
use tilewright::{DType, Device, DeviceName};

use crate::Result;

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
pub struct Options {
    /// auto, cpu, cuda[:N], wgpu[:N], or sim to check GPU kernels on the CPU
    #[arg(long, global = true, default_value = "auto")]
    pub device: DeviceName,
    /// CPU threads [default: all performance cores]
    #[arg(long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The type of the weights and the KV cache [default: as the model is stored]
    #[arg(long, global = true)]
    precision: Option<Precision>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Use only models that are already in the cache
    #[arg(long, global = true)]
    offline: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    F16,
    Bf16,
}

impl Options {
    pub fn open(&self, name: DeviceName) -> Result<Device> {
        Ok(Device::open(name, self.threads())?)
    }

    /// The device that was named, or the one that `auto` finds fastest at large work.
    pub fn open_fastest(&self) -> Result<Device> {
        Ok(self.open(self.device)?.concrete().clone())
    }

    pub fn threads(&self) -> Option<usize> {
        self.threads.map(usize::from)
    }

    pub fn precision(&self) -> Option<DType> {
        self.precision.map(|precision| match precision {
            Precision::F32 => DType::F32,
            Precision::F16 => DType::F16,
            Precision::Bf16 => DType::BF16,
        })
    }

    /// The hub, with a progress bar for each download.
    pub fn hub(&self) -> Hub {
        let current = Mutex::new(None);
        let on_progress = move |Progress { file, done, total }: Progress| {
            let Ok(mut current) = current.lock() else { return };
            current.get_or_insert_with(|| progress_bar(file, total)).set_position(done);
            if let Some(bar) = current.take_if(|_| done == total) {
                bar.finish_and_clear();
            }
        };
        let hub = Hub::from_env();
        Hub { offline: hub.offline || self.offline, on_progress: Box::new(on_progress), ..hub }
    }
}

fn progress_bar(file: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let bar = ProgressBar::new(total)
        .with_style(style.expect("the template is valid").progress_chars("=> "))
        .with_message(file.to_owned());
    if bar.is_hidden() {
        crate::note(&format!("downloading {file} ({})", indicatif::HumanBytes(total)));
    }
    bar
}
