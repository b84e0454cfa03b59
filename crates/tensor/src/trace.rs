//! The operations behind some tensors, in an order that is the same for equal graphs.
//!
//! A trace is enough to find a cached plan: it borrows the nodes' ops and types, and allocates a few lists however
//! many nodes there are. A [`Graph`] is built only when there is no plan.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};
use smallvec::SmallVec;
use tilewright_graph::{Graph, NodeId, Op, Result, Role};

use crate::tensor::{Node, Source};
use crate::{Device, Tensor};

/// The nodes that a trace has room for at first.
const ROOM: usize = 24;

pub(crate) struct Trace {
    /// Operands first. They are held, so that no address is reused while another thread evaluates part of the graph.
    entries: Vec<(Arc<Node>, Entry)>,
    /// The entries' operands, and then the outputs.
    ids: Vec<NodeId>,
    outputs: Range<usize>,
}

enum Entry {
    Input(Role),
    /// Where its operands are among the ids.
    Computed(Range<usize>),
}

enum Visit {
    Enter(Arc<Node>, Role),
    /// With its number of operands, all of which have been visited.
    Leave(Arc<Node>, usize),
}

impl Trace {
    /// `feeds` become the first inputs, whether they are used or not. An output is computed even if it is a weight.
    pub fn new(feeds: &[&Tensor], outputs: &[&Tensor]) -> Result<Trace> {
        let (mut entries, mut ids) = (Vec::with_capacity(ROOM), Vec::with_capacity(2 * ROOM));
        let mut known = FxHashMap::<*const Node, NodeId>::with_capacity_and_hasher(ROOM, FxBuildHasher);
        // What is still to visit, and the ids that wait for the node that reads them.
        let (mut visits, mut found) = (Vec::with_capacity(ROOM), SmallVec::<[NodeId; ROOM]>::new());
        for (index, tensor) in feeds.iter().chain(outputs).enumerate() {
            let is_computed = index >= feeds.len() && tensor.role == Role::Weight && tensor.is_pending();
            visits.push(Visit::Enter(tensor.node()?.clone(), if is_computed { Role::Data } else { tensor.role }));
            while let Some(visit) = visits.pop() {
                let (node, entry) = match visit {
                    Visit::Leave(node, count) => {
                        ids.extend_from_slice(&found[found.len() - count..]);
                        found.truncate(found.len() - count);
                        (node, Entry::Computed(ids.len() - count..ids.len()))
                    }
                    Visit::Enter(node, role) => {
                        if let Some(&id) = known.get(&Arc::as_ptr(&node)) {
                            found.push(id);
                            continue;
                        } else if role == Role::Data
                            && let Source::Pending(operands) = &*node.source.lock()
                        {
                            visits.push(Visit::Leave(node.clone(), operands.len()));
                            visits.extend(operands.iter().rev().map(|(node, role)| Visit::Enter(node.clone(), *role)));
                            continue;
                        }
                        (node, Entry::Input(role))
                    }
                };
                known.insert(Arc::as_ptr(&node), entries.len());
                found.push(entries.len());
                entries.push((node, entry));
            }
        }
        ids.extend_from_slice(&found[feeds.len()..]);
        Ok(Trace { entries, outputs: ids.len() - outputs.len()..ids.len(), ids })
    }

    pub fn of(outputs: &[&Tensor]) -> Result<Trace> {
        Trace::new(&[], outputs)
    }

    /// The graph's inputs, in order.
    pub fn inputs(&self) -> impl Iterator<Item = (&Arc<Node>, Role)> + Clone {
        self.entries.iter().filter_map(|(node, entry)| match entry {
            Entry::Input(role) => Some((node, *role)),
            Entry::Computed(_) => None,
        })
    }

    /// The device that last received the first input that is on one. State cannot move, so it comes first.
    pub fn home(&self) -> Option<Device> {
        self.inputs().filter(|&(_, role)| role == Role::State).chain(self.inputs()).find_map(|(node, _)| node.home())
    }

    /// Equal for equal graphs.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = FxHasher::default();
        for (node, entry) in &self.entries {
            match entry {
                Entry::Input(role) => (&node.ty, role).hash(&mut hasher),
                Entry::Computed(_) => node.op.hash(&mut hasher),
            }
        }
        self.ids.hash(&mut hasher);
        hasher.finish()
    }

    /// Whether [`Trace::graph`] would equal this one. Ops and inputs decide all other types.
    pub fn is(&self, graph: &Graph) -> bool {
        let same = |((node, entry), other): (&(Arc<Node>, Entry), &tilewright_graph::Node)| match (entry, &other.op) {
            (Entry::Input(role), Op::Input(ty, other_role)) => role == other_role && node.ty == *ty,
            (Entry::Input(_), _) => false,
            (Entry::Computed(at), op) => node.op.as_ref() == Some(op) && self.ids[at.clone()] == other.operands,
        };
        self.entries.len() == graph.nodes().len()
            && self.ids[self.outputs.clone()] == *graph.outputs()
            && self.entries.iter().zip(graph.nodes()).all(same)
    }

    pub fn graph(&self) -> Result<Graph> {
        let mut graph = Graph::default();
        for (node, entry) in &self.entries {
            match entry {
                Entry::Input(role) => graph.push(Op::Input(node.ty.clone(), *role), Vec::new()),
                Entry::Computed(at) => {
                    graph.push(node.op.clone().expect("a pending node has an op"), self.ids[at.clone()].into())
                }
            }?;
        }
        graph.finish(self.ids[self.outputs.clone()].into()).map(|()| graph)
    }
}
