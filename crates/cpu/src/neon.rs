//! The instructions of Arm's NEON that portable vectors lack.

use std::arch::aarch64::*;
use std::arch::asm;

/// Adds to each lane the products of its four bytes of `a` and of `b`.
///
/// It is assembly, because the intrinsic is inlined only into functions that are compiled for the extension.
///
/// # Safety
/// `has_dot` holds only on a machine with the dot-product extension.
#[inline(always)]
pub unsafe fn dot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t, has_dot: bool) -> int32x4_t {
    // SAFETY: every such machine has NEON, the caller vouches for the extension, and only registers are touched.
    unsafe {
        if has_dot {
            asm!(
                ".arch_extension dotprod",
                "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                inout(vreg) sums, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack, preserves_flags)
            );
            return sums;
        }
        let (low, high) = (vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
        vaddq_s32(sums, vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)))
    }
}

/// Four f16 as f32.
#[inline(always)]
pub fn widen(halves: uint16x4_t) -> float32x4_t {
    // SAFETY: every such machine has NEON.
    unsafe { vcvt_f32_f16(vreinterpret_f16_u16(halves)) }
}

/// Four bf16 as the bits of f32.
#[inline(always)]
pub fn widen_bf16(halves: uint16x4_t) -> uint32x4_t {
    // SAFETY: as above.
    unsafe { vshll_n_u16::<16>(halves) }
}

/// The nearest f16 to each of four floats.
#[inline(always)]
pub fn narrow(floats: float32x4_t) -> uint16x4_t {
    // SAFETY: as above.
    unsafe { vreinterpret_u16_f16(vcvt_f16_f32(floats)) }
}

/// Asks for a cache line.
#[inline(always)]
pub fn prefetch(address: usize) {
    // SAFETY: a prefetch is only a hint, and never faults.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags)) };
}
