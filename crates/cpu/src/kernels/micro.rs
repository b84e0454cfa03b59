//! The micro-kernel: a few rows times one panel, with every sum in a register.
//!
//! A panel is two vectors of columns, stored depth by depth, so it is read as one stream and nothing is ever summed
//! across lanes. Two 16-bit values of neighbouring depths share a word and are widened as they are loaded. The left
//! operand is broadcast one value at a time, from chunks of [`CHUNK`] depths, which makes every offset a constant.

use fearless_simd::prelude::*;
use tilewright_graph::DType;

use super::bytes::add_dots;
use crate::memory::prefetch;

/// Depths are padded to a multiple of this.
pub const CHUNK: usize = 16;

/// How far ahead a panel that comes from memory is asked for, in bytes.
pub const READ_AHEAD: usize = 4096;

/// How a panel's words hold its values.
pub trait Format {
    const PER_WORD: usize;
    /// Both operands are integers, [`Format::PER_WORD`] to a word, and sums are the bits of i32.
    const IS_WHOLE: bool = false;
    /// The `which`th value of each word.
    fn widen<S: Simd>(words: S::u32s, which: usize) -> S::f32s;
}

pub struct F32;
pub struct Bf16;
pub struct F16;
/// Pairs of i16, or quads of i8 that meet u8. The left operand's are at the start of each chunk.
pub struct Integers<const PER_WORD: usize>;

impl<const PER_WORD: usize> Format for Integers<PER_WORD> {
    const PER_WORD: usize = PER_WORD;
    const IS_WHOLE: bool = true;
    #[inline(always)]
    fn widen<S: Simd>(words: S::u32s, _: usize) -> S::f32s {
        words.bitcast()
    }
}

impl Format for F32 {
    const PER_WORD: usize = 1;
    #[inline(always)]
    fn widen<S: Simd>(words: S::u32s, _: usize) -> S::f32s {
        words.bitcast()
    }
}

impl Format for Bf16 {
    const PER_WORD: usize = 2;
    #[inline(always)]
    fn widen<S: Simd>(words: S::u32s, which: usize) -> S::f32s {
        if which == 0 { words << 16 } else { words & 0xffff_0000 }.bitcast()
    }
}

impl Format for F16 {
    const PER_WORD: usize = 2;
    #[inline(always)]
    fn widen<S: Simd>(words: S::u32s, which: usize) -> S::f32s {
        const REBIAS: u32 = (127 - 15) << 23;
        let high = if which == 0 { words << 16 } else { words };
        let magnitude = (high & 0x7fff_0000) >> 3;
        let normal = magnitude + REBIAS;
        let large = magnitude.simd_ge(31 << 23).select(normal + REBIAS, normal);
        // A denormal is the difference between two normal numbers.
        let small = (normal + (1 << 23)).bitcast::<S::f32s>() - f32::from_bits(REBIAS + (1 << 23));
        (magnitude.simd_lt(1 << 23).select(small.bitcast(), large) | (high & 0x8000_0000)).bitcast()
    }
}

/// The sums of `ROWS` rows with a panel's columns.
///
/// Chunk `c` of the left operand starts at `c * chunk_step`. In it, row `r` and depth `d` are at `r * CHUNK + d`, or
/// if `TRANSPOSED` at `d * CHUNK + r`. `ask` is called for each pair or word of depths, whichever is more, to spread prefetches over the loop.
#[inline(always)]
pub fn multiply<S: Simd, F: Format, const ROWS: usize, const TRANSPOSED: bool>(
    simd: S,
    a: &[f32],
    chunk_step: usize,
    panel: &[u32],
    mut ask: impl FnMut(),
) -> [[S::f32s; 2]; ROWS] {
    let lanes = S::f32s::LEN;
    let zeros = [[S::f32s::splat(simd, 0.0); 2]; ROWS];
    // With few rows, odd depths get their own sums, or each multiply-add would wait for the one before.
    let (mut sums, mut odd) = (zeros, zeros);
    for (chunk, words) in panel.chunks_exact(CHUNK / F::PER_WORD * 2 * lanes).enumerate() {
        let a = &a[chunk * chunk_step..][..if TRANSPOSED { (CHUNK - 1) * CHUNK + ROWS } else { ROWS * CHUNK }];
        for pair in (0..CHUNK / 2 / F::PER_WORD.div_ceil(2)).map(|step| step * F::PER_WORD.div_ceil(2)) {
            ask();
            for which in 0..if F::IS_WHOLE { 1 } else { 2 } {
                let depth = 2 * pair + which;
                let words = &words[depth / F::PER_WORD * 2 * lanes..][..2 * lanes];
                let left = F::widen::<S>(S::u32s::from_slice(simd, &words[..lanes]), which);
                let right = F::widen::<S>(S::u32s::from_slice(simd, &words[lanes..]), which);
                let sums = if ROWS <= 2 && which == 1 { &mut odd } else { &mut sums };
                for row in 0..ROWS {
                    if F::IS_WHOLE {
                        let x = a[row * CHUNK + depth / F::PER_WORD].to_bits();
                        sums[row] = [
                            add_dots(simd, F::PER_WORD, sums[row][0], left, x),
                            add_dots(simd, F::PER_WORD, sums[row][1], right, x),
                        ];
                        continue;
                    }
                    let x = S::f32s::splat(simd, a[if TRANSPOSED { depth * CHUNK + row } else { row * CHUNK + depth }]);
                    sums[row] = [left.mul_add(x, sums[row][0]), right.mul_add(x, sums[row][1])];
                }
            }
        }
    }
    if ROWS <= 2 && !F::IS_WHOLE {
        for row in 0..ROWS {
            sums[row] = [sums[row][0] + odd[row][0], sums[row][1] + odd[row][1]];
        }
    }
    sums
}

