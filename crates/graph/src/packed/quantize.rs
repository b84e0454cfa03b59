//! Makes packed panels from floats, or from nothing. Both follow the layout alone.

use super::layout::{number, stored};
use super::{Layout, Levels, PANEL, Packing, Record, TABLE};
use crate::DType;

/// How many steps wider than a group's range each grid that is tried is. A wider one clips the extremes.
const STRETCHES: [f32; 7] = [0.0, -0.6, -0.3, 0.3, 0.6, 0.9, -0.9];
/// Sums are kept in this many parts, which lets them be vectorised.
const LANES: usize = 8;

struct Quantizer {
    layout: Layout,
    /// The lowest and the highest level.
    ends: [f32; 2],
    /// For a table, the code that is nearest to each half step from the lowest level.
    nearest: Vec<u8>,
}

impl Quantizer {
    fn new(layout: Layout) -> Self {
        let ends = [0, ((1 << layout.bits) - 1) as u8].map(|code| layout.level(code) as f32);
        let distance = |code: u8, half: i32| (4 * (layout.level(code) - i32::from(TABLE[0])) - 2 * half - 1).abs();
        let halves = 0..if layout.levels == Levels::Table { 512 } else { 0 };
        let nearest = halves.filter_map(|half| (0..16).min_by_key(|&code| distance(code, half)));
        Quantizer { layout, ends, nearest: nearest.collect() }
    }

    /// The codes whose values are nearest to these, and their levels.
    #[inline(always)]
    fn round(&self, values: &[f32; LANES], [scale, minimum]: [f32; 2]) -> ([u8; LANES], [f32; LANES]) {
        /// Adding this leaves a float no bits for a fraction.
        const WHOLE: f32 = (1 << 23) as f32;
        let (inverse, top) = (if scale == 0.0 { 0.0 } else { 1.0 / scale }, self.ends[1] - self.ends[0]);
        let (mut codes, mut levels) = ([0; LANES], [0.0; LANES]);
        for lane in 0..LANES {
            let steps = (values[lane] - minimum) * inverse - self.ends[0];
            let steps = if steps > 0.0 { steps } else { 0.0 };
            levels[lane] = if steps < top { steps } else { top };
        }
        if self.nearest.is_empty() {
            for lane in 0..LANES {
                let whole = levels[lane] + WHOLE;
                (codes[lane], levels[lane]) = (whole.to_bits() as u8, whole - WHOLE + self.ends[0]);
            }
        } else {
            codes = levels.map(|steps| self.nearest[(2.0 * steps) as usize]);
            levels = codes.map(|code| self.layout.level(code) as f32);
        }
        (codes, levels)
    }

    /// A group's scale and minimum: of a few grids, each refitted by least squares, the one with the least error.
    fn fit(&self, values: &[f32]) -> [f32; 2] {
        let (low, high) = values.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
        let (count, total) = (values.len() as f32, values.iter().sum::<f32>());
        let mean = if self.layout.has_minimum { total / count } else { 0.0 };
        let mut best = (0.0, [0.0, mean]);
        for stretch in &STRETCHES[..if self.layout.bits == 8 { 1 } else { STRETCHES.len() }] {
            let grid = if self.layout.has_minimum {
                let scale = (high - low) / (self.ends[1] + stretch);
                [scale, low + 0.5 * stretch * scale]
            } else {
                // The value that is farthest from zero gets the level that is.
                [if -low > high { low } else { high } / (self.ends[0] * (1.0 + stretch / self.half())), 0.0]
            };
            let mut sums = [[0.0; LANES]; 3];
            for values in values.as_chunks().0 {
                let (_, levels) = self.round(values, grid);
                for lane in 0..LANES {
                    sums[0][lane] += levels[lane];
                    sums[1][lane] += levels[lane] * levels[lane];
                    sums[2][lane] += levels[lane] * (values[lane] - mean);
                }
            }
            let [levels, squares, products] = sums.map(|parts| parts.iter().sum::<f32>());
            let centre = if self.layout.has_minimum { levels / count } else { 0.0 };
            let scale = products / (squares - centre * levels);
            // What the fit takes off the squared error.
            if scale.is_finite() && scale * products > best.0 {
                best = (scale * products, [scale, mean - scale * centre]);
            }
        }
        best.1
    }

