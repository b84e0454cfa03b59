//! Giving tensors their values, and reading them.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::cast_slice_mut;
use smallvec::SmallVec;
use tilewright_graph::{Buffer, Engine, Error, Fusion, HostBytes, Op, Plan, Result, Role, Type, ensure};

use crate::select::{Placement, Usage};
use crate::tensor::{Node, Recipe, Source};
use crate::trace::Trace;
use crate::{Device, Element, Tensor};

pub(crate) type Buffers = SmallVec<Buffer, 8>;

/// Computes the tensors that have no value yet, as one plan, and waits once. They keep their values.
///
/// That happens on the device that last received one of their inputs, or else on the CPU; [`Device::eval`] names it.
///
/// ```
/// use tilewright_tensor::{Tensor, eval};
///
/// let shared = Tensor::from([1f32, 4.0]).sqrt();
/// let (sum, highest) = (shared.sum(0), shared.max(0));
/// eval(&[&sum, &highest])?;
/// assert_eq!((sum.item::<f32>()?, highest.item::<f32>()?), (3.0, 2.0));
/// # Ok::<(), tilewright_tensor::Error>(())
/// ```
pub fn eval(tensors: &[&Tensor]) -> Result<()> {
    let mut pending = SmallVec::<&Tensor, 4>::new();
    for &tensor in tensors {
        match &*tensor.node()?.source.lock() {
            Source::Pending(_) => pending.push(tensor),
            Source::Placeholder => return Err(no_value(&tensor.node()?.ty)),
            Source::Host(_) | Source::Placed(_) => {}
        }
    }
    if pending.is_empty() { Ok(()) } else { Trace::of(&pending)?.home().map_or_else(Device::cpu, Ok)?.eval(&pending) }
}

impl Device {
    /// Computes the tensors here, as one plan, and waits. They keep their values.
    pub fn eval(&self, tensors: &[&Tensor]) -> Result<()> {
        self.eval_with(tensors, Fusion::On)
    }

    /// The same, with a choice of whether to fuse.
    pub fn eval_with(&self, tensors: &[&Tensor], fusion: Fusion) -> Result<()> {
        self.start(tensors, fusion)?.wait()
    }

