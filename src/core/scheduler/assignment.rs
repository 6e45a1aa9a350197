//! One request's marks on its endpoint's ledger, from its dispatch to its finish.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use super::{
    BestMatch, Event, Flow, LoadSpec, Reasoning, RequestFeatures, Scheduler, Scores, Stage,
    endpoint_state::{EndpointState, IndexId},
};
use crate::core::{
    index::{Pinned, confidence::Prediction},
    pool::Endpoint,
};

/// A request that is counted on an endpoint until it is handed to [`Scheduler::finish`].
#[derive(Debug)]
#[must_use]
pub struct Assignment {
    pub endpoint: Arc<Endpoint>,
    /// The picker's further choices, best first.
    pub fallbacks: Vec<SocketAddr>,
    /// A peer that holds more of the prompt, for the engine to pull from.
    pub cache_source: Option<SocketAddr>,
    /// Why it was chosen, and then its helpers.
    pub reasoning: Vec<Reasoning>,
    /// Only if the settings ask for them.
    pub scores: Scores,
    /// One for each index, if this replica chose the endpoint.
    pub best_matches: Vec<BestMatch>,
    pub stage: Stage,
    /// The stages that this endpoint hands to others. They count until the first token.
    pub helpers: Vec<Assignment>,
    pub features: Arc<RequestFeatures>,
    /// Blocks that the endpoint held, in each index.
    pub matched: Vec<usize>,
    pub dispatched_at: Instant,
    /// `None` for another replica's request.
    flow: Option<Flow>,
    number: u64,
    /// This request's share of the endpoint's backlog; zero after its first token.
    backlog_tokens: u32,
    /// Its share of each of the policy's loads.
    load_tokens: Vec<u64>,
    pins: Vec<Option<(IndexId, Pinned)>>,
    /// The endpoint's restarts at dispatch. A later one takes the pinned blocks with it.
    pub(super) restarts: u32,
    /// What the index held, before any correction.
    prediction: Prediction,
    is_late: bool,
}

