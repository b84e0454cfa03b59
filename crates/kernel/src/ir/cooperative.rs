//! The matrix instructions of Metal and Vulkan. A subgroup holds square sums of f32 between its threads, in a layout
//! that only the hardware knows, so operands come from shared memory and sums leave through it.

use tilewright_graph::DType;

use super::{Place, Value};

/// The square sums that each subgroup of a kernel holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Squares {
    /// The rows of one, and its columns.
    pub side: u32,
    /// How many there are.
    pub sums: usize,
}

/// A square matrix in shared memory, whose lines start at multiples of 16 bytes. Its array holds only its type, and
/// one of f16 takes no plain loads, and stores of at least 8 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Square {
    /// Its first word, the same for the whole subgroup.
    pub at: Place,
    /// The words from one line to the next.
    pub pitch: u32,
    /// Whether a line is a depth or, of sums, a column. Else it is a row.
    pub transposed: bool,
}

/// One instruction of a whole subgroup.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Cooperative {
    /// Sets a sum to zero.
    Clear(usize),
    /// Adds `a[i]` times the transpose of `b[j]` to `sums[i * b.len() + j]`. Operands are f16 or f32.
    Multiply { dtype: DType, sums: Vec<usize>, a: Vec<Square>, b: Vec<Square> },
    /// Adds one sum to another, times a float that the subgroup shares.
    Add { to: usize, from: usize, factor: Value },
    /// Stores a sum.
    Store { sum: usize, to: Square },
}

impl Cooperative {
    /// The squares that it reads or writes, and their type.
    pub fn squares(&self) -> (DType, Vec<Square>) {
        match self {
            Cooperative::Multiply { dtype, a, b, .. } => (*dtype, [&a[..], b].concat()),
            Cooperative::Store { to, .. } => (DType::F32, vec![*to]),
            Cooperative::Clear(_) | Cooperative::Add { .. } => (DType::F32, Vec::new()),
        }
    }

    /// The values it reads.
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Cooperative::Add { factor, .. } => vec![*factor],
            _ => self.squares().1.iter().map(|square| square.at.index).collect(),
        }
    }
}
