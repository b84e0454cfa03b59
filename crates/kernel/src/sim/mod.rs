//! A driver that runs kernel IR on the CPU and reports what a GPU would let pass: accesses out of bounds or out of
//! alignment, reads of unwritten memory, races, divergent barriers, and work done before the wait that needed it.

mod block;
mod control;
mod cooperative;
mod matrix;
mod memory;

use std::hash::BuildHasher;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tilewright_graph::{Error, Result};

use self::block::Machine;
use self::memory::Cells;
use crate::{Binding, Capabilities, Driver, Kernel, Launch, Residence};

/// The simulated device.
pub struct Simulator {
    capabilities: Capabilities,
    identity: String,
}

impl Simulator {
    /// A device with these capabilities.
    pub fn new(capabilities: Capabilities) -> Self {
        Simulator { capabilities, identity: format!("simulator {:08x}", FxBuildHasher.hash_one(capabilities) as u32) }
    }
}

/// The IR is what runs, so its hash stands in for machine code.
fn machine_code(kernel: &Kernel) -> Vec<u8> {
    FxBuildHasher.hash_one(kernel).to_le_bytes().into()
}

impl Driver for Simulator {
    type Memory = Mutex<Cells>;
    type Module = Arc<Kernel>;
    type Recording = Vec<Launch<Self>>;

    fn identity(&self) -> &str {
        &self.identity
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn allocate(&self, bytes: usize, _: Residence) -> Result<Self::Memory> {
        Cells::new(bytes).map(Mutex::new).ok_or(Error::OutOfMemory {
            device: "sim".into(),
            requested: bytes,
            free: None,
        })
    }

    fn clear(&self, memory: &Self::Memory) -> Result<()> {
        memory.lock().clear();
        Ok(())
    }

    fn write(&self, memory: &Self::Memory, offset: usize, bytes: &[u8]) -> Result<()> {
        memory.lock().write(offset, bytes);
        Ok(())
    }

    fn read(&self, memory: &Self::Memory, bytes: &mut [u8]) -> Result<()> {
        let cells = memory.lock();
        let written =
            cells.read(0, bytes.len()).ok_or(Error::Device("simulator: the host read unwritten memory".into()))?;
        bytes.copy_from_slice(written);
        Ok(())
    }

    fn source(&self, kernel: &Kernel) -> String {
        format!("{kernel:?}")
    }

    fn compile(&self, kernel: &Arc<Kernel>) -> Result<(Self::Module, Option<Vec<u8>>)> {
        kernel.verify()?;
        let Capabilities { subgroup, max_threads, .. } = self.capabilities;
        let shared_bytes = kernel.shared_bytes();
        let fits = kernel.threads <= max_threads && shared_bytes <= self.capabilities.shared_bytes;
        if !fits || !kernel.threads.is_multiple_of(subgroup) {
            let (name, threads) = (kernel.name, kernel.threads);
            return Err(Error::Device(format!(
                "simulator: {name} cannot have {threads} threads and share {shared_bytes} bytes"
            )));
        }
        Ok((kernel.clone(), Some(machine_code(kernel))))
    }

    fn load(&self, kernel: &Arc<Kernel>, code: &[u8]) -> Result<Self::Module> {
        let stale = || Error::Device(format!("simulator: this is not the code of {}", kernel.name));
        (code == machine_code(kernel)).then(|| kernel.clone()).ok_or_else(stale)
    }

    fn launch(&self, launches: &[Launch<Self>]) -> Result<()> {
        // What launches that may still be running write.
        let mut in_flight: Vec<&Binding<Self>> = Vec::new();
        for launch in launches {
            if !launch.overlap {
                in_flight.clear();
            }
            let bindings = self.capabilities.limits.bindings_for(launch.buffers.iter().map(|buffer| buffer.bytes));
            self.capabilities.check_bindings(launch.module.name, bindings)?;
            let mut machine = Machine::new(launch, self.capabilities.subgroup, &in_flight);
            for block in 0..launch.blocks {
                let located =
                    |fault| Error::Device(format!("simulator: {}, block {block}: {fault}", launch.module.name));
                machine.run(block).map_err(located)?;
            }
            let buffers = launch.buffers.iter().zip(&launch.module.buffers);
            in_flight.extend(buffers.filter(|(_, (_, usage))| usage.written).map(|(binding, _)| binding));
        }
        Ok(())
    }

    fn record(&self, launches: Vec<Launch<Self>>) -> Result<Self::Recording> {
        Ok(launches)
    }

    fn replay(&self, recording: &Self::Recording) -> Result<()> {
        self.launch(recording)
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}
