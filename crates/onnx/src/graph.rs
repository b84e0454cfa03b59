//! A model as the importer leaves it: nodes in order, with numbers for names.

use std::sync::OnceLock;

use smallvec::SmallVec;
use tilewright_tensor::{Result, Tensor};

use crate::array::Array;
use crate::ops::Operator;
use crate::{Port, invalid};

/// A value's number. No two in a model share one, whichever graphs they are in.
pub type Id = usize;

pub struct Graph {
    pub inputs: Vec<Id>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Id>,
    /// What the file says of the outputs.
    pub ports: Vec<Port>,
    /// Its own values that no node drops.
    pub leftovers: Vec<Id>,
    /// The values of enclosing graphs that it reads.
    pub captures: Vec<Id>,
}

pub struct Node {
    pub op: &'static Operator,
    pub name: String,
    /// The version of its domain.
    pub opset: i64,
    pub inputs: SmallVec<Option<Id>, 3>,
    pub outputs: SmallVec<Option<Id>, 1>,
    pub attributes: Vec<(String, Attribute)>,
    /// The values that no later node reads.
    pub drops: SmallVec<Id, 2>,
    /// Weights in the form that its operator wants, which all plans share.
    pub prepared: OnceLock<Result<Tensor>>,
    /// A product's weight in half precision, if it fits.
    pub narrowed: OnceLock<Result<Option<Tensor>>>,
    /// The least and the greatest of a product's integer weights.
    pub range: OnceLock<Result<[f32; 2]>>,
}

pub enum Attribute {
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Array(Array),
    Graph(Graph),
}

impl Node {
    pub fn new(op: &'static Operator, name: String, opset: i64) -> Node {
        let (inputs, outputs, drops, prepared, narrowed, range) = Default::default();
        Node { op, name, opset, inputs, outputs, attributes: Vec::new(), drops, prepared, narrowed, range }
    }

    pub fn input(&self, index: usize) -> Option<Id> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn has_output(&self, index: usize) -> bool {
        self.outputs.get(index).is_some_and(Option::is_some)
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(own, _)| own == name).map(|(_, attribute)| attribute)
    }

    pub fn list(&self, name: &str) -> Option<&[i64]> {
        if let Attribute::Ints(values) = self.attribute(name)? { Some(values) } else { None }
    }

    pub fn float_list(&self, name: &str) -> &[f32] {
        if let Some(Attribute::Floats(values)) = self.attribute(name) { values } else { &[] }
    }

    pub fn texts(&self, name: &str) -> &[String] {
        if let Some(Attribute::Texts(values)) = self.attribute(name) { values } else { &[] }
    }

    pub fn maybe_int(&self, name: &str) -> Option<i64> {
        self.list(name)?.first().copied()
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.maybe_int(name).unwrap_or(default)
    }

    /// An attribute that is required and positive.
    pub fn count(&self, name: &str) -> Result<usize> {
        let count = self.maybe_int(name).filter(|count| (1..1 << 31).contains(count));
        count.map(|count| count as usize).ok_or_else(|| invalid!("its attribute `{name}` must be a positive number"))
    }

    pub fn count_or(&self, name: &str, default: usize) -> Result<usize> {
        if self.attribute(name).is_some() { self.count(name) } else { Ok(default) }
    }

    /// An attribute that is off by default.
    pub fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    pub fn float(&self, name: &str, default: f32) -> f32 {
        self.float_list(name).first().copied().unwrap_or(default)
    }

    /// Which of these words an attribute is; the first is its default.
    pub fn choice(&self, name: &str, words: &[&'static str]) -> Result<&'static str> {
        let Some(given) = self.texts(name).first().filter(|given| !given.is_empty()) else { return Ok(words[0]) };
        let word = words.iter().find(|word| word.eq_ignore_ascii_case(given));
        word.copied().ok_or_else(|| invalid!("its `{name}` is `{given}`, and not one of {}", words.join(", ")))
    }

    pub fn graph(&self, name: &str) -> Result<&Graph> {
        if let Some(Attribute::Graph(graph)) = self.attribute(name) {
            Ok(graph)
        } else {
            Err(invalid!("it has no {name}"))
        }
    }

    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes
            .iter()
            .filter_map(|(_, value)| if let Attribute::Graph(graph) = value { Some(graph) } else { None })
    }

    /// Every value that it or its graphs read.
    pub fn reads(&self) -> impl Iterator<Item = Id> {
        self.inputs.iter().flatten().chain(self.graphs().flat_map(|graph| &graph.captures)).copied()
    }
}
