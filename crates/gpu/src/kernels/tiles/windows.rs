//! An image's windows as the rows of a matrix, whose depth is tap after tap of a group's channels.
//!
//! The window's own shape is compiled in. The image's sizes and strides are arguments.

use tilewright_graph::{Slide, Sliding};
use tilewright_kernel::Val;

use super::operand::{Axis, Operand};
use crate::kernels::Frame;
use crate::kernels::index::Divisor;

#[derive(Clone)]
pub struct Windows {
    batch_stride: usize,
    axes: Vec<(Slide, Axis)>,
    pub channels: Axis,
}

/// The same in a kernel.
pub struct Gather<'k> {
    batch_stride: Val<'k>,
    /// Innermost first: each slide with its outputs, and the image's size and stride.
    axes: Vec<(Slide, Divisor<'k>, Val<'k>, Val<'k>)>,
    channels: Divisor<'k>,
    channel_stride: Val<'k>,
}

/// A window or a tap: its share of an element's index, and of its position along each axis.
pub struct Share<'k> {
    index: Val<'k>,
    positions: Vec<Val<'k>>,
}

impl Windows {
    pub fn new(sliding: &Sliding) -> Windows {
        let view = sliding.source().1;
        Windows {
            batch_stride: view.strides[0],
            axes: sliding.axes().map(|(slide, size, stride)| (slide, Axis { size, stride })).collect(),
            channels: Axis { size: sliding.channels(), stride: view.column_stride() },
        }
    }

    /// The operand with a matrix for each group.
    pub fn operand(sliding: &Sliding) -> Operand {
        let (windows, (input, view)) = (Windows::new(sliding), sliding.source());
        let (channels, groups) = (windows.channels, sliding.groups());
        Operand {
            input,
            dtype: sliding.image.dtype(),
            offset: view.offset,
            batch: Vec::from_iter(
                (groups > 1).then_some(Axis { size: groups, stride: channels.size * channels.stride }),
            ),
            rows: Axis { size: sliding.windows(), stride: 0 },
            depth: Axis { size: sliding.taps() * channels.size, stride: 1 },
            windows: Some(windows),
        }
    }

    /// Whether every run of `step` depths is contiguous, and starts at a multiple of that.
    pub fn align_to(&self, step: usize) -> bool {
        let steps = self.axes.iter().map(|(_, axis)| axis.stride).chain([self.batch_stride, self.channels.size]);
        self.channels.stride == 1 && steps.into_iter().all(|size| size.is_multiple_of(step))
    }

    pub fn gather<'k>(&self, f: &Frame<'k>) -> Gather<'k> {
        let axes = self.axes.iter().rev().map(|&(slide, Axis { size, stride })| {
            (slide, Divisor::new(f, slide.outputs), f.variable_size(size), f.size(stride))
        });
        // Where elements are fetched one by one, their taps and channels should fold to constants.
        let is_narrow = !self.channels.size.is_multiple_of(8);
        Gather {
            batch_stride: f.size(self.batch_stride),
            axes: axes.collect(),
            channels: if is_narrow {
                Divisor::fixed(f, self.channels.size)
            } else {
                Divisor::new(f, self.channels.size)
            },
            channel_stride: f.size(self.channels.stride),
        }
    }
}

impl<'k> Gather<'k> {
    pub fn window(&self, mut row: Val<'k>) -> Share<'k> {
        let (mut index, mut positions) = (row.builder().uint(0), Vec::new());
        for &(slide, outputs, _, stride) in &self.axes {
            let output;
            (row, output) = outputs.split(row);
            positions.push(output * slide.stride as u32 - slide.before as u32);
            index = index + positions[positions.len() - 1] * stride;
        }
        Share { index: index + row * self.batch_stride, positions }
    }

    /// The tap and channel at a depth.
    pub fn depth(&self, depth: Val<'k>) -> Share<'k> {
        let (tap, channel) = self.channels.split(depth);
        self.tap(tap, channel)
    }

    pub fn tap(&self, mut tap: Val<'k>, channel: Val<'k>) -> Share<'k> {
        let (mut index, mut positions) = (channel * self.channel_stride, Vec::new());
        for &(slide, _, _, stride) in &self.axes {
            positions.push(tap % slide.taps as u32 * slide.dilation as u32);
            (index, tap) = (index + positions[positions.len() - 1] * stride, tap / slide.taps as u32);
        }
        Share { index, positions }
    }

    /// An element's index from the image's start, and whether it is inside the image.
    pub fn locate(&self, start: Val<'k>, window: &Share<'k>, tap: &Share<'k>) -> (Val<'k>, Val<'k>) {
        let along = self.axes.iter().zip(&window.positions).zip(&tap.positions);
        let inside = along.map(|((axis, &window), &tap)| (window + tap).lt(axis.2)).reduce(|a, b| a & b);
        // A window's share may have wrapped, so no constant in the tap's may become an instruction's offset.
        let index = (start + window.index) - (start.builder().uint(0) - tap.index);
        (index, inside.expect("a window has an axis"))
    }
}
