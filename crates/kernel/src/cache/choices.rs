use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::disk::Key;
use super::{DiskCache, EntryKind, Recent};

/// The choices that stay in memory, and the most bytes in them.
const CAPACITY: (usize, usize) = (4096, 16 << 20);

/// One device's tuning choices, in memory and on disk.
pub struct Choices {
    scope: String,
    disk: Option<DiskCache>,
    memory: Recent<(String, String)>,
}

impl Choices {
    /// The choices for the device and driver that `scope` names.
    pub fn new(scope: String, disk: Option<DiskCache>) -> Choices {
        Choices { scope, disk, memory: Recent::new(CAPACITY.0, CAPACITY.1) }
    }

    /// The choice that was last set under this key.
    pub fn get(&self, key: &str) -> Option<String> {
        let in_memory = |(known, choice): &(String, String)| (known == key).then(|| choice.clone());
        self.memory.find(FxBuildHasher.hash_one(key), in_memory).or_else(|| {
            let choice = String::from_utf8(self.disk.as_ref()?.get(&self.key(key)).ok()?).ok()?;
            self.remember(key, &choice);
            Some(choice)
        })
    }

    /// Keeps a choice.
    pub fn set(&self, key: &str, choice: &str) {
        self.remember(key, choice);
        if let Some(disk) = &self.disk {
            disk.put(&self.key(key), choice.as_bytes());
        }
    }

    fn remember(&self, key: &str, choice: &str) {
        self.memory.insert(FxBuildHasher.hash_one(key), (key.into(), choice.into()), key.len() + choice.len());
    }

    fn key(&self, key: &str) -> Key<'_> {
        Key::new(EntryKind::Choice, key, key, &self.scope)
    }
}