impl Assignment {
    /// This one, then its helpers.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.helpers)
    }

    /// Where the gateway is to send the request.
    pub fn destination(&self) -> SocketAddr {
        let address = self.endpoint.target.address;
        (address.ip(), self.features.policy.handler.primary_port.unwrap_or(address.port())).into()
    }

    /// It is heard of too late to say anything of its engine's speed or hits.
    pub fn mark_late(&mut self) {
        (self.prediction, self.is_late) = (Prediction::default(), true);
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

impl Scheduler {
    pub(super) fn assign(
        &mut self,
        position: usize,
        stage: Stage,
        features: &Arc<RequestFeatures>,
        flow: Option<Flow>,
        now: Instant,
    ) -> Assignment {
        self.assignments_made += 1;
        let (policy, share) = (&features.policy, self.block_share());
        let (mut matched, mut pins, mut prediction) =
            (Vec::new(), Vec::new(), Prediction::default());
        for (spec, chain) in policy.indexes.iter().zip(&features.chains) {
            let mut held = 0;
            let holds_prompt = !chain.hashes.is_empty() && stage != Stage::Encode;
            pins.push(self.id_of(spec).filter(|_| holds_prompt).map(|id| {
                let state = &mut self.endpoints[position];
                let capacity =
                    spec.capacity_blocks(&state.endpoint.snapshot().reading, chain.block_tokens);
                let cache = state.open_cache(id);
                cache.resize(capacity, share);
                held = cache.matched(&chain.hashes, 0);
                (id, cache.pin(&chain.hashes))
            }));
            if spec.follows_engine_hits && holds_prompt {
                let prompt_tokens = f64::from(features.prompt_tokens);
                let cached_tokens = prompt_tokens
                    .min(held as f64 * f64::from(chain.block_tokens) * features.token_ratio);
                prediction = Prediction { cached_tokens, prompt_tokens };
            }
            matched.push(self.endpoints[position].matched(
                spec,
                chain,
                held,
                chain.stride_among(self.endpoints.len()),
            ));
            let lifetime = spec.exact.as_ref().and_then(|exact| exact.speculation);
            if let Some((exact, lifetime)) =
                chain.exact.as_ref().zip(lifetime).filter(|_| holds_prompt)
            {
                self.endpoints[position].exact_index.get_or_insert_default().expect(
                    &exact.keys,
                    now + lifetime,
                    share,
                );
            }
        }

        let state = &mut self.endpoints[position];
        let backlog_tokens = match stage {
            Stage::Whole | Stage::Prefill => {
                features.uncached_tokens(policy.backlog_index, &matched).max(1)
            }
            Stage::Encode | Stage::Decode => 0,
        };
        state.context_tokens += u64::from(features.prompt_tokens);
        state.backlog_tokens += u64::from(backlog_tokens);
        state.endpoint.in_flight.fetch_add(1, Relaxed);
        let charge = |load: &LoadSpec| {
            let tokens = load.tokens_of(features, &matched);
            state.charge(&load.name, &flow, tokens);
            tokens
        };
        let assignment = Assignment {
            load_tokens: policy.loads.iter().map(charge).collect(),
            endpoint: Arc::clone(&state.endpoint),
            fallbacks: Vec::new(),
            cache_source: None,
            reasoning: Vec::new(),
            scores: Scores::new(),
            best_matches: Vec::new(),
            stage,
            helpers: Vec::new(),
            features: Arc::clone(features),
            matched,
            flow,
            number: self.assignments_made,
            dispatched_at: now,
            backlog_tokens,
            pins,
            restarts: state.restarts,
            prediction,
            is_late: false,
        };
        self.announce(&assignment, || {
            Event::Dispatch(Arc::clone(&assignment.endpoint), stage, Arc::clone(features))
        });
        assignment
    }

    /// Counts a request that another replica sent.
    pub fn assign_for_peer(
        &mut self,
        endpoint: &Endpoint,
        stage: Stage,
        features: &Arc<RequestFeatures>,
        now: Instant,
    ) -> Option<Assignment> {
        let position = *self.positions.get(&endpoint.id)?;
        self.endpoints[position].sync_with_scrapes(self.settings.ejects, now);
        Some(self.assign(position, stage, features, None, now))
    }

    /// Moves a request to the member at `address`, which served it instead.
    pub fn relocate(&mut self, assignment: &mut Assignment, address: SocketAddr) -> bool {
        let serves = |state: &EndpointState| state.endpoint.target.address == address;
        let Some(position) = self.endpoints.iter().position(serves) else { return false };
        let Assignment { stage, features, flow, dispatched_at, .. } = &*assignment;
        let mut moved = self.assign(position, *stage, features, flow.clone(), *dispatched_at);
        moved.helpers = std::mem::take(&mut assignment.helpers);
        self.finish(std::mem::replace(assignment, moved), Outcome::Refused);
        true
    }

    /// The first streamed output of a successful reply has arrived.
    pub fn first_token(&mut self, assignment: &mut Assignment, now: Instant) {
        for mut helper in std::mem::take(&mut assignment.helpers) {
            self.first_token(&mut helper, now);
            self.finish(helper, Outcome::ran(0));
        }
        self.announce(assignment, || Event::FirstToken);
        let tokens = std::mem::take(&mut assignment.backlog_tokens);
        let Some(state) = self.state_of(&assignment.endpoint) else { return };
        state.backlog_tokens -= u64::from(tokens);
        // The wait for a prompt of unknown length says nothing about speed.
        if tokens > 0 && assignment.features.prompt_tokens > 0 && !assignment.is_late {
            state.speed.learn(tokens, assignment.dispatched_at, now);
        }
        let loads = assignment.features.policy.loads.iter().zip(&mut assignment.load_tokens);
        for (load, tokens) in loads.filter(|(load, _)| load.output.is_none()) {
            state.refund(&load.name, &assignment.flow, 0, std::mem::take(tokens));
        }
    }

    pub fn finish(&mut self, mut assignment: Assignment, outcome: Outcome) {
        for helper in std::mem::take(&mut assignment.helpers) {
            let has_run = matches!(outcome, Outcome::Ran { .. });
            self.finish(helper, if has_run { Outcome::ran(0) } else { outcome });
        }
        assignment.endpoint.in_flight.fetch_sub(1, Relaxed);
        self.announce(&assignment, || Event::Finish(outcome));
        let Some(state) = self.state_of(&assignment.endpoint) else { return };
        state.backlog_tokens -= u64::from(assignment.backlog_tokens);
        state.context_tokens -= u64::from(assignment.features.prompt_tokens);
        for (load, tokens) in assignment.features.policy.loads.iter().zip(&assignment.load_tokens) {
            state.refund(&load.name, &assignment.flow, 1, *tokens);
        }
        if state.restarts != assignment.restarts {
            return;
        }
        if let Outcome::Ran { cached_tokens, .. } = outcome {
            state.confidence.add(assignment.prediction, cached_tokens);
            let Assignment { features, matched, .. } = &assignment;
            let predicted = features.reported_match(matched);
            state.hit_rates.note_request(features.prompt_tokens, predicted, cached_tokens);
        }
        for (chain, pins) in assignment.features.chains.iter().zip(assignment.pins) {
            let Some((id, pinned)) = pins else { continue };
            let Some(cache) = state.cache_mut(id) else { continue };
            match outcome {
                Outcome::Ran { output_tokens, .. } => {
                    let filler = output_tokens.saturating_add(chain.block_tokens / 2);
                    cache.release(pinned, (filler / chain.block_tokens) as usize);
                }
                Outcome::Refused => cache.withdraw(pinned),
            }
        }
    }

    /// Something happened to a request that its engine's gauges will show, and peers should hear.
    fn announce(&self, assignment: &Assignment, event: impl FnOnce() -> Event) {
        if assignment.features.policy.needs_live_gauges() {
            assignment.endpoint.gauges_wanted.notify_one();
        }
        if let Some(journal) = &self.journal
            && assignment.flow.is_some()
            && assignment.features.has_body
        {
            journal.note(assignment.number, event());
        }
    }

    fn state_of(&mut self, endpoint: &Endpoint) -> Option<&mut EndpointState> {
        Some(&mut self.endpoints[*self.positions.get(&endpoint.id)?])
    }
}
