//! The driver for Metal, Vulkan and DX12, through `wgpu`.

mod adapter;
mod context;
mod launch;
mod memory;
mod pipeline;
mod processors;

use std::sync::Arc;

use tilewright_graph::Result;
use tilewright_kernel::{Capabilities, Driver, Kernel, Launch, Residence};

pub use self::adapter::{Adapter, Extra, adapters};
use self::context::Context;
use self::launch::Recording;
use self::memory::Memory;
use self::pipeline::Module;

/// One GPU. All its work runs on one queue.
pub struct Wgpu(Arc<Context>);

impl Wgpu {
    /// Opens the adapter with this index in [`adapters`], leaving these extras unused, or says what is missing.
    pub fn open(index: usize, without: &[Extra]) -> Result<Wgpu> {
        Context::open(index, without).map(|context| Wgpu(Arc::new(context)))
    }

    /// The hardware and what is used of it.
    pub fn adapter(&self) -> &Adapter {
        &self.0.adapter
    }
}

impl Driver for Wgpu {
    type Memory = Memory;
    type Module = Module;
    type Recording = Recording;

    fn identity(&self) -> &str {
        &self.0.identity
    }

    fn capabilities(&self) -> Capabilities {
        self.0.adapter.capabilities
    }

    fn allocate(&self, bytes: usize, residence: Residence) -> Result<Memory> {
        Memory::new(&self.0, bytes, residence)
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
        self.0.dialect.emit(kernel)
    }

    /// Machine code is kept on disk by the system's own driver, so none is handed out.
    fn compile(&self, kernel: &Arc<Kernel>) -> Result<(Module, Option<Vec<u8>>)> {
        Module::new(&self.0, kernel).map(|module| (module, None))
    }

    fn load(&self, kernel: &Arc<Kernel>, _: &[u8]) -> Result<Module> {
        Module::new(&self.0, kernel)
    }

    fn launch(&self, launches: &[Launch<Self>]) -> Result<()> {
        launch::start(&self.0, launches)
    }

    fn record(&self, launches: Vec<Launch<Self>>) -> Result<Recording> {
        Recording::new(&self.0, launches)
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        recording.start(&self.0)
    }

    fn wait(&self) -> Result<()> {
        self.0.wait()
    }
}

#[cfg(test)]
mod tests {
    use tilewright_graph::{DType, Error};
    use tilewright_kernel::{Binding, Builder, Usage};

    use super::*;

    #[test]
    #[ignore = "needs a Metal, Vulkan or DX12 adapter"]
    fn a_lost_wgpu_device_is_an_error() {
        let gpu = Wgpu::open(0, &[]).unwrap();
        let k = Builder::new("count", 64, gpu.capabilities());
        k.buffer(DType::U32, Usage::WRITE).set(k.thread(), k.thread());
        let kernel = Arc::new(k.finish().unwrap().0);
        let memory = Arc::new(gpu.allocate(256, Residence::Device).unwrap());
        let (module, buffers) = (gpu.compile(&kernel).unwrap().0.into(), vec![Binding { memory: memory.clone(), offset: 0, bytes: 256 }]);
        let launches = vec![Launch { module, blocks: 1, buffers, arguments: Vec::new(), overlap: false }];
        let (recording, mut bytes) = (gpu.record(launches.clone()).unwrap(), [0; 256]);
        gpu.replay(&recording).and_then(|()| gpu.read(&memory, &mut bytes)).unwrap();
        assert_eq!(bytes[252], 63);

        gpu.0.device.destroy();
        let results = [
            gpu.read(&memory, &mut bytes),
            gpu.replay(&recording),
            gpu.launch(&launches),
            gpu.wait(),
            gpu.write(&memory, 0, &bytes),
            gpu.compile(&kernel).map(drop),
            gpu.allocate(1 << 20, Residence::Device).map(drop),
        ];
        for result in results {
            assert!(matches!(&result, Err(Error::Device(why)) if why.contains("wgpu:0 was lost")), "{result:?}");
        }
    }
}
