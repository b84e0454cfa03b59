//! Operations that are made of many others, as one node.
//!
//! Building and tracing cost the host time for each node, in every evaluation. A composite's nodes are built once for
//! each list of operand types, and are put into a graph only when it needs a new plan, so they fuse like any others.

use std::any::{Any, TypeId};
use std::hash::{Hash, Hasher};
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHasher};
use tilewright_graph::{Error, Graph, NodeId, Op, Sizes, Type};

use crate::Tensor;
use crate::tensor::{Recipe, Source};
use crate::trace::Trace;

/// The latest used, by a fingerprint that only finds a candidate.
static TEMPLATES: LazyLock<Mutex<LruCache<u64, Arc<Template>, FxBuildHasher>>> =
    LazyLock::new(|| Mutex::new(LruCache::with_hasher(NonZeroUsize::new(1024).unwrap(), FxBuildHasher)));

/// A graph with one output, whose first nodes stand for a composite's operands.
pub(crate) struct Template {
    /// No other has it.
    id: u64,
    /// Its builder's type and parameters.
    origin: Box<dyn Any + Send + Sync>,
    operands: usize,
    graph: Graph,
}

impl Template {
    /// Adds its nodes to a graph, and returns the result.
    pub fn inline(&self, graph: &mut Graph, mut ids: Sizes) -> NodeId {
        for node in &self.graph.nodes()[self.operands..] {
            let operands = node.operands.iter().map(|&id| ids[id]).collect();
            ids.push(graph.push_checked(tilewright_graph::Node { operands, ..node.clone() }));
        }
        ids[self.graph.outputs()[0]]
    }

    pub fn nodes(&self) -> usize {
        self.graph.nodes().len() - self.operands
    }

    fn result(&self) -> &Type {
        &self.graph.nodes()[self.graph.outputs()[0]].ty
    }

    fn takes(&self, operands: &[&Tensor]) -> bool {
        let fits = |(operand, node): (&&Tensor, &tilewright_graph::Node)| operand.node().is_ok_and(|x| x.ty == node.ty);
        self.operands == operands.len() && operands.iter().zip(self.graph.nodes()).all(fits)
    }
}

impl PartialEq for Template {
    fn eq(&self, other: &Template) -> bool {
        self.id == other.id
    }
}

impl Eq for Template {}

impl Hash for Template {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl Tensor {
    /// What `build` gives for these operands. It captures nothing, and makes no tensor from host data.
    #[track_caller]
    pub(crate) fn composite<const N: usize, P, F>(operands: [&Tensor; N], parameters: P, build: F) -> Tensor
    where
        P: Copy + Eq + Hash + Send + Sync + 'static,
        F: FnOnce(&[Tensor; N], P) -> Tensor + 'static,
    {
        const { assert!(size_of::<F>() == 0, "what a builder captures would not be part of its template's key") };
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Tensor::attempt(|| {
            let (origin, mut hasher) = ((TypeId::of::<F>(), parameters), FxHasher::default());
            origin.hash(&mut hasher);
            operands.iter().try_for_each(|operand| operand.node().map(|node| node.ty.hash(&mut hasher)))?;
            let fits = |found: &&Arc<Template>| found.origin.downcast_ref() == Some(&origin) && found.takes(&operands);
            let known = TEMPLATES.lock().get(&hasher.finish()).filter(fits).cloned();
            let template = match known {
                Some(template) => template,
                None => {
                    let feeds = operands.map(|operand| Tensor::placeholder(operand.dtype(), operand.shape()));
                    // A mistake is the caller's, not that of the builder's line.
                    let trace = Trace::new(&feeds.each_ref(), &[&build(&feeds, parameters)]);
                    let graph =
                        trace.map_err(|error| if let Error::At(_, cause) = error { *cause } else { error })?.graph()?;
                    let is_closed = graph.nodes()[N..].iter().all(|node| !matches!(node.op, Op::Input(..)));
                    assert!(is_closed, "a composite's builder reads only its operands");
                    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
                    let made = Arc::new(Template { id, origin: Box::new(origin), operands: N, graph });
                    // Another thread's comes first, so that both share a plan.
                    let mut templates = TEMPLATES.lock();
                    let template = templates.get(&hasher.finish()).filter(fits).cloned().unwrap_or(made);
                    templates.put(hasher.finish(), template.clone());
                    template
                }
            };
            let source = Source::pending(&operands)?;
            Ok(Tensor::computed(template.result().clone(), Recipe::Composite(template), source))
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Tensor, plan};

    fn scaled(x: &Tensor, y: &Tensor, factor: i32) -> Tensor {
        Tensor::composite([x, y], factor, |[x, y], factor| (x - y) * factor)
    }

    #[test]
    fn a_composite_is_keyed_by_its_parameters_and_types_and_still_fuses() {
        let (x, y) = (Tensor::from([5f32, 7.0]), Tensor::from([1f32]));
        for _ in 0..2 {
            assert_eq!(scaled(&x, &y, 2).to_vec::<f32>().unwrap(), [8.0, 12.0]);
            assert_eq!(scaled(&x, &y, 3).to_vec::<f32>().unwrap(), [12.0, 18.0]);
            assert_eq!(scaled(&y, &x, 3).to_vec::<f32>().unwrap(), [-12.0, -18.0]);
            assert_eq!(scaled(&x, &x, 3).to_vec::<f32>().unwrap(), [0.0, 0.0]);
            assert_eq!(scaled(&x.cast(DType::I32), &y.cast(DType::I32), 3).to_vec::<i32>().unwrap(), [12, 18]);
        }
        assert_eq!(plan(&[&scaled(&x.exp(), &x, 2).silu()]).unwrap().steps.len(), 1);
    }
}
