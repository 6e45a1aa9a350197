//! A shadow's pick: where usher would have sent a request, compared with where it really went.

use std::{
    mem,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::warn;

use super::{
    Claim, InFlightGuard, RequestSummary, ResponseTracker, RouteRequest, Router,
    headers::REQUEST_ID,
};
use crate::core::{
    flow_control::HoldTerms,
    scheduler::{PickRequest, Preview, Stage},
};
use crate::support::log::Throttle;
use crate::telemetry::{Agreement, Comparison, Decision, Ending, HoldEnd, OpenDecision};

/// A shadow's pick for one request. The comparison is recorded on drop.
#[derive(Debug)]
pub struct ShadowPick {
    router: Arc<Router>,
    request: RouteRequest,
    /// The summary, which moves to the tracker when the request is first counted on an endpoint.
    summary: Option<RequestSummary>,
    preview: Preview,
    served_by: Option<SocketAddr>,
    arrived_at: Instant,
}

impl ShadowPick {
    pub fn new(
        router: Arc<Router>,
        request: RouteRequest,
        summary: RequestSummary,
        arrived_at: Instant,
        now: Instant,
    ) -> Self {
        let hold = HoldTerms { behind: Some(&Default::default()), ..HoldTerms::default() };
        let preview = router.scheduler().preview(request.pick_request(hold), now);
        if preview.would_hold {
            router.metrics.holds.count(HoldEnd::Shadow, None);
        }
        Self { router, request, summary: Some(summary), preview, served_by: None, arrived_at }
    }

    /// Counts the request on the `destination` that the picker in use chose, or moves it there.
    pub fn follow(
        &mut self,
        destination: SocketAddr,
        tracker: &mut Option<ResponseTracker>,
        claim: Claim,
        now: Instant,
    ) {
        let address = self.request.headers.endpoint_behind(destination);
        match tracker {
            _ if self.served_by.replace(address) == Some(address) => {}
            Some(tracker) => tracker.handle_served(&address.to_string(), now),
            None => *tracker = self.track(address, claim, now),
        }
    }

    fn track(&mut self, served: SocketAddr, claim: Claim, now: Instant) -> Option<ResponseTracker> {
        let router = &self.router;
        let endpoint = router.pool.find(served)?;
        let series = Arc::clone(&self.request.series);
        let PickRequest { features, flow, .. } = self.request.pick_request(HoldTerms::default());
        let assignment = router.scheduler().assign_to(
            &endpoint,
            None,
            Stage::Whole,
            &features,
            Some(flow),
            now,
        )?;
        endpoint.count_pick(&series.labels.target_model);
        let guard = InFlightGuard::new(router, assignment);
        let decision = self.open_decision(now - self.arrived_at);
        let summary = self.summary.take()?;
        Some(ResponseTracker::new(guard, Some(series), summary, claim, decision, self.arrived_at))
    }

    pub fn warn_if_unassigned(&self, now: Instant) {
        static UNASSIGNED: Throttle = Throttle::new();
        if self.summary.is_some() && UNASSIGNED.allows(now) {
            match self.served_by {
                Some(served) => {
                    warn!(%served, "served from outside the pool, so nothing is learned")
                }
                None => warn!(
                    "the gateway named no endpoint; does response_attributes have upstream.address?"
                ),
            }
        }
    }

    fn open_decision(&mut self, age: Duration) -> OpenDecision {
        let RouteRequest { features, series, headers, .. } = &self.request;
        let id = headers.get(REQUEST_ID).unwrap_or_default();
        let decision = Decision {
            prompt_tokens: features.prompt_tokens,
            hold: self.preview.would_hold.then_some(HoldEnd::Shadow),
            picks: mem::take(&mut self.preview.reasoning),
            ..Decision::new(&id, series.labels.clone(), age, Duration::ZERO)
        };
        self.router.metrics.decisions.open(decision, &**headers)
    }
}

impl Drop for ShadowPick {
    fn drop(&mut self) {
        if self.summary.is_some() {
            let duration = self.arrived_at.elapsed();
            let served_by = self.served_by.map(|at| at.to_string());
            let ending =
                Ending { outcome: "outside_pool", served_by, duration, ..Ending::default() };
            self.open_decision(duration).close(ending);
        }
        let theirs = self.served_by.and_then(|address| self.preview.view_of(address));
        let (agreement, gain) = match self.preview.choice.zip(theirs) {
            Some((ours, theirs)) if ours.address == theirs.address => (Agreement::Same, 0),
            Some((ours, theirs)) if theirs.score >= ours.score => (Agreement::Tie, 0),
            Some((ours, theirs)) => (
                Agreement::Other,
                i64::from(ours.matched_tokens) - i64::from(theirs.matched_tokens),
            ),
            None => (Agreement::Unknown, 0),
        };
        let prompt_tokens = self.request.features.prompt_tokens;
        self.request.series.shadow.count(Comparison { agreement, prompt_tokens, gain });
    }
}
