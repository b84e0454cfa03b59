//! Rotary position embeddings. Angles are always f32.

use tilewright_graph::{DType, Op, RowFunction};

use crate::{Operand, Scalar, Tensor};

/// The longest context that is served. Beyond it, f32 angles are off by more than a tenth of a radian.
pub const MAX_POSITION: usize = 1 << 21;

/// Which two values of a head turn together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// Those half of the turned part apart, as in Llama and GPT-NeoX.
    #[default]
    HalfSplit,
    /// Neighbours, as in GPT-J.
    Adjacent,
}

/// How fast a [`Rope`] turns. The default is half-split, with base 10,000 and scale 1.
#[derive(Clone, Copy, Debug)]
pub struct RopeOptions {
    /// Which values turn together.
    pub pairing: Pairing,
    /// Pair `i` of `n` turns by `base^(-i / n)` radians a position.
    pub base: f64,
    /// What positions are multiplied by.
    pub scale: f64,
}

impl Default for RopeOptions {
    fn default() -> RopeOptions {
        RopeOptions { pairing: Pairing::HalfSplit, base: 10_000.0, scale: 1.0 }
    }
}

/// Turns the first values of each head by the head's position.
///
/// ```
/// # use tilewright_tensor::{Pairing, Rope, RopeOptions, Tensor};
/// // Two of the three values turn, a quarter turn a position.
/// let options = RopeOptions { pairing: Pairing::Adjacent, scale: std::f64::consts::FRAC_PI_2, ..Default::default() };
/// let turned = Rope::new(2, options).forward(&Tensor::from([[1f32, 2.0, 3.0], [1.0, 2.0, 3.0]]), 1);
/// assert_eq!(turned.round().to_vec::<f32>()?, [-2.0, 1.0, 3.0, -1.0, -2.0, 3.0]);
/// # Ok::<(), tilewright_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rope {
    /// For each value. The first of a pair turns backwards, which gives its sine the sign that the rotation needs.
    frequencies: Tensor,
    pairing: Pairing,
}

impl Rope {
    /// Turns the first `dims` values of a head; any others pass unchanged.
    #[track_caller]
    pub fn new(dims: usize, RopeOptions { pairing, base, scale }: RopeOptions) -> Rope {
        const MAX_DIMS: usize = 1 << 20;
        if !(dims.is_multiple_of(2) && dims <= MAX_DIMS && base.is_finite() && base > 0.0 && scale.is_finite()) {
            let why = format!(
                "RoPE takes an even number of values up to {MAX_DIMS}, a positive base and a finite scale, not {dims}, \
                 {base} and {scale}"
            );
            return Rope { frequencies: super::refuse(&[], why), pairing };
        }
        let ratio = base.powf(-2.0 / dims as f64);
        let frequencies = std::iter::successors(Some(scale), |frequency| Some(frequency * ratio)).take(dims / 2);
        Rope::with_frequencies(&frequencies.map(|frequency| frequency as f32).collect::<Vec<_>>(), pairing)
    }

    /// Turns pair `i` by `frequencies[i]` radians a position.
    pub fn with_frequencies(frequencies: &[f32], pairing: Pairing) -> Rope {
        let signed: Vec<f32> = match pairing {
            Pairing::HalfSplit => frequencies.iter().map(|f| -f).chain(frequencies.iter().copied()).collect(),
            Pairing::Adjacent => frequencies.iter().flat_map(|&f| [-f, f]).collect(),
        };
        Rope { frequencies: signed.into(), pairing }
    }

