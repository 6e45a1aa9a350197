//! Requests an endpoint, waits in flow control's queue if necessary, and forwards the request.

use std::{
    borrow::Cow,
    mem,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::FutureExt as _;
use tracing::debug;

use super::{
    Exchange, Upload,
    forward::{self, BodyEnd},
};
use crate::core::scheduler::{RequestFeatures, SessionTurn, Unassigned};
use crate::extproc::{RequestMode, codec::Side, metadata, outbox::Changes};
use crate::router::{
    Admission, Claim, InFlightGuard, Refusal, Rejection, RequestSummary, ResponseTracker,
    RouteRequest, Ticket, Verdict,
    headers::{self, DESTINATION, Headers, REQUEST_ID},
};
use crate::telemetry::RequestSeries;

/// What an open stream takes, whatever its request.
const STREAM_BYTES: usize = 8 << 10;

/// The part of the request that usher holds while routing it.
#[derive(Debug)]
pub(super) enum Held {
    /// Any body is still with the gateway.
    Headers {
        has_body: bool,
    },
    Body {
        body: Vec<u8>,
        end: BodyEnd,
    },
}

impl Held {
    /// Whether more of the body is on its way to usher.
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Body { end: BodyEnd::Open, .. })
    }
}

#[derive(Debug)]
pub(super) struct PendingRequest {
    pub held: Held,
    pub summary: RequestSummary,
    series: Arc<RequestSeries>,
    /// True if trailers arrived while the request was queued. They are answered after it.
    pub has_late_trailers: bool,
}

impl Exchange {
    pub(super) fn route(
        &mut self,
        held: Held,
        summary: RequestSummary,
        features: RequestFeatures,
        now: Instant,
    ) {
        if !features.has_body
            && let Some(answer) = self.router.describe_models(&self.headers)
        {
            return self.answer_client(answer, now);
        }
        match self.router.may_hear_of(&summary.ids) {
            true => self.await_issuer(held, summary, features),
            false => self.admit(held, summary, features, now),
        }
    }

    pub(super) fn admit(
        &mut self,
        held: Held,
        summary: RequestSummary,
        features: RequestFeatures,
        now: Instant,
    ) {
        let summary = RequestSummary { prompt_tokens: features.prompt_tokens, ..summary };
        let streams = summary.asks_for_stream && self.modes.response.has_chunks();
        let bytes = if let Held::Body { body, .. } = &held { body.len() } else { 0 };
        let turn = SessionTurn::of(&features.policy, &*self.headers, bytes);
        let features = RequestFeatures { streams, turn, ..features };
        let request = RouteRequest {
            bytes: bytes as u64,
            due_at: self.headers.first_token_objective().map(|time| self.arrived_at + time),
            // In other modes the gateway has a time-out for our answer, and does not say how long.
            may_hold: self.modes.request == RequestMode::FullDuplexStreamed
                && !self.is_bare_gateway
                && !held.is_open(),
            deadline: self.headers.first_token_limit().map(|time| (self.arrived_at, time)),
            ..self.route_request(&summary, features)
        };
        let features = Arc::clone(&request.features);
        let (series, priority) = (Arc::clone(&request.series), request.priority);
        self.router.metrics.requests.request_processing.observe_time(now - self.arrived_at);
        let pending = PendingRequest { held, summary, series, has_late_trailers: false };
        let claim = || {
            let held = bytes + features.held_bytes() + self.headers.held_bytes() + STREAM_BYTES;
            let recorded = pending.summary.recording.as_ref().map_or(0, |r| r.held_bytes());
            self.upload_claim.hold_in_queue(held + recorded, priority)
        };
        match self.router.admit(request, claim, now) {
            Admission::Decided(verdict) => self.conclude(pending, verdict, now),
            Admission::Waiting(ticket) => {
                self.queued_at = Some(now);
                self.upload = Upload::Queued(Box::new((ticket, pending)));
            }
        }
    }

    fn answer_client(&mut self, answer: Result<String, Refusal>, now: Instant) {
        match answer {
            Ok(document) => {
                self.outbox.answer_client(document);
                (self.upload, self.is_refused) = (Upload::Done, true);
            }
            Err(refusal) => self.refuse(&refusal, &RequestSummary::default(), now),
        }
    }

