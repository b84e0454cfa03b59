//! The CUDA driver, loaded at run time. Nothing of the CUDA toolkit is needed, to build or to run.
#![allow(unsafe_code)]

mod context;
mod launch;
mod memory;
mod submit;

use std::sync::Arc;

use tilewright_graph::Result;
use tilewright_kernel::{Capabilities, Driver, Kernel, Launch, Residence};

use self::context::Context;
pub use self::context::{Properties, device_count};
use self::launch::{Module, Recording};
use self::memory::{Memory, Pool};
use self::submit::Submitter;

/// One NVIDIA GPU. All its work runs on one stream.
pub struct Cuda {
    context: Arc<Context>,
    capabilities: Capabilities,
    pool: Arc<Pool>,
    submitter: Submitter,
}

impl Cuda {
    /// Opens the GPU with this index, or says what is missing.
    pub fn open(index: usize) -> Result<Cuda> {
        let context = Arc::new(Context::open(index)?);
        let (capabilities, pool) = (
            Capabilities::cuda(context.properties.sm, context.properties.processors),
            Arc::new(Pool::new(context.clone())),
        );
        Ok(Cuda { submitter: Submitter::new(context.clone(), pool.clone(), capabilities), context, capabilities, pool })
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

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn allocate(&self, bytes: usize, residence: Residence) -> Result<Memory> {
        self.pool.allocate(bytes, residence)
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

    fn compile(&self, kernel: &Arc<Kernel>) -> Result<Module> {
        Module::compile(&self.context, kernel)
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

    fn wait(&self) -> Result<()> {
        self.submitter.wait()
    }
}
