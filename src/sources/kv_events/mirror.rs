//! One publisher's blocks, by its own hashes. It turns events into changes to our keys.

use std::{cmp::Reverse, sync::Arc};

use foldhash::HashMap;
use twox_hash::XxHash3_64;

use super::{
    decode::{Event, ExtraKey, Hash, Kind},
    groups::Groups,
};
use crate::core::index::{Copies, Cursor, ExactSpec, KeyChange, Mark};
use crate::telemetry::Unindexed;

/// Finding the oldest blocks takes a pass over all, so each pass frees this part of the room.
const EVICTED_PART: usize = 8;
const MAX_OWNERS_PER_BLOCK: usize = 8;

struct Block {
    end: Cursor,
    /// The keys that end before the block does.
    inner_keys: Box<[u64]>,
    copies: Copies,
    /// A first block is its own parent.
    parent: Hash,
    /// The count of stores when it was last announced or extended.
    used_at: u32,
}

impl Block {
    fn changes(
        &self,
        tier: usize,
        is_stored: bool,
        block_tokens: u32,
    ) -> impl Iterator<Item = KeyChange> {
        let keys = self.inner_keys.iter().copied().chain(self.end.key(block_tokens));
        keys.map(move |key| KeyChange { key, tier, is_stored })
    }

    fn all_changes(&self, is_stored: bool, block_tokens: u32) -> impl Iterator<Item = KeyChange> {
        let tiers = (0..self.copies.len()).filter(|&tier| self.copies[tier] > 0);
        tiers.flat_map(move |tier| self.changes(tier, is_stored, block_tokens))
    }
}

/// A tier, and the hash of the name of one of the stores that share it.
type Owner = (usize, u64);

fn owner_of(event: &Event, tier: usize) -> Option<Owner> {
    Some((tier, XxHash3_64::oneshot(event.owner.as_ref()?.as_bytes())))
}

pub struct Mirror {
    spec: Arc<ExactSpec>,
    blocks: HashMap<Hash, Block>,
    /// The copies that have a named owner. Each has one, however often it announces it.
    owners: HashMap<Hash, Vec<Owner>>,
    inner_keys: usize,
    stores: u32,
    pub groups: Groups,
    /// Whether blocks were dropped or refused for want of room, since it was last cleared.
    pub has_overflowed: bool,
    /// Index keys per engine block: 1 unless the engine's block size is a multiple of ours.
    pub keys_per_block: usize,
    /// Pending changes to the index, which the feed drains.
    pub changes: Vec<KeyChange>,
    /// Removals that left another copy of their block in the tier. The feed drains this count.
    pub suppressed: u64,
}

impl Mirror {
    pub fn new(spec: Arc<ExactSpec>) -> Self {
        Self {
            spec,
            blocks: HashMap::default(),
            owners: HashMap::default(),
            inner_keys: 0,
            stores: 0,
            groups: Groups::default(),
            has_overflowed: false,
            keys_per_block: 1,
            changes: Vec::new(),
            suppressed: 0,
        }
    }

    /// Applies one event. `room` is the most blocks and keys that the mirror may hold.
    pub fn apply(&mut self, event: &Event, room: usize) -> Result<(), Unindexed> {
        let tier = self.spec.tier_of(event.medium.as_deref());
        self.groups.note(event, tier == 0);
        match event.kind {
            Kind::AllBlocksCleared => self.clear(),
            Kind::Unknown => {}
            _ if self.groups.is_windowed(event) => return Err(Unindexed::PartialGroup),
            Kind::BlockRemoved => {
                let owner = owner_of(event, tier);
                event.hashes.iter().for_each(|&hash| self.remove(hash, tier, owner));
            }
            Kind::BlockStored if tier == 0 && self.groups.is_part_of_block(event) => {}
            Kind::BlockStored => {
                return self.store(event, tier, room).inspect_err(|&reason| {
                    if reason == Unindexed::UnknownParent {
                        self.groups.note_orphan(event);
                    }
                });
            }
        }
        Ok(())
    }

