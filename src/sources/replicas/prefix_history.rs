//! The blocks seen in the stream, so that a prompt can be sent as its new blocks alone.
//!
//! Every replica reads every entry, its own too, so all agree on this. Positions in the stream
//! are byte offsets. Only a few blocks are indexed, so this takes little more than the stream does.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::{store::EntryId, wire::Prefix};

/// The least size that an entry counts as, so that the byte limit also bounds the entry count.
pub const LEAST_ENTRY_BYTES: u64 = 512;
/// One block in this many is indexed.
const STRIDE: usize = 16;

/// The blocks that one dispatch announced.
#[derive(Debug)]
struct Run {
    /// The number of blocks before these, and of the run that holds the last of them.
    depth: usize,
    parent: u64,
    hashes: Box<[u64]>,
    /// The offset of its entry, and of the oldest entry that is needed to rebuild its prefix.
    offset: u64,
    rooted_at: u64,
}

impl Run {
    /// The blocks that can be looked up. A conversation goes on from one of the last two, since the
    /// very last is usually short.
    fn indexed(&self) -> impl Iterator<Item = u64> {
        let regular = self.hashes.iter().skip(STRIDE - 1 - self.depth % STRIDE).step_by(STRIDE);
        regular.chain(self.hashes.iter().rev().take(2)).copied()
    }

    /// Whether a prefix of `blocks` blocks that ends in `hash` ends within this run.
    fn holds(&self, blocks: usize, hash: u64) -> bool {
        blocks.checked_sub(self.depth + 1).and_then(|at| self.hashes.get(at)) == Some(&hash)
    }
}

#[derive(Debug, Default)]
pub struct PrefixHistory {
    size: u64,
    /// The entries that the stream is to keep, each with its offset.
    entries: VecDeque<(EntryId, u64)>,
    end: u64,
    /// The runs of those entries. They are numbered in order, from `first_run`.
    runs: VecDeque<Run>,
    first_run: u64,
    /// For each indexed block, the run that holds it and has the newest root.
    index: HashMap<u64, u64>,
}

impl PrefixHistory {
    pub fn new(size: u64) -> Self {
        Self { size, ..Self::default() }
    }

