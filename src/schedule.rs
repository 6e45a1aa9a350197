//! Runs a policy over the endpoints, and keeps the counts and prefix indexes that it reads.
//!
//! There is no I/O and no clock here. Counts and indexes change through three events: dispatch,
//! first token and finish.

#[cfg(test)]
pub mod bench;
mod candidate;
mod choice;
mod credit;
mod demand;
mod health;
mod ledger;
mod policy;
mod speed;
mod subset;
#[cfg(test)]
mod tests;
mod verdicts;

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

pub use candidate::{Candidate, IndexRef, LoadRef};
use choice::{Choice, Chooser};
use credit::Prediction;
pub use demand::{
    Demand, Extent, Flow, IndexSpec, LoadSpec, MAX_BLOCK_TOKENS, MIN_BLOCK_TOKENS, OutputEstimate,
};
use fastrand::Rng;
use foldhash::HashMap;
use health::Standing;
pub use ledger::Account;
use ledger::{IndexId, Ledger};
use policy::Lap;
pub use policy::{Ask, HeaderLookup, NoHeaders, Plugin, Policy, Step};
use speed::PoolSpeed;
pub use subset::Subset;
pub use verdicts::Change;

use crate::{
    pool::{Endpoint, EndpointId, Members},
    prefix::{BYTES_PER_BLOCK, Pinned},
};

/// An endpoint with no load gauge is charged this many more requests than the busiest that is
/// known, so that it ranks behind its peers without being starved.
const UNKNOWN_LOAD_MARGIN: u64 = 2;

/// Without fading, one bad spell could starve an endpoint of the requests that would clear it.
const EVIDENCE_HALF_LIFE_SECONDS: f64 = 60.0;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub index_bytes: usize,
    pub ejects: bool,
    /// How many endpoints to list after the chosen one, if the picker lists fewer.
    pub alternatives: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { index_bytes: 512 << 20, ejects: true, alternatives: 0 }
    }
}

/// A request to place.
pub struct Order<'a> {
    pub demand: Demand,
    pub flow: Flow,
    pub headers: &'a dyn HeaderLookup,
    pub subset: Option<&'a Subset>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unplaced {
    EmptyPool,
    EmptySubset,
    /// The request may be shed, and the pool is saturated.
    Shed,
    FilteredOut,
}

/// A request that is counted on an endpoint until it is handed to [`Scheduler::finish`].
#[derive(Debug)]
#[must_use]
pub struct Placement {
    pub endpoint: Arc<Endpoint>,
    /// The picker's further choices, best first.
    pub fallbacks: Vec<SocketAddr>,
    pub demand: Demand,
    /// Blocks that the endpoint held, in each index.
    pub matched: Vec<usize>,
    pub dispatched_at: Instant,
    flow: Flow,
    /// This request's share of the endpoint's backlog; zero after its first token.
    backlog_tokens: u32,
    /// Its share of each of the policy's loads.
    load_tokens: Vec<u64>,
    pins: Vec<Option<(IndexId, Pinned)>>,
    /// The endpoint's restarts at dispatch. A later one takes the pinned blocks with it.
    restarts: u32,
    /// What the index held, before any correction.
    prediction: Prediction,
}

