//! A tile that a block's threads copy to shared memory as planes, for warps to load fragments from.

use tilewright_graph::DType;
use tilewright_kernel::{Array, Val, Variable};

use super::operand::{Operand, Piece, Reader, pieces};
use super::planes::Planes;
use crate::kernels::Frame;

pub struct Staged<'f, 'k> {
    f: &'f Frame<'k>,
    operand: &'f Operand,
    pub planes: Planes,
    reader: Reader<'k>,
    pieces: Vec<Piece<'k>>,
    shared: Array<'k>,
    /// Words from one line to the next, and from one plane to the next.
    pitch: u32,
    plane: u32,
}

/// The words of a line, padded so that eight lines start in different banks, and of a plane.
fn layout(operand: &Operand, [rows, depth]: [u32; 2]) -> (u32, u32) {
    let (lines, len) = operand.as_stored(rows, depth);
    (len / 2 + 4, lines * (len / 2 + 4))
}

impl<'f, 'k> Staged<'f, 'k> {
    /// The shared memory for a tile of `[rows, depth]`, both multiples of 16.
    pub fn bytes(operand: &Operand, dtype: DType, tile: [u32; 2]) -> u32 {
        4 * layout(operand, tile).1 * Planes::of(operand.dtype, dtype).count
    }

    pub fn new(f: &'f Frame<'k>, operand: &'f Operand, batch: Val<'k>, dtype: DType, tile: [u32; 2]) -> Self {
        let (planes, (pitch, plane)) = (Planes::of(operand.dtype, dtype), layout(operand, tile));
        let (shared, pieces) = (
            f.k.shared(DType::U32, plane * planes.count),
            pieces(f, operand.as_stored(tile[0], tile[1]), planes.run()),
        );
        Staged { f, operand, planes, reader: operand.reader(f, batch), pieces, shared, pitch, plane }
    }

    /// Loads this thread's share of the tile that starts at a row and depth.
    pub fn fetch(&self, row: Val<'k>, depth: Val<'k>) -> Vec<Vec<Val<'k>>> {
        self.pieces
            .iter()
            .map(|&piece| self.planes.load(&self.reader, self.operand.as_stored(row, depth), piece))
            .collect()
    }

    pub fn stage(&self, fetched: &[Vec<Val<'k>>]) {
        for (piece, loaded) in self.pieces.iter().zip(fetched) {
            for (plane, words) in (0u32..).zip(self.planes.words(loaded)) {
                self.shared.store(
                    piece.line * self.pitch + piece.along / 2 + plane * self.plane,
                    &words,
                    Some(piece.live),
                );
            }
        }
    }

    /// Each plane's fragment of the 16 rows and depths from these.
    pub fn fragments(&self, row: Val<'k>, depth: u32) -> Vec<[Val<'k>; 4]> {
        let (lane, is_transposed) = (self.f.k.thread() % 32, self.operand.is_transposed());
        let (line, along) = self.operand.as_stored(row + (lane & 8), lane / 16 * 8 + depth);
        // Halving the sum would hide its constant part, which belongs in the instruction.
        let along = if is_transposed { along / 2 } else { lane / 16 * 4 + depth / 2 };
        let start = (line + lane % 8) * self.pitch + along;
        (0..self.planes.count)
            .map(|plane| self.shared.load_fragment(start + plane * self.plane, is_transposed))
            .collect()
    }
}

/// Adds to eight sums the product of two operands' fragments, which have a word for each plane.
pub fn multiply<'k>(f: &Frame<'k>, dtype: DType, sums: &[Variable<'k>], a: &[[Val<'k>; 4]], b: &[[Val<'k>; 4]]) {
    let products = Planes { dtype, count: a.len() as u32 }.products(Planes { dtype, count: b.len() as u32 });
    let partial = if products.len() > 1 { f.zeros(8) } else { sums.to_vec() };
    for (&(i, j), half) in products.iter().flat_map(|pair| [(pair, 0), (pair, 1)]) {
        f.k.multiply(dtype, &partial[4 * half..], a[i as usize], [b[j as usize][half], b[j as usize][half + 2]]);
    }
    if products.len() > 1 {
        sums.iter().zip(partial).for_each(|(sum, partial)| sum.set(sum.get() + partial.get()));
    }
}
