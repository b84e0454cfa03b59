//! Attention, in three phases: store new keys and values, attend, and join split ranges.
//!
//! A task takes a panel's worth of the queries that share a head of keys, and walks the positions that they see a block
//! at a time with a running softmax. When such tasks are too few for the threads, each takes a share of the positions.

mod dense;
mod inner;
mod paged;

use std::ops::Range;

use bytemuck::cast_slice;
use tilewright_graph::DType;

pub use self::dense::Dense;
use self::inner::{BLOCK, Queries, Workspace};
pub use self::paged::Paged;
use super::program::{Program, Tile};
use super::softmax::Softmax;
use super::{Io, Kernel, carve, carved, convert, part, store};
use crate::isa::{Isa, dispatch};
use crate::pool::Scratch;

/// What the two kinds of attention have in common.
pub struct Problem {
    q: Program,
    /// Added to the scores. It has q's rows.
    mask: Option<Program>,
    /// Heads of keys, over the whole batch, and the queries that share each.
    heads: usize,
    queries: usize,
    /// The most positions that a query can see.
    positions: usize,
    /// The sizes of a key and of a value.
    dims: [usize; 2],
    scale: f32,
    soft_cap: Option<f32>,
    output: DType,
}

/// Where keys and values come from. Queries are numbered among those that share a head.
pub trait Source: Send + Sync {
    fn problem(&self) -> &Problem;
    fn scratch_words(&self) -> usize;
    /// The tasks that store new keys and values.
    fn store_tasks(&self) -> usize {
        0
    }
    fn store(&self, _task: usize, _io: &Io, _scratch: &mut [u32]) {}
    /// A query's row of q and of the output.
    fn row(&self, head: usize, query: usize) -> usize;
    /// The sequence that a query looks at, and the positions that it sees.
    fn visible(&self, io: &Io, query: usize) -> (usize, Range<usize>);
    /// Fills the workspace's block with keys and values.
    fn fetch(
        &self,
        io: &Io,
        sequence_and_head: [usize; 2],
        positions: Range<usize>,
        space: &mut Workspace,
        scratch: &mut [u32],
    );
}

pub struct AttentionKernel<K> {
    source: K,
    isa: Isa,
    /// Panels of queries per head, and tasks per panel.
    panels: usize,
    splits: usize,
    /// The mask is the same for all heads and queries of a sequence, as that of padding is.
    shares_mask: bool,
}

impl<K: Source> AttentionKernel<K> {
    pub fn new(source: K, isa: Isa, threads: usize) -> Self {
        let Problem { heads, queries, positions, .. } = *source.problem();
        let panels = queries.div_ceil(2 * isa.lanes());
        let mut views =
            source.problem().mask.iter().flat_map(|mask| &mask.expr.terms).filter_map(|term| term.op.view());
        let shares_mask = views.all(|view| view.strides[1..3] == [0, 0]);
        AttentionKernel {
            source,
            shares_mask,
            isa,
            panels,
            splits: if panels * heads < 4 * threads && positions > 2 * BLOCK { threads } else { 1 },
        }
    }

