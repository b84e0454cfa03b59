//! The one arrangement in which devices hold quantised matrices.
//!
//! Rows are taken [`PANEL`] at a time. A panel is a list of *records*, each for a stretch of the depth, and a record is a
//! list of *lines* that have one number for each of the panel's rows:
//!
//! | lines | of | for |
//! |---|---|---|
//! | the outer scale, then the outer minimum, if scales are nested | f16 | the whole record |
//! | scales, then minima | [`Layout::scale`] | each group |
//! | codes | u32 | each [`SLAB`], as many as a code has bits |
//!
//! A shift and a mask turn a word of codes into a *quad*: the codes of four neighbouring depths, a byte each. That is what
//! the integer dot products of CPUs and GPUs take, and a vector of words is as many rows, so nothing is summed across lanes.

use half::{bf16, f16};

use crate::{DType, Result, ensure};

/// The rows in a panel.
pub const PANEL: usize = 32;
/// The depths whose codes share words.
pub const SLAB: usize = 32;
/// The levels of [`Levels::Table`].
pub const TABLE: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The most depths in a record, and the most groups.
pub(super) const MAX_SPAN: usize = 256;
const MAX_GROUPS: usize = 16;

/// The integer that a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    /// The code less this.
    Offset(u8),
    /// Its entry in [`TABLE`].
    Table,
}

/// How values are held: each is its code's level times its group's scale, plus the group's minimum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// In a code: 2 to 6, or 8.
    pub bits: usize,
    /// What codes stand for.
    pub levels: Levels,
    /// The depths that share a scale, a power of two from 16 to 256.
    pub group: usize,
    /// The type of scales and minima. With i8 they are *nested*: multiples of a record's outer ones.
    pub scale: DType,
    /// Whether there are minima.
    pub has_minimum: bool,
}

/// One row's share of a record. Scales are as they are stored, with each minimum after its scale.
#[derive(Clone)]
pub struct Record {
    pub(super) outer: [u32; 2],
    pub(super) scales: [[u32; 2]; MAX_GROUPS],
    pub(super) quads: [u32; MAX_SPAN / 4],
}

impl Default for Record {
    fn default() -> Self {
        Record { outer: [0; 2], scales: [[0; 2]; MAX_GROUPS], quads: [0; MAX_SPAN / 4] }
    }
}

impl Layout {
    /// Whether scales are multiples of outer ones.
    #[inline(always)]
    pub const fn is_nested(self) -> bool {
        matches!(self.scale, DType::I8)
    }

    /// The depths in a record.
    #[inline(always)]
    pub const fn span(self) -> usize {
        if self.is_nested() { MAX_SPAN } else { self.group }
    }

    /// One for scales, and one more for minima. `which` numbers them.
    #[inline(always)]
    pub const fn factors(self) -> usize {
        1 + self.has_minimum as usize
    }

    /// The byte of a record at which the line of outer scales or minima starts.
    #[inline(always)]
    pub const fn outer_line(self, which: usize) -> usize {
        if self.is_nested() { 2 * PANEL * which } else { 0 }
    }

    /// The same for a group's own. A line of scales follows the one before.
    #[inline(always)]
    pub const fn scale_line(self, which: usize, group: usize) -> usize {
        let groups = self.span() >> self.group.trailing_zeros();
        self.outer_line(self.factors()) + (which * groups + group) * PANEL * self.scale.size()
    }

    /// The same for a slab's first line of codes.
    #[inline(always)]
    pub const fn code_line(self, slab: usize) -> usize {
        self.scale_line(self.factors(), 0) + slab * self.bits * 4 * PANEL
    }

    /// The size of a record, a multiple of 64.
    #[inline(always)]
    pub const fn record_bytes(self) -> usize {
        self.code_line(self.span() / SLAB)
    }

    /// The widths of the low and the high part of a code of `bits` bits. A part of `w` bits fills `w` of a slab's lines,
    /// with `8 / w` quads in each, the first in the low bits of its bytes.
    #[inline(always)]
    pub const fn parts(bits: usize) -> [usize; 2] {
        [1 << bits.ilog2(), bits - (1 << bits.ilog2())]
    }

    /// Where a part of a slab's `quad`th quad is, if codes have that part: its line, the bit of each byte at which it
    /// starts there and the one at which it belongs, and the mask for it once it is in place.
    #[inline(always)]
    pub const fn field(bits: usize, part: usize, quad: usize) -> Option<(usize, [u32; 2], u32)> {
        let (width, below) = (Layout::parts(bits)[part], part * Layout::parts(bits)[0]);
        if width == 0 {
            return None;
        }
        let shifts = [(quad * width % 8) as u32, below as u32];
        Some((below + quad * width / 8, shifts, (((1 << width) - 1) << below) * 0x0101_0101))
    }

    /// The level of a code.
    #[inline(always)]
    pub fn level(self, code: u8) -> i32 {
        match self.levels {
            Levels::Offset(zero) => i32::from(code) - i32::from(zero),
            Levels::Table => TABLE[usize::from(code & 15)].into(),
        }
    }

