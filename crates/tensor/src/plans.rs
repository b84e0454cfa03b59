//! A device's cache of plans.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tilewright_graph::{Backend, Executable, Fusion, Plan, Result};

use crate::trace::{Signature, Trace};

/// The most plans that are kept, and the most nodes in their graphs. The latest always stays.
const MAX_PLANS: usize = 256;
const MAX_NODES: usize = 1 << 19;

pub(crate) struct Plans(Mutex<Cache>);

struct Cache {
    /// A fingerprint only finds a candidate; its signature decides.
    entries: LruCache<(u64, Fusion), Cached, FxBuildHasher>,
    nodes: usize,
}

struct Cached {
    signature: Signature,
    executable: Arc<dyn Executable>,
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
        if let Some(cached) = self.0.lock().entries.get(&key).filter(|cached| trace.has(&cached.signature)) {
            return Ok(cached.executable.clone());
        }
        let graph = trace.graph()?;
        let executable = backend.load(Arc::new(Plan::new(&graph, fusion)?))?;

        let cached =
            Cached { signature: trace.signature(), executable: executable.clone(), nodes: graph.nodes().len() };
        let size = |entry: Option<Cached>| entry.map_or(0, |cached| cached.nodes);
        let Cache { entries, nodes } = &mut *self.0.lock();
        *nodes += cached.nodes;
        *nodes -= size(entries.put(key, cached));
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
            vec![x.silu()],
            vec![x.gelu()],
            vec![input(DType::F16, 2).silu()],
            vec![input(DType::F16, 2).exp()],
            vec![input(DType::F32, 3).exp()],
            vec![x.permute([1, 0]).exp()],
        ];
        let traces = lists.map(|list| Trace::of(&Vec::from_iter(&list)).unwrap());
        for (i, trace) in traces.iter().enumerate() {
            for (j, other) in traces.iter().enumerate() {
                assert_eq!(trace.has(&other.signature()), i == j, "{i} and {j}");
            }
        }
    }
}
