//! What the scheduler knows of one endpoint from its own dispatches.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use fastrand::Rng;

use super::{Chain, ExactIndex, Flow, IndexSpec, hit_rates::HitRates, speed::Speed};
use crate::core::{
    health::{Health, HealthTier},
    index::{BlockCache, confidence::IndexConfidence},
    pool::{Endpoint, Snapshot},
};

/// An endpoint that answers no scrape is passed over once it owes this many replies too.
const MOST_UNANSWERED: u32 = 3;

/// Never reused, so pins in an index that a reload dropped cannot be released into another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexId(pub u64);

/// One flow's requests in flight, as one load producer counts them.
#[derive(Clone, Debug)]
pub struct Account {
    pub producer: Arc<str>,
    /// `None` for the other replicas' requests.
    pub flow: Option<Flow>,
    pub requests: u64,
    pub tokens: u64,
}

#[derive(Debug)]
pub struct EndpointState {
    pub endpoint: Arc<Endpoint>,
    /// As of the last [`Self::sync_with_scrapes`].
    pub snapshot: Arc<Snapshot>,
    pub backlog_tokens: u64,
    /// The prompts of the requests in flight.
    pub context_tokens: u64,
    pub speed: Speed,
    pub confidence: IndexConfidence,
    pub hit_rates: HitRates,
    pub health: Health,
    /// Requests sent since a reply last began.
    pub unanswered: u32,
    /// The endpoint's counts of these, as far as they have been acted on.
    pub restarts: u32,
    device_losses: u32,
    publications: u32,
    /// Both hold only what is in use.
    pub accounts: Vec<Account>,
    pub caches: Vec<(IndexId, BlockCache)>,
    pub exact_index: Option<Box<ExactIndex>>,
}

impl EndpointState {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self {
            backlog_tokens: 0,
            context_tokens: 0,
            speed: Speed::default(),
            confidence: IndexConfidence::default(),
            hit_rates: HitRates::default(),
            health: Health::default(),
            unanswered: 0,
            restarts: endpoint.restarts.load(Relaxed),
            device_losses: 0,
            publications: 0,
            snapshot: Arc::default(),
            accounts: Vec::new(),
            caches: Vec::new(),
            exact_index: None,
            endpoint,
        }
    }

    /// Acts on what the endpoint's scraper has seen. A restarted engine starts with a clean slate.
    pub fn sync_with_scrapes(&mut self, ejects: bool, now: Instant) {
        let publications = self.endpoint.publications();
        if mem::replace(&mut self.publications, publications) != publications {
            self.snapshot = Arc::clone(&self.endpoint.snapshot());
            self.hit_rates.read(&self.snapshot.reading);
        }
        let restarts = self.endpoint.restarts.load(Relaxed);
        if mem::replace(&mut self.restarts, restarts) != restarts {
            (self.caches, self.confidence, self.health) = Default::default();
        }
        self.exact_index.iter_mut().for_each(|exact_index| exact_index.expire(now));
        // The gateway's own errors during an outage must not outlast it.
        if !self.endpoint.is_reachable() {
            self.health = Health::default();
        }
        let losses = self.endpoint.device_losses.load(Relaxed);
        if mem::replace(&mut self.device_losses, losses) != losses && ejects {
            self.health.note_device_loss(now);
        }
    }

    /// False if the reply says nothing of the engine that runs now, or there is none.
    pub fn note_response(&mut self, restarts_at_dispatch: u32, now: Instant) -> bool {
        self.unanswered = 0;
        self.sync_with_scrapes(true, now);
        self.restarts == restarts_at_dispatch && self.endpoint.is_reachable()
    }

    /// The two have failed only together, so each must be tried without the other.
    pub fn fails_only_together_with(&self, other: &Self, now: Instant) -> bool {
        self.health.fails_only_with(other.endpoint.id, now)
            && other.health.fails_only_with(self.endpoint.id, now)
            && self.health.failures() == other.health.failures()
    }

    pub fn seems_hung(&self) -> bool {
        let owed = self.unanswered.min(self.endpoint.in_flight.load(Relaxed));
        owed >= MOST_UNANSWERED && self.endpoint.is_silent.load(Relaxed)
    }

    pub fn tier(&self, fingerprint: Option<u64>, now: Instant, random: &mut Rng) -> HealthTier {
        if !self.endpoint.is_reachable() {
            return HealthTier::Unreachable;
        }
        let at_best = if self.seems_hung() { HealthTier::Degraded } else { HealthTier::Good };
        self.health.tier(fingerprint, now, random).max(at_best)
    }

    /// How many of the chain's units count as a match, if the approximate index holds `held` blocks.
    pub fn matched(&self, index: &IndexSpec, chain: &Chain, held: usize, stride: usize) -> usize {
        let confidence = if index.follows_engine_hits { self.confidence.share() } else { 1.0 };
        let believed = (held as f64 * confidence) as usize;
        match (chain.exact.as_ref().zip(index.exact.as_ref()), self.live_exact_index()) {
            (None, _) => believed,
            (Some((exact, spec)), Some(exact_index)) => {
                exact_index.matched(&exact.keys, stride, |c| spec.worth(c))
            }
            (Some((exact, _)), None) => believed * exact.keys.len() / chain.hashes.len().max(1),
        }
    }

    pub fn live_exact_index(&self) -> Option<&ExactIndex> {
        self.exact_index.as_deref().filter(|exact_index| exact_index.feeds > 0)
    }

    pub fn cache(&self, id: IndexId) -> Option<&BlockCache> {
        self.caches.iter().find(|(held, _)| *held == id).map(|(_, cache)| cache)
    }

    pub fn cache_mut(&mut self, id: IndexId) -> Option<&mut BlockCache> {
        self.caches.iter_mut().find(|(held, _)| *held == id).map(|(_, cache)| cache)
    }

    pub fn open_cache(&mut self, id: IndexId) -> &mut BlockCache {
        let position = self.caches.iter().position(|(held, _)| *held == id).unwrap_or_else(|| {
            self.caches.push((id, BlockCache::new(0)));
            self.caches.len() - 1
        });
        &mut self.caches[position].1
    }

    pub fn charge(&mut self, producer: &Arc<str>, flow: &Option<Flow>, tokens: u64) {
        match self.account_of(producer, flow) {
            Some(position) => {
                self.accounts[position].requests += 1;
                self.accounts[position].tokens += tokens;
            }
            None => {
                let (producer, flow) = (Arc::clone(producer), flow.clone());
                self.accounts.push(Account { producer, flow, requests: 1, tokens });
            }
        }
    }

    pub fn refund(&mut self, producer: &str, flow: &Option<Flow>, requests: u64, tokens: u64) {
        let Some(position) = self.account_of(producer, flow) else { return };
        let account = &mut self.accounts[position];
        account.requests -= requests;
        account.tokens -= tokens;
        if account.requests == 0 {
            self.accounts.swap_remove(position);
        }
    }

    fn account_of(&self, producer: &str, flow: &Option<Flow>) -> Option<usize> {
        self.accounts.iter().position(|a| *a.producer == *producer && a.flow == *flow)
    }
}
