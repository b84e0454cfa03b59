//! Choosing where work runs, from rates measured on this machine. `auto` does so for every plan.
//!
//! ```
//! use tilewright_tensor::select::{Target, Workload};
//! use tilewright_tensor::{Device, DeviceName};
//!
//! let selector = Device::open(DeviceName::Auto, None)?.selector()?;
//! assert_ne!(selector.choose(&Workload::matmul(2048, 2048, 2048)), Target::Scalar);
//! # Ok::<(), tilewright_tensor::Error>(())
//! ```

mod auto;
mod cost;
mod device;
mod machine;
mod measure;
mod rates;
mod workload;

use std::fmt;

use tilewright_graph::{Result, ensure};

pub(crate) use self::auto::{Auto, Placement, Usage};
use self::cost::{Demand, Priced, estimates};
pub use self::rates::{Link, Rates};
pub use self::workload::{Bytes, Complexity, Workload};
use crate::DeviceName;

/// A way to run work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// One thread, with only the instructions that every processor of its kind has.
    Scalar,
    /// One thread, with the widest vectors.
    Simd,
    /// All threads, with the widest vectors.
    Threads,
    /// A GPU.
    Gpu(DeviceName),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&match self {
            Target::Scalar => "scalar".into(),
            Target::Simd => "simd".into(),
            Target::Threads => "threads".into(),
            Target::Gpu(DeviceName::Cuda(index)) => format!("cuda:{index}"),
            Target::Gpu(DeviceName::Wgpu(index)) => format!("wgpu:{index}"),
            Target::Gpu(other) => format!("{other:?}").to_lowercase(),
        })
    }
}

/// A target, with all that decides what work costs there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// What it is.
    pub target: Target,
    /// How fast it is.
    pub rates: Rates,
    /// The memory that it has left. Only a GPU is passed over for lack of it.
    pub free_bytes: f64,
    /// It is a GPU that shares the host's memory, so the host's copy of the data takes room there too.
    pub is_unified: bool,
    /// It is a GPU in name only, and is never chosen.
    pub is_software: bool,
    /// Its driver is running, so [`Rates::start`] has been paid.
    pub is_started: bool,
}

impl Candidate {
    /// Real hardware with room for anything, whose driver has not started.
    pub fn new(target: Target, rates: Rates) -> Candidate {
        Candidate { target, rates, free_bytes: f64::INFINITY, is_unified: false, is_software: false, is_started: false }
    }

    fn is_gpu(&self) -> bool {
        matches!(self.target, Target::Gpu(_))
    }
}

/// How a [`Selector`] turns estimates into a choice.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Policy {
    /// The least time for all runs together.
    #[default]
    Fastest,
    /// A GPU only when its compute time exceeds this factor times its transfer time; else the fastest CPU tier.
    TransferRatio(f64),
}

impl Policy {
    /// The classic rule, with a factor of 5, which is credited to Gregg and Hazelwood (2011).
    pub const GREGG_HAZELWOOD: Policy = Policy::TransferRatio(5.0);
}

/// What some work is predicted to cost on one target, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// Where.
    pub target: Target,
    /// For each run: launches, arithmetic and memory.
    pub compute: f64,
    /// For each run: bringing the inputs, and taking the results to where they are wanted.
    pub transfer: f64,
    /// Once: starting the driver, compiling, and bringing the weights.
    pub setup: f64,
    /// Why the work cannot run there, if it cannot.
    pub obstacle: Option<&'static str>,
}

impl Estimate {
    /// The time of one run, once all is set up.
    pub fn run(&self) -> f64 {
        self.compute + self.transfer
    }

    /// The time of each of this many runs, with its share of the setup.
    pub fn per_run(&self, runs: f64) -> f64 {
        self.run() + self.setup / runs
    }
}

/// A choice that `auto` made, with what it weighed. A GPU is missing if looking for it was not worth the time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// What was chosen.
    pub target: Target,
    /// The number of runs that it was chosen for.
    pub runs: f64,
    /// One for each candidate.
    pub estimates: Vec<Estimate>,
}

/// Chooses among candidates. It is plain arithmetic, and touches no device.
///
/// [`Device::selector`](crate::Device::selector) gives this machine's, and
/// [`Device::choosing`](crate::Device::choosing) runs work where a given one says.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector {
    candidates: Vec<Candidate>,
    priced: Vec<Priced>,
    policy: Policy,
}

impl Selector {
    /// A selector over these candidates, of which at least one is a CPU tier. The first of equals is chosen.
    pub fn new(candidates: impl Into<Vec<Candidate>>, policy: Policy) -> Result<Selector> {
        let candidates = candidates.into();
        ensure!(candidates.iter().any(|candidate| !candidate.is_gpu()), "a selector needs one of the CPU's tiers");
        for (index, &Candidate { target, rates, .. }) in candidates.iter().enumerate() {
            ensure!(candidates[..index].iter().all(|other| other.target != target), "{target} is a candidate twice");
            ensure!(!matches!(target, Target::Gpu(DeviceName::Auto | DeviceName::Cpu)), "{target} is not a GPU");
            ensure!(rates.are_valid(), "the rates of {target} must be above 0, and its times finite and not negative");
        }
        let priced = candidates.iter().copied().map(Priced::from).collect();
        policy.check().map(|()| Selector { candidates, priced, policy })
    }

    /// Its candidates.
    pub fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    /// Its policy.
    pub fn policy(&self) -> Policy {
        self.policy
    }

    /// Where this work should run.
    #[inline]
    pub fn choose(&self, work: &Workload) -> Target {
        self.policy.pick(&self.priced, work, work.runs).candidate.target
    }

    /// What this work would cost on each candidate.
    pub fn estimates(&self, work: &Workload) -> Vec<Estimate> {
        estimates(&self.priced, work)
    }
}

impl Policy {
    fn check(self) -> Result<()> {
        if let Policy::TransferRatio(factor) = self {
            ensure!((0.0..f64::INFINITY).contains(&factor), "the policy's factor must be 0 or more, not {factor}");
        }
        Ok(())
    }

    /// The candidate that it takes for this many runs.
    #[inline(always)]
    fn pick<'a>(self, all: &'a [Priced], work: &Workload, runs: f64) -> &'a Priced {
        let (demand, share) = (Demand::new(all, work), if runs > 1.0 { runs.recip() } else { 1.0 });
        let (mut best, mut least) = (0, (u8::MAX, 0.0));
        for (index, one) in all.iter().enumerate() {
            let estimate = demand.on(one);
            // A GPU that passes the ratio's test comes before the CPU, whatever their times.
            let rank = match self {
                _ if !one.candidate.is_gpu() => 1,
                _ if estimate.obstacle.is_some() => continue,
                Policy::Fastest => 1,
                Policy::TransferRatio(factor) if estimate.compute > factor * estimate.transfer => 0,
                Policy::TransferRatio(_) => continue,
            };
            let time = estimate.run() + estimate.setup * share;
            if rank < least.0 || rank == least.0 && time < least.1 {
                (best, least) = (index, (rank, time));
            }
        }
        &all[best]
    }

    fn best(self, all: &[Priced], work: &Workload, runs: f64) -> Estimate {
        Demand::new(all, work).on(self.pick(all, work, runs))
    }
}
