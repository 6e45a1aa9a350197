//! One endpoint, as the plugins see it while one request is scheduled.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::{PluginContext, endpoint_state::EndpointState};
use crate::core::{
    health::HealthTier,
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
    pub(super) position: usize,
    pub(super) state: &'a EndpointState,
    pub(super) tier: HealthTier,
    /// Matched blocks in each index.
    pub(super) matched: &'a [usize],
    /// `None` if the metrics are stale.
    pub reading: Option<&'a Reading>,
    /// Other clients' requests on the endpoint, or a cautious guess at them.
    pub external: u64,
    /// 1 for an endpoint that prefills at the pool's mean speed, 2 for one at half of it.
    pub slowness: f64,
    pub score: f64,
}

impl<'a> Candidate<'a> {
    pub fn endpoint(&self) -> &'a Endpoint {
        &self.state.endpoint
    }

    pub fn in_flight(&self) -> u32 {
        self.state.endpoint.in_flight.load(Relaxed)
    }

    /// Uncached tokens of our requests that have no first token yet.
    pub fn backlog_tokens(&self) -> u64 {
        self.state.backlog_tokens
    }

    /// The prompts of our requests in flight.
    pub fn context_tokens(&self) -> u64 {
        self.state.context_tokens
    }

    /// How many more of our requests it has than when it was last scraped.
    pub fn growth(&self) -> i64 {
        i64::from(self.in_flight()) - i64::from(self.state.snapshot.ours)
    }

    pub fn is_in_use(&self) -> bool {
        self.tier <= HealthTier::Degraded
    }

    /// The reading, unless the next one is overdue by more than `tolerance`.
    pub fn reading_within(
        &self,
        tolerance: Duration,
        context: PluginContext,
    ) -> Option<&'a Reading> {
        self.state.snapshot.within(tolerance, context.now)
    }

    pub fn matched_tokens(&self, context: PluginContext, IndexRef(index): IndexRef) -> u64 {
        context.features.tokens_in(index, self.matched[index]).into()
    }

    /// Whatever their tier is worth. A peer can pull only what is `offloaded`. This is asked `among`
    /// so many endpoints.
    pub fn held_tokens(
        &self,
        context: PluginContext,
        IndexRef(index): IndexRef,
        offloaded: bool,
        among: usize,
    ) -> u64 {
        let stride = context.features.chains[index].stride_among(among);
        let is_exact = context.features.policy.indexes[index].exact.is_some();
        let blocks = match self
            .state
            .live_exact_index()
            .zip(context.features.chains[index].exact.as_ref())
        {
            Some((exact_index, exact)) if offloaded => {
                exact_index.held_run(&exact.keys, stride, |copies| f64::from(copies[CPU_TIER] > 0))
            }
            Some((exact_index, exact)) => exact_index.held_run(&exact.keys, stride, |_| 1.0),
            None if offloaded && is_exact => 0,
            None => self.matched[index],
        };
        context.features.tokens_in(index, blocks).into()
    }

    /// 0 for a prompt with no blocks.
    pub fn matched_share(&self, context: PluginContext, IndexRef(index): IndexRef) -> f64 {
        self.matched[index] as f64 / context.features.chains[index].units().max(1) as f64
    }

    pub fn uncached_tokens(&self, context: PluginContext, IndexRef(index): IndexRef) -> u32 {
        context.features.uncached_tokens(Some(index), self.matched)
    }

    pub fn tokens_in_flight(&self, context: PluginContext, LoadRef(load): LoadRef) -> u64 {
        let name = &context.features.policy.loads[load].name;
        let accounts = self.state.accounts.iter().filter(|account| account.producer == *name);
        accounts.map(|account| account.tokens).sum()
    }

    /// What this request would add to [`Self::tokens_in_flight`].
    pub fn added_tokens(&self, context: PluginContext, LoadRef(load): LoadRef) -> u64 {
        context.features.policy.loads[load].tokens_of(context.features, self.matched)
    }
}
