//! The micro-kernel for quantised weights: a few rows of bytes times one panel.
//!
//! A group's products are summed as integers, four depths to an instruction with the left operand's quad broadcast, and
//! are then scaled and added to float sums. Codes stay unsigned: the integer sums start from what their offset takes away.
// Plain counted loops are what keeps every sum in a register.
#![allow(clippy::needless_range_loop)]

use fearless_simd::prelude::*;
use tilewright_graph::DType;
use tilewright_graph::packed::{Layout, Levels, PANEL, SLAB};

use crate::kernels::bytes::{self, Dots};
use crate::kernels::micro::{Out, READ_AHEAD};
use crate::memory::prefetch;

/// [`SLAB`] values of the left operand, as multiples of a scale.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Slab {
    pub(super) quads: [u32; SLAB / 4],
    /// For the first half, the second and both: the multiples' sum, negated, and the sum of the values they stand for.
    negated: [i32; 3],
    pub(super) totals: [f32; 3],
    /// The negated sums again, of the first two multiples of each quad and of the last two.
    pub(super) pairs: [[i16; 2]; 3],
    pub(super) scale: f32,
}

impl Slab {
    /// Takes these values. One that is not finite makes the scale so.
    #[inline(always)]
    pub fn round<S: Simd>(&mut self, simd: S, values: &[f32; SLAB]) {
        use fearless_simd::{f32x16, i32x16, u32x16};
        /// Adding this leaves a float no bits for a fraction.
        const WHOLE: f32 = (3 << 22) as f32;
        /// Its reciprocal is finite.
        const LEAST: f32 = 1e-36;
        let (low, high) = (f32x16::from_slice(simd, &values[..16]), f32x16::from_slice(simd, &values[16..]));
        let sizes = low.abs().bitcast::<u32x16<S>>().max(high.abs().bitcast::<u32x16<S>>());
        let largest = f32::from_bits(sizes.reduce_max().max(LEAST.to_bits()));
        let inverse = 127.0 / largest;
        self.scale = largest * (1.0 / 127.0);
        let bytes = bytemuck::cast_mut::<_, [[i8; 16]; 2]>(&mut self.quads);
        for (half, values) in [low, high].into_iter().enumerate() {
            let multiples = (values * inverse + WHOLE).bitcast::<i32x16<S>>() - WHOLE.to_bits() as i32;
            bytes[half] = bytes::narrow(simd, multiples);
            // The last two of each quad are summed in the upper half of a word.
            let both = (multiples * i32x16::from_fn(simd, |lane| -1 << (8 * (lane & 2)))).reduce_sum();
            self.pairs[half] = [both as i16, (both.wrapping_add(1 << 15) >> 16) as i16];
            self.negated[half] = i32::from(self.pairs[half][0]) + i32::from(self.pairs[half][1]);
        }
        self.pairs[2] = [0, 1].map(|pair| self.pairs[0][pair].wrapping_add(self.pairs[1][pair]));
        self.negated[2] = self.negated[0].wrapping_add(self.negated[1]);
        for index in 0..3 {
            self.totals[index] = self.negated[index] as f32 * -self.scale;
        }
    }
}

/// The most rows in a tile, for vectors of this many lanes.
pub const fn max_rows(lanes: usize) -> usize {
    match lanes {
        16 => 6,
        8 => 4,
        _ if cfg!(target_arch = "aarch64") => 4,
        _ => 2,
    }
}

pub struct Job<'a> {
    pub layout: Layout,
    /// Row `r` starts at `r * pitch`.
    pub a: &'a [Slab],
    pub pitch: usize,
    pub rows: usize,
    pub records: &'a [u8],
    /// The records may not be in cache.
    pub streams: bool,
    /// See [`crate::Isa::has_dot`].
    pub has_dot: bool,
}

/// What a kernel knows of the scales: that they are nested, that they are an f16 for each slab, or nothing.
const NESTED: u8 = 0;
const HALF: u8 = 1;
const ANY: u8 = 2;

