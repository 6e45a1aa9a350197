//! Serves one port. The HTTP/2 settings suit Envoy, which puts every request on one connection.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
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
    io::{AsyncRead, AsyncWrite, BufReader},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::{gathering::Gathering, workers::Workers};
use crate::telemetry::log::Throttle;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// rustls would make a system call for each 4 KiB.
const READ_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    Http1,
}

pub struct Server {
    routes: Router,
    protocol: Protocol,
    tls: Option<TlsAcceptor>,
    workers: Workers,
    stopping: CancellationToken,
}

impl Server {
    pub fn new(
        routes: Router,
        protocol: Protocol,
        tls: Option<rustls::ServerConfig>,
        workers: Workers,
    ) -> Arc<Self> {
        let tls = tls.map(|config| TlsAcceptor::from(Arc::new(config)));
        Arc::new(Self { routes, protocol, tls, workers, stopping: CancellationToken::new() })
    }

    pub async fn accept(self: Arc<Self>, listener: TcpListener) {
        while let Some(accepted) = self.stopping.run_until_cancelled(listener.accept()).await {
            match accepted.and_then(|(socket, _)| socket.into_std()) {
                Ok(socket) => self.workers.spawn(Arc::clone(&self).serve(socket)),
                Err(error) => {
                    warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    pub async fn unconnected(&self) {
        self.workers.idle().await;
    }

    /// Stops taking connections and streams, and returns when the open streams have ended.
    pub async fn shut_down(&self) {
        self.stopping.cancel();
        self.unconnected().await;
    }

    async fn serve(self: Arc<Self>, socket: std::net::TcpStream) {
        static BAD_HANDSHAKE: Throttle = Throttle::new();
        // With Nagle's algorithm, each small message would wait for a delayed acknowledgement.
        let Ok(socket) = socket.set_nodelay(true).and_then(|()| TcpStream::from_std(socket)) else {
            return;
        };
        let socket = BufReader::with_capacity(READ_BYTES, socket);
        let Some(tls) = &self.tls else { return self.serve_http(socket).await };
        match timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)).await {
            Ok(Ok(stream)) => self.serve_http(stream).await,
            Ok(Err(error))
                if error.kind() == std::io::ErrorKind::InvalidData
                    && self.protocol == Protocol::Grpc
                    && BAD_HANDSHAKE.allows(Instant::now()) =>
            {
                warn!(%error, "TLS handshake failed; a plaintext gateway needs --secure-serving=false");
            }
            _ => {}
        }
    }

    async fn serve_http(&self, io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        static BAD_PREFACE: Throttle = Throttle::new();
        let service = TowerToHyperService::new(self.routes.clone());
        if self.protocol == Protocol::Http1 {
            // The timer ends connections whose headers never come. A scraper reports its own errors.
            let _ = http1::Builder::new()
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(io), service)
                .await;
            return;
        }
        let is_used = AtomicBool::new(false);
        let service = service_fn(|request| {
            is_used.store(true, Relaxed);
            service.call(request)
        });
        let io = TokioIo::new(Gathering::new(io));
        let mut connection = pin!(http2_settings().serve_connection(io, service));
        let result = match self.stopping.run_until_cancelled(connection.as_mut()).await {
            Some(result) => result,
            // A client that never began to speak would hold up a graceful shutdown for good.
            None if !is_used.load(Relaxed) => return,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        let Err(error) = result else { return };
        let cause =
            std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<h2::Error>());
        let is_not_http2 = cause.and_then(h2::Error::reason) == Some(h2::Reason::PROTOCOL_ERROR);
        if is_not_http2 && self.tls.is_none() && BAD_PREFACE.allows(Instant::now()) {
            warn!(
                "a client did not speak plaintext HTTP/2; a gateway that uses TLS needs --secure-serving"
            );
        }
        debug!(?error, "connection ended");
    }
}

fn http2_settings() -> http2::Builder<TokioExecutor> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .auto_date_header(false)
        // The gateway's circuit breakers are the limit.
        .max_concurrent_streams(None)
        // Many clients that abort at once look like a reset flood, whose cure cuts every stream.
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
