use std::ops;

use tilewright_graph::math::{self, Real};
use tilewright_graph::{BinaryOp, DType, UnaryOp};

use super::Builder;
use crate::MatrixUnit;
use crate::ir::{Operation, Unary, Value};

/// The largest constant that is kept apart from an index, to end up in an instruction's offset field.
const MAX_OFFSET: u32 = 1 << 22;

/// A bool, i32, u32 or f32 that each thread has its own copy of.
#[derive(Clone, Copy)]
pub struct Val<'k> {
    pub(super) k: &'k Builder,
    pub(super) id: Value,
}

/// A [`Val`], or a Rust number that stands for a constant.
pub trait Operand<'k> {
    /// The value in kernel `k`.
    fn within(self, k: &'k Builder) -> Val<'k>;
}

impl<'k> Operand<'k> for Val<'k> {
    fn within(self, _: &'k Builder) -> Val<'k> {
        self
    }
}

impl<'k> Operand<'k> for u32 {
    fn within(self, k: &'k Builder) -> Val<'k> {
        k.uint(self)
    }
}

impl<'k> Operand<'k> for f32 {
    fn within(self, k: &'k Builder) -> Val<'k> {
        k.float(self)
    }
}

impl<'k> Val<'k> {
    /// Its type.
    pub fn dtype(self) -> DType {
        self.k.state.borrow().kernel.types[self.id.0]
    }

    /// The kernel that it belongs to.
    pub fn builder(self) -> &'k Builder {
        self.k
    }

    /// Its word, if that is known while building.
    pub fn as_constant(self) -> Option<u32> {
        if let Some(Operation::Const(word)) = self.origin() { Some(word) } else { None }
    }

    fn origin(self) -> Option<Operation> {
        self.k.state.borrow().origins[self.id.0]
    }

    /// An index as a value plus a constant.
    pub(super) fn split_offset(self) -> (Val<'k>, u32) {
        match self.origin() {
            Some(Operation::Binary(BinaryOp::Add, id, b)) if self.dtype() == DType::U32 => {
                let offset = Val { id: b, ..self }.as_constant().filter(|&offset| offset < MAX_OFFSET);
                offset.map_or((self, 0), |offset| (Val { id, ..self }, offset))
            }
            _ => (self, 0),
        }
    }

