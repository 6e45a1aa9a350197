//! One HTTP/1.1 request and its reply, on a socket that is handed back afterwards.
//!
//! hyper's pooled client opens a second connection when one request closely follows another, and
//! keeps a task and its buffers for each. Here the caller's task drives the socket, so a page that
//! has arrived is read in one go, and between scrapes nothing is kept but the socket.

use std::{future::poll_fn, ops::RangeInclusive, pin::pin};

use bytes::Bytes;
use futures_util::FutureExt as _;
use http::{Request, response::Parts};
use http_body_util::{BodyExt as _, Empty};
use hyper::{
    body::{Body as _, Incoming},
    client::conn::http1,
};
use hyper_rustls::MaybeHttpsStream;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

/// The size of one read. The least is also the longest head of a reply that is sure to fit.
const READ_BYTES: RangeInclusive<usize> = 16 << 10..=128 << 10;
const USUAL_HEAD_BYTES: usize = 1 << 10;

pub type Socket = Box<MaybeHttpsStream<TokioIo<TcpStream>>>;

/// A request whose reply has begun.
pub struct Call {
    driver: Driver,
    sender: http1::SendRequest<Empty<Bytes>>,
    body: Incoming,
}

impl Call {
    /// A body of up to `likely_bytes` takes one read, if it has all arrived.
    pub async fn start(
        socket: Socket,
        request: Request<Empty<Bytes>>,
        likely_bytes: usize,
    ) -> hyper::Result<(Parts, Self)> {
        let bytes = (likely_bytes + USUAL_HEAD_BYTES).clamp(*READ_BYTES.start(), *READ_BYTES.end());
        let (mut sender, connection) =
            http1::Builder::new().read_buf_exact_size(Some(bytes)).handshake(socket).await?;
        let mut driver = Driver(Some(Box::new(connection)));
        let (head, body) = driver.until(sender.send_request(request)).await?.into_parts();
        Ok((head, Self { driver, sender, body }))
    }

    pub fn stated_bytes(&self) -> Option<usize> {
        self.body.size_hint().exact().map(|bytes| bytes as usize)
    }

    pub async fn next_chunk(&mut self) -> hyper::Result<Option<Bytes>> {
        let frame = self.driver.until(self.body.frame()).await.transpose()?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// `None` if the server will close the socket, or the reply has not been read to its end.
    pub fn into_socket(mut self) -> Option<Socket> {
        self.driver.until(self.sender.ready()).now_or_never()?.ok()?;
        let http1::Parts { io, read_buf, .. } = self.driver.0?.into_parts();
        read_buf.is_empty().then_some(io)
    }
}

/// The half of hyper that reads and writes the socket; `None` once that has closed.
struct Driver(Option<Box<http1::Connection<Socket, Empty<Bytes>>>>);

impl Driver {
    async fn until<T>(&mut self, wanted: impl Future<Output = T>) -> T {
        let mut wanted = pin!(wanted);
        poll_fn(|cx| {
            // hyper reads on only once it has been asked to. It passes any error to `wanted`.
            let first = wanted.as_mut().poll(cx);
            if first.is_ready() {
                return first;
            }
            self.0.take_if(|connection| connection.poll_unpin(cx).is_ready());
            wanted.as_mut().poll(cx)
        })
        .await
    }
}
