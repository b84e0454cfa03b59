//! Freed blocks, kept so that a result costs neither a mapping nor its page faults.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use parking_lot::Mutex;

use crate::memory::Allocation;

const MAX_BYTES: usize = 512 << 20;
const MAX_BLOCKS: usize = 128;
/// What is kept even when new memory is needed. It bounds what spare blocks add to a process's peak.
const SLACK_BYTES: usize = 32 << 20;

pub static SPARE: Mutex<Spare> = Mutex::new(Spare::new());

pub struct Spare {
    /// The latest is last.
    blocks: VecDeque<Allocation>,
    bytes: usize,
}

impl Spare {
    const fn new() -> Spare {
        Spare { blocks: VecDeque::new(), bytes: 0 }
    }

    /// The latest whose size is within this range.
    pub fn take(&mut self, sizes: RangeInclusive<usize>) -> Option<Allocation> {
        let at = self.blocks.iter().rposition(|block| sizes.contains(&block.len()))?;
        self.remove(at)
    }

    pub fn keep(&mut self, block: Allocation) {
        if block.len() <= MAX_BYTES {
            self.bytes += block.len();
            self.blocks.push_back(block);
        }
        while self.bytes > MAX_BYTES || self.blocks.len() > MAX_BLOCKS {
            self.remove(0);
        }
    }

    /// Frees as much as is about to be allocated, oldest first.
    pub fn make_room(&mut self, len: usize) {
        let limit = self.bytes.saturating_sub(len).max(SLACK_BYTES);
        while self.bytes > limit {
            self.remove(0);
        }
    }

    fn remove(&mut self, at: usize) -> Option<Allocation> {
        self.blocks.remove(at).inspect(|block| self.bytes -= block.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_reused_if_they_fit_and_few_are_kept() {
        let (mut spare, block) = (Spare::new(), |len| Allocation::zeroed(len).unwrap());
        [1000, 5000].into_iter().for_each(|len| spare.keep(block(len)));
        assert!(spare.take(2000..=2500).is_none() && spare.take(5001..=usize::MAX).is_none());
        assert_eq!(spare.take(4500..=5000).map(|block| block.len()), Some(5000));

        (0..2 * MAX_BLOCKS).for_each(|_| spare.keep(block(100)));
        assert_eq!(spare.bytes, 100 * MAX_BLOCKS);
        (0..10).for_each(|_| spare.keep(block(MAX_BYTES / 4)));
        assert_eq!(spare.bytes, MAX_BYTES);
        spare.make_room(MAX_BYTES / 2);
        assert_eq!(spare.bytes, MAX_BYTES / 2);
    }
}
