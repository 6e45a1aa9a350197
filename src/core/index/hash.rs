//! Chained block hashes: each one stands for its block and everything before it.
//!
//! The hashes have a fixed seed and do not depend on the CPU, so that processes can compare them.

use twox_hash::XxHash3_64;

use crate::core::payload::{BYTES_PER_TOKEN, Piece, Prompt};

/// Media can claim any number of tokens with a few bytes, so hashing stops after this many.
const MAX_MEDIA_TOKENS: usize = 1 << 20;

/// Hashes the prompt's first `max_blocks` blocks. The last block may be short.
pub fn hash_blocks(
    prompt: &Prompt,
    model: &str,
    salt: &[u8],
    block_tokens: u32,
    max_blocks: usize,
) -> Vec<u64> {
    let block_tokens = block_tokens as usize;
    let mut media_budget = MAX_MEDIA_TOKENS;
    let likely_blocks = (prompt.tokens() as usize).min(MAX_MEDIA_TOKENS).div_ceil(block_tokens);
    let mut chain = Chain {
        last: XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(model.as_bytes()), salt),
        block_bytes: block_tokens * BYTES_PER_TOKEN,
        partial: Vec::new(),
        hashes: Vec::with_capacity(likely_blocks.min(max_blocks)),
    };
    for piece in prompt.pieces() {
        match piece {
            Piece::Text(text) => {
                chain.push(&text[..text.len().min(max_blocks.saturating_mul(chain.block_bytes))])
            }
            Piece::Media { hash, tokens } => {
                let tokens = media_budget.min(tokens as usize);
                chain.push_media(hash, tokens);
                media_budget -= tokens;
            }
        }
        if chain.hashes.len() >= max_blocks || media_budget == 0 {
            break;
        }
    }
    if !chain.partial.is_empty() {
        chain.seal_partial();
    }
    chain.hashes.truncate(max_blocks);
    chain.hashes.shrink_to_fit();
    chain.hashes
}

struct Chain {
    last: u64,
    block_bytes: usize,
    partial: Vec<u8>,
    hashes: Vec<u64>,
}

impl Chain {
    fn push(&mut self, mut bytes: &[u8]) {
        if !self.partial.is_empty() {
            let (head, rest) =
                bytes.split_at(bytes.len().min(self.block_bytes - self.partial.len()));
            self.partial.extend_from_slice(head);
            if self.partial.len() < self.block_bytes {
                return;
            }
            self.seal_partial();
            bytes = rest;
        }
        let blocks = bytes.chunks_exact(self.block_bytes);
        self.partial.extend_from_slice(blocks.remainder());
        blocks.for_each(|block| self.link(XxHash3_64::oneshot(block)));
    }

    /// Media takes as much room as its tokens would, so that every block weighs the same.
    fn push_media(&mut self, hash: u64, tokens: usize) {
        const PADDING: [u8; 1024] = [0; 1024];
        let length = tokens * BYTES_PER_TOKEN;
        let head = &hash.to_le_bytes()[..length.min(8)];
        self.push(head);
        for start in (head.len()..length).step_by(PADDING.len()) {
            self.push(&PADDING[..PADDING.len().min(length - start)]);
        }
    }

    fn seal_partial(&mut self) {
        self.link(XxHash3_64::oneshot(&self.partial));
        self.partial.clear();
    }

    /// Seeding with the block itself would make XXH3 derive a new secret for each block.
    fn link(&mut self, block_hash: u64) {
        self.last = XxHash3_64::oneshot_with_seed(self.last, &block_hash.to_le_bytes());
        self.hashes.push(self.last);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::core::payload::{Api, Request};

    fn blocks(input: Value, model: &str, salt: &str) -> Vec<u64> {
        let body = serde_json::to_vec(&input).unwrap();
        let request = Request::scan(Api::Responses, &body).unwrap();
        hash_blocks(&request.prompt, model, salt.as_bytes(), 64, usize::MAX)
    }

    fn shared(a: &[u64], b: &[u64]) -> usize {
        a.iter().filter(|hash| b.contains(hash)).count()
    }

    #[test]
    fn only_blocks_before_a_difference_match() {
        let with_middle = |middle| json!({"input": "a".repeat(600) + middle + &"b".repeat(600)});
        let (x, y) = (blocks(with_middle("x"), "m", ""), blocks(with_middle("y"), "m", ""));
        assert_eq!((x.len(), shared(&x, &y)), (5, 2));
    }

    #[test]
    fn blocks_run_across_fields() {
        let split = json!({"input": "b".repeat(500), "instructions": "a".repeat(300)});
        let joined = json!({"input": "a".repeat(300) + &"b".repeat(500)});
        assert_eq!(blocks(split, "m", ""), blocks(joined, "m", ""));
    }

    #[test]
    fn model_and_salt_each_separate_prompts() {
        let keyed = |model, salt| blocks(json!({"input": "a".repeat(600)}), model, salt);
        for (model, salt) in [("ab2", ""), ("ab", "s"), ("a", "b")] {
            assert_eq!(shared(&keyed("ab", ""), &keyed(model, salt)), 0);
        }
    }

    #[test]
    fn media_takes_the_room_of_its_tokens_up_to_a_bound() {
        let videos = |url, count| json!({"input": vec![json!({"video_url": url}); count]});
        let (cat, dog) = (blocks(videos("cat", 1), "m", ""), blocks(videos("dog", 1), "m", ""));
        assert_eq!((cat.len(), shared(&cat, &dog)), (4501_usize.div_ceil(64), 0));
        let many = blocks(videos("cat", 5000), "m", "");
        assert_eq!(many.len(), (MAX_MEDIA_TOKENS + 234).div_ceil(64));
    }
}
