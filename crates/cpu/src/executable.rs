use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tilewright_graph::{ALIGNMENT, Buffer, Engine, Executable, Place, Plan, Replay, Result, Timed, Work};

use crate::Context;
use crate::buffer::{Data, Plain};
use crate::kernels::{self, Io, Kernel};
use crate::memory::{Block, Region};
use crate::pool::Pool;

/// A plan with a kernel for each step.
pub struct Compiled {
    context: Arc<Context>,
    plan: Arc<Plan>,
    kernels: Vec<Arc<dyn Kernel>>,
    /// For each phase, its step and its number within the step; and how many tasks it has.
    phases: Vec<(usize, usize)>,
    tasks: Vec<usize>,
    scratch_bytes: usize,
}

/// A plan's memory.
struct Frame {
    steps: Vec<Io>,
    feeds: Vec<Region>,
    outputs: Vec<Arc<Plain>>,
    /// The owners of the other regions.
    _held: Vec<Arc<Plain>>,
}

impl Compiled {
    pub fn new(context: Arc<Context>, plan: Arc<Plan>) -> Result<Compiled> {
        // Equal work, as in the layers of a model, shares one kernel.
        let (mut kernels, mut known) = (Vec::<Arc<dyn Kernel>>::with_capacity(plan.steps.len()), FxHashMap::default());
        for step in &plan.steps {
            let roles = smallvec::SmallVec::<_, 8>::from_iter(step.inputs.iter().map(|&value| plan.values[value].role));
            let kernel = match known.entry((&step.work, roles)) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert(kernels::choose(&plan, step, context.isa, context.threads)?.into())
                }
            };
            kernels.push(Arc::clone(kernel));
        }
        let (mut phases, mut tasks) = (Vec::new(), Vec::new());
        for (step, kernel) in kernels.iter().enumerate() {
            for (phase, count) in kernel.phases().into_iter().enumerate().filter(|&(_, count)| count > 0) {
                phases.push((step, phase));
                tasks.push(count);
            }
        }
        let scratch_bytes = kernels.iter().map(|kernel| kernel.scratch_words() * 4).max().unwrap_or(0);
        Ok(Compiled { context, plan, kernels, phases, tasks, scratch_bytes })
    }

    fn frame(
        &self,
        inputs: &[Option<Buffer>],
        into: &[Buffer],
        arena: fn(usize) -> Result<Block>,
        pool: &mut Pool,
    ) -> Result<Frame> {
        let plan = &self.plan;
        let mut held = Vec::with_capacity(2 * inputs.len() + 1);
        let mut hold = |plain: Arc<Plain>| {
            held.push(plain);
            held[held.len() - 1].region()
        };
        let own = |bytes| Block::reused(bytes).map(|block| Arc::new(Plain::Owned(block)));

        let (shared_at, shared_bytes) =
            (plan.arena_bytes.next_multiple_of(ALIGNMENT), self.kernels.iter().map(|k| k.shared_bytes()).max());
        let arena = hold(Arc::new(Plain::Owned(arena(shared_at + shared_bytes.unwrap_or(0))?)));
        let given = into.iter().map(|buffer| Data::of(buffer)?.overwrite(pool));
        let outputs = given.chain(plan.outputs.iter().skip(into.len()).map(|ty| own(ty.bytes())));
        let outputs: Vec<_> = outputs.collect::<Result<_>>()?;
        let mut fed = vec![Region::EMPTY; inputs.len()];
        let mut feeds = Vec::new();
        for index in (0..inputs.len()).filter(|&index| inputs[index].is_none()) {
            fed[index] = hold(own(plan.inputs[index].bytes())?);
            feeds.push(fed[index]);
        }
        let data = |value: usize| match plan.values[value].place {
            Place::Input(index) => inputs[index].as_ref().map(Data::of),
            _ => None,
        };

        // Plain forms are taken first, so that packing does not free one that this plan needs.
        let mut steps = Vec::with_capacity(plan.steps.len());
        for (step, kernel) in plan.steps.iter().zip(&self.kernels) {
            let mut locate = |value: usize| match (data(value), plan.values[value].place) {
                (Some(data), _) => Ok(hold(data?.plain(Some(pool))?)),
                (None, Place::Input(index)) => Ok(fed[index]),
                (None, Place::Output(index)) => Ok(outputs[index].region()),
                (None, Place::Arena(offset)) => Ok(arena.part(offset, plan.values[value].ty.bytes())),
            };
            let inputs = step.inputs.iter().enumerate();
            let inputs =
                inputs.map(|(i, &value)| if kernel.reads_plain(i) { locate(value) } else { Ok(Region::EMPTY) });
            let shared = arena.part(shared_at, kernel.shared_bytes());
            steps.push(Io {
                inputs: inputs.chain([Ok(shared)]).collect::<Result<_>>()?,
                outputs: step.outputs.iter().map(|&value| locate(value)).collect::<Result<_>>()?,
                weights: Vec::new(),
                shared,
            });
        }
        for ((step, kernel), io) in plan.steps.iter().zip(&self.kernels).zip(&mut steps) {
            for (input, packing) in kernel.weights() {
                let data = data(step.inputs[input]).expect("weights are bound inputs")?;
                io.weights.push(hold(data.packed(packing, self.context.isa, pool)?));
            }
        }
        Ok(Frame { steps, feeds, outputs, _held: held })
    }

    fn execute(&self, frame: &Frame, pool: &mut Pool) -> Result<()> {
        self.execute_phases(0..self.phases.len(), frame, pool)
    }

    fn execute_phases(&self, phases: Range<usize>, frame: &Frame, pool: &mut Pool) -> Result<()> {
        pool.run(&self.tasks[phases.clone()], self.scratch_bytes, &|phase, task, scratch| {
            let (step, phase) = self.phases[phases.start + phase];
            self.kernels[step].run(phase, task, &frame.steps[step], scratch);
        })
    }

    /// Each phase's median time, over whole runs.
    fn time_phases(&self, frame: &Frame, pool: &mut Pool) -> Result<Vec<Timed>> {
        const RUNS: usize = 7;
        let mut times = vec![[Duration::ZERO; RUNS]; self.phases.len()];
        for run in 0..RUNS {
            for (phase, times) in times.iter_mut().enumerate() {
                let start = Instant::now();
                self.execute_phases(phase..phase + 1, frame, pool)?;
                times[run] = start.elapsed();
            }
        }
        let each = self.phases.iter().zip(&self.tasks).zip(times).map(|((&(step, phase), tasks), mut times)| Timed {
            step: self.plan.steps[step].work.to_string(),
            kernel: format!("phase {phase}, {tasks} tasks"),
            time: *times.select_nth_unstable(RUNS / 2).1,
        });
        Ok(each.collect())
    }
}

