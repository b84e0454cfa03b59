//! The operations that models are made of.

use tilewright_graph::{DType, Op, UnaryOp};

use crate::Tensor;

/// The last position at which a [`Rotation`] is accurate.
pub const MAX_POSITION: usize = tilewright_graph::math::MAX_ANGLE;

/// The cosines and sines by which RoPE turns each token's heads, for all layers to share.
#[derive(Clone, Debug)]
pub struct Rotation {
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    /// For tokens at `positions`, up to [`MAX_POSITION`], and heads whose values `i` and `i + frequencies.len()` turn
    /// together by `frequencies[i]` radians a position.
    #[track_caller]
    pub fn new(positions: &Tensor, frequencies: &[f32]) -> Rotation {
        let (tokens, dim) = (positions.count(), 2 * frequencies.len());
        // The first half turns backwards, which gives its sines the sign that the rotation needs.
        let signed = frequencies.iter().map(|frequency| -frequency).chain(frequencies.iter().copied());
        let positions = positions.cast(DType::F32).reshape([tokens, 1, 1]).broadcast([tokens, 2, 1]);
        let angles = positions * Tensor::from_vec(signed.collect(), [dim]);
        let is_sine = Tensor::arange(2).reshape([2, 1]).cast(DType::Bool);
        let table = is_sine.select(&angles.unary(UnaryOp::Sin), &angles.unary(UnaryOp::Cos));
        Rotation { cos: table.slice(1, 0..1), sin: table.slice(1, 1..2) }
    }
}

/// Where tokens stand in a paged cache. All three tensors are u32.
#[derive(Clone, Debug)]
pub struct Pages {
    /// `[sequences, pages]`: each sequence's pages in the pool, in order.
    pub tables: Tensor,
    /// `[tokens]`: each token's row of `tables`. A row that does not exist marks padding, which gives zeros.
    pub sequences: Tensor,
    /// `[tokens]`: each token's position in its sequence.
    pub positions: Tensor,
}

impl Tensor {
    /// `[..., k]` times the transpose of `weight [n, k]`, giving `[..., n]`. Sums are f32, and neither operand is
    /// widened in memory.
    #[track_caller]
    pub fn linear(&self, weight: &Tensor) -> Tensor {
        let Some((&depth, outer)) = self.shape().split_last() else {
            return self.refuse("cannot multiply a scalar by a matrix".into());
        };
        let product = Tensor::apply(Op::Matmul, &[&self.reshape([outer.iter().product(), depth]), weight]);
        product.reshape([outer, weight.shape().get(..1).unwrap_or_default()].concat())
    }

    /// `[..., k]` times `[k, n]`.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        match (self.shape().last(), other.shape()) {
            (Some(depth), [k, _]) if depth == k => self.linear(&other.transpose(0, 1)),
            _ if self.check().is_err() => self.clone(),
            _ => other.refuse(format!("cannot multiply {self:?} by {other:?}")),
        }
    }

    /// Divides each row by the root of its mean square plus `epsilon`, and multiplies by `weight`.
    #[track_caller]
    pub fn rms_norm(&self, weight: &Tensor, epsilon: f32) -> Tensor {
        Tensor::apply(Op::RmsNorm(epsilon.to_bits()), &[self, &weight.broadcast(self.shape())])
    }

    /// Turns the heads of `[tokens, heads, dim]` by their tokens' positions.
    #[track_caller]
    pub fn rope(&self, rotation: &Rotation) -> Tensor {
        Tensor::apply(Op::Rope, &[self, &rotation.cos.broadcast(self.shape()), &rotation.sin.broadcast(self.shape())])
    }

    /// Causal attention of these queries, `[tokens, heads, dim]`, over a paged cache.
    ///
    /// `keys` and `values`, `[tokens, kv heads, dim]`, are first stored at their tokens' places in `pool`, which is
    /// [`crate::Device::state`] of shape `[pages, 2, kv heads, page size, dim]`. Scores are multiplied by `scale`.
    #[track_caller]
    pub fn paged_attention(&self, keys: &Tensor, values: &Tensor, pool: &Tensor, pages: &Pages, scale: f32) -> Tensor {
        let Pages { tables, sequences, positions } = pages;
        Tensor::apply(Op::PagedAttention(scale.to_bits()), &[self, keys, values, pool, tables, sequences, positions])
    }
}
