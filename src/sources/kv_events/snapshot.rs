//! Asks an engine for all that its cache holds, as batches of events.
//!
//! The reply is one message: the number of the last event that it covers, the publisher's id, and
//! a frame for each batch. It may be large, so it is read one batch at a time.

use std::{io, net::SocketAddr};

use super::zmtp::{MAX_MESSAGE_BYTES, Socket};

pub struct Snapshot {
    socket: Socket,
    has_more: bool,
    /// `None` if the engine has published nothing yet.
    pub last_number: Option<u64>,
}

impl Snapshot {
    pub async fn ask(address: SocketAddr) -> io::Result<Self> {
        let mut socket = Socket::connect(address, "DEALER").await?;
        socket.send(&[b"", b"snapshot"]).await?;
        let mut snapshot = Self { socket, has_more: true, last_number: None };
        let _delimiter = snapshot.next_frame().await?;
        let number = snapshot.next_frame().await?.and_then(|frame| frame.try_into().ok());
        // The id shows a restart, but so does the broken connection for events.
        match number.map(i64::from_be_bytes).zip(snapshot.next_frame().await?) {
            Some((number @ -1.., _)) => {
                Ok(Self { last_number: number.try_into().ok(), ..snapshot })
            }
            Some(_) => Err(io::Error::other("the engine has none to give")),
            None => Err(io::Error::other("the reply is not a snapshot")),
        }
    }

    pub async fn next_frame(&mut self) -> io::Result<Option<Vec<u8>>> {
        if !self.has_more {
            return Ok(None);
        }
        let (frame, has_more) = self.socket.receive_frame(MAX_MESSAGE_BYTES).await?;
        self.has_more = has_more;
        Ok(Some(frame))
    }
}
