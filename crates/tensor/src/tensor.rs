use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tilewright_graph::{Buffer, DType, Error, HostBytes, Op, Result, Role, Type, ensure};

use crate::composite::Template;
use crate::packed::Packed;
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
    /// What computes it, or did.
    pub recipe: Option<Recipe>,
    pub source: Mutex<Source>,
    /// Whether the source is pending, for threads that share it to see without its lock.
    is_pending: AtomicBool,
    /// How often `auto` has read it, as far as that matters.
    pub reads: AtomicU8,
    pub derived: crate::derived::Derived,
    /// For a quantised weight, what its recipe decodes.
    pub packed: Option<Box<Packed>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Recipe {
    Op(Op),
    Composite(Arc<Template>),
}

pub(crate) enum Source {
    /// The operands of its recipe.
    Pending(SmallVec<(Arc<Node>, Role), 3>),
    /// Stands for an input of a [`crate::Program`] or of a compiled function.
    Placeholder,
    /// Not yet used on any device.
    Host(Arc<dyn HostBytes>),
    /// One copy for each device that has used it.
    Placed(SmallVec<(Device, Buffer), 1>),
}

impl Source {
    pub fn pending(operands: &[&Tensor]) -> Result<Source> {
        let mut nodes = SmallVec::new();
        for operand in operands {
            nodes.push((operand.node()?.clone(), operand.role));
        }
        Ok(Source::Pending(nodes))
    }

    pub fn placed(device: &Device, buffer: Buffer) -> Source {
        Source::Placed(SmallVec::from([(device.clone(), buffer)]))
    }
}

impl Node {
    pub fn new(ty: Type, recipe: Option<Recipe>, source: Source) -> Node {
        let is_pending = AtomicBool::new(matches!(source, Source::Pending(_)));
        Node {
            ty,
            recipe,
            source: Mutex::new(source),
            is_pending,
            reads: AtomicU8::new(0),
            packed: None,
            derived: Default::default(),
        }
    }

    #[inline]
    pub fn is_pending(&self) -> bool {
        self.is_pending.load(Ordering::Acquire)
    }

    /// The most nodes that it becomes in a graph.
    pub fn graph_nodes(&self) -> usize {
        if let Some(Recipe::Composite(template)) = &self.recipe { template.nodes() } else { 1 }
    }

    /// The device that last received it.
    pub fn home(&self) -> Option<Device> {
        let Source::Placed(copies) = &*self.source.lock() else { return None };
        copies.last().map(|(device, _)| device.clone())
    }

    /// Gives it its value, and lets go of its operands once it is unlocked.
    pub fn settle(&self, device: &Device, buffer: Buffer) {
        let mut source = self.source.lock();
        let operands = std::mem::replace(&mut *source, Source::placed(device, buffer));
        self.is_pending.store(false, Ordering::Release);
        drop((source, operands));
    }
}

/// Frees a long chain of operations with a loop, where recursion would overflow the stack.
impl Drop for Node {
    fn drop(&mut self) {
        let Source::Pending(orphans) = self.source.get_mut() else { return };
        while let Some((node, _)) = orphans.pop() {
            if let Some(mut node) = Arc::into_inner(node)
                && let Source::Pending(operands) = node.source.get_mut()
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
            let ty = Type::new(T::DTYPE, shape.into())?;
            ensure!(values.len() == ty.count(), "{ty} has {} elements, not {}", ty.count(), values.len());
            Ok(Tensor::leaf(ty, Source::Host(Arc::new(values))))
        })
    }

    /// A meta tensor: it has a type and a shape, and owns no memory. It stands for an input of a [`crate::Program`], or
    /// for any tensor in [`Device::warm_up`].
    #[doc(alias = "meta")]
    #[track_caller]
    pub fn placeholder(dtype: DType, shape: impl Into<Vec<usize>>) -> Tensor {
        Tensor::attempt(|| Ok(Tensor::leaf(Type::new(dtype, shape.into())?, Source::Placeholder)))
    }

    /// Marks it as a model's weight: it is computed once, on its own, and devices may repack it for matmuls.
    pub fn into_weight(self) -> Tensor {
        if self.role == Role::State || self.packed().is_some() { self } else { Tensor { role: Role::Weight, ..self } }
    }

    /// The size of each axis; none if it holds an error.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.node.as_ref().map_or(&[], |node| node.ty.shape())
    }

    /// The element type; f32 if it holds an error.
    #[inline]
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

    #[inline]
    pub(crate) fn is_pending(&self) -> bool {
        self.node.as_ref().is_ok_and(|node| node.is_pending())
    }

    pub(crate) fn leaf(ty: Type, source: Source) -> Tensor {
        Tensor { node: Ok(Arc::new(Node::new(ty, None, source))), role: Role::Data }
    }

    pub(crate) fn computed(ty: Type, recipe: Recipe, source: Source) -> Tensor {
        Tensor { node: Ok(Arc::new(Node::new(ty, Some(recipe), source))), role: Role::Data }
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
            let mut types = SmallVec::<&Type, 4>::new();
            operands.iter().try_for_each(|operand| operand.node().map(|node| types.push(&node.ty)))?;
            Ok(Tensor::computed(op.infer(&types)?, Recipe::Op(op), Source::pending(operands)?))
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
