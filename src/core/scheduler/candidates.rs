//! The candidates: each endpoint as the plugins see it while one request is scheduled.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{
    EndpointState, Fit, PickRequest, PluginContext, Policy, Scheduler, Servers, Service, Subset,
    Unassigned, Workload,
};
use crate::core::{
    health::{Applicant, HealthTier, Probe},
    index::Held,
    latency::Forecast,
    pool::{Endpoint, Model, Reading},
};

/// An endpoint with no load gauge is charged this many more requests than the busiest that is
/// known, so that it ranks behind its peers without being starved.
const UNKNOWN_LOAD_MARGIN: u64 = 2;

/// A prefix index, by its position in [`Policy::indexes`](super::Policy::indexes).
#[derive(Clone, Copy, Debug)]
pub struct IndexRef(pub usize);

/// A counter of tokens in flight, by its position in [`Policy::loads`](super::Policy::loads).
#[derive(Clone, Copy, Debug)]
pub struct LoadRef(pub usize);

/// An endpoint's position in the pool and, if it has several, a rank's position in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub position: usize,
    pub rank: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    pub(super) position: usize,
    /// The position of the rank that would get the request. The matches are that rank's.
    pub(super) rank: Option<usize>,
    pub(super) state: &'a EndpointState,
    pub(super) tier: HealthTier,
    pub(super) probe: Probe,
    /// Whether it has failed this conversation lately.
    pub(super) is_avoided: bool,
    pub(super) fit: Fit,
    pub service: Service,
    /// Matched blocks in each index.
    pub(super) matched: &'a [usize],
    /// `None` if the metrics are stale.
    pub reading: Option<&'a Reading>,
    /// Other clients' requests on the endpoint, or a cautious guess at them.
    pub external: u64,
    /// 1 for an endpoint that prefills at the pool's mean speed, 2 for one at half of it.
    pub slowness: f64,
    /// All zero unless the policy predicts latency.
    pub forecast: Forecast,
    pub score: f64,
}

