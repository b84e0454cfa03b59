use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{Engine, Limits, Plan, Result};

/// Memory on a device. Only the back end that made it knows what is inside.
pub type Buffer = Arc<dyn Any + Send + Sync>;

/// Bytes on the host that never change.
pub trait HostBytes: Send + Sync {
    /// Makes the bytes, if that was put off until they are needed. It comes before any other call.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    /// The bytes.
    fn bytes(&self) -> &[u8];

    /// Says that a range has been copied and need not stay in memory. Returns whether that freed it; it can still
    /// be read either way.
    fn release(&self, _range: Range<usize>) -> bool {
        false
    }
}

impl<T: bytemuck::NoUninit + Send + Sync> HostBytes for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

/// Memory on a GPU that one library lends to another, for reading. It lives as long as this does.
pub struct Lent {
    address: u64,
    bytes: usize,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Lent {
    /// # Safety
    /// `owner` keeps this many bytes at this address alive and unchanged, on the GPU that they will be given to.
    #[allow(unsafe_code)]
    pub unsafe fn new(address: u64, bytes: usize, owner: Box<dyn Any + Send + Sync>) -> Lent {
        Lent { address, bytes, _owner: owner }
    }

    /// Its first byte, as the driver addresses it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The answer of a device that has no addresses to share.
    pub fn refusal<T>() -> Result<T> {
        Err(crate::Error::Device("only an NVIDIA GPU shares its memory with other libraries".into()))
    }
}

/// A device, as the compiler sees it.
pub trait Backend: Send + Sync {
    /// Makes host bytes readable by plans.
    fn upload(&self, bytes: Arc<dyn HostBytes>) -> Result<Buffer>;
    /// Zeroed memory that plans may update in place.
    fn zeros(&self, bytes: usize) -> Result<Buffer>;
    /// Copies a whole buffer out, once the work that writes it is done.
    fn read(&self, buffer: &Buffer, into: &mut [u8]) -> Result<()>;
    /// A buffer's bytes where they are, if the host can read them there. No plan may update the buffer.
    fn share(&self, _buffer: &Buffer) -> Result<Option<Arc<dyn HostBytes>>> {
        Ok(None)
    }
    /// Makes another library's memory readable by plans, once that library's work is done.
    fn borrow(&self, _memory: Lent) -> Result<Buffer> {
        Lent::refusal()
    }
    /// A buffer for another library to read, once the work that writes it is done.
    fn lend(&self, _buffer: &Buffer) -> Result<Lent> {
        Lent::refusal()
    }
    /// Waits for all work started so far.
    fn wait(&self) -> Result<()>;
    /// The bytes that can still be allocated, if that is known.
    fn free_memory(&self) -> Option<usize>;
    /// What its plans must keep within.
    fn limits(&self) -> Limits {
        Limits::NONE
    }
    /// Prepares a plan, compiling the kernels that it lacks.
    fn load(&self, plan: Arc<Plan>) -> Result<Arc<dyn Executable>>;
    /// Whether loading the plan would compile nothing.
    fn is_cached(&self, _plan: &Plan) -> Result<bool> {
        Ok(true)
    }
    /// How it has come by its kernels so far.
    fn counters(&self) -> Counters {
        Counters::default()
    }
}

/// How a device has come by its kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// The kernels that it compiled.
    pub compiles: usize,
    /// The lookups that memory served: of a whole plan, or of one kernel for a new plan.
    pub memory_hits: usize,
    /// The kernels that it loaded from the disk cache.
    pub disk_hits: usize,
}

/// One kernel's part of a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timed {
    /// The step that it serves, as a [`Plan`] prints it.
    pub step: String,
    /// The kernel, and how its work is shared out.
    pub kernel: String,
    /// Its time.
    pub time: Duration,
}

/// A plan that a device can run.
pub trait Executable: Send + Sync {
    /// Starts one run, with a buffer for each input, and returns its outputs. The first of those go into the
    /// buffers in `into`, which came from [`Backend::zeros`], have their sizes and are not inputs; the rest are new.
    fn run(&self, inputs: &[Buffer], into: &[Buffer]) -> Result<Vec<Buffer>>;
    /// The time of one of `times` runs that follow each other on the device, without the host's share.
    fn time(&self, inputs: &[Buffer], times: usize) -> Result<Duration> {
        let start = Instant::now();
        (0..times).try_for_each(|_| self.run(inputs, &[]).map(drop))?;
        Ok(start.elapsed().div_f64(times.max(1) as f64))
    }
    /// Times each kernel, over many runs.
    fn profile(&self, inputs: &[Buffer]) -> Result<Vec<Timed>>;
    /// The engine of each matmul step, in order.
    fn engines(&self) -> Vec<Engine>;
    /// Compiles what [`Executable::bind`] needs when the first `feeds` inputs are fed.
    fn warm_up_binding(&self, _feeds: usize) -> Result<()> {
        Ok(())
    }
    /// Fixes all memory for repeated runs. Inputs that are `None` are fed from the host each time.
    fn bind(self: Arc<Self>, inputs: &[Option<Buffer>]) -> Result<Box<dyn Replay>>;
}

/// A plan bound to its memory. Running it neither compiles nor allocates.
pub trait Replay: Send {
    /// Runs with these bytes for the fed inputs, waits, and copies the outputs out. The caller checks the sizes.
    fn run(&mut self, feeds: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()>;
    /// Times each kernel, over many runs on the last feeds.
    fn profile(&mut self) -> Result<Vec<Timed>>;
}
