//! Functions of single elements, and of pairs.

use std::f64::consts::{FRAC_PI_2, LN_2};

use tilewright_tensor::{DType, Result, Tensor};

use super::Class::Plain;
use super::{Operator, one, plus};
use crate::call::{Call, wide};
use crate::invalid;

pub const OPERATORS: &[Operator] = &[
    one("Add", 2, |c| Ok(&c[0] + &c[1])).is(Plain),
    one("Sub", 2, |c| Ok(&c[0] - &c[1])).is(Plain),
    one("Mul", 2, |c| Ok(&c[0] * &c[1])).is(Plain),
    one("Div", 2, |c| Ok(if c[0].dtype().is_float() { &c[0] / &c[1] } else { truncated(&c[0], &c[1]) })),
    one("Mod", 2, remainder),
    one("Pow", 2, power),
    one("Sum", 1, |c| Ok(fold(c, |a, b| a + b))).is(Plain),
    one("Mean", 1, |c| Ok((fold(c, |a, b| wide(&a) + b) / c.tensors().len()).cast(c[0].dtype()))).is(Plain),
    one("Max", 1, |c| Ok(fold(c, |a, b| a.maximum(b)))).is(Plain),
    one("Min", 1, |c| Ok(fold(c, |a, b| a.minimum(b)))).is(Plain),
    one("Where", 3, |c| Ok(c[0].select(&c[1], &c[2]))).is(Plain),
    one("Clip", 1, clip).is(Plain),
    one("Cast", 1, |c| Ok(c[0].cast(target(c)?))),
    one("CastLike", 2, |c| Ok(c[0].cast(c[1].dtype()))).measuring(1),
    one("BitCast", 1, bit_cast),
    // Comparisons, logic and bits.
    one("Equal", 2, |c| Ok(c[0].equals(&c[1]))),
    one("Less", 2, |c| Ok(c[0].lt(&c[1]))),
    one("LessOrEqual", 2, |c| Ok(c[0].le(&c[1]))),
    one("Greater", 2, |c| Ok(c[0].gt(&c[1]))),
    one("GreaterOrEqual", 2, |c| Ok(c[0].ge(&c[1]))),
    one("IsNaN", 1, |c| Ok(c[0].is_nan())),
    one("IsInf", 1, |c| {
        let is = |name, infinity: f64| c[0].equals(if c.int(name, 1) != 0 { infinity } else { f64::NAN });
        Ok(is("detect_positive", f64::INFINITY) | is("detect_negative", f64::NEG_INFINITY))
    }),
    one("And", 2, |c| Ok(&c[0] & &c[1])),
    one("Or", 2, |c| Ok(&c[0] | &c[1])),
    one("Xor", 2, |c| Ok(&c[0] ^ &c[1])),
    one("Not", 1, |c| Ok(!&c[0])),
    one("BitwiseAnd", 2, |c| Ok(&c[0] & &c[1])),
    one("BitwiseOr", 2, |c| Ok(&c[0] | &c[1])),
    one("BitwiseXor", 2, |c| Ok(&c[0] ^ &c[1])),
    one("BitwiseNot", 1, |c| Ok(!&c[0])),
    one("BitShift", 2, shift),
    // Functions.
    one("Neg", 1, |c| Ok(-&c[0])).is(Plain),
    one("Abs", 1, |c| Ok(c[0].abs())).is(Plain),
    one("Sign", 1, |c| Ok(c[0].sign())),
    one("Floor", 1, |c| Ok(c[0].floor())),
    one("Ceil", 1, |c| Ok(c[0].ceil())),
    one("Round", 1, |c| Ok(c[0].round())),
    one("Reciprocal", 1, |c| Ok(c[0].recip())),
    one("Sqrt", 1, |c| Ok(c[0].sqrt())),
    one("Exp", 1, |c| Ok(c[0].exp())),
    one("Expm1", 1, |c| Ok(c[0].expm1())),
    one("Log", 1, |c| Ok(c[0].log())),
    one("Log1p", 1, |c| Ok(c[0].log1p())),
    one("Erf", 1, |c| formula(c, |x| x.erf())).is(Plain),
    one("Sin", 1, |c| Ok(c[0].sin())),
    one("Cos", 1, |c| Ok(c[0].cos())),
    one("Tan", 1, |c| Ok(c[0].tan())),
    one("Atan", 1, |c| formula(c, atan)),
    one("Asin", 1, |c| formula(c, |x| atan(&(x / ((1.0 - x) * (x + 1.0)).sqrt())))),
    one("Acos", 1, |c| formula(c, |x| atan(&((1.0 - x) / (x + 1.0)).sqrt()) * 2.0)),
    one("Sinh", 1, |c| formula(c, |x| ((x * 0.5).expm1() - (x * -0.5).expm1()) * cosh(&(x * 0.5)))),
    one("Cosh", 1, |c| formula(c, cosh)),
    one("Tanh", 1, |c| Ok(c[0].tanh())).is(Plain),
    one("Asinh", 1, |c| formula(c, |x| x.sign() * area(&x.abs(), x.abs() + x.square() / ((x * x + 1.0).sqrt() + 1.0)))),
    one("Acosh", 1, |c| formula(c, |x| area(x, x - 1.0 + (x - 1.0).sqrt() * (x + 1.0).sqrt()))),
    one("Atanh", 1, |c| formula(c, |x| (x.log1p() - (-x).log1p()) * 0.5)),
    // Activations.
    one("Relu", 1, activation).is(Plain),
    one("Sigmoid", 1, activation).is(Plain),
    one("LeakyRelu", 1, activation).is(Plain),
    one("ThresholdedRelu", 1, activation).is(Plain),
    one("HardSigmoid", 1, activation).is(Plain),
    one("Elu", 1, activation).is(Plain),
    one("Softsign", 1, activation).is(Plain),
    one("Softplus", 1, activation).is(Plain),
    one("PRelu", 2, |c| Ok(c[0].lt(0).select(&c[0] * &c[1], &c[0]))).is(Plain),
    one("HardSwish", 1, |c| formula(c, |x| x * (x * (1.0 / 6.0) + 0.5).clamp(0, 1))).is(Plain),
    one("Mish", 1, |c| formula(c, |x| x * x.softplus().tanh())).is(Plain),
    one("Selu", 1, |c| formula(c, |x| elu(x, c.float("alpha", 1.673_263_2)) * c.float("gamma", 1.050_701))).is(Plain),
    one("Celu", 1, |c| {
        let alpha = c.float("alpha", 1.0);
        formula(c, |x| x.relu() + ((x / alpha).expm1() * alpha).minimum(0))
    })
    .is(Plain),
    one("Shrink", 1, |c| {
        let (limit, bias) = (c.float("lambd", 0.5), c.float("bias", 0.0));
        formula(c, |x| x.lt(-limit).select(x + bias, x.gt(limit).select(x - bias, 0)))
    }),
    one("Swish", 1, |c| Ok(swish(&c[0], c.float("alpha", 1.0)))).is(Plain),
    one("SwiGLU", 2, |c| formula(c, |x| swish(x, c.float("alpha", 1.0)) * &c[1])),
    one("Gelu", 1, |c| gelu(c, &c[0])).is(Plain),
    one("GeGLU", 2, |c| Ok((gelu(c, &wide(&c[0]))? * &c[1]).cast(c[0].dtype()))),
    one("com.microsoft.Gelu", 1, |c| Ok(c[0].gelu())).is(Plain),
    one("com.microsoft.BiasGelu", 2, |c| Ok((&c[0] + &c[1]).gelu())).is(Plain),
    one("com.microsoft.FastGelu", 1, |c| Ok(plus(c[0].clone(), c.optional(1)).gelu_tanh())).is(Plain),
    one("com.microsoft.QuickGelu", 1, |c| Ok(swish(&c[0], c.float("alpha", 1.702)))).is(Plain),
];

