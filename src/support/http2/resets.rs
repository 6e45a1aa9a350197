//! Finds the streams that h2 refuses, among the frames that it sends.

use h2::Reason;

use super::frame::{HEAD_BYTES, Head, RST_STREAM, fill};

/// These end a stream that the service saw, or that its client had already ended.
const ORDINARY_ENDS: [Reason; 3] = [Reason::NO_ERROR, Reason::CANCEL, Reason::STREAM_CLOSED];

#[derive(Debug, Default)]
pub struct ResetWatcher {
    /// The current frame's head, and a reset's code after it.
    frame: Vec<u8>,
    /// Bytes of a payload that are still to come.
    skipping: usize,
}

impl ResetWatcher {
    pub fn watch(&mut self, mut sent: &[u8], mut on_reset: impl FnMut(Reason)) {
        loop {
            let skipped = self.skipping.min(sent.len());
            self.skipping -= skipped;
            sent = &sent[skipped..];
            fill(&mut self.frame, HEAD_BYTES, &mut sent);
            let Some(head) = Head::parse(&self.frame) else { return };
            if head.kind != RST_STREAM {
                self.skipping = head.length;
            } else if !fill(&mut self.frame, HEAD_BYTES + size_of::<u32>(), &mut sent) {
                return;
            } else if let Some(&code) = self.frame.last_chunk()
                && let reason = Reason::from(u32::from_be_bytes(code))
                && !ORDINARY_ENDS.contains(&reason)
            {
                on_reset(reason);
            }
            self.frame.clear();
        }
    }
}
