//! A tile that a block's threads copy to shared memory as planes, for warps to load fragments from.

use tilewright_graph::DType;
use tilewright_kernel::ir::Place;
use tilewright_kernel::{Array, Builder, Val, Variable};

use super::operand::{Operand, Piece, Reader, pieces};
use super::planes::Planes;
use crate::kernels::Frame;

/// A tile's planes in shared memory, with lines padded so that eight of them start in different banks.
#[derive(Clone, Copy)]
pub struct Padded<'k> {
    shared: Array<'k>,
    start: Val<'k>,
    /// Words from one line to the next, and from one plane to the next.
    pitch: u32,
    plane: u32,
    planes: u32,
    /// A line is a depth, and not a row.
    is_transposed: bool,
}

/// The words of a line and of a plane.
fn layout([rows, depth]: [u32; 2], is_transposed: bool) -> (u32, u32) {
    let (lines, len) = if is_transposed { (depth, rows) } else { (rows, depth) };
    (len / 2 + 4, lines * (len / 2 + 4))
}

impl<'k> Padded<'k> {
    /// For a tile of `[rows, depth]`, both multiples of 16.
    pub fn new(k: &'k Builder, tile: [u32; 2], is_transposed: bool, planes: u32) -> Self {
        let (pitch, plane) = layout(tile, is_transposed);
        Padded { shared: k.shared(DType::U32, plane * planes), start: k.uint(0), pitch, plane, planes, is_transposed }
    }

    /// The size of a plane.
    pub fn plane_bytes(&self) -> u32 {
        4 * self.plane
    }

    /// One of its planes, as a tile of its own.
    pub fn plane(&self, plane: Val<'k>) -> Self {
        Padded { start: plane * self.plane, planes: 1, ..*self }
    }

    fn word(&self, [line, along]: [Val<'k>; 2]) -> Val<'k> {
        self.start + line * self.pitch + along / 2
    }

    /// Where an even element of a line is.
    pub fn place(&self, at: [Val<'k>; 2]) -> Place {
        self.shared.place(self.word(at))
    }

    /// Stores pairs of elements, from a place in a line, where `live` holds.
    pub fn store(&self, plane: u32, at: [Val<'k>; 2], words: &[Val<'k>], live: Val<'k>) {
        self.shared.store(self.word(at) + plane * self.plane, words, Some(live));
    }

    /// Each plane's fragment of the 16 rows and depths from these.
    pub fn fragments(&self, row: Val<'k>, depth: u32) -> Vec<[Val<'k>; 4]> {
        let lane = row.builder().thread() % 32;
        // Halving a sum would hide its constant part, which belongs in the instruction.
        let (line, along) = match self.is_transposed {
            true => (lane / 16 * 8 + depth, (row + (lane & 8)) / 2),
            false => (row + (lane & 8), lane / 16 * 4 + depth / 2),
        };
        let start = self.start + (line + lane % 8) * self.pitch + along;
        (0..self.planes)
            .map(|plane| self.shared.load_fragment(start + plane * self.plane, self.is_transposed))
            .collect()
    }
}

pub struct Staged<'f, 'k> {
    operand: &'f Operand,
    pub planes: Planes,
    reader: Reader<'k>,
    pieces: Vec<Piece<'k>>,
    padded: Padded<'k>,
}

impl<'f, 'k> Staged<'f, 'k> {
    /// The shared memory for a tile of `[rows, depth]`, both multiples of 16.
    pub fn bytes(operand: &Operand, dtype: DType, tile: [u32; 2]) -> u32 {
        4 * layout(tile, operand.is_transposed()).1 * Planes::of(operand.dtype, dtype).count
    }

    pub fn new(f: &'f Frame<'k>, operand: &'f Operand, batch: Val<'k>, dtype: DType, tile: [u32; 2]) -> Self {
        let planes = Planes::of(operand.dtype, dtype);
        let padded = Padded::new(f.k, tile, operand.is_transposed(), planes.count);
        let pieces = pieces(f, operand.as_stored(tile[0], tile[1]), planes.run());
        Staged { operand, planes, reader: operand.reader(f, batch), pieces, padded }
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
                self.padded.store(plane, [piece.line, piece.along], &words, piece.live);
            }
        }
    }

    /// Each plane's fragment of the 16 rows and depths from these.
    pub fn fragments(&self, row: Val<'k>, depth: u32) -> Vec<[Val<'k>; 4]> {
        self.padded.fragments(row, depth)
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
