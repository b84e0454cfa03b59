//! Gives every intermediate value an offset in one arena, reusing the room of values that are no longer needed.

use std::collections::BTreeMap;

use crate::{Place, Step, Value};

/// Every value starts at a multiple of this many bytes.
pub const ALIGNMENT: usize = 256;

/// Free ranges by their start, and the arena's size so far.
#[derive(Default)]
struct Arena {
    free: BTreeMap<usize, usize>,
    size: usize,
}

impl Arena {
    fn take(&mut self, bytes: usize) -> usize {
        // The first range that fits, or one at the end, which can grow.
        let found = self.free.iter().find(|&(start, &len)| len >= bytes || start + len == self.size);
        let (start, len) = found.map_or((self.size, 0), |(&start, &len)| (start, len));
        self.free.remove(&start);
        if len > bytes {
            self.free.insert(start + bytes, len - bytes);
        }
        self.size = self.size.max(start.saturating_add(bytes));
        start
    }

    fn give_back(&mut self, start: usize, bytes: usize) {
        let len = bytes + self.free.remove(&start.saturating_add(bytes)).unwrap_or(0);
        match self.free.range_mut(..start).next_back() {
            Some((before, room)) if before + *room == start => *room += len,
            _ => _ = self.free.insert(start, len),
        }
    }
}

/// Places the values and returns the arena's size. A step's outputs never overlap its other values.
pub(crate) fn place(values: &mut [Value], steps: &[Step]) -> usize {
    let mut last_use = vec![0; values.len()];
    for (at, step) in steps.iter().enumerate() {
        step.inputs.iter().chain(&step.outputs).for_each(|&value| last_use[value] = at);
    }
    let room = |value: &Value| value.ty.bytes().next_multiple_of(ALIGNMENT);
    let (mut arena, mut is_live) = (Arena::default(), vec![false; values.len()]);
    for (at, step) in steps.iter().enumerate() {
        for &value in &step.outputs {
            if matches!(values[value].place, Place::Arena(_)) && !std::mem::replace(&mut is_live[value], true) {
                values[value].place = Place::Arena(arena.take(room(&values[value])));
            }
        }
        for &value in step.inputs.iter().chain(&step.outputs).filter(|&&value| last_use[value] == at) {
            if let Place::Arena(start) = values[value].place
                && std::mem::take(&mut is_live[value])
            {
                arena.give_back(start, room(&values[value]));
            }
        }
    }
    arena.size
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Arena;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn live_ranges_never_overlap_and_all_room_comes_back(script in prop::collection::vec((1..9usize, 0..9usize), 1..60)) {
            let (mut arena, mut live) = (Arena::default(), Vec::<(usize, usize)>::new());
            for (bytes, victim) in script {
                let start = arena.take(bytes);
                prop_assert!(live.iter().all(|&(other, len)| start + bytes <= other || other + len <= start));
                live.push((start, bytes));
                if victim < live.len() {
                    let (start, bytes) = live.swap_remove(victim);
                    arena.give_back(start, bytes);
                }
            }
            live.into_iter().for_each(|(start, bytes)| arena.give_back(start, bytes));
            prop_assert_eq!(Vec::from_iter(arena.free), [(0, arena.size)]);
        }
    }
}