    pub(super) fn route_request(
        &mut self,
        summary: &RequestSummary,
        features: RequestFeatures,
    ) -> RouteRequest {
        let labels = summary.labels(&self.headers, &self.router);
        let features =
            RequestFeatures { issuer: self.router.ids.issuer_of(&summary.ids), ..features };
        let request = RouteRequest::new(&self.router, features, labels, Arc::clone(&self.headers));
        RouteRequest { subset: self.subset.take(), ..request }
    }

    /// Ready once a request that was queued has its verdict, which is then acted on.
    pub fn poll_queue(&mut self, cx: &mut Context, now: impl Fn() -> Instant) -> Poll<()> {
        let Upload::Queued(queued) = &mut self.upload else { return Poll::Pending };
        let verdict = std::task::ready!(Ticket::poll_unpin(&mut queued.0, cx));
        if let Upload::Queued(queued) = mem::replace(&mut self.upload, Upload::Done) {
            self.conclude(queued.1, verdict, now());
        }
        Poll::Ready(())
    }

    fn conclude(&mut self, pending: PendingRequest, verdict: Verdict, now: Instant) {
        let PendingRequest { mut held, mut summary, series, has_late_trailers } = pending;
        let mut in_flight = match verdict {
            Ok(in_flight) => in_flight,
            Err(Rejection::Unassigned(Unassigned::UnknownModel)) => {
                let refusal = self.router.unknown_model(&summary.target_model);
                return self.refuse(&refusal, &summary, now);
            }
            Err(rejection) => return self.refuse(&Refusal::Rejected(rejection), &summary, now),
        };
        let headers = Arc::clone(&self.headers);
        let (mut changes, request_id) = routing_changes(&in_flight, &headers);
        let decision = in_flight.explain(self.decision(&request_id, &summary, now));
        let decision = self.router.metrics.decisions.open(decision, &*mem::take(&mut self.headers));
        decision.trace_headers().into_iter().for_each(|(name, value)| changes.set(&name, value));
        debug!(?request_id, model = ?series.labels.model, endpoint = %in_flight.address(), "request routed");

        forward::change_headers(&mut changes, &summary.edits);
        if let (Held::Body { body, .. }, Some(params)) = (&mut held, summary.transfer_params.take())
        {
            let grown = params.limit(body, in_flight.assignment().transfer_limits);
            summary.edits.growth.iter_mut().for_each(|growth| *growth += grown);
        }
        let growth = summary.edits.growth;
        let series = in_flight.assignment().features.has_body.then_some(series);
        let claim = Claim::on(&self.settings.budget);
        let tracker =
            ResponseTracker::new(in_flight, series, summary, claim, decision, self.arrived_at);
        self.tracker = Some(tracker);
        match held {
            Held::Headers { has_body } => {
                self.outbox.answer_headers(Side::Request, changes);
                self.upload = if has_body { Upload::Forwarding { bytes: 0 } } else { Upload::Done };
            }
            Held::Body { body, end } => self.send_body(changes, &headers, body, end, growth),
        }
        if has_late_trailers {
            self.outbox.answer_trailers(Side::Request);
        }
    }
}

/// The changes that send a request to its endpoints, and the request's id.
fn routing_changes<'h>(guard: &InFlightGuard, headers: &'h Headers) -> (Changes, Cow<'h, str>) {
    let assignment = guard.assignment();
    let fallbacks = if headers.is_from_nginx() { &[][..] } else { &assignment.fallbacks };
    let destination = headers::list([&guard.address()].into_iter().chain(fallbacks));
    let mut changes = Changes::default();
    changes.set(DESTINATION, &destination);
    changes.routing = Some(metadata::destination(destination, &assignment.scores));
    let for_pod = headers::for_pod(assignment);
    let is_not_replaced = |name: &&str| for_pod.iter().all(|(own, _)| own != name);
    headers.control_headers().filter(is_not_replaced).for_each(|name| changes.remove(name));
    for_pod.into_iter().for_each(|(name, value)| changes.set(name, value));
    let request_id = headers.get(REQUEST_ID).unwrap_or_else(|| {
        let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid();
        changes.set(REQUEST_ID, id);
        id.to_string().into()
    });
    (changes, request_id)
}