    /// Any binary operation.
    pub fn binary(self, op: BinaryOp, other: impl Operand<'k>) -> Val<'k> {
        let (b, dtype) = (other.within(self.k), self.dtype());
        let result = op.result(dtype).unwrap_or(dtype);
        let simpler = (dtype == b.dtype()).then(|| self.simplified(op, b, result)).flatten();
        simpler.unwrap_or_else(|| self.k.compute(Operation::Binary(op, self.id, b.id), result))
    }

    /// Folds constants, drops integer identities, and moves constant terms of an index to the outside.
    fn simplified(self, op: BinaryOp, b: Val<'k>, result: DType) -> Option<Val<'k>> {
        use BinaryOp::*;
        let (a, dtype) = (self, self.dtype());
        let ((a_base, a_offset), (b_base, b_offset)) = (a.split_offset(), b.split_offset());
        Some(match (op, a.as_constant(), b.as_constant()) {
            (_, Some(a), Some(b)) => {
                let mut word = [0];
                op.apply(dtype, &mut word, &[a], &[b]);
                self.k.constant(result, word[0])
            }
            _ if dtype.is_float() => return None,
            (Add | Mul | And | Or | Xor, Some(_), None) => b.binary(op, a),
            (Add | Sub | Or | Xor | Shl | Shr, _, Some(0)) | (Mul | Div, _, Some(1)) => a,
            (Mul | And, _, Some(0)) => b,
            (And, _, Some(1)) if dtype == DType::Bool => a,
            (Sub, ..) if a.id == b.id => self.k.constant(dtype, 0),
            (Div, _, Some(divisor)) if divisor.is_power_of_two() && dtype == DType::U32 => a >> divisor.ilog2(),
            (Add, _, Some(more)) if a_offset > 0 => a_base + a_offset.wrapping_add(more),
            (Add, _, None) if a_offset + b_offset > 0 => (a_base + b_base) + (a_offset + b_offset),
            (Mul, _, Some(factor)) if a_offset > 0 => a_base * factor + a_offset.wrapping_mul(factor),
            (Or, ..) if self.k.capabilities.matrix >= MatrixUnit::Warp => {
                let Some(Operation::Binary(Shl, id, by)) = b.origin() else { return None };
                let high = (Val { id: by, ..b }.as_constant() == Some(16)).then_some(Val { id, ..b })?;
                a.argument_of(Unary::ToHalf)?.pack(DType::F16, high.argument_of(Unary::ToHalf)?)
            }
            _ => return None,
        })
    }

    /// Any function of one float, to the same bits as on the CPU.
    pub fn unary(self, op: UnaryOp) -> Val<'k> {
        match op {
            UnaryOp::Neg => (self.bitcast(DType::U32) ^ (1 << 31)).bitcast(DType::F32),
            UnaryOp::Abs => (self.bitcast(DType::U32) & 0x7fff_ffff).bitcast(DType::F32),
            UnaryOp::Floor => self.primitive(Unary::Floor, DType::F32),
            UnaryOp::Round => self.primitive(Unary::Round, DType::F32),
            UnaryOp::Tanh => math::tanh(self),
            UnaryOp::Erf => math::erf(self),
            UnaryOp::Silu => math::silu(self),
            UnaryOp::Gelu => math::gelu(self),
            UnaryOp::Sqrt => self.primitive(Unary::Sqrt, DType::F32),
            UnaryOp::Exp => math::exp(self),
            UnaryOp::QuickExp => (self * std::f32::consts::LOG2_E).exp2(),
            UnaryOp::Log => math::log(self),
            UnaryOp::Sin => math::sin(self),
            UnaryOp::Cos => math::cos(self),
        }
    }

    pub(super) fn primitive(self, op: Unary, to: DType) -> Val<'k> {
        match (op, self.argument_of(Unary::FromHalf)) {
            // What has just been rounded needs no second rounding to be stored.
            (Unary::ToHalf, Some(half)) if half.argument_of(Unary::ToHalf).is_some() => half,
            _ => self.k.compute(Operation::Unary(op, self.id), to),
        }
    }

    /// The value that this is a function of, if it is that function.
    fn argument_of(self, op: Unary) -> Option<Val<'k>> {
        match self.origin() {
            Some(Operation::Unary(known, id)) if known == op => Some(Val { id, ..self }),
            _ => None,
        }
    }

