//! Pooled memory. All work is on one queue, so a freed block can be handed out again at once.
//!
//! An allocation that is larger than a binding is several buffers. Kernels cannot reach the host's memory, so what
//! should be there is on the device, and launches that write it end by copying it to a mirror that the host can map.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use rustc_hash::FxHashMap;
use tilewright_graph::{Error, Result, ensure};
use tilewright_kernel::{Residence, size_class};
use wgpu::{Buffer, BufferUsages as Use};

use crate::context::Context;

/// The most bytes in idle blocks, and in one allocation, which is the largest tensor.
const MAX_IDLE: usize = 1 << 30;
const MAX_BYTES: usize = 16 << 30;
/// Bytes cross the bus through staging buffers, which hold about this much at once. So weights are never held twice.
const MAX_STAGED: usize = 16 << 20;

const STORAGE: Use = Use::STORAGE.union(Use::COPY_SRC).union(Use::COPY_DST);
const READBACK: Use = Use::MAP_READ.union(Use::COPY_DST);

#[derive(Default)]
pub(crate) struct Idle {
    blocks: FxHashMap<(usize, Use), Vec<Block>>,
    bytes: usize,
    /// The bytes written since the last wait for them.
    staged: usize,
}

#[derive(Default)]
struct Block {
    /// No other block of the process has had it.
    serial: usize,
    buffers: Vec<Buffer>,
}

/// An allocation.
pub struct Memory {
    context: Arc<Context>,
    block: Block,
    class: (usize, Use),
    residence: Residence,
    mirror: OnceLock<Box<Memory>>,
    is_mirrored: AtomicBool,
}

impl Context {
    fn piece_bytes(&self) -> usize {
        self.adapter.capabilities.limits.binding_bytes
    }

    fn fresh(&self, (capacity, usage): (usize, Use), requested: usize) -> Result<Block> {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        let buffer = |start: usize| {
            let size = (capacity - start).min(self.piece_bytes()) as u64;
            let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
            self.attempt("allocating memory", requested, || self.device.create_buffer(&descriptor))
        };
        let buffers = (0..capacity).step_by(self.piece_bytes()).map(buffer).collect::<Result<_>>()?;
        Ok(Block { serial: SERIAL.fetch_add(1, Ordering::Relaxed), buffers })
    }

    /// Frees the idle blocks, which recorded launches hold too.
    fn trim(&self) {
        let mut idle = self.idle.lock();
        (idle.blocks, idle.bytes) = Default::default();
        drop(idle);
        self.repeats.clear();
    }
}

impl Memory {
    pub(crate) fn new(context: &Arc<Context>, bytes: usize, residence: Residence) -> Result<Memory> {
        Memory::of_use(context, bytes, STORAGE, residence)
    }

    fn of_use(context: &Arc<Context>, bytes: usize, usage: Use, residence: Residence) -> Result<Memory> {
        if bytes > MAX_BYTES.min(context.piece_bytes() * context.adapter.capabilities.limits.bindings) {
            return Err(context.out_of_memory(bytes));
        }
        // Large blocks are mostly weights, which are never reused, so they are not rounded up.
        let class = (if bytes > MAX_STAGED { bytes.next_multiple_of(1 << 16) } else { size_class(bytes) }, usage);
        let mut idle = context.idle.lock();
        let reused = idle.blocks.get_mut(&class).and_then(Vec::pop).inspect(|_| idle.bytes -= class.0);
        drop(idle);
        let block = match reused.map_or_else(|| context.fresh(class, bytes), Ok) {
            Err(Error::OutOfMemory { .. }) => {
                context.trim();
                context.wait().and_then(|()| context.fresh(class, bytes))
            }
            block => block,
        }?;
        Ok(Memory {
            context: context.clone(),
            block,
            class,
            residence,
            mirror: OnceLock::new(),
            is_mirrored: false.into(),
        })
    }

    /// Equal serial numbers mean the same buffers.
    pub(crate) fn serial(&self) -> usize {
        self.block.serial
    }

    /// Each buffer that holds some of these bytes: where its share starts in it, and which bytes that share is.
    pub(crate) fn pieces(&self, bytes: Range<usize>) -> impl Iterator<Item = (&Buffer, u64, Range<usize>)> {
        let step = self.context.piece_bytes();
        (0..).step_by(step).zip(&self.block.buffers).filter_map(move |(start, buffer)| {
            let share = bytes.start.max(start)..bytes.end.min(start + step);
            (!share.is_empty()).then(|| (buffer, (share.start - start) as u64, share))
        })
    }

