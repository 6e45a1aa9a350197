//! Endpoint health: which endpoints may be picked, given their replies and what scrapes have seen.

mod ejection;
mod failures;
#[cfg(test)]
mod tests;

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

pub use ejection::{Failure, record_failure};
use failures::FailureRecord;
use fastrand::Rng;

use crate::core::pool::Endpoint;

/// An endpoint that answers no scrapes counts as hung once this many requests await a response.
const MAX_UNANSWERED: u32 = 3;

/// An endpoint's health for one request, best first. The best tier with a candidate is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HealthTier {
    Good,
    /// The endpoint is ramping up after an ejection, seems hung, or just failed this same request.
    Degraded,
    Ejected,
    Unreachable,
}

impl HealthTier {
    pub const ALL: [Self; 4] = [Self::Good, Self::Degraded, Self::Ejected, Self::Unreachable];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Ejected,
    /// A probe succeeded.
    Returning,
    /// The same failures appeared on the other endpoints.
    Restored,
}

pub type HealthChange = (Arc<Endpoint>, Change);
pub type HealthChanges = Vec<HealthChange>;

#[derive(Debug)]
pub struct EndpointHealth {
    endpoint: Arc<Endpoint>,
    record: FailureRecord,
    /// Requests sent since a reply last began.
    unanswered: u32,
    /// The number of device losses that have been handled.
    device_losses: u32,
}

impl EndpointHealth {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self { endpoint, record: FailureRecord::default(), unanswered: 0, device_losses: 0 }
    }

    /// The tier for one request. Only a request with a `fingerprint` can probe an ejected endpoint.
    pub fn tier(&self, fingerprint: Option<u64>, now: Instant, random: &mut Rng) -> HealthTier {
        if !self.endpoint.is_reachable() {
            return HealthTier::Unreachable;
        }
        let at_best = if self.seems_hung() { HealthTier::Degraded } else { HealthTier::Good };
        self.record.tier(fingerprint, now, random).max(at_best)
    }

    pub fn is_ejected(&self) -> bool {
        self.record.is_ejected()
    }

    /// The name of the endpoint's unhealthy state and the reason for it; `None` if it is healthy.
    pub fn problem(&self, now: Instant) -> Option<(&'static str, String)> {
        match self.record.problem(now) {
            _ if !self.endpoint.is_reachable() => {
                Some(("unreachable", "it takes no connections".into()))
            }
            None if self.seems_hung() => {
                Some(("silent", "it answers neither scrapes nor requests".into()))
            }
            problem => problem,
        }
    }

    /// Whether its next request must run without helpers, to show which endpoint is failing.
    pub fn must_try_alone(&self, now: Instant) -> bool {
        self.record.must_try_alone(now)
    }

    /// Whether the two have failed only together, so that each must be tried without the other.
    pub fn fails_only_together_with(&self, other: &Self, now: Instant) -> bool {
        self.record.fails_only_with(other.endpoint.id, now)
            && other.record.fails_only_with(self.endpoint.id, now)
            && self.record.failures == other.record.failures
    }

    /// Applies the restarts, refused connections and device losses that the scraper has seen.
    pub fn sync_with_scrapes(&mut self, has_restarted: bool, ejects: bool, now: Instant) {
        // The gateway's own errors during an outage must not outlast it.
        if has_restarted || !self.endpoint.is_reachable() {
            self.record = FailureRecord::default();
        }
        let losses = self.endpoint.device_losses.load(Relaxed);
        if mem::replace(&mut self.device_losses, losses) != losses && ejects {
            self.record.note_device_loss(now);
        }
    }

    /// Records a pick. A shadow pick is not sent, but still uses up an ejected endpoint's probe.
    pub fn note_pick(&mut self, is_sent: bool, now: Instant) {
        self.unanswered = self.unanswered.saturating_add(is_sent.into());
        self.record.note_dispatch(now);
    }

    pub fn note_response(&mut self) {
        self.unanswered = 0;
    }

    pub fn record_success(&mut self, dispatched_at: Instant, now: Instant) -> Option<HealthChange> {
        let has_returned = self.record.note_success(dispatched_at, now);
        has_returned.then(|| (Arc::clone(&self.endpoint), Change::Returning))
    }

    pub fn fade(&mut self, kept: f64) {
        self.record.fade(kept);
    }

    fn seems_hung(&self) -> bool {
        let owed = self.unanswered.min(self.endpoint.in_flight.load(Relaxed));
        owed >= MAX_UNANSWERED && self.endpoint.is_silent.load(Relaxed)
    }
}
