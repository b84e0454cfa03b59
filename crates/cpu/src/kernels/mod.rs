//! The kernels: one for each kind of step.

mod attention;
mod bytes;
mod column;
mod fold;
mod lines;
mod map;
mod matmul;
mod micro;
mod pack;
mod pick;
mod program;
mod reduce;
mod scan;
mod scatter;
mod sliding;
mod softmax;
mod sort;
mod streams;
mod threshold;
mod transpose;
mod user;
mod words;

use std::ops::Range;

use tilewright_graph::{Engine, Error, Expr, Plan, Result, Role, Step, Tiling, Work, ensure};

use self::attention::AttentionKernel;
pub use self::pack::Packing;
use self::words::{convert, copy, decode, store};
use crate::Isa;
use crate::memory::Region;
use crate::pool::Scratch;

/// A step's memory.
pub struct Io {
    /// The step's inputs, and after them `shared`, so that expressions can load from it.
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

pub fn choose(plan: &Plan, step: &Step, isa: Isa, threads: usize) -> Result<Box<dyn Kernel>> {
    Ok(match &step.work {
        Work::Map(work) => match reduce::ReduceKernel::new(work, step.inputs.len(), isa, threads) {
            Some(kernel) => Box::new(kernel),
            None => Box::new(map::MapKernel::new(work, isa, threads)),
        },
        Work::Assemble(parts) => Box::new(map::MapKernel::assembling(parts, isa, threads)),
        Work::Matmul(work) => {
            let Tiling { engine, tile } = work.tiling;
            if let Some(engine) = engine {
                ensure!(engine == Engine::Simd, "the CPU has no {engine:?} engine: it has only Simd");
            }
            if let Some([rows, columns]) = tile {
                let why = format!("the CPU has no tile of {rows}x{columns}: its Simd engine chooses its own tiles");
                return Err(Error::Invalid(why));
            }
            let is_weight = |input: usize| plan.values[step.inputs[input]].role == Role::Weight;
            Box::new(matmul::MatmulKernel::new(work, is_weight, isa, threads))
        }
        Work::Sliding(work) => {
            let is_weight = |input: usize| plan.values[step.inputs[input]].role == Role::Weight;
            Box::new(sliding::SlidingKernel::new(work, step.inputs.len(), is_weight, isa, threads))
        }
        Work::Scan(work) => Box::new(scan::ScanKernel::new(work, isa, threads)),
        Work::Scatter(work) => Box::new(scatter::ScatterKernel::new(work, isa, threads)),
        Work::Sort(work) => Box::new(sort::SortKernel::new(work, isa, threads)),
        Work::Threshold(work) => Box::new(threshold::ThresholdKernel::new(work, isa, threads)),
        Work::Attention(work) => Box::new(AttentionKernel::new(attention::Dense::new(work, isa), isa, threads)),
        Work::PagedAttention(work) => Box::new(AttentionKernel::new(attention::Paged::new(work, isa), isa, threads)),
        Work::Custom(work) => Box::new(user::UserKernel::new(work, isa, threads)?),
        Work::Pick(work) => Box::new(pick::PickKernel::new(work, isa)),
    })
}

/// Evaluates `$body` with `$t` as the unsigned integer of `$size` bytes.
macro_rules! by_size {
    ($size:expr, $t:ident => $body:expr) => {
        by_size!($size, $t => $body, 1 u8, 2 u16, 4 u32, _ u64)
    };
    ($size:expr, $t:ident => $body:expr, $($bytes:tt $integer:ty),*) => {
        match $size {
            $($bytes => {
                type $t = $integer;
                $body
            })*
        }
    };
}
use by_size;

/// The tasks that are worth making of a pass over an expression's space.
fn tasks_for(expr: &Expr, threads: usize) -> usize {
    /// Terms times elements that are worth handing to another thread.
    const MIN_TASK: usize = 32 << 10;
    let work = (expr.rows() * expr.width()).saturating_mul(expr.terms.len());
    // A small job has one task for each thread, which finds the same data in its cache from run to run.
    let each = if threads == 1 { 1 } else { (work / (64 * MIN_TASK * threads)).clamp(1, 4) };
    (work / MIN_TASK).clamp(1, each * threads)
}

/// The `index`th of `parts` nearly equal parts of `0..len`.
pub fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| index * (len / parts) + index.min(len % parts);
    edge(index)..edge(index + 1)
}

/// Each thread's tasks as its home in the pool, with empty ones added to make those equally long.
fn in_homes<T: Default>(mut homes: Vec<Vec<T>>) -> Vec<T> {
    homes.retain(|tasks| !tasks.is_empty());
    let most = homes.iter().map(Vec::len).max().unwrap_or(0);
    homes.iter_mut().for_each(|tasks| tasks.resize_with(most, T::default));
    homes.into_iter().flatten().collect()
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
