//! Finds adapters, and decides what to use of each.

use std::fmt;
use std::str::FromStr;

use tilewright_graph::{ALIGNMENT, Error, Limits, Result};
use tilewright_kernel::{Capabilities, Hardware, SquareUnit};
use wgpu::{Backend, CooperativeScalarType as Scalar, DeviceType, Features};

/// No step needs more, and it keeps the bound on an allocation's size near what a GPU can hold.
const MAX_BINDINGS: u32 = 128;

/// Something beyond what every WebGPU device offers. Kernels have a form without each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    /// Shuffles between threads.
    Subgroups,
    /// The type f16.
    F16,
    /// Cooperative matrices, which need both of those.
    Matrix,
    /// More and larger buffers, threads and shared memory.
    Limits,
}

impl Extra {
    /// Every one.
    pub const ALL: [Extra; 4] = [Extra::Subgroups, Extra::F16, Extra::Matrix, Extra::Limits];

    /// Those that `TILEWRIGHT_WGPU_WITHOUT` lists, with commas between them.
    pub fn unwanted() -> Result<Vec<Extra>> {
        let list = std::env::var_os("TILEWRIGHT_WGPU_WITHOUT").unwrap_or_default();
        list.to_string_lossy().split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::parse).collect()
    }
}

impl FromStr for Extra {
    type Err = Error;

    fn from_str(name: &str) -> Result<Extra> {
        let unknown = || format!("TILEWRIGHT_WGPU_WITHOUT names `{name}`; use subgroups, f16, matrix or limits");
        let found = Extra::ALL.into_iter().find(|extra| format!("{extra:?}").eq_ignore_ascii_case(name));
        found.ok_or_else(|| Error::Invalid(unknown()))
    }
}

/// A GPU as one graphics interface shows it.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The product name.
    pub name: String,
    /// `Metal`, `Vulkan` or `Dx12`.
    pub interface: String,
    /// The driver and its version, where the interface tells them.
    pub driver: String,
    /// The maker's PCI number, such as 0x10de for NVIDIA.
    pub vendor: u32,
    /// What kernels may assume of it, and what kind of hardware it is.
    pub capabilities: Capabilities,
    pub(crate) features: Features,
    pub(crate) limits: wgpu::Limits,
}

/// Every adapter: discrete GPUs, then integrated ones, then software. `WGPU_BACKEND` can narrow the interfaces.
pub fn adapters() -> Vec<Adapter> {
    find(&[]).into_iter().map(|(adapter, _)| adapter).collect()
}

pub(crate) fn find(without: &[Extra]) -> Vec<(Adapter, wgpu::Adapter)> {
    let options = wgpu::InstanceDescriptor {
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let found = wgpu::Instance::new(options.with_env()).enumerate_adapters(wgpu::Backends::all());
    let computes = |raw: &wgpu::Adapter| wgpu::Limits::downlevel_defaults().check_limits(&raw.limits());
    let usable = pollster::block_on(found).into_iter().filter(computes);
    let mut adapters = Vec::from_iter(usable.map(|raw| (Adapter::new(&raw, without), raw)));
    // Windows shows a GPU twice, and only Vulkan has cooperative matrices there.
    adapters.sort_by_key(|(adapter, raw)| (adapter.capabilities.hardware, raw.get_info().backend == Backend::Dx12));
    adapters
}

impl Adapter {
    fn new(raw: &wgpu::Adapter, without: &[Extra]) -> Adapter {
        let (info, wants) = (raw.get_info(), |extra| !without.contains(&extra));
        let hardware = match info.device_type {
            DeviceType::Cpu => Hardware::Software,
            DeviceType::IntegratedGpu => Hardware::Integrated,
            _ => Hardware::Discrete,
        };
        let mut features = Features::empty();
        features.set(Features::SUBGROUP, wants(Extra::Subgroups));
        features.set(Features::SHADER_F16, wants(Extra::F16));
        features.set(Features::SHADER_F64, hardware == Hardware::Software);
        features &= raw.features();

        // Metal gives no sizes, but Apple's own GPUs all have 32. Shuffles within the least size suit any larger one.
        let is_apple = info.backend == Backend::Metal && info.name.starts_with("Apple M");
        let [least, most] = if is_apple { [32; 2] } else { [info.subgroup_min_size, info.subgroup_max_size] };
        let can_multiply =
            wants(Extra::Matrix) && least == most && features.contains(Features::SUBGROUP | Features::SHADER_F16);
        let squares = square_unit(raw).filter(|_| can_multiply);
        features.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, squares.is_some());

        let limits = if wants(Extra::Limits) {
            raw.limits()
        } else {
            wgpu::Limits::default().or_worse_values_from(&raw.limits())
        };
        let binding_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 31) as usize;
        let buffers = limits.max_buffers_and_acceleration_structures_per_shader_stage - 1;
        let capabilities = Capabilities {
            subgroup: if features.contains(Features::SUBGROUP) { least.clamp(1, 64) } else { 1 },
            max_threads: 1
                << limits
                    .max_compute_invocations_per_workgroup
                    .min(limits.max_compute_workgroup_size_x)
                    .min(1024)
                    .ilog2(),
            processors: crate::processors::count(raw, hardware),
            shared_bytes: limits.max_compute_workgroup_storage_size,
            // Squares of 8 run on the plain arithmetic units, and those of 16 on units of their own.
            matrix_rate: squares.map_or(0, |unit| if unit.side == 8 { 128 } else { 768 }),
            squares,
            limits: Limits {
                bindings: limits.max_storage_buffers_per_shader_stage.min(buffers).min(MAX_BINDINGS) as usize,
                binding_bytes: binding_bytes / ALIGNMENT * ALIGNMENT,
            },
            hardware,
            ..Capabilities::PORTABLE
        };
        let driver = format!("{} {}", info.driver, info.driver_info).trim().to_owned();
        let interface = format!("{:?}", info.backend);
        Adapter { name: info.name, interface, driver, vendor: info.vendor, capabilities, features, limits }
    }
}

/// The largest squares of f16 with sums of f32.
fn square_unit(raw: &wgpu::Adapter) -> Option<SquareUnit> {
    let offers = raw.cooperative_matrix_properties();
    let has = |side, operands| {
        let mut sized = offers.iter().filter(|it| [it.m_size, it.n_size, it.k_size] == [side; 3]);
        sized.any(|it| (it.ab_type, it.cr_type) == (operands, Scalar::F32))
    };
    let side = [16, 8].into_iter().find(|&side| has(side, Scalar::F16))?;
    let is_offered = raw.features().contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
    is_offered.then(|| SquareUnit { side, has_f32: has(side, Scalar::F32) })
}

/// The hardware and the extras in use, in one line.
impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Capabilities { hardware, subgroup, squares, .. } = self.capabilities;
        write!(f, "{}, {}, {}", self.name, self.interface, format!("{hardware:?}").to_lowercase())?;
        let extras = [
            self.features.contains(Features::SHADER_F16).then(|| "f16".to_owned()),
            (subgroup > 1).then(|| format!("subgroups of {subgroup}")),
            squares.map(|unit| format!("{0}x{0} matrices", unit.side)),
        ];
        extras.into_iter().flatten().try_for_each(|extra| write!(f, ", {extra}"))
    }
}
