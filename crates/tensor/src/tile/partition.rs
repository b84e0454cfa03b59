//! How a caller describes a kernel's outputs.

use smallvec::SmallVec;
use tilewright_graph::{DType, Result, Type, ensure};
use tilewright_kernel::tile;

use super::Output;
use crate::{Tensor, Tensors};

/// An output, cut into tiles that do not overlap. The kernel runs once for each, so no two runs write one element.
#[derive(Clone, Debug)]
pub struct Partition {
    pub(super) dtype: DType,
    pub(super) shape: SmallVec<usize, 4>,
    pub(super) tile: SmallVec<usize, 4>,
}

/// Without a call, which would be much of a launch's lookup.
#[inline]
fn copied(sizes: &[usize]) -> SmallVec<usize, 4> {
    let first: [usize; 4] = std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(0));
    let mut copy = if sizes.len() <= 4 { SmallVec::from(first) } else { SmallVec::from(sizes) };
    copy.truncate(sizes.len());
    copy
}

impl Partition {
    /// A tile's sizes are powers of two. They are those of the last axes, and along any others a tile has size 1.
    #[inline]
    pub fn new(dtype: DType, shape: impl AsRef<[usize]>, tile: impl AsRef<[usize]>) -> Partition {
        Partition { dtype, shape: copied(shape.as_ref()), tile: copied(tile.as_ref()) }
    }

    /// An output with a tensor's element type and shape.
    #[inline]
    pub fn like(tensor: &Tensor, tile: impl AsRef<[usize]>) -> Partition {
        Partition::new(tensor.dtype(), tensor.shape(), tile)
    }

    /// The same, where a tile holds whole rows: one long one, or as many short ones as make up to 4,096 elements.
    pub fn rows(tensor: &Tensor) -> Partition {
        match *tensor.shape() {
            [.., rows, width] => {
                let width = width.next_power_of_two();
                Partition::like(tensor, [(4096 / width).clamp(1, rows.next_power_of_two()), width])
            }
            ref shape => Partition::like(tensor, shape.first().map(|width| width.next_power_of_two()).as_slice()),
        }
    }

    /// The types of the output and of its tiles.
    pub(super) fn types(&self) -> Result<(Type, Type)> {
        let whole = Type::new(self.dtype, &self.shape[..])?;
        Ok((whole, tile_type(self.dtype, &self.tile, &self.shape)?))
    }
}

/// A tile with as many axes as an array has.
pub(super) fn tile_type<T>(dtype: DType, tile: &[usize], array: &[T]) -> Result<Type> {
    ensure!(tile.len() <= array.len(), "a tile of {tile:?} has more axes than its tensor, which has {}", array.len());
    let ty = Type::new(dtype, [&vec![1; array.len() - tile.len()], tile].concat())?;
    tile::check(&ty).map(|()| ty)
}

/// A kernel's outputs: one [`Partition`], or an array of them with the same number of tiles along each axis.
pub trait Partitions {
    /// What the kernel's function takes first.
    type Outputs;
    /// What a call gives.
    type Results: Tensors;

    #[doc(hidden)]
    fn list(&self) -> &[Partition];
    #[doc(hidden)]
    fn outputs(output: impl FnMut(usize) -> Output) -> Self::Outputs;
}

impl Partitions for Partition {
    type Outputs = Output;
    type Results = Tensor;

    #[inline]
    fn list(&self) -> &[Partition] {
        std::slice::from_ref(self)
    }

    fn outputs(mut output: impl FnMut(usize) -> Output) -> Output {
        output(0)
    }
}

impl<const N: usize> Partitions for [Partition; N] {
    type Outputs = [Output; N];
    type Results = [Tensor; N];

    #[inline]
    fn list(&self) -> &[Partition] {
        const { assert!(N > 0, "a kernel has at least one output") };
        self
    }

    fn outputs(output: impl FnMut(usize) -> Output) -> [Output; N] {
        std::array::from_fn(output)
    }
}
