//! The features of a request that scheduling reads: its size, model and prefix hashes.

use std::{ops::Range, sync::Arc};

use super::{EncoderCache, Policy, SessionTurn};
use crate::core::{
    health::Identity,
    index::{Chain, IndexSpec, TokenKeys, hash_blocks},
    payload::{MediaItem, Modalities, OutputLength, Request},
    pool::{Endpoint, Issuer},
};

/// A tokenizer's result for a prompt.
#[derive(Clone, Debug, Default)]
pub struct Tokenized {
    pub count: u32,
    pub keys: Option<TokenKeys>,
    pub media_spans: Vec<Range<u32>>,
    pub media_items: Vec<MediaItem>,
}

#[derive(Debug)]
pub struct RequestFeatures {
    /// The policy that schedules the request. A reload replaces it only while the request waits.
    pub policy: Arc<Policy>,
    pub has_body: bool,
    pub modalities: Modalities,
    /// The token ranges that media occupy, if a tokenizer reported them.
    pub media_spans: Vec<Range<u32>>,
    /// Empty unless the policy follows encoder caches.
    pub media_items: Vec<MediaItem>,
    /// Without it, the reply does not affect health.
    pub identity: Option<Identity>,
    /// Whether its reply's tokens will be seen one by one.
    pub streams: bool,
    /// Set if the policy has a session gate, and the request names its session.
    pub turn: Option<SessionTurn>,
    /// The server that issued an id that the request names.
    pub issuer: Option<Issuer>,
    pub target_model: String,
    pub prompt_tokens: u32,
    /// Real tokens for each one that was estimated from the text; 1 with no tokenizer.
    pub token_ratio: f64,
    pub max_tokens: Option<u32>,
    pub output_length: OutputLength,
    /// The prompt's hashes for each of the policy's indexes.
    pub chains: Vec<Chain>,
}

impl RequestFeatures {
    /// A request of which nothing is known, and whose reply says nothing about health.
    pub fn empty(policy: Arc<Policy>, has_body: bool) -> Self {
        let chains = policy.indexes.iter().map(|_| Chain::default()).collect();
        Self {
            policy,
            has_body,
            modalities: Modalities::default(),
            media_spans: Vec::new(),
            media_items: Vec::new(),
            identity: None,
            streams: false,
            turn: None,
            issuer: None,
            target_model: String::new(),
            prompt_tokens: 0,
            token_ratio: 1.0,
            max_tokens: None,
            output_length: OutputLength::Unknown,
            chains,
        }
    }

    pub fn of(
        request: &Request,
        target_model: &str,
        policy: Arc<Policy>,
        members: &[Arc<Endpoint>],
    ) -> Self {
        let Request { prompt, cache_salt, .. } = request;
        let output_length = policy.uses_output_buckets().then_some(request.output_length);
        let hash = |block_tokens, reach| {
            hash_blocks(prompt, target_model, cache_salt, block_tokens, reach)
        };
        Self {
            target_model: target_model.to_owned(),
            modalities: prompt.modalities,
            media_items: if policy.encoder_caches.is_empty() {
                Vec::new()
            } else {
                prompt.media_items()
            },
            output_length: output_length.unwrap_or(OutputLength::Unknown),
            prompt_tokens: prompt.tokens(),
            max_tokens: request.max_tokens,
            ..Self::hashed(policy, members, hash)
        }
    }

    /// Features with only the chains set. `hash` takes the block size in tokens and a block limit.
    pub fn hashed(
        policy: Arc<Policy>,
        members: &[Arc<Endpoint>],
        hash: impl Fn(u32, usize) -> Vec<u64>,
    ) -> Self {
        let chain = |spec: &IndexSpec| {
            let block_tokens = spec.block_tokens_in(members);
            let reach = spec.reach.map_or(usize::MAX, |reach| reach.blocks(block_tokens));
            Chain::new(block_tokens, hash(block_tokens, reach))
        };
        Self { chains: policy.indexes.iter().map(chain).collect(), ..Self::empty(policy, true) }
    }

    /// The same request under another policy, with the chains of the indexes that both have.
    pub fn under(&self, policy: Arc<Policy>) -> Self {
        let chain_for = |index: &IndexSpec| {
            let position = self.policy.indexes.iter().position(|old| old.is_same_as(index));
            let mut chain = position.map(|at| self.chains[at].clone()).unwrap_or_default();
            chain.exact.take_if(|keys| index.exact_block_tokens() != Some(keys.block_tokens));
            chain
        };
        let chains = policy.indexes.iter().map(chain_for).collect();
        let (target_model, media_spans) = (self.target_model.clone(), self.media_spans.clone());
        let media_items = self.media_items.clone();
        Self { policy, chains, target_model, media_spans, media_items, ..*self }
    }

    pub fn set_tokens(&mut self, tokens: Tokenized) {
        let Tokenized { count, keys, media_spans, media_items } = tokens;
        self.media_spans = media_spans;
        if !media_items.is_empty() && !self.policy.encoder_caches.is_empty() {
            self.media_items = media_items;
        }
        self.token_ratio = f64::from(count) / f64::from(self.prompt_tokens.max(1));
        self.prompt_tokens = count;
        if let Some(index) = self.policy.exact_index() {
            self.chains[index].exact = keys;
        }
    }

    /// The memory that grows with the request. A few bytes of media can make a long chain.
    pub fn held_bytes(&self) -> usize {
        let hashes = |chain: &Chain| {
            chain.hashes.capacity() + chain.exact.as_ref().map_or(0, |exact| exact.keys.len())
        };
        size_of::<u64>() * self.chains.iter().map(hashes).sum::<usize>()
            + size_of_val(&*self.media_spans)
            + size_of_val(&*self.media_items)
            + self.target_model.len()
    }

    /// The encoder caches that the request concerns.
    pub(super) fn encoder_caches(&self) -> impl Iterator<Item = &dyn EncoderCache> {
        let all = self.policy.encoder_caches.iter().map(|step| &*step.plugin);
        all.filter(|_| !self.media_items.is_empty())
    }

    /// Converts a number of matched blocks in an index to tokens.
    pub fn tokens_in(&self, index: usize, blocks: usize) -> u32 {
        let chain = &self.chains[index];
        let ratio = if chain.exact.is_some() { 1.0 } else { self.token_ratio };
        (blocks as f64 * f64::from(chain.unit_tokens()) * ratio) as u32
    }

    /// The matched tokens that are shown to operators.
    pub(super) fn reported_match(&self, matched: &[usize]) -> u32 {
        self.prompt_tokens - self.uncached_tokens(self.policy.reported_index(), matched)
    }

    pub fn uncached_tokens(&self, index: Option<usize>, matched: &[usize]) -> u32 {
        let cached = index.map_or(0, |index| self.tokens_in(index, matched[index]));
        self.prompt_tokens.saturating_sub(cached)
    }
}
