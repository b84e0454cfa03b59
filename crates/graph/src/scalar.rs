//! Operations on words, and their one definition: the CPU, the simulator and constant folding all call it.
//!
//! Everything here is inlined, so that its loops compile with the caller's instruction set.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::DType::{self, *};
use crate::math;

/// A function of one float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum UnaryOp {
    Neg,
    Abs,
    Floor,
    /// To the nearest integer, ties to even.
    Round,
    Sqrt,
    Exp,
    /// The same, but a GPU may use its own instruction.
    QuickExp,
    Log,
    Sin,
    Cos,
    Tanh,
    Erf,
    /// `x / (1 + exp(-x))`.
    Silu,
    /// `x` times the normal distribution's share below `x`.
    Gelu,
}

/// A function of two values of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// The upper half of the product of two u32.
    MulHigh,
    /// Integers round toward zero; their quotient by zero is unspecified.
    Div,
    /// The larger value; NaN if either is.
    Max,
    /// The smaller value; NaN if either is.
    Min,
    And,
    Or,
    Xor,
    /// Shifts by the second value modulo the computed type's bits.
    Shl,
    /// The same; signed values keep their sign.
    Shr,
    Lt,
    Eq,
}

/// A way to fold many numbers into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum ReduceOp {
    Sum,
    Product,
    Max,
    Min,
}

#[inline(always)]
fn map<T: Pod, U: Pod>(out: &mut [u32], a: &[u32], f: impl Fn(T) -> U) {
    for (out, &a) in cast_slice_mut(out).iter_mut().zip(cast_slice(a)) {
        *out = f(a);
    }
}

#[inline(always)]
fn zip<T: Pod, U: Pod>(out: &mut [u32], a: &[u32], b: &[u32], f: impl Fn(T, T) -> U) {
    for ((out, &a), &b) in cast_slice_mut(out).iter_mut().zip(cast_slice(a)).zip(cast_slice(b)) {
        *out = f(a, b);
    }
}

impl UnaryOp {
    /// Applies the function to each float of `dtype`.
    // The closures are there to carry `inline(always)`.
    #[allow(clippy::redundant_closure)]
    #[inline(always)]
    pub fn apply(self, dtype: DType, out: &mut [u32], a: &[u32]) {
        macro_rules! floats {
            ($single:expr, $double:expr) => {
                if dtype == F64 {
                    map::<f64, f64>(out, a, $double)
                } else {
                    map::<f32, f32>(
                        out,
                        a,
                        #[inline(always)]
                        |x| $single(x),
                    )
                }
            };
        }
        let is_small = || a.iter().fold(0, |top, word| top.max(word & 0x7fff_ffff)) < math::SMALL_ANGLE.to_bits();
        match self {
            UnaryOp::Sin | UnaryOp::Cos if dtype != F64 && is_small() => map::<f32, f32>(
                out,
                a,
                #[inline(always)]
                |x| math::small_sine(x, u32::from(self == UnaryOp::Cos)),
            ),
            UnaryOp::Neg => floats!(std::ops::Neg::neg, |x| -x),
            UnaryOp::Abs => floats!(f32::abs, f64::abs),
            UnaryOp::Floor => floats!(f32::floor, f64::floor),
            UnaryOp::Round => floats!(f32::round_ties_even, f64::round_ties_even),
            UnaryOp::Sqrt => floats!(f32::sqrt, f64::sqrt),
            UnaryOp::Exp | UnaryOp::QuickExp => floats!(math::exp, libm::exp),
            UnaryOp::Log => floats!(math::log, libm::log),
            UnaryOp::Sin => floats!(math::sin, libm::sin),
            UnaryOp::Cos => floats!(math::cos, libm::cos),
            UnaryOp::Tanh => floats!(math::tanh, libm::tanh),
            UnaryOp::Erf => floats!(math::erf, libm::erf),
            UnaryOp::Silu => floats!(math::silu, |x| x / (1.0 + libm::exp(-x))),
            UnaryOp::Gelu => floats!(math::gelu, |x| 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2)),
        }
    }
}

impl BinaryOp {
    /// The type of the result for operands of `dtype`, or `None` where the operation is not defined.
    pub fn result(self, dtype: DType) -> Option<DType> {
        use BinaryOp::*;
        match self {
            Add | Sub | Mul | Div | Max | Min => (dtype != Bool).then_some(dtype),
            MulHigh => (dtype == U32).then_some(dtype),
            And | Or | Xor => (!dtype.is_float()).then_some(dtype),
            Shl | Shr => dtype.is_integer().then_some(dtype),
            Lt | Eq => (dtype != Bool).then_some(Bool),
        }
    }

