//! A parsed request that needs an endpoint.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Router, headers::Headers};
use crate::core::{
    flow_control::{Flow, HoldTerms},
    scheduler::{PickRequest, RequestFeatures, Subset},
};
use crate::telemetry::{Labels, RequestSeries};

pub struct RouteRequest {
    pub features: Arc<RequestFeatures>,
    /// The real fairness id and priority, which in `series` may be merged into overflow labels.
    pub tenant: Arc<str>,
    pub priority: i32,
    pub series: Arc<RequestSeries>,
    pub headers: Arc<Headers>,
    pub subset: Option<Subset>,
    pub bytes: u64,
    /// The client's deadline for the first token.
    pub due_at: Option<Instant>,
    /// False where the gateway would not wait for as long as a hold may last.
    pub may_hold: bool,
    /// Its arrival, and the shortest time from then within which it is known to need a first token.
    pub deadline: Option<(Instant, Duration)>,
    pub queued_at: Option<Instant>,
}

impl RouteRequest {
    pub fn new(
        router: &Router,
        features: RequestFeatures,
        labels: Labels,
        headers: Arc<Headers>,
    ) -> Self {
        Self {
            tenant: Arc::clone(&labels.fairness_id),
            priority: if features.has_body { labels.priority } else { 0 },
            features: Arc::new(features),
            series: router.metrics.requests.series(labels),
            headers,
            subset: None,
            bytes: 0,
            due_at: None,
            may_hold: false,
            deadline: None,
            queued_at: None,
        }
    }

    /// A request with no headers, for tests and benchmarks.
    #[cfg(any(test, feature = "internals"))]
    pub fn bare(router: &Router, features: RequestFeatures) -> Self {
        Self::new(router, features, Labels::new("m", "m", None, 0), Arc::default())
    }

    /// The scheduler's view of the request. It has the bounded tenant label, since gauges show it.
    pub fn pick_request<'a>(&'a self, hold: HoldTerms<'a>) -> PickRequest<'a> {
        let fairness_id = Arc::clone(&self.series.labels.fairness_id);
        PickRequest {
            features: Arc::clone(&self.features),
            flow: Flow { fairness_id, priority: self.priority },
            headers: &*self.headers,
            subset: self.subset.as_ref(),
            hold,
        }
    }

    pub(super) fn queue_flow(&self) -> Flow {
        Flow { fairness_id: Arc::clone(&self.tenant), priority: self.priority }
    }
}

/// Omits the headers, which may hold secrets.
impl fmt::Debug for RouteRequest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("RouteRequest").field("flow", &self.queue_flow()).finish_non_exhaustive()
    }
}
