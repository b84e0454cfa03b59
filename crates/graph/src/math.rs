//! Elementary functions in plain f32 arithmetic, written once for the CPU and for GPU kernels.
//!
//! They have no branches, so loops over them vectorise, and they give the same bits on every device.

use std::f32::consts::{FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E};
use std::ops::{Add, BitAnd, BitXor, Div, Mul, Shl, Shr, Sub};

/// An f32, or a value that stands for one in a kernel.
pub trait Real: Copy + Mul<Output = Self> + Div<Output = Self> + Add<f32, Output = Self> {
    /// The u32 that holds its bits.
    type Bits: Copy
        + Add<Output = Self::Bits>
        + BitXor<Output = Self::Bits>
        + BitXor<u32, Output = Self::Bits>
        + Shl<Output = Self::Bits>
        + Shr<Output = Self::Bits>
        + BitAnd<u32, Output = Self::Bits>
        + Shl<u32, Output = Self::Bits>
        + Shr<u32, Output = Self::Bits>
        + Sub<Output = Self::Bits>;

    /// A constant, in the same kernel as `self`.
    fn constant(self, value: f32) -> Self;
    /// `self * a + b`, rounded once.
    fn fma(self, a: Self, b: Self) -> Self;
    /// `then` if `self < limit`, else `otherwise`.
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self;
    /// `self`, but no less than `low` and no more than `high`. What NaN gives is unspecified.
    #[inline(always)]
    fn clamped(self, low: f32, high: f32) -> Self {
        let raised = self.if_below(self.constant(low), self.constant(low), self);
        self.constant(high).if_below(raised, self.constant(high), raised)
    }
    /// `nan` if `self` is NaN, else `otherwise`.
    fn if_nan(self, nan: Self, otherwise: Self) -> Self;
    /// The bits of `self`, plus `add` with wrapping.
    fn bits_plus(self, add: u32) -> Self::Bits;
    /// The float with these bits, plus `add` with wrapping.
    fn from_bits_plus(bits: Self::Bits, add: u32) -> Self;
}

impl Real for f32 {
    type Bits = u32;

    #[inline(always)]
    fn constant(self, value: f32) -> f32 {
        value
    }
    #[inline(always)]
    fn fma(self, a: f32, b: f32) -> f32 {
        self.mul_add(a, b)
    }
    #[inline(always)]
    fn if_below(self, limit: f32, then: f32, otherwise: f32) -> f32 {
        if self < limit { then } else { otherwise }
    }
    #[inline(always)]
    fn if_nan(self, nan: f32, otherwise: f32) -> f32 {
        if self.is_nan() { nan } else { otherwise }
    }
    #[inline(always)]
    fn bits_plus(self, add: u32) -> u32 {
        self.to_bits().wrapping_add(add)
    }
    #[inline(always)]
    fn from_bits_plus(bits: u32, add: u32) -> f32 {
        f32::from_bits(bits.wrapping_add(add))
    }
}

/// Adding this to a small float rounds it to an integer, which lands in the low bits of the sum.
const ROUNDER: f32 = 12_582_912.0;

/// Below this size, three floats hold enough of pi to take whole quarter turns from an angle.
pub(crate) const SMALL_ANGLE: f32 = (1 << 21) as f32;

/// A polynomial in `x`, highest power first.
#[inline(always)]
fn polynomial<R: Real, const N: usize>(x: R, coefficients: [f32; N]) -> R {
    let mut sum = x.constant(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.fma(x, x.constant(coefficient));
    }
    sum
}

/// e to the `x`.
#[inline(always)]
pub fn exp<R: Real>(x: R) -> R {
    let c = |value| x.constant(value);
    // Arguments that underflow are replaced, since arithmetic on denormals is slow on some CPUs.
    let tame = x.if_below(c(-104.0), c(0.0), c(89.0).if_below(x, c(89.0), x));
    let (rounded, series) = exp_parts(tame);
    // Two to the n as two factors, so that neither leaves the normal range.
    let exponents = rounded.bits_plus(254u32.wrapping_sub(ROUNDER.to_bits()));
    let first = exponents >> 1;
    let scaled = series * R::from_bits_plus(first << 23, 0) * R::from_bits_plus((exponents - first) << 23, 0);
    x.if_below(c(-104.0), c(0.0), scaled)
}

/// One plus [`exp`], to the same bits in less work.
#[inline(always)]
pub fn one_plus_exp<R: Real>(x: R) -> R {
    let c = |value| x.constant(value);
    let raised = x.if_below(c(-80.0), c(-80.0), x);
    let (rounded, series) = exp_parts(c(89.0).if_below(raised, c(89.0), raised));
    (series * R::from_bits_plus(rounded.bits_plus(0) << 23, 0.5f32.to_bits())).fma(c(2.0), c(1.0))
}

