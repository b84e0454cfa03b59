//! The layers of convolutional networks, over `[batch, channels, axes...]`.

use tilewright_graph::{DType, Result};

use super::Weights;
use crate::{INFER, Tensor, Window};

/// [`Tensor::conv`] with its weight and bias.
#[derive(Clone, Debug)]
pub struct Conv {
    /// `[outputs, channels / groups, taps...]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
    /// The groups into which channels and outputs are split.
    pub groups: usize,
    /// How the window moves.
    pub window: Window,
}

impl Conv {
    /// From `weight`, and `bias` if there is one, for images with this many axes after the channels.
    pub fn load(weights: &Weights, axes: usize, groups: usize, window: Window) -> Result<Conv> {
        let weight = weights.get("weight", vec![INFER; axes.min(u8::MAX.into()) + 2])?;
        Ok(Conv { bias: weights.optional("bias", [weight.shape()[0]])?, weight, groups, window })
    }

    /// The one layer that gives what this and then the norm give.
    #[track_caller]
    pub fn folded(&self, norm: &BatchNorm) -> Conv {
        let (scale, dtype) = (norm.scale.reshape(norm.along(self.weight.rank())), self.weight.dtype());
        let bias = self.bias.as_ref().map_or(norm.shift.clone(), |bias| bias * &norm.scale + &norm.shift);
        let weight = (&self.weight * scale).cast(dtype).into_weight();
        Conv { weight, bias: Some(bias.into_weight()), ..self.clone() }
    }

    /// From `[batch, channels, axes...]` to `[batch, outputs, axes...]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.conv(&self.weight, self.bias.as_ref(), self.groups, &self.window)
    }
}

/// [`Tensor::conv_transpose`] with its weight and bias.
#[derive(Clone, Debug)]
pub struct ConvTranspose {
    /// `[channels, outputs / groups, taps...]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
    /// The groups into which channels and outputs are split.
    pub groups: usize,
    /// How the window moves.
    pub window: Window,
    /// What is added to the end of each axis; none after [`ConvTranspose::load`].
    pub output_padding: Vec<usize>,
}

impl ConvTranspose {
    /// As [`Conv::load`].
    pub fn load(weights: &Weights, axes: usize, groups: usize, window: Window) -> Result<ConvTranspose> {
        let weight = weights.get("weight", vec![INFER; axes.min(u8::MAX.into()) + 2])?;
        let bias = weights.optional("bias", [weight.shape()[1].saturating_mul(groups)])?;
        Ok(ConvTranspose { weight, bias, groups, window, output_padding: Vec::new() })
    }

    /// From `[batch, channels, axes...]` to `[batch, outputs, axes...]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.conv_transpose(&self.weight, self.bias.as_ref(), self.groups, &self.window, &self.output_padding)
    }
}

/// Batch normalisation by stored statistics: a scale and a shift for each channel.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    /// `[channels]`.
    pub scale: Tensor,
    /// `[channels]`.
    pub shift: Tensor,
}

impl BatchNorm {
    /// From `running_mean` and `running_var`, and `weight` and `bias` if there are any.
    pub fn load(weights: &Weights, epsilon: f32) -> Result<BatchNorm> {
        let mean = weights.get("running_mean", [INFER])?;
        let variance = weights.get("running_var", mean.shape())?.widened();
        let or = |name, value: f32| {
            weights.optional(name, mean.shape()).map(|found| found.unwrap_or(Tensor::full(DType::F32, [], value)))
        };
        let scale = or("weight", 1.0)? / (variance + epsilon).sqrt();
        Ok(BatchNorm { shift: (or("bias", 0.0)? - &mean * &scale).into_weight(), scale: scale.into_weight() })
    }

    /// The shape in which the channels broadcast along the first of `rank` axes.
    fn along(&self, rank: usize) -> Vec<usize> {
        [vec![self.scale.count()], vec![1; rank.saturating_sub(1)]].concat()
    }

    /// Normalises axis 1.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let shape = self.along(x.rank().saturating_sub(1));
        (x * self.scale.reshape(&shape) + self.shift.reshape(&shape)).cast(x.float_type())
    }
}
