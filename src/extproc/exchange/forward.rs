//! Sends a routed request's body back to the gateway, with the headers that its edits call for.

use super::{Exchange, Upload};
use crate::extproc::{RequestMode, codec::Side, outbox::Changes};
use crate::router::{
    Edits,
    headers::{COMPRESSION, Headers},
};

/// What follows the part of a body that usher holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BodyEnd {
    LastChunk,
    Trailers,
    /// More of the body, which will pass unread.
    Open,
}

pub(super) fn change_headers(changes: &mut Changes, edits: &Edits) {
    if edits.affect_reply {
        // A compressed reply could not be edited.
        changes.remove("accept-encoding");
    }
    if edits.is_decompressed {
        COMPRESSION.into_iter().for_each(|name| changes.remove(name));
    }
    if let Some(path) = &edits.path {
        changes.set(":path", path);
    }
}

impl Exchange {
    /// `growth` is the number of bytes that edits have added, if there were any.
    pub(super) fn send_body(
        &mut self,
        mut changes: Changes,
        headers: &Headers,
        body: Vec<u8>,
        end: BodyEnd,
        growth: Option<isize>,
    ) {
        match end {
            BodyEnd::Open => self.upload = Upload::Forwarding { bytes: body.len() },
            _ => self.tracker.iter().for_each(|tracker| tracker.record_request_size(body.len())),
        }
        if self.modes.request == RequestMode::Buffered {
            if growth.is_some() {
                changes.set("content-length", body.len());
                changes.body = Some(body);
            }
            return self.outbox.answer_body(Side::Request, changes);
        }
        let length = match end {
            BodyEnd::LastChunk => Some(body.len()).filter(|&length| length > 0),
            BodyEnd::Trailers => None,
            BodyEnd::Open => growth.and_then(|by| headers.content_length()?.checked_add_signed(by)),
        };
        match length {
            Some(length) => changes.set("content-length", length),
            None if growth.is_some() => changes.remove("content-length"),
            None => {}
        }
        self.outbox.answer_headers(Side::Request, changes);
        self.outbox.stream_body(Side::Request, body.into(), end == BodyEnd::LastChunk);
        if end == BodyEnd::Trailers {
            self.outbox.answer_trailers(Side::Request);
        }
    }
}
