//! The micro-kernel for bf16 by bf16 with AVX-512's own instruction, which takes two depths at once.
//!
//! Panels already hold neighbouring depths in one word. The left operand keeps its chunks, with pairs in the first half of
//! each. The instruction takes denormal values for zero.

use crate::Isa;
use crate::kernels::column::{Panel, Staged, tiles};
use crate::kernels::micro::Out;

/// Shows that the machine has the instruction.
#[derive(Clone, Copy)]
pub struct Pairs(());

impl Pairs {
    pub fn new(isa: Isa) -> Option<Pairs> {
        isa.has_bf16().then_some(Pairs(()))
    }

    /// As [`crate::kernels::column::column`].
    pub fn column(self, a: Staged, panel: Panel, Out { sums, pitch, adds }: Out) {
        for (row, height) in tiles(a.rows, 16) {
            let out = Out { sums: &mut sums[row * pitch..], pitch, adds };
            self.tile(height, &a.values[row * a.depth + panel.first_depth * height..], panel.words, out);
        }
    }

    fn tile(self, _rows: usize, _a: &[f32], _panel: &[u32], _out: Out) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `new` has found the instructions.
        unsafe {
            match _rows {
                1 => sized::<1>(_a, _panel, _out),
                2 => sized::<2>(_a, _panel, _out),
                4 => sized::<4>(_a, _panel, _out),
                6 => sized::<6>(_a, _panel, _out),
                8 => sized::<8>(_a, _panel, _out),
                _ => sized::<12>(_a, _panel, _out),
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
fn sized<const ROWS: usize>(a: &[f32], panel: &[u32], out: Out) {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use crate::kernels::micro::{CHUNK, READ_AHEAD};
    use crate::memory::prefetch;

    let mut sums = [[_mm512_setzero_ps(); 2]; ROWS];
    for (a, words) in a.chunks_exact(ROWS * CHUNK).zip(panel.as_chunks::<{ CHUNK / 2 * 32 }>().0) {
        for (pair, words) in words.as_chunks::<32>().0.iter().enumerate() {
            prefetch(words, READ_AHEAD, 128);
            // SAFETY: any bits are a vector.
            let columns = unsafe { transmute::<[u32; 32], [__m512bh; 2]>(*words) };
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: as above.
                let x = unsafe { transmute::<__m512, __m512bh>(_mm512_set1_ps(a[row * CHUNK + pair])) };
                *sums = [_mm512_dpbf16_ps(sums[0], columns[0], x), _mm512_dpbf16_ps(sums[1], columns[1], x)];
            }
        }
    }
    for (row, sums) in sums.into_iter().enumerate() {
        // SAFETY: any bits are floats.
        let sums = unsafe { transmute::<[__m512; 2], [f32; 32]>(sums) };
        for (slot, sum) in out.sums[row * out.pitch..][..32].iter_mut().zip(sums) {
            *slot = if out.adds { *slot + sum } else { sum };
        }
    }
}
