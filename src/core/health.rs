//! Endpoint health: which endpoints may be picked, given what they deliver and what scrapes see.
//!
//! An endpoint whose faults stand out from its peers' is first passed over. If the faults follow
//! the traffic to the peers, it is restored. If the peers deliver and it fails again, it is ejected.

mod attempt;
mod ejection;
mod fault;
mod problem;
mod retries;
mod silence;
mod standing;
mod strikes;
#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

pub use attempt::{Attempt, Identity};
pub use ejection::{Failure, record_failure};
use fastrand::Rng;
use fault::Class;
pub use fault::Fault;
pub use problem::{Problem, REASONS, is_pool_failing};
pub use retries::Retries;
use silence::Debts;
pub use silence::Patience;
pub use standing::Moment;
use standing::Standing;
use strikes::Strikes;

use crate::core::pool::{Endpoint, EndpointId};

/// An endpoint that answers no scrapes counts as hung once this many requests await a response.
const MAX_UNANSWERED_IN_SILENCE: u32 = 3;
/// One that does answer them is a second choice from this many, if that is more than a peer has.
const MAX_UNANSWERED: u32 = 10;
const REMEMBERED_CONVERSATIONS: usize = 64;
/// A probe that has been due for this many requests goes out even if that costs a cache hit.
const PROBE_PATIENCE: u64 = 32;

/// The group of every endpoint in a pool with one model, and of those whose model is unknown.
pub const WHOLE_POOL: usize = 0;

/// An endpoint's health for one request, best first. The best tier with a candidate is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HealthTier {
    Good,
    /// In use, but a second choice: it is ramping up, is behind, or has failed this conversation.
    Degraded,
    /// It seems broken, which is not proven yet.
    Suspect,
    Ejected,
    /// It takes no connections, is loading, or says that it cannot take work.
    Unavailable,
}

impl HealthTier {
    pub const ALL: [Self; 5] =
        [Self::Good, Self::Degraded, Self::Suspect, Self::Ejected, Self::Unavailable];
}

/// Whether a request should be sent to an endpoint that is set aside, to see if it works again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    No,
    /// Only if the request would otherwise wait.
    IfOthersAreFull,
    Due,
    Overdue,
}

/// The numbers of the latest requests that got this far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delivered {
    pub first_output: u64,
    pub whole_reply: u64,
}

/// A request that is being scheduled.
pub struct Applicant {
    /// Without one, its reply goes unrecorded, so it can be no probe.
    pub identity: Option<Identity>,
    pub avoided: Vec<EndpointId>,
    pub at: Moment,
    /// The fewest unanswered requests on any endpoint in use.
    pub fewest_unanswered: u32,
}

#[derive(Debug)]
pub struct EndpointHealth {
    endpoint: Arc<Endpoint>,
    /// The number of its model's group, whose other endpoints are its peers.
    pub group: usize,
    standing: Standing,
    strikes: [Strikes; Class::ALL.len()],
    debts: Debts,
    pub delivered: Delivered,
    /// The conversations that it has delivered lately.
    conversations: VecDeque<u64>,
    /// Requests sent since it last answered one.
    unanswered: u32,
    is_behind: bool,
    is_late: bool,
    has_stalled: bool,
    /// Why the engine says that it cannot take work.
    halted: Option<&'static str>,
    /// The number of device losses that have been handled.
    device_losses: u32,
    reported_state: Option<&'static str>,
}

