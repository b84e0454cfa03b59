//! Rearranges a matmul's right operand into the micro-kernel's panels, in the type in which it is stored.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use tilewright_graph::{DType, Expr, Result, View};

use super::micro::{self, CHUNK};
use super::sliding::winograd;
use super::transpose::transpose;
use super::{by_size, pieces};
use crate::isa::{Isa, dispatch};
use crate::memory::{Block, Region, prefetch};

/// The columns that are packed together if they are neighbours in the source, so that it is read in runs.
const GROUP_COLUMNS: usize = 128;
/// How many depths ahead those runs are asked for.
const READ_AHEAD: usize = 8;

/// Matrices `[batch..., columns, depth]` of the output's columns, and their packed form.
#[derive(Clone, PartialEq, Eq)]
pub struct Packing {
    pub dtype: DType,
    /// The batch's axes, with size 1 where a matrix is repeated, so that it is packed once.
    batch: Vec<usize>,
    columns: usize,
    depth: usize,
    view: View,
    /// Columns in a panel.
    width: usize,
    /// The channels of a 3 by 3 convolution's weights, if they go through Winograd's transform.
    winograd: Option<usize>,
}

impl Packing {
    /// The packing of a plain load, and the input that it loads.
    pub fn of(matrix: &Expr, width: usize) -> (usize, Packing) {
        let (input, view) = matrix.as_load().expect("right operands are plain loads");
        let (batch, columns) = matrix.outer_dims().split_at(matrix.dims.len() - 2);
        let batch =
            batch.iter().zip(&view.strides).map(|(&size, &stride)| if stride == 0 { 1 } else { size }).collect();
        (
            input,
            Packing {
                dtype: matrix.dtype(),
                batch,
                columns: columns[0],
                depth: matrix.width(),
                view: view.clone(),
                width,
                winograd: None,
            },
        )
    }

    /// The packing of the same f32 weights, of this many channels, for [`winograd`].
    pub fn transformed(self, channels: usize) -> Packing {
        Packing { depth: winograd::POINTS * channels.next_multiple_of(CHUNK), winograd: Some(channels), ..self }
    }

    /// The packing of the same bf16 values, which are whole numbers, as i16 or i8.
    pub fn of_integers(self, dtype: DType) -> Packing {
        Packing { dtype, ..self }
    }

    /// For each matrix of the batch, the number of its first panel.
    pub fn first_panels(&self) -> View {
        View::dense(&[&self.batch[..], &[self.columns.div_ceil(self.width)]].concat())
    }

    /// The number of different matrices.
    pub fn matrices(&self) -> usize {
        self.batch.iter().product()
    }

    fn panels(&self) -> usize {
        self.matrices() * self.columns.div_ceil(self.width)
    }

    fn has_neighbouring_columns(&self) -> bool {
        self.view.strides[self.batch.len()] == 1
    }

    /// The most panels that are best packed together.
    pub fn group(&self) -> usize {
        if self.has_neighbouring_columns() { GROUP_COLUMNS / self.width } else { 1 }
    }

    /// Every panel, in such groups.
    pub fn groups(&self) -> impl Iterator<Item = Range<usize>> {
        pieces(0..self.panels(), self.columns.div_ceil(self.width)).flat_map(|matrix| pieces(matrix, self.group()))
    }

    /// The element at which a panel starts in the source, and its columns.
    fn source(&self, panel: usize) -> (usize, usize) {
        let per_matrix = self.columns.div_ceil(self.width);
        let first = panel % per_matrix * self.width;
        let start = self.view.position(&self.batch, panel / per_matrix) + first * self.view.strides[self.batch.len()];
        (start, self.width.min(self.columns - first))
    }

    /// The size of this many depths of a panel.
    pub fn bytes_for(&self, depths: usize) -> usize {
        depths * self.width * self.dtype.size()
    }

    fn panel_bytes(&self) -> usize {
        self.bytes_for(self.depth.next_multiple_of(CHUNK))
    }

