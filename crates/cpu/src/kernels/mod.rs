//! The kernels: one for each kind of step.

mod attention;
mod map;
mod matmul;
mod micro;
mod pack;
mod pick;
mod program;
mod rows;

use std::ops::Range;

use tilewright_graph::{DType, Plan, Role, Step, Work};

pub use self::pack::Packing;
use crate::Isa;
use crate::memory::Region;
use crate::pool::Scratch;

/// A step's memory.
pub struct Io {
    pub inputs: Vec<Region>,
    pub outputs: Vec<Region>,
    /// The packed form of each of [`Kernel::weights`].
    pub weights: Vec<Region>,
    /// What one phase leaves for the next.
    pub shared: Region,
}

/// A step as phases of independent tasks.
pub trait Kernel: Send + Sync {
    /// The number of tasks in each phase.
    fn phases(&self) -> Vec<usize>;
    /// The scratch that a task needs.
    fn scratch_words(&self) -> usize;
    /// The size of [`Io::shared`].
    fn shared_bytes(&self) -> usize {
        0
    }
    /// The inputs that it wants packed ahead of time.
    fn weights(&self) -> Vec<(usize, &Packing)> {
        Vec::new()
    }
    /// Whether it reads this input as it is stored.
    fn reads_plain(&self, _input: usize) -> bool {
        true
    }
    fn run(&self, phase: usize, task: usize, io: &Io, scratch: &mut Scratch);
}

pub fn choose(plan: &Plan, step: &Step, isa: Isa, threads: usize) -> Box<dyn Kernel> {
    match &step.work {
        Work::Map(work) => Box::new(map::MapKernel::new(work, isa, threads)),
        Work::Matmul(work) => {
            let is_weight = |input: usize| plan.values[step.inputs[input]].role == Role::Weight;
            Box::new(matmul::MatmulKernel::new(work, is_weight, isa, threads))
        }
        Work::PagedAttention(work) => Box::new(attention::AttentionKernel::new(work, isa, threads)),
        Work::Pick(work) => Box::new(pick::PickKernel::new(work, isa)),
        _ => todo!(),
    }
}

/// The `index`th of `parts` nearly equal parts of `0..len`.
fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| index * (len / parts) + index.min(len % parts);
    edge(index)..edge(index + 1)
}

/// Consecutive ranges of at most `size` that cover `range`.
fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Takes the first `words` of `rest`, and leaves the remainder on a cache line.
fn carve<'a, T: bytemuck::Pod>(rest: &mut &'a mut [u32], words: usize) -> &'a mut [T] {
    let (taken, remainder) = std::mem::take(rest).split_at_mut(carved(words));
    *rest = remainder;
    bytemuck::cast_slice_mut(&mut taken[..words])
}

/// The room that [`carve`] uses for this many words.
fn carved(words: usize) -> usize {
    words.next_multiple_of(16)
}

/// Stores words as elements of `dtype`, from the `first`th.
///
/// # Safety
/// No other task of the phase touches those elements.
unsafe fn store(isa: Isa, to: Region, dtype: DType, first: usize, words: &[u32]) {
    // SAFETY: the caller's.
    let bytes = unsafe { to.get_mut(first * dtype.size(), words.len() * dtype.size()) };
    fearless_simd::dispatch!(isa.0, _simd => dtype.encode(words, bytes));
}