impl<'a> Candidate<'a> {
    pub fn endpoint(&self) -> &'a Endpoint {
        &self.state.endpoint
    }

    pub(super) fn place(&self) -> Place {
        Place { position: self.position, rank: self.rank }
    }

    /// Its part in a `Reach`. Requests that take it for a last resort do not wait with the others.
    pub(super) fn reach_key(&self) -> usize {
        self.position * 2 + usize::from(self.service == Service::BaseOnly)
    }

    pub fn has_model_list(&self) -> bool {
        self.state.models.is_some()
    }

    pub fn listed(&self, name: &str) -> Option<&'a Model> {
        self.state.listed(name)
    }

    /// The work on the cache that would get the request.
    pub fn workload(&self) -> Workload {
        let workload = self.state.workload(self.rank, self.external);
        Workload { kv_usage: self.reading.and(workload.kv_usage), ..workload }
    }

    pub fn in_flight(&self) -> u32 {
        self.state.endpoint.in_flight.load(Relaxed)
    }

    /// Uncached tokens of our requests that have no first token yet.
    pub fn backlog_tokens(&self) -> u64 {
        self.state.load.backlog_tokens
    }

    /// The prompt tokens, cached or not, of the requests in flight from this replica and those
    /// that share state with it. Unlike the backlog, they count until the reply ends.
    pub fn context_tokens(&self) -> u64 {
        self.state.load.context_tokens
    }

    /// The change in the number of our requests on the endpoint since its last scrape.
    pub fn growth(&self) -> i64 {
        i64::from(self.in_flight()) - i64::from(self.state.snapshot.ours)
    }

    pub fn is_in_use(&self) -> bool {
        self.tier <= HealthTier::Degraded
    }

    /// The reading, unless the next one is overdue by more than `tolerance`.
    pub fn reading_within(&self, tolerance: Duration, ctx: PluginContext) -> Option<&'a Reading> {
        self.state.snapshot.within(tolerance, ctx.now)
    }

    pub fn matched_tokens(&self, ctx: PluginContext, IndexRef(index): IndexRef) -> u64 {
        ctx.features.tokens_in(index, self.matched[index]).into()
    }

    /// The prompt tokens that the endpoint holds, unweighted by tier. `offloaded` counts only CPU
    /// memory, from which a peer can pull. `among` is the number of endpoints being looked up.
    pub fn held_tokens(
        &self,
        ctx: PluginContext,
        IndexRef(index): IndexRef,
        offloaded: bool,
        among: usize,
    ) -> u64 {
        let chain = &ctx.features.chains[index];
        let is_exact = ctx.features.policy.indexes[index].exact.is_some();
        let announced = self.state.index.announced(chain, chain.stride_among(among), offloaded);
        let blocks =
            announced.unwrap_or(if offloaded && is_exact { 0 } else { self.matched[index] });
        ctx.features.tokens_in(index, blocks).into()
    }

    /// The most prompt tokens that one other tier holds beyond the GPU's, if the engine says.
    pub fn loadable_tokens(&self, ctx: PluginContext, IndexRef(index): IndexRef) -> Option<u64> {
        let blocks = self.state.index.loadable(&ctx.features.chains[index])?;
        Some(ctx.features.tokens_in(index, blocks).into())
    }

    /// The share of the prompt's blocks that match; 0 for a prompt with no blocks.
    pub fn matched_share(&self, ctx: PluginContext, IndexRef(index): IndexRef) -> f64 {
        self.matched[index] as f64 / ctx.features.chains[index].units().max(1) as f64
    }

    pub fn uncached_tokens(&self, ctx: PluginContext, IndexRef(index): IndexRef) -> u32 {
        ctx.features.uncached_tokens(Some(index), self.matched)
    }

    /// The uncached tokens that a load producer counts: until the first token or, with an output
    /// estimate added, until the reply ends.
    pub fn tokens_in_flight(&self, ctx: PluginContext, LoadRef(load): LoadRef) -> u64 {
        let name = &ctx.features.policy.loads[load].name;
        let accounts = self.state.load.accounts.iter();
        accounts.filter(|account| account.producer == *name).map(|account| account.tokens).sum()
    }

    /// What this request would add to [`Self::tokens_in_flight`].
    pub fn added_tokens(&self, ctx: PluginContext, LoadRef(load): LoadRef) -> u64 {
        ctx.features.policy.loads[load].tokens_of(ctx.features, self.matched)
    }
}

impl Scheduler {
    /// Hands `choose` the endpoints that may take the request.
    pub(super) fn with_candidates_for<T>(
        &mut self,
        request: &PickRequest,
        servers: &Servers,
        now: Instant,
        choose: impl FnOnce(PluginContext, Vec<Candidate>, &mut Rng) -> T,
    ) -> Result<T, Unassigned> {
        let PickRequest { features, headers, subset, .. } = request;
        let profile = features.policy.handler.main_profile(&features.policy.profiles, *headers)?;
        let ctx = PluginContext::new(features, *headers, profile, now);
        let (mut random, mut matched) = (self.random.fork(), Vec::new());
        let candidates = self.candidates(ctx, *subset, servers, &mut matched, &mut random);
        let sources = features.policy.cache_sources.iter();
        let read = sources.filter(|_| features.policy.reads_reusable_tokens);
        let reusable = Vec::from_iter(read.map(|s| s.plugin.reusable_tokens(ctx, &candidates)));
        Ok(choose(PluginContext { reusable_tokens: &reusable, ..ctx }, candidates, &mut random))
    }

