//! Reads quantised weights, a slab of a few neighbouring rows at a time; see [`tilewright_graph::packed::Layout`].
//!
//! Fetching only loads, and decoding only computes, so that other work can go between them.

use std::ops::Range;

use tilewright_graph::DType;
use tilewright_graph::packed::{Layout, Levels, PANEL, Packing, SLAB, TABLE};
use tilewright_kernel::{Array, Val};

/// One row, or four, of a packed matrix.
#[derive(Clone, Copy)]
pub struct Rows<'k> {
    array: Array<'k>,
    pub layout: Layout,
    /// The first word of their panel, and the first one's place in it.
    start: Val<'k>,
    place: Val<'k>,
    count: usize,
}

impl<'k> Rows<'k> {
    /// The `count` rows from `first`, a multiple of that, in the matrix at the word `start`. Rows past the last panel are
    /// those of the last panel.
    pub fn new(array: Array<'k>, packing: Packing, start: Val<'k>, first: Val<'k>, count: usize) -> Self {
        let k = start.builder();
        let size = |size: usize| k.argument(DType::U32, size as u32);
        let panel = (first / PANEL as u32).min(size(packing.panels() - 1));
        let start = start + panel * size(packing.panel_bytes() / 4);
        Rows { array, layout: packing.layout, start, place: first % PANEL as u32, count }
    }

    /// The scales that a slab has.
    pub fn parts(&self) -> usize {
        SLAB.div_ceil(self.layout.group)
    }

    /// The words that hold the rows' numbers in a line of this type.
    fn words(&self, dtype: DType) -> usize {
        (self.count * dtype.size()).div_ceil(4)
    }

    /// The same for all of a slab's scales, or all its minima.
    fn factor_words(&self) -> [usize; 2] {
        [if self.layout.is_nested() { self.words(DType::F16) } else { 0 }, self.parts() * self.words(self.layout.scale)]
    }

