//! Turns a plan's steps into launches.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_graph::{Place, Plan, Result, Role, ensure};
use tilewright_kernel::{Capabilities, Kernel};

use crate::kernels::{self, Input, MAX_SIZE, Recipe, Site};

/// Each step's launches. Steps that do the same work share them.
pub(crate) fn recipes(plan: &Plan, capabilities: Capabilities) -> Result<Vec<Arc<[Recipe]>>> {
    let mut known: FxHashMap<Site, Arc<[Recipe]>> = FxHashMap::default();
    let mut recipes = Vec::with_capacity(plan.steps.len());
    for step in &plan.steps {
        for ty in step.inputs.iter().chain(&step.outputs).map(|&value| &plan.values[value].ty) {
            ensure!(
                ty.count() * ty.dtype().words() <= MAX_SIZE,
                "{ty} is too large for a GPU, where a tensor has at most {MAX_SIZE} elements, or half as many of 64 bits"
            );
        }
        let inputs = step.inputs.iter().map(|&value| &plan.values[value]).map(|value| Input {
            dtype: value.ty.dtype(),
            is_weight: value.role == Role::Weight,
            settled: matches!(value.place, Place::Input(_)),
        });
        let site = Site { work: &step.work, inputs: inputs.collect(), capabilities };
        if !known.contains_key(&site) {
            known.insert(site.clone(), kernels::build(&site)?.into());
        }
        recipes.push(known[&site].clone());
    }
    Ok(recipes)
}

/// Each kernel once, in the order of first use.
pub(crate) fn distinct(recipes: &[Arc<[Recipe]>]) -> Vec<Arc<Kernel>> {
    let mut seen = FxHashSet::default();
    let all = recipes.iter().flat_map(|step| step.iter()).map(|recipe| &recipe.kernel);
    all.filter(|kernel| seen.insert(Arc::as_ptr(kernel))).cloned().collect()
}

/// The kernels that a plan needs on a device with these capabilities.
pub fn kernels_of(plan: &Plan, capabilities: Capabilities) -> Result<Vec<Arc<Kernel>>> {
    Ok(distinct(&recipes(plan, capabilities)?))
}
