//! What flow control did with the requests of one label set.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;

use super::histogram::{Histogram, bounds};
use crate::core::flow_control::Dropped;

/// How a request left the queue. The variants' names are the `outcome` label's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QueueOutcome {
    NotYetFinalized,
    Dispatched,
    RejectedCapacity,
    RejectedNoEndpoints,
    EvictedTTL,
    EvictedNoEndpoints,
    EvictedContextCancelled,
    EvictedOther,
}

impl From<Dropped> for QueueOutcome {
    fn from(dropped: Dropped) -> Self {
        match dropped {
            Dropped::Full { has_endpoints: true } => Self::RejectedCapacity,
            Dropped::Full { has_endpoints: false } => Self::RejectedNoEndpoints,
            Dropped::Expired { has_endpoints: true } => Self::EvictedTTL,
            Dropped::Expired { has_endpoints: false } => Self::EvictedNoEndpoints,
            Dropped::ShuttingDown => Self::EvictedOther,
        }
    }
}

pub type ByOutcome = Mutex<BTreeMap<QueueOutcome, Histogram>>;

#[derive(Debug, Default)]
pub struct QueueSeries {
    pub requests: AtomicU64,
    pub bytes: AtomicU64,
    pub enqueues: ByOutcome,
    pub waits: ByOutcome,
}

impl QueueSeries {
    pub fn join(&self, bytes: u64) {
        self.requests.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub fn leave(&self, bytes: u64) {
        self.requests.fetch_sub(1, Relaxed);
        self.bytes.fetch_sub(bytes, Relaxed);
    }

    pub fn count_enqueue(&self, outcome: QueueOutcome, took: Duration) {
        observe(&self.enqueues, bounds::FAST, outcome, took);
    }

    pub fn count_outcome(&self, outcome: QueueOutcome, waited: Duration) {
        observe(&self.waits, bounds::QUEUE, outcome, waited);
    }

    pub fn is_used(&self) -> bool {
        !self.enqueues.lock().is_empty()
    }
}

fn observe(all: &ByOutcome, bounds: &'static [f64], outcome: QueueOutcome, time: Duration) {
    all.lock().entry(outcome).or_insert_with(|| Histogram::new(bounds)).observe_time(time);
}
