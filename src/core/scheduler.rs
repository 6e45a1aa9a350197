//! Runs a policy over the endpoints, and keeps the counts and prefix indexes that it reads.
//!
//! There is no I/O and no clock here. A request changes counts and indexes at three moments:
//! dispatch, first token and finish.

mod assignment;
mod candidate;
mod candidates;
mod endpoint_state;
mod features;
mod handler;
mod hit_rates;
mod journal;
mod policy;
mod preview;
mod profile;
mod reasoning;
mod report;
mod saturation;
mod select;
mod speed;
mod subset;
#[cfg(test)]
pub mod test_support;
#[cfg(test)]
mod tests;
mod verdicts;

use std::{sync::Arc, time::Instant};

pub use crate::core::index::exact::{Copies, Holdings, KeyChange, MAX_TIERS, TokenKeys};
pub use crate::core::index::spec::{
    ExactSpec, Extent, IndexSpec, LoadSpec, MAX_BLOCK_TOKENS, MIN_BLOCK_TOKENS, OutputEstimate,
};
pub use assignment::{Outcome, Placement};
pub use candidate::{Candidate, IndexRef, LoadRef};
use candidates::ask_for_gauges;
pub use endpoint_state::Account;
use endpoint_state::{IndexId, Ledger};
use fastrand::Rng;
pub use features::{Chain, Demand, Flow, Tokenized};
use foldhash::HashMap;
pub use handler::{Handler, Handover};
pub use journal::{Event, Journal, Page};
use policy::Lap;
pub use policy::{Ask, HeaderLookup, Measure, NoHeaders, Plugin, Policy, Served, Step};
pub use preview::Preview;
pub use profile::{Profile, Stage};
pub use reasoning::{Contender, Reasoning, Scores};
pub use report::Overview;
pub use select::{BestMatch, Member};
use select::{Choice, Chooser};
pub use subset::Subset;
pub use verdicts::{Change, HealthChanges};

use crate::core::{
    index::BYTES_PER_BLOCK,
    pool::{Endpoint, EndpointId, Members},
};

/// Without fading, one bad spell could starve an endpoint of the requests that would clear it.
const EVIDENCE_HALF_LIFE_SECONDS: f64 = 60.0;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub index_bytes: usize,
    pub ejects: bool,
    /// How many endpoints to list after the chosen one, if the picker lists fewer.
    pub alternatives: usize,
    /// Whether a placement carries every candidate's score.
    pub keeps_scores: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { index_bytes: 512 << 20, ejects: true, alternatives: 0, keeps_scores: false }
    }
}

/// A request to place.
pub struct Order<'a> {
    pub demand: Arc<Demand>,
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
    ScreenedOut,
    FilteredOut,
    UnknownProfile,
    /// The request is wanted only if its destination holds some of its prompt.
    NotCached,
}

#[derive(Debug)]
pub struct Scheduler {
    /// Hears of this replica's own requests.
    pub journal: Option<Arc<Journal>>,
    placements_made: u64,
    members: Members,
    ledgers: Vec<Ledger>,
    places: HashMap<EndpointId, usize>,
    indexes: Vec<(IndexId, IndexSpec)>,
    indexes_made: u64,
    pub settings: Settings,
    faded_at: Instant,
    random: Rng,
}

impl Scheduler {
    pub fn new(settings: Settings, seed: u64, now: Instant) -> Self {
        Self {
            journal: None,
            placements_made: 0,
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
        let (policy, priority) = (&demand.policy, flow.priority);
        if self.ledgers.is_empty() && !policy.sheds(priority) {
            return Err(Unplaced::EmptyPool);
        }
        self.catch_up(now);
        self.age_evidence(now);
        let profile = policy.handler.main_profile(&policy.profiles, headers)?;
        let ask = Ask { demand: &demand, headers, profile, now };
        let (Settings { alternatives, keeps_scores, .. }, mut random) =
            (self.settings, self.random.fork());
        let choice = self.with_candidates(ask, subset, &mut random, |candidates, random| {
            ask_for_gauges(policy, priority, &candidates);
            Chooser { alternatives, keeps_scores, ..Chooser::new(ask, priority, random, lap) }
                .choose(candidates)
        })?;
        let Choice {
            place,
            stage,
            fallbacks,
            helpers,
            cache_source,
            reasoning,
            scores,
            best_matches,
        } = choice;
        let mut send = |(place, stage): (usize, Stage)| {
            let ledger = &mut self.ledgers[place];
            ledger.unanswered = ledger.unanswered.saturating_add(1);
            ledger.health.note_dispatch(now);
            self.place(place, stage, &demand, Some(flow.clone()), now)
        };
        let mut placement = send((place, stage));
        placement.helpers = helpers.into_iter().map(send).collect();
        (placement.fallbacks, placement.cache_source) = (fallbacks, cache_source);
        (placement.reasoning, placement.scores) = (reasoning, scores);
        placement.best_matches = best_matches;
        Ok(placement)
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
        let exact = self.indexes.iter().filter(|(_, spec)| spec.exact.is_some()).count();
        let shares = self.ledgers.len() * (self.indexes.len() + exact);
        self.settings.index_bytes / BYTES_PER_BLOCK / shares.max(1)
    }

    /// A block of the exact index is kept twice: by the engine's hash and by our key.
    pub fn exact_share(&self) -> usize {
        self.block_share() / 2
    }

    pub fn holdings_of(&mut self, endpoint: &Endpoint) -> Option<&mut Holdings> {
        Some(self.ledgers[*self.places.get(&endpoint.id)?].holdings.get_or_insert_default())
    }

    /// Each endpoint's publishers, whether events were lost, and its blocks.
    pub fn holdings(&self) -> Vec<(Arc<Endpoint>, [usize; 3])> {
        let figures =
            |held: &Holdings| [held.feeds as usize, (held.partial_feeds > 0).into(), held.len()];
        let of = |l: &Ledger| {
            (Arc::clone(&l.endpoint), l.holdings.as_deref().map(figures).unwrap_or_default())
        };
        self.ledgers.iter().map(of).collect()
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
            ledger.hit_rates.fade(kept);
            ledger.credit.read(&ledger.snapshot.reading);
        }
    }

    fn enforce_memory_cap(&mut self) {
        let share = self.block_share();
        let caches = self.ledgers.iter_mut().flat_map(|ledger| &mut ledger.caches);
        caches.for_each(|(_, cache)| cache.resize(cache.capacity(), share));
    }

    fn id_of(&self, spec: &IndexSpec) -> Option<IndexId> {
        self.indexes.iter().find(|(_, kept)| kept.is_same_as(spec)).map(|(id, _)| *id)
    }
}
