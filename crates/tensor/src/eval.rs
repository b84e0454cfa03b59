//! From tensors to a graph, and from its results back to tensors.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::cast_slice_mut;
use rustc_hash::FxHashMap;
use tilewright_graph::{Buffer, Engine, Error, Executable, Fusion, Graph, NodeId, Op, Plan, Result, Role, ensure};

use crate::tensor::{Node, Source};
use crate::{Device, Element, Tensor};

/// The graph that computes some tensors, and the tensor behind each of its inputs.
pub(crate) struct Trace {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
}

impl Trace {
    pub fn of(outputs: &[&Tensor]) -> Result<Trace> {
        Trace::new(&[], outputs)
    }

    /// `feeds` become the first inputs, whether they are used or not.
    pub fn new(feeds: &[&Tensor], outputs: &[&Tensor]) -> Result<Trace> {
        let mut trace = Trace { graph: Graph::default(), inputs: Vec::new() };
        // Each entry holds its node, so that no address is reused while another thread evaluates part of the graph.
        let mut ids: FxHashMap<*const Node, (NodeId, Arc<Node>)> = FxHashMap::default();
        let mut stack: Vec<_> = feeds.iter().chain(outputs).rev().map(|&tensor| (tensor.clone(), None)).collect();
        while let Some((tensor, expanded)) = stack.pop() {
            let node = tensor.node()?.clone();
            if ids.contains_key(&Arc::as_ptr(&node)) {
                continue;
            }
            let id = if let Some((op, operands)) = expanded {
                let operands: Vec<Tensor> = operands;
                let operands = operands.iter().map(|operand| Ok(ids[&Arc::as_ptr(operand.node()?)].0));
                trace.graph.push(op, operands.collect::<Result<_>>()?)?
            } else if let (Source::Pending(op, operands), Role::Data) = (&*node.source.lock(), tensor.role) {
                stack.push((tensor.clone(), Some((op.clone(), operands.clone()))));
                stack.extend(operands.iter().rev().map(|operand| (operand.clone(), None)));
                continue;
            } else {
                trace.inputs.push(tensor.clone());
                trace.graph.push(Op::Input(node.ty.clone(), tensor.role), Vec::new())?
            };
            ids.insert(Arc::as_ptr(&node), (id, node));
        }
        let outputs = outputs.iter().map(|output| Ok(ids[&Arc::as_ptr(output.node()?)].0));
        trace.graph.finish(outputs.collect::<Result<_>>()?)?;
        Ok(trace)
    }
}

impl Device {
    /// Computes the tensors here, as one plan, and waits. They keep their values.
    pub fn eval(&self, tensors: &[&Tensor]) -> Result<()> {
        self.eval_with(tensors, Fusion::On)
    }

    /// The same, with a choice of whether to fuse.
    pub fn eval_with(&self, tensors: &[&Tensor], fusion: Fusion) -> Result<()> {
        self.start(tensors, fusion)?;
        tensors.iter().try_for_each(|tensor| self.buffer(tensor).map(drop))?;
        self.backend().wait()
    }

    /// Computes a tensor into memory from [`Device::state`], and waits. `out` has the tensor's type and as many
    /// elements, and is not among its inputs. The tensor itself stays as it was.
    pub fn eval_into(&self, tensor: &Tensor, out: &Tensor) -> Result<()> {
        let (ty, target) = (&tensor.node()?.ty, out.node()?);
        let refusal = |why: &str| format!("cannot evaluate {ty} into {}: {why}", target.ty);
        ensure!(out.role == Role::State, "{}", refusal("the output must come from `Device::state`"));
        ensure!(ty.dtype() == target.ty.dtype(), "{}", refusal("their element types differ"));
        ensure!(ty.count() == target.ty.count(), "{}", refusal("their sizes differ"));
        let home = out.home()?;
        ensure!(home == *self, "{}", refusal(&format!("the output is on {home:?}, another device than {self:?}")));
        let trace = Trace::of(&[tensor])?;
        let is_read = trace.inputs.iter().any(|input| input.node().is_ok_and(|node| Arc::ptr_eq(node, target)));
        ensure!(!is_read, "{}", refusal("the output is also an input"));
        let (executable, inputs) = self.prepare(trace, Fusion::On)?;
        executable.run(&inputs, &[self.buffer(out)?])?;
        self.backend().wait()
    }

    /// The engine of each matmul step that evaluating these tensors here would run, in order. Nothing runs.
    pub fn engines(&self, tensors: &[&Tensor]) -> Result<Vec<Engine>> {
        Ok(self.executable(Trace::of(tensors)?.graph, Fusion::On)?.engines())
    }

    /// The time that computing these tensors takes when it is done `times` times in a row, without the host's share
    /// and divided by `times`. They stay as they were.
    pub fn time(&self, tensors: &[&Tensor], times: usize) -> Result<Duration> {
        ensure!(times > 0, "timing takes at least one run");
        let (executable, inputs) = self.prepare(Trace::of(tensors)?, Fusion::On)?;
        executable.time(&inputs, times)
    }

    /// A trace's plan, and its inputs on this device.
    fn prepare(&self, trace: Trace, fusion: Fusion) -> Result<(Arc<dyn Executable>, Vec<Buffer>)> {
        let inputs = trace.inputs.iter().map(|input| self.buffer(input)).collect::<Result<_>>()?;
        Ok((self.executable(trace.graph, fusion)?, inputs))
    }

