//! Sends bytes to a peer that may stall, without letting its connection keep them.

use std::{
    io,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

/// An HTTP body that borrows its bytes, and fails once their owner has dropped them.
#[derive(Debug)]
pub struct LoanedBody {
    bytes: Weak<Vec<u8>>,
    left: usize,
    chunk_bytes: usize,
}

impl LoanedBody {
    /// A stalled connection keeps copies of up to 16 chunks, each of `chunk_bytes`.
    pub fn of(bytes: &Arc<Vec<u8>>, chunk_bytes: usize) -> Self {
        Self { bytes: Arc::downgrade(bytes), left: bytes.len(), chunk_bytes }
    }
}

impl Body for LoanedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.is_end_stream() {
            return Poll::Ready(None);
        }
        let Some(bytes) = self.bytes.upgrade() else {
            return Poll::Ready(Some(Err(io::Error::other("the peer read too slowly"))));
        };
        let chunk = &bytes[bytes.len() - self.left..][..self.left.min(self.chunk_bytes)];
        self.left -= chunk.len();
        Poll::Ready(Some(Ok(Frame::data(Bytes::copy_from_slice(chunk)))))
    }

    fn is_end_stream(&self) -> bool {
        self.left == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left as u64)
    }
}
