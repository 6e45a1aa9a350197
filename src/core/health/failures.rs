//! One endpoint's failure history, which tells a broken endpoint from requests that fail anywhere.
//!
//! Each failed reply adds to a run of failures, and a success ends the run. An endpoint is ejected
//! when its run is too long to be chance, given the failure rate of its peers.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::HealthTier;
use crate::core::pool::EndpointId;

const MIN_FAILURES: f64 = 3.0;
const MAX_FAILURES: f64 = 30.0;
/// A run of failures ejects if its probability, at the peers' failure rate, is at most this.
const SIGNIFICANCE: f64 = 1e-5;
/// How long a peer's failures count as evidence that the requests are at fault.
const PEER_MEMORY: Duration = Duration::from_secs(3);
/// How long failures count, and how long a retry avoids the endpoint that failed it.
const OWN_MEMORY: Duration = Duration::from_secs(10);
const REMEMBERED_REQUESTS: usize = 16;
const REMEMBERED_PARTNERS: usize = 64;
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// After a good probe, an endpoint's chance of being considered rises from this to 1.
const FIRST_SHARE: f64 = 0.25;
const RAMP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    /// In full use.
    #[default]
    Healthy,
    /// Out of use, except for one probe request at `probe_at`.
    Ejected { since: Instant, probe_at: Instant },
    /// A probe succeeded, and the endpoint's share of the traffic is ramping up.
    Returning { since: Instant },
}

#[derive(Debug, Default)]
pub struct FailureRecord {
    state: State,
    pub(super) failures: u32,
    /// For each other endpoint, the number of these failures that it was also involved in.
    shared: Vec<(EndpointId, u32)>,
    /// Whether the latest failure involved no other endpoint.
    has_failed_alone: bool,
    /// The fingerprints of the requests that failed lately, newest last.
    failed: VecDeque<(u64, Instant)>,
    /// The ejections and probes since the endpoint was last healthy. Each doubles the backoff.
    backoff_steps: u32,
    /// Whether the engine reported a lost device. If so, failures of its peers do not restore it.
    reported_device_loss: bool,
    replies: ReplyCounts,
}

/// Decaying counts of a working endpoint's replies. These failures are blamed on the requests.
#[derive(Clone, Copy, Debug, Default)]
struct ReplyCounts {
    failures: f64,
    successes: f64,
}

/// The failure statistics of the endpoints in use, against which a suspect is compared.
#[derive(Debug, Default)]
pub struct Peers {
    replies: ReplyCounts,
    /// The two lowest counts of recent failures, with their endpoints' positions in the pool.
    healthiest: Vec<(u32, usize)>,
}

impl Peers {
    pub fn among<'a>(all: impl Iterator<Item = (usize, &'a FailureRecord)>, now: Instant) -> Self {
        let mut peers = Self::default();
        for (position, health) in all.filter(|(_, health)| !health.is_ejected()) {
            peers.replies.failures += health.replies.failures;
            peers.replies.successes += health.replies.successes;
            let is_recent = health.has_failed_within(PEER_MEMORY, now);
            peers.healthiest.push((if is_recent { health.failures } else { 0 }, position));
            peers.healthiest.sort_unstable();
            peers.healthiest.truncate(2);
        }
        peers
    }

    /// Adds an imaginary peer with no failures, if the endpoint at `position` has no peer.
    pub fn or_healthy_peer(mut self, position: usize) -> Self {
        if self.healthiest.iter().all(|&(_, other)| other == position) {
            self.healthiest.push((0, usize::MAX));
        }
        self
    }

    /// Whether the endpoint's run of failures is too long to be chance. False if it has no peer.
    fn blame(&self, position: usize, health: &FailureRecord) -> bool {
        let Some((least, _)) = self.healthiest.iter().find(|(_, other)| *other != position) else {
            return false;
        };
        let own = if health.is_ejected() { ReplyCounts::default() } else { health.replies };
        let failures = (self.replies.failures - own.failures).max(0.0);
        let rate = failures / (failures + (self.replies.successes - own.successes).max(0.0) + 1.0);
        let unlikely_run = (SIGNIFICANCE.ln() / rate.ln()).clamp(MIN_FAILURES, MAX_FAILURES);
        f64::from(health.failures) >= unlikely_run + 2.0 * f64::from(*least)
    }
}

impl FailureRecord {
    pub fn is_ejected(&self) -> bool {
        matches!(self.state, State::Ejected { .. })
    }

    /// The name of the unhealthy state and the reason for it; `None` if the endpoint is healthy.
    pub fn problem(&self, now: Instant) -> Option<(&'static str, String)> {
        match self.state {
            State::Ejected { .. } if self.reported_device_loss => {
                Some(("ejected", "it has lost its device".into()))
            }
            State::Ejected { .. } => Some((
                "ejected",
                format!("{} replies in a row failed, and its peers' did not", self.failures),
            )),
            State::Returning { since } if now - since < RAMP => {
                Some(("returning", "a probe succeeded, and its share is rising".into()))
            }
            _ => None,
        }
    }

    /// The tier for one request. A probe needs a `fingerprint`, or its reply would go unrecorded.
    pub fn tier(&self, fingerprint: Option<u64>, now: Instant, random: &mut Rng) -> HealthTier {
        let is_repeat = fingerprint.is_some_and(|request| self.remembers(request, now));
        match self.state {
            State::Ejected { probe_at, .. } if now < probe_at || fingerprint.is_none() => {
                HealthTier::Ejected
            }
            State::Returning { since } if random.f64() >= share_after(now - since) => {
                HealthTier::Degraded
            }
            _ if is_repeat => HealthTier::Degraded,
            _ => HealthTier::Good,
        }
    }

