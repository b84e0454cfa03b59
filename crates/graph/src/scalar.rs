//! Operations on words, and their one definition: the CPU, the simulator and constant folding all call it.

use crate::{DType, math};

/// A function of one float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum UnaryOp {
    Neg,
    Sqrt,
    Exp,
    Log,
    Sin,
    Cos,
}

/// A function of two values of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    Div,
    /// The larger value; NaN if either is.
    Max,
    /// The smaller value; NaN if either is.
    Min,
    And,
    Or,
    Xor,
    /// Shifts by the low five bits of the second value.
    Shl,
    /// Shifts by the low five bits of the second value.
    Shr,
    Lt,
    Eq,
}

/// A way to fold many floats into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum ReduceOp {
    Sum,
    Max,
}

#[inline(always)]
fn map(out: &mut [u32], a: &[u32], f: impl Fn(u32) -> u32) {
    for (out, &a) in out.iter_mut().zip(a) {
        *out = f(a);
    }
}

#[inline(always)]
fn map_floats(out: &mut [u32], a: &[u32], f: impl Fn(f32) -> f32) {
    for (out, &a) in out.iter_mut().zip(a) {
        *out = f(f32::from_bits(a)).to_bits();
    }
}

#[inline(always)]
fn zip<T: bytemuck::Pod, U: bytemuck::Pod>(out: &mut [u32], a: &[u32], b: &[u32], f: impl Fn(T, T) -> U) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = bytemuck::cast(f(bytemuck::cast(a), bytemuck::cast(b)));
    }
}

impl UnaryOp {
    /// Applies the function to each f32 word.
    // The closures carry `inline(always)`, which makes them compile with the caller's instruction set.
    #[allow(clippy::redundant_closure)]
    #[inline(always)]
    pub fn apply(self, out: &mut [u32], a: &[u32]) {
        match self {
            UnaryOp::Neg => map_floats(out, a, |x| -x),
            UnaryOp::Sqrt => map_floats(out, a, f32::sqrt),
            UnaryOp::Exp => map_floats(
                out,
                a,
                #[inline(always)]
                |x| math::exp(x),
            ),
            UnaryOp::Log => map_floats(
                out,
                a,
                #[inline(always)]
                |x| math::log(x),
            ),
            UnaryOp::Sin => map_floats(
                out,
                a,
                #[inline(always)]
                |x| math::sin(x),
            ),
            UnaryOp::Cos => map_floats(
                out,
                a,
                #[inline(always)]
                |x| math::cos(x),
            ),
        }
    }
}

impl BinaryOp {
    /// The type of the result for operands of `dtype`, or `None` where the operation is not defined.
    pub fn result(self, dtype: DType) -> Option<DType> {
        use BinaryOp::*;
        match self {
            Add | Sub | Mul | Max | Min => (dtype != DType::Bool).then_some(dtype),
            Div => (dtype.is_float() || dtype == DType::U32).then_some(dtype),
            And | Or | Xor => (!dtype.is_float()).then_some(dtype),
            Shl | Shr => (dtype == DType::U32).then_some(dtype),
            Lt | Eq => (dtype != DType::Bool).then_some(DType::Bool),
        }
    }

    /// Applies the function to each pair of words of `dtype`, for which [`BinaryOp::result`] is defined.
    #[inline(always)]
    pub fn apply(self, dtype: DType, out: &mut [u32], a: &[u32], b: &[u32]) {
        use BinaryOp::*;
        use DType::{F32, I32};
        match (self, dtype.computed()) {
            (Add, F32) => zip(out, a, b, |a: f32, b| a + b),
            (Sub, F32) => zip(out, a, b, |a: f32, b| a - b),
            (Mul, F32) => zip(out, a, b, |a: f32, b| a * b),
            (Div, F32) => zip(out, a, b, |a: f32, b| a / b),
            (Max, F32) => zip(out, a, b, |a: f32, b| if a > b || a.is_nan() { a } else { b }),
            (Min, F32) => zip(out, a, b, |a: f32, b| if a < b || a.is_nan() { a } else { b }),
            (Lt, F32) => zip(out, a, b, |a: f32, b| u32::from(a < b)),
            (Eq, F32) => zip(out, a, b, |a: f32, b| u32::from(a == b)),
            (Max, I32) => zip(out, a, b, i32::max),
            (Min, I32) => zip(out, a, b, i32::min),
            (Lt, I32) => zip(out, a, b, |a: i32, b| u32::from(a < b)),
            (Add, _) => zip(out, a, b, u32::wrapping_add),
            (Sub, _) => zip(out, a, b, u32::wrapping_sub),
            (Mul, _) => zip(out, a, b, u32::wrapping_mul),
            (Div, _) => zip(out, a, b, |a: u32, b| a.checked_div(b).unwrap_or(u32::MAX)),
            (Max, _) => zip(out, a, b, u32::max),
            (Min, _) => zip(out, a, b, u32::min),
            (And, _) => zip(out, a, b, |a: u32, b| a & b),
            (Or, _) => zip(out, a, b, |a: u32, b| a | b),
            (Xor, _) => zip(out, a, b, |a: u32, b| a ^ b),
            (Shl, _) => zip(out, a, b, u32::wrapping_shl),
            (Shr, _) => zip(out, a, b, u32::wrapping_shr),
            (Lt, _) => zip(out, a, b, |a: u32, b| u32::from(a < b)),
            (Eq, _) => zip(out, a, b, |a: u32, b| u32::from(a == b)),
        }
    }
}

impl ReduceOp {
    /// The result for no values.
    pub fn identity(self) -> f32 {
        match self {
            ReduceOp::Sum => 0.0,
            ReduceOp::Max => f32::NEG_INFINITY,
        }
    }

    /// The operation that joins two partial results.
    pub fn join(self) -> BinaryOp {
        match self {
            ReduceOp::Sum => BinaryOp::Add,
            ReduceOp::Max => BinaryOp::Max,
        }
    }
}

/// Converts words between types. Floats round to nearest, and truncate and saturate to integers, NaN giving 0.
#[inline(always)]
pub fn cast(from: DType, to: DType, out: &mut [u32], a: &[u32]) {
    use DType::*;
    match (from.computed(), to.computed()) {
        (F32, Bool) => map(out, a, |a| u32::from(f32::from_bits(a) != 0.0)),
        (F32, I32) => map(out, a, |a| f32::from_bits(a) as i32 as u32),
        (F32, U32) => map(out, a, |a| f32::from_bits(a) as u32),
        (I32 | Bool, F32) => map(out, a, |a| (a as i32 as f32).to_bits()),
        (U32, F32) => map(out, a, |a| (a as f32).to_bits()),
        (_, Bool) => map(out, a, |a| u32::from(a != 0)),
        _ => map(out, a, |a| a),
    }
    let floats: &mut [f32] = bytemuck::cast_slice_mut(out);
    match to {
        F16 => floats.iter_mut().for_each(|x| *x = half::f16::from_f32(*x).to_f32()),
        BF16 => {
            for x in floats {
                *x = math::round_to_bf16(*x);
            }
        }
        _ => {}
    }
}