/// `out` has room for [`max_rows`] rows.
pub fn multiply<S: Simd>(simd: S, job: &Job, out: Out) {
    fn coded<S: Simd, const BITS: usize, const MINIMUM: bool, const TABLE: bool, const SCALE: u8>(
        rows: usize,
    ) -> fn(S, &Job, Out) {
        match rows {
            5.. if const { max_rows(S::f32s::LEN) > 4 } => sized::<S, BITS, MINIMUM, TABLE, SCALE, 6>,
            3.. if const { max_rows(S::f32s::LEN) > 2 } => sized::<S, BITS, MINIMUM, TABLE, SCALE, 4>,
            1 => sized::<S, BITS, MINIMUM, TABLE, SCALE, 1>,
            _ => sized::<S, BITS, MINIMUM, TABLE, SCALE, 2>,
        }
    }
    let kernel = match (job.layout.bits, job.layout.has_minimum, job.layout.scale) {
        (.., DType::I8) if job.layout.levels == Levels::Table => coded::<S, 4, false, true, NESTED>,
        (.., DType::F16) if job.layout.levels == Levels::Table => coded::<S, 4, false, true, HALF>,
        (2, true, DType::I8) => coded::<S, 2, true, false, NESTED>,
        (3, false, DType::I8) => coded::<S, 3, false, false, NESTED>,
        (4, false, DType::F16) => coded::<S, 4, false, false, HALF>,
        (4, true, DType::I8) => coded::<S, 4, true, false, NESTED>,
        (4, true, _) => coded::<S, 4, true, false, ANY>,
        (5, false, DType::F16) => coded::<S, 5, false, false, HALF>,
        (5, true, DType::I8) => coded::<S, 5, true, false, NESTED>,
        (5, true, DType::F16) => coded::<S, 5, true, false, HALF>,
        (6, false, DType::I8) => coded::<S, 6, false, false, NESTED>,
        (8, false, DType::F16) => coded::<S, 8, false, false, HALF>,
        (8, true, _) => coded::<S, 8, true, false, ANY>,
        _ => unreachable!("no format has {:?}", job.layout),
    };
    kernel(job.rows)(simd, job, out);
}

fn sized<S: Simd, const BITS: usize, const MINIMUM: bool, const TABLE: bool, const SCALE: u8, const ROWS: usize>(
    simd: S,
    job: &Job,
    out: Out,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            // Each call becomes a loop of its own.
            let sums = match cfg!(target_arch = "aarch64") && job.has_dot {
                true => sums::<S, BITS, MINIMUM, TABLE, SCALE, ROWS>(simd, job, true),
                false => sums::<S, BITS, MINIMUM, TABLE, SCALE, ROWS>(simd, job, false),
            };
            let lanes = S::f32s::LEN;
            for row in 0..ROWS {
                for vector in 0..PANEL / lanes {
                    let (sum, slot) = (sums[row][vector], &mut out.sums[row * out.pitch + vector * lanes..][..lanes]);
                    if out.adds { sum + S::f32s::from_slice(simd, slot) } else { sum }.store_slice(slot);
                }
            }
        },
    )
}

/// Runs the body with a constant in place of the loop's counter, since compilers do not unroll bodies this long.
macro_rules! unrolled {
    ($name:ident in [$($value:literal)*] below $count:expr => $body:block) => {$(
        if const { $value < $count } {
            let $name: usize = $value;
            $body
        }
    )*};
}

