//! The CUDA driver, loaded at run time. Nothing of the CUDA toolkit is needed, to build or to run.
#![allow(unsafe_code)]

mod compiler;
mod context;
mod launch;
mod memory;
mod submit;

use std::sync::Arc;

use tilewright_graph::{Lent, Result};
use tilewright_kernel::{Binding, Capabilities, DiskCache, Driver, Kernel, KernelCache, Launch, Residence, ptx};

use self::context::Context;
pub use self::context::{Properties, device_count};
use self::launch::{Module, Recording};
use self::memory::{Memory, Pool};
use self::submit::Submitter;

/// One NVIDIA GPU. All its work runs on one stream.
pub struct Cuda {
    context: Arc<Context>,
    identity: String,
    capabilities: Capabilities,
    pool: Arc<Pool>,
    submitter: Submitter,
}

impl Cuda {
    /// Opens the GPU with this index, or says what is missing. `disk` keeps the one kernel that is the driver's own.
    pub fn open(index: usize, disk: Option<DiskCache>) -> Result<Cuda> {
        let context = Arc::new(Context::open(index)?);
        let Properties { name, sm, processors, cuda, .. } = &context.properties;
        let release =
            std::fs::read_to_string("/sys/module/nvidia/version").map(|text| format!(", driver {}", text.trim()));
        let identity =
            format!("{name}, sm_{sm}, CUDA {}.{}{}", cuda / 1000, cuda % 1000 / 10, release.unwrap_or_default());
        let (capabilities, pool) = (Capabilities::cuda(*sm, *processors), Arc::new(Pool::new(context.clone())));
        let cuda = Cuda { submitter: Submitter::new(context.clone()), context, identity, capabilities, pool };
        let counter = KernelCache::new(disk).get(&cuda, &Arc::new(submit::counting_kernel(capabilities)?))?;
        cuda.submitter.count_with(counter, &cuda.pool, capabilities).map(|()| cuda)
    }

    /// What the driver says of it.
    pub fn properties(&self) -> &Properties {
        &self.context.properties
    }
}

impl Driver for Cuda {
    type Memory = Memory;
    type Module = Module;
    type Recording = Recording;

    fn identity(&self) -> &str {
        &self.identity
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn allocate(&self, bytes: usize, residence: Residence) -> Result<Memory> {
        self.pool.allocate(bytes, residence)
    }

    fn borrow(&self, memory: Lent) -> Result<Memory> {
        self.pool.borrow(memory)
    }

    fn lend(&self, buffer: &Binding<Self>) -> Result<Lent> {
        self.wait().map(|()| buffer.memory.lend(buffer.offset, buffer.bytes))
    }

    fn clear(&self, memory: &Memory) -> Result<()> {
        memory.clear()
    }

    fn write(&self, memory: &Memory, offset: usize, bytes: &[u8]) -> Result<()> {
        memory.write(offset, bytes)
    }

    fn read(&self, memory: &Memory, bytes: &mut [u8]) -> Result<()> {
        memory.read(bytes)
    }

    fn source(&self, kernel: &Kernel) -> String {
        let sm = self.context.properties.sm;
        let source = ptx::emit(kernel, sm);
        compiler::option(&source, sm) + "\n" + &source
    }

    fn compile(&self, kernel: &Arc<Kernel>) -> Result<(Module, Option<Vec<u8>>)> {
        let Properties { sm, cuda, .. } = self.context.properties;
        let source = ptx::emit(kernel, sm) + "\0";
        let cubin = compiler::assemble(&source, sm, cuda);
        match cubin.as_ref().map(|cubin| self.load(kernel, cubin)) {
            Some(Ok(module)) => Ok((module, cubin)),
            _ => Ok((self.load(kernel, source.as_bytes())?, None)),
        }
    }

    fn load(&self, kernel: &Arc<Kernel>, code: &[u8]) -> Result<Module> {
        Module::load(&self.context, kernel, code)
    }

    fn launch(&self, launches: &[Launch<Self>]) -> Result<()> {
        self.submitter.launch(launches)
    }

    fn record(&self, launches: Vec<Launch<Self>>) -> Result<Recording> {
        Recording::capture(&self.context, launches)
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        self.submitter.replay(recording)
    }

    fn free_memory(&self) -> Option<usize> {
        self.pool.free_bytes()
    }

    fn wait(&self) -> Result<()> {
        self.submitter.wait()
    }
}
