//! Inputs from a hash that `bench/torch_ops.py` repeats to the bit, so that the two sides' results can be compared.

use std::sync::LazyLock;

use tilewright::{DType, Tensor};

/// Normal values are looked up among 2¹⁶, since two libraries' logarithms and cosines differ in f32.
const POOL_BITS: u32 = 16;

#[derive(Clone, Copy)]
pub enum Values {
    Normal,
    /// From 0 to 1.
    Uniform,
    /// From -5 to 5.
    Logits,
    /// Below this.
    Indices(usize),
}

#[derive(Clone)]
pub struct Input {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Values,
}

/// Works on a tensor and on a wrapping u32.
macro_rules! scramble {
    ($x:expr, $word:expr) => {{
        let x = $x;
        let x = (x.clone() ^ (x >> 16)) * $word(0x7feb_352d_u32);
        let x = (x.clone() ^ (x >> 15)) * $word(0x846c_a68b_u32);
        x.clone() ^ (x >> 16)
    }};
}

fn offset(stream: u32) -> u32 {
    (stream + 1).wrapping_mul(0x9e37_79b9)
}

#[allow(clippy::clone_on_copy)]
fn hash(index: u32, stream: u32) -> u32 {
    use std::num::Wrapping;
    scramble!(Wrapping(index) + Wrapping(offset(stream)), Wrapping).0
}

static POOL: LazyLock<Tensor> = LazyLock::new(|| {
    let fraction = |index| (f64::from(hash(index, 99)) + 0.5) / 2f64.powi(32);
    let normal = |i: u32| (-2.0 * fraction(2 * i).ln()).sqrt() * (std::f64::consts::TAU * fraction(2 * i + 1)).cos();
    Tensor::from_vec((0..1 << POOL_BITS).map(|i| normal(i) as f32).collect(), [1 << POOL_BITS])
});

impl Input {
    /// The values of a case's `stream`th input.
    pub fn tensor(&self, stream: u32) -> Tensor {
        let count = self.shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        let bits = scramble!(Tensor::arange(count) + Tensor::scalar(offset(stream)), std::convert::identity);
        let uniform = || (&bits >> 8).cast(DType::F32) * 0.5f32.powi(24);
        let values = match self.values {
            Values::Normal => POOL.take(&(&bits >> (32 - POOL_BITS))),
            Values::Uniform => uniform(),
            Values::Logits => uniform() * 10.0 - 5.0,
            Values::Indices(bound) => (bits.cast(DType::U64) * bound as u64) >> 32,
        };
        values.cast(self.dtype).reshape(&self.shape)
    }
}

/// The elements of a result that are compared: all of a few, or else the first, the last and some between.
pub fn positions(count: usize) -> Vec<u32> {
    const SAMPLES: u32 = 256;
    let count = u32::try_from(count).unwrap_or(u32::MAX);
    let position = |i| match i {
        _ if count <= SAMPLES => i,
        0 | 1 => i * (count - 1),
        _ => hash(i, 98) % count,
    };
    (0..count.min(SAMPLES)).map(position).collect()
}