    /// The buffer and its mirror, if it should be on the host.
    pub(crate) fn with_mirror(&self) -> Result<Option<[Buffer; 2]>> {
        if self.residence == Residence::Device || self.block.buffers.len() > 1 {
            return Ok(None);
        }
        let new = Memory::of_use(&self.context, self.class.0, READBACK, Residence::Host)?;
        let mirror = self.mirror.get_or_init(|| new.into());
        Ok(Some([self, mirror].map(|memory| memory.block.buffers[0].clone())))
    }

    /// Notes whether the last thing to write it also wrote its mirror.
    pub(crate) fn set_mirrored(&self, is_mirrored: bool) {
        self.is_mirrored.store(is_mirrored, Ordering::Relaxed);
    }

    pub(crate) fn clear(&self) -> Result<()> {
        self.set_mirrored(false);
        let buffers = self.block.buffers.iter();
        self.context
            .submit("clearing memory", |encoder| buffers.for_each(|buffer| encoder.clear_buffer(buffer, 0, None)))
    }

    /// Copies are of whole words, so up to three bytes after these become zeros.
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        ensure!(offset.saturating_add(bytes.len()) <= self.class.0, "a write runs past the end of its buffer");
        let ((words, rest), context, mut last) = (bytes.as_chunks::<4>(), &self.context, [0; 4]);
        last[..rest.len()].copy_from_slice(rest);
        self.set_mirrored(false);
        context.attempt("copying to the GPU", bytes.len(), || {
            for (start, bytes) in
                [(offset, words.as_flattened()), (offset + 4 * words.len(), &last[..rest.len().next_multiple_of(4)])]
            {
                for (buffer, at, share) in self.pieces(start..start + bytes.len()) {
                    context.queue.write_buffer(buffer, at, &bytes[share.start - start..share.end - start]);
                }
            }
        })?;
        let mut idle = context.idle.lock();
        idle.staged += bytes.len();
        if idle.staged < MAX_STAGED {
            return Ok(());
        }
        idle.staged = 0;
        drop(idle);
        context.submit("copying to the GPU", |_| {}).and_then(|()| context.wait())
    }

    pub(crate) fn read(&self, bytes: &mut [u8]) -> Result<()> {
        ensure!(bytes.len() <= self.class.0, "a read runs past the end of its buffer");
        if let Some(mirror) = self.mirror.get().filter(|_| self.is_mirrored.load(Ordering::Relaxed)) {
            return mirror.read_mapped(bytes);
        }
        for (start, bytes) in (0..).step_by(MAX_STAGED).zip(bytes.chunks_mut(MAX_STAGED)) {
            let staging = Memory::of_use(&self.context, bytes.len(), READBACK, Residence::Host)?;
            self.context.submit("copying from the GPU", |encoder| {
                for (buffer, at, share) in self.pieces(start..start + bytes.len().next_multiple_of(4)) {
                    let to = &staging.block.buffers[0];
                    encoder.copy_buffer_to_buffer(buffer, at, to, (share.start - start) as u64, share.len() as u64);
                }
            })?;
            staging.read_mapped(bytes)?;
        }
        Ok(())
    }

    fn read_mapped(&self, bytes: &mut [u8]) -> Result<()> {
        const DOING: &str = "copying from the GPU";
        let (context, buffer, (sender, receiver)) = (&self.context, &self.block.buffers[0], mpsc::channel());
        context
            .attempt(DOING, 0, || buffer.map_async(wgpu::MapMode::Read, .., move |result| _ = sender.send(result)))?;
        context.wait()?;
        // Another thread's wait may have taken the callback, and not have called it yet.
        receiver.recv().unwrap_or(Err(wgpu::BufferAsyncError)).map_err(|error| context.failure(DOING, error))?;
        let copied = buffer.get_mapped_range(..).map(|view| bytes.copy_from_slice(&view[..bytes.len()]));
        context.attempt(DOING, 0, || buffer.unmap())?;
        copied.map_err(|error| context.failure(DOING, error))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let (block, bytes) = (std::mem::take(&mut self.block), self.class.0);
        if self.context.idle.lock().bytes + bytes > MAX_IDLE {
            self.context.trim();
        }
        if bytes <= MAX_IDLE {
            let mut idle = self.context.idle.lock();
            idle.bytes += bytes;
            idle.blocks.entry(self.class).or_default().push(block);
        }
    }
}
