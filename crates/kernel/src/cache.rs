use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tilewright_graph::Result;

use crate::{Driver, Kernel};

/// The kernels that are kept. A plan holds its own, so one that is dropped here goes on working there.
const CAPACITY: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

type Slot<D> = Arc<Mutex<Option<Arc<<D as Driver>::Module>>>>;

/// One driver's compiled kernels. The key is the whole IR, so an entry is never stale.
pub struct KernelCache<D: Driver> {
    slots: Mutex<LruCache<Arc<Kernel>, Slot<D>, FxBuildHasher>>,
    compiled: AtomicUsize,
}

impl<D: Driver> Default for KernelCache<D> {
    fn default() -> Self {
        KernelCache { slots: Mutex::new(LruCache::with_hasher(CAPACITY, FxBuildHasher)), compiled: AtomicUsize::new(0) }
    }
}

impl<D: Driver> KernelCache<D> {
    /// The kernel's module. Threads that miss together compile once; different kernels compile side by side.
    pub fn get(&self, driver: &D, kernel: &Arc<Kernel>) -> Result<Arc<D::Module>> {
        let slot = self.slots.lock().get_or_insert(kernel.clone(), Slot::<D>::default).clone();
        let mut slot = slot.lock();
        if let Some(module) = &*slot {
            return Ok(module.clone());
        }
        let module = Arc::new(driver.compile(kernel)?);
        self.compiled.fetch_add(1, Ordering::Relaxed);
        Ok(slot.insert(module).clone())
    }

    /// Whether the kernel has been asked for before.
    pub fn contains(&self, kernel: &Arc<Kernel>) -> bool {
        self.slots.lock().contains(kernel)
    }

    /// The number of misses so far.
    pub fn compiled(&self) -> usize {
        self.compiled.load(Ordering::Relaxed)
    }
}
