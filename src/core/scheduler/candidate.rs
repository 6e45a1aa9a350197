//! One endpoint, as the plugins see it while one request is scheduled.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::{Ask, endpoint_state::Ledger};
use crate::core::{
    health::Standing,
    index::exact::CPU_TIER,
    pool::{Endpoint, Reading},
};

/// A policy's prefix index, by its place in [`Policy::indexes`](super::Policy::indexes).
#[derive(Clone, Copy, Debug)]
pub struct IndexRef(pub usize);

/// A policy's count of tokens in flight, by its place in [`Policy::loads`](super::Policy::loads).
#[derive(Clone, Copy, Debug)]
pub struct LoadRef(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    pub(super) place: usize,
    pub(super) ledger: &'a Ledger,
    pub(super) standing: Standing,
    /// Matched blocks in each index.
    pub(super) matched: &'a [usize],
    /// `None` if the metrics are stale.
    pub reading: Option<&'a Reading>,
    /// Other clients' requests on the endpoint, or a cautious guess at them.
    pub foreign: u64,
    /// 1 for an endpoint that prefills at the pool's mean speed, 2 for one at half of it.
    pub slowness: f64,
    pub score: f64,
}

impl<'a> Candidate<'a> {
    pub fn endpoint(&self) -> &'a Endpoint {
        &self.ledger.endpoint
    }

    pub fn in_flight(&self) -> u32 {
        self.ledger.endpoint.in_flight.load(Relaxed)
    }

    /// Uncached tokens of our requests that have no first token yet.
    pub fn backlog_tokens(&self) -> u64 {
        self.ledger.backlog_tokens
    }

    /// The prompts of our requests in flight.
    pub fn context_tokens(&self) -> u64 {
        self.ledger.context_tokens
    }

    /// How many more of our requests it has than when it was last scraped.
    pub fn growth(&self) -> i64 {
        i64::from(self.in_flight()) - i64::from(self.ledger.snapshot.ours)
    }

    pub fn is_in_use(&self) -> bool {
        self.standing <= Standing::Doubtful
    }

    /// The reading, unless the next one is overdue by more than `tolerance`.
    pub fn reading_within(&self, tolerance: Duration, ask: Ask) -> Option<&'a Reading> {
        self.ledger.snapshot.within(tolerance, ask.now)
    }

    pub fn matched_tokens(&self, ask: Ask, IndexRef(index): IndexRef) -> u64 {
        ask.demand.tokens_in(index, self.matched[index]).into()
    }

    /// Whatever their tier is worth. A peer can pull only what is `offloaded`. This is asked `among`
    /// so many endpoints.
    pub fn held_tokens(
        &self,
        ask: Ask,
        IndexRef(index): IndexRef,
        offloaded: bool,
        among: usize,
    ) -> u64 {
        let stride = ask.demand.chains[index].stride_among(among);
        let is_exact = ask.demand.policy.indexes[index].exact.is_some();
        let blocks = match self.ledger.fed_holdings().zip(ask.demand.chains[index].exact.as_ref()) {
            Some((holdings, exact)) if offloaded => {
                holdings.held_run(&exact.keys, stride, |copies| f64::from(copies[CPU_TIER] > 0))
            }
            Some((holdings, exact)) => holdings.held_run(&exact.keys, stride, |_| 1.0),
            None if offloaded && is_exact => 0,
            None => self.matched[index],
        };
        ask.demand.tokens_in(index, blocks).into()
    }

    /// 0 for a prompt with no blocks.
    pub fn matched_share(&self, ask: Ask, IndexRef(index): IndexRef) -> f64 {
        self.matched[index] as f64 / ask.demand.chains[index].units().max(1) as f64
    }

    pub fn uncached_tokens(&self, ask: Ask, IndexRef(index): IndexRef) -> u32 {
        ask.demand.uncached_tokens(Some(index), self.matched)
    }

    pub fn tokens_in_flight(&self, ask: Ask, LoadRef(load): LoadRef) -> u64 {
        let name = &ask.demand.policy.loads[load].name;
        let accounts = self.ledger.accounts.iter().filter(|account| account.producer == *name);
        accounts.map(|account| account.tokens).sum()
    }

    /// What this request would add to [`Self::tokens_in_flight`].
    pub fn added_tokens(&self, ask: Ask, LoadRef(load): LoadRef) -> u64 {
        ask.demand.policy.loads[load].tokens_of(ask.demand, self.matched)
    }
}
