//! The calls with which users ask and steer `auto`.

use tilewright_graph::{Error, Fusion, Result};
use tilewright_kernel::DiskCache;

use super::machine::{Gpu, Machine};
use super::{Auto, Choice, Policy, Selector, Target, Usage, Workload};
use crate::trace::Trace;
use crate::{Device, DeviceName, Tensor};

impl Device {
    /// An `auto` device that runs work where this selector says, with its rates and its policy. A GPU is opened when it
    /// is first chosen. `threads` is as for [`Device::open`].
    pub fn choosing(selector: &Selector, threads: Option<usize>) -> Result<Device> {
        Auto::open(Device::open(DeviceName::Cpu, threads)?, DiskCache::from_env(), Some(selector))
    }

    /// For `auto`, the same devices with the promise that each plan will run this many times, or that a language model
    /// will take this many steps. Any other device is returned as it is.
    pub fn expecting(&self, runs: u64) -> Device {
        let expecting = |auto: &Auto| Device::from_auto(Auto { runs: Some(runs.max(1) as f64), ..auto.clone() });
        self.auto().map_or_else(|| self.clone(), expecting)
    }

    /// The devices of `auto`, chosen among by another policy.
    pub fn with_policy(&self, policy: Policy) -> Result<Device> {
        policy.check()?;
        Ok(Device::from_auto(Auto { policy, ..self.as_auto()?.clone() }))
    }

    /// The selector behind `auto`. This looks for a GPU, and measures whatever has no cached rates.
    pub fn selector(&self) -> Result<Selector> {
        let (auto, machine) = (self.as_auto()?, self.machine()?);
        let gpus = machine.gpus(None).iter().map(Gpu::candidate);
        Selector::new(Vec::from_iter(machine.tiers()?.iter().copied().chain(gpus)), auto.policy)
    }

    /// The device on which `auto` runs a target's work.
    pub fn device_of(&self, target: Target) -> Result<Device> {
        self.machine()?.device(target).cloned()
    }

    /// Where `auto` would evaluate tensors like these again and again, with their data where it is now, and why. Nothing
    /// runs.
    pub fn choose(&self, tensors: &[&Tensor]) -> Result<Choice> {
        let placement = self.as_auto()?.place(&Trace::of(tensors)?, Fusion::On, Usage::Each)?;
        Ok(*placement.choice.expect("auto weighs what is replayed"))
    }

    /// For `auto`, the CPU or the GPU that suits this work, which is then to stay there. Any other device is returned as
    /// it is. [`Device::expecting`] overrides the work's own number of runs.
    pub fn for_work(&self, work: &Workload) -> Result<Device> {
        let Some(auto) = self.auto() else { return Ok(self.clone()) };
        auto.for_work(&Workload { runs: auto.runs.unwrap_or(work.runs), ..*work }).cloned()
    }

    /// For `auto`, the device that is fastest at large work on data of its own; any other device itself. State, users'
    /// kernels, counters and tuning choices belong to that device.
    pub fn concrete(&self) -> &Device {
        self.auto().map_or(self, Auto::main)
    }

    /// The CPU that goes with it: itself, that of `auto`, or else [`Device::cpu`].
    pub fn host(&self) -> Result<Device> {
        match self.auto() {
            Some(auto) => Ok(auto.machine().cpu.clone()),
            None if self.is_gpu() => Device::cpu(),
            None => Ok(self.clone()),
        }
    }

    /// Whether large plans are likely to run on a GPU, so that weights are best laid out for one. For a few
    /// [expected](Device::expecting) runs, no driver is started to find out.
    pub fn expects_gpu(&self) -> bool {
        let is_unknown = |auto: &Auto| auto.runs.is_some() && auto.machine().known_gpus().is_none();
        !self.auto().is_some_and(is_unknown) && self.concrete().is_gpu()
    }

    fn machine(&self) -> Result<&Machine> {
        Ok(self.as_auto()?.machine())
    }

    fn as_auto(&self) -> Result<&Auto> {
        let named =
            || Error::Invalid(format!("{} was asked for by name, so it chooses nothing; open `auto`", self.name()));
        self.auto().ok_or_else(named)
    }
}
