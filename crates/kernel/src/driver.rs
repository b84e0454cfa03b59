use std::sync::Arc;
use std::time::{Duration, Instant};

use tilewright_graph::Lent;
use tilewright_graph::{ALIGNMENT, Limits, Result, ensure};

use crate::Kernel;

/// What kernels may assume of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Capabilities {
    /// Runs of this many threads, a power of two, can shuffle. 1 means no shuffles.
    pub subgroup: u32,
    /// The most threads in a block.
    pub max_threads: u32,
    /// The number of multiprocessors, for sizing grids.
    pub processors: u32,
    /// Whether a launch can start before the one before it has ended.
    pub overlap: bool,
    /// The most shared memory for one block.
    pub shared_bytes: u32,
    /// Its tensor cores.
    pub matrix: MatrixUnit,
    /// About how many multiply-adds they do in a cycle of one multiprocessor, with f32 sums.
    pub matrix_rate: u32,
    /// Its matrix instructions through Metal or Vulkan. They need subgroups of exactly `subgroup` threads.
    pub squares: Option<SquareUnit>,
    /// How much one launch can reach.
    pub limits: Limits,
    /// What kind of device it is.
    pub hardware: Hardware,
}

/// What runs a device's kernels, from the most preferred to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Hardware {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// The host's cores, posing as a GPU.
    Software,
}

/// Which [`crate::ir::Cooperative`] products a device has. All have f32 sums, and operands of f16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SquareUnit {
    /// The rows, columns and depth of one: 8 or 16.
    pub side: u32,
    /// Whether operands may be f32 too.
    pub has_f32: bool,
}

/// The matrix instructions that a device has. Each level has those before it, and needs subgroups of 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum MatrixUnit {
    /// None.
    Absent,
    /// A warp's products of f16.
    WarpF16,
    /// And of bf16.
    Warp,
    /// A warpgroup's products, and the copy engine.
    Warpgroup,
}

impl Capabilities {
    /// What every WebGPU device offers.
    pub const PORTABLE: Capabilities = Capabilities {
        subgroup: 1,
        max_threads: 256,
        processors: 16,
        overlap: false,
        shared_bytes: 16 << 10,
        matrix: MatrixUnit::Absent,
        matrix_rate: 0,
        squares: None,
        limits: Limits::PORTABLE,
        hardware: Hardware::Discrete,
    };

    /// An NVIDIA GPU, with its compute capability as in `sm_90`.
    pub const fn cuda(sm: u32, processors: u32) -> Self {
        let (shared_kib, matrix, matrix_rate) = match sm {
            ..80 => (64, MatrixUnit::WarpF16, 256),
            80 => (163, MatrixUnit::Warp, 1024),
            90 => (227, MatrixUnit::Warpgroup, 2048),
            _ => (99, MatrixUnit::Warp, 256),
        };
        Capabilities {
            subgroup: 32,
            max_threads: 1024,
            processors,
            overlap: sm >= 90,
            shared_bytes: shared_kib << 10,
            matrix,
            matrix_rate,
            squares: None,
            limits: Limits::NONE,
            hardware: Hardware::Discrete,
        }
    }

    /// Refuses a launch that needs more bindings than the device has.
    pub fn check_bindings(&self, kernel: &str, needed: usize) -> Result<()> {
        let Limits { bindings, binding_bytes } = self.limits;
        ensure!(
            needed <= bindings,
            "the kernel `{kernel}` needs {needed} buffers of up to {} MiB, and this GPU gives a kernel {bindings}",
            binding_bytes >> 20
        );
        Ok(())
    }
}

/// Rounds an allocation's size up, by at most 1/32, so that near sizes can reuse each other's memory.
pub fn size_class(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of((1 << bytes.max(1).ilog2() >> 5).max(ALIGNMENT))
}

/// Where memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Residence {
    /// On the device. Reads and writes are ordered with launches.
    Device,
    /// On the host, within reach of kernels. Reads and writes are immediate: the caller waits for launches first.
    Host,
}

