//! Runs several 32-bit terms in one pass, with their values in registers.
//!
//! A chain is a program for a machine with one accumulator of eight to sixteen vectors. Each step combines it with one operand,
//! which is a block of memory or one word, so the cost of decoding a step is shared by a whole block.

use std::marker::PhantomData;

use fearless_simd::prelude::*;
use smallvec::SmallVec;
use tilewright_graph::{ReduceOp, math};

use super::vectors::{Floats, each, unrolled};
use crate::isa::{Isa, dispatch};
use crate::kernels::fold::{across, max};

/// The most values in a block.
const BLOCK: usize = 256;
/// Shorter rows would leave most of a block idle.
pub const MIN_ROW: usize = 128;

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
    ToFloat,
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

#[derive(PartialEq)]
pub struct Chain {
    pub steps: Vec<(Op, Operand)>,
    pub temporaries: usize,
    /// The f32 sum or maximum of each row is the result.
    pub fold: Option<ReduceOp>,
}

/// Words that have been checked to cover a tile.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    start: *const u32,
    /// The steps to the next row and to the next column.
    pitch: usize,
    step: usize,
    words: PhantomData<&'a [u32]>,
}

impl<'a> Source<'a> {
    pub fn new(words: &'a [u32], [rows, len]: [usize; 2], [pitch, step]: [usize; 2]) -> Self {
        assert!((rows - 1) * pitch + (len - 1) * step < words.len(), "a chain's argument is too short");
        Source { start: words.as_ptr(), pitch, step, words: PhantomData }
    }

    /// The same block wherever in the tile.
    fn fixed(start: *const u32) -> Self {
        Source { start, pitch: 0, step: 0, words: PhantomData }
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> *const u32 {
        self.start.wrapping_add(row * self.pitch + column * self.step)
    }
}

type Sources<'a> = SmallVec<Source<'a>, 64>;

impl Chain {
    /// Whether chains run on vectors of this many lanes. SSE has no fused multiply-add.
    pub const fn runs_on(lanes: usize) -> bool {
        lanes >= 8 || cfg!(target_arch = "aarch64")
    }

    pub fn scratch_words(&self, arguments: usize) -> usize {
        (self.temporaries + arguments) * BLOCK
    }

    /// Computes a tile of `[rows, len]`.
    ///
    /// # Safety
    /// The arguments were made for that shape, with a step of 1 where the chain takes blocks of them.
    pub unsafe fn run<'a>(
        &self,
        isa: Isa,
        arguments: impl ExactSizeIterator<Item = Source<'a>>,
        [rows, len]: [usize; 2],
        scratch: &mut [u32],
        out: &mut [u32],
    ) {
        let scratch = scratch[..self.scratch_words(arguments.len())].as_mut_ptr();
        let mut sources = Sources::new();
        sources.extend((0..self.temporaries).map(|index| Source::fixed(scratch.wrapping_add(index * BLOCK))));
        sources.extend(arguments);
        let is_flat =
            self.fold.is_none() && sources[self.temporaries..].iter().all(|it| (it.pitch, it.step) == (len, 1));
        let shape = if is_flat { [1, rows * len] } else { [rows, len] };
        // SAFETY: the scratch has a block for each source, and the rest is the caller's.
        unsafe { self.start(isa, &sources, shape, scratch, out) }
    }

    unsafe fn start(&self, isa: Isa, sources: &[Source], shape: [usize; 2], scratch: *mut u32, out: &mut [u32]) {
        // SAFETY: as in `run`.
        dispatch!(isa, simd => unsafe { self.rows(simd, sources, shape, scratch, out) })
    }

    #[inline(always)]
    unsafe fn rows<S: Simd>(
        &self,
        simd: S,
        sources: &[Source],
        [rows, len]: [usize; 2],
        scratch: *mut u32,
        out: &mut [u32],
    ) {
        if const { !Chain::runs_on(S::u32s::LEN) } {
            unreachable!("no chain is built for this instruction set");
        }
        let (lanes, steps, fold, mut padded) = (S::u32s::LEN, &self.steps[..], self.fold, Sources::new());
        let identity = if fold == Some(ReduceOp::Max) { f32::NEG_INFINITY } else { 0.0 };
        for row in 0..rows {
            let (mut total, mut column) = (S::f32s::splat(simd, identity), 0);
            // Large blocks lower the cost of decoding, unless two small ones would end the row.
            macro_rules! large_blocks {
                ($vectors:literal) => {
                    while len - column >= $vectors * lanes && ($vectors == 16 || len - column != 16 * lanes) {
                        // SAFETY: every source has a whole block here.
                        let x = unsafe { block::<S, $vectors>(simd, steps, sources, [row, column], scratch) };
                        match fold {
                            None => store::<S, $vectors>(&x, &mut out[row * len + column..]),
                            Some(op) => total = join::<S, $vectors>(op, total, &x),
                        }
                        column += $vectors * lanes;
                    }
                };
            }
            // AVX2 has 16 registers, and the others 32.
            if const { S::u32s::LEN == 8 } {
                large_blocks!(12)
            } else {
                large_blocks!(16)
            }
            while column < len {
                // The last block of a row overlaps the one before it, unless there is none.
                let (size, is_short) = (8 * lanes, len < 8 * lanes);
                let start = column.min(len.saturating_sub(size));
                if is_short {
                    // SAFETY: as in `run`.
                    unsafe { pad(sources, row, len, scratch, &mut padded) };
                }
                // SAFETY: every source now has a whole block here.
                let mut x = unsafe {
                    block::<S, 8>(simd, steps, if is_short { &padded } else { sources }, [row, start], scratch)
                };
                match fold {
                    None if is_short => {
                        let mut words = [0; BLOCK / 2];
                        store::<S, 8>(&x, &mut words);
                        out[row * len..][..len].copy_from_slice(&words[..len]);
                    }
                    None => store::<S, 8>(&x, &mut out[row * len + start..]),
                    Some(op) => {
                        if len - column < size {
                            let (places, idle) =
                                (S::u32s::from_fn(simd, |i| i as u32), S::u32s::splat(simd, identity.to_bits()));
                            unrolled!(i < 8 => {
                                let past = places + ((start + i * lanes) as u32).wrapping_sub(column as u32);
                                x[i] = past.simd_lt((len - column) as u32).select(x[i], idle)
                            });
                        }
                        total = join::<S, 8>(op, total, &x);
                    }
                }
                column += size;
            }
            if let Some(op) = fold {
                out[row] = across::<S>(op, total).to_bits();
            }
        }
    }
}