    pub fn bytes(&self) -> usize {
        self.panels() * self.panel_bytes()
    }

    /// Whether it packs the whole of a source of this many bytes, in order.
    pub fn is_all_of(&self, bytes: usize) -> bool {
        let dims = [&self.batch[..], &[self.columns, self.depth]].concat();
        self.winograd.is_none()
            && self.dtype.is_float()
            && self.view == View::dense(&dims)
            && dims.iter().product::<usize>() * self.dtype.size() == bytes
    }

    /// Where a panel's columns start in such a source, or where it ends.
    pub fn source_byte(&self, panel: usize) -> usize {
        let end = self.matrices() * self.columns * self.depth;
        self.dtype.size() * if panel < self.panels() { self.source(panel).0 } else { end }
    }

    /// Calls `visit(element in the source, element in the panel)` for these depths of a panel.
    #[inline(always)]
    fn for_each(&self, panel: usize, depths: Range<usize>, mut visit: impl FnMut(usize, usize)) {
        let ((first, columns), shift) = (self.source(panel), usize::from(self.dtype.size() == 2));
        // A chunk at a time, so that both sides stay in L1.
        for chunk in pieces(0..depths.len(), CHUNK) {
            for column in 0..columns {
                let source = first + column * self.view.strides[self.batch.len()];
                for depth in chunk.clone() {
                    let word = (depth >> shift) * self.width + column;
                    visit(
                        source + (depths.start + depth) * self.view.column_stride(),
                        (word << shift) + (depth & shift),
                    );
                }
            }
        }
    }

    /// Fills a group of panels of `to`, which is the whole packed form.
    ///
    /// # Safety
    /// No other task of the phase touches those panels.
    pub unsafe fn pack_whole(&self, isa: Isa, from: Region, panels: Range<usize>, to: Region) {
        // SAFETY: the caller's.
        let out = unsafe { to.get_mut(panels.start * self.panel_bytes() / 4, panels.len() * self.panel_bytes() / 4) };
        self.pack(isa, from, panels, 0..self.depth.next_multiple_of(CHUNK), out);
    }

    /// Writes whole chunks of depths of a group of panels to `out`, panel after panel.
    pub fn pack(&self, isa: Isa, from: Region, panels: Range<usize>, depths: Range<usize>, out: &mut [u32]) {
        let out = &mut out[..panels.len() * self.bytes_for(depths.len()) / 4];
        if self.dtype == DType::I8 {
            let mut pairs = vec![0; 2 * out.len()];
            self.clone().of_integers(DType::I16).pack(isa, from, panels, depths, &mut pairs);
            let bytes = |pair: u32| pair & 0xff | pair >> 8 & 0xff00;
            return dispatch!(isa, _simd => for (out, pairs) in out.chunks_mut(self.width).zip(pairs.chunks(2 * self.width)) {
                let (low, high) = pairs.split_at(self.width);
                out.iter_mut().zip(low).zip(high).for_each(|((out, &low), &high)| *out = bytes(low) | bytes(high) << 16);
            });
        }
        self.rearrange(isa, from, panels, depths, out);
        if self.dtype == DType::I16 {
            dispatch!(isa, _simd => for word in out {
                *word = u32::from(micro::whole(*word << 16)) | u32::from(micro::whole(*word & 0xffff_0000)) << 16;
            });
        }
    }

