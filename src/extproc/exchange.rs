//! One HTTP request's conversation with Envoy, as a state machine with no I/O.
//!
//! `handle*` takes events in and `poll_message` hands replies out. The two directions are
//! independent: request chunks can follow the response's headers.

mod download;
mod forward;
mod issuer_wait;
mod lookout;
mod progress;
mod routing;
mod shadow;
mod upload;

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use envoy_types::pb::envoy::{
    config::core::v3::Metadata,
    service::ext_proc::v3::{ProcessingRequest, processing_request::Request},
};
use forward::BodyEnd;
use tracing::{debug, error};
use upload::Upload;

use super::{
    Modes, ResponseMode, Settings,
    codec::{Inbound, Outbound},
    metadata,
    outbox::Outbox,
};
use crate::core::{health::Fault, scheduler::Subset};
use crate::router::{
    Claim, ParseJob, Refusal, RequestSummary, ResponseTracker, Router, ShadowPick,
    headers::{Headers, REQUEST_ID},
};
use crate::support::log::Throttle;
use crate::telemetry::{Decision, Ending, HoldEnd, Labels};

/// How long a guessed full-duplex stream may go without a body before the guess counts as wrong.
const GUESSED_MODE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a silent upload that holds buffers is looked at.
const UPLOAD_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const REPLY_CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Exchange {
    router: Arc<Router>,
    settings: Arc<Settings>,
    modes: Modes,
    arrived_at: Instant,
    queued_at: Option<Instant>,
    /// Set if it ended while it was held.
    hold: Option<HoldEnd>,
    upload: Upload,
    /// The buffer budget for the request's body until that is sent back, and for its hashes.
    upload_claim: Claim,
    /// The request's headers and subset hint, kept only until it is routed.
    headers: Arc<Headers>,
    subset: Option<Subset>,
    tracker: Option<ResponseTracker>,
    shadow_pick: Option<Box<ShadowPick>>,
    /// The error with which a shadow ends the stream, since it may not answer the client.
    stream_error: Option<&'static str>,
    /// Time spent on the reply; `None` until it begins.
    reply_work: Option<Duration>,
    has_reply_ended: bool,
    is_refused: bool,
    /// The gateway only asks for a destination, and shows us no reply.
    is_bare_gateway: bool,
    outbox: Outbox,
}

impl Exchange {
    pub fn new(router: Arc<Router>, settings: Arc<Settings>, now: Instant) -> Self {
        Self {
            router,
            modes: settings.assumed_modes,
            upload_claim: Claim::on(&settings.budget),
            settings,
            arrived_at: now,
            queued_at: None,
            hold: None,
            upload: Upload::AwaitingHeaders,
            headers: Arc::default(),
            subset: None,
            tracker: None,
            shadow_pick: None,
            stream_error: None,
            reply_work: None,
            has_reply_ended: false,
            is_refused: false,
            is_bare_gateway: false,
            outbox: Outbox::default(),
        }
    }

    /// Handles a message. The result of a returned job must reach `handle_parsed` before any other.
    pub fn handle(&mut self, message: Inbound, now: Instant) -> Option<ParseJob> {
        if self.is_refused {
            return None;
        }
        if self.settings.is_shadow {
            return self.watch(message, now);
        }
        let handled = match message {
            Inbound::ReplyChunk(chunk) => {
                self.response_body(chunk, now);
                return None;
            }
            Inbound::RequestChunk(chunk, metadata) => {
                self.note_subset(metadata.as_ref());
                self.request_body(chunk, now)
            }
            Inbound::Other(message) => self.try_handle(*message, now),
        };
        handled.unwrap_or_else(|refusal| {
            self.refuse(&refusal, &RequestSummary::default(), now);
            None
        })
    }

