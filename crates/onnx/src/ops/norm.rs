//! Norms and softmax.

use tilewright_tensor::{DType, INFER, Keep, Operand, Result, Tensor, ensure};

use super::Class::{Norm, Plain};
use super::shape::{as_matrix, positions, signed};
use super::{Operator, along, many, one, plus};
use crate::call::{Call, wide};

pub const OPERATORS: &[Operator] = &[
    one("Softmax", 1, |c| softmax(c, &c[0], Tensor::softmax)).is(Norm),
    one("LogSoftmax", 1, |c| softmax(c, &c[0], log_softmax)),
    one("Hardmax", 1, |c| {
        softmax(c, &c[0], |x, axis| {
            let steps = along(&Tensor::arange(x.shape()[axis as usize]), axis as usize, x.rank());
            x.argmax(Keep(axis)).equals(steps).cast(x.dtype())
        })
    }),
    many("LayerNormalization", 2, |c| trailing(c, true)).is(Norm),
    many("RMSNormalization", 2, |c| trailing(c, false)).is(Norm),
    many("SimplifiedLayerNormalization", 2, |c| trailing(c, false)).is(Norm),
    one("tilewright.Normalize", 1, |c| {
        let axes = positions(c.list("axes").unwrap_or_default(), c[0].rank())?;
        Ok(normalize(&c[0], &axes, c.flag("centered"), [c.optional(1), c.optional(2)], epsilon(c)))
    })
    .is(Norm),
    one("InstanceNormalization", 3, |c| grouped(c, channels(&c[0])?)).is(Norm),
    one("GroupNormalization", 3, |c| grouped(c, c.count("num_groups")?)).is(Norm),
    many("BatchNormalization", 5, batch)
        .is(Plain)
        .refusing(|node| (node.opset < 14 && node.has_output(1)).then_some("the training outputs of opsets before 14")),
    one("LpNormalization", 1, |c| {
        let (x, axis) = (wide(&c[0]), Keep(c.axis(-1)? as isize));
        let size = if c.int("p", 2) == 1 { x.abs().sum(axis) } else { x.square().sum(axis).sqrt() };
        Ok(size.equals(0).select(0, x / &size).cast(c[0].dtype()))
    }),
    one("MeanVarianceNormalization", 1, |c| {
        let (x, listed) = (wide(&c[0]), signed(c.list("axes").unwrap_or(&[0, 2, 3])));
        let axes = if listed.is_empty() { (0..x.rank() as isize).collect() } else { listed };
        let spread = x.std(Keep(&axes[..]), 0) + c.float("epsilon", 1e-9);
        Ok(((&x - x.mean(Keep(&axes[..]))) / spread).cast(c[0].dtype()))
    }),
    one("LRN", 1, local_response),
];

pub fn epsilon(c: &Call) -> f32 {
    c.float("epsilon", 1e-5)
}

fn channels(x: &Tensor) -> Result<usize> {
    ensure!(x.rank() >= 2, "it needs [batch, channels, ...], and got {x:?}");
    Ok(x.shape()[1])
}

/// Before opset 13 these functions see all axes from `axis` on as one.
pub fn softmax(c: &Call, x: &Tensor, function: fn(&Tensor, isize) -> Tensor) -> Result<Tensor> {
    x.check()?;
    let axis = crate::array::position(c.int("axis", if c.opset < 13 { 1 } else { -1 }), x.rank())?;
    let is_joined = c.opset < 13 && axis + 1 < x.rank();
    Ok(if is_joined { function(&as_matrix(x, axis), 1).reshape(x.shape()) } else { function(x, axis as isize) })
}

/// The largest term, which is 1, stays out of the sum, so that a logarithm near zero keeps its digits.
pub fn log_softmax(x: &Tensor, axis: isize) -> Tensor {
    let (rows, last) = (wide(x).move_axis(axis, -1), Keep(-1));
    let below = &rows - rows.max(last);
    let others = below.equals(0).select(0, below.exp()).sum(last) + (below.equals(0).sum(last) - 1);
    (below - others.log1p()).move_axis(-1, axis).cast(x.dtype())
}

