//! Sums over packed panels.
//!
//! A block of the left operand is evaluated once into the micro-kernel's layout. As much of its depth as fits in L2
//! then meets each panel of the strip, tile after tile. With one row this is a single pass over the weights in address
//! order, which is what memory serves fastest.

use std::ops::Range;

use bytemuck::cast_slice;
use tilewright_graph::{DType, Expr, Matmul, View, Whole};

use super::pairs::Pairs;
use super::{Blocking, Method, Sums};
use crate::isa::{Isa, dispatch};
use crate::kernels::column::{Panel, Staged, column, tiles};
use crate::kernels::micro::{self, CHUNK, Out};
use crate::kernels::program::{Program, Tile};
use crate::kernels::{Io, Packing, carve, carved, pieces};

/// The room for a block of the left operand, and for the part of its depth that is in use.
const BLOCK_BYTES: usize = 4 << 20;
const ACTIVE_BYTES: usize = 384 << 10;
const MAX_BLOCK_ROWS: usize = 192;
const STRIP: usize = 256;
/// The room for the panels that a task packs for itself.
const OWN_BYTES: usize = 128 << 10;

pub struct Panels {
    a: Program,
    matrices: Vec<Matrix>,
    /// Panels to pack in every run, with their matrix.
    unpacked: Vec<(usize, Range<usize>)>,
    shared_bytes: usize,
    block_rows: usize,
    /// The depths that are summed in one go.
    run: usize,
    pairs: Option<Pairs>,
    /// The type in which the right operand is multiplied, if that is an integer.
    integers: Option<DType>,
    isa: Isa,
}

struct Matrix {
    input: usize,
    packing: Packing,
    first_panels: View,
    home: Home,
}

/// Where a matrix's panels are.
#[derive(Clone, Copy)]
enum Home {
    /// In the nth packed weight.
    Weight(usize),
    /// At this byte of the shared memory.
    Shared(usize),
    /// In the scratch of the task that reads them, which packs a few at a time.
    Task,
}

impl Panels {
    pub fn new(
        matmul: &Matmul,
        operands: &[&Expr],
        is_weight: impl Fn(usize) -> bool,
        isa: Isa,
        threads: usize,
    ) -> Self {
        let (m, depth, tile) = (matmul.m(), matmul.a.width().next_multiple_of(CHUNK), micro::max_rows(isa.lanes()));
        let most_rows = (BLOCK_BYTES / (4 * depth * tile)).clamp(2, MAX_BLOCK_ROWS / tile) * tile;
        let blocks = m.div_ceil(most_rows);
        let blocks = if super::splits_rows(matmul, threads) { blocks.next_multiple_of(threads) } else { blocks };
        let block_rows = m.div_ceil(blocks).next_multiple_of(tile);
        let mut most_depths = if m <= tile { depth } else { ACTIVE_BYTES / (4 * block_rows) };
        let (mut weights, mut shared_bytes, mut unpacked, mut matrices) = (0.., 0, Vec::new(), Vec::new());
        let are_weights = operands.iter().flat_map(|operand| operand.inputs()).all(&is_weight);
        let integers = match (matmul.whole.filter(|_| operands.iter().all(|it| it.dtype() == DType::BF16)), isa.lanes())
        {
            (Some(Whole::NarrowBytes), 8..) | (Some(Whole::Bytes), 16) if are_weights => Some(DType::I8),
            (Some(_), 8..) => Some(DType::I16),
            _ => None,
        };
        for (index, operand) in operands.iter().enumerate() {
            let (input, packing) = Packing::of(operand, 2 * isa.lanes());
            let packing = integers.into_iter().fold(packing, Packing::of_integers);
            let uses = matmul.batch() * m.div_ceil(block_rows) / packing.matrices();
            let home = if is_weight(input) {
                Home::Weight(weights.next().unwrap_or(0))
            } else if uses == 1 {
                most_depths = most_depths.min(OWN_BYTES / (packing.group() * packing.bytes_for(1)));
                Home::Task
            } else {
                unpacked.extend(packing.groups().map(|panels| (index, panels)));
                shared_bytes += packing.bytes();
                Home::Shared(shared_bytes - packing.bytes())
            };
            matrices.push(Matrix { input, first_panels: packing.first_panels(), packing, home });
        }
        let run = depth.div_ceil(depth.div_ceil(most_depths / CHUNK * CHUNK)).next_multiple_of(CHUNK);
        let are_bf16 = operands.iter().chain([&&matmul.a]).all(|operand| operand.dtype() == DType::BF16);
        let pairs = Pairs::new(isa).filter(|_| are_bf16 && integers.is_none() && m > Matmul::MAX_FUSED_ROWS);
        Panels {
            a: Program::tiled(&matmul.a, false, isa),
            matrices,
            unpacked,
            shared_bytes,
            block_rows,
            run,
            pairs,
            integers,
            isa,
        }
    }

