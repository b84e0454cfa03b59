//! Many rows times quantised weights under AVX2, whose products of bytes give 16-bit sums.
//!
//! Half a panel is unpacked once, to a byte for each code and a float for each scale, and then serves every row from L1.
//! With codes of up to six bits centred on zero, a whole group's sums fit in 16 bits, and may wrap on the way. Wider codes
//! are two *planes* of four bits. So four products cost two instructions, and sums are widened once for each group.
#![allow(clippy::needless_range_loop)]

use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use fearless_simd::{Avx2, Level, f32x16};
use tilewright_graph::packed::{Layout, Levels, PANEL, SLAB};

use super::tile::{Slab, factors, quads};
use crate::Isa;
use crate::kernels::micro::Out;
use crate::kernels::program::unrolled;

/// The fewest rows for which unpacking pays.
const MIN_ROWS: usize = 12;
/// The rows and columns of a tile.
const ROWS: usize = 6;
pub const COLUMNS: usize = 16;
/// The planes of slabs that are unpacked at once.
const PLANES: usize = 24;

/// One plane of a slab. All but the codes come for each half of it.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Plane {
    codes: [[__m256i; 2]; SLAB / 4],
    scales: [[__m256; 2]; 2],
    minima: [[__m256; 2]; 2],
}

/// The kernel for one layout.
#[derive(Clone, Copy)]
pub struct Many {
    simd: Avx2,
    layout: Layout,
}

impl Many {
    pub const SCRATCH_WORDS: usize = PLANES * size_of::<Plane>() / 4;

    pub fn new(isa: Isa, layout: Layout, rows: usize) -> Option<Many> {
        if let (Level::Avx2(simd), MIN_ROWS..) = (isa.0, rows) { Some(Many { simd, layout }) } else { None }
    }

    fn planes(self) -> usize {
        if self.layout.bits == 8 || self.layout.levels == Levels::Table { 2 } else { 1 }
    }

    /// The depths that it takes at once, a multiple of every record's.
    pub fn run(self) -> usize {
        (PLANES / self.planes() * SLAB) / self.layout.span() * self.layout.span()
    }

    /// Multiplies rows, `pitch` slabs apart, by [`COLUMNS`] of a panel's, from the `first`th.
    pub fn multiply(
        self,
        (a, pitch): (&[Slab], usize),
        (records, first): (&[u8], usize),
        out: Out,
        scratch: &mut [u32],
    ) {
        let Many { simd, layout } = self;
        let slabs = records.len() / layout.record_bytes() * layout.span() / SLAB;
        let planes = &mut cast_slice_mut(&mut scratch[..Many::SCRATCH_WORDS])[..slabs * self.planes()];
        let unpack = match layout.bits {
            _ if layout.levels == Levels::Table => unpack::<4, true>,
            2 => unpack::<2, false>,
            3 => unpack::<3, false>,
            4 => unpack::<4, false>,
            5 => unpack::<5, false>,
            6 => unpack::<6, false>,
            _ => unpack::<8, false>,
        };
        unpack(simd, layout, records, first, planes);
        let tile = match (layout.group < SLAB, layout.has_minimum) {
            (false, false) => tile::<1, false>,
            (false, true) => tile::<1, true>,
            (true, false) => tile::<2, false>,
            (true, true) => tile::<2, true>,
        };
        let (rows, centre) = (a.len().div_ceil(pitch), 1 << (if self.planes() == 2 { 3 } else { layout.bits - 1 }));
        for row in (0..rows).step_by(ROWS) {
            let a = std::array::from_fn(|more| &a[(row + more).min(rows - 1) * pitch..][..slabs]);
            // SAFETY: the token shows that the machine has AVX2 and FMA.
            let sums = unsafe { tile(a, planes, centre) };
            for (sums, row) in sums.into_iter().zip(row..rows) {
                let slots = &mut out.sums[row * out.pitch..][..COLUMNS];
                simd.vectorize(
                    #[inline(always)]
                    || {
                        let sums = f32x16::from_slice(simd, cast_slice(&sums));
                        if out.adds { sums + f32x16::from_slice(simd, slots) } else { sums }.store_slice(slots)
                    },
                );
            }
        }
    }
}

