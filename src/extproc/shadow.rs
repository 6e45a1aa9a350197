//! Watches one request through Envoy's `observability_mode`, and answers nothing.
//!
//! It says where it would have sent the request, but counts it where it really went.

use std::{
    mem,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use envoy_types::pb::envoy::service::ext_proc::v3::{
    ProcessingRequest, processing_request::Request,
};
use futures_util::StreamExt as _;
use tonic::{Status, Streaming};
use tracing::{error, warn};

use super::{Settings, codec::Inbound, metadata};
use crate::core::{
    payload::Api,
    scheduler::{Preview, RequestFeatures, Subset},
};
use crate::router::{
    RouteRequest, Router,
    budget::Claim,
    headers::{Headers, REQUEST_ID},
    parse::{ParseJob, Parsed, RequestSummary},
    response::ResponseTracker,
};
use crate::support::log::Throttle;
use crate::telemetry::{Agreement, Comparison, Decision, Ending, OpenDecision};

const NOT_OBSERVING: &str =
    "usher runs with --shadow, so its ext_proc filter needs observability_mode";

enum Phase {
    AwaitingHeaders,
    /// With no API, the body is not read.
    Collecting {
        api: Option<Api>,
        body: Vec<u8>,
    },
    Previewed(Box<Previewed>),
    Ignored,
}

struct Previewed {
    request: RouteRequest,
    /// Taken when the request is first placed.
    summary: Option<RequestSummary>,
    preview: Preview,
    served_by: Option<SocketAddr>,
}

impl Previewed {
    fn open_decision(&mut self, router: &Router, headers: &Headers, age: Duration) -> OpenDecision {
        let RouteRequest { features, series, .. } = &self.request;
        let id = headers.get(REQUEST_ID).unwrap_or_default();
        let decision = Decision {
            prompt_tokens: features.prompt_tokens,
            picks: mem::take(&mut self.preview.reasoning),
            ..Decision::new(&id, series.labels.clone(), age, Duration::ZERO)
        };
        router.metrics.decisions.open(decision, headers)
    }
}

pub struct Shadow {
    router: Arc<Router>,
    settings: Arc<Settings>,
    arrived_at: Instant,
    headers: Arc<Headers>,
    subset: Option<Subset>,
    claim: Claim,
    phase: Phase,
    tracker: Option<ResponseTracker>,
}

impl Shadow {
    pub fn new(router: Arc<Router>, settings: Arc<Settings>) -> Self {
        let (claim, arrived_at, phase) =
            (Claim::on(&settings.budget), Instant::now(), Phase::AwaitingHeaders);
        Self {
            router,
            settings,
            arrived_at,
            headers: Arc::default(),
            subset: None,
            claim,
            phase,
            tracker: None,
        }
    }

    /// Envoy closes the stream some seconds after the reply, so that is not waited for.
    pub async fn watch(mut self, mut inbound: Streaming<Inbound>) -> Result<(), Status> {
        static IN_LINE: Throttle = Throttle::new();
        while let Some(Ok(message)) = inbound.next().await {
            match message {
                Inbound::Other(message) if message.observability_mode => {
                    self.handle(*message).await
                }
                _ => {
                    if IN_LINE.allows(Instant::now()) {
                        error!("{NOT_OBSERVING}");
                    }
                    return Err(Status::failed_precondition(NOT_OBSERVING));
                }
            }
        }
        Ok(())
    }

    async fn handle(&mut self, message: ProcessingRequest) {
        let (now, metadata) = (Instant::now(), message.metadata_context.as_ref());
        if self.settings.honours_subset && matches!(self.phase, Phase::AwaitingHeaders) {
            self.subset = metadata.and_then(metadata::subset);
        }
        let served = metadata::served(metadata).ok().or(metadata::upstream_address(&message));
        let served = served.and_then(|address| address.parse().ok());
        match message.request {
            Some(Request::RequestHeaders(headers))
                if matches!(self.phase, Phase::AwaitingHeaders) =>
            {
                let has_body = !headers.end_of_stream;
                self.headers = Arc::new(headers.into());
                let api = self.router.policy().parsers.api_of(self.headers.path().as_deref());
                self.phase = match has_body && !self.headers.is_upgrade() {
                    true => Phase::Collecting {
                        api: api.filter(|_| !self.headers.is_compressed()),
                        body: Vec::new(),
                    },
                    false => Phase::Ignored,
                };
            }
            Some(Request::RequestBody(chunk)) => {
                self.collect(&chunk.body);
                if chunk.end_of_stream {
                    self.preview().await;
                }
            }
            Some(Request::RequestTrailers(_)) => self.preview().await,
            Some(Request::ResponseHeaders(headers)) => {
                self.preview().await;
                self.assign(served, now);
                self.warn_if_unassigned(now);
                let (is_whole_reply, headers) = (headers.end_of_stream, Headers::from(headers));
                self.tracker
                    .iter_mut()
                    .for_each(|tracker| tracker.handle_headers(&headers, None, now));
                self.end_if(is_whole_reply, now);
            }
            Some(Request::ResponseBody(chunk)) => {
                self.tracker
                    .iter_mut()
                    .for_each(|f| _ = f.handle_chunk(&chunk.body, chunk.end_of_stream, now));
                self.end_if(chunk.end_of_stream, now);
            }
            Some(Request::ResponseTrailers(_)) => self.end_if(true, now),
            Some(Request::RequestHeaders(_)) | None => {}
        }
    }

    /// A body past a limit is judged by load alone.
    fn collect(&mut self, chunk: &[u8]) {
        let Phase::Collecting { api: api @ Some(_), body } = &mut self.phase else { return };
        let length = body.len() + chunk.len();
        match length <= self.settings.max_body_bytes && self.claim.resize(length) {
            true => body.extend_from_slice(chunk),
            false => (*api, *body) = (None, Vec::new()),
        }
    }

    async fn preview(&mut self) {
        let Phase::Collecting { api, body } = &mut self.phase else { return };
        let (router, headers) = (Arc::clone(&self.router), Arc::clone(&self.headers));
        // The picker in use has rewritten the model already.
        let parse_job =
            ParseJob { router, api: *api, body: mem::take(body), headers, may_rewrite: false };
        let (summary, features) = match parse_job.run_slowly().await {
            Ok(Parsed { summary, features, .. }) if summary.is_understood => (summary, features),
            _ => (RequestSummary::default(), RequestFeatures::unread(self.router.policy(), true)),
        };
        self.claim.release();
        let labels = summary.labels(&self.headers, &self.router);
        let request =
            RouteRequest::new(&self.router, features, labels, Arc::clone(&self.headers) as _);
        let request = RouteRequest { subset: self.subset.take(), ..request };
        let (now, summary) = (Instant::now(), Some(summary));
        let preview = self.router.scheduler().preview(request.order(), now);
        self.phase =
            Phase::Previewed(Box::new(Previewed { request, summary, preview, served_by: None }));
        // The picker in use says this at once, and the gateway only with the reply.
        self.assign(self.headers.destination(), now);
    }

    fn assign(&mut self, destination: Option<SocketAddr>, now: Instant) {
        let address = destination.map(|destination| self.headers.endpoint_behind(destination));
        let (Phase::Previewed(request), Some(address)) = (&mut self.phase, address) else { return };
        if request.served_by.replace(address) == Some(address) {
            return;
        }
        if let Some(tracker) = &mut self.tracker {
            return tracker.handle_served(&address.to_string(), now);
        }
        let Some(in_flight) = self.router.observe(&request.request, address, now) else {
            return;
        };
        let decision = request.open_decision(&self.router, &self.headers, now - self.arrived_at);
        let (series, summary) =
            (Arc::clone(&request.request.series), request.summary.take().unwrap_or_default());
        let claim = Claim::on(&self.settings.budget);
        self.tracker = Some(ResponseTracker::new(
            in_flight,
            Some(series),
            summary,
            claim,
            decision,
            self.arrived_at,
        ));
    }

    fn warn_if_unassigned(&self, now: Instant) {
        static UNASSIGNED: Throttle = Throttle::new();
        if let Phase::Previewed(request) = &self.phase
            && self.tracker.is_none()
            && UNASSIGNED.allows(now)
        {
            match request.served_by {
                Some(served) => {
                    warn!(%served, "served from outside the pool, so nothing is learned")
                }
                None => warn!(
                    "the gateway named no endpoint; does response_attributes have upstream.address?"
                ),
            }
        }
    }

    fn end_if(&mut self, has_ended: bool, now: Instant) {
        if has_ended {
            self.tracker.take().into_iter().for_each(|tracker| tracker.complete(now));
            self.count();
        }
    }

    fn count(&mut self) {
        let Phase::Previewed(mut request) = mem::replace(&mut self.phase, Phase::Ignored) else {
            return;
        };
        if request.summary.is_some() {
            let duration = self.arrived_at.elapsed();
            request.open_decision(&self.router, &self.headers, duration).close(Ending {
                outcome: "outside_pool",
                served_by: request.served_by.map(|address| address.to_string()),
                duration,
                ..Ending::default()
            });
        }
        let Previewed { request, preview, served_by, .. } = *request;
        let (agreement, gain) = match (preview.choice, served_by.and_then(|at| preview.view_of(at)))
        {
            (Some(ours), Some(_)) if served_by == Some(ours.address) => (Agreement::Same, 0),
            (Some(ours), Some(theirs)) if theirs.score >= ours.score => (Agreement::Tie, 0),
            (Some(ours), Some(theirs)) => (
                Agreement::Other,
                i64::from(ours.matched_tokens) - i64::from(theirs.matched_tokens),
            ),
            _ => (Agreement::Unknown, 0),
        };
        let prompt_tokens = request.features.prompt_tokens;
        request.series.shadow.count(Comparison { agreement, prompt_tokens, gain });
    }
}

/// Its client left.
impl Drop for Shadow {
    fn drop(&mut self) {
        self.count();
    }
}
