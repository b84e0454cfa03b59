//! The CUDA driver, loaded at run time. Nothing of the CUDA toolkit is needed, to build or to run.
#![allow(unsafe_code)]

mod context;
mod launch;
mod memory;

use std::num::NonZeroUsize;
use std::sync::Arc;

use cudarc::driver::sys;
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tilewright_graph::Result;
use tilewright_kernel::{Capabilities, Driver, Kernel, Launch, Residence};

use self::context::{Context, check};
pub use self::context::{Properties, device_count};
use self::launch::{Module, Recording};
use self::memory::{Memory, Pool};

/// The lists of launches that are remembered.
const RECENT: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// One NVIDIA GPU. All its work runs on one stream.
pub struct Cuda {
    context: Arc<Context>,
    pool: Arc<Pool>,
    /// Recent lists of launches, with a graph for those that have come twice. It is locked while work is submitted, or
    /// a launch could overlap another thread's instead of its own predecessor.
    recent: Mutex<LruCache<Vec<u64>, Option<Recording>, FxBuildHasher>>,
}

impl Cuda {
    /// Opens the GPU with this index, or says what is missing.
    pub fn open(index: usize) -> Result<Cuda> {
        let context = Arc::new(Context::open(index)?);
        Ok(Cuda {
            pool: Arc::new(Pool::new(context.clone())),
            context,
            recent: Mutex::new(LruCache::with_hasher(RECENT, FxBuildHasher)),
        })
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
        Capabilities::cuda(self.properties().sm, self.properties().processors)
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
        let (mut recent, stream) = (self.recent.lock(), self.context.enter()?);
        if launches.len() < 2 {
            return launch::start(stream, launches);
        }
        // The pool hands out the same addresses again, so a loop's launches repeat, and a graph starts them faster.
        let signature = launch::signature(launches);
        match recent.get_mut(&signature) {
            Some(Some(graph)) => graph.start(stream),
            Some(seen) => {
                // SAFETY: the graph is found by its signature.
                seen.insert(unsafe { Recording::capture(&self.context, launches.to_vec())?.without_memory() })
                    .start(stream)
            }
            None => {
                recent.put(signature, None);
                launch::start(stream, launches)
            }
        }
    }

    fn record(&self, launches: Vec<Launch<Self>>) -> Result<Recording> {
        Recording::capture(&self.context, launches)
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        let _turn = self.recent.lock();
        recording.start(self.context.enter()?)
    }

    fn wait(&self) -> Result<()> {
        let stream = self.context.enter()?;
        // SAFETY: the stream lives as long as the context.
        check("running a kernel", unsafe { sys::cuStreamSynchronize(stream) })
    }
}
