//! What stands beside a tensor in an operation: another tensor, or a Rust number.

use std::fmt;

use half::{bf16, f16};
use tilewright_graph::{DType, Op, Result, ensure};

use crate::Tensor;

/// Any Rust number or bool, held exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Scalar {
    Bool(bool),
    Integer(i128),
    Float(f64),
}

/// A tensor, a reference to one, or a Rust number.
///
/// A number takes the type of the tensor that it meets, unless it is of a higher kind: a float makes integers f32, and
/// an integer makes bool i32. An integer that the type cannot hold is an error.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Operand {
    Tensor(Tensor),
    Number(Scalar),
}

macro_rules! scalars {
    ($($rust:ty),+ => |$value:ident| $scalar:expr) => {$(
        impl From<$rust> for Scalar {
            fn from($value: $rust) -> Scalar {
                $scalar
            }
        }
    )+};
}
scalars!(bool => |value| Scalar::Bool(value));
scalars!(u8, i8, u16, i16, u32, i32, u64, i64, usize, isize => |value| Scalar::Integer(value as i128));
scalars!(f16, bf16, f32 => |value| Scalar::Float(value.into()));
scalars!(f64 => |value| Scalar::Float(value));

impl<T: Into<Scalar>> From<T> for Operand {
    fn from(number: T) -> Operand {
        Operand::Number(number.into())
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Operand {
        Operand::Tensor(tensor)
    }
}

impl From<&Tensor> for Operand {
    fn from(tensor: &Tensor) -> Operand {
        Operand::Tensor(tensor.clone())
    }
}

impl From<&&Tensor> for Operand {
    fn from(tensor: &&Tensor) -> Operand {
        Operand::from(*tensor)
    }
}

impl Scalar {
    pub(crate) fn to_f64(self) -> f64 {
        match self {
            Scalar::Bool(value) => value.into(),
            Scalar::Integer(value) => value as f64,
            Scalar::Float(value) => value,
        }
    }

    /// False only for an integer outside the range of an integer type.
    pub(crate) fn fits(self, dtype: DType) -> bool {
        let (Scalar::Integer(value), true) = (self, dtype.is_integer()) else { return true };
        let values = 1i128 << (8 * dtype.size());
        let lowest = if dtype.is_signed() { -values / 2 } else { 0 };
        (lowest..lowest + values).contains(&value)
    }

    pub(crate) fn word(self, dtype: DType) -> Result<u64> {
        ensure!(self.fits(dtype), "{self} does not fit the type {dtype}");
        Ok(match self {
            Scalar::Integer(value) if dtype.is_integer() && dtype.words() == 2 => value as u64,
            Scalar::Integer(value) if dtype == DType::F32 => (value as f32).to_bits().into(),
            _ => dtype.word(self.to_f64()),
        })
    }

    /// A constant with no axes.
    #[track_caller]
    pub(crate) fn tensor(self, dtype: DType) -> Tensor {
        match self.word(dtype) {
            Ok(word) => Tensor::apply(Op::Const(dtype, word), &[]),
            Err(error) => Tensor::attempt(|| Err(error)),
        }
    }

    /// The type of an operation between this and a tensor of `dtype`.
    fn meet(self, dtype: DType) -> DType {
        match self {
            Scalar::Float(_) if !dtype.is_float() => DType::F32,
            Scalar::Integer(_) if dtype == DType::Bool => {
                [DType::I32, DType::I64].into_iter().find(|&dtype| self.fits(dtype)).unwrap_or(DType::U64)
            }
            _ => dtype,
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Scalar::Bool(value) => value.fmt(f),
            Scalar::Integer(value) => value.fmt(f),
            Scalar::Float(value) => value.fmt(f),
        }
    }
}

impl Operand {
    /// The type to which both are promoted.
    pub(crate) fn common_type(&self, other: &Operand) -> DType {
        use Operand::{Number, Tensor};
        match (self, other) {
            (Tensor(a), Tensor(b)) => a.dtype().promote(b.dtype()),
            (Tensor(tensor), Number(number)) | (Number(number), Tensor(tensor)) => number.meet(tensor.dtype()),
            (Number(a), Number(b)) => a.meet(DType::Bool).promote(b.meet(DType::Bool)),
        }
    }

    pub(crate) fn number(&self) -> Option<Scalar> {
        if let Operand::Number(number) = self { Some(*number) } else { None }
    }

    /// As a tensor of this type.
    #[track_caller]
    pub(crate) fn tensor(self, dtype: DType) -> Tensor {
        match self {
            Operand::Tensor(tensor) if tensor.dtype() == dtype => tensor,
            Operand::Tensor(tensor) => tensor.cast(dtype),
            Operand::Number(number) => number.tensor(dtype),
        }
    }
}