/// [`exp`] in less work, for a score less the largest. Below -80 it is zero.
#[inline(always)]
pub fn softmax_exp<R: Real>(x: R) -> R {
    let least = x.constant(-80.0);
    x.if_below(least, x.constant(0.0), moderate_exp(x.if_below(least, least, x)))
}

/// [`exp`], to the same bits in less work, for arguments within ±80 or NaN.
#[inline(always)]
fn moderate_exp<R: Real>(x: R) -> R {
    let (rounded, series) = exp_parts(x);
    series * R::from_bits_plus(rounded.bits_plus(0) << 23, 1f32.to_bits())
}

/// e to the `x` as a power of two, whose exponent comes plus [`ROUNDER`], and a factor near 1.
#[inline(always)]
fn exp_parts<R: Real>(x: R) -> (R, R) {
    let c = |value| x.constant(value);
    let rounded = x.fma(c(LOG2_E), c(ROUNDER));
    let n = rounded + -ROUNDER;
    let r = n.fma(c((f64::from(LN_2) - std::f64::consts::LN_2) as f32), n.fma(c(-LN_2), x));
    (rounded, polynomial(r, [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]))
}

/// The natural logarithm.
#[inline(always)]
pub fn log<R: Real>(x: R) -> R {
    const ROOT_HALF: u32 = std::f32::consts::FRAC_1_SQRT_2.to_bits();
    const TWO_TO_23: f32 = 8_388_608.0;
    let c = |value| x.constant(value);
    // x = m * 2^e with m between the roots of one half and of two.
    let tiny = c(f32::MIN_POSITIVE);
    let bits = (x * x.if_below(tiny, c(TWO_TO_23), c(1.0))).bits_plus(1f32.to_bits() - ROOT_HALF);
    let bias = x.if_below(tiny, c(-TWO_TO_23 - 150.0), c(-TWO_TO_23 - 127.0));
    let e = R::from_bits_plus(bits >> 23, TWO_TO_23.to_bits()).fma(c(1.0), bias);
    let m = R::from_bits_plus(bits & 0x7f_ffff, ROOT_HALF);
    let s = (m + -1.0) / (m + 1.0);
    let finite = e.fma(c(LN_2), s * polynomial(s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]));
    let positive = c(0.0).if_below(x, finite, x.if_below(c(0.0), c(f32::NAN), c(f32::NEG_INFINITY)));
    x.if_below(c(f32::INFINITY), positive, x)
}

/// The sine.
#[inline(always)]
pub fn sin<R: Real>(x: R) -> R {
    sine_plus_quarter_turns(reduce(x), 0)
}

/// The cosine.
#[inline(always)]
pub fn cos<R: Real>(x: R) -> R {
    sine_plus_quarter_turns(reduce(x), 1)
}

/// [`sin`], or after one quarter turn [`cos`], to the same bits in a third of the work, below [`SMALL_ANGLE`].
#[inline(always)]
pub(crate) fn small_sine(x: f32, turns: u32) -> f32 {
    sine_plus_quarter_turns(reduce_small(x), turns)
}

/// An angle's nearest whole number of quarter turns, modulo 4 and plus [`ROUNDER`], and the radians left over.
#[inline(always)]
fn reduce<R: Real>(x: R) -> (R, R) {
    let (small, large, size, limit) = (reduce_small(x), reduce_large(x), magnitude(x), x.constant(SMALL_ANGLE));
    (size.if_below(limit, small.0, large.0), size.if_below(limit, small.1, large.1))
}

/// How much the f32 nearest to half of pi exceeds it.
const EXCESS: f64 = FRAC_PI_2 as f64 - std::f64::consts::FRAC_PI_2;

#[inline(always)]
fn reduce_small<R: Real>(x: R) -> (R, R) {
    let c = |value| x.constant(value);
    let rounded = x.fma(c(FRAC_2_PI), c(ROUNDER));
    let n = rounded + -ROUNDER;
    let rest = n.fma(c(EXCESS as f32), n.fma(c(-FRAC_PI_2), x));
    (rounded, n.fma(c((EXCESS - f64::from(EXCESS as f32)) as f32), rest))
}

