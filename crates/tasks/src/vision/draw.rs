//! Boxes and their labels on a photo.

use font8x8::{BASIC_FONTS, LATIN_FONTS, UnicodeFonts};
use image::Rgb;

use super::{Detection, Photo};

/// Dark enough for white text.
const COLOURS: [[u8; 3]; 8] = [
    [214, 39, 40],
    [31, 100, 200],
    [20, 140, 60],
    [200, 95, 0],
    [130, 70, 190],
    [0, 135, 145],
    [195, 40, 140],
    [110, 110, 0],
];
/// The side of a letter, in dots.
const LETTER: u32 = 8;

impl Photo {
    /// Draws each box, with its name and confidence. The first comes out on top.
    pub fn draw(&mut self, detections: &[Detection]) {
        let (width, height) = self.0.dimensions();
        let dot = (width.max(height) / 600).max(1);
        for detection in detections.iter().rev() {
            let [left, top, right, bottom] = detection.corners.map(|at| (at.round() as u32).min(width.max(height)));
            let (colour, line) = (COLOURS[detection.class % COLOURS.len()], dot + 1);
            self.paint([left, top, right, top + line], colour);
            self.paint([left, bottom.saturating_sub(line), right, bottom], colour);
            self.paint([left, top, left + line, bottom], colour);
            self.paint([right.saturating_sub(line), top, right, bottom], colour);

            let label = format!("{:.40} {:.2}", detection.name, detection.confidence);
            let (wide, high) = ((label.chars().count() as u32 * LETTER + 2) * dot, (LETTER + 2) * dot);
            let (x, y) = (left.min(width.saturating_sub(wide)), top.checked_sub(high).unwrap_or(top));
            self.paint([x, y, x + wide, y + high], colour);
            for (index, letter) in (0..).zip(label.chars()) {
                let glyph =
                    BASIC_FONTS.get(letter).or(LATIN_FONTS.get(letter)).or(BASIC_FONTS.get('?')).unwrap_or_default();
                for at in (0..LETTER * LETTER).filter(|at| glyph[(at / LETTER) as usize] >> (at % LETTER) & 1 == 1) {
                    let (x, y) = (x + (1 + index * LETTER + at % LETTER) * dot, y + (1 + at / LETTER) * dot);
                    self.paint([x, y, x + dot, y + dot], [255; 3]);
                }
            }
        }
    }

    fn paint(&mut self, [left, top, right, bottom]: [u32; 4], colour: [u8; 3]) {
        for y in top..bottom.min(self.0.height()) {
            (left..right.min(self.0.width())).for_each(|x| self.0.put_pixel(x, y, Rgb(colour)));
        }
    }
}
