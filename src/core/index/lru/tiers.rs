//! Which part of a list that remembers more than the engine holds is on the device, and which in
//! host memory.

use std::cell::Cell;

use super::BlockCache;
use crate::core::index::depths::{Depths, Stamp};

/// Loading a token from host memory costs about a twelfth of computing it.
const HOST_HIT_WORTH: f64 = 0.92;
/// The depth of a prompt is measured at this many of its blocks.
const DEPTH_SAMPLES: usize = 16;

/// How many leading blocks of a prompt are in a cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    /// In the list, even if the engine has probably evicted them.
    pub remembered: usize,
    /// In any of the engine's tiers.
    pub believed: usize,
    pub on_device: usize,
}

impl Held {
    /// The hit, in blocks on the device.
    pub fn worth(self) -> usize {
        self.on_device + ((self.believed - self.on_device) as f64 * HOST_HIT_WORTH) as usize
    }
}

/// The parts of the list that the engine is believed to hold.
#[derive(Debug, Default)]
pub(super) struct Tiers {
    pub depths: Depths,
    /// The sizes of all tiers, and of the device's.
    pub blocks: [usize; 2],
    /// The oldest stamps within those sizes, until the list changes.
    pub horizons: Cell<Option<[Stamp; 2]>>,
}

impl BlockCache {
    /// A list that remembers more than the engine holds, which [`Self::believe`] tells it.
    pub fn tiered() -> Self {
        Self { tiers: Some(Box::default()), ..Self::new(0) }
    }

    pub fn is_tiered(&self) -> bool {
        self.tiers.is_some()
    }

    pub fn believe(&mut self, total_blocks: usize, device_blocks: usize) {
        if let Some(tiers) = &mut self.tiers {
            (tiers.blocks, tiers.horizons) = ([total_blocks, device_blocks], Cell::new(None));
        }
    }

    /// The number of blocks that the engine is believed to have room for.
    pub fn believed_capacity(&self) -> usize {
        self.tiers.as_ref().map_or(self.capacity, |tiers| tiers.blocks[0].min(self.capacity))
    }

    pub fn device_capacity(&self) -> Option<usize> {
        self.tiers.as_ref().map(|tiers| tiers.blocks[1].min(self.capacity))
    }

    /// The number of blocks that can match.
    pub fn believed_len(&self) -> usize {
        self.len().min(self.believed_capacity().max(self.pinned_blocks))
    }

    pub fn look_up(&self, blocks: &[u64], guess: usize) -> Held {
        let remembered = self.matched(blocks, guess);
        let Some(tiers) = self.tiers.as_ref().filter(|_| remembered > 0) else {
            return Held { remembered, believed: remembered, on_device: remembered };
        };
        let horizons = tiers.horizons.get().unwrap_or_else(|| {
            tiers.blocks.map(|size| tiers.depths.stamp_at(size.saturating_sub(self.pinned_blocks)))
        });
        tiers.horizons.set(Some(horizons));
        let within = |horizon: Stamp, blocks: &[u64]| {
            let is_within = |hash: &u64| self.stamp_of(&tiers.depths, *hash) >= horizon;
            match horizon == 0 || blocks.last().is_none_or(is_within) {
                true => blocks.len(),
                false => blocks.partition_point(is_within),
            }
        };
        let believed = within(horizons[0], &blocks[..remembered]);
        let has_one_tier = horizons[0] == horizons[1];
        let on_device =
            if has_one_tier { believed } else { within(horizons[1], &blocks[..believed]) };
        Held { remembered, believed, on_device }
    }

    /// Depths of `remembered` blocks, each with the number of those blocks that lie about there.
    pub fn depths_of(&self, remembered: &[u64]) -> Vec<(usize, usize)> {
        let Some(Tiers { depths, .. }) = self.tiers.as_deref() else { return Vec::new() };
        let runs = remembered.chunks(remembered.len().div_ceil(DEPTH_SAMPLES).max(1));
        let stamps = runs.clone().map(|run| self.stamp_of(depths, run[run.len() / 2]));
        let depths = depths
            .depths_of(stamps)
            .map(|depth| if depth > 0 { depth + self.pinned_blocks } else { 0 });
        depths.zip(runs.map(<[u64]>::len)).collect()
    }

    /// The stamp that the next block to be released will get.
    pub fn clock(&self) -> Stamp {
        self.tiers.as_ref().map_or(0, |tiers| tiers.depths.clock())
    }

    /// The number of blocks that are pinned, or were released at `stamp` or later.
    pub fn blocks_since(&self, stamp: Stamp) -> usize {
        let depth =
            self.tiers.as_ref().and_then(|t| t.depths.depths_of([stamp].into_iter()).next());
        self.pinned_blocks + depth.unwrap_or(0)
    }

    /// A block's stamp. A pinned one is newer than any other.
    fn stamp_of(&self, depths: &Depths, hash: u64) -> Stamp {
        match self.by_hash.get(&hash) {
            Some(&index) if self.nodes[index as usize].pins == 0 => depths.stamp_of(index),
            Some(_) => depths.clock(),
            None => 0,
        }
    }
}
