//! Draws tokens from logits.

use bytemuck::{Pod, Zeroable};
use tilewright_graph::{DType, Op};

use super::random::uniform_rows;
use crate::Tensor;

/// One row of [`Tensor::sample`]'s result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Draw {
    /// The index drawn.
    pub token: u32,
    /// Its log-probability under the logits as they were given, at temperature 1.
    pub log_probability: f32,
}

impl Tensor {
    /// Draws an index from each row of these logits, `[rows, n]`, at the row's temperature; 0 takes the highest.
    ///
    /// `temperatures` is `[rows]` and `keys` is u32 `[rows, 2]`, from [`crate::random_key`]. The result is u32 `[rows, 2]`,
    /// laid out as [`Draw`]s, so that one small transfer brings back all that a decoder needs.
    #[track_caller]
    pub fn sample(&self, temperatures: &Tensor, keys: &Tensor) -> Tensor {
        let &[rows, count] = self.shape() else {
            return self.refuse(format!("cannot sample from {self:?}: it needs two axes"));
        };
        if (keys.dtype(), keys.shape()) != (DType::U32, &[rows, 2]) {
            return keys.refuse(format!("sampling from {self:?} takes u32 keys [{rows}, 2], not {keys:?}"));
        }
        // The highest of logits plus Gumbel noise is distributed as their softmax.
        let (logits, noise) = (self.cast(DType::F32), (-uniform_rows(keys, count).log()).log());
        let scores = &logits - temperatures.cast(DType::F32).reshape([rows, 1]) * noise;
        Tensor::apply(Op::Pick, &[&scores, &logits])
    }
}
