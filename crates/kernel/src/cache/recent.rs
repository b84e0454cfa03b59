//! What threads share on the way to a hit, without taking a lock or writing to a common cache line.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

/// Values by their hash, of which the least recently used are dropped. Readers see a snapshot, which a writer replaces.
///
/// A hash only finds a candidate: the caller checks it, and a new value displaces another with its hash.
pub struct Recent<V> {
    entries: ArcSwap<FxHashMap<u64, Arc<Entry<V>>>>,
    writer: Mutex<()>,
    /// Counts insertions, so that a use is written down once between two of them.
    clock: AtomicU64,
    most: usize,
    heaviest: usize,
}

struct Entry<V> {
    value: V,
    weight: usize,
    used: AtomicU64,
}

impl<V> Recent<V> {
    /// Keeps at most `most` values, whose weights add up to at most `heaviest`. The newest always stays.
    pub fn new(most: usize, heaviest: usize) -> Self {
        Recent { entries: ArcSwap::default(), writer: Mutex::new(()), clock: AtomicU64::new(0), most, heaviest }
    }

    /// What `take` makes of the value with this hash, which then counts as used.
    pub fn find<R>(&self, hash: u64, take: impl FnOnce(&V) -> Option<R>) -> Option<R> {
        let entries = self.entries.load();
        let (entry, now) = (entries.get(&hash)?, self.clock.load(Relaxed));
        let found = take(&entry.value)?;
        if entry.used.load(Relaxed) != now {
            entry.used.store(now, Relaxed);
        }
        Some(found)
    }

    /// What `take` makes of the value with this hash. If that is nothing, `new` is inserted, and the result is `None`.
    pub fn find_or_insert<R>(&self, hash: u64, take: impl FnOnce(&V) -> Option<R>, new: V, weight: usize) -> Option<R> {
        let writer = self.writer.lock();
        if let found @ Some(_) = self.find(hash, take) {
            return found;
        }
        let (mut entries, now) = (FxHashMap::clone(&self.entries.load()), self.clock.fetch_add(2, Relaxed) + 1);
        entries.remove(&hash);
        let mut total = weight + entries.values().map(|entry| entry.weight).sum::<usize>();
        while (entries.len() >= self.most || total > self.heaviest)
            && let Some((&oldest, entry)) = entries.iter().min_by_key(|(_, entry)| entry.used.load(Relaxed))
        {
            total -= entry.weight;
            entries.remove(&oldest);
        }
        entries.insert(hash, Arc::new(Entry { value: new, weight, used: AtomicU64::new(now) }));
        // Dropping a value may wait for a device.
        let _old = self.entries.swap(Arc::new(entries));
        drop(writer);
        None
    }

    /// Inserts a value in place of any with this hash.
    pub fn insert(&self, hash: u64, value: V, weight: usize) {
        self.find_or_insert(hash, |_| None::<()>, value, weight);
    }

    /// The number of values.
    pub fn count(&self) -> usize {
        self.entries.load().len()
    }

    /// What `take` makes of each value, none of which counts as used.
    pub fn collect<R>(&self, mut take: impl FnMut(&V) -> Option<R>) -> Vec<R> {
        self.entries.load().values().filter_map(|entry| take(&entry.value)).collect()
    }
}

/// A count that each thread keeps in a cache line of its own, as far as there are lines.
#[derive(Default)]
pub struct Tally(Box<[Line; 32]>);

#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicUsize);

impl Tally {
    /// Adds one.
    pub fn add(&self) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));
        self.0[THREAD.with(|thread| thread % self.0.len())].0.fetch_add(1, Relaxed);
    }

    /// The count.
    pub fn total(&self) -> usize {
        self.0.iter().map(|line| line.0.load(Relaxed)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::Recent;

    #[test]
    fn the_least_recently_used_go_first() {
        let recent = Recent::new(3, 10);
        let held = || {
            let mut values = recent.collect(|&value| Some(value));
            values.sort();
            values
        };
        (1..=3).for_each(|value| recent.insert(value, value, 1));
        assert_eq!(recent.find(1, |&value| Some(value)), Some(1));
        recent.insert(4, 4, 1);
        assert_eq!(held(), [1, 3, 4]);
        assert_eq!(recent.find_or_insert(4, |&value| Some(value), 40, 1), Some(4));
        recent.insert(5, 5, 9);
        assert_eq!(held(), [4, 5]);
        recent.insert(6, 6, 11);
        assert_eq!(held(), [6]);
    }
}
