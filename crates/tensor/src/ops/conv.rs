//! Convolutions of `[batch, channels, axes...]`, with weights in PyTorch's and ONNX's order.

use tilewright_graph::{DType, Op, Result, Slide, ensure};

use super::window::{Along, Padding, Window, each};
use crate::Tensor;

impl Tensor {
    /// Slides `weight [outputs, channels / groups, taps...]` over the axes after the channels, without flipping it, and
    /// adds `bias [outputs]`. Floats of up to 32 bits are summed in f32.
    ///
    /// A weight that has been through [`Tensor::into_weight`] is rearranged once; any other, in every run.
    ///
    /// ```
    /// # use tilewright_tensor::{Tensor, Window};
    /// let (x, weight) = (Tensor::from([1f32, 2.0, 4.0]).reshape([1, 1, 3]), Tensor::from([-1f32, 1.0]).reshape([1, 1, 2]));
    /// assert_eq!(x.conv(&weight, None, 1, &Window::new(1, 1)).to_vec::<f32>()?, [1.0, 1.0, 2.0, -4.0]);
    /// let wide = x.conv_transpose(&weight, None, 1, &Window::new(2, 0), &[]);
    /// assert_eq!(wide.to_vec::<f32>()?, [-1.0, 1.0, -2.0, 2.0, -4.0, 4.0]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn conv(&self, weight: &Tensor, bias: Option<&Tensor>, groups: usize, window: &Window) -> Tensor {
        Tensor::attempt(|| {
            let (taps, [outputs, inputs]) = self.filter_shape(weight, groups)?;
            let (slides, _) = window.slides(self, taps)?;
            let fits = inputs.checked_mul(groups) == Some(self.shape()[1]) && outputs.is_multiple_of(groups);
            ensure!(fits, "{weight:?} in {groups} groups does not fit the {} channels of {self:?}", self.shape()[1]);
            check_bias(bias, outputs)?;
            let matrices = weight.derived(&[groups], |weight| weight.as_matrices(groups));
            Ok(self.convolved(&matrices, groups, bias, slides).move_axis(-1, 1))
        })
    }

    /// The transpose of [`Tensor::conv`]: each element adds its multiple of `weight [channels, outputs / groups,
    /// taps...]` to the result, `stride` apart. The padding is cut off the result, and `output_padding` is added to the
    /// ends of its axes. With `Same` padding an axis grows by the stride.
    #[track_caller]
    pub fn conv_transpose(
        &self,
        weight: &Tensor,
        bias: Option<&Tensor>,
        groups: usize,
        window: &Window,
        output_padding: &[usize],
    ) -> Tensor {
        Tensor::attempt(|| {
            let (taps, [inputs, n]) = self.filter_shape(weight, groups)?;
            let (axes, rank) = (window.along(self, taps)?, taps.len());
            let fits = inputs == self.shape()[1] && inputs.is_multiple_of(groups);
            ensure!(fits, "{weight:?} in {groups} groups does not fit the {} channels of {self:?}", self.shape()[1]);
            check_bias(bias, groups * n)?;

            // Outputs that are a stride apart meet the same taps: each such *phase* is a convolution's output channel.
            let (mut slides, mut kept) = (Vec::new(), Vec::new());
            for (axis, more) in axes.iter().zip(each("output padding", output_padding, rank, 0)?) {
                let full = ((axis.size - 1) * axis.stride + axis.span()).saturating_add(more);
                let [before, after] = window.edges(axis, full.saturating_sub(axis.size * axis.stride));
                let is_same = !matches!(window.padding, Padding::Explicit(_));
                let len = if is_same { axis.size * axis.stride } else { full.saturating_sub(before + after) };
                ensure!(len > 0, "the padding leaves nothing of the transposed convolution of {self:?}");
                let (taps, dilation) = phase_taps(axis);
                let skipped = (before / axis.stride).min((taps - 1) * dilation);
                let start = before - skipped * axis.stride;
                let outputs = start.saturating_add(len).div_ceil(axis.stride);
                slides.push(Slide { taps, stride: 1, dilation, before: (taps - 1) * dilation - skipped, outputs });
                kept.push(start..start.saturating_add(len));
            }
            let strides = Vec::from_iter(axes.iter().map(|axis| axis.stride));
            let key = Vec::from_iter(axes.iter().flat_map(|axis| [axis.stride, axis.dilation]).chain([groups]));
            let matrices = weight.derived(&key, |weight| weight.by_phase(groups, &axes).as_matrices(groups));
            matrices.check()?;
            let phases = strides.iter().product();
            let bias = bias.map(|bias| {
                bias.derived(&[groups, phases], |bias| bias.reshape([groups, n]).tile(1, phases).flatten(0, 1))
            });
            let split = [&[groups], &strides[..], &[n]].concat();
            let y = self.convolved(&matrices, groups, bias.as_ref(), slides).unflatten(-1, split);

            // From [batch, windows..., groups, phases..., n] to each window's phases side by side.
            let interleaved = (1..=rank).flat_map(|axis| [axis, rank + 1 + axis]);
            let order = [0].into_iter().chain(interleaved).chain([rank + 1, 2 * rank + 2]);
            y.check()?;
            let sizes = strides.iter().zip(&y.shape()[1..]).map(|(stride, windows)| stride * windows);
            let shape = Vec::from_iter([self.shape()[0]].into_iter().chain(sizes).chain([groups * n]));
            let whole = y.permute(Vec::from_iter(order)).reshape(shape);
            Ok((1..).zip(kept).fold(whole, |y, (axis, kept)| y.slice(axis, kept)).move_axis(-1, 1))
        })
    }

    /// A weight's taps, and its first two sizes.
    fn filter_shape<'a>(&self, weight: &'a Tensor, groups: usize) -> Result<(&'a [usize], [usize; 2])> {
        self.check().and(weight.check())?;
        let fits = weight.rank() == self.rank() && self.rank() > 2 && weight.count() > 0;
        ensure!(fits, "cannot convolve {self:?} with {weight:?}: both need as many axes, 3 or more, and some weights");
        ensure!(groups > 0, "a convolution needs at least one group");
        Ok((&weight.shape()[2..], [weight.shape()[0], weight.shape()[1]]))
    }

    /// Whether a weight's outputs each see one of several channels.
    fn is_depthwise(channels: usize, groups: usize) -> bool {
        channels == groups && groups > 1
    }

    /// A weight as the kernels read it: `[outputs, taps * channels]` with rows padded for wide loads, or if it is depthwise `[taps, outputs]`.
    fn as_matrices(&self, groups: usize) -> Tensor {
        let is_depthwise = self.shape().get(1).is_some_and(|&each| Tensor::is_depthwise(each * groups, groups));
        let rows = self.move_axis(1, -1).flatten(1, -1);
        let depth = rows.shape().last().copied().unwrap_or(0);
        if is_depthwise { rows.transpose(0, 1) } else { rows.pad(1, [0, depth.next_multiple_of(8) - depth], 0) }
    }

    /// A transposed convolution's weight as that of a convolution to `[groups, phases..., n]`.
    fn by_phase(&self, groups: usize, axes: &[Along]) -> Tensor {
        let mut w = self.unflatten(0, [groups, self.shape()[0] / groups]);
        for (axis, along) in (3..3 + axes.len() as isize).zip(axes).rev() {
            let (taps, dilation) = phase_taps(along);
            let gaps = along.dilation / dilation - 1;
            let spread = w.unsqueeze(axis + 1).pad(axis + 1, [0, gaps], 0).flatten(axis, axis + 1);
            let (len, all) = ((along.taps - 1) * (gaps + 1) + 1, taps * along.stride);
            w = spread.slice(axis, ..len).pad(axis, [0, all - len], 0).unflatten(axis, [taps, along.stride]).flip(axis);
        }
        let (taps, phases) = ((0..axes.len()).map(|i| 3 + 2 * i), (0..axes.len()).map(|i| 4 + 2 * i));
        let order = Vec::from_iter([0].into_iter().chain(phases).chain([2, 1]).chain(taps));
        w.permute(order).flatten(0, axes.len() as isize + 1)
    }

    /// The convolution with [`Tensor::as_matrices`], channels last.
    fn convolved(&self, matrices: &Tensor, groups: usize, bias: Option<&Tensor>, slides: Vec<Slide>) -> Tensor {
        let (mut x, mut rows, mut groups) = (self.clone(), matrices.clone(), groups);
        if Tensor::is_depthwise(self.shape()[1], groups) && rows.rank() == 2 {
            // Several outputs for each channel are as many copies of the channel.
            let outputs = rows.shape()[1];
            (x, rows) = (if outputs > groups { x.repeat(1, outputs / groups) } else { x }, rows.transpose(0, 1));
            groups = outputs;
        } else {
            rows = rows.slice(1, ..slides.iter().fold(self.shape()[1] / groups, |depth, slide| depth * slide.taps));
        }
        let (matrices, dtype) = (rows.unflatten(0, [groups, crate::INFER]), x.dtype().promote(rows.dtype()));
        let bias =
            bias.map(|bias| if bias.dtype().computed() == dtype.computed() { bias.clone() } else { bias.cast(dtype) });
        if dtype.computed() == DType::F32 {
            let float = |x: Tensor| if x.dtype().is_float() { x } else { x.cast(dtype) };
            let operands = [float(x).move_axis(1, -1), float(matrices)];
            let bias = bias.map(|bias| bias.reshape([groups, crate::INFER]));
            return Tensor::apply(Op::Conv(slides), &Vec::from_iter(operands.iter().chain(&bias)));
        }
        // From [batch, groups, channels, windows..., taps] to [batch, windows..., groups, 1, taps * channels].
        let windows =
            x.unfolded(&slides).unflatten(1, [groups, x.shape().get(1).map_or(0, |all| all / groups)]).move_axis(2, -1);
        let windows = windows.flatten(-2, -1).move_axis(1, -2).unsqueeze(-2);
        let sums = windows.matmul(&matrices.transpose(1, 2)).flatten(-3, -1);
        bias.map_or(sums.clone(), |bias| sums + bias)
    }
}

/// The taps that one phase of a transposed convolution meets, and how far apart their inputs are.
fn phase_taps(axis: &Along) -> (usize, usize) {
    if axis.stride == 1 { (axis.taps, axis.dilation) } else { (axis.span().div_ceil(axis.stride), 1) }
}

fn check_bias(bias: Option<&Tensor>, outputs: usize) -> Result<()> {
    let Some(bias) = bias else { return Ok(()) };
    bias.check()?;
    ensure!(bias.shape() == [outputs], "the bias of a convolution to {outputs} channels cannot be {bias:?}");
    Ok(())
}