    /// Turns `[..., length, dim]`, whose positions count from `offset`: a number, or a tensor that broadcasts to `[...,
    /// length]`, such as one offset for each sequence.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, offset: impl Into<Operand>) -> Tensor {
        match Rope::start(offset.into()) {
            None => Tensor::composite([x, &self.frequencies], self.pairing, |[x, frequencies], pairing| {
                Rope { frequencies: frequencies.clone(), pairing }.turn(x, 0.into())
            }),
            Some(start) => {
                Tensor::composite([x, &self.frequencies, &start], self.pairing, |[x, frequencies, start], pairing| {
                    Rope { frequencies: frequencies.clone(), pairing }.turn(x, start.into())
                })
            }
        }
    }

    fn turn(&self, x: &Tensor, offset: Operand) -> Tensor {
        let Some(&[length, _]) = x.shape().last_chunk() else {
            return x.refuse(format!("RoPE takes [..., length, dim], not {x:?}"));
        };
        let positions = Rope::positions(length, offset);
        if positions.count() * x.shape()[x.rank() - 1] < x.count() {
            return x.rope(&self.rotation(&positions));
        }
        // No angle is used twice, so they need no table.
        let angles = positions.cast(DType::F32).unsqueeze(-1) * &self.frequencies;
        x.rope(&Rotation { cos: angles.cos(), sin: angles.sin(), pairing: self.pairing })
    }

    /// `length` positions from `offset`.
    #[track_caller]
    pub(crate) fn positions(length: usize, offset: Operand) -> Tensor {
        let steps = Tensor::arange(length).cast(DType::F32);
        if let Some(start) = Rope::start(offset) { steps + start } else { steps }
    }

    /// An offset other than 0, as data, so that the steps of a decoder share one plan.
    fn start(offset: Operand) -> Option<Tensor> {
        match offset {
            Operand::Number(Scalar::Integer(0)) => None,
            Operand::Number(offset) => Some(Tensor::scalar(offset.to_f64() as f32)),
            Operand::Tensor(offset) => Some(offset),
        }
    }

    /// The turns at these positions, for [`Tensor::rope`] on tensors whose leading axes they broadcast to.
    #[track_caller]
    pub fn rotation(&self, positions: &Tensor) -> Rotation {
        let (count, shape) = (positions.count(), [positions.shape(), self.frequencies.shape()].concat());
        // One table holds both, so that one step makes it.
        let angles = positions.cast(DType::F32).reshape([count, 1, 1]).broadcast([count, 2, 1]) * &self.frequencies;
        let table = Tensor::arange(2).reshape([2, 1]).select(angles.sin(), angles.cos());
        let (cos, sin) = (table.slice(1, 0..1).reshape(&shape), table.slice(1, 1..2).reshape(&shape));
        Rotation { cos, sin, pairing: self.pairing }
    }
}

/// The cosines and sines by which RoPE turns each token's heads, for all layers to share.
#[derive(Clone, Debug)]
pub struct Rotation {
    cos: Tensor,
    sin: Tensor,
    pairing: Pairing,
}

impl Rotation {
    /// For `[tokens, heads, dim]` with tokens at `positions`, and heads whose values `i` and `i + frequencies.len()`
    /// turn together by `frequencies[i]` radians a position. [`Rope::rotation`] serves other layouts.
    #[track_caller]
    pub fn new(positions: &Tensor, frequencies: &[f32]) -> Rotation {
        Rope::with_frequencies(frequencies, Pairing::HalfSplit).rotation(&positions.reshape([positions.count(), 1]))
    }

    /// The same turns, which also multiply the values that turn, as YaRN does.
    #[track_caller]
    pub fn scaled(&self, factor: f32) -> Rotation {
        Rotation { cos: &self.cos * factor, sin: &self.sin * factor, pairing: self.pairing }
    }

    /// These turns where the condition holds, and elsewhere the angles of `other`. All three broadcast.
    #[track_caller]
    pub fn or(&self, condition: &Tensor, other: &Rotation) -> Rotation {
        let (cos, sin) = (condition.select(&self.cos, &other.cos), condition.select(&self.sin, &other.sin));
        Rotation { cos, sin, pairing: self.pairing }
    }
}

impl Tensor {
    /// Turns the first values of each row, as many as the rotation has.
    #[track_caller]
    pub fn rope(&self, rotation: &Rotation) -> Tensor {
        let (Rotation { cos, sin, pairing }, x) = (rotation, self.cast(self.float_type()));
        match (cos.shape().last(), x.shape().last()) {
            (Some(&dims), Some(&width)) if dims == width => {
                let function = RowFunction::Rope(if *pairing == Pairing::Adjacent { 1 } else { dims / 2 });
                Tensor::apply(Op::Rows(function), &[&x, &x.companion(cos.into()), &x.companion(sin.into())])
            }
            (Some(&dims), Some(&width)) if dims < width => {
                Tensor::concat(&[x.slice(-1, ..dims).rope(rotation), x.slice(-1, dims..)], -1)
            }
            _ => super::refuse(&[self, cos], format!("cannot turn {self:?} by the angles {cos:?}")),
        }
    }
}
