//! Sessions, as they show in the prompts: a request that extends an earlier one is its next turn.
//!
//! Nothing here needs a session id. It learns which turns are followed by another and how soon, and
//! so which histories are worth keeping in a cache.

mod histories;
mod pauses;

use std::{
    collections::VecDeque,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

pub use histories::{Histories, History};
use lru::LruCache;
pub use pauses::Pauses;

use crate::core::{index::Stamp, pool::EndpointId};

const MAX_SESSIONS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// A client may rewrite this many blocks at the end of its last prompt.
const LOOSE_BLOCKS: usize = 12;
/// A session is known by a block whose position has this many significant bits, so that a prompt of
/// any length is searched in a few dozen lookups.
const ANCHOR_BITS: u32 = 6;

/// Where a session's history lies.
#[derive(Clone, Copy, Debug)]
pub struct Home {
    pub endpoint: EndpointId,
    pub rank: usize,
    pub stamp: Stamp,
}

#[derive(Debug, Default)]
struct Session {
    has_returned: bool,
    /// When its last turn ended; `None` while a turn waits or runs.
    paused_at: Option<Instant>,
    home: Option<Home>,
    /// The length of its last turn's prompt in tokens, and that prompt's last hash.
    last_prompt: (u32, u64),
    /// Whether the pause has outlasted the lease, and been counted as the session's end.
    has_lapsed: bool,
    /// When its turn was first held, and when last. A retry finds these again.
    held: Option<(Instant, Instant)>,
}

#[derive(Debug)]
pub struct Sessions {
    by_anchor: LruCache<u64, Session>,
    /// The pauses that have not been judged yet, oldest first.
    open_pauses: VecDeque<(Instant, u64)>,
    pub pauses: Pauses,
}

impl Default for Sessions {
    fn default() -> Self {
        let by_anchor = LruCache::sparse(MAX_SESSIONS);
        Self { by_anchor, open_pauses: VecDeque::new(), pauses: Pauses::default() }
    }
}

impl Sessions {
    /// Notes a turn's arrival, and returns where the history that it carries on lay. Noting the same
    /// turn again changes nothing. Unless it `is_timely`, the time since the last turn is no pause.
    pub fn arrive(
        &mut self,
        blocks: &[u64],
        tokens: u32,
        is_timely: bool,
        now: Instant,
    ) -> Option<Home> {
        self.count_lapses(now);
        let own = anchor(blocks)?;
        let earlier = positions_below(blocks.len()).find_map(|at| self.by_anchor.pop(&blocks[at]));
        let mut session = earlier.unwrap_or_default();
        let prompt = (tokens, *blocks.last()?);
        let before = std::mem::replace(&mut session.last_prompt, prompt);
        if let Some(paused_at) = session.paused_at.take() {
            // A session grows. Another question about the same document is as often shorter.
            let is_next_turn = tokens > before.0 || prompt == before;
            if is_next_turn {
                self.pauses.count_return(session.has_returned, session.has_lapsed, now);
                is_timely.then(|| self.pauses.add(now.saturating_duration_since(paused_at)));
            } else if !session.has_lapsed {
                self.pauses.count_lapse(session.has_returned, now);
            }
            (session.has_returned, session.has_lapsed) = (is_next_turn, false);
        }
        let home = session.home.take();
        self.by_anchor.put(own, session);
        home
    }

    /// Whether a prompt that has arrived carries on from an earlier one.
    pub fn is_next_turn(&self, blocks: &[u64]) -> bool {
        anchor(blocks).and_then(|own| self.by_anchor.peek(&own)).is_some_and(|s| s.has_returned)
    }

    /// When the turn was first held, by this request or by one that its client gave up on.
    pub fn held_since(&self, blocks: &[u64], memory: Duration, now: Instant) -> Option<Instant> {
        let (since, last) = self.by_anchor.peek(&anchor(blocks)?)?.held?;
        (now <= last + memory).then_some(since)
    }

    pub fn note_hold(&mut self, blocks: &[u64], since: Instant, now: Instant) {
        if let Some(session) = anchor(blocks).and_then(|own| self.by_anchor.peek_mut(&own)) {
            session.held = Some((since, now));
        }
    }

    /// Notes a turn's end. Returns whether the session had returned before, and any earlier home.
    pub fn pause(
        &mut self,
        blocks: &[u64],
        home: Home,
        now: Instant,
    ) -> Option<(bool, Option<Home>)> {
        let own = anchor(blocks)?;
        let session = self.by_anchor.peek_mut(&own)?;
        (session.paused_at, session.held) = (Some(now), None);
        if self.open_pauses.len() == MAX_SESSIONS.get() {
            self.open_pauses.pop_front();
        }
        self.open_pauses.push_back((now, own));
        Some((session.has_returned, session.home.replace(home)))
    }

    fn count_lapses(&mut self, now: Instant) {
        let lease = self.pauses.lease();
        while let Some((at, own)) = self.open_pauses.pop_front_if(|(at, _)| *at + lease < now) {
            if let Some(session) = self.by_anchor.peek_mut(&own).filter(|s| s.paused_at == Some(at))
            {
                session.has_lapsed = true;
                self.pauses.count_lapse(session.has_returned, now);
            }
        }
    }
}

/// The hash by which a prompt's next turn will be recognised.
fn anchor(blocks: &[u64]) -> Option<u64> {
    let loose = (blocks.len() / 8).clamp(1, LOOSE_BLOCKS);
    positions_below(blocks.len().checked_sub(loose)?).next().map(|at| blocks[at])
}

/// The positions that an anchor can have, highest first.
fn positions_below(end: usize) -> impl Iterator<Item = usize> {
    let below = |&end: &usize| {
        let last = end.checked_sub(1)?;
        let spare_bits = (usize::BITS - last.leading_zeros()).saturating_sub(ANCHOR_BITS);
        Some(last >> spare_bits << spare_bits)
    };
    std::iter::successors(below(&end), below)
}
