//! One simulated server: its data-parallel ranks, and what a scrape reads from them.

use std::time::Duration;

use crate::cmd::lab::engine::{Dealer, Engine, Spec, Stats, Token};
use crate::core::pool::{self, Reading};

/// The block size that vLLM reports on a GPU.
const REPORTED_BLOCK_TOKENS: u64 = 16;

pub struct Rank {
    /// Its jobs are tagged with their requests' numbers.
    pub engine: Engine<usize>,
    pub is_stepping: bool,
    /// The first and last tokens that appear when the current step ends.
    pub pending_tokens: Vec<(usize, Token)>,
    /// As in vLLM, the gauges move only when a step ends.
    pub published: Stats,
}

pub struct Pod {
    /// That of each rank.
    pub spec: Spec,
    pub ranks: Vec<Rank>,
    dealer: Dealer,
    pub scraped_at: Option<Duration>,
}

impl Pod {
    pub fn new(spec: Spec, ranks: usize) -> Self {
        let rank = |_| Rank {
            engine: Engine::new(spec),
            is_stepping: false,
            pending_tokens: Vec::new(),
            published: Stats::default(),
        };
        let ranks = (0..ranks).map(rank).collect();
        Self { spec, ranks, dealer: Dealer::default(), scraped_at: None }
    }

    /// The rank that takes a request: the one that the picker named, or else the server's choice.
    pub fn rank_for(&mut self, named: Option<usize>) -> usize {
        let loads = || Vec::from_iter(self.ranks.iter().map(|rank| rank.engine.stats()));
        named.unwrap_or_else(|| self.dealer.deal(&loads()))
    }

    /// What the scraper makes of vLLM's series. They do not give the host tier's size.
    pub fn reading(&self, has_hit_counters: bool) -> Reading {
        let read = |ranks| read(ranks, self.spec, has_hit_counters);
        let each = (0..).zip(self.ranks.chunks(1)).filter(|_| self.ranks.len() > 1);
        let each = each.map(|(id, rank)| pool::Rank { id, global_id: id, reading: read(rank) });
        Reading { ranks: each.collect(), ..read(&self.ranks) }
    }
}

fn read(ranks: &[Rank], spec: Spec, has_hit_counters: bool) -> Reading {
    let stats = ranks.iter().map(|rank| rank.published);
    let sum = |of: fn(Stats) -> u64| Some(stats.clone().map(of).sum());
    let counter = |of| sum(of).filter(|_| has_hit_counters);
    Reading {
        waiting: sum(|stats| stats.waiting as u64),
        running: sum(|stats| stats.running as u64),
        kv_usage: Some(stats.clone().map(|stats| stats.kv_usage).sum::<f64>() / ranks.len() as f64),
        capacity_tokens: Some(u64::from(spec.kv_tokens) * ranks.len() as u64),
        block_tokens: Some(REPORTED_BLOCK_TOKENS),
        prefix_hits: counter(|stats| stats.prefix_hits + stats.host_hits),
        host_hits: counter(|stats| stats.host_hits),
        has_host_tier: counter(|stats| stats.host_queries) > Some(0),
        prefix_queries: counter(|stats| stats.prefix_queries),
        ..Reading::default()
    }
}
