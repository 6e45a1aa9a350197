//! The part of ZeroMQ's wire protocol (ZMTP 3.0, with no security) that KV events need.
//!
//! The `zeromq` crate sets no limit on a frame, and does not tell when its peer is gone.

use std::{io, net::SocketAddr, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _, BufReader},
    net::TcpStream,
    time::timeout,
};

pub const MAX_MESSAGE_BYTES: u64 = 8 << 20;
const MAX_FRAMES: usize = 8;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
/// A subscription may be quiet for hours, so only the kernel can tell that its pod has vanished.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(10))
    .with_interval(Duration::from_secs(2))
    .with_retries(3);

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

pub struct Socket(BufReader<TcpStream>);

fn refuse<T>(problem: &str) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::InvalidData, problem))
}

impl Socket {
    /// `kind` is ZeroMQ's name for our end, such as `SUB`.
    pub async fn connect(address: SocketAddr, kind: &str) -> io::Result<Self> {
        Self::open(timeout(HANDSHAKE_TIMEOUT, TcpStream::connect(address)).await??, kind).await
    }

    pub async fn open(stream: TcpStream, kind: &str) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        let mut socket = Self(BufReader::with_capacity(32 << 10, stream));
        timeout(HANDSHAKE_TIMEOUT, socket.greet(kind)).await??;
        Ok(socket)
    }

    async fn greet(&mut self, kind: &str) -> io::Result<()> {
        let (mut ours, mut theirs) = ([0; 64], [0; 64]);
        ours[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL");
        self.0.write_all(&ours).await?;
        self.0.read_exact(&mut theirs).await?;
        if theirs[0] != 0xff || theirs[10] < 3 || theirs[12..17] != ours[12..17] {
            return refuse("it does not speak ZeroMQ 3 without security");
        }
        let length = (kind.len() as u32).to_be_bytes();
        let ready = [b"\x05READY\x0bSocket-Type", &length[..], kind.as_bytes()].concat();
        self.write([(COMMAND, &*ready)]).await?;
        match self.read_frame(4096).await? {
            (COMMAND, theirs) if theirs.starts_with(b"\x05READY") => Ok(()),
            _ => refuse("it refused the ZeroMQ handshake"),
        }
    }

    pub async fn subscribe(&mut self, prefix: &str) -> io::Result<()> {
        self.send(&[&[&[1], prefix.as_bytes()].concat()]).await
    }

    pub async fn send(&mut self, frames: &[&[u8]]) -> io::Result<()> {
        let flags = |index: usize| if index + 1 < frames.len() { MORE } else { 0 };
        self.write(frames.iter().enumerate().map(|(index, &frame)| (flags(index), frame))).await
    }

    pub async fn receive(&mut self) -> io::Result<Vec<Vec<u8>>> {
        let (mut frames, mut room) = (Vec::new(), MAX_MESSAGE_BYTES);
        while frames.len() < MAX_FRAMES {
            let (frame, has_more) = self.receive_frame(room).await?;
            room -= frame.len() as u64;
            frames.push(frame);
            if !has_more {
                return Ok(frames);
            }
        }
        refuse("a message has too many frames")
    }

    /// The next frame of a message, and whether another follows.
    pub async fn receive_frame(&mut self, limit: u64) -> io::Result<(Vec<u8>, bool)> {
        loop {
            let (flags, frame) = self.read_frame(limit).await?;
            if flags & COMMAND == 0 {
                return Ok((frame, flags & MORE != 0));
            } else if let Some([_, _, context @ ..]) = frame.strip_prefix(b"\x04PING") {
                self.write([(COMMAND, &*[b"\x04PONG", context].concat())]).await?;
            }
        }
    }

    async fn read_frame(&mut self, limit: u64) -> io::Result<(u8, Vec<u8>)> {
        let flags = self.0.read_u8().await?;
        let length = match flags & LONG {
            0 => self.0.read_u8().await?.into(),
            _ => self.0.read_u64().await?,
        };
        if length > limit {
            return refuse("a message is larger than 8 MiB, or a handshake than 4 KiB");
        }
        let mut frame = vec![0; length as usize];
        self.0.read_exact(&mut frame).await?;
        Ok((flags & !LONG, frame))
    }

    async fn write(&mut self, frames: impl IntoIterator<Item = (u8, &[u8])>) -> io::Result<()> {
        let mut bytes = Vec::new();
        for (flags, frame) in frames {
            match u8::try_from(frame.len()) {
                Ok(length) => bytes.extend([flags, length]),
                Err(_) => bytes
                    .extend([flags | LONG].into_iter().chain((frame.len() as u64).to_be_bytes())),
            }
            bytes.extend(frame);
        }
        self.0.write_all(&bytes).await
    }
}
