//! Functions of tensors that are traced once and replayed after.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tilewright_graph::{Buffer, Executable, Fusion, Result, Role, Type, ensure};

use crate::eval::Buffers;
use crate::select::{Placement, Usage};
use crate::tensor::{Node, Source};
use crate::trace::Trace;
use crate::{Device, Tensor};

/// The most traces that a function keeps.
const MAX_VARIANTS: usize = 256;

/// What a compiled function takes or gives: a [`Tensor`], or an array or `Vec` of them.
pub trait Tensors: sealed::List {}

pub(crate) mod sealed {
    use crate::Tensor;

    pub trait List: Sized {
        fn list(&self) -> &[Tensor];
        /// From as many tensors as a value of the type has listed.
        fn from_list(tensors: impl Iterator<Item = Tensor>) -> Self;
    }

    impl List for Tensor {
        fn list(&self) -> &[Tensor] {
            std::slice::from_ref(self)
        }

        fn from_list(mut tensors: impl Iterator<Item = Tensor>) -> Tensor {
            tensors.next().expect("there are as many as were listed")
        }
    }

    impl<const N: usize> List for [Tensor; N] {
        fn list(&self) -> &[Tensor] {
            self
        }

        fn from_list(mut tensors: impl Iterator<Item = Tensor>) -> Self {
            std::array::from_fn(|_| Tensor::from_list(&mut tensors))
        }
    }

    impl List for Vec<Tensor> {
        fn list(&self) -> &[Tensor] {
            self
        }

        fn from_list(tensors: impl Iterator<Item = Tensor>) -> Self {
            tensors.collect()
        }
    }
}

impl<T: sealed::List> Tensors for T {}

/// Makes a function that is traced once for each list of argument types and device, and replayed after.
///
/// While it is traced its arguments have shapes but no values. The Rust numbers and tensors that it captures are fixed
/// then, so what changes between calls must be an argument or [`Device::state`]. A captured tensor that has no value yet
/// is computed in every call, unless it is a weight.
///
/// ```
/// use tilewright_tensor::{Tensor, compile};
///
/// let weight = Tensor::from([[1f32, 1.0], [0.0, 2.0]]).into_weight();
/// let layer = compile(move |[x, bias]: &[Tensor; 2]| (x.linear(&weight) + bias).relu());
/// let once = layer.call(&[Tensor::from([1f32, 2.0]), Tensor::scalar(1f32)])?;
/// let twice = layer.call(&[once.clone(), Tensor::scalar(-10f32)])?;
/// assert_eq!((once.to_vec::<f32>()?, twice.to_vec::<f32>()?), (vec![4.0, 5.0], vec![0.0, 0.0]));
/// # Ok::<(), tilewright_tensor::Error>(())
/// ```
pub fn compile<'a, I: Tensors, O: Tensors>(function: impl Fn(&I) -> O + Send + Sync + 'a) -> Compiled<'a, I, O> {
    Compiled { function: Box::new(function), variants: Mutex::default(), tracing: Mutex::default() }
}

/// A function from [`compile`]. Threads can share one.
pub struct Compiled<'a, I, O> {
    function: Box<dyn Fn(&I) -> O + Send + Sync + 'a>,
    /// The latest used comes last.
    variants: Mutex<Vec<Arc<Variant>>>,
    /// Held while a variant is made, so that it is made once and calls of the others go on.
    tracing: Mutex<()>,
}

/// The function for one list of argument types, on one device.
struct Variant {
    device: Device,
    /// The device that was asked for, which may be `auto`.
    asked: Device,
    arguments: Vec<(Type, Role)>,
    executable: Arc<dyn Executable>,
    /// The plan's inputs after the arguments, until the first call brings them to the device.
    waiting: Mutex<Vec<(Arc<Node>, Role)>>,
    captured: OnceLock<Buffers>,
    results: Vec<Type>,
}

