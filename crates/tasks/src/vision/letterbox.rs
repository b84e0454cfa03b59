//! Fits a frame into a detector's input, with grey bars around it.
//!
//! YOLO models are trained on OpenCV's bilinear scaling, which takes two taps a side however much it shrinks, in
//! 11-bit fixed point. Image libraries smooth instead, which changes the scores, so this rounds as OpenCV does.

use super::Frame;

const GREY: u8 = 114;
const ONE: f32 = 2048.0;

/// Where a frame goes. Each pair is a height and a width, or y and x.
#[derive(Clone, Copy, Debug)]
pub(super) struct Letterbox {
    pub size: [usize; 2],
    original: [usize; 2],
    scaled: [usize; 2],
    start: [usize; 2],
}

impl Letterbox {
    /// With a `stride` the bars shrink by whole strides.
    pub fn new(original: [usize; 2], most: [usize; 2], stride: Option<usize>) -> Letterbox {
        let gain = f64::min(most[0] as f64 / original[0] as f64, most[1] as f64 / original[1] as f64);
        let scaled = original.map(|side| ((side as f64 * gain).round_ties_even() as usize).max(1));
        let bars = [0, 1].map(|axis| (most[axis] - scaled[axis]) % stride.unwrap_or(usize::MAX));
        Letterbox {
            size: [0, 1].map(|axis| scaled[axis] + bars[axis]),
            original,
            scaled,
            start: bars.map(|bars| bars / 2),
        }
    }

    /// The input's pixels, as [height, width, 3].
    pub fn fill(&self, frame: Frame) -> Vec<u8> {
        let mut pixels = vec![GREY; self.size[0] * self.size[1] * 3];
        let columns: Vec<_> = self.taps(1).collect();
        for (line, (rows, down)) in pixels.chunks_mut(self.size[1] * 3).skip(self.start[0]).zip(self.taps(0)) {
            let (rows, line) = (rows.map(|y| frame.row(y)), &mut line.as_chunks_mut::<3>().0[self.start[1]..]);
            if self.scaled == self.original {
                line[..self.scaled[1]].copy_from_slice(rows[0]);
                continue;
            }
            for (pixel, &([left, right], across)) in line.iter_mut().zip(&columns) {
                let part = |row: usize, channel: usize| {
                    let [left, right] = [rows[row][left][channel], rows[row][right][channel]].map(i32::from);
                    (((left * across[0] + right * across[1]) >> 4) * down[row]) >> 16
                };
                *pixel = [0, 1, 2].map(|channel| ((part(0, channel) + part(1, channel) + 2) >> 2) as u8);
            }
        }
        pixels
    }

    /// The two neighbours of each scaled position along an axis, and their weights.
    fn taps(&self, axis: usize) -> impl Iterator<Item = ([usize; 2], [i32; 2])> {
        let (last, step) = (self.original[axis] - 1, 1.0 / (self.scaled[axis] as f64 / self.original[axis] as f64));
        (0..self.scaled[axis]).map(move |index| {
            let at = ((index as f64 + 0.5) * step - 0.5) as f32;
            let (below, share) = (at.floor(), at - at.floor());
            let neighbours = [below, below + 1.0].map(|position| (position as usize).min(last));
            (neighbours, [1.0 - share, share].map(|weight| (weight * ONE).round_ties_even() as i32))
        })
    }

    /// A box's left, top, right and bottom in the frame's own pixels, cut to its edges.
    pub fn restore(&self, corners: [f32; 4]) -> [f32; 4] {
        std::array::from_fn(|index| {
            let axis = 1 - index % 2;
            let (side, gain) = (self.original[axis] as f32, self.scaled[axis] as f32 / self.original[axis] as f32);
            ((corners[index] - self.start[axis] as f32) / gain).clamp(0.0, side)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::{Frame, GREY, Letterbox};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn a_plain_frame_fills_exactly_the_box_that_leads_back_to_it(
            height in 1..300usize, width in 1..300usize, gap in 0..5usize, stride in proptest::option::of(Just(32)),
        ) {
            let row = [vec![200; 3 * width], vec![0; gap]].concat();
            let (pixels, letterbox) = (row.repeat(height), Letterbox::new([height, width], [96, 64], stride));
            let filled = letterbox.fill(Frame::with_stride(&pixels, width, height, row.len()).unwrap());
            let Letterbox { size, scaled, start, .. } = letterbox;
            prop_assert!(size.iter().all(|side| side % 32 == 0) && (scaled[0] == 96 || scaled[1] == 64));
            for (at, &value) in filled.iter().enumerate() {
                let point = [at / 3 / size[1], at / 3 % size[1]];
                let is_inside = (0..2).all(|axis| (start[axis]..start[axis] + scaled[axis]).contains(&point[axis]));
                prop_assert_eq!(value, if is_inside { 200 } else { GREY });
            }
            let corners = letterbox.restore([start[1], start[0], start[1] + scaled[1], start[0] + scaled[0]].map(|at| at as f32));
            let want = [0, 0, width, height];
            prop_assert!(corners.iter().zip(want).all(|(got, want)| (got - want as f32).abs() < 1e-3));
        }
    }
}
