//! How deep each block lies in a least-recently-used list: how many blocks were used after it.
//!
//! An engine holds a block exactly if that is less than its capacity. So one list tells what a
//! cache of any size would hold, and the size can be learned, and changed, without losing anything.

use std::collections::VecDeque;

/// Depths are exact to within about this share of the list.
const PRECISION: usize = 64;
const MAX_STRATA: usize = 4 * PRECISION;

/// A moment on a clock that ticks once for each block that is used.
pub type Stamp = u64;

/// The blocks whose stamps run from `from` to the next stratum's.
#[derive(Clone, Copy, Debug)]
struct Stratum {
    from: Stamp,
    blocks: usize,
}

#[derive(Debug, Default)]
pub(super) struct Depths {
    /// The low half of each node's stamp.
    stamps: Vec<u32>,
    clock: Stamp,
    /// Oldest first.
    strata: VecDeque<Stratum>,
    /// The stratum that a block last left. The next block of its prompt is likely there too.
    last_left: usize,
}

impl Depths {
    pub fn starting_at(clock: Stamp) -> Self {
        Self { clock, ..Self::default() }
    }

    pub fn clock(&self) -> Stamp {
        self.clock
    }

    pub fn stamp_of(&self, node: u32) -> Stamp {
        self.clock - u64::from((self.clock as u32).wrapping_sub(self.stamps[node as usize]))
    }

    /// Whether a node must leave before half of its stamp no longer tells its age.
    pub fn is_ancient(&self, node: u32) -> bool {
        self.clock - self.stamp_of(node) > 1 << 31
    }

    /// Makes a node of this many blocks the newest, in a list of up to `capacity`.
    pub fn link(&mut self, node: u32, blocks: usize, capacity: usize) {
        if self.stamps.len() <= node as usize {
            self.stamps.resize(node as usize + 1, 0);
        }
        self.stamps[node as usize] = self.clock as u32;
        match self.strata.back_mut() {
            Some(newest) if self.clock - newest.from <= (capacity / PRECISION / 2) as u64 => {
                newest.blocks += blocks;
            }
            _ => {
                self.merge_if_many();
                self.strata.push_back(Stratum { from: self.clock, blocks });
            }
        }
        self.clock += blocks as u64;
    }

    pub fn unlink(&mut self, node: u32, blocks: usize) {
        let stamp = self.stamp_of(node);
        let is_there =
            |at| self.strata.get(at).is_some_and(|s| s.from <= stamp && stamp < self.end_of(at));
        if !is_there(self.last_left) {
            self.last_left = self.strata.partition_point(|stratum| stratum.from <= stamp) - 1;
        }
        self.strata[self.last_left].blocks -= blocks;
    }

    /// The number of blocks that are no older than each of `stamps`, which must not rise.
    pub fn depths_of(&self, stamps: impl Iterator<Item = Stamp>) -> impl Iterator<Item = usize> {
        let (mut unseen, mut above) = (self.strata.len(), 0);
        stamps.map(move |stamp| {
            while let Some(at) = unseen.checked_sub(1) {
                let (Stratum { from, blocks }, end) = (self.strata[at], self.end_of(at));
                if from < stamp {
                    return above
                        + (blocks as u64 * end.saturating_sub(stamp) / (end - from)) as usize;
                }
                (unseen, above) = (at, above + blocks);
            }
            above
        })
    }

    /// The oldest stamp among the newest `depth` blocks; 0 if there are no more than that.
    pub fn stamp_at(&self, mut depth: usize) -> Stamp {
        for (at, &Stratum { from, blocks }) in self.strata.iter().enumerate().rev() {
            if blocks > depth {
                let end = self.end_of(at);
                return end - (end - from) * depth as u64 / blocks as u64;
            }
            depth -= blocks;
        }
        0
    }

    fn end_of(&self, at: usize) -> Stamp {
        self.strata.get(at + 1).map_or(self.clock, |next| next.from)
    }

    fn merge_if_many(&mut self) {
        if self.strata.len() < MAX_STRATA {
            return;
        }
        let most = self.strata.iter().map(|stratum| stratum.blocks).sum::<usize>() / PRECISION;
        let mut merged = VecDeque::<Stratum>::with_capacity(MAX_STRATA);
        for stratum in self.strata.drain(..) {
            match merged.back_mut() {
                Some(older) if older.blocks + stratum.blocks <= most => {
                    older.blocks += stratum.blocks
                }
                _ => merged.push_back(stratum),
            }
        }
        self.strata = merged;
    }
}
