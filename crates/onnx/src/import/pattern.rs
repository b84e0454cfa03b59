//! Patterns of nodes, written as text.
//!
//! | text | matches |
//! |---|---|
//! | `Op(a, b)` | the first output of a node with just these inputs; `Add` and `Mul` in either order |
//! | `Op(a, ..)` | the same with any further inputs |
//! | `x` | any value, and the same one wherever `x` stands |
//! | `x:Op(a)` | both at once |
//! | `#x` | a value that does not depend on the inputs' elements |
//! | `0.5` | a float in the file that has no axes and is this to the precision of its type |
//! | `a \| b` | either, the first by choice |

use smallvec::SmallVec;

use super::Fact;
use crate::graph::{Id, Node};

pub enum Pattern {
    Node { op: &'static str, inputs: Vec<Pattern>, is_open: bool },
    Bound(&'static str, Box<Pattern>),
    Either(Box<[Pattern; 2]>),
    Number(f64),
    NotData,
    Any,
}

/// The value that each name in a pattern stands for.
#[derive(Clone, Default)]
pub struct Bindings(SmallVec<(&'static str, Id), 8>);

impl Bindings {
    pub fn get(&self, name: &str) -> Option<Id> {
        self.0.iter().find(|(own, _)| *own == name).map(|&(_, id)| id)
    }
}

/// Where patterns are looked for.
pub struct Haystack<'a> {
    pub facts: &'a [Fact],
    pub writer: &'a dyn Fn(Id) -> Option<&'a Node>,
}

impl Pattern {
    pub fn parse(mut text: &'static str) -> Pattern {
        let pattern = Pattern::alternatives(&mut text);
        assert!(text.trim().is_empty(), "a pattern ends in `{text}`");
        pattern
    }

    fn alternatives(text: &mut &'static str) -> Pattern {
        let first = Pattern::term(text);
        if eat(text, "|") { Pattern::Either(Box::new([first, Pattern::alternatives(text)])) } else { first }
    }

    fn term(text: &mut &'static str) -> Pattern {
        let is_fixed = eat(text, "#");
        let end = text.find(|c: char| !c.is_alphanumeric() && !".-".contains(c)).unwrap_or(text.len());
        let word;
        (word, *text) = text.split_at(end);
        if eat(text, "(") {
            let (mut inputs, mut is_open) = (Vec::new(), false);
            while !eat(text, ")") {
                assert!(!text.is_empty(), "a pattern lacks a bracket");
                if eat(text, "..") {
                    is_open = true
                } else {
                    inputs.push(Pattern::alternatives(text))
                }
                eat(text, ",");
            }
            return Pattern::Node { op: word, inputs, is_open };
        }
        let inner = match word.parse() {
            Ok(number) => return Pattern::Number(number),
            _ if eat(text, ":") => Pattern::term(text),
            _ if is_fixed => Pattern::NotData,
            _ => Pattern::Any,
        };
        Pattern::Bound(word, Box::new(inner))
    }

    /// Calls `then` with each way in which the value matches, until it accepts one.
    pub fn find(&self, id: Id, within: &Haystack, bound: &mut Bindings, then: Then) -> bool {
        match self {
            Pattern::Any => then(bound),
            Pattern::NotData => !within.facts[id].is_data && then(bound),
            Pattern::Number(wanted) => {
                let scalar = within.facts[id].constant.as_ref().filter(|array| array.tensor.rank() == 0);
                let error = if scalar.is_some_and(|array| array.tensor.dtype().size() == 2) { 4e-3 } else { 1e-6 };
                let number = scalar.and_then(|array| array.known_number());
                number.is_some_and(|number| (number - wanted).abs() <= error * wanted.abs()) && then(bound)
            }
            Pattern::Either(options) => options.iter().any(|option| option.find(id, within, bound, then)),
            Pattern::Bound(name, inner) => {
                if bound.get(name).is_some_and(|earlier| earlier != id) {
                    return false;
                }
                bound.0.push((name, id));
                inner.find(id, within, bound, then) || (bound.0.pop(), false).1
            }
            Pattern::Node { op, inputs, is_open } => {
                let Some(node) = (within.writer)(id).filter(|node| node.op.name == *op) else { return false };
                let (given, commutes) = (&node.inputs[..], matches!(*op, "Add" | "Mul"));
                (*is_open || given.iter().skip(inputs.len()).all(Option::is_none))
                    && (all(inputs, given, within, bound, then)
                        || commutes && all(inputs, &[given[1], given[0]], within, bound, then))
            }
        }
    }
}

type Then<'a> = &'a mut dyn FnMut(&mut Bindings) -> bool;

fn all(patterns: &[Pattern], ids: &[Option<Id>], within: &Haystack, bound: &mut Bindings, then: Then) -> bool {
    match (patterns, ids) {
        ([], _) => then(bound),
        ([first, rest @ ..], [Some(id), others @ ..]) => {
            first.find(*id, within, bound, &mut |bound| all(rest, others, within, bound, then))
        }
        _ => false,
    }
}

/// Takes `token` from the front of the text if it is there.
fn eat(text: &mut &'static str, token: &str) -> bool {
    *text = text.trim_start();
    text.strip_prefix(token).map(|rest| *text = rest.trim_start()).is_some()
}
