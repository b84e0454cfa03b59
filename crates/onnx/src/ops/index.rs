//! Reading and writing at indices, and finding them.

use tilewright_tensor::{DType, ReduceOp, Result, Tensor, ensure};

use super::Class::Move;
use super::{Operator, along, many, one};
use crate::array::{position, size};
use crate::call::{Call, wide};
use crate::invalid;

pub const OPERATORS: &[Operator] = &[
    one("Gather", 2, gather).is(Move),
    one("GatherElements", 2, |c| Ok(cropped(&c[0], &c[1], c.axis(0)?).gather(c.axis(0)? as isize, &c[1]))).is(Move),
    one("GatherND", 2, gather_nd).is(Move),
    one("Scatter", 3, scatter_elements),
    one("ScatterElements", 3, scatter_elements),
    one("ScatterND", 3, scatter_nd),
    one("TensorScatter", 2, tensor_scatter),
    one("OneHot", 3, one_hot).reading(&[1]),
    many("TopK", 1, top_k).reading(&[1]),
    one("ReverseSequence", 2, reverse_sequence),
    one("tilewright.Count", 1, |c| Ok(c[0].cast(DType::Bool).sum(..))),
    one("NonZero", 1, non_zero).counting(0).reading(&[1]),
    one("Compress", 2, |c| {
        let x = if c.attribute("axis").is_some() { c[0].clone() } else { c[0].reshape([c[0].count()]) };
        Ok(x.take_axis(c.int("axis", 0) as isize, &found(c, 1)?))
    })
    .counting(1)
    .reading(&[2]),
];

fn gather(c: &Call) -> Result<Tensor> {
    let (x, indices, axis) = (&c[0], &c[1], c.axis(0)?);
    let known = c.array(1).and_then(|array| array.known_ints()).unwrap_or_default();
    let places = super::shape::positions(known, x.shape()[axis])?;
    Ok(match places[..] {
        [at] => {
            x.slice(axis as isize, at).reshape([&x.shape()[..axis], indices.shape(), &x.shape()[axis + 1..]].concat())
        }
        _ => x.take_axis(axis as isize, indices),
    })
}

/// The part of `x` that indices of this shape can reach.
fn cropped(x: &Tensor, indices: &Tensor, axis: usize) -> Tensor {
    let others = indices.shape().iter().enumerate().filter(|&(at, _)| at != axis);
    others.fold(x.clone(), |x, (at, &size)| x.slice(at as isize, ..size))
}

/// The row-major positions in `shape` of the tuples along the last axis; one that is outside gives a position outside.
pub fn flat_index(tuples: &Tensor, shape: &[usize]) -> Result<Tensor> {
    ensure!(tuples.shape().last() == Some(&shape.len()), "{tuples:?} does not hold indices into {shape:?}");
    let mut flat = Tensor::zeros(DType::I64, &tuples.shape()[..tuples.rank() - 1]);
    let mut is_inside = Tensor::ones(DType::Bool, []);
    for (axis, &size) in shape.iter().enumerate() {
        let index = tuples.slice(-1, axis).cast(DType::I64);
        let index = index.lt(0).select(&index + size, &index);
        is_inside &= index.ge(0) & index.lt(size);
        flat = flat * size + index;
    }
    Ok(is_inside.select(flat, i64::MAX))
}

/// The axes of `x` that are before those that the tuples index, those, and the rest.
fn indexed<'a>(x: &'a Tensor, tuples: &Tensor, batch: usize) -> Result<[&'a [usize]; 3]> {
    let depth = tuples.shape().get(batch..).and_then(<[usize]>::last).filter(|&depth| batch + depth <= x.rank());
    let depth = depth.ok_or_else(|| invalid!("{tuples:?} does not hold indices into {x:?}"))?;
    Ok([&x.shape()[..batch], &x.shape()[batch..batch + depth], &x.shape()[batch + depth..]])
}

fn gather_nd(c: &Call) -> Result<Tensor> {
    let (x, tuples, batch) = (&c[0], &c[1], size(c.int("batch_dims", 0))?);
    let parts = indexed(x, tuples, batch)?;
    let ([outer, len, inner], leading) =
        (parts.map(|part| part.iter().product()), &tuples.shape()[..tuples.rank() - 1]);
    let flat = flat_index(tuples, parts[1])?.reshape([outer, leading[batch..].iter().product(), 1]);
    Ok(x.reshape([outer, len, inner]).gather(1, &flat).reshape([leading, parts[2]].concat()))
}

fn scatter(c: &Call, base: &Tensor, axis: isize, indices: &Tensor, updates: &Tensor) -> Result<Tensor> {
    let is_bool = base.dtype() == DType::Bool;
    let join = match c.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])? {
        "none" => return Ok(base.scatter(axis, indices, updates)),
        "mean" => {
            let counts = Tensor::ones(DType::I32, base.shape()).scatter_add(axis, indices, 1);
            let means = match base.dtype().is_float() {
                true => wide(base).scatter_add(axis, indices, updates) / counts,
                false => base.cast(DType::I64).scatter_add(axis, indices, updates).floor_div(counts),
            };
            return Ok(means.cast(base.dtype()));
        }
        "add" if !is_bool => ReduceOp::Sum,
        "mul" => ReduceOp::Product,
        "min" => ReduceOp::Min,
        _ => ReduceOp::Max,
    };
    let numbers = if is_bool { base.cast(DType::U8) } else { base.clone() };
    Ok(numbers.scatter_reduce(join, axis, indices, updates).cast(base.dtype()))
}

