//! Fourier transforms, as products with their matrices, and the tables that go with them.

use std::f64::consts::TAU;

use tilewright_tensor::{DType, Result, Tensor, ensure};

use super::{Operator, one};
use crate::array::{position, size};
use crate::call::{Call, dims, wide};
use crate::invalid;

/// The longest transform. Its matrix grows with the square.
const MAX_LENGTH: usize = 8192;
/// The longest window, and the most entries in a matrix of mel weights.
const MAX_TABLE: usize = 1 << 24;

pub const OPERATORS: &[Operator] = &[
    one("DFT", 1, dft).reading(&[1, 2]),
    one("STFT", 2, stft).reading(&[1, 3]),
    one("HannWindow", 1, |c| window(c, [0.5, 0.5, 0.0])).reading(&[0]),
    one("BlackmanWindow", 1, |c| window(c, [0.42, 0.5, 0.08])).reading(&[0]),
    one("HammingWindow", 1, |c| {
        let given = [c.float("alpha", 0.54).into(), c.float("beta", 0.46).into(), 0.0];
        window(c, if c.opset < 29 { [25.0 / 46.0, 21.0 / 46.0, 0.0] } else { given })
    })
    .reading(&[0]),
    one("MelWeightMatrix", 5, mel_weights).reading(&[0, 1, 2, 3, 4]),
];

/// Values from the host, in a type that the device has.
fn table(values: Vec<f64>, dtype: DType) -> Tensor {
    if dtype == DType::F64 {
        return values.into();
    }
    Tensor::from(Vec::from_iter(values.into_iter().map(|value| value as f32))).cast(dtype)
}

/// `[..., inputs, 1 or 2]` to `[..., outputs, 2]`, by a transform of `length` points that turns in the `sign`'s sense.
fn transform(x: &Tensor, length: usize, outputs: usize, sign: f64) -> Result<Tensor> {
    x.check()?;
    ensure!((1..=MAX_LENGTH).contains(&length), "it takes lengths from 1 to {MAX_LENGTH}, not {length}");
    let Some(&[inputs, parts @ (1 | 2)]) = x.shape().last_chunk() else {
        return Err(invalid!("the last axis of {x:?} must hold one real or two complex parts"));
    };
    // What an input's real and imaginary part give to an output's, at each turn. Zeros are exact.
    let turn = |step: usize| {
        let (sin, cos) = (sign * TAU * step as f64 / length as f64).sin_cos();
        [cos, sin, -sin, cos].map(|value| if value.abs() < 1e-12 { 0.0 } else { value })
    };
    let (turns, inputs) = (table((0..length).flat_map(turn).collect(), x.dtype()), inputs.min(length));
    let steps = Tensor::arange(inputs).reshape([inputs, 1, 1, 1]) * Tensor::arange(outputs).unsqueeze(1) % length;
    let matrix = turns.take(&(steps * 4 + Tensor::arange(2 * parts).reshape([parts, 1, 2])));
    let rows = x.slice(-2, ..inputs).flatten(-2, -1);
    Ok(rows.matmul(&matrix.reshape([inputs * parts, outputs * 2])).unflatten(-1, [outputs, 2]))
}

fn dft(c: &Call) -> Result<Tensor> {
    let axis = if c.opset < 20 { c.int("axis", 1) } else { c.scalar(2)?.unwrap_or(-2) };
    let (axis, is_half) = (position(axis, c[0].rank())?, c.flag("onesided"));
    ensure!(axis + 1 < c[0].rank(), "the last axis holds the real and imaginary parts");
    let (x, inputs) = (wide(&c[0]).move_axis(axis as isize, -2), c[0].shape()[axis]);
    let is_real = is_half && c.flag("inverse");
    let length = c.scalar(1)?.map_or(Ok(if is_real { 2 * inputs.saturating_sub(1) } else { inputs }), size)?;
    let y = if is_real {
        // Each frequency but the first and the middle one stands for its mirror image too.
        let inputs = inputs.min(length / 2 + 1);
        let is_own = (Tensor::arange(inputs) * 2 % length).equals(0).unsqueeze(1);
        let both = x.slice(-2, ..inputs) * is_own.select(1, 2);
        transform(&both, length, length, 1.0)?.slice(-1, ..1) / length
    } else if c.flag("inverse") {
        transform(&x, length, length, 1.0)? / length
    } else {
        transform(&x, length, if is_half { length / 2 + 1 } else { length }, -1.0)?
    };
    Ok(y.move_axis(-2, axis as isize).cast(c[0].dtype()))
}

