//! A user's kernel: each task runs its program on tile after tile.
//!
//! The arithmetic between reads and loops is fused and run by the kernels that tensors have, on one thread, over tiles
//! that stay in its cache. A tile that is one run of memory is read or written where it lies.

use std::ops::Range;

use bytemuck::Pod;
use tilewright_graph::{ALIGNMENT, CustomStep, Fusion, Place, Plan, Result, Strided, View};
use tilewright_kernel::tile::{Call, Loop, Number, Read, Statement, Variable, Window};

use super::{Io, Kernel, by_size, choose, part};
use crate::Isa;
use crate::memory::Region;
use crate::pool::Scratch;

/// The elements of tiles that are worth handing to another thread.
const MIN_TASK: usize = 32 << 10;

pub struct UserKernel {
    call: Call,
    inputs: Vec<Strided>,
    output_views: Vec<View>,
    body: Vec<Action>,
    steps: Vec<TileStep>,
    /// Where each variable is in a task's memory. Then come the values between steps, and what their phases share.
    homes: Vec<Range<usize>>,
    arena: Range<usize>,
    shared: Range<usize>,
    tasks: usize,
}

/// A statement, with its graph as steps.
enum Action {
    Number(Variable, Number),
    Read(Variable, Read, Vec<Variable>),
    Steps(Range<usize>),
    Loop(Loop, Vec<Action>),
}

struct TileStep {
    kernel: Box<dyn Kernel>,
    phases: Vec<usize>,
    inputs: Vec<Location>,
    outputs: Vec<Location>,
}

#[derive(Clone, Copy)]
enum Location {
    Variable(Variable),
    /// An offset and a size.
    Arena(usize, usize),
}

impl UserKernel {
    pub fn new(step: &CustomStep, isa: Isa, threads: usize) -> Result<Self> {
        let (call, mut steps, mut arena_bytes) = (Call::of(step)?.clone(), Vec::new(), 0);
        let body = actions(&call.program.body, isa, &mut steps, &mut arena_bytes)?;
        let mut end = 0usize;
        let mut take = |bytes: usize| {
            end = end.next_multiple_of(ALIGNMENT) + bytes;
            end - bytes..end
        };
        let homes = call.program.variables.iter().map(|ty| take(ty.bytes())).collect();
        let shared_bytes = steps.iter().map(|step| step.kernel.shared_bytes()).max().unwrap_or(0);
        let (arena, shared) = (take(arena_bytes), take(shared_bytes.next_multiple_of(ALIGNMENT)));
        let has_loop = body.iter().any(|action| matches!(action, Action::Loop(..)));
        let elements: usize = call.program.variables.iter().map(|ty| ty.count()).sum();
        let shares = if has_loop { usize::MAX } else { call.tiles().saturating_mul(elements) / MIN_TASK };
        // A small job has one task for each thread, which finds the same data in its cache from run to run.
        let each = if threads == 1 { 1 } else { (shares / (64 * threads)).clamp(1, 8) };
        Ok(UserKernel {
            tasks: shares.clamp(1, each * threads).min(call.tiles()),
            output_views: call.outputs.iter().map(|ty| View::dense(ty.shape())).collect(),
            inputs: step.operands.clone(),
            call,
            body,
            steps,
            homes,
            arena,
            shared,
        })
    }
}

fn actions(body: &[Statement], isa: Isa, steps: &mut Vec<TileStep>, arena_bytes: &mut usize) -> Result<Vec<Action>> {
    let mut action = |statement: &Statement| {
        Ok(match statement {
            Statement::Number(to, number) => Action::Number(*to, *number),
            Statement::Read(to, read, indices) => Action::Read(*to, *read, indices.clone()),
            Statement::Loop(it) => Action::Loop(it.clone(), actions(&it.body, isa, steps, arena_bytes)?),
            Statement::Compute { results, graph, arguments } => {
                let (plan, first) = (Plan::new(graph, Fusion::On)?, steps.len());
                *arena_bytes = plan.arena_bytes.max(*arena_bytes);
                let locate = |&value: &usize| match plan.values[value].place {
                    Place::Input(index) => Location::Variable(arguments[index]),
                    Place::Output(index) => Location::Variable(results[index]),
                    Place::Arena(offset) => Location::Arena(offset, plan.values[value].ty.bytes()),
                };
                for step in &plan.steps {
                    let kernel = choose(&plan, step, isa, 1)?;
                    let [inputs, outputs] = [&step.inputs, &step.outputs].map(|all| all.iter().map(locate).collect());
                    steps.push(TileStep { phases: kernel.phases(), kernel, inputs, outputs });
                }
                Action::Steps(first..steps.len())
            }
        })
    };
    body.iter().map(&mut action).collect()
}