    pub fn note_entry(&mut self, id: EntryId, bytes: usize) {
        self.entries.push_back((id, self.end));
        self.end += LEAST_ENTRY_BYTES.max(bytes as u64);
        let start = self.end.saturating_sub(self.size);
        while self.entries.len() > 1 && self.start() < start {
            self.entries.pop_front();
        }
        while let Some(run) = self.runs.pop_front_if(|run| run.offset < start) {
            for hash in run.indexed() {
                if self.index.get(&hash) == Some(&self.first_run) {
                    self.index.remove(&hash);
                }
            }
            self.first_run += 1;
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
        let is_known = |hash: &u64| self.root_of(*hash).is_some_and(|at| at >= oldest);
        let (strides, _) = hashes.as_chunks::<STRIDE>();
        let whole = STRIDE * strides.partition_point(|stride| is_known(&stride[STRIDE - 1]));
        let rest = hashes[whole..].iter().take(STRIDE - 1).rposition(is_known);
        whole + rest.map_or(0, |last| last + 1)
    }

    /// Records the new blocks of a prefix in the last entry, if the blocks before them are known.
    pub fn learn(&mut self, prefix: &Prefix) {
        let Some(&(_, offset)) = self.entries.back().filter(|_| !prefix.hashes.is_empty()) else {
            return;
        };
        let (parent, rooted_at) = match self.find_known(prefix) {
            Some((number, run)) => (number, run.rooted_at),
            None if prefix.known_blocks == 0 => (0, offset),
            None => return,
        };
        let (depth, hashes) = (prefix.known_blocks as usize, prefix.hashes.as_slice().into());
        let run = Run { depth, parent, hashes, offset, rooted_at };
        let number = self.first_run + self.runs.len() as u64;
        for hash in run.indexed() {
            if self.root_of(hash).is_none_or(|at| at <= rooted_at) {
                self.index.insert(hash, number);
            }
        }
        self.runs.push_back(run);
    }

    /// All of a prefix's block hashes, from the first. `None` if a leading block is unknown.
    pub fn expand(&self, prefix: &Prefix) -> Option<Vec<u64>> {
        let (mut parts, mut blocks) = (vec![&prefix.hashes[..]], prefix.known_blocks as usize);
        let mut next = self.find_known(prefix).map(|(_, run)| run);
        while blocks > 0 {
            let run = next?;
            parts.push(&run.hashes[..blocks - run.depth]);
            (blocks, next) = (run.depth, self.run(run.parent));
        }
        parts.reverse();
        Some(parts.concat())
    }

    /// The run that holds a prefix's last known block, and its number.
    fn find_known(&self, prefix: &Prefix) -> Option<(u64, &Run)> {
        let blocks = Some(prefix.known_blocks as usize).filter(|&blocks| blocks > 0)?;
        let indexed = self.index.get(&prefix.last_known).copied();
        // The first release may name any block, so an unindexed one is searched for.
        let all = (self.first_run..self.first_run + self.runs.len() as u64).rev();
        let mut runs = indexed.into_iter().chain(all).filter_map(|n| Some((n, self.run(n)?)));
        runs.find(|(_, run)| {
            run.rooted_at + self.size >= self.end && run.holds(blocks, prefix.last_known)
        })
    }

    fn run(&self, number: u64) -> Option<&Run> {
        self.runs.get(number.checked_sub(self.first_run)? as usize)
    }

    fn root_of(&self, hash: u64) -> Option<u64> {
        Some(self.run(*self.index.get(&hash)?)?.rooted_at)
    }

    fn start(&self) -> u64 {
        self.entries.front().map_or(self.end, |&(_, position)| position)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use twox_hash::XxHash3_64;

    use super::*;
    use crate::testing::seeded;

    const SIZE: u64 = 16 << 10;

    fn sent_after(known: usize, chain: &[u64]) -> Prefix {
        let (known, rest) = chain.split_at(known);
        let (known_blocks, last_known) = (known.len() as u32, known.last().copied().unwrap_or(0));
        Prefix { known_blocks, last_known, hashes: rest.to_vec(), ..Prefix::default() }
    }

    proptest! {
        #![proptest_config(seeded(64))]

        /// Each prompt shares some blocks with the one before it. A writer of the first release
        /// names the last of those, indexed or not.
        #[test]
        fn every_prefix_is_rebuilt_from_a_history_of_bounded_size(
            prompts in prop::collection::vec((0..200usize, 1..100usize, any::<bool>()), 200),
        ) {
            let (mut history, mut chain) = (PrefixHistory::new(SIZE), Vec::new());
            for (number, (shared, new, is_first_release)) in (0..).zip(prompts) {
                let is_recent = history.known_blocks(&chain) == chain.len();
                chain.truncate(shared);
                let shared = chain.len();
                let block = |at| XxHash3_64::oneshot(format!("{number} {at}").as_bytes());
                chain.extend((0..new).map(block));
                let known = history.known_blocks(&chain);
                prop_assert!(known <= shared && (!is_recent || shared - known < STRIDE));

                let prefix = sent_after(if is_first_release && is_recent { shared } else { known }, &chain);
                history.note_entry(EntryId { milliseconds: 1, number }, 8 * prefix.hashes.len());
                history.learn(&prefix);
                prop_assert_eq!(history.expand(&prefix), Some(chain.clone()));
                let held: usize = history.runs.iter().map(|run| run.hashes.len()).sum();
                prop_assert!(8 * held as u64 <= SIZE);
                prop_assert!(history.index.len() <= held / STRIDE + 3 * history.runs.len());
            }
        }
    }
}