    /// Builds the candidates, with the prompt's matches on each. `matched` is storage for those.
    pub(super) fn candidates<'a>(
        &'a self,
        ctx: PluginContext,
        subset: Option<&Subset>,
        servers: &Servers,
        matched: &'a mut Vec<usize>,
        random: &mut Rng,
    ) -> Vec<Candidate<'a>> {
        let group = self.group_for(ctx.features);
        let busiest = self.in_group(group).filter_map(|state| state.snapshot.last_external).max();
        let unknown_external = busiest.unwrap_or(0).saturating_add(UNKNOWN_LOAD_MARGIN);
        let pool_speed = self.speed_of(group);

        let specs = &ctx.features.policy.indexes;
        let is_among_sessions = self.groups[group].sessions.pauses.has_sessions()
            && self.session_blocks(ctx.features, group).is_some();
        let fit = |state, rank| match is_among_sessions {
            true => self.fit(state, rank, ctx.features, group, ctx.now),
            false => Fit::Room,
        };
        let best_fit = if self.groups[group].is_crowded(ctx.now) { Fit::Warm } else { Fit::Room };
        let best_rank = |state| {
            self.best_rank(state, ctx.features, |rank| fit(state, Some(rank)).max(best_fit))
        };
        let ranks: Vec<_> = self.endpoints.iter().map(best_rank).collect();
        *matched = vec![0; self.endpoints.len() * specs.len()];
        for (index, (spec, chain)) in specs.iter().zip(&ctx.features.chains).enumerate() {
            let Some(id) = self.id_of(spec) else { continue };
            // Endpoints that hold any of a prompt tend to hold the same part of it.
            let (mut guess, stride) = (0, chain.stride_among(self.endpoints.len()));
            for (position, state) in self.endpoints.iter().enumerate() {
                let cache = state.index.approximate(id, ranks[position].unwrap_or(0));
                let held = cache.map(|cache| cache.look_up(&chain.hashes, guess));
                guess = held.map_or(guess, |held| held.remembered);
                matched[position * specs.len() + index] =
                    state.index.matched(spec, chain, held.map_or(0, Held::worth), stride)
                        + chain.placed_blocks(state.endpoint.id);
            }
        }

        let applicant = self.applicant(ctx, group);
        let avoids_loading = || ctx.profile.scorers.iter().any(|(s, _)| s.plugin.prices_adapters());
        let mut allowed = Vec::with_capacity(self.endpoints.len());
        for (position, state) in self.endpoints.iter().enumerate() {
            if subset.is_some_and(|subset| !subset.allows(state.endpoint.target.address)) {
                continue;
            }
            let Some(service) = servers.service_at(position) else { continue };
            let (mut tier, mut probe) = match self.settings.ejects {
                true => state.health.tier(&applicant, random),
                false => (HealthTier::Good, Probe::No),
            };
            // Most engines refuse an adapter that they do not list, so such a one is a last resort.
            if service == Service::BaseOnly && avoids_loading() {
                (tier, probe) = (tier.max(HealthTier::Ejected), Probe::No);
            }
            allowed.push(Candidate {
                position,
                rank: ranks[position],
                state,
                tier,
                probe,
                is_avoided: applicant.avoided.contains(&state.endpoint.id),
                fit: fit(state, ranks[position]),
                service,
                matched: &matched[position * specs.len()..][..specs.len()],
                reading: state.snapshot.fresh(ctx.now),
                external: state.snapshot.external(ctx.now).unwrap_or(unknown_external),
                slowness: pool_speed.slowness(&state.speed),
                forecast: Forecast::default(),
                score: 0.0,
            });
        }
        allowed
    }

    fn applicant(
        &self,
        PluginContext { features, now, .. }: PluginContext,
        group: usize,
    ) -> Applicant {
        let identity = features.identity;
        let in_use = self.in_group(group).map(|state| &state.health);
        let in_use = in_use.filter(|health| !health.is_set_aside() && health.is_available());
        Applicant {
            identity,
            avoided: identity.map(|own| self.retries.avoided_by(own, now)).unwrap_or_default(),
            at: self.moment(now),
            fewest_unanswered: in_use.map(|health| health.unanswered()).min().unwrap_or(0),
        }
    }
}

/// Asks for early scrapes where gauges can move unseen: a queue drains, or other clients come and
/// go. Shedding depends on the whole pool, so a request that may be shed asks for all of them.
pub(super) fn request_gauges(policy: &Policy, priority: i32, candidates: &[Candidate]) {
    let needs_all = policy.sheds(priority) && policy.detector.plugin.needs_live_gauges()
        || priority < 0 && !policy.admitters.is_empty();
    if needs_all || policy.needs_live_gauges() {
        let may_move = |c: &&Candidate| {
            let has_external = c.state.snapshot.last_external > Some(0);
            needs_all || c.reading.is_some_and(|r| r.waiting > Some(0) || has_external)
        };
        candidates.iter().filter(may_move).for_each(|c| c.endpoint().gauges_wanted.notify_one());
    }
}
