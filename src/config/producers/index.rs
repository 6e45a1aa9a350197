//! A declared prefix index, and the parameters of `approx-prefix-cache-producer`.

use std::sync::Arc;

use super::{PREFIX_KEY, Producers};
use crate::config::kinds::PREFIX;
use crate::core::index::{Extent, IndexSpec, MAX_BLOCK_TOKENS, MIN_BLOCK_TOKENS};
use crate::sources::kv_events;
use crate::support::yaml::Fields;

/// usher's default cache capacity. Too large a guess costs far less than too small a one.
const OWN_CAPACITY: Extent = Extent::Tokens(500_000);
const UPSTREAM_CAPACITY: Extent = Extent::Blocks(31_250);
const UPSTREAM_REACH: Extent = Extent::Tokens(131_072);

/// One index's configured settings. Their defaults depend on which plugin reads the index.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IndexSettings {
    auto_tune: Option<bool>,
    block_tokens: Option<u32>,
    capacity: Option<u64>,
    reach: Option<Option<Extent>>,
}

pub struct Index {
    pub name: String,
    pub line: u64,
    pub settings: IndexSettings,
    pub events: Option<kv_events::Settings>,
    pub burst: Option<IndexSpec>,
}

impl Producers {
    /// Older configs have the index's parameters on its scorer.
    pub(super) fn take_settings_from_scorer(&mut self, parameters: &mut Fields) {
        let settings = read(parameters, true);
        if settings == IndexSettings::default() {
            return;
        }
        let name = parameters.peek(PREFIX_KEY).unwrap_or(PREFIX);
        if name == PREFIX && self.declared.iter().all(|index| index.name != PREFIX) {
            self.declare(PREFIX, parameters.line, settings);
        } else {
            let message = format!("the index's parameters have no effect here: {name} has its own");
            parameters.report.note(parameters.line, message);
        }
    }
}

impl Index {
    pub fn spec(&self, serves_own_policy: bool) -> IndexSpec {
        if let Some(burst) = &self.burst {
            return burst.clone();
        }
        let IndexSettings { auto_tune, block_tokens, capacity, reach } = self.settings;
        let follows_engine = auto_tune.unwrap_or(true);
        let (usual_capacity, usual_reach) = match serves_own_policy || self.events.is_some() {
            true => (OWN_CAPACITY, None),
            false => (UPSTREAM_CAPACITY, Some(UPSTREAM_REACH)),
        };
        IndexSpec {
            name: Arc::from(&*self.name),
            block_tokens: block_tokens.unwrap_or(MIN_BLOCK_TOKENS),
            follows_engine_blocks: follows_engine && !serves_own_policy,
            follows_engine_capacity: follows_engine,
            follows_engine_hits: serves_own_policy,
            capacity: capacity.map_or(usual_capacity, Extent::Blocks),
            reach: reach.unwrap_or(usual_reach),
            exact: self.events.as_ref().map(|events| Arc::clone(&events.index)),
            burst: None,
        }
    }
}

pub fn read(parameters: &mut Fields, is_on_scorer: bool) -> IndexSettings {
    let sizes = ["blockSizeTokens", "blockSize", "hashBlockSize"]
        .map(|key| Some((key, parameters.positive(key)?)));
    let block_tokens = sizes.into_iter().flatten().next().map(|(key, asked)| {
        let tokens = asked.clamp(MIN_BLOCK_TOKENS.into(), MAX_BLOCK_TOKENS.into());
        if tokens != asked {
            let message = format!(
                "{key} is {asked}, but blocks of {tokens} tokens are used: the nearest allowed"
            );
            parameters.report.note(parameters.line_of(key), message);
        }
        tokens as u32
    });

    let tokens = parameters.count("maxPrefixTokensToMatch");
    let blocks = parameters.count("maxPrefixBlocksToMatch");
    let in_blocks = |blocks| (blocks > 0).then_some(Extent::Blocks(blocks));
    let reach = match (tokens, blocks) {
        (Some(0), blocks) => Some(in_blocks(blocks.unwrap_or(2048))),
        // Only the older picker takes parameters on the scorer, and it has no default in tokens.
        (None, Some(blocks)) if is_on_scorer => Some(in_blocks(blocks)),
        _ => {
            let reason = "it counts only if maxPrefixTokensToMatch is 0";
            parameters.no_effect("maxPrefixBlocksToMatch", reason);
            tokens.map(|tokens| Some(Extent::Tokens(tokens)))
        }
    };
    let auto_tune = parameters.flag("autoTune");
    let capacity = parameters.positive("lruCapacityPerServer");
    IndexSettings { auto_tune, block_tokens, capacity, reach }
}
