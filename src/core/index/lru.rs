//! One endpoint's KV cache, as a least-recently-used set of chained block hashes.
//!
//! Prompts are pinned head first and released tail first, so a block is never evicted before
//! one that follows it. What is held of any prompt is therefore an unbroken prefix, and a lookup
//! can bisect.

use std::cell::Cell;

use foldhash::HashMap;

/// The most that one block costs, with the slack of a table and a vector that double.
pub const BYTES_PER_BLOCK: usize = 96;

/// The node that joins the two ends of the eviction list.
const ENDS: u32 = 0;

#[derive(Clone, Copy, Debug, Default)]
struct Node {
    /// The block's hash or, for filler, the number of blocks that the node stands for.
    hash: u64,
    older: u32,
    newer: u32,
    pins: u32,
    kind: NodeKind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum NodeKind {
    /// No request that holds this block has been accepted yet.
    #[default]
    Tentative,
    Confirmed,
    /// Generated tokens: they take room but can never match.
    Filler,
    Spare,
}

/// The blocks that one request keeps from eviction, head first.
#[derive(Debug, Default)]
#[must_use]
pub struct Pinned(Vec<u32>);

#[derive(Debug)]
pub struct BlockCache {
    by_hash: HashMap<u64, u32>,
    /// The held block that was last looked up. For a hot prefix, it saves two CPU cache misses.
    last_found: Cell<Option<u64>>,
    nodes: Vec<Node>,
    /// The first unused node; the rest follow through `newer`.
    spare: u32,
    filler_blocks: usize,
    pinned_blocks: usize,
    tentative_blocks: usize,
    capacity: usize,
    hard_limit: usize,
    /// If set, a log of the hashes of the blocks that leave the cache.
    pub departures: Option<Vec<u64>>,
}

impl BlockCache {
    pub fn new(capacity: usize) -> Self {
        Self {
            by_hash: HashMap::default(),
            last_found: Cell::new(None),
            nodes: vec![Node::default()],
            spare: ENDS,
            filler_blocks: 0,
            pinned_blocks: 0,
            tentative_blocks: 0,
            capacity,
            hard_limit: usize::MAX,
            departures: None,
        }
    }

