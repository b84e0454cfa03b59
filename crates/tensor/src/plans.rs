//! A device's cache of plans.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tilewright_graph::{Backend, Executable, Fusion, Graph, Plan, Result};

use crate::trace::Trace;

/// The most plans that are kept, and the most nodes in their graphs. The latest always stays.
const MAX_PLANS: usize = 256;
const MAX_NODES: usize = 1 << 19;

pub(crate) struct Plans(Mutex<Cache>);

struct Cache {
    /// A fingerprint only finds a candidate; its graph decides.
    entries: LruCache<(u64, Fusion), (Graph, Arc<dyn Executable>), FxBuildHasher>,
    nodes: usize,
}

impl Plans {
    pub fn new() -> Plans {
        Plans(Mutex::new(Cache { entries: LruCache::unbounded_with_hasher(FxBuildHasher), nodes: 0 }))
    }

    pub fn len(&self) -> usize {
        self.0.lock().entries.len()
    }

    /// The trace's plan, which is made and loaded if no equal graph has one.
    pub fn get(&self, trace: &Trace, fusion: Fusion, backend: &dyn Backend) -> Result<Arc<dyn Executable>> {
        let key = (trace.fingerprint(), fusion);
        if let Some((_, executable)) = self.0.lock().entries.get(&key).filter(|(graph, _)| trace.is(graph)) {
            return Ok(executable.clone());
        }
        let graph = trace.graph()?;
        let executable = backend.load(Arc::new(Plan::new(&graph, fusion)?))?;

        let size = |entry: Option<(Graph, _)>| entry.map_or(0, |(graph, _)| graph.nodes().len());
        let Cache { entries, nodes } = &mut *self.0.lock();
        *nodes += graph.nodes().len();
        *nodes -= size(entries.put(key, (graph, executable.clone())));
        while entries.len() > MAX_PLANS || *nodes > MAX_NODES && entries.len() > 1 {
            *nodes -= size(entries.pop_lru().map(|(_, entry)| entry));
        }
        Ok(executable)
    }
}

#[cfg(test)]
mod tests {
    use crate::trace::Trace;
    use crate::{DType, Tensor};

    #[test]
    fn a_trace_is_its_own_graph_and_no_other() {
        let input = |dtype, size| Tensor::placeholder(dtype, [size, size]);
        let (x, y) = (input(DType::F32, 2), input(DType::F32, 2));
        let (sum, weight) = (&x + &y, y.clone().into_weight());
        let lists = [
            vec![sum.clone()],
            vec![sum.clone(), sum.clone()],
            vec![sum.clone(), x.clone()],
            vec![x.clone(), sum.clone()],
            vec![&sum - &x],
            vec![&sum - &y],
            vec![&x + &x],
            vec![&x + weight],
            vec![&x + 0.0],
            vec![&x + -0.0],
            vec![x.exp()],
            vec![input(DType::F16, 2).exp()],
            vec![input(DType::F32, 3).exp()],
            vec![x.permute([1, 0]).exp()],
        ];
        let traces = lists.map(|list| Trace::of(&Vec::from_iter(&list)).unwrap());
        for (i, trace) in traces.iter().enumerate() {
            for (j, other) in traces.iter().enumerate() {
                assert_eq!(trace.is(&other.graph().unwrap()), i == j, "{i} and {j}");
            }
        }
    }
}
