//! Moves words: to and from stored elements, and between types.
//!
//! The conversions are those of [`DType`], except that x86 converts 16-bit floats inline, a vector at a time.

use bytemuck::{cast_slice, cast_slice_mut};
use tilewright_graph::{DType, cast};

use crate::isa::{Isa, dispatch};
use crate::memory::Region;

/// Copies words with the caller's vectors, which for short runs beats a call.
#[inline(always)]
pub fn copy(from: &[u32], to: &mut [u32]) {
    /// The first and the last `N`, which may overlap.
    #[inline(always)]
    fn both<const N: usize>(from: &[u32], to: &mut [u32]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..][..N].copy_from_slice(&from[last..]);
    }
    match from.len() {
        8..16 => both::<8>(from, to),
        16..32 => both::<16>(from, to),
        32..=64 => both::<32>(from, to),
        _ => to.copy_from_slice(from),
    }
}

/// Widens stored elements, in the caller's instruction set.
#[inline(always)]
pub fn decode(isa: Isa, dtype: DType, bytes: &[u8], words: &mut [u32]) {
    let done = match dtype {
        DType::F16 => halves::widen(isa, cast_slice(bytes), words),
        DType::BF16 => halves::widen_bf16(isa, cast_slice(bytes), words),
        _ => 0,
    };
    if done < words.len() {
        dtype.decode(&bytes[2 * done..], &mut words[done..]);
    }
}

/// Converts words from one type to another.
pub fn convert(isa: Isa, from: DType, to: DType, out: &mut [u32], words: &[u32]) {
    dispatch!(isa, _simd => {
        let done = if (from.computed(), to) == (DType::F32, DType::F16) { halves::round(isa, words, out) } else { 0 };
        if done < out.len() {
            cast(from, to, &mut out[done..], &words[done..]);
        }
    });
}

/// Stores words as elements of `dtype`, from the `first`th.
///
/// # Safety
/// No other task of the phase touches those elements.
pub unsafe fn store(isa: Isa, to: Region, dtype: DType, first: usize, words: &[u32]) {
    // SAFETY: the caller's.
    let bytes: &mut [u8] = unsafe { to.get_mut(first * dtype.size(), words.len() / dtype.words() * dtype.size()) };
    dispatch!(isa, _simd => {
        let done = if dtype == DType::F16 { halves::narrow(isa, words, cast_slice_mut(bytes)) } else { 0 };
        if done < words.len() {
            dtype.encode(&words[done..], &mut bytes[2 * done..]);
        }
    });
}

/// Each function converts as many whole vectors as it can, and returns the number of values that it has done.
mod halves {
    #[cfg(target_arch = "x86_64")]
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT as NEAREST, *};

    use crate::Isa;
    #[cfg(target_arch = "aarch64")]
    use crate::neon;

    macro_rules! conversions {
        ($($name:ident($from:ty => $to:ty) = |$vector:ident| $converted:expr, $on_arm:expr;)*) => {$(
            #[inline(always)]
            pub fn $name(_isa: Isa, _from: &[$from], _to: &mut [$to]) -> usize {
                #[cfg(target_arch = "x86_64")]
                if matches!(_isa.0, fearless_simd::Level::Avx2(_) | fearless_simd::Level::Avx512(_)) {
                    for (to, from) in _to.as_chunks_mut::<8>().0.iter_mut().zip(_from.as_chunks::<8>().0) {
                        let $vector = bytemuck::cast(*from);
                        // SAFETY: both of those levels have AVX2 and F16C.
                        *to = bytemuck::cast(unsafe { $converted });
                    }
                    return _from.len().min(_to.len()) / 8 * 8;
                }
                #[cfg(target_arch = "aarch64")]
                for (to, from) in _to.as_chunks_mut::<4>().0.iter_mut().zip(_from.as_chunks::<4>().0) {
                    let $vector = bytemuck::cast(*from);
                    *to = bytemuck::cast($on_arm);
                }
                if cfg!(target_arch = "aarch64") { _from.len().min(_to.len()) / 4 * 4 } else { 0 }
            }
        )*};
    }

    conversions! {
        widen(u16 => u32) = |vector| _mm256_cvtph_ps(vector), neon::widen(vector);
        narrow(u32 => u16) = |vector| _mm256_cvtps_ph::<NEAREST>(vector), neon::narrow(vector);
        round(u32 => u32) = |vector| _mm256_cvtph_ps(_mm256_cvtps_ph::<NEAREST>(vector)), neon::widen(neon::narrow(vector));
        widen_bf16(u16 => u32) = |vector| _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(vector)), neon::widen_bf16(vector);
    }
}
