use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tilewright_cpu::{Cpu, Isa, performance_cores};
use tilewright_cuda::Cuda;
use tilewright_gpu::Gpu;
use tilewright_graph::{Backend, Counters, DType, Error, Executable, Fusion, Result, Role, Type};
use tilewright_kernel::{Capabilities, Choices, DiskCache, Driver, Hardware, Simulator};
use tilewright_wgpu::{Adapter, Extra, Wgpu};

use crate::Tensor;
use crate::plans::Plans;
use crate::select::Auto;
use crate::tensor::Source;
use crate::trace::Trace;

/// A device as users name it: `auto`, `cpu`, `cuda`, `cuda:1`, `wgpu`, `wgpu:1` or `sim`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceName {
    /// Wherever each plan is predicted to be fastest; see [`select`](crate::select).
    #[default]
    Auto,
    /// This machine's cores.
    Cpu,
    /// The NVIDIA GPU with this index.
    Cuda(usize),
    /// The GPU with this index in [`Device::wgpu_adapters`], through Metal, Vulkan or DX12.
    Wgpu(usize),
    /// GPU kernels run and checked on the CPU, slowly.
    Sim,
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.split_once(':').map_or((name, None), |(kind, index)| (kind, Some(index.parse()))) {
            ("auto", None) => Ok(DeviceName::Auto),
            ("cpu", None) => Ok(DeviceName::Cpu),
            ("sim", None) => Ok(DeviceName::Sim),
            ("cuda", index @ (None | Some(Ok(_)))) => Ok(DeviceName::Cuda(index.map_or(0, Result::unwrap_or_default))),
            ("wgpu", index @ (None | Some(Ok(_)))) => Ok(DeviceName::Wgpu(index.map_or(0, Result::unwrap_or_default))),
            _ => Err(Error::Invalid(format!("`{name}` is not a device; use auto, cpu, cuda[:N], wgpu[:N] or sim"))),
        }
    }
}

/// Somewhere to compute, with its cache of plans. Clones are the same device.
#[derive(Clone)]
pub struct Device(Handle);

#[derive(Clone)]
enum Handle {
    Named(Arc<Inner>),
    Auto(Arc<Auto>),
}

struct Inner {
    name: String,
    kind: DeviceName,
    /// The CPU's threads; 0 for a GPU.
    threads: usize,
    /// The time that opening it by name took.
    start: OnceLock<Duration>,
    description: String,
    capabilities: Option<Capabilities>,
    backend: Box<dyn Backend>,
    plans: Plans,
    choices: Choices,
}

impl Device {
    /// Opens a device. One that is named is used or refused, never swapped. `threads` is for the CPU; the default is
    /// the performance cores that the process may use.
    pub fn open(name: DeviceName, threads: Option<usize>) -> Result<Device> {
        match (name, threads) {
            (DeviceName::Auto, _) => Auto::open(Device::open(DeviceName::Cpu, threads)?, DiskCache::from_env(), None),
            (DeviceName::Cpu, None) => Device::cpu(),
            _ => Device::open_with_cache(name, threads, DiskCache::from_env()),
        }
    }

    /// The same, but with this disk cache, or none, in place of [`DiskCache::from_env`]. The device is a new one.
    pub fn open_with_cache(name: DeviceName, threads: Option<usize>, disk: Option<DiskCache>) -> Result<Device> {
        let start = Instant::now();
        let device = match name {
            DeviceName::Auto => {
                return Auto::open(Device::open_with_cache(DeviceName::Cpu, threads, disk.clone())?, disk, None);
            }
            DeviceName::Cpu => Device::new_cpu(threads.unwrap_or_else(performance_cores), Isa::chosen()?, disk),
            DeviceName::Cuda(index) => {
                let driver = Cuda::open(index, disk.clone())?;
                let p = driver.properties();
                let description =
                    format!("{}, sm_{}, {} multiprocessors, {} MiB", p.name, p.sm, p.processors, p.memory >> 20);
                Ok(Device::new_gpu(format!("cuda:{index}"), description, driver, disk))
            }
            DeviceName::Wgpu(index) => Device::new_wgpu(index, &Extra::unwanted()?, disk),
            DeviceName::Sim => Ok(Device::new_simulator(Capabilities::cuda(90, 4), disk)),
        };
        device.inspect(|device| _ = device.inner().start.set(start.elapsed()))
    }