    fn try_handle(
        &mut self,
        message: ProcessingRequest,
        now: Instant,
    ) -> Result<Option<ParseJob>, Refusal> {
        if message.observability_mode {
            let problem = "observability_mode is on, so every pick would be ignored; turn it off";
            return Err(Refusal::Misconfigured(problem.into()));
        }
        if let (Some(config), Upload::AwaitingHeaders) = (message.protocol_config, &self.upload) {
            self.modes = config.try_into()?;
        }
        let metadata = message.metadata_context.as_ref();
        self.note_subset(metadata);
        match message.request {
            Some(Request::RequestHeaders(headers)) => self.request_headers(headers, now)?,
            Some(Request::RequestBody(body)) => return self.request_body(body.into(), now),
            Some(Request::RequestTrailers(_)) => return self.request_trailers(),
            Some(Request::ResponseHeaders(headers)) => {
                self.response_headers(headers, metadata::served(metadata), now);
            }
            Some(Request::ResponseBody(body)) => self.response_body(body.into(), now),
            Some(Request::ResponseTrailers(_)) => self.response_trailers(now),
            None => {}
        }
        Ok(None)
    }

    fn note_subset(&mut self, metadata: Option<&Metadata>) {
        if self.settings.honours_subset && self.upload.is_undecided() {
            self.subset = metadata.and_then(metadata::subset).or(self.subset.take());
        }
    }

    /// How long the stream may now be silent before `handle_idle_timeout` is due.
    pub fn idle_timeout(&self) -> Option<Duration> {
        let is_reading = matches!(self.upload, Upload::Collecting { .. } | Upload::Looking(_));
        match &self.upload {
            Upload::Looking(lookout) if lookout.patience().is_some() => lookout.patience(),
            _ if is_reading && self.modes.is_guess => Some(GUESSED_MODE_TIMEOUT),
            _ if is_reading && !self.upload_claim.is_empty() => Some(UPLOAD_CHECK_INTERVAL),
            // Keep-alives start the wait anew, so it is cut short, to end between two of them.
            _ => {
                self.stalled_reply_timeout().map(|timeout| (timeout / 4).min(REPLY_CHECK_INTERVAL))
            }
        }
    }

    fn stalled_reply_timeout(&self) -> Option<Duration> {
        let timeout = self.settings.stalled_reply_timeout?;
        self.tracker.as_ref()?.silent_since().map(|_| timeout)
    }

    /// Like `handle`, this may return a job.
    pub fn handle_idle_timeout(&mut self, now: Instant) -> Option<ParseJob> {
        if let Upload::Looking(lookout) = &self.upload {
            let is_over = lookout.patience().is_some() || self.modes.is_guess;
            let is_over = is_over || self.is_upload_stalled(now);
            return is_over.then(|| self.stop_looking(BodyEnd::Open, None))?;
        }
        if let Some((timeout, tracker)) = self.stalled_reply_timeout().zip(self.tracker.as_mut()) {
            if tracker.silent_since().is_some_and(|since| now >= since + timeout) {
                tracker.fail(Fault::Silent, now);
                self.refuse(&Refusal::ReplyStalled, &RequestSummary::default(), now);
            }
        } else if self.modes.is_guess {
            self.refuse_wrong_guess(now);
        } else if self.is_upload_stalled(now) {
            match self.settings.is_shadow {
                true => self.stop_reading(now),
                false => self.refuse(&Refusal::Stalled, &RequestSummary::default(), now),
            }
        }
        None
    }

    /// Refuses the request, since a gateway in another mode waits for us while we wait for a body.
    fn refuse_wrong_guess(&mut self, now: Instant) {
        let problem = "no body followed the request's headers, so request_body_mode is probably not \
                       FULL_DUPLEX_STREAMED; set it to that, or give usher \
                       --assume-request-body-mode";
        self.refuse(&Refusal::Misconfigured(problem.into()), &RequestSummary::default(), now);
    }

    pub fn handle_oversized_message(&mut self, now: Instant) {
        if self.settings.is_shadow {
            self.is_refused = true;
            return;
        }
        let has_reply_begun = self.tracker.as_ref().is_some_and(ResponseTracker::has_reply_begun);
        let problem = "response_body_mode is BUFFERED and a reply exceeds --max-request-body; set \
                       it to FULL_DUPLEX_STREAMED";
        let refusal = match self.settings.max_message_bytes {
            _ if has_reply_begun => Refusal::Misconfigured(problem.into()),
            Some(bytes) => Refusal::TooLarge(bytes, "--grpc-max-recv-msg-size"),
            None => Refusal::body_too_large(self.settings.max_body_bytes),
        };
        self.refuse(&refusal, &RequestSummary::default(), now);
    }

