//! Loops over one row, written so that they vectorise in whichever instruction set they are inlined into.

use tilewright_graph::{ReduceOp, math};

const LANES: usize = 32;

#[inline(always)]
fn fold(values: &[f32], identity: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [identity; LANES];
    for chunk in chunks {
        for i in 0..LANES {
            lanes[i] = join(lanes[i], chunk[i]);
        }
    }
    for half in [16, 8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = join(lanes[i], lanes[i + half]);
        }
    }
    rest.iter().fold(lanes[0], |total, &value| join(total, value))
}

/// The sum, by blocks, so that its error hardly grows with the length.
#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    let mut total = 0.0;
    for block in values.chunks(4096) {
        total += f64::from(fold(block, 0.0, |a, b| a + b));
    }
    total as f32
}

/// The largest value, or NaN if there is one.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    fold(values, f32::NEG_INFINITY, |a, b| if a > b || a.is_nan() { a } else { b })
}

#[inline(always)]
pub fn reduce(op: ReduceOp, values: &[f32]) -> f32 {
    match op {
        ReduceOp::Sum => sum(values),
        ReduceOp::Max => max(values),
        _ => todo!(),
    }
}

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
        let max = self.max.max(max(scores));
        for score in scores.iter_mut() {
            *score = math::exp(*score - max);
        }
        self.join(Softmax { max, total: sum(scores) })[0]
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
