//! The request's direction: collect it, route it, and send it back.

use std::{mem, sync::Arc, time::Instant};

use envoy_types::pb::envoy::service::ext_proc::v3::{HttpBody, HttpHeaders};
use tracing::{debug, warn};

use super::Exchange;
use crate::{
    extproc::{
        Refusal, RequestMode,
        budget::Claim,
        codec::Side,
        flight::Flight,
        headers::{DESTINATION, REQUEST_ID},
        inspection::{Inspected, Inspection, Summary},
        metadata,
        outbox::Changes,
    },
    payload::Api,
    schedule::{Demand, Flow, Order},
    telemetry::log::Throttle,
};

/// An upload that is too large is read to its end first, because some clients cannot see a reply
/// while they write. This much more of it is enough.
const MAX_DISCARDED_BYTES: usize = 256 << 20;

#[derive(Debug)]
pub(super) enum Upload {
    AwaitingHeaders,
    Collecting {
        api: Api,
        body: Vec<u8>,
    },
    Discarding {
        bytes: usize,
        refusal: Refusal,
    },
    Inspecting {
        ends_in_trailers: bool,
    },
    /// Routed by its headers; the body passes unread.
    Forwarding {
        bytes: usize,
    },
    Done,
}

impl Upload {
    pub fn holds_body(&self) -> bool {
        matches!(self, Self::Collecting { .. } | Self::Inspecting { .. })
    }

    pub fn is_undecided(&self) -> bool {
        matches!(self, Self::AwaitingHeaders | Self::Collecting { .. })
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
        self.headers = message.into();
        let is_upgrade = has_body && self.headers.is_upgrade();
        if is_upgrade {
            self.modes.check_upgrade()?;
        }
        let (policy, is_inference) = (self.picker.policy(), has_body && !is_upgrade);
        if is_inference && !policy.parsers.accepts(&self.headers.path()) {
            return Err(Refusal::NoParser);
        }
        // A compressed body is the engine's to read.
        let is_readable = is_inference && !self.headers.is_compressed();
        match policy.parsers.api_of(&self.headers.path()).filter(|_| is_readable) {
            Some(_) if self.modes.request == RequestMode::None => self.warn_of_lost_rewrite(now),
            Some(api) => {
                if self.modes.request == RequestMode::Buffered {
                    // The body comes only after this answer. Should none come, the client's own
                    // destination must not stand.
                    let mut changes = Changes::default();
                    changes.remove(DESTINATION);
                    self.outbox.answer_headers(Side::Request, changes);
                }
                self.upload = Upload::Collecting { api, body: Vec::new() };
                return Ok(());
            }
            None => {}
        }

        // With the body unread, no request can be told to be a retry.
        let fingerprint = is_inference.then(|| fastrand::u64(..));
        let demand = Demand { fingerprint, ..Demand::unread(policy, is_inference) };
        if let Some(changes) = self.route(Summary::default(), demand, now) {
            self.outbox.answer_headers(Side::Request, changes);
            self.upload = if has_body { Upload::Forwarding { bytes: 0 } } else { Upload::Done };
        }
        Ok(())
    }

