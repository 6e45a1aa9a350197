//! The request direction: the body is collected for routing, or passed on unread.

use std::{
    mem,
    sync::{Arc, Once},
    time::Instant,
};

use bytes::Bytes;
use envoy_types::pb::envoy::service::ext_proc::v3::HttpHeaders;
use tracing::{info, warn};

use super::{
    Exchange,
    forward::BodyEnd,
    issuer_wait::IssuerWait,
    lookout::Lookout,
    progress::Progress,
    routing::{Held, PendingRequest},
};
use crate::extproc::{
    RequestMode, ResponseMode,
    codec::{Chunk, Side, headers_of},
    outbox::Changes,
};
use crate::router::{
    BodyPlan, Claim, ParseJob, Parsed, Refusal, RequestSummary, Ticket,
    headers::{DESTINATION, Headers},
    read_headers_alone,
};
use crate::support::log::Throttle;

/// The most that is discarded of a refused upload. It is read to its end before the refusal,
/// because some clients cannot see a reply while they write.
const MAX_DISCARDED_BYTES: usize = 256 << 20;

#[derive(Debug)]
pub(super) enum Upload {
    AwaitingHeaders,
    /// The whole body is needed, and is refused past a limit.
    Collecting {
        /// `None` if a shadow drops the body, and only waits for its end.
        plan: Option<BodyPlan>,
        body: Vec<u8>,
        progress: Progress,
    },
    Looking(Box<Lookout>),
    Discarding {
        bytes: usize,
        refusal: Refusal,
    },
    Parsing {
        end: BodyEnd,
    },
    /// No message is taken meanwhile.
    AwaitingIssuer(IssuerWait),
    Queued(Box<(Ticket, PendingRequest)>),
    /// Routed already; the body, or the rest of it, passes unread.
    Forwarding {
        bytes: usize,
    },
    Done,
}

impl Upload {
    pub fn holds_body(&self) -> bool {
        matches!(
            self,
            Self::Collecting { .. }
                | Self::Looking(_)
                | Self::Parsing { .. }
                | Self::AwaitingIssuer(_)
                | Self::Queued(_)
        )
    }

    pub fn is_undecided(&self) -> bool {
        matches!(self, Self::AwaitingHeaders | Self::Collecting { .. } | Self::Looking(_))
    }
}

impl Exchange {
    pub(super) fn request_headers(
        &mut self,
        message: HttpHeaders,
        now: Instant,
    ) -> Result<(), Refusal> {
        if !matches!(self.upload, Upload::AwaitingHeaders) {
            return Ok(());
        }
        let has_body = !message.end_of_stream;
        self.headers = Arc::new(headers_of(message));
        let is_upgrade = has_body && self.headers.is_upgrade();
        if is_upgrade {
            self.modes.check_upgrade()?;
        }
        self.is_bare_gateway = self.headers.is_from_bare_gateway();
        if self.headers.is_from_nginx() {
            self.check_nginx_request()?;
        }
        let policy = self.router.policy();
        let is_inference = has_body && !is_upgrade;
        let path = self.headers.path();
        if is_inference && !policy.parsers.accepts(path.as_deref()) {
            return Err(Refusal::NoParser);
        }
        // Chunks keep arriving while a request is queued, so they must be buffered.
        let may_queue = is_inference
            && policy.queueing.is_some()
            && self.modes.request == RequestMode::FullDuplexStreamed;
        match is_inference.then(|| BodyPlan::new(policy.parsers, &self.headers)).flatten() {
            Some(_) if self.modes.request == RequestMode::None => self.warn_of_lost_rewrite(now),
            Some(plan) => {
                if self.modes.request == RequestMode::Buffered {
                    // The body comes only after this answer. In case none comes, the client's own
                    // destination and sidecar headers are removed now.
                    let mut changes = Changes::default();
                    changes.remove(DESTINATION);
                    self.headers.sidecar_headers().for_each(|name| changes.remove(name));
                    self.outbox.answer_headers(Side::Request, changes);
                }
                self.upload = self.start_reading(plan, may_queue, now);
                return Ok(());
            }
            None if may_queue => {
                self.upload = self.start_looking(None, may_queue, now);
                return Ok(());
            }
            None => {}
        }

        let (summary, features) =
            read_headers_alone(&self.router, &self.headers, is_inference, self.may_rewrite());
        self.route(Held::Headers { has_body }, summary, features, now);
        Ok(())
    }

