//! Comparisons, which give bool, and choices between values. `&`, `|`, `^` and `!` are the logic of bool tensors.

use tilewright_graph::{BinaryOp, DType, Op};

use crate::{Operand, Tensor};

impl Tensor {
    /// Where it is less than `other`.
    #[track_caller]
    pub fn lt(&self, other: impl Into<Operand>) -> Tensor {
        let (a, b) = self.comparable(other.into());
        a.binary(BinaryOp::Lt, &b)
    }

    /// Where it is greater than `other`.
    #[track_caller]
    pub fn gt(&self, other: impl Into<Operand>) -> Tensor {
        let (a, b) = self.comparable(other.into());
        b.binary(BinaryOp::Lt, &a)
    }

    /// Where it is less than or equal to `other`.
    #[track_caller]
    pub fn le(&self, other: impl Into<Operand>) -> Tensor {
        let (a, b) = self.comparable(other.into());
        if a.dtype().is_float() { a.lt(&b) | a.equals(b) } else { !b.lt(a) }
    }

    /// Where it is greater than or equal to `other`.
    #[track_caller]
    pub fn ge(&self, other: impl Into<Operand>) -> Tensor {
        let (a, b) = self.comparable(other.into());
        b.le(a)
    }

    /// Where it equals `other`. NaN equals nothing.
    #[track_caller]
    pub fn equals(&self, other: impl Into<Operand>) -> Tensor {
        let (a, b) = self.comparable(other.into());
        a.binary(BinaryOp::Eq, &b)
    }

    /// Where it does not equal `other`.
    #[track_caller]
    pub fn not_equals(&self, other: impl Into<Operand>) -> Tensor {
        !self.equals(other)
    }

    /// Where it is NaN.
    #[track_caller]
    pub fn is_nan(&self) -> Tensor {
        self.not_equals(self)
    }

    /// Where it is infinite.
    #[track_caller]
    pub fn is_infinite(&self) -> Tensor {
        self.widened().abs().equals(f64::INFINITY)
    }

    /// Where it is neither infinite nor NaN.
    #[track_caller]
    pub fn is_finite(&self) -> Tensor {
        self.widened().abs().lt(f64::INFINITY)
    }

    /// `then` where this is true or not zero, and `otherwise` elsewhere: NumPy's `where`.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let x = Tensor::from([-2f32, 3.0]);
    /// assert_eq!(x.gt(0).select(&x, &x * 0.5).to_vec::<f32>()?, [-1.0, 3.0]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[doc(alias = "where")]
    #[track_caller]
    pub fn select(&self, then: impl Into<Operand>, otherwise: impl Into<Operand>) -> Tensor {
        let (then, otherwise) = (then.into(), otherwise.into());
        let dtype = then.common_type(&otherwise);
        Tensor::elementwise(Op::Select, &[&self.cast(DType::Bool), &then.tensor(dtype), &otherwise.tensor(dtype)])
    }

    /// Two tensors of one type that compare as these do.
    #[track_caller]
    fn comparable(&self, other: Operand) -> (Tensor, Tensor) {
        let dtype = Some(other.common_type(&self.into())).filter(|&dtype| dtype != DType::Bool).unwrap_or(DType::U32);
        match (&other, self.dtype()) {
            // A number outside the type lies on the same side of every element as it does of zero.
            (Operand::Number(number), _) if !number.fits(dtype) => {
                (self.full_like(0).cast(DType::I32), Tensor::full(DType::I32, [], number.to_f64().signum()))
            }
            (Operand::Tensor(signed), DType::U64) if signed.dtype().is_signed() => across_signs(self, signed),
            (Operand::Tensor(unsigned), own) if own.is_signed() && unsigned.dtype() == DType::U64 => {
                let (b, a) = across_signs(unsigned, self);
                (a, b)
            }
            _ => (self.cast(dtype), other.tensor(dtype)),
        }
    }
}

/// No type holds both u64 and negative values, so those pairs become 1 and 0.
#[track_caller]
fn across_signs(unsigned: &Tensor, signed: &Tensor) -> (Tensor, Tensor) {
    (signed.lt(0).select(1, unsigned), signed.maximum(0).cast(DType::U64))
}
