//! A kernel's inputs and outputs, as its function sees them.

use std::cell::RefCell;
use std::panic::Location;
use std::rc::Rc;

use tilewright_graph::{Custom, DType, Error, Op, Result, Type, ensure};
use tilewright_kernel::tile::{self, Number, Primitive, Read};

use super::partition::tile_type;
use crate::ops::arithmetic::common_shape;
use crate::{Operand, Scalar, Tensor};

#[track_caller]
fn apply(primitive: Primitive, operands: &[Tensor]) -> Tensor {
    Tensor::apply(Op::Custom(Custom::new(primitive), 0), &Vec::from_iter(operands))
}

#[track_caller]
pub(super) fn number(number: Number, dtype: DType) -> Tensor {
    Tensor::attempt(|| Ok(apply(Primitive::Number(number, Type::new(dtype, [])?), &[])))
}

/// What `make` gives for one of `rank` axes. A negative one counts from the end.
#[track_caller]
fn along(axis: isize, rank: usize, make: impl FnOnce(usize) -> Tensor) -> Tensor {
    let found = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) }.filter(|&axis| axis < rank);
    Tensor::attempt(|| found.map(make).ok_or_else(|| Error::Invalid(format!("there is no axis {axis} among {rank}"))))
}

/// Integers as u32. A negative one becomes `negative`, and one that is too large the largest.
pub(super) fn unsigned(value: Operand, negative: u32) -> Result<Tensor> {
    let value = match value {
        Operand::Number(Scalar::Integer(number)) => Scalar::Integer(number).tensor(DType::I64),
        Operand::Number(other) => {
            return Err(Error::Invalid(format!("an index or a count is an integer, not {other}")));
        }
        Operand::Tensor(tensor) => tensor,
    };
    let ty = &value.node()?.ty;
    ensure!(ty.dtype().is_integer(), "an index or a count is an integer, not {ty}");
    let capped = if ty.dtype().size() > 4 { value.minimum(u32::MAX) } else { value.clone() }.cast(DType::U32);
    Ok(if ty.dtype().is_signed() { value.lt(0).select(negative, capped) } else { capped })
}

/// The same for one integer.
pub(super) fn single(value: Operand, negative: u32) -> Result<Tensor> {
    if let Some(Scalar::Integer(number @ 0..)) = value.number() {
        return Ok(Scalar::Integer(number.min(u32::MAX.into())).tensor(DType::U32));
    }
    let value = unsigned(value, negative)?;
    ensure!(value.count() == 1, "expected one integer, not a tile of {:?}", value.shape());
    Ok(value.reshape([]))
}

/// A place along each axis: a tuple of Rust integers and integer tiles, or a `Vec` of tiles.
pub trait Index {
    #[doc(hidden)]
    fn list(self) -> Vec<Operand>;
}

impl Index for Vec<Tensor> {
    fn list(self) -> Vec<Operand> {
        self.into_iter().map(Operand::Tensor).collect()
    }
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),*))*) => {$(
        impl<$($name: Into<Operand>),*> Index for ($($name,)*) {
            fn list(self) -> Vec<Operand> {
                vec![$(self.$index.into()),*]
            }
        }
    )*};
}
tuples!(() (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));

/// A tensor that a kernel reads. Its sizes and strides are known only when the kernel runs.
///
/// Whatever lies outside it reads as zero, or as [`Input::padded`] says, so no index is out of bounds.
#[derive(Clone, Copy, Debug)]
pub struct Input {
    index: usize,
    dtype: DType,
    rank: usize,
    fill: Scalar,
}

impl Input {
    pub(super) fn new(index: usize, dtype: DType, rank: usize) -> Input {
        Input { index, dtype, rank, fill: Scalar::Integer(0) }
    }

    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of its axes.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Its size along an axis, as u32.
    #[track_caller]
    pub fn size(&self, axis: isize) -> Tensor {
        along(axis, self.rank, |axis| number(Number::InputSize(self.index, axis), DType::U32))
    }

    /// How many tiles of `len` cover it along an axis, as u32.
    #[track_caller]
    pub fn tiles(&self, axis: isize, len: usize) -> Tensor {
        let checked = Tensor::attempt(|| tile_type(self.dtype, &[len], &[()]).map(|_| Tensor::zeros(DType::U32, [])));
        if checked.check().is_ok() { (self.size(axis) + (len - 1)) >> len.ilog2() } else { checked }
    }