    /// Sets the limits. Blocks count against `capacity` only once their request has run, so that a
    /// refused request evicts nothing. All blocks count against `hard_limit`.
    pub fn resize(&mut self, capacity: usize, hard_limit: usize) {
        self.capacity = capacity.min(hard_limit);
        self.hard_limit = hard_limit;
        self.evict();
        if self.pinned_blocks == 0 && self.nodes.len() / 2 > hard_limit {
            self.compact();
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The number of blocks that can match, which leaves out filler.
    pub fn len(&self) -> usize {
        self.by_hash.len()
    }

    pub fn pinned_blocks(&self) -> usize {
        self.pinned_blocks
    }

    /// How many leading blocks are held. A right `guess` costs two lookups instead of a search.
    pub fn matched(&self, blocks: &[u64], guess: usize) -> usize {
        let is_held = |&hash: &u64| {
            let is_held = self.last_found.get() == Some(hash) || self.by_hash.contains_key(&hash);
            if is_held {
                self.last_found.set(Some(hash));
            }
            is_held
        };
        let guess = guess.min(blocks.len());
        if blocks.get(guess).is_some_and(is_held) {
            guess + 1 + blocks[guess + 1..].partition_point(is_held)
        } else if guess == 0 || is_held(&blocks[guess - 1]) {
            guess
        } else if is_held(&blocks[0]) {
            blocks[..guess].partition_point(is_held)
        } else {
            0
        }
    }

    /// How many leading blocks other requests have pinned already.
    pub fn matched_pinned(&self, blocks: &[u64]) -> usize {
        let node = |hash: &u64| self.by_hash.get(hash).map(|&index| &self.nodes[index as usize]);
        blocks.partition_point(|hash| node(hash).is_some_and(|node| node.pins > 0))
    }

    pub fn pin(&mut self, blocks: &[u64]) -> Pinned {
        let mut pinned = Vec::with_capacity(blocks.len().min(self.hard_limit));
        let mut index = ENDS;
        for &hash in blocks {
            // A prompt's blocks mostly lie in a row, which spares a cache miss in the table.
            let is_block = |node: &Node| {
                node.hash == hash && matches!(node.kind, NodeKind::Tentative | NodeKind::Confirmed)
            };
            let held = match self.nodes.get(index as usize + 1).is_some_and(is_block) {
                true => Some(index + 1),
                false => self.by_hash.get(&hash).copied(),
            };
            index = match held {
                Some(index) => {
                    if self.nodes[index as usize].pins == 0 {
                        self.unlink(index);
                    }
                    index
                }
                None if self.pinned_blocks >= self.hard_limit => break,
                None => {
                    let index = self.allocate(Node { hash, ..Node::default() });
                    self.by_hash.insert(hash, index);
                    self.tentative_blocks += 1;
                    index
                }
            };
            let node = &mut self.nodes[index as usize];
            self.pinned_blocks += usize::from(node.pins == 0);
            node.pins += 1;
            pinned.push(index);
            // Held blocks come first, so this cannot evict one that is about to be pinned.
            if self.nodes[index as usize].kind == NodeKind::Tentative {
                self.evict();
            }
        }
        Pinned(pinned)
    }

    /// Unpins a request that ran. Its blocks stay, and `filler` blocks stand for its output.
    pub fn release(&mut self, pinned: Pinned, filler: usize) {
        if filler > 0 {
            let hash = filler as u64;
            let index = self.allocate(Node { hash, kind: NodeKind::Filler, ..Node::default() });
            self.filler_blocks += filler;
            self.link_newest(index);
        }
        for &index in &pinned.0 {
            let kind = std::mem::replace(&mut self.nodes[index as usize].kind, NodeKind::Confirmed);
            self.tentative_blocks -= usize::from(kind == NodeKind::Tentative);
        }
        self.withdraw(pinned);
    }

    /// Unpins a request that never ran, and drops the blocks that no other request brought.
    pub fn withdraw(&mut self, pinned: Pinned) {
        for &index in pinned.0.iter().rev() {
            let node = &mut self.nodes[index as usize];
            node.pins -= 1;
            if node.pins == 0 {
                self.pinned_blocks -= 1;
                match node.kind {
                    NodeKind::Tentative => {
                        self.tentative_blocks -= 1;
                        self.free(index);
                    }
                    _ => self.link_newest(index),
                }
            }
        }
        self.evict();
    }

    fn evict(&mut self) {
        let limit = self.capacity.saturating_add(self.tentative_blocks).min(self.hard_limit);
        while self.by_hash.len() + self.filler_blocks > limit {
            let oldest = self.nodes[ENDS as usize].newer;
            if oldest == ENDS {
                break;
            }
            self.unlink(oldest);
            self.free(oldest);
        }
    }

    /// Gives memory back after the limit has shrunk. Nothing may be pinned.
    fn compact(&mut self) {
        let mut compact = Self { hard_limit: self.hard_limit, ..Self::new(self.capacity) };
        (compact.filler_blocks, compact.departures) = (self.filler_blocks, self.departures.take());
        let mut index = self.nodes[ENDS as usize].newer;
        while index != ENDS {
            let node = self.nodes[index as usize];
            let moved = compact.allocate(node);
            compact.link_newest(moved);
            if node.kind != NodeKind::Filler {
                compact.by_hash.insert(node.hash, moved);
            }
            index = node.newer;
        }
        *self = compact;
    }

    fn allocate(&mut self, node: Node) -> u32 {
        if self.spare == ENDS {
            self.nodes.push(node);
            return self.nodes.len() as u32 - 1;
        }
        let index = self.spare;
        self.spare = std::mem::replace(&mut self.nodes[index as usize], node).newer;
        index
    }

    fn free(&mut self, index: u32) {
        let node = &mut self.nodes[index as usize];
        if node.kind == NodeKind::Filler {
            self.filler_blocks -= node.hash as usize;
        } else {
            self.by_hash.remove(&node.hash);
            self.departures.iter_mut().for_each(|departures| departures.push(node.hash));
            self.last_found.get_mut().take_if(|found| *found == node.hash);
        }
        (node.kind, node.newer) = (NodeKind::Spare, self.spare);
        self.spare = index;
    }

    fn unlink(&mut self, index: u32) {
        let Node { older, newer, .. } = self.nodes[index as usize];
        self.nodes[older as usize].newer = newer;
        self.nodes[newer as usize].older = older;
    }

    fn link_newest(&mut self, index: u32) {
        let older = std::mem::replace(&mut self.nodes[ENDS as usize].older, index);
        self.nodes[older as usize].newer = index;
        let node = &mut self.nodes[index as usize];
        (node.older, node.newer) = (older, ENDS);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// A chain that shares its first blocks with any other whose `path` starts alike.
    fn chain(path: &[u8]) -> Vec<u64> {
        let link = |last: &mut u64, step: &u8| {
            *last = *last * 8 + u64::from(*step);
            Some(*last)
        };
        path.iter().scan(1, link).collect()
    }

    fn serve(cache: &mut BlockCache, blocks: &[u64], filler: usize) {
        let pinned = cache.pin(blocks);
        cache.release(pinned, filler);
    }

    #[test]
    fn the_oldest_prompt_loses_its_tail_first() {
        let (old, new) = (chain(&[1; 4]), chain(&[2; 4]));
        let mut cache = BlockCache::new(6);
        serve(&mut cache, &old, 0);
        serve(&mut cache, &new, 0);
        assert_eq!((cache.matched(&old, 0), cache.matched(&new, 0)), (2, 4));
    }

    #[test]
    fn generated_tokens_take_room() {
        let (old, new) = (chain(&[1; 4]), chain(&[2]));
        let mut cache = BlockCache::new(6);
        serve(&mut cache, &old, 0);
        serve(&mut cache, &new, 4);
        assert_eq!((cache.matched(&old, 0), cache.matched(&new, 0)), (1, 1));
    }

    #[test]
    fn a_refused_request_loses_only_its_new_blocks() {
        let mut cache = BlockCache::new(10);
        serve(&mut cache, &chain(&[1, 1]), 0);
        let refused = cache.pin(&chain(&[1; 5]));
        serve(&mut cache, &chain(&[1, 1, 1, 2]), 0);
        cache.withdraw(refused);
        assert_eq!((cache.matched(&chain(&[1; 5]), 0), cache.len()), (3, 4));
    }

    #[test]
    fn a_refused_request_evicts_nothing_however_long() {
        let mut cache = BlockCache::new(4);
        serve(&mut cache, &chain(&[1; 4]), 0);
        let refused = cache.pin(&chain(&[2; 20]));
        cache.withdraw(refused);
        assert_eq!(cache.matched(&chain(&[1; 4]), 0), 4);
    }

    #[test]
    fn pins_outlast_the_capacity_but_not_the_hard_limit() {
        let mut cache = BlockCache::new(0);
        cache.resize(2, 5);
        let pinned = cache.pin(&chain(&[1; 9]));
        assert_eq!(cache.len(), 5);
        cache.release(pinned, 0);
        assert_eq!(cache.len(), 2);
    }

    #[test]
    fn a_lower_limit_gives_memory_back() {
        let blocks = chain(&[1; 20]);
        let mut cache = BlockCache::new(100);
        serve(&mut cache, &blocks, 0);
        cache.resize(100, 3);
        assert_eq!((cache.matched(&blocks, 0), cache.nodes.len()), (3, 4));
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn what_is_held_is_always_an_unbroken_prefix(
            steps in prop::collection::vec(
                (prop::collection::vec(0..2u8, 0..8), 0..4u8, 0..12usize), 1..60),
        ) {
            let mut cache = BlockCache::new(10);
            let mut open = Vec::new();
            for (path, action, number) in &steps {
                match action {
                    0 | 1 => open.push(cache.pin(&chain(path))),
                    _ if open.is_empty() => cache.resize(*number, number + 4),
                    2 => cache.release(open.swap_remove(number % open.len()), number / 4),
                    _ => cache.withdraw(open.swap_remove(number % open.len())),
                }
                prop_assert!(cache.len() <= (cache.capacity + cache.tentative_blocks).max(cache.pinned_blocks));
                for blocks in steps.iter().map(|step| chain(&step.0)) {
                    let held = blocks.iter().filter(|hash| cache.by_hash.contains_key(hash));
                    prop_assert_eq!(cache.matched(&blocks, *number), held.count());
                }
            }
            open.into_iter().for_each(|pinned| cache.withdraw(pinned));
            prop_assert_eq!(cache.pinned_blocks, 0);
        }
    }
}