    pub(super) fn start_reading(&self, plan: BodyPlan, may_queue: bool, now: Instant) -> Upload {
        match plan.route.is_strict {
            true => self.start_collecting(Some(plan), now),
            false => self.start_looking(Some(plan), may_queue, now),
        }
    }

    pub(super) fn start_collecting(&self, plan: Option<BodyPlan>, now: Instant) -> Upload {
        let progress = Progress::new(0, &self.settings.budget, now);
        Upload::Collecting { plan, body: Vec::new(), progress }
    }

    /// True if the upload holds buffers that others need, and has all but stopped.
    pub(super) fn is_upload_stalled(&self, now: Instant) -> bool {
        let progress = match &self.upload {
            Upload::Collecting { progress, .. } => progress,
            Upload::Looking(lookout) => &lookout.progress,
            _ => return false,
        };
        !self.upload_claim.is_empty() && progress.is_stalled(&self.settings.budget, now)
    }

    pub(super) fn request_body(
        &mut self,
        chunk: Chunk,
        now: Instant,
    ) -> Result<Option<ParseJob>, Refusal> {
        let is_buffered = self.modes.request == RequestMode::Buffered;
        let is_last = chunk.end_of_stream || is_buffered;
        let limit = self.settings.max_body_bytes;
        self.modes.is_guess = false;
        match &mut self.upload {
            Upload::Collecting { body, progress, .. } => {
                let length = body.len() + chunk.body.len();
                if length > limit {
                    self.upload =
                        Upload::Discarding { bytes: 0, refusal: Refusal::body_too_large(limit) };
                } else if !self.upload_claim.resize(length) {
                    let refusal = Refusal::BuffersFull(self.settings.budget.limit);
                    self.upload = Upload::Discarding { bytes: 0, refusal };
                } else {
                    append(body, chunk.body, &self.headers);
                    progress.note(length, &self.settings.budget, now);
                }
            }
            Upload::Looking(_) => return Ok(self.look_at(chunk.body, is_last, now)),
            Upload::Discarding { bytes, .. } => {
                *bytes += chunk.body.len();
                if *bytes > MAX_DISCARDED_BYTES {
                    return self.end_upload(false);
                }
            }
            Upload::Forwarding { bytes } => {
                *bytes += chunk.body.len();
                match is_buffered {
                    true => self.outbox.answer_body(Side::Request, Changes::default()),
                    false => self.outbox.stream_body(Side::Request, chunk.body, is_last),
                }
            }
            // Some Envoy releases send the last chunk twice.
            Upload::Parsing { .. }
            | Upload::AwaitingIssuer(_)
            | Upload::Queued(_)
            | Upload::Done => {}
            Upload::AwaitingHeaders => return Err(skipped_headers()),
        }
        match is_last {
            true => self.end_upload(false),
            false if self.is_upload_stalled(now) => Err(Refusal::Stalled),
            false => Ok(None),
        }
    }

    pub(super) fn request_trailers(&mut self) -> Result<Option<ParseJob>, Refusal> {
        if self.modes.request == RequestMode::Buffered && self.upload.is_undecided() {
            let problem = "request_body_mode is BUFFERED, which cannot route a request that has \
                           trailers and an empty body; set it to FULL_DUPLEX_STREAMED";
            return Err(Refusal::Misconfigured(problem.into()));
        }
        if let Upload::Queued(queued) = &mut self.upload {
            queued.1.has_late_trailers = true;
            return Ok(None);
        }
        let parse_job = self.end_upload(true)?;
        if parse_job.is_none() {
            self.outbox.answer_trailers(Side::Request);
        }
        Ok(parse_job)
    }

