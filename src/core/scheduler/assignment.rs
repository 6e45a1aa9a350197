//! A request on its endpoint, and the events that change its counts: dispatch, first token, finish.

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use super::{
    BestMatch, EndpointState, Event, Place, Reasoning, RequestFeatures, Scheduler, Scores, Stage,
    forecasts::Sample, load::Charge,
};
use crate::core::{
    flow_control::Flow,
    health::Attempt,
    index::{CacheKey, Pinned, Prediction, Reuse, TokenRatio},
    payload::TransferLimits,
    pool::Endpoint,
    sessions::Home,
};

/// A request that is counted on an endpoint until it is handed to [`Scheduler::finish`].
#[derive(Debug)]
#[must_use]
pub struct Assignment {
    pub endpoint: Arc<Endpoint>,
    /// The data-parallel rank behind the endpoint's port, as a request names it.
    pub rank: Option<u16>,
    /// The picker's further choices, best first.
    pub fallbacks: Vec<SocketAddr>,
    /// A peer that holds more of the prompt, for the engine to pull from.
    pub cache_source: Option<SocketAddr>,
    pub transfer_limits: TransferLimits,
    /// Why the endpoint was chosen, followed by the same for each helper stage.
    pub reasoning: Vec<Reasoning>,
    /// Every candidate's score, if [`Settings::keeps_scores`](super::Settings) is set.
    pub scores: Scores,
    /// The best match in each index; empty unless this replica chose the endpoint.
    pub best_matches: Vec<BestMatch>,
    /// The profile that chose the destination, if one of this replica did.
    pub profile: Option<Arc<str>>,
    pub stage: Stage,
    /// The stages that this endpoint hands to others. They count until the first token.
    pub helpers: Vec<Assignment>,
    pub features: Arc<RequestFeatures>,
    /// Blocks that the endpoint held, in each index.
    pub matched: Vec<usize>,
    pub dispatched_at: Instant,
    /// Its number among this replica's assignments, by which other replicas know it.
    pub(super) number: u64,
    /// The request as health sees it, while its reply is awaited.
    pub attempt: Option<Arc<Attempt>>,
    charge: Charge,
    pins: Vec<Option<(CacheKey, Pinned)>>,
    reuse: Reuse,
    /// The endpoint's restart count at dispatch. A later restart invalidates `pins`.
    pub(super) restarts: u32,
    /// The cache hit that the index predicted, before scaling by its confidence.
    prediction: Prediction,
    pub(super) is_late: bool,
    /// `None` unless the policy predicts latency.
    pub(super) sample: Option<Box<Sample>>,
}

impl Assignment {
    /// This assignment, followed by those of its helpers.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.helpers)
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    /// `None` for another replica's request.
    pub fn flow(&self) -> Option<&Flow> {
        self.charge.flow.as_ref()
    }

    /// Where the gateway is to send the request.
    pub fn destination(&self) -> SocketAddr {
        let address = self.endpoint.target.address;
        (address.ip(), self.features.policy.handler.primary_port.unwrap_or(address.port())).into()
    }

    /// Marks a request that was reported too late to measure its engine's speed or cache hits.
    pub fn mark_late(&mut self) {
        (self.prediction, self.reuse, self.is_late) =
            (Prediction::default(), Reuse::default(), true);
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// The engine worked on the request, or may have. The optional counts are from its usage.
    Ran { input_tokens: Option<u32>, output_tokens: u32, cached_tokens: Option<u32> },
    /// The engine never ran the request, so its prompt is not cached.
    Refused,
}

impl Outcome {
    pub fn output_tokens(self) -> u32 {
        if let Self::Ran { output_tokens, .. } = self { output_tokens } else { 0 }
    }

