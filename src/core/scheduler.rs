//! Runs a policy over the endpoints, and keeps the counts and prefix indexes that it reads.
//!
//! There is no I/O and no clock here. A request changes counts and indexes at three moments:
//! dispatch, first token and finish.

mod assignment;
mod candidates;
mod delivery;
mod endpoint_state;
mod features;
mod forecasts;
mod groups;
mod headroom;
mod hold;
mod issuer;
mod journal;
mod load;
mod policy;
mod prefill_first;
mod preview;
mod profile;
mod ranks;
mod reasoning;
mod report;
mod roles;
mod room;
mod saturation;
mod select;
mod serving;
mod session_gate;
mod speed;
mod subset;
#[cfg(test)]
pub mod test_support;
#[cfg(test)]
mod tests;
mod workload;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

pub use assignment::{Assignment, Outcome};
use candidates::Place;
pub use candidates::{Candidate, IndexRef, LoadRef};
pub use delivery::HealthNews;
use endpoint_state::EndpointState;
use fastrand::Rng;
pub use features::{RequestFeatures, Tokenized};
use foldhash::HashMap;
pub use forecasts::{LOOKUP_STEP, PREDICTION_STEP, Timing};
use groups::Group;
pub use headroom::*;
use hold::{Fit, Holding};
pub use journal::{Event, Journal, Page};
pub use load::{Account, LoadSpec, OutputEstimate};
pub use policy::{PluginInfo, PluginTimer, Policy, Step};
pub use preview::Preview;
pub use profile::{Handler, HelperStage, Profile, Stage};
pub use reasoning::{Contender, Reasoning, Scores};
pub use report::Overview;
pub use roles::*;
use room::Gate;
pub use saturation::Saturation;
use select::Selector;
pub use select::{BestMatch, Participant};
pub use serving::Service;
use serving::{Catalogue, Servers};
pub use session_gate::{NoFit, SessionGate, SessionTurn};
pub use subset::Subset;
pub use workload::{OWN_WAIT_WEIGHT, Workload};

use crate::core::{
    flow_control::{Flow, HoldTerms, Reach, Wait},
    health::Retries,
    index::{BYTES_PER_BLOCK, ExactIndex, IndexId, IndexSpec, ModelRatios},
    pool::{Endpoint, EndpointId, Members, Rules},
};

/// The half-life of learned statistics. Without decay, one bad spell could starve an endpoint.
const EVIDENCE_HALF_LIFE_SECONDS: f64 = 60.0;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub index_bytes: usize,
    pub ejects: bool,
    /// How many endpoints to list after the chosen one, if the picker lists fewer.
    pub alternatives: usize,
    /// Whether an assignment carries every candidate's score.
    pub keeps_scores: bool,
    /// Whether the data-parallel ranks behind one port are told apart.
    pub names_ranks: bool,
    /// The longest that a request is held. Zero turns the hold off.
    pub max_hold: Duration,
    pub routes_by_model: bool,
    pub rejects_unknown_models: bool,
    pub follows_ids: bool,
    /// Whether a model whose endpoints have left the pool counts as down, and not as unknown.
    pub remembers_departed_models: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            index_bytes: 512 << 20,
            ejects: true,
            alternatives: 0,
            keeps_scores: false,
            names_ranks: true,
            max_hold: Duration::from_secs(240),
            routes_by_model: true,
            rejects_unknown_models: false,
            follows_ids: true,
            remembers_departed_models: false,
        }
    }
}

/// A request that needs an endpoint.
pub struct PickRequest<'a> {
    pub features: Arc<RequestFeatures>,
    pub flow: Flow,
    pub headers: &'a dyn HeaderLookup,
    pub subset: Option<&'a Subset>,
    pub hold: HoldTerms<'a>,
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
    /// The engines that could serve it say that they cannot take work.
    Halted,
    /// The pool has other models, but none of this one's endpoints can take work.
    ModelDown,
    UnknownModel,
    MustWait(Wait),
}

