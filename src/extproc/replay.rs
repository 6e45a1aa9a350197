//! Runs raw messages through one exchange, for the fuzzer.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use envoy_types::pb::envoy::service::ext_proc::v3::ProcessingResponse;
use prost::Message as _;

use super::{Budget, Exchange, Inbound, Settings};
use crate::router::Router;

/// Runs one stream, and returns the bytes of the buffer budget still in use after it closes.
pub fn replay<'a>(
    router: &Arc<Router>,
    messages: impl Iterator<Item = &'a [u8]>,
    now: Instant,
) -> usize {
    let settings = Arc::new(Settings::with_limit(64 << 20));
    let mut exchange = Exchange::new(Arc::clone(router), Arc::clone(&settings), now);
    for message in messages.filter_map(|bytes| Inbound::decode(Bytes::copy_from_slice(bytes)).ok())
    {
        if let Some(parse_job) = exchange.handle(message, now) {
            exchange.handle_parsed(parse_job.run(), now);
        }
        while let Some(reply) = exchange.poll_message() {
            let mut bytes = Vec::new();
            reply.encode(&mut bytes);
            let decoded = ProcessingResponse::decode(&*bytes);
            assert!(decoded.is_ok_and(|reply| reply.response.is_some()));
        }
    }
    exchange.handle_close(now);
    drop(exchange);
    settings.budget.used()
}

impl Settings {
    /// Those of `usher up`, with one limit for each body and for all of them together.
    pub(super) fn with_limit(bytes: usize) -> Self {
        Self {
            assumed_modes: Default::default(),
            max_body_bytes: bytes,
            budget: Budget::new(bytes),
            max_message_bytes: None,
            honours_subset: true,
            requests_usage: true,
            stalled_reply_timeout: None,
            is_shadow: false,
        }
    }
}
