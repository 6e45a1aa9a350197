//! What the scheduler knows of one endpoint from its own dispatches.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use fastrand::Rng;

use super::{Chain, Flow, Holdings, IndexSpec, hit_rates::HitRates, speed::Speed};
use crate::core::{
    health::{Health, Standing},
    index::{BlockCache, confidence::Credit},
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
pub struct Ledger {
    pub endpoint: Arc<Endpoint>,
    /// As of the last [`Self::catch_up`].
    pub snapshot: Arc<Snapshot>,
    pub backlog_tokens: u64,
    /// The prompts of the requests in flight.
    pub context_tokens: u64,
    pub speed: Speed,
    pub credit: Credit,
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
    pub holdings: Option<Box<Holdings>>,
}

impl Ledger {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self {
            backlog_tokens: 0,
            context_tokens: 0,
            speed: Speed::default(),
            credit: Credit::default(),
            hit_rates: HitRates::default(),
            health: Health::default(),
            unanswered: 0,
            restarts: endpoint.restarts.load(Relaxed),
            device_losses: 0,
            publications: 0,
            snapshot: Arc::default(),
            accounts: Vec::new(),
            caches: Vec::new(),
            holdings: None,
            endpoint,
        }
    }

    /// Acts on what the endpoint's scraper has seen. A restarted engine starts with a clean slate.
    pub fn catch_up(&mut self, ejects: bool, now: Instant) {
        let publications = self.endpoint.publications();
        if mem::replace(&mut self.publications, publications) != publications {
            self.snapshot = Arc::clone(&self.endpoint.snapshot());
            self.hit_rates.read(&self.snapshot.reading);
        }
        let restarts = self.endpoint.restarts.load(Relaxed);
        if mem::replace(&mut self.restarts, restarts) != restarts {
            (self.caches, self.credit, self.health) = Default::default();
        }
        self.holdings.iter_mut().for_each(|holdings| holdings.expire(now));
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
    pub fn hear_reply(&mut self, restarts_at_dispatch: u32, now: Instant) -> bool {
        self.unanswered = 0;
        self.catch_up(true, now);
        self.restarts == restarts_at_dispatch && self.endpoint.is_reachable()
    }

    /// The two have failed only together, so each must be tried without the other.
    pub fn is_entangled_with(&self, other: &Self, now: Instant) -> bool {
        self.health.fails_only_with(other.endpoint.id, now)
            && other.health.fails_only_with(self.endpoint.id, now)
            && self.health.strikes() == other.health.strikes()
    }

    pub fn seems_hung(&self) -> bool {
        let owed = self.unanswered.min(self.endpoint.in_flight.load(Relaxed));
        owed >= MOST_UNANSWERED && self.endpoint.is_silent.load(Relaxed)
    }

    pub fn standing(&self, fingerprint: Option<u64>, now: Instant, random: &mut Rng) -> Standing {
        if !self.endpoint.is_reachable() {
            return Standing::Unreachable;
        }
        let at_best = if self.seems_hung() { Standing::Doubtful } else { Standing::Good };
        self.health.standing(fingerprint, now, random).max(at_best)
    }

    /// How many of the chain's units count as a match, if the approximate index holds `held` blocks.
    pub fn matched(&self, index: &IndexSpec, chain: &Chain, held: usize, stride: usize) -> usize {
        let credit = if index.follows_engine_hits { self.credit.share() } else { 1.0 };
        let believed = (held as f64 * credit) as usize;
        match (chain.exact.as_ref().zip(index.exact.as_ref()), self.fed_holdings()) {
            (None, _) => believed,
            (Some((exact, spec)), Some(holdings)) => {
                holdings.matched(&exact.keys, stride, |c| spec.worth(c))
            }
            (Some((exact, _)), None) => believed * exact.keys.len() / chain.hashes.len().max(1),
        }
    }

    pub fn fed_holdings(&self) -> Option<&Holdings> {
        self.holdings.as_deref().filter(|holdings| holdings.feeds > 0)
    }

    pub fn cache(&self, id: IndexId) -> Option<&BlockCache> {
        self.caches.iter().find(|(held, _)| *held == id).map(|(_, cache)| cache)
    }

    pub fn cache_mut(&mut self, id: IndexId) -> Option<&mut BlockCache> {
        self.caches.iter_mut().find(|(held, _)| *held == id).map(|(_, cache)| cache)
    }

    pub fn open_cache(&mut self, id: IndexId) -> &mut BlockCache {
        let place = self.caches.iter().position(|(held, _)| *held == id).unwrap_or_else(|| {
            self.caches.push((id, BlockCache::new(0)));
            self.caches.len() - 1
        });
        &mut self.caches[place].1
    }

    pub fn charge(&mut self, producer: &Arc<str>, flow: &Option<Flow>, tokens: u64) {
        match self.account_of(producer, flow) {
            Some(place) => {
                self.accounts[place].requests += 1;
                self.accounts[place].tokens += tokens;
            }
            None => {
                let (producer, flow) = (Arc::clone(producer), flow.clone());
                self.accounts.push(Account { producer, flow, requests: 1, tokens });
            }
        }
    }

    pub fn refund(&mut self, producer: &str, flow: &Option<Flow>, requests: u64, tokens: u64) {
        let Some(place) = self.account_of(producer, flow) else { return };
        let account = &mut self.accounts[place];
        account.requests -= requests;
        account.tokens -= tokens;
        if account.requests == 0 {
            self.accounts.swap_remove(place);
        }
    }

    fn account_of(&self, producer: &str, flow: &Option<Flow>) -> Option<usize> {
        self.accounts.iter().position(|a| *a.producer == *producer && a.flow == *flow)
    }
}