impl Kernel for UserKernel {
    fn phases(&self) -> Vec<usize> {
        vec![self.tasks]
    }

    fn scratch_words(&self) -> usize {
        self.steps.iter().map(|step| step.kernel.scratch_words()).max().unwrap_or(0)
    }

    fn shared_bytes(&self) -> usize {
        self.tasks * self.shared.end
    }

    fn run(&self, _: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        let memory = io.shared.part(task * self.shared.end, self.shared.end);
        let shared = memory.part(self.shared.start, self.shared.len());
        let inner = Io { inputs: Vec::new(), outputs: Vec::new(), weights: Vec::new(), shared };
        let variables = vec![Region::EMPTY; self.homes.len()];
        let mut worker = Worker { kernel: self, io, inner, scratch, memory, variables };
        (0..self.homes.len()).for_each(|variable| _ = worker.bring_home(variable));
        part(self.call.tiles(), self.tasks, task).for_each(|tile| worker.tile(tile));
    }
}

/// One task's state.
struct Worker<'a> {
    kernel: &'a UserKernel,
    io: &'a Io,
    /// The memory of the step that runs.
    inner: Io,
    scratch: &'a mut Scratch,
    /// The task's own.
    memory: Region,
    /// Where each variable is: at its home, in an input or in an output.
    variables: Vec<Region>,
}

