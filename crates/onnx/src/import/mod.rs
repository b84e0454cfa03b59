//! From a file to a [`Graph`]: names become numbers, functions are inlined, and constants are folded.

mod data;
mod order;
mod pattern;
mod proto;
mod rewrite;

use std::collections::BTreeMap;
use std::path::Path;

use rustc_hash::FxHashMap;
use tilewright_tensor::{Error, Result, Tensor, ensure};

use self::data::Files;
pub use self::data::dtype;
use crate::array::{Array, Origin};
use crate::call::{Call, Context};
use crate::graph::{Attribute, Graph, Id, Node};
use crate::ops::{self, Class, NEWEST_OPSET, Run};
use crate::{Dim, Port, Summary, invalid, walk};

/// The most nodes, and the deepest nesting of graphs and functions together, once functions are inlined.
const MAX_NODES: usize = 500_000;
const MAX_DEPTH: usize = 64;
/// Work on more elements waits for a run, so that opening is quick whatever the file holds.
const MAX_FOLDED: usize = 1 << 30;
const STANDARD: &str = "ai.onnx";
/// The attributes that name an element type.
const TYPE_ATTRIBUTES: [&str; 4] = ["to", "dtype", "output_dtype", "output_datatype"];

pub struct Imported {
    pub summary: Summary,
    pub graph: Graph,
    /// By id: the values that the file alone decides.
    pub constants: Vec<Option<Array>>,
    pub draws: bool,
}

/// What is known of a value before any run.
#[derive(Default)]
struct Fact {
    constant: Option<Array>,
    /// It depends on the inputs' elements.
    is_data: bool,
    /// It was stored as 4-bit integers.
    is_nibbles: bool,
}

struct Importer<'a> {
    files: Files,
    context: &'a Context,
    functions: FxHashMap<[&'a str; 3], &'a proto::Function>,
    facts: Vec<Fact>,
    summary: Summary,
    nodes: usize,
    draws: bool,
}

/// The names that a list of nodes sees.
struct Scope<'a, 'b> {
    /// An input that a function's caller left out has no id.
    names: FxHashMap<&'a str, Option<Id>>,
    outer: Option<&'b Scope<'a, 'b>>,
    opsets: &'a [proto::Opset],
    /// The attributes of the function's call.
    arguments: &'b [(&'a str, &'a proto::Attribute)],
    depth: usize,
}

impl Scope<'_, '_> {
    fn find(&self, name: &str) -> Result<Option<Id>> {
        let found = std::iter::successors(Some(self), |scope| scope.outer).find_map(|scope| scope.names.get(name));
        let missing = || invalid!("nothing computes `{name}`, or it depends on itself");
        if name.is_empty() { Ok(None) } else { found.copied().ok_or_else(missing) }
    }
}

pub fn read(path: &Path, context: &Context) -> Result<Imported> {
    import(path, context).map_err(|error| match error {
        Error::Invalid(_) | Error::At(..) => Error::file(path, walk::cause(error)),
        other => other,
    })
}

fn import(path: &Path, context: &Context) -> Result<Imported> {
    let (files, model) = Files::open(path)?;
    let main = model.graph.as_ref().ok_or_else(|| invalid!("this is not an ONNX model: it has no graph"))?;
    let summary = Summary {
        producer: format!("{} {}", model.producer, model.producer_version).trim().to_owned(),
        opsets: model.opsets.iter().map(|opset| (domain(&opset.domain).to_owned(), opset.version)).collect(),
        metadata: model.metadata.iter().map(|entry| (entry.key.clone(), entry.value.clone())).collect(),
        ..Summary::default()
    };
    let functions = model.functions.iter().map(|f| ([domain(&f.domain), &f.name, &f.overload], f)).collect();
    let mut importer = Importer { files, context, functions, facts: Vec::new(), summary, nodes: 0, draws: false };
    let top = Scope { names: FxHashMap::default(), outer: None, opsets: &model.opsets, arguments: &[], depth: 0 };
    let (graph, inputs) = importer.graph(main, &top)?;

    let Importer { mut summary, facts, draws, .. } = importer;
    (summary.inputs, summary.outputs) = (inputs, graph.ports.clone());
    let mut is_used = vec![false; facts.len()];
    survey(&graph, &mut summary.rewritten, &mut is_used);
    let constants = facts.into_iter().zip(is_used).map(|(fact, is_used)| fact.constant.filter(|_| is_used)).collect();
    Ok(Imported { summary, graph, constants, draws })
}

