//! Runs several 32-bit terms in one pass, with their values in registers.
//!
//! A tile is cut into blocks for the [machine](super::machine): stretches of one row, or where rows are short, rectangles.

use std::marker::PhantomData;

use fearless_simd::prelude::*;
use smallvec::SmallVec;
use tilewright_graph::ReduceOp;

use super::machine::{BLOCK, Held, Op, Operand, Source, block, store};
use super::vectors::{each, unrolled};
use crate::isa::{Isa, dispatch};
use crate::kernels::fold::{across, max};
use crate::memory::Region;

/// Shorter rows would leave most of a block idle in a fold, which takes one row at a time.
pub const MIN_ROW: usize = 128;

#[derive(PartialEq)]
pub struct Chain {
    pub steps: Vec<(Op, Operand)>,
    pub temporaries: usize,
    /// The f32 sum or maximum of each row is the result.
    pub fold: Option<ReduceOp>,
}

type Sources<'a> = SmallVec<Source<'a>, 64>;

/// The rows that a chain writes. What lies between them may be another task's.
pub struct Target<'a> {
    start: *mut u32,
    shape: [usize; 2],
    pitch: usize,
    words: PhantomData<&'a mut [u32]>,
}

impl<'a> Target<'a> {
    pub fn dense(words: &'a mut [u32], shape @ [rows, len]: [usize; 2]) -> Self {
        Target { start: words[..rows * len].as_mut_ptr(), shape, pitch: len, words: PhantomData }
    }

    /// # Safety
    /// No other task of the phase touches these rows.
    pub unsafe fn within(region: &'a Region, shape @ [rows, len]: [usize; 2], [first, pitch]: [usize; 2]) -> Self {
        Target { start: region.locate(first, (rows - 1) * pitch + len), shape, pitch, words: PhantomData }
    }

    #[inline(always)]
    fn at(&mut self, row: usize, column: usize, len: usize) -> &mut [u32] {
        assert!(row < self.shape[0] && column + len <= self.shape[1]);
        // SAFETY: that is within one of its rows.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.pitch + column), len) }
    }
}

/// The vectors in a large block. AVX2 has 16 registers, and the others 32.
const fn large(lanes: usize) -> usize {
    if lanes == 8 { 12 } else { 16 }
}

/// The vectors across the rectangles that cover a tile in the fewest blocks, unless stretches of rows do.
#[inline(always)]
fn rectangle([rows, len]: [usize; 2], lanes: usize) -> Option<usize> {
    let (mut best, mut least) = (None, rows * len.div_ceil(large(lanes) * lanes));
    for vectors in [4, 2, 1] {
        let (height, width) = (large(lanes) / vectors, vectors * lanes);
        let count = rows.div_ceil(height) * len.div_ceil(width);
        if rows >= height && (width..=4 * BLOCK).contains(&len) && count < least {
            (best, least) = (Some(vectors), count);
        }
    }
    best
}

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
        mut out: Target,
    ) {
        let scratch = scratch[..self.scratch_words(arguments.len())].as_mut_ptr();
        let mut sources = Sources::new();
        (0..self.temporaries).for_each(|_| sources.push(Source::fixed(scratch, 0)));
        arguments.for_each(|argument| sources.push(argument));
        let is_dense = |source: &Source| (source.pitch, source.step) == (len, 1);
        let is_flat = self.fold.is_none() && out.pitch == len && sources[self.temporaries..].iter().all(is_dense);
        let shape = if is_flat { [1, rows * len] } else { [rows, len] };
        if is_flat {
            out.shape = [1, out.shape[0] * out.shape[1]];
        }
        // SAFETY: the scratch has a block for each source, and the rest is the caller's.
        unsafe { self.start(isa, &mut sources, shape, scratch, out) }
    }

    unsafe fn start(&self, isa: Isa, sources: &mut [Source], shape: [usize; 2], scratch: *mut u32, out: Target) {
        dispatch!(isa, simd => {
            let lanes = crate::isa::lanes(simd);
            let vectors = rectangle(shape, lanes).filter(|_| self.fold.is_none());
            for (index, source) in sources[..self.temporaries].iter_mut().enumerate() {
                *source = Source::fixed(scratch.wrapping_add(index * BLOCK), vectors.unwrap_or(0) * lanes);
            }
            // SAFETY: as in `run`, and the rectangle fits the shape.
            unsafe {
                match vectors {
                    Some(1) => self.rectangles::<_, 1>(simd, sources, shape, scratch, out),
                    Some(2) => self.rectangles::<_, 2>(simd, sources, shape, scratch, out),
                    Some(_) => self.rectangles::<_, 4>(simd, sources, shape, scratch, out),
                    None => self.rows(simd, sources, shape, scratch, out),
                }
            }
        })
    }

    /// Blocks of `V` vectors across. The last in each direction overlaps the one before it.
    #[inline(never)]
    unsafe fn rectangles<S: Simd, const V: usize>(
        &self,
        simd: S,
        sources: &[Source],
        [rows, len]: [usize; 2],
        scratch: *mut u32,
        mut out: Target,
    ) {
        if const { !Chain::runs_on(S::u32s::LEN) } {
            unreachable!("no chain is built for this instruction set");
        }
        simd.vectorize(
            #[inline(always)]
            || {
                let lanes = S::u32s::LEN;
                let (height, width) = (large(lanes) / V, V * lanes);
                for row in (0..rows.div_ceil(height)).map(|down| (down * height).min(rows - height)) {
                    for column in (0..len.div_ceil(width)).map(|across| (across * width).min(len - width)) {
                        // SAFETY: every source has a whole block here.
                        let x = unsafe {
                            if const { large(S::u32s::LEN) == 12 } {
                                block::<S, 12, V>(simd, &self.steps, sources, [row, column], scratch)
                            } else {
                                block::<S, 16, V>(simd, &self.steps, sources, [row, column], scratch)
                            }
                        };
                        unrolled!(i < large(S::u32s::LEN) => {
                            x[i].store_slice(&mut out.at(row + i / V, column, width)[i % V * lanes..][..lanes])
                        });
                    }
                }
            },
        )
    }

    #[inline(always)]
    unsafe fn rows<S: Simd>(
        &self,
        simd: S,
        sources: &[Source],
        [rows, len]: [usize; 2],
        scratch: *mut u32,
        mut out: Target,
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
                        let x = unsafe { block::<S, $vectors, $vectors>(simd, steps, sources, [row, column], scratch) };
                        match fold {
                            None => store::<S, $vectors>(&x, out.at(row, column, $vectors * lanes)),
                            Some(op) => total = join::<S, $vectors>(op, total, &x),
                        }
                        column += $vectors * lanes;
                    }
                };
            }
            if const { large(S::u32s::LEN) == 12 } {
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
                    block::<S, 8, 8>(simd, steps, if is_short { &padded } else { sources }, [row, start], scratch)
                };
                match fold {
                    None if is_short => {
                        let mut words = [0; BLOCK / 2];
                        store::<S, 8>(&x, &mut words);
                        out.at(row, 0, len).copy_from_slice(&words[..len]);
                    }
                    None => store::<S, 8>(&x, out.at(row, start, size)),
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
                out.at(row, 0, 1)[0] = across::<S>(op, total).to_bits();
            }
        }
    }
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
            Source::fixed(block, 0)
        }
    }));
}