/// A function of the first input that is worked out in f32 or f64, and rounded once.
fn formula(c: &Call, function: impl Fn(&Tensor) -> Tensor) -> Result<Tensor> {
    Ok(function(&wide(&c[0])).cast(c[0].dtype()))
}

fn fold(c: &Call, join: impl Fn(Tensor, &Tensor) -> Tensor) -> Tensor {
    c.tensors().into_iter().skip(1).fold(c[0].clone(), join)
}

fn target(c: &Call) -> Result<DType> {
    c.dtype("to")?.ok_or_else(|| invalid!("it has no type to cast to"))
}

fn bit_cast(c: &Call) -> Result<Tensor> {
    let (x, to) = (&c[0], target(c)?);
    let is_byte = |dtype: DType| dtype.size() == 1;
    Ok(if is_byte(x.dtype()) && is_byte(to) { x.cast(to) } else { x.bitcast(to) })
}

/// The quotient of integers, rounded toward zero.
fn truncated(a: &Tensor, b: &Tensor) -> Tensor {
    if a.dtype().is_signed() { a.floor_div(b) + ((a % b).not_equals(0) & (a ^ b).lt(0)) } else { a.floor_div(b) }
}

fn remainder(c: &Call) -> Result<Tensor> {
    let (a, b) = (&c[0], &c[1]);
    if !a.dtype().is_float() {
        return Ok(if c.flag("fmod") { a - truncated(a, b) * b } else { a % b });
    }
    formula(c, |a| {
        let (size, is_negative) = (a.abs() % wide(b).abs(), |x: &Tensor| x.minimum(x.recip()).lt(0));
        let size = (a.is_finite() & b.abs().gt(0)).select(size, f64::NAN);
        if c.flag("fmod") {
            return is_negative(a).select(-&size, &size);
        }
        let size = (size.not_equals(0) & (a.lt(0) ^ b.lt(0))).select(b.abs() - &size, size);
        b.lt(0).select(-&size, &size)
    })
}

