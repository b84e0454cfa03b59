//! Windows that slide over images: convolution and pooling. Images are `[batch, axes..., channels]`.

use std::fmt;

use crate::{DType, Error, Expr, ReduceOp, Result, Type, View, ensure};

/// How a window moves along one axis: tap `t` of output `o` is at `o * stride + t * dilation - before`. Taps outside
/// the image are zero in a convolution, and left out in pooling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Slide {
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub outputs: usize,
}

impl Slide {
    /// The furthest that a window may reach along an axis, so that positions fit an i32.
    pub const MAX_REACH: usize = i32::MAX as usize;
    /// The most taps in a window, over all its axes.
    pub const MAX_TAPS: usize = 1 << 24;

    /// Where a tap of an output is. Before the image this wraps, to past the end of any.
    #[inline(always)]
    pub fn position(&self, output: usize, tap: usize) -> usize {
        (output * self.stride + tap * self.dilation).wrapping_sub(self.before)
    }

    /// Whether every tap is inside an axis of this size.
    pub fn stays_inside(&self, size: usize) -> bool {
        self.before == 0 && self.position(self.outputs - 1, self.taps - 1) < size
    }
}

/// What becomes of the values under a window.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    /// Each window is a row of a matmul's left operand, tap by tap, with one matrix for each group of channels. This is
    /// the right operand, a plain load of `[groups, n, taps * channels of a group]`.
    Matrix(Expr),
    /// Each channel is summed on its own, times these weights: a plain load of `[taps, channels]`.
    Weighted(Expr),
    /// Each channel's sum or maximum.
    Plain(ReduceOp),
}

/// A convolution or a pooling, and the elementwise work that follows it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sliding {
    /// A plain load of f32, f16 or bf16.
    pub image: Expr,
    /// One for each axis between the batch and the channels.
    pub slides: Vec<Slide>,
    /// What is computed from each window.
    pub fold: Fold,
    /// A function of that, which is its product 0. It has a row for each window, group after group.
    pub epilogue: Expr,
    /// Where its values go. Neighbouring columns are neighbours there too.
    pub target: View,
}

impl Sliding {
    /// The image's input, and its view.
    pub fn source(&self) -> (usize, &View) {
        self.image.as_load().expect("images are plain loads")
    }

    /// The number of matrices.
    pub fn groups(&self) -> usize {
        if let Fold::Matrix(weights) = &self.fold { weights.dims[0] } else { 1 }
    }

    /// The image's channels in each group.
    pub fn channels(&self) -> usize {
        self.image.width() / self.groups()
    }

    /// The number of windows, over the whole batch.
    pub fn windows(&self) -> usize {
        self.epilogue.rows() / self.groups()
    }

    /// The number of taps in a window.
    pub fn taps(&self) -> usize {
        self.slides.iter().map(|slide| slide.taps).product()
    }

    /// Each slide with the image's size and stride along its axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (Slide, usize, usize)> + ExactSizeIterator {
        let along = self.image.dims[1..].iter().zip(&self.source().1.strides[1..]);
        self.slides.iter().zip(along).map(|(&slide, (&size, &stride))| (slide, size, stride))
    }

    /// If each window is one pixel and they are evenly spaced, the view of them as `[groups, windows, channels]`.
    pub fn as_rows(&self) -> Option<View> {
        self.axes().all(|(slide, size, _)| slide.taps == 1 && slide.stays_inside(size)).then_some(())?;
        let (view, rest) = (self.source().1, [self.groups(), self.windows(), self.channels()]);
        let steps = self.axes().map(|(slide, _, stride)| (slide.outputs, slide.stride * stride));
        let axes = [(self.image.dims[0], view.strides[0])].into_iter().chain(steps);
        let (dims, strides): (Vec<_>, _) = axes.chain([(self.image.width(), view.column_stride())]).unzip();
        let mut rows = View::dense(&[rest[1], rest[0], rest[2]]);
        rows.strides.swap(0, 1);
        View { strides, ..*view }.compose(&dims, &rows, &rest)
    }

    pub(crate) fn exprs_mut(&mut self) -> Vec<&mut Expr> {
        match &mut self.fold {
            Fold::Matrix(weights) | Fold::Weighted(weights) => vec![&mut self.image, weights, &mut self.epilogue],
            Fold::Plain(_) => vec![&mut self.image, &mut self.epilogue],
        }
    }
}

