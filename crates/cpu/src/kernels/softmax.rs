//! Softmax in pieces, written so that it vectorises in whichever instruction set it is inlined into.

use tilewright_graph::{ReduceOp, math};

use super::fold;

/// A running softmax: the largest score so far, and the sum of every score's weight beside it.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Softmax {
    pub max: f32,
    pub total: f32,
}

impl Softmax {
    pub const EMPTY: Softmax = Softmax { max: f32::MIN, total: 0.0 };

    /// Turns more scores into their weights, and returns the factor by which earlier weights have shrunk.
    #[inline(always)]
    pub fn absorb(&mut self, scores: &mut [f32]) -> f32 {
        let max = self.max.max(fold::line(ReduceOp::Max, scores) as f32);
        for score in scores.iter_mut() {
            *score = math::softmax_exp(*score - max);
        }
        self.join(Softmax { max, total: fold::line(ReduceOp::Sum, scores) as f32 })[0]
    }

    /// Takes in another one, and returns the factors for what this one and the other have weighted.
    #[inline(always)]
    pub fn join(&mut self, other: Softmax) -> [f32; 2] {
        let max = self.max.max(other.max);
        let factors = [math::exp(self.max - max), math::exp(other.max - max)];
        *self = Softmax { max, total: self.total * factors[0] + other.total * factors[1] };
        factors
    }
}
