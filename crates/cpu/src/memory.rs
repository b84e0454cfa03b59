use std::alloc::{self, Layout};

use bytemuck::Pod;
use memmap2::MmapMut;
use tilewright_graph::{Error, Result};

use crate::spare::SPARE;

/// From this size blocks are mapped, so that pages cost nothing until they are used and go back when dropped.
const MIN_MAPPED: usize = 64 << 10;
const MAX_ROUNDED: usize = 64 << 20;
const CACHE_LINE: usize = 64;

/// Asks for the cache lines of `bytes` bytes that lie `ahead` bytes past the start of `data`, wherever that is.
#[inline(always)]
pub fn prefetch<T>(data: &[T], ahead: usize, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        prefetch_line(data.as_ptr().wrapping_byte_add(ahead).wrapping_byte_add(line * CACHE_LINE));
    }
}

#[inline(always)]
pub fn prefetch_line<T>(address: *const T) {
    let _address = address.cast::<i8>();
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address)
    };
    #[cfg(target_arch = "aarch64")]
    crate::neon::prefetch(_address.addr());
}

/// Memory from the system, which starts on a cache line.
pub struct Allocation {
    region: Region,
    mapping: Option<MmapMut>,
}

impl Allocation {
    pub fn zeroed(len: usize) -> Result<Allocation> {
        let exhausted = || Error::OutOfMemory { device: "cpu".into(), requested: len, free: None };
        let mut mapping = (len >= MIN_MAPPED).then(|| MmapMut::map_anon(len)).transpose().map_err(|_| exhausted())?;
        let start = match &mut mapping {
            Some(mapping) => mapping.as_mut_ptr(),
            // SAFETY: the layout's size is not zero.
            None => unsafe { alloc::alloc_zeroed(Self::layout(len)) },
        };
        if start.is_null() { Err(exhausted()) } else { Ok(Allocation { region: Region { start, len }, mapping }) }
    }

    fn layout(len: usize) -> Layout {
        Layout::from_size_align(len.max(1), CACHE_LINE).expect("blocks on the heap are small")
    }

    pub fn len(&self) -> usize {
        self.region.len
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.mapping.is_none() {
            // SAFETY: `zeroed` allocated it with this layout.
            unsafe { alloc::dealloc(self.region.start, Self::layout(self.region.len)) }
        }
    }
}

/// Memory that one owner has.
pub struct Block {
    region: Region,
    allocation: Option<Allocation>,
    /// It is kept for another owner when this one is done.
    is_reused: bool,
}

impl Block {
    pub const EMPTY: Block = Block { region: Region::EMPTY, allocation: None, is_reused: false };

    pub fn zeroed(len: usize) -> Result<Block> {
        SPARE.lock().make_room(len);
        let allocation = Allocation::zeroed(len)?;
        Ok(Block { region: allocation.region, allocation: Some(allocation), is_reused: false })
    }

    /// A block that will be written in full, for which large pages mean fewer faults and TLB misses.
    pub fn dense(len: usize) -> Result<Block> {
        let block = Block::zeroed(len)?;
        #[cfg(target_os = "linux")]
        if let Some(Allocation { mapping: Some(mapping), .. }) = &block.allocation {
            _ = mapping.advise(memmap2::Advice::HugePage);
        }
        Ok(block)
    }

    /// The same for a run's results, which come and go. It holds whatever its last owner left.
    pub fn reused(len: usize) -> Result<Block> {
        // Sizes are rounded up by at most a quarter, so that a slightly larger result fits too.
        let room = len.checked_next_multiple_of((1 << len.max(4).ilog2()) / 4).unwrap_or(len);
        Block::spare(len, len.saturating_add(len / 4), room)
    }

    /// The same for one that is given back when the run ends. Any size will do, and a new one has room for larger runs,
    /// which costs nothing until they use it.
    pub fn brief(len: usize) -> Result<Block> {
        Block::spare(len, usize::MAX, if len <= MAX_ROUNDED { len.next_power_of_two() } else { len })
    }

    /// A spare block of at most `most` bytes, or else a new one of `room`.
    fn spare(len: usize, most: usize, room: usize) -> Result<Block> {
        if len == 0 {
            return Ok(Block::EMPTY);
        }
        let spare = SPARE.lock().take(len..=most.max(CACHE_LINE));
        let allocation = if spare.is_some() { spare } else { Block::dense(room.max(CACHE_LINE))?.allocation.take() };
        let region = allocation.as_ref().map_or(Region::EMPTY, |allocation| allocation.region.part(0, len));
        Ok(Block { region, allocation, is_reused: true })
    }

    pub fn region(&self) -> Region {
        self.region
    }

    pub fn bytes(&self) -> &[u8] {
        self.region.get(0, self.region.len)
    }

    pub fn as_mut<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: the block is borrowed mutably, and regions of it are used only during a run that borrows it too.
        unsafe { self.region.get_mut(0, self.region.len / size_of::<T>()) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take_if(|_| self.is_reused) {
            SPARE.lock().keep(allocation);
        }
    }
}

/// Memory that tasks share. Whoever makes one keeps its owner alive for as long as it is used.
///
/// Within a phase, what one task writes no other task touches, and phases are ordered by the pool. That is what makes
/// `get` sound, and what each caller of `get_mut` must show.
#[derive(Clone, Copy)]
pub struct Region {
    start: *mut u8,
    len: usize,
}

// SAFETY: see the type's rule on sharing.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    pub const EMPTY: Region = Region { start: std::ptr::dangling_mut::<u64>().cast(), len: 0 };

    /// Bytes that will only be read.
    pub fn of(bytes: &[u8]) -> Region {
        Region { start: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn part(&self, offset: usize, len: usize) -> Region {
        Region { start: self.locate(offset, len), len }
    }

    /// Where `count` elements from the `first`th start.
    #[inline(always)]
    pub fn locate<T>(&self, first: usize, count: usize) -> *mut T {
        let (start, room) = (self.start.cast::<T>(), self.len / size_of::<T>());
        assert!(first <= room && count <= room - first && start.is_aligned(), "a kernel left its buffer");
        start.wrapping_add(first)
    }

    /// `count` elements from the `first`th.
    #[inline(always)]
    pub fn get<T: Pod>(&self, first: usize, count: usize) -> &[T] {
        // SAFETY: the range is checked, any bytes are a `T`, and no task writes what another reads.
        unsafe { std::slice::from_raw_parts(self.locate(first, count), count) }
    }

    /// # Safety
    /// The region is part of a [`Block`], and nothing else uses the range while the slice lives.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn get_mut<T: Pod>(&self, first: usize, count: usize) -> &mut [T] {
        // SAFETY: the range is checked, any bytes are a `T`, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.locate(first, count), count) }
    }
}
