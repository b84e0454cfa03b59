//! The tile level of the kernel language: what a user's kernel does for one tile of its outputs.
//!
//! Arithmetic on tiles is a [`Graph`] of ordinary ops, so its types, its meaning and its CPU kernels are those of
//! tensors. A [`Program`] adds what a graph lacks: reads of arrays whose sizes it does not know, and loops.

mod call;
mod reference;
mod schedule;

use std::fmt;
use std::hash::{Hash, Hasher};

use tilewright_graph::{DType, Error, Graph, Result, Routine, Type};

pub use self::call::{Call, Window};
pub use self::schedule::check;

/// The most elements in a tile.
pub const MAX_TILE: usize = 1 << 18;

/// A tile's index among a program's variables.
pub type Variable = usize;

/// A scalar that a launch supplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Number {
    /// The tile's u32 index along an axis of the outputs.
    Position(usize),
    /// The u32 size of the nth input along an axis.
    InputSize(usize, usize),
    /// The same for the nth output.
    OutputSize(usize, usize),
    /// The nth run-time scalar.
    Scalar(usize),
}

/// A read of an input, with a u32 operand for each of its axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Read {
    /// The input.
    pub input: usize,
    /// What stands for elements outside it, as a word.
    pub fill: u64,
    /// Whether the operands are tiles of coordinates. Otherwise they are scalars that count whole tiles.
    pub is_indexed: bool,
}

/// The ops that only a kernel's graph has, each as the routine of an [`tilewright_graph::Op::Custom`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Primitive {
    Number(Number, Type),
    Read(Read, Type),
    /// `(count, counter, carried..., first..., next...)` gives the last of the carried tiles. The counter and the
    /// carried tiles are inputs of the graph, which the next ones are computed from.
    Loop(Vec<Type>),
}

impl Routine for Primitive {
    fn results(&self) -> &[Type] {
        match self {
            Primitive::Number(_, ty) | Primitive::Read(_, ty) => std::slice::from_ref(ty),
            Primitive::Loop(types) => types,
        }
    }

    fn evaluate(&self, _: &[Vec<f64>], _: &[&Type]) -> Result<Vec<Vec<f64>>> {
        Err(outside())
    }
}

impl fmt::Display for Primitive {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

fn outside() -> Error {
    Error::Invalid("a tile has no value outside its kernel: store it to an output".into())
}

/// One step of a program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Statement {
    Number(Variable, Number),
    Read(Variable, Read, Vec<Variable>),
    /// A graph from variables to new ones.
    Compute {
        results: Vec<Variable>,
        graph: Graph,
        arguments: Vec<Variable>,
    },
    Loop(Loop),
}

/// Runs its body for each u32 `counter` below `count`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Loop {
    pub count: Variable,
    pub counter: Variable,
    pub carried: Vec<Carried>,
    pub body: Vec<Statement>,
}

/// A variable that starts as `first`, becomes `next` after each round, and keeps its value after the loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Carried {
    pub variable: Variable,
    pub first: Variable,
    /// A result of the body's last statement, and nothing else's next.
    pub next: Variable,
}

/// What a program knows of a launch's arguments.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Parameters {
    /// Each input's element type and number of axes.
    pub inputs: Vec<(DType, usize)>,
    /// Each run-time scalar's type, of 32 bits.
    pub scalars: Vec<DType>,
    /// Each output's tile.
    pub outputs: Vec<Type>,
}

/// A kernel's function, traced. Every size in it is a power of two.
#[derive(Debug, PartialEq, Eq)]
pub struct Program {
    /// A hash of the rest.
    fingerprint: u64,
    /// The function's name, as an identifier.
    pub name: &'static str,
    /// What it takes.
    pub parameters: Parameters,
    /// Each variable's type.
    pub variables: Vec<Type>,
    /// What it does for each tile.
    pub body: Vec<Statement>,
    /// Each output's tile: different results of the last statement.
    pub stored: Vec<Variable>,
}

impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fingerprint.hash(state);
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fn list(f: &mut fmt::Formatter, types: &[Type], body: &[Statement], indent: &str) -> fmt::Result {
            let names = |all: &[Variable]| Vec::from_iter(all.iter().map(|v| format!("t{v}"))).join(", ");
            for statement in body {
                match statement {
                    Statement::Number(to, number) => writeln!(f, "{indent}t{to}: {} = {number:?}", types[*to])?,
                    Statement::Read(to, Read { input, fill, is_indexed }, at) => {
                        let (ty, how) = (&types[*to], if *is_indexed { "gather" } else { "load" });
                        let fill = ty.dtype().value(*fill);
                        writeln!(f, "{indent}t{to}: {ty} = {how} input{input}[{}] or {fill}", names(at))?;
                    }
                    Statement::Compute { results, graph, arguments } => {
                        writeln!(f, "{indent}{} = compute({})", names(results), names(arguments))?;
                        graph.to_string().lines().try_for_each(|line| writeln!(f, "{indent}  {line}"))?;
                    }
                    Statement::Loop(Loop { count, counter, carried, body }) => {
                        carried.iter().try_for_each(|c| writeln!(f, "{indent}t{} = t{}", c.variable, c.first))?;
                        writeln!(f, "{indent}for t{counter} in 0..t{count}")?;
                        list(f, types, body, &format!("{indent}  "))?;
                        carried.iter().try_for_each(|c| writeln!(f, "{indent}  t{} = t{}", c.variable, c.next))?;
                    }
                }
            }
            Ok(())
        }
        writeln!(f, "kernel {}", self.name)?;
        list(f, &self.variables, &self.body, "  ")?;
        self.stored.iter().enumerate().try_for_each(|(output, tile)| writeln!(f, "  store output{output} = t{tile}"))
    }
}
