//! Pooling of `[batch, channels, axes...]`, by a window with this many taps along each of those axes.

use tilewright_graph::{DType, Op, ReduceOp, Slide, Type, ensure};

use super::window::Window;
use crate::Tensor;

impl Tensor {
    /// The largest value in each window; NaN where there is one. Padding is never the largest.
    ///
    /// ```
    /// # use tilewright_tensor::{Tensor, Window};
    /// let x = Tensor::from([1f32, 2.0, 3.0, 4.0, 5.0]).reshape([1, 1, 5]);
    /// assert_eq!(x.max_pool(&[2], &Window::new(2, 1)).to_vec::<f32>()?, [1.0, 3.0, 5.0]);
    /// assert_eq!(x.avg_pool(&[2], &Window::new(2, 0), true).to_vec::<f32>()?, [1.5, 3.5]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn max_pool(&self, taps: &[usize], window: &Window) -> Tensor {
        Tensor::attempt(|| {
            let (slides, _) = window.slides(self, taps)?;
            Ok(match self.dtype() {
                dtype if dtype.computed() == DType::F32 => self.pooled(ReduceOp::Max, slides),
                dtype if dtype.size() < 4 => self.cast(DType::F32).pooled(ReduceOp::Max, slides).cast(dtype),
                _ => self.candidates(&slides).0.max(-1),
            })
        })
    }

    /// The i64 position of the first of each window's largest values, in row-major order within its channel's image;
    /// -1 for a window that is all padding.
    #[track_caller]
    pub fn max_pool_indices(&self, taps: &[usize], window: &Window) -> Tensor {
        Tensor::attempt(|| {
            let (values, positions) = self.candidates(&window.slides(self, taps)?.0);
            let is_found = (values.equals(values.max(crate::Keep(-1))) | values.is_nan()) & positions.gt(0);
            // Zero, which stands for none, wraps to the last place.
            let first = (is_found.select(&positions, 0) - 1).min(-1);
            Ok((first + 1).cast(DType::I64) - 1)
        })
    }

    /// The mean of each window. With `count_padding`, padding counts as zeros; what is past the padding never counts.
    #[track_caller]
    pub fn avg_pool(&self, taps: &[usize], window: &Window, count_padding: bool) -> Tensor {
        Tensor::attempt(|| {
            let (slides, padded) = window.slides(self, taps)?;
            let sums = self.window_sums(slides.clone());
            sums.check()?;
            let mut counts = Tensor::ones(sums.dtype(), []);
            for (axis, (mut slide, padded)) in slides.into_iter().zip(padded).enumerate() {
                let size = if count_padding { padded } else { self.shape()[axis + 2] };
                slide.before *= usize::from(!count_padding);
                counts = counts.unsqueeze(-1) * counted(slide, size).cast(sums.dtype());
            }
            Ok((sums / counts).cast(self.float_type()))
        })
    }

    /// The `p`-norm of each window.
    #[track_caller]
    pub fn lp_pool(&self, taps: &[usize], window: &Window, p: f64) -> Tensor {
        Tensor::attempt(|| {
            let ((slides, _), x) = (window.slides(self, taps)?, self.widened());
            ensure!(p > 0.0 && p.is_finite(), "a norm's power must be a positive number, not {p}");
            let norms = match p {
                1.0 => x.abs().window_sums(slides),
                2.0 => x.square().window_sums(slides).sqrt(),
                _ => x.abs().pow(p).window_sums(slides).pow(1.0 / p),
            };
            Ok(norms.cast(self.float_type()))
        })
    }

    #[track_caller]
    fn pooled(&self, op: ReduceOp, slides: Vec<Slide>) -> Tensor {
        Tensor::apply(Op::Pool(op, slides), &[&self.move_axis(1, -1)]).move_axis(-1, 1)
    }

    /// In f32 or f64.
    #[track_caller]
    fn window_sums(&self, slides: Vec<Slide>) -> Tensor {
        match self.cast(self.float_type()) {
            x if x.dtype() == DType::F64 => x.unfolded(&slides).sum(-1),
            x => x.pooled(ReduceOp::Sum, slides),
        }
    }

    /// Every window with the lowest value for padding, and each tap's position in its image, counted from 1.
    #[track_caller]
    fn candidates(&self, slides: &[Slide]) -> (Tensor, Tensor) {
        let (dtype, image) = (self.dtype(), [&[1, 1], &self.shape()[2..]].concat());
        let pixels = Type::new(dtype, &image[..]).map_or(usize::MAX, |ty| ty.count());
        let positions = (Tensor::arange(pixels) + 1).reshape(image).unfolded(slides);
        let lowest = Tensor::apply(Op::Const(dtype, ReduceOp::Max.identity(dtype)), &[]);
        (positions.gt(0).select(self.unfolded(slides), lowest), positions)
    }
}

/// How many of each window's taps are inside an axis of this size.
#[track_caller]
fn counted(slide: Slide, size: usize) -> Tensor {
    if slide.outputs > 0 && slide.stays_inside(size) {
        return Tensor::full(DType::U32, [1], slide.taps);
    }
    let starts = Tensor::arange(slide.outputs) * slide.stride;
    // The taps that come before an edge.
    let before = |edge: usize| {
        let distance = starts.maximum(edge) - &starts;
        (distance + (slide.dilation - 1)).floor_div(slide.dilation).minimum(slide.taps)
    };
    before(slide.before + size) - before(slide.before)
}