impl<I: Tensors, O: Tensors> Compiled<'_, I, O> {
    /// Starts the function and gives new tensors with its results; reading one waits for it.
    ///
    /// It runs on the device that last received one of the arguments. If none has, it runs where it last ran, or else
    /// where the tensors that it captures are, or else on the CPU. Called while another function is traced, it becomes
    /// part of that one.
    pub fn call(&self, arguments: &I) -> Result<O> {
        self.run(None, arguments)
    }

    /// The same, on this device.
    pub fn call_on(&self, device: &Device, arguments: &I) -> Result<O> {
        self.run(Some(device.clone()), arguments)
    }

    /// Traces and compiles it for these arguments on this device, so that the first call does neither. They may be
    /// [meta tensors](Tensor::to_meta). Nothing is launched or uploaded.
    pub fn warm_up(&self, device: &Device, arguments: &I) -> Result<()> {
        let list = Vec::from_iter(arguments.list());
        self.variant(Some(device.clone()), &list)?.device.warm_up(&list)
    }

    fn run(&self, device: Option<Device>, arguments: &I) -> Result<O> {
        let list: SmallVec<&Tensor, 8> = arguments.list().iter().collect();
        let behind = Trace::of(&list)?;
        if behind.inputs().any(|(node, _)| matches!(*node.source.lock(), Source::Placeholder)) {
            return Ok((self.function)(arguments));
        }
        let variant = self.variant(device.or_else(|| behind.home()), &list)?;
        let Variant { device, executable, results, .. } = &*variant;
        if list.iter().any(|argument| argument.is_pending()) {
            device.start(&list, Fusion::On)?;
        }
        let mut inputs = Buffers::new();
        for argument in &list {
            inputs.push(device.buffer(argument.node()?, argument.role)?);
        }
        inputs.extend(variant.captured()?.iter().cloned());
        for (index, _) in list.iter().enumerate().filter(|(_, argument)| argument.role == Role::State) {
            let uses = inputs.iter().filter(|&other| Buffer::ptr_eq(other, &inputs[index])).count();
            ensure!(uses == 1, "argument {index} is state, which a compiled function cannot also get in another way");
        }
        let outputs = results.iter().zip(executable.run(&inputs, &[])?);
        Ok(O::from_list(outputs.map(|(ty, buffer)| Tensor::leaf(ty.clone(), Source::placed(device, buffer)))))
    }

    fn variant(&self, device: Option<Device>, arguments: &[&Tensor]) -> Result<Arc<Variant>> {
        let find = || {
            let mut variants = self.variants.lock();
            let at = variants.iter().rposition(|variant| variant.serves(device.as_ref(), arguments))?;
            variants[at..].rotate_left(1);
            variants.last().cloned()
        };
        if let Some(variant) = find() {
            return Ok(variant);
        }
        let _alone = self.tracing.lock();
        if let Some(variant) = find() {
            return Ok(variant);
        }
        let variant = Arc::new(self.trace(device, arguments)?);
        let mut variants = self.variants.lock();
        if variants.len() == MAX_VARIANTS {
            variants.remove(0);
        }
        variants.push(variant.clone());
        Ok(variant)
    }

    fn trace(&self, device: Option<Device>, given: &[&Tensor]) -> Result<Variant> {
        let arguments = given.iter().map(|argument| Ok((argument.node()?.ty.clone(), argument.role)));
        let arguments: Vec<_> = arguments.collect::<Result<_>>()?;
        let stand_in =
            |(ty, role): &(Type, Role)| Tensor { role: *role, ..Tensor::leaf(ty.clone(), Source::Placeholder) };
        let feeds = I::from_list(arguments.iter().map(stand_in));
        let outputs = (self.function)(&feeds);
        let trace = Trace::new(&Vec::from_iter(feeds.list()), &Vec::from_iter(outputs.list()))?;
        let asked = device.or_else(|| trace.home()).map_or_else(Device::cpu, Ok)?;
        let home = |node: &Arc<Node>| {
            let index = feeds.list().iter().position(|feed| feed.node().is_ok_and(|feed| Arc::ptr_eq(feed, node)))?;
            given[index].device()
        };
        let Placement { device, executable, .. } = asked.place(&trace, Fusion::On, Usage::Replayed(&home))?;
        let device = device.into_owned();
        device.warm_up_weights(&trace)?;
        Ok(Variant {
            waiting: Mutex::new(
                trace.inputs().skip(arguments.len()).map(|(node, role)| (node.clone(), role)).collect(),
            ),
            captured: OnceLock::new(),
            executable,
            results: outputs.list().iter().map(|output| Ok(output.node()?.ty.clone())).collect::<Result<_>>()?,
            arguments,
            device,
            asked,
        })
    }
}

impl Variant {
    fn captured(&self) -> Result<&Buffers> {
        if let Some(captured) = self.captured.get() {
            return Ok(captured);
        }
        // A thread that comes second finds no nodes, and the first one's buffers.
        let mut waiting = self.waiting.lock();
        let buffers = self.device.buffers(waiting.iter().map(|(node, role)| (node, *role)))?;
        *waiting = Vec::new();
        Ok(self.captured.get_or_init(|| buffers))
    }

    fn serves(&self, device: Option<&Device>, arguments: &[&Tensor]) -> bool {
        let fits = |((ty, role), argument): (&(Type, Role), &&Tensor)| {
            (ty.dtype(), ty.shape(), *role) == (argument.dtype(), argument.shape(), argument.role)
        };
        device.is_none_or(|device| *device == self.device || *device == self.asked)
            && self.arguments.len() == arguments.len()
            && self.arguments.iter().zip(arguments).all(fits)
    }
}