/// Counts the operators that are left, and marks the values that they read.
fn survey(graph: &Graph, counts: &mut BTreeMap<String, usize>, is_used: &mut [bool]) {
    graph.nodes.iter().flat_map(Node::reads).chain(graph.outputs.iter().copied()).for_each(|id| is_used[id] = true);
    for node in &graph.nodes {
        tally(counts, node.op.name);
        node.graphs().for_each(|inner| survey(inner, counts, is_used));
    }
}

fn tally(counts: &mut BTreeMap<String, usize>, name: &str) {
    match counts.get_mut(name) {
        Some(count) => *count += 1,
        None => _ = counts.insert(name.to_owned(), 1),
    }
}

fn domain(name: &str) -> &str {
    if name.is_empty() { STANDARD } else { name }
}

impl<'a> Importer<'a> {
    fn define(&mut self, fact: Fact) -> Id {
        self.facts.push(fact);
        self.facts.len() - 1
    }

    fn variable(&mut self, is_data: bool) -> Id {
        self.define(Fact { is_data, ..Fact::default() })
    }

    fn constant(&mut self, array: Array) -> Id {
        self.define(Fact { constant: Some(array), ..Fact::default() })
    }

    fn refuse(&mut self, what: impl ToString) {
        tally(&mut self.summary.unsupported, &what.to_string());
    }

    /// A stored tensor, unless its type is refused.
    fn stored(&mut self, stored: &proto::Tensor) -> Result<Option<Array>> {
        if let (Err(unsupported), None) = (dtype(stored.data_type.into()), data::widened_nibbles(stored.data_type)) {
            self.refuse(unsupported);
            return Ok(None);
        }
        let tensor = self.files.tensor(stored)?;
        self.summary.weight_bytes += tensor.count() * tensor.dtype().size();
        let (meant, array) = (self.context.meant(tensor.dtype()), Array::of_value(tensor, Origin::Stored)?);
        if meant == array.tensor.dtype() { Ok(Some(array)) } else { self.folded(array.tensor.cast(meant)).map(Some) }
    }

    fn folded(&self, formula: Tensor) -> Result<Array> {
        formula.check()?;
        let array = Array::new(formula, Origin::Folded);
        if array.tensor.count() == 1 { array.settled(&self.context.host) } else { Ok(array) }
    }

    fn port(&mut self, info: &proto::ValueInfo) -> Port {
        let (mut port, mut ty) = (Port { name: info.name.clone(), ..Port::default() }, info.ty.as_ref());
        if let Some(optional) = ty.and_then(|ty| ty.optional.as_ref()) {
            (port.is_optional, ty) = (true, optional.element.as_ref());
        }
        if let Some(sequence) = ty.and_then(|ty| ty.sequence.as_ref()) {
            (port.is_sequence, ty) = (true, sequence.element.as_ref());
        }
        let Some(tensor) = ty.and_then(|ty| ty.tensor.as_ref()) else { return port };
        if tensor.element != 0 {
            port.dtype = dtype(tensor.element.into()).map_err(|unsupported| self.refuse(unsupported)).ok();
        }
        let dim = |dim: &proto::Dimension| match dim.size.map(usize::try_from) {
            Some(Ok(size)) => Dim::Fixed(size),
            _ if dim.name.is_empty() => Dim::Any,
            _ => Dim::Named(dim.name.clone()),
        };
        Port { shape: tensor.shape.as_ref().map(|shape| shape.dims.iter().map(dim).collect()), ..port }
    }

    /// A graph, and its inputs.
    fn graph(&mut self, source: &'a proto::Graph, outer: &Scope<'a, '_>) -> Result<(Graph, Vec<Port>)> {
        let mut scope = Scope { names: FxHashMap::default(), outer: Some(outer), depth: outer.depth + 1, ..*outer };
        let first = self.facts.len();
        for stored in &source.initializers {
            let is_nibbles = data::widened_nibbles(stored.data_type).is_some();
            let fact = Fact { constant: self.stored(stored)?, is_data: false, is_nibbles };
            scope.names.insert(&stored.name, Some(self.define(fact)));
        }
        for stored in &source.sparse_initializers {
            let dense = self.files.sparse(stored)?;
            let array = self.folded(dense.cast(self.context.meant(dense.dtype())))?;
            scope.names.insert(stored.values.as_ref().map_or("", |values| &values.name), Some(self.constant(array)));
        }
        let (mut inputs, mut input_ports, mut nodes) = (Vec::new(), Vec::new(), Vec::new());
        for info in &source.inputs {
            if !scope.names.contains_key(info.name.as_str()) {
                inputs.push(self.variable(true));
                input_ports.push(self.port(info));
                scope.names.insert(&info.name, inputs.last().copied());
            }
        }
        self.nodes(&source.nodes, &mut scope, &mut nodes)?;
        let output =
            |info: &proto::ValueInfo| scope.find(&info.name)?.ok_or_else(|| invalid!("an output has no value"));
        let outputs: Vec<Id> = source.outputs.iter().map(output).collect::<Result<_>>()?;
        let ports = source.outputs.iter().map(|info| self.port(info)).collect();
        self.rewrite(&mut nodes, &outputs);
        let mut graph = Graph { inputs, nodes, outputs, ports, leftovers: Vec::new(), captures: Vec::new() };
        order::trim(&mut graph, first, |id| self.facts[id].constant.is_some());
        Ok((graph, input_ports))
    }