    /// The same input, with this value outside it.
    pub fn padded(self, value: impl Into<Scalar>) -> Input {
        Input { fill: value.into(), ..self }
    }

    /// The tile of this shape that is the `index[i]`th along each axis `i`. Along axes before the shape's, the index
    /// counts elements.
    #[track_caller]
    pub fn load(&self, index: impl Index, shape: impl AsRef<[usize]>) -> Tensor {
        Tensor::attempt(|| {
            let indices = index.list().into_iter().map(|index| single(index, u32::MAX)).collect::<Result<Vec<_>>>()?;
            let ty = tile_type(self.dtype, shape.as_ref(), &vec![(); self.rank])?;
            Ok(self.read(ty, &indices, false)?.reshape(shape))
        })
    }

    /// The tile that lies where the output's does. An input with fewer axes has the output's last ones.
    #[track_caller]
    pub fn load_like(&self, output: &Output) -> Tensor {
        let tile = output.tile();
        let axes = tile.len().saturating_sub(self.rank)..tile.len();
        self.load(Vec::from_iter(axes.clone().map(|axis| output.position(axis as isize))), &tile[axes])
    }

    /// The elements at tiles of coordinates, one for each axis, which broadcast against each other.
    #[track_caller]
    pub fn gather(&self, coordinates: impl Index) -> Tensor {
        Tensor::attempt(|| {
            let all =
                coordinates.list().into_iter().map(|index| unsigned(index, u32::MAX)).collect::<Result<Vec<_>>>()?;
            let shapes = Vec::from_iter(all.iter().map(Tensor::shape));
            let misfit = || Error::Invalid(format!("coordinates of the shapes {shapes:?} do not broadcast"));
            let ty = Type::new(self.dtype, common_shape(shapes.iter().copied()).ok_or_else(misfit)?)?;
            tile::check(&ty)?;
            self.read(ty.clone(), &Vec::from_iter(all.iter().map(|index| index.broadcast(ty.shape()))), true)
        })
    }

    fn read(&self, ty: Type, indices: &[Tensor], is_indexed: bool) -> Result<Tensor> {
        let (rank, given) = (self.rank, indices.len());
        ensure!(given == rank, "the input has {rank} axes and takes an index for each, not {given}");
        Ok(apply(
            Primitive::Read(Read { input: self.index, fill: self.fill.word(self.dtype)?, is_indexed }, ty),
            indices,
        ))
    }
}

/// What a kernel has stored to an output, and where it did.
pub(super) type Stored = Rc<RefCell<Option<(Tensor, &'static Location<'static>)>>>;

/// The one tile of an output that this run of a kernel computes.
#[derive(Debug)]
pub struct Output {
    pub(super) index: usize,
    pub(super) tile: Type,
    pub(super) stored: Stored,
}

impl Output {
    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.tile.dtype()
    }

    /// The tile's size along each of the output's axes.
    pub fn tile(&self) -> &[usize] {
        self.tile.shape()
    }

    /// How many tiles come before this one along an axis, as u32.
    #[track_caller]
    pub fn position(&self, axis: isize) -> Tensor {
        along(axis, self.tile().len(), |axis| number(Number::Position(axis), DType::U32))
    }

    /// The whole output's size along an axis, as u32.
    #[track_caller]
    pub fn size(&self, axis: isize) -> Tensor {
        along(axis, self.tile().len(), |axis| number(Number::OutputSize(self.index, axis), DType::U32))
    }

    /// The u32 coordinates of the tile's elements along an axis of the output. They broadcast against the tile.
    #[track_caller]
    pub fn indices(&self, axis: isize) -> Tensor {
        along(axis, self.tile().len(), |axis| {
            let len = self.tile()[axis];
            let shape = [vec![len], vec![1; self.tile().len() - 1 - axis]].concat();
            (self.position(axis as isize) * len + Tensor::arange(len)).reshape(shape)
        })
    }

    /// Stores the tile, once, broadcast to its shape and cast to its type. What lies past the output's edges is dropped.
    #[track_caller]
    pub fn store(&self, tile: impl Into<Operand>) {
        let mut tile = tile.into().tensor(self.dtype()).broadcast(self.tile());
        if let Some((earlier, _)) = self.stored.take() {
            tile = earlier.refuse(format!("the kernel stores to output {} twice", self.index));
        }
        self.stored.replace(Some((tile, Location::caller())));
    }
}