/// A panel of 16-bit values as one of f32, at the start of `wide`.
#[inline(always)]
pub fn widen<'a, S: Simd>(simd: S, dtype: DType, panel: &[u32], wide: &'a mut [u32]) -> &'a [u32] {
    #[inline(always)]
    fn formatted<S: Simd, F: Format>(simd: S, panel: &[u32], wide: &mut [u32]) {
        let lanes = S::f32s::LEN;
        for (words, wide) in panel.chunks_exact(2 * lanes).zip(wide.chunks_exact_mut(4 * lanes)) {
            prefetch(words, READ_AHEAD, 8 * lanes);
            for (i, out) in wide.chunks_exact_mut(lanes).enumerate() {
                let words = S::u32s::from_slice(simd, &words[i % 2 * lanes..][..lanes]);
                F::widen::<S>(words, i / 2).bitcast::<S::u32s>().store_slice(out);
            }
        }
    }
    let wide = &mut wide[..2 * panel.len()];
    if dtype == DType::BF16 {
        formatted::<S, Bf16>(simd, panel, wide)
    } else {
        formatted::<S, F16>(simd, panel, wide)
    }
    wide
}

/// The i16 for the bits of an f32 that is a small whole number.
#[inline(always)]
pub fn whole(bits: u32) -> u16 {
    // Adding this leaves the number in the low bits.
    (f32::from_bits(bits) + (3 << 22) as f32).to_bits() as u16
}

/// A chunk of the left operand as narrower values.
#[inline(always)]
pub fn narrowed<T: bytemuck::Pod>(words: &[u32; CHUNK], narrow: impl Fn(u32) -> T) -> [u32; CHUNK] {
    let mut chunk = [0; CHUNK];
    bytemuck::cast_slice_mut(&mut chunk).iter_mut().zip(words).for_each(|(value, &word)| *value = narrow(word));
    chunk
}

/// The most rows whose sums fit in registers, for vectors of this many lanes.
pub const fn max_rows(lanes: usize) -> usize {
    if lanes == 16 || cfg!(target_arch = "aarch64") { 12 } else { 6 }
}

/// Where a tile's sums go: row `r` at `sums[r * pitch..]`.
pub struct Out<'a> {
    pub sums: &'a mut [f32],
    pub pitch: usize,
    /// They are added to what is there.
    pub adds: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_exactly() {
        fn widen<S: Simd>(simd: S, half: u32) -> [f32; 2] {
            [0, 1].map(|which| {
                F16::widen::<S>(S::u32s::splat(simd, half << (16 * which) | 0x1234 << (16 - 16 * which)), which)[0]
            })
        }
        for half in 0..=u16::MAX {
            let mut want = [0];
            DType::F16.decode(bytemuck::bytes_of(&half), &mut want);
            for got in crate::isa::dispatch!(crate::Isa::best(), simd => widen(simd, half.into())) {
                assert!(got.to_bits() == want[0] || got.is_nan() && f32::from_bits(want[0]).is_nan(), "{half:#x}");
            }
        }
    }
}
