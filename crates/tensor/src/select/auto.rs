//! The `auto` device: it weighs each plan, and hands it to the device that is chosen.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tilewright_graph::{Executable, Fusion, Limits, Result, Role, Tiling, Work};
use tilewright_kernel::DiskCache;

use super::machine::{Gpu, LEAST_LAUNCH, Machine};
use super::{Bytes, Candidate, Choice, Estimate, Policy, Priced, Selector, Target, Workload, estimates};
use crate::Device;
use crate::plans::{PlanMap, Planned};
use crate::tensor::{Node, Source};
use crate::trace::Trace;

/// From this footprint on, a GPU is asked how much memory it has left now.
const LARGE_BYTES: f64 = (256 << 20) as f64;
/// A tensor that this many evaluations have read is expected to be read again, as a weight is.
const REUSED: u8 = 2;

#[derive(Clone)]
pub(crate) struct Auto {
    pub(super) shared: Arc<Shared>,
    pub(super) policy: Policy,
    pub(super) runs: Option<f64>,
}

pub(super) struct Shared {
    machine: Machine,
    jobs: PlanMap<Arc<Job>>,
    /// The seconds that were lost so far by not paying for a setup. It is paid once they are as many as it takes.
    regret: Mutex<f64>,
    main: OnceLock<Device>,
}

/// What is known of a graph, wherever its data is.
struct Job {
    planned: Planned,
    work: Workload,
    /// The fastest of the CPU's tiers, and the plan loaded there.
    tier: Estimate,
    on_tier: OnceLock<Arc<dyn Executable>>,
    /// It has a user's kernel, whose cost is unknown, or asks for an engine.
    is_opaque: bool,
    has_state: bool,
    is_compiled: OnceLock<bool>,
    has_run_on_gpu: AtomicBool,
    is_refused: AtomicBool,
}

/// How a plan will be used.
#[derive(Clone, Copy)]
pub(crate) enum Usage<'a> {
    /// Evaluated now.
    Now,
    /// Evaluated again and again, each time on new data that lies where this does.
    Each,
    /// Replayed, with placeholders standing for values on the devices that this gives, or else on the host.
    Replayed(&'a dyn Fn(&Arc<Node>) -> Option<Device>),
}

impl Usage<'_> {
    pub const FED_BY_HOST: Usage<'static> = Usage::Replayed(&|_| None);
}

/// A plan, loaded where it is to run.
pub(crate) struct Placement<'a> {
    /// The device whose memory it uses.
    pub device: Cow<'a, Device>,
    pub executable: Arc<dyn Executable>,
    /// What `auto` weighed, for a plan that is replayed.
    pub choice: Option<Box<Choice>>,
}

impl Device {
    /// Loads a trace's plan here, or for `auto` where it is best run.
    #[inline]
    pub(crate) fn place(&self, trace: &Trace, fusion: Fusion, usage: Usage) -> Result<Placement<'_>> {
        match self.auto() {
            Some(auto) => auto.place(trace, fusion, usage),
            None => {
                Ok(Placement { device: Cow::Borrowed(self), executable: self.executable(trace, fusion)?, choice: None })
            }
        }
    }

    /// The device that keeps a value which needs no computing: this one, or for `auto` the one that has it.
    pub(crate) fn keeper(&self, node: &Node) -> Cow<'_, Device> {
        let Some(auto) = self.auto() else { return Cow::Borrowed(self) };
        node.home().map_or(Cow::Borrowed(&auto.machine().cpu), Cow::Owned)
    }

    /// Waits for all that has been started here, or for `auto` on its GPUs.
    pub(crate) fn wait(&self) -> Result<()> {
        let Some(auto) = self.auto() else { return self.backend().wait() };
        auto.machine().known_gpus().unwrap_or_default().iter().filter_map(Gpu::opened).try_for_each(Device::wait)
    }
}

impl Auto {
    pub fn open(cpu: Device, disk: Option<DiskCache>, selector: Option<&Selector>) -> Result<Device> {
        let machine = Machine::new(cpu, disk, selector)?;
        let shared = Shared { machine, jobs: PlanMap::new(), regret: Mutex::new(0.0), main: OnceLock::new() };
        Ok(Device::from_auto(Auto {
            shared: Arc::new(shared),
            policy: selector.map(Selector::policy).unwrap_or_default(),
            runs: None,
        }))
    }

    pub(super) fn machine(&self) -> &Machine {
        &self.shared.machine
    }

    pub(super) fn main(&self) -> &Device {
        let work = Workload { matmul: 1e12, steps: 1.0, ..Workload::default() }.repeated();
        self.shared.main.get_or_init(|| self.for_work(&work).unwrap_or(&self.machine().cpu).clone())
    }

    pub(super) fn for_work(&self, work: &Workload) -> Result<&Device> {
        let machine = self.machine();
        let tier = self.policy.best(&machine.priced(std::iter::empty())?, work, work.runs);
        let candidates = self.candidates(work, tier.run(), None)?;
        Ok(match self.policy.best(&candidates, work, work.runs).target {
            gpu @ Target::Gpu(_) => machine.device(gpu).unwrap_or(&machine.cpu),
            _ => &machine.cpu,
        })
    }

