//! Rearranges a matmul's right operand into the micro-kernel's panels, in the type in which it is stored.

use tilewright_graph::{DType, Expr, Result, View};

use super::micro::CHUNK;
use crate::memory::{Block, Region};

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
            },
        )
    }

    /// For each matrix of the batch, the number of its first panel.
    pub fn first_panels(&self) -> View {
        View::dense(&[&self.batch[..], &[self.columns.div_ceil(self.width)]].concat())
    }

    pub fn panels(&self) -> usize {
        self.batch.iter().product::<usize>() * self.columns.div_ceil(self.width)
    }

    /// The element at which a panel starts in the source, and its columns.
    fn source(&self, panel: usize) -> (usize, usize) {
        let per_matrix = self.columns.div_ceil(self.width);
        let first = panel % per_matrix * self.width;
        let start = self.view.position(&self.batch, panel / per_matrix) + first * self.view.strides[self.batch.len()];
        (start, self.width.min(self.columns - first))
    }

    pub fn panel_bytes(&self) -> usize {
        self.depth.next_multiple_of(CHUNK) * self.width * self.dtype.size()
    }

    pub fn bytes(&self) -> usize {
        self.panels() * self.panel_bytes()
    }

    /// Whether it packs the whole of a source of this many bytes, in order.
    pub fn is_all_of(&self, bytes: usize) -> bool {
        let dims = [&self.batch[..], &[self.columns, self.depth]].concat();
        self.view == View::dense(&dims) && dims.iter().product::<usize>() * self.dtype.size() == bytes
    }

    /// Where a panel's columns start in such a source, or where it ends.
    pub fn source_byte(&self, panel: usize) -> usize {
        let end = self.batch.iter().product::<usize>() * self.columns * self.depth;
        self.dtype.size() * if panel < self.panels() { self.source(panel).0 } else { end }
    }

    pub fn panel<'a>(&self, packed: &'a Region, panel: usize) -> &'a [u32] {
        packed.get(panel * self.panel_bytes() / 4, self.panel_bytes() / 4)
    }

    /// Calls `visit(byte in the source, byte in the panel)` for each run of `len` bytes that a panel holds.
    #[inline(always)]
    fn for_each_run(&self, panel: usize, len: usize, mut visit: impl FnMut(usize, usize)) {
        let (size, (first, columns)) = (self.dtype.size(), self.source(panel));
        let (per_run, depth_step) = (len / size, self.view.column_stride() * len);
        let runs = self.depth / per_run;
        // Sixteen runs at a time, so that both sides stay in L1.
        for start in (0..runs).step_by(16) {
            for column in 0..columns {
                let source = (first + column * self.view.strides[self.batch.len()]) * size;
                for run in start..runs.min(start + 16) {
                    visit(source + run * depth_step, (run * len / 4 * self.width + column) * 4 + run * len % 4);
                }
            }
        }
    }

    /// Fills one panel of `to`. Each panel is filled by one task.
    pub fn pack(&self, from: Region, to: Region, panel: usize) {
        // SAFETY: panels do not overlap, and nothing reads them before the phase ends.
        let out: &mut [u8] = unsafe { to.get_mut(panel * self.panel_bytes(), self.panel_bytes()) };
        if !self.depth.is_multiple_of(CHUNK) || self.source(panel).1 < self.width {
            out.fill(0);
        }
        let source: &[u8] = from.get(0, from.len());
        if self.dtype.size() == 4 || self.view.column_stride() == 1 && self.depth.is_multiple_of(2) {
            self.for_each_run(panel, 4, |from, to| out[to..to + 4].copy_from_slice(&source[from..from + 4]));
        } else {
            self.for_each_run(panel, 2, |from, to| out[to..to + 2].copy_from_slice(&source[from..from + 2]));
        }
    }

    /// The source of a packing that [`Packing::is_all_of`] it.
    pub fn unpack(&self, packed: Region) -> Result<Block> {
        let size = self.dtype.size();
        let mut block = Block::dense(self.source_byte(self.panels()))?;
        let out: &mut [u8] = block.as_mut();
        for panel in 0..self.panels() {
            let bytes: &[u8] = bytemuck::cast_slice(self.panel(&packed, panel));
            self.for_each_run(panel, size, |to, from| out[to..to + size].copy_from_slice(&bytes[from..from + size]));
        }
        Ok(block)
    }
}
