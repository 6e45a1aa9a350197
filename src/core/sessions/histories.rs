//! The histories of the paused sessions in one cache, and how much can be added without evicting any.

use std::{collections::BTreeMap, time::Instant};

use super::Pauses;
use crate::core::index::{BlockCache, Stamp};

const MAX_HISTORIES: usize = 1024;
/// A history that has lost this share is as good as gone: its next turn will have to wait anyway.
const LOST_SHARE: f64 = 0.3;

#[derive(Clone, Copy, Debug)]
pub struct History {
    pub paused_at: Instant,
    pub blocks: usize,
    pub has_returned: bool,
}

/// By the stamp of each one's last block, which the engine would evict first.
#[derive(Debug, Default)]
pub struct Histories(BTreeMap<Stamp, History>);

impl Histories {
    pub fn add(&mut self, stamp: Stamp, history: History, pauses: &Pauses) {
        let is_over = |oldest: &History| oldest.paused_at + pauses.lease() < history.paused_at;
        while self.0.len() >= MAX_HISTORIES || self.0.values().next().is_some_and(is_over) {
            self.0.pop_first();
        }
        self.0.insert(stamp, history);
    }

    pub fn remove(&mut self, stamp: Stamp) {
        self.0.remove(&stamp);
    }

    /// The blocks that must stay: those in use, and all that are newer than a live session's.
    pub fn taken_blocks(&self, cache: &BlockCache, pauses: &Pauses, now: Instant) -> usize {
        let capacity = cache.believed_capacity();
        let is_live = |(_, history): &(&Stamp, &History)| {
            now <= history.paused_at + pauses.lease() && pauses.will_return(history.has_returned)
        };
        let oldest = self.0.iter().filter(is_live).find_map(|(&stamp, history)| {
            let depth = cache.blocks_since(stamp);
            (depth < capacity + (LOST_SHARE * history.blocks as f64) as usize).then_some(depth)
        });
        oldest.unwrap_or(cache.pinned_blocks())
    }
}
