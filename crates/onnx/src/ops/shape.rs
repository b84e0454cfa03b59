//! Operators that make tensors, or rearrange their elements.

use std::ops::Range;

use tilewright_tensor::{DType, INFER, Result, Scalar, Tensor, ensure};

use super::Class::{Move, Plain, View};
use super::{Operator, many, one};
use crate::array::{position, size, sizes};
use crate::call::{Call, dims};
use crate::graph::Attribute;
use crate::invalid;

pub const OPERATORS: &[Operator] = &[
    one("Identity", 1, |c| Ok(c[0].clone())).is(View),
    one("Constant", 0, constant)
        .is(View)
        .refusing(|node| (node.attribute("value_string").or(node.attribute("value_strings"))).map(|_| "strings")),
    one("ConstantOfShape", 1, |c| {
        let value = if let Some(Attribute::Array(value)) = c.attribute("value") { Some(&value.tensor) } else { None };
        Ok(value.map_or(Tensor::zeros(DType::F32, []), |value| value.reshape([])).broadcast(sizes(&c.ints(0)?)?))
    })
    .is(View)
    .reading(&[0]),
    one("Range", 3, range).reading(&[0, 1, 2]),
    one("EyeLike", 1, |c| {
        let ([rows, columns], index) = (dims(&c[0])?, |count| Tensor::arange(count).cast(DType::I64));
        let offsets = index(columns) - index(rows).unsqueeze(1);
        Ok(offsets.equals(c.int("k", 0)).cast(c.dtype("dtype")?.unwrap_or(c[0].dtype())))
    })
    .measuring(0),
    one("Shape", 1, |c| Ok(measured(c).into())).measuring(0),
    super::control("tilewright.Extent", 1, |walk, node| walk.extent(node)),
    one("Size", 1, |c| Ok(Tensor::scalar(c[0].count() as i64))).measuring(0),
    one("Reshape", 2, reshape).is(View).reading(&[1]),
    one("Flatten", 1, |c| {
        let (axis, rank) = (c.int("axis", 1), c[0].rank());
        Ok(as_matrix(&c[0], if axis == rank as i64 { rank } else { position(axis, rank)? }))
    })
    .is(View),
    one("Squeeze", 1, |c| {
        let axes = c.setting("axes", 1)?.filter(|axes| !axes.is_empty());
        Ok(axes.map_or_else(|| c[0].squeeze(..), |axes| c[0].squeeze(&signed(&axes)[..])))
    })
    .is(View)
    .reading(&[1]),
    one("Unsqueeze", 1, unsqueeze).is(View).reading(&[1]),
    one("Transpose", 1, |c| {
        let rank = c[0].rank();
        Ok(c[0].permute(c.list("perm").map_or(Ok((0..rank).rev().collect()), |order| positions(order, rank))?))
    })
    .is(View),
    one("Expand", 2, expand).is(View).reading(&[1]),
    one("Slice", 1, slice).is(View).reading(&[1, 2, 3, 4]),
    many("Split", 1, split).is(View).reading(&[1]),
    one("Concat", 1, |c| Ok(concat(&c.tensors(), c.int("axis", 1) as isize))).is(Move),
    one("Tile", 2, |c| {
        let repeats = sizes(&c.ints(1)?)?;
        ensure!(repeats.len() == c[0].rank(), "{:?} cannot be repeated {repeats:?} times", c[0]);
        Ok((0..).zip(repeats).fold(c[0].clone(), |x, (axis, times)| if times == 1 { x } else { x.tile(axis, times) }))
    })
    .is(Move)
    .reading(&[1]),
    one("Pad", 1, pad).is(Plain).reading(&[1, 3]),
    one("CenterCropPad", 2, center).is(Move).reading(&[1]),
    one("Trilu", 1, |c| {
        let diagonal = c.scalar(1)?.unwrap_or(0) as isize;
        Ok(if c.int("upper", 1) != 0 { c[0].triu(diagonal) } else { c[0].tril(diagonal) })
    })
    .reading(&[1]),
    one("DepthToSpace", 1, depth_to_space).is(Move),
    one("SpaceToDepth", 1, space_to_depth).is(Move),
];

pub fn signed(axes: &[i64]) -> Vec<isize> {
    axes.iter().map(|&axis| axis as isize).collect()
}

pub fn positions(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    axes.iter().map(|&axis| position(axis, rank)).collect()
}

/// With the axes before `axis` as rows, and the rest as columns.
pub fn as_matrix(x: &Tensor, axis: usize) -> Tensor {
    let (rows, columns) = x.shape().split_at(axis);
    x.reshape([rows.iter().product(), columns.iter().product()])
}

/// What `Shape` gives.
pub fn measured(c: &Call) -> Vec<i64> {
    let shape = c[0].shape();
    shape[slice_range(c.int("start", 0), c.int("end", i64::MAX), 1, shape.len())].iter().map(|&n| n as i64).collect()
}

