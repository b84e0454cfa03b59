//! Attention, in three phases: store new keys and values, attend, and join split ranges.
//!
//! A task takes a bunch of panels of the queries that share a head of keys, and walks the positions that they see a block
//! at a time with a running softmax. When panels are too few for the threads, each task takes a share of the positions.

mod dense;
mod inner;
mod paged;

use std::ops::Range;

use bytemuck::cast_slice;
use smallvec::SmallVec;
use tilewright_graph::DType;

pub use self::dense::Dense;
use self::inner::{BLOCK, Queries, Workspace};
pub use self::paged::Paged;
use super::program::{Program, Tile};
use super::softmax::Softmax;
use super::{Io, Kernel, carve, carved, convert, copy, part, store};
use crate::isa::{Isa, dispatch};
use crate::pool::Scratch;

/// The most panels that share one copy of a block.
const MAX_PANELS: usize = 4;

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
    /// The heads and the queries of a sequence, if the output has each query's heads side by side.
    joined: Option<[usize; 2]>,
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
    /// A query's row of q.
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
    /// Bunches of queries per head, panels per bunch, and tasks per bunch.
    bunches: usize,
    panels: usize,
    splits: usize,
    /// The mask is the same for all heads and queries of a sequence, as that of padding is.
    shares_mask: bool,
}

impl<K: Source> AttentionKernel<K> {
    pub fn new(source: K, isa: Isa, threads: usize) -> Self {
        let Problem { heads, queries, positions, .. } = *source.problem();
        let panels = queries.div_ceil(2 * isa.lanes());
        let bunched = (panels * heads / (8 * threads)).min(panels).clamp(1, MAX_PANELS);
        let mut views =
            source.problem().mask.iter().flat_map(|mask| &mask.expr.terms).filter_map(|term| term.op.view());
        let shares_mask = views.all(|view| view.strides[1..3] == [0, 0]);
        AttentionKernel {
            source,
            shares_mask,
            isa,
            bunches: panels.div_ceil(bunched),
            panels: bunched,
            splits: if panels * heads < 4 * threads && positions > 2 * BLOCK { threads } else { 1 },
        }
    }

    fn attend(&self, task: usize, io: &Io, mut rest: &mut [u32]) {
        let (problem, width) = (self.source.problem(), 2 * self.isa.lanes());
        // A head's bunches follow each other while its keys are in cache. Later ones see more positions, and go first.
        let (split, head, bunch) = (
            task % self.splits,
            task / self.splits / self.bunches,
            self.bunches - 1 - task / self.splits % self.bunches,
        );
        let mut spaces = SmallVec::<_, MAX_PANELS>::from_iter(
            (0..self.panels).map(|_| Workspace::carve(&mut rest, problem, self.isa)),
        );
        let (mut first, end) = (bunch * self.panels * width, problem.queries.min((bunch + 1) * self.panels * width));
        while first < end {
            let (sequence, mut panels) = (self.source.visible(io, first).0, SmallVec::<_, MAX_PANELS>::new());
            for space in &mut spaces {
                let mut queries = Queries::new(first);
                let visible = (first..end.min(first + width)).map(|query| self.source.visible(io, query));
                visible.take_while(|(other, _)| *other == sequence).for_each(|(_, positions)| queries.push(positions));
                // A few queries take their keys in another form, so they go alone.
                if !panels.is_empty() && !space.goes_across(&queries) {
                    break;
                }
                self.load_queries(io, head, &queries, space, rest);
                space.start(&queries);
                first += queries.count;
                panels.push(queries);
            }
            self.walk(io, [sequence, head, split], &mut panels, &mut spaces, rest);
            for (queries, space) in panels.iter().zip(&mut spaces) {
                for ((i, row), sums) in self.rows(head, queries).enumerate().zip(space.results()) {
                    self.deliver(io, row, split, queries.softmax(i), sums, rest);
                }
            }
        }
    }

