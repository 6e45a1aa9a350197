//! The adapter between a gRPC connection and the h2 crate.
//!
//! Istio sends a cluster's name, such as `outbound|9002||usher.default.svc.cluster.local`, as the
//! `:authority`. h2 silently resets such a stream, and has no option to allow it. So the adapter
//! replaces every `:authority` on the way in, and reports the streams that h2 resets.

mod authority;
mod frame;
mod inbound;
mod resets;
#[cfg(test)]
mod tests;

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

#[cfg(any(test, feature = "internals"))]
pub use authority::AuthorityFilter;
pub use inbound::Inbound;
pub use resets::ResetWatcher;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufWriter, ReadBuf};

/// Room for the four frames of a body's chunk.
const WRITE_BYTES: usize = 64 << 10;

/// A connection wrapper that filters header blocks and watches for stream resets.
///
/// It also buffers writes until a flush, and does not advertise vectored writes. Otherwise h2
/// flushes after each frame of over 256 bytes: a system call and a TLS record for every token.
pub struct Adapter<T, F> {
    io: BufWriter<T>,
    inbound: Inbound,
    resets: ResetWatcher,
    on_reset: F,
}

impl<T: AsyncWrite, F: FnMut(h2::Reason)> Adapter<T, F> {
    /// `on_reset` hears of each stream that h2 refuses.
    pub fn new(io: T, on_reset: F) -> Self {
        let io = BufWriter::with_capacity(WRITE_BYTES, io);
        Self { io, inbound: Inbound::default(), resets: ResetWatcher::default(), on_reset }
    }
}

impl<T: AsyncBufRead + AsyncWrite + Unpin, F: Unpin> AsyncRead for Adapter<T, F> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, to: &mut ReadBuf) -> Poll<io::Result<()>> {
        let (Self { io, inbound, .. }, room) = (self.get_mut(), to.remaining());
        inbound.transfer(&[], to);
        while to.remaining() == room && room > 0 {
            let received = ready!(Pin::new(&mut *io).poll_fill_buf(cx))?;
            if received.is_empty() {
                break;
            }
            let taken = inbound.transfer(received, to);
            Pin::new(&mut *io).consume(taken);
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin, F: FnMut(h2::Reason) + Unpin> AsyncWrite for Adapter<T, F> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { io, resets, on_reset, .. } = self.get_mut();
        let written = ready!(Pin::new(io).poll_write(cx, bytes))?;
        resets.watch(&bytes[..written], on_reset);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