    /// The process's shared CPU device, on all performance cores.
    pub fn cpu() -> Result<Device> {
        static CPU: OnceLock<Result<Device>> = OnceLock::new();
        CPU.get_or_init(|| Device::cpu_with(performance_cores(), Isa::chosen()?)).clone()
    }

    /// A CPU device with its own pool of threads.
    pub fn cpu_with(threads: usize, isa: Isa) -> Result<Device> {
        Device::new_cpu(threads, isa, DiskCache::from_env())
    }

    /// The NVIDIA GPU with this index.
    pub fn cuda(index: usize) -> Result<Device> {
        Device::open_with_cache(DeviceName::Cuda(index), None, DiskCache::from_env())
    }

    /// The number of NVIDIA GPUs, or why the driver cannot be used.
    pub fn cuda_count() -> Result<usize> {
        tilewright_cuda::device_count()
    }

    /// The GPU with this index in [`Device::wgpu_adapters`].
    pub fn wgpu(index: usize) -> Result<Device> {
        Device::open_with_cache(DeviceName::Wgpu(index), None, DiskCache::from_env())
    }

    /// The same, as if it lacked these extras.
    pub fn wgpu_without(index: usize, extras: &[Extra]) -> Result<Device> {
        Device::new_wgpu(index, extras, DiskCache::from_env())
    }

    /// What Metal, Vulkan and DX12 offer: discrete GPUs, then integrated ones, then software. None is opened.
    pub fn wgpu_adapters() -> Vec<Adapter> {
        tilewright_wgpu::adapters()
    }

    fn new_wgpu(index: usize, without: &[Extra], disk: Option<DiskCache>) -> Result<Device> {
        let driver = Wgpu::open(index, without)?;
        Ok(Device::new_gpu(format!("wgpu:{index}"), driver.adapter().to_string(), driver, disk))
    }

    /// A simulated GPU, which reports faults in kernels as errors. It has no disk cache.
    pub fn simulator(capabilities: Capabilities) -> Device {
        Device::new_simulator(capabilities, None)
    }

    fn new_simulator(capabilities: Capabilities, disk: Option<DiskCache>) -> Device {
        let description = format!("subgroups of {}", capabilities.subgroup);
        Device::new_gpu("sim".into(), description, Simulator::new(capabilities), disk)
    }

    fn new_gpu(name: String, description: String, driver: impl Driver, disk: Option<DiskCache>) -> Device {
        let choices = Choices::new(driver.identity().into(), disk.clone());
        Device::new(name, description, (0, Some(driver.capabilities())), Gpu::with_cache(driver, disk), choices)
    }

    pub(crate) fn new_cpu(threads: usize, isa: Isa, disk: Option<DiskCache>) -> Result<Device> {
        let description = format!("{threads} thread{}, {isa}", if threads == 1 { "" } else { "s" });
        let choices = Choices::new(format!("CPU, {description}"), disk);
        Ok(Device::new("cpu".into(), description, (threads, None), Cpu::new(threads, isa)?, choices))
    }

    fn new(
        name: String,
        description: String,
        (threads, capabilities): (usize, Option<Capabilities>),
        backend: impl Backend + 'static,
        choices: Choices,
    ) -> Device {
        let (kind, backend, plans) = (name.parse().unwrap_or_default(), Box::new(backend), Plans::new());
        Device(Handle::Named(Arc::new(Inner {
            name,
            kind,
            threads,
            start: OnceLock::new(),
            description,
            capabilities,
            backend,
            plans,
            choices,
        })))
    }

    pub(crate) fn from_auto(auto: Auto) -> Device {
        Device(Handle::Auto(Arc::new(auto)))
    }