    /// Computes a tensor into memory from [`Device::state`], and waits. `out` has the tensor's element type and as many
    /// elements, and is not among its inputs. The tensor itself stays as it was. What is built from `out` sees the
    /// values that it holds when that is evaluated.
    ///
    /// ```
    /// use tilewright_tensor::{DType, Device, Tensor};
    ///
    /// let device = Device::cpu()?;
    /// let out = device.state(DType::F32, [2])?;
    /// device.eval_into(&(Tensor::from([1f32, 2.0]) * 3.0), &out)?;
    /// assert_eq!(out.to_vec::<f32>()?, [3.0, 6.0]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    pub fn eval_into(&self, tensor: &Tensor, out: &Tensor) -> Result<()> {
        let (ty, target, trace) = (&tensor.node()?.ty, out.node()?, Trace::of(&[tensor])?);
        let device = self.concrete();
        let why = if out.role != Role::State {
            "the output must come from `Device::state`"
        } else if ty.dtype() != target.ty.dtype() {
            "their element types differ"
        } else if ty.count() != target.ty.count() {
            "their sizes differ"
        } else if target.home().as_ref() != Some(device) {
            "the output is on another device"
        } else if trace.inputs().any(|(input, _)| Arc::ptr_eq(input, target)) {
            "the output is also an input"
        } else {
            let (inputs, out) = (device.buffers(trace.inputs())?, device.buffer(target, Role::State)?);
            device.executable(&trace, Fusion::On)?.run(&inputs, &[out])?;
            return device.wait();
        };
        Err(Error::Invalid(format!("cannot evaluate {ty} into {}: {why}", target.ty)))
    }

    /// The engine of each matmul step that evaluating these tensors here would run, in order. Nothing runs.
    pub fn engines(&self, tensors: &[&Tensor]) -> Result<Vec<Engine>> {
        Ok(self.place(&Trace::of(tensors)?, Fusion::On, Usage::Each)?.executable.engines())
    }

    /// The time that computing these tensors takes when it is done `times` times in a row, without the host's share
    /// and divided by `times`. They stay as they were.
    pub fn time(&self, tensors: &[&Tensor], times: usize) -> Result<Duration> {
        ensure!(times > 0, "timing takes at least one run");
        let trace = Trace::of(tensors)?;
        let Placement { device, executable, .. } = self.place(&trace, Fusion::On, Usage::Each)?;
        executable.time(&device.buffers(trace.inputs())?, times)
    }

    /// Starts whatever brings the tensors' values here, and returns the device to wait for.
    pub(crate) fn start(&self, tensors: &[&Tensor], fusion: Fusion) -> Result<Cow<'_, Device>> {
        let mut pending = SmallVec::<&Tensor, 4>::new();
        for &tensor in tensors {
            let tensor = tensor.packed().map_or(tensor, |packed| &packed.words);
            let node = tensor.node()?;
            if !node.is_pending() {
                self.keeper(node).buffer(node, tensor.role)?;
            } else if !self.share(node)? {
                pending.push(tensor);
            }
        }
        if pending.is_empty() { Ok(Cow::Borrowed(self)) } else { self.compute(&Trace::of(&pending)?, &pending, fusion) }
    }

    fn compute(&self, trace: &Trace, outputs: &[&Tensor], fusion: Fusion) -> Result<Cow<'_, Device>> {
        if let Some((node, _)) = trace.inputs().find(|(node, _)| matches!(*node.source.lock(), Source::Placeholder)) {
            return Err(no_value(&node.ty));
        }
        let Placement { device, executable, .. } = self.place(trace, fusion, Usage::Now)?;
        for (tensor, buffer) in outputs.iter().zip(executable.run(&device.buffers(trace.inputs())?, &[])?) {
            tensor.node()?.settle(&device, buffer);
        }
        Ok(device)
    }

    /// If the node only reshapes a value that never changes, gives it that value's memory.
    fn share(&self, node: &Arc<Node>) -> Result<bool> {
        let Some((original, role)) = node.original() else { return Ok(false) };
        let device = self.keeper(&original);
        node.settle(&device, device.buffer(&original, role)?);
        Ok(true)
    }

    /// Computes a weight on its own, after the weights that it is made from.
    fn compute_weight(&self, node: &Arc<Node>) -> Result<()> {
        let mut waiting = vec![node.clone()];
        while let Some(node) = waiting.last().cloned() {
            if !node.is_pending() || self.share(&node)? {
                waiting.pop();
                continue;
            }
            let (weight, count) = (Tensor { node: Ok(node), role: Role::Data }, waiting.len());
            let trace = Trace::of(&[&weight])?;
            waiting.extend(trace.inputs().map(|(input, _)| input).filter(|input| input.is_pending()).cloned());
            if waiting.len() == count {
                self.compute(&trace, &[&weight], Fusion::On)?;
            }
        }
        Ok(())
    }

    pub(crate) fn buffers<'a>(&self, nodes: impl Iterator<Item = (&'a Arc<Node>, Role)>) -> Result<Buffers> {
        let mut buffers = Buffers::new();
        for (node, role) in nodes {
            buffers.push(self.buffer(node, role)?);
        }
        Ok(buffers)
    }

    /// The node's memory on this device, computed or copied here if need be.
    pub(crate) fn buffer(&self, node: &Arc<Node>, role: Role) -> Result<Buffer> {
        let mut source = node.source.lock();
        match &mut *source {
            Source::Host(bytes) => {
                bytes.prepare()?;
                let buffer = self.backend().upload(bytes.clone())?;
                *source = Source::placed(self, buffer.clone());
                Ok(buffer)
            }
            Source::Placed(copies) => {
                if let Some((_, buffer)) = copies.iter().find(|(device, _)| device == self) {
                    return Ok(buffer.clone());
                }
                let (home, original) = &copies[0];
                ensure!(role != Role::State, "state that lives on {home:?} cannot be used on {self:?}");
                let buffer = self.backend().upload(home.host_bytes(original, &node.ty)?)?;
                copies.push((self.clone(), buffer.clone()));
                Ok(buffer)
            }
            Source::Pending(_) => {
                drop(source);
                self.compute_weight(node).and_then(|()| self.buffer(node, role))
            }
            Source::Placeholder => Err(no_value(&node.ty)),
        }
    }

    /// The bytes of a buffer that is not state, with no copy if they are on the host.
    fn host_bytes(&self, buffer: &Buffer, ty: &Type) -> Result<Arc<dyn HostBytes>> {
        let copy = || Ok(Arc::new(self.read::<u8>(buffer, ty.bytes())?) as _);
        self.backend().share(buffer)?.map_or_else(copy, Ok)
    }

    fn read<T: bytemuck::AnyBitPattern + bytemuck::NoUninit>(&self, buffer: &Buffer, count: usize) -> Result<Vec<T>> {
        let exhausted = |()| Error::OutOfMemory { device: "cpu".into(), requested: count * size_of::<T>(), free: None };
        let mut values = bytemuck::try_zeroed_vec(count).map_err(exhausted)?;
        self.backend().read(buffer, cast_slice_mut(&mut values))?;
        Ok(values)
    }
}

