//! Attention over the paged cache, in three phases: store the new keys and values, attend, and join split ranges.
//!
//! A task takes a panel's worth of the queries that share a cached head, and walks their sequence a block of positions
//! at a time with a running softmax. When such tasks are too few for the threads, each takes a share of the positions.

mod inner;

use std::ops::Range;

use bytemuck::cast_slice;
use fearless_simd::dispatch;
use tilewright_graph::{PagedAttention, cast};

use self::inner::{BLOCK, Queries, Workspace};
use super::program::Program;
use super::rows::Softmax;
use super::{Io, Kernel, carve, carved, part, pieces, store};
use crate::Isa;
use crate::pool::Scratch;

pub struct AttentionKernel {
    work: PagedAttention,
    q: Program,
    /// For keys, then for values.
    new: [Program; 2],
    isa: Isa,
    /// Query heads per cached head.
    group: usize,
    /// Panels of queries per cached head, and tasks per panel.
    panels: usize,
    splits: usize,
    store_tasks: usize,
}

impl AttentionKernel {
    pub fn new(work: &PagedAttention, isa: Isa, threads: usize) -> Self {
        let (tokens, heads) = (work.q.dims[0], work.pool_shape.heads);
        let group = work.q.dims[1] / heads;
        let panels = (tokens * group).div_ceil(2 * isa.lanes());
        AttentionKernel {
            work: work.clone(),
            q: Program::new(&work.q, isa),
            new: [&work.k, &work.v].map(|expr| Program::new(expr, isa)),
            isa,
            group,
            panels,
            splits: if panels * heads < 4 * threads { threads } else { 1 },
            store_tasks: tokens.div_ceil(8).min(2 * heads),
        }
    }

    fn tokens(&self) -> usize {
        self.work.q.dims[0]
    }

