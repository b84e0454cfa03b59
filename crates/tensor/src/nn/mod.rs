//! The layers that models are made of, with weights that are looked up by PyTorch's names.
//!
//! A layer is a plain struct of tensors: build it by hand, or `load` it from [`Weights`], which give it its sizes.
//!
//! ```
//! use tilewright_tensor::Tensor;
//! use tilewright_tensor::nn::{Linear, Weights};
//!
//! let weights = Weights::new([("head.weight", Tensor::from([[1f32, 2.0]])), ("head.bias", Tensor::from([10f32]))]);
//! let head = Linear::load(&weights.at("head"))?;
//! assert_eq!(head.forward(&Tensor::from([3f32, 4.0])).item::<f32>()?, 21.0);
//! # Ok::<(), tilewright_tensor::Error>(())
//! ```

mod attention;
mod conv;
mod weights;

use tilewright_graph::Result;

pub use self::attention::{KvCache, MultiHeadAttention};
pub use self::conv::{BatchNorm, Conv, ConvTranspose};
pub use self::weights::Weights;
use crate::{INFER, Operand, Tensor};
pub use crate::{Pairing, Rope, RopeOptions};

/// `x` times the transpose of a matrix, plus a bias.
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
}

impl Linear {
    /// From `weight`, and `bias` if there is one.
    pub fn load(weights: &Weights) -> Result<Linear> {
        let weight = weights.get("weight", [INFER, INFER])?;
        Ok(Linear { bias: weights.optional("bias", [weight.shape()[0]])?, weight })
    }

    /// From `[..., inputs]` to `[..., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        match &self.bias {
            Some(bias) => x.linear(&self.weight) + bias,
            None => x.linear(&self.weight),
        }
    }
}

/// A table with a vector for each id.
#[derive(Clone, Debug)]
pub struct Embedding {
    /// `[ids, width]`.
    pub weight: Tensor,
}

impl Embedding {
    /// From `weight`.
    pub fn load(weights: &Weights) -> Result<Embedding> {
        Ok(Embedding { weight: weights.get("weight", [INFER, INFER])? })
    }

    /// From integers `[...]` to `[..., width]`, as [`Tensor::take`].
    #[track_caller]
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        self.weight.take(ids)
    }

    /// The layer that scores every id with the same table, for models whose output is tied to it.
    pub fn as_linear(&self) -> Linear {
        Linear { weight: self.weight.clone(), bias: None }
    }
}

/// [`Tensor::rms_norm`] with its weight.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    /// `[width]`.
    pub weight: Tensor,
    /// Added to the mean square.
    pub epsilon: f32,
}

impl RmsNorm {
    /// From `weight`.
    pub fn load(weights: &Weights, epsilon: f32) -> Result<RmsNorm> {
        Ok(RmsNorm { weight: weights.get("weight", [INFER])?, epsilon })
    }

    /// Normalises the last axis.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.rms_norm(&self.weight, self.epsilon)
    }
}

/// [`Tensor::layer_norm`] with its weight and bias.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    /// `[width]`.
    pub weight: Tensor,
    /// `[width]`.
    pub bias: Option<Tensor>,
    /// Added to the variance.
    pub epsilon: f32,
}

impl LayerNorm {
    /// From `weight`, and `bias` if there is one.
    pub fn load(weights: &Weights, epsilon: f32) -> Result<LayerNorm> {
        let weight = weights.get("weight", [INFER])?;
        Ok(LayerNorm { bias: weights.optional("bias", weight.shape())?, weight, epsilon })
    }

    /// Normalises the last axis.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.layer_norm(&self.weight, self.bias.as_ref().map_or(Operand::from(0), Operand::from), self.epsilon)
    }
}
