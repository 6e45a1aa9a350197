//! The same exchange under `--shadow`, where it answers nothing and refuses nothing.

use std::{mem, net::SocketAddr, sync::Arc, time::Instant};

use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request;
use tracing::error;

use super::{Exchange, Upload, upload::append};
use crate::extproc::{
    codec::{Inbound, headers_of},
    metadata,
};
use crate::router::{
    BodyPlan, Claim, ParseJob, Parsed, RequestSummary, ShadowPick, unread_features,
};
use crate::support::log::Throttle;

const NOT_OBSERVING: &str =
    "usher runs with --shadow, so its ext_proc filter needs observability_mode";

impl Exchange {
    pub(super) fn watch(&mut self, message: Inbound, now: Instant) -> Option<ParseJob> {
        static MISCONFIGURED: Throttle = Throttle::new();
        let message = match message {
            Inbound::Other(message) if message.observability_mode => *message,
            _ => {
                MISCONFIGURED.allows(now).then(|| error!("{NOT_OBSERVING}"));
                (self.is_refused, self.stream_error) = (true, Some(NOT_OBSERVING));
                return None;
            }
        };
        let metadata = message.metadata_context.as_ref();
        let served = metadata::served(metadata).ok().or(metadata::upstream_address(&message));
        let served = served.and_then(|address| address.parse().ok());
        let mut has_ended = false;
        match message.request? {
            Request::RequestHeaders(headers) if matches!(self.upload, Upload::AwaitingHeaders) => {
                self.subset =
                    metadata.and_then(metadata::subset).filter(|_| self.settings.honours_subset);
                let has_body = !headers.end_of_stream;
                self.headers = Arc::new(headers_of(headers));
                let is_inference = has_body && !self.headers.is_upgrade();
                self.upload = match BodyPlan::new(self.router.policy().parsers, &self.headers) {
                    _ if !is_inference => Upload::Done,
                    Some(plan) => self.start_reading(plan, false, now),
                    None => self.start_collecting(None, now),
                };
            }
            Request::RequestHeaders(_) => {}
            Request::RequestBody(chunk) if matches!(self.upload, Upload::Looking(_)) => {
                return self.look_at(chunk.body.into(), chunk.end_of_stream, now);
            }
            Request::RequestBody(chunk) => {
                // A request whose body is past a limit is compared by load alone.
                if let Upload::Collecting { plan: Some(_), body, progress } = &mut self.upload {
                    let length = body.len() + chunk.body.len();
                    match length <= self.settings.max_body_bytes && self.upload_claim.resize(length)
                    {
                        true => {
                            append(body, chunk.body.into(), &self.headers);
                            progress.note(length, &self.settings.budget, now);
                        }
                        false => self.stop_reading(now),
                    }
                }
                if !chunk.end_of_stream && self.is_upload_stalled(now) {
                    self.stop_reading(now);
                }
                return chunk.end_of_stream.then(|| self.end_upload(false).ok()?)?;
            }
            Request::RequestTrailers(_) => return self.end_upload(true).ok()?,
            Request::ResponseHeaders(headers) => {
                if mem::replace(&mut self.upload, Upload::Done).holds_body() {
                    self.preview(None, now);
                }
                self.follow(served, now);
                self.shadow_pick.iter().for_each(|pick| pick.warn_if_unassigned(now));
                has_ended = headers.end_of_stream;
                if let Some(tracker) = &mut self.tracker {
                    tracker.handle_headers(&headers_of(headers), None, now);
                }
            }
            Request::ResponseBody(chunk) => {
                has_ended = chunk.end_of_stream;
                if let Some(tracker) = &mut self.tracker {
                    tracker.handle_chunk(&chunk.body, has_ended, now);
                }
            }
            Request::ResponseTrailers(_) => has_ended = true,
        }
        // Envoy closes the stream only some seconds after the reply.
        if has_ended {
            self.end_reply(now);
            self.shadow_pick = None;
        }
        None
    }

    /// Drops the body so far. The request is still followed.
    pub(super) fn stop_reading(&mut self, now: Instant) {
        self.upload = self.start_collecting(None, now);
        self.upload_claim.shrink_to(0);
    }

    pub fn take_stream_error(&mut self) -> Option<&'static str> {
        self.stream_error.take()
    }

    pub(super) fn preview(&mut self, parsed: Option<Parsed>, now: Instant) {
        let (summary, features) = match parsed {
            Some(Parsed { summary, features, .. }) if summary.is_understood => (summary, features),
            _ => (RequestSummary::default(), unread_features(&self.router, true)),
        };
        let request = self.route_request(&summary, features);
        let pick =
            ShadowPick::new(Arc::clone(&self.router), request, summary, self.arrived_at, now);
        self.shadow_pick = Some(Box::new(pick));
        // The picker in use names its choice at once, and the gateway only with the reply.
        self.follow(self.headers.destination(), now);
    }

    fn follow(&mut self, destination: Option<SocketAddr>, now: Instant) {
        if let Some((pick, destination)) = self.shadow_pick.as_mut().zip(destination) {
            pick.follow(destination, &mut self.tracker, Claim::on(&self.settings.budget), now);
        }
    }
}
