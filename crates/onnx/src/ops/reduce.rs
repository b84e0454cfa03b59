//! Reductions, running folds and losses.

use tilewright_tensor::{DType, Keep, Result, Tensor, ensure};

use super::shape::{positions, signed};
use super::{Operator, many, one};
use crate::array::position;
use crate::call::{Call, wide};

pub const OPERATORS: &[Operator] = &[
    one("ReduceSum", 1, |c| reduce(c, |x, axes| x.sum(axes))).reading(&[1]),
    one("ReduceProd", 1, |c| reduce(c, |x, axes| x.prod(axes))).reading(&[1]),
    one("ReduceMax", 1, |c| reduce(c, |x, axes| x.max(axes))).reading(&[1]),
    one("ReduceMin", 1, |c| reduce(c, |x, axes| x.min(axes))).reading(&[1]),
    one("ReduceMean", 1, |c| reduce(c, mean)).reading(&[1]),
    one("ReduceL1", 1, |c| reduce(c, |x, axes| x.abs().sum(axes))).reading(&[1]),
    one("ReduceL2", 1, |c| reduce(c, |x, axes| wide(x).square().sum(axes).sqrt())).reading(&[1]),
    one("ReduceSumSquare", 1, |c| reduce(c, |x, axes| x.square().sum(axes))).reading(&[1]),
    one("ReduceLogSum", 1, |c| reduce(c, |x, axes| x.sum(axes).log())).reading(&[1]),
    one("ReduceLogSumExp", 1, |c| reduce(c, |x, axes| x.logsumexp(axes))).reading(&[1]),
    one("ArgMax", 1, |c| extreme(c, |x, axis| x.argmax(axis))),
    one("ArgMin", 1, |c| extreme(c, |x, axis| x.argmin(axis))),
    one("CumSum", 2, |c| running(c, 0, Tensor::cumsum)).reading(&[1]),
    one("CumProd", 2, |c| running(c, 1, Tensor::cumprod)).reading(&[1]),
    one("LogCumSumExp", 1, log_running_sum),
    one("NegativeLogLikelihoodLoss", 2, |c| loss(c, &wide(&c[0]))),
    many("SoftmaxCrossEntropyLoss", 2, |c| {
        let logs = super::norm::log_softmax(&wide(&c[0]), 1);
        Ok(vec![loss(c, &logs)?, logs.cast(c[0].dtype())])
    }),
];

type Kept<'a> = Keep<&'a [isize]>;

fn reduce(c: &Call, fold: fn(&Tensor, Kept) -> Tensor) -> Result<Tensor> {
    let (x, mut axes) = (&c[0], c.setting("axes", 1)?.unwrap_or_default());
    if axes.is_empty() && !c.flag("noop_with_empty_axes") {
        axes = (0..x.rank() as i64).collect();
    }
    let mut axes = Vec::from_iter(positions(&axes, x.rank())?.into_iter().map(|axis| axis as isize));
    axes.sort_unstable();
    axes.dedup();
    let kept = fold(&if x.dtype().is_float() { wide(x) } else { x.clone() }, Keep(&axes)).cast(x.dtype());
    Ok(if c.int("keepdims", 1) != 0 { kept } else { kept.squeeze(&axes[..]) })
}

fn mean(x: &Tensor, axes: Kept) -> Tensor {
    if x.dtype().is_float() {
        return x.mean(axes);
    }
    let sums = x.cast(DType::I64).sum(axes);
    sums.sign() * sums.abs().floor_div(x.count() / sums.count().max(1))
}

fn extreme(c: &Call, find: fn(&Tensor, Kept) -> Tensor) -> Result<Tensor> {
    let axis = signed(&[c.axis(0)? as i64]);
    let found = match c.flag("select_last_index") {
        true => (c[0].shape()[axis[0] as usize] as i64 - 1) - find(&c[0].flip(&axis[..]), Keep(&axis)).cast(DType::I64),
        false => find(&c[0], Keep(&axis)).cast(DType::I64),
    };
    Ok(if c.int("keepdims", 1) != 0 { found } else { found.squeeze(&axis[..]) })
}

/// Moves entries `by` places along an axis, and fills the start.
fn delayed(x: &Tensor, axis: isize, by: usize, fill: f64) -> Tensor {
    x.pad(axis, [by, 0], fill).slice(axis, ..-(by as isize))
}

fn running(c: &Call, identity: u8, scan: fn(&Tensor, isize) -> Tensor) -> Result<Tensor> {
    let axis = position(c.scalar(1)?.unwrap_or(0), c[0].rank())? as isize;
    let turned = |x: &Tensor| if c.flag("reverse") { x.flip(axis) } else { x.clone() };
    let x = if c.flag("exclusive") { delayed(&turned(&c[0]), axis, 1, identity.into()) } else { turned(&c[0]) };
    Ok(turned(&scan(&x, axis)).cast(c[0].dtype()))
}

/// Each round doubles how far back the sums reach, so no term is ever scaled by a later, larger one.
fn log_running_sum(c: &Call) -> Result<Tensor> {
    let (axis, mut x, mut reach) = (c.axis(0)?, wide(&c[0]), 1);
    while reach < c[0].shape()[axis] {
        let earlier = delayed(&x, axis as isize, reach, f64::NEG_INFINITY);
        let top = x.maximum(&earlier);
        x = top.is_finite().select(&top + (x.minimum(earlier) - &top).exp().log1p(), &top);
        reach *= 2;
    }
    Ok(x.cast(c[0].dtype()))
}

fn loss(c: &Call, logs: &Tensor) -> Result<Tensor> {
    let targets = &c[1];
    ensure!(logs.rank() == targets.rank() + 1, "{targets:?} does not hold labels for {logs:?}");
    let is_counted = c.maybe_int("ignore_index").map_or(targets.full_like(1), |ignored| targets.not_equals(ignored));
    let weights = c.optional(2).map_or(Tensor::ones(logs.dtype(), []), |weights| wide(weights).take(targets));
    let losses = is_counted.select(-logs.gather(1, &targets.unsqueeze(1)).squeeze(1) * &weights, 0);
    let result = match c.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => losses.sum(..) / is_counted.select(weights, 0).sum(..),
        "sum" => losses.sum(..),
        _ => losses,
    };
    Ok(result.cast(c[0].dtype()))
}
