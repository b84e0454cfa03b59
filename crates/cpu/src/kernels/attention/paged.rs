//! Keys and values in the paged cache.

use std::ops::Range;

use tilewright_graph::PagedAttention;

use super::inner::{Ahead, BLOCK, Workspace};
use super::{Problem, Source};
use crate::Isa;
use crate::kernels::program::{Program, Tile};
use crate::kernels::{Io, part};

pub struct Paged {
    problem: Problem,
    work: PagedAttention,
    /// For keys, then for values.
    new: [Program; 2],
    /// Query heads per cached head.
    group: usize,
}

impl Paged {
    pub fn new(work: &PagedAttention, isa: Isa) -> Paged {
        let (shape, group) = (work.pool_shape, work.q.dims[1] / work.pool_shape.heads);
        let problem = Problem {
            q: Program::new(&work.q, isa),
            mask: None,
            heads: shape.heads,
            queries: work.q.dims[0] * group,
            positions: (work.table_shape[1] * shape.page_size).min(work.scoring.window.unwrap_or(usize::MAX)),
            dims: [shape.dim; 2],
            scale: f32::from_bits(work.scoring.scale_bits),
            soft_cap: work.scoring.soft_cap_bits.map(f32::from_bits),
            output: work.output,
            joined: None,
        };
        Paged { problem, work: work.clone(), new: [&work.k, &work.v].map(|expr| Program::new(expr, isa)), group }
    }

    /// A token's sequence and position, unless it is padding.
    fn locate(&self, io: &Io, token: usize) -> Option<(usize, usize)> {
        let ([sequences, pages], word) =
            (self.work.table_shape, |input: usize| io.inputs[input].get::<u32>(token, 1)[0] as usize);
        let (sequence, position) = (word(self.work.sequences), word(self.work.positions));
        (sequence < sequences && position < pages * self.work.pool_shape.page_size).then_some((sequence, position))
    }

    /// The element of the pool at which a key starts.
    fn key(&self, io: &Io, [sequence, head]: [usize; 2], position: usize) -> usize {
        let (shape, pages) = (self.work.pool_shape, self.work.table_shape[1]);
        let page = io.inputs[self.work.tables].get::<u32>(sequence * pages + position / shape.page_size, 1)[0];
        shape.key(page as usize, head, position % shape.page_size)
    }
}

impl Source for Paged {
    fn problem(&self) -> &Problem {
        &self.problem
    }

    fn scratch_words(&self) -> usize {
        self.new[0].scratch_words().max(self.new[1].scratch_words())
    }

    fn store_tasks(&self) -> usize {
        self.work.q.dims[0].div_ceil(8).min(2 * self.problem.heads)
    }

    fn store(&self, task: usize, io: &Io, scratch: &mut [u32]) {
        let (shape, pool) = (self.work.pool_shape, io.inputs[self.work.pool]);
        for (which, head) in part(2 * shape.heads, self.store_tasks(), task).map(|index| (index % 2, index / 2)) {
            for token in 0..self.work.q.dims[0] {
                let Some((sequence, position)) = self.locate(io, token) else { continue };
                let first = self.key(io, [sequence, head], position) + which * shape.value_offset();
                let tile = Tile::row(token * shape.heads + head, 0..shape.dim);
                // SAFETY: one task stores all of a head's keys, or all its values, whatever the tables say.
                unsafe { self.new[which].store((&io.inputs).into(), &tile, scratch, pool, [first, shape.dim]) };
            }
        }
    }

    fn row(&self, head: usize, query: usize) -> usize {
        (query / self.group * self.problem.heads + head) * self.group + query % self.group
    }

    fn visible(&self, io: &Io, query: usize) -> (usize, Range<usize>) {
        self.locate(io, query / self.group).map_or((usize::MAX, 0..0), |(sequence, position)| {
            (sequence, self.work.scoring.visible(0, 1, position + 1))
        })
    }

    fn fetch(&self, io: &Io, line: [usize; 2], positions: Range<usize>, space: &mut Workspace, _: &mut [u32]) {
        let (shape, dtype, pool) = (self.work.pool_shape, self.work.k.dtype(), &io.inputs[self.work.pool]);
        let mut position = positions.start;
        while position < positions.end {
            let count = (shape.page_size - position % shape.page_size).min(positions.end - position);
            for which in 0..2 {
                let first = self.key(io, line, position) + which * shape.value_offset();
                let rows = pool.part(first * dtype.size(), count * shape.dim * dtype.size());
                if count == positions.len() {
                    space.lend(which, dtype, rows, shape.dim);
                } else {
                    space.fill(which, position - positions.start, dtype, rows.get(0, rows.len()), shape.dim);
                }
            }
            position += count;
        }
        let count = (shape.page_size - position % shape.page_size).min(BLOCK);
        let is_last = !positions.end.is_multiple_of(BLOCK) || position >= self.problem.positions;
        space.ahead = [0, 1].map(|which| {
            let first = || (self.key(io, line, position) + which * shape.value_offset()) * dtype.size();
            if is_last { Ahead::default() } else { Ahead::new(pool.part(first(), count * shape.dim * dtype.size())) }
        });
    }
}
