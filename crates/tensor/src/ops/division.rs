//! Division that rounds down, and powers.

use tilewright_graph::{BinaryOp, DType};

use crate::{Operand, Scalar, Tensor};

/// The largest whole exponent for which floats are multiplied out. Its error is no more than the general formula's.
const MAX_MULTIPLIED: f64 = 16.0;

/// The quotient rounded down, and the remainder, which has the divisor's sign.
#[track_caller]
pub(super) fn floored(a: Operand, b: Operand) -> (Tensor, Tensor) {
    let dtype = Some(a.common_type(&b)).filter(|&dtype| dtype != DType::Bool).unwrap_or(DType::I8);
    let (a, b) = (a.tensor(dtype).cast(dtype.computed()), b.tensor(dtype).cast(dtype.computed()));
    let (quotient, remainder) = if dtype.is_float() { floored_floats(&a, &b) } else { floored_integers(&a, &b) };
    (quotient.cast(dtype), remainder.cast(dtype))
}

#[track_caller]
fn floored_integers(a: &Tensor, b: &Tensor) -> (Tensor, Tensor) {
    let by_zero = b.equals(0);
    let divisor = by_zero.select(1, b);
    let mut quotient = a.binary(BinaryOp::Div, &divisor);
    if a.dtype().is_signed() {
        quotient = &quotient - ((&quotient * &divisor).not_equals(a) & (a ^ b).lt(0));
    }
    (by_zero.select(0, &quotient), a - quotient * divisor)
}

#[track_caller]
fn floored_floats(a: &Tensor, b: &Tensor) -> (Tensor, Tensor) {
    let quotient = (a / b).trunc();
    // Products of halves are exact, so nothing is lost when they cancel the dividend.
    let ([q_high, q_low], [b_high, b_low]) = (halves(&quotient), halves(b));
    let rest = quotient.equals(0).select(a, a - &q_high * &b_high - q_high * &b_low - &q_low * b_high - q_low * b_low);
    let (more, overshot) = ((&rest / b).floor(), (&rest * b.sign()).lt(0));
    let more = overshot.select(more.minimum(-1), more);
    (b.equals(0).select(&quotient, &quotient + &more), more.equals(0).select(&rest, &rest - more * b))
}

/// Two floats that add up to `x`, each with half of its significant bits.
#[track_caller]
fn halves(x: &Tensor) -> [Tensor; 2] {
    let (bits, dropped) = if x.dtype() == DType::F64 { (DType::U64, 27) } else { (DType::U32, 12) };
    let high = (x.bitcast(bits) >> dropped << dropped).bitcast(x.dtype());
    [high.clone(), x - high]
}

impl Tensor {
    /// The quotient rounded down, as NumPy's `//`; `%` gives the remainder, which has the divisor's sign. Integers
    /// divided by zero give 0 for both. Floats are right while their type can hold the whole quotient exactly.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let (a, b) = (Tensor::from([7, -7, 7]), Tensor::from([2, 2, 0]));
    /// assert_eq!(a.floor_div(&b).to_vec::<i32>()?, [3, -4, 0]);
    /// assert_eq!((a % b).to_vec::<i32>()?, [1, 1, 0]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn floor_div(&self, divisor: impl Into<Operand>) -> Tensor {
        floored(self.into(), divisor.into()).0
    }

    /// Each element to a power. Integers stay integers: a negative power gives 0 unless the base is 1 or -1. Floats
    /// go as `exp(exponent * log(x))`, whose error grows with that product, unless the exponent is a Rust number that
    /// is ±0.5, or whole and within ±16.
    #[track_caller]
    pub fn pow(&self, exponent: impl Into<Operand>) -> Tensor {
        let exponent = exponent.into();
        let dtype = Some(exponent.common_type(&self.into())).filter(|&dtype| dtype != DType::Bool).unwrap_or(DType::I8);
        let base = self.cast(dtype.computed());
        let result = match exponent.number() {
            Some(Scalar::Integer(power @ 0..)) if dtype.is_integer() => base.multiplied(power as u128),
            _ if dtype.is_integer() => base.integer_power(&exponent.tensor(dtype)),
            number => match number.map(Scalar::to_f64) {
                Some(0.5) => base.sqrt(),
                Some(-0.5) => base.rsqrt(),
                Some(power) if power.fract() == 0.0 && power.abs() <= MAX_MULTIPLIED => {
                    if power < 0.0 { base.recip() } else { base }.multiplied(power.abs() as u128)
                }
                _ => base.float_power(&exponent.tensor(base.dtype())),
            },
        };
        result.cast(dtype)
    }

    #[track_caller]
    fn multiplied(&self, power: u128) -> Tensor {
        match power {
            0 => self.full_like(1),
            1 => self.clone(),
            _ if power.is_multiple_of(2) => self.multiplied(power / 2).square(),
            _ => self.multiplied(power - 1) * self,
        }
    }

    #[track_caller]
    fn integer_power(&self, exponent: &Tensor) -> Tensor {
        let mut result = self.full_like(1);
        for bit in (0..8 * exponent.dtype().size()).rev() {
            result = result.square() * ((exponent >> bit) & 1).select(self, 1);
        }
        (exponent.lt(0) & self.abs().not_equals(1)).select(0, result)
    }

    #[track_caller]
    fn float_power(&self, exponent: &Tensor) -> Tensor {
        let (size, is_whole) = (self.abs(), exponent.floor().equals(exponent));
        let is_one = exponent.equals(0) | self.equals(1) | (size.equals(1) & &is_whole);
        let result = is_one.select(1, (size.log() * exponent).exp());
        let is_odd = &is_whole & ((exponent * 0.5).floor() * 2.0).not_equals(exponent);
        // The reciprocal tells the sign of zero.
        let signed = (is_odd & self.minimum(self.recip()).lt(0)).select(-&result, &result);
        (self.lt(0) & self.is_finite() & !is_whole).select(f64::NAN, signed)
    }
}
