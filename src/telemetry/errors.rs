//! Failed requests by whose fault they were, in series that exist from the start.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{ErrorCode, Page, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    ServerError,
    ErrorInReply,
    EngineRefusal,
    Stalled,
    EmptyReply,
    CutReply,
    BadRequest,
    Left,
    Saturated,
    Unavailable,
    Internal,
}

/// The `source` and `kind` labels, in the order of the variants.
const LABELS: [(&str, &str); 11] = [
    ("engine", "server_error"),
    ("engine", "error_in_reply"),
    ("engine", "refused"),
    ("engine", "stalled"),
    ("engine", "empty_reply"),
    ("engine", "cut_reply"),
    ("client", "bad_request"),
    ("client", "left"),
    ("picker", "saturated"),
    ("picker", "unavailable"),
    ("picker", "internal"),
];

impl ErrorKind {
    /// The `source` and `kind` labels, in the order of [`ErrorCounts::counts`].
    pub const LABELS: [(&str, &str); LABELS.len()] = LABELS;

    pub fn name(self) -> &'static str {
        LABELS[self as usize].1
    }
}

impl From<ErrorCode> for ErrorKind {
    fn from(code: ErrorCode) -> Self {
        match code {
            ErrorCode::BadRequest | ErrorCode::PreconditionFailed => Self::BadRequest,
            ErrorCode::ResourceExhausted => Self::Saturated,
            ErrorCode::ServiceUnavailable => Self::Unavailable,
            ErrorCode::Internal => Self::Internal,
            ErrorCode::ModelServerError => Self::ServerError,
        }
    }
}

#[derive(Debug, Default)]
pub struct ErrorCounts([AtomicU64; LABELS.len()]);

impl ErrorCounts {
    pub fn count(&self, kind: ErrorKind) {
        self.0[kind as usize].fetch_add(1, Relaxed);
    }

    pub fn counts(&self) -> [u64; LABELS.len()] {
        self.0.each_ref().map(|count| count.load(Relaxed))
    }

    pub fn write(&self, page: &mut Page) {
        let family = page.family("usher_request_errors_total", "Requests that got no whole reply.");
        for ((source, kind), count) in LABELS.into_iter().zip(&self.0) {
            family.add(&[("source", source), ("kind", kind)], Value::from(count));
        }
    }
}
