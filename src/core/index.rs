//! The prefix index: which blocks of a prompt each endpoint is likely to have in its KV cache.
//!
//! The approximate index (`lru`) remembers the text that was sent to an endpoint. The exact index
//! (`exact`) holds what its engine announces, and is used wherever both events and tokens exist.

mod adapters;
mod burst;
mod confidence;
mod depths;
mod exact;
mod hash;
mod lru;
mod size;
mod spec;
mod token_ratio;
mod tokens;

use std::time::Instant;

pub use adapters::Adapters;
pub use burst::BurstSpec;
pub use confidence::{IndexConfidence, Prediction};
pub use depths::Stamp;
pub use exact::{Copies, ExactIndex, KeyChange, MAX_TIERS, TokenKeys};
pub use hash::hash_blocks;
pub use lru::{BYTES_PER_BLOCK, BlockCache, Held, Pinned};
use size::CacheSize;
pub use size::{Capacity, Reuse};
pub use spec::{ExactSpec, Extent, IndexSpec, MAX_BLOCK_TOKENS, MIN_BLOCK_TOKENS};
pub use token_ratio::{ModelRatios, TokenRatio};
pub use tokens::{Cursor, Mark};

use crate::core::pool::{EndpointId, Reading};

/// The rough limit on exact index lookups for one pick. Beyond it, keys are sampled at a stride.
const MAX_LOOKUPS: usize = 32_768;

/// A prompt's chained block hashes, for one index.
#[derive(Clone, Debug, Default)]
pub struct Chain {
    pub block_tokens: u32,
    pub hashes: Vec<u64>,
    /// The keys for the exact index. If present, matches are counted in their blocks.
    pub exact: Option<TokenKeys>,
    /// The endpoint that the prompt's burst gives it, where all of it counts as a match.
    pub placed_on: Option<EndpointId>,
}

impl Chain {
    pub fn new(block_tokens: u32, hashes: Vec<u64>) -> Self {
        Self { block_tokens, hashes, exact: None, placed_on: None }
    }

    pub fn placed_blocks(&self, endpoint: EndpointId) -> usize {
        if self.placed_on == Some(endpoint) { self.hashes.len() } else { 0 }
    }

    /// The size of the blocks in which matches are counted.
    pub fn unit_tokens(&self) -> u32 {
        self.exact.as_ref().map_or(self.block_tokens, |exact| exact.block_tokens)
    }

    pub fn stride_among(&self, endpoints: usize) -> usize {
        (self.units() * endpoints).div_ceil(MAX_LOOKUPS).max(1)
    }

    pub fn units(&self) -> usize {
        self.exact.as_ref().map_or(self.hashes.len(), |exact| exact.keys.len())
    }
}

/// The id of one of a policy's indexes. It is never reused, so pins in an index that a reload
/// dropped cannot be released into another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexId(pub u64);

/// An index, and the position of one of the endpoint's data-parallel ranks.
pub type CacheKey = (IndexId, usize);

/// A prompt that has just been added to a cache.
#[derive(Debug)]
pub struct Added {
    /// What was there before.
    pub held: Held,
    pub pinned: Pinned,
    /// Empty unless the index learns the cache's size.
    pub reuse: Reuse,
}

/// One endpoint's part of every index.
#[derive(Debug, Default)]
pub struct EndpointIndex {
    pub confidence: IndexConfidence,
    pub size: CacheSize,
    approximate: Vec<(CacheKey, BlockCache)>,
    exact: Option<Box<ExactIndex>>,
}

impl EndpointIndex {
    pub fn approximate(&self, id: IndexId, rank: usize) -> Option<&BlockCache> {
        self.approximate.iter().find(|(key, _)| *key == (id, rank)).map(|(_, cache)| cache)
    }

    pub fn approximate_blocks(&self, id: IndexId) -> usize {
        let caches = self.approximate.iter().filter(|((held, _), _)| *held == id);
        caches.map(|(_, cache)| cache.believed_len()).sum()
    }

    /// The size of the device's part of a cache whose size is learned, once it has had a prompt.
    pub fn learned_blocks(&self) -> Option<usize> {
        self.approximate.iter().find_map(|(_, cache)| cache.device_capacity())
    }

    pub fn exact(&self) -> Option<&ExactIndex> {
        self.exact.as_deref()
    }

    pub fn exact_mut(&mut self) -> &mut ExactIndex {
        self.exact.get_or_insert_default()
    }

    /// The chain's units that count as a match, given that the approximate index has `held` blocks.
    pub fn matched(&self, spec: &IndexSpec, chain: &Chain, held: usize, stride: usize) -> usize {
        let confidence = if spec.follows_engine_hits { self.confidence.share() } else { 1.0 };
        let believed = (held as f64 * confidence) as usize;
        match (chain.exact.as_ref().zip(spec.exact.as_ref()), self.live_exact()) {
            (None, _) => believed,
            (Some((tokens, spec)), Some(exact)) => {
                exact.matched(&tokens.keys, stride, |c| spec.worth(c))
            }
            (Some((tokens, _)), None) => believed * tokens.keys.len() / chain.hashes.len().max(1),
        }
    }

