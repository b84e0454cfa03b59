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

    /// A launch in which each block adds one to its own word, and those words.
    fn counting(gpu: &Wgpu, blocks: u32) -> (Arc<Kernel>, Vec<Launch<Wgpu>>, Arc<Memory>) {
        let (k, bytes) = (Builder::new("count", 64, gpu.capabilities()), 4 * blocks as usize + 64);
        let counts = k.buffer(DType::U32, Usage::WRITE);
        k.when(k.thread().equals(0), || counts.set(k.block(), counts.get(k.block()) + 1));
        let (kernel, memory) =
            (Arc::new(k.finish().unwrap().0), Arc::new(gpu.allocate(bytes, Residence::Host).unwrap()));
        gpu.clear(&memory).unwrap();
        let (module, buffers) =
            (gpu.compile(&kernel).unwrap().0.into(), vec![Binding { memory: memory.clone(), offset: 0, bytes }]);
        (kernel, vec![Launch { module, blocks, buffers, arguments: Vec::new(), overlap: false }], memory)
    }

    #[test]
    #[ignore = "needs a Metal, Vulkan or DX12 adapter"]
    fn each_block_of_a_wgpu_grid_past_the_limit_runs_once() {
        let (gpu, mut counts) = (Wgpu::open(0, &Extra::ALL).unwrap(), vec![9u32; 70_002]);
        let (_, launches, memory) = counting(&gpu, 70_001);
        let recording = gpu.record(launches.clone()).unwrap();
        for runs in 1..=4 {
            if runs % 2 == 0 { gpu.launch(&launches) } else { gpu.replay(&recording) }.unwrap();
            gpu.read(&memory, bytemuck::cast_slice_mut(&mut counts)).unwrap();
            assert!(counts[..70_001].iter().all(|&count| count == runs) && counts[70_001] == 0);
        }
    }

    #[test]
    #[ignore = "needs a Metal, Vulkan or DX12 adapter"]
    fn a_lost_wgpu_device_is_an_error() {
        let (gpu, mut bytes) = (Wgpu::open(0, &[]).unwrap(), [0; 4]);
        let (kernel, launches, memory) = counting(&gpu, 1);
        let recording = gpu.record(launches.clone()).unwrap();
        gpu.replay(&recording).unwrap();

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
