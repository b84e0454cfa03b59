//! Keys and values in tensors.

use std::ops::Range;

use bytemuck::cast_slice;
use tilewright_graph::{Attention, DType, Scoring};

use super::inner::{BLOCK, Workspace};
use super::{Problem, Source};
use crate::Isa;
use crate::kernels::Io;
use crate::kernels::program::{Program, Tile};

pub struct Dense {
    problem: Problem,
    /// Keys, then values.
    cached: [Program; 2],
    scoring: Scoring,
    /// Query heads per head of keys, and the lengths of both.
    group: usize,
    tokens: usize,
    keys: usize,
}

impl Dense {
    pub fn new(Attention { q, k, v, mask, scoring, joins_heads }: &Attention, isa: Isa) -> Dense {
        let (group, tokens, keys) = (q.dims[1] / k.dims[1], q.dims[2], k.dims[2]);
        let problem = Problem {
            q: Program::new(q, isa),
            mask: mask.as_ref().map(|mask| Program::new(mask, isa)),
            heads: k.dims[0] * k.dims[1],
            queries: tokens * group,
            positions: keys,
            dims: [k.width(), v.width()],
            scale: f32::from_bits(scoring.scale_bits),
            soft_cap: scoring.soft_cap_bits.map(f32::from_bits),
            output: q.dtype(),
            joined: joins_heads.then_some([q.dims[1], tokens]),
        };
        let cached = [k, v].map(|expr| Program::with_tile(expr, [BLOCK, expr.width()], isa));
        Dense { problem, cached, scoring: *scoring, group, tokens, keys }
    }
}

impl Source for Dense {
    fn problem(&self) -> &Problem {
        &self.problem
    }

    fn scratch_words(&self) -> usize {
        self.cached[0].scratch_words().max(self.cached[1].scratch_words())
    }

    fn row(&self, head: usize, query: usize) -> usize {
        (head * self.group + query % self.group) * self.tokens + query / self.group
    }

    fn visible(&self, _: &Io, query: usize) -> (usize, Range<usize>) {
        (0, self.scoring.visible(query / self.group, self.tokens, self.keys))
    }

    fn fetch(
        &self,
        io: &Io,
        [_, head]: [usize; 2],
        positions: Range<usize>,
        space: &mut Workspace,
        scratch: &mut [u32],
    ) {
        let rows = head * self.keys + positions.start..head * self.keys + positions.end;
        for (which, program) in self.cached.iter().enumerate() {
            let (expr, dim) = (&program.expr, program.expr.width());
            match expr.as_load() {
                Some((input, view)) if view.column_stride() == 1 && view.strides[2] >= dim => {
                    let (first, pitch, size) =
                        (view.position(expr.outer_dims(), rows.start), view.strides[2], expr.dtype().size());
                    let bytes = io.inputs[input].part(first * size, ((rows.len() - 1) * pitch + dim) * size);
                    space.lend(which, expr.dtype(), bytes, pitch);
                }
                _ => {
                    let words = program.run(&io.inputs, &Tile { rows: rows.clone(), columns: 0..dim }, scratch);
                    space.fill(which, 0, DType::F32, cast_slice(words), dim);
                }
            }
        }
    }
}