    pub const fn ran(output_tokens: u32) -> Self {
        Self::Ran { input_tokens: None, output_tokens, cached_tokens: None }
    }
}

impl Scheduler {
    /// Counts a request at `place`, and adds its prompt to the indexes there.
    pub(super) fn assign(
        &mut self,
        place: Place,
        stage: Stage,
        features: &Arc<RequestFeatures>,
        flow: Option<Flow>,
        now: Instant,
    ) -> Assignment {
        let (position, rank) = (place.position, place.rank.unwrap_or(0));
        let ranks = self.ranks_of(&self.endpoints[position], features);
        self.assignments_made += 1;
        self.endpoints[position].index.size.model_ratio =
            self.token_ratios.of(&features.target_model);
        let limit = self.block_share();
        let pool_size = self.endpoints.len();
        let (mut matched, mut pins, mut prediction) = <(Vec<_>, Vec<_>, _)>::default();
        let mut reuse = Reuse::default();
        for (spec, chain) in features.policy.indexes.iter().zip(&features.chains) {
            let holds_prompt =
                !chain.hashes.is_empty() && stage != Stage::Encode && spec.burst.is_none();
            let key = self.id_of(spec).filter(|_| holds_prompt).map(|id| (id, rank));
            let EndpointState { endpoint, snapshot, index, .. } = &mut self.endpoints[position];
            let added =
                key.map(|key| index.pin((key, ranks), spec, chain, &snapshot.reading, limit));
            let held = added.as_ref().map(|added| added.held).unwrap_or_default();
            pins.push(key.zip(added).map(|(key, added)| {
                if spec.learns_size() {
                    reuse = added.reuse;
                }
                (key, added.pinned)
            }));
            let blocks = index.matched(spec, chain, held.worth(), chain.stride_among(pool_size));
            matched.push(blocks + chain.placed_blocks(endpoint.id));
            if holds_prompt {
                index.speculate(spec, chain, limit, now);
            }
            if holds_prompt && spec.follows_engine_hits {
                let prompt_tokens = f64::from(features.prompt_tokens);
                let tokens =
                    held.believed as f64 * f64::from(chain.block_tokens) * features.token_ratio;
                prediction = Prediction { cached_tokens: prompt_tokens.min(tokens), prompt_tokens };
            }
        }

        let sample = self.open_sample(place, stage, features, &matched, now);
        let state = &mut self.endpoints[position];
        if let Some((gate, turn)) = features.counted_by(stage) {
            gate.start(turn, &state.endpoint, now);
        }
        state.index.size.note_request(&reuse);
        let smallest = &mut self.groups[state.health.group].smallest_cache_blocks;
        *smallest = smallest.or(state.index.learned_blocks());
        // A request with no body is not inference, so it is no load.
        state.endpoint.in_flight.fetch_add(features.has_body.into(), Relaxed);
        let assignment = Assignment {
            charge: state.load.add(features, stage, rank, &matched, flow),
            endpoint: Arc::clone(&state.endpoint),
            rank: place.rank.map(|rank| state.snapshot.reading.ranks[rank].id),
            fallbacks: Vec::new(),
            cache_source: None,
            transfer_limits: TransferLimits::default(),
            reasoning: Vec::new(),
            profile: None,
            scores: Scores::new(),
            best_matches: Vec::new(),
            stage,
            helpers: Vec::new(),
            features: Arc::clone(features),
            matched,
            number: self.assignments_made,
            attempt: None,
            dispatched_at: now,
            pins,
            reuse,
            restarts: state.restarts,
            prediction,
            is_late: false,
            sample,
        };
        let event = || {
            Event::Dispatch(
                Arc::clone(&assignment.endpoint),
                assignment.rank,
                stage,
                Arc::clone(features),
            )
        };
        self.announce(&assignment, event);
        assignment
    }

    /// Counts a request whose endpoint was chosen elsewhere: by another replica, which gives no
    /// `flow`, or by the picker that a shadow watches.
    pub fn assign_to(
        &mut self,
        endpoint: &Endpoint,
        rank: Option<u16>,
        stage: Stage,
        features: &Arc<RequestFeatures>,
        flow: Option<Flow>,
        now: Instant,
    ) -> Option<Assignment> {
        let position = *self.positions.get(&endpoint.id)?;
        let (at, is_ours) = (self.moment(now), flow.is_some());
        self.endpoints[position].sync_with_scrapes(self.settings.ejects, at);
        let place = self.place_at(position, rank, features);
        self.note_foreign_turn(place, features, now);
        let mut assignment = self.assign(place, stage, features, flow, now);
        if is_ours {
            self.watch(&mut assignment);
            self.place_media(&assignment);
        }
        Some(assignment)
    }

    pub(super) fn place_media(&self, assignment: &Assignment) {
        assignment
            .features
            .encoder_caches()
            .for_each(|cache| cache.place(assignment, &self.members));
    }

    /// The rank that was named or, if none was, the one that we would have named.
    fn place_at(&self, position: usize, rank: Option<u16>, features: &RequestFeatures) -> Place {
        let state = &self.endpoints[position];
        let is_other = |at: usize| rank.is_some_and(|id| state.snapshot.reading.ranks[at].id != id);
        Place { position, rank: self.best_rank(state, features, is_other) }
    }

    /// Moves a request to the member at `address`, which served it instead.
    pub fn relocate(&mut self, assignment: &mut Assignment, address: SocketAddr) -> bool {
        let serves = |state: &EndpointState| state.endpoint.target.address == address;
        let Some(position) = self.endpoints.iter().position(serves) else { return false };
        let Assignment { rank, stage, features, charge, dispatched_at, .. } = &*assignment;
        let place = self.place_at(position, *rank, features);
        let mut moved = self.assign(place, *stage, features, charge.flow.clone(), *dispatched_at);
        moved.profile = assignment.profile.take();
        moved.helpers = mem::take(&mut assignment.helpers);
        self.expect_moved_reply(&mut moved, assignment);
        self.watch(&mut moved);
        self.place_media(&moved);
        let now = moved.dispatched_at;
        self.finish(mem::replace(assignment, moved), Outcome::Refused, now);
        true
    }

