//! Many rows times quantised weights under AVX2, whose products of bytes give 16-bit sums.
//!
//! Half a panel is unpacked once, to a byte for each code and a float for each scale, and then serves every row from L1.
//! With codes of up to six bits centred on zero, a whole group's sums fit in 16 bits, and may wrap on the way. So four
//! products cost two instructions, and sums are widened once for each group. Wider codes are multiplied as i16, and take
//! two *planes*: one of the even depths and one of the odd.
#![allow(clippy::needless_range_loop)]

use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use fearless_simd::{Avx2, Level, f32x16, i16x16, u32x8};
use tilewright_graph::packed::{Layout, Levels, PANEL, SLAB};

use super::MAX_BLOCK_ROWS;
use super::tile::{Slab, factors, quads};
use crate::Isa;
use crate::kernels::bytes::settled;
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

/// A slab's multiples as i16: the pair at the even depths of each quad, and then those at the odd ones.
type Wide = [[u32; SLAB / 4]; 2];

/// The kernel for one layout.
#[derive(Clone, Copy)]
pub struct Many {
    simd: Avx2,
    layout: Layout,
}

impl Many {
    pub const SCRATCH_WORDS: usize =
        (PLANES * size_of::<Plane>() + MAX_BLOCK_ROWS * PLANES / 2 * size_of::<Wide>()) / 4;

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

    /// Readies the scratch for products with `slabs` slabs of each of these rows.
    pub fn stage(self, (a, pitch): (&[Slab], usize), slabs: usize, scratch: &mut [u32]) {
        let rows = a.chunks(pitch).zip(Many::parts(scratch).1.chunks_mut(slabs)).filter(|_| self.planes() == 2);
        self.simd.vectorize(
            #[inline(always)]
            || {
                for (slab, wide) in rows.flat_map(|(slabs, wide)| slabs.iter().zip(wide)) {
                    let pairs: i16x16<Avx2> = u32x8::from_slice(self.simd, &slab.quads).bitcast();
                    (pairs << 8 >> 8).bitcast::<u32x8<Avx2>>().store_slice(&mut wide[0]);
                    (pairs >> 8).bitcast::<u32x8<Avx2>>().store_slice(&mut wide[1]);
                }
            },
        )
    }

    fn parts(scratch: &mut [u32]) -> (&mut [Plane], &mut [Wide]) {
        let (planes, wide) = scratch[..Many::SCRATCH_WORDS].split_at_mut(PLANES * size_of::<Plane>() / 4);
        (cast_slice_mut(planes), cast_slice_mut(wide))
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
        let (planes, wide) = Many::parts(scratch);
        let planes = &mut planes[..slabs * self.planes()];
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
        let rows = a.len().div_ceil(pitch);
        simd.vectorize(
            #[inline(always)]
            || {
                for row in (0..rows).step_by(ROWS) {
                    let lines: [_; ROWS] = std::array::from_fn(|more| (row + more).min(rows - 1));
                    let a = lines.map(|line| &a[line * pitch..][..slabs]);
                    let wide = || lines.map(|line| &wide[line * slabs..][..slabs]);
                    // SAFETY: the token shows that the machine has AVX2 and FMA.
                    let sums = unsafe {
                        match (self.planes(), layout.has_minimum) {
                            (1, _) => tile(a, planes, 1 << (layout.bits - 1)),
                            (_, false) => wide_tile::<false>(a, wide(), planes),
                            (_, true) => wide_tile::<true>(a, wide(), planes),
                        }
                    };
                    for (sums, row) in sums.iter().zip(row..rows) {
                        let (sums, slots) =
                            (f32x16::from_slice(simd, cast_slice(sums)), &mut out.sums[row * out.pitch..][..COLUMNS]);
                        if out.adds { sums + f32x16::from_slice(simd, slots) } else { sums }.store_slice(slots)
                    }
                }
            },
        )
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
                        for (plane, codes) in planes.iter_mut().zip([codes, codes >> 8]) {
                            plane.codes[quad][vector] = ((codes & 0x00ff_00ff).bitcast::<i16x16<Avx2>>() - 128).into();
                        }
                    } else {
                        planes[0].codes[quad][vector] = codes.into();
                    }
                });
                for part in 0..parts {
                    let group = if layout.is_nested() { slab * parts + part } else { 0 };
                    let scales = factors(simd, layout, record, 0, group, first);
                    let minima = if layout.has_minimum { factors(simd, layout, record, 1, group, first) } else { scales };
                    for vector in 0..2 {
                        planes[0].scales[part][vector] = scales[vector].into();
                        planes[0].minima[part][vector] = scales[vector].mul_add(centre, minima[vector]).into();
                    }
                }
            }
        },
    )
}