    fn padded_depth(&self) -> usize {
        self.a.expr.width().next_multiple_of(CHUNK)
    }

    fn own_words(&self) -> usize {
        if self.matrices.iter().any(|matrix| matches!(matrix.home, Home::Task)) { OWN_BYTES / 4 } else { 0 }
    }

    /// Whether panels of this type are widened once for a block, and not again by each tile.
    fn widens(&self, dtype: DType) -> bool {
        matches!(dtype, DType::F16 | DType::BF16)
            && self.pairs.is_none()
            && self.block_rows >= 4 * micro::max_rows(self.isa.lanes())
    }

    fn wide_words(&self) -> usize {
        let widens = self.matrices.iter().any(|matrix| self.widens(matrix.packing.dtype));
        if widens { self.run * 2 * self.isa.lanes() } else { 0 }
    }

    /// Values of the left operand as the kernel takes them.
    #[inline(always)]
    fn chunk(&self, words: &[u32; CHUNK]) -> [u32; CHUNK] {
        match (self.pairs, self.integers) {
            (Some(_), _) => micro::narrowed(words, |word| (word >> 16) as u16),
            (None, Some(DType::I8)) => micro::narrowed(words, |word| micro::whole(word) as u8),
            (None, Some(_)) => micro::narrowed(words, micro::whole),
            (None, None) => *words,
        }
    }

    /// Evaluates rows of the left operand into the micro-kernel's layout, with zeros for padding.
    fn stage(&self, rows: Range<usize>, io: &Io, block: &mut [u32], scratch: &mut [u32]) {
        let (chunks, most) = (self.padded_depth() / CHUNK, micro::max_rows(self.isa.lanes()));
        let (block, _) = block.as_chunks_mut::<CHUNK>();
        let (last, last_height) = tiles(rows.len(), self.isa.lanes()).last().unwrap_or_default();
        if last + last_height > rows.len() {
            block[last * chunks..][..last_height * chunks].fill([0; CHUNK]);
        }
        for tile in self.a.tiles(Tile { rows: rows.clone(), columns: 0..self.a.expr.width() }) {
            let (words, pitch) = self.a.lines(&io.inputs, &tile, scratch);
            dispatch!(self.isa, _simd => {
                for (line, row) in (tile.rows.start - rows.start..tile.rows.end - rows.start).enumerate() {
                    let (first, height) = if row >= last { (last, last_height) } else { (row / most * most, most) };
                    let out = &mut block[first * chunks + tile.columns.start / CHUNK * height + row - first..];
                    let (whole, rest) = words[line * pitch..][..tile.columns.len()].as_chunks();
                    for (chunk, words) in whole.iter().enumerate() {
                        out[chunk * height] = self.chunk(words);
                    }
                    if !rest.is_empty() {
                        let mut words = [0; CHUNK];
                        words[..rest.len()].copy_from_slice(rest);
                        out[whole.len() * height] = self.chunk(&words);
                    }
                }
            });
        }
    }
}

