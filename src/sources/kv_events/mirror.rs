//! One publisher's blocks, by its own hashes. It turns events into changes to our keys.

use std::sync::Arc;

use foldhash::HashMap;

use super::decode::{Event, ExtraKey, Hash, Kind};
use crate::core::index::{Copies, Cursor, ExactSpec, KeyChange, Mark};
use crate::telemetry::Unindexed;

/// Kinds of KV-cache group that free a prefix's first blocks while it can still be reused.
const PARTIAL_GROUPS: [&str; 3] = ["sliding", "mamba", "local"];

struct Block {
    end: Cursor,
    /// The keys that end before the block does.
    inner_keys: Box<[u64]>,
    copies: Copies,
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

pub struct Mirror {
    spec: Arc<ExactSpec>,
    blocks: HashMap<Hash, Block>,
    inner_keys: usize,
    /// A bit set, by group index, of the groups whose kind is in [`PARTIAL_GROUPS`].
    partial_groups: u64,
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
            inner_keys: 0,
            partial_groups: 0,
            keys_per_block: 1,
            changes: Vec::new(),
            suppressed: 0,
        }
    }

    /// Applies one event. `room` is the most blocks and keys that the mirror may hold.
    pub fn apply(&mut self, event: &Event, room: usize) -> Result<(), Unindexed> {
        let group = 1u64.unbounded_shl(event.group.unwrap_or(0));
        let kind = event.group_kind.as_deref().unwrap_or_default();
        if PARTIAL_GROUPS.iter().any(|partial| kind.contains(partial)) {
            self.partial_groups |= group;
        }
        let tier = self.spec.tier_of(event.medium.as_deref());
        match event.kind {
            Kind::AllBlocksCleared => self.clear(),
            Kind::Unknown => {}
            _ if self.partial_groups & group != 0 => return Err(Unindexed::PartialGroup),
            Kind::BlockRemoved => event.hashes.iter().for_each(|&hash| self.remove(hash, tier)),
            Kind::BlockStored => return self.store(event, tier, room),
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        self.list_all(false);
        (self.blocks, self.inner_keys) = Default::default();
    }

    /// Adds a change for everything that it holds.
    pub fn list_all(&mut self, is_stored: bool) {
        let all =
            self.blocks.values().flat_map(|b| b.all_changes(is_stored, self.spec.block_tokens));
        self.changes.extend(all);
    }

    fn store(&mut self, event: &Event, tier: usize, room: usize) -> Result<(), Unindexed> {
        let (size, key_tokens) = (event.block_tokens, self.spec.block_tokens);
        if tier == 0 && size > 0 && !event.tokens.is_empty() {
            let is_multiple =
                size.is_multiple_of(key_tokens as usize) && size <= event.tokens.len();
            self.keys_per_block = if is_multiple { size / key_tokens as usize } else { 1 };
        }
        // On request vLLM announces a cache hit again, yet it removes each block only once.
        let is_held = |hash| self.blocks.get(hash).is_some_and(|block| block.copies[tier] > 0);
        if event.parent.is_none() && tier == 0 && event.hashes.iter().all(is_held) {
            return Ok(());
        }
        let mut end = match event.parent {
            Some(parent) => self.blocks.get(&parent).map(|block| block.end),
            None => Some(Cursor::start(&adapter_of(event))),
        };
        for (position, &hash) in event.hashes.iter().enumerate() {
            // An offloaded block comes with no tokens, but is known from its time on the GPU.
            if !self.blocks.contains_key(&hash) {
                let tokens = event.tokens.chunks(size.max(1)).nth(position);
                let tokens = tokens.filter(|_| size > 0).ok_or(Unindexed::NoTokens)?;
                let (mut end, mut keys) = (end.ok_or(Unindexed::UnknownParent)?, Vec::new());
                if self.blocks.len() + self.inner_keys + tokens.len() / key_tokens as usize > room {
                    return Err(Unindexed::Full);
                }
                end.advance(tokens, &marks_of(event, position), key_tokens, &mut keys);
                keys.truncate(keys.len() - usize::from(end.key(key_tokens).is_some()));
                self.inner_keys += keys.len();
                let block = Block { end, inner_keys: keys.into(), copies: Copies::default() };
                self.blocks.insert(hash, block);
            }
            let Some(block) = self.blocks.get_mut(&hash) else { continue };
            if block.copies[tier] == 0 {
                self.changes.extend(block.changes(tier, true, key_tokens));
            }
            block.copies[tier] = block.copies[tier].saturating_add(1);
            end = Some(block.end);
        }
        Ok(())
    }

    fn remove(&mut self, hash: Hash, tier: usize) {
        let Some(block) = self.blocks.get_mut(&hash).filter(|block| block.copies[tier] > 0) else {
            return;
        };
        block.copies[tier] -= 1;
        self.suppressed += u64::from(block.copies[tier] > 0);
        if block.copies[tier] == 0 {
            self.changes.extend(block.changes(tier, false, self.spec.block_tokens));
        }
        if block.copies == Copies::default() {
            self.inner_keys -= block.inner_keys.len();
            self.blocks.remove(&hash);
        }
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