    /// Records a dispatch. If it is a probe, the next probe waits longer, even if no reply comes.
    pub fn note_dispatch(&mut self, now: Instant) {
        if let State::Ejected { since, probe_at } = self.state
            && probe_at <= now
        {
            self.backoff_steps += 1;
            self.state = State::Ejected { since, probe_at: now + self.backoff() };
        }
    }

    /// Records a successful reply, and returns whether it ends an ejection.
    pub fn note_success(&mut self, dispatched_at: Instant, now: Instant) -> bool {
        let was_ejected = self.is_ejected();
        match self.state {
            State::Ejected { since, .. } if dispatched_at < since => return false,
            State::Ejected { .. } => self.state = State::Returning { since: now },
            State::Returning { since } if now - since < RAMP => {}
            _ => {
                self.replies.failures += f64::from(self.failures);
                (self.state, self.backoff_steps) = (State::Healthy, 0);
            }
        }
        self.replies.successes += 1.0;
        self.reported_device_loss = false;
        self.clear_failures();
        was_ejected
    }

    /// Records a failed reply, and returns whether it counts. Retries of one request count once.
    pub fn note_failure(&mut self, fingerprint: u64, dispatched_at: Instant, now: Instant) -> bool {
        match self.state {
            State::Ejected { since, .. } if dispatched_at < since => return false,
            State::Ejected { .. } => {}
            _ if !self.has_failed_within(OWN_MEMORY, now) => self.clear_failures(),
            _ => {}
        }
        let is_new = !self.remembers(fingerprint, now);
        if is_new {
            self.failures += 1;
            self.has_failed_alone = true;
            if self.failed.len() == REMEMBERED_REQUESTS {
                self.failed.pop_front();
            }
            self.failed.push_back((fingerprint, now));
        }
        is_new
    }

    /// Records that `other` was also involved in the latest failure.
    pub fn share_failure(&mut self, other: EndpointId) {
        self.has_failed_alone = false;
        match self.shared.iter().position(|&(id, _)| id == other) {
            Some(position) => self.shared[position].1 += 1,
            None if self.shared.len() < REMEMBERED_PARTNERS => self.shared.push((other, 1)),
            None => {}
        }
    }

    /// Whether partners that have not succeeded since can account for all of these failures.
    pub fn is_explained_by_partners(
        &self,
        failures_of: impl Fn(EndpointId) -> u32,
        is_helper: bool,
    ) -> bool {
        let accounted = self.shared.iter().map(|&(id, count)| count.min(failures_of(id)));
        // A destination can be tried alone, so its failures may be spread over several helpers.
        let accounted = if is_helper { accounted.max().unwrap_or(0) } else { accounted.sum() };
        !self.has_failed_alone && accounted >= self.failures
    }

    /// Whether the next request must run without helpers, to show which endpoint is failing.
    pub fn must_try_alone(&self, now: Instant) -> bool {
        f64::from(self.failures) >= MIN_FAILURES
            && !self.has_failed_alone
            && self.has_failed_within(OWN_MEMORY, now)
    }

    pub fn fails_only_with(&self, other: EndpointId, now: Instant) -> bool {
        self.failures > 1
            && self.shared.contains(&(other, self.failures))
            && self.has_failed_within(OWN_MEMORY, now)
    }

    /// Removes the failures that `culprit` was involved in.
    pub fn discount_shared_with(&mut self, culprit: EndpointId) {
        if let Some(position) = self.shared.iter().position(|&(id, _)| id == culprit) {
            self.failures = self.failures.saturating_sub(self.shared.swap_remove(position).1);
            self.shared.iter_mut().for_each(|(_, count)| *count = self.failures.min(*count));
        }
    }

    /// Ejects the endpoint if it fails far more than its peers, and returns whether it did.
    pub fn eject_if_to_blame(&mut self, position: usize, peers: &Peers, now: Instant) -> bool {
        let ejects = !self.is_ejected() && peers.blame(position, self);
        if ejects {
            self.eject(now);
        }
        ejects
    }

    /// Ends an ejection if the failures have moved on to the peers, which shows that the requests
    /// were at fault. Returns whether it did.
    pub fn restore_if_peers_fail_too(&mut self, position: usize, peers: &Peers) -> bool {
        let may_restore = self.is_ejected() && !self.reported_device_loss;
        let restores = may_restore && !peers.healthiest.is_empty() && !peers.blame(position, self);
        if restores {
            (self.state, self.backoff_steps) = (State::Healthy, 0);
        }
        restores
    }

    pub fn note_device_loss(&mut self, now: Instant) {
        self.reported_device_loss = true;
        self.eject(now);
    }

    pub fn fade(&mut self, kept: f64) {
        self.replies.failures *= kept;
        self.replies.successes *= kept;
    }

    fn clear_failures(&mut self) {
        self.failures = 0;
        self.shared.clear();
    }

    fn eject(&mut self, now: Instant) {
        self.backoff_steps += 1;
        self.state = State::Ejected { since: now, probe_at: now + self.backoff() };
    }

    fn backoff(&self) -> Duration {
        (FIRST_BACKOFF * (1 << self.backoff_steps.saturating_sub(1).min(16))).min(LONGEST_BACKOFF)
    }

    fn remembers(&self, fingerprint: u64, now: Instant) -> bool {
        let mut lately = self.failed.iter().rev().take_while(|(_, at)| now - *at < OWN_MEMORY);
        lately.any(|(request, _)| *request == fingerprint)
    }

    fn has_failed_within(&self, time: Duration, now: Instant) -> bool {
        self.failed.back().is_some_and(|(_, at)| now - *at < time)
    }
}

fn share_after(time: Duration) -> f64 {
    FIRST_SHARE + (1.0 - FIRST_SHARE) * time.div_duration_f64(RAMP)
}
