//! Tells an endpoint that fails from requests that fail anywhere, and says who may be picked.
//!
//! A failed reply is a strike, and a success clears them. An endpoint is ejected when its strikes
//! are too many to be chance, given how the others fare.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::HealthTier;
use crate::core::pool::EndpointId;

const MIN_FAILURES: f64 = 3.0;
const MAX_FAILURES: f64 = 30.0;
/// How likely a run of strikes may be at the others' rate of failures, and still eject.
const CHANCE: f64 = 1e-5;
/// A peer's strikes excuse an endpoint's only while they are this recent.
const PEER_MEMORY: Duration = Duration::from_secs(3);
/// Strikes lapse after this long, and a request that failed may try the same endpoint again.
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
    #[default]
    Healthy,
    Ejected {
        since: Instant,
        probe_at: Instant,
    },
    Returning {
        since: Instant,
    },
}

#[derive(Debug, Default)]
pub struct FailureRecord {
    state: State,
    failures: u32,
    /// How many of them each other endpoint was involved in.
    shared: Vec<(EndpointId, u32)>,
    /// The last one involved none.
    has_failed_alone: bool,
    /// The fingerprints of the requests that failed lately, newest last.
    failed: VecDeque<(u64, Instant)>,
    /// Ejections and probes since it was last sound.
    relapses: u32,
    /// It reported a fault itself, so no peer's failure excuses it.
    reported_device_loss: bool,
    replies: ReplyCounts,
}

/// Replies of an endpoint that worked. The failures among them were the requests' own.
#[derive(Clone, Copy, Debug, Default)]
struct ReplyCounts {
    failures: f64,
    successes: f64,
}

/// What the endpoints that are in use say of the requests.
#[derive(Debug, Default)]
pub struct Peers {
    replies: ReplyCounts,
    /// The two lowest counts of recent strikes, with their endpoints' places.
    cleanest: Vec<(u32, usize)>,
}

impl Peers {
    pub fn among<'a>(all: impl Iterator<Item = (usize, &'a FailureRecord)>, now: Instant) -> Self {
        let mut peers = Self::default();
        for (position, health) in all.filter(|(_, health)| !health.is_ejected()) {
            peers.replies.failures += health.replies.failures;
            peers.replies.successes += health.replies.successes;
            let is_recent = health.has_failed_within(PEER_MEMORY, now);
            peers.cleanest.push((if is_recent { health.failures } else { 0 }, position));
            peers.cleanest.sort_unstable();
            peers.cleanest.truncate(2);
        }
        peers
    }

    /// Stands in a peer that has not failed, if the endpoint at `position` has none.
    pub fn or_clean_one(mut self, position: usize) -> Self {
        if self.cleanest.iter().all(|&(_, other)| other == position) {
            self.cleanest.push((0, usize::MAX));
        }
        self
    }

    /// With no other endpoint to compare it with, none is to blame.
    fn blame(&self, position: usize, health: &FailureRecord) -> bool {
        let Some((least, _)) = self.cleanest.iter().find(|(_, other)| *other != position) else {
            return false;
        };
        let own = if health.is_ejected() { ReplyCounts::default() } else { health.replies };
        let failures = (self.replies.failures - own.failures).max(0.0);
        let rate = failures / (failures + (self.replies.successes - own.successes).max(0.0) + 1.0);
        let unlikely_run = (CHANCE.ln() / rate.ln()).clamp(MIN_FAILURES, MAX_FAILURES);
        f64::from(health.failures) >= unlikely_run + 2.0 * f64::from(*least)
    }
}

impl FailureRecord {
    pub fn is_ejected(&self) -> bool {
        matches!(self.state, State::Ejected { .. })
    }

    /// Its state and the reason for it, unless it is sound.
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

    /// Only a request with a `fingerprint` has a reply that is judged, so only it can be a probe.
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

    /// A probe has gone out, so the next one must wait longer, whether or not this is answered.
    pub fn note_dispatch(&mut self, now: Instant) {
        if let State::Ejected { since, probe_at } = self.state
            && probe_at <= now
        {
            self.relapses += 1;
            self.state = State::Ejected { since, probe_at: now + self.backoff() };
        }
    }

    /// True if this ends an ejection.
    pub fn note_success(&mut self, dispatched_at: Instant, now: Instant) -> bool {
        let was_ejected = self.is_ejected();
        match self.state {
            State::Ejected { since, .. } if dispatched_at < since => return false,
            State::Ejected { .. } => self.state = State::Returning { since: now },
            State::Returning { since } if now - since < RAMP => {}
            _ => {
                self.replies.failures += f64::from(self.failures);
                (self.state, self.relapses) = (State::Healthy, 0);
            }
        }
        self.replies.successes += 1.0;
        self.reported_device_loss = false;
        self.clear_failures();
        was_ejected
    }

    /// True if this is a strike: a client's retries of one request are only one.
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

    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// `other` was involved in the last strike.
    pub fn share_failure(&mut self, other: EndpointId) {
        self.has_failed_alone = false;
        match self.shared.iter().position(|&(id, _)| id == other) {
            Some(position) => self.shared[position].1 += 1,
            None if self.shared.len() < REMEMBERED_PARTNERS => self.shared.push((other, 1)),
            None => {}
        }
    }

    /// Whether others that have not succeeded since can account for all of its failures.
    pub fn is_explained_by_partners(
        &self,
        failures_of: impl Fn(EndpointId) -> u32,
        is_helper: bool,
    ) -> bool {
        let accounted = self.shared.iter().map(|&(id, count)| count.min(failures_of(id)));
        // A destination can be tried alone, so several helpers together may excuse it.
        let accounted = if is_helper { accounted.max().unwrap_or(0) } else { accounted.sum() };
        !self.has_failed_alone && accounted >= self.failures
    }

    /// Only a request with no helpers can show whose the failures are.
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

    /// Takes back the strikes that `culprit` was involved in.
    pub fn forgive(&mut self, culprit: EndpointId) {
        if let Some(position) = self.shared.iter().position(|&(id, _)| id == culprit) {
            self.failures = self.failures.saturating_sub(self.shared.swap_remove(position).1);
            self.shared.iter_mut().for_each(|(_, count)| *count = self.failures.min(*count));
        }
    }

    /// True if this ejects it.
    pub fn eject_if_to_blame(&mut self, position: usize, peers: &Peers, now: Instant) -> bool {
        let ejects = !self.is_ejected() && peers.blame(position, self);
        if ejects {
            self.eject(now);
        }
        ejects
    }

    /// Failures that moved on to the others, once this one was out, were the requests' own.
    /// True if this ends an ejection.
    pub fn restore_if_peers_fail_too(&mut self, position: usize, peers: &Peers) -> bool {
        let is_accused = self.is_ejected() && !self.reported_device_loss;
        let restores = is_accused && !peers.cleanest.is_empty() && !peers.blame(position, self);
        if restores {
            (self.state, self.relapses) = (State::Healthy, 0);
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
        self.relapses += 1;
        self.state = State::Ejected { since: now, probe_at: now + self.backoff() };
    }

    fn backoff(&self) -> Duration {
        (FIRST_BACKOFF * (1 << self.relapses.saturating_sub(1).min(16))).min(LONGEST_BACKOFF)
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