/// The accumulator, of which the first `N` vectors are in use.
type Held<S> = [<S as Simd>::u32s; 16];

#[inline(always)]
fn store<S: Simd, const N: usize>(x: &Held<S>, out: &mut [u32]) {
    let (lanes, out) = (S::u32s::LEN, &mut out[..N * S::u32s::LEN]);
    unrolled!(i < N => x[i].store_slice(&mut out[i * lanes..][..lanes]));
}

#[inline(always)]
fn join<S: Simd, const N: usize>(op: ReduceOp, total: S::f32s, x: &Held<S>) -> S::f32s {
    let mut f: [S::f32s; 4] = each!(i => x[i].bitcast());
    if op == ReduceOp::Max {
        unrolled!(i < N => if i >= 4 { f[i % 4] = max::<S>(f[i % 4], x[i].bitcast()) });
        max::<S>(total, max::<S>(max::<S>(f[0], f[1]), max::<S>(f[2], f[3])))
    } else {
        unrolled!(i < N => if i >= 4 { f[i % 4] += x[i].bitcast::<S::f32s>() });
        total + ((f[0] + f[1]) + (f[2] + f[3]))
    }
}

/// Takes one block of `N` vectors through the steps.
///
/// # Safety
/// Each source has a whole block at this place, or one word for the row, and the scratch has the temporaries.
#[inline(always)]
unsafe fn block<S: Simd, const N: usize>(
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
            if let Operand::Block(index) = $operand {
                // SAFETY: the caller's.
                let words = unsafe { std::slice::from_raw_parts(sources[index as usize].at(row, column), N * lanes) };
                unrolled!($i < N => {
                    let $y = S::u32s::from_slice(simd, &words[$i * lanes..][..lanes]);
                    $statement
                });
            } else {
                let $y = S::u32s::splat(simd, match $operand {
                    Operand::Word(word) => word,
                    // SAFETY: the caller's.
                    Operand::PerRow(index) | Operand::Block(index) => unsafe { *sources[index as usize].at(row, 0) },
                });
                unrolled!($i < N => $statement);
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
                apply(simd, function, held.as_chunks_mut().0);
                unrolled!(i < N => x[i] = held[i % N].bitcast());
            }
            Op::RoundToBf16 => unrolled!(group in [0 1 2 3] < N / 4 => {
                let y = math::round_to_bf16(Floats(simd, each!(i => x[4 * group + i].bitcast())));
                each!(i => x[4 * group + i] = y.1[i].bitcast());
            }),
            Op::ToFloat => unrolled!(i < N => x[i] = x[i].to_float::<S::f32s>().bitcast()),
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
                // A single word is read again and again from `first`.
                let (mut first, mut step) = ([0; 16], 0);
                let start = match otherwise {
                    Operand::Block(index) => {
                        step = lanes;
                        sources[index as usize].at(row, column)
                    }
                    _ => {
                        with!(otherwise, i, y => if i == 0 { y.store_slice(&mut first[..lanes]) });
                        first.as_ptr()
                    }
                };
                with!(operand, i, then => {
                    // SAFETY: this is in the caller's block, or it is `first`.
                    let otherwise = S::u32s::from_slice(simd, unsafe { std::slice::from_raw_parts(start.add(i * step), lanes) });
                    x[i] = x[i].simd_eq(zero).select(otherwise, then)
                })
            }
        }
    }
    x
}

/// A function of its own, so that it has all the registers.
#[inline(never)]
fn apply<S: Simd>(simd: S, function: Function, groups: &mut [[S::f32s; 4]]) {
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
        },
    )
}

/// Makes `padded` the same sources for a short row, copied to the scratch to have whole blocks.
#[inline(never)]
unsafe fn pad<'a>(sources: &[Source<'a>], row: usize, len: usize, scratch: *mut u32, padded: &mut Sources<'a>) {
    padded.clear();
    padded.extend(sources.iter().enumerate().map(|(index, source)| {
        if source.step == 0 {
            return *source;
        }
        // SAFETY: the source covers the row, and has a block of the scratch.
        unsafe {
            let block = scratch.add(index * BLOCK);
            block.copy_from_nonoverlapping(source.at(row, 0), len);
            Source::fixed(block)
        }
    }));
}
