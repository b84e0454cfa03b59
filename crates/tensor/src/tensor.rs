use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use parking_lot::Mutex;
use tilewright_graph::{Buffer, DType, Error, HostBytes, Op, Result, Role, Type, ensure};

use crate::{Device, Element};

/// An array that is computed when it is needed. Clones are cheap and share their data.
///
/// Operations never fail on the spot: a mistake is kept, with the line that made it, in the result and in all that is
/// built from it, and is returned by evaluation or by [`Tensor::check`].
#[derive(Clone)]
pub struct Tensor {
    pub(crate) node: Result<Arc<Node>, Arc<Error>>,
    pub(crate) role: Role,
}

pub(crate) struct Node {
    pub ty: Type,
    pub source: Mutex<Source>,
}

#[derive(Clone)]
pub(crate) enum Source {
    Pending(Op, Vec<Tensor>),
    /// Stands for a [`crate::Program`]'s input.
    Placeholder,
    /// Not yet used on any device.
    Host(Arc<dyn HostBytes>),
    /// One copy for each device that has used it.
    Placed(Vec<(Device, Buffer)>),
}

/// Frees a long chain of operations with a loop, where recursion would overflow the stack.
impl Drop for Node {
    fn drop(&mut self) {
        let Source::Pending(_, operands) = self.source.get_mut() else { return };
        let mut orphans = std::mem::take(operands);
        while let Some(tensor) = orphans.pop() {
            if let Some(mut node) = tensor.node.ok().and_then(Arc::into_inner)
                && let Source::Pending(_, operands) = node.source.get_mut()
            {
                orphans.append(operands);
            }
        }
    }
}

impl Tensor {
    /// A tensor of these values, in row-major order.
    #[track_caller]
    pub fn from_vec<T: Element>(values: Vec<T>, shape: impl Into<Vec<usize>>) -> Tensor {
        Tensor::attempt(|| {
            let ty = Type::new(T::DTYPE, shape)?;
            ensure!(values.len() == ty.count(), "{ty} has {} elements, not {}", ty.count(), values.len());
            Ok(Tensor::leaf(ty, Source::Host(Arc::new(values))))
        })
    }

    /// An input of a [`crate::Program`]: it has a type and a shape, and gets its values in each run.
    #[track_caller]
    pub fn placeholder(dtype: DType, shape: impl Into<Vec<usize>>) -> Tensor {
        Tensor::attempt(|| Ok(Tensor::leaf(Type::new(dtype, shape)?, Source::Placeholder)))
    }

    /// Marks it as a model's weight: it is computed once, on its own, and devices may repack it for matmuls.
    pub fn into_weight(self) -> Tensor {
        if self.role == Role::State { self } else { Tensor { role: Role::Weight, ..self } }
    }

    /// The size of each axis; none if it holds an error.
    pub fn shape(&self) -> &[usize] {
        self.node.as_ref().map_or(&[], |node| node.ty.shape())
    }

    /// The element type; f32 if it holds an error.
    pub fn dtype(&self) -> DType {
        self.node.as_ref().map_or(DType::F32, |node| node.ty.dtype())
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape().iter().product()
    }

    /// The first mistake made in building it, if any. Nothing is computed.
    pub fn check(&self) -> Result<()> {
        self.node().map(drop)
    }

    pub(crate) fn node(&self) -> Result<&Arc<Node>> {
        self.node.as_ref().map_err(|error| Error::clone(error))
    }

    pub(crate) fn leaf(ty: Type, source: Source) -> Tensor {
        Tensor { node: Ok(Arc::new(Node { ty, source: Mutex::new(source) })), role: Role::Data }
    }

    pub(crate) fn failed(error: Error) -> Tensor {
        Tensor { node: Err(Arc::new(error)), role: Role::Data }
    }

    /// Builds a tensor, and blames a new error on the caller's line.
    #[track_caller]
    pub(crate) fn attempt(build: impl FnOnce() -> Result<Tensor>) -> Tensor {
        match build() {
            Ok(tensor) => tensor,
            Err(error @ Error::Invalid(_)) => Tensor::failed(Error::At(Location::caller(), Box::new(error))),
            Err(earlier) => Tensor::failed(earlier),
        }
    }

    /// This tensor's error if it has one, or else a new one at the caller's line.
    #[track_caller]
    pub(crate) fn refuse(&self, why: String) -> Tensor {
        Tensor::attempt(|| self.check().and(Err(Error::Invalid(why))))
    }

    #[track_caller]
    pub(crate) fn apply(op: Op, operands: &[&Tensor]) -> Tensor {
        Tensor::attempt(|| {
            let types = operands.iter().map(|operand| Ok(&operand.node()?.ty)).collect::<Result<Vec<_>>>()?;
            let ty = op.infer(&types)?;
            Ok(Tensor::leaf(ty, Source::Pending(op, operands.iter().map(|&operand| operand.clone()).collect())))
        })
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.node {
            Ok(node) => write!(f, "Tensor({})", node.ty),
            Err(error) => write!(f, "Tensor(error: {error})"),
        }
    }
}
