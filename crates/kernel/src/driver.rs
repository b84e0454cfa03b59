use std::sync::Arc;

use tilewright_graph::Result;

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
}

impl Capabilities {
    /// What every WebGPU device offers.
    pub const PORTABLE: Capabilities = Capabilities { subgroup: 1, max_threads: 256, processors: 16, overlap: false };

    /// An NVIDIA GPU, with its compute capability as in `sm_90`.
    pub fn cuda(sm: u32, processors: u32) -> Self {
        Capabilities { subgroup: 32, max_threads: 1024, processors, overlap: sm >= 90 }
    }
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

/// Memory, compilation and launches on one device. Work runs in the order in which it is started.
pub trait Driver: Sized + Send + Sync + 'static {
    /// An allocation, freed when dropped.
    type Memory: Send + Sync;
    /// A compiled kernel.
    type Module: Send + Sync;
    /// Launches in the form that is fastest to start again.
    type Recording: Send;

    /// What kernels may assume.
    fn capabilities(&self) -> Capabilities;
    /// Memory with unspecified contents.
    fn allocate(&self, bytes: usize, residence: Residence) -> Result<Self::Memory>;
    /// Sets a whole device allocation to zero.
    fn clear(&self, memory: &Self::Memory) -> Result<()>;
    /// Copies bytes in, starting at `offset`.
    fn write(&self, memory: &Self::Memory, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Copies bytes out, from the start.
    fn read(&self, memory: &Self::Memory, bytes: &mut [u8]) -> Result<()>;
    /// Compiles a kernel.
    fn compile(&self, kernel: &Arc<Kernel>) -> Result<Self::Module>;
    /// Starts launches.
    fn launch(&self, launches: &[Launch<Self>]) -> Result<()>;
    /// Prepares launches without starting them.
    fn record(&self, launches: Vec<Launch<Self>>) -> Result<Self::Recording>;
    /// Starts recorded launches.
    fn replay(&self, recording: &Self::Recording) -> Result<()>;
    /// Waits for everything started so far.
    fn wait(&self) -> Result<()>;
}