impl Node {
    /// The value that it only reshapes, if that is known and never changes.
    pub(crate) fn original(&self) -> Option<(Arc<Node>, Role)> {
        let reshaped = |node: &Node| match (&node.recipe, &*node.source.lock()) {
            (Some(Recipe::Op(Op::Reshape(_))), Source::Pending(operands)) => operands.first().cloned(),
            _ => None,
        };
        let first = std::iter::successors(reshaped(self), |(node, _)| reshaped(node)).last();
        first.filter(|(original, role)| *role != Role::State && !original.is_pending())
    }
}

pub(crate) fn no_value(ty: &Type) -> Error {
    Error::Invalid(format!(
        "the placeholder {ty} has no value: a meta tensor can be compiled for, but not launched with"
    ))
}

impl Tensor {
    /// Computes it on a device, or copies it there.
    pub fn to(&self, device: &Device) -> Result<Tensor> {
        device.eval(&[self]).map(|()| self.clone())
    }

    /// The device that last received it, if any has.
    pub fn device(&self) -> Option<Device> {
        self.node().ok()?.home()
    }

    /// Its elements in row-major order. If it has not been computed, that happens as in [`eval`].
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let ty = &self.node()?.ty;
        ensure!(ty.dtype() == T::DTYPE, "{ty} cannot be read as {}; cast it first", T::DTYPE);
        let checked = self.read::<T::Bits>()?.into_iter().map(|bits| bytemuck::checked::try_cast(bits));
        checked
            .collect::<Result<_, _>>()
            .map_err(|_| Error::Invalid(format!("{ty} holds a byte that is neither 0 nor 1")))
    }

    /// Its elements' little-endian bytes, computed as by [`Tensor::to_vec`].
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.read()
    }

    /// The same, but where the host has them already they are shared and not copied.
    pub fn to_shared(&self) -> Result<Arc<dyn HostBytes>> {
        let plain = self.unpack();
        eval(&[&plain])?;
        let node = plain.node()?;
        let (device, buffer) = match &*node.source.lock() {
            Source::Host(host) => return host.prepare().map(|()| host.clone()),
            Source::Placed(copies) => copies.iter().find(|(device, _)| !device.is_gpu()).unwrap_or(&copies[0]).clone(),
            Source::Pending(_) | Source::Placeholder => return Err(no_value(&node.ty)),
        };
        if self.role == Role::State { Ok(Arc::new(self.to_bytes()?)) } else { device.host_bytes(&buffer, &node.ty) }
    }

    /// Its bytes, as values of a type whose size divides theirs.
    fn read<T: bytemuck::AnyBitPattern + bytemuck::NoUninit>(&self) -> Result<Vec<T>> {
        let plain = self.unpack();
        eval(&[&plain])?;
        let node = plain.node()?;
        if let Source::Host(host) = &*node.source.lock() {
            return host.prepare().map(|()| bytemuck::pod_collect_to_vec(host.bytes()));
        }
        let device = node.home().map_or_else(Device::cpu, Ok)?;
        device.read(&device.buffer(node, self.role)?, node.ty.bytes() / size_of::<T>())
    }

    /// Its elements as f64, whatever their type, computed as by [`Tensor::to_vec`].
    pub fn to_f64(&self) -> Result<Vec<f64>> {
        let dtype = self.dtype();
        let value = |element: &[u8]| {
            let (mut stored, mut word) = ([0u64], [0u64]);
            let stored = &mut cast_slice_mut(&mut stored)[..element.len()];
            stored.copy_from_slice(element);
            dtype.decode(stored, &mut cast_slice_mut(&mut word)[..dtype.words()]);
            dtype.value(word[0])
        };
        Ok(self.read::<u8>()?.chunks(dtype.size()).map(value).collect())
    }
}

/// The fused steps that would compute these tensors. Nothing runs.
pub fn plan(tensors: &[&Tensor]) -> Result<Plan> {
    Plan::new(&Trace::of(tensors)?.graph()?, Fusion::On)
}

/// The tensors' elements, computed node by node in f64 with no compiler involved. No tensor or state changes.
pub fn reference(tensors: &[&Tensor]) -> Result<Vec<Vec<f64>>> {
    let trace = Trace::of(tensors)?;
    let inputs = trace.inputs().map(|(node, role)| Tensor { node: Ok(node.clone()), role }.to_f64());
    tilewright_graph::reference::evaluate(&trace.graph()?, &mut inputs.collect::<Result<Vec<_>>>()?)
}
