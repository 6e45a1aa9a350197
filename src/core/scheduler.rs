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

pub use crate::core::index::exact::{Copies, ExactIndex, KeyChange, MAX_TIERS, TokenKeys};
pub use crate::core::index::spec::{
    ExactSpec, Extent, IndexSpec, LoadSpec, MAX_BLOCK_TOKENS, MIN_BLOCK_TOKENS, OutputEstimate,
};
pub use assignment::{Assignment, Outcome};
pub use candidate::{Candidate, IndexRef, LoadRef};
use candidates::request_gauges;
pub use endpoint_state::Account;
use endpoint_state::{EndpointState, IndexId};
use fastrand::Rng;
pub use features::{Chain, Flow, RequestFeatures, Tokenized};
use foldhash::HashMap;
pub use handler::{Handler, HelperStage};
pub use journal::{Event, Journal, Page};
use policy::PluginTimer;
pub use policy::{
    HeaderLookup, NoHeaders, Plugin, PluginContext, PluginMetric, Policy, Served, Step,
};
pub use preview::Preview;
pub use profile::{Profile, Stage};
pub use reasoning::{Contender, Reasoning, Scores};
pub use report::Overview;
pub use select::{BestMatch, Participant};
use select::{Selection, Selector};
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
    pub features: Arc<RequestFeatures>,
    pub flow: Flow,
    pub headers: &'a dyn HeaderLookup,
    pub subset: Option<&'a Subset>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unassigned {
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
    assignments_made: u64,
    members: Members,
    endpoints: Vec<EndpointState>,
    positions: HashMap<EndpointId, usize>,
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
            assignments_made: 0,
            members: Members::default(),
            endpoints: Vec::new(),
            positions: HashMap::default(),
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
            self.endpoints.drain(..).map(|l| (l.endpoint.id, l)).collect();
        let keep_or_open = |endpoint: &Arc<Endpoint>| {
            before.remove(&endpoint.id).unwrap_or_else(|| EndpointState::new(Arc::clone(endpoint)))
        };
        self.endpoints.extend(members.iter().map(keep_or_open));
        self.positions = members.iter().enumerate().map(|(position, e)| (e.id, position)).collect();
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
        for state in &mut self.endpoints {
            state.caches.retain(|(held, _)| indexes.iter().any(|(id, _)| id == held));
        }
        self.indexes = indexes;
        self.enforce_memory_cap();
    }

    /// Runs the request's policy and counts the request on its choice.
    pub fn dispatch(
        &mut self,
        order: Order,
        now: Instant,
        timer: PluginTimer,
    ) -> Result<Assignment, Unassigned> {
        let Order { features, flow, headers, subset } = order;
        let (policy, priority) = (&features.policy, flow.priority);
        if self.endpoints.is_empty() && !policy.sheds(priority) {
            return Err(Unassigned::EmptyPool);
        }
        self.sync_with_scrapes(now);
        self.age_evidence(now);
        let profile = policy.handler.main_profile(&policy.profiles, headers)?;
        let context = PluginContext { features: &features, headers, profile, now };
        let (Settings { alternatives, keeps_scores, .. }, mut random) =
            (self.settings, self.random.fork());
        let choice = self.with_candidates(context, subset, &mut random, |candidates, random| {
            request_gauges(policy, priority, &candidates);
            Selector {
                alternatives,
                keeps_scores,
                ..Selector::new(context, priority, random, timer)
            }
            .choose(candidates)
        })?;
        let Selection {
            position,
            stage,
            fallbacks,
            helpers,
            cache_source,
            reasoning,
            scores,
            best_matches,
        } = choice;
        let mut send = |(position, stage): (usize, Stage)| {
            let state = &mut self.endpoints[position];
            state.unanswered = state.unanswered.saturating_add(1);
            state.health.note_dispatch(now);
            self.assign(position, stage, &features, Some(flow.clone()), now)
        };
        let mut assignment = send((position, stage));
        assignment.helpers = helpers.into_iter().map(send).collect();
        (assignment.fallbacks, assignment.cache_source) = (fallbacks, cache_source);
        (assignment.reasoning, assignment.scores) = (reasoning, scores);
        assignment.best_matches = best_matches;
        Ok(assignment)
    }

    /// Each index's name and blocks.
    pub fn index_sizes(&self) -> Vec<(Arc<str>, usize)> {
        let size = |id| self.endpoints.iter().filter_map(|l| l.cache(id)).map(|c| c.len()).sum();
        self.indexes.iter().map(|(id, spec)| (Arc::clone(&spec.name), size(*id))).collect()
    }

    pub fn accounts(&self) -> Vec<(Arc<Endpoint>, Vec<Account>)> {
        self.endpoints.iter().map(|l| (Arc::clone(&l.endpoint), l.accounts.clone())).collect()
    }

    /// The most blocks that one index may hold for one endpoint.
    pub fn block_share(&self) -> usize {
        let exact = self.indexes.iter().filter(|(_, spec)| spec.exact.is_some()).count();
        let shares = self.endpoints.len() * (self.indexes.len() + exact);
        self.settings.index_bytes / BYTES_PER_BLOCK / shares.max(1)
    }

    /// A block of the exact index is kept twice: by the engine's hash and by our key.
    pub fn exact_share(&self) -> usize {
        self.block_share() / 2
    }

    pub fn exact_index_of(&mut self, endpoint: &Endpoint) -> Option<&mut ExactIndex> {
        Some(self.endpoints[*self.positions.get(&endpoint.id)?].exact_index.get_or_insert_default())
    }

    /// Each endpoint's publishers, whether events were lost, and its blocks.
    pub fn exact_index(&self) -> Vec<(Arc<Endpoint>, [usize; 3])> {
        let figures =
            |held: &ExactIndex| [held.feeds as usize, (held.partial_feeds > 0).into(), held.len()];
        let of = |l: &EndpointState| {
            (Arc::clone(&l.endpoint), l.exact_index.as_deref().map(figures).unwrap_or_default())
        };
        self.endpoints.iter().map(of).collect()
    }

    /// At most once a second.
    fn age_evidence(&mut self, now: Instant) {
        let seconds = now.saturating_duration_since(self.faded_at).as_secs_f64();
        if seconds < 1.0 {
            return;
        }
        self.faded_at = now;
        let kept = (-seconds / EVIDENCE_HALF_LIFE_SECONDS).exp2();
        for state in &mut self.endpoints {
            state.speed.fade(kept);
            state.confidence.fade(kept);
            state.health.fade(kept);
            state.hit_rates.fade(kept);
            state.confidence.read(&state.snapshot.reading);
        }
    }

    fn enforce_memory_cap(&mut self) {
        let share = self.block_share();
        let caches = self.endpoints.iter_mut().flat_map(|state| &mut state.caches);
        caches.for_each(|(_, cache)| cache.resize(cache.capacity(), share));
    }

    fn id_of(&self, spec: &IndexSpec) -> Option<IndexId> {
        self.indexes.iter().find(|(_, kept)| kept.is_same_as(spec)).map(|(id, _)| *id)
    }
}
