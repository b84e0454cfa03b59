//! Goes through a graph's nodes and builds their tensors.
//!
//! Nothing is computed until an operator needs the elements of a value that depends on the inputs', as for a shape or a
//! branch. The walk then *cuts*: all that is still needed is computed, as one plan, and the host reads the value.

mod apply;
mod precision;
mod record;

use rustc_hash::FxHashMap;
use tilewright_tensor::{DType, Device, Error, Result, Tensor, ensure, random_key};

pub use self::apply::apply;
pub use self::record::{Planned, Recorder, Recordings};
use crate::array::{Array, Item, Known, Origin, position};
use crate::call::{Call, Context};
use crate::graph::{Graph, Id, Node};
use crate::ops::{Class, Run};
use crate::{Model, invalid};

pub struct Walk<'a> {
    model: &'a Model,
    /// The values that a later node reads, other than constants.
    live: FxHashMap<Id, Item>,
    next_id: Id,
    /// Without one, a cut evaluates its tensors on the spot.
    recorder: Option<Recorder<'a>>,
    /// The nodes since the last cut need the CPU, and the model's device is another.
    is_on_host: bool,
    /// Where random numbers come from, and how many nodes have drawn.
    key: Option<Tensor>,
    draws: u64,
    /// How many nodes have added to the plan since the last cut.
    pub uncut: usize,
    /// The sizes that nodes have asked for. A model asks for the same few in every layer.
    extents: FxHashMap<usize, Array>,
}

/// The message of an error, without the line of ours that made it.
pub fn cause(error: Error) -> String {
    if let Error::At(_, inner) = error { inner.to_string() } else { error.to_string() }
}

/// Names the node that a mistake belongs to.
pub fn blame(node: &Node, error: Error) -> Error {
    match error {
        Error::Invalid(_) | Error::At(..) => invalid!("{} `{}`: {}", node.op.name, node.name, cause(error)),
        other => other,
    }
}

