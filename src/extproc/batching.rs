//! Lets tokens gather on a busy worker thread, as a network card moderates its interrupts.
//!
//! Waking, reading and writing for one token costs several times as much as handling it. So a
//! thread that expects more tokens at once naps between its reads, and holds back its writes until
//! the batch ends. Any message other than a later token ends the batch.

mod pacer;
#[cfg(test)]
mod tests;

use std::{
    cell::RefCell,
    io, mem,
    pin::Pin,
    task::{Context, Poll, ready},
    thread,
    time::{Duration, Instant},
};

use pacer::Pacer;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A write of this size is a frame of a large body, and more are likely to follow at once.
const BULK_BYTES: usize = 8 << 10;

thread_local! {
    static PACER: RefCell<Pacer> = RefCell::default();
}

/// To be called whenever a worker thread has run out of work. A `window` of zero turns it off.
pub fn gather_tokens(window: Duration) {
    if let Some(nap) = PACER.with_borrow_mut(|pacer| pacer.next_nap(window, Instant::now())) {
        thread::sleep(nap);
    }
    // This also keeps the runtime from blocking on its sockets while it has replies to send.
    PACER.with_borrow_mut(Pacer::wake_writers);
}

/// A guard that counts one open stream on its worker thread.
#[derive(Debug)]
pub(super) struct StreamActivity {
    awaits_first_token: bool,
}

impl StreamActivity {
    pub fn new() -> Self {
        PACER.with_borrow_mut(Pacer::open_stream);
        Self { awaits_first_token: true }
    }

    /// Notes a message that has been handled, and whether the first token has passed by now.
    pub fn note_received(&mut self, has_first_token: bool) {
        PACER.with_borrow_mut(|pacer| {
            if !self.awaits_first_token {
                return pacer.note_token();
            }
            pacer.note_urgent_message();
            if has_first_token {
                self.awaits_first_token = false;
                pacer.end_wait();
            }
        });
    }

    /// A pick may come long after the last message, from a queue or another thread.
    pub fn note_sent(&self) {
        if self.awaits_first_token {
            PACER.with_borrow_mut(Pacer::note_urgent_message);
        }
    }
}

impl Drop for StreamActivity {
    fn drop(&mut self) {
        PACER.with_borrow_mut(|pacer| pacer.close_stream(self.awaits_first_token));
    }
}

/// A buffered connection whose flushes are put off until its thread's batch ends, or while the frames
/// of a large body keep coming. h2 flushes after each, which would be a system call for every 16 KiB.
///
/// Its task is then woken and must flush again, as h2 does each time that it is polled.
pub struct BatchedWrites<T> {
    io: T,
    has_unsent: bool,
    is_in_bulk: bool,
}

impl<T> BatchedWrites<T> {
    pub fn new(io: T) -> Self {
        Self { io, has_unsent: false, is_in_bulk: false }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for BatchedWrites<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        to: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, to)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for BatchedWrites<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        (self.has_unsent, self.is_in_bulk) = (true, bytes.len() >= BULK_BYTES);
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let holds = |pacer: &mut Pacer| pacer.holds_write(cx.waker(), Instant::now);
        // Pending would stop h2 from taking further tokens.
        if mem::take(&mut self.is_in_bulk) {
            cx.waker().wake_by_ref();
        } else if !(self.has_unsent && PACER.with_borrow_mut(holds)) {
            ready!(Pin::new(&mut self.io).poll_flush(cx))?;
            self.has_unsent = false;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