/// Joins the parts that are not empty; an empty one may have any shape.
pub fn concat(parts: &[&Tensor], axis: isize) -> Tensor {
    let full: Vec<&Tensor> = parts.iter().copied().filter(|part| part.count() > 0).collect();
    Tensor::concat(if full.is_empty() { parts } else { &full }, axis)
}

fn constant(c: &Call) -> Result<Tensor> {
    let (name, value) = c.attributes.first().ok_or_else(|| invalid!("it has no value"))?;
    let list = match value {
        Attribute::Array(array) => return Ok(array.tensor.clone()),
        Attribute::Ints(values) => Tensor::from(values.clone()),
        Attribute::Floats(values) => Tensor::from(values.clone()),
        _ => return Err(invalid!("`{name}` is not a value")),
    };
    Ok(if name.ends_with('s') { list } else { list.reshape([]) })
}

fn range(c: &Call) -> Result<Tensor> {
    let dtype = c[0].dtype();
    let read = |index| {
        let value =
            if dtype.is_float() { c.number(index)?.map(Scalar::from) } else { c.scalar(index)?.map(Scalar::from) };
        value.ok_or_else(|| invalid!("an input is missing"))
    };
    Ok(Tensor::range(dtype, read(0)?, read(1)?, read(2)?))
}

fn reshape(c: &Call) -> Result<Tensor> {
    let resolve = |(axis, wanted)| match wanted {
        -1 => Ok(INFER),
        0 if !c.flag("allowzero") => {
            c[0].shape().get(axis).copied().ok_or_else(|| invalid!("{:?} has no axis {axis}", c[0]))
        }
        _ => size(wanted),
    };
    let mut shape = c.ints(1)?.into_iter().enumerate().map(resolve).collect::<Result<Vec<usize>>>()?;
    // Beside an empty axis, the open size is what the other axes leave over.
    if let Some(open) = shape.iter().position(|&size| size == INFER).filter(|_| shape.contains(&0) && c[0].count() == 0)
    {
        let full = |sizes: &[usize]| {
            sizes.iter().filter(|&&n| n != 0 && n != INFER).fold(1, |a: usize, &n| a.saturating_mul(n))
        };
        shape[open] = full(c[0].shape()) / full(&shape);
    }
    Ok(c[0].reshape(shape))
}

fn unsqueeze(c: &Call) -> Result<Tensor> {
    let axes = c.setting("axes", 1)?.ok_or_else(|| invalid!("it has no axes"))?;
    let rank = c[0].rank() + axes.len();
    let mut is_new = vec![false; rank];
    for axis in positions(&axes, rank)? {
        ensure!(!std::mem::replace(&mut is_new[axis], true), "axis {axis} is named twice");
    }
    let mut old = c[0].shape().iter().copied();
    Ok(c[0].reshape(Vec::from_iter(is_new.into_iter().filter_map(|is_new| if is_new { Some(1) } else { old.next() }))))
}

fn expand(c: &Call) -> Result<Tensor> {
    let (own, mut shape) = (c[0].shape(), sizes(&c.ints(1)?)?);
    shape.splice(..0, vec![1; own.len().saturating_sub(shape.len())]);
    shape.iter_mut().rev().zip(own.iter().rev()).filter(|(size, _)| **size == 1).for_each(|(size, &own)| *size = own);
    Ok(c[0].broadcast(shape))
}

/// The positions that a slice covers in an axis. With a negative step it starts from the last of them.
pub fn slice_range(start: i64, end: i64, step: i64, len: usize) -> Range<usize> {
    let len = len as i64;
    let [start, end] = [start, end].map(|at| if at < 0 { at + len } else { at });
    let (first, past) = if step > 0 { (start, end) } else { (end.saturating_add(1), start.max(0).saturating_add(1)) };
    let first = first.clamp(0, len);
    first as usize..past.clamp(first, len) as usize
}

