//! A user's kernel: each task runs its program on tile after tile.
//!
//! The arithmetic between reads and loops is fused and run by the kernels that tensors have, over tiles that stay in one
//! thread's cache. Where tiles are large and too few to go round, all threads share each statement of each tile.

mod worker;

use std::ops::Range;

use tilewright_graph::{ALIGNMENT, CustomStep, Fusion, Place, Plan, Result, Strided, View};
use tilewright_kernel::tile::{Call, Loop, Number, Read, Statement, Variable};

use self::worker::Worker;
use super::{Io, Kernel, choose, part};
use crate::Isa;
use crate::pool::Scratch;

/// The elements of tiles that are worth handing to another thread.
const MIN_TASK: usize = 32 << 10;

pub struct UserKernel {
    call: Call,
    inputs: Vec<Strided>,
    output_views: Vec<View>,
    /// It ends with the stores.
    body: Vec<Action>,
    scratch_words: usize,
    /// Where each variable is in a task's memory. Then come the values between steps, and what their phases share.
    homes: Vec<Range<usize>>,
    arena: Range<usize>,
    shared: Range<usize>,
    sharing: Sharing,
}

enum Sharing {
    /// This many tasks, each with its own tiles and memory.
    Tiles(usize),
    /// For each tile, these phases: an action, one of its own phases, and that phase's tasks.
    Actions(Vec<[usize; 3]>),
}

/// A statement, or a step of its graph.
enum Action {
    Number(Variable, Number),
    Read(Variable, Read, Vec<Variable>),
    Step(Step),
    Loop(Loop, Vec<Action>),
    Store(usize),
}

struct Step {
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

/// Turns statements into actions, and finds the most memory that one of them needs.
struct Planner {
    isa: Isa,
    threads: usize,
    arena_bytes: usize,
    shared_bytes: usize,
    scratch_words: usize,
}

impl Planner {
    fn actions(&mut self, body: &[Statement]) -> Result<Vec<Action>> {
        let mut actions = Vec::new();
        for statement in body {
            match statement {
                Statement::Number(to, number) => actions.push(Action::Number(*to, *number)),
                Statement::Read(to, read, indices) => actions.push(Action::Read(*to, *read, indices.clone())),
                Statement::Loop(it) => actions.push(Action::Loop(it.clone(), self.actions(&it.body)?)),
                Statement::Compute { results, graph, arguments } => {
                    let plan = Plan::new(graph, Fusion::On)?;
                    self.arena_bytes = self.arena_bytes.max(plan.arena_bytes);
                    let locate = |&value: &usize| match plan.values[value].place {
                        Place::Input(index) => Location::Variable(arguments[index]),
                        Place::Output(index) => Location::Variable(results[index]),
                        Place::Arena(offset) => Location::Arena(offset, plan.values[value].ty.bytes()),
                    };
                    for step in &plan.steps {
                        let kernel = choose(&plan, step, self.isa, self.threads)?;
                        self.shared_bytes = self.shared_bytes.max(kernel.shared_bytes());
                        self.scratch_words = self.scratch_words.max(kernel.scratch_words());
                        let [inputs, outputs] =
                            [&step.inputs, &step.outputs].map(|all| all.iter().map(locate).collect());
                        actions.push(Action::Step(Step { phases: kernel.phases(), kernel, inputs, outputs }));
                    }
                }
            }
        }
        Ok(actions)
    }
}

impl UserKernel {
    pub fn new(step: &CustomStep, isa: Isa, threads: usize) -> Result<Self> {
        let call = Call::of(step)?.clone();
        let (types, stored) = (&call.program.variables, &call.program.stored);
        let has_loop = call.program.body.iter().any(|statement| matches!(statement, Statement::Loop(_)));
        let elements: usize = types.iter().map(|ty| ty.count()).sum();
        let is_shared = !has_loop && 2 * call.tiles() <= threads && elements >= 4 * MIN_TASK;
        let mut planner = Planner {
            isa,
            threads: if is_shared { threads } else { 1 },
            arena_bytes: 0,
            shared_bytes: 0,
            scratch_words: 0,
        };
        let mut body = planner.actions(&call.program.body)?;
        body.extend((0..stored.len()).map(Action::Store));

        let sharing = if is_shared {
            let tasks = |variable: Variable| vec![(types[variable].count() * 4 / MIN_TASK).clamp(1, threads)];
            let phases = body.iter().map(|action| match action {
                Action::Read(to, ..) => tasks(*to),
                Action::Store(output) => tasks(stored[*output]),
                Action::Step(step) => step.phases.clone(),
                Action::Number(..) | Action::Loop(..) => vec![1],
            });
            let numbered = |(action, phases): (usize, Vec<usize>)| {
                (0..phases.len()).map(move |phase| [action, phase, phases[phase]])
            };
            Sharing::Actions(phases.enumerate().flat_map(numbered).collect())
        } else {
            let shares = if has_loop { usize::MAX } else { call.tiles().saturating_mul(elements) / MIN_TASK };
            // A small job has one task for each thread, which finds the same data in its cache from run to run.
            let each = if threads == 1 { 1 } else { (shares / (64 * threads)).clamp(1, 8) };
            Sharing::Tiles(shares.clamp(1, each * threads).min(call.tiles()))
        };
        let mut end = 0usize;
        let mut take = |bytes: usize| {
            end = end.next_multiple_of(ALIGNMENT) + bytes;
            end - bytes..end
        };
        Ok(UserKernel {
            homes: types.iter().map(|ty| take(ty.bytes())).collect(),
            arena: take(planner.arena_bytes),
            shared: take(planner.shared_bytes.next_multiple_of(ALIGNMENT)),
            output_views: call.outputs.iter().map(|ty| View::dense(ty.shape())).collect(),
            inputs: step.operands.clone(),
            scratch_words: planner.scratch_words,
            call,
            body,
            sharing,
        })
    }
}

impl Kernel for UserKernel {
    fn phases(&self) -> Vec<usize> {
        match &self.sharing {
            Sharing::Tiles(tasks) => vec![*tasks],
            Sharing::Actions(phases) => {
                Vec::from_iter(phases.iter().map(|[.., tasks]| *tasks)).repeat(self.call.tiles())
            }
        }
    }

    fn scratch_words(&self) -> usize {
        self.scratch_words
    }

    fn shared_bytes(&self) -> usize {
        self.shared.end * if let Sharing::Tiles(tasks) = self.sharing { tasks } else { 1 }
    }

    fn run(&self, phase: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        match &self.sharing {
            Sharing::Tiles(tasks) => {
                let mut worker =
                    Worker::new(self, io, io.shared.part(task * self.shared.end, self.shared.end), scratch);
                part(self.call.tiles(), *tasks, task).for_each(|tile| worker.tile(tile));
            }
            Sharing::Actions(phases) => {
                let ([action, own, tasks], tile) = (phases[phase % phases.len()], phase / phases.len());
                Worker::new(self, io, io.shared, scratch).share(&self.body[action], tile, own, [task, tasks]);
            }
        }
    }
}
