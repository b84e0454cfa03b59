//! A device's cache of plans.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use tilewright_graph::{Backend, Executable, Fusion, Limits, Plan, Result};
use tilewright_kernel::{Recent, Tally};

use crate::tile::Launch;
use crate::trace::{Signature, Trace};

/// The most plans that are kept, and the most nodes in their graphs. The latest always stays.
const MAX_PLANS: usize = 256;
const MAX_NODES: usize = 1 << 19;

pub(crate) struct Plans {
    entries: PlanMap<Arc<dyn Executable>>,
    /// The plans of users' kernels that are launched on their own, which are found without a graph.
    pub launches: Recent<Launch>,
    pub hits: Tally,
}

/// A value for each of the latest graphs.
pub(crate) struct PlanMap<V>(Recent<Cached<V>>);

/// A fingerprint only finds a candidate; these decide.
struct Cached<V> {
    signature: Signature,
    fusion: Fusion,
    value: V,
}

fn hash(trace: &Trace, fusion: Fusion) -> u64 {
    FxBuildHasher.hash_one((trace.fingerprint, fusion))
}

impl<V: Clone> PlanMap<V> {
    pub fn new() -> Self {
        PlanMap(Recent::new(MAX_PLANS, MAX_NODES))
    }

    pub fn find(&self, trace: &Trace, fusion: Fusion) -> Option<V> {
        self.0.find(hash(trace, fusion), |cached| {
            (cached.fusion == fusion && trace.has(&cached.signature)).then(|| cached.value.clone())
        })
    }

    pub fn insert(&self, trace: &Trace, fusion: Fusion, value: V, nodes: usize) {
        self.0.insert(hash(trace, fusion), Cached { signature: trace.signature(), fusion, value }, nodes);
    }
}

/// A plan, and the number of nodes in its graph.
pub(crate) struct Planned {
    pub plan: Arc<Plan>,
    pub nodes: usize,
}

impl Planned {
    pub fn of(trace: &Trace, fusion: Fusion, limits: Limits) -> Result<Planned> {
        let graph = trace.graph()?;
        let nodes = graph.nodes().len();
        tracing::debug!(nodes, "planning: no cached plan has these operations, constants and input types");
        Ok(Planned { plan: Arc::new(Plan::within(&graph, fusion, limits)?), nodes })
    }
}

impl Plans {
    pub fn new() -> Plans {
        Plans { entries: PlanMap::new(), launches: Recent::new(MAX_PLANS, usize::MAX), hits: Tally::default() }
    }

    pub fn len(&self) -> usize {
        self.entries.0.count()
    }

    #[inline]
    pub fn hit(&self) {
        self.hits.add();
        tracing::trace!("memory hit for a whole plan");
    }

    pub fn find(&self, trace: &Trace, fusion: Fusion) -> Option<Arc<dyn Executable>> {
        self.entries.find(trace, fusion)
    }

    /// The trace's plan, which is loaded if no equal graph has one, and first made unless one without limits is given and will do.
    pub fn get(
        &self,
        trace: &Trace,
        fusion: Fusion,
        backend: &dyn Backend,
        given: Option<&Planned>,
    ) -> Result<Arc<dyn Executable>> {
        if let Some(executable) = self.find(trace, fusion) {
            self.hit();
            return Ok(executable);
        }
        let Planned { plan, nodes } = match given.filter(|_| backend.limits() == Limits::NONE) {
            Some(planned) => planned,
            None => &Planned::of(trace, fusion, backend.limits())?,
        };
        let executable = backend.load(plan.clone())?;
        self.entries.insert(trace, fusion, executable.clone(), *nodes);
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