    /// Whether the engine has announced blocks that are not here.
    pub fn is_partial(&self) -> bool {
        self.has_overflowed || self.groups.has_orphans()
    }

    pub fn clear(&mut self) {
        self.list_all(false);
        (self.blocks, self.owners, self.inner_keys, self.has_overflowed) = Default::default();
        self.groups.forget_orphans();
    }

    /// Adds a change for everything that it holds.
    pub fn list_all(&mut self, is_stored: bool) {
        let all =
            self.blocks.values().flat_map(|b| b.all_changes(is_stored, self.spec.block_tokens));
        self.changes.extend(all);
    }

    fn len(&self) -> usize {
        self.blocks.len() + self.owners.len() + self.inner_keys
    }

    fn store(&mut self, event: &Event, tier: usize, room: usize) -> Result<(), Unindexed> {
        let (size, key_tokens) = (event.block_tokens, self.spec.block_tokens);
        if tier == 0 && size > 0 && !event.tokens.is_empty() {
            let is_multiple =
                size.is_multiple_of(key_tokens as usize) && size <= event.tokens.len();
            self.keys_per_block = if is_multiple { size / key_tokens as usize } else { 1 };
        }
        self.stores = self.stores.wrapping_add(1);
        // On request vLLM announces a cache hit again, yet it removes each block only once.
        let is_held = |hash| self.blocks.get(hash).is_some_and(|block| block.copies[tier] > 0);
        if event.parent.is_none() && tier == 0 && event.hashes.iter().all(is_held) {
            if let Some(&last) = event.hashes.last() {
                self.touch(last);
            }
            return Ok(());
        }
        let (mut parent, owner) = (event.parent, owner_of(event, tier));
        let mut end = match parent {
            Some(parent) => self.touch(parent),
            None => Some(Cursor::start(&adapter_of(event))),
        };
        for (position, &hash) in event.hashes.iter().enumerate() {
            // An offloaded block comes with no tokens, but is known from its time on the GPU.
            end = Some(match self.touch(hash) {
                Some(end) => end,
                None => {
                    let tokens = event.tokens.chunks(size.max(1)).nth(position);
                    let tokens = tokens.filter(|_| size > 0).ok_or(Unindexed::NoTokens)?;
                    let (mut end, mut keys) = (end.ok_or(Unindexed::UnknownParent)?, Vec::new());
                    end.advance(tokens, &marks_of(event, position), key_tokens, &mut keys);
                    keys.truncate(keys.len() - usize::from(end.key(key_tokens).is_some()));
                    self.make_room(1 + keys.len() + usize::from(owner.is_some()), room)?;
                    self.inner_keys += keys.len();
                    let block = Block {
                        end,
                        inner_keys: keys.into(),
                        copies: Copies::default(),
                        parent: parent.unwrap_or(hash),
                        used_at: self.stores,
                    };
                    self.blocks.insert(hash, block);
                    end
                }
            });
            if owner.is_some() && !self.owners.contains_key(&hash) {
                self.make_room(1, room)?;
            }
            self.add_copy(hash, tier, owner);
            parent = Some(hash);
        }
        Ok(())
    }

    /// Notes that a block is in use, and returns its end.
    fn touch(&mut self, hash: Hash) -> Option<Cursor> {
        let block = self.blocks.get_mut(&hash)?;
        block.used_at = self.stores;
        Some(block.end)
    }

    fn add_copy(&mut self, hash: Hash, tier: usize, owner: Option<Owner>) {
        let Some(block) = self.blocks.get_mut(&hash) else { return };
        if let Some(owner) = owner {
            let owners = self.owners.entry(hash).or_default();
            if owners.contains(&owner) || owners.len() == MAX_OWNERS_PER_BLOCK {
                return;
            }
            owners.push(owner);
        }
        if block.copies[tier] == 0 {
            self.changes.extend(block.changes(tier, true, self.spec.block_tokens));
        }
        block.copies[tier] = block.copies[tier].saturating_add(1);
    }

