//! What a buffer is on the CPU: its elements in order, or packed for matmuls, or both.

use std::sync::Arc;

use parking_lot::Mutex;
use tilewright_graph::{Buffer, Error, HostBytes, Result, ensure};

use crate::Isa;
use crate::kernels::Packing;
use crate::memory::{Block, Region};
use crate::pool::Pool;

/// Packing lets go of the source in pieces of this size.
const RELEASE_BYTES: usize = 16 << 20;

const COPY_BYTES: usize = 256 << 10;

/// Elements in order.
pub enum Plain {
    Owned(Block),
    Borrowed(Arc<dyn HostBytes>),
}

impl Plain {
    pub fn region(&self) -> Region {
        match self {
            Plain::Owned(block) => block.region(),
            Plain::Borrowed(host) => Region::of(host.bytes()),
        }
    }
}

impl HostBytes for Plain {
    fn bytes(&self) -> &[u8] {
        match self {
            Plain::Owned(block) => block.bytes(),
            Plain::Borrowed(host) => host.bytes(),
        }
    }

    fn release(&self, range: std::ops::Range<usize>) -> bool {
        matches!(self, Plain::Borrowed(host) if host.release(range))
    }
}

pub struct Data(Mutex<Forms>);

/// At least one form holds every element.
struct Forms {
    plain: Option<Arc<Plain>>,
    packed: Vec<(Packing, Arc<Plain>)>,
    /// Elements in order that are misaligned, as tensors in some files are. Only what is needed is copied from them.
    stored: Option<Arc<dyn HostBytes>>,
}

impl Data {
    pub fn of(buffer: &Buffer) -> Result<&Data> {
        buffer.downcast_ref().ok_or_else(|| Error::Invalid("a buffer belongs to another device".into()))
    }

    pub fn new(plain: Arc<Plain>) -> Data {
        Data(Mutex::new(Forms { plain: Some(plain), packed: Vec::new(), stored: None }))
    }

    pub fn owning(block: Block) -> Data {
        Data::new(Arc::new(Plain::Owned(block)))
    }

    /// Uses the bytes where they are, if they are aligned.
    pub fn borrowing(host: Arc<dyn HostBytes>) -> Data {
        let bytes = host.bytes();
        // Bytes that cannot be 64-bit values need no more than a word's alignment.
        if bytes.as_ptr().addr().is_multiple_of(if bytes.len().is_multiple_of(8) { 8 } else { 4 }) {
            return Data::new(Arc::new(Plain::Borrowed(host)));
        }
        Data(Mutex::new(Forms { plain: None, packed: Vec::new(), stored: Some(host) }))
    }

    /// The elements, for a run that replaces them all. Packed forms of the old ones are dropped.
    pub fn overwrite(&self, pool: &mut Pool) -> Result<Arc<Plain>> {
        let mut forms = self.0.lock();
        let plain = forms.plain(Some(pool))?;
        ensure!(matches!(*plain, Plain::Owned(_)), "a result cannot be written into memory that the host owns");
        forms.packed.clear();
        Ok(plain)
    }

    /// A pool shares out any copying.
    pub fn plain(&self, pool: Option<&mut Pool>) -> Result<Arc<Plain>> {
        self.0.lock().plain(pool)
    }

    /// The packed form, which is made once and shared by all plans. A weight is then held once: a mapped file's pages
    /// are released, and other memory is freed unless a plan reads it as it is.
    pub fn packed(&self, packing: &Packing, isa: Isa, pool: &mut Pool) -> Result<Arc<Plain>> {
        let mut forms = self.0.lock();
        if let Some((_, packed)) = forms.packed.iter().find(|(known, _)| known == packing) {
            return Ok(packed.clone());
        }
        let plain = match &forms.stored {
            Some(host) => copied(&**host, Block::brief(host.bytes().len())?, Some(pool))?,
            None => forms.plain(Some(pool))?,
        };
        let packed = Block::dense(packing.bytes())?;
        let (from, to, is_whole) = (plain.region(), packed.region(), packing.is_all_of(plain.region().len()));
        let mut is_released = false;
        let groups: Vec<_> = packing.groups().collect();
        let step = if is_whole { RELEASE_BYTES.div_ceil(packing.bytes() / groups.len()) } else { groups.len() };
        for groups in groups.chunks(step) {
            // SAFETY: each group of panels is packed by one task.
            pool.run(&[groups.len()], 0, &|_, at, _| unsafe { packing.pack_whole(isa, from, groups[at].clone(), to) })?;
            if let Plain::Borrowed(host) = &*plain {
                let start = |panel| packing.source_byte(panel).min(from.len());
                let done = start(groups[0].start)..start(groups[groups.len() - 1].end);
                is_released = host.release(if is_whole { done } else { 0..from.len() });
            }
        }
        if is_whole && !is_released && Arc::strong_count(&plain) == 2 {
            forms.plain = None;
        }
        forms.stored.take_if(|_| is_whole);
        // The first entry is the one to rebuild from, so a whole one goes in front.
        let (packed, at) = (Arc::new(Plain::Owned(packed)), if is_whole { 0 } else { forms.packed.len() });
        forms.packed.insert(at, (packing.clone(), packed.clone()));
        Ok(packed)
    }
}

impl Forms {
    fn plain(&mut self, pool: Option<&mut Pool>) -> Result<Arc<Plain>> {
        let plain = match (&self.plain, &self.stored) {
            (Some(plain), _) => return Ok(plain.clone()),
            (None, Some(host)) => copied(&**host, Block::dense(host.bytes().len())?, pool)?,
            (None, None) => Arc::new(Plain::Owned(self.packed[0].0.unpack(self.packed[0].1.region())?)),
        };
        self.stored = None;
        Ok(self.plain.insert(plain).clone())
    }
}

/// Fills a block with the host's bytes, and releases those.
fn copied(host: &dyn HostBytes, block: Block, pool: Option<&mut Pool>) -> Result<Arc<Plain>> {
    let (from, to) = (host.bytes(), block.region());
    let copy = |task: usize| {
        let part = task * COPY_BYTES..from.len().min((task + 1) * COPY_BYTES);
        // SAFETY: each part is copied by one task.
        unsafe { to.get_mut(part.start, part.len()) }.copy_from_slice(&from[part]);
    };
    let tasks = from.len().div_ceil(COPY_BYTES);
    match pool {
        Some(pool) => pool.run(&[tasks], 0, &|_, task, _| copy(task))?,
        None => (0..tasks).for_each(copy),
    }
    host.release(0..from.len());
    Ok(Arc::new(Plain::Owned(block)))
}
