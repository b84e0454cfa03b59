use std::fmt;

use crate::lower::{Draft, lower};
use crate::{Graph, Limits, Result, Role, Sizes, Step, Type, Work, fuse, memory};

/// Where a value lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The graph's nth input.
    Input(usize),
    /// The graph's nth output.
    Output(usize),
    /// At this byte of the arena.
    Arena(usize),
}

/// A dense array that steps read or write.
#[derive(Clone, Debug)]
pub struct Value {
    /// Its element type and size.
    pub ty: Type,
    /// What steps may assume of it.
    pub role: Role,
    /// Where it lives.
    pub place: Place,
}

/// Whether a plan's steps are fused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fusion {
    /// As far as the rules go.
    On,
    /// One step per computing node, to check the rules against.
    Off,
}

/// A graph as a list of steps with a fixed place for every value.
#[derive(Clone, Debug)]
pub struct Plan {
    /// What steps refer to.
    pub values: Vec<Value>,
    /// In the order in which they run.
    pub steps: Vec<Step>,
    /// The types of the graph's inputs.
    pub inputs: Vec<Type>,
    /// The types of its outputs.
    pub outputs: Vec<Type>,
    /// The size of the arena.
    pub arena_bytes: usize,
}

impl Plan {
    /// Lowers, fuses and lays out a graph.
    pub fn new(graph: &Graph, fusion: Fusion) -> Result<Plan> {
        Plan::within(graph, fusion, Limits::NONE)
    }

    /// The same, fusing only as far as a launch can reach.
    pub fn within(graph: &Graph, fusion: Fusion, limits: Limits) -> Result<Plan> {
        let (values, mut drafts) = lower(graph)?;
        if fusion == Fusion::On {
            drafts = fuse::fuse(&values, drafts, limits);
        }
        let mut steps = Vec::with_capacity(drafts.len());
        steps.extend(drafts.into_iter().map(seal));
        let mut values = without_fused(values, &mut steps);
        let arena_bytes = memory::place(&mut values, &steps);
        let inputs = values.iter().filter(|v| matches!(v.place, Place::Input(_))).map(|v| v.ty.clone()).collect();
        let outputs = graph.outputs().iter().map(|&id| graph.nodes()[id].ty.clone()).collect();
        Ok(Plan { values, steps, inputs, outputs, arena_bytes })
    }
}

/// Leaves out the values that fusion has made unnecessary, and renumbers the others.
fn without_fused(values: Vec<Value>, steps: &mut [Step]) -> Vec<Value> {
    let mut is_kept = Vec::from_iter(values.iter().map(|value| !matches!(value.place, Place::Arena(_))));
    steps.iter().flat_map(|step| step.inputs.iter().chain(&step.outputs)).for_each(|&value| is_kept[value] = true);
    let mut kept = Vec::with_capacity(is_kept.iter().filter(|&&is_kept| is_kept).count());
    let numbers = Vec::from_iter(values.into_iter().zip(is_kept).map(|(value, is_kept)| {
        kept.extend(is_kept.then_some(value));
        kept.len().wrapping_sub(1)
    }));
    for Step { inputs, outputs, .. } in steps {
        inputs.iter_mut().chain(outputs).for_each(|value| *value = numbers[*value]);
    }
    kept
}

/// Numbers a step's inputs from zero, so that its work no longer depends on its place in the plan.
fn seal(Draft { mut work, outputs }: Draft) -> Step {
    let mut inputs = Sizes::new();
    work.for_each_input(|input| {
        *input = inputs.iter().position(|value| value == input).unwrap_or_else(|| {
            inputs.push(*input);
            inputs.len() - 1
        });
    });
    match &mut work {
        Work::Map(map) => map.expr.coalesce(),
        Work::Sliding(sliding) => sliding.epilogue.coalesce_rows(&mut sliding.target),
        Work::Assemble(parts) => parts.iter_mut().for_each(|part| part.expr.coalesce_rows(&mut part.target)),
        _ => {}
    }
    Step { work, inputs, outputs }
}

/// One line a step, or with `{:#}` its expressions too.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.steps.iter().try_for_each(|step| step.work.fmt(f).and_then(|()| writeln!(f)))
    }
}
