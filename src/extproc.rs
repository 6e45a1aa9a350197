//! The ext_proc service: a short driver around one [`Exchange`] for each gRPC stream.

mod batching;
mod codec;
mod exchange;
mod metadata;
mod modes;
mod outbox;
#[cfg(any(test, feature = "internals"))]
mod replay;

use std::{
    future::{Ready, ready},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use axum::{extract, routing::post};
use batching::StreamActivity;
pub use batching::{BatchedWrites, gather_tokens};
use codec::{Codec, Inbound, Outbound};
use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_server::SERVICE_NAME;
use exchange::Exchange;
use futures_util::{FutureExt as _, Stream, StreamExt as _, future::BoxFuture};
pub use modes::{Modes, RequestMode, ResponseMode};
#[cfg(any(test, feature = "internals"))]
pub use replay::replay;
use tokio::time::Sleep;
use tonic::{
    Code, Status, Streaming,
    server::{Grpc, StreamingService},
};

use crate::router::{Budget, ParseJob, Parsed, Refusal, Router};
use crate::telemetry::StreamTimer;

/// Room for the fields around a `BUFFERED` body.
const ENVELOPE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct Settings {
    /// The body modes for gateways that do not send theirs.
    pub assumed_modes: Modes,
    pub max_body_bytes: usize,
    pub budget: Arc<Budget>,
    pub max_message_bytes: Option<usize>,
    pub honours_subset: bool,
    pub requests_usage: bool,
    pub stalled_reply_timeout: Option<Duration>,
    /// usher only watches, through Envoy's `observability_mode`, and answers nothing.
    pub is_shadow: bool,
}

#[derive(Clone)]
struct Service {
    router: Arc<Router>,
    settings: Arc<Settings>,
}

pub fn routes(router: Arc<Router>, settings: Settings) -> axum::Router {
    let usual_bytes = settings.max_body_bytes.saturating_add(ENVELOPE_BYTES);
    let message_bytes = settings.max_message_bytes.unwrap_or(usual_bytes);
    let service = Service { router, settings: Arc::new(settings) };
    let process = async move |request: extract::Request| {
        Grpc::new(Codec).max_decoding_message_size(message_bytes).streaming(service, request).await
    };
    axum::Router::new().route(&format!("/{SERVICE_NAME}/Process"), post(process))
}

impl StreamingService<Inbound> for Service {
    type Response = Outbound;
    type ResponseStream = Driver;
    type Future = Ready<Result<tonic::Response<Driver>, Status>>;

    fn call(&mut self, request: tonic::Request<Streaming<Inbound>>) -> Self::Future {
        let exchange =
            Exchange::new(Arc::clone(&self.router), Arc::clone(&self.settings), Instant::now());
        ready(Ok(tonic::Response::new(Driver {
            exchange,
            inbound: Some(request.into_inner()),
            parse_job: None,
            idle_timeout: None,
            activity: StreamActivity::new(),
            timer: self.router.metrics.streams.as_ref().map(StreamTimer::start),
        })))
    }
}

/// The reply stream of one gRPC call. It polls the request stream itself, so a token crosses no
/// task or channel, and a slow reader holds back only its own stream.
struct Driver {
    exchange: Exchange,
    /// The request stream; `None` once the gateway has closed its side.
    inbound: Option<Streaming<Inbound>>,
    parse_job: Option<BoxFuture<'static, Result<Parsed, Refusal>>>,
    idle_timeout: Option<Pin<Box<Sleep>>>,
    activity: StreamActivity,
    timer: Option<StreamTimer>,
}

impl Driver {
    fn receive(&mut self, message: Inbound) {
        let now = Instant::now();
        self.idle_timeout = None;
        match self.exchange.handle(message, now) {
            Some(job) => self.start(job),
            None => self.exchange.count_work(now.elapsed()),
        }
        self.activity.note_received(self.exchange.is_streaming());
    }

    fn start(&mut self, job: ParseJob) {
        match job.is_quick() {
            true => self.exchange.handle_parsed(job.run(), Instant::now()),
            false => self.parse_job = Some(job.run_slowly().boxed()),
        }
    }

    fn end<T>(&mut self) -> Poll<Option<T>> {
        self.timer.take().into_iter().for_each(StreamTimer::end_cleanly);
        Poll::Ready(None)
    }

    fn poll_idle_timeout(&mut self, cx: &mut Context) -> Poll<()> {
        let Some(idle_timeout) = self.exchange.idle_timeout() else { return Poll::Pending };
        let start = || Box::pin(tokio::time::sleep(idle_timeout));
        ready!(self.idle_timeout.get_or_insert_with(start).poll_unpin(cx));
        self.idle_timeout = None;
        Poll::Ready(())
    }
}

impl Stream for Driver {
    type Item = Result<Outbound, Status>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            if let Some(message) = this.exchange.poll_message() {
                this.activity.note_sent();
                return Poll::Ready(Some(Ok(message)));
            }
            // Otherwise only Envoy ends the stream: ending it early would lose what it still holds.
            if this.exchange.is_refused() {
                if let Some(problem) = this.exchange.take_stream_error() {
                    return Poll::Ready(Some(Err(Status::failed_precondition(problem))));
                }
                return this.end();
            }
            if let Some(parse_job) = &mut this.parse_job {
                let parsed = ready!(parse_job.poll_unpin(cx));
                this.parse_job = None;
                this.exchange.handle_parsed(parsed, Instant::now());
                continue;
            }
            if this.exchange.awaits_issuer() {
                ready!(this.exchange.poll_issuer(cx, Instant::now));
                continue;
            }
            if this.exchange.takes_no_messages() {
                ready!(this.exchange.poll_queue(cx, Instant::now));
                continue;
            }
            let Some(inbound) = &mut this.inbound else {
                if !this.exchange.outlasts_half_close() {
                    return this.end();
                }
                // Should the client leave meanwhile, the stream is reset and this is dropped.
                ready!(this.exchange.poll_queue(cx, Instant::now));
                continue;
            };
            match inbound.poll_next_unpin(cx) {
                Poll::Ready(Some(Ok(message))) => this.receive(message),
                Poll::Ready(Some(Err(status))) if status.code() == Code::OutOfRange => {
                    this.exchange.handle_oversized_message(Instant::now());
                }
                // Envoy resets the stream of a successful request too, so an error means nothing.
                Poll::Ready(Some(Err(_))) => return Poll::Ready(None),
                Poll::Ready(None) => this.inbound = None,
                // The queue is polled last, so that a disconnected client is noticed first.
                Poll::Pending if this.exchange.poll_queue(cx, Instant::now).is_ready() => {}
                Poll::Pending => {
                    ready!(this.poll_idle_timeout(cx));
                    if let Some(job) = this.exchange.handle_idle_timeout(Instant::now()) {
                        this.start(job);
                    }
                }
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.exchange.handle_close(Instant::now());
    }
}
