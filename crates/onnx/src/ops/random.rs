//! Random draws. A node with a seed draws the same in every run, and one without draws anew.

use std::f64::consts::TAU;

use tilewright_tensor::{DType, Result, Tensor};

use super::Class::Random;
use super::{Operator, many, one};
use crate::array::sizes;
use crate::call::{Call, dims, wide};
use crate::invalid;

pub const OPERATORS: &[Operator] = &[
    one("RandomUniform", 0, uniform).is(Random),
    one("RandomUniformLike", 1, uniform).is(Random).measuring(0),
    one("RandomNormal", 0, normal).is(Random),
    one("RandomNormalLike", 1, normal).is(Random).measuring(0),
    one("Bernoulli", 1, |c| Ok(draw(c, c[0].shape())?.lt(&c[0]).cast(kind(c)?.0))).is(Random),
    one("Multinomial", 1, |c| {
        let [batch, classes] = dims(&c[0])?;
        let noise = -(-draw(c, &[batch, c.count_or("sample_size", 1)?, classes])?.log()).log();
        Ok((wide(&c[0]).unsqueeze(1) + noise).argmax(-1).cast(c.dtype("dtype")?.unwrap_or(DType::I32)))
    })
    .is(Random),
    many("Dropout", 1, |c| {
        let is_training = c.scalar(2)?.unwrap_or(0) != 0 && c.number(1)? != Some(0.0);
        let kept = Tensor::ones(if c.opset < 10 { c[0].dtype() } else { DType::Bool }, c[0].shape());
        if is_training { Err(invalid!("training mode is not supported")) } else { Ok(vec![c[0].clone(), kept]) }
    })
    .is(super::Class::View)
    .reading(&[1, 2]),
];

/// f32 values between 0 and 1.
fn draw(c: &Call, shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::uniform_from(c.key.as_ref().ok_or_else(|| invalid!("it has no random key"))?, shape))
}

/// The result's type and shape.
fn kind(c: &Call) -> Result<(DType, Vec<usize>)> {
    let dtype = c.dtype("dtype")?.or(c.optional(0).map(Tensor::dtype)).unwrap_or(DType::F32);
    let shape = c.optional(0).map_or_else(|| sizes(c.list("shape").unwrap_or_default()), |x| Ok(x.shape().into()))?;
    Ok((dtype, shape))
}

fn uniform(c: &Call) -> Result<Tensor> {
    let ((dtype, shape), low) = (kind(c)?, c.float("low", 0.0));
    Ok((draw(c, &shape)? * (c.float("high", 1.0) - low) + low).cast(dtype))
}

fn normal(c: &Call) -> Result<Tensor> {
    let (dtype, shape) = kind(c)?;
    let pair = draw(c, &[&[2], &shape[..]].concat())?;
    let standard = (pair.at(0).log() * -2.0).sqrt() * (pair.at(1) * TAU).cos();
    Ok((standard * c.float("scale", 1.0) + c.float("mean", 0.0)).cast(dtype))
}
