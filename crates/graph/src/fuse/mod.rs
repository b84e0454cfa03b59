//! The fusion rules. They see steps, sizes and strides, and never a model.

mod attention;
mod images;
mod inline;
mod matmul;
mod repeats;

use std::collections::BTreeSet;

use crate::lower::Draft;
use crate::{Limits, Place, Sizes, Value, Work};

/// The bindings that a step's launches may need for what they hand to each other.
const SCRATCH_BINDINGS: usize = 2;

/// Steps in the order in which they run, with who writes and reads each value.
struct Fuser<'a> {
    values: &'a [Value],
    limits: Limits,
    steps: Vec<Option<Draft>>,
    writer: Vec<Option<usize>>,
    readers: Vec<Readers>,
}

/// A sorted set of steps. Most values have one or two readers, which then take no allocation.
#[derive(Clone, Default)]
struct Readers(Sizes);

impl Readers {
    fn insert(&mut self, step: usize) {
        if let Err(place) = self.0.binary_search(&step) {
            self.0.insert(place, step);
        }
    }

    fn remove(&mut self, step: usize) {
        if let Ok(place) = self.0.binary_search(&step) {
            self.0.remove(place);
        }
    }
}

impl std::ops::Deref for Readers {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

pub(crate) fn fuse(values: &[Value], drafts: Vec<Draft>, limits: Limits) -> Vec<Draft> {
    let mut fuser = Fuser {
        values,
        limits,
        steps: drafts.into_iter().map(Some).collect(),
        writer: vec![None; values.len()],
        readers: vec![Readers::default(); values.len()],
    };
    for at in 0..fuser.steps.len() {
        let draft = fuser.steps[at].take().expect("all are there at first");
        fuser.put(at, draft);
    }
    fuser.join_sibling_matmuls();
    // A map takes in all that it can before a broadcast repeats it, so that its whole cost is known by then.
    fuser.inline_maps(|map, reader| matches!(reader, Work::Map(reader) if !inline::is_repeated(map, reader)));
    fuser.inline_maps(|_, reader| matches!(reader, Work::Map(_)));
    if fuser.share_left_operands() {
        fuser.join_sibling_matmuls();
        fuser.inline_maps(|_, reader| matches!(reader, Work::Map(_)));
    }
    // Epilogues go first: they run once per element, where a prologue runs once per task.
    fuser.attach_epilogues();
    fuser.attach_to_windows();
    fuser.inline_maps(|_, _| true);
    fuser.join_heads();
    fuser.join_in_place();
    fuser.steps.into_iter().flatten().collect()
}

impl Fuser<'_> {
    fn put(&mut self, at: usize, mut draft: Draft) {
        draft.work.for_each_input(|&mut value| self.readers[value].insert(at));
        draft.outputs.iter().for_each(|&value| self.writer[value] = Some(at));
        self.steps[at] = Some(draft);
    }

    fn take(&mut self, at: usize) -> Draft {
        let mut draft = self.steps[at].take().expect("rules take only live steps");
        draft.work.for_each_input(|&mut value| self.readers[value].remove(at));
        draft
    }

    fn work(&self, at: usize) -> Option<&Work> {
        self.steps[at].as_ref().map(|draft| &draft.work)
    }

    /// Whether one launch can reach all that this work reads, and these other values.
    fn fits(&self, work: &Work, others: &[usize]) -> bool {
        if self.limits == Limits::NONE {
            return true;
        }
        let mut values = BTreeSet::from_iter(others.iter().copied());
        work.clone().for_each_input(|&mut value| _ = values.insert(value));
        let sizes = values.into_iter().map(|value| self.values[value].ty.bytes());
        self.limits.bindings_for(sizes) + SCRATCH_BINDINGS <= self.limits.bindings
    }

    /// Whether nothing outside the plan sees the value.
    fn is_internal(&self, value: usize) -> bool {
        matches!(self.values[value].place, Place::Arena(_))
    }
}