    /// A token's page table and position, unless it is padding.
    fn locate<'a>(&self, io: &'a Io, token: usize) -> Option<(&'a [u32], usize)> {
        let ([sequences, pages], word) =
            (self.work.table_shape, |input: usize| io.inputs[input].get::<u32>(token, 1)[0] as usize);
        let (sequence, position) = (word(self.work.sequences), word(self.work.positions));
        let is_real = sequence < sequences && position < pages * self.work.pool_shape.page_size;
        is_real.then(|| (io.inputs[self.work.tables].get(sequence * pages, pages), position))
    }

    fn store_new(&self, task: usize, io: &Io, scratch: &mut [u32]) {
        let shape = self.work.pool_shape;
        for (which, head) in part(2 * shape.heads, self.store_tasks, task).map(|index| (index % 2, index / 2)) {
            for (token, (table, position)) in
                (0..self.tokens()).filter_map(|token| Some((token, self.locate(io, token)?)))
            {
                let words = self.new[which].run(&io.inputs, token * shape.heads + head, 0..shape.dim, scratch);
                let key = shape.key(table[position / shape.page_size] as usize, head, position % shape.page_size);
                // SAFETY: one task stores all of a head's keys, or all its values, whatever the tables say.
                unsafe {
                    store(
                        self.isa,
                        io.inputs[self.work.pool],
                        self.work.k.dtype(),
                        key + which * shape.value_offset(),
                        words,
                    )
                };
            }
        }
    }

    /// The row of q for the `query`th of those that share cached `head`.
    fn row(&self, head: usize, query: usize) -> usize {
        (query / self.group * self.work.pool_shape.heads + head) * self.group + query % self.group
    }

    fn attend(&self, task: usize, io: &Io, mut rest: &mut [u32]) {
        let (shape, width) = (self.work.pool_shape, 2 * self.isa.lanes());
        // Later queries see more positions, so they go first.
        let (split, head, panel) =
            (task % self.splits, task / self.splits % shape.heads, self.panels - 1 - task / self.splits / shape.heads);
        let mut space = Workspace::carve(&mut rest, shape.dim, width);
        let (mut first, end) = (panel * width, (self.tokens() * self.group).min((panel + 1) * width));
        while first < end {
            let table_of = |query: usize| self.locate(io, query / self.group).map(|(table, _)| table);
            let same = |query: &usize| table_of(*query).map(<[u32]>::as_ptr) == table_of(first).map(<[u32]>::as_ptr);
            let run = first..first + (first..end).take_while(same).count();
            let mut queries = Queries::new(run.len());
            for (i, query) in run.clone().enumerate() {
                queries.ends[i] = self.locate(io, query / self.group).map_or(0, |(_, position)| position as u32 + 1);
                let q = self.q.run(&io.inputs, self.row(head, query), 0..shape.dim, rest);
                space.start(&queries, i, cast_slice(q), f32::from_bits(self.work.scale_bits));
            }
            let len = queries.ends.iter().max().map_or(0, |&end| end as usize);
            let table = table_of(first).unwrap_or_default();
            for block in pieces(part(len, self.splits, split), BLOCK) {
                dispatch!(self.isa.0, simd => {
                    self.fetch(io, table, head, block.clone(), &mut space);
                    space.absorb(simd, &mut queries, block);
                });
            }
            for (i, query) in run.clone().enumerate() {
                self.deliver(io, self.row(head, query), split, queries.softmax(i), space.result(&queries, i), rest);
            }
            first = run.end;
        }
    }

    /// Widens a block of keys and values into the workspace.
    #[inline(always)]
    fn fetch(&self, io: &Io, table: &[u32], head: usize, positions: Range<usize>, space: &mut Workspace) {
        let (shape, dtype, pool) = (self.work.pool_shape, self.work.k.dtype(), &io.inputs[self.work.pool]);
        let (row_bytes, mut position) = (shape.dim * dtype.size(), positions.start);
        while position < positions.end {
            let slot = position % shape.page_size;
            let (count, key) = (
                (shape.page_size - slot).min(positions.end - position),
                shape.key(table[position / shape.page_size] as usize, head, slot),
            );
            for which in 0..2 {
                let rows = pool.get((key + which * shape.value_offset()) * dtype.size(), count * row_bytes);
                space.fill(which, position - positions.start, dtype, rows);
            }
            position += count;
        }
    }

    /// Stores a query's result, or its partial one if other tasks have the rest.
    fn deliver(&self, io: &Io, row: usize, split: usize, softmax: Softmax, sums: &mut [f32], scratch: &mut [u32]) {
        if self.splits == 1 {
            return self.finish(io, row, softmax, sums, scratch);
        }
        let len = sums.len() + 2;
        // SAFETY: each row and split belongs to one task.
        let partial: &mut [f32] = unsafe { io.shared.get_mut((row * self.splits + split) * len, len) };
        partial[..2].copy_from_slice(&[softmax.max, softmax.total]);
        partial[2..].copy_from_slice(sums);
    }

    fn join(&self, task: usize, io: &Io, mut rest: &mut [u32]) {
        let dim = self.work.pool_shape.dim;
        let sums: &mut [f32] = carve(&mut rest, dim);
        for row in task * self.work.q.dims[1]..(task + 1) * self.work.q.dims[1] {
            let mut softmax = Softmax::EMPTY;
            sums.fill(0.0);
            dispatch!(self.isa.0, _simd => {
                for partial in io.shared.get::<f32>(row * self.splits * (dim + 2), self.splits * (dim + 2)).chunks(dim + 2) {
                    let [old, new] = softmax.join(Softmax { max: partial[0], total: partial[1] });
                    sums.iter_mut().zip(&partial[2..]).for_each(|(sum, value)| *sum = *sum * old + value * new);
                }
            });
            self.finish(io, row, softmax, sums, rest);
        }
    }

    fn finish(&self, io: &Io, row: usize, softmax: Softmax, sums: &mut [f32], scratch: &mut [u32]) {
        let (words, scale) = (&mut scratch[..sums.len()], if softmax.total == 0.0 { 0.0 } else { 1.0 / softmax.total });
        sums.iter_mut().for_each(|sum| *sum *= scale);
        cast(tilewright_graph::DType::F32, self.work.output, words, cast_slice(sums));
        // SAFETY: each row is finished by one task.
        unsafe { store(self.isa, io.outputs[0], self.work.output, row * words.len(), words) };
    }
}

impl Kernel for AttentionKernel {
    fn phases(&self) -> Vec<usize> {
        let attend = self.panels * self.work.pool_shape.heads * self.splits;
        vec![self.store_tasks, attend, if self.splits > 1 { self.tokens() } else { 0 }]
    }

    fn scratch_words(&self) -> usize {
        let dim = self.work.pool_shape.dim;
        let programs = self.new.iter().chain([&self.q]).map(Program::scratch_words);
        Workspace::words(dim, 2 * self.isa.lanes()) + programs.fold(carved(dim), usize::max)
    }

    fn shared_bytes(&self) -> usize {
        if self.splits > 1 { self.work.q.rows() * self.splits * (self.work.pool_shape.dim + 2) * 4 } else { 0 }
    }

    fn run(&self, phase: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        [Self::store_new, Self::attend, Self::join][phase](self, task, io, scratch.block.as_mut());
    }
}