    /// One over it, in one hardware instruction.
    pub fn rough_reciprocal(self) -> Val<'k> {
        self.primitive(Unary::Reciprocal, DType::F32)
    }

    /// Two to this power, in one hardware instruction.
    pub fn exp2(self) -> Val<'k> {
        self.primitive(Unary::Exp2, DType::F32)
    }

    /// The same bits as another 32-bit type.
    pub fn bitcast(self, to: DType) -> Val<'k> {
        match self.origin() {
            _ if self.dtype() == to => self,
            Some(Operation::Const(word)) => self.k.constant(to, word),
            Some(Operation::Unary(Unary::Bitcast, id)) => Val { id, ..self }.bitcast(to),
            _ => self.primitive(Unary::Bitcast, to),
        }
    }

    /// Converts as [`tilewright_graph::cast`] does. `to` has at most 32 bits, and comes back in its computed type.
    pub fn cast(self, to: DType) -> Val<'k> {
        let constant = |value| self.k.constant(to, to.word(value) as u32);
        match (self.dtype(), to) {
            (from, to) if from == to => self,
            (DType::Bool, _) => self.select(constant(1.0), constant(0.0)),
            (from, DType::Bool) => !self.equals(self.k.constant(from, 0)),
            (_, DType::BF16) if self.k.capabilities.matrix >= MatrixUnit::Warp => {
                self.k.float(0.0).pack(to, self.cast(DType::F32)).bitcast(DType::F32)
            }
            (_, DType::BF16) => math::round_to_bf16(self.cast(DType::F32)),
            (_, DType::F16) => {
                self.cast(DType::F32).primitive(Unary::ToHalf, DType::U32).primitive(Unary::FromHalf, DType::F32)
            }
            (DType::F32, _) if to.size() < 4 => {
                self.cast(to.computed()).max(constant(f64::MIN)).min(constant(f64::MAX))
            }
            _ if to.size() < 4 => {
                let spare = self.k.constant(to, 32 - 8 * to.size() as u32);
                self.bitcast(to.computed()) << spare >> spare
            }
            (from, to) if from.is_integer() && to.is_integer() => self.bitcast(to),
            _ => self.primitive(Unary::Convert, to),
        }
    }

    /// `self * a + b`, rounded once.
    pub fn mul_add(self, a: Val<'k>, b: Val<'k>) -> Val<'k> {
        self.k.compute(Operation::Fma(self.id, a.id, b.id), DType::F32)
    }

    /// `sum`, an i32, plus the products of this word's unsigned bytes and the signed ones of `other`.
    pub fn dot_bytes(self, other: Val<'k>, sum: Val<'k>) -> Val<'k> {
        self.k.compute(Operation::Dot(self.id, other.id, sum.id), DType::I32)
    }

    /// Four of the bytes of this word and of `high`, which the lowest nibbles of `names`, each below 8, name.
    pub fn pick_bytes(self, high: impl Operand<'k>, names: impl Operand<'k>) -> Val<'k> {
        self.k.compute(Operation::Bytes(self.id, high.within(self.k).id, names.within(self.k).id), DType::U32)
    }

    /// `then` where this bool holds, else `otherwise`.
    pub fn select(self, then: impl Operand<'k>, otherwise: impl Operand<'k>) -> Val<'k> {
        let (a, b) = (then.within(self.k), otherwise.within(self.k));
        match self.as_constant() {
            Some(0) => b,
            Some(_) => a,
            None => self.k.compute(Operation::Select(self.id, a.id, b.id), a.dtype()),
        }
    }

    /// Whether it is less than `other`.
    pub fn lt(self, other: impl Operand<'k>) -> Val<'k> {
        self.binary(BinaryOp::Lt, other)
    }

    /// Whether it equals `other`.
    pub fn equals(self, other: impl Operand<'k>) -> Val<'k> {
        self.binary(BinaryOp::Eq, other)
    }

    /// The smaller value; NaN if either is.
    pub fn min(self, other: impl Operand<'k>) -> Val<'k> {
        self.binary(BinaryOp::Min, other)
    }

    /// The larger value; NaN if either is.
    pub fn max(self, other: impl Operand<'k>) -> Val<'k> {
        self.binary(BinaryOp::Max, other)
    }

    /// The value in the thread of this subgroup whose index differs by the xor mask.
    pub fn shuffle(self, mask: u32) -> Val<'k> {
        self.k.compute(Operation::Shuffle(self.id, mask), self.dtype())
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<'k, T: Operand<'k>> ops::$name<T> for Val<'k> {
            type Output = Val<'k>;
            fn $method(self, other: T) -> Val<'k> {
                self.binary(BinaryOp::$op, other)
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr);

impl<'k, T: Operand<'k>> ops::Rem<T> for Val<'k> {
    type Output = Val<'k>;
    fn rem(self, other: T) -> Val<'k> {
        let divisor = other.within(self.k);
        match divisor.as_constant() {
            Some(word) if word.is_power_of_two() && self.dtype() == DType::U32 => self & (word - 1),
            _ => self - self / divisor * divisor,
        }
    }
}

impl<'k> ops::Not for Val<'k> {
    type Output = Val<'k>;
    fn not(self) -> Val<'k> {
        self ^ self.k.constant(DType::Bool, 1)
    }
}

impl<'k> Real for Val<'k> {
    type Bits = Val<'k>;

    fn constant(self, value: f32) -> Self {
        self.k.float(value)
    }
    fn fma(self, a: Self, b: Self) -> Self {
        self.mul_add(a, b)
    }
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        self.lt(limit).select(then, otherwise)
    }
    fn if_nan(self, nan: Self, otherwise: Self) -> Self {
        self.equals(self).select(otherwise, nan)
    }
    fn bits_plus(self, add: u32) -> Self {
        self.bitcast(DType::U32) + add
    }
    fn from_bits_plus(bits: Self, add: u32) -> Self {
        (bits + add).bitcast(DType::F32)
    }
}
