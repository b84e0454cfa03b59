//! Elementwise operations. Operands broadcast by NumPy's rules and are promoted to one type.

use std::ops;

use smallvec::SmallVec;
use tilewright_graph::{BinaryOp, DType, Op, Sizes, UnaryOp};

use crate::{Operand, Tensor};

/// The shape to which these all broadcast, if there is one.
pub(crate) fn common_shape<'a>(shapes: impl IntoIterator<Item = &'a [usize]> + Clone) -> Option<Sizes> {
    let mut shape = Sizes::from_iter((0..shapes.clone().into_iter().map(<[usize]>::len).max()?).map(|_| 1));
    for other in shapes {
        for (common, &size) in shape.iter_mut().rev().zip(other.iter().rev()) {
            match (*common, size) {
                (1, _) => *common = size,
                (known, _) if known == size || size == 1 => {}
                _ => return None,
            }
        }
    }
    Some(shape)
}

/// An arithmetic or bitwise operation. A number is not rounded to half precision before it is used.
#[track_caller]
fn arithmetic(op: BinaryOp, a: Operand, b: Operand) -> Tensor {
    let (op, dtype) = match (op, a.common_type(&b)) {
        (BinaryOp::Div, dtype) if !dtype.is_float() => (op, DType::F32),
        (BinaryOp::Add | BinaryOp::Max, DType::Bool) => (BinaryOp::Or, DType::Bool),
        (BinaryOp::Mul | BinaryOp::Min, DType::Bool) => (BinaryOp::And, DType::Bool),
        usual => usual,
    };
    let exact = if dtype.is_float() && a.number().or(b.number()).is_some() { dtype.computed() } else { dtype };
    a.tensor(exact).binary(op, &b.tensor(exact)).cast(dtype)
}

impl Tensor {
    /// Converts the elements. Floats round to nearest, and truncate and saturate to integers; integers wrap.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Tensor {
        if self.dtype() == dtype { self.clone() } else { Tensor::apply(Op::Cast(dtype), &[self]) }
    }

    /// The same bits as another type of the same size. The bits of a half-precision NaN may change.
    ///
    /// ```
    /// # use tilewright_tensor::{DType, Tensor};
    /// assert_eq!(Tensor::scalar(-2f32).bitcast(DType::U32).item::<u32>()?, 0xc000_0000);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn bitcast(&self, dtype: DType) -> Tensor {
        use DType::{BF16, F16, F32, U32};
        const SMALLEST_F16: f64 = 1.0 / (1 << 24) as f64;
        match (self.dtype(), dtype) {
            (from, to) if from == to => self.clone(),
            (from, to) if from.size() != to.size() || to.size() >= 4 || from == DType::Bool || to == DType::Bool => {
                Tensor::apply(Op::Bitcast(dtype), &[self])
            }
            // Half types are computed on as f32, so their bits are taken from that and put back into it.
            (BF16, _) => (self.cast(F32).bitcast(U32) >> 16).cast(DType::U16).bitcast(dtype),
            (F16, _) => {
                let (size, bits) = (self.cast(F32).abs(), self.cast(F32).bitcast(U32));
                let normal = (((&bits & 0x7fff_ffff) >> 13) - (112 << 10)).minimum(0x7c00)
                    | self.is_nan().select(0x200, 0).cast(U32);
                let rest = size.lt(SMALLEST_F16 * 1024.0).select((&size / SMALLEST_F16).cast(U32), normal);
                (rest | (bits >> 31 << 15)).cast(DType::U16).bitcast(dtype)
            }
            (_, BF16) => (self.cast(U32) << 16).bitcast(F32).cast(BF16),
            (_, F16) => {
                let (bits, rest) = (self.cast(U32), self.cast(U32) & 0x7fff);
                let normal = (&rest << 13) + rest.lt(0x7c00).select(112 << 23, 224 << 23).cast(U32);
                let size = rest.lt(0x400).select((&rest * SMALLEST_F16).bitcast(U32), normal);
                (size | (bits >> 15 << 31)).bitcast(F32).cast(F16)
            }
            _ => self.cast(dtype),
        }
    }

    /// The larger of each pair; NaN if either is.
    #[track_caller]
    pub fn maximum(&self, other: impl Into<Operand>) -> Tensor {
        arithmetic(BinaryOp::Max, self.into(), other.into())
    }

    /// The smaller of each pair; NaN if either is.
    #[track_caller]
    pub fn minimum(&self, other: impl Into<Operand>) -> Tensor {
        arithmetic(BinaryOp::Min, self.into(), other.into())
    }

    /// Each element, but no less than `low` and no more than `high`.
    #[track_caller]
    pub fn clamp(&self, low: impl Into<Operand>, high: impl Into<Operand>) -> Tensor {
        self.maximum(low).minimum(high)
    }

    /// Its type if that is a float, else f32.
    pub(crate) fn float_type(&self) -> DType {
        if self.dtype().is_float() { self.dtype() } else { DType::F32 }
    }

    /// As f32, or f64 if it is that: what a function of several steps works in, so that it rounds only once.
    #[track_caller]
    pub(crate) fn widened(&self) -> Tensor {
        self.cast(self.float_type().computed())
    }

    #[track_caller]
    pub(crate) fn unary(&self, op: UnaryOp) -> Tensor {
        Tensor::apply(Op::Unary(op), &[&self.cast(self.float_type())])
    }

    /// A primitive of two tensors of one type.
    #[track_caller]
    pub(crate) fn binary(&self, op: BinaryOp, other: &Tensor) -> Tensor {
        Tensor::elementwise(Op::Binary(op), &[self, other])
    }

    #[track_caller]
    pub(crate) fn elementwise(op: Op, operands: &[&Tensor]) -> Tensor {
        if operands.iter().all(|operand| operand.shape() == operands[0].shape()) {
            return Tensor::apply(op, operands);
        }
        let Some(shape) = common_shape(operands.iter().map(|operand| operand.shape())) else {
            return super::refuse(operands, format!("cannot broadcast {operands:?} to one shape"));
        };
        let mut broadcast = SmallVec::<_, 3>::new();
        for operand in operands {
            broadcast.push(operand.broadcast(&shape));
        }
        Tensor::apply(op, &broadcast.iter().collect::<SmallVec<_, 3>>())
    }
}

