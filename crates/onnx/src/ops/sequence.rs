//! Sequences and optionals. They are lists on the host, whose tensors stay where they are.

use std::sync::Arc;

use tilewright_tensor::{DType, Result, Tensor, ensure};

use super::control::{MAX_ROUNDS, derive};
use super::shape::{concat, even_parts};
use super::{Operator, control};
use crate::array::{Array, Item, Origin, position, size, sizes};
use crate::graph::Node;
use crate::invalid;
use crate::walk::Walk;

pub const OPERATORS: &[Operator] = &[
    control("SequenceEmpty", 0, |_, _| list(Vec::new())),
    control("SequenceConstruct", 1, |walk, node| {
        list(walk.inputs(node, 0)?.iter().map(|item| item.array().cloned()).collect::<Result<_>>()?)
    }),
    control("SequenceLength", 1, |walk, node| known(DType::I64, walk.input(node, 0)?.sequence()?.len() as i64)),
    control("SequenceAt", 2, |walk, node| {
        let (at, item) = (place(walk, node, 1)?.unwrap_or(0), walk.input(node, 0)?);
        Ok(vec![Item::Array(item.sequence()?[position(at, item.arrays().len())?].clone())])
    }),
    control("SequenceInsert", 2, |walk, node| {
        let (at, mut arrays) = (place(walk, node, 2)?, owned(walk, node)?);
        let at =
            at.filter(|&at| at != arrays.len() as i64).map_or(Ok(arrays.len()), |at| position(at, arrays.len()))?;
        arrays.insert(at, walk.input(node, 1)?.array()?.clone());
        list(arrays)
    }),
    control("SequenceErase", 1, |walk, node| {
        let (at, mut arrays) = (place(walk, node, 1)?, owned(walk, node)?);
        arrays.remove(position(at.unwrap_or(-1), arrays.len())?);
        list(arrays)
    }),
    control("ConcatFromSequence", 1, |walk, node| {
        let (item, axis) = (walk.input(node, 0)?, node.int("axis", 0) as isize);
        let join = |parts: &[Tensor]| match node.flag("new_axis") {
            true => Tensor::stack(parts, axis),
            false => concat(&Vec::from_iter(parts), axis),
        };
        Ok(vec![Item::Array(derive(walk, node, item.sequence()?, join)?)])
    }),
    control("SplitToSequence", 1, split),
    control("Optional", 0, |walk, node| Ok(vec![walk.input(node, 0)?])),
    control("OptionalHasElement", 0, |walk, node| {
        known(DType::Bool, (!matches!(walk.input(node, 0)?, Item::Absent)).into())
    }),
    control("OptionalGetElement", 1, |walk, node| match walk.input(node, 0)? {
        Item::Absent => Err(invalid!("the optional is empty")),
        item => Ok(vec![item]),
    }),
];

fn list(arrays: Vec<Array>) -> Result<Vec<Item>> {
    Ok(vec![Item::Sequence(Arc::new(arrays))])
}

/// The first input, which is not copied if no later node reads it.
fn owned(walk: &mut Walk, node: &Node) -> Result<Vec<Array>> {
    let arrays = walk.input(node, 0)?.sequence()?.clone();
    node.input(0).filter(|id| node.drops.contains(id)).map(|id| walk.take(id));
    Ok(Arc::unwrap_or_clone(arrays))
}

fn known(dtype: DType, value: i64) -> Result<Vec<Item>> {
    Ok(vec![Item::Array(Array::of_ints(dtype, &[], vec![value], Origin::Shapes))])
}

fn place(walk: &mut Walk, node: &Node, index: usize) -> Result<Option<i64>> {
    node.input(index).map(|id| walk.scalar(id, node)).transpose()
}

fn split(walk: &mut Walk, node: &Node) -> Result<Vec<Item>> {
    walk.learn(node.input(1).as_slice(), node)?;
    let (whole, given) = (walk.input(node, 0)?.array()?.clone(), walk.input(node, 1)?);
    let axis = position(node.int("axis", 0), whole.tensor.rank())?;
    let (total, host) = (whole.tensor.shape()[axis], &walk.context().host);
    let each = match given.arrays() {
        [lengths] if lengths.tensor.rank() > 0 => Err(sizes(&lengths.ints(host)?)?),
        [each] => Ok(size(each.ints(host)?[0])?),
        _ => Ok(1),
    };
    let lengths = match each {
        Ok(each) => {
            ensure!(each > 0 && total / each <= MAX_ROUNDS, "it cannot cut {total} entries into parts of {each}");
            even_parts(total, each, total.div_ceil(each))
        }
        Err(lengths) => lengths,
    };
    let is_squeezed = node.input(1).is_none() && node.int("keepdims", 1) == 0;
    let whole = derive(walk, node, &[whole], |whole| whole[0].clone())?;
    let part = |part: Tensor| {
        part.check().map(|()| Array::new(if is_squeezed { part.squeeze(axis as isize) } else { part }, whole.origin))
    };
    list(whole.tensor.split_vec(axis as isize, &lengths).into_iter().map(part).collect::<Result<_>>()?)
}
