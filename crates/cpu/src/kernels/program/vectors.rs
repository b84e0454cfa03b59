//! Several vectors as one [`Real`], so that the long chains of an elementary function interleave.

use std::ops::{Add, BitAnd, BitXor, Div, Mul, Shl, Shr, Sub};

use fearless_simd::prelude::*;
use tilewright_graph::math::Real;

use crate::kernels::bytes::in_turn;

#[derive(Clone, Copy)]
pub struct Floats<S: Simd, const N: usize>(pub S, pub [S::f32s; N]);

#[derive(Clone, Copy)]
pub struct Words<S: Simd, const N: usize>(S, [S::u32s; N]);

/// An array of `$value` for four indices.
macro_rules! each {
    ($i:ident => $value:expr) => { each!($i in [0 1 2 3] => $value) };
    ($i:ident in [$($index:literal)*] => $value:expr) => { [$({ let $i: usize = $index; $value }),*] };
}

/// `$statement` for each index below a constant. A loop might stay a loop, and keep its arrays out of registers.
macro_rules! unrolled {
    ($i:ident < $count:expr => $statement:expr) => {
        unrolled!($i in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] < $count => $statement)
    };
    ($i:ident in [$($index:literal)*] < $count:expr => $statement:expr) => {{
        $(if const { $index < $count } {
            let $i: usize = $index;
            $statement;
        })*
    }};
}
pub(crate) use {each, unrolled};

/// An array of `$value` for `N` indices.
macro_rules! all {
    ($simd:expr, $i:ident => $value:expr) => {{
        let mut values = [S::u32s::splat($simd, 0).bitcast(); N];
        unrolled!(index < N => { let $i = index % N; values[$i] = $value });
        values
    }};
}

macro_rules! operators {
    ($($trait:ident::$method:ident($type:ident, $other:ident: $right:ty), $i:ident => $value:expr;)*) => {$(
        impl<S: Simd, const N: usize> $trait<$right> for $type<S, N> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, $other: $right) -> Self {
                $type(self.0, all!(self.0, $i => self.1[$i].$method($value)))
            }
        }
    )*};
}

operators! {
    Mul::mul(Floats, other: Self), i => other.1[i];
    Div::div(Floats, other: Self), i => other.1[i];
    Add::add(Floats, other: f32), i => other;
    BitXor::bitxor(Words, other: Self), i => other.1[i];
    BitXor::bitxor(Words, other: u32), i => other;
    Add::add(Words, other: Self), i => other.1[i];
    Shl::shl(Words, other: Self), i => other.1[i];
    Shr::shr(Words, other: Self), i => other.1[i];
    Sub::sub(Words, other: Self), i => other.1[i];
    BitAnd::bitand(Words, other: u32), i => other;
    Shl::shl(Words, other: u32), i => other;
    Shr::shr(Words, other: u32), i => other;
}

impl<S: Simd, const N: usize> Real for Floats<S, N> {
    type Bits = Words<S, N>;

    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        Floats(self.0, [S::f32s::splat(self.0, value); N])
    }
    #[inline(always)]
    fn fma(self, a: Self, b: Self) -> Self {
        Floats(self.0, all!(self.0, i => in_turn(self.0, self.1[i].mul_add_precise(a.1[i], b.1[i]))))
    }
    #[inline(always)]
    fn clamped(self, low: f32, high: f32) -> Self {
        Floats(self.0, all!(self.0, i => self.1[i].max(low).min(high)))
    }
    #[inline(always)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Floats(self.0, all!(self.0, i => self.1[i].simd_lt(limit.1[i]).select(then.1[i], otherwise.1[i])))
    }
    #[inline(always)]
    fn if_nan(self, nan: Self, otherwise: Self) -> Self {
        Floats(self.0, all!(self.0, i => self.1[i].is_nan().select(nan.1[i], otherwise.1[i])))
    }
    #[inline(always)]
    fn bits_plus(self, add: u32) -> Words<S, N> {
        Words(self.0, all!(self.0, i => self.1[i].bitcast::<S::u32s>() + add))
    }
    #[inline(always)]
    fn from_bits_plus(bits: Words<S, N>, add: u32) -> Self {
        Floats(bits.0, all!(bits.0, i => (bits.1[i] + add).bitcast()))
    }
}
