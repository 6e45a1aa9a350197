//! Serves one port. The HTTP/2 settings suit Envoy, which puts every request on one connection.

use std::{
    error::Error as _,
    future::pending,
    io,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::Router;
use hyper::{
    server::conn::{http1, http2},
    service::{Service as _, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncBufRead, AsyncWrite, BufReader},
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::{debug, warn};

use super::workers::Workers;
use crate::extproc::BatchedWrites;
use crate::support::{
    http_client::root_cause,
    http2::Adapter,
    tls::{ServerConfig, TlsStream},
};
use crate::telemetry::{ConnectionFault, PortErrors};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const READ_BYTES: usize = 64 << 10;
/// The time that a new leader needs to pass its readiness probe.
const HANDOVER_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    Http1,
}

pub struct Server {
    routes: Router,
    protocol: Protocol,
    pub tls: Option<Arc<ServerConfig>>,
    pub workers: Workers,
    /// True while another replica holds the lease.
    pub is_superseded: Option<watch::Receiver<bool>>,
    errors: Arc<PortErrors>,
    stopping: CancellationToken,
}

impl Server {
    /// A server that by default serves plaintext, on the calling thread.
    pub fn new(routes: Router, protocol: Protocol, errors: &Arc<PortErrors>) -> Self {
        Self {
            routes,
            protocol,
            tls: None,
            workers: Workers::this_thread(),
            is_superseded: None,
            errors: Arc::clone(errors),
            stopping: CancellationToken::new(),
        }
    }

    /// Never returns. After `shut_down`, it only closes the port.
    pub async fn accept(self: Arc<Self>, listener: TcpListener) {
        while let Some(accepted) = self.stopping.run_until_cancelled(listener.accept()).await {
            match accepted.and_then(|(socket, peer)| Ok((socket.into_std()?, peer))) {
                Ok((socket, peer)) => self.workers.spawn(Arc::clone(&self).serve(socket, peer)),
                Err(error) => {
                    warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
        drop(listener);
        pending().await
    }

    pub async fn unconnected(&self) {
        self.workers.idle().await;
    }

    /// Stops taking connections and streams, and returns when the open streams have ended.
    pub async fn shut_down(&self) {
        self.stopping.cancel();
        self.unconnected().await;
    }

    async fn serve(self: Arc<Self>, socket: std::net::TcpStream, peer: SocketAddr) {
        // With Nagle's algorithm, each small message would wait for a delayed acknowledgement.
        let Ok(socket) = socket.set_nodelay(true).and_then(|()| TcpStream::from_std(socket)) else {
            return;
        };
        let Some(config) = &self.tls else {
            return self.serve_http(BufReader::with_capacity(READ_BYTES, socket), peer).await;
        };
        let handshake = async {
            // A TCP probe closes the connection without sending anything, which is no failure.
            match socket.peek(&mut [0]).await {
                Ok(1..) => TlsStream::accept(Arc::clone(config), socket).await.map(Some),
                _ => Ok(None),
            }
        };
        match timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(Some(stream)) => self.serve_http(stream, peer).await,
            Ok(None) => {}
            Err(error) => {
                let hint = match self.protocol {
                    Protocol::Grpc => "; a plaintext gateway needs --secure-serving=false",
                    Protocol::Http1 => "",
                };
                let what = format_args!("TLS handshake failed: {error}{hint}");
                self.errors.record(ConnectionFault::Tls, peer, what);
            }
        }
    }

    async fn serve_http(&self, io: impl Transport, peer: SocketAddr) {
        let result = match self.protocol {
            Protocol::Grpc => self.serve_grpc(io, peer).await,
            // The timer ends connections whose headers never come.
            Protocol::Http1 => {
                let service = TowerToHyperService::new(self.routes.clone());
                let mut builder = http1::Builder::new();
                builder.timer(TokioTimer::new()).serve_connection(TokioIo::new(io), service).await
            }
        };
        let Err(error) = result else { return };
        let Some(fault) = fault_behind(&error) else { return debug!(?error, "connection ended") };
        let hint = match (self.protocol, &self.tls) {
            (Protocol::Grpc, None) => {
                "; this port speaks plaintext HTTP/2, and a gateway that uses TLS needs \
                 --secure-serving"
            }
            (Protocol::Http1, None) => "; this port speaks plaintext HTTP/1.1",
            (_, Some(_)) => "",
        };
        let what = format_args!("a connection failed: {}{hint}", root_cause(&error));
        self.errors.record(fault, peer, what);
    }

    async fn serve_grpc(&self, io: impl Transport, peer: SocketAddr) -> hyper::Result<()> {
        let errors = Arc::clone(&self.errors);
        let on_reset = move |reason: h2::Reason| {
            let hint = match reason {
                h2::Reason::PROTOCOL_ERROR => ", because its headers are malformed or over 16 KiB",
                _ => "",
            };
            let what = format_args!(
                "a stream was reset with {reason:?}{hint}; RUST_LOG=h2=debug shows the details"
            );
            errors.record(ConnectionFault::StreamReset, peer, what);
        };
        let is_used = AtomicBool::new(false);
        let routes = TowerToHyperService::new(self.routes.clone());
        let service = service_fn(|request| {
            is_used.store(true, Relaxed);
            routes.call(request)
        });
        let io = TokioIo::new(BatchedWrites::new(Adapter::new(io, on_reset)));
        let mut connection = pin!(http2_settings().serve_connection(io, service));
        // A task of its own, so that a token polls nothing but its connection.
        let dismissed = self.stopping.child_token();
        let _watching = self.is_superseded.clone().map(|is_superseded| {
            AbortOnDropHandle::new(tokio::spawn(dismiss(dismissed.clone(), is_superseded)))
        });
        match dismissed.run_until_cancelled(connection.as_mut()).await {
            Some(result) => result,
            // A client that never sent a request would block a graceful shutdown forever.
            None if !is_used.load(Relaxed) => Ok(()),
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    }
}

trait Transport: AsyncBufRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncBufRead + AsyncWrite + Unpin + Send + 'static> Transport for T {}

/// Cancels a connection once another replica leads. Some gateways ignore our readiness, and look
/// for the leader again only after a GOAWAY.
async fn dismiss(connection: CancellationToken, mut is_superseded: watch::Receiver<bool>) {
    while is_superseded.wait_for(|&is_superseded| is_superseded).await.is_ok() {
        sleep(HANDOVER_GRACE).await;
        if *is_superseded.borrow() {
            return connection.cancel();
        }
    }
}

/// The kind of a connection's failure; `None` if the client merely disconnected.
fn fault_behind(error: &hyper::Error) -> Option<ConnectionFault> {
    let cause = error.source();
    let io_error = cause.and_then(|cause| cause.downcast_ref::<io::Error>());
    let reason = cause.and_then(|cause| cause.downcast_ref::<h2::Error>()?.reason());
    if io_error.is_some_and(|error| error.kind() == io::ErrorKind::InvalidData) {
        return Some(ConnectionFault::Tls);
    }
    let is_broken = error.is_parse() || reason.is_some_and(|reason| reason != h2::Reason::NO_ERROR);
    is_broken.then_some(ConnectionFault::Protocol)
}

fn http2_settings() -> http2::Builder<TokioExecutor> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .auto_date_header(false)
        // The gateway's circuit breakers are the limit.
        .max_concurrent_streams(None)
        // Many simultaneous aborts look like a reset flood, on which h2 closes the connection.
        .max_pending_accept_reset_streams(10_000)
        .max_local_error_reset_streams(None)
        // Unread uploads must not fill the window that tokens share, and a small window also
        // allows few small frames to queue up while the process is paused.
        .initial_connection_window_size(i32::MAX as u32)
        .initial_stream_window_size(256 << 10)
        // A gateway that vanishes would otherwise leave its requests counted for good.
        .keep_alive_interval(Duration::from_secs(60))
        .keep_alive_timeout(Duration::from_secs(30));
    builder
}

#[cfg(test)]
mod tests;