// On the left there is one type of each kind of number, so that the type of `(2.0 * x).exp()` can be inferred.
macro_rules! operator {
    ($name:ident $method:ident $assign:ident $assign_method:ident, |$a:ident, $b:ident| $body:expr) => {
        operator!(@impl [T: Into<Operand>] $name $method Tensor, T, |$a, $b| $body);
        operator!(@impl [T: Into<Operand>] $name $method &Tensor, T, |$a, $b| $body);
        operator!(@impl [] $name $method f64, Tensor, |$a, $b| $body);
        operator!(@impl [] $name $method f64, &Tensor, |$a, $b| $body);
        operator!(@impl [] $name $method i64, Tensor, |$a, $b| $body);
        operator!(@impl [] $name $method i64, &Tensor, |$a, $b| $body);

        impl<T: Into<Operand>> ops::$assign<T> for Tensor {
            #[track_caller]
            fn $assign_method(&mut self, other: T) {
                *self = ops::$name::$method(&*self, other);
            }
        }
    };
    (@impl [$($generic:tt)*] $name:ident $method:ident $left:ty, $right:ty, |$a:ident, $b:ident| $body:expr) => {
        impl<$($generic)*> ops::$name<$right> for $left {
            type Output = Tensor;
            #[track_caller]
            fn $method(self, other: $right) -> Tensor {
                let ($a, $b): (Operand, Operand) = (self.into(), other.into());
                $body
            }
        }
    };
}
operator!(Add add AddAssign add_assign, |a, b| arithmetic(BinaryOp::Add, a, b));
operator!(Sub sub SubAssign sub_assign, |a, b| arithmetic(BinaryOp::Sub, a, b));
operator!(Mul mul MulAssign mul_assign, |a, b| arithmetic(BinaryOp::Mul, a, b));
operator!(Div div DivAssign div_assign, |a, b| arithmetic(BinaryOp::Div, a, b));
operator!(Rem rem RemAssign rem_assign, |a, b| super::division::floored(a, b).1);
operator!(BitAnd bitand BitAndAssign bitand_assign, |a, b| arithmetic(BinaryOp::And, a, b));
operator!(BitOr bitor BitOrAssign bitor_assign, |a, b| arithmetic(BinaryOp::Or, a, b));
operator!(BitXor bitxor BitXorAssign bitxor_assign, |a, b| arithmetic(BinaryOp::Xor, a, b));
operator!(Shl shl ShlAssign shl_assign, |a, b| arithmetic(BinaryOp::Shl, a, b));
operator!(Shr shr ShrAssign shr_assign, |a, b| arithmetic(BinaryOp::Shr, a, b));

impl ops::Neg for &Tensor {
    type Output = Tensor;
    #[track_caller]
    fn neg(self) -> Tensor {
        if self.dtype().is_float() { self.unary(UnaryOp::Neg) } else { 0 - self }
    }
}

impl ops::Neg for Tensor {
    type Output = Tensor;
    #[track_caller]
    fn neg(self) -> Tensor {
        -&self
    }
}

/// Negates bool, and flips every bit of integers.
impl ops::Not for &Tensor {
    type Output = Tensor;
    #[track_caller]
    fn not(self) -> Tensor {
        match self.dtype() {
            dtype if dtype.is_float() => self.refuse(format!("`!` takes bool or integers, not {self:?}")),
            dtype if dtype.is_signed() => self ^ -1,
            dtype => self ^ Tensor::full(dtype, [], f64::MAX),
        }
    }
}

impl ops::Not for Tensor {
    type Output = Tensor;
    #[track_caller]
    fn not(self) -> Tensor {
        !&self
    }
}