    pub(super) fn place(&self, trace: &Trace, fusion: Fusion, usage: Usage) -> Result<Placement<'_>> {
        let (machine, job) = (self.machine(), self.job(trace, fusion)?);
        let (is_now, is_plain) = (matches!(usage, Usage::Now), !job.has_state && !job.is_opaque);
        let is_small = || {
            self.policy == Policy::Fastest
                && job.tier.run() < machine.least_launch()
                && trace.inputs().all(|(node, _)| node.is_on_host())
        };
        if is_now && is_plain && (machine.known_gpus().is_some_and(<[Gpu]>::is_empty) || is_small()) {
            return self.on_cpu(&job, trace, fusion, None);
        }
        let (mut work, holder) = job.located(trace, usage);
        work.runs = self.runs.unwrap_or(if is_now { 1.0 } else { f64::INFINITY });
        let candidates =
            self.candidates(&work, if job.is_opaque { f64::INFINITY } else { job.tier.run() }, holder.as_ref())?;
        // The holder may be another handle to the same GPU, which then has the data.
        let device_of = |target| match &holder {
            Some(holder) if target == Target::Gpu(holder.kind()) => Ok(Cow::Owned(holder.clone())),
            _ => machine.device(target).map(Cow::Borrowed),
        };
        let state = trace.inputs().filter(|&(_, role)| role == Role::State).find_map(|(node, _)| node.home());
        let target = match &state {
            Some(home) if home.is_gpu() => Target::Gpu(home.kind()),
            Some(_) => Target::Threads,
            None if !is_plain && !work.needs_cpu && self.main().is_gpu() => Target::Gpu(self.main().kind()),
            None if !is_plain => Target::Threads,
            None => self.weigh(&job, &candidates, &mut work),
        };
        let choice = |target| {
            let estimates = || estimates(&candidates, &work);
            (!is_now).then(|| Box::new(Choice { target, runs: work.runs, estimates: estimates() }))
        };
        let load = |device: &Device| device.plans().get(trace, fusion, device.backend(), Some(&job.planned));
        if let Some(home) = state {
            return Ok(Placement { executable: load(&home)?, device: Cow::Owned(home), choice: choice(target) });
        }
        if let Target::Gpu(_) = target {
            match device_of(target).and_then(|device| Ok((load(&device)?, device))) {
                Ok((executable, device)) => {
                    job.has_run_on_gpu.store(true, Relaxed);
                    return Ok(Placement { device, executable, choice: choice(target) });
                }
                Err(error) => {
                    tracing::info!("{target} refuses a plan, so the CPU takes it: {error}");
                    job.is_refused.store(true, Relaxed);
                }
            }
        }
        self.on_cpu(&job, trace, fusion, choice(job.tier.target))
    }

    fn on_cpu(&self, job: &Job, trace: &Trace, fusion: Fusion, choice: Option<Box<Choice>>) -> Result<Placement<'_>> {
        let machine = self.machine();
        let executable = match job.on_tier.get() {
            Some(executable) => executable,
            None => {
                let tier = machine.device(job.tier.target)?;
                let executable = tier.plans().get(trace, fusion, tier.backend(), Some(&job.planned))?;
                job.on_tier.get_or_init(|| executable)
            }
        };
        Ok(Placement { device: Cow::Borrowed(&machine.cpu), executable: executable.clone(), choice })
    }

    fn job(&self, trace: &Trace, fusion: Fusion) -> Result<Arc<Job>> {
        let Shared { machine, jobs, .. } = &*self.shared;
        if let Some(job) = jobs.find(trace, fusion) {
            return Ok(job);
        }
        let planned = Planned::of(trace, fusion, Limits::NONE)?;
        let is_opaque = planned.plan.steps.iter().any(|step| match &step.work {
            Work::Matmul(matmul) => matmul.tiling != Tiling::default(),
            work => matches!(work, Work::Custom(_)),
        });
        let work = Workload::of_plan(&planned.plan);
        let tier = Policy::Fastest.best(&machine.priced(std::iter::empty())?, &work, f64::INFINITY);
        let job = Arc::new(Job {
            tier: if is_opaque { Estimate { target: Target::Threads, ..tier } } else { tier },
            has_state: trace.inputs().any(|(_, role)| role == Role::State),
            on_tier: OnceLock::new(),
            is_compiled: OnceLock::new(),
            has_run_on_gpu: false.into(),
            is_refused: false.into(),
            planned,
            work,
            is_opaque,
        });
        jobs.insert(trace, fusion, job.clone(), job.planned.nodes);
        Ok(job)
    }

    /// The CPU's tiers, and the GPUs once the CPU has spent as long as looking for them takes.
    fn candidates(&self, work: &Workload, on_cpu: f64, holder: Option<&Device>) -> Result<SmallVec<Priced, 4>> {
        let machine = self.machine();
        let is_worth_it = || {
            let at_stake = if on_cpu > LEAST_LAUNCH { (on_cpu - LEAST_LAUNCH) * work.runs.max(1.0) } else { 0.0 };
            holder.is_some() || !work.needs_cpu && self.pays(at_stake, machine.search_seconds())
        };
        let gpus = machine.known_gpus().or_else(|| is_worth_it().then(|| machine.gpus(holder))).unwrap_or_default();
        let now = |gpu: &Gpu| {
            let free = gpu.opened().filter(|_| work.footprint > LARGE_BYTES).and_then(Device::free_memory);
            free.map_or(gpu.candidate(), |free| Candidate { free_bytes: free as f64, ..gpu.candidate() })
        };
        machine.priced(gpus.iter().map(now))
    }

    /// The best target for the expected runs, or the best in the long run once its setup has been earned.
    fn weigh(&self, job: &Job, candidates: &[Priced], work: &mut Workload) -> Target {
        let machine = self.machine();
        let best = |work: &Workload, runs| self.policy.best(candidates, work, runs);
        let lasting = best(work, f64::INFINITY);
        if work.runs == f64::INFINITY || lasting.setup == 0.0 {
            return lasting.target;
        }
        let gpu = machine.known_gpus().unwrap_or_default().iter().find(|gpu| gpu.candidate().target == lasting.target);
        if let Some(gpu) = gpu.and_then(Gpu::opened).filter(|_| work.kernels > 0.0)
            && *job.is_compiled.get_or_init(|| gpu.backend().is_cached(&job.planned.plan).unwrap_or(false))
        {
            work.kernels = 0.0;
        }
        let (lasting, soon) = (best(work, f64::INFINITY), best(work, work.runs));
        let is_earned = || self.pays((soon.run() - lasting.run()).max(0.0) * work.runs, lasting.setup - soon.setup);
        if soon.target == lasting.target || is_earned() { lasting.target } else { soon.target }
    }

    /// Whether to pay for a setup now. If not, the time that this loses is remembered.
    fn pays(&self, loss: f64, setup: f64) -> bool {
        let mut regret = self.shared.regret.lock();
        let is_earned = *regret + loss >= setup;
        *regret = if is_earned { (*regret - setup).max(0.0) } else { *regret + loss };
        is_earned
    }
}

