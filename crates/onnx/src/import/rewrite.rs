//! Recovers whole operators from exporters' decomposed forms, and folds BatchNormalization into convolutions.
//!
//! A rule replaces only the last node of what it matches; the others go if nothing else reads them. Shapes are not
//! known yet, so each replacement is an operator that is right for any, and is fast for the usual ones.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;
use tilewright_tensor::Tensor;

use super::Importer;
use super::pattern::{Bindings, Haystack, Pattern};
use crate::array::{Array, Origin};
use crate::call::wide;
use crate::graph::{Attribute, Id, Node};
use crate::ops;

type Rule = fn(&Match) -> Option<Replacement>;

/// Each rule's pattern, in the language of [`super::pattern`].
const RULES: &[(&str, Rule)] = &[
    (
        "Div(d:Sub(x, mean:ReduceMean(x, ..)),
             Sqrt(Add(spread:ReduceMean(Pow(e:Sub(x, mean), 2) | Mul(e:Sub(x, mean), e), ..), #epsilon)))",
        normalize,
    ),
    ("Div(x, Sqrt(Add(spread:ReduceMean(Pow(x, 2) | Mul(x, x), ..), #epsilon)))", normalize),
    (
        "Mul(x, Div(1, Sqrt(Add(spread:ReduceMean(Pow(x, 2) | Mul(x, x), ..), #epsilon)))
              | Reciprocal(Sqrt(Add(spread:ReduceMean(Pow(x, 2) | Mul(x, x), ..), #epsilon))))",
        normalize,
    ),
    ("Mul(norm:tilewright.Normalize(x), #weight)", affine),
    ("Add(norm:tilewright.Normalize(x, weight), #bias)", affine),
    ("Sub(d:Sub(x, top:ReduceMax(x, ..)), Log(total:ReduceSum(Exp(d), ..)))", log_softmax),
    ("Mul(x, Sigmoid(x))", |m| m.node("Swish", &["x"])),
    (
        "Mul(Mul(x, Add(Erf(Div(x, 1.41421356) | Mul(x, 0.70710678)), 1)), 0.5)
         | Mul(Mul(x, 0.5), Add(Erf(Div(x, 1.41421356) | Mul(x, 0.70710678)), 1))
         | Mul(x, Mul(Add(Erf(Div(x, 1.41421356) | Mul(x, 0.70710678)), 1), 0.5))",
        |m| m.node("Gelu", &["x"]),
    ),
    (
        "Mul(Mul(x, 0.5), Add(Tanh(Mul(Add(x, Mul(Pow(x, 3) | Mul(x, Mul(x, x)), 0.044715)), 0.79788456)), 1))
         | Mul(Mul(x, Add(Tanh(Mul(Add(x, Mul(Pow(x, 3) | Mul(x, Mul(x, x)), 0.044715)), 0.79788456)), 1)), 0.5)",
        |m| m.node("com.microsoft.FastGelu", &["x"]),
    ),
    ("MatMul(p:Where(IsNaN(s), 0, s:Softmax(scores)) | p:Cast(s:Softmax(scores)) | p:Softmax(scores), v)", attention),
    ("BatchNormalization(conv:Conv(x, #w, ..), #scale, #shift, #mean, #variance)", batch_norm),
    ("Cast(product:MatMulInteger(..) | product:ConvInteger(..))", float_product),
    ("Unsqueeze(size:Gather(shape:Shape(x), #index), ..)", extent),
];

/// What attention's softmax reads.
const SCORES: &str = "Add(Div(product:MatMul(..), #over) | Mul(product:MatMul(..), #times) | product:MatMul(..), mask)
                      | Div(product:MatMul(..), #over) | Mul(product:MatMul(..), #times) | product:MatMul(..)";
const PRODUCT: &str = "MatMul(Mul(q, #a) | q, Mul(k, #b) | k)";

static PATTERNS: LazyLock<Vec<Pattern>> = LazyLock::new(|| RULES.iter().map(|rule| Pattern::parse(rule.0)).collect());
static ATTENTION: LazyLock<[Pattern; 2]> = LazyLock::new(|| [SCORES, PRODUCT].map(Pattern::parse));

struct Match<'a> {
    bound: Bindings,
    within: &'a Haystack<'a>,
    readers: &'a FxHashMap<Id, usize>,
    root: &'a Node,
}

struct Replacement {
    node: Node,
    /// New weights, which follow the node's inputs.
    weights: Vec<Tensor>,
}

impl Importer<'_> {
    pub(super) fn rewrite(&mut self, nodes: &mut [Node], outputs: &[Id]) {
        let first_output = |(at, node): (usize, &Node)| Some((node.outputs.first().copied()??, at));
        let writers: FxHashMap<Id, usize> = nodes.iter().enumerate().filter_map(first_output).collect();
        let mut readers = FxHashMap::default();
        for id in nodes.iter().flat_map(Node::reads).chain(outputs.iter().copied()) {
            *readers.entry(id).or_default() += 1;
        }
        for at in 0..nodes.len() {
            let (root, [Some(id)]) = (&nodes[at], &nodes[at].outputs[..]) else { continue };
            let within = &Haystack { facts: &self.facts, writer: &|id| writers.get(&id).map(|&at| &nodes[at]) };
            let mut found = None;
            PATTERNS.iter().zip(RULES).any(|(pattern, (_, rule))| {
                pattern.find(*id, within, &mut Bindings::default(), &mut |bound| {
                    found = rule(&Match { bound: bound.clone(), within, readers: &readers, root });
                    found.is_some()
                })
            });
            let Some(Replacement { mut node, weights }) = found else { continue };
            node.inputs.extend(weights.into_iter().map(|w| Some(self.constant(Array::new(w, Origin::Folded)))));
            nodes[at] = node;
        }
    }
}

impl Match<'_> {
    /// A node in the root's place, on the values with these names.
    fn node(&self, op: &str, inputs: &[&str]) -> Option<Replacement> {
        let mut node = Node::new(ops::find(op)?, self.root.name.clone(), self.root.opset);
        (node.inputs, node.outputs) =
            (inputs.iter().map(|name| self.bound.get(name)).collect(), self.root.outputs.clone());
        Some(Replacement { node, weights: Vec::new() })
    }

    fn writer(&self, name: &str) -> Option<&Node> {
        (self.within.writer)(self.bound.get(name)?)
    }

    /// The node that writes a value which only one node reads.
    fn private(&self, name: &str) -> Option<&Node> {
        self.writer(name).filter(|_| self.bound.get(name).and_then(|id| self.readers.get(&id)) == Some(&1))
    }

    fn constant(&self, id: Option<Id>) -> Option<&Array> {
        self.within.facts[id?].constant.as_ref()
    }

    /// The axes of a reduction that keeps them.
    fn axes(&self, reduction: &Node) -> Option<Vec<i64>> {
        let axes = reduction.list("axes").or_else(|| self.constant(reduction.input(1))?.known_ints())?;
        (reduction.int("keepdims", 1) == 1 && !axes.is_empty()).then(|| axes.to_vec())
    }
}

impl Replacement {
    fn with(mut self, name: &str, value: Attribute) -> Replacement {
        self.node.attributes.push((name.into(), value));
        self
    }

    /// Takes over another node's numbers and words.
    fn like(self, other: &Node) -> Replacement {
        other.attributes.iter().fold(self, |made, (name, value)| match value {
            Attribute::Ints(values) => made.with(name, Attribute::Ints(values.clone())),
            Attribute::Floats(values) => made.with(name, Attribute::Floats(values.clone())),
            Attribute::Texts(values) => made.with(name, Attribute::Texts(values.clone())),
            Attribute::Array(_) | Attribute::Graph(_) => made,
        })
    }
}

fn normalize(m: &Match) -> Option<Replacement> {
    let (axes, mean) = (m.axes(m.writer("spread")?)?, m.writer("mean"));
    let epsilon = m.constant(m.bound.get("epsilon")).filter(|array| array.tensor.rank() <= 1)?;
    if mean.is_some_and(|mean| m.axes(mean).as_ref() != Some(&axes)) || epsilon.tensor.dtype().size() > 4 {
        return None;
    }
    let made = m.node("tilewright.Normalize", &["x"])?.with("axes", Attribute::Ints(axes));
    let made = made.with("epsilon", Attribute::Floats(vec![epsilon.known_number()? as f32]));
    Some(made.with("centered", Attribute::Ints(vec![mean.is_some().into()])))
}

fn log_softmax(m: &Match) -> Option<Replacement> {
    let axes = m.axes(m.writer("top")?).filter(|axes| axes.len() == 1)?;
    (m.axes(m.writer("total")?)? == axes).then_some(())?;
    let mut made = m.node("LogSoftmax", &["x"])?.with("axis", Attribute::Ints(axes));
    made.node.opset = ops::NEWEST_OPSET;
    Some(made)
}

/// Exporters take three nodes for each size in a shape, and a walk would pay for them with every new shape.
fn extent(m: &Match) -> Option<Replacement> {
    let axes = m.root.list("axes").or_else(|| m.constant(m.root.input(1))?.known_ints())?;
    let index = m.constant(m.bound.get("index")).filter(|index| index.tensor.rank() == 0)?.known_ints()?;
    let is_plain = axes == [0] && m.writer("size")?.int("axis", 0) == 0 && m.writer("shape")?.attributes.is_empty();
    Some(m.node("tilewright.Extent", &["x"]).filter(|_| is_plain)?.with("axis", Attribute::Ints(index.to_vec())))
}

fn affine(m: &Match) -> Option<Replacement> {
    Some(m.node("tilewright.Normalize", &["x", "weight", "bias"])?.like(m.private("norm")?))
}

fn attention(m: &Match) -> Option<Replacement> {
    let (last, softmax) = (m.private("p")?, m.writer("s").or(m.writer("p"))?);
    let readers = *m.readers.get(&softmax.outputs[0]?)?;
    let is_private = match last.op.name {
        "Where" => readers == 2,
        "Cast" => readers == 1 && super::dtype(last.maybe_int("to")?).is_ok_and(|dtype| dtype.is_float()),
        _ => true,
    };
    let ([scores, product], mut bound) = (&*ATTENTION, m.bound.clone());
    let is_found = scores.find(bound.get("scores")?, m.within, &mut bound, &mut |bound| {
        bound.get("product").is_some_and(|id| product.find(id, m.within, bound, &mut |_| true))
    });
    let m = Match { bound, ..*m };
    m.private("product").filter(|_| is_found && is_private)?;
    let mut made = m.node("tilewright.Attention", &["q", "k", "v", "mask", "a", "b", "times", "over"])?.like(softmax);
    made.node.opset = softmax.opset;
    Some(made.with("zero_nan", Attribute::Ints(vec![(last.op.name == "Where").into()])))
}

fn batch_norm(m: &Match) -> Option<Replacement> {
    let conv = m.private("conv").filter(|_| !m.root.flag("training_mode"))?;
    let weight = &m.constant(conv.input(1)).filter(|weight| weight.tensor.rank() > 2)?.tensor;
    let per_channel =
        |id| m.constant(id).map(|array| wide(&array.tensor)).filter(|t| t.shape() == &weight.shape()[..1]);
    let [scale, shift, mean, variance] = [1, 2, 3, 4].map(|index| per_channel(m.root.input(index)));
    let factor = scale? / (variance? + m.root.float("epsilon", 1e-5)).sqrt();
    let offset = if conv.input(2).is_some() { per_channel(conv.input(2))? - mean? } else { -mean? };
    let column: Vec<_> = (0..weight.rank()).map(|axis| if axis == 0 { factor.count() } else { 1 }).collect();
    let weights = [wide(weight) * factor.reshape(column), offset * factor + shift?].map(|t| t.cast(weight.dtype()));
    Some(Replacement { weights: weights.into(), ..m.node("Conv", &["x"])?.like(conv) })
}

/// A product of integers that is only wanted as f32 need not be exact beyond f32.
fn float_product(m: &Match) -> Option<Replacement> {
    let product = m.private("product").filter(|_| m.root.maybe_int("to") == Some(1))?;
    let mut made = m.node(&format!("tilewright.{}AsFloat", product.op.name), &[])?.like(product);
    made.node.inputs = product.inputs.clone();
    Some(made)
}
