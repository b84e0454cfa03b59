//! Rows of a packed tensor as floats, in ordinary operations, so that no device needs a kernel for it.

use tilewright_graph::packed::{Layout, Levels, PANEL, SLAB, TABLE};
use tilewright_graph::{DType, Op};

use super::Packed;
use crate::Tensor;

/// Some rows: the word at which each one's panel starts and its place in that panel, as columns.
struct Rows<'a> {
    packed: &'a Packed,
    starts: Tensor,
    places: Tensor,
}

impl Packed {
    fn rows(&self) -> usize {
        self.words.shape()[0] * self.packing.rows
    }

    /// `[rows, depth]`, through all matrices.
    pub(super) fn all(&self) -> Tensor {
        self.decode(&Tensor::arange(self.rows()))
    }

    /// The same for the rows at these u32 indices. One outside gives zeros.
    pub fn take(&self, indices: &Tensor) -> Tensor {
        let indices = indices.reshape([indices.count(), 1]);
        indices.lt(self.rows()).select(self.decode(&indices), 0)
    }

    fn decode(&self, indices: &Tensor) -> Tensor {
        let (packing, layout, count) = (self.packing, self.packing.layout, indices.count());
        let mut indices = indices.reshape([count, 1]);
        if self.words.shape()[0] > 1 {
            indices = &indices + indices.floor_div(packing.rows) * (packing.panels() * PANEL - packing.rows);
        }
        let starts = (&indices >> PANEL.ilog2()) * (packing.panel_bytes() / 4);
        let rows = Rows { packed: self, starts, places: indices & (PANEL - 1) };
        let codes = (rows.quads().unsqueeze(-1) >> (Tensor::arange(4) * 8)) & 0xff;
        let levels = match layout.levels {
            Levels::Offset(zero) => codes.cast(DType::F32) - zero,
            Levels::Table => Tensor::from(TABLE.map(f32::from)).take(&codes),
        };
        let scaled = levels.reshape([count, packing.depth / layout.group, layout.group]) * rows.factors(0);
        if layout.has_minimum { scaled + rows.factors(1) } else { scaled }.reshape([count, packing.depth])
    }
}

impl Rows<'_> {
    /// `value(its first depth in its record)` for every run of `step` depths, plus `each` for every record before.
    fn along(&self, step: usize, each: usize, value: impl Fn(usize) -> usize) -> Tensor {
        let (depth, span) = (self.packed.packing.depth, self.packed.packing.layout.span());
        Tensor::from(Vec::from_iter((0..depth).step_by(step).map(|at| (at / span * each + value(at % span)) as u32)))
    }

    /// For every run of `step` depths, a word with the row's `size` bytes of a line in its low bits.
    fn read(&self, step: usize, size: usize, line: impl Fn(usize) -> usize) -> Tensor {
        let (words, byte) = (&self.packed.words, &self.places * size);
        let lines = self.along(step, self.packed.packing.layout.record_bytes() / 4, |at| line(at) / 4);
        let positions = &self.starts + (&byte >> 2) + lines;
        let table = words.reshape([1, words.count()]).broadcast([self.starts.count(), words.count()]);
        let found = Tensor::apply(Op::Gather(1), &[&table, &positions]);
        if size == 4 { found } else { found >> ((byte & 3) * 8) }
    }

    /// `[rows, depth / 4]`.
    fn quads(&self) -> Tensor {
        let layout = self.packed.packing.layout;
        let part = |part: usize| {
            let (_, [_, wanted], mask) = Layout::field(layout.bits, part, 0)?;
            let field = |at: usize| Layout::field(layout.bits, part, at % SLAB / 4).unwrap_or_default();
            let words = self.read(4, 4, |at| layout.code_line(at / SLAB) + field(at).0 * 4 * PANEL);
            Some((words >> self.along(4, 0, |at| field(at).1[0] as usize) << wanted) & mask)
        };
        (0..2).filter_map(part).reduce(|low, high| low | high).expect("codes have a low part")
    }

    /// Scales or minima, `[rows, groups, 1]`.
    fn factors(&self, which: usize) -> Tensor {
        let layout = self.packed.packing.layout;
        let number = |word: Tensor, dtype: DType| match dtype {
            DType::I8 => word.cast(dtype).cast(DType::F32),
            DType::F32 => word.bitcast(dtype),
            _ => word.cast(DType::U16).bitcast(dtype).cast(DType::F32),
        };
        let own = self.read(layout.group, layout.scale.size(), |at| layout.scale_line(which, at / layout.group));
        let outer = layout.is_nested().then(|| self.read(layout.group, 2, |_| layout.outer_line(which)));
        outer.into_iter().fold(number(own, layout.scale), |own, outer| number(outer, DType::F16) * own).unsqueeze(-1)
    }
}
