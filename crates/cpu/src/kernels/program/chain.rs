//! Runs several 32-bit terms in one pass, with their values in registers.
//!
//! A chain is a program for a machine with one accumulator of eight vectors. Each step combines it with one operand,
//! which is a block of memory or one word, so the cost of decoding a step is shared by a whole block.

use std::marker::PhantomData;

use fearless_simd::prelude::*;
use smallvec::SmallVec;
use tilewright_graph::{ReduceOp, math};

use super::vectors::{Floats, each};
use crate::isa::{Isa, dispatch};

/// The most values in a block.
pub const BLOCK: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    Load,
    /// Stores the accumulator as the nth temporary.
    Keep(usize),
    Sqrt,
    Exp,
    Log,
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
pub enum Operand {
    /// The nth of the temporaries, which come first, and the arguments.
    Block(usize),
    /// The same, for an argument with one value for each row.
    PerRow(usize),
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

type Sources<'a> = SmallVec<[Source<'a>; 64]>;

impl Chain {
    /// Whether chains run on vectors of this many lanes. SSE has no fused multiply-add.
    pub const fn runs_on(lanes: usize) -> bool {
        lanes >= 8 || cfg!(target_arch = "aarch64")
    }

    pub fn scratch_words(&self, arguments: usize) -> usize {
        (self.temporaries + arguments + 1) * BLOCK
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
        // SAFETY: the scratch has a block for each source and one more, and the rest is the caller's.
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
        let (lanes, size, mut padded) = (S::u32s::LEN, 8 * S::u32s::LEN, Sources::new());
        let identity = if self.fold == Some(ReduceOp::Max) { f32::NEG_INFINITY } else { 0.0 };
        for row in 0..rows {
            let mut total = S::f32s::splat(simd, identity);
            for column in (0..len).step_by(size) {
                let count = size.min(len - column);
                if count < size {
                    // SAFETY: as in `run`.
                    unsafe { pad(sources, [row, column], count, scratch, &mut padded) };
                }
                // SAFETY: every source has a whole block here.
                let mut x =
                    unsafe { self.block(simd, if count < size { &padded } else { sources }, [row, column], scratch) };
                if count < size {
                    // SAFETY: the last block of the scratch is no source.
                    let last = unsafe { std::slice::from_raw_parts_mut(scratch.add(sources.len() * BLOCK), size) };
                    each!(i in 8 => x[i].store_slice(&mut last[i * lanes..][..lanes]));
                    if self.fold.is_none() {
                        out[row * len + column..][..count].copy_from_slice(&last[..count]);
                        continue;
                    }
                    last[count..].fill(identity.to_bits());
                    x = each!(i in 8 => S::u32s::from_slice(simd, &last[i * lanes..][..lanes]));
                }
                let f: [S::f32s; 8] = each!(i in 8 => x[i].bitcast());
                match self.fold {
                    None => {
                        let out = &mut out[row * len + column..][..size];
                        each!(i in 8 => x[i].store_slice(&mut out[i * lanes..][..lanes]));
                    }
                    Some(ReduceOp::Max) => {
                        let f = each!(i in 4 => max::<S>(f[i], f[i + 4]));
                        total = max::<S>(total, max::<S>(max::<S>(f[0], f[1]), max::<S>(f[2], f[3])));
                    }
                    Some(_) => total += ((f[0] + f[1]) + (f[2] + f[3])) + ((f[4] + f[5]) + (f[6] + f[7])),
                }
            }
            match self.fold {
                None => {}
                Some(ReduceOp::Max) if !total.is_nan().any_true() => out[row] = total.reduce_max().to_bits(),
                Some(_) => out[row] = total.reduce_sum().to_bits(),
            }
        }
    }