impl<'a> Walk<'a> {
    pub fn new(model: &'a Model, recorder: Option<Recorder<'a>>, key: Option<Tensor>) -> Walk<'a> {
        let (live, next_id) = (FxHashMap::default(), model.constants.len());
        Walk {
            model,
            live,
            next_id,
            recorder,
            is_on_host: false,
            key,
            draws: 0,
            uncut: 0,
            extents: FxHashMap::default(),
        }
    }

    pub fn context(&self) -> &'a Context {
        &self.model.context
    }

    fn device(&self) -> &'a Device {
        if self.is_on_host { &self.model.context.host } else { &self.model.device }
    }

    pub fn item(&self, id: Id) -> Result<Item> {
        self.live.get(&id).cloned().map_or_else(|| self.constant(id).cloned().map(Item::Array), Ok)
    }

    fn array(&self, id: Id) -> Result<&Array> {
        self.live.get(&id).map_or_else(|| self.constant(id), Item::array)
    }

    fn constant(&self, id: Id) -> Result<&Array> {
        self.model
            .constants
            .get(id)
            .and_then(Option::as_ref)
            .ok_or_else(|| invalid!("it reads an output that is not made"))
    }

    /// A node's input; one that is left out is absent.
    pub fn input(&self, node: &Node, index: usize) -> Result<Item> {
        node.input(index).map_or(Ok(Item::Absent), |id| self.item(id))
    }

    pub fn inputs(&self, node: &Node, from: usize) -> Result<Vec<Item>> {
        (from..node.inputs.len()).map(|index| self.input(node, index)).collect()
    }

    /// Keeps a value of an operator's own among those that a cut computes, until it is taken back.
    pub fn hold(&mut self, item: Item) -> Id {
        self.next_id += 1;
        self.live.insert(self.next_id, item);
        self.next_id
    }

    pub fn take(&mut self, id: Id) -> Item {
        self.live.remove(&id).unwrap_or(Item::Absent)
    }

    /// The one element of a value, which is read if need be.
    pub fn scalar(&mut self, id: Id, reader: &Node) -> Result<i64> {
        self.learn(&[id], reader)?;
        let values = self.array(id)?.ints(&self.context().host)?;
        ensure!(values.len() == 1, "a condition, count or position has {} elements, where it needs one", values.len());
        Ok(values[0])
    }

    /// A graph's outputs for these inputs.
    pub fn graph(&mut self, graph: &Graph, inputs: Vec<Item>) -> Result<Vec<Item>> {
        ensure!(
            inputs.len() == graph.inputs.len(),
            "its graph takes {} inputs, not {}",
            graph.inputs.len(),
            inputs.len()
        );
        self.live.extend(graph.inputs.iter().copied().zip(inputs));
        for node in &graph.nodes {
            let is_computing = self.node(node).map_err(|error| blame(node, error))?;
            node.drops.iter().for_each(|id| _ = self.live.remove(id));
            if is_computing && self.model.options.op_by_op && self.recorder.is_some() {
                self.cut(&[], &|| format!("{} `{}` runs alone", node.op.name, node.name))?;
            }
        }
        let outputs = graph.outputs.iter().map(|&id| self.item(id)).collect();
        graph.leftovers.iter().for_each(|id| _ = self.live.remove(id));
        outputs
    }

    /// Builds a node's outputs, and returns whether that added work to the plan.
    fn node(&mut self, node: &Node) -> Result<bool> {
        if let Run::Control(run) = node.op.run {
            let items = run(self, node)?;
            self.define(node, items)?;
            return Ok(false);
        }
        if !node.op.reads.is_empty() {
            let read = node.op.reads.iter().filter_map(|&index| node.input(index));
            self.learn(&smallvec::SmallVec::<_, 4>::from_iter(read), node)?;
        }
        let (mut arrays, is_double) = self.build(node)?;
        let is_data = arrays.iter().any(|array| array.origin == Origin::Data);
        if is_data && self.place(is_double, node)? {
            (arrays, _) = self.build(node)?;
        }
        self.uncut += usize::from(is_data);
        self.define(node, arrays.into_iter().map(Item::Array))?;
        Ok(is_data && node.op.class != Class::View)
    }

    /// The size of one axis of a node's input, as a list.
    pub fn extent(&mut self, node: &Node) -> Result<Vec<Item>> {
        let shape = self.array(node.inputs[0].unwrap_or_default())?.tensor.shape();
        let size = shape[position(node.int("axis", 0), shape.len())?];
        let made = || Array::of_ints(DType::I64, &[1], vec![size as i64], Origin::Shapes);
        Ok(vec![Item::Array(self.extents.entry(size).or_insert_with(made).clone())])
    }

    /// Says whether the next work has f64, which only the CPU has. Returns whether that took a cut.
    pub fn place(&mut self, is_double: bool, node: &Node) -> Result<bool> {
        let needs_host = is_double && self.context().is_for_gpu;
        if needs_host == self.is_on_host {
            return Ok(false);
        }
        let why = if needs_host { "has f64, which needs the CPU" } else { "has no f64" };
        self.cut(&[], &|| format!("{} `{}` {why}", node.op.name, node.name))?;
        self.is_on_host = needs_host;
        Ok(true)
    }

    /// A node's outputs, and whether they or its inputs are f64.
    fn build(&mut self, node: &Node) -> Result<(apply::Arrays, bool)> {
        let mut call = Call { node, inputs: Default::default(), context: self.context(), key: None };
        for id in &node.inputs {
            call.inputs.push(id.map(|id| self.array(id).cloned()).transpose()?);
        }
        if let (Class::Random, Some(key)) = (node.op.class, &self.key) {
            self.draws += 1;
            let seed = node.float_list("seed").first().map(|seed| seed.to_bits().into());
            let own = Tensor::from(random_key(seed.unwrap_or(0), self.draws));
            call.key = Some(if seed.is_some() { own } else { own ^ key });
        }
        let arrays = apply(&mut call, false)?;
        if let (Some(Array { known: Known::Input(input), .. }), Some(recorder)) = (call.array(1), &mut self.recorder)
            && node.op.name == "Gather"
        {
            recorder.bound(*input, call[0].shape()[call.axis(0)?]);
        }
        let is_double = call.inputs.iter().flatten().chain(&arrays).any(|array| array.tensor.dtype() == DType::F64);
        Ok((arrays, is_double))
    }

    fn define(&mut self, node: &Node, items: impl IntoIterator<Item = Item>) -> Result<()> {
        let mut items = items.into_iter();
        for (index, (id, item)) in node.outputs.iter().map(|id| (id, items.next())).enumerate() {
            if let Some(id) = id {
                self.live.insert(*id, item.ok_or_else(|| invalid!("it cannot give its output {index}"))?);
            }
        }
        Ok(())
    }

    /// Makes sure that the host knows these values.
    pub fn learn(&mut self, ids: &[Id], reader: &Node) -> Result<()> {
        let is_unknown =
            |id: &Id| matches!(self.live.get(id), Some(Item::Array(array)) if array.origin == Origin::Data);
        let unknown: Vec<Id> = ids.iter().copied().filter(is_unknown).collect();
        if unknown.is_empty() {
            return Ok(());
        }
        self.cut(&unknown, &|| format!("{} `{}` needs a value on the host", reader.op.name, reader.name))
    }

    /// Computes all that is live, and lets the host read some of it.
    pub fn cut(&mut self, wanted: &[Id], why: &dyn Fn() -> String) -> Result<()> {
        let device = self.device();
        let arrays = self.live.values_mut().flat_map(Item::arrays_mut).filter(|array| array.origin == Origin::Data);
        let mut tensors: Vec<&mut Tensor> = arrays.map(|array| &mut array.tensor).collect();
        let segment = match &mut self.recorder {
            Some(recorder) => recorder.compute(device, &mut tensors, why)?,
            None => device.eval(&Vec::from_iter(tensors.iter().map(|tensor| &**tensor))).map(|()| None)?,
        };
        let arrays = wanted.iter().map(|&id| self.array(id).cloned()).collect::<Result<Vec<_>>>()?;
        let mut values: Vec<Tensor> = arrays.iter().map(|array| array.tensor.clone()).collect();
        if let Some(recorder) = &mut self.recorder {
            values = recorder.read(segment, &values)?;
        }
        for ((&id, array), value) in wanted.iter().zip(arrays).zip(values) {
            let read = Array { is_narrowed: array.is_narrowed, ..Array::of_value(value, Origin::Shapes)? };
            self.live.insert(id, Item::Array(read));
        }
        self.uncut = 0;
        Ok(())
    }

    /// The model's outputs, in the types that its file gives them. With a recorder they have been started.
    pub fn run(mut self, mut inputs: Vec<Item>) -> Result<Vec<Item>> {
        let Model { graph, context, .. } = self.model;
        for (index, item) in inputs.iter_mut().enumerate() {
            for array in item.arrays_mut() {
                array.tensor = array.tensor.cast(context.meant(array.tensor.dtype()));
            }
            if let Item::Array(array) = item {
                array.known = Known::Input(index);
            }
        }
        let mut outputs = self.graph(graph, inputs)?;
        for (item, port) in outputs.iter_mut().zip(&graph.ports) {
            for array in item.arrays_mut() {
                let (wide, declared) = (array.wide(), port.dtype.filter(|_| context.precision.is_some()));
                array.tensor = declared.filter(|dtype| dtype.is_float()).map_or(wide.clone(), |dtype| wide.cast(dtype));
                if array.origin != Origin::Data {
                    array.tensor = array.tensor.to(&context.host)?;
                }
            }
        }
        let device = self.device();
        match self.recorder {
            Some(recorder) => recorder.finish(device, outputs),
            None if self.is_on_host => {
                let tensors = outputs.iter().flat_map(Item::arrays).map(|array| &array.tensor);
                device.eval(&Vec::from_iter(tensors)).map(|()| outputs.clone())
            }
            None => Ok(outputs),
        }
    }
}
