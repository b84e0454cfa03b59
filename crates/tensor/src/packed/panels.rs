//! A packed tensor's words, which are made on all cores when a device first asks for them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use memmap2::MmapMut;
use parking_lot::Mutex;
use tilewright_graph::packed::{PANEL, Packing};
use tilewright_graph::{DType, Error, HostBytes, Result, Type, ensure};

use crate::Tensor;
use crate::tensor::Source;

/// The bytes that are worth one more thread.
const MIN_SHARE: usize = 128 << 10;

type Make = Box<dyn Fn(&mut Panels) -> Result<()> + Send>;

/// Zeroed room for the panels of some matrices. Panels and rows are numbered through all of them.
pub struct Panels<'a> {
    pub packing: Packing,
    bytes: &'a mut [u8],
}

impl Panels<'_> {
    pub fn count(&self) -> usize {
        self.bytes.len() / self.packing.panel_bytes()
    }

    /// The rows that these panels hold.
    pub fn rows(&self, panels: &Range<usize>) -> Range<usize> {
        first_row(self.packing, panels.start)..first_row(self.packing, panels.end)
    }

    /// All panels, in runs of about `values` values.
    pub fn runs(&self, values: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let (count, step) = (self.count(), values.div_ceil(PANEL * self.packing.depth));
        (0..count).step_by(step).map(move |first| first..count.min(first + step))
    }

    /// Calls `fill(rows, panel)` for each of these panels.
    pub fn fill(
        &mut self,
        panels: Range<usize>,
        fill: impl Fn(Range<usize>, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let (packing, size) = (self.packing, self.packing.panel_bytes());
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let helpers = (cores - 1).min(panels.len() * size / MIN_SHARE);
        let queue = Mutex::new(panels.clone().zip(self.bytes[panels.start * size..].chunks_mut(size)));
        let work = || {
            std::iter::from_fn(|| queue.lock().next())
                .try_for_each(|(index, panel)| fill(first_row(packing, index)..first_row(packing, index + 1), panel))
        };
        std::thread::scope(|scope| {
            // The others do the share of a thread that cannot be started.
            let started = (0..helpers).filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, work).ok());
            let (started, own) = (Vec::from_iter(started), work());
            let ends =
                started.into_iter().map(|thread| thread.join().unwrap_or_else(|why| std::panic::resume_unwind(why)));
            ends.fold(own, Result::and)
        })
    }
}

fn first_row(packing: Packing, panel: usize) -> usize {
    panel / packing.panels() * packing.rows + panel % packing.panels() * PANEL
}

struct Deferred {
    packing: Packing,
    len: usize,
    /// Dropped, with all that it holds, once it has made the bytes.
    make: Mutex<Option<Make>>,
    made: OnceLock<MmapMut>,
}

impl HostBytes for Deferred {
    fn prepare(&self) -> Result<()> {
        let mut make = self.make.lock();
        let Some(fill) = &*make else { return Ok(()) };
        let exhausted = |_| Error::OutOfMemory { device: "cpu".into(), requested: self.len, free: None };
        let mut memory = MmapMut::map_anon(self.len).map_err(exhausted)?;
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        fill(&mut Panels { packing: self.packing, bytes: &mut memory })?;
        (_, *make) = (self.made.set(memory), None);
        Ok(())
    }

    fn bytes(&self) -> &[u8] {
        self.made.get().map_or(&[], |memory| memory)
    }
}

/// The words of this many matrices.
pub fn deferred(packing: Packing, matrices: usize, make: Make) -> Result<Tensor> {
    let ty = Type::new(DType::U32, [matrices, packing.words()])?;
    ensure!(ty.count() < u32::MAX as usize, "a quantised tensor takes at most 16 GiB, not {} bytes", ty.bytes());
    let bytes = Deferred { packing, len: ty.bytes(), make: Mutex::new(Some(make)), made: OnceLock::new() };
    Ok(Tensor::leaf(ty, Source::Host(Arc::new(bytes))).into_weight())
}
