//! What the micro-kernels do with vectors of small integers: by x86's or Arm's instructions where there are some, and else plainly.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use fearless_simd::i32x16;
use fearless_simd::prelude::*;
use tilewright_graph::DType;
use tilewright_graph::packed::TABLE;

/// Returns from the function with the first expression under AVX-512, which has VNNI, or the second under AVX2.
macro_rules! on_x86 {
    ($simd:expr, $wide:expr, $narrow:expr) => {
        #[cfg(target_arch = "x86_64")]
        match $simd.level() {
            // SAFETY: the token shows that the machine has the instructions, and its vectors are those of this size.
            fearless_simd::Level::Avx512(_) => return unsafe { $wide },
            // SAFETY: as above.
            fearless_simd::Level::Avx2(_) => return unsafe { $narrow },
            _ => {}
        }
    };
}

/// Returns from the function with the expression under NEON.
macro_rules! on_arm {
    ($simd:expr, $result:expr) => {
        #[cfg(target_arch = "aarch64")]
        if $simd.level().as_neon().is_some() {
            // SAFETY: the token shows that the machine has the instructions, and its vectors are those of this size.
            return unsafe { $result };
        }
    };
}

/// The same bits as another vector.
///
/// # Safety
/// Both types are plain vectors.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
unsafe fn same<A, B>(vector: A) -> B {
    assert_eq!(size_of::<A>(), size_of::<B>());
    // SAFETY: the sizes are equal, and any bits are a vector.
    unsafe { std::mem::transmute_copy(&vector) }
}

/// Sums of products of unsigned codes and signed bytes, one in each lane.
#[derive(Clone, Copy)]
pub struct Dots<S: Simd> {
    wide: S::i32s,
    /// Under AVX2, pairs of 16-bit sums that are yet to be added.
    narrow: S::i32s,
}

/// Whether codes are multiplied less 128, since AVX2's pairs of products would overflow, and NEON's are signed.
#[inline(always)]
fn is_signed<S: Simd>(bits: usize) -> bool {
    (cfg!(target_arch = "x86_64") && S::f32s::LEN == 8 || cfg!(target_arch = "aarch64")) && bits == 8
}

impl<S: Simd> Dots<S> {
    /// For codes of `bits` bits, whose levels are centred on zero or start there, and bytes that sum to `-negated`.
    #[inline(always)]
    pub fn new(simd: S, negated: i32, bits: usize, is_centred: bool) -> Self {
        let (zero, offset) = (S::i32s::splat(simd, 0), S::i32s::splat(simd, negated) << (bits as u32 - 1));
        let wide = match (is_centred, is_signed::<S>(bits)) {
            (true, false) => offset,
            (false, true) => zero - offset,
            _ => zero,
        };
        Dots { wide, narrow: zero }
    }

    /// Adds each lane's four codes times the bytes of `quad`. `step` counts the calls, and `has_dot` is
    /// [`crate::Isa::has_dot`].
    #[inline(always)]
    pub fn add(&mut self, simd: S, codes: S::u32s, quad: u32, bits: usize, step: usize, has_dot: bool) {
        on_x86!(
            simd,
            self.wide = same(_mm512_dpbusd_epi32(same(self.wide), same(codes), _mm512_set1_epi32(quad as i32))),
            {
                let (mut codes, mut quad): (__m256i, _) = (same(codes), _mm256_set1_epi32(quad as i32));
                if is_signed::<S>(bits) {
                    let levels = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
                    (codes, quad) = (_mm256_abs_epi8(levels), _mm256_sign_epi8(quad, levels));
                }
                self.narrow = same(_mm256_add_epi16(same(self.narrow), _mm256_maddubs_epi16(codes, quad)));
                // As many pairs of products as 16 bits hold.
                if (step + 1).is_multiple_of((128 >> bits).max(1)) {
                    *self = Dots { wide: self.settled(simd), narrow: S::i32s::splat(simd, 0) };
                }
            }
        );
        on_arm!(simd, {
            let codes = if is_signed::<S>(bits) { codes ^ 0x8080_8080 } else { codes };
            self.wide = same(crate::neon::dot(same(self.wide), same(codes), same(vdupq_n_u32(quad)), has_dot));
        });
        let _ = (bits, step, has_dot);
        for byte in 0..4 {
            let codes: S::i32s = ((codes >> (8 * byte)) & 0xff).bitcast();
            self.wide += codes * S::i32s::splat(simd, ((quad >> (8 * byte)) as i8).into());
        }
    }

    #[inline(always)]
    fn settled(self, _simd: S) -> S::i32s {
        on_x86!(
            _simd,
            same(self.wide),
            self.wide + same::<_, S::i32s>(_mm256_madd_epi16(same(self.narrow), _mm256_set1_epi16(1)))
        );
        self.wide + self.narrow
    }

    #[inline(always)]
    pub fn total(self, simd: S) -> S::f32s {
        self.settled(simd).to_float()
    }
}

