//! A device's cache of plans.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use tilewright_graph::{Backend, Executable, Fusion, Plan, Result};
use tilewright_kernel::{Recent, Tally};

use crate::tile::Launch;
use crate::trace::{Signature, Trace};

/// The most plans that are kept, and the most nodes in their graphs. The latest always stays.
const MAX_PLANS: usize = 256;
const MAX_NODES: usize = 1 << 19;

pub(crate) struct Plans {
    entries: Recent<Cached>,
    /// The plans of users' kernels that are launched on their own, which are found without a graph.
    pub launches: Recent<Launch>,
    pub hits: Tally,
}

/// A fingerprint only finds a candidate; these decide.
struct Cached {
    signature: Signature,
    fusion: Fusion,
    executable: Arc<dyn Executable>,
}

fn hash(trace: &Trace, fusion: Fusion) -> u64 {
    FxBuildHasher.hash_one((trace.fingerprint(), fusion))
}

impl Plans {
    pub fn new() -> Plans {
        Plans {
            entries: Recent::new(MAX_PLANS, MAX_NODES),
            launches: Recent::new(MAX_PLANS, usize::MAX),
            hits: Tally::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.entries.count()
    }

    #[inline]
    pub fn hit(&self) {
        self.hits.add();
        tracing::trace!("memory hit for a whole plan");
    }

    pub fn find(&self, trace: &Trace, fusion: Fusion) -> Option<Arc<dyn Executable>> {
        self.entries.find(hash(trace, fusion), |cached| {
            (cached.fusion == fusion && trace.has(&cached.signature)).then(|| cached.executable.clone())
        })
    }

    /// The trace's plan, which is made and loaded if no equal graph has one.
    pub fn get(&self, trace: &Trace, fusion: Fusion, backend: &dyn Backend) -> Result<Arc<dyn Executable>> {
        if let Some(executable) = self.find(trace, fusion) {
            self.hit();
            return Ok(executable);
        }
        let graph = trace.graph()?;
        let nodes = graph.nodes().len();
        tracing::debug!(nodes, "planning: no cached plan has these operations, constants and input types");
        let executable = backend.load(Arc::new(Plan::within(&graph, fusion, backend.limits())?))?;
        let cached = Cached { signature: trace.signature(), fusion, executable: executable.clone() };
        self.entries.insert(hash(trace, fusion), cached, nodes);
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
