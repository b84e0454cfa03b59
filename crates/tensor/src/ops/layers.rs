//! The operations that models are made of.

use tilewright_graph::{DType, Op, RowFunction, UnaryOp};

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

impl Tensor {
    /// Divides each row by the root of its mean square plus `epsilon`, and multiplies by `weight`.
    #[track_caller]
    pub fn rms_norm(&self, weight: &Tensor, epsilon: f32) -> Tensor {
        Tensor::apply(Op::Rows(RowFunction::RmsNorm(epsilon.to_bits())), &[self, &weight.broadcast(self.shape())])
    }

    /// Turns the heads of `[tokens, heads, dim]` by their tokens' positions.
    #[track_caller]
    pub fn rope(&self, rotation: &Rotation) -> Tensor {
        Tensor::apply(
            Op::Rows(RowFunction::Rope(self.shape().last().map_or(1, |width| width / 2))),
            &[self, &rotation.cos.broadcast(self.shape()), &rotation.sin.broadcast(self.shape())],
        )
    }
}