fn scatter_elements(c: &Call) -> Result<Tensor> {
    let (base, indices, axis) = (&c[0], &c[1], c.axis(0)?);
    ensure!(indices.rank() == base.rank(), "{indices:?} does not hold indices into {base:?}");
    // Where the indices are the smaller, the rest of the base stays as it is.
    let (mut indices, mut updates) = (indices.cast(DType::I64), c[2].clone());
    for at in (0..base.rank()).filter(|&at| at != axis && c[1].shape()[at] < base.shape()[at]) {
        let edges = [0, base.shape()[at] - c[1].shape()[at]];
        (indices, updates) = (indices.pad(at as isize, edges, i64::MAX), updates.pad(at as isize, edges, 0));
    }
    scatter(c, base, axis as isize, &indices, &updates)
}

fn scatter_nd(c: &Call) -> Result<Tensor> {
    let parts = indexed(&c[0], &c[1], 0)?;
    let ([_, len, inner], flat) = (parts.map(|part| part.iter().product()), flat_index(&c[1], parts[1])?);
    let (indices, updates) = (flat.reshape([flat.count(), 1]), c[2].reshape([flat.count(), inner]));
    Ok(scatter(c, &c[0].reshape([len, inner]), 0, &indices, &updates)?.reshape(c[0].shape()))
}

fn tensor_scatter(c: &Call) -> Result<Tensor> {
    let (cache, update, axis, rank) = (&c[0], &c[1], c.axis(-2)?, c[0].rank());
    ensure!(update.rank() == rank, "{update:?} cannot be put into {cache:?}");
    let starts = along(c.optional(2).unwrap_or(&Tensor::zeros(DType::I64, [])), 0, rank);
    let places = starts + along(&Tensor::arange(update.shape()[axis]), axis, rank);
    let is_circular = c.choice("mode", &["linear", "circular"])? == "circular";
    Ok(cache.scatter(axis as isize, &if is_circular { places % cache.shape()[axis] } else { places }, update))
}

fn one_hot(c: &Call) -> Result<Tensor> {
    let (depth, indices) = (size(c.scalar(1)?.unwrap_or(0))?, c[0].cast(DType::I64));
    let indices = if c.opset < 11 { indices.lt(0).select(depth, &indices) } else { indices };
    let is_hot = indices.one_hot(DType::Bool, depth).move_axis(-1, c.int("axis", -1) as isize);
    Ok(is_hot.select(c[2].at(1), c[2].at(0)))
}

fn top_k(c: &Call) -> Result<Vec<Tensor>> {
    let (x, axis) = (&c[0], c.axis(-1)? as isize);
    let k = size(c.maybe_int("k").or(c.scalar(1)?).ok_or_else(|| invalid!("it has no k"))?)?;
    let indices = if c.int("largest", 1) != 0 { x.top_k(axis, k).1 } else { x.argsort(axis).slice(axis, ..k) };
    Ok(vec![x.gather(axis, &indices), indices.cast(DType::I64)])
}

/// `x` with the first `lengths` entries along `time` in reverse. The lengths run along `batch`.
pub fn reversed(x: &Tensor, lengths: &Tensor, time: usize, batch: usize) -> Tensor {
    let steps = along(&Tensor::arange(x.shape()[time]), time, x.rank()).cast(DType::I32);
    let lengths = along(lengths, batch, x.rank()).cast(DType::I32);
    x.gather(time as isize, &steps.lt(&lengths).select(&lengths - 1 - &steps, &steps))
}

fn reverse_sequence(c: &Call) -> Result<Tensor> {
    let axis = |name, default| position(c.int(name, default), c[0].rank());
    Ok(reversed(&c[0], &c[1], axis("time_axis", 0)?, axis("batch_axis", 1)?))
}

/// The row-major u32 positions of an input's elements that are not zero. Their number is the last input.
fn found(c: &Call, input: usize) -> Result<Tensor> {
    let count = size(c.scalar(c.op.needs)?.unwrap_or(0))?;
    let is_kept = c[input].cast(DType::Bool).reshape([c[input].count()]);
    let places = is_kept.select(is_kept.cumsum(0) - 1, i32::MAX);
    Ok(Tensor::zeros(DType::U32, [count]).scatter(0, &places, Tensor::arange(is_kept.count())))
}

fn non_zero(c: &Call) -> Result<Tensor> {
    let (mut rest, mut rows) = (found(c, 0)?, Vec::new());
    for &size in c[0].shape().iter().rev() {
        rows.insert(0, &rest % size);
        rest = rest.floor_div(size);
    }
    Ok(if rows.is_empty() {
        Tensor::zeros(DType::I64, [0, rest.count()])
    } else {
        Tensor::stack(&rows, 0).cast(DType::I64)
    })
}
