//! The frame in which each kernel is built: what it may know of its step, and how it gets buffers and sizes.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use tilewright_graph::{ALIGNMENT, DType, Engine, Result, Work, ensure};
use tilewright_kernel::{Array, Builder, Capabilities, Kernel, Usage, Val, Variable};

/// The largest size or position. Indices are u32, and kernels look a little past the end before they clamp.
pub const MAX_SIZE: usize = (1 << 32) - (1 << 24);

/// What a kernel may know of one of its step's inputs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Input {
    pub dtype: DType,
    pub is_weight: bool,
    /// No earlier step writes it.
    pub settled: bool,
}

/// All that decides a step's kernels.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Site<'a> {
    pub work: &'a Work,
    pub inputs: Vec<Input>,
    pub capabilities: Capabilities,
}

/// What one of a kernel's buffers is bound to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    Input(usize),
    Output(usize),
    Scratch(Region),
}

/// Some of the memory that a step's launches hand to each other, in bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Region {
    pub offset: usize,
    pub bytes: usize,
}

impl Region {
    /// Moves on to the next `bytes` bytes, and returns them.
    pub fn next(&mut self, bytes: usize) -> Region {
        *self = Region { offset: (self.offset + self.bytes).next_multiple_of(ALIGNMENT), bytes };
        *self
    }
}

/// One launch of a step, apart from its memory.
#[derive(Clone)]
pub struct Recipe {
    pub kernel: Arc<Kernel>,
    pub blocks: u32,
    pub slots: Vec<Slot>,
    pub arguments: Vec<u32>,
    pub scratch_bytes: usize,
    /// The matmul engine that it is, if any.
    pub engine: Option<Engine>,
}

/// How a kernel learns sizes, strides and constants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sizes {
    /// Compiled in: they come from weights.
    Fixed,
    /// As arguments, so that other shapes reuse the kernel.
    Variable,
}

/// A kernel being built for a step: it declares buffers as they are first used.
pub struct Frame<'k> {
    pub k: &'k Builder,
    pub site: &'k Site<'k>,
    sizes: Sizes,
    buffers: RefCell<Vec<(Slot, Array<'k>)>>,
    scratch_bytes: Cell<usize>,
    largest: Cell<usize>,
}

impl Site<'_> {
    /// Builds one kernel. `body` returns the number of blocks.
    pub fn kernel(
        &self,
        name: &'static str,
        threads: u32,
        sizes: Sizes,
        body: impl FnOnce(&Frame) -> usize,
    ) -> Result<Recipe> {
        debug_assert!(super::kernel_names().contains(&name) || matches!(self.work, Work::Custom(_)));
        let k = Builder::new(name, threads, self.capabilities);
        let (buffers, scratch_bytes, largest) = Default::default();
        let frame = Frame { k: &k, site: self, sizes, buffers, scratch_bytes, largest };
        let blocks = body(&frame);
        let fits = frame.largest.get() <= MAX_SIZE && blocks <= i32::MAX as usize;
        ensure!(fits, "`{}` is too large for a GPU, where sizes are at most {MAX_SIZE}", self.work);
        let (kernel, arguments) = k.finish()?;
        let slots = frame.buffers.borrow().iter().map(|(slot, _)| *slot).collect();
        Ok(Recipe {
            kernel: Arc::new(kernel),
            blocks: blocks as u32,
            slots,
            arguments,
            scratch_bytes: frame.scratch_bytes.get(),
            engine: None,
        })
    }

    /// A block size of at least `wanted` threads, or the largest that the device has.
    pub fn block_of(&self, wanted: usize) -> u32 {
        let Capabilities { subgroup, max_threads, .. } = self.capabilities;
        (wanted.min(max_threads as usize) as u32).next_multiple_of(subgroup.max(32))
    }
}

impl<'k> Frame<'k> {
    /// The buffer for a slot. Its first use decides its usage.
    fn buffer(&self, slot: Slot, dtype: DType, usage: Usage) -> Array<'k> {
        let mut buffers = self.buffers.borrow_mut();
        buffers.iter().find(|(known, _)| *known == slot).map(|(_, array)| *array).unwrap_or_else(|| {
            buffers.push((slot, self.k.buffer(dtype, usage)));
            buffers[buffers.len() - 1].1
        })
    }

    pub fn input(&self, index: usize) -> Array<'k> {
        self.input_as(index, |usage| usage)
    }

    pub fn input_as(&self, index: usize, adjust: impl FnOnce(Usage) -> Usage) -> Array<'k> {
        let Input { dtype, settled, .. } = self.site.inputs[index];
        self.buffer(Slot::Input(index), dtype, adjust(Usage { settled, ..Usage::READ }))
    }

    pub fn output(&self, index: usize, dtype: DType) -> Array<'k> {
        self.buffer(Slot::Output(index), dtype, Usage::WRITE)
    }

    /// `len` floats that one of the step's launches leaves for the next.
    pub fn scratch(&self, len: usize, usage: Usage) -> Array<'k> {
        self.region(Region { offset: 0, bytes: len * 4 }, DType::F32, usage)
    }

    /// One of several such arrays.
    pub fn region(&self, region: Region, dtype: DType, usage: Usage) -> Array<'k> {
        self.scratch_bytes.set(self.scratch_bytes.get().max(region.offset + region.bytes));
        self.largest.set(self.largest.get().max(region.bytes / dtype.size()));
        self.buffer(Slot::Scratch(region), dtype, usage)
    }

    /// A size that is an argument even where others are fixed.
    pub fn variable_size(&self, size: usize) -> Val<'k> {
        self.largest.set(self.largest.get().max(size));
        self.k.argument(DType::U32, size as u32)
    }

    /// A size or stride. Zero and one are always compiled in, since they remove work.
    pub fn size(&self, size: usize) -> Val<'k> {
        if size <= 1 || self.sizes == Sizes::Fixed && size <= MAX_SIZE {
            self.k.uint(size as u32)
        } else {
            self.variable_size(size)
        }
    }

    /// A constant of an expression.
    pub fn constant(&self, dtype: DType, word: u32) -> Val<'k> {
        if self.sizes == Sizes::Fixed || dtype == DType::Bool {
            self.k.constant(dtype, word)
        } else {
            self.k.argument(dtype.computed(), word)
        }
    }

    /// Variables that start at zero.
    pub fn zeros(&self, count: u32) -> Vec<Variable<'k>> {
        (0..count).map(|_| self.k.variable(self.k.float(0.0))).collect()
    }

    pub fn always(&self) -> Val<'k> {
        self.k.constant(DType::Bool, 1)
    }
}