    fn rearrange(&self, isa: Isa, from: Region, panels: Range<usize>, depths: Range<usize>, out: &mut [u32]) {
        let (step, per_word) = (self.bytes_for(depths.len()) / 4, 4 / self.dtype.size());
        let real = depths.start..depths.end.min(self.depth);
        if let Some(channels) = self.winograd {
            let (source, steps): (&[f32], _) = (from.get(0, from.len() / 4), &self.view.strides[self.batch.len()..]);
            for ((first, columns), out) in panels.map(|panel| self.source(panel)).zip(out.chunks_exact_mut(step)) {
                let weight = |column, depth| source[first + column * steps[0] + depth * steps[1]];
                winograd::pack(channels, [columns, self.width], weight, out);
            }
            return;
        }
        for (panel, out) in panels.clone().zip(out.chunks_exact_mut(step)) {
            let full = if self.source(panel).1 < self.width { 0 } else { real.len() / per_word * self.width };
            out[full..].fill(0);
        }
        if self.has_neighbouring_columns() {
            return self.copy_lines(isa, from, panels, real, out);
        }
        let pitch = self.view.strides[self.batch.len()];
        for (panel, out) in panels.zip(out.chunks_exact_mut(step)) {
            let (first, columns) = self.source(panel);
            if self.view.column_stride() == 1 && (first | pitch | real.len()).is_multiple_of(per_word) {
                let [first, pitch, len] = [first + real.start, pitch, real.len()].map(|elements| elements / per_word);
                transpose(
                    isa,
                    [columns, len],
                    (from.get(first, (columns - 1) * pitch + len), pitch),
                    (out, self.width),
                );
            } else if per_word == 1 {
                let source: &[u32] = from.get(0, from.len() / 4);
                self.for_each(panel, real.clone(), |from, to| out[to] = source[from]);
            } else {
                let (source, out): (&[u16], &mut [u16]) = (from.get(0, from.len() / 2), cast_slice_mut(out));
                self.for_each(panel, real.clone(), |from, to| out[to] = source[from]);
            }
        }
    }

    /// Packs a source whose columns are neighbours, a line of the whole group at a time.
    fn copy_lines(&self, isa: Isa, from: Region, panels: Range<usize>, depths: Range<usize>, out: &mut [u32]) {
        let (pitch, step) = (self.view.column_stride(), out.len() / panels.len());
        let first = self.source(panels.start).0 + depths.start * pitch;
        let columns = (panels.len() - 1) * self.width + self.source(panels.end - 1).1;
        dispatch!(isa, simd => {
            let width = 2 * crate::isa::lanes(simd);
            if self.dtype.size() == 4 {
                for depth in 0..depths.len() {
                    let line: &[u32] = from.get(first + depth * pitch, columns);
                    prefetch(line, READ_AHEAD * pitch * 4, columns * 4);
                    let whole = line.chunks_exact(width);
                    if !whole.remainder().is_empty() {
                        out[whole.len() * step + depth * width..][..columns % width].copy_from_slice(whole.remainder());
                    }
                    for (panel, words) in whole.enumerate() {
                        out[panel * step + depth * width..][..width].copy_from_slice(words);
                    }
                }
                return;
            }
            for depth in (0..depths.len()).step_by(2) {
                let low: &[u16] = from.get(first + depth * pitch, columns);
                let high = if depth + 1 < depths.len() { from.get(first + (depth + 1) * pitch, columns) } else { &[0u16; GROUP_COLUMNS][..] };
                (0..2).for_each(|line| prefetch(low, (READ_AHEAD + line) * pitch * 2, columns * 2));
                for (panel, (low, high)) in low.chunks(width).zip(high.chunks(width)).enumerate() {
                    for ((out, &low), &high) in out[panel * step + depth / 2 * width..].iter_mut().zip(low).zip(high) {
                        *out = u32::from(low) | u32::from(high) << 16;
                    }
                }
            }
        });
    }

    /// The source of a packing that [`Packing::is_all_of`] it.
    pub fn unpack(&self, packed: Region) -> Result<Block> {
        let mut block = Block::dense(self.source_byte(self.panels()))?;
        for panel in 0..self.panels() {
            let bytes: &[u8] = packed.get(panel * self.panel_bytes(), self.panel_bytes());
            by_size!(self.dtype.size(), T => {
                let (packed, out): (&[T], &mut [T]) = (cast_slice(bytes), block.as_mut());
                self.for_each(panel, 0..self.depth, |to, from| out[to] = packed[from]);
            });
        }
        Ok(block)
    }
}