    /// The leading blocks that the engine has announced in any tier, or only in CPU memory.
    pub fn announced(&self, chain: &Chain, stride: usize, only_in_cpu: bool) -> Option<usize> {
        let counts = |copies: &Copies| f64::from(!only_in_cpu || copies[exact::CPU_TIER] > 0);
        Some(self.live_exact()?.held_run(&chain.exact.as_ref()?.keys, stride, counts))
    }

    /// The most leading blocks that the engine has announced in one other tier, less the GPU's.
    pub fn loadable(&self, chain: &Chain) -> Option<usize> {
        let (exact, keys) = (self.live_exact()?, &chain.exact.as_ref()?.keys);
        let stride = chain.stride_among(MAX_TIERS);
        let run_in = |tier: usize| exact.held_run(keys, stride, |c| f64::from(c[tier] > 0));
        Some((1..MAX_TIERS).map(run_in).max()?.saturating_sub(run_in(0)))
    }

    /// Adds a prompt that was just sent to one of `ranks`. The index may keep `limit` blocks.
    pub fn pin(
        &mut self,
        (key, ranks): (CacheKey, usize),
        spec: &IndexSpec,
        chain: &Chain,
        reading: &Reading,
        limit: usize,
    ) -> Added {
        let found = self.approximate.iter().position(|(held, _)| *held == key);
        let position = found.unwrap_or_else(|| {
            let cache = if spec.learns_size() { BlockCache::tiered() } else { BlockCache::new(0) };
            self.approximate.push((key, cache));
            self.approximate.len() - 1
        });
        let (_, cache) = &mut self.approximate[position];
        let block_tokens = f64::from(chain.block_tokens);
        if cache.is_tiered() {
            let fallback = spec.capacity.blocks(chain.block_tokens) as f64 * block_tokens;
            self.size.set_shape(ranks, fallback);
            let blocks =
                |tokens: f64| (tokens / self.size.token_ratio() / block_tokens).max(1.0) as usize;
            let Capacity { device_tokens, total_tokens } = self.size.capacity(reading);
            cache.believe(blocks(total_tokens), blocks(device_tokens));
            cache.resize(blocks(self.size.remembered_tokens(reading)), limit / ranks);
        } else {
            cache.resize(spec.capacity_blocks(reading, chain.block_tokens) / ranks, limit / ranks);
        }
        let held = cache.look_up(&chain.hashes, 0);
        let mut reuse = Reuse::default();
        if cache.is_tiered() {
            let in_tokens =
                |(depth, blocks)| (depth as f64 * block_tokens, blocks as f64 * block_tokens);
            let depths = cache.depths_of(&chain.hashes[..held.remembered]);
            reuse.depths = depths.into_iter().map(in_tokens).collect();
            reuse.prompt_tokens = chain.hashes.len() as f64 * block_tokens;
        }
        Added { held, reuse, pinned: cache.pin(&chain.hashes) }
    }

    /// Makes a prompt's blocks evictable. With no `output_blocks` it never ran, so new blocks go.
    pub fn unpin(&mut self, key: CacheKey, pinned: Pinned, output_blocks: Option<usize>) {
        match (self.approximate.iter_mut().find(|(held, _)| *held == key), output_blocks) {
            (Some((_, cache)), Some(blocks)) => cache.release(pinned, blocks),
            (Some((_, cache)), None) => cache.withdraw(pinned),
            (None, _) => {}
        }
    }

    /// Counts a prompt that was just sent as cached for a while, if speculative indexing is on.
    pub fn speculate(&mut self, spec: &IndexSpec, chain: &Chain, limit: usize, now: Instant) {
        let lifetime = spec.exact.as_ref().and_then(|exact| exact.speculation);
        if let Some((tokens, lifetime)) = chain.exact.as_ref().zip(lifetime) {
            self.exact_mut().expect(&tokens.keys, now + lifetime, limit);
        }
    }

    pub fn expire_speculation(&mut self, now: Instant) {
        self.exact.iter_mut().for_each(|exact| exact.expire(now));
    }

    /// Drops the indexes that are not wanted, and cuts the others to `limit` blocks.
    pub fn fit(&mut self, is_wanted: impl Fn(IndexId) -> bool, limit: usize) {
        self.approximate.retain(|((id, _), _)| is_wanted(*id));
        let limit =
            limit / self.approximate.iter().map(|((_, rank), _)| rank + 1).max().unwrap_or(1);
        self.approximate.iter_mut().for_each(|(_, cache)| cache.resize(cache.capacity(), limit));
    }

    /// Clears the approximate indexes after a restart. The engine's events clear the exact index.
    pub fn note_restart(&mut self) {
        self.approximate.clear();
        self.confidence.note_restart();
        self.size = CacheSize::default();
    }

    fn live_exact(&self) -> Option<&ExactIndex> {
        self.exact().filter(|exact| exact.is_live())
    }
}
