//! Why a request is not routed, and what its client is told.

use bytesize::ByteSize;
use http::StatusCode;
use serde_json::json;

use super::Rejection;
use crate::core::{flow_control::Dropped, scheduler::Unassigned};
use crate::telemetry::ErrorCode;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the request body is not valid JSON: {0}")]
    BadJson(String),
    #[error("the body is larger than {} ({})", ByteSize(*.0 as u64), .1)]
    TooLarge(usize, &'static str),
    #[error("open requests fill the picker's buffers of {} (--max-buffered-bytes)", ByteSize(*.0 as u64))]
    BuffersFull(usize),
    #[error("the model's name is longer than {0} bytes, so it cannot be rewritten")]
    ModelTooLong(usize),
    #[error("the upload stalled while the picker's buffers were short (--max-buffered-bytes)")]
    Stalled,
    #[error("the model server stopped sending tokens (--stalled-reply-timeout)")]
    ReplyStalled,
    #[error("no parser in the picker's config takes this path; passthrough-parser would")]
    NoParser,
    #[error("a client may not send {0}, which names a host for the model server's sidecar to call")]
    ForbiddenHeader(&'static str),
    #[error("the model `{name}` does not exist; the models are {known}")]
    UnknownModel { name: String, known: String },
    #[error("no model server's list of models has been read yet")]
    NoModelList,
    #[error("{}", explain(*.0).message)]
    Rejected(Rejection),
    #[error("the gateway's ext_proc filter cannot work with the endpoint picker: {0}")]
    Misconfigured(String),
    #[error("the endpoint picker failed on this request; its log says why")]
    Bug,
}

/// An HTTP status, and the error code under which metrics count it.
type Class = (StatusCode, ErrorCode);

const BAD: Class = (StatusCode::BAD_REQUEST, ErrorCode::BadRequest);
const NOT_FOUND: Class = (StatusCode::NOT_FOUND, ErrorCode::BadRequest);
const TOO_LARGE: Class = (StatusCode::PAYLOAD_TOO_LARGE, ErrorCode::BadRequest);
const TIMED_OUT: Class = (StatusCode::REQUEST_TIMEOUT, ErrorCode::BadRequest);
const BUSY: Class = (StatusCode::TOO_MANY_REQUESTS, ErrorCode::ResourceExhausted);
const UNMET: Class = (StatusCode::PRECONDITION_FAILED, ErrorCode::PreconditionFailed);
const UNAVAILABLE: Class = (StatusCode::SERVICE_UNAVAILABLE, ErrorCode::ServiceUnavailable);
const NO_REPLY: Class = (StatusCode::GATEWAY_TIMEOUT, ErrorCode::ModelServerError);
const INTERNAL: Class = (StatusCode::INTERNAL_SERVER_ERROR, ErrorCode::Internal);

struct Explanation {
    class: Class,
    code: &'static str,
    dropped_reason: Option<&'static str>,
    message: &'static str,
}

#[rustfmt::skip]
fn explain(rejection: Rejection) -> Explanation {
    use {Dropped::*, Unassigned::*};
    let (none, saturated) = (Some("rejected-no-endpoints"), Some("rejected-saturated"));
    let (class, code, dropped_reason, message) = match rejection {
        Rejection::Unassigned(EmptyPool) => (UNAVAILABLE, "no_endpoints", none,
            "no model server is available: the pool has no endpoints"),
        Rejection::Unassigned(EmptySubset) => (UNAVAILABLE, "no_endpoints", none,
            "no model server is available: the gateway's subset hint matches no endpoint"),
        Rejection::Unassigned(ScreenedOut) => (UNAVAILABLE, "no_endpoints", none,
            "no model server is available: no complete revision matches the request, or its pin names no endpoint"),
        Rejection::Unassigned(Halted) => (UNAVAILABLE, "no_endpoints", none,
            "no model server is available: the engines are asleep"),
        Rejection::Unassigned(ModelDown) => (UNAVAILABLE, "no_endpoints", none,
            "no model server is available: those that serve this model are down"),
        Rejection::Unassigned(UnknownModel) => (NOT_FOUND, "model_not_found", None,
            "no model server lists this model"),
        Rejection::Unassigned(MustWait(_)) => (BUSY, "saturated", saturated,
            "the model servers are saturated"),
        Rejection::Unassigned(Shed) => (BUSY, "saturated", None,
            "the model servers are saturated, and this request's priority is below 0"),
        Rejection::Unassigned(FilteredOut) => (BUSY, "saturated", saturated,
            "no model server is available: the picker's filters left none"),
        Rejection::Unassigned(UnknownProfile) => (BAD, "unknown_profile", None,
            "the request does not name one of the picker's scheduling profiles"),
        Rejection::Unassigned(NotCached) => (UNMET, "not_cached", None,
            "the chosen model server holds none of the prompt"),
        Rejection::Dropped(Full { has_endpoints: true }) => (BUSY, "queue_full", saturated,
            "the model servers are saturated, and the queue is full"),
        Rejection::Dropped(Full { has_endpoints: false }) => (UNAVAILABLE, "queue_full", none,
            "no model server is available, and the queue is full"),
        Rejection::Dropped(Expired { has_endpoints: true }) => (BUSY, "queue_timeout",
            Some("rejected-ttl-expired"), "the request timed out in the queue"),
        Rejection::Dropped(Expired { has_endpoints: false }) => (UNAVAILABLE, "queue_timeout", none,
            "the request timed out in the queue, and no model server is available"),
        Rejection::Dropped(ShuttingDown) => (UNAVAILABLE, "shutting_down", Some("rejected-shutting-down"),
            "the endpoint picker is shutting down"),
    };
    Explanation { class, code, dropped_reason, message }
}

impl Refusal {
    pub fn body_too_large(limit: usize) -> Self {
        Self::TooLarge(limit, "--max-request-body")
    }

    fn classify(&self) -> (Class, &'static str) {
        match self {
            Self::BadJson(_) => (BAD, "invalid_json"),
            Self::TooLarge(..) => (TOO_LARGE, "request_too_large"),
            Self::BuffersFull(_) => (BUSY, "buffers_full"),
            Self::ModelTooLong(_) => (BAD, "model_too_long"),
            Self::Stalled => (TIMED_OUT, "upload_stalled"),
            Self::ReplyStalled => (NO_REPLY, "reply_stalled"),
            Self::NoParser => (BAD, "unsupported_path"),
            Self::ForbiddenHeader(_) => (BAD, "forbidden_header"),
            Self::UnknownModel { .. } => (NOT_FOUND, "model_not_found"),
            Self::NoModelList => (UNAVAILABLE, "no_endpoints"),
            Self::Rejected(rejection) => {
                let Explanation { class, code, .. } = explain(*rejection);
                (class, code)
            }
            Self::Misconfigured(_) => (INTERNAL, "gateway_misconfigured"),
            Self::Bug => (INTERNAL, "internal_error"),
        }
    }

    pub fn status(&self) -> StatusCode {
        let ((status, _), _) = self.classify();
        status
    }

    pub fn error_code(&self) -> ErrorCode {
        let ((_, error), _) = self.classify();
        error
    }

    /// A short name, for the client's code and for Envoy's access log.
    pub fn code(&self) -> &'static str {
        self.classify().1
    }

    pub fn dropped_reason(&self) -> Option<&'static str> {
        if let Self::Rejected(rejection) = self { explain(*rejection).dropped_reason } else { None }
    }

    /// The error body, in OpenAI's format, which client libraries turn into a readable exception.
    pub fn body(&self) -> String {
        let kind = match self.status().as_u16() {
            429 => "rate_limit_error",
            ..500 => "invalid_request_error",
            _ => "server_error",
        };
        let message = self.to_string();
        let param = matches!(self, Self::UnknownModel { .. }).then_some("model");
        json!({"error": {"message": message, "type": kind, "param": param, "code": self.code()}})
            .to_string()
    }
}
