//! The mock's tokenizer: each token is the same number of bytes.

use super::BLOCK_TOKENS;
use crate::cmd::lab::TokenLength;
use crate::core::{
    index::hash_blocks,
    payload::{BYTES_PER_TOKEN, Piece, Prompt, Request},
};

const VOCABULARY: u32 = 150_000;

#[derive(Clone, Copy, Debug)]
pub struct Tokenizer {
    block_bytes: usize,
}

impl Tokenizer {
    pub fn new(length: TokenLength) -> Self {
        Self { block_bytes: (length.bytes() * f64::from(BLOCK_TOKENS)) as usize }
    }

    pub fn count(self, prompt: &Prompt) -> u32 {
        let bytes_of = |piece| match piece {
            Piece::Text(text) => text.len(),
            Piece::Media { tokens, .. } => tokens as usize * BYTES_PER_TOKEN,
        };
        let bytes: usize = prompt.pieces().map(bytes_of).sum();
        (bytes * BLOCK_TOKENS as usize).div_ceil(self.block_bytes).try_into().unwrap_or(u32::MAX)
    }

    /// The hashes of the prompt's whole blocks.
    pub fn blocks(self, Request { prompt, model, cache_salt, .. }: &Request) -> Vec<u64> {
        let whole_blocks = (self.count(prompt) / BLOCK_TOKENS) as usize;
        let estimated_block_tokens = (self.block_bytes / BYTES_PER_TOKEN) as u32;
        hash_blocks(prompt, model, cache_salt, estimated_block_tokens, whole_blocks)
    }

    pub fn ids(self, prompt: &Prompt) -> Vec<u32> {
        let mut bytes = Vec::<u8>::new();
        for piece in prompt.pieces() {
            match piece {
                Piece::Text(text) => bytes.extend(text),
                Piece::Media { hash, tokens } => {
                    let length = tokens as usize * BYTES_PER_TOKEN;
                    bytes.extend(hash.to_le_bytes().iter().cycle().take(length));
                }
            }
        }
        let start =
            |token: usize| bytes.len().min(token * self.block_bytes / BLOCK_TOKENS as usize);
        let id = |token| {
            let text = bytes[start(token)..start(token + 1)].iter();
            text.fold(0, |id, &byte| (id * 257 + u32::from(byte)) % VOCABULARY)
        };
        (0..self.count(prompt) as usize).map(id).collect()
    }
}
