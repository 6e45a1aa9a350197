//! Records traffic as a trace that `usher simulate` can play: lengths, times and salted block ids.
//!
//! A request only hashes its prompt. The rest happens on the recorder's thread, which is never
//! given any text.

mod history;
mod reply;

use std::{
    io,
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use history::{History, Turn};
use reply::Reply;
use tracing::warn;

use super::Decision;
use crate::core::{index::hash_blocks, payload::Request};
use crate::support::{
    line_file::LineFile,
    spool::{Sink, Spool},
};

const MAX_WAITING_BYTES: usize = 8 << 20;
/// A longer prompt is recorded as its beginning.
const MAX_TOKENS: u32 = 1 << 20;

#[derive(Debug)]
pub struct Recorder {
    pub turns: Arc<Spool<Turn>>,
}

impl Recorder {
    /// Appends to `path`, until the file has `max_bytes`.
    pub fn open(path: &Path, max_bytes: u64) -> io::Result<Self> {
        let file = LineFile::open("--record-trace", path)?;
        let writer = Writer {
            room: Some(max_bytes.saturating_sub(file.size())),
            file,
            max_bytes,
            history: History::new(),
        };
        Ok(Self { turns: Arc::new(Spool::start("usher-recorder", MAX_WAITING_BYTES, writer)?) })
    }

    /// Begins to record a request, unless it has no prompt.
    pub fn begin(&self, request: &Request, target_model: &str) -> Option<Box<Recording>> {
        let Request { prompt, cache_salt, .. } = request;
        let estimated_tokens = prompt.tokens().min(MAX_TOKENS);
        let max_blocks = (MAX_TOKENS / history::BLOCK_TOKENS) as usize;
        let blocks =
            hash_blocks(prompt, target_model, cache_salt, history::BLOCK_TOKENS, max_blocks);
        let (turns, reply) = (Arc::clone(&self.turns), Reply::default());
        (!blocks.is_empty()).then(|| Box::new(Recording { turns, blocks, estimated_tokens, reply }))
    }
}

/// One request that is being recorded. Dropping it records nothing.
#[derive(Debug)]
pub struct Recording {
    turns: Arc<Spool<Turn>>,
    blocks: Vec<u64>,
    estimated_tokens: u32,
    reply: Reply,
}

impl Recording {
    pub fn held_bytes(&self) -> usize {
        self.blocks.capacity() * size_of::<u64>()
    }

    pub fn read_reply(&mut self, chunk: &[u8]) {
        self.reply.read(chunk);
    }

    /// Records the request if it completed. Others have no reply to play, and are often sent again.
    pub fn end(self, decision: &Decision, arrived_at: Instant) {
        let Some(ending) = decision.ending.get().filter(|ending| ending.outcome == "completed")
        else {
            return;
        };
        let usage = ending.usage.unwrap_or_default();
        let input_tokens =
            usage.input.filter(|&tokens| tokens > 0).unwrap_or(self.estimated_tokens);
        let size = size_of::<Turn>() + self.held_bytes();
        let turn = Turn {
            blocks: self.blocks,
            estimated_tokens: self.estimated_tokens,
            input_tokens: input_tokens.min(MAX_TOKENS),
            output_tokens: usage.output.unwrap_or(self.reply.events).min(MAX_TOKENS),
            finish_reason: self.reply.finish_reason,
            since_epoch: decision
                .arrived_at
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or(Duration::ZERO),
            arrived_at,
            ended_at: arrived_at + ending.duration,
        };
        self.turns.push(turn, size);
    }
}

struct Writer {
    file: LineFile,
    max_bytes: u64,
    /// The bytes that may still be written. `None` once a line has not fitted, so that shorter
    /// ones do not follow a gap.
    room: Option<u64>,
    history: History,
}

impl Sink<Turn> for Writer {
    fn write(&mut self, turns: Vec<Turn>) -> usize {
        turns.iter().map(|turn| self.write_turn(turn)).sum()
    }

    fn reopen(&mut self) {
        if self.file.reopen() {
            self.room = Some(self.max_bytes.saturating_sub(self.file.size()));
        }
    }
}

impl Writer {
    /// Returns 1 if the turn is lost.
    fn write_turn(&mut self, turn: &Turn) -> usize {
        let Some(room) = self.room else { return 1 };
        let mut line = serde_json::to_vec(&self.history.add(turn)).expect("a line is plain data");
        line.push(b'\n');
        let Some(left) = room.checked_sub(line.len() as u64) else {
            warn!("--record-trace has reached --record-trace-limit, so recording stops");
            self.room = None;
            return 1;
        };
        let lost = self.file.append(&line);
        if lost == 0 {
            self.room = Some(left);
        }
        lost
    }
}