    /// Starts the computation of those tensors that have no value yet.
    fn start(&self, tensors: &[&Tensor], fusion: Fusion) -> Result<()> {
        let mut pending = Vec::new();
        for &tensor in tensors {
            if tensor.is_pending()? {
                pending.push(Tensor { role: Role::Data, ..tensor.clone() });
            }
        }
        if pending.is_empty() {
            return Ok(());
        }
        let (executable, inputs) = self.prepare(Trace::of(&pending.iter().collect::<Vec<_>>())?, fusion)?;
        for (tensor, buffer) in pending.iter().zip(executable.run(&inputs, &[])?) {
            let source =
                std::mem::replace(&mut *tensor.node()?.source.lock(), Source::Placed(vec![(self.clone(), buffer)]));
            drop(source);
        }
        Ok(())
    }

    /// The tensor's memory on this device, computed or copied here if need be.
    pub(crate) fn buffer(&self, tensor: &Tensor) -> Result<Buffer> {
        self.start(&[tensor], Fusion::On)?;
        let node = tensor.node()?;
        let mut source = node.source.lock();
        match &mut *source {
            Source::Host(bytes) => {
                let buffer = self.backend().upload(bytes.clone())?;
                *source = Source::Placed(vec![(self.clone(), buffer.clone())]);
                Ok(buffer)
            }
            Source::Placed(copies) => {
                if let Some((_, buffer)) = copies.iter().find(|(device, _)| device == self) {
                    return Ok(buffer.clone());
                }
                let (home, original) = &copies[0];
                ensure!(tensor.role != Role::State, "state that lives on {home:?} cannot be used on {self:?}");
                let buffer = self.backend().upload(Arc::new(home.read::<u8>(original, node.ty.bytes())?))?;
                copies.push((self.clone(), buffer.clone()));
                Ok(buffer)
            }
            Source::Placeholder | Source::Pending(..) => Err(no_value(node)),
        }
    }

    fn read<T: bytemuck::AnyBitPattern + bytemuck::NoUninit>(&self, buffer: &Buffer, count: usize) -> Result<Vec<T>> {
        let exhausted = |()| Error::OutOfMemory { device: "cpu".into(), requested: count * size_of::<T>(), free: None };
        let mut values = bytemuck::try_zeroed_vec(count).map_err(exhausted)?;
        self.backend().read(buffer, cast_slice_mut(&mut values))?;
        Ok(values)
    }
}

fn no_value(node: &Node) -> Error {
    Error::Invalid(format!("the placeholder {} has no value; list it among the inputs of a `Program`", node.ty))
}

impl Tensor {
    /// Computes it on a device, or copies it there.
    pub fn to(&self, device: &Device) -> Result<Tensor> {
        device.eval(&[self]).map(|()| self.clone())
    }

    /// Its elements in row-major order. If it has not been computed, that happens on the device that last received
    /// one of its inputs, or else on the CPU.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let ty = &self.node()?.ty;
        ensure!(ty.dtype() == T::DTYPE, "{ty} cannot be read as {}; cast it first", T::DTYPE);
        let device = self.home()?;
        let bits = device.read::<T::Bits>(&device.buffer(self)?, ty.count())?;
        let checked = bits.into_iter().map(|bits| bytemuck::checked::try_cast(bits));
        checked
            .collect::<Result<_, _>>()
            .map_err(|_| Error::Invalid(format!("{ty} holds a byte that is neither 0 nor 1")))
    }

    fn is_pending(&self) -> Result<bool> {
        Ok(matches!(*self.node()?.source.lock(), Source::Pending(..)))
    }

    fn home(&self) -> Result<Device> {
        let inputs = Trace::new(&[], &[&Tensor { role: Role::Data, ..self.clone() }])?.inputs;
        // State cannot move, so it decides.
        for input in inputs.iter().filter(|input| input.role == Role::State).chain(&inputs) {
            if let Source::Placed(copies) = &*input.node()?.source.lock() {
                return Ok(copies[copies.len() - 1].0.clone());
            }
        }
        Device::cpu()
    }

    fn to_f64(&self) -> Result<Vec<f64>> {
        let (dtype, device) = (self.dtype(), self.home()?);
        let bytes = device.read::<u8>(&device.buffer(self)?, self.node()?.ty.bytes())?;
        let value = |element: &[u8]| {
            let (mut stored, mut word) = ([0u64], [0u64]);
            let stored = &mut cast_slice_mut(&mut stored)[..element.len()];
            stored.copy_from_slice(element);
            dtype.decode(stored, &mut cast_slice_mut(&mut word)[..dtype.words()]);
            dtype.value(word[0])
        };
        Ok(bytes.chunks(dtype.size()).map(value).collect())
    }
}

/// The fused steps that would compute these tensors. Nothing runs.
pub fn plan(tensors: &[&Tensor]) -> Result<Plan> {
    Plan::new(&Trace::new(&[], tensors)?.graph, Fusion::On)
}

/// The tensors' elements, computed node by node in f64 with no compiler involved. No tensor or state changes.
pub fn reference(tensors: &[&Tensor]) -> Result<Vec<Vec<f64>>> {
    let Trace { graph, inputs } = Trace::new(&[], tensors)?;
    tilewright_graph::reference::evaluate(&graph, &mut inputs.iter().map(Tensor::to_f64).collect::<Result<Vec<_>>>()?)
}
