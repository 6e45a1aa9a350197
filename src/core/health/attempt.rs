//! One request on its endpoints, as health sees it.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use crate::core::pool::EndpointId;

/// What ties a request to its retries, and to the other turns of its conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub body: u64,
    pub conversation: u64,
}

impl Identity {
    /// A request that is a conversation of its own.
    pub fn lone(body: u64) -> Self {
        Self { body, conversation: body }
    }
}

#[derive(Debug)]
pub struct Attempt {
    /// Its place in the order of dispatch.
    pub number: u64,
    pub identity: Identity,
    pub dispatched_at: Instant,
    /// The destination and then its helpers, each with its count of restarts.
    pub parts: Vec<(EndpointId, u32)>,
    /// Whether the pool has roles. If so, an endpoint is compared only with those of its own role.
    pub has_roles: bool,
    /// Whether no list has its model, so that any endpoint may take it and all are compared.
    pub is_for_any_model: bool,
    /// Whether its destination may lack what it names, and so be right to refuse it.
    pub may_be_misplaced: bool,
    /// Whether its tokens will be seen one by one.
    pub streams: bool,
    pub prompt_tokens: u32,
    pub uncached_tokens: u32,
    pub pulse: Pulse,
}

/// The flow of a reply's tokens. Its stream writes this without taking a lock.
#[derive(Debug, Default)]
pub struct Pulse {
    /// Microseconds from the dispatch to the latest token; 0 before the first.
    latest: AtomicU64,
    longest_gap: AtomicU64,
    may_wait_for_reader: AtomicBool,
}

impl Attempt {
    /// Notes that tokens have passed. A reply that `may_wait_for_reader` has outgrown the buffers
    /// on its way, so that a pause may be its client's.
    pub fn note_tokens(&self, may_wait_for_reader: bool, now: Instant) {
        let Pulse { latest, longest_gap, .. } = &self.pulse;
        let micros = (now.saturating_duration_since(self.dispatched_at).as_micros() as u64).max(1);
        let previous = latest.load(Relaxed);
        latest.store(micros, Relaxed);
        if previous > 0 && micros > previous + longest_gap.load(Relaxed) {
            longest_gap.store(micros - previous, Relaxed);
        }
        self.pulse.may_wait_for_reader.store(may_wait_for_reader, Relaxed);
    }

    pub fn latest_token_at(&self) -> Option<Instant> {
        duration(&self.pulse.latest).map(|time| self.dispatched_at + time)
    }

    pub(super) fn longest_gap(&self) -> Option<Duration> {
        duration(&self.pulse.longest_gap)
    }

    pub(super) fn may_wait_for_reader(&self) -> bool {
        self.pulse.may_wait_for_reader.load(Relaxed)
    }
}

fn duration(micros: &AtomicU64) -> Option<Duration> {
    Some(Duration::from_micros(micros.load(Relaxed))).filter(|time| !time.is_zero())
}
