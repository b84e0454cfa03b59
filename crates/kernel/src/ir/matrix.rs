//! The instructions of NVIDIA's tensor cores and of Hopper's copy engine. They have no portable form, so a kernel
//! uses them only where [`crate::MatrixUnit`] says that it may.
//!
//! A *fragment* is a warp's share of a matrix, in registers. With `g = lane / 4` and `c = lane % 4 * 2`, four sums of a
//! 16 by 8 matrix are at `(g, c)`, `(g, c + 1)`, `(g + 8, c)` and `(g + 8, c + 1)`, and four words of a 16 by 16 operand
//! hold the pairs at `(g, c)`, `(g + 8, c)`, `(g, c + 8)` and `(g + 8, c + 8)`.

use tilewright_graph::DType;

use super::Value;

/// The word `index + offset` of the `array`th shared array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Place {
    pub array: usize,
    pub index: Value,
    pub offset: u32,
}

/// Sixteen depths of an operand in shared memory, as [`Matrix::Copy`] lays it out: lines of 64 elements, whose
/// 16-byte pieces are permuted by the line's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// Its first element, before the permutation.
    pub at: Place,
    /// `None` if a line is a row. Else a line is a depth of 64 rows, and the next 64 rows are this many words on.
    pub transposed: Option<u32>,
}

/// The left operand of a warpgroup's product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Left {
    /// In shared memory.
    Tile(Tile),
    /// One fragment in each warp.
    Fragment([Value; 4]),
}

/// How the copy engine sees a buffer of 16-bit elements: as four axes, the contiguous one first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileMap {
    /// The buffer.
    pub buffer: usize,
    /// The lines in one copy.
    pub lines: u32,
    /// The first of the launch's arguments that hold its [`Extent`].
    pub argument: usize,
}

/// The part of a [`TileMap`] that a kernel does not depend on, in elements. All but the sizes are multiples of 8.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Extent {
    pub offset: u32,
    pub sizes: [u32; 4],
    /// Of every axis but the first.
    pub strides: [u32; 3],
}

impl TileMap {
    /// Elements in a line, and words.
    pub const LINE: u32 = 64;
    /// See [`TileMap::LINE`].
    pub const LINE_WORDS: u32 = 32;

    /// Its extent in a launch with these arguments.
    pub fn extent(&self, arguments: &[u32]) -> Extent {
        bytemuck::cast_slice(&arguments[self.argument..][..size_of::<Extent>() / 4])[0]
    }
}

/// One such instruction. Sums are f32 variables; operands are f16 or bf16.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Matrix {
    /// Loads four 8 by 8 matrices. Lane `l` points at row `l % 8` of matrix `l / 8`.
    LoadFragment { words: [Value; 4], at: Place, transposed: bool },
    /// A warp adds a 16 by 16 operand times the transpose of the 8 by 16 one in `b` to its sums.
    Multiply { dtype: DType, sums: [usize; 4], a: [Value; 4], b: [Value; 2] },
    /// Four warps start the product of 64 rows with the transpose of `2 * sums.len()` rows, 16 deep. It replaces the
    /// sums unless `accumulate` holds.
    GroupMultiply { dtype: DType, sums: Vec<usize>, a: Left, b: Tile, accumulate: Value },
    /// Comes before products whose registers other instructions have used.
    GroupFence,
    /// Closes a batch of products.
    GroupCommit,
    /// Waits until at most this many batches are unfinished.
    GroupWait(u32),
    /// Makes two words a *signal*, which flips its phase each time that it has had `count` arrivals and their bytes.
    InitSignal { signal: Place, count: u32 },
    /// Arrives at a signal, and announces bytes that copies will bring.
    Arrive { signal: Place, bytes: u32 },
    /// Waits for the end of the signal's phase of this parity.
    Await { signal: Place, parity: Value },
    /// Starts copying a map's lines from these coordinates, with zeros for what is outside its extent.
    Copy { map: usize, coordinates: [Value; 4], to: Place, signal: Place },
    /// A thread starts copying 16 aligned bytes from a buffer's `index`th element. Only the first `bytes` are read, and
    /// the rest become zeros. `is_kept` asks L1 to keep them.
    Fetch { buffer: usize, index: Value, bytes: Value, to: Place, is_kept: bool },
    /// Closes a batch of a thread's fetches.
    FetchCommit,
    /// Waits until at most this many of its batches are unfinished. After a barrier, products can read the others.
    FetchWait(u32),
    /// Sets the registers of each thread of a warpgroup: down to 64 or fewer, or else up.
    Registers(u32),
}

impl Matrix {
    /// The values it reads.
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Matrix::LoadFragment { at, .. } => vec![at.index],
            Matrix::Multiply { a, b, .. } => [&a[..], b].concat(),
            Matrix::GroupMultiply { a: Left::Tile(a), b, accumulate, .. } => vec![a.at.index, b.at.index, *accumulate],
            Matrix::GroupMultiply { a: Left::Fragment(a), b, accumulate, .. } => {
                [&a[..], &[b.at.index, *accumulate]].concat()
            }
            Matrix::InitSignal { signal, .. } | Matrix::Arrive { signal, .. } => vec![signal.index],
            Matrix::Await { signal, parity } => vec![signal.index, *parity],
            Matrix::Copy { coordinates, to, signal, .. } => [&coordinates[..], &[to.index, signal.index]].concat(),
            Matrix::Fetch { index, bytes, to, .. } => vec![*index, *bytes, to.index],
            Matrix::FetchCommit | Matrix::FetchWait(_) => vec![],
            Matrix::GroupFence | Matrix::GroupCommit | Matrix::GroupWait(_) | Matrix::Registers(_) => vec![],
        }
    }
}
