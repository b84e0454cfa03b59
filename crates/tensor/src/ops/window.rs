//! What convolution and pooling share: how a window moves over `[batch, channels, axes...]`.

use tilewright_graph::{Error, Result, Slide, ensure};

use crate::Tensor;

/// How a window moves. Each list has an entry for each axis after the channels, or one for all, or none.
///
/// ```
/// # use tilewright_tensor::Window;
/// let halving = Window::new(2, 1);
/// let dilated = Window { dilation: vec![1, 4], ..Window::default() };
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Window {
    /// From one window to the next; 1 by default, in pooling too.
    pub stride: Vec<usize>,
    /// From one tap to the next; 1 by default.
    pub dilation: Vec<usize>,
    /// How far windows reach past the edges.
    pub padding: Padding,
    /// Keeps a last window that reaches past the padding, unless it starts past the image.
    pub ceil: bool,
}

/// How far windows reach past the edges of an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Padding {
    /// This far before and after each axis; by default not at all.
    Explicit(Vec<[usize; 2]>),
    /// Far enough for a window at every `stride`th element, with an odd one out at the end.
    SameUpper,
    /// The same, with an odd one out at the start.
    SameLower,
}

impl Default for Padding {
    fn default() -> Self {
        Padding::Explicit(Vec::new())
    }
}

/// A window's settings along one axis of an image.
#[derive(Clone, Copy)]
pub(super) struct Along {
    pub size: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    explicit: [usize; 2],
}

impl Along {
    /// From the first tap to just past the last.
    pub fn span(&self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }
}

/// A list's entry for each of `rank` axes.
pub(super) fn each<T: Copy>(what: &str, list: &[T], rank: usize, default: T) -> Result<Vec<T>> {
    ensure!(list.len() <= 1 || list.len() == rank, "the {what} has {} entries, for {rank} axes", list.len());
    Ok((0..rank).map(|axis| list.get(axis).or(list.first()).copied().unwrap_or(default)).collect())
}

impl Window {
    /// With one stride, and the same padding at every edge.
    pub fn new(stride: usize, padding: usize) -> Window {
        Window { stride: vec![stride], padding: Padding::Explicit(vec![[padding; 2]]), ..Window::default() }
    }

    /// Checks the settings against an image, and gives them axis by axis.
    pub(super) fn along(&self, image: &Tensor, taps: &[usize]) -> Result<Vec<Along>> {
        image.check()?;
        let rank = taps.len();
        let fits = rank > 0 && image.rank() == rank + 2 && !image.shape()[1..].contains(&0);
        ensure!(fits, "a window of {taps:?} takes [batch, channels] and {rank} more axes, none empty, not {image:?}");
        let (strides, dilations) = (each("stride", &self.stride, rank, 1)?, each("dilation", &self.dilation, rank, 1)?);
        let listed = if let Padding::Explicit(list) = &self.padding { &list[..] } else { &[] };
        let along = each("padding", listed, rank, [0; 2])?.into_iter().enumerate().map(|(axis, explicit)| {
            let (size, taps, stride, dilation) = (image.shape()[axis + 2], taps[axis], strides[axis], dilations[axis]);
            ensure!(taps.min(stride).min(dilation) > 0, "a window's size, stride and dilation cannot be 0");
            let lengths = [size, stride, taps.saturating_mul(dilation), explicit[0], explicit[1]];
            let most = Slide::MAX_REACH;
            ensure!(lengths.iter().all(|&len| len <= most), "a window cannot reach further than {most} elements");
            Ok(Along { size, taps, stride, dilation, explicit })
        });
        along.collect()
    }

    /// The padding of an axis, which is `same` in all unless it is explicit.
    pub(super) fn edges(&self, axis: &Along, same: usize) -> [usize; 2] {
        match self.padding {
            Padding::Explicit(_) => axis.explicit,
            Padding::SameUpper => [same / 2, same.div_ceil(2)],
            Padding::SameLower => [same.div_ceil(2), same / 2],
        }
    }

    /// Each axis' slide, and its padded size.
    pub(super) fn slides(&self, image: &Tensor, taps: &[usize]) -> Result<(Vec<Slide>, Vec<usize>)> {
        let slide = |axis: Along| {
            let Along { size, taps, stride, dilation, .. } = axis;
            let same = ((size.div_ceil(stride) - 1) * stride + axis.span()).saturating_sub(size);
            let [before, after] = self.edges(&axis, same);
            let padded = before + size + after;
            let room = (padded + if self.ceil { stride - 1 } else { 0 }).checked_sub(axis.span()).ok_or_else(|| {
                let span = axis.span();
                Error::Invalid(format!("a window that spans {span} does not fit {image:?}, padded to {padded}"))
            })?;
            let starts_outside = self.ceil && room / stride * stride >= before + size;
            let outputs = room / stride + usize::from(!starts_outside);
            Ok((Slide { taps, stride, dilation, before, outputs }, padded))
        };
        self.along(image, taps)?.into_iter().map(slide).collect()
    }
}

impl Tensor {
    /// Every window, as `[batch, channels, outputs..., taps]`, with zeros outside the image. It serves the types that
    /// have no kernels of their own.
    #[track_caller]
    pub(super) fn unfolded(&self, slides: &[Slide]) -> Tensor {
        let mut x = self.clone();
        for (axis, slide) in slides.iter().enumerate().rev() {
            let starts = Tensor::arange(slide.outputs).unsqueeze(1) * slide.stride;
            // What is before the image wraps, to far past its end.
            let positions = starts + Tensor::arange(slide.taps) * slide.dilation - slide.before;
            x = x.take_axis(axis as isize + 2, &positions);
        }
        let (outputs, taps) = ((0..slides.len()).map(|axis| 2 + 2 * axis), (0..slides.len()).map(|axis| 3 + 2 * axis));
        x.permute(Vec::from_iter((0..2).chain(outputs).chain(taps))).flatten(slides.len() as isize + 2, -1)
    }
}