/// Payne and Hanek's reduction. The angle is `m * 2^e` for a whole `m`, so of `2^e * 2 / pi` only the bits that weigh
/// less than 4 matter, and 92 of those are enough for the f32 that is closest to a quarter turn.
#[inline(always)]
fn reduce_large<R: Real>(x: R) -> (R, R) {
    // The bits of 2 / pi start at the first word's last byte. Its unused top makes it a normal float, as the rest are.
    const WORDS: [u32; 7] = [0x3f80_00a2, 0xf983_6e4e, 0x4415_29fc, 0x2757_d1f5, 0x34dd_c0db, 0x6295_993c, 0x4390_41fe];
    const DIGIT: u32 = 0x7f_ffff;
    let (c, size) = (|value| x.constant(value), magnitude(x));
    let power = |exponent: i32| f32::from_bits(((127 + exponent) as u32) << 23);
    let word = |index: usize| {
        let at = |skipped: usize| c(f32::from_bits(WORDS[index + skipped]));
        let higher = size.if_below(c(power(97)), at(2), at(3));
        size.if_below(c(power(33)), at(0), size.if_below(c(power(65)), at(1), higher)).bits_plus(0)
    };
    let shift = (x.bits_plus(0) >> 23) & 31;
    let window = |index: usize| (word(index) << shift) ^ (word(index + 1) >> 1 >> (shift ^ 31));
    let (first, second, third) = (window(0), window(1), window(2));
    // Four digits of 23 bits, as floats. The second is signed and the first rounded, which keeps the first sums exact.
    let digit = |bits, top: i32, less: f32| R::from_bits_plus(bits, power(top).to_bits()) + -less * power(top);
    let digits = [
        digit((first >> 9) + ((first >> 8) & 1), 2, 1.0),
        digit((((first << 14) ^ (second >> 18)) & DIGIT) ^ (1 << 22), -21, 1.5),
        digit(((second << 5) ^ (third >> 27)) & DIGIT, -44, 1.0),
        digit((third >> 4) & DIGIT, -67, 1.0),
    ];
    let whole = R::from_bits_plus(x.bits_plus(0) & (1 << 31 | DIGIT), power(23).to_bits());
    let m = size.if_below(c(f32::INFINITY), whole, c(f32::NAN));
    let sixteens = m.fma(digits[0], c(16.0 * ROUNDER)) + -16.0 * ROUNDER;
    let coarse = m.fma(digits[0], sixteens * c(-1.0));
    let rounded = m.fma(digits[1], coarse) + ROUNDER;
    let rest = m.fma(digits[2], m.fma(digits[1], (rounded + -ROUNDER).fma(c(-1.0), coarse)));
    (rounded, rest.fma(c(FRAC_PI_2), rest.fma(c(-EXCESS as f32), m * digits[3] * c(FRAC_PI_2))))
}

