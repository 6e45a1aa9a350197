//! Metrics of the engines' KV-cache events and of the exact index.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::histogram::{Histogram, bounds};
use crate::core::index::KeyChange;

/// vLLM's kinds of KV-cache group. Any other counts as the first.
const CACHE_KINDS: [&str; 10] = [
    "unknown",
    "full_attention",
    "mla_attention",
    "sliding_window",
    "sliding_window_mla",
    "mamba",
    "chunked_local_attention",
    "sink_full_attention",
    "encoder_only_attention",
    "cross_attention",
];

/// Why stored blocks were left out of the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unindexed {
    UnknownParent,
    NoTokens,
    PartialGroup,
    Full,
}

const UNINDEXED: [&str; 4] = ["unknown_parent", "no_tokens", "partial_group", "index_full"];

/// A break in a publisher's sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Break {
    Replayed,
    Lost,
    Unreadable,
    Restarted,
}

pub const BREAKS: [&str; 4] = ["replayed", "lost", "unreadable", "restarted"];

/// The counters of one publisher's connection, or of all inbound connections together.
#[derive(Debug, Default)]
pub struct Publisher {
    pub messages: AtomicU64,
    pub reconnections: AtomicU64,
    /// Error counts by operation.
    pub errors: Mutex<BTreeMap<&'static str, u64>>,
}

impl Publisher {
    pub fn count_error(&self, operation: &'static str) {
        *self.errors.lock().entry(operation).or_default() += 1;
    }
}

/// Counts of skipped events, by cache kind and reason.
pub type Skips = Mutex<BTreeMap<(&'static str, &'static str), u64>>;

#[derive(Debug)]
pub struct KvEvents {
    pub events: AtomicU64,
    /// Removed hashes: forwarded if that was a block's last copy, and suppressed if not.
    pub removals_forwarded: AtomicU64,
    pub removals_suppressed: AtomicU64,
    pub admissions: AtomicU64,
    pub evictions: AtomicU64,
    pub lookups: AtomicU64,
    pub hits: AtomicU64,
    pub best_hits: AtomicU64,
    pub lookup_time: Histogram,
    pub skipped_stores: Skips,
    pub skipped_removals: Skips,
    pub breaks: [AtomicU64; BREAKS.len()],
    publishers: Mutex<BTreeMap<String, Weak<Publisher>>>,
}

impl Default for KvEvents {
    fn default() -> Self {
        let skipped_stores = UNINDEXED.map(|reason| ((CACHE_KINDS[0], reason), 0));
        Self {
            events: AtomicU64::default(),
            removals_forwarded: AtomicU64::default(),
            removals_suppressed: AtomicU64::default(),
            admissions: AtomicU64::default(),
            evictions: AtomicU64::default(),
            lookups: AtomicU64::default(),
            hits: AtomicU64::default(),
            best_hits: AtomicU64::default(),
            lookup_time: Histogram::new(bounds::LOOKUP),
            skipped_stores: Mutex::new(skipped_stores.into()),
            skipped_removals: Skips::default(),
            breaks: Default::default(),
            publishers: Mutex::default(),
        }
    }
}

impl KvEvents {
    /// Registers a publisher, whose series last until the result is dropped.
    pub fn add_publisher(&self, identifier: String) -> Arc<Publisher> {
        let publisher = Arc::<Publisher>::default();
        let mut all = self.publishers.lock();
        all.retain(|_, publisher| publisher.strong_count() > 0);
        all.insert(identifier, Arc::downgrade(&publisher));
        publisher
    }

    pub fn publishers(&self) -> Vec<(String, Arc<Publisher>)> {
        let all = self.publishers.lock();
        all.iter().filter_map(|(name, weak)| Some((name.clone(), weak.upgrade()?))).collect()
    }

    pub fn skip(&self, reason: Unindexed, cache_kind: Option<&str>, is_removal: bool) {
        let kind = CACHE_KINDS.into_iter().find(|&known| Some(known) == cache_kind);
        let (counts, reason) = match is_removal {
            true => (&self.skipped_removals, "unsupported_cache_kind"),
            false => (&self.skipped_stores, UNINDEXED[reason as usize]),
        };
        *counts.lock().entry((kind.unwrap_or(CACHE_KINDS[0]), reason)).or_default() += 1;
    }

    pub fn count_break(&self, cause: Break) {
        self.breaks[cause as usize].fetch_add(1, Relaxed);
    }

    pub fn count_changes(&self, changes: &[KeyChange]) {
        let stored = changes.iter().filter(|change| change.is_stored).count();
        self.admissions.fetch_add(stored as u64, Relaxed);
        self.evictions.fetch_add((changes.len() - stored) as u64, Relaxed);
    }

    pub fn count_lookup(&self, matched_blocks: usize, best_blocks: usize, took: Duration) {
        self.lookup_time.observe_time(took);
        self.best_hits.fetch_add(best_blocks as u64, Relaxed);
        self.lookups.fetch_add(1, Relaxed);
        self.hits.fetch_add(matched_blocks as u64, Relaxed);
    }
}