    #[inline]
    pub(crate) fn auto(&self) -> Option<&Auto> {
        if let Handle::Auto(auto) = &self.0 { Some(auto) } else { None }
    }

    #[inline]
    fn inner(&self) -> &Inner {
        if let Handle::Named(inner) = &self.0 { inner } else { self.concrete().inner() }
    }

    /// The name that opens it.
    #[inline]
    pub fn kind(&self) -> DeviceName {
        if self.auto().is_some() { DeviceName::Auto } else { self.inner().kind }
    }

    /// Whether it is a GPU, real or simulated, and so neither the CPU nor `auto`.
    #[inline]
    pub fn is_gpu(&self) -> bool {
        !matches!(self.kind(), DeviceName::Cpu | DeviceName::Auto)
    }

    /// Whether it is a GPU that the CPU does not imitate.
    pub fn is_real_gpu(&self) -> bool {
        let is_hardware = || self.capabilities().is_some_and(|gpu| gpu.hardware != Hardware::Software);
        self.is_gpu() && self.kind() != DeviceName::Sim && is_hardware()
    }

    pub(crate) fn threads(&self) -> usize {
        self.inner().threads
    }

    pub(crate) fn start_seconds(&self) -> f64 {
        self.inner().start.get().map_or(0.0, Duration::as_secs_f64)
    }

    /// Its name, such as `cuda:0`.
    pub fn name(&self) -> &str {
        if self.auto().is_some() { "auto" } else { &self.inner().name }
    }

    /// The hardware, in a few words.
    pub fn description(&self) -> &str {
        if self.auto().is_some() { "chosen for each plan" } else { &self.inner().description }
    }

    /// What kind of GPU it is and what its kernels may assume, unless it is the CPU.
    pub fn capabilities(&self) -> Option<Capabilities> {
        self.inner().capabilities
    }

    /// The bytes of memory that it has left, if it can tell.
    pub fn free_memory(&self) -> Option<usize> {
        self.backend().free_memory()
    }

    /// How many kernels it has compiled. Those that came from the disk cache do not count.
    pub fn kernels_compiled(&self) -> usize {
        self.backend().counters().compiles
    }

    /// How it has come by its kernels since it was opened.
    pub fn counters(&self) -> Counters {
        let kernels = self.backend().counters();
        Counters { memory_hits: kernels.memory_hits + self.plans().hits.total(), ..kernels }
    }

    /// The tuning choice that any process last set under this key for the same hardware and driver, if it is still kept.
    pub fn choice(&self, key: &str) -> Option<String> {
        self.inner().choices.get(key)
    }

    /// Keeps a tuning choice, in memory and in the disk cache. The key names all that the choice depends on, other than
    /// the device.
    pub fn set_choice(&self, key: &str, choice: &str) {
        self.inner().choices.set(key, choice);
    }

    /// How many plans it holds.
    pub fn plans_cached(&self) -> usize {
        self.plans().len()
    }

    /// Zeroed memory on this device that [`Tensor::paged_attention`] and [`Device::eval_into`] update in place.
    pub fn state(&self, dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Tensor> {
        let ty = Type::new(dtype, shape.into())?;
        let source = Source::placed(self.concrete(), self.backend().zeros(ty.bytes())?);
        Ok(Tensor { role: Role::State, ..Tensor::leaf(ty, source) })
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.inner().backend
    }

    pub(crate) fn plans(&self) -> &Plans {
        &self.inner().plans
    }

    pub(crate) fn executable(&self, trace: &Trace, fusion: Fusion) -> Result<Arc<dyn Executable>> {
        self.plans().get(trace, fusion, self.backend(), None)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Device) -> bool {
        match (&self.0, &other.0) {
            (Handle::Named(this), Handle::Named(other)) => Arc::ptr_eq(this, other),
            (Handle::Auto(this), Handle::Auto(other)) => Arc::ptr_eq(this, other),
            _ => false,
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.description())
    }
}