    fn nodes(&mut self, sources: &'a [proto::Node], scope: &mut Scope<'a, '_>, nodes: &mut Vec<Node>) -> Result<()> {
        self.nodes += sources.len() + 1;
        ensure!(self.nodes <= MAX_NODES, "it has more than {MAX_NODES} nodes once its functions are inlined");
        ensure!(scope.depth <= MAX_DEPTH, "its functions call themselves, or are nested more than {MAX_DEPTH} deep");
        for source in order::sorted(sources) {
            let outputs = self.node(source, scope, nodes)?;
            scope.names.extend(source.outputs.iter().map(String::as_str).zip(outputs));
        }
        Ok(())
    }

    /// Adds what a node needs to `nodes`, and returns its outputs.
    fn node(
        &mut self,
        source: &'a proto::Node,
        scope: &Scope<'a, '_>,
        nodes: &mut Vec<Node>,
    ) -> Result<Vec<Option<Id>>> {
        let inputs: Vec<_> = source.inputs.iter().map(|name| scope.find(name)).collect::<Result<_>>()?;
        let passed = |own: &'a proto::Attribute| match own.reference.as_str() {
            "" => Some((own.name.as_str(), own)),
            name => scope.arguments.iter().find(|(given, _)| *given == name).map(|&(_, value)| (&*own.name, value)),
        };
        let mut attributes: Vec<_> = source.attributes.iter().filter_map(passed).collect();
        let domain = domain(&source.domain);
        let name = if domain == STANDARD { &source.op_type } else { &format!("{domain}.{}", source.op_type) };
        let op = ops::find(name).filter(|op| !op.is_internal());

