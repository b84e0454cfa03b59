//! The operations behind some tensors, in an order that is the same for equal graphs.
//!
//! A trace is enough to find a cached plan: it borrows the nodes' ops and types, and allocates a few lists however
//! many nodes there are. A [`Graph`] is built only when there is no plan.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};
use smallvec::SmallVec;
use tilewright_graph::{Graph, NodeId, Op, Result, Role, Sizes, Type};

use crate::tensor::{Node, Recipe, Source};
use crate::{Device, Tensor};

/// The nodes that a trace has room for at first.
const ROOM: usize = 24;
const LARGE: usize = 512;

pub(crate) struct Trace {
    /// Operands first. They are held, so that no address is reused while another thread evaluates part of the graph.
    entries: Vec<(Arc<Node>, Entry)>,
    /// The entries' operands, and then the outputs.
    ids: Vec<NodeId>,
    outputs: Range<usize>,
    /// Equal for equal signatures.
    pub fingerprint: u64,
}

enum Entry {
    Input(Role),
    /// Where its operands are among the ids.
    Computed(Range<usize>),
}

/// All that decides a trace's graph, without its tensors. Inputs and recipes decide the other types.
pub(crate) struct Signature {
    /// Each different part once, since a model's layers repeat them, and which of those each entry has.
    parts: Vec<Part>,
    order: Vec<u32>,
    ids: Vec<u32>,
}

enum Part {
    Input(Type, Role),
    /// With its number of operands.
    Computed(Option<Recipe>, usize),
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
        let mut hasher = FxHasher::default();
        // What is still to visit, and the ids that wait for the node that reads them.
        let (mut visits, mut found) = (Vec::with_capacity(ROOM), SmallVec::<NodeId, ROOM>::new());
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
                match entry {
                    Entry::Input(role) => (&node.ty, role).hash(&mut hasher),
                    Entry::Computed(_) => node.recipe.hash(&mut hasher),
                }
                // A graph that outgrows the first room is seldom small.
                if entries.len() == 2 * ROOM {
                    known.reserve(LARGE);
                    entries.reserve(LARGE);
                    ids.reserve(2 * LARGE);
                }
                known.insert(Arc::as_ptr(&node), entries.len());
                found.push(entries.len());
                entries.push((node, entry));
            }
        }
        ids.extend_from_slice(&found[feeds.len()..]);
        ids.hash(&mut hasher);
        Ok(Trace { entries, outputs: ids.len() - outputs.len()..ids.len(), ids, fingerprint: hasher.finish() })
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

    pub fn signature(&self) -> Signature {
        let (mut parts, mut known) = (Vec::new(), FxHashMap::with_capacity_and_hasher(ROOM, FxBuildHasher));
        let order = self.entries.iter().map(|(node, entry)| {
            let key = match entry {
                Entry::Input(role) => Ok((&node.ty, *role)),
                Entry::Computed(at) => Err((&node.recipe, at.len())),
            };
            *known.entry(key).or_insert_with(|| {
                parts.push(match key {
                    Ok((ty, role)) => Part::Input(ty.clone(), role),
                    Err((recipe, count)) => Part::Computed(recipe.clone(), count),
                });
                parts.len() as u32 - 1
            })
        });
        Signature { order: order.collect(), parts, ids: self.ids.iter().map(|&id| id as u32).collect() }
    }

    /// Whether [`Trace::signature`] would be this one.
    pub fn has(&self, signature: &Signature) -> bool {
        let same = |((node, entry), &part): (&(Arc<Node>, Entry), &u32)| match (entry, &signature.parts[part as usize])
        {
            (Entry::Input(role), Part::Input(ty, other)) => role == other && node.ty == *ty,
            (Entry::Computed(at), Part::Computed(recipe, count)) => node.recipe == *recipe && at.len() == *count,
            _ => false,
        };
        self.entries.len() == signature.order.len()
            && self.ids.iter().copied().eq(signature.ids.iter().map(|&id| id as usize))
            && self.entries.iter().zip(&signature.order).all(same)
    }

    pub fn graph(&self) -> Result<Graph> {
        // Each entry's node in the graph, where a composite becomes many.
        let (mut graph, mut placed) = (
            Graph::with_capacity(self.entries.iter().map(|(node, _)| node.graph_nodes()).sum()),
            Vec::with_capacity(self.entries.len()),
        );
        let renumbered = |at: &Range<usize>, placed: &[NodeId]| -> Sizes {
            self.ids[at.clone()].iter().map(|&id| placed[id]).collect()
        };
        for (node, entry) in &self.entries {
            let (op, operands) = match (entry, &node.recipe) {
                (Entry::Input(role), _) => (Op::Input(node.ty.clone(), *role), Sizes::new()),
                (Entry::Computed(at), Some(Recipe::Op(op))) => (op.clone(), renumbered(at, &placed)),
                (Entry::Computed(at), Some(Recipe::Composite(template))) => {
                    placed.push(template.inline(&mut graph, renumbered(at, &placed)));
                    continue;
                }
                (Entry::Computed(_), None) => unreachable!("a pending node has a recipe"),
            };
            placed.push(graph.push_checked(tilewright_graph::Node { op, operands, ty: node.ty.clone() }));
        }
        graph.finish(renumbered(&self.outputs, &placed).to_vec()).map(|()| graph)
    }
}
