//! Tells the health model how requests end, and collects what it concludes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Assignment, Scheduler};
use crate::core::{
    health::{self, Attempt, Delivered, Failure, Fault, Moment, Patience, Problem, WHOLE_POOL},
    pool::{Endpoint, EndpointId},
};

/// Open requests are looked at this often at most, since that takes time for each one.
const REVIEW_INTERVAL: Duration = Duration::from_millis(40);

#[derive(Debug, Default)]
pub struct HealthNews {
    /// Each endpoint whose state has changed, with its problem unless it is healthy again.
    pub endpoints: Vec<(Arc<Endpoint>, Option<Problem>)>,
    /// `Some` if the whole pool has begun or ceased to fail.
    pub is_pool_failing: Option<bool>,
}

impl Scheduler {
    /// Begins to wait for the reply to a request of this replica's.
    pub(super) fn watch(&mut self, assignment: &mut Assignment) {
        let Assignment { features, matched, number, dispatched_at, .. } = &*assignment;
        let Some(identity) = features.identity.filter(|_| self.settings.ejects) else { return };
        let group = self.group_for(features);
        let lacks_model = |part: &Assignment| {
            let state = self.positions.get(&part.endpoint.id).map(|&at| &self.endpoints[at]);
            state.is_some_and(|state| state.listed(&features.target_model).is_none())
        };
        let attempt = Arc::new(Attempt {
            is_for_any_model: group == WHOLE_POOL,
            may_be_misplaced: !self.catalogue.is_uniform && assignment.parts().any(lacks_model),
            number: *number,
            identity,
            dispatched_at: *dispatched_at,
            parts: assignment.parts().map(|part| (part.endpoint.id, part.restarts)).collect(),
            has_roles: features.policy.profiles.len() > 1,
            streams: features.streams,
            prompt_tokens: features.prompt_tokens,
            uncached_tokens: features.prompt_tokens - features.reported_match(matched),
            pulse: Default::default(),
        });
        for position in self.positions_of(&attempt.parts) {
            if self.endpoints[position].health.has_faults() {
                let delivered = self.delivered_by_peers(group, position);
                self.endpoints[position].health.note_witness(delivered, attempt.number);
            }
        }
        if let Some(state) = self.state_of(&assignment.endpoint) {
            state.health.watch(Arc::clone(&attempt));
        }
        assignment.attempt = Some(attempt);
    }

    /// Stops waiting for a reply, because it has ended or will never be seen.
    pub fn stop_watching(&mut self, assignment: &mut Assignment) {
        if let Some((attempt, state)) =
            assignment.attempt.take().zip(self.state_of(&assignment.endpoint))
        {
            state.health.stop_watching(&attempt);
        }
    }

    /// Records that a request got its whole reply.
    pub fn record_delivery(&mut self, assignment: &mut Assignment, now: Instant) {
        if let Some(attempt) = &assignment.attempt {
            self.patience_with(&assignment.endpoint).learn_reply(attempt, now);
            self.note_delivery(attempt, true, now);
            self.retries.note_delivery(attempt.identity, &attempt.parts);
        }
        self.stop_watching(assignment);
    }

    /// Records a request's first output, and returns whether that came in good time.
    pub(super) fn record_first_output(&mut self, assignment: &Assignment, now: Instant) -> bool {
        let Some(attempt) = &assignment.attempt else { return true };
        let was_overdue = self.is_overdue(assignment);
        if attempt.streams {
            self.patience_with(&assignment.endpoint).learn_first_token(attempt, now);
        }
        self.note_delivery(attempt, false, now);
        !was_overdue
    }

    /// Records that a request will not get its reply, and returns the fault that it really had:
    /// a client that leaves a stalled reply is not the cause.
    pub fn record_fault(
        &mut self,
        assignment: &mut Assignment,
        fault: Fault,
        now: Instant,
    ) -> Fault {
        let has_stalled = fault == Fault::Left && self.is_overdue(assignment);
        let fault = if has_stalled { Fault::Silent } else { fault };
        if let Some(attempt) = &assignment.attempt {
            let blocks = assignment.features.chains.first().map_or(&[][..], |chain| &chain.hashes);
            self.note_fault(attempt, fault, blocks, now);
        }
        self.stop_watching(assignment);
        fault
    }

    /// Whether the endpoint is set aside, so that what it refuses is not the client's fault.
    pub fn is_set_aside(&mut self, endpoint: &Endpoint) -> bool {
        self.state_of(endpoint).is_some_and(|state| state.health.is_set_aside())
    }