/// Adds to each i32 sum the products of its word of `weights` and another word: pairs of i16, or i8 by u8. Under AVX2, two
/// products of bytes must fit an i16. Vectors are floats only by type.
#[inline(always)]
pub fn add_dots<S: Simd>(_simd: S, _per_word: usize, _sums: S::f32s, _weights: S::f32s, _other: u32) -> S::f32s {
    on_x86!(
        _simd,
        {
            let (sums, weights, other) = (same(_sums), same(_weights), _mm512_set1_epi32(_other as i32));
            same(if _per_word == 2 {
                _mm512_dpwssd_epi32(sums, other, weights)
            } else {
                _mm512_dpbusd_epi32(sums, other, weights)
            })
        },
        {
            let (weights, other) = (same(_weights), _mm256_set1_epi32(_other as i32));
            let dots = match _per_word {
                2 => _mm256_madd_epi16(other, weights),
                _ => pair_sums(_mm256_maddubs_epi16(other, weights)),
            };
            same(settled(_mm256_add_epi32(same(_sums), dots)))
        }
    );
    unreachable!("only AVX2 and AVX-512 multiply whole numbers as integers")
}

/// The sums of neighbouring i16. The ones stay in memory, since a tile leaves no register for them.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
fn pair_sums(mut vector: __m256i) -> __m256i {
    // SAFETY: any bits are a vector.
    static ONES: __m256i = unsafe { std::mem::transmute([1i16; 16]) };
    // SAFETY: the instruction reads those ones, and nothing else.
    unsafe {
        std::arch::asm!("vpmaddwd {0}, {0}, [{1}]", inout(ymm_reg) vector, in(reg) &ONES, options(pure, readonly, nostack, preserves_flags))
    };
    vector
}

/// The same vector, computed by here. Compilers otherwise regroup integer sums, and run out of registers.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
pub fn settled(mut vector: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}

/// The same vector, computed before the next that comes through here. Compilers otherwise finish one vector's chain of
/// steps before they start the next one's, which is then too far on for the processor to overlap the two.
#[inline(always)]
pub fn in_turn<S: Simd>(_simd: S, vector: S::f32s) -> S::f32s {
    on_x86!(_simd, same(settled_wide(same(vector))), same(settled(same(vector))));
    vector
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
#[inline]
fn settled_wide(mut vector: __m512) -> __m512 {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}

/// Each byte's entry in the table, plus 128.
#[inline(always)]
pub fn look_up<S: Simd>(simd: S, codes: S::u32s) -> S::u32s {
    let mut table = [0u8; 16];
    table.iter_mut().zip(TABLE).for_each(|(entry, level)| *entry = level as u8 ^ 0x80);
    on_x86!(
        simd,
        same(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(same(table)), same(codes))),
        same(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(same(table)), same(codes)))
    );
    on_arm!(simd, same(vqtbl1q_u8(same(table), same(codes))));
    let codes: S::u8s = codes.bitcast();
    S::u8s::from_fn(simd, |lane| table[usize::from(codes[lane] & 15)]).bitcast()
}

/// One vector of stored scales, as floats.
#[inline(always)]
pub fn widen<S: Simd>(simd: S, dtype: DType, stored: &[u8]) -> S::f32s {
    // Arrays of bytes would be loaded a byte at a time.
    let _start = stored[..S::f32s::LEN * dtype.size()].as_ptr();
    if dtype == DType::F32 {
        on_x86!(simd, same(_mm512_loadu_ps(_start.cast())), same(_mm256_loadu_ps(_start.cast())));
    } else if dtype == DType::BF16 {
        on_x86!(
            simd,
            same(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(_start.cast())))),
            same(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(_start.cast()))))
        );
    } else if dtype == DType::F16 {
        on_x86!(
            simd,
            same(_mm512_cvtph_ps(_mm256_loadu_si256(_start.cast()))),
            same(_mm256_cvtph_ps(_mm_loadu_si128(_start.cast())))
        );
        on_arm!(simd, same(crate::neon::widen(same(vld1_u8(_start)))));
    } else if dtype == DType::I8 {
        on_arm!(
            simd,
            same(vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(same(vdup_n_u32(
                _start.cast::<u32>().read_unaligned()
            )))))))
        );
        on_x86!(
            simd,
            same(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(_start.cast())))),
            same(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(_start.cast()))))
        );
    }
    let words = &mut [0; 16][..S::f32s::LEN];
    dtype.decode(stored, words);
    let words = S::u32s::from_slice(simd, words);
    if dtype == DType::I8 { words.bitcast::<S::i32s>().to_float() } else { words.bitcast() }
}

/// Integers that fit a byte, as bytes.
#[inline(always)]
pub fn narrow<S: Simd>(_simd: S, integers: i32x16<S>) -> [i8; 16] {
    on_x86!(_simd, same(_mm512_cvtepi32_epi8(same(integers))), {
        let [a, b, c, d]: [__m128i; 4] = same(integers);
        same(_mm_packs_epi16(_mm_packs_epi32(a, b), _mm_packs_epi32(c, d)))
    });
    on_arm!(_simd, {
        let [a, b, c, d]: [int16x8_t; 4] = same(integers);
        same(vuzp1q_s8(same(vuzp1q_s16(a, b)), same(vuzp1q_s16(c, d))))
    });
    std::array::from_fn(|lane| integers[lane] as i8)
}
