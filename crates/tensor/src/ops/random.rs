//! Random numbers as a hash of a key and an index. They are plain tensor arithmetic, so they fuse, and every device
//! draws the same stream.

use std::ops::Range;

use tilewright_graph::BinaryOp::MulHigh;
use tilewright_graph::DType;

use crate::{Element, Tensor};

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
    let x = (&x ^ (&x >> 15)) * 0x846c_a68b_u32;
    &x ^ (&x >> 16)
}

/// u32 `[rows, count]`, from keys `[rows, 2]`.
#[track_caller]
fn bit_rows(keys: &Tensor, count: usize) -> Tensor {
    scramble(scramble(Tensor::arange(count) + keys.slice(1, 0..1)) ^ keys.slice(1, 1..2))
}

/// Random bits as f32 strictly between 0 and 1.
#[track_caller]
fn fraction(bits: Tensor) -> Tensor {
    ((bits >> 9).cast(DType::F32) + 0.5) * (1.0 / (1 << 23) as f32)
}

/// `[rows, count]` values strictly between 0 and 1, from keys `[rows, 2]`.
#[track_caller]
pub(super) fn uniform_rows(keys: &Tensor, count: usize) -> Tensor {
    fraction(bit_rows(keys, count))
}

/// The u32 values of one of a seed's streams. The key is data, so all seeds share a plan.
#[track_caller]
fn bits(shape: &[usize], seed: u64, stream: u64) -> Tensor {
    let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    bit_rows(&Tensor::from([random_key(seed, stream)]), count).reshape(shape)
}

impl Tensor {
    /// f32 values spread evenly between 0 and 1, both excluded. The same seed gives the same values everywhere.
    #[track_caller]
    pub fn uniform(shape: impl AsRef<[usize]>, seed: u64) -> Tensor {
        fraction(bits(shape.as_ref(), seed, 0))
    }

    /// The same, from a key that is itself a tensor: two u32, as from [`random_key`].
    #[track_caller]
    pub fn uniform_from(key: &Tensor, shape: impl AsRef<[usize]>) -> Tensor {
        let count = shape.as_ref().iter().fold(1usize, |count, &size| count.saturating_mul(size));
        uniform_rows(&key.reshape([1, 2]), count).reshape(shape)
    }

    /// f32 values from the normal distribution with mean 0 and variance 1, by the Box-Muller transform.
    #[track_caller]
    pub fn normal(shape: impl AsRef<[usize]>, seed: u64) -> Tensor {
        let (radius, turn) = (fraction(bits(shape.as_ref(), seed, 1)), fraction(bits(shape.as_ref(), seed, 2)));
        (radius.log() * -2.0).sqrt() * (turn * std::f32::consts::TAU).cos()
    }

    /// Integers of the range's type, spread evenly over it.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let dice = Tensor::integers(1u8..7, [1000], 42);
    /// assert_eq!((dice.min(..).item::<u8>()?, dice.max(..).item::<u8>()?), (1, 6));
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[doc(alias = "randint")]
    #[track_caller]
    pub fn integers<T: Element + Into<i128>>(range: Range<T>, shape: impl AsRef<[usize]>, seed: u64) -> Tensor {
        let (low, end): (i128, i128) = (range.start.into(), range.end.into());
        if low >= end {
            return super::refuse(&[], format!("there are no integers to draw in {low}..{end}"));
        }
        // A random fraction times the span, by long multiplication in 32-bit digits. The fraction has one digit more
        // than the span, so that no value is favoured by more than one part in 2³².
        let (span, shape) = ((end - low) as u64, shape.as_ref());
        let (first, second) = (bits(shape, seed, 3), bits(shape, seed, 4));
        if let Ok(span) = u32::try_from(span) {
            let factor = Tensor::full(DType::U32, [], span);
            let (whole, part) = (first.binary(MulHigh, &factor), first * span);
            let offset = whole + (&part + second.binary(MulHigh, &factor)).lt(part);
            return match T::DTYPE.words() {
                1 => offset + low as u32,
                _ => offset.cast(DType::U64) + low as u64,
            }
            .cast(T::DTYPE);
        }
        let [a, b, c] = [first, second, bits(shape, seed, 5)].map(|digit| digit.cast(DType::U64));
        let (upper, lower) = (span >> 32, span as u32);
        let (left, right) = (&a * lower, &b * upper);
        let carry = ((&left & u32::MAX) + (&right & u32::MAX) + ((b * lower) >> 32) + ((c * upper) >> 32)) >> 32;
        (a * upper + (left >> 32) + (right >> 32) + carry + low as u64).cast(T::DTYPE)
    }

    /// Draws a u32 index along an axis of these logits, which is removed, with the probabilities of their softmax.
    #[track_caller]
    pub fn categorical(&self, axis: isize, seed: u64) -> Tensor {
        // The highest of logits plus Gumbel noise is distributed as their softmax.
        (self.widened() - (-fraction(bits(self.shape(), seed, 6)).log()).log()).argmax(axis)
    }
}