impl Node {
    fn is_on_host(&self) -> bool {
        !matches!(&*self.source.lock(), Source::Placed(copies) if copies.iter().any(|(device, _)| device.is_gpu()))
    }

    /// Counts a read, and says whether there were enough before it to expect more.
    fn is_read_again(&self) -> bool {
        self.reads.try_update(Relaxed, Relaxed, |reads| (reads < REUSED).then_some(reads + 1)).is_err()
    }
}

impl Job {
    /// Its work with the data where it is now, and the GPU that has some of that.
    fn located(&self, trace: &Trace, usage: Usage) -> (Workload, Option<Device>) {
        let (mut holder, [mut inputs, mut weights]) = (None::<Device>, [Bytes::default(); 2]);
        // Results are wanted on the side on which most of the inputs began.
        let mut lead_of_gpu = 0.0;
        for (node, role) in trace.inputs() {
            let mut holds = |device: &Device| device.is_gpu() && holder.get_or_insert_with(|| device.clone()) == device;
            let (is_new, [began_on_gpu, on_gpu, on_host]) = match (&*node.source.lock(), usage) {
                (Source::Placeholder, Usage::Replayed(home)) => {
                    let on_gpu = home(node).is_some_and(|device| holds(&device));
                    (true, [on_gpu, on_gpu, !on_gpu])
                }
                (source, _) => {
                    let copies = if let Source::Placed(copies) = source { &copies[..] } else { &[] };
                    let first = copies.iter().position(|(device, _)| holds(device));
                    let is_new = match usage {
                        Usage::Now => !node.is_read_again(),
                        Usage::Each => true,
                        Usage::Replayed(_) => false,
                    };
                    (is_new, [first == Some(0), first.is_some(), first.is_none() || copies.len() > 1])
                }
            };
            let (bytes, is_data) = (node.ty.bytes() as f64, role == Role::Data);
            let kind = if is_new && is_data { &mut inputs } else { &mut weights };
            kind.on_host += if on_gpu { 0.0 } else { bytes };
            kind.on_gpu += if on_host { 0.0 } else { bytes };
            if is_data && (is_new || !matches!(usage, Usage::Replayed(_))) {
                lead_of_gpu += if began_on_gpu { bytes } else { -bytes };
            }
        }
        let work = Workload {
            inputs,
            weights,
            gpu: holder.as_ref().map(Device::kind),
            results_on_gpu: lead_of_gpu > 0.0,
            kernels: if self.has_run_on_gpu.load(Relaxed) { 0.0 } else { self.work.kernels },
            needs_cpu: self.work.needs_cpu || self.is_refused.load(Relaxed),
            ..self.work
        };
        (work, holder)
    }
}
