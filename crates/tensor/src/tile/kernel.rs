//! From a kernel's function and a call's arguments to a node of the graph, or straight to a launch.

use std::any::{TypeId, type_name};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use tilewright_graph::{Custom, Error, Executable, Fusion, Op, Result, Type, ensure};
use tilewright_kernel::Recent;
use tilewright_kernel::tile::{Call, Parameters, Program, Window};

use super::arguments::{Value, tensors};
use super::handles::Stored;
use super::key::{Kept, Key};
use super::{Arguments, Function, Output, Partition, Partitions};
use crate::compile::sealed::List;
use crate::tensor::Source;
use crate::trace::Trace;
use crate::{Device, Tensor};

/// The longest axis of an input or output: its coordinates are u32, and its last tile may reach past it.
const MAX_AXIS: usize = (1 << 32) - (1 << 24);

/// The traces of all kernels, whatever the sizes and the device.
static PROGRAMS: LazyLock<Recent<(Kept, Arc<Program>)>> = LazyLock::new(|| Recent::new(1024, usize::MAX));

/// A function that computes one tile of its outputs.
///
/// It takes an [`Output`], or an array of them, and then a parameter for each [`Argument`](super::Argument). It is traced
/// once for each list of element types, numbers of axes, tile shapes and constants, so it must do the same whenever
/// those are the same. What a closure captures belongs to its kernel: another closure is traced anew, and compiled
/// anew only if its code differs.
pub struct Kernel<F> {
    function: F,
    /// Tells apart functions of one type that capture something.
    serial: u64,
}

/// What a device keeps of a call, to launch it again.
pub(crate) struct Launch {
    key: Kept,
    executable: Arc<dyn Executable>,
    results: Vec<Type>,
}

impl<F: 'static> Kernel<F> {
    /// A kernel. For a function that captures nothing this costs nothing, so it need not be kept.
    pub fn new(function: F) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        Kernel { function, serial: if size_of::<F>() == 0 { 0 } else { SERIALS.fetch_add(1, Ordering::Relaxed) } }
    }

    /// The kernel's outputs, as lazy tensors like any others. Inputs are read where they lie, whatever their strides.
    #[track_caller]
    pub fn call<P: Partitions, A: Arguments>(&self, outputs: P, arguments: A) -> P::Results
    where
        F: Function<P::Outputs, A>,
    {
        let values = arguments.values();
        let values = values.as_ref();
        let custom = self.custom(&outputs, &arguments, values);
        List::from_list(
            results(&custom, outputs.list().len(), &SmallVec::<_, 8>::from_iter(tensors(values))).into_iter(),
        )
    }

    /// Starts the kernel on a device. Reading one of its outputs waits for it.
    ///
    /// Where the inputs have their values, a repeated launch builds no graph.
    #[track_caller]
    pub fn launch<P: Partitions, A: Arguments>(&self, device: &Device, outputs: P, arguments: A) -> Result<P::Results>
    where
        F: Function<P::Outputs, A>,
    {
        let device = device.concrete();
        if tensors(arguments.values().as_ref()).any(Tensor::is_pending) {
            let results = self.call(outputs, arguments);
            return device.start(&Vec::from_iter(results.list()), Fusion::On).map(|_| results);
        }
        let values = arguments.values();
        let values = values.as_ref();
        self.with_launch(device, (&outputs, &arguments, values), |launch| {
            let nodes = tensors(values).filter_map(|tensor| Some((tensor.node().ok()?, tensor.role)));
            let buffers = launch.results.iter().zip(launch.executable.run(&device.buffers(nodes)?, &[])?);
            Ok(List::from_list(buffers.map(|(ty, buffer)| Tensor::leaf(ty.clone(), Source::placed(device, buffer)))))
        })?
    }

    /// Does all that [`Kernel::launch`] does but launch, so the arguments may be [meta tensors](Tensor::to_meta).
    #[track_caller]
    pub fn warm_up<P: Partitions, A: Arguments>(&self, device: &Device, outputs: P, arguments: A) -> Result<()>
    where
        F: Function<P::Outputs, A>,
    {
        if tensors(arguments.values().as_ref()).any(Tensor::is_pending) {
            return device.warm_up(&Vec::from_iter(self.call(outputs, arguments).list()));
        }
        self.with_launch(device, (&outputs, &arguments, arguments.values().as_ref()), |_| ())
    }

    /// The hash of a launch's key, which benchmarks time.
    #[doc(hidden)]
    pub fn key_hash(&self, outputs: &impl Partitions, arguments: &impl Arguments) -> Result<u64> {
        self.key(outputs.list(), arguments.values().as_ref(), true).hash()
    }

    #[track_caller]
    fn with_launch<P: Partitions, A: Arguments, R>(
        &self,
        device: &Device,
        (outputs, arguments, values): (&P, &A, &[Value]),
        mut take: impl FnMut(&Launch) -> R,
    ) -> Result<R>
    where
        F: Function<P::Outputs, A>,
    {
        let key = self.key(outputs.list(), values, true);
        let (hash, plans) = (key.hash()?, device.plans());
        if let Some(result) = plans.launches.find(hash, |launch| key.is(&launch.key).then(|| take(launch))) {
            plans.hit();
            return Ok(result);
        }
        let feeds: Vec<_> = tensors(values).map(Tensor::to_meta).collect();
        let (custom, feeds) = (self.custom(outputs, arguments, values), Vec::from_iter(&feeds));
        let results = results(&custom, outputs.list().len(), &feeds);
        let executable = device.executable(&Trace::new(&feeds, &Vec::from_iter(&results))?, Fusion::On)?;
        let launch = Launch { key: key.keep(), executable, results: custom?.routine().results().into() };
        let result = take(&launch);
        plans.launches.insert(hash, launch, 0);
        Ok(result)
    }

    fn key<'a>(&self, outputs: &'a [Partition], values: &'a [Value], is_sized: bool) -> Key<'a> {
        Key { function: (TypeId::of::<F>(), self.serial), outputs, values, is_sized }
    }

    fn custom<P: Partitions, A: Arguments>(&self, outputs: &P, arguments: &A, values: &[Value]) -> Result<Custom>
    where
        F: Function<P::Outputs, A>,
    {
        let key = self.key(outputs.list(), values, false);
        let hash = key.hash()?;
        let types = outputs.list().iter().map(Partition::types).collect::<Result<Vec<_>>>()?;
        let (wholes, tiles): (Vec<_>, Vec<_>) = types.into_iter().unzip();
        for shape in tensors(values).map(Tensor::shape).chain(wholes.iter().map(Type::shape)) {
            let fits = shape.len() <= Window::MAX_RANK && shape.iter().all(|&size| size <= MAX_AXIS);
            ensure!(
                fits,
                "a kernel's tensors have at most {} axes of at most {MAX_AXIS}, not {shape:?}",
                Window::MAX_RANK
            );
        }
        let program = match PROGRAMS.find(hash, |(known, program)| key.is(known).then(|| program.clone())) {
            Some(program) => program,
            None => {
                let stored: Vec<Stored> = tiles.iter().map(|_| Stored::default()).collect();
                let handles =
                    P::outputs(|index| Output { index, tile: tiles[index].clone(), stored: stored[index].clone() });
                let mut parameters = Parameters { outputs: tiles, ..Parameters::default() };
                self.function.trace(handles, arguments, &mut parameters);
                let program = Arc::new(finish(identifier(type_name::<F>()), parameters, &stored)?);
                PROGRAMS.insert(hash, (key.keep(), program.clone()), 0);
                program
            }
        };
        let scalars =
            values.iter().filter_map(|value| if let Value::Scalar(_, word) = value { Some(*word) } else { None });
        Call::new(program, wholes, scalars.collect()).map(Custom::new)
    }
}

