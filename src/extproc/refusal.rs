//! Why a request is not routed, and what its client is told.

use bytesize::ByteSize;
use http::StatusCode;
use serde_json::json;

use crate::{schedule::Unplaced, telemetry::ErrorCode};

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
    #[error("no parser in the picker's config takes this path; passthrough-parser would")]
    NoParser,
    #[error("{}", reason_for(*.0))]
    Unplaced(Unplaced),
    #[error("the gateway's ext_proc filter cannot work with the endpoint picker: {0}")]
    Misconfigured(String),
    #[error("the endpoint picker failed on this request; its log says why")]
    Bug,
}

fn reason_for(unplaced: Unplaced) -> &'static str {
    match unplaced {
        Unplaced::EmptyPool => "no model server is available: the pool has no endpoints",
        Unplaced::EmptySubset => {
            "no model server is available: the gateway's subset hint matches no endpoint"
        }
        Unplaced::Shed => "the model servers are saturated, and this request's priority is below 0",
        Unplaced::FilteredOut => "no model server is available: the picker's filters left none",
    }
}

impl Refusal {
    pub fn body_too_large(limit: usize) -> Self {
        Self::TooLarge(limit, "--max-request-body")
    }

    fn classify(&self) -> (StatusCode, ErrorCode, &'static str) {
        use ErrorCode::*;
        match self {
            Self::BadJson(_) => (StatusCode::BAD_REQUEST, BadRequest, "invalid_json"),
            Self::TooLarge(..) => (StatusCode::PAYLOAD_TOO_LARGE, BadRequest, "request_too_large"),
            Self::BuffersFull(_) => {
                (StatusCode::TOO_MANY_REQUESTS, ResourceExhausted, "buffers_full")
            }
            Self::ModelTooLong(_) => (StatusCode::BAD_REQUEST, BadRequest, "model_too_long"),
            Self::Stalled => (StatusCode::REQUEST_TIMEOUT, BadRequest, "upload_stalled"),
            Self::NoParser => (StatusCode::BAD_REQUEST, BadRequest, "unsupported_path"),
            Self::Unplaced(Unplaced::Shed | Unplaced::FilteredOut) => {
                (StatusCode::TOO_MANY_REQUESTS, ResourceExhausted, "saturated")
            }
            Self::Unplaced(Unplaced::EmptyPool | Unplaced::EmptySubset) => {
                (StatusCode::SERVICE_UNAVAILABLE, ServiceUnavailable, "no_endpoints")
            }
            Self::Misconfigured(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, Internal, "gateway_misconfigured")
            }
            Self::Bug => (StatusCode::INTERNAL_SERVER_ERROR, Internal, "internal_error"),
        }
    }

    pub fn status(&self) -> StatusCode {
        self.classify().0
    }

    pub fn error_code(&self) -> ErrorCode {
        self.classify().1
    }

    /// A short name, for the client's code and for Envoy's access log.
    pub fn code(&self) -> &'static str {
        self.classify().2
    }

    pub fn dropped_reason(&self) -> Option<&'static str> {
        match self {
            Self::Unplaced(Unplaced::EmptyPool | Unplaced::EmptySubset) => {
                Some("rejected-no-endpoints")
            }
            Self::Unplaced(Unplaced::FilteredOut) => Some("rejected-saturated"),
            _ => None,
        }
    }

    /// In OpenAI's form, which the client libraries turn into a readable exception.
    pub fn body(&self) -> String {
        let kind = match self.status().as_u16() {
            429 => "rate_limit_error",
            ..500 => "invalid_request_error",
            _ => "server_error",
        };
        let message = self.to_string();
        json!({"error": {"message": message, "type": kind, "param": null, "code": self.code()}})
            .to_string()
    }
}
