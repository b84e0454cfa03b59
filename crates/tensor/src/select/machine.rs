//! The devices that `auto` chooses among, which are opened and measured only when that is worth its time.

use std::sync::OnceLock;
use std::time::Instant;

use smallvec::SmallVec;
use tilewright_cpu::Isa;
use tilewright_graph::{Error, Result};
use tilewright_kernel::{DiskCache, Hardware};

use super::{Candidate, Priced, Rates, Selector, Target};
use crate::{Device, DeviceName};

/// Where the CPU's choices keep the time that looking for a GPU took, and that time if it has never been done.
const SEARCH_KEY: &str = "seconds to find a GPU";
const USUAL_SEARCH: f64 = 0.25;
/// Each of the CPU's tiers counts as at least this much faster than the one below, overheads aside. Rates that were
/// measured on a busy machine then cannot keep large work on one thread.
const LEAST_GAIN: f64 = 1.05;

/// No real GPU finishes anything sooner than this many seconds.
pub(super) const LEAST_LAUNCH: f64 = 4e-6;

pub(super) struct Machine {
    /// All threads. It owns the memory of the other tiers too.
    pub cpu: Device,
    scalar: Device,
    simd: Device,
    disk: Option<DiskCache>,
    tiers: OnceLock<Result<Vec<Candidate>>>,
    gpus: OnceLock<Vec<Gpu>>,
    search_seconds: OnceLock<f64>,
}

pub(super) struct Gpu {
    candidate: Candidate,
    device: OnceLock<Result<Device>>,
}

impl Machine {
    /// With a selector, its candidates are taken as they are.
    pub fn new(cpu: Device, disk: Option<DiskCache>, selector: Option<&Selector>) -> Result<Machine> {
        let (scalar, simd) = (Isa::available().pop().unwrap_or_else(Isa::best), Isa::chosen()?);
        let given = |is_gpu| Some(selector?.candidates.iter().copied().filter(move |one| one.is_gpu() == is_gpu));
        let unopened = |candidate| Gpu { candidate, device: OnceLock::new() };
        Ok(Machine {
            scalar: Device::new_cpu(1, scalar, disk.clone())?,
            simd: Device::new_cpu(1, simd, disk.clone())?,
            tiers: given(false).map(|tiers| OnceLock::from(Ok(tiers.collect()))).unwrap_or_default(),
            gpus: given(true).map(|gpus| OnceLock::from(Vec::from_iter(gpus.map(unopened)))).unwrap_or_default(),
            search_seconds: OnceLock::new(),
            cpu,
            disk,
        })
    }

    /// The device that runs a target's work.
    pub fn device(&self, target: Target) -> Result<&Device> {
        match target {
            Target::Scalar => Ok(&self.scalar),
            Target::Simd => Ok(&self.simd),
            Target::Threads => Ok(&self.cpu),
            Target::Gpu(name) => {
                let gpu = self.gpus(None).iter().find(|gpu| gpu.candidate.target == target);
                let gpu =
                    gpu.ok_or_else(|| Error::Invalid(format!("{target} is not among the selector's candidates")))?;
                let open = || Device::open_with_cache(name, None, self.disk.clone());
                gpu.device.get_or_init(open).as_ref().map_err(Error::clone)
            }
        }
    }

    fn targets(&self) -> impl Iterator<Item = Target> {
        [Target::Scalar, Target::Simd].into_iter().chain((self.cpu.threads() > 1).then_some(Target::Threads))
    }

    pub fn tiers(&self) -> Result<&[Candidate]> {
        let measure = || {
            let mut tiers = Vec::<Candidate>::new();
            for target in self.targets() {
                let rates = Rates { start: 0.0, ..self.device(target)?.rates()? };
                let rates =
                    tiers.iter().fold(rates, |rates, below| above(rates, &below.rates, target == Target::Threads));
                tiers.push(Candidate { is_started: true, ..Candidate::new(target, rates) });
            }
            // Wider vectors cost nothing to start.
            (tiers[1].rates.launch, tiers[1].rates.step) = (tiers[0].rates.launch, tiers[0].rates.step);
            Ok(tiers)
        };
        self.tiers.get_or_init(measure).as_deref().map_err(Error::clone)
    }