    /// Writes one row of a record.
    #[inline(always)]
    pub fn put(self, from: &Record, row: usize, record: &mut [u8]) {
        let mut write = |line: usize, size: usize, word: u32| match size {
            1 => record[line + row] = word as u8,
            2 => record[line + 2 * row..][..2].copy_from_slice(&(word as u16).to_le_bytes()),
            _ => record[line + 4 * row..][..4].copy_from_slice(&word.to_le_bytes()),
        };
        for which in 0..self.factors() {
            if self.is_nested() {
                write(self.outer_line(which), 2, from.outer[which]);
            }
            for (group, scales) in from.scales[..self.span() / self.group].iter().enumerate() {
                write(self.scale_line(which, group), self.scale.size(), scales[which]);
            }
        }
        for (slab, quads) in from.quads[..self.span() / 4].as_chunks::<8>().0.iter().enumerate() {
            let mut words = [0; 8];
            for_each_quad(
                #[inline(always)]
                |index| {
                    let mut place = |field: Option<(usize, [u32; 2], u32)>| {
                        if let Some((line, [stored, wanted], mask)) = field {
                            words[line] |= (quads[index] & mask) >> wanted << stored;
                        }
                    };
                    place(Layout::field(self.bits, 0, index));
                    place(Layout::field(self.bits, 1, index));
                },
            );
            for (line, &word) in words[..self.bits].iter().enumerate() {
                write(self.code_line(slab) + line * 4 * PANEL, 4, word);
            }
        }
    }

    /// Copies one row of a panel to a row of another.
    pub fn copy_row(self, (from, from_row): (&[u8], usize), (to, row): (&mut [u8], usize)) {
        fn copy<const N: usize>(from: &[u8], from_row: usize, to: &mut [u8], row: usize) {
            for (from, to) in from.chunks_exact(N * PANEL).zip(to.chunks_exact_mut(N * PANEL)) {
                to[N * row..][..N].copy_from_slice(&from[N * from_row..][..N]);
            }
        }
        let [scales, codes, end] = [self.scale_line(0, 0), self.code_line(0), self.record_bytes()];
        let copy_scales = [copy::<1>, copy::<2>, copy::<4>][self.scale.size().ilog2() as usize];
        for (from, to) in from.chunks_exact(end).zip(to.chunks_exact_mut(end)) {
            copy::<2>(&from[..scales], from_row, &mut to[..scales], row);
            copy_scales(&from[scales..codes], from_row, &mut to[scales..codes], row);
            copy::<4>(&from[codes..], from_row, &mut to[codes..], row);
        }
    }

    /// The value at a row and depth of a panel.
    pub fn value(self, panel: &[u8], row: usize, depth: usize) -> f32 {
        let (record, depth) = (&panel[depth / self.span() * self.record_bytes()..], depth % self.span());
        let read = |line: usize, size: usize| {
            record[line + row * size..][..size].iter().rfold(0, |word, &byte| word << 8 | u32::from(byte))
        };
        let factor = |which: usize| {
            let own = number(self.scale, read(self.scale_line(which, depth / self.group), self.scale.size()));
            if self.is_nested() { number(DType::F16, read(self.outer_line(which), 2)) * own } else { own }
        };
        let fields = (0..2).filter_map(|part| Layout::field(self.bits, part, depth % SLAB / 4));
        let quad = fields.fold(0, |quad, (line, [stored, wanted], mask)| {
            quad | read(self.code_line(depth / SLAB) + line * 4 * PANEL, 4) >> stored << wanted & mask
        });
        let scaled = factor(0) * self.level(quad.to_le_bytes()[depth % 4]) as f32;
        if self.has_minimum { scaled + factor(1) } else { scaled }
    }
}

/// Visits the numbers of a slab's quads. In a loop, their shifts and masks would not become constants.
#[inline(always)]
pub(super) fn for_each_quad(mut visit: impl FnMut(usize)) {
    macro_rules! each {
        ($($index:literal)*) => { $(visit($index);)* };
    }
    each!(0 1 2 3 4 5 6 7);
}

/// The value of a stored scale.
pub(super) fn number(dtype: DType, stored: u32) -> f32 {
    match dtype {
        DType::I8 => (stored as i8).into(),
        DType::F16 => f16::from_bits(stored as u16).into(),
        DType::BF16 => bf16::from_bits(stored as u16).into(),
        _ => f32::from_bits(stored),
    }
}

/// The stored scale that is nearest to a value.
pub(super) fn stored(dtype: DType, value: f32) -> u32 {
    match dtype {
        DType::I8 => (value.round() as i8 as u8).into(),
        DType::F16 => f16::from_f32(value).to_bits().into(),
        DType::BF16 => bf16::from_f32(value).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// A matrix in a layout. Its last panel is filled up with rows of zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Packing {
    pub layout: Layout,
    pub rows: usize,
    pub depth: usize,
}

impl Packing {
    /// Fails unless the matrix has rows, and they are whole records.
    pub fn new(layout: Layout, rows: usize, depth: usize) -> Result<Packing> {
        let span = layout.span();
        ensure!(rows > 0 && depth > 0, "a quantised matrix cannot be empty");
        ensure!(depth.is_multiple_of(span), "rows of {depth} values are not whole blocks of {span}");
        Ok(Packing { layout, rows, depth })
    }

    /// The number of panels.
    pub fn panels(self) -> usize {
        self.rows.div_ceil(PANEL)
    }

    /// The size of each.
    pub fn panel_bytes(self) -> usize {
        self.depth / self.layout.span() * self.layout.record_bytes()
    }

    /// The size of the matrix, in words.
    pub fn words(self) -> usize {
        self.panels() * self.panel_bytes() / 4
    }

    /// Fills a panel's first `rows` rows with what `make(row, index, record)` leaves for each of their records.
    #[inline(always)]
    pub(super) fn fill(self, rows: usize, panel: &mut [u8], mut make: impl FnMut(usize, usize, &mut Record)) {
        let mut record = Record::default();
        for (index, bytes) in panel.chunks_exact_mut(self.layout.record_bytes()).enumerate() {
            for row in 0..rows {
                make(row, index, &mut record);
                self.layout.put(&record, row, bytes);
            }
        }
    }
}