impl fmt::Display for Sliding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self.fold {
            Fold::Matrix(_) => "conv",
            Fold::Weighted(_) => "depthwise",
            Fold::Plain(_) => "pool",
        };
        let taps = Vec::from_iter(self.slides.iter().map(|slide| slide.taps.to_string())).join("x");
        write!(f, "{kind} {:?} by {taps} to {}", self.image.dims, self.groups() * self.epilogue.width())?;
        f.write_str(if self.epilogue.terms.len() > 1 { "+epilogue" } else { "" })
    }
}

/// The type of a window's results.
fn slid(x: &Type, slides: &[Slide], dtype: DType, channels: usize) -> Result<Type> {
    let fits = !slides.is_empty() && x.shape().len() == slides.len() + 2 && x.dtype().computed() == DType::F32;
    ensure!(fits && !x.shape()[1..].contains(&0), "a window of {} axes cannot slide over {x}", slides.len());
    for slide @ &Slide { taps, stride, dilation, before, outputs } in slides {
        let reach = outputs.saturating_mul(stride).saturating_add(taps.saturating_mul(dilation));
        let fits = taps.min(stride).min(dilation) > 0 && reach.max(before) <= Slide::MAX_REACH;
        ensure!(fits, "{slide:?} is empty, or reaches further than {} elements", Slide::MAX_REACH);
    }
    let taps = slides.iter().fold(1usize, |taps, slide| taps.saturating_mul(slide.taps));
    ensure!(taps <= Slide::MAX_TAPS, "a window has at most {} taps, not {taps}", Slide::MAX_TAPS);
    let outputs = slides.iter().map(|slide| slide.outputs);
    Type::new(dtype, Vec::from_iter([x.shape()[0]].into_iter().chain(outputs).chain([channels])))
}

pub(crate) fn infer_conv(slides: &[Slide], x: &Type, weights: &Type, bias: Option<&&Type>) -> Result<Type> {
    let misfit = || Error::Invalid(format!("cannot convolve {x} with {weights}"));
    let &[groups, n, depth] = weights.shape() else { return Err(misfit()) };
    let result = slid(x, slides, x.dtype().promote(weights.dtype()), groups * n)?;
    let (channels, taps) = (x.shape()[slides.len() + 1], slides.iter().map(|slide| slide.taps));
    let fits = groups > 0
        && channels.is_multiple_of(groups)
        && taps.fold(channels / groups, usize::saturating_mul) == depth
        && bias.is_none_or(|bias| bias.shape() == [groups, n] && bias.dtype().computed() == DType::F32);
    if fits && weights.dtype().computed() == DType::F32 { Ok(result) } else { Err(misfit()) }
}

pub(crate) fn infer_pool(op: ReduceOp, slides: &[Slide], x: &Type) -> Result<Type> {
    ensure!(matches!(op, ReduceOp::Sum | ReduceOp::Max), "pooling cannot take a {op:?}");
    let dtype = if op == ReduceOp::Sum { DType::F32 } else { x.dtype() };
    slid(x, slides, dtype, x.shape().last().copied().unwrap_or(0))
}

/// For the reference: the pixel under each tap of the `window`th window, if it is inside the image.
pub(crate) fn pixels(slides: &[Slide], image: &Type, mut window: usize) -> Vec<Option<usize>> {
    let mut outputs = vec![0; slides.len()];
    for (output, slide) in outputs.iter_mut().zip(slides).rev() {
        (*output, window) = (window % slide.outputs, window / slide.outputs);
    }
    slides.iter().zip(outputs).zip(&image.shape()[1..]).fold(vec![Some(window)], |outer, ((slide, output), &size)| {
        let along = || (0..slide.taps).map(|tap| Some(slide.position(output, tap)).filter(|&at| at < size));
        outer.into_iter().flat_map(|outer| along().map(move |at| Some(outer? * size + at?))).collect()
    })
}
