//! A model that is ready to run.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;

use tilewright_tensor::{DType, Device, Error, Result, Tensor, ensure, random_key};

use crate::array::{Array, Item, Origin};
use crate::call::Context;
use crate::graph::Graph;
use crate::import::{self, Imported};
use crate::walk::{Recorder, Recordings, Walk};
use crate::{Planned, Port, Summary, invalid};

/// How a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// f32, f16 or bf16, in place of the types that the file has. Inputs and outputs keep theirs. In half precision,
    /// sums, powers, indices and constants that do not fit stay f32.
    pub precision: Option<DType>,
    /// Gives each node a plan of its own, so that nothing is fused across nodes. It is there to compare against.
    pub op_by_op: bool,
}

/// An input or output of any kind.
#[derive(Clone, Debug)]
pub enum Value {
    /// One tensor.
    Tensor(Tensor),
    /// A list of them.
    Sequence(Vec<Tensor>),
    /// An optional that is empty.
    Absent,
}

/// An ONNX model on a device. Threads can share one. Its files must not change while it lives.
pub struct Model {
    summary: Summary,
    pub(crate) graph: Graph,
    pub(crate) constants: Vec<Option<Array>>,
    pub(crate) device: Device,
    pub(crate) context: Context,
    pub(crate) options: Options,
    pub(crate) recordings: Recordings,
    draws: bool,
}

impl Model {
    /// Opens a file. If it uses anything that is not supported, the error lists it all.
    pub fn open(path: impl AsRef<Path>, device: &Device, options: Options) -> Result<Model> {
        let precision = options.precision;
        ensure!(precision.is_none_or(|dtype| dtype.computed() == DType::F32), "the precision must be f32, f16 or bf16");
        let context = Context { is_for_gpu: device.expects_gpu(), host: device.host()?, precision };
        let Imported { summary, graph, constants, draws } = import::read(path.as_ref(), &context)?;
        if !summary.unsupported.is_empty() {
            let list = Vec::from_iter(summary.unsupported.keys().map(String::as_str)).join("; ");
            return Err(Error::file(path, format!("the model uses what is not supported: {list}")));
        }
        let recordings = Recordings::new(if options.op_by_op { summary.rewritten.values().sum() } else { 0 });
        Ok(Model { summary, graph, constants, device: device.clone(), context, options, recordings, draws })
    }

    /// What its file says.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// Its inputs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.summary.inputs
    }

    /// Its outputs, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.summary.outputs
    }

    /// Its file's `metadata_props`.
    pub fn metadata(&self) -> &std::collections::BTreeMap<String, String> {
        &self.summary.metadata
    }

    /// The device that it was opened on. `auto` chooses for each plan.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Starts it on a tensor for each input, in order, and returns one for each output. Reading an output waits.
    ///
    /// The first run with some shapes makes their plans, and later ones replay those.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.tensors(Recorder::run(self, &self.items(inputs.iter().cloned().map(Value::Tensor))?, self.key(), None)?)
    }

    /// The same, with the inputs by name.
    pub fn run_named(&self, inputs: impl IntoIterator<Item = (impl AsRef<str>, Tensor)>) -> Result<Vec<Tensor>> {
        self.tensors(Recorder::run(self, &self.items(self.in_order(inputs)?)?, self.key(), None)?)
    }

    /// The same, for a model that takes or gives sequences or optionals.
    pub fn run_values(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let outputs = Recorder::run(self, &self.items(inputs.iter().cloned())?, self.key(), None)?;
        let value = |item| match item {
            Item::Array(array) => Value::Tensor(array.tensor),
            Item::Sequence(arrays) => Value::Sequence(arrays.iter().map(|array| array.tensor.clone()).collect()),
            Item::Absent => Value::Absent,
        };
        Ok(outputs.into_iter().map(value).collect())
    }

    /// Its outputs as tensors that are not computed yet, so that [`tilewright_tensor::compile`] can fuse the model with
    /// the work around it. The inputs may be placeholders, unless their elements decide a shape or a branch.
    pub fn forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.tensors(Walk::new(self, None, self.key()).run(self.items(inputs.iter().cloned().map(Value::Tensor))?)?)
    }

    /// Runs it, and returns the plans that the run took.
    pub fn plans(&self, inputs: &[Value]) -> Result<Vec<Planned>> {
        let mut log = Vec::new();
        Recorder::run(self, &self.items(inputs.iter().cloned())?, self.key(), Some(&mut log))?;
        Ok(log)
    }

    fn key(&self) -> Option<Tensor> {
        self.draws.then(|| Tensor::from(random_key(RandomState::new().hash_one(()), 0)))
    }

    fn expected(&self) -> String {
        Vec::from_iter(self.inputs().iter().map(Port::to_string)).join("; ")
    }

    fn in_order(&self, named: impl IntoIterator<Item = (impl AsRef<str>, Tensor)>) -> Result<Vec<Value>> {
        let mut values = vec![Value::Absent; self.inputs().len()];
        for (name, tensor) in named {
            let name = name.as_ref();
            let index = self.inputs().iter().position(|port| port.name == name);
            let index =
                index.ok_or_else(|| invalid!("the model has no input `{name}`; it takes {}", self.expected()))?;
            let earlier = std::mem::replace(&mut values[index], Value::Tensor(tensor));
            ensure!(matches!(earlier, Value::Absent), "the input `{name}` is given twice");
        }
        Ok(values)
    }

    /// The inputs, checked against what the file says.
    fn items(&self, values: impl IntoIterator<Item = Value, IntoIter: ExactSizeIterator>) -> Result<Vec<Item>> {
        let (values, ports) = (values.into_iter(), self.inputs());
        let given = values.len();
        ensure!(given == ports.len(), "the model takes {} inputs, not {given}: {}", ports.len(), self.expected());
        let item = |(port, value): (&Port, Value)| {
            let array = |tensor: Tensor| {
                tensor.check()?;
                ensure!(port.accepts(&tensor), "the model takes {port}, not {}{:?}", tensor.dtype(), tensor.shape());
                Ok(Array::new(tensor, Origin::Data))
            };
            match value {
                Value::Tensor(tensor) if !port.is_sequence => array(tensor).map(Item::Array),
                Value::Sequence(tensors) if port.is_sequence => {
                    Ok(Item::Sequence(Arc::new(tensors.into_iter().map(array).collect::<Result<_>>()?)))
                }
                Value::Absent if port.is_optional => Ok(Item::Absent),
                Value::Absent => {
                    Err(invalid!("the input `{}` is missing; the model takes {}", port.name, self.expected()))
                }
                Value::Tensor(_) => Err(invalid!("the model takes {port}, not one tensor")),
                Value::Sequence(_) => Err(invalid!("the model takes {port}, not a sequence")),
            }
        };
        ports.iter().zip(values).map(item).collect()
    }

    fn tensors(&self, outputs: Vec<Item>) -> Result<Vec<Tensor>> {
        let tensor = |(item, port): (Item, &Port)| match item {
            Item::Array(array) => Ok(array.tensor),
            _ => Err(invalid!("the output `{}` is not one tensor; use `run_values`", port.name)),
        };
        outputs.into_iter().zip(self.outputs()).map(tensor).collect()
    }
}
