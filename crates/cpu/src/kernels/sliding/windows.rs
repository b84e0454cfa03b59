//! Walks over an image's windows.

use std::ops::Range;

use smallvec::SmallVec;
use tilewright_graph::{Slide, Sliding};

use crate::kernels::Io;

pub struct Windows {
    input: usize,
    offset: usize,
    batch_stride: usize,
    axes: Vec<Axis>,
    /// Each tap's distance from the first.
    pub taps: Vec<usize>,
}

#[derive(Clone)]
struct Axis {
    slide: Slide,
    size: usize,
    stride: usize,
}

/// Evenly spaced windows, of which the same taps are inside the image.
pub struct Run<'a> {
    /// Counted from the first that was asked for.
    pub windows: Range<usize>,
    /// Where the first one's first tap is or, wrapping, would be; and the step to the next window.
    pub origin: usize,
    pub step: usize,
    /// The taps that are inside, in order, or `None` if all are.
    pub inside: Option<&'a [usize]>,
}

impl Axis {
    fn inside(&self, output: usize) -> impl Iterator<Item = usize> + Clone {
        (0..self.slide.taps).filter(move |&tap| self.slide.position(output, tap) < self.size)
    }

    /// How many outputs from this one on have all their taps inside.
    fn whole_from(&self, output: usize) -> usize {
        let (slide, last) = (self.slide, self.slide.position(output, self.slide.taps - 1));
        if slide.position(output, 0).max(last) >= self.size { 0 } else { (self.size - 1 - last) / slide.stride + 1 }
    }
}

impl Windows {
    pub fn new(sliding: &Sliding) -> Windows {
        let (input, view) = sliding.source();
        let axes = match sliding.as_rows() {
            Some(rows) => {
                let slide = Slide { taps: 1, stride: 1, dilation: 1, before: 0, outputs: sliding.windows() };
                vec![Axis { slide, size: slide.outputs, stride: rows.strides[1] }]
            }
            None => sliding.axes().map(|(slide, size, stride)| Axis { slide, size, stride }).collect(),
        };
        let taps = axes.iter().fold(vec![0usize], |outer, Axis { slide, stride, .. }| {
            let along = |start: usize| {
                (0..slide.taps).map(move |tap| start.wrapping_add(stride.wrapping_mul(tap * slide.dilation)))
            };
            outer.into_iter().flat_map(along).collect()
        });
        Windows { input, offset: view.offset, batch_stride: view.strides[0], axes, taps }
    }

    /// All of the memory that holds the image. Other tasks may write parts of it that are not the image.
    pub fn image<'a>(&self, io: &'a Io) -> &'a [f32] {
        io.inputs[self.input].get(0, io.inputs[self.input].len() / 4)
    }

    /// Visits these windows, run by run.
    #[inline(always)]
    pub fn visit(&self, windows: Range<usize>, mut visit: impl FnMut(Run)) {
        let (mut next, last) = (windows.start, &self.axes[self.axes.len() - 1]);
        let mut inside = SmallVec::new();
        while next < windows.end {
            let (origin, len, is_whole) = self.locate(next, &mut inside);
            let (first, len) = (next - windows.start, len.min(windows.end - next));
            let (step, inside) = (last.slide.stride.wrapping_mul(last.stride), (!is_whole).then_some(&inside[..]));
            visit(Run { windows: first..first + len, origin, step, inside });
            next += len;
        }
    }

    /// A window's origin, the length of the run that it starts, and whether all its taps are inside. If not, it lists
    /// those that are.
    fn locate(&self, mut window: usize, inside: &mut SmallVec<usize, 64>) -> (usize, usize, bool) {
        let (mut outputs, mut origin) = (SmallVec::<usize, 4>::new(), self.offset);
        for Axis { slide, stride, .. } in self.axes.iter().rev() {
            outputs.push(window % slide.outputs);
            origin = origin.wrapping_add(slide.position(window % slide.outputs, 0).wrapping_mul(*stride));
            window /= slide.outputs;
        }
        let (last, along) = (&self.axes[self.axes.len() - 1], || self.axes.iter().zip(outputs.iter().rev()));
        let is_whole = along().all(|(axis, &output)| axis.whole_from(output) > 0);
        if !is_whole {
            inside.clear();
            inside.push(0);
            for (axis, &output) in along() {
                let outer = inside.len();
                for at in 0..outer {
                    let first = inside[at] * axis.slide.taps;
                    axis.inside(output).for_each(|tap| inside.push(first + tap));
                }
                inside.drain(..outer);
            }
        }
        let len = last.whole_from(outputs[0]).clamp(1, last.slide.outputs - outputs[0]);
        (origin.wrapping_add(window * self.batch_stride), len, is_whole)
    }
}