    pub(super) fn request_body(&mut self, chunk: HttpBody) -> Result<Option<Inspection>, Refusal> {
        let is_buffered = self.modes.request == RequestMode::Buffered;
        let is_last = chunk.end_of_stream || is_buffered;
        let limit = self.settings.max_body_bytes;
        self.modes.is_guess = false;
        match &mut self.upload {
            Upload::Collecting { body, .. } => {
                let length = body.len() + chunk.body.len();
                if length > limit {
                    self.upload =
                        Upload::Discarding { bytes: 0, refusal: Refusal::body_too_large(limit) };
                } else if !self.upload_claim.resize(length) {
                    let refusal = Refusal::BuffersFull(self.settings.budget.limit);
                    self.upload = Upload::Discarding { bytes: 0, refusal };
                } else if body.is_empty() {
                    *body = chunk.body;
                } else {
                    body.extend_from_slice(&chunk.body);
                }
            }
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
                    false => self.outbox.stream_body(Side::Request, chunk.body.into(), is_last),
                }
            }
            // Some Envoy releases send the last chunk twice.
            Upload::Inspecting { .. } | Upload::Done => {}
            Upload::AwaitingHeaders => return Err(skipped_headers()),
        }
        if is_last { self.end_upload(false) } else { Ok(None) }
    }

    pub(super) fn request_trailers(&mut self) -> Result<Option<Inspection>, Refusal> {
        if self.modes.request == RequestMode::Buffered && self.upload.is_undecided() {
            let problem = "request_body_mode is BUFFERED, which cannot route a request that has \
                           trailers and an empty body; set it to FULL_DUPLEX_STREAMED";
            return Err(Refusal::Misconfigured(problem.into()));
        }
        let inspection = self.end_upload(true)?;
        if inspection.is_none() {
            self.outbox.answer_trailers(Side::Request);
        }
        Ok(inspection)
    }

    fn end_upload(&mut self, ends_in_trailers: bool) -> Result<Option<Inspection>, Refusal> {
        match mem::replace(&mut self.upload, Upload::Done) {
            Upload::Collecting { api, body } => {
                self.upload = Upload::Inspecting { ends_in_trailers };
                let (rewrite, hints) = (self.headers.model_rewrite(), self.headers.video_hints());
                return Ok(Some(Inspection {
                    picker: Arc::clone(&self.picker),
                    api,
                    body,
                    rewrite,
                    hints,
                }));
            }
            Upload::Forwarding { bytes } => {
                self.flight.iter().for_each(|flight| flight.record_request_size(bytes));
            }
            Upload::Discarding { refusal, .. } => return Err(refusal),
            Upload::AwaitingHeaders => return Err(skipped_headers()),
            Upload::Inspecting { .. } | Upload::Done => {}
        }
        Ok(None)
    }

    pub fn handle_inspected(&mut self, inspected: Result<Inspected, Refusal>, now: Instant) {
        let Upload::Inspecting { ends_in_trailers } = mem::replace(&mut self.upload, Upload::Done)
        else {
            return;
        };
        let Inspected { body, summary, demand } = match inspected {
            Ok(inspected) => inspected,
            Err(refusal) => return self.refuse(&refusal, &Summary::default(), now),
        };
        let is_rewritten = summary.is_rewritten();
        let Some(mut changes) = self.route(summary, demand, now) else { return };
        self.flight.iter().for_each(|flight| flight.record_request_size(body.len()));
        if is_rewritten {
            // The name could not be restored in a compressed reply.
            changes.remove("accept-encoding");
        }
        if self.modes.request == RequestMode::Buffered {
            if is_rewritten {
                changes.set("content-length", body.len());
                changes.body = Some(body);
            }
            return self.outbox.answer_body(Side::Request, changes);
        }
        if !ends_in_trailers && !body.is_empty() {
            changes.set("content-length", body.len());
        } else if is_rewritten {
            changes.remove("content-length");
        }
        self.outbox.answer_headers(Side::Request, changes);
        self.outbox.stream_body(Side::Request, body.into(), !ends_in_trailers);
        if ends_in_trailers {
            self.outbox.answer_trailers(Side::Request);
        }
    }

    /// Picks the endpoint and returns the changes that send the request there, or else refuses.
    fn route(&mut self, summary: Summary, demand: Demand, now: Instant) -> Option<Changes> {
        let series = self.series(&summary);
        let (subset, is_inference) = (self.subset.take(), demand.has_body);
        let priority = if is_inference { self.priority() } else { 0 };
        let flow = Flow { fairness_id: Arc::clone(&series.labels.fairness_id), priority };
        let order = Order { demand, flow, headers: &self.headers, subset: subset.as_ref() };
        let in_flight = match self.picker.dispatch(order, &series.labels.target_model, now) {
            Ok(in_flight) => in_flight,
            Err(unplaced) => {
                self.refuse(&Refusal::Unplaced(unplaced), &summary, now);
                return None;
            }
        };

        let headers = mem::take(&mut self.headers);
        let fallbacks = in_flight.placement().fallbacks.iter();
        let destination =
            fallbacks.fold(in_flight.address().to_string(), |list, next| format!("{list},{next}"));
        let mut changes = Changes::default();
        changes.set(DESTINATION, &destination);
        headers.control_headers().into_iter().for_each(|name| changes.remove(name));
        let request_id = headers.get(REQUEST_ID).unwrap_or_else(|| {
            let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid();
            changes.set(REQUEST_ID, id);
            id.to_string().into()
        });
        debug!(?request_id, model = ?series.labels.model, endpoint = destination, "request routed");
        changes.routing = Some(metadata::destination(destination));

        self.picker.metrics.requests.request_processing.observe_time(now - self.arrived_at);
        let (series, claim) = (is_inference.then_some(series), Claim::on(&self.settings.budget));
        self.flight = Some(Flight::new(in_flight, series, summary, claim, self.arrived_at));
        Some(changes)
    }

    fn warn_of_lost_rewrite(&self, now: Instant) {
        static LOST_REWRITE: Throttle = Throttle::new();
        if self.headers.model_rewrite().is_some() && LOST_REWRITE.allows(now) {
            warn!("a model rewrite has no effect, because request_body_mode is NONE");
        }
    }
}

fn skipped_headers() -> Refusal {
    Refusal::Misconfigured("request_header_mode is SKIP; set it to SEND".into())
}