    /// Ends a request's prefill: the first streamed output of a successful reply has arrived.
    pub fn first_token(&mut self, assignment: &mut Assignment, now: Instant) {
        // A stall says nothing about speed.
        let is_timely = self.record_first_output(assignment, now) && !assignment.is_late;
        for mut helper in mem::take(&mut assignment.helpers) {
            helper.is_late |= !is_timely;
            self.first_token(&mut helper, now);
            self.finish(helper, Outcome::ran(0), now);
        }
        self.learn_first_token(assignment, now);
        self.announce(assignment, || Event::FirstToken);
        assignment.features.encoder_caches().for_each(|cache| cache.release(assignment, true));
        let Some(state) = self.state_of(&assignment.endpoint) else { return };
        let tokens = state.load.end_prefill(&assignment.features, &mut assignment.charge);
        // The wait for a prompt of unknown length says nothing about speed.
        if tokens > 0 && assignment.features.prompt_tokens > 0 && is_timely {
            state.speed.learn(tokens, assignment.dispatched_at, now);
        }
    }

    pub fn finish(&mut self, mut assignment: Assignment, outcome: Outcome, now: Instant) {
        for helper in mem::take(&mut assignment.helpers) {
            let has_run = matches!(outcome, Outcome::Ran { .. });
            self.finish(helper, if has_run { Outcome::ran(0) } else { outcome }, now);
        }
        assignment.endpoint.in_flight.fetch_sub(assignment.features.has_body.into(), Relaxed);
        self.stop_watching(&mut assignment);
        self.announce(&assignment, || Event::Finish(outcome));
        if assignment.charge.flow.is_some() {
            let observers = assignment.features.policy.observers();
            observers.for_each(|plugin| plugin.finished(&assignment, outcome));
        }
        if let Some((gate, turn)) = assignment.features.counted_by(assignment.stage) {
            gate.end(turn, outcome, now);
        }
        self.close_sample(&mut assignment, now);
        for cache in assignment.features.encoder_caches() {
            cache.release(&assignment, matches!(outcome, Outcome::Ran { .. }));
        }
        self.release(assignment, outcome, now);
        self.drop_drained();
    }

    /// Takes back what a request added to its endpoint's load and indexes.
    fn release(&mut self, assignment: Assignment, outcome: Outcome, now: Instant) {
        let Assignment { endpoint, features, charge, matched, pins, .. } = assignment;
        let sample = match outcome {
            Outcome::Ran { input_tokens: Some(real), .. } if features.modalities.is_empty() => {
                TokenRatio::sample(real, f64::from(features.prompt_tokens) / features.token_ratio)
            }
            _ => None,
        };
        sample.into_iter().for_each(|sample| self.token_ratios.add(&features.target_model, sample));
        let Some(state) = self.state_of(&endpoint) else { return };
        state.load.remove(&features, &charge, now);
        if state.restarts != assignment.restarts {
            return;
        }
        let mut output = None;
        if let Outcome::Ran { output_tokens, cached_tokens, .. } = outcome {
            state.index.size.note_reply(&assignment.reuse, sample, cached_tokens, output_tokens);
            output = Some((f64::from(output_tokens) / state.index.size.token_ratio()) as u32);
            let predicted = features.reported_match(&matched);
            state.index.confidence.check(assignment.prediction, cached_tokens);
            state.index.confidence.count_hits(features.prompt_tokens, predicted, cached_tokens);
        }
        let kept = features.policy.hold_index().filter(|_| output.is_some());
        let home = kept.and_then(|at| {
            let &((id, rank), _) = pins[at].as_ref()?;
            Some(Home {
                endpoint: endpoint.id,
                rank,
                stamp: state.index.approximate(id, rank)?.clock(),
            })
        });
        for (chain, pin) in features.chains.iter().zip(pins) {
            let Some((key, pinned)) = pin else { continue };
            let blocks = |n: u32| n.saturating_add(chain.block_tokens / 2) / chain.block_tokens;
            state.index.unpin(key, pinned, output.map(|tokens| blocks(tokens) as usize));
        }
        home.into_iter().for_each(|home| self.note_pause(&features, home, now));
    }

    /// Journals an event for the other replicas, and asks for a scrape if the policy needs gauges.
    fn announce(&self, assignment: &Assignment, event: impl FnOnce() -> Event) {
        if assignment.features.policy.needs_live_gauges() {
            assignment.endpoint.gauges_wanted.notify_one();
        }
        if let Some(journal) = &self.journal
            && assignment.charge.flow.is_some()
            && assignment.features.has_body
        {
            journal.note(assignment.number, event());
        }
    }
}
