//! Random numbers as a hash of a key and an index. They are plain tensor arithmetic, so they fuse, and every device
//! draws the same stream.

use tilewright_graph::DType;

use crate::Tensor;

/// The key of the `stream`th of a seed's independent streams (the SplitMix64 generator).
pub fn random_key(seed: u64, stream: u64) -> [u32; 2] {
    let mix = |mut x: u64| {
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    };
    let key = mix(mix(seed).wrapping_add(stream.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    [key as u32, (key >> 32) as u32]
}

/// A bijection of u32 in which every input bit reaches every output bit.
#[track_caller]
fn scramble(x: Tensor) -> Tensor {
    let x = (&x ^ (&x >> 16)) * 0x7feb_352d;
    let x = (&x ^ (&x >> 15)) * 0x846c_a68b;
    &x ^ (&x >> 16)
}

/// `[rows, count]` values strictly between 0 and 1, from keys `[rows, 2]`.
#[track_caller]
pub(super) fn uniform_rows(keys: &Tensor, count: usize) -> Tensor {
    let bits = scramble(scramble(Tensor::arange(count) + keys.slice(1, 0..1)) ^ keys.slice(1, 1..2));
    ((bits >> 9).cast(DType::F32) + 0.5) * (1.0 / (1 << 23) as f32)
}

impl Tensor {
    /// f32 values spread evenly between 0 and 1, both excluded. The same seed gives the same values everywhere.
    #[track_caller]
    pub fn uniform(shape: impl AsRef<[usize]>, seed: u64) -> Tensor {
        let count = shape.as_ref().iter().fold(1usize, |count, &size| count.saturating_mul(size));
        uniform_rows(&Tensor::from_vec(random_key(seed, 0).into(), [1, 2]), count).reshape(shape)
    }
}