#[derive(Debug)]
pub struct Scheduler {
    /// The log of this replica's request events, for the other replicas.
    pub journal: Option<Arc<Journal>>,
    /// The pool's rules, for the priorities of its objectives. Only flow control needs them.
    pub pool_rules: Arc<Rules>,
    assignments_made: u64,
    members: Members,
    endpoints: Vec<EndpointState>,
    positions: HashMap<EndpointId, usize>,
    /// Endpoints that have left the pool, until their requests end.
    draining: Vec<EndpointState>,
    /// Counts the changes of members and of policy.
    generation: u64,
    token_ratios: ModelRatios,
    latency_models: forecasts::Models,
    catalogue: Catalogue,
    /// The whole pool's group and, if the pool has several models, one more for each.
    groups: Vec<Group>,
    retries: Retries,
    reviewed_at: Instant,
    was_pool_failing: bool,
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
            pool_rules: Arc::default(),
            assignments_made: 0,
            members: Members::default(),
            endpoints: Vec::new(),
            positions: HashMap::default(),
            draining: Vec::new(),
            generation: 0,
            token_ratios: ModelRatios::default(),
            latency_models: forecasts::Models::default(),
            catalogue: Catalogue::default(),
            groups: vec![Group::default()],
            retries: Retries::default(),
            reviewed_at: now,
            was_pool_failing: false,
            indexes: Vec::new(),
            indexes_made: 0,
            settings,
            faded_at: now,
            random: Rng::with_seed(seed),
        }
    }

    /// Creates state for endpoints that joined the pool. Those that left keep theirs while they drain.
    pub fn set_members(&mut self, members: &Members) {
        if Arc::ptr_eq(&self.members, members) {
            return;
        }
        let before = self.endpoints.drain(..).chain(self.draining.drain(..));
        let mut before: HashMap<_, _> = before.map(|state| (state.endpoint.id, state)).collect();
        let keep_or_open = |endpoint: &Arc<Endpoint>| {
            before.remove(&endpoint.id).unwrap_or_else(|| EndpointState::new(Arc::clone(endpoint)))
        };
        self.endpoints.extend(members.iter().map(keep_or_open));
        self.positions = members.iter().enumerate().map(|(position, e)| (e.id, position)).collect();
        if self.settings.remembers_departed_models {
            let lists = before.values().filter_map(|state| state.endpoint.models());
            lists.for_each(|list| self.note_departure(&list));
        }
        self.draining.extend(before.into_values());
        self.drop_drained();
        self.draining.sort_by_key(|state| state.endpoint.target.address);
        self.members = Arc::clone(members);
        self.catalogue.is_outdated = true;
        self.fit_indexes();
    }

    /// Sets the prefix indexes. One whose name and block size are unchanged keeps its contents.
    pub fn set_indexes(&mut self, specs: &[IndexSpec]) {
        let mut indexes = Vec::new();
        for spec in specs {
            self.indexes_made += 1;
            indexes.push((self.id_of(spec).unwrap_or(IndexId(self.indexes_made)), spec.clone()));
        }
        self.indexes = indexes;
        self.fit_indexes();
    }

    /// Runs the request's policy, and counts the request on the endpoints that it chooses.
    pub fn dispatch(
        &mut self,
        request: PickRequest,
        now: Instant,
        timer: PluginTimer,
    ) -> Result<Assignment, Unassigned> {
        let PickRequest { features, flow, subset, .. } = &request;
        let gated_since = self.approach_session_gate(&request, now);
        // A held request that may wait no longer is sent, even past an endpoint's limit.
        let must_go = request.hold.since.is_some() && request.hold.behind.is_none();
        let rules = features.policy.queueing.as_ref().filter(|_| features.has_body && !must_go);
        self.refresh(now);
        let servers = self.servers_of(features, now);
        let generation = self.generation;
        let has_subset = subset.is_some() || !matches!(servers, Servers::All(_));
        let objectives = self.pool_rules.priorities.values().copied();
        let ceiling = rules.map(|rules| rules.ceiling(flow.priority, objectives));
        let gate = ceiling.map(|ceiling| Gate { ceiling, generation, has_subset });
        if matches!(servers, Servers::Unknown) {
            return Err(Unassigned::UnknownModel);
        }
        if self.are_all_down(&servers) {
            let reach = Reach::of((generation, &features.target_model), std::iter::empty());
            let wait = Unassigned::MustWait(Wait::NoRoom(Some(reach)));
            return Err(gate.map_or(Unassigned::ModelDown, |_| wait));
        }
        if self.endpoints.is_empty() && !features.policy.sheds(flow.priority) {
            return Err(
                gate.map_or(Unassigned::EmptyPool, |_| Unassigned::MustWait(Wait::NoRoom(None)))
            );
        }
        let Settings { alternatives, keeps_scores, .. } = self.settings;
        let holding = self.holding(&request, now);
        // A hold never ends in being shed.
        let priority =
            if request.hold.since.is_some() { flow.priority.max(0) } else { flow.priority };
        let forecaster = self.forecaster(features);
        let selected =
            self.with_candidates_for(&request, &servers, now, |ctx, mut candidates, random| {
                forecaster.predict(ctx, &mut candidates, timer);
                candidates::request_gauges(&features.policy, priority, &candidates);
                let selector =
                    Selector::new(PluginContext { gated_since, ..ctx }, priority, random, timer);
                Selector { alternatives, keeps_scores, gate, holding, ..selector }
                    .select(candidates)
            })?;
        let selection = selected.map_err(|unassigned| match unassigned {
            // A pool that can serve nobody counts as empty, and an empty pool is waited for.
            Unassigned::EmptySubset | Unassigned::ScreenedOut | Unassigned::FilteredOut
                if gate.is_some() && self.saturation(&features.policy, now).effective.is_none() =>
            {
                Unassigned::MustWait(Wait::NoRoom(None))
            }
            Unassigned::MustWait(Wait::Held(hold)) => {
                self.note_hold(features, hold, now);
                unassigned
            }
            _ => unassigned,
        })?;
        if let Some((gate, since)) = features.policy.session_gate.as_ref().zip(gated_since) {
            let destination = &self.endpoints[selection.parts[0].0.position].endpoint;
            gate.release(features.turn, destination, now - since, now);
        }
        let at = self.moment(now);
        let mut parts = selection.parts.into_iter().map(|(place, stage)| {
            if features.has_body {
                self.endpoints[place.position].health.note_pick(true, at);
            }
            if selection.is_paced {
                self.endpoints[place.position].paced_at = Some(now);
            }
            self.assign(place, stage, features, Some(flow.clone()), now)
        });
        let mut assignment = parts.next().expect("a selection has a destination");
        assignment.helpers = parts.collect();
        assignment.fallbacks = selection.fallbacks;
        assignment.cache_source = selection.cache_source;
        assignment.profile = selection.reasoning.first().map(|why| Arc::clone(&why.profile));
        assignment.transfer_limits = selection.transfer_limits;
        assignment.reasoning = selection.reasoning;
        assignment.scores = selection.scores;
        assignment.best_matches = selection.best_matches;
        self.expect_reply(&mut assignment, request.headers);
        self.watch(&mut assignment);
        self.place_media(&assignment);
        Ok(assignment)
    }

    /// The most blocks that one index may hold for one endpoint.
    pub fn block_share(&self) -> usize {
        let exact = self.indexes.iter().filter(|(_, spec)| spec.exact.is_some()).count();
        let shares = self.endpoints.len() * (self.indexes.len() + exact);
        self.settings.index_bytes / BYTES_PER_BLOCK / shares.max(1)
    }

    /// The endpoints that are in use, and that serve the request's model.
    pub fn endpoints_for(
        &mut self,
        features: &RequestFeatures,
        now: Instant,
    ) -> Vec<Arc<Endpoint>> {
        self.refresh(now);
        let servers = self.servers_of(features, now);
        let is_able = |&(position, state): &(usize, &EndpointState)| {
            servers.service_at(position).is_some_and(|service| service != Service::BaseOnly)
                && !state.health.is_set_aside()
                && state.health.is_available()
        };
        let able = self.endpoints.iter().enumerate().filter(is_able);
        able.map(|(_, state)| Arc::clone(&state.endpoint)).collect()
    }

    pub fn exact_index_of(&mut self, endpoint: &Endpoint) -> Option<&mut ExactIndex> {
        Some(self.state_of(endpoint)?.index.exact_mut())
    }

    fn state_of(&mut self, endpoint: &Endpoint) -> Option<&mut EndpointState> {
        match self.positions.get(&endpoint.id) {
            Some(&position) => Some(&mut self.endpoints[position]),
            None => self.draining.iter_mut().find(|state| state.endpoint.id == endpoint.id),
        }
    }

    /// Brings the endpoints up to date.
    fn refresh(&mut self, now: Instant) {
        self.sync_with_scrapes(now);
        self.age_evidence(now);
        self.review_health(now);
    }

    fn sync_with_scrapes(&mut self, now: Instant) {
        let (ejects, at) = (self.settings.ejects, self.moment(now));
        for state in &mut self.endpoints {
            state.sync_with_scrapes(ejects, at);
            self.catalogue.is_outdated |= std::mem::take(&mut state.has_new_models);
        }
        self.update_catalogue(now);
    }

    /// Decays the learned statistics, at most once a second.
    fn age_evidence(&mut self, now: Instant) {
        let seconds = now.saturating_duration_since(self.faded_at).as_secs_f64();
        if seconds < 1.0 {
            return;
        }
        self.faded_at = now;
        let kept = (-seconds / EVIDENCE_HALF_LIFE_SECONDS).exp2();
        self.endpoints.iter_mut().for_each(|state| state.fade(kept));
        for group in 0..self.groups.len() {
            self.groups[group].smallest_cache_blocks =
                self.in_group(group).filter_map(|state| state.index.learned_blocks()).min();
        }
    }

    fn drop_drained(&mut self) {
        self.draining.retain(|state| state.endpoint.in_flight.load(Relaxed) > 0);
    }

    fn fit_indexes(&mut self) {
        self.generation += 1;
        let limit = self.block_share();
        let is_wanted = |id| self.indexes.iter().any(|(kept, _)| *kept == id);
        self.endpoints.iter_mut().for_each(|state| state.index.fit(is_wanted, limit));
    }

    fn id_of(&self, spec: &IndexSpec) -> Option<IndexId> {
        self.indexes.iter().find(|(_, kept)| kept.is_same_as(spec)).map(|(id, _)| *id)
    }
}