impl EndpointHealth {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self {
            device_losses: 0,
            endpoint,
            group: WHOLE_POOL,
            standing: Standing::default(),
            strikes: Default::default(),
            debts: Debts::default(),
            delivered: Delivered::default(),
            conversations: VecDeque::new(),
            unanswered: 0,
            is_behind: false,
            is_late: false,
            has_stalled: false,
            halted: None,
            reported_state: None,
        }
    }

    pub fn tier(&self, request: &Applicant, random: &mut Rng) -> (HealthTier, Probe) {
        if !self.is_available() {
            return (HealthTier::Unavailable, Probe::No);
        }
        let Applicant { identity, at, .. } = *request;
        let is_avoided = request.avoided.contains(&self.endpoint.id);
        let Some(aside) = self.standing.aside else {
            let owed = self.unanswered();
            let is_behind =
                self.is_behind && owed >= MAX_UNANSWERED.max(request.fewest_unanswered * 5 / 4 + 1);
            let sits_out = |share| random.f64() >= share;
            let tier = match self.standing.rising_share(at.now).is_some_and(sits_out) {
                _ if self.seems_hung() => HealthTier::Suspect,
                sits_out if sits_out || is_avoided || is_behind || self.is_late => {
                    HealthTier::Degraded
                }
                _ => HealthTier::Good,
            };
            return (tier, Probe::No);
        };
        let may_probe = !is_avoided && !self.seems_hung() && aside.next_probe.now <= at.now;
        let probe = match at.requests.checked_sub(aside.next_probe.requests) {
            _ if !may_probe || identity.is_none() => Probe::No,
            None => Probe::IfOthersAreFull,
            Some(..PROBE_PATIENCE) => Probe::Due,
            Some(_) => Probe::Overdue,
        };
        // Other clients' faults are too little reason to part a conversation from its cache.
        let is_at_home = aside.cause.class().is_often_the_clients()
            && identity.is_some_and(|own| self.conversations.contains(&own.conversation));
        let tier = match probe {
            Probe::Due | Probe::Overdue => HealthTier::Good,
            _ if aside.is_ejected => HealthTier::Ejected,
            _ if is_at_home && !is_avoided => HealthTier::Good,
            _ => HealthTier::Suspect,
        };
        (tier, probe)
    }

    pub fn is_in(&self, group: usize) -> bool {
        self.group == group || group == WHOLE_POOL
    }

    pub fn is_halted(&self) -> bool {
        self.halted.is_some()
    }

    pub fn is_set_aside(&self) -> bool {
        self.standing.aside.is_some()
    }

    /// Whether it is neither ejected nor unavailable.
    pub fn may_serve(&self) -> bool {
        self.is_available() && !self.standing.is_ejected()
    }

    pub fn unanswered(&self) -> u32 {
        self.unanswered.min(self.endpoint.in_flight.load(Relaxed))
    }

    /// Whether its next request must run without helpers, to show which endpoint is failing.
    pub fn must_try_alone(&self, now: Instant) -> bool {
        self.strikes.iter().any(|strikes| strikes.must_try_alone(now))
    }

    /// Whether the two have failed only together, so that each must be tried without the other.
    pub fn fails_only_together_with(&self, other: &Self, now: Instant) -> bool {
        self.strikes.iter().zip(&other.strikes).any(|(ours, theirs)| {
            ours.fails_only_with(other.endpoint.id, now)
                && theirs.fails_only_with(self.endpoint.id, now)
                && ours.len() == theirs.len()
        })
    }

    /// Applies what the scraper has seen.
    pub fn sync_with_scrapes(
        &mut self,
        has_restarted: bool,
        halted: Option<&'static str>,
        ejects: bool,
        at: Moment,
    ) {
        let was_halted = mem::replace(&mut self.halted, halted.filter(|_| ejects)).is_some();
        // The faults of an outage must not outlast it.
        if has_restarted || was_halted || !self.is_available() {
            (self.standing, self.strikes, self.debts) = Default::default();
            (self.is_behind, self.is_late, self.has_stalled) = Default::default();
        }
        let losses = self.endpoint.device_losses.load(Relaxed);
        if mem::replace(&mut self.device_losses, losses) != losses && ejects {
            self.standing.set_aside(Fault::DeviceLost, at);
            self.standing.eject(Fault::DeviceLost, at);
        }
    }

    /// Records a pick. A shadow pick is not sent, but still uses up a probe.
    pub fn note_pick(&mut self, is_sent: bool, at: Moment) {
        self.unanswered = self.unanswered().saturating_add(is_sent.into());
        self.standing.note_pick(at);
    }

    pub fn has_faults(&self) -> bool {
        !self.strikes.iter().all(Strikes::is_clean)
    }

    /// Notes what its peers have delivered before the request `next`.
    pub fn note_witness(&mut self, delivered: Delivered, next: u64) {
        self.strikes.iter_mut().for_each(|strikes| strikes.note_witness(delivered, next));
    }

    pub fn watch(&mut self, attempt: Arc<Attempt>) {
        self.debts.add(attempt);
    }

    pub fn stop_watching(&mut self, attempt: &Attempt) {
        self.debts.remove(attempt.number);
        if self.debts.is_empty() {
            (self.is_behind, self.is_late) = (false, false);
            self.has_stalled &= self.is_aside_for_silence();
        }
    }

    pub fn is_overdue(&self, attempt: &Attempt) -> bool {
        self.debts.is_overdue(attempt.number)
    }

    pub fn note_answer(&mut self) {
        self.unanswered = 0;
    }

    /// Records a request's first output, or its whole reply.
    pub fn record_delivery(&mut self, attempt: &Attempt, is_whole_reply: bool, now: Instant) {
        let number = attempt.number;
        let is_first_output = !is_whole_reply || attempt.latest_token_at().is_none();
        if is_first_output {
            self.note_answer();
        }
        if self.debts.note_progress(number, is_first_output, now) {
            self.forgive_silence();
        }
        self.delivered.first_output = self.delivered.first_output.max(number);
        if is_whole_reply {
            self.delivered.whole_reply = self.delivered.whole_reply.max(number);
            self.conversations.truncate(REMEMBERED_CONVERSATIONS - 1);
            self.conversations.push_front(attempt.identity.conversation);
        }
        if self.standing.aside.is_some_and(|aside| {
            let strikes = &self.strikes[aside.cause.class() as usize];
            number > aside.since.requests && strikes.is_disproved_by(is_whole_reply)
        }) {
            self.standing.take_back(now);
            self.has_stalled = false;
        }
        for (strikes, class) in self.strikes.iter_mut().zip(Class::ALL) {
            strikes.note_delivery(class, number, is_whole_reply);
        }
        if !self.has_faults() && !self.is_set_aside() {
            self.standing.forget_setbacks();
        }
    }

    /// Looks at its open requests, and returns those that have just become overdue.
    pub fn review(
        &mut self,
        patience: &mut Patience,
        has_queue: bool,
        at: Moment,
    ) -> Vec<Arc<Attempt>> {
        let review = self.debts.review(patience, has_queue, self.delivered.whole_reply, at.now);
        (self.is_behind, self.is_late) = (review.is_behind, review.is_late);
        let had_stalled = mem::replace(&mut self.has_stalled, review.has_stalled);
        if review.has_resumed {
            self.forgive_silence();
        } else if review.has_stalled && !had_stalled && !self.is_set_aside() {
            self.standing.set_aside(Fault::Silent, at);
        }
        if let Some(aside) = self.standing.aside.filter(|aside| aside.cause == Fault::Silent) {
            // Clients that give up are no sign that it has woken.
            self.has_stalled |= had_stalled && !review.has_resumed || review.is_conclusive;
            let latest = review.latest_surely_overdue;
            let strikes = &self.strikes[Class::Silence as usize];
            if latest > aside.since.requests && strikes.is_witnessed(latest) {
                self.standing.eject(Fault::Silent, at);
            }
        }
        review.newly_overdue
    }

    /// Tokens that come late show an endpoint that is slow, not broken.
    fn forgive_silence(&mut self) {
        self.strikes[Class::Silence as usize].clear();
        self.has_stalled = false;
        if self.is_aside_for_silence() {
            self.standing = Standing::default();
        }
    }

    fn is_aside_for_silence(&self) -> bool {
        self.standing.aside.is_some_and(|aside| aside.cause == Fault::Silent)
    }

    pub fn is_available(&self) -> bool {
        self.endpoint.is_reachable() && !self.endpoint.is_loading() && !self.is_halted()
    }

    fn seems_hung(&self) -> bool {
        self.endpoint.is_silent.load(Relaxed) && self.unanswered() >= MAX_UNANSWERED_IN_SILENCE
    }
}
