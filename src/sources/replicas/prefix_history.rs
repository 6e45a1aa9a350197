//! The blocks seen in the stream, so that a prompt can be sent as its new blocks alone.
//!
//! Every replica reads every entry, its own too, so all agree on this. Positions in the stream
//! are byte offsets.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::{store::EntryId, wire::Prefix};

/// The least size that an entry counts as, so that the byte limit also bounds the entry count.
pub const LEAST_ENTRY_BYTES: u64 = 512;

#[derive(Clone, Copy, Debug)]
struct Block {
    parent: u64,
    /// The offset of the oldest entry that is needed to rebuild this block's prefix.
    rooted_at: u64,
}

#[derive(Debug)]
pub struct PrefixHistory {
    size: u64,
    /// The entries that the stream is to keep, each with its offset.
    entries: VecDeque<(EntryId, u64)>,
    end: u64,
    blocks: HashMap<u64, Block>,
    swept_at: u64,
}

impl PrefixHistory {
    pub fn new(size: u64) -> Self {
        Self { size, entries: VecDeque::new(), end: 0, blocks: HashMap::default(), swept_at: 0 }
    }

    pub fn note_entry(&mut self, id: EntryId, bytes: usize) {
        self.entries.push_back((id, self.end));
        self.end += LEAST_ENTRY_BYTES.max(bytes as u64);
        let start = self.end.saturating_sub(self.size);
        while self.entries.len() > 1 && self.start() < start {
            self.entries.pop_front();
        }
        if self.end - self.swept_at > self.size / 4 {
            self.swept_at = self.end;
            self.blocks.retain(|_, block| block.rooted_at >= start);
        }
    }

    /// Forgets the entries before `first`, where the store's stream now begins.
    pub fn note_first(&mut self, first: EntryId) {
        while self.entries.pop_front_if(|(id, _)| *id < first).is_some() {}
    }

    pub fn first_to_keep(&self) -> Option<EntryId> {
        self.entries.front().map(|&(id, _)| id)
    }

    /// How many leading blocks need not be sent. Once their announcement is in the stream's older
    /// half they are sent again, so a new replica can read all of the newer half.
    pub fn known_blocks(&self, hashes: &[u64]) -> usize {
        let oldest = self.start().max(self.end.saturating_sub(self.size / 2));
        hashes.partition_point(|hash| self.blocks.get(hash).is_some_and(|b| b.rooted_at >= oldest))
    }

    /// Records the new blocks of a prefix in the last entry, if the blocks before them are known.
    pub fn learn(&mut self, prefix: &Prefix) {
        let rooted_at = match prefix.known_blocks {
            0 => self.entries.back().map(|&(_, position)| position),
            _ => self.blocks.get(&prefix.last_known).map(|block| block.rooted_at),
        };
        let Some(rooted_at) = rooted_at else { return };
        let mut parent = prefix.last_known;
        for &hash in &prefix.hashes {
            let block = self.blocks.entry(hash).or_insert(Block { parent, rooted_at });
            (block.rooted_at, parent) = (block.rooted_at.max(rooted_at), hash);
        }
    }

    /// All of a prefix's block hashes, from the first. `None` if a leading block is unknown.
    pub fn expand(&self, prefix: &Prefix) -> Option<Vec<u64>> {
        let known =
            Some(prefix.known_blocks as usize).filter(|&known| known <= self.blocks.len())?;
        let (mut hashes, mut hash) = (vec![0; known], prefix.last_known);
        for slot in hashes.iter_mut().rev() {
            (*slot, hash) = (hash, self.blocks.get(&hash)?.parent);
        }
        hashes.extend(&prefix.hashes);
        Some(hashes)
    }

    fn start(&self) -> u64 {
        self.entries.front().map_or(self.end, |&(_, position)| position)
    }
}