    /// Looks for replies that are overdue.
    pub fn review_health(&mut self, now: Instant) {
        if now < self.reviewed_at + REVIEW_INTERVAL {
            return;
        }
        self.reviewed_at = now;
        for group in 0..self.groups.len() {
            self.groups[group].patience.prefill_tokens_per_second =
                self.speed_of(group).tokens_per_second;
        }
        let (at, mut overdue) = (self.moment(now), Vec::new());
        for state in &mut self.endpoints {
            let has_queue = state.snapshot.fresh(now).is_some_and(|r| r.waiting > Some(0));
            let patience = &mut self.groups[state.health.group].patience;
            overdue.extend(state.health.review(patience, has_queue, at));
        }
        overdue.sort_unstable_by_key(|attempt| attempt.number);
        overdue.iter().for_each(|attempt| self.note_fault(attempt, Fault::Silent, &[], now));
    }

    /// What has changed since this was last called.
    pub fn health_news(&mut self, now: Instant) -> HealthNews {
        self.sync_with_scrapes(now);
        self.review_health(now);
        let is_failing = self.is_pool_failing();
        let was_failing = std::mem::replace(&mut self.was_pool_failing, is_failing);
        let news = self
            .endpoints
            .iter_mut()
            .filter_map(|state| Some((state.health.take_news(now)?, Arc::clone(&state.endpoint))));
        HealthNews {
            endpoints: news.map(|(problem, endpoint)| (endpoint, problem)).collect(),
            is_pool_failing: (was_failing != is_failing).then_some(is_failing),
        }
    }

    /// Whether every endpoint of some model is failing.
    pub fn is_pool_failing(&self) -> bool {
        self.model_groups().any(|group| self.is_failing(group))
    }

    pub(super) fn is_failing(&self, group: usize) -> bool {
        health::is_pool_failing(self.in_group(group).map(|state| &state.health))
    }

    fn patience_with(&mut self, endpoint: &Endpoint) -> &mut Patience {
        let group = self.state_of(endpoint).map_or(WHOLE_POOL, |state| state.health.group);
        &mut self.groups[group].patience
    }

    pub(super) fn moment(&self, now: Instant) -> Moment {
        Moment { now, requests: self.assignments_made }
    }

    fn is_overdue(&mut self, assignment: &Assignment) -> bool {
        let watched = assignment.attempt.as_ref().zip(self.state_of(&assignment.endpoint));
        watched.is_some_and(|(attempt, state)| state.health.is_overdue(attempt))
    }

    fn note_delivery(&mut self, attempt: &Attempt, is_whole_reply: bool, now: Instant) {
        for (id, _) in &attempt.parts {
            if let Some(&position) = self.positions.get(id) {
                self.endpoints[position].health.record_delivery(attempt, is_whole_reply, now);
            }
        }
    }

    fn note_fault(&mut self, attempt: &Attempt, fault: Fault, blocks: &[u64], now: Instant) {
        let at = self.moment(now);
        // Helpers have no part in a reply that has begun, or in a destination that is not reached.
        let is_destinations = fault == Fault::NoReply || attempt.latest_token_at().is_some();
        let parts = if is_destinations { &attempt.parts[..1] } else { &attempt.parts };
        let (mut involved, mut has_lost_endpoint) = (Vec::new(), false);
        for (id, restarts) in parts {
            let position = self.positions.get(id).copied().filter(|&position| {
                let state = &mut self.endpoints[position];
                if !matches!(fault, Fault::Silent | Fault::Left) {
                    state.health.note_answer();
                }
                state.sync_with_scrapes(true, at);
                state.restarts == *restarts && state.health.is_available()
            });
            has_lost_endpoint |= position.is_none();
            involved.extend(position.filter(|position| !involved.contains(position)));
        }
        let failure = Failure { attempt, fault, blocks, involved, has_lost_endpoint };
        let mut pool: Vec<_> = self.endpoints.iter_mut().map(|state| &mut state.health).collect();
        health::record_failure(&mut pool, &mut self.retries, failure, at);
    }

    fn positions_of(&self, parts: &[(EndpointId, u32)]) -> Vec<usize> {
        parts.iter().filter_map(|(id, _)| self.positions.get(id).copied()).collect()
    }

    /// What has been delivered by a group's endpoints other than the one at a position.
    fn delivered_by_peers(&self, group: usize, position: usize) -> Delivered {
        let id = self.endpoints[position].endpoint.id;
        let peers = self.in_group(group).filter(|state| state.endpoint.id != id);
        peers.fold(Delivered::default(), |all, state| Delivered {
            first_output: all.first_output.max(state.health.delivered.first_output),
            whole_reply: all.whole_reply.max(state.health.delivered.whole_reply),
        })
    }
}