impl Worker<'_> {
    fn bring_home(&mut self, variable: Variable) -> Region {
        let home = &self.kernel.homes[variable];
        self.variables[variable] = self.memory.part(home.start, home.len());
        self.variables[variable]
    }

    /// A variable's elements at its home, to be written.
    fn write<T: Pod>(&mut self, variable: Variable, fill: impl FnOnce(&mut [T], &[Region])) {
        let home = self.bring_home(variable);
        // SAFETY: the task's memory is its own, and no statement reads the variable that it defines.
        fill(unsafe { home.get_mut(0, home.len() / size_of::<T>()) }, &self.variables);
    }

    fn copy(&mut self, from: Variable, to: Variable) {
        self.write::<u8>(to, |bytes, variables| bytes.copy_from_slice(variables[from].get(0, bytes.len())));
    }

    fn tile(&mut self, tile: usize) {
        let UserKernel { call, output_views, body, .. } = self.kernel;
        let outputs = || {
            call.program.stored.iter().enumerate().map(|(output, &stored)| {
                let (ty, shape) = (&call.program.variables[stored], call.outputs[output].shape());
                let window = Window::new(shape, &output_views[output], ty.shape(), |axis| call.position(tile, axis));
                (self.io.outputs[output], stored, ty, window)
            })
        };
        let outputs: smallvec::SmallVec<[_; 2]> = outputs().collect();
        for &(to, stored, ty, ref window) in &outputs {
            match window.as_run() {
                Some(start) => self.variables[stored] = to.part(start * ty.dtype().size(), ty.bytes()),
                None => _ = self.bring_home(stored),
            }
        }
        self.actions(body, tile);
        for (to, stored, ty, window) in outputs.iter().filter(|(.., window)| window.as_run().is_none()) {
            let (size, bytes) = (ty.dtype().size(), self.variables[*stored].get::<u8>(0, ty.bytes()));
            let lines = bytes.chunks_exact(size * ty.shape().last().unwrap_or(&1)).zip(window.lines());
            for (line, (position, len)) in lines.filter(|(_, (_, len))| *len > 0) {
                // SAFETY: tiles do not overlap, and each belongs to one task.
                unsafe { to.get_mut(position * size, len * size) }.copy_from_slice(&line[..len * size]);
            }
        }
    }

    fn actions(&mut self, body: &[Action], tile: usize) {
        let UserKernel { call, inputs, steps, .. } = self.kernel;
        for action in body {
            match action {
                &Action::Number(to, number) => self.write(to, |word, _| word[0] = call.word(number, tile, inputs)),
                Action::Read(to, read, indices) => {
                    by_size!(call.program.variables[*to].dtype().size(), T => self.read::<T>(*to, read, indices));
                }
                Action::Steps(range) => steps[range.clone()].iter().for_each(|step| self.step(step)),
                Action::Loop(Loop { count, counter, carried, .. }, body) => {
                    carried.iter().for_each(|tile| self.copy(tile.first, tile.variable));
                    for round in 0..self.variables[*count].get::<u32>(0, 1)[0] {
                        self.write(*counter, |word, _| word[0] = round);
                        self.actions(body, tile);
                        carried.iter().for_each(|tile| self.copy(tile.next, tile.variable));
                    }
                }
            }
        }
    }

    fn step(&mut self, step: &TileStep) {
        let locate = |location: &Location| match *location {
            Location::Variable(variable) => self.variables[variable],
            Location::Arena(offset, bytes) => self.memory.part(self.kernel.arena.start + offset, bytes),
        };
        self.inner.inputs.clear();
        self.inner.inputs.extend(step.inputs.iter().map(locate).chain([self.inner.shared]));
        self.inner.outputs.clear();
        self.inner.outputs.extend(step.outputs.iter().map(locate));
        for (phase, &tasks) in step.phases.iter().enumerate() {
            self.scratch.holds = None;
            (0..tasks).for_each(|task| step.kernel.run(phase, task, &self.inner, self.scratch));
        }
    }

    fn read<T: Pod>(&mut self, to: Variable, read: &Read, indices: &[Variable]) {
        let (Strided { input, ty, view }, tile) =
            (&self.kernel.inputs[read.input], &self.kernel.call.program.variables[to]);
        let from = self.io.inputs[*input];
        let (elements, fill): (&[T], T) = (from.get(0, from.len() / size_of::<T>()), stored(read, tile.dtype()));
        if read.is_indexed {
            return self.write(to, |out: &mut [T], variables| {
                for (i, out) in out.iter_mut().enumerate() {
                    let mut axes = indices.iter().zip(ty.shape()).zip(&view.strides);
                    let position = axes.try_fold(view.offset, |position, ((&index, &size), stride)| {
                        let coordinate = variables[index].get::<u32>(i, 1)[0] as usize;
                        (coordinate < size).then(|| position + coordinate * stride)
                    });
                    *out = position.map_or(fill, |position| elements[position]);
                }
            });
        }
        let index = |axis: usize| self.variables[indices[axis]].get::<u32>(0, 1)[0] as usize;
        let window = Window::new(ty.shape(), view, tile.shape(), index);
        if let Some(start) = window.as_run() {
            return self.variables[to] = from.part(start * size_of::<T>(), tile.bytes());
        }
        self.write(to, |out: &mut [T], _| {
            let (lines, step) = (out.chunks_exact_mut(*tile.shape().last().unwrap_or(&1)), window.step());
            for (line, (position, len)) in lines.zip(window.lines()) {
                let (inside, outside) = line.split_at_mut(len);
                if step == 1 && len > 0 {
                    inside.copy_from_slice(&elements[position..][..len]);
                } else {
                    inside.iter_mut().enumerate().for_each(|(i, out)| *out = elements[position + i * step]);
                }
                outside.fill(fill);
            }
        });
    }
}

/// A read's fill, as it would be stored.
fn stored<T: Pod>(read: &Read, dtype: tilewright_graph::DType) -> T {
    let mut element = [T::zeroed()];
    dtype.encode(&bytemuck::cast_slice(&[read.fill])[..dtype.words()], bytemuck::cast_slice_mut(&mut element));
    element[0]
}
