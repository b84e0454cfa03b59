//! Starts lists of launches and waits for them, in as few microseconds as the driver allows.
//!
//! The pool hands out the same addresses again, so a loop's launches repeat. A list that comes twice becomes a graph,
//! which starts sooner than even one plain launch. The graph ends with a kernel that counts up in host memory, which
//! the host sees before the driver would tell it.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::sys::{self, CUresult};
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tilewright_graph::{DType, Result};
use tilewright_kernel::{Binding, Builder, Capabilities, Kernel, Launch, Residence, Usage};

use crate::Cuda;
use crate::context::{Context, check};
use crate::launch::{self, Module, Recording};
use crate::memory::Pool;

/// The lists of launches that are remembered.
const RECENT: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// Looks at the count between two questions to the driver, which alone knows of failures.
const POLLS: usize = 2000;

pub(crate) struct Submitter {
    context: Arc<Context>,
    /// Locked while work is submitted, or a launch could overlap another thread's instead of its own predecessor.
    state: Mutex<State>,
}

struct State {
    recent: LruCache<Vec<u64>, Option<Recording>, FxBuildHasher>,
    /// The counting kernel's launch, once the device is open. Its second buffer is the count on the host.
    counter: Option<Launch<Cuda>>,
    /// The graphs started so far, and whether no launch has come since the last.
    started: u32,
    ends_in_count: bool,
}

impl Submitter {
    pub fn new(context: Arc<Context>) -> Self {
        let state = State {
            recent: LruCache::with_hasher(RECENT, FxBuildHasher),
            counter: None,
            started: 0,
            ends_in_count: false,
        };
        Submitter { context, state: Mutex::new(state) }
    }

    pub fn launch(&self, launches: &[Launch<Cuda>]) -> Result<()> {
        let (state, stream, signature) = (&mut *self.state.lock(), self.context.enter()?, launch::signature(launches));
        state.ends_in_count = false;
        let graph = match state.recent.get_mut(&signature) {
            Some(Some(graph)) => graph,
            Some(seen) if !launches.is_empty() => {
                let graph =
                    Recording::capture(&self.context, launches.iter().chain(&state.counter).cloned().collect())?;
                // SAFETY: the graph is found by its signature, and the counter's memory lives as long as the state.
                seen.insert(unsafe { graph.without_memory() })
            }
            _ => {
                state.recent.put(signature, None);
                return launch::start(stream, launches);
            }
        };
        graph.start(stream)?;
        (state.started, state.ends_in_count) = (state.started.wrapping_add(1), true);
        Ok(())
    }

    /// A recording may write to the host, which only the driver's own wait makes sure of.
    pub fn replay(&self, recording: &Recording) -> Result<()> {
        let mut state = self.state.lock();
        state.ends_in_count = false;
        recording.start(self.context.enter()?)
    }

    pub fn wait(&self) -> Result<()> {
        let (stream, doing) = (self.context.enter()?, "running a kernel");
        let awaited = {
            let state = self.state.lock();
            state
                .counter
                .as_ref()
                .filter(|_| state.ends_in_count)
                .map(|counter| (counter.buffers[1].memory.address, state.started))
        };
        let Some((address, started)) = awaited else {
            // SAFETY: the stream lives as long as the context.
            return check(doing, unsafe { sys::cuStreamSynchronize(stream) });
        };
        // SAFETY: this is aligned host memory that lives as long as `self`, and the device stores it as one word.
        let count = unsafe { AtomicU32::from_ptr(address as *mut u32) };
        loop {
            for _ in 0..POLLS {
                if count.load(Ordering::Acquire).wrapping_sub(started) as i32 >= 0 {
                    return Ok(());
                }
                std::hint::spin_loop();
            }
            // SAFETY: as for the wait above.
            match unsafe { sys::cuStreamQuery(stream) } {
                CUresult::CUDA_ERROR_NOT_READY => {}
                status => return check(doing, status),
            }
        }
    }

    /// Makes graphs end with this module of the [`counting_kernel`].
    pub fn count_with(&self, module: Arc<Module>, pool: &Arc<Pool>, capabilities: Capabilities) -> Result<()> {
        let buffers = [Residence::Device, Residence::Host].into_iter().map(|residence| {
            let memory = pool.allocate(4, residence)?;
            memory.write(0, &[0; 4]).map(|()| Binding { memory: Arc::new(memory), offset: 0, bytes: 4 })
        });
        let (buffers, overlap) = (buffers.collect::<Result<_>>()?, capabilities.overlap);
        self.state.lock().counter = Some(Launch { module, blocks: 1, buffers, arguments: Vec::new(), overlap });
        Ok(())
    }
}

/// Adds one to its first buffer, and copies that to its second.
pub(crate) fn counting_kernel(capabilities: Capabilities) -> Result<Kernel> {
    let k = Builder::new("count", 32, capabilities);
    let counts = [(); 2].map(|()| k.buffer(DType::U32, Usage { settled: true, ..Usage::WRITE }));
    k.wait();
    let is_first = Some(k.thread().equals(0));
    let next = counts[0].load(k.uint(0), 1, is_first)[0] + 1;
    counts.iter().for_each(|count| count.store(k.uint(0), &[next], is_first));
    Ok(k.finish()?.0)
}
