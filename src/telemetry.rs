//! What an operator sees: logs, metrics, decisions and traces.
//!
//! Each fact is recorded once. The generations of metric names are views, made when `/metrics`
//! is read.

mod connections;
mod decision_log;
mod decisions;
mod errors;
pub mod histogram;
mod holds;
pub mod kv_events;
mod label_sets;
pub mod page;
mod predictions;
mod queue;
mod recent;
mod recorder;
pub mod renders;
mod requests;
mod scheduling;
pub mod shadow;
pub mod sharing;
pub mod streams;
mod traces;

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Instant,
};

pub use connections::{ConnectionFault, PortErrors};
pub use decision_log::{DecisionLog, open_decision_log};
pub use decisions::{Decision, Decisions, Ending, OpenDecision};
pub use errors::ErrorKind;
use histogram::{Histogram, bounds};
pub use histogram::{bounds::ALL_TOKENS as TOKEN_BOUNDS, is_newer_token_bound};
pub use holds::HoldEnd;
pub use kv_events::{Break, Publisher, Unindexed};
pub use page::{CONTENT_TYPE, Page, Value};
pub use queue::QueueOutcome;
pub use recorder::{Recorder, Recording};
pub use renders::{RenderFailure, RenderMetrics};
pub use requests::{ErrorCode, Labels, OVERFLOW, RequestSeries};
pub use shadow::{Agreement, Comparison, summary as shadow_summary};
pub use sharing::{Sharing, Skipped};
pub use streams::StreamTimer;
pub use traces::Tracer;

use crate::core::{pool::Endpoint, signal::Signal};

#[derive(Debug)]
pub struct Metrics {
    pub requests: requests::RequestMetrics,
    pub scheduling: scheduling::SchedulingMetrics,
    pub dispatch_cycle: Histogram,
    pub scrapes: ScrapeErrors,
    pub dcgm: ScrapeErrors,
    pub kv_events: kv_events::KvEvents,
    pub decisions: Arc<Decisions>,
    pub sharing: Sharing,
    pub reloads: Reloads,
    /// The gRPC stream metrics; `None` without `--enable-grpc-stream-metrics`.
    pub streams: Option<Arc<streams::StreamMetrics>>,
    pub connection_errors: connections::ConnectionErrors,
    pub errors: errors::ErrorCounts,
    pub holds: holds::HoldMetrics,
    pub predictions: predictions::PredictionMetrics,
    pub ejections: AtomicU64,
    /// Raised when health or the config changes, so that the status page can date that.
    pub changes: Signal,
}

#[derive(Debug, Default)]
pub struct ScrapeErrors {
    pub unfetched: AtomicU64,
    pub unrecognised: AtomicU64,
}

#[derive(Debug, Default)]
pub struct Reloads {
    pub successes: AtomicU64,
    pub failures: AtomicU64,
    pub is_failing: AtomicBool,
}

impl Metrics {
    pub fn new(max_label_sets: usize) -> Self {
        Self {
            requests: requests::RequestMetrics::new(max_label_sets),
            scheduling: scheduling::SchedulingMetrics::default(),
            dispatch_cycle: Histogram::new(bounds::FAST),
            scrapes: ScrapeErrors::default(),
            dcgm: ScrapeErrors::default(),
            kv_events: Default::default(),
            decisions: Arc::default(),
            sharing: Sharing::default(),
            reloads: Reloads::default(),
            streams: None,
            connection_errors: Default::default(),
            errors: Default::default(),
            holds: Default::default(),
            predictions: Default::default(),
            ejections: AtomicU64::default(),
            changes: Signal::default(),
        }
    }

    /// Makes the number of label sets the only limit on the size of `/metrics`.
    pub fn lift_page_limit(&mut self) {
        self.requests.label_sets.limits_bytes = false;
        self.scheduling.pick_room_bytes = usize::MAX;
    }

    /// Ends the series of idle label sets, and returns those sets.
    pub fn expire_labels(
        &self,
        members: &[Arc<Endpoint>],
        now: Instant,
    ) -> Vec<Arc<RequestSeries>> {
        let mut expired = self.requests.label_sets.expire(now);
        let mut gone = HashSet::from_iter(expired.iter().map(|set| &set.labels.target_model));
        for set in self.requests.label_sets.all() {
            gone.remove(&set.labels.target_model);
        }
        self.scheduling.forget_models(&gone, members);
        expired.retain(|series| series.is_used());
        expired
    }
}