        let function = self.functions.get(&[domain, &source.op_type, &source.overload]).filter(|_| op.is_none());
        if let Some(&function) = function {
            attributes.extend(function.defaults.iter().map(|default| (default.name.as_str(), default)));
            let given = inputs.into_iter().chain(std::iter::repeat(None));
            let names = function.inputs.iter().map(String::as_str).zip(given).collect();
            let opsets = if function.opsets.is_empty() { scope.opsets } else { &function.opsets };
            let mut inner = Scope { names, outer: None, opsets, arguments: &attributes, depth: scope.depth + 1 };
            self.nodes(&function.nodes, &mut inner, nodes)?;
            return function.outputs.iter().map(|name| inner.find(name)).collect();
        }
        tally(&mut self.summary.operators, name);
        let opset = scope.opsets.iter().find(|opset| self::domain(&opset.domain) == domain).map(|opset| opset.version);
        let mut converted = Vec::with_capacity(attributes.len());
        for (name, attribute) in attributes {
            converted.extend(self.attribute(name, attribute, scope)?.map(|value| (name.to_owned(), value)));
        }
        let Some(op) = op else {
            self.refuse(name);
            return Ok(source.outputs.iter().map(|_| Some(self.variable(true))).collect());
        };
        let label = [&source.name].into_iter().chain(&source.outputs).find(|name| !name.is_empty());
        let opset = opset.or((domain != STANDARD).then_some(1));
        let opset = opset.ok_or_else(|| invalid!("it does not say which opset it uses, so it may be cut off"))?;
        let mut node = Node::new(op, label.cloned().unwrap_or_default(), opset);
        (node.inputs, node.attributes) = (inputs.into(), converted);
        if let Some(missing) = (0..op.needs).find(|&index| node.input(index).is_none()) {
            return Err(walk::blame(&node, invalid!("its input {missing} is missing")));
        } else if op.name == "Identity" {
            return Ok(vec![node.input(0)]);
        }
        node.outputs = source.outputs.iter().map(|name| (!name.is_empty()).then(|| self.variable(true))).collect();
        let outputs = node.outputs.to_vec();
        self.screen(&node);
        if node.input(0).is_some_and(|id| self.facts[id].is_nibbles) {
            node.attributes.push(("was_nibbles".into(), Attribute::Ints(vec![1])));
        }
        if let Some(index) = op.counts {
            let mut counter = Node::new(ops::internal("Count"), node.name.clone(), 1);
            (counter.inputs, counter.outputs) = ([node.input(index)][..].into(), [Some(self.variable(true))].into());
            node.inputs.resize(op.needs, None);
            node.inputs.push(counter.outputs[0]);
            self.add(counter, nodes);
        }
        self.add(node, nodes);
        Ok(outputs)
    }

    /// Notes the ways in which a node of a supported operator is not supported.
    fn screen(&mut self, node: &Node) {
        let name = node.op.name;
        if node.opset > NEWEST_OPSET {
            self.refuse(format!("opset {} (the newest is {NEWEST_OPSET})", node.opset));
        } else if node.opset < 7 && node.flag("broadcast") && node.attribute("axis").is_some() {
            self.refuse(format!("{name} with the broadcasting of opset {}", node.opset));
        }
        if let Some(option) = (node.op.refuses)(node) {
            self.refuse(format!("{name} with {option}"));
        }
        let takes_nibbles = name.ends_with("DequantizeLinear") || name.ends_with("GatherBlockQuantized");
        if !takes_nibbles && node.inputs.iter().flatten().any(|&id| self.facts[id].is_nibbles) {
            self.refuse(format!("{name} with 4-bit integers"));
        }
    }

    /// Folds a node, or adds it. One that fails is left for a run to report, since no run may reach it.
    fn add(&mut self, node: Node, nodes: &mut Vec<Node>) {
        let (op, facts) = (node.op, &self.facts);
        let is_foldable = |id: Id| facts[id].constant.as_ref().is_some_and(|array| array.tensor.count() <= MAX_FOLDED);
        let is_pure = op.class != Class::Random && !matches!(op.run, Run::Control(_));
        if is_pure && self.summary.unsupported.is_empty() && node.reads().all(is_foldable) {
            let inputs = node.inputs.iter().map(|id| id.and_then(|id| facts[id].constant.clone())).collect();
            if let Ok(arrays) = walk::apply(&mut Call { node: &node, inputs, context: self.context, key: None }, true) {
                for (id, array) in node.outputs.iter().zip(arrays).filter_map(|(id, array)| id.zip(Some(array))) {
                    self.facts[id] = Fact { constant: Some(array), ..Fact::default() };
                }
                return;
            }
        }
        let passes_data = |index| op.measures != Some(index) && node.input(index).is_some_and(|id| facts[id].is_data);
        let is_data = !is_pure || (0..node.inputs.len()).any(passes_data);
        node.outputs.iter().flatten().for_each(|&id| self.facts[id].is_data = is_data);
        self.draws |= op.class == Class::Random;
        nodes.push(node);
    }

    fn attribute(
        &mut self,
        name: &str,
        source: &'a proto::Attribute,
        scope: &Scope<'a, '_>,
    ) -> Result<Option<Attribute>> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        if TYPE_ATTRIBUTES.contains(&name) && source.int != 0 {
            _ = dtype(source.int).map_err(|unsupported| self.refuse(unsupported));
        }
        Ok(match (source.kind, &source.tensor, &source.graph, &source.sparse) {
            (_, Some(stored), ..) => {
                if data::widened_nibbles(stored.data_type).is_some() {
                    self.refuse("4-bit integers in an attribute");
                }
                self.stored(stored)?.map(Attribute::Array)
            }
            (_, _, Some(graph), _) => Some(Attribute::Graph(self.graph(graph, scope)?.0)),
            (.., Some(sparse)) => Some(Attribute::Array(Array::new(self.files.sparse(sparse)?, Origin::Folded))),
            (1, ..) => Some(Attribute::Floats(vec![source.float])),
            (2, ..) => Some(Attribute::Ints(vec![source.int])),
            (3, ..) => Some(Attribute::Texts(vec![text(&source.text)])),
            (6, ..) => Some(Attribute::Floats(source.floats.clone())),
            (7, ..) => Some(Attribute::Ints(source.ints.clone())),
            (8, ..) => Some(Attribute::Texts(source.texts.iter().map(|bytes| text(bytes)).collect())),
            (0, ..) => return Err(invalid!("the attribute `{name}` has no type")),
            _ => None,
        })
    }
}