impl Executable for Compiled {
    fn engines(&self) -> Vec<Engine> {
        self.plan.steps.iter().filter(|step| matches!(step.work, Work::Matmul(_))).map(|_| Engine::Simd).collect()
    }

    fn run(&self, inputs: &[Buffer], into: &[Buffer]) -> Result<Vec<Buffer>> {
        let pool = &mut *self.context.pool.lock();
        let frame = self.frame(&inputs.iter().cloned().map(Some).collect::<Vec<_>>(), into, Block::brief, pool)?;
        self.execute(&frame, pool)?;
        let new = frame.outputs.into_iter().skip(into.len()).map(|plain| Arc::new(Data::new(plain)) as Buffer);
        Ok(into.iter().cloned().chain(new).collect())
    }

    fn profile(&self, inputs: &[Buffer]) -> Result<Vec<Timed>> {
        let pool = &mut *self.context.pool.lock();
        self.time_phases(&self.frame(&Vec::from_iter(inputs.iter().cloned().map(Some)), &[], Block::brief, pool)?, pool)
    }

    fn bind(self: Arc<Self>, inputs: &[Option<Buffer>]) -> Result<Box<dyn Replay>> {
        let frame = self.frame(inputs, &[], Block::reused, &mut self.context.pool.lock())?;
        Ok(Box::new(Bound { compiled: self, frame }))
    }
}

struct Bound {
    compiled: Arc<Compiled>,
    frame: Frame,
}

impl Replay for Bound {
    fn run(&mut self, feeds: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        for (region, bytes) in self.frame.feeds.iter().zip(feeds) {
            // SAFETY: a feed's block belongs to this replay alone, and no run is under way.
            unsafe { region.get_mut(0, bytes.len()) }.copy_from_slice(bytes);
        }
        self.compiled.execute(&self.frame, &mut self.compiled.context.pool.lock())?;
        for (plain, bytes) in self.frame.outputs.iter().zip(outputs) {
            bytes.copy_from_slice(plain.region().get(0, bytes.len()));
        }
        Ok(())
    }

    fn profile(&mut self) -> Result<Vec<Timed>> {
        self.compiled.time_phases(&self.frame, &mut self.compiled.context.pool.lock())
    }
}
