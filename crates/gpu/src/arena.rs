//! The memory of one run's intermediate values, and after it room for what one step's launches hand to each other.

use std::collections::BTreeMap;

use tilewright_graph::{ALIGNMENT, Limits, Place, Plan, Result};
use tilewright_kernel::{Binding, Driver, Residence};

use crate::backend::Context;
use crate::kernels::{Recipe, Slot};

pub(crate) struct Arena {
    /// Where the steps' room starts.
    pub scratch: usize,
    /// Each allocation's size, by the offset that it stands for.
    parts: Vec<(usize, usize)>,
}

impl Arena {
    /// It is one allocation if a binding can hold that. Otherwise a value could lie across two bindings, so each offset
    /// gets its own: values that share one are never alive together.
    pub fn new<'a>(plan: &Plan, recipes: impl Iterator<Item = &'a Recipe> + Clone, limits: Limits) -> Arena {
        let scratch = plan.arena_bytes.next_multiple_of(ALIGNMENT);
        let whole = scratch + recipes.clone().map(|recipe| recipe.scratch_bytes).max().unwrap_or(0);
        if whole <= limits.binding_bytes {
            return Arena { scratch, parts: vec![(0, whole)] };
        }
        let used = plan.steps.iter().flat_map(|step| &step.outputs).map(|&value| &plan.values[value]);
        let values = used.filter_map(|value| match value.place {
            Place::Arena(offset) => Some((offset, value.ty.bytes())),
            _ => None,
        });
        let regions = recipes.flat_map(|recipe| &recipe.slots).filter_map(|slot| match slot {
            Slot::Scratch(region) => Some((scratch + region.offset, region.bytes)),
            _ => None,
        });
        let mut parts = BTreeMap::from([(0, 0)]);
        for (offset, bytes) in values.chain(regions) {
            parts.entry(offset).and_modify(|largest| *largest = bytes.max(*largest)).or_insert(bytes);
        }
        Arena { scratch, parts: parts.into_iter().collect() }
    }

    /// New memory, as a function from an offset and a size to their binding.
    pub fn allocate<D: Driver>(&self, context: &Context<D>) -> Result<impl Fn(usize, usize) -> Binding<D>> {
        let parts = self.parts.iter().map(|&(_, bytes)| context.allocate(bytes, Residence::Device));
        let parts: Vec<_> = parts.collect::<Result<_>>()?;
        Ok(move |offset, bytes| {
            let index = self.parts.partition_point(|&(start, _)| start <= offset) - 1;
            Binding { offset: offset - self.parts[index].0, bytes, ..parts[index].clone() }
        })
    }
}
