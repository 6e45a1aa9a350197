//! A server's TLS connection on a tokio socket. tokio-rustls does not yet take rustls 0.24.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Buf as _;
use rustls_server::{Connection, ServerConfig, ServerSide, SliceInput, Tcp};
use tokio::{
    io::{AsyncBufRead, AsyncRead, AsyncWrite, AsyncWriteExt as _, ReadBuf},
    net::TcpStream,
};

/// The most that one read takes, and the longest handshake message.
const READ_BYTES: usize = 64 << 10;
const MAX_WRITE_BYTES: usize = 64 << 10;

pub struct TlsStream {
    socket: TcpStream,
    connection: Connection<ServerSide, Tcp>,
    /// Its first `received_bytes` are records that are not whole yet.
    received: Box<[u8]>,
    received_bytes: usize,
    plaintext: io::Cursor<Vec<u8>>,
    unsent: io::Cursor<Vec<u8>>,
    has_peer_closed: bool,
}

impl TlsStream {
    pub async fn accept(config: Arc<ServerConfig>, socket: TcpStream) -> io::Result<Self> {
        let mut stream = Self {
            socket,
            connection: Connection::<ServerSide, Tcp>::new(config).map_err(io::Error::other)?,
            received: vec![0; READ_BYTES].into(),
            received_bytes: 0,
            plaintext: io::Cursor::default(),
            unsent: io::Cursor::default(),
            has_peer_closed: false,
        };
        while stream.connection.is_handshaking() {
            if stream.has_peer_closed {
                return Err(io::Error::other("the client closed the connection"));
            }
            let received = poll_fn(|cx| stream.poll_receive(cx)).await;
            // After an error, this sends the alert that tells the client why.
            received.and(stream.flush().await)?;
        }
        Ok(stream)
    }

    /// Reads once from the socket, and decrypts every whole record.
    fn poll_receive(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let mut room = ReadBuf::new(&mut self.received[self.received_bytes..]);
        if room.remaining() == 0 {
            return Poll::Ready(Err(io::Error::other("a handshake message is over 64 KiB")));
        }
        ready!(Pin::new(&mut self.socket).poll_read(cx, &mut room))?;
        let is_at_end = room.filled().is_empty();
        self.received_bytes += room.filled().len();

        let mut input = SliceInput::new(&mut self.received[..self.received_bytes]);
        let records = self.connection.read_tls(&mut input, self.unsent.get_mut());
        let state = records.handle_all(self.plaintext.get_mut()).map_err(invalid_data)?;
        self.has_peer_closed = is_at_end || state.peer_has_closed();
        let used = input.into_used();
        self.received.copy_within(used..self.received_bytes, 0);
        self.received_bytes -= used;
        Poll::Ready(Ok(()))
    }

    fn poll_send(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while self.unsent.has_remaining() {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, self.unsent.chunk()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => self.unsent.advance(sent),
            }
        }
        empty(&mut self.unsent);
        Poll::Ready(Ok(()))
    }
}

fn empty(buffer: &mut io::Cursor<Vec<u8>>) {
    buffer.get_mut().clear();
    buffer.set_position(0);
}

fn invalid_data(error: rustls_server::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

impl AsyncBufRead for TlsStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        while !this.plaintext.has_remaining() && !this.has_peer_closed {
            empty(&mut this.plaintext);
            ready!(this.poll_receive(cx))?;
        }
        Poll::Ready(Ok(this.plaintext.chunk()))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.plaintext.advance(count);
    }
}

impl AsyncRead for TlsStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        to: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let plaintext = ready!(self.as_mut().poll_fill_buf(cx))?;
        let count = plaintext.len().min(to.remaining());
        to.put_slice(&plaintext[..count]);
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TlsStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_send(cx))?;
        let taken = &bytes[..bytes.len().min(MAX_WRITE_BYTES)];
        this.connection.write(taken.into(), this.unsent.get_mut()).map_err(invalid_data)?;
        Poll::Ready(Ok(taken.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.poll_send(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        // A second call sends nothing.
        this.connection.send_close_notify(this.unsent.get_mut()).map_err(invalid_data)?;
        ready!(this.poll_send(cx))?;
        Pin::new(&mut this.socket).poll_shutdown(cx)
    }
}
