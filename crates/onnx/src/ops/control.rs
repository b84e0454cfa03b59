//! Branches and loops. The host decides them, and what it passes through is laid out in one plan.

use std::sync::Arc;

use tilewright_tensor::{DType, Result, Tensor, ensure};

use super::{Operator, control};
use crate::array::{Array, Item, Known, Origin, position, size};
use crate::graph::{Graph, Id, Node};
use crate::walk::Walk;
use crate::{Dim, Port, invalid};

pub const OPERATORS: &[Operator] = &[
    control("If", 1, |walk, node| {
        let is_true = walk.scalar(node.inputs[0].unwrap_or_default(), node)? != 0;
        walk.graph(node.graph(if is_true { "then_branch" } else { "else_branch" })?, Vec::new())
    }),
    control("Loop", 0, repeat),
    control("Scan", 0, scan).refusing(|node| (node.opset < 9 && node.input(0).is_some()).then_some("sequence lengths")),
    control("SequenceMap", 1, map),
];

/// The most rounds of one loop.
pub const MAX_ROUNDS: usize = 1_000_000;
/// A loop ends its plan after about this many nodes, so that plans stay small and equal rounds share one.
const MAX_UNCUT: usize = 2048;

/// The values that a loop carries from round to round, and those that it collects.
struct Rounds {
    carried: Vec<Id>,
    /// Each round's, while they may not have been computed, and those from before.
    recent: Vec<Vec<Id>>,
    collected: Vec<Vec<Array>>,
}

impl Rounds {
    fn new(walk: &mut Walk, body: &Graph, carried: Vec<Item>) -> Result<Rounds> {
        let lists =
            body.outputs.len().checked_sub(carried.len()).ok_or_else(|| invalid!("its body has too few outputs"))?;
        let carried = carried.into_iter().map(|item| walk.hold(item)).collect();
        Ok(Rounds { carried, recent: vec![Vec::new(); lists], collected: vec![Vec::new(); lists] })
    }

    /// Runs the body on the carried values, with other inputs before and after them.
    fn run(
        &mut self,
        walk: &mut Walk,
        node: &Node,
        body: &Graph,
        before: Option<Item>,
        after: Vec<Item>,
    ) -> Result<()> {
        if walk.uncut > MAX_UNCUT {
            walk.cut(&[], &|| format!("{} `{}` has filled a plan", node.op.name, node.name))?;
        }
        if walk.uncut == 0 {
            self.collect(walk)?;
        }
        let inputs = before.into_iter().chain(self.carried.iter().map(|&id| walk.take(id))).chain(after).collect();
        let mut outputs = walk.graph(body, inputs)?;
        // A cut leaves out what does not depend on the inputs, so each later plan would repeat all earlier rounds.
        for item in &outputs[..self.carried.len()] {
            if let Item::Array(Array { tensor, origin: Origin::Shapes, known: Known::Nothing, .. }) = item {
                tensor.to(&walk.context().host)?;
            }
        }
        let mut ids = outputs.drain(..).map(|item| walk.hold(item));
        self.carried.iter_mut().zip(&mut ids).for_each(|(id, next)| *id = next);
        self.recent.iter_mut().zip(ids).for_each(|(list, id)| list.push(id));
        Ok(())
    }

    fn collect(&mut self, walk: &mut Walk) -> Result<()> {
        for (recent, list) in self.recent.iter_mut().zip(&mut self.collected) {
            recent.drain(..).try_for_each(|id| walk.take(id).array().map(|array| list.push(array.clone())))?;
        }
        Ok(())
    }

    fn finish(mut self, walk: &mut Walk) -> Result<(Vec<Item>, Vec<Vec<Array>>)> {
        self.collect(walk)?;
        Ok((self.carried.iter().map(|&id| walk.take(id)).collect(), self.collected))
    }
}

/// What `build` makes of these arrays' tensors.
pub fn derive(
    walk: &mut Walk,
    node: &Node,
    arrays: &[Array],
    build: impl FnOnce(&[Tensor]) -> Tensor,
) -> Result<Array> {
    let origin = arrays.iter().map(|array| array.origin).fold(Origin::Shapes, Origin::max);
    if origin == Origin::Data && arrays.iter().any(|array| array.tensor.dtype() == DType::F64) {
        walk.place(true, node)?;
    }
    let tensors = arrays.iter().map(|array| Ok(array.clone().settled(&walk.context().host)?.wide()));
    let tensor = build(&tensors.collect::<Result<Vec<_>>>()?);
    tensor.check().map(|()| Array::new(tensor, origin))
}

/// The rounds' values along a new axis. With no rounds, the file says what is known of their shape.
fn stacked(walk: &mut Walk, node: &Node, arrays: &[Array], port: &Port, axis: i64) -> Result<Item> {
    let fixed = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { 0 };
    let stack = |parts: &[Tensor]| match parts {
        [] => {
            let shape = Vec::from_iter([0].into_iter().chain(port.shape.iter().flatten().map(fixed)));
            Tensor::zeros(port.dtype.unwrap_or(DType::F32), shape).move_axis(0, axis as isize)
        }
        _ => Tensor::stack(parts, axis as isize),
    };
    derive(walk, node, arrays, stack).map(Item::Array)
}