/// LayerNorm or RMSNorm over any axes, with a weight and a bias that broadcast in any way.
pub fn normalize(x: &Tensor, axes: &[usize], is_centered: bool, affine: [Option<&Tensor>; 2], epsilon: f32) -> Tensor {
    let rows = |x: &Tensor, weight: Operand, bias: Option<&Tensor>| match is_centered {
        true => x.layer_norm(weight, bias.map_or(0.into(), Operand::from), epsilon),
        false => plus(x.rms_norm(weight, epsilon), bias).cast(x.dtype()),
    };
    let is_row = |other: &&Tensor| other.rank() == 1 && x.shape().ends_with(other.shape());
    if axes.len() == 1 && axes[0] + 1 == x.rank() && affine.iter().flatten().all(is_row) {
        return rows(x, affine[0].map_or(1.into(), Operand::from), affine[1]);
    }
    let mut order: Vec<usize> = (0..x.rank()).collect();
    order.sort_by_key(|axis| axes.contains(axis));
    let (kept, moved) = (order.partition_point(|axis| !axes.contains(axis)), wide(x).permute(&order[..]));
    let back = Vec::from_iter((0..x.rank()).filter_map(|axis| order.iter().position(|&at| at == axis)));
    let flat = if kept < x.rank() { moved.flatten(kept as isize, -1) } else { moved.unsqueeze(-1) };
    let y = rows(&flat, 1.into(), None).reshape(moved.shape()).permute(back);
    plus(affine[0].map_or(y.clone(), |weight| y * weight), affine[1]).cast(x.dtype())
}

/// A norm over the axes from `axis` on, and its statistics.
fn trailing(c: &Call, is_centered: bool) -> Result<Vec<Tensor>> {
    let axes = Vec::from_iter(c.axis(-1)?..c[0].rank());
    let y = normalize(&c[0], &axes, is_centered, [c.optional(1), c.optional(2)], epsilon(c));
    if c.outputs.len() == 1 {
        return Ok(vec![y]);
    }
    let axes = Vec::from_iter(axes.into_iter().map(|axis| axis as isize));
    let (x, axes, dtype) = (wide(&c[0]), Keep(&axes[..]), c.dtype("stash_type")?.unwrap_or(DType::F32));
    let inverse = |spread: Tensor| (spread + epsilon(c)).rsqrt().cast(dtype);
    Ok(match is_centered {
        true => vec![y, x.mean(axes).cast(dtype), inverse(x.var(axes, 0))],
        false => vec![y, inverse(x.square().mean(axes))],
    })
}

/// Until opset 21 the scale and the bias have an entry for each group, and not for each channel.
fn grouped(c: &Call, groups: usize) -> Result<Tensor> {
    let (x, channels) = (&c[0], channels(&c[0])?);
    ensure!(groups > 0 && channels % groups == 0, "{channels} channels do not make {groups} groups");
    if x.count() == 0 {
        return Ok(x.clone());
    }
    let y = wide(x).reshape([x.shape()[0], groups, INFER]).layer_norm(1, 0, epsilon(c)).reshape(x.shape());
    let each = |index: usize| along(&c[index].repeat(0, channels / c[index].count().max(1)), 1, x.rank());
    Ok((y * each(1) + each(2)).cast(x.dtype()))
}

fn batch(c: &Call) -> Result<Vec<Tensor>> {
    let (x, dtype) = (wide(&c[0]), c[0].dtype());
    let spread = |t: &Tensor| if t.rank() == 1 { along(&wide(t), 1, x.rank()) } else { wide(t) };
    let factor = |variance: &Tensor| wide(&c[1]) / (wide(variance) + epsilon(c)).sqrt();
    let normalized = |mean, factor| ((&x - spread(mean)) * spread(&factor) + spread(&c[2])).cast(dtype);
    if !c.flag("training_mode") {
        return Ok(vec![normalized(&c[3], c.weight(&[1, 4], || Ok(factor(&c[4])))?)]);
    }
    let axes = Vec::from_iter((0..x.rank() as isize).filter(|&axis| axis != 1));
    let (mean, variance, momentum) = (x.mean(&axes[..]), x.var(&axes[..], 0), c.float("momentum", 0.9));
    let running = |old: &Tensor, new: &Tensor| (old * momentum + new * (1.0 - momentum)).cast(old.dtype());
    Ok(vec![normalized(&mean, factor(&variance)), running(&c[3], &mean), running(&c[4], &variance)])
}

fn local_response(c: &Call) -> Result<Tensor> {
    let (x, size, channels) = (wide(&c[0]), c.count("size")?, channels(&c[0])?);
    let [before, after] = [(size - 1) / 2, size / 2].map(|reach| reach.min(channels));
    let squares = x.square().pad(1, [before, after], 0);
    let sums =
        (1..=before + after).fold(squares.slice(1, ..channels), |sum, at| sum + squares.slice(1, at..at + channels));
    let divisor = sums * (c.float("alpha", 1e-4) / size as f32) + c.float("bias", 1.0);
    Ok((x / divisor.pow(c.float("beta", 0.75))).cast(c[0].dtype()))
}
