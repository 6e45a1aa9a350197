//! The response direction: each message is passed on at once and shown to the `ResponseTracker`.
//!
//! Envoy's local replies come this way too, so there may be no tracker.

use std::{
    sync::{
        Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use envoy_types::pb::envoy::service::ext_proc::v3::HttpHeaders;
use tracing::{error, warn};

use super::{Exchange, Upload};
use crate::extproc::{
    ResponseMode,
    codec::{Chunk, Side, headers_of},
    metadata,
    outbox::Changes,
};
use crate::router::{
    ResponseTracker,
    headers::{Headers, QUEUE_DURATION},
};
use crate::support::log::Throttle;

impl Exchange {
    pub(super) fn response_headers(
        &mut self,
        message: HttpHeaders,
        served: Result<&str, &str>,
        now: Instant,
    ) {
        let is_whole_reply = message.end_of_stream;
        self.reply_work.get_or_insert_default();
        let headers = headers_of(message);
        if matches!(self.upload, Upload::AwaitingHeaders) {
            note_unseen_request(&headers, now);
        }
        if self.upload.is_undecided() || matches!(self.upload, Upload::Queued(_)) {
            self.give_up_routing(headers.status(), now);
        }
        let mut changes = Changes::default();
        changes.set("x-went-into-resp-headers", true);
        if let Some(tracker) = &mut self.tracker {
            if let Ok(served) = served {
                tracker.handle_served(served, now);
            }
            tracker.handle_headers(&headers, served.ok(), now);
            if let Some(wait) = tracker.queue_duration() {
                changes.set(QUEUE_DURATION, wait.as_millis());
            }
            let assignment = tracker.assignment();
            for observer in assignment.features.policy.observers() {
                observer
                    .reply_headers(assignment, served, &mut |name, value| changes.set(name, value));
            }
            if tracker.reports_usage() && self.modes.response == ResponseMode::None {
                note_unseen_usage(now);
            }
            if tracker.edits_reply() && self.modes.response.has_chunks() && !is_whole_reply {
                changes.remove("content-length");
            }
        }
        self.outbox.answer_headers(Side::Response, changes);
        if is_whole_reply {
            self.tracker.take().into_iter().for_each(ResponseTracker::end_on_headers);
            self.has_reply_ended = true;
        }
    }

    pub(super) fn response_body(&mut self, chunk: Chunk, now: Instant) {
        if self.has_reply_ended {
            return;
        }
        if self.reply_work.is_none() {
            self.reply_work = Some(Default::default());
            note_skipped_reply_headers(now);
        }
        let mode = self.modes.response;
        let is_last = chunk.end_of_stream || mode == ResponseMode::Buffered;
        let tracker = self.tracker.as_mut();
        let replacement =
            tracker.and_then(|tracker| tracker.handle_chunk(&chunk.body, is_last, now));
        if mode == ResponseMode::FullDuplexStreamed {
            let body = replacement.map_or(chunk.body, Into::into);
            self.outbox.stream_body(Side::Response, body, is_last);
        } else {
            let mut changes = Changes::default();
            if let (ResponseMode::Buffered, Some(body)) = (mode, &replacement) {
                changes.set("content-length", body.len());
            }
            changes.body = replacement;
            self.outbox.answer_body(Side::Response, changes);
        }
        self.report_usage(is_last, now);
        if is_last {
            self.end_reply(now);
        }
    }

    pub(super) fn response_trailers(&mut self, now: Instant) {
        if self.modes.response != ResponseMode::None {
            let held =
                self.tracker.as_mut().and_then(|tracker| tracker.handle_chunk(&[], true, now));
            // `STREAMED` has no way to send more, but all it can lose is an unfinished event,
            // which clients discard.
            if let (Some(held), ResponseMode::FullDuplexStreamed) = (held, self.modes.response) {
                self.outbox.stream_body(Side::Response, held.into(), false);
            }
        }
        self.outbox.answer_trailers(Side::Response);
        self.report_usage(true, now);
        self.end_reply(now);
    }

    fn report_usage(&mut self, is_last: bool, now: Instant) {
        if let Some(tracker) = self.tracker.as_mut().filter(|tracker| tracker.reports_usage()) {
            let reported = tracker.report_usage(is_last, now);
            if !reported.is_empty() {
                self.outbox.attach(metadata::reported(reported));
            }
        }
    }

    pub(super) fn end_reply(&mut self, now: Instant) {
        self.has_reply_ended = true;
        if let Some(tracker) = self.tracker.take() {
            tracker.complete(now);
        }
    }
}

/// Warns after several early closes in a row. One alone may be a short reply or a disconnect.
pub(super) fn note_close(is_early: bool) {
    const WARN_AFTER: u64 = 3;
    static CONSECUTIVE: AtomicU64 = AtomicU64::new(0);
    static LOGGED: Once = Once::new();
    if !is_early {
        CONSECUTIVE.store(0, Relaxed);
    } else if CONSECUTIVE.fetch_add(1, Relaxed) + 1 >= WARN_AFTER {
        LOGGED.call_once(|| {
            warn!(
                "the gateway ends its streams before the replies end, so usher leans on scraped \
                 load; set response_header_mode and response_trailer_mode to SEND for exact counts"
            );
        });
    }
}

/// Logs a 503 for a request that usher never saw, which Envoy sends when it has no destination.
fn note_unseen_request(reply: &Headers, now: Instant) {
    static UNSEEN: Throttle = Throttle::new();
    if reply.status() == Some(503) && UNSEEN.allows(now) {
        error!("a request failed before usher saw it; check that request_header_mode is SEND");
    }
}

fn note_skipped_reply_headers(now: Instant) {
    static SKIPPED: Throttle = Throttle::new();
    if SKIPPED.allows(now) {
        error!(
            "response_header_mode is SKIP, so failed replies count as successes; set it to SEND"
        );
    }
}

fn note_unseen_usage(now: Instant) {
    static UNSEEN: Throttle = Throttle::new();
    if UNSEEN.allows(now) {
        warn!(
            "request-attribute-reporter has no effect: response_body_mode is NONE, which hides the usage"
        );
    }
}