    fn attend(&self, task: usize, io: &Io, mut rest: &mut [u32]) {
        let (problem, width) = (self.source.problem(), 2 * self.isa.lanes());
        // A head's panels follow each other while its keys are in cache. Later ones see more positions, and go first.
        let (split, head, panel) =
            (task % self.splits, task / self.splits / self.panels, self.panels - 1 - task / self.splits % self.panels);
        let mut space = Workspace::carve(&mut rest, problem, self.isa);
        let (mut first, end) = (panel * width, problem.queries.min((panel + 1) * width));
        while first < end {
            let (sequence, mut queries) = (self.source.visible(io, first).0, Queries::new());
            let visible = (first..end).map(|query| self.source.visible(io, query));
            visible.take_while(|(other, _)| *other == sequence).for_each(|(_, positions)| queries.push(positions));
            let rows = (first..first + queries.count).map(|query| self.source.row(head, query));
            for (i, row) in rows.clone().enumerate() {
                problem.q.run_into(&io.inputs, &Tile::row(row, 0..problem.dims[0]), rest, space.query(i));
            }
            space.start(&queries);
            let all = queries.span();
            // Blocks start where pages do.
            let blocks = all.start / BLOCK..all.end.div_ceil(BLOCK);
            for block in part(blocks.len(), self.splits, split).map(|index| (blocks.start + index) * BLOCK) {
                let block = block.max(all.start)..all.end.min(block + BLOCK);
                if block.is_empty() {
                    continue;
                }
                if let Some(mask) = &problem.mask {
                    for (i, row) in rows.clone().enumerate().take(if self.shares_mask { 1 } else { width }) {
                        mask.run_into(&io.inputs, &Tile::row(row, block.clone()), rest, space.mask(i));
                    }
                    if self.shares_mask {
                        space.share_mask(&queries);
                    }
                    if space.is_hidden(&queries, block.len()) {
                        continue;
                    }
                }
                self.source.fetch(io, [sequence, head], block.clone(), &mut space, rest);
                space.absorb(&mut queries, block);
            }
            for ((i, row), sums) in rows.enumerate().zip(space.results()) {
                self.deliver(io, row, split, queries.softmax(i), sums, rest);
            }
            first += queries.count;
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

    fn join_tasks(&self) -> usize {
        if self.splits > 1 { self.source.problem().q.expr.rows().div_ceil(32) } else { 0 }
    }

    fn join(&self, task: usize, io: &Io, mut rest: &mut [u32]) {
        let Problem { q, dims: [_, dim], .. } = self.source.problem();
        let sums: &mut [f32] = carve(&mut rest, *dim);
        for row in part(q.expr.rows(), self.join_tasks(), task) {
            let mut softmax = Softmax::EMPTY;
            sums.fill(0.0);
            dispatch!(self.isa, _simd => {
                for partial in io.shared.get::<f32>(row * self.splits * (dim + 2), self.splits * (dim + 2)).chunks(dim + 2) {
                    let [old, new] = softmax.join(Softmax { max: partial[0], total: partial[1] });
                    sums.iter_mut().zip(&partial[2..]).for_each(|(sum, value)| *sum = *sum * old + value * new);
                }
            });
            self.finish(io, row, softmax, sums, rest);
        }
    }

    fn finish(&self, io: &Io, row: usize, softmax: Softmax, sums: &mut [f32], scratch: &mut [u32]) {
        let (words, output) = (&mut scratch[..sums.len()], self.source.problem().output);
        if softmax.total == 0.0 {
            sums.fill(0.0);
        } else {
            let scale = 1.0 / softmax.total;
            dispatch!(self.isa, _simd => sums.iter_mut().for_each(|sum| *sum *= scale));
        }
        convert(self.isa, DType::F32, output, words, cast_slice(sums));
        // SAFETY: each row is finished by one task.
        unsafe { store(self.isa, io.outputs[0], output, row * words.len(), words) };
    }
}

impl<K: Source> Kernel for AttentionKernel<K> {
    fn phases(&self) -> Vec<usize> {
        vec![self.source.store_tasks(), self.panels * self.source.problem().heads * self.splits, self.join_tasks()]
    }

    fn scratch_words(&self) -> usize {
        let problem = self.source.problem();
        let programs = problem.mask.iter().chain([&problem.q]).map(Program::scratch_words);
        Workspace::words(problem, self.isa)
            + programs.fold(carved(problem.dims[1]).max(self.source.scratch_words()), usize::max)
    }

    fn shared_bytes(&self) -> usize {
        let Problem { q, dims: [_, dim], .. } = self.source.problem();
        if self.splits > 1 { q.expr.rows() * self.splits * (dim + 2) * 4 } else { 0 }
    }

    fn run(&self, phase: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        match phase {
            0 => self.source.store(task, io, scratch.block.as_mut()),
            1 => self.attend(task, io, scratch.block.as_mut()),
            _ => self.join(task, io, scratch.block.as_mut()),
        }
    }
}
