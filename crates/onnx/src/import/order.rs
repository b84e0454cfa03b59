//! The order of a graph's nodes, and the lives of its values.

use rustc_hash::{FxHashMap, FxHashSet};

use super::proto;
use crate::graph::{Graph, Id};

/// The nodes, each after those that it reads, as converters do not always leave them. A cycle stays out of order.
pub fn sorted(nodes: &[proto::Node]) -> Vec<&proto::Node> {
    let outputs = nodes.iter().enumerate().flat_map(|(at, node)| node.outputs.iter().map(move |name| (&**name, at)));
    let writers: FxHashMap<&str, usize> = outputs.filter(|(name, _)| !name.is_empty()).collect();
    let (mut order, mut is_seen, mut names) = (Vec::with_capacity(nodes.len()), vec![false; nodes.len()], Vec::new());
    // Each node, and whether those that it reads have been placed.
    let mut visits: Vec<_> = (0..nodes.len()).rev().map(|at| (at, false)).collect();
    while let Some((at, is_ready)) = visits.pop() {
        if is_ready {
            order.push(&nodes[at]);
        } else if !std::mem::replace(&mut is_seen[at], true) {
            visits.push((at, true));
            reads(&nodes[at], &mut names);
            visits.extend(names.drain(..).filter_map(|name| writers.get(name)).map(|&writer| (writer, false)));
        }
    }
    order
}

/// Adds the names that a node and its graphs take from outside.
fn reads<'a>(node: &'a proto::Node, names: &mut Vec<&'a str>) {
    names.extend(node.inputs.iter().map(String::as_str));
    for graph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
        let mut inner = Vec::from_iter(graph.outputs.iter().map(|info| info.name.as_str()));
        graph.nodes.iter().for_each(|node| reads(node, &mut inner));
        let own = graph.nodes.iter().flat_map(|node| &node.outputs).chain(graph.inputs.iter().map(|info| &info.name));
        let own: FxHashSet<&str> = own.chain(graph.initializers.iter().map(|t| &t.name)).map(String::as_str).collect();
        names.extend(inner.into_iter().filter(|name| !own.contains(name)));
    }
}

/// Removes the nodes that no output needs, and notes where each value is last read. Its own ids start at `first`.
pub fn trim(graph: &mut Graph, first: Id, is_constant: impl Fn(Id) -> bool) {
    let mut needed: FxHashSet<Id> = graph.outputs.iter().copied().collect();
    let is_own = |id: &Id| *id >= first && !is_constant(*id);
    graph.leftovers = needed.iter().chain(&graph.inputs).copied().filter(is_own).collect();
    graph.nodes.reverse();
    graph.nodes.retain_mut(|node| {
        if !node.outputs.iter().flatten().any(|id| needed.contains(id)) {
            return false;
        }
        let touched = node.outputs.iter().flatten().copied().chain(node.reads());
        node.drops = touched.filter(|&id| needed.insert(id)).filter(is_own).collect();
        true
    });
    graph.nodes.reverse();
    graph.captures = needed.into_iter().filter(|&id| id < first).collect();
}
