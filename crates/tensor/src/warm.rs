//! Compiling ahead of the first run, and asking what is compiled.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tilewright_graph::{Fusion, HostBytes, Plan, Result, Role, Type};

use crate::eval::no_value;
use crate::select::Usage;
use crate::tensor::Source;
use crate::trace::Trace;
use crate::{Device, Tensor};

impl Tensor {
    /// A meta tensor like this one: a [placeholder](Tensor::placeholder) with its type and shape, which is a weight,
    /// quantised or state if this one is. It owns no memory.
    pub fn to_meta(&self) -> Tensor {
        Tensor::attempt(|| {
            let ty = self.node()?.ty.clone();
            match self.packed() {
                Some(packed) => packed.to_meta(ty),
                // Unlike a function's argument, a weight is fixed, so other forms of it are made apart from the plan.
                None if self.role == Role::Weight => {
                    Ok(Tensor::leaf(ty.clone(), Source::Host(Arc::new(NoBytes(ty)))).into_weight())
                }
                None => Ok(Tensor { role: self.role, ..Tensor::leaf(ty, Source::Placeholder) }),
            }
        })
    }
}

/// A meta weight's bytes, which cannot be made.
struct NoBytes(Type);

impl HostBytes for NoBytes {
    fn prepare(&self) -> Result<()> {
        Err(no_value(&self.0))
    }

    fn bytes(&self) -> &[u8] {
        &[]
    }
}

impl Device {
    /// Compiles all that [`Device::eval`] would for these tensors, which may be built from meta tensors. Nothing is
    /// launched or uploaded.
    ///
    /// ```
    /// use tilewright_tensor::{Capabilities, DType, Device, Tensor};
    ///
    /// let device = Device::simulator(Capabilities::PORTABLE);
    /// device.warm_up(&[&Tensor::placeholder(DType::F32, [3]).exp()])?;
    /// assert_eq!(device.counters().compiles, 1);
    /// let real = Tensor::from([0f32; 3]).exp();
    /// assert!(device.is_cached(&[&real])?);
    /// assert_eq!(real.to(&device)?.to_vec::<f32>()?, [1.0; 3]);
    /// assert_eq!(device.counters().compiles, 1);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    pub fn warm_up(&self, tensors: &[&Tensor]) -> Result<()> {
        self.warm_up_with(tensors, Fusion::On)
    }

    /// The same, for [`Device::eval_with`].
    pub fn warm_up_with(&self, tensors: &[&Tensor], fusion: Fusion) -> Result<()> {
        let Some(trace) = to_run(tensors)? else { return Ok(()) };
        self.place(&trace, fusion, Usage::Each)?.device.warm_up_weights(&trace)
    }

    /// Whether every kernel that [`Device::eval`] needs for these tensors is in memory or on disk. Nothing is compiled,
    /// and no counter moves. The CPU compiles no kernels, so there it is always true.
    pub fn is_cached(&self, tensors: &[&Tensor]) -> Result<bool> {
        let Some(trace) = to_run(tensors)? else { return Ok(true) };
        for trace in weights(&trace)?.iter().chain([&trace]) {
            if self.plans().find(trace, Fusion::On).is_none()
                && !self.backend().is_cached(&Plan::within(&trace.graph()?, Fusion::On, self.backend().limits())?)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Compiles what computes the trace's weights.
    pub(crate) fn warm_up_weights(&self, trace: &Trace) -> Result<()> {
        weights(trace)?.iter().try_for_each(|weight| self.executable(weight, Fusion::On).map(drop))
    }
}

/// The trace of those tensors that take a plan, if any do.
fn to_run(tensors: &[&Tensor]) -> Result<Option<Trace>> {
    tensors.iter().try_for_each(|tensor| tensor.check())?;
    let takes_plan =
        |tensor: &&Tensor| tensor.is_pending() && tensor.node().is_ok_and(|node| node.original().is_none());
    let stored = tensors.iter().map(|&tensor| tensor.packed().map_or(tensor, |packed| &packed.words));
    let pending: Vec<_> = stored.filter(takes_plan).collect();
    if pending.is_empty() { Ok(None) } else { Trace::of(&pending).map(Some) }
}

/// A trace for each weight behind this one that has no value yet, since each is computed on its own.
fn weights(trace: &Trace) -> Result<Vec<Trace>> {
    let (mut traces, mut seen, mut next) = (Vec::new(), FxHashSet::default(), 0usize);
    while let Some(trace) = next.checked_sub(1).map_or(Some(trace), |index| traces.get(index)) {
        let inputs = trace.inputs().map(|(node, _)| node).filter(|node| seen.insert(Arc::as_ptr(node)));
        for weight in Vec::from_iter(inputs.map(|node| Tensor { node: Ok(node.clone()), role: Role::Data })) {
            traces.extend(to_run(&[&weight])?);
        }
        next += 1;
    }
    Ok(traces)
}
