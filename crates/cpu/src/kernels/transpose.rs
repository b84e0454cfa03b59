//! Transposes words, a square of vectors at a time.

use fearless_simd::prelude::*;

use crate::isa::{Isa, dispatch};

/// Turns `lines` lines of `len` words into `len` lines. Each slice comes with the step between its lines.
pub fn transpose(isa: Isa, shape: [usize; 2], from: (&[u32], usize), to: (&mut [u32], usize)) {
    dispatch!(isa, simd => transpose_with(simd, shape, from, to));
}

#[inline(always)]
fn transpose_with<S: Simd>(
    simd: S,
    [lines, len]: [usize; 2],
    (from, from_pitch): (&[u32], usize),
    (to, to_pitch): (&mut [u32], usize),
) {
    let lanes = S::u32s::LEN;
    if lines < lanes || len < lanes {
        for line in 0..lines {
            from[line * from_pitch..][..len].iter().enumerate().for_each(|(i, &word)| to[i * to_pitch + line] = word);
        }
        return;
    }
    // The last square of each axis overlaps the one before it.
    for line in (0..lines).step_by(lanes).map(|line| line.min(lines - lanes)) {
        for i in (0..len).step_by(lanes).map(|i| i.min(len - lanes)) {
            let mut square = [S::u32s::splat(simd, 0); 16];
            for (k, vector) in square[..lanes].iter_mut().enumerate() {
                *vector = S::u32s::from_slice(simd, &from[(line + k) * from_pitch + i..][..lanes]);
            }
            square = shuffled::<S>(shuffled::<S>(square));
            if lanes >= 8 {
                square = shuffled::<S>(square);
            }
            if lanes >= 16 {
                square = shuffled::<S>(square);
            }
            for (k, vector) in square[..lanes].iter().enumerate() {
                vector.store_slice(&mut to[(i + k) * to_pitch + line..][..lanes]);
            }
        }
    }
}

/// Interleaves the first half of a square with the second. Once for each bit of the lane count is a transpose.
#[inline(always)]
fn shuffled<S: Simd>(square: [S::u32s; 16]) -> [S::u32s; 16] {
    let (mut next, half) = (square, S::u32s::LEN / 2);
    for k in 0..half {
        (next[2 * k], next[2 * k + 1]) = square[k].interleave(square[k + half]);
    }
    next
}
