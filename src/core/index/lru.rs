//! One endpoint's KV cache, as a least-recently-used set of chained block hashes.
//!
//! Prompts are pinned head first and released tail first, so a block is never evicted before
//! one that follows it. What is held of any prompt is therefore an unbroken prefix, and a lookup
//! can bisect.

#[cfg(test)]
mod tests;
mod tiers;

use std::cell::Cell;

use foldhash::HashMap;
pub use tiers::Held;
use tiers::Tiers;

use super::depths::Depths;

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

impl Node {
    fn blocks(&self) -> usize {
        if self.kind == NodeKind::Filler { self.hash as usize } else { 1 }
    }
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
    /// If set, the list is longer than the cache that it stands for.
    tiers: Option<Box<Tiers>>,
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
            tiers: None,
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
        self.forget_horizons();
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
        self.forget_horizons();
    }

    fn forget_horizons(&mut self) {
        self.tiers.iter().for_each(|tiers| tiers.horizons.set(None));
    }

    fn evict(&mut self) {
        let limit = self.capacity.saturating_add(self.tentative_blocks).min(self.hard_limit);
        loop {
            let oldest = self.nodes[ENDS as usize].newer;
            let is_ancient = || self.tiers.as_ref().is_some_and(|t| t.depths.is_ancient(oldest));
            if oldest == ENDS || self.by_hash.len() + self.filler_blocks <= limit && !is_ancient() {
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
        // The clock goes on, so that earlier stamps stay in the past.
        compact.tiers = self.tiers.take().map(|tiers| {
            let depths = Depths::starting_at(tiers.depths.clock());
            Box::new(Tiers { depths, blocks: tiers.blocks, ..Tiers::default() })
        });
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
        let node @ Node { older, newer, .. } = self.nodes[index as usize];
        if let Some(tiers) = &mut self.tiers {
            tiers.depths.unlink(index, node.blocks());
        }
        self.nodes[older as usize].newer = newer;
        self.nodes[newer as usize].older = older;
    }

    fn link_newest(&mut self, index: u32) {
        let older = std::mem::replace(&mut self.nodes[ENDS as usize].older, index);
        self.nodes[older as usize].newer = index;
        let node = &mut self.nodes[index as usize];
        (node.older, node.newer) = (older, ENDS);
        if let Some(tiers) = &mut self.tiers {
            tiers.depths.link(index, node.blocks(), self.capacity);
        }
    }
}