type Sums = [[__m256; 2]; ROWS];

/// Adds a part of a slab's integer sums to the float ones. `which` is the part's number among a slab's totals.
#[target_feature(enable = "avx2,fma")]
#[inline]
fn scale<const MINIMUM: bool>(
    sums: &mut [__m256; 2],
    dots: [__m256i; 2],
    a: &Slab,
    plane: &Plane,
    [part, which]: [usize; 2],
) {
    for vector in 0..2 {
        let scaled = _mm256_mul_ps(_mm256_cvtepi32_ps(dots[vector]), plane.scales[part][vector]);
        sums[vector] = _mm256_fmadd_ps(scaled, _mm256_set1_ps(a.scale), sums[vector]);
        if MINIMUM {
            sums[vector] = _mm256_fmadd_ps(plane.minima[part][vector], _mm256_set1_ps(a.totals[which]), sums[vector]);
        }
    }
}

/// The sums of a tile. Its codes are taken less `centre`.
#[target_feature(enable = "avx2,fma")]
#[inline(never)]
fn tile<const PARTS: usize, const MINIMUM: bool>(a: [&[Slab]; ROWS], planes: &[Plane], centre: i16) -> Sums {
    let (mut sums, a) = ([[_mm256_setzero_ps(); 2]; ROWS], a.map(|a| &a[..planes.len()]));
    for (index, plane) in planes.iter().enumerate() {
        for part in 0..PARTS {
            let (mut dots, which) = ([[_mm256_setzero_si256(); 2]; ROWS], if PARTS == 1 { 2 } else { part });
            for row in 0..ROWS {
                let negated = _mm256_set1_epi32(cast(a[row][index].pairs[which]));
                dots[row] = [_mm256_mullo_epi16(negated, _mm256_set1_epi16(centre)); 2];
            }
            unrolled!(step in [0 1 2 3 4 5 6 7] < 8 / PARTS => for row in 0..ROWS {
                let quad = (8 / PARTS * part + step) % 8;
                let bytes = _mm256_set1_epi32(a[row][index].quads[quad] as i32);
                for vector in 0..2 {
                    let products = _mm256_maddubs_epi16(plane.codes[quad][vector], bytes);
                    dots[row][vector] = settled(_mm256_add_epi16(dots[row][vector], products));
                }
            });
            for row in 0..ROWS {
                let dots = dots[row].map(|pairs| _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                scale::<MINIMUM>(&mut sums[row], dots, &a[row][index], plane, [part, which]);
            }
        }
    }
    sums
}

/// The same for codes in two planes.
#[target_feature(enable = "avx2,fma")]
#[inline(never)]
fn wide_tile<const MINIMUM: bool>(a: [&[Slab]; ROWS], wide: [&[Wide]; ROWS], planes: &[Plane]) -> Sums {
    let (mut sums, (planes, _)) = ([[_mm256_setzero_ps(); 2]; ROWS], planes.as_chunks::<2>());
    let (a, wide) = (a.map(|a| &a[..planes.len()]), wide.map(|wide| &wide[..planes.len()]));
    for (index, planes) in planes.iter().enumerate() {
        let mut dots = [[_mm256_setzero_si256(); 2]; ROWS];
        unrolled!(step < 16 => for row in 0..ROWS {
            let pair = _mm256_set1_epi32(wide[row][index][step / 8][step % 8] as i32);
            for vector in 0..2 {
                let products = _mm256_madd_epi16(planes[step / 8].codes[step % 8][vector], pair);
                dots[row][vector] = settled(_mm256_add_epi32(dots[row][vector], products));
            }
        });
        for row in 0..ROWS {
            scale::<MINIMUM>(&mut sums[row], dots[row], &a[row][index], &planes[0], [0, 2]);
        }
    }
    sums
}
