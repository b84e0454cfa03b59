use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use tilewright_cpu::{Cpu, Isa, performance_cores};
use tilewright_cuda::Cuda;
use tilewright_gpu::Gpu;
use tilewright_graph::{Backend, Counters, DType, Error, Executable, Fusion, Result, Role, Type};
use tilewright_kernel::{Capabilities, Choices, DiskCache, Driver, Hardware, Simulator};
use tilewright_wgpu::{Adapter, Extra, Wgpu};

use crate::Tensor;
use crate::plans::Plans;
use crate::tensor::Source;
use crate::trace::Trace;

/// A device as users name it: `auto`, `cpu`, `cuda`, `cuda:1`, `wgpu`, `wgpu:1` or `sim`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceName {
    /// The first NVIDIA GPU if one is usable, else the first other GPU, else the CPU.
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
pub struct Device(Arc<Inner>);

struct Inner {
    name: String,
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
            (DeviceName::Auto, _) => {
                Device::first_gpu(DiskCache::from_env()).map_or_else(|| Device::open(DeviceName::Cpu, threads), Ok)
            }
            (DeviceName::Cpu, None) => Device::cpu(),
            _ => Device::open_with_cache(name, threads, DiskCache::from_env()),
        }
    }

    /// The same, but with this disk cache, or none, in place of [`DiskCache::from_env`]. The device is a new one.
    pub fn open_with_cache(name: DeviceName, threads: Option<usize>, disk: Option<DiskCache>) -> Result<Device> {
        match name {
            DeviceName::Auto => Device::first_gpu(disk.clone())
                .map_or_else(|| Device::open_with_cache(DeviceName::Cpu, threads, disk), Ok),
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
        }
    }

    /// An NVIDIA GPU through CUDA, or else any other that is not software.
    fn first_gpu(disk: Option<DiskCache>) -> Option<Device> {
        Device::open_with_cache(DeviceName::Cuda(0), None, disk.clone()).ok().or_else(|| {
            Device::wgpu_adapters().first().filter(|adapter| adapter.capabilities.hardware != Hardware::Software)?;
            Device::open_with_cache(DeviceName::Wgpu(0), None, disk).ok()
        })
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
        Device::new(name, description, Some(driver.capabilities()), Gpu::with_cache(driver, disk), choices)
    }

    fn new_cpu(threads: usize, isa: Isa, disk: Option<DiskCache>) -> Result<Device> {
        let description = format!("{threads} thread{}, {isa}", if threads == 1 { "" } else { "s" });
        let choices = Choices::new(format!("CPU, {description}"), disk);
        Ok(Device::new("cpu".into(), description, None, Cpu::new(threads, isa)?, choices))
    }

    fn new(
        name: String,
        description: String,
        capabilities: Option<Capabilities>,
        backend: impl Backend + 'static,
        choices: Choices,
    ) -> Device {
        Device(Arc::new(Inner {
            name,
            description,
            capabilities,
            backend: Box::new(backend),
            plans: Plans::new(),
            choices,
        }))
    }

    /// Its name, such as `cuda:0`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The hardware, in a few words.
    pub fn description(&self) -> &str {
        &self.0.description
    }

    /// What kind of GPU it is and what its kernels may assume, unless it is the CPU.
    pub fn capabilities(&self) -> Option<Capabilities> {
        self.0.capabilities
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
        Counters { memory_hits: kernels.memory_hits + self.0.plans.hits.total(), ..kernels }
    }

    /// The tuning choice that any process last set under this key for the same hardware and driver, if it is still kept.
    pub fn choice(&self, key: &str) -> Option<String> {
        self.0.choices.get(key)
    }

    /// Keeps a tuning choice, in memory and in the disk cache. The key names all that the choice depends on, other than
    /// the device.
    pub fn set_choice(&self, key: &str, choice: &str) {
        self.0.choices.set(key, choice);
    }

    /// How many plans it holds.
    pub fn plans_cached(&self) -> usize {
        self.0.plans.len()
    }

    /// Zeroed memory on this device that [`Tensor::paged_attention`] and [`Device::eval_into`] update in place.
    pub fn state(&self, dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Tensor> {
        let ty = Type::new(dtype, shape)?;
        let source = Source::placed(self, self.backend().zeros(ty.bytes())?);
        Ok(Tensor { role: Role::State, ..Tensor::leaf(ty, source) })
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    pub(crate) fn plans(&self) -> &Plans {
        &self.0.plans
    }

    pub(crate) fn executable(&self, trace: &Trace, fusion: Fusion) -> Result<Arc<dyn Executable>> {
        self.0.plans.get(trace, fusion, self.backend())
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.description())
    }
}