fn slice(c: &Call) -> Result<Tensor> {
    let (Some(starts), Some(ends)) = (c.setting("starts", 1)?, c.setting("ends", 2)?) else {
        return Err(invalid!("it has no starts or no ends"));
    };
    let axes = c.setting("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = c.setting("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    let is_even = [&ends, &axes, &steps].iter().all(|list| list.len() == starts.len());
    ensure!(is_even, "its starts, ends, axes and steps differ in length");
    let mut x = c[0].clone();
    for (at, axis) in positions(&axes, x.rank())?.into_iter().enumerate() {
        let range = slice_range(starts[at], ends[at], steps[at], c[0].shape()[axis]);
        x = x.slice_by(axis as isize, range, steps[at] as isize);
    }
    Ok(x)
}

/// Parts of `each` that add up to `total`; the last may be shorter.
pub fn even_parts(total: usize, each: usize, parts: usize) -> Vec<usize> {
    (0..parts).map(|part| each.min(total.saturating_sub(part.saturating_mul(each)))).collect()
}

fn split(c: &Call) -> Result<Vec<Tensor>> {
    let (axis, parts) = (c.axis(0)?, c.outputs.len().max(1));
    let total = c[0].shape()[axis];
    let lengths = match c.setting("split", 1)?.filter(|lengths| !lengths.is_empty()) {
        Some(lengths) => sizes(&lengths)?,
        None => even_parts(total, total.div_ceil(parts), parts),
    };
    Ok(c[0].split_vec(axis as isize, &lengths))
}

/// Adds entries at the ends of an axis, or for negative counts removes them.
fn padded(x: &Tensor, axis: usize, edges: [i64; 2], mode: &str, value: &Tensor) -> Result<Tensor> {
    x.check()?;
    let ([cut_before, cut_after], at) = (edges.map(|count| size(count.saturating_neg().max(0))), axis as isize);
    let (cut_before, cut_after, before, after) =
        (cut_before?, cut_after?, size(edges[0].max(0))?, size(edges[1].max(0))?);
    let cut =
        |x: &Tensor| if cut_after > 0 { x.slice(at, ..-(cut_after as i64)) } else { x.clone() }.slice(at, cut_before..);
    if before + after == 0 {
        return Ok(cut(x));
    } else if mode == "constant" {
        let filled = |count| value.broadcast([&x.shape()[..axis], &[count], &x.shape()[axis + 1..]].concat());
        return Ok(cut(&Tensor::concat(&[filled(before), x.clone(), filled(after)], at)));
    }
    let x = cut(x);
    x.check()?;
    let len = x.shape()[axis];
    ensure!(len > 0, "an empty axis has nothing to repeat");
    let index = Tensor::range(DType::I32, -(before as i64), len + after, 1);
    Ok(match mode {
        "wrap" => x.take_axis(at, &(index % len)),
        "reflect" if len > before.max(after) => x.pad_reflect(at, [before, after]),
        "reflect" if len > 1 => x.take_axis(at, &((index + (len - 1)) % (2 * len - 2) - (len - 1)).abs()),
        _ => x.pad_edge(at, [before, after]),
    })
}

fn pad(c: &Call) -> Result<Tensor> {
    let (x, mode) = (&c[0], c.choice("mode", &["constant", "reflect", "edge", "wrap"])?);
    let pads = c.setting("pads", 1)?.ok_or_else(|| invalid!("it has no pads"))?;
    let axes = c.setting("axes", 3)?.map_or(Ok((0..x.rank()).collect()), |axes| positions(&axes, x.rank()))?;
    ensure!(pads.len() == 2 * axes.len(), "it has {} pads for {} axes", pads.len(), axes.len());
    let value = c.optional(2).filter(|value| value.count() > 0).map(|value| value.reshape([]).cast(x.dtype()));
    let value = value.unwrap_or_else(|| Tensor::full(x.dtype(), [], c.float("value", 0.0)));
    (0..axes.len()).try_fold(x.clone(), |x, at| padded(&x, axes[at], [pads[at], pads[at + axes.len()]], mode, &value))
}

fn center(c: &Call) -> Result<Tensor> {
    let (x, shape) = (&c[0], sizes(&c.ints(1)?)?);
    let axes = c.list("axes").map_or(Ok((0..x.rank()).collect()), |axes| positions(axes, x.rank()))?;
    ensure!(shape.len() == axes.len(), "it has {} sizes for {} axes", shape.len(), axes.len());
    axes.into_iter().zip(shape).try_fold(x.clone(), |y, (axis, wanted)| {
        let more = wanted as i64 - x.shape()[axis] as i64;
        padded(&y, axis, [more / 2, more - more / 2], "constant", &Tensor::zeros(x.dtype(), []))
    })
}

fn depth_to_space(c: &Call) -> Result<Tensor> {
    let ([n, channels, h, w], block) = (dims(&c[0])?, c.count("blocksize")?);
    let depth = channels / (block * block);
    let spread = match c.choice("mode", &["DCR", "CRD"])? {
        "DCR" => c[0].reshape([n, block, block, depth, h, w]).permute([0, 3, 4, 1, 5, 2]),
        _ => c[0].reshape([n, depth, block, block, h, w]).permute([0, 1, 4, 2, 5, 3]),
    };
    Ok(spread.flatten(4, 5).flatten(2, 3))
}

fn space_to_depth(c: &Call) -> Result<Tensor> {
    let ([n, channels, h, w], block) = (dims(&c[0])?, c.count("blocksize")?);
    let order = if c.choice("mode", &["DCR", "CRD"])? == "DCR" { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    Ok(c[0].reshape([n, channels, h / block, block, w / block, block]).permute(order).flatten(1, 3))
}
