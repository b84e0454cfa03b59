//! The operators. Each file has a table of them, and each entry builds its outputs from `Tensor` operations.

mod attention;
mod control;
mod elementwise;
mod fold;
mod host;
mod image;
mod index;
mod linear;
mod microsoft;
mod norm;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod sample;
mod sequence;
mod shape;
mod signal;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;
use tilewright_tensor::{Result, Tensor};

pub(crate) use self::fold::fold;
pub(crate) use self::index::flat_index;
use crate::array::Item;
use crate::call::Call;
use crate::graph::Node;
use crate::walk::Walk;

/// The newest version of the standard operators whose meaning is known.
pub const NEWEST_OPSET: i64 = 29;
/// The domain of the operators that only rewrites make.
const INTERNAL: &str = "tilewright.";

const TABLES: [&[Operator]; 17] = [
    attention::OPERATORS,
    control::OPERATORS,
    elementwise::OPERATORS,
    host::OPERATORS,
    image::OPERATORS,
    index::OPERATORS,
    linear::OPERATORS,
    microsoft::OPERATORS,
    norm::OPERATORS,
    quantize::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    sample::OPERATORS,
    sequence::OPERATORS,
    shape::OPERATORS,
    signal::OPERATORS,
];

/// The names of the supported operators, in no order. Those outside the standard domain start with their own.
pub fn operators() -> impl Iterator<Item = &'static str> {
    TABLES.into_iter().flatten().filter(|op| !op.is_internal()).map(|op| op.name)
}

pub(crate) fn find(name: &str) -> Option<&'static Operator> {
    static BY_NAME: LazyLock<FxHashMap<&str, &Operator>> =
        LazyLock::new(|| TABLES.into_iter().flatten().map(|op| (op.name, op)).collect());
    BY_NAME.get(name).copied()
}

pub(crate) fn internal(name: &str) -> &'static Operator {
    find(&format!("{INTERNAL}{name}")).expect("the importer names operators that exist")
}

#[derive(Clone, Copy)]
pub(crate) struct Operator {
    pub name: &'static str,
    /// How many of its first inputs are required.
    pub needs: usize,
    pub run: Run,
    pub class: Class,
    /// The inputs whose elements it needs on the host.
    pub reads: &'static [usize],
    /// The input of which it uses only the type and shape.
    pub measures: Option<usize>,
    /// The input whose number of elements other than zero it gets as one more input.
    pub counts: Option<usize>,
    /// An option of the node's that is not supported.
    pub refuses: fn(&Node) -> Option<&'static str>,
}

#[derive(Clone, Copy)]
pub(crate) enum Run {
    One(fn(&Call) -> Result<Tensor>),
    /// Outputs that the node does not use cost nothing, and the last may be left out.
    Many(fn(&Call) -> Result<Vec<Tensor>>),
    /// For graphs, sequences and optionals.
    Control(fn(&mut Walk, &Node) -> Result<Vec<Item>>),
}

/// How folding and half precision treat an operator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    /// It costs nothing in a plan, so it is not worth storing.
    View,
    /// Its results are its first input's elements, or blends of a few.
    Move,
    /// Elementwise, with results of about the size of its inputs.
    Plain,
    /// It works in f32 whatever it gets, and its results are small.
    Norm,
    /// It sums the products of its first two inputs.
    Product,
    Random,
    Other,
}

const fn entry(name: &'static str, needs: usize, run: Run) -> Operator {
    Operator { name, needs, run, class: Class::Other, reads: &[], measures: None, counts: None, refuses: |_| None }
}

const fn one(name: &'static str, needs: usize, run: fn(&Call) -> Result<Tensor>) -> Operator {
    entry(name, needs, Run::One(run))
}

const fn many(name: &'static str, needs: usize, run: fn(&Call) -> Result<Vec<Tensor>>) -> Operator {
    entry(name, needs, Run::Many(run))
}

const fn control(name: &'static str, needs: usize, run: fn(&mut Walk, &Node) -> Result<Vec<Item>>) -> Operator {
    entry(name, needs, Run::Control(run))
}

impl Operator {
    pub fn is_internal(&self) -> bool {
        self.name.starts_with(INTERNAL)
    }

    const fn is(self, class: Class) -> Operator {
        Operator { class, ..self }
    }

    const fn reading(self, reads: &'static [usize]) -> Operator {
        Operator { reads, ..self }
    }

    const fn measuring(self, input: usize) -> Operator {
        Operator { measures: Some(input), ..self }
    }

    const fn counting(self, input: usize) -> Operator {
        Operator { counts: Some(input), ..self }
    }

    const fn refusing(self, refuses: fn(&Node) -> Option<&'static str>) -> Operator {
        Operator { refuses, ..self }
    }
}

/// The tensor's elements along one axis of `rank`, so that they broadcast along the others.
fn along(tensor: &Tensor, axis: usize, rank: usize) -> Tensor {
    tensor.reshape(Vec::from_iter((axis..rank.max(axis + 1)).map(|at| if at == axis { tensor.count() } else { 1 })))
}

/// `x`, plus `bias` if there is one.
fn plus(x: Tensor, bias: Option<&Tensor>) -> Tensor {
    if let Some(bias) = bias { x + bias } else { x }
}
