//! Programs that look at their own results before they go on.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tilewright_graph::{Buffer, Error, Executable, Fusion, Result, Role, Type};

use crate::eval::Buffers;
use crate::select::{Choice, Placement, Usage};
use crate::tensor::{Node, Source};
use crate::trace::Trace;
use crate::{Device, Tensor, profile};

/// Records a program as [`Segment`]s. Its placeholders stand for numbered values in a [`Memory`]: the inputs, and then
/// what each segment computes. Between segments the host may read a value and choose what comes next.
///
/// ```
/// use tilewright_tensor::{Device, Memory, Tape, Tensor};
///
/// let (device, mut tape, x) = (Device::cpu()?, Tape::default(), Tensor::from([3u32, 4]));
/// let mut total = [tape.stand_in(&x).sum(0)];
/// let segment = tape.compile(&device, &total)?;
/// total[0] = tape.stand_in(&total[0]);
///
/// let mut memory = Memory::new([x]);
/// segment.run(&mut memory)?;
/// assert_eq!(memory.get(tape.number(&total[0]).unwrap()).unwrap().item::<u32>()?, 7);
/// # Ok::<(), tilewright_tensor::Error>(())
/// ```
#[derive(Default)]
pub struct Tape {
    /// By address. Each is held until nothing else holds it, which is when its value is no longer needed.
    placeholders: FxHashMap<usize, StandIn>,
    count: usize,
    /// Where the latest segment runs.
    latest: Option<Device>,
}

struct StandIn {
    node: Arc<Node>,
    number: usize,
    /// Where its value is expected to be.
    home: Option<Device>,
}

/// The values of one run of a [`Tape`]'s segments.
pub struct Memory {
    values: FxHashMap<usize, Tensor>,
    count: usize,
}

/// One plan of a [`Tape`]. Threads can share it.
pub struct Segment {
    device: Device,
    /// There is none if nothing is computed.
    executable: Option<Arc<dyn Executable>>,
    choice: Option<Box<Choice>>,
    inputs: Vec<Input>,
    results: Vec<Type>,
    /// The values that neither it nor a later segment reads.
    unused: Vec<usize>,
}

enum Input {
    Numbered(usize),
    Captured(Buffer),
}

impl Tape {
    /// A placeholder of this tensor's type for the next value.
    pub fn stand_in(&mut self, like: &Tensor) -> Tensor {
        let tensor = Tensor::placeholder(like.dtype(), like.shape());
        if let Ok(node) = tensor.node() {
            let (number, home) = (self.count, like.device().or_else(|| self.latest.clone()));
            self.placeholders.insert(Arc::as_ptr(node).addr(), StandIn { node: node.clone(), number, home });
        }
        self.count += 1;
        tensor
    }

    /// The value that a tensor stands for, if it is one of this tape's placeholders.
    pub fn number(&self, tensor: &Tensor) -> Option<usize> {
        Some(self.find(tensor.node().ok()?)?.number)
    }

    fn find(&self, node: &Arc<Node>) -> Option<&StandIn> {
        self.placeholders.get(&Arc::as_ptr(node).addr())
    }

    /// The segment that computes these tensors as the next values. Take a [`Tape::stand_in`] for each before going on.
    pub fn compile(&mut self, device: &Device, tensors: &[Tensor]) -> Result<Segment> {
        let trace = Trace::of(&Vec::from_iter(tensors))?;
        let home = |node: &Arc<Node>| self.find(node)?.home.clone();
        let placed =
            (!tensors.is_empty()).then(|| device.place(&trace, Fusion::On, Usage::Replayed(&home))).transpose()?;
        let (device, executable, choice) = match placed {
            Some(Placement { device, executable, choice }) => (device.into_owned(), Some(executable), choice),
            None => (device.clone(), None, None),
        };
        self.latest = executable.as_ref().map(|_| device.clone()).or(self.latest.take());
        let inputs = trace.inputs().map(|(node, role)| match self.find(node) {
            Some(stand_in) => Ok(Input::Numbered(stand_in.number)),
            None => device.buffer(node, role).map(Input::Captured),
        });
        let inputs = inputs.collect::<Result<_>>()?;
        let unused = self.placeholders.extract_if(|_, stand_in| Arc::strong_count(&stand_in.node) == 1);
        Ok(Segment {
            unused: unused.map(|(_, stand_in)| stand_in.number).collect(),
            executable,
            choice,
            results: tensors.iter().map(|tensor| Ok(tensor.node()?.ty.clone())).collect::<Result<_>>()?,
            device,
            inputs,
        })
    }
}

impl Memory {
    /// Holds the inputs, which are the first values.
    pub fn new(inputs: impl IntoIterator<Item = Tensor>) -> Memory {
        let values: FxHashMap<_, _> = inputs.into_iter().enumerate().collect();
        Memory { count: values.len(), values }
    }

    /// A value that has been computed and is still needed.
    pub fn get(&self, number: usize) -> Result<&Tensor> {
        self.values.get(&number).ok_or_else(|| Error::Invalid(format!("value {number} is not in memory")))
    }
}

impl Segment {
    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Why it runs there, if `auto` chose.
    pub fn choice(&self) -> Option<&Choice> {
        self.choice.as_deref()
    }

    /// Starts it, after the segments before it have run on this memory. Reading a result waits.
    pub fn run(&self, memory: &mut Memory) -> Result<()> {
        self.unused.iter().for_each(|number| _ = memory.values.remove(number));
        let Some(executable) = &self.executable else { return Ok(()) };
        let buffers = self.inputs.iter().map(|input| match input {
            Input::Numbered(number) => self.device.buffer(memory.get(*number)?.node()?, Role::Data),
            Input::Captured(buffer) => Ok(buffer.clone()),
        });
        let inputs: Buffers = buffers.collect::<Result<_>>()?;
        profile::note(|| executable.profile(&inputs))?;
        for (ty, buffer) in self.results.iter().zip(executable.run(&inputs, &[])?) {
            memory.values.insert(memory.count, Tensor::leaf(ty.clone(), Source::placed(&self.device, buffer)));
            memory.count += 1;
        }
        Ok(())
    }
}
