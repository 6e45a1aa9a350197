//! Which model names are LoRA adapters.

use foldhash::HashSet;
use parking_lot::RwLock;
use twox_hash::XxHash3_64;

const MAX_ADAPTERS: usize = 10_000;

/// The adapter names seen in KV events. Any other name means the base model.
#[derive(Debug, Default)]
pub struct Adapters(RwLock<HashSet<u64>>);

impl Adapters {
    pub fn note(&self, name: &str) {
        let mut known = self.0.write();
        if known.len() < MAX_ADAPTERS {
            known.insert(XxHash3_64::oneshot(name.as_bytes()));
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.read().contains(&XxHash3_64::oneshot(name.as_bytes()))
    }
}
