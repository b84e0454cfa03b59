//! Pooled device memory. All work is on one stream, so a freed block can be handed out again at once.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr, CUresult};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tilewright_graph::{ALIGNMENT, Error, Lent, Result, ensure};
use tilewright_kernel::{Residence, size_class};

use crate::context::{Context, check};

/// Idle blocks may take one part in this many of the device's memory.
const IDLE_SHARE: usize = 16;

pub(crate) struct Pool {
    context: Arc<Context>,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    blocks: FxHashMap<usize, Vec<CUdeviceptr>>,
    bytes: usize,
}

/// An allocation. Addresses are unified, so host memory has the same one on both sides.
pub struct Memory {
    pool: Arc<Pool>,
    pub(crate) address: CUdeviceptr,
    capacity: usize,
    residence: Residence,
    /// It is another library's.
    borrowed: Option<Lent>,
}

/// Keeps memory that another library reads, whose work may still be under way when it lets go.
struct Loan(Arc<Memory>);

impl Drop for Loan {
    fn drop(&mut self) {
        _ = self.0.pool.wait_for_all();
    }
}

impl Pool {
    pub fn new(context: Arc<Context>) -> Self {
        Pool { context, idle: Mutex::default() }
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize, residence: Residence) -> Result<Memory> {
        let capacity = size_class(bytes);
        let reused = if residence == Residence::Device { self.reuse(capacity) } else { None };
        let address = match reused {
            Some(address) => address,
            None => self.fresh(capacity, residence)?.ok_or_else(|| self.out_of_memory(bytes))?,
        };
        Ok(Memory { pool: self.clone(), address, capacity, residence, borrowed: None })
    }

    pub fn borrow(self: &Arc<Self>, lent: Lent) -> Result<Memory> {
        let (address, capacity) = (lent.address(), lent.bytes());
        if capacity == 0 {
            return self.allocate(0, Residence::Device);
        }
        ensure!(
            address.is_multiple_of(ALIGNMENT as u64),
            "shared GPU memory must start at a multiple of {ALIGNMENT} bytes; copy it first"
        );
        self.wait_for_all()?;
        Ok(Memory { pool: self.clone(), address, capacity, residence: Residence::Device, borrowed: Some(lent) })
    }

    /// Waits for every stream of the context, which other libraries share.
    fn wait_for_all(&self) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the context is current.
        check("waiting for the GPU", unsafe { sys::cuCtxSynchronize() })
    }

    fn reuse(&self, capacity: usize) -> Option<CUdeviceptr> {
        let mut idle = self.idle.lock();
        let address = idle.blocks.get_mut(&capacity)?.pop()?;
        idle.bytes -= capacity;
        Some(address)
    }

    /// Asks the driver, and once more after giving back the idle blocks.
    fn fresh(&self, capacity: usize, residence: Residence) -> Result<Option<CUdeviceptr>> {
        self.context.enter()?;
        for _ in 0..2 {
            let (mut address, mut host) = (0, null_mut());
            // SAFETY: the context is current, and each call writes one address.
            let status = unsafe {
                match residence {
                    Residence::Device => sys::cuMemAlloc_v2(&mut address, capacity),
                    Residence::Host => sys::cuMemHostAlloc(&mut host, capacity, sys::CU_MEMHOSTALLOC_DEVICEMAP),
                }
            };
            if status != CUresult::CUDA_ERROR_OUT_OF_MEMORY {
                return check("allocating memory", status).map(|()| Some(address | host as CUdeviceptr));
            }
            self.trim();
        }
        Ok(None)
    }

    /// What the driver has left, and the idle blocks.
    pub fn free_bytes(&self) -> Option<usize> {
        self.context.enter().ok()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the context is current, and the call writes two sizes.
        let known = unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) } == CUresult::CUDA_SUCCESS;
        known.then(|| free + self.idle.lock().bytes)
    }

    fn out_of_memory(&self, requested: usize) -> Error {
        Error::OutOfMemory { device: format!("cuda:{}", self.context.index), requested, free: self.free_bytes() }
    }

    fn trim(&self) {
        let idle = std::mem::take(&mut *self.idle.lock());
        idle.blocks.into_values().flatten().for_each(|address| self.free(address, Residence::Device));
    }

    fn free(&self, address: CUdeviceptr, residence: Residence) {
        if let Ok(stream) = self.context.enter() {
            // SAFETY: nothing holds the block any more, and the work that used it has ended.
            unsafe {
                sys::cuStreamSynchronize(stream);
                match residence {
                    Residence::Device => sys::cuMemFree_v2(address),
                    Residence::Host => sys::cuMemFreeHost(address as _),
                };
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.trim();
    }
}

impl Memory {
    pub(crate) fn lend(self: &Arc<Self>, offset: usize, bytes: usize) -> Lent {
        // SAFETY: the range is a binding of this allocation, which the loan keeps, and state is never lent.
        unsafe { Lent::new(self.address + offset as u64, bytes, Box::new(Loan(self.clone()))) }
    }

    pub(crate) fn clear(&self) -> Result<()> {
        let stream = self.pool.context.enter()?;
        // SAFETY: the range is this allocation.
        check("clearing memory", unsafe { sys::cuMemsetD8Async(self.address, 0, self.capacity, stream) })
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        ensure!(offset.saturating_add(bytes.len()) <= self.capacity, "a write runs past the end of its buffer");
        let to = self.address + offset as u64;
        if self.residence == Residence::Host {
            // SAFETY: the range is inside this host allocation, which no kernel is using (see `Residence::Host`).
            unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), to as *mut u8, bytes.len()) };
            return Ok(());
        }
        let stream = self.pool.context.enter()?;
        // SAFETY: the range is inside this allocation, and the driver has staged pageable bytes when it returns.
        check("copying to the GPU", unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), stream)
        })
    }

    pub(crate) fn read(&self, bytes: &mut [u8]) -> Result<()> {
        ensure!(bytes.len() <= self.capacity, "a read runs past the end of its buffer");
        if self.residence == Residence::Host {
            // SAFETY: as in `write`.
            unsafe { std::ptr::copy_nonoverlapping(self.address as *const u8, bytes.as_mut_ptr(), bytes.len()) };
            return Ok(());
        }
        let stream = self.pool.context.enter()?;
        // SAFETY: the range is inside this allocation, and `bytes` is borrowed until the copy has ended.
        unsafe {
            check(
                "copying from the GPU",
                sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), self.address, bytes.len(), stream),
            )?;
            check("copying from the GPU", sys::cuStreamSynchronize(stream))
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.borrowed.is_some() {
            // Its owner may reuse it at once.
            _ = self.pool.wait_for_all();
            return;
        }
        let mut idle = self.pool.idle.lock();
        if self.residence == Residence::Device
            && idle.bytes + self.capacity <= self.pool.context.properties.memory / IDLE_SHARE
        {
            idle.bytes += self.capacity;
            idle.blocks.entry(self.capacity).or_default().push(self.address);
        } else {
            drop(idle);
            self.pool.free(self.address, self.residence);
        }
    }
}
