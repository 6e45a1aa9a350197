//! Request metrics, under labels that clients choose and that must therefore be bounded.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, RwLock};

use super::{
    histogram::{Histogram, bounds},
    queue::QueueSeries,
    shadow::ShadowSeries,
};

const MAX_LABEL_BYTES: usize = 256;
const DEFAULT_FLOW: &str = "default-flow";
const OVERFLOW: &str = "other";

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
    fn new(labels: Labels) -> Arc<Self> {
        Arc::new(Self {
            labels,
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

    pub fn count_error(&self, code: ErrorCode) {
        self.errors[code as usize].fetch_add(1, Relaxed);
    }
}

#[derive(Debug)]
pub struct RequestMetrics {
    series: RwLock<HashMap<Labels, Arc<RequestSeries>>>,
    overflow: Arc<RequestSeries>,
    capacity: usize,
    /// The number of fairness ids that may have a label value of their own.
    pub max_tenants: Option<usize>,
    tenants: Mutex<HashSet<Arc<str>>>,
    pub request_processing: Histogram,
    pub response_processing: Histogram,
}

impl RequestMetrics {
    pub fn new(max_label_sets: usize) -> Self {
        // No client chooses the labels of a request without a model, so that set is not limited.
        let unnamed = Labels::new("", "", None, 0);
        Self {
            series: RwLock::new(HashMap::from([(unnamed.clone(), RequestSeries::new(unnamed))])),
            overflow: RequestSeries::new(Labels::new(OVERFLOW, OVERFLOW, Some(OVERFLOW), 0)),
            capacity: max_label_sets.saturating_add(1),
            max_tenants: None,
            tenants: Mutex::default(),
            request_processing: Histogram::new(bounds::REQUEST_PROCESSING),
            response_processing: Histogram::new(bounds::RESPONSE_PROCESSING),
        }
    }

    /// The series for `labels`, or an overflow series. Autoscalers need the model label, so when
    /// tenants fill the capacity, a tenth more sets keep the model under the tenant `other`.
    pub fn series(&self, mut labels: Labels) -> Arc<RequestSeries> {
        if !self.has_own_label(&labels.fairness_id) {
            labels.fairness_id = OVERFLOW.into();
        }
        let for_any_tenant = || {
            let labels = Labels { fairness_id: OVERFLOW.into(), ..labels.clone() };
            self.series_within(&labels, self.capacity.saturating_add(self.capacity / 10))
        };
        let found = self.series_within(&labels, self.capacity);
        let has_tenant = &*labels.fairness_id != DEFAULT_FLOW;
        found
            .or_else(|| has_tenant.then(for_any_tenant)?)
            .unwrap_or_else(|| Arc::clone(&self.overflow))
    }

    fn has_own_label(&self, tenant: &Arc<str>) -> bool {
        let Some(limit) = self.max_tenants else { return true };
        let mut known = self.tenants.lock();
        known.contains(tenant) || known.len() < limit && known.insert(Arc::clone(tenant))
    }

    /// The `fairness_id` of the series that an idle endpoint has.
    pub fn idle_tenant(&self) -> &'static str {
        if self.max_tenants == Some(0) { OVERFLOW } else { DEFAULT_FLOW }
    }

    fn series_within(&self, labels: &Labels, capacity: usize) -> Option<Arc<RequestSeries>> {
        if let Some(series) = self.series.read().get(labels) {
            return Some(Arc::clone(series));
        }
        let mut all = self.series.write();
        if all.len() >= capacity && !all.contains_key(labels) {
            return None;
        }
        let open = |labels: &Labels| RequestSeries::new(labels.clone());
        Some(Arc::clone(all.entry(labels.clone()).or_insert_with_key(open)))
    }

    /// The series that have had a request.
    pub fn used(&self) -> Vec<Arc<RequestSeries>> {
        let all = self.series.read();
        let is_used = |series: &&Arc<RequestSeries>| {
            series.requests.load(Relaxed) > 0 || series.queue.is_used() || series.shadow.is_used()
        };
        all.values().chain([&self.overflow]).filter(is_used).cloned().collect()
    }
}
