//! Functions of one element. Those with fractional results make f32 of integers and bool.

use std::f64::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use tilewright_graph::UnaryOp;

use crate::Tensor;

macro_rules! primitives {
    ($($(#[$doc:meta])* $name:ident = $op:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Tensor {
            self.unary(UnaryOp::$op)
        }
    )*};
}

/// Formulas that are worked out in f32 or f64 and rounded once.
macro_rules! formulas {
    ($($(#[$doc:meta])* $name:ident($x:ident) = $formula:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Tensor {
            Tensor::composite([self], (), |[given], ()| {
                let $x = &given.widened();
                $formula.cast(given.float_type())
            })
        }
    )*};
}

impl Tensor {
    primitives! {
        /// The square root of each element.
        sqrt = Sqrt;
        /// e to the power of each element.
        exp = Exp;
        /// The natural logarithm of each element.
        log = Log;
        /// The sine of each element.
        sin = Sin;
        /// The cosine of each element.
        cos = Cos;
        /// The hyperbolic tangent of each element.
        tanh = Tanh;
        /// The error function of each element.
        erf = Erf;
        /// `x * sigmoid(x)`.
        silu = Silu;
        /// `x` times the normal distribution's share below `x`.
        gelu = Gelu;
    }

    formulas! {
        /// One over each element.
        recip(x) = 1.0 / x;
        /// One over the square root of each element.
        rsqrt(x) = 1.0 / x.sqrt();
        /// The tangent of each element.
        tan(x) = x.sin() / x.cos();
        /// The logarithm to base 2 of each element.
        log2(x) = x.log() * LOG2_E;
        /// `log(1 + x)`, accurate near zero.
        log1p(x) = {
            // The quotient undoes the rounding of the sum.
            let sum = x + 1.0;
            (sum.equals(1) | x.equals(f64::INFINITY)).select(x, sum.log() * (x / (&sum - 1.0)))
        };
        /// `exp(x) - 1`, accurate near zero.
        expm1(x) = {
            // The quotient undoes the rounding of the power.
            let power = x.exp();
            power.equals(1).select(x, (&power - 1.0) * x.abs().lt(1).select(x / power.log(), 1))
        };
        /// `1 / (1 + exp(-x))`.
        sigmoid(x) = 1.0 / ((-x).exp() + 1.0);
        /// `log(1 + exp(x))`, which does not overflow.
        softplus(x) = x.relu() + (-x.abs()).exp().log1p();
        /// The approximation of [`Tensor::gelu`] by a hyperbolic tangent, as in GPT-2.
        gelu_tanh(x) = {
            // Half of 1 + tanh(u) is sigmoid(2u), which is cheaper and does not cancel.
            let scale = -SQRT_2 * FRAC_2_SQRT_PI;
            x / ((x * (x * x * (0.044715 * scale) + scale)).exp() + 1.0)
        };
    }

    /// The larger of each element and zero.
    #[track_caller]
    pub fn relu(&self) -> Tensor {
        self.maximum(false)
    }

    /// Each element times itself.
    #[track_caller]
    pub fn square(&self) -> Tensor {
        self * self
    }

    /// The magnitude of each element.
    #[track_caller]
    pub fn abs(&self) -> Tensor {
        if self.dtype().is_signed() { self.maximum(-self) } else { self.if_float(UnaryOp::Abs) }
    }

    /// -1, 0 or 1 for each element; NaN stays.
    #[track_caller]
    pub fn sign(&self) -> Tensor {
        match self.dtype() {
            dtype if dtype.is_float() => self.gt(0).select(1, self.lt(0).select(-1, self)),
            dtype if dtype.is_signed() => self.clamp(-1, 1),
            _ => self.minimum(true),
        }
    }

    /// Each element rounded down.
    #[track_caller]
    pub fn floor(&self) -> Tensor {
        self.if_float(UnaryOp::Floor)
    }

    /// Each element rounded up.
    #[track_caller]
    pub fn ceil(&self) -> Tensor {
        self.if_float(UnaryOp::Neg).floor().if_float(UnaryOp::Neg)
    }

    /// Each element rounded toward zero.
    #[track_caller]
    pub fn trunc(&self) -> Tensor {
        self.lt(0).select(self.ceil(), self.floor())
    }

    /// Each element rounded to the nearest integer, ties to even.
    #[track_caller]
    pub fn round(&self) -> Tensor {
        self.if_float(UnaryOp::Round)
    }

    #[track_caller]
    fn if_float(&self, op: UnaryOp) -> Tensor {
        if self.dtype().is_float() { self.unary(op) } else { self.clone() }
    }
}