    /// Whether the gateway still wants an answer after it has closed its side. For Envoy and
    /// agentgateway, that close means that the client has left.
    pub fn outlasts_half_close(&self) -> bool {
        self.is_bare_gateway && matches!(self.upload, Upload::Queued(_))
    }

    /// True while a request waits in the queue with more of its body to come. That stays with the
    /// gateway, since usher has no room for it.
    pub fn takes_no_messages(&self) -> bool {
        matches!(&self.upload, Upload::Queued(queued) if queued.1.held.is_open())
    }

    pub fn handle_close(&mut self, now: Instant) {
        if self.settings.is_shadow {
            return;
        }
        self.give_up_routing(None, now);
        match self.tracker.take() {
            Some(tracker) if self.is_bare_gateway && !tracker.has_reply_begun() => {
                tracker.hand_off()
            }
            Some(tracker) if self.modes.response == ResponseMode::None => {
                download::note_close(tracker.close_unseen(now));
            }
            // Dropping a tracker records that its stream closed early.
            _ => {}
        }
        if let Some(work) = self.reply_work.take() {
            self.router.metrics.requests.response_processing.observe_time(work);
        }
    }

    pub fn is_streaming(&self) -> bool {
        self.tracker.as_ref().is_some_and(ResponseTracker::has_first_token)
    }

    pub fn count_work(&mut self, work: Duration) {
        self.reply_work = self.reply_work.map(|total| total + work);
    }

    pub fn poll_message(&mut self) -> Option<Outbound> {
        let message = self.outbox.pop();
        if message.is_none() && !self.upload_claim.is_empty() && !self.upload.holds_body() {
            let features = self.tracker.as_ref().map(|tracker| &tracker.assignment().features);
            self.upload_claim.shrink_to(features.map_or(0, |features| features.held_bytes()));
        }
        message
    }

    /// True once the request is refused, after which messages are ignored.
    pub fn is_refused(&self) -> bool {
        self.is_refused
    }

    /// Drops an unrouted request because its client left or the gateway answered with `status`.
    fn give_up_routing(&mut self, status: Option<u16>, now: Instant) {
        if let Upload::Queued(queued) = mem::replace(&mut self.upload, Upload::Done) {
            self.hold = queued.0.is_held().then_some(HoldEnd::ClientLeft);
            self.record_unrouted(&queued.1.summary, "abandoned", status, now);
        }
    }

    /// The decision record of a request that has no endpoint yet.
    fn decision(&self, id: &str, summary: &RequestSummary, now: Instant) -> Decision {
        let wait = self.queued_at.map_or(Duration::ZERO, |at| now - at);
        let labels = summary.labels(&self.headers, &self.router);
        let decision = Decision::new(id, labels, now - self.arrived_at, wait);
        Decision { prompt_tokens: summary.prompt_tokens, hold: self.hold, ..decision }
    }

    /// Records a request that ends with no endpoint, and returns its labels.
    fn record_unrouted(
        &self,
        summary: &RequestSummary,
        outcome: &'static str,
        status: Option<u16>,
        now: Instant,
    ) -> Labels {
        let id = self.headers.get(REQUEST_ID).unwrap_or_default();
        let decision = self.decision(&id, summary, now);
        let mut open = self.router.metrics.decisions.open(decision, &*self.headers);
        let duration = now - self.arrived_at;
        open.close(Ending { outcome, status, duration, ..Ending::default() });
        open.decision.labels.clone()
    }

    fn refuse(&mut self, refusal: &Refusal, summary: &RequestSummary, now: Instant) {
        static MISCONFIGURED: Throttle = Throttle::new();
        match refusal {
            Refusal::Misconfigured(_) if MISCONFIGURED.allows(now) => error!("{refusal}"),
            _ => debug!(%refusal, "request refused"),
        }
        // A refusal counts as a request too, so that errors over requests is a true ratio.
        if self.tracker.take().is_none() {
            let labels =
                self.record_unrouted(summary, refusal.code(), Some(refusal.status().as_u16()), now);
            let series = self.router.metrics.requests.series(labels);
            series.requests.fetch_add(1, Relaxed);
            series.count_error(refusal.error_code());
            self.router.metrics.errors.count(refusal.error_code().into());
        }
        self.outbox.refuse(refusal);
        self.upload = Upload::Done;
        self.is_refused = true;
    }
}

#[cfg(test)]
mod tests;
