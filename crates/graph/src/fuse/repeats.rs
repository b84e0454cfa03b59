//! Computes a map once where several matmuls each have their own copy of it as their left operand.

use rustc_hash::FxHashMap;

use super::Fuser;
use crate::{Map, Work};

impl Fuser<'_> {
    /// Returns whether it found any.
    pub(super) fn share_left_operands(&mut self) -> bool {
        let (mut first, mut repeats) = (FxHashMap::<&Map, usize>::default(), Vec::new());
        for (at, draft) in self.steps.iter().enumerate().filter_map(|(at, draft)| Some((at, draft.as_ref()?))) {
            let (Work::Map(map), value) = (&draft.work, draft.outputs[0]) else { continue };
            let is_multiplied = |&reader: &usize| matches!(self.work(reader), Some(Work::Matmul(_)));
            if self.is_internal(value) && self.readers[value].iter().all(is_multiplied) {
                repeats.extend(
                    Some(*first.entry(map).or_insert(value))
                        .filter(|&kept| kept != value)
                        .map(|kept| (at, value, kept)),
                );
            }
        }
        for &(at, value, kept) in &repeats {
            self.take(at);
            for &reader in self.readers[value].clone().iter() {
                let mut draft = self.take(reader);
                draft.work.for_each_input(|input| *input = if *input == value { kept } else { *input });
                self.put(reader, draft);
            }
        }
        !repeats.is_empty()
    }
}