    fn load_queries(&self, io: &Io, head: usize, queries: &Queries, space: &mut Workspace, scratch: &mut [u32]) {
        let (q, dim) = (&self.source.problem().q, self.source.problem().dims[0]);
        let plain = q.expr.as_load().filter(|(_, view)| view.column_stride() == 1 && q.expr.dtype() == DType::F32);
        dispatch!(self.isa, _simd => for (i, row) in self.rows(head, queries).enumerate() {
            match plain {
                Some((input, view)) => copy(io.inputs[input].get(view.position(q.expr.outer_dims(), row), dim), &mut space.query(i)[..dim]),
                None => q.run_into(&io.inputs, &Tile::row(row, 0..dim), scratch, space.query(i)),
            }
        })
    }

    fn rows(&self, head: usize, queries: &Queries) -> impl Iterator<Item = usize> {
        (queries.first..queries.first + queries.count).map(move |query| self.source.row(head, query))
    }

    /// Takes panels through a split's blocks. The first that needs a block fetches it, and hands it on.
    fn walk(&self, io: &Io, at: [usize; 3], panels: &mut [Queries], spaces: &mut [Workspace], scratch: &mut [u32]) {
        let ([sequence, head, split], spans) =
            (at, SmallVec::<_, MAX_PANELS>::from_iter(panels.iter().map(Queries::span)));
        let all = spans.iter().fold(spans[0].clone(), |all, span| all.start.min(span.start)..all.end.max(span.end));
        // Blocks start where pages do.
        let blocks = all.start / BLOCK..all.end.div_ceil(BLOCK);
        for block in part(blocks.len(), self.splits, split).map(|index| (blocks.start + index) * BLOCK) {
            let block = block.max(all.start)..all.end.min(block + BLOCK);
            let mut holder: Option<&mut Workspace> = None;
            for ((queries, span), space) in panels.iter_mut().zip(&spans).zip(spaces.iter_mut()) {
                let is_seen = block.start.max(span.start) < block.end.min(span.end);
                if !is_seen || !self.mask(io, head, queries, &block, space, scratch) {
                    continue;
                }
                match holder {
                    Some(holder) => space.take_block(holder),
                    None => self.source.fetch(io, [sequence, head], block.clone(), space, scratch),
                }
                space.absorb(queries, block.clone());
                holder = Some(space);
            }
        }
    }

    /// Gives the workspace any masks for a block, and says whether they leave some of it to see.
    fn mask(
        &self,
        io: &Io,
        head: usize,
        queries: &Queries,
        block: &Range<usize>,
        space: &mut Workspace,
        scratch: &mut [u32],
    ) -> bool {
        let Some(mask) = &self.source.problem().mask else { return true };
        let distinct = if self.shares_mask { 1 } else { queries.count };
        for (i, row) in self.rows(head, queries).enumerate().take(distinct) {
            mask.run_into(&io.inputs, &Tile::row(row, block.clone()), scratch, space.mask(i));
        }
        space.accept_masks(queries, distinct, block.len())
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
        let row = self.source.problem().joined.map_or(row, |[heads, queries]| {
            let (head, query) = (row / queries, row % queries);
            (head / heads * queries + query) * heads + head % heads
        });
        let scale = 1.0 / softmax.total;
        if softmax.total == 0.0 {
            sums.fill(0.0);
        } else if output == DType::F32 {
            // SAFETY: each row is finished by one task.
            let out: &mut [f32] = unsafe { io.outputs[0].get_mut(row * sums.len(), sums.len()) };
            return dispatch!(self.isa, _simd => out.iter_mut().zip(&*sums).for_each(|(out, sum)| *out = sum * scale));
        } else {
            dispatch!(self.isa, _simd => sums.iter_mut().for_each(|sum| *sum *= scale));
        }
        convert(self.isa, DType::F32, output, words, cast_slice(sums));
        // SAFETY: each row is finished by one task.
        unsafe { store(self.isa, io.outputs[0], output, row * words.len(), words) };
    }
}

impl<K: Source> Kernel for AttentionKernel<K> {
    fn phases(&self) -> Vec<usize> {
        vec![self.source.store_tasks(), self.bunches * self.source.problem().heads * self.splits, self.join_tasks()]
    }

    fn scratch_words(&self) -> usize {
        let problem = self.source.problem();
        let programs = problem.mask.iter().chain([&problem.q]).map(Program::scratch_words);
        self.panels * Workspace::words(problem, self.isa)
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