fn unpack<const BITS: usize, const TABLE: bool>(
    simd: Avx2,
    layout: Layout,
    records: &[u8],
    first: usize,
    planes: &mut [Plane],
) {
    let (layout, count) = (Layout { bits: BITS, ..layout }, if BITS == 8 || TABLE { 2 } else { 1 });
    let (per_record, parts) = (layout.span() / SLAB, SLAB.div_ceil(layout.group));
    let centre = if count == 2 { 128.0 } else { (1 << (BITS - 1)) as f32 };
    simd.vectorize(
        #[inline(always)]
        || for (record, planes) in records.chunks_exact(layout.record_bytes()).zip(planes.chunks_mut(per_record * count)) {
            for (slab, planes) in planes.chunks_exact_mut(count).enumerate() {
                let (lines, _) = record[layout.code_line(slab)..][..BITS * 4 * PANEL].as_chunks();
                unrolled!(quad in [0 1 2 3 4 5 6 7] < 8 => for vector in 0..2 {
                    let codes = quads::<Avx2, BITS, TABLE>(simd, lines, first + 8 * vector, quad);
                    if count == 2 {
                        planes[1].codes[quad][vector] = (codes & 0x0f0f_0f0f).into();
                    }
                    planes[0].codes[quad][vector] = if count == 2 { (codes >> 4) & 0x0f0f_0f0f } else { codes }.into();
                });
                for part in 0..parts {
                    let group = if layout.is_nested() { slab * parts + part } else { 0 };
                    let scales = factors(simd, layout, record, 0, group, first);
                    let minima = if layout.has_minimum { factors(simd, layout, record, 1, group, first) } else { scales };
                    for vector in 0..2 {
                        planes[count - 1].scales[part][vector] = scales[vector].into();
                        if count == 2 {
                            planes[0].scales[part][vector] = (scales[vector] * 16.0).into();
                            planes[1].minima[part][vector] = cast([0f32; 8]);
                        }
                        planes[0].minima[part][vector] = scales[vector].mul_add(centre, minima[vector]).into();
                    }
                }
            }
        },
    )
}

/// The sums of a tile. The codes of each slab's first plane are taken less `centre`.
#[target_feature(enable = "avx2,fma")]
fn tile<const PARTS: usize, const MINIMUM: bool>(
    a: [&[Slab]; ROWS],
    planes: &[Plane],
    centre: i16,
) -> [[__m256; 2]; ROWS] {
    let (mut sums, count) = ([[_mm256_setzero_ps(); 2]; ROWS], planes.len() / a[0].len());
    for (index, planes) in planes.chunks_exact(count).enumerate() {
        let a = a.map(|a| &a[index]);
        for (plane, centre) in planes.iter().zip([centre, 0]) {
            for part in 0..PARTS {
                let which = if PARTS == 1 { 2 } else { part };
                let mut dots = [[_mm256_setzero_si256(); 2]; ROWS];
                for row in 0..ROWS {
                    dots[row] =
                        [_mm256_mullo_epi16(_mm256_set1_epi32(cast(a[row].pairs[which])), _mm256_set1_epi16(centre));
                            2];
                }
                for quad in 8 / PARTS * part..8 / PARTS * (part + 1) {
                    for row in 0..ROWS {
                        let bytes = _mm256_set1_epi32(a[row].quads[quad] as i32);
                        for vector in 0..2 {
                            dots[row][vector] = settled(_mm256_add_epi16(
                                dots[row][vector],
                                _mm256_maddubs_epi16(plane.codes[quad][vector], bytes),
                            ));
                        }
                    }
                }
                for row in 0..ROWS {
                    for vector in 0..2 {
                        let dot = _mm256_cvtepi32_ps(_mm256_madd_epi16(dots[row][vector], _mm256_set1_epi16(1)));
                        let mut sum = _mm256_fmadd_ps(
                            _mm256_mul_ps(dot, plane.scales[part][vector]),
                            _mm256_set1_ps(a[row].scale),
                            sums[row][vector],
                        );
                        if MINIMUM {
                            sum =
                                _mm256_fmadd_ps(plane.minima[part][vector], _mm256_set1_ps(a[row].totals[which]), sum);
                        }
                        sums[row][vector] = sum;
                    }
                }
            }
        }
    }
    sums
}

/// The same vector, computed by here. Compilers otherwise regroup integer sums, and run out of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn settled(mut vector: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}