    /// Applies the function to each pair of values of `dtype`, for which [`BinaryOp::result`] is defined. The results
    /// are in the computed type.
    #[inline(always)]
    pub fn apply(self, dtype: DType, out: &mut [u32], a: &[u32], b: &[u32]) {
        use BinaryOp::*;
        macro_rules! float {
            ($t:ty) => {
                match self {
                    Add => zip(out, a, b, |a: $t, b| a + b),
                    Sub => zip(out, a, b, |a: $t, b| a - b),
                    Mul => zip(out, a, b, |a: $t, b| a * b),
                    Div => zip(out, a, b, |a: $t, b| a / b),
                    Max => zip(out, a, b, |a: $t, b| if a > b || a.is_nan() { a } else { b }),
                    Min => zip(out, a, b, |a: $t, b| if a < b || a.is_nan() { a } else { b }),
                    Lt => zip(out, a, b, |a: $t, b| u32::from(a < b)),
                    Eq => zip(out, a, b, |a: $t, b| u32::from(a == b)),
                    MulHigh | And | Or | Xor | Shl | Shr => unreachable!("{self:?} is not defined on floats"),
                }
            };
        }
        macro_rules! integer {
            ($t:ty) => {
                match self {
                    Add => zip(out, a, b, <$t>::wrapping_add),
                    Sub => zip(out, a, b, <$t>::wrapping_sub),
                    Mul => zip(out, a, b, <$t>::wrapping_mul),
                    MulHigh => zip(out, a, b, |a: u32, b| ((u64::from(a) * u64::from(b)) >> 32) as u32),
                    Div => zip(out, a, b, |a: $t, b| if b == 0 { !0 } else { a.wrapping_div(b) }),
                    Max => zip(out, a, b, <$t>::max),
                    Min => zip(out, a, b, <$t>::min),
                    And => zip(out, a, b, |a: $t, b| a & b),
                    Or => zip(out, a, b, |a: $t, b| a | b),
                    Xor => zip(out, a, b, |a: $t, b| a ^ b),
                    Shl => zip(out, a, b, |a: $t, b| a.wrapping_shl(b as _)),
                    Shr => zip(out, a, b, |a: $t, b| a.wrapping_shr(b as _)),
                    Lt => zip(out, a, b, |a: $t, b| u32::from(a < b)),
                    Eq => zip(out, a, b, |a: $t, b| u32::from(a == b)),
                }
            };
        }
        match dtype.computed() {
            F32 => float!(f32),
            F64 => float!(f64),
            I32 => integer!(i32),
            I64 => integer!(i64),
            U64 => integer!(u64),
            _ => integer!(u32),
        }
    }
}

impl ReduceOp {
    /// The result for no values, as a word of `dtype`.
    pub fn identity(self, dtype: DType) -> u64 {
        dtype.word(match self {
            ReduceOp::Sum => 0.0,
            ReduceOp::Product => 1.0,
            ReduceOp::Max => f64::NEG_INFINITY,
            ReduceOp::Min => f64::INFINITY,
        })
    }

    /// The operation that joins two partial results.
    pub fn join(self) -> BinaryOp {
        match self {
            ReduceOp::Sum => BinaryOp::Add,
            ReduceOp::Product => BinaryOp::Mul,
            ReduceOp::Max => BinaryOp::Max,
            ReduceOp::Min => BinaryOp::Min,
        }
    }
}

/// Converts values between types, as Rust's `as` does: integers wrap, and floats truncate and saturate to integers, NaN
/// giving 0. The half types are rounded from f32, and bool is whether a value is not zero.
#[inline(always)]
pub fn cast(from: DType, to: DType, out: &mut [u32], a: &[u32]) {
    macro_rules! from {
        ($t:ty) => {
            match to {
                Bool => map(out, a, |x: $t| u32::from(x != 0 as $t)),
                U8 => map(out, a, |x: $t| x as u8 as u32),
                I8 => map(out, a, |x: $t| x as i8 as i32),
                U16 => map(out, a, |x: $t| x as u16 as u32),
                I16 => map(out, a, |x: $t| x as i16 as i32),
                U32 => map(out, a, |x: $t| x as u32),
                I32 => map(out, a, |x: $t| x as i32),
                U64 => map(out, a, |x: $t| x as u64),
                I64 => map(out, a, |x: $t| x as i64),
                F16 | BF16 | F32 => map(out, a, |x: $t| x as f32),
                F64 => map(out, a, |x: $t| x as f64),
            }
        };
    }
    match from.computed() {
        F32 => from!(f32),
        F64 => from!(f64),
        I32 => from!(i32),
        I64 => from!(i64),
        U64 => from!(u64),
        _ => from!(u32),
    }
    match to {
        F16 => {
            use half::slice::HalfFloatSliceExt;
            let mut halves = [half::f16::ZERO; 64];
            for floats in cast_slice_mut::<u32, f32>(out).chunks_mut(halves.len()) {
                halves[..floats.len()].convert_from_f32_slice(floats);
                halves[..floats.len()].convert_to_f32_slice(floats);
            }
        }
        BF16 => {
            for x in cast_slice_mut::<u32, f32>(out) {
                *x = math::round_to_bf16(*x);
            }
        }
        _ => {}
    }
}
