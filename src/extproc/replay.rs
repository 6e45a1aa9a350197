//! Runs raw messages through one exchange, for the fuzzer.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use envoy_types::pb::envoy::service::ext_proc::v3::ProcessingResponse;
use prost::Message as _;

use super::{Exchange, Inbound};
use crate::app::flags::ServeFlags;
use crate::router::Router;

/// Returns how many bytes of the buffer budget are in use once the stream has closed.
pub fn replay<'a>(
    router: &Arc<Router>,
    messages: impl Iterator<Item = &'a [u8]>,
    now: Instant,
) -> usize {
    thread_local! {
        static FLAGS: ServeFlags = ServeFlags::default();
    }
    let settings = Arc::new(FLAGS.with(|flags| flags.routing.settings()));
    let mut exchange = Exchange::new(Arc::clone(router), Arc::clone(&settings), now);
    for message in messages.filter_map(|bytes| Inbound::decode(Bytes::copy_from_slice(bytes)).ok())
    {
        if let Some(parse_job) = exchange.handle(message, now) {
            exchange.handle_parsed(parse_job.run(), now);
        }
        while let Some(reply) = exchange.poll_message() {
            let mut bytes = Vec::new();
            reply.encode(&mut bytes);
            assert!(
                ProcessingResponse::decode(&*bytes).is_ok_and(|reply| reply.response.is_some())
            );
        }
    }
    exchange.handle_close(now);
    drop(exchange);
    settings.budget.used()
}
