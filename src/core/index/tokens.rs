//! Keys for prefixes of real tokens.
//!
//! The hash runs token by token, so a prefix has the same key however an engine cut it into blocks.

use twox_hash::XxHash3_64;

const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A cache salt or a media item: something other than tokens that tells two prefixes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    /// The offset of the first token that the mark affects.
    pub offset: usize,
    hash: u64,
}

impl Mark {
    pub fn new(offset: usize, id: &[u8]) -> Self {
        Self { offset, hash: XxHash3_64::oneshot(id) }
    }
}

/// The rolling hash state at the end of a prefix. It stores no tokens.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    state: u64,
    /// The marks' hashes, summed so that order is irrelevant: engines list the salt after media.
    marks: u64,
    /// The last two marks, to skip repeats: an engine lists a media item in each block it spans.
    recent_marks: [u32; 2],
    tokens: u32,
}

impl Cursor {
    /// The state of an empty prefix. `adapter` is empty for the base model.
    pub fn start(adapter: &str) -> Self {
        let state = XxHash3_64::oneshot(adapter.as_bytes());
        Self { state, marks: 0, recent_marks: [0; 2], tokens: 0 }
    }

    /// Adds a key to `keys` at each multiple of `block_tokens`. `marks` are in order, with offsets
    /// into `tokens`.
    pub fn advance(
        &mut self,
        tokens: &[u32],
        marks: &[Mark],
        block_tokens: u32,
        keys: &mut Vec<u64>,
    ) {
        let mut done = 0;
        for mark in marks.iter().filter(|mark| mark.offset < tokens.len()) {
            self.push(&tokens[done..mark.offset.max(done)], block_tokens, keys);
            done = done.max(mark.offset);
            if !self.recent_marks.contains(&(mark.hash as u32)) {
                self.recent_marks = [self.recent_marks[1], mark.hash as u32];
                self.marks = self.marks.wrapping_add(mark.hash);
            }
        }
        self.push(&tokens[done..], block_tokens, keys);
    }

    /// The prefix's length.
    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    /// The key that ends exactly here, if one does.
    pub fn key(&self, block_tokens: u32) -> Option<u64> {
        self.tokens.is_multiple_of(block_tokens).then_some(self.state ^ self.marks)
    }

    fn push(&mut self, mut tokens: &[u32], block_tokens: u32, keys: &mut Vec<u64>) {
        while !tokens.is_empty() {
            let room = (block_tokens - self.tokens % block_tokens) as usize;
            let (block, rest) = tokens.split_at(room.min(tokens.len()));
            for &token in block {
                self.state =
                    (self.state ^ u64::from(token)).wrapping_mul(MULTIPLIER).rotate_left(29);
            }
            (self.tokens, tokens) = (self.tokens.wrapping_add(block.len() as u32), rest);
            keys.extend(self.key(block_tokens));
        }
    }
}
