//! The parameters of `burst-prefix-cache-producer`.

use std::time::Duration;

use crate::core::index::{BurstSpec, Extent, IndexSpec, MAX_BLOCK_TOKENS};
use crate::support::yaml::Fields;

/// What a `maxBatchSize` of -1 stands for.
const MAX_REQUESTS: usize = 16_384;

pub fn read(name: &str, parameters: &mut Fields) -> IndexSpec {
    let milliseconds = parameters.number_or("windowDurationMs", 1.0..=10_000.0, 100.0);
    let block_tokens = parameters.number_or("blockSizeTokens", 1.0..=MAX_BLOCK_TOKENS.into(), 64.0);
    let tokens = parameters.count("maxPrefixTokensToMatch").filter(|&tokens| tokens > 0);
    if tokens.is_some_and(|tokens| (tokens as f64) < block_tokens) {
        parameters.error("maxPrefixTokensToMatch", "must be 0, or at least blockSizeTokens");
    }
    let min_shared_blocks = parameters.count("minColocateBlocks").filter(|&blocks| blocks > 0);
    let balances = parameters.choice("balanceBy", &[("requests", false), ("tokens", true)]);
    let burst = BurstSpec {
        window: Duration::from_millis(milliseconds as u64),
        max_requests: limit(parameters, "maxBatchSize").unwrap_or(1000).min(MAX_REQUESTS),
        max_per_endpoint: limit(parameters, "maxPerReplica").unwrap_or(usize::MAX),
        min_shared_blocks: min_shared_blocks.map(|blocks| blocks as usize),
        balances_blocks: balances == Some(true),
    };
    IndexSpec {
        name: name.into(),
        block_tokens: block_tokens as u32,
        follows_engine_blocks: false,
        follows_engine_capacity: false,
        follows_engine_hits: false,
        capacity: Extent::Blocks(0),
        reach: Some(tokens.map_or(Extent::Blocks(2048), Extent::Tokens)),
        exact: None,
        burst: Some(burst),
    }
}

fn limit(parameters: &mut Fields, key: &'static str) -> Option<usize> {
    parameters.parsed(key, "-1 for no limit, or a whole number from 1 up", |text| match text {
        "-1" => Some(usize::MAX),
        _ => text.parse().ok().filter(|&limit| limit > 0),
    })
}
