//! The prefix index settings from the config.

use std::{sync::Arc, time::Duration};

use super::{
    BurstSpec,
    exact::{CPU_TIER, Copies, MAX_TIERS},
};
use crate::core::pool::{Endpoint, Reading};

/// Smaller blocks would cost much memory for little gain in matching.
pub const MIN_BLOCK_TOKENS: u32 = 64;
pub const MAX_BLOCK_TOKENS: u32 = 1 << 16;
/// Where sizes are not learned, a host tier that states none is this many times the device's cache.
const USUAL_HOST_TIER: u64 = 4;

/// The settings of one prefix index.
#[derive(Clone, Debug, PartialEq)]
pub struct IndexSpec {
    pub name: Arc<str>,
    pub block_tokens: u32,
    pub follows_engine_blocks: bool,
    pub follows_engine_capacity: bool,
    /// Matches count for less on an endpoint that reports far fewer hits than were predicted.
    pub follows_engine_hits: bool,
    /// The capacity per endpoint, used if the engine's own is unknown or not followed.
    pub capacity: Extent,
    /// How much of a prompt is hashed.
    pub reach: Option<Extent>,
    /// The exact index's settings. If set, the other fields describe its approximate fallback.
    pub exact: Option<Arc<ExactSpec>>,
    /// If set, nothing is remembered: a prompt matches where its burst places it.
    pub burst: Option<BurstSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    Tokens(u64),
    Blocks(u64),
}

impl Extent {
    pub fn blocks(self, block_tokens: u32) -> usize {
        match self {
            Self::Tokens(tokens) => (tokens / u64::from(block_tokens)).max(1) as usize,
            Self::Blocks(blocks) => blocks as usize,
        }
    }
}

impl IndexSpec {
    pub fn exact_block_tokens(&self) -> Option<u32> {
        self.exact.as_ref().map(|exact| exact.block_tokens)
    }

    /// Whether blocks that were hashed for one index can be found in the other.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.name == other.name && self.block_tokens == other.block_tokens
    }

    /// Whether its capacity is corrected by the token counts and hits that the engine reports.
    pub fn learns_size(&self) -> bool {
        self.follows_engine_capacity && self.follows_engine_hits
    }

    pub fn block_tokens_in(&self, members: &[Arc<Endpoint>]) -> u32 {
        let mut reported = members.iter().filter_map(|m| m.snapshot().reading.block_tokens);
        match self.follows_engine_blocks.then(|| reported.next()).flatten() {
            Some(tokens) => tokens.clamp(MIN_BLOCK_TOKENS.into(), MAX_BLOCK_TOKENS.into()) as u32,
            None => self.block_tokens,
        }
    }

    pub fn capacity_blocks(&self, reading: &Reading, block_tokens: u32) -> usize {
        // llama.cpp states only its slots, beside which it keeps far more in memory.
        let follows = self.follows_engine_capacity && reading.slots.is_none();
        let with_host = |device: u64| match reading.host_capacity_tokens {
            Some(host) => device.max(host),
            None if reading.uses_host_tier() => device.saturating_mul(USUAL_HOST_TIER),
            None => device,
        };
        let reported = reading.capacity_tokens.filter(|_| follows).map(with_host);
        reported.map_or(self.capacity, Extent::Tokens).blocks(block_tokens)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExactSpec {
    pub block_tokens: u32,
    /// The storage tiers and the weight of a block in each: `gpu`, `cpu`, then any in the config.
    /// Any other tier takes the last of the [`MAX_TIERS`] slots, and has the weight 1.
    pub tiers: Vec<(String, f64)>,
    /// How long a dispatched prompt counts as held, before the engine confirms it.
    pub speculation: Option<Duration>,
}

impl ExactSpec {
    pub fn tier_of(&self, medium: Option<&str>) -> usize {
        let Some(medium) = medium.map(str::to_lowercase) else { return 0 };
        let named = self.tiers.iter().position(|(name, _)| *name == medium);
        named.unwrap_or(if medium.starts_with("cpu") { CPU_TIER } else { MAX_TIERS - 1 })
    }

    pub fn worth(&self, copies: &Copies) -> f64 {
        let held = (0..MAX_TIERS).filter(|&tier| copies[tier] > 0);
        held.map(|tier| self.tiers.get(tier).map_or(1.0, |&(_, worth)| worth)).fold(0.0, f64::max)
    }
}