#[track_caller]
fn results(custom: &Result<Custom>, count: usize, inputs: &[&Tensor]) -> SmallVec<Tensor, 4> {
    let mut results = SmallVec::new();
    for which in 0..count {
        results.push(Tensor::attempt(|| Ok(Tensor::apply(Op::Custom(custom.clone()?, which), inputs))));
    }
    results
}

/// The program of a function that has run. A fault that no one operation shows is blamed on the last store.
fn finish(name: &'static str, parameters: Parameters, stored: &[Stored]) -> Result<Program> {
    tracing::debug!(kernel = name, "tracing: it has not met these types, numbers of axes, tiles and constants");
    let missing = |index| Error::Invalid(format!("the kernel stores nothing to output {index}"));
    let stored = stored.iter().enumerate().map(|(index, stored)| stored.take().ok_or_else(|| missing(index)));
    let (tiles, lines): (Vec<_>, Vec<_>) = stored.collect::<Result<Vec<_>>>()?.into_iter().unzip();
    let graph = Trace::of(&Vec::from_iter(&tiles))?.graph()?;
    Program::new(name, parameters, &graph).map_err(|error| Error::At(lines[lines.len() - 1], Box::new(error)))
}

/// A function's name as profilers will show it.
fn identifier(path: &str) -> &'static str {
    static NAMES: LazyLock<Mutex<FxHashSet<&'static str>>> = LazyLock::new(Mutex::default);
    let is_plain =
        |part: &&str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let own = path.split('<').next().unwrap_or_default().rsplit("::").find(is_plain).unwrap_or("kernel");
    let (name, mut names) = (format!("tile_{own}"), NAMES.lock());
    let name = names.get(&*name).copied().unwrap_or_else(|| name.leak());
    names.insert(name);
    name
}
