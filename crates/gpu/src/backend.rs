use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustc_hash::FxHashMap;
use tilewright_graph::{
    Backend, Buffer, Counters, Engine, Error, Executable, HostBytes, Lent, Limits, Place, Plan, Replay, Result, Timed,
};
use tilewright_kernel::{Binding, DiskCache, Driver, Kernel, KernelCache, Launch, Residence};

use crate::arena::Arena;
use crate::kernels::{Recipe, Slot};
use crate::replay::{self, Recorded};
use crate::schedule;

/// Uploads go in pieces of this size, so that a mapped file's pages can be let go as they are copied.
const UPLOAD_BYTES: usize = 32 << 20;
/// The driver's compiler recurses, so it gets the stack of a main thread.
const COMPILER_STACK: usize = 8 << 20;

/// A device behind a driver.
pub struct Gpu<D: Driver>(Arc<Context<D>>);

pub(crate) struct Context<D: Driver> {
    pub driver: D,
    pub kernels: KernelCache<D>,
}

impl<D: Driver> Gpu<D> {
    /// Runs plans on this driver, and keeps kernels in memory only.
    pub fn new(driver: D) -> Self {
        Gpu::with_cache(driver, None)
    }

    /// The same, and keeps them on disk too.
    pub fn with_cache(driver: D, disk: Option<DiskCache>) -> Self {
        Gpu(Arc::new(Context { driver, kernels: KernelCache::new(disk) }))
    }
}

impl<D: Driver> Context<D> {
    pub fn allocate(&self, bytes: usize, residence: Residence) -> Result<Binding<D>> {
        Ok(Binding { memory: Arc::new(self.driver.allocate(bytes, residence)?), offset: 0, bytes })
    }

    /// Loads or compiles on all cores; the driver's compiler uses one for each kernel.
    fn compile(&self, kernels: &[Arc<Kernel>]) -> Result<FxHashMap<*const Kernel, Arc<D::Module>>> {
        let (mut modules, mut missing) = (FxHashMap::default(), Vec::new());
        for kernel in kernels {
            match self.kernels.in_memory(kernel) {
                Some(module) => _ = modules.insert(Arc::as_ptr(kernel), module),
                None => missing.push((kernel, OnceLock::new())),
            }
        }
        // The longest start first, so that none is left to run alone at the end.
        missing.sort_by_key(|(kernel, _)| std::cmp::Reverse(kernel.types.len()));
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some((kernel, module)) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                module.get_or_init(|| self.kernels.get(&self.driver, kernel));
            }
        };
        std::thread::scope(|scope| {
            let cores = || std::thread::available_parallelism().map_or(1, usize::from);
            for _ in 1..if missing.len() > 1 { cores().min(missing.len()) } else { 1 } {
                // Without another thread, this one does its share.
                _ = std::thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, work);
            }
            work();
        });
        for (kernel, module) in missing {
            modules.insert(Arc::as_ptr(kernel), module.into_inner().expect("every kernel was taken")?);
        }
        Ok(modules)
    }
}

pub(crate) fn binding<D: Driver>(buffer: &Buffer) -> Result<&Binding<D>> {
    buffer.downcast_ref().ok_or_else(|| Error::Invalid("a buffer belongs to another device".into()))
}

impl<D: Driver> Backend for Gpu<D> {
    fn upload(&self, host: Arc<dyn HostBytes>) -> Result<Buffer> {
        let buffer = self.0.allocate(host.bytes().len(), Residence::Device)?;
        for (piece, offset) in host.bytes().chunks(UPLOAD_BYTES).zip((0..).step_by(UPLOAD_BYTES)) {
            self.0.driver.write(&buffer.memory, offset, piece)?;
            host.release(offset..offset + piece.len());
        }
        Ok(Arc::new(buffer))
    }

    fn zeros(&self, bytes: usize) -> Result<Buffer> {
        let buffer = self.0.allocate(bytes, Residence::Device)?;
        self.0.driver.clear(&buffer.memory)?;
        Ok(Arc::new(buffer))
    }

    fn read(&self, buffer: &Buffer, into: &mut [u8]) -> Result<()> {
        self.0.driver.read(&binding::<D>(buffer)?.memory, into)
    }

    fn borrow(&self, memory: Lent) -> Result<Buffer> {
        let bytes = memory.bytes();
        Ok(Arc::new(Binding::<D> { memory: Arc::new(self.0.driver.borrow(memory)?), offset: 0, bytes }))
    }

    fn lend(&self, buffer: &Buffer) -> Result<Lent> {
        self.0.driver.lend(binding(buffer)?)
    }

    fn free_memory(&self) -> Option<usize> {
        self.0.driver.free_memory()
    }

    fn limits(&self) -> Limits {
        self.0.driver.capabilities().limits
    }

    fn wait(&self) -> Result<()> {
        self.0.driver.wait()
    }

    fn load(&self, plan: Arc<Plan>) -> Result<Arc<dyn Executable>> {
        let recipes = schedule::recipes(&plan, self.0.driver.capabilities())?;
        let modules = self.0.compile(&schedule::distinct(&recipes))?;
        let calls: Vec<_> = (recipes.iter().enumerate())
            .flat_map(|(step, recipes)| recipes.iter().map(move |recipe| (step, recipe)))
            .map(|(step, recipe)| (step, recipe.clone(), modules[&Arc::as_ptr(&recipe.kernel)].clone()))
            .collect();
        let arena = Arena::new(&plan, calls.iter().map(|(_, recipe, _)| recipe), self.limits());
        Ok(Arc::new(Compiled { context: self.0.clone(), plan, calls, arena }))
    }