    pub(super) fn end_upload(
        &mut self,
        ends_in_trailers: bool,
    ) -> Result<Option<ParseJob>, Refusal> {
        let end = if ends_in_trailers { BodyEnd::Trailers } else { BodyEnd::LastChunk };
        match mem::replace(&mut self.upload, Upload::Done) {
            Upload::Collecting { plan, body, .. } => {
                return Ok(Some(self.start_parsing(plan, body, end)));
            }
            looking @ Upload::Looking(_) => {
                self.upload = looking;
                return Ok(self.stop_looking(end, None));
            }
            Upload::Forwarding { bytes } => {
                self.tracker.iter().for_each(|tracker| tracker.record_request_size(bytes));
            }
            Upload::Discarding { refusal, .. } => return Err(refusal),
            Upload::AwaitingHeaders => return Err(skipped_headers()),
            Upload::Parsing { .. } | Upload::Done => {}
            waiting @ (Upload::AwaitingIssuer(_) | Upload::Queued(_)) => self.upload = waiting,
        }
        Ok(None)
    }

    pub(super) fn start_parsing(
        &mut self,
        plan: Option<BodyPlan>,
        body: Vec<u8>,
        end: BodyEnd,
    ) -> ParseJob {
        self.upload = Upload::Parsing { end };
        let sees_reply = self.modes.response != ResponseMode::None && !self.is_bare_gateway;
        ParseJob {
            router: Arc::clone(&self.router),
            plan,
            body,
            only_first: None,
            max_unpacked_bytes: self.settings.max_body_bytes,
            claim: mem::replace(&mut self.upload_claim, Claim::on(&self.settings.budget)),
            headers: Arc::clone(&self.headers),
            may_rewrite: self.may_rewrite(),
            requests_usage: self.settings.requests_usage && sees_reply,
        }
    }

    /// For a shadow, the picker in use has rewritten the model already.
    fn may_rewrite(&self) -> bool {
        !self.headers.is_from_nginx() && !self.settings.is_shadow
    }

    pub fn handle_parsed(&mut self, parsed: Result<Parsed, Refusal>, now: Instant) {
        let Upload::Parsing { end } = mem::replace(&mut self.upload, Upload::Done) else {
            return;
        };
        match parsed {
            parsed if self.settings.is_shadow => self.preview(parsed.ok(), now),
            Ok(Parsed { body, summary, features, claim }) => {
                self.upload_claim = claim;
                self.route(Held::Body { body, end }, summary, features, now);
            }
            Err(refusal) => self.refuse(&refusal, &RequestSummary::default(), now),
        }
    }

    /// NGINX would pass on a header that we remove, so a request with a dangerous one is refused.
    fn check_nginx_request(&self) -> Result<(), Refusal> {
        static LOGGED: Once = Once::new();
        LOGGED.call_once(|| {
            info!(
                "NGINX Gateway Fabric takes only a destination from usher, so model rewrites, \
                 fallback lists and disaggregation have no effect"
            );
        });
        let forbidden = self.headers.sidecar_headers().next();
        forbidden.map_or(Ok(()), |name| Err(Refusal::ForbiddenHeader(name)))
    }

    fn warn_of_lost_rewrite(&self, now: Instant) {
        static LOST_REWRITE: Throttle = Throttle::new();
        if self.headers.model_rewrite().is_some() && LOST_REWRITE.allows(now) {
            warn!("a model rewrite has no effect, because request_body_mode is NONE");
        }
    }
}

/// Grows the body by doubling, but not past its declared length, so that it ends with none to spare.
pub(super) fn append(body: &mut Vec<u8>, chunk: Bytes, headers: &Headers) {
    if body.is_empty() {
        return *body = chunk.into();
    }
    let length = body.len() + chunk.len();
    if length > body.capacity() {
        let declared = headers.content_length();
        let most = declared.filter(|&declared| declared >= length).unwrap_or(usize::MAX);
        body.reserve_exact(most.min(2 * length) - body.len());
    }
    body.extend_from_slice(&chunk);
}

fn skipped_headers() -> Refusal {
    Refusal::Misconfigured("request_header_mode is SKIP; set it to SEND".into())
}
