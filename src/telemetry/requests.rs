//! Request metrics, under labels that clients choose and that must therefore be bounded.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{
    histogram::{Histogram, bounds},
    label_sets::LabelSets,
    page::Page,
    queue::QueueSeries,
    shadow::ShadowSeries,
};

const MAX_LABEL_BYTES: usize = 256;
pub(super) const DEFAULT_FLOW: &str = "default-flow";
/// The label value that stands for all those that have no room.
pub const OVERFLOW: &str = "other";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Labels {
    pub model: Arc<str>,
    pub target_model: Arc<str>,
    pub fairness_id: Arc<str>,
    pub priority: i32,
}

impl Labels {
    pub fn new(model: &str, target_model: &str, fairness_id: Option<&str>, priority: i32) -> Self {
        let label = |text: &str| Arc::from(&text[..text.floor_char_boundary(MAX_LABEL_BYTES)]);
        Self {
            priority,
            model: label(model),
            target_model: label(target_model),
            fairness_id: label(fairness_id.filter(|id| !id.is_empty()).unwrap_or(DEFAULT_FLOW)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    BadRequest,
    ResourceExhausted,
    ServiceUnavailable,
    Internal,
    ModelServerError,
    PreconditionFailed,
}

impl ErrorCode {
    /// The values of the `error_code` label, in the order of the variants.
    pub const NAMES: [&str; 6] = [
        "BadRequest",
        "ResourceExhausted",
        "ServiceUnavailable",
        "Internal",
        "ModelServerError",
        "PreconditionFailed",
    ];
}

/// The metrics of one label set. A stream keeps a reference, so a token costs no lookup.
#[derive(Debug)]
pub struct RequestSeries {
    pub labels: Labels,
    /// The labels under which its histograms are shown: its own, or those of a wider set.
    pub histogram_labels: Labels,
    pub requests: AtomicU64,
    pub running: AtomicU64,
    pub without_usage: AtomicU64,
    pub errors: [AtomicU64; ErrorCode::NAMES.len()],
    /// Request counts by the InferenceModelRewrite that matched.
    pub rewrites: Mutex<BTreeMap<Arc<str>, u64>>,
    pub queue: QueueSeries,
    pub shadow: ShadowSeries,
    pub request_bytes: Histogram,
    pub response_bytes: Histogram,
    pub duration: Histogram,
    pub input_tokens: Histogram,
    pub output_tokens: Histogram,
    pub cached_tokens: Histogram,
    pub normalized_per_token: Histogram,
    /// Time to first token: index 0 for whole replies, 1 for streamed ones.
    pub first_token: [Histogram; 2],
    pub per_token: Histogram,
    pub between_tokens: Histogram,
}

impl RequestSeries {
    pub(super) fn new(labels: Labels, histogram_labels: Labels) -> Arc<Self> {
        Arc::new(Self {
            labels,
            histogram_labels,
            requests: AtomicU64::new(0),
            running: AtomicU64::new(0),
            without_usage: AtomicU64::new(0),
            errors: Default::default(),
            rewrites: Mutex::default(),
            queue: QueueSeries::default(),
            shadow: ShadowSeries::default(),
            request_bytes: Histogram::new(bounds::REQUEST_BYTES),
            response_bytes: Histogram::new(bounds::RESPONSE_BYTES),
            duration: Histogram::new(bounds::LATENCY),
            input_tokens: Histogram::new(bounds::ALL_TOKENS),
            output_tokens: Histogram::new(bounds::OUTPUT_TOKENS),
            cached_tokens: Histogram::new(bounds::ALL_TOKENS),
            normalized_per_token: Histogram::new(bounds::NORMALIZED_PER_TOKEN),
            first_token: [bounds::FIRST_TOKEN; 2].map(Histogram::new),
            per_token: Histogram::new(bounds::PER_TOKEN),
            between_tokens: Histogram::new(bounds::BETWEEN_TOKENS),
        })
    }

    pub(super) fn has_open_requests(&self) -> bool {
        self.running.load(Relaxed) > 0 || self.queue.requests.load(Relaxed) > 0
    }

    pub fn is_used(&self) -> bool {
        self.requests.load(Relaxed) > 0 || self.queue.is_used() || self.shadow.is_used()
    }

    pub fn count_error(&self, code: ErrorCode) {
        self.errors[code as usize].fetch_add(1, Relaxed);
    }
}

#[derive(Debug)]
pub struct RequestMetrics {
    pub label_sets: LabelSets,
    /// What expired sets had added to the series that sum several, which must not fall.
    pub carried: Mutex<Page>,
    pub request_processing: Histogram,
    pub response_processing: Histogram,
}

impl RequestMetrics {
    pub fn new(max_label_sets: usize) -> Self {
        Self {
            label_sets: LabelSets::new(max_label_sets),
            carried: Mutex::default(),
            request_processing: Histogram::new(bounds::REQUEST_PROCESSING),
            response_processing: Histogram::new(bounds::RESPONSE_PROCESSING),
        }
    }

    pub fn series(&self, labels: Labels) -> Arc<RequestSeries> {
        self.label_sets.series(labels)
    }

    /// The `fairness_id` of the series that an idle endpoint has.
    pub fn idle_tenant(&self) -> &'static str {
        if self.label_sets.max_tenants == Some(0) { OVERFLOW } else { DEFAULT_FLOW }
    }

    /// The series that have had a request.
    pub fn used(&self) -> Vec<Arc<RequestSeries>> {
        let mut all = self.label_sets.all();
        all.retain(|series| series.is_used());
        all
    }
}