    fn is_cached(&self, plan: &Plan) -> Result<bool> {
        let kernels = schedule::kernels_of(plan, self.0.driver.capabilities())?;
        Ok(kernels.iter().all(|kernel| self.0.kernels.contains(&self.0.driver, kernel)))
    }

    fn counters(&self) -> Counters {
        self.0.kernels.counters()
    }
}

/// The launches of one run, and its outputs.
type Run<D> = (Vec<Launch<D>>, Vec<Binding<D>>);

/// A plan with its kernels.
pub(crate) struct Compiled<D: Driver> {
    pub context: Arc<Context<D>>,
    pub plan: Arc<Plan>,
    /// Each launch's step, recipe and module.
    calls: Vec<(usize, Recipe, Arc<D::Module>)>,
    arena: Arena,
}

impl<D: Driver> Compiled<D> {
    /// The plan's launches over these buffers and a new arena.
    pub fn launches(&self, inputs: &[Binding<D>], outputs: &[Binding<D>]) -> Result<Vec<Launch<D>>> {
        let plan = &self.plan;
        let arena = self.arena.allocate(&self.context)?;
        let locate = |value: usize| match plan.values[value].place {
            Place::Input(index) => inputs[index].clone(),
            Place::Output(index) => outputs[index].clone(),
            Place::Arena(offset) => arena(offset, plan.values[value].ty.bytes()),
        };
        let can_overlap = self.context.driver.capabilities().overlap;
        let launches = self.calls.iter().enumerate().map(|(index, (step, recipe, module))| {
            let buffers = recipe.slots.iter().map(|slot| match *slot {
                Slot::Input(index) => locate(plan.steps[*step].inputs[index]),
                Slot::Output(index) => locate(plan.steps[*step].outputs[index]),
                Slot::Scratch(region) => arena(self.arena.scratch + region.offset, region.bytes),
            });
            Launch {
                module: module.clone(),
                blocks: recipe.blocks,
                buffers: buffers.collect(),
                arguments: recipe.arguments.clone(),
                // The first launch waits for everything before it, which settles the plan's inputs.
                overlap: can_overlap && index > 0,
            }
        });
        Ok(launches.collect())
    }

    /// What each of the plan's launches adds to the time of those before it; or in a long plan, its time on its own.
    pub fn time_each(&self, launches: &[Launch<D>]) -> Result<Vec<Timed>> {
        /// The most that a run for each launch may take.
        const LONG: Duration = Duration::from_millis(500);
        const REPEATS: u32 = 4;
        let (driver, mut before) = (&self.context.driver, Duration::ZERO);
        let is_long = !launches.is_empty() && driver.time(launches.to_vec(), 1)? * launches.len() as u32 > LONG;
        let each = self.calls.iter().enumerate().map(|(index, (step, Recipe { kernel, blocks, .. }, _))| {
            let time = match is_long {
                true => driver.time(vec![launches[index].clone()], REPEATS as usize)? / REPEATS,
                false => driver.time(launches[..=index].to_vec(), 1)?.saturating_sub(before),
            };
            before += time;
            let kernel = format!("{}, {blocks} blocks of {}", kernel.name, kernel.threads);
            Ok(Timed { step: self.plan.steps[*step].work.to_string(), kernel, time })
        });
        each.collect()
    }

    /// A run whose outputs are those given, then new ones.
    fn prepare(&self, inputs: &[Buffer], into: &[Buffer]) -> Result<Run<D>> {
        let bindings =
            |buffers: &[Buffer]| buffers.iter().map(|buffer| binding(buffer).cloned()).collect::<Result<Vec<_>>>();
        let mut outputs = bindings(into)?;
        for ty in self.plan.outputs.iter().skip(into.len()) {
            outputs.push(self.context.allocate(ty.bytes(), Residence::Device)?);
        }
        Ok((self.launches(&bindings(inputs)?, &outputs)?, outputs))
    }
}

impl<D: Driver> Executable for Compiled<D> {
    fn run(&self, inputs: &[Buffer], into: &[Buffer]) -> Result<Vec<Buffer>> {
        let (launches, outputs) = self.prepare(inputs, into)?;
        self.context.driver.launch(&launches)?;
        Ok(outputs.into_iter().map(|output| Arc::new(output) as Buffer).collect())
    }

    fn time(&self, inputs: &[Buffer], times: usize) -> Result<Duration> {
        Ok(self.context.driver.time(self.prepare(inputs, &[])?.0, times)?.div_f64(times.max(1) as f64))
    }

    fn profile(&self, inputs: &[Buffer]) -> Result<Vec<Timed>> {
        self.time_each(&self.prepare(inputs, &[])?.0)
    }

    fn engines(&self) -> Vec<Engine> {
        let steps = self.calls.chunk_by(|a, b| a.0 == b.0);
        steps.filter_map(|calls| calls.iter().find_map(|(_, recipe, _)| recipe.engine)).collect()
    }

    fn warm_up_binding(&self, feeds: usize) -> Result<()> {
        replay::warm_up(&self.context, &self.plan.inputs[..feeds])
    }

    fn bind(self: Arc<Self>, inputs: &[Option<Buffer>]) -> Result<Box<dyn Replay>> {
        Ok(Box::new(Recorded::new(self, inputs)?))
    }
}
