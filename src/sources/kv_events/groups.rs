//! What a publisher's events have shown of its KV-cache groups, one for each kind of layer.

use super::decode::{Event, Kind};

/// Kinds of group that free a prefix's first blocks while it can still be reused.
const WINDOWED_KINDS: [&str; 3] = ["sliding", "mamba", "local"];
/// Any further groups count as the last.
const MAX_GROUPS: usize = 64;

#[derive(Clone, Copy, Default)]
struct Group {
    is_windowed: bool,
    /// The largest block that was stored on the device.
    block_tokens: usize,
    /// The largest block whose parent was unknown.
    orphan_tokens: usize,
}

#[derive(Default)]
pub struct Groups(Vec<Group>);

impl Groups {
    pub fn note(&mut self, event: &Event, is_on_device: bool) {
        let (group, kind) = (self.of(event), event.group_kind.as_deref().unwrap_or_default());
        group.is_windowed |= WINDOWED_KINDS.iter().any(|windowed| kind.contains(windowed));
        if event.kind == Kind::BlockStored && is_on_device && !event.tokens.is_empty() {
            group.block_tokens = group.block_tokens.max(event.block_tokens);
        }
    }

    pub fn note_orphan(&mut self, event: &Event) {
        let group = self.of(event);
        group.orphan_tokens = group.orphan_tokens.max(event.block_tokens);
    }

    pub fn forget_orphans(&mut self) {
        self.0.iter_mut().for_each(|group| group.orphan_tokens = 0);
    }

    pub fn is_windowed(&mut self, event: &Event) -> bool {
        self.of(event).is_windowed
    }

    /// Whether this is a prompt's end inside a block. vLLM announces only its last few tokens, with
    /// a parent that it never announces.
    pub fn is_part_of_block(&mut self, event: &Event) -> bool {
        event.hashes.len() == 1 && (1..self.of(event).block_tokens).contains(&event.block_tokens)
    }

    /// Whether a whole block was left out. An orphan may turn out to have been part of one.
    pub fn has_orphans(&self) -> bool {
        self.0.iter().any(|group| group.orphan_tokens >= group.block_tokens.max(1))
    }

    pub fn are_all_windowed(&self) -> bool {
        let mut in_use = self.0.iter().filter(|group| group.block_tokens > 0);
        in_use.clone().next().is_some() && in_use.all(|group| group.is_windowed)
    }

    fn of(&mut self, event: &Event) -> &mut Group {
        let index = (event.group.unwrap_or(0) as usize).min(MAX_GROUPS - 1);
        self.0.resize(self.0.len().max(index + 1), Group::default());
        &mut self.0[index]
    }
}