/// The part of an allocation that a kernel sees as one buffer.
pub struct Binding<D: Driver> {
    /// The allocation.
    pub memory: Arc<D::Memory>,
    /// The first byte, a multiple of [`tilewright_graph::ALIGNMENT`].
    pub offset: usize,
    /// The size.
    pub bytes: usize,
}

impl<D: Driver> Clone for Binding<D> {
    fn clone(&self) -> Self {
        Binding { memory: self.memory.clone(), ..*self }
    }
}

/// One run of a kernel.
pub struct Launch<D: Driver> {
    /// The compiled kernel.
    pub module: Arc<D::Module>,
    /// The number of blocks.
    pub blocks: u32,
    /// Its buffers.
    pub buffers: Vec<Binding<D>>,
    /// Its scalars, as words.
    pub arguments: Vec<u32>,
    /// Whether it may start, as far as its wait, while earlier launches of its list still run.
    pub overlap: bool,
}

impl<D: Driver> Clone for Launch<D> {
    fn clone(&self) -> Self {
        Launch {
            module: self.module.clone(),
            buffers: self.buffers.clone(),
            arguments: self.arguments.clone(),
            ..*self
        }
    }
}

/// Memory, compilation and launches on one device. Work runs in the order in which it is started.
pub trait Driver: Sized + Send + Sync + 'static {
    /// An allocation, freed when dropped.
    type Memory: Send + Sync;
    /// A compiled kernel.
    type Module: Send + Sync;
    /// Launches in the form that is fastest to start again.
    type Recording: Send;

    /// The hardware and the driver's version, in one line. With a source, it decides the machine code.
    fn identity(&self) -> &str;
    /// What kernels may assume.
    fn capabilities(&self) -> Capabilities;
    /// Memory with unspecified contents.
    fn allocate(&self, bytes: usize, residence: Residence) -> Result<Self::Memory>;
    /// See [`tilewright_graph::Backend::borrow`].
    fn borrow(&self, _memory: Lent) -> Result<Self::Memory> {
        Lent::refusal()
    }
    /// See [`tilewright_graph::Backend::lend`].
    fn lend(&self, _buffer: &Binding<Self>) -> Result<Lent> {
        Lent::refusal()
    }
    /// Sets a whole device allocation to zero.
    fn clear(&self, memory: &Self::Memory) -> Result<()>;
    /// Copies bytes in, starting at `offset`.
    fn write(&self, memory: &Self::Memory, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Copies bytes out, from the start.
    fn read(&self, memory: &Self::Memory, bytes: &mut [u8]) -> Result<()>;
    /// The final code that the compiler gets for a kernel, with its options.
    fn source(&self, kernel: &Kernel) -> String;
    /// Compiles a kernel. Its machine code comes too, if the driver hands that out.
    fn compile(&self, kernel: &Arc<Kernel>) -> Result<(Self::Module, Option<Vec<u8>>)>;
    /// Loads machine code that a driver with this identity compiled from this kernel's source.
    fn load(&self, kernel: &Arc<Kernel>, code: &[u8]) -> Result<Self::Module>;
    /// Starts launches.
    fn launch(&self, launches: &[Launch<Self>]) -> Result<()>;
    /// Prepares launches without starting them.
    fn record(&self, launches: Vec<Launch<Self>>) -> Result<Self::Recording>;
    /// Starts recorded launches.
    fn replay(&self, recording: &Self::Recording) -> Result<()>;
    /// The time that the device takes for `times` replays' worth of these launches, back to back.
    fn time(&self, launches: Vec<Launch<Self>>, times: usize) -> Result<Duration> {
        let recording = self.record(std::iter::repeat_n(launches, times).flatten().collect())?;
        let mut samples = [Duration::ZERO; 7];
        for sample in &mut samples {
            let start = Instant::now();
            self.replay(&recording).and_then(|()| self.wait())?;
            *sample = start.elapsed();
        }
        samples.sort();
        Ok(samples[samples.len() / 2])
    }
    /// The bytes that can still be allocated, if that is known.
    fn free_memory(&self) -> Option<usize> {
        None
    }
    /// Waits for everything started so far.
    fn wait(&self) -> Result<()>;
}
