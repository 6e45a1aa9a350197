//! The exact index: what one endpoint's engine says that it holds.

use std::{
    collections::{VecDeque, hash_map::Entry},
    sync::Arc,
    time::Instant,
};

use foldhash::HashMap;

use super::lru::{BlockCache, Pinned};

pub const MAX_TIERS: usize = 6;
pub const CPU_TIER: usize = 1;

/// The number of copies of a block in each storage tier.
pub type Copies = [u16; MAX_TIERS];

/// A prompt's keys in the exact index, computed from its real tokens.
#[derive(Clone, Debug)]
pub struct TokenKeys {
    pub block_tokens: u32,
    pub keys: Arc<[u64]>,
}

#[derive(Clone, Copy, Debug)]
pub struct KeyChange {
    pub key: u64,
    pub tier: usize,
    pub is_stored: bool,
}

#[derive(Debug)]
pub struct ExactIndex {
    /// The number of connected event publishers. With none, the approximate index is used.
    pub feeds: u32,
    /// The number of publishers that lost events, so that some of their blocks are unknown.
    pub partial_feeds: u32,
    /// The number of publishers whose model has only sliding-window or Mamba layers, so that their
    /// events cannot tell what is reusable. With any, the approximate index is used.
    pub blind_feeds: u32,
    /// How many keys make one of the engine's blocks, which it reuses only whole.
    pub keys_per_block: usize,
    held: HashMap<u64, Copies>,
    expected: BlockCache,
    expiries: VecDeque<(Instant, Pinned)>,
}

impl Default for ExactIndex {
    fn default() -> Self {
        let (held, expiries) = Default::default();
        Self {
            feeds: 0,
            partial_feeds: 0,
            blind_feeds: 0,
            keys_per_block: 1,
            held,
            expected: BlockCache::new(0),
            expiries,
        }
    }
}

impl ExactIndex {
    pub fn is_live(&self) -> bool {
        self.feeds > 0 && self.blind_feeds == 0
    }

    pub fn len(&self) -> usize {
        self.held.len()
    }

    pub fn apply(&mut self, KeyChange { key, tier, is_stored }: KeyChange) {
        if is_stored {
            let copies = self.held.entry(key).or_default();
            copies[tier] = copies[tier].saturating_add(1);
        } else if let Entry::Occupied(mut entry) = self.held.entry(key) {
            entry.get_mut()[tier] = entry.get()[tier].saturating_sub(1);
            if *entry.get() == Copies::default() {
                entry.remove();
            }
        }
    }

    pub(super) fn expect(&mut self, keys: &[u64], until: Instant, most_blocks: usize) {
        self.expected.resize(0, most_blocks);
        self.expiries.push_back((until, self.expected.pin(keys)));
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while let Some((_, pinned)) = self.expiries.pop_front_if(|(until, _)| *until <= now) {
            self.expected.withdraw(pinned);
        }
    }

    /// The leading blocks that are held speculatively, plus the weight of the held ones after them.
    pub(super) fn matched(
        &self,
        keys: &[u64],
        stride: usize,
        worth: impl Fn(&Copies) -> f64,
    ) -> usize {
        let expected = self.expected.matched(keys, 0) / self.keys_per_block * self.keys_per_block;
        expected + self.held_run(&keys[expected..], stride, worth)
    }

    /// The summed `worth` of the leading blocks, up to the first that has none. Of every `stride`
    /// blocks, only the last is looked up unless it is missing.
    pub fn held_run(&self, keys: &[u64], stride: usize, worth: impl Fn(&Copies) -> f64) -> usize {
        let worth_of = |key: &u64| self.held.get(key).map(&worth).filter(|&worth| worth > 0.0);
        let (size, mut total) = (self.keys_per_block, 0.0);
        let runs = keys[..keys.len() / size * size].chunks(stride.next_multiple_of(size));
        for run in keys.first().and_then(worth_of).iter().flat_map(|_| runs.clone()) {
            match run.last().and_then(worth_of) {
                Some(worth) => total += worth * run.len() as f64,
                None => {
                    let blocks = run.chunks(size).map_while(|block| worth_of(block.last()?));
                    total += blocks.sum::<f64>() * size as f64;
                    break;
                }
            }
        }
        total.round() as usize
    }
}