    /// Removes the owner's copy, and no other's.
    fn remove(&mut self, hash: Hash, tier: usize, owner: Option<Owner>) {
        let Some(block) = self.blocks.get_mut(&hash) else { return };
        let owners = self.owners.get_mut(&hash);
        let has_copy = match owner {
            Some(owner) => {
                owners.is_some_and(|all| all.extract_if(.., |o| *o == owner).count() > 0)
            }
            None => {
                let owned = owners.map_or(0, |all| all.iter().filter(|o| o.0 == tier).count());
                usize::from(block.copies[tier]) > owned
            }
        };
        if !has_copy {
            return;
        }
        block.copies[tier] -= 1;
        self.suppressed += u64::from(block.copies[tier] > 0);
        if block.copies[tier] == 0 {
            self.changes.extend(block.changes(tier, false, self.spec.block_tokens));
        }
        if block.copies == Copies::default() {
            self.forget(hash);
        }
    }

    fn forget(&mut self, hash: Hash) {
        if let Some(block) = self.blocks.remove(&hash) {
            self.changes.extend(block.all_changes(false, self.spec.block_tokens));
            self.inner_keys -= block.inner_keys.len();
            self.owners.remove(&hash);
        }
    }

    /// Evicts the oldest blocks, but none of the prefix that is being stored.
    fn make_room(&mut self, wanted: usize, room: usize) -> Result<(), Unindexed> {
        if self.len() + wanted <= room {
            return Ok(());
        }
        self.has_overflowed = true;
        let goal = (room - room / EVICTED_PART).saturating_sub(wanted);
        for (age, _, hash) in self.oldest_first() {
            if age == 0 || self.len() <= goal {
                break;
            }
            self.forget(hash);
        }
        self.blocks.shrink_to(room);
        if self.len() + wanted <= room { Ok(()) } else { Err(Unindexed::Full) }
    }

    /// Each block's age, depth and hash. An engine announces a shared prefix only once, so a block
    /// is as young as the youngest that follows it, and goes after them.
    fn oldest_first(&mut self) -> Vec<(u32, u32, Hash)> {
        let entry = |(&hash, block): (&Hash, &Block)| (0, block.end.tokens(), hash);
        let mut order = Vec::from_iter(self.blocks.iter().map(entry));
        order.sort_unstable_by_key(|&(_, depth, _)| Reverse(depth));
        let age_of = |used_at| self.stores.wrapping_sub(used_at);
        for (age, _, hash) in &mut order {
            let Block { used_at, parent, .. } = self.blocks[&*hash];
            *age = age_of(used_at);
            if let Some(parent) = self.blocks.get_mut(&parent).filter(|p| age_of(p.used_at) > *age)
            {
                parent.used_at = used_at;
            }
        }
        order.sort_unstable_by_key(|&(age, depth, _)| Reverse((age, depth)));
        order
    }
}

/// The event's LoRA adapter. Old releases give only a number, which no request can match.
fn adapter_of(event: &Event) -> String {
    let unnamed = || event.adapter_id.map(|id| format!("\0{id}"));
    event.adapter.clone().or_else(unnamed).unwrap_or_default()
}

fn marks_of(event: &Event, position: usize) -> Vec<Mark> {
    let mut keys = event.extra_keys.get(position).and_then(Option::as_deref).unwrap_or_default();
    if let [ExtraKey::Text(first), rest @ ..] = keys
        && Some(first) == event.adapter.as_ref()
    {
        keys = rest;
    }
    let mark = |key: &ExtraKey| match key {
        ExtraKey::Text(id) => Mark::new(0, id.as_bytes()),
        ExtraKey::AtOffset(id, offset) => {
            Mark::new((*offset).try_into().unwrap_or(0), id.as_bytes())
        }
        ExtraKey::Other(_) => Mark::new(0, b"\0"),
    };
    let is_first_block = position == 0 && event.parent.is_none();
    let salt = event.salt.as_ref().filter(|salt| is_first_block && !salt.is_empty());
    let mut marks: Vec<_> =
        keys.iter().map(mark).chain(salt.map(|s| Mark::new(0, s.as_bytes()))).collect();
    marks.sort_by_key(|mark| mark.offset);
    marks
}
