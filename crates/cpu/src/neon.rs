//! The instructions of Arm's NEON that portable vectors lack. Those that stable Rust has no name for are assembly.

use std::arch::aarch64::*;
use std::arch::asm;

/// Adds to each lane the products of its four bytes of `a` and of `b`.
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
    let floats;
    // SAFETY: every such machine has the instruction, which touches only registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

/// Four bf16 as the bits of f32.
#[inline(always)]
pub fn widen_bf16(halves: uint16x4_t) -> uint32x4_t {
    // SAFETY: every such machine has NEON.
    unsafe { vshll_n_u16::<16>(halves) }
}

/// The nearest f16 to each of four floats.
#[inline(always)]
pub fn narrow(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: as above.
    unsafe { asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack)) };
    halves
}

/// Asks for a cache line.
#[inline(always)]
pub fn prefetch(address: usize) {
    // SAFETY: a prefetch is only a hint, and never faults.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags)) };
}
