//! The prefix index: which blocks of a prompt each endpoint is likely to have in its KV cache.
//!
//! The approximate index (`lru`) remembers the text that was sent to an endpoint. The exact index
//! (`exact`) holds what its engine announces, and is used wherever both events and tokens exist.

mod adapters;
mod confidence;
mod exact;
mod hash;
mod lru;
mod spec;
mod tokens;

use std::time::Instant;

pub use adapters::Adapters;
pub use confidence::{IndexConfidence, Prediction};
pub use exact::{Copies, ExactIndex, KeyChange, MAX_TIERS, TokenKeys};
pub use hash::hash_blocks;
pub use lru::{BYTES_PER_BLOCK, BlockCache, Pinned};
pub use spec::{ExactSpec, Extent, IndexSpec, MAX_BLOCK_TOKENS, MIN_BLOCK_TOKENS};
pub use tokens::{Cursor, Mark};

/// The rough limit on exact index lookups for one pick. Beyond it, keys are sampled at a stride.
const MAX_LOOKUPS: usize = 32_768;

/// A prompt's chained block hashes, for one index.
#[derive(Clone, Debug, Default)]
pub struct Chain {
    pub block_tokens: u32,
    pub hashes: Vec<u64>,
    /// The keys for the exact index. If present, matches are counted in their blocks.
    pub exact: Option<TokenKeys>,
}

impl Chain {
    pub fn new(block_tokens: u32, hashes: Vec<u64>) -> Self {
        Self { block_tokens, hashes, exact: None }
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

/// One endpoint's part of every index.
#[derive(Debug, Default)]
pub struct EndpointIndex {
    pub confidence: IndexConfidence,
    approximate: Vec<(IndexId, BlockCache)>,
    exact: Option<Box<ExactIndex>>,
}

impl EndpointIndex {
    pub fn approximate(&self, id: IndexId) -> Option<&BlockCache> {
        self.approximate.iter().find(|(held, _)| *held == id).map(|(_, cache)| cache)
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

    /// Adds a prompt that was just sent, and returns how many of its blocks were there before. The
    /// engine holds `capacity` blocks, and the index may keep `limit`.
    pub fn pin(
        &mut self,
        id: IndexId,
        chain: &Chain,
        capacity: usize,
        limit: usize,
    ) -> (usize, Pinned) {
        let found = self.approximate.iter().position(|(held, _)| *held == id);
        let position = found.unwrap_or_else(|| {
            self.approximate.push((id, BlockCache::new(0)));
            self.approximate.len() - 1
        });
        let (_, cache) = &mut self.approximate[position];
        cache.resize(capacity, limit);
        (cache.matched(&chain.hashes, 0), cache.pin(&chain.hashes))
    }

    /// Makes a prompt's blocks evictable. With no `output_blocks` it never ran, so new blocks go.
    pub fn unpin(&mut self, id: IndexId, pinned: Pinned, output_blocks: Option<usize>) {
        match (self.approximate.iter_mut().find(|(held, _)| *held == id), output_blocks) {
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
        self.approximate.retain(|(id, _)| is_wanted(*id));
        self.approximate.iter_mut().for_each(|(_, cache)| cache.resize(cache.capacity(), limit));
    }

    /// Clears the approximate indexes after a restart. The engine's events clear the exact index.
    pub fn note_restart(&mut self) {
        self.approximate.clear();
        self.confidence.note_restart();
    }

    fn live_exact(&self) -> Option<&ExactIndex> {
        self.exact().filter(|exact| exact.is_live())
    }
}