    /// Takes one block through the steps.
    #[inline(always)]
    unsafe fn block<S: Simd>(
        &self,
        simd: S,
        sources: &[Source],
        [row, column]: [usize; 2],
        scratch: *mut u32,
    ) -> [S::u32s; 8] {
        let (lanes, zero, one) = (S::u32s::LEN, S::u32s::splat(simd, 0), S::u32s::splat(simd, 1));
        let mut x = [zero; 8];
        macro_rules! fetch {
            ($operand:expr) => {
                if let Operand::Block(index) = $operand {
                    // SAFETY: the caller's.
                    let words = unsafe { std::slice::from_raw_parts(sources[index].at(row, column), 8 * lanes) };
                    each!(i in 8 => S::u32s::from_slice(simd, &words[i * lanes..][..lanes]))
                } else {
                    let word = match $operand {
                        Operand::Word(word) => word,
                        // SAFETY: the caller's.
                        Operand::PerRow(index) | Operand::Block(index) => unsafe { *sources[index].at(row, 0) },
                    };
                    [S::u32s::splat(simd, word); 8]
                }
            };
        }
        for &(op, operand) in &self.steps {
            macro_rules! zip {
                ($type:ident, |$a:ident, $b:ident| $value:expr) => {{
                    let y = fetch!(operand);
                    each!(i in 8 => {
                        let ($a, $b): (S::$type, S::$type) = (x[i].bitcast(), y[i].bitcast());
                        ($value).bitcast()
                    })
                }};
            }
            macro_rules! function {
                ($function:path) => {{
                    let low = $function(Floats(simd, each!(i in 4 => x[i].bitcast())));
                    let high = $function(Floats(simd, each!(i in 4 => x[i + 4].bitcast())));
                    each!(i in 8 => [low.1, high.1][i / 4][i % 4].bitcast())
                }};
            }
            x = match op {
                Op::Load => fetch!(operand),
                Op::Keep(index) => {
                    // SAFETY: each temporary has a block of the scratch.
                    let out = unsafe { std::slice::from_raw_parts_mut(scratch.add(index * BLOCK), 8 * lanes) };
                    each!(i in 8 => x[i].store_slice(&mut out[i * lanes..][..lanes]));
                    x
                }
                Op::Sqrt => each!(i in 8 => x[i].bitcast::<S::f32s>().sqrt().bitcast()),
                Op::Exp => function!(math::exp),
                Op::Log => function!(math::log),
                Op::ToFloat => each!(i in 8 => x[i].to_float::<S::f32s>().bitcast()),
                Op::Shl(bits) => each!(i in 8 => x[i] << bits),
                Op::Shr(bits) => each!(i in 8 => x[i] >> bits),
                Op::Add => zip!(f32s, |a, b| a + b),
                Op::Sub => zip!(f32s, |a, b| a - b),
                Op::SubFrom => zip!(f32s, |a, b| b - a),
                Op::Mul => zip!(f32s, |a, b| a * b),
                Op::Div => zip!(f32s, |a, b| a / b),
                Op::DivInto => zip!(f32s, |a, b| b / a),
                Op::Max => zip!(f32s, |a, b| max::<S>(a, b)),
                Op::Min => zip!(f32s, |a, b| (a.simd_lt(b) | a.is_nan()).select(a, b)),
                Op::Lt => zip!(f32s, |a, b| a.simd_lt(b).select(one, zero)),
                Op::Eq => zip!(f32s, |a, b| a.simd_eq(b).select(one, zero)),
                Op::WordAdd => zip!(u32s, |a, b| a + b),
                Op::WordMul => zip!(u32s, |a, b| a * b),
                Op::And => zip!(u32s, |a, b| a & b),
                Op::Or => zip!(u32s, |a, b| a | b),
                Op::Xor => zip!(u32s, |a, b| a ^ b),
                Op::Select(otherwise) => {
                    let (then, otherwise) = (fetch!(operand), fetch!(otherwise));
                    each!(i in 8 => x[i].simd_eq(zero).select(otherwise[i], then[i]))
                }
            };
        }
        x
    }
}

#[inline(always)]
fn max<S: Simd>(a: S::f32s, b: S::f32s) -> S::f32s {
    (a.simd_gt(b) | a.is_nan()).select(a, b)
}

/// Makes `padded` the same sources for the last `count` columns of a row, copied to the scratch to have whole blocks.
#[inline(never)]
unsafe fn pad<'a>(
    sources: &[Source<'a>],
    [row, column]: [usize; 2],
    count: usize,
    scratch: *mut u32,
    padded: &mut Sources<'a>,
) {
    padded.clear();
    padded.extend(sources.iter().enumerate().map(|(index, source)| {
        if source.step == 0 {
            return *source;
        }
        // SAFETY: the source covers the row, and has a block of the scratch.
        unsafe {
            let block = scratch.add(index * BLOCK);
            block.copy_from_nonoverlapping(source.at(row, column), count);
            Source::fixed(block)
        }
    }));
}