    fn half(&self) -> f32 {
        (1 << (self.layout.bits - 1)) as f32
    }

    /// Returns whether the values and their scales are finite.
    fn record(&self, values: &[f32], record: &mut Record) -> bool {
        let (layout, mut fits, mut outer) = (self.layout, [[0.0; 2]; 16], [1.0; 2]);
        fits.iter_mut().zip(values.chunks(layout.group)).for_each(|(fit, group)| *fit = self.fit(group));
        for which in (0..2).filter(|_| layout.is_nested()) {
            let largest = fits.iter().fold(0f32, |largest, fit| largest.max(fit[which].abs()));
            // Rounded up, since the smallest f16 values are far apart and the multiples must reach the largest.
            record.outer[which] = (stored(DType::F16, largest / 127.0) + 1).min(0x7c00);
            outer[which] = number(DType::F16, record.outer[which]);
        }
        let mut is_finite = values.iter().fold(true, |all, value| all & value.is_finite());
        let codes = bytemuck::cast_slice_mut::<u32, u8>(&mut record.quads).chunks_mut(layout.group);
        for (((values, codes), fit), scales) in values.chunks(layout.group).zip(codes).zip(fits).zip(&mut record.scales)
        {
            *scales = [0, 1].map(|which| stored(layout.scale, fit[which] / outer[which]));
            let grid = [0, 1].map(|which| outer[which] * number(layout.scale, scales[which]));
            is_finite &= (grid[0] + grid[1]).is_finite();
            for (values, codes) in values.as_chunks().0.iter().zip(codes.as_chunks_mut().0) {
                *codes = self.round(values, grid).0;
            }
        }
        is_finite
    }
}

impl Packing {
    /// Fills a panel from whole rows of floats. Returns false if some are not finite, or too large for the scales.
    pub fn quantize(self, rows: &[f32], panel: &mut [u8]) -> bool {
        let (quantizer, span, mut is_finite) = (Quantizer::new(self.layout), self.layout.span(), true);
        self.fill(rows.len() / self.depth, panel, |row, index, record| {
            is_finite &= quantizer.record(&rows[row * self.depth + index * span..][..span], record);
        });
        is_finite
    }

    /// Fills a panel with random values around zero, of about this standard deviation.
    pub fn randomize(self, deviation: f32, seed: u64, panel: &mut [u8]) {
        let (layout, mut state) = (self.layout, seed);
        // SplitMix64.
        let mut next = || {
            state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
            let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            mixed ^ mixed >> 31
        };
        let [low, high] = Quantizer::new(layout).ends;
        let step = deviation * 12f32.sqrt() / (high - low) * (1.0 - 0.5f32.powi(layout.bits as i32));
        let factors = [step, -step * (low + high) / 2.0];
        // Each group's factors are these times one of a few multiples, of either sign.
        let unit = if layout.is_nested() { [16.0; 2] } else { factors };
        let choices = [-1.25, -1.0, -0.875, -0.75, 0.75, 0.875, 1.0, 1.25];
        let choices = choices.map(|multiple| unit.map(|unit| stored(layout.scale, unit * multiple).to_le_bytes()));
        let (outer, size) = (factors.map(|factor| stored(DType::F16, factor / 16.0) as u16), layout.scale.size());
        let scales = PANEL * layout.span() / layout.group;
        for record in panel.chunks_exact_mut(layout.record_bytes()) {
            let (head, codes) = record.split_at_mut(layout.code_line(0));
            codes.as_chunks_mut().0.iter_mut().for_each(|bytes| *bytes = next().to_le_bytes());
            let (outer_lines, lines) = head.split_at_mut(layout.scale_line(0, 0));
            for (line, outer) in outer_lines.chunks_mut(2 * PANEL).zip(outer) {
                line.as_chunks_mut().0.fill(outer.to_le_bytes());
            }
            for index in 0..scales {
                for (which, bytes) in choices[next() as usize % choices.len()][..layout.factors()].iter().enumerate() {
                    (0..size).for_each(|byte| lines[(which * scales + index) * size + byte] = bytes[byte]);
                }
            }
        }
    }
}