    /// The tiers, and then these GPUs.
    pub fn priced(&self, gpus: impl Iterator<Item = Candidate>) -> Result<SmallVec<Priced, 4>> {
        Ok(self.tiers()?.iter().copied().chain(gpus).map(Priced::from).collect())
    }

    /// The GPUs, if they have been looked for.
    pub fn known_gpus(&self) -> Option<&[Gpu]> {
        self.gpus.get().map(Vec::as_slice)
    }

    /// Looks for the first GPU that is real and usable, unless one is open already.
    pub fn gpus(&self, open: Option<&Device>) -> &[Gpu] {
        self.gpus.get_or_init(|| {
            let found = open.filter(|device| device.is_real_gpu()).cloned().or_else(|| self.search());
            let measured = found.and_then(|device| {
                let rates =
                    device.rates().inspect_err(|error| tracing::warn!("{device:?} is passed over: {error}")).ok()?;
                let candidate = Candidate {
                    free_bytes: device.free_memory().map_or(f64::INFINITY, |free| free as f64),
                    is_unified: device.capabilities().is_some_and(|gpu| gpu.hardware == Hardware::Integrated),
                    ..Candidate::new(Target::Gpu(device.kind()), rates)
                };
                Some(Gpu { candidate, device: OnceLock::from(Ok(device)) })
            });
            measured.into_iter().collect()
        })
    }

    /// An NVIDIA GPU through CUDA, or else any other that is not software.
    fn search(&self) -> Option<Device> {
        let (start, open) = (Instant::now(), |name| Device::open_with_cache(name, None, self.disk.clone()).ok());
        let found = open(DeviceName::Cuda(0)).or_else(|| {
            Device::wgpu_adapters().first().filter(|adapter| adapter.capabilities.hardware != Hardware::Software)?;
            open(DeviceName::Wgpu(0))
        });
        // Only a large change is written, so that most processes leave the cache as it is.
        let seconds = start.elapsed().as_secs_f64();
        if !(0.5..2.0).contains(&(seconds / self.search_seconds())) {
            self.cpu.set_choice(SEARCH_KEY, &seconds.to_string());
        }
        found
    }

    /// No GPU finishes anything sooner than this.
    #[inline]
    pub fn least_launch(&self) -> f64 {
        let launches = |gpus: &[Gpu]| gpus.iter().map(|gpu| gpu.candidate.rates.launch).fold(f64::INFINITY, f64::min);
        self.known_gpus().map_or(LEAST_LAUNCH, launches)
    }

    /// What [`Machine::gpus`] is expected to take.
    pub fn search_seconds(&self) -> f64 {
        let last = || self.cpu.choice(SEARCH_KEY)?.parse().ok().filter(|seconds| (0.0..60.0).contains(seconds));
        *self.search_seconds.get_or_init(|| last().unwrap_or(USUAL_SEARCH))
    }
}

impl Gpu {
    pub fn opened(&self) -> Option<&Device> {
        self.device.get()?.as_ref().ok()
    }

    /// As it is now. One that would not open has room for nothing.
    pub fn candidate(&self) -> Candidate {
        match self.device.get() {
            None => self.candidate,
            Some(Ok(_)) => Candidate { is_started: true, ..self.candidate },
            Some(Err(_)) => Candidate { free_bytes: f64::NEG_INFINITY, ..self.candidate },
        }
    }
}

/// Wider vectors may well move bytes more slowly, but more threads do not.
fn above(rates: Rates, below: &Rates, has_more_threads: bool) -> Rates {
    let gain = if has_more_threads { LEAST_GAIN } else { 0.0 };
    Rates {
        elementwise: rates.elementwise.max(LEAST_GAIN * below.elementwise),
        matmul: rates.matmul.max(LEAST_GAIN * below.matmul),
        narrow_matmul: rates.narrow_matmul.max(LEAST_GAIN * below.narrow_matmul),
        memory: rates.memory.max(gain * below.memory),
        cache_read: rates.cache_read.max(gain * below.cache_read),
        cache_write: rates.cache_write.max(gain * below.cache_write),
        functions: rates.functions.max(LEAST_GAIN * below.functions),
        step: below.step,
        ..rates
    }
}
