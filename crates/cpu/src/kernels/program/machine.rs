//! The machine that runs a chain on one block.
//!
//! It has one accumulator of eight to sixteen vectors. Each step combines that with one operand, which is a block of memory
//! or a word for each row, so the cost of decoding a step is shared by a whole block.

use std::marker::PhantomData;

use fearless_simd::prelude::*;
use tilewright_graph::math;

use super::vectors::{Floats, each, unrolled};
use crate::kernels::fold::max;

/// The most values in a block.
pub const BLOCK: usize = 256;

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Op {
    Load,
    /// Stores the accumulator as the nth temporary.
    Keep(u32),
    Square,
    Sqrt,
    Function(Function),
    RoundToBf16,
    Round,
    Floor,
    ToFloat,
    SignedToFloat,
    /// Truncates to an integer within these bounds, where NaN becomes zero.
    Saturate(i16, u16),
    Shl(u32),
    Shr(u32),
    Add,
    Sub,
    /// The operand less the accumulator.
    SubFrom,
    Mul,
    Div,
    /// The operand over the accumulator.
    DivInto,
    Max,
    Min,
    Lt,
    Eq,
    WordAdd,
    WordMul,
    And,
    Or,
    Xor,
    /// The operand where the accumulator holds, else this one.
    Select(Operand),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Function {
    Exp,
    OnePlusExp,
    Log,
    Tanh,
    Erf,
    Silu,
    Gelu,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Operand {
    /// The nth of the temporaries, which come first, and the arguments.
    Block(u32),
    /// The same, for an argument with one value for each row.
    PerRow(u32),
    Word(u32),
}

/// Words that have been checked to cover a tile.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    start: *const u32,
    /// The steps to the next row and to the next column.
    pub pitch: usize,
    pub step: usize,
    /// The step to the next row within a block.
    down: usize,
    words: PhantomData<&'a [u32]>,
}

impl<'a> Source<'a> {
    pub fn new(words: &'a [u32], [rows, len]: [usize; 2], [pitch, step]: [usize; 2]) -> Self {
        assert!((rows - 1) * pitch + (len - 1) * step < words.len(), "a chain's argument is too short");
        Source { start: words.as_ptr(), pitch, step, down: pitch, words: PhantomData }
    }

    /// The same block, with rows of `width`, wherever in the tile.
    pub fn fixed(start: *const u32, width: usize) -> Self {
        Source { start, pitch: 0, step: 0, down: width, words: PhantomData }
    }

    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> *const u32 {
        self.start.wrapping_add(row * self.pitch + column * self.step)
    }
}

/// The accumulator, of which the first `N` vectors are in use.
pub type Held<S> = [<S as Simd>::u32s; 16];

#[inline(always)]
pub fn store<S: Simd, const N: usize>(x: &Held<S>, out: &mut [u32]) {
    let (lanes, out) = (S::u32s::LEN, &mut out[..N * S::u32s::LEN]);
    unrolled!(i < N => x[i].store_slice(&mut out[i * lanes..][..lanes]));
}

/// Takes one block of `N` vectors, in rows of `V`, through the steps.
///
/// # Safety
/// Each source has a whole block at this place, or a word for each of its rows, and the scratch has the temporaries.
#[inline(always)]
pub unsafe fn block<S: Simd, const N: usize, const V: usize>(
    simd: S,
    steps: &[(Op, Operand)],
    sources: &[Source],
    [row, column]: [usize; 2],
    scratch: *mut u32,
) -> Held<S> {
    let (lanes, zero, one) = (S::u32s::LEN, S::u32s::splat(simd, 0), S::u32s::splat(simd, 1));
    let mut x = [zero; 16];
    // Evaluates `$statement` for each vector `$i` with `$y` as the operand's.
    macro_rules! with {
        ($operand:expr, $i:ident, $y:ident => $statement:expr) => {
            match $operand {
                Operand::Block(index) => {
                    let source = &sources[index as usize];
                    let (first, down) = (source.at(row, column), source.down);
                    unrolled!($i < N => {
                        // SAFETY: the caller's.
                        let words = unsafe { std::slice::from_raw_parts(first.add($i / V * down + $i % V * lanes), lanes) };
                        let $y = S::u32s::from_slice(simd, words);
                        $statement
                    });
                }
                Operand::PerRow(index) if V < N => unrolled!($i < N => {
                    // SAFETY: the caller's.
                    let $y = S::u32s::splat(simd, unsafe { *sources[index as usize].at(row + $i / V, 0) });
                    $statement
                }),
                operand => {
                    let $y = S::u32s::splat(simd, match operand {
                        Operand::Word(word) => word,
                        // SAFETY: the caller's.
                        Operand::PerRow(index) | Operand::Block(index) => unsafe { *sources[index as usize].at(row, 0) },
                    });
                    unrolled!($i < N => $statement);
                }
            }
        };
    }
    for &(op, operand) in steps {
        macro_rules! zip {
            ($type:ident, |$a:ident, $b:ident| $value:expr) => {
                with!(operand, i, y => {
                    let ($a, $b): (S::$type, S::$type) = (x[i].bitcast(), y.bitcast());
                    x[i] = ($value).bitcast()
                })
            };
        }
        match op {
            Op::Load => with!(operand, i, y => x[i] = y),
            // SAFETY: the caller's.
            Op::Keep(index) => store::<S, N>(&x, unsafe {
                std::slice::from_raw_parts_mut(scratch.add(index as usize * BLOCK), N * lanes)
            }),
            Op::Square => unrolled!(i < N => x[i] = (x[i].bitcast::<S::f32s>() * x[i].bitcast::<S::f32s>()).bitcast()),
            Op::Sqrt => unrolled!(i < N => x[i] = x[i].bitcast::<S::f32s>().sqrt().bitcast()),
            Op::Function(function) => {
                let mut held = [zero.bitcast(); N];
                unrolled!(i < N => held[i % N] = x[i].bitcast());
                // As many at once as the registers hold.
                if const { N == 12 } {
                    apply::<S, 6>(simd, function, held.as_chunks_mut().0)
                } else if const { S::u32s::LEN == 8 } {
                    apply::<S, 4>(simd, function, held.as_chunks_mut().0)
                } else {
                    apply::<S, 8>(simd, function, held.as_chunks_mut().0)
                }
                unrolled!(i < N => x[i] = held[i % N].bitcast());
            }
            Op::RoundToBf16 => unrolled!(group in [0 1 2 3] < N / 4 => {
                let y = math::round_to_bf16(Floats(simd, each!(i => x[4 * group + i].bitcast())));
                each!(i => x[4 * group + i] = y.1[i].bitcast());
            }),
            Op::ToFloat => unrolled!(i < N => x[i] = x[i].to_float::<S::f32s>().bitcast()),
            Op::SignedToFloat => unrolled!(i < N => x[i] = x[i].bitcast::<S::i32s>().to_float::<S::f32s>().bitcast()),
            Op::Round => unrolled!(i < N => x[i] = x[i].bitcast::<S::f32s>().round_ties_even().bitcast()),
            Op::Floor => unrolled!(i < N => x[i] = x[i].bitcast::<S::f32s>().floor().bitcast()),
            Op::Saturate(low, high) => unrolled!(i < N => {
                let number: S::f32s = x[i].bitcast::<S::f32s>().is_nan().select(zero, x[i]).bitcast();
                x[i] = number.max(f32::from(low)).min(f32::from(high)).to_int::<S::i32s>().bitcast()
            }),
            Op::Shl(bits) => unrolled!(i < N => x[i] <<= bits),
            Op::Shr(bits) => unrolled!(i < N => x[i] >>= bits),
            Op::Add => zip!(f32s, |a, b| a + b),
            Op::Sub => zip!(f32s, |a, b| a - b),
            Op::SubFrom => zip!(f32s, |a, b| b - a),
            Op::Mul => zip!(f32s, |a, b| a * b),
            Op::Div => zip!(f32s, |a, b| a / b),
            Op::DivInto => zip!(f32s, |a, b| b / a),
            Op::Max => zip!(f32s, |a, b| max::<S>(b, a)),
            Op::Min => zip!(f32s, |a, b| (a.simd_lt(b) | a.is_nan()).select(a, b)),
            Op::Lt => zip!(f32s, |a, b| a.simd_lt(b).select(one, zero)),
            Op::Eq => zip!(f32s, |a, b| a.simd_eq(b).select(one, zero)),
            Op::WordAdd => zip!(u32s, |a, b| a + b),
            Op::WordMul => zip!(u32s, |a, b| a * b),
            Op::And => zip!(u32s, |a, b| a & b),
            Op::Or => zip!(u32s, |a, b| a | b),
            Op::Xor => zip!(u32s, |a, b| a ^ b),
            Op::Select(otherwise) => {
                let mut others = [zero; N];
                with!(otherwise, i, y => others[i % N] = y);
                // Kept in memory, they leave the registers to the accumulator.
                let others = std::hint::black_box(&others);
                with!(operand, i, then => x[i] = x[i].simd_eq(zero).select(others[i % N], then))
            }
        }
    }
    x
}

/// A function of its own, so that it has all the registers.
#[inline(never)]
fn apply<S: Simd, const N: usize>(simd: S, function: Function, groups: &mut [[S::f32s; N]]) {
    macro_rules! each_group {
        ($function:path) => {
            for group in groups {
                *group = $function(Floats(simd, *group)).1;
            }
        };
    }
    simd.vectorize(
        #[inline(always)]
        || match function {
            Function::Exp => each_group!(math::exp),
            Function::OnePlusExp => each_group!(math::one_plus_exp),
            Function::Log => each_group!(math::log),
            Function::Tanh => each_group!(math::tanh),
            Function::Erf => each_group!(math::erf),
            Function::Silu => each_group!(math::silu),
            Function::Gelu => each_group!(math::gelu),
        },
    )
}