impl Placement {
    /// Something happened to this request that its engine's gauges will show.
    fn note_progress(&self) {
        if self.demand.policy.needs_live_gauges() {
            self.endpoint.gauges_wanted.notify_one();
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// The engine worked on it, or may have.
    Ran {
        output_tokens: u32,
        /// As its reply gave them.
        cached_tokens: Option<u32>,
    },
    Refused,
}

impl Outcome {
    pub const fn ran(output_tokens: u32) -> Self {
        Self::Ran { output_tokens, cached_tokens: None }
    }
}

#[derive(Debug)]
pub struct Scheduler {
    members: Members,
    ledgers: Vec<Ledger>,
    places: HashMap<EndpointId, usize>,
    indexes: Vec<(IndexId, IndexSpec)>,
    indexes_made: u64,
    settings: Settings,
    faded_at: Instant,
    random: Rng,
}

impl Scheduler {
    pub fn new(settings: Settings, seed: u64, now: Instant) -> Self {
        Self {
            members: Members::default(),
            ledgers: Vec::new(),
            places: HashMap::default(),
            indexes: Vec::new(),
            indexes_made: 0,
            settings,
            faded_at: now,
            random: Rng::with_seed(seed),
        }
    }

    /// Forgets the endpoints that left, and starts afresh with those that came.
    pub fn set_members(&mut self, members: &Members) {
        if Arc::ptr_eq(&self.members, members) {
            return;
        }
        let mut before: HashMap<_, _> =
            self.ledgers.drain(..).map(|l| (l.endpoint.id, l)).collect();
        let keep_or_open = |endpoint: &Arc<Endpoint>| {
            before.remove(&endpoint.id).unwrap_or_else(|| Ledger::new(Arc::clone(endpoint)))
        };
        self.ledgers.extend(members.iter().map(keep_or_open));
        self.places = members.iter().enumerate().map(|(place, e)| (e.id, place)).collect();
        self.members = Arc::clone(members);
        self.enforce_memory_cap();
    }

    /// An index is kept as long as its name and block size are.
    pub fn set_indexes(&mut self, specs: &[IndexSpec]) {
        let mut indexes = Vec::new();
        for spec in specs {
            self.indexes_made += 1;
            indexes.push((self.id_of(spec).unwrap_or(IndexId(self.indexes_made)), spec.clone()));
        }
        for ledger in &mut self.ledgers {
            ledger.caches.retain(|(held, _)| indexes.iter().any(|(id, _)| id == held));
        }
        self.indexes = indexes;
        self.enforce_memory_cap();
    }

    /// Runs the request's policy and counts the request on its choice.
    pub fn dispatch(
        &mut self,
        order: Order,
        now: Instant,
        lap: Lap,
    ) -> Result<Placement, Unplaced> {
        let Order { demand, flow, headers, subset } = order;
        let may_shed = flow.priority < 0;
        if self.ledgers.is_empty() && !may_shed {
            return Err(Unplaced::EmptyPool);
        }
        self.catch_up(now);
        self.age_evidence(now);
        let (ask, mut random) = (Ask { demand: &demand, headers, now }, self.random.fork());
        let alternatives = self.settings.alternatives;
        let Choice { place, fallbacks } =
            self.with_candidates(ask, subset, &mut random, |candidates, random| {
                ask_for_gauges(&demand.policy, may_shed, &candidates);
                Chooser { ask, may_shed, alternatives, random, lap }.choose(candidates)
            })?;
        let ledger = &mut self.ledgers[place];
        ledger.unanswered = ledger.unanswered.saturating_add(1);
        ledger.health.note_dispatch(now);
        Ok(Placement { fallbacks, ..self.place(place, demand, flow, now) })
    }

    /// Moves a request to the member at `address`, which served it instead.
    pub fn relocate(&mut self, placement: &mut Placement, address: SocketAddr) -> bool {
        let serves = |ledger: &Ledger| ledger.endpoint.target.address == address;
        let Some(place) = self.ledgers.iter().position(serves) else { return false };
        let emptied = Demand::unread(Arc::clone(&placement.demand.policy), true);
        let demand = std::mem::replace(&mut placement.demand, emptied);
        let moved = self.place(place, demand, placement.flow.clone(), placement.dispatched_at);
        self.finish(std::mem::replace(placement, moved), Outcome::Refused);
        true
    }

    /// The first streamed output of a successful reply has arrived.
    pub fn first_token(&mut self, placement: &mut Placement, now: Instant) {
        placement.note_progress();
        let tokens = std::mem::take(&mut placement.backlog_tokens);
        let Some(ledger) = self.ledger_of(&placement.endpoint) else { return };
        ledger.backlog_tokens -= u64::from(tokens);
        // The wait for a prompt of unknown length says nothing about speed.
        if tokens > 0 && placement.demand.prompt_tokens > 0 {
            ledger.speed.learn(tokens, placement.dispatched_at, now);
        }
        let loads = placement.demand.policy.loads.iter().zip(&mut placement.load_tokens);
        for (load, tokens) in loads.filter(|(load, _)| load.output.is_none()) {
            ledger.refund(&load.name, &placement.flow, 0, std::mem::take(tokens));
        }
    }

    pub fn finish(&mut self, placement: Placement, outcome: Outcome) {
        placement.endpoint.in_flight.fetch_sub(1, Relaxed);
        placement.note_progress();
        let Some(ledger) = self.ledger_of(&placement.endpoint) else { return };
        ledger.backlog_tokens -= u64::from(placement.backlog_tokens);
        for (load, tokens) in placement.demand.policy.loads.iter().zip(placement.load_tokens) {
            ledger.refund(&load.name, &placement.flow, 1, tokens);
        }
        if ledger.restarts != placement.restarts {
            return;
        }
        if let Outcome::Ran { cached_tokens, .. } = outcome {
            ledger.credit.add(placement.prediction, cached_tokens);
        }
        for (chain, pins) in placement.demand.chains.iter().zip(placement.pins) {
            let Some((id, pinned)) = pins else { continue };
            let Some(cache) = ledger.cache_mut(id) else { continue };
            match outcome {
                Outcome::Ran { output_tokens, .. } => {
                    let filler = output_tokens.saturating_add(chain.block_tokens / 2);
                    cache.release(pinned, (filler / chain.block_tokens) as usize);
                }
                Outcome::Refused => cache.withdraw(pinned),
            }
        }
    }

    /// Each index's name and blocks.
    pub fn index_sizes(&self) -> Vec<(Arc<str>, usize)> {
        let size = |id| self.ledgers.iter().filter_map(|l| l.cache(id)).map(|c| c.len()).sum();
        self.indexes.iter().map(|(id, spec)| (Arc::clone(&spec.name), size(*id))).collect()
    }

    pub fn accounts(&self) -> Vec<(Arc<Endpoint>, Vec<Account>)> {
        self.ledgers.iter().map(|l| (Arc::clone(&l.endpoint), l.accounts.clone())).collect()
    }

    /// The most blocks that one index may hold for one endpoint.
    pub fn block_share(&self) -> usize {
        self.settings.index_bytes
            / BYTES_PER_BLOCK
            / (self.ledgers.len() * self.indexes.len()).max(1)
    }

    fn with_candidates<T>(
        &self,
        ask: Ask,
        subset: Option<&Subset>,
        random: &mut Rng,
        use_them: impl FnOnce(Vec<Candidate>, &mut Rng) -> T,
    ) -> T {
        let busiest = self.ledgers.iter().filter_map(|ledger| ledger.snapshot.last_foreign).max();
        let unknown_foreign = busiest.unwrap_or(0).saturating_add(UNKNOWN_LOAD_MARGIN);
        let pool_speed = PoolSpeed::of(self.ledgers.iter().map(|ledger| &ledger.speed));

        let specs = &ask.demand.policy.indexes;
        let mut matched = vec![0; self.ledgers.len() * specs.len()];
        for (index, (spec, chain)) in specs.iter().zip(&ask.demand.chains).enumerate() {
            let Some(id) = self.id_of(spec) else { continue };
            // Endpoints that hold any of a prompt tend to hold the same part of it.
            let mut guess = 0;
            for (place, ledger) in self.ledgers.iter().enumerate() {
                let Some(cache) = ledger.cache(id) else { continue };
                guess = cache.matched(&chain.hashes, guess);
                matched[place * specs.len() + index] = ledger.believed(spec, guess);
            }
        }

        let mut allowed = Vec::with_capacity(self.ledgers.len());
        for (place, ledger) in self.ledgers.iter().enumerate() {
            if subset.is_some_and(|subset| !subset.allows(ledger.endpoint.target.address)) {
                continue;
            }
            allowed.push(Candidate {
                place,
                ledger,
                standing: match self.settings.ejects {
                    true => ledger.standing(ask.demand.fingerprint, ask.now, random),
                    false => Standing::Good,
                },
                matched: &matched[place * specs.len()..][..specs.len()],
                reading: ledger.snapshot.fresh(ask.now),
                foreign: ledger.snapshot.foreign(ask.now).unwrap_or(unknown_foreign),
                slowness: pool_speed.slowness(&ledger.speed),
                score: 0.0,
            });
        }
        use_them(allowed, random)
    }

    fn place(&mut self, place: usize, demand: Demand, flow: Flow, now: Instant) -> Placement {
        let (policy, share) = (&demand.policy, self.block_share());
        let (mut matched, mut pins, mut prediction) =
            (Vec::new(), Vec::new(), Prediction::default());
        for (spec, chain) in policy.indexes.iter().zip(&demand.chains) {
            let mut held = 0;
            pins.push(self.id_of(spec).filter(|_| !chain.hashes.is_empty()).map(|id| {
                let ledger = &mut self.ledgers[place];
                let capacity =
                    spec.capacity_blocks(&ledger.endpoint.snapshot().reading, chain.block_tokens);
                let cache = ledger.open_cache(id);
                cache.resize(capacity, share);
                held = cache.matched(&chain.hashes, 0);
                (id, cache.pin(&chain.hashes))
            }));
            if spec.follows_engine_hits {
                let prompt_tokens = f64::from(demand.prompt_tokens);
                let cached_tokens = prompt_tokens.min(held as f64 * f64::from(chain.block_tokens));
                prediction = Prediction { cached_tokens, prompt_tokens };
            }
            matched.push(self.ledgers[place].believed(spec, held));
        }

        let ledger = &mut self.ledgers[place];
        let backlog_tokens = demand.uncached_tokens(policy.backlog_index, &matched).max(1);
        ledger.backlog_tokens += u64::from(backlog_tokens);
        ledger.endpoint.in_flight.fetch_add(1, Relaxed);
        let charge = |load: &LoadSpec| {
            let tokens = load.tokens_of(&demand, &matched);
            ledger.charge(&load.name, &flow, tokens);
            tokens
        };
        let placement = Placement {
            load_tokens: policy.loads.iter().map(charge).collect(),
            endpoint: Arc::clone(&ledger.endpoint),
            fallbacks: Vec::new(),
            demand,
            matched,
            flow,
            dispatched_at: now,
            backlog_tokens,
            pins,
            restarts: ledger.restarts,
            prediction,
        };
        placement.note_progress();
        placement
    }

    /// At most once a second.
    fn age_evidence(&mut self, now: Instant) {
        let seconds = now.saturating_duration_since(self.faded_at).as_secs_f64();
        if seconds < 1.0 {
            return;
        }
        self.faded_at = now;
        let kept = (-seconds / EVIDENCE_HALF_LIFE_SECONDS).exp2();
        for ledger in &mut self.ledgers {
            ledger.speed.fade(kept);
            ledger.credit.fade(kept);
            ledger.health.fade(kept);
            ledger.credit.read(&ledger.snapshot.reading);
        }
    }

    fn enforce_memory_cap(&mut self) {
        let share = self.block_share();
        let caches = self.ledgers.iter_mut().flat_map(|ledger| &mut ledger.caches);
        caches.for_each(|(_, cache)| cache.resize(cache.capacity(), share));
    }

    fn id_of(&self, spec: &IndexSpec) -> Option<IndexId> {
        let is_same =
            |kept: &IndexSpec| kept.name == spec.name && kept.block_tokens == spec.block_tokens;
        self.indexes.iter().find(|(_, kept)| is_same(kept)).map(|(id, _)| *id)
    }

    fn ledger_of(&mut self, endpoint: &Endpoint) -> Option<&mut Ledger> {
        Some(&mut self.ledgers[*self.places.get(&endpoint.id)?])
    }
}

/// A queue drains, and other clients come and go, with no event that we would see. A request that
/// may be shed is judged by the whole pool.
fn ask_for_gauges(policy: &Policy, may_shed: bool, candidates: &[Candidate]) {
    let judges_all = may_shed && policy.detector.plugin.needs_live_gauges();
    if judges_all || policy.needs_live_gauges() {
        let may_move = |c: &&Candidate| {
            judges_all
                || c.reading.is_some_and(|r| {
                    r.waiting > Some(0) || c.ledger.snapshot.last_foreign > Some(0)
                })
        };
        candidates.iter().filter(may_move).for_each(|c| c.endpoint().gauges_wanted.notify_one());
    }
}
