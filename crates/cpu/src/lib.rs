//! The CPU back end. A plan becomes a list of phases, each a set of independent tasks, that one pool works through.
#![allow(unsafe_code)]

mod buffer;
mod cores;
mod executable;
mod isa;
mod kernels;
mod memory;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pool;
mod spare;

use std::sync::Arc;

use parking_lot::Mutex;
use tilewright_graph::{Backend, Buffer, Executable, HostBytes, Plan, Result, ensure};

use self::buffer::Data;
pub use self::cores::performance_cores;
use self::executable::Compiled;
pub use self::isa::Isa;
use self::memory::Block;
use self::pool::Pool;

/// The most threads that a pool may have.
pub const MAX_THREADS: usize = 1024;

/// This machine's cores, with one instruction set.
pub struct Cpu(Arc<Context>);

struct Context {
    isa: Isa,
    threads: usize,
    /// Locked for the whole of a run, which also keeps readers away from state that it updates.
    pool: Mutex<Pool>,
}

impl Cpu {
    /// A back end that works on `threads` threads, the caller's included.
    pub fn new(threads: usize, isa: Isa) -> Result<Cpu> {
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            "the number of threads must be from 1 to {MAX_THREADS}, not {threads}"
        );
        Ok(Cpu(Arc::new(Context { isa, threads, pool: Mutex::new(Pool::new(threads)?) })))
    }
}

impl Backend for Cpu {
    fn upload(&self, bytes: Arc<dyn HostBytes>) -> Result<Buffer> {
        Ok(Arc::new(Data::borrowing(bytes)))
    }

    fn zeros(&self, bytes: usize) -> Result<Buffer> {
        Ok(Arc::new(Data::owning(Block::zeroed(bytes)?)))
    }

    fn read(&self, buffer: &Buffer, into: &mut [u8]) -> Result<()> {
        let _no_run = self.0.pool.lock();
        into.copy_from_slice(Data::of(buffer)?.plain(None)?.region().get(0, into.len()));
        Ok(())
    }

    fn share(&self, buffer: &Buffer) -> Result<Option<Arc<dyn HostBytes>>> {
        Ok(Some(Data::of(buffer)?.plain(None)?))
    }

    /// What the system can give, swap included, within the limit of a container.
    fn free_memory(&self) -> Option<usize> {
        let mut system = sysinfo::System::new().ok()?;
        system.refresh_memory();
        // A container's own count of free memory leaves out cached files, which give way.
        let allowed = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        let free = system.available_memory().min(allowed).saturating_add(system.free_swap());
        usize::try_from(free).ok().filter(|_| system.total_memory() > 0)
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn load(&self, plan: Arc<Plan>) -> Result<Arc<dyn Executable>> {
        // A plan that is loaded is about to run, and planning has taken long enough for the workers to park.
        if let Some(pool) = self.0.pool.try_lock().filter(|_| plan.steps.len() > 1) {
            pool.wake();
        }
        Ok(Arc::new(Compiled::new(self.0.clone(), plan)?))
    }
}