fn stft(c: &Call) -> Result<Tensor> {
    let signal = if c[0].rank() == 2 { wide(&c[0]).unsqueeze(-1) } else { wide(&c[0]) };
    let ([_, samples, _], step) = (dims(&signal)?, size(c.scalar(1)?.unwrap_or(0))?);
    let length = c.scalar(3)?.map_or(Ok(c.optional(2).map_or(samples, Tensor::count)), size)?;
    ensure!(step > 0 && length <= samples, "{samples} samples have no frames of {length}, {step} apart");
    let starts = Tensor::arange((samples - length) / step + 1) * step.min(samples);
    let frames = signal.take_axis(1, &(starts.unsqueeze(1) + Tensor::arange(length)));
    let frames = c.optional(2).map_or(frames.clone(), |window| frames * window.unsqueeze(-1));
    let outputs = if c.int("onesided", 1) != 0 { length / 2 + 1 } else { length };
    Ok(transform(&frames, length, outputs, -1.0)?.cast(c[0].dtype()))
}

fn window(c: &Call, [level, first, second]: [f64; 3]) -> Result<Tensor> {
    let length = size(c.scalar(0)?.unwrap_or(0))?;
    ensure!(length <= MAX_TABLE, "it takes lengths of up to {MAX_TABLE}, not {length}");
    let step = TAU / (length as f64 - if c.int("periodic", 1) != 0 { 0.0 } else { 1.0 });
    let value = |at: usize| level - first * (step * at as f64).cos() + second * (2.0 * step * at as f64).cos();
    Ok(table((0..length).map(value).collect(), c.dtype("output_datatype")?.unwrap_or(DType::F32)))
}

fn mel_weights(c: &Call) -> Result<Tensor> {
    let [bands, length] = [0, 1].map(|index| size(c.scalar(index)?.unwrap_or(0)));
    let [rate, low, high] = [2, 3, 4].map(|index| c.number(index).map(Option::unwrap_or_default));
    let (bands, length, rate, mel) = (bands?, length?, rate?, |hertz: f64| 2595.0 * (1.0 + hertz / 700.0).log10());
    let (bins, low, high) = (length / 2 + 1, mel(low?), mel(high?));
    ensure!(bins.saturating_mul(bands) <= MAX_TABLE, "its matrix would have more than {MAX_TABLE} entries");
    let edge = |index: usize| {
        let hertz = 700.0 * (10f64.powf((low + index as f64 * (high - low) / (bands + 2) as f64) / 2595.0) - 1.0);
        ((length + 1) as f64 * hertz / rate).floor()
    };
    let edges = Vec::from_iter((0..bands + 2).map(edge));
    let weight = |at: usize| match ((at / bands) as f64, &edges[at % bands..]) {
        (bin, &[_, center, ..]) if bin == center => 1.0,
        (bin, &[start, center, ..]) if bin < center => ((bin - start) / (center - start)).max(0.0),
        (bin, edges) => ((edges[2] - bin) / (edges[2] - edges[1])).max(0.0),
    };
    let dtype = c.dtype("output_datatype")?.unwrap_or(DType::F32);
    Ok(table((0..bins * bands).map(weight).collect(), dtype).reshape([bins, bands]))
}
