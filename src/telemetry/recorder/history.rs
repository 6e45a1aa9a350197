//! Turns requests into lines of a trace, by remembering the blocks of recent prompts.
//!
//! A trace has one id for each 512 real tokens, but prompts are hashed by bytes. So each block
//! keeps the token offset that it was given when first seen, and prompts that share bytes then
//! share ids, whatever their own ratios of bytes to tokens.

use std::{
    hash::{BuildHasher as _, Hash, RandomState},
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use lru::LruCache;
use serde::Serialize;

/// The size of the blocks that are hashed, in estimated tokens.
pub const BLOCK_TOKENS: u32 = 128;
const TOKENS_PER_ID: u32 = 512;
/// Few enough that an id survives tools which read every number as a double.
const ID_BITS: u32 = 48;
const MAX_BLOCKS: NonZeroUsize = NonZeroUsize::new(400_000).unwrap();
const MAX_SESSIONS: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
/// Clients rewrite the end of their history. A turn may replace this many blocks, or a tenth.
const REWRITTEN_BLOCKS: usize = 6;
/// A shadow may hear of a reply's end after it has heard of the next request.
const OVERLAP: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct Turn {
    /// Chained hashes. There is at least one, and the last block may be short.
    pub blocks: Vec<u64>,
    pub estimated_tokens: u32,
    pub input_tokens: u32,
    pub output_tokens: u32,
    pub finish_reason: Option<&'static str>,
    /// The arrival, by the wall clock.
    pub since_epoch: Duration,
    pub arrived_at: Instant,
    pub ended_at: Instant,
}

/// Times are in milliseconds.
#[derive(Debug, Serialize)]
pub struct Line {
    session_id: String,
    timestamp: u128,
    delay: u128,
    input_length: u32,
    output_length: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    finish_reason: Option<&'static str>,
    hash_ids: Vec<u64>,
}

/// Sessions are numbered from 1.
type Session = NonZeroUsize;

#[derive(Clone, Copy)]
struct Block {
    /// The prompt's tokens up to the end of this block.
    end: u32,
    /// `None` once two sessions have sent it, as with a system prompt. It then identifies neither.
    owner: Option<Session>,
}

struct LastTurn {
    blocks: usize,
    last_block: u64,
    estimated_tokens: u32,
    ended_at: Instant,
}

pub struct History {
    /// SipHash with a random key. Known prompts do not reveal the key, so others cannot be guessed.
    salt: RandomState,
    blocks: LruCache<u64, Block>,
    sessions: LruCache<Session, LastTurn>,
    next_session: Session,
}

impl History {
    pub fn new() -> Self {
        Self {
            salt: RandomState::new(),
            blocks: LruCache::sparse(MAX_BLOCKS),
            sessions: LruCache::sparse(MAX_SESSIONS),
            next_session: Session::MIN,
        }
    }

    /// Turns are added as they end.
    pub fn add(&mut self, turn: &Turn) -> Line {
        let (&last_block, whole_blocks) = turn.blocks.split_last().expect("a turn has a block");
        let known: Vec<_> = whole_blocks
            .iter()
            .map_while(|hash| self.blocks.peek(hash).copied())
            .take_while(|block| block.end <= turn.input_tokens)
            .collect();
        let (session, delay) =
            self.continued_by(turn, &known).unwrap_or_else(|| (self.new_session(), Duration::ZERO));
        let ends = block_ends(turn, &known);
        for (at, (&hash, &end)) in whole_blocks.iter().zip(&ends).enumerate() {
            let is_own = known.get(at).is_none_or(|block| block.owner == Some(session));
            self.blocks.put(hash, Block { end, owner: is_own.then_some(session) });
        }
        let Turn { estimated_tokens, ended_at, .. } = *turn;
        let blocks = turn.blocks.len();
        self.sessions.put(session, LastTurn { blocks, last_block, estimated_tokens, ended_at });
        Line {
            session_id: format!("s{:012x}", self.salted(session)),
            timestamp: turn.since_epoch.as_millis(),
            delay: delay.as_millis(),
            input_length: turn.input_tokens,
            output_length: turn.output_tokens,
            finish_reason: turn.finish_reason,
            hash_ids: self.ids(turn, &ends),
        }
    }

    /// The session whose last turn this one extends or repeats, and the pause between the two.
    fn continued_by(&self, turn: &Turn, known: &[Block]) -> Option<(Session, Duration)> {
        let session = known.last()?.owner?;
        let last = self.sessions.peek(&session)?;
        let keeps_history = known.len() + REWRITTEN_BLOCKS.max(last.blocks / 10) >= last.blocks;
        let grows_or_repeats = turn.estimated_tokens > last.estimated_tokens
            || turn.blocks.last() == Some(&last.last_block);
        let comes_after = turn.arrived_at + OVERLAP >= last.ended_at;
        (keeps_history && grows_or_repeats && comes_after)
            .then(|| (session, turn.arrived_at.saturating_duration_since(last.ended_at)))
    }

    fn new_session(&mut self) -> Session {
        let next = self.next_session.saturating_add(1);
        std::mem::replace(&mut self.next_session, next)
    }

    /// Each id stands for the block in which its tokens end, and so for all the text before.
    fn ids(&self, turn: &Turn, ends: &[u32]) -> Vec<u64> {
        let mut block = 0;
        let id = |number: u32| {
            let end = (number * TOKENS_PER_ID).min(turn.input_tokens);
            while ends[block] < end {
                block += 1;
            }
            self.salted((turn.blocks[block], end))
        };
        (1..=turn.input_tokens.div_ceil(TOKENS_PER_ID)).map(id).collect()
    }

    fn salted(&self, value: impl Hash) -> u64 {
        self.salt.hash_one(value) >> (u64::BITS - ID_BITS)
    }
}

/// The token offset at which each block ends. The new tokens are spread evenly over the new text,
/// and the last block ends at `input_tokens`.
fn block_ends(turn: &Turn, known: &[Block]) -> Vec<u32> {
    let start = known.last().map_or(0, |block| block.end);
    let new_tokens = u64::from(turn.input_tokens - start);
    let new_text = turn.estimated_tokens.saturating_sub(known.len() as u32 * BLOCK_TOKENS).max(1);
    let end_of_new = |number: usize| {
        let text = (number as u32 * BLOCK_TOKENS).min(new_text);
        start + (new_tokens * u64::from(text) / u64::from(new_text)) as u32
    };
    let new_ends = (1..turn.blocks.len() - known.len()).map(end_of_new);
    known.iter().map(|block| block.end).chain(new_ends).chain([turn.input_tokens]).collect()
}

#[cfg(test)]
mod tests;