    /// A slab's lines of codes, and then for scales and for minima the outer line and each part's own.
    pub fn fetch(&self, slab: Val<'k>) -> Vec<Val<'k>> {
        let (layout, per_record) = (self.layout, (self.layout.span() / SLAB) as u32);
        let (record, within) = (self.start + slab / per_record * (layout.record_bytes() / 4) as u32, slab % per_record);
        // The line that is at byte `first` for a record's first slab, and `step` bytes on for each after it.
        let line = |first: usize, step: usize, dtype: DType| {
            let at = record + self.place / (4 / dtype.size()) as u32 + within * (step / 4) as u32;
            self.array.load(at + (first / 4) as u32, self.words(dtype) as u32, None)
        };
        let codes = (0..layout.bits)
            .map(|index| line(layout.code_line(0) + index * 4 * PANEL, layout.bits * 4 * PANEL, DType::U32));
        let mut fetched: Vec<_> = codes.flatten().collect();
        for which in 0..layout.factors() {
            if layout.is_nested() {
                fetched.extend(line(layout.outer_line(which), 0, DType::F16));
            }
            let step = SLAB / layout.group * PANEL * layout.scale.size();
            fetched.extend((0..self.parts()).flat_map(|part| line(layout.scale_line(which, part), step, layout.scale)));
        }
        fetched
    }

    fn number(&self, words: &[Val<'k>], row: usize, dtype: DType) -> Val<'k> {
        let (per_word, bits) = (4 / dtype.size(), 8 * dtype.size() as u32);
        let shift = if self.count == 1 { self.place % per_word as u32 * bits } else { self.start.builder().uint(0) };
        (words[row / per_word] >> shift).element(dtype, (row % per_word) as u32)
    }

    /// A row's scale or minimum for each part of a slab: a float, and if scales are nested an i32 that it is multiplied by.
    pub fn factor(&self, fetched: &[Val<'k>], row: usize, which: usize) -> (Val<'k>, Option<Vec<Val<'k>>>) {
        let (layout, [outer, own]) = (self.layout, self.factor_words());
        let words = &fetched[layout.bits * self.count + which * (outer + own)..][..outer + own];
        let own = Vec::from_iter(
            words[outer..].chunks(own / self.parts()).map(|words| self.number(words, row, layout.scale)),
        );
        if layout.is_nested() { (self.number(words, row, DType::F16), Some(own)) } else { (own[0], None) }
    }

    /// What [`Rows::quad`]'s bytes are above their levels.
    pub fn offset(&self) -> u32 {
        match self.layout.levels {
            Levels::Offset(zero) => zero.into(),
            Levels::Table => 128,
        }
    }

    /// Four neighbouring levels of a row, as unsigned bytes.
    pub fn quad(&self, fetched: &[Val<'k>], row: usize, quad: usize) -> Val<'k> {
        let fields = (0..2).filter_map(|part| Layout::field(self.layout.bits, part, quad));
        let parts = fields.map(|(line, [stored, wanted], mask)| {
            let word = fetched[line * self.count + row];
            if self.layout.levels == Levels::Table {
                // A word's nibbles belong to its two quads in turn.
                return look_up(word).pick_bytes(look_up(word >> 16), if stored == 0 { 0x6420 } else { 0x7531 });
            }
            (if stored >= wanted { word >> (stored - wanted) } else { word << (wanted - stored) }) & mask
        });
        parts.reduce(|low, high| low | high).expect("codes have a low part")
    }

    /// The same times a power of two, and its logarithm. That saves four-bit codes their shift.
    pub fn raised_quad(&self, fetched: &[Val<'k>], row: usize, quad: usize) -> (Val<'k>, u32) {
        match Layout::field(self.layout.bits, 0, quad) {
            Some((line, [stored, _], mask)) if self.layout.bits == 4 && self.layout.levels != Levels::Table => {
                (fetched[line * self.count + row] & (mask << stored), stored)
            }
            _ => (self.quad(fetched, row, quad), 0),
        }
    }

    /// Some of a row's values, to within 1/512 of a step between levels.
    pub fn values(&self, fetched: &[Val<'k>], row: usize, depths: Range<usize>) -> Vec<Val<'k>> {
        /// As the second byte of this float, a byte adds its own value.
        const BASE: f32 = 32768.0;
        let k = self.start.builder();
        let value = |depth: usize| {
            let factor = |which: usize| match self.factor(fetched, row, which) {
                (outer, Some(multiples)) => outer * multiples[depth * self.parts() / SLAB].cast(DType::F32),
                (factor, None) => factor,
            };
            let minimum = if self.layout.has_minimum { factor(1) } else { k.float(0.0) };
            let raised =
                self.quad(fetched, row, depth / 4).pick_bytes(BASE.to_bits(), 0x7404 | (depth as u32 % 4) << 4);
            let (raised, excess) = (raised.bitcast(DType::F32), BASE + self.offset() as f32);
            raised.mul_add(factor(0), factor(0).mul_add(k.float(-excess), minimum))
        };
        depths.map(value).collect()
    }
}

/// Floats as bf16, two to a word.
pub fn pairs<'k>(values: &[Val<'k>]) -> Vec<Val<'k>> {
    values.chunks(2).map(|pair| pair[0].pack(DType::BF16, pair[1])).collect()
}

/// The table's entries, plus 128, for a word's lowest four nibbles.
fn look_up(nibbles: Val) -> Val {
    let table = Vec::from_iter(
        TABLE.as_chunks().0.iter().map(|levels| u32::from_le_bytes(levels.map(|level| level as u8 ^ 0x80))),
    );
    let [low, high] = [0, 2].map(|i| nibbles.builder().uint(table[i]).pick_bytes(table[i + 1], nibbles & 0x7777));
    low.pick_bytes(high, (nibbles & 0x8888) >> 1 | 0x3210)
}