#[inline(always)]
fn sums<S: Simd, const BITS: usize, const MINIMUM: bool, const TABLE: bool, const SCALE: u8, const ROWS: usize>(
    simd: S,
    job: &Job,
    has_dot: bool,
) -> [[S::f32s; PANEL / 4]; ROWS] {
    // Codes of these widths come with a scale for each half of a slab.
    let (lanes, parts) = (S::f32s::LEN, if matches!(BITS, 2 | 3 | 6) { 2 } else { 1 });
    let (scale, group) = match SCALE {
        NESTED => (DType::I8, SLAB / parts),
        HALF => (DType::F16, SLAB),
        _ => (job.layout.scale, job.layout.group),
    };
    let layout = Layout { bits: BITS, has_minimum: MINIMUM, scale, group, ..job.layout };
    assert!(layout == job.layout && layout.is_nested() == (SCALE == NESTED));
    assert_eq!(layout.group.min(SLAB), SLAB / parts);
    let (size, per_record, width) = (layout.record_bytes(), layout.span() / SLAB, if TABLE { 8 } else { BITS });
    let count = job.records.len() / size * per_record;
    let mut a = [job.a; ROWS];
    for (row, a) in a.iter_mut().enumerate() {
        *a = &job.a[row.min(job.rows - 1) * job.pitch..][..count];
    }
    let (mut sums, mut record) = ([[S::f32s::splat(simd, 0.0); PANEL / 4]; ROWS], job.records);
    for index in 0..count {
        let slab = index & (per_record - 1);
        let (lines, _) = record[layout.code_line(slab)..][..BITS * 4 * PANEL].as_chunks::<{ 4 * PANEL }>();
        if ROWS <= 2 || job.streams {
            prefetch(lines, READ_AHEAD, BITS * 4 * PANEL);
            let head = if layout.is_nested() { 64 * parts * slab } else { 0 };
            prefetch(record, READ_AHEAD.next_multiple_of(size) + head, 64 * (parts + usize::from(MINIMUM)));
        }
        unrolled!(pair in [0 1 2 3] below PANEL / 2 / S::f32s::LEN => {
            let first = 2 * pair * lanes;
            unrolled!(part in [0 1] below 1 + matches!(BITS, 2 | 3 | 6) as usize => {
                let which = if parts == 1 { 2 } else { part };
                let mut dots = [[Dots::new(simd, 0, width, false); 2]; ROWS];
                for row in 0..ROWS {
                    dots[row] = [Dots::new(simd, a[row][index].negated[which], width, !MINIMUM); 2];
                }
                unrolled!(step in [0 1 2 3 4 5 6 7] below 8 >> matches!(BITS, 2 | 3 | 6) as usize => {
                    let quad = (4 * part + step) % 8;
                    let codes = [quads::<S, BITS, TABLE>(simd, lines, first, quad), quads::<S, BITS, TABLE>(simd, lines, first + lanes, quad)];
                    for row in 0..ROWS {
                        for vector in 0..2 {
                            dots[row][vector].add(simd, codes[vector], a[row][index].quads[quad], width, step, has_dot);
                        }
                    }
                });
                let group = if layout.is_nested() { slab * parts + part } else { 0 };
                let scales = factors(simd, layout, record, 0, group, first);
                for row in 0..ROWS {
                    for vector in 0..2 {
                        let sum = &mut sums[row][2 * pair + vector];
                        *sum = dots[row][vector].total(simd).mul_add(scales[vector] * a[row][index].scale, *sum);
                    }
                }
                if MINIMUM {
                    let minima = factors(simd, layout, record, 1, group, first);
                    for row in 0..ROWS {
                        for vector in 0..2 {
                            let sum = &mut sums[row][2 * pair + vector];
                            *sum = minima[vector].mul_add(a[row][index].totals[which], *sum);
                        }
                    }
                }
            });
        });
        if slab + 1 == per_record {
            record = &record[size..];
        }
    }
    sums
}

/// A quad of each of a vector of rows from the `first`th, as unsigned bytes.
#[inline(always)]
pub(super) fn quads<S: Simd, const BITS: usize, const TABLE: bool>(
    simd: S,
    lines: &[[u8; 4 * PANEL]],
    first: usize,
    quad: usize,
) -> S::u32s {
    let mut codes = S::u32s::splat(simd, 0);
    for part in 0..2 {
        if let Some((line, [stored, wanted], mask)) = Layout::field(BITS, part, quad) {
            let words: S::u32s = S::u8s::from_slice(simd, &lines[line][4 * first..][..S::u8s::LEN]).bitcast();
            codes |= if stored >= wanted { words >> (stored - wanted) } else { words << (wanted - stored) } & mask;
        }
    }
    if TABLE { bytes::look_up(simd, codes) } else { codes }
}

/// A group's scales or minima, for two vectors of rows from the `first`th.
#[inline(always)]
pub(super) fn factors<S: Simd>(
    simd: S,
    layout: Layout,
    record: &[u8],
    which: usize,
    group: usize,
    first: usize,
) -> [S::f32s; 2] {
    #[inline(always)]
    fn pair<S: Simd>(simd: S, dtype: DType, line: &[u8], first: usize) -> [S::f32s; 2] {
        let (low, high) =
            line[first * dtype.size()..][..2 * S::f32s::LEN * dtype.size()].split_at(S::f32s::LEN * dtype.size());
        [bytes::widen(simd, dtype, low), bytes::widen(simd, dtype, high)]
    }
    let line = &record[layout.scale_line(which, group)..];
    match layout.scale {
        DType::I8 => {
            let (own, outer) = (
                pair(simd, DType::I8, line, first),
                pair(simd, DType::F16, &record[layout.outer_line(which)..], first),
            );
            [own[0] * outer[0], own[1] * outer[1]]
        }
        DType::F16 => pair(simd, DType::F16, line, first),
        DType::BF16 => pair(simd, DType::BF16, line, first),
        _ => pair(simd, DType::F32, line, first),
    }
}
