//! Copies the base, then applies the updates. One task has all the updates that can meet, and takes them in order.

use bytemuck::{cast_slice, cast_slice_mut};
use tilewright_graph::{DType, ReduceOp, Scatter, TermOp};

use super::fold::{Number, specialised};
use super::lines::Lines;
use super::map::Piece;
use super::program::{Program, STRETCH, arithmetic};
use super::{Io, Kernel, by_size, carve, convert, decode, store};
use crate::Isa;
use crate::memory::Region;
use crate::pool::Scratch;

/// Updates that share an index are applied as vectors from this many.
const MIN_RUN: usize = 16;

pub struct ScatterKernel {
    join: Option<ReduceOp>,
    base: Piece,
    base_tasks: usize,
    indices: Program,
    updates: Program,
    /// Whether neighbouring columns have the same index.
    has_runs: bool,
    lines: Lines,
    isa: Isa,
}

/// Where some updates go.
struct Places<'a> {
    to: Region,
    indices: &'a [u32],
    /// The first update's element if its index is 0, and the steps for an index and for the next update.
    first: usize,
    stride: usize,
    step: usize,
    limit: usize,
}

impl Places<'_> {
    /// Each update that is inside the base, and its element.
    #[inline(always)]
    fn iter(&self) -> impl Iterator<Item = (usize, usize)> {
        let inside = self.indices.iter().enumerate().filter(|(_, index)| (**index as usize) < self.limit);
        inside.map(|(i, &index)| (i, self.first + index as usize * self.stride + i * self.step))
    }

    #[inline(always)]
    fn update<T: bytemuck::Pod>(&self, updates: &[T], join: impl Fn(T, T) -> T) {
        for (i, element) in self.iter() {
            // SAFETY: the task has this element's whole line.
            let slot: &mut T = unsafe { &mut self.to.get_mut(element, 1)[0] };
            *slot = join(*slot, updates[i]);
        }
    }
}

impl ScatterKernel {
    pub fn new(work: &Scatter, isa: Isa, threads: usize) -> Self {
        let (base, lines) = (Piece::dense(&work.base, false, isa), Lines::new(&work.updates, threads));
        ScatterKernel {
            join: work.join,
            base_tasks: base.tasks(threads),
            base,
            indices: lines.program(&work.indices, isa),
            updates: lines.program(&work.updates, isa),
            has_runs: lines.inner >= MIN_RUN && work.indices.uniform_terms()[work.indices.result()],
            lines,
            isa,
        }
    }

    /// Applies updates to neighbouring elements.
    fn update_run(&self, to: Region, first: usize, updates: &[u32], spare: &mut [u32]) {
        let (dtype, mut words) = (self.updates.expr.dtype(), updates);
        if let Some(op) = self.join {
            let (old, joined) = spare[..2 * updates.len()].split_at_mut(updates.len());
            decode(self.isa, dtype, to.get(first * dtype.size(), updates.len() / dtype.words() * dtype.size()), old);
            arithmetic::apply(self.isa, &TermOp::Binary(op.join(), 0, 0), [dtype; 2], [old, updates, &[]], joined);
            convert(self.isa, dtype.computed(), dtype, old, joined);
            words = old;
        }
        // SAFETY: the task has these elements' whole lines.
        unsafe { store(self.isa, to, dtype, first, words) };
    }

    fn update(&self, places: &Places, updates: &[u32], spare: &mut [u32]) {
        #[inline(always)]
        fn joined<T: Number>(op: ReduceOp, places: &Places, updates: &[u32]) {
            places.update::<T>(cast_slice(updates), |old, new| old.join(op, new));
        }
        let dtype = self.updates.expr.dtype();
        match self.join {
            _ if self.has_runs => {
                let run = Places { indices: &places.indices[..1], ..*places };
                run.iter().for_each(|(_, first)| self.update_run(places.to, first, updates, spare));
            }
            None => {
                let bytes = &mut cast_slice_mut(spare)[..places.indices.len() * dtype.size()];
                dtype.encode(updates, bytes);
                by_size!(dtype.size(), T => places.update::<T>(cast_slice(bytes), |_, new| new));
            }
            Some(op) if dtype.size() >= 4 => specialised!(dtype, joined(op, places, updates)),
            Some(_) => {
                places.iter().for_each(|(i, element)| self.update_run(places.to, element, &updates[i..=i], spare))
            }
        }
    }
}

impl Kernel for ScatterKernel {
    fn phases(&self) -> Vec<usize> {
        vec![self.base_tasks, self.lines.tasks]
    }

    fn scratch_words(&self) -> usize {
        self.base.program.scratch_words().max(4 * STRETCH + self.indices.scratch_words() + self.updates.scratch_words())
    }

    fn run(&self, phase: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        let (mut rest, to) = (scratch.block.as_mut(), io.outputs[0]);
        if phase == 0 {
            return self.base.run([task, self.base_tasks], &io.inputs, to, rest);
        }
        let (spare, for_indices) = (carve(&mut rest, 4 * STRETCH), carve(&mut rest, self.indices.scratch_words()));
        let (limit, inner) = (self.base.program.expr.dims[1], self.lines.inner);
        self.lines.tiles(task, |tile, [outer, _]| {
            let indices = self.indices.run(&io.inputs, tile, for_indices).chunks_exact(tile.columns.len());
            let updates = self.updates.run(&io.inputs, tile, rest);
            for (row, (indices, updates)) in
                indices.zip(updates.chunks_exact(updates.len() / tile.rows.len())).enumerate()
            {
                let (first, step) = if inner == 1 {
                    ((outer + row) * limit, 0)
                } else {
                    (outer * limit * inner + tile.columns.start, 1)
                };
                self.update(&Places { to, indices, first, stride: inner, step, limit }, updates, spare);
            }
        });
    }
}
