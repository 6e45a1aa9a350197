//! Passes a client's frames on, holding back each header block until it has been filtered.
//!
//! Validation is left to h2. From the first frame that cannot be parsed here, everything passes
//! unchanged, and h2 ends the connection with its own error.

use std::mem;

use bytes::{Buf as _, Bytes};
use tokio::io::ReadBuf;

use super::{
    authority::AuthorityFilter,
    frame::{CONTINUATION, END_HEADERS, HEAD_BYTES, HEADERS, Head, PADDED, PRIORITY, fill},
};

const PREFACE_BYTES: usize = 24;
const PRIORITY_BYTES: usize = 5;
/// We never allow a larger frame than the protocol's default.
const MAX_PAYLOAD_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct Inbound {
    /// Output that comes before any further input.
    ready: Bytes,
    /// How many bytes of the input then pass unread.
    passing: u64,
    /// The frames of an unfinished header block, as they came, or a part of any frame's head.
    held: Vec<u8>,
    /// Where the last frame in `held` begins.
    last_frame_at: usize,
    authority: AuthorityFilter,
}

impl Default for Inbound {
    fn default() -> Self {
        Self {
            ready: Bytes::new(),
            passing: PREFACE_BYTES as u64,
            held: Vec::new(),
            last_frame_at: 0,
            authority: AuthorityFilter::default(),
        }
    }
}

impl Inbound {
    /// The most that is held of one header block. h2 gives up on a block before this.
    pub const MAX_HELD_BYTES: usize = 128 << 10;

    /// Fills `output` as far as it can, and returns how much of `input` that took.
    pub fn transfer(&mut self, mut input: &[u8], output: &mut ReadBuf) -> usize {
        let offered = input.len();
        while output.remaining() > 0 {
            if !self.ready.is_empty() {
                let count = self.ready.len().min(output.remaining());
                output.put_slice(&self.ready[..count]);
                self.ready.advance(count);
            } else if input.is_empty() {
                break;
            } else if self.passing > 0 {
                let count = self.passing.min(input.len().min(output.remaining()) as u64);
                output.put_slice(&input[..count as usize]);
                input.advance(count as usize);
                self.passing -= count;
            } else if self.read_frame(&mut input).is_none() {
                self.release_held(u64::MAX);
            }
        }
        offered - input.len()
    }

    /// Advances through one frame, or up to the end of `input`. `None` if it makes no sense.
    fn read_frame(&mut self, input: &mut &[u8]) -> Option<()> {
        // The fast path: nearly every frame carries a token, not headers.
        if self.held.is_empty()
            && let Some(head) = Head::parse(input).filter(|head| head.kind != HEADERS)
        {
            self.passing = (HEAD_BYTES + head.length) as u64;
            return Some(());
        }
        fill(&mut self.held, self.last_frame_at + HEAD_BYTES, input);
        let Some(head) = Head::parse(&self.held[self.last_frame_at..]) else { return Some(()) };
        let first = Head::parse(&self.held)?;
        if first.kind != HEADERS {
            self.release_held(head.length as u64);
            return Some(());
        }
        let end = self.last_frame_at + HEAD_BYTES + head.length;
        let belongs =
            self.last_frame_at == 0 || (head.kind, head.stream) == (CONTINUATION, first.stream);
        if !belongs || head.length > MAX_PAYLOAD_BYTES || end > Self::MAX_HELD_BYTES {
            return None;
        }
        if fill(&mut self.held, end, input) {
            self.last_frame_at = end;
            if head.flags & END_HEADERS != 0 {
                self.ready = self.filter_held(first)?.into();
                self.held = Vec::new();
                self.last_frame_at = 0;
            }
        }
        Some(())
    }

    /// Passes on the held bytes unchanged, and then the next `passing` bytes of the input.
    fn release_held(&mut self, passing: u64) {
        self.ready = mem::take(&mut self.held).into();
        self.passing = passing;
    }

    /// The frames of the held block, filtered and with no padding.
    fn filter_held(&mut self, first: Head) -> Option<Vec<u8>> {
        let (mut payload, mut later_frames) = self.held[HEAD_BYTES..].split_at(first.length);
        if first.flags & PADDED != 0 {
            let padding = usize::from(*payload.split_off_first()?);
            payload = &payload[..payload.len().checked_sub(padding)?];
        }
        let priority_bytes = if first.flags & PRIORITY != 0 { PRIORITY_BYTES } else { 0 };
        let mut filtered = payload.split_off(..priority_bytes)?.to_vec();
        let mut block = payload.to_vec();
        while let Some(head) = Head::parse(later_frames) {
            block.extend(&later_frames.split_off(..HEAD_BYTES + head.length)?[HEAD_BYTES..]);
        }
        filtered.reserve(block.len());
        self.authority.filter(&block, &mut filtered)?;
        Some(frames_of(&filtered, Head { flags: first.flags & !(PADDED | END_HEADERS), ..first }))
    }
}

/// `payload` in a frame like `head`, and in as many CONTINUATION frames as it needs.
fn frames_of(mut payload: &[u8], mut head: Head) -> Vec<u8> {
    let mut frames = Vec::with_capacity(payload.len() + HEAD_BYTES);
    loop {
        let (part, rest) = payload.split_at(payload.len().min(MAX_PAYLOAD_BYTES));
        let flags = if rest.is_empty() { head.flags | END_HEADERS } else { head.flags };
        Head { length: part.len(), flags, ..head }.write(&mut frames);
        frames.extend(part);
        if rest.is_empty() {
            return frames;
        }
        payload = rest;
        head = Head { kind: CONTINUATION, flags: 0, ..head };
    }
}
