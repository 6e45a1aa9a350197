//! Tells an upload that has stalled, or only drips, from one that is slow.

use std::time::{Duration, Instant};

use crate::router::Budget;

/// The time in which an upload must grow by a tenth, to keep buffers that others need.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The moment at which an upload last grew by a tenth.
#[derive(Debug)]
pub(super) struct Progress {
    at: Instant,
    bytes: usize,
    refusals: usize,
}

impl Progress {
    pub fn new(bytes: usize, budget: &Budget, now: Instant) -> Self {
        Self { at: now, bytes, refusals: budget.refusals() }
    }

    pub fn note(&mut self, bytes: usize, budget: &Budget, now: Instant) {
        if bytes > self.bytes + self.bytes / 10 {
            *self = Self::new(bytes, budget, now);
        }
    }

    pub fn is_stalled(&self, budget: &Budget, now: Instant) -> bool {
        now.saturating_duration_since(self.at) >= TIMEOUT
            && (budget.used() > budget.limit / 2 || budget.refusals() != self.refusals)
    }
}