fn power(c: &Call) -> Result<Tensor> {
    let (base, exponent, dtype) = (&c[0], &c[1], c[0].dtype());
    let compiled_in = c.array(1).filter(|array| array.origin < crate::array::Origin::Shapes);
    Ok(match compiled_in.and_then(|array| array.known_number()).filter(|_| exponent.rank() <= base.rank()) {
        Some(number) if dtype.is_float() => base.pow(number),
        _ if dtype.is_float() => wide(base).pow(exponent.cast(dtype.computed())).cast(dtype),
        _ if exponent.dtype().is_float() => {
            let inexact = wide(base).pow(exponent).cast(dtype);
            exponent.floor().equals(exponent).select(base.pow(exponent.cast(dtype)), inexact)
        }
        _ => base.pow(exponent.cast(dtype)),
    })
}

fn clip(c: &Call) -> Result<Tensor> {
    if c.opset < 11 {
        return formula(c, |x| x.clamp(c.float("min", f32::MIN), c.float("max", f32::MAX)));
    }
    let raised = c.optional(1).map_or(c[0].clone(), |low| c[0].maximum(low));
    Ok(c.optional(2).map_or(raised.clone(), |high| raised.minimum(high)))
}

fn shift(c: &Call) -> Result<Tensor> {
    let (x, by) = (&c[0], &c[1]);
    let is_within = by.ge(0) & by.lt(8 * x.dtype().size());
    Ok(match c.choice("direction", &["LEFT", "RIGHT"])? {
        "LEFT" => is_within.select(x << by, 0),
        _ => is_within.select(x >> by, 0 - x.lt(0).cast(x.dtype())),
    })
}

/// A rough angle, corrected by the tangent of what it lacks, which cubes its error.
fn atan(x: &Tensor) -> Tensor {
    let size = x.abs();
    let t = size.minimum(size.recip());
    let mut angle = &t / (t.square() * 0.28 + 1.0);
    for _ in 0..x.dtype().words() {
        let (sin, cos) = (angle.sin(), angle.cos());
        angle += (&t * &cos - &sin) / (cos + &t * sin);
    }
    x.sign() * size.gt(1).select(FRAC_PI_2 - &angle, &angle)
}

fn cosh(x: &Tensor) -> Tensor {
    let root = (x.abs() * 0.5).exp();
    &root * 0.5 * &root + 0.5 / root.square()
}

/// `log(1 + excess)`, or for an `x` whose square could overflow, `log(2 x)`.
fn area(x: &Tensor, excess: Tensor) -> Tensor {
    x.gt(1e9).select(x.log() + LN_2, excess.log1p())
}

fn elu(x: &Tensor, alpha: f32) -> Tensor {
    x.lt(0).select(x.expm1() * alpha, x)
}

fn swish(x: &Tensor, alpha: f32) -> Tensor {
    if alpha == 1.0 { x.silu() } else { (wide(x) * (wide(x) * alpha).sigmoid()).cast(x.dtype()) }
}

fn gelu(c: &Call, x: &Tensor) -> Result<Tensor> {
    Ok(if c.choice("approximate", &["none", "tanh"])? == "tanh" { x.gelu_tanh() } else { x.gelu() })
}

fn activation(c: &Call) -> Result<Tensor> {
    activate(c.op.name, &c[0], &mut |name| c.float_list(name).first().copied())
}

/// An activation that other operators can name. It asks for its `alpha` and `beta` only if it has them.
pub fn activate(name: &str, x: &Tensor, parameter: &mut dyn FnMut(&str) -> Option<f32>) -> Result<Tensor> {
    let (mut get, w) = (|name, default: f32| parameter(name).unwrap_or(default), &wide(x));
    let y = match name.to_ascii_lowercase().as_str() {
        "relu" => x.relu(),
        "sigmoid" => x.sigmoid(),
        "tanh" => x.tanh(),
        "softplus" => x.softplus(),
        "leakyrelu" => x.lt(0).select(x * get("alpha", 0.01), x),
        "thresholdedrelu" => w.gt(get("alpha", 1.0)).select(x, 0),
        "elu" => elu(w, get("alpha", 1.0)),
        "softsign" => w / (w.abs() + 1.0),
        "hardsigmoid" => (w * get("alpha", 0.2) + get("beta", 0.5)).clamp(0, 1),
        "affine" => w * get("alpha", 1.0) + get("beta", 0.0),
        "scaledtanh" => (w * get("beta", 1.0)).tanh() * get("alpha", 1.0),
        "clip" => w.clamp(get("alpha", f32::MIN), get("beta", f32::MAX)),
        _ => return Err(invalid!("`{name}` is not an activation")),
    };
    Ok(y.cast(x.dtype()))
}
