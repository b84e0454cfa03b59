//! Elementwise operations. Operands broadcast by NumPy's rules and are promoted to one type.

use std::ops;

use tilewright_graph::{BinaryOp, DType, Op, UnaryOp};

use crate::Tensor;

/// The shape to which these all broadcast, if there is one.
pub(crate) fn common_shape<'a>(shapes: impl IntoIterator<Item = &'a [usize]> + Clone) -> Option<Vec<usize>> {
    let mut shape = vec![1; shapes.clone().into_iter().map(<[usize]>::len).max()?];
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

impl Tensor {
    /// Converts the elements. Floats round to nearest, and truncate and saturate to integers.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Tensor {
        if self.dtype() == dtype { self.clone() } else { Tensor::apply(Op::Cast(dtype), &[self]) }
    }

    /// The square root of each element.
    #[track_caller]
    pub fn sqrt(&self) -> Tensor {
        self.unary(UnaryOp::Sqrt)
    }

    /// e to the power of each element.
    #[track_caller]
    pub fn exp(&self) -> Tensor {
        self.unary(UnaryOp::Exp)
    }

    /// The natural logarithm of each element.
    #[track_caller]
    pub fn log(&self) -> Tensor {
        self.unary(UnaryOp::Log)
    }

    /// `x * sigmoid(x)`.
    #[track_caller]
    pub fn silu(&self) -> Tensor {
        let x = self.cast(DType::F32);
        (&x / ((-&x).exp() + 1.0)).cast(self.float_type())
    }

    /// The larger of each pair; NaN if either is.
    #[track_caller]
    pub fn maximum(&self, other: &Tensor) -> Tensor {
        self.binary(BinaryOp::Max, other)
    }

    /// The smaller of each pair; NaN if either is.
    #[track_caller]
    pub fn minimum(&self, other: &Tensor) -> Tensor {
        self.binary(BinaryOp::Min, other)
    }

    /// Where it is less than `other`.
    #[track_caller]
    pub fn lt(&self, other: &Tensor) -> Tensor {
        self.binary(BinaryOp::Lt, other)
    }

    /// Where it equals `other`.
    #[track_caller]
    pub fn equals(&self, other: &Tensor) -> Tensor {
        self.binary(BinaryOp::Eq, other)
    }

    /// `then` where this bool tensor holds, and `otherwise` elsewhere.
    #[track_caller]
    pub fn select(&self, then: &Tensor, otherwise: &Tensor) -> Tensor {
        let dtype = then.dtype().promote(otherwise.dtype());
        Tensor::elementwise(Op::Select, &[self, &then.cast(dtype), &otherwise.cast(dtype)])
    }

    /// Its type if that is a float, else f32.
    pub(crate) fn float_type(&self) -> DType {
        if self.dtype().is_float() { self.dtype() } else { DType::F32 }
    }

    #[track_caller]
    pub(crate) fn unary(&self, op: UnaryOp) -> Tensor {
        Tensor::apply(Op::Unary(op), &[&self.cast(self.float_type())])
    }

    #[track_caller]
    fn binary(&self, op: BinaryOp, other: &Tensor) -> Tensor {
        let dtype = self.dtype().promote(other.dtype());
        let dtype = if op == BinaryOp::Div && !dtype.is_float() { DType::F32 } else { dtype };
        Tensor::elementwise(Op::Binary(op), &[&self.cast(dtype), &other.cast(dtype)])
    }

    /// An operation with a Rust number, which takes the tensor's type but is not first rounded to half precision.
    #[track_caller]
    fn with_scalar(&self, op: BinaryOp, scalar: f64, is_float: bool, scalar_first: bool) -> Tensor {
        let dtype = match self.dtype() {
            _ if is_float || op == BinaryOp::Div => self.float_type(),
            DType::Bool => DType::I32,
            dtype => dtype,
        };
        if dtype.is_integer() && dtype.value(dtype.word(scalar)) != scalar {
            return self.refuse(format!("{scalar} does not fit the type of {self:?}"));
        }
        let (x, scalar) = (self.cast(dtype.computed()), Tensor::full(dtype.computed(), [], scalar));
        if scalar_first { scalar.binary(op, &x) } else { x.binary(op, &scalar) }.cast(dtype)
    }

    #[track_caller]
    pub(crate) fn elementwise(op: Op, operands: &[&Tensor]) -> Tensor {
        let Some(shape) = common_shape(operands.iter().map(|operand| operand.shape())) else {
            return operands[0].refuse(format!("cannot broadcast {operands:?} to one shape"));
        };
        let mut broadcast = Vec::with_capacity(operands.len());
        for operand in operands {
            broadcast.push(operand.broadcast(&shape));
        }
        Tensor::apply(op, &broadcast.iter().collect::<Vec<_>>())
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        operators!(@left $name $method $op Tensor);
        operators!(@left $name $method $op &Tensor);
    )*};
    (@left $name:ident $method:ident $op:ident $left:ty) => {
        operators!(@impl $name $method $left, Tensor, |a, b| a.binary(BinaryOp::$op, &b));
        operators!(@impl $name $method $left, &Tensor, |a, b| a.binary(BinaryOp::$op, b));
        operators!(@impl $name $method $left, f32, |a, b| a.with_scalar(BinaryOp::$op, b.into(), true, false));
        operators!(@impl $name $method $left, i64, |a, b| a.with_scalar(BinaryOp::$op, b as f64, false, false));
        operators!(@impl $name $method f32, $left, |a, b| b.with_scalar(BinaryOp::$op, a.into(), true, true));
        operators!(@impl $name $method i64, $left, |a, b| b.with_scalar(BinaryOp::$op, a as f64, false, true));
    };
    (@impl $name:ident $method:ident $left:ty, $right:ty, |$a:ident, $b:ident| $body:expr) => {
        impl ops::$name<$right> for $left {
            type Output = Tensor;
            #[track_caller]
            fn $method(self, $b: $right) -> Tensor {
                let $a = self;
                $body
            }
        }
    };
}
operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr);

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