fn repeat(walk: &mut Walk, node: &Node) -> Result<Vec<Item>> {
    let (body, known) =
        (node.graph("body")?, |dtype, value| Item::Array(Array::of_ints(dtype, &[], vec![value], Origin::Shapes)));
    let limit = node.input(0).map_or(Ok(i64::MAX), |id| walk.scalar(id, node))?;
    let condition = node.input(1).map_or(Ok(known(DType::Bool, 1)), |id| walk.item(id))?;
    let carried = [vec![condition], walk.inputs(node, 2)?].concat();
    let mut rounds = Rounds::new(walk, body, carried)?;
    for round in 0..limit {
        if node.input(1).is_some() && walk.scalar(rounds.carried[0], node)? == 0 {
            break;
        }
        ensure!(round < MAX_ROUNDS as i64, "it has not ended after {MAX_ROUNDS} rounds");
        rounds.run(walk, node, body, Some(known(DType::I64, round)), Vec::new())?;
    }
    let (mut outputs, lists) = rounds.finish(walk)?;
    for (list, port) in lists.iter().zip(&body.ports[outputs.len()..]) {
        outputs.push(stacked(walk, node, list, port, 0)?);
    }
    Ok(outputs.split_off(1))
}

/// The entry of an array at a position along an axis.
fn entry(array: &Array, axis: usize, at: usize) -> Item {
    let tensor = array.tensor.slice(axis as isize, at);
    Item::Array(Array { is_narrowed: array.is_narrowed, ..Array::new(tensor, array.origin.max(Origin::Shapes)) })
}

fn scan(walk: &mut Walk, node: &Node) -> Result<Vec<Item>> {
    if node.opset >= 9 {
        let inputs = walk.inputs(node, 0)?;
        return scan_one(walk, node, inputs, "scan_input_directions");
    }
    // In opset 8 everything has a batch axis in front.
    let arrays = walk.inputs(node, 1)?.iter().map(|item| item.array().cloned()).collect::<Result<Vec<_>>>()?;
    let batch = arrays.first().and_then(|array| array.tensor.shape().first().copied()).unwrap_or(0);
    ensure!(batch <= MAX_ROUNDS, "it has more than {MAX_ROUNDS} rounds");
    let mut lists = vec![Vec::new(); node.outputs.len()];
    for at in 0..batch {
        let outputs = scan_one(walk, node, arrays.iter().map(|array| entry(array, 0, at)).collect(), "directions")?;
        lists
            .iter_mut()
            .zip(outputs)
            .try_for_each(|(list, item)| item.array().map(|array| list.push(array.clone())))?;
    }
    lists.iter().map(|list| stacked(walk, node, list, &Port::default(), 0)).collect()
}

fn scan_one(walk: &mut Walk, node: &Node, mut states: Vec<Item>, directions: &str) -> Result<Vec<Item>> {
    let (body, scanned) = (node.graph("body")?, node.count("num_scan_inputs")?);
    let nth = |name: &str, index: usize| node.list(name).and_then(|list| list.get(index)).copied().unwrap_or(0);
    let (mut inputs, mut length) = (Vec::new(), None);
    for (index, item) in states.split_off(size(states.len() as i64 - scanned as i64)?).into_iter().enumerate() {
        let tensor = &item.array()?.tensor;
        let axis = position(nth("scan_input_axes", index), tensor.rank())?;
        ensure!(*length.get_or_insert(tensor.shape()[axis]) == tensor.shape()[axis], "its inputs differ in length");
        inputs.push((walk.hold(item), axis, nth(directions, index) != 0));
    }
    let (length, mut rounds) = (length.unwrap_or(0), Rounds::new(walk, body, states)?);
    ensure!(length <= MAX_ROUNDS, "it has more than {MAX_ROUNDS} rounds");
    for round in 0..length {
        let slice = |&(id, axis, is_backward): &(Id, usize, bool)| {
            Ok(entry(walk.item(id)?.array()?, axis, if is_backward { length - 1 - round } else { round }))
        };
        let slices = inputs.iter().map(slice).collect::<Result<_>>()?;
        rounds.run(walk, node, body, None, slices)?;
    }
    inputs.into_iter().for_each(|(id, ..)| _ = walk.take(id));
    let (mut outputs, lists) = rounds.finish(walk)?;
    for (index, (mut list, port)) in lists.into_iter().zip(&body.ports[outputs.len()..]).enumerate() {
        if nth("scan_output_directions", index) != 0 {
            list.reverse();
        }
        outputs.push(stacked(walk, node, &list, port, nth("scan_output_axes", index))?);
    }
    Ok(outputs)
}

fn map(walk: &mut Walk, node: &Node) -> Result<Vec<Item>> {
    let (body, length) = (node.graph("body")?, walk.input(node, 0)?.sequence()?.len());
    let mut rounds = Rounds::new(walk, body, Vec::new())?;
    for round in 0..length {
        let pick = |item| match item {
            Item::Sequence(arrays) if arrays.len() == length => Ok(Item::Array(arrays[round].clone())),
            Item::Sequence(_) => Err(invalid!("its sequences differ in length")),
            other => Ok(other),
        };
        let inputs = walk.inputs(node, 0)?.into_iter().map(pick).collect::<Result<_>>()?;
        rounds.run(walk, node, body, None, inputs)?;
    }
    Ok(rounds.finish(walk)?.1.into_iter().map(|list| Item::Sequence(Arc::new(list))).collect())
}