#[inline(always)]
fn sine_plus_quarter_turns<R: Real>((rounded, r): (R, R), turns: u32) -> R {
    let c = |value| r.constant(value);
    let sine = r * polynomial(r * r, [1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0]);
    let cosine = polynomial(r * r, [-1.0 / 3_628_800.0, 1.0 / 40_320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0]);
    let quadrant = rounded.bits_plus(turns);
    let magnitude = R::from_bits_plus((quadrant & 1) << 30, 0).if_below(c(1.0), sine, cosine);
    R::from_bits_plus(magnitude.bits_plus(0) ^ ((quadrant & 2) << 30), 0)
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh<R: Real>(x: R) -> R {
    let (c, size) = (|value| x.constant(value), magnitude(x));
    let series = size
        * polynomial(size * size, [-1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
    let power = moderate_exp(c(20.0).if_below(size, c(20.0), size) * c(2.0));
    with_sign_of(x, size.if_below(c(0.35), series, c(-2.0) / (power + 1.0) + 1.0))
}

/// The error function.
#[inline(always)]
pub fn erf<R: Real>(x: R) -> R {
    let (c, size) = (|value| x.constant(value), magnitude(x));
    let series = [-1.0 / 75_600.0, 1.0 / 9360.0, -1.0 / 1320.0, 1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0];
    let near = size * c(std::f32::consts::FRAC_2_SQRT_PI) * polynomial(size * size, series);
    // A least-squares fit of the logarithm of 1 - erf between 0.75 and 4, beyond which erf is 1 in f32.
    let far = moderate_exp(polynomial(c(4.0).if_below(size, c(4.0), size) + -2.0, ERFC_LOGARITHM)).fma(c(-1.0), c(1.0));
    with_sign_of(x, size.if_below(c(0.75), near, far))
}

const ERFC_LOGARITHM: [f32; 9] = [
    5.7441247e-07,
    -1.8934785e-05,
    0.00013967164,
    -0.0007344037,
    0.0035650823,
    -0.016466184,
    -0.9237494,
    -4.4181604,
    -5.364941,
];

/// Two to the `x`, for `x` within a half of zero, by a minimax fit.
#[inline(always)]
fn small_exp2<R: Real>(x: R) -> R {
    polynomial(x, [0.0013264742, 0.009671518, 0.055507336, 0.24022242, LN_2 - 1.8e-7, 1.0])
}

/// `x / (1 + exp(-x))`.
#[inline(always)]
pub fn silu<R: Real>(x: R) -> R {
    let c = |value| x.constant(value);
    // At the lower end the power of two is infinite.
    let tame = x.clamped(-88.9, 80.0);
    let rounded = tame.fma(c(-LOG2_E), c(ROUNDER));
    let power = R::from_bits_plus(rounded.bits_plus(0) << 23, 1f32.to_bits());
    x / small_exp2(tame.fma(c(-LOG2_E), rounded.fma(c(-1.0), c(ROUNDER)))).fma(power, c(1.0))
}

/// `x` times the normal distribution's share below `x`, to within 2e-7 of `|x|`.
#[inline(always)]
pub fn gelu<R: Real>(x: R) -> R {
    // A minimax fit of the binary logarithm of the share below `-size`, up to 6, where that share is 1e-9.
    const TAIL: [f32; 8] =
        [4.8299203e-06, -2.430461e-05, -0.000510687, 0.007514416, -0.05277272, -0.45913196, -1.151112, -1.0];
    let (c, size) = (|value| x.constant(value), magnitude(x));
    let size = size.if_below(c(6.0), size, c(0.0));
    let exponent = polynomial(size, TAIL);
    let rounded = exponent + ROUNDER;
    let fraction = small_exp2((rounded + -ROUNDER).fma(c(-1.0), exponent));
    let negated_power = R::from_bits_plus(rounded.bits_plus(0) << 23, (-1f32).to_bits());
    (size * negated_power).fma(fraction, x.if_below(c(0.0), c(0.0), x))
}

#[inline(always)]
fn magnitude<R: Real>(x: R) -> R {
    R::from_bits_plus(x.bits_plus(0) & 0x7fff_ffff, 0)
}

#[inline(always)]
fn with_sign_of<R: Real>(x: R, size: R) -> R {
    R::from_bits_plus(size.bits_plus(0) ^ (x.bits_plus(0) & 0x8000_0000), 0)
}

/// The nearest bf16, ties to even, as an f32.
#[inline(always)]
pub fn round_to_bf16<R: Real>(x: R) -> R {
    let even = ((x.bits_plus(0) >> 16) & 1) ^ (x.constant(0.0).bits_plus(1));
    let nudged = x.if_nan(x.constant(1.0), x).bits_plus(0x8000) - even;
    x.if_nan(x.constant(f32::NAN), R::from_bits_plus(nudged & 0xffff_0000, 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A spread of floats of every sign and size, with the special values.
    fn floats() -> impl Iterator<Item = f32> {
        let special = [0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, 1e-45, 1.003_906_3];
        (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain(special)
    }

    fn assert_close(x: f32, got: f32, want: f64, floor: f64) {
        let exact = got == want as f32 || got.is_nan() && want.is_nan();
        assert!(exact || (f64::from(got) - want).abs() <= 3e-7 * want.abs() + floor, "at {x:e}: {got:e}, not {want:e}");
    }

    #[test]
    fn exp_log_tanh_and_erf_match_the_standard_library() {
        for x in floats() {
            assert_close(x, exp(x), f64::from(x).exp(), 2e-45);
            assert_close(x, log(x), f64::from(x).ln(), 0.0);
            assert_close(x, tanh(x), f64::from(x).tanh(), 3e-8 * f64::from(x.abs().min(1.0)));
            assert_close(x, erf(x), libm::erf(x.into()), 2e-45);
        }
    }

    #[test]
    fn silu_and_gelu_match_their_formulas() {
        for x in floats().filter(|&x| x != f32::NEG_INFINITY) {
            let (wide, floor) = (f64::from(x), f64::from(x.abs().min(6.0)));
            assert_close(x, silu(x), wide / (1.0 + (-wide).exp()), 2e-45 + 1e-9 * floor);
            assert_close(x, gelu(x), 0.5 * wide * libm::erfc(-wide / std::f64::consts::SQRT_2), 2e-45 + 2e-7 * floor);
        }
    }

    #[test]
    fn sin_and_cos_match_the_standard_library() {
        // The second is the f32 that is closest to a multiple of a quarter turn.
        for x in floats().chain([SMALL_ANGLE, 16_367_173.0 * 2f32.powi(72)]) {
            let floor = if x.abs() < SMALL_ANGLE { 1e-9 } else { 0.0 };
            assert_close(x, sin(x), f64::from(x).sin(), floor);
            assert_close(x, cos(x), f64::from(x).cos(), floor);
            if x.abs() < SMALL_ANGLE {
                assert_eq!([0, 1].map(|turns| small_sine(x, turns).to_bits()), [sin(x), cos(x)].map(f32::to_bits));
            }
        }
    }

    #[test]
    fn bf16_rounding_matches_the_half_crate() {
        for x in floats().flat_map(|x| [x, f32::from_bits(x.to_bits() & 0xffff_8000)]) {
            let (got, want) = (round_to_bf16(x), half::bf16::from_f32(x).to_f32());
            assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "at {x:e}");
        }
    }
}