impl Method for Panels {
    fn blocking(&self) -> Blocking {
        Blocking { rows: self.block_rows, strip: STRIP, granule: 2 * self.isa.lanes() }
    }

    fn scratch_words(&self) -> usize {
        carved(self.block_rows * self.padded_depth())
            + self.own_words()
            + self.a.scratch_words().max(carved(self.wide_words()))
    }

    fn preparations(&self) -> usize {
        self.unpacked.len()
    }

    fn prepare(&self, task: usize, io: &Io, _: &mut [u32]) {
        let (matrix, panels) = &self.unpacked[task];
        if let Matrix { input, packing, home: Home::Shared(offset), .. } = &self.matrices[*matrix] {
            // SAFETY: each panel is packed by one task.
            unsafe {
                packing.pack_whole(
                    self.isa,
                    io.inputs[*input],
                    panels.clone(),
                    io.shared.part(*offset, packing.bytes()),
                )
            };
        }
    }

    fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    fn weights(&self) -> Vec<(usize, &Packing)> {
        let weights = self.matrices.iter().filter(|matrix| matches!(matrix.home, Home::Weight(_)));
        weights.map(|matrix| (matrix.input, &matrix.packing)).collect()
    }

    fn sum(
        &self,
        matrix: usize,
        Sums { tile, values, pitch, later }: Sums,
        is_staged: bool,
        io: &Io,
        mut rest: &mut [u32],
    ) {
        let (Matrix { input, packing, first_panels, home }, depth) = (&self.matrices[matrix], self.padded_depth());
        let (block, own) = (carve(&mut rest, self.block_rows * depth), carve(&mut rest, self.own_words()));
        if !is_staged {
            self.stage(tile.rows.clone(), io, block, rest);
        }
        let wide: &mut [u32] = carve(&mut rest, self.wide_words());
        let (block, width): (&[f32], _) = (cast_slice(block), 2 * self.isa.lanes());
        let (batch, m) = self.a.expr.outer_dims().split_at(self.a.expr.dims.len() - 2);
        let first = first_panels.position(batch, tile.rows.start / m[0]) + tile.columns.start / width;
        let all = first..first + tile.columns.len().div_ceil(width);
        let mut multiply = |panel: usize, depths: &Range<usize>, words: &[u32]| {
            let (dtype, words) = match self.widens(packing.dtype) {
                true => (DType::F32, dispatch!(self.isa, simd => micro::widen(simd, packing.dtype, words, wide))),
                false => (packing.dtype, words),
            };
            let (a, start) = (Staged { values: block, rows: tile.rows.len(), depth }, (panel - first) * width);
            let to_next = if dtype == packing.dtype && !matches!(home, Home::Task) {
                packing.bytes_for(depth) / 4
            } else {
                words.len()
            };
            let panel = Panel { words, dtype, first_depth: depths.start, columns: tile.columns.len() - start, to_next };
            let later = if depths.end == depth { later.at(0, start) } else { Default::default() };
            let out = Out { sums: &mut values[start..], pitch, adds: depths.start > 0 };
            match self.pairs {
                Some(pairs) => pairs.column(a, panel, out),
                None => column(self.isa, a, panel, out, &later),
            }
        };
        let words = |depths: usize| packing.bytes_for(depths) / 4;
        let (packed, start) = match *home {
            Home::Weight(index) => (&io.weights[index], 0),
            Home::Shared(offset) => (&io.shared, offset / 4),
            Home::Task => {
                for panels in pieces(all, packing.group()) {
                    for depths in pieces(0..depth, self.run) {
                        packing.pack(self.isa, io.inputs[*input], panels.clone(), depths.clone(), own);
                        for (panel, words) in panels.clone().zip(own.chunks(words(depths.len()))) {
                            multiply(panel, &depths, words);
                        }
                    }
                }
                return;
            }
        };
        for depths in pieces(0..depth, self.run) {
            for panel in all.clone() {
                multiply(panel, &depths, packed.get(start + words(panel * depth + depths.start), words(depths.len())));
            }
        }
    }
}
