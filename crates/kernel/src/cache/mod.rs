//! Nothing compiles twice: kernels are kept in memory by their IR, and on disk by their final code.

mod choices;
mod disk;
mod recent;

use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tilewright_graph::{Counters, Result};
use tracing::Level;

pub use self::choices::Choices;
pub use self::disk::{CacheEntry, DiskCache, EntryKind};
use self::disk::{Key, Miss};
pub use self::recent::{Recent, Tally};
use crate::{Driver, Kernel};

/// The kernels that stay in memory. A plan holds its own, so one that is dropped here goes on working there.
const CAPACITY: usize = 2048;

/// One driver's compiled kernels. The key is the whole IR, or on disk the whole code, so an entry is never stale.
pub struct KernelCache<D: Driver> {
    slots: Recent<Arc<Slot<D>>>,
    disk: Option<DiskCache>,
    compiles: Tally,
    memory_hits: Tally,
    disk_hits: Tally,
}

struct Slot<D: Driver> {
    kernel: Arc<Kernel>,
    module: OnceLock<Arc<D::Module>>,
    /// Held by the thread that makes the module.
    making: Mutex<()>,
}

impl<D: Driver> KernelCache<D> {
    /// An empty cache in memory, in front of this one on disk.
    pub fn new(disk: Option<DiskCache>) -> Self {
        let (compiles, memory_hits, disk_hits) = Default::default();
        KernelCache { slots: Recent::new(CAPACITY, usize::MAX), disk, compiles, memory_hits, disk_hits }
    }

    /// The kernel's module. Threads that miss together compile once; different kernels compile side by side.
    pub fn get(&self, driver: &D, kernel: &Arc<Kernel>) -> Result<Arc<D::Module>> {
        if let Some(module) = self.in_memory(kernel) {
            return Ok(module);
        }
        let new = Arc::new(Slot { kernel: kernel.clone(), module: OnceLock::new(), making: Mutex::new(()) });
        let same = |slot: &Arc<Slot<D>>| (slot.kernel == *kernel).then(|| slot.clone());
        let slot = self.slots.find_or_insert(FxBuildHasher.hash_one(kernel), same, new.clone(), 1).unwrap_or(new);
        let _alone = slot.making.lock();
        if let Some(module) = slot.module.get() {
            return Ok(self.hit(kernel, module.clone()));
        }
        let module = Arc::new(self.load_or_compile(driver, kernel)?);
        Ok(slot.module.get_or_init(|| module).clone())
    }

    /// The kernel's module if it is in memory, which counts as a hit.
    pub fn in_memory(&self, kernel: &Arc<Kernel>) -> Option<Arc<D::Module>> {
        self.peek(kernel).map(|module| self.hit(kernel, module))
    }

    /// Whether the kernel is in memory or on disk. No counter moves.
    pub fn contains(&self, driver: &D, kernel: &Arc<Kernel>) -> bool {
        let on_disk = |disk: &DiskCache| disk.get(&key(driver, kernel)).is_ok();
        self.peek(kernel).is_some() || self.disk.as_ref().is_some_and(on_disk)
    }

    /// How the kernels that were asked for so far were found.
    pub fn counters(&self) -> Counters {
        Counters {
            compiles: self.compiles.total(),
            memory_hits: self.memory_hits.total(),
            disk_hits: self.disk_hits.total(),
        }
    }

    fn peek(&self, kernel: &Arc<Kernel>) -> Option<Arc<D::Module>> {
        self.slots
            .find(FxBuildHasher.hash_one(kernel), |slot| slot.module.get().filter(|_| slot.kernel == *kernel).cloned())
    }

    fn hit(&self, kernel: &Kernel, module: Arc<D::Module>) -> Arc<D::Module> {
        self.memory_hits.add();
        tracing::trace!(kernel = kernel.name, "memory hit");
        module
    }

    fn load_or_compile(&self, driver: &D, kernel: &Arc<Kernel>) -> Result<D::Module> {
        let (start, entry) = (Instant::now(), self.disk.as_ref().map(|disk| (disk, key(driver, kernel))));
        let why = match entry.as_ref().map(|(disk, key)| (disk, key, disk.get(key))) {
            Some((.., Ok(code))) => match driver.load(kernel, &code) {
                Ok(module) => {
                    self.disk_hits.add();
                    tracing::debug!(kernel = kernel.name, took = ?start.elapsed(), memory = self.novelty(kernel), "disk hit");
                    return Ok(module);
                }
                Err(error) => format!("the driver refuses its file: {error}"),
            },
            Some((disk, key, Err(Miss::Absent))) if tracing::enabled!(Level::INFO) && disk.has_in_other_scope(key) => {
                "it is on disk only for another device or driver".into()
            }
            Some((.., Err(miss))) => miss.to_string(),
            None => "there is no disk cache".into(),
        };
        let (module, code) = driver.compile(kernel)?;
        self.compiles.add();
        tracing::info!(kernel = kernel.name, took = ?start.elapsed(), memory = self.novelty(kernel), disk = why, "compiled");
        if let (Some((disk, key)), Some(code)) = (entry, code) {
            disk.put(&key, &code);
        }
        Ok(module)
    }

    /// What sets a kernel apart from the most similar one in memory.
    fn novelty(&self, new: &Kernel) -> String {
        let differences = |slot: &Arc<Slot<D>>| {
            let old = Some(&*slot.kernel).filter(|old| old.name == new.name && *old != new)?;
            let parts = [
                (old.buffers != new.buffers, "buffers (number, element size or use)"),
                (old.arguments != new.arguments, "run-time arguments"),
                (old.threads != new.threads, "block size"),
                (old.shared != new.shared || old.maps != new.maps, "tiles"),
                (old.types.len() != new.types.len(), "operations"),
            ];
            Some(Vec::from_iter(parts.into_iter().filter_map(|(differs, part)| differs.then_some(part))))
        };
        match self.slots.collect(differences).into_iter().min_by_key(Vec::len) {
            None => "no kernel of this name is loaded".into(),
            Some(parts) if parts.is_empty() => "the nearest of this name has another constant, operator or type".into(),
            Some(parts) => format!("the nearest of this name differs in {}", parts.join(", ")),
        }
    }
}

fn key<'a>(driver: &'a impl Driver, kernel: &Kernel) -> Key<'a> {
    Key::new(EntryKind::Kernel, kernel.name, &driver.source(kernel), driver.identity())
}
