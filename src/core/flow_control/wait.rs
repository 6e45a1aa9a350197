//! Why a request waits, as the scheduler tells the queue.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher as _, Hash},
    time::{Duration, Instant},
};

use foldhash::quality::FixedState;

/// Stands for the set of endpoints that a request may use. Requests of one reach wait together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reach(pub u64);

impl Reach {
    pub fn of(kind: impl Hash, positions: impl Iterator<Item = usize>) -> Self {
        let hasher = FixedState::default();
        Self(positions.fold(hasher.hash_one(kind), |hash, at| hasher.hash_one((hash, at))))
    }
}

/// The reaches that have been found full. It holds until something may have made room.
#[derive(Debug, Default)]
pub struct FullReaches(pub(super) BTreeSet<Reach>);

impl FullReaches {
    pub fn has(&self, reach: Option<Reach>) -> bool {
        reach.is_some_and(|reach| self.0.contains(&reach))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Its endpoints are at their limits. With no reach, all endpoints are.
    NoRoom(Option<Reach>),
    /// It would evict a live session's history.
    Held(Hold),
    /// A session gate has no room for its session.
    Gated(Gated),
    /// There is room, but its priority is being slowed.
    Paced { reach: Reach, until: Instant },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gated {
    pub reach: Reach,
    /// A new session goes after those that were paused, and a large one after the smaller.
    pub is_new: bool,
    pub tokens: u64,
    /// When it goes first, whether or not it fits.
    pub until: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hold {
    pub reach: Reach,
    /// When it was first held, perhaps as an earlier request that its client gave up on.
    pub since: Instant,
    pub until: Instant,
}

impl Wait {
    pub(super) fn reach(self) -> Option<Reach> {
        match self {
            Self::NoRoom(reach) => reach,
            Self::Paced { reach, .. } => Some(reach),
            Self::Held(Hold { reach, .. }) | Self::Gated(Gated { reach, .. }) => Some(reach),
        }
    }

    /// When to offer the request again even if it is not first, given the usual time for that.
    pub(super) fn next_check(self, usual: Instant) -> Option<Instant> {
        match self {
            Self::NoRoom(_) | Self::Paced { .. } => None,
            Self::Held(hold) => Some(hold.until.min(usual)),
            Self::Gated(gated) => Some(gated.until.map_or(usual, |until| until.min(usual))),
        }
    }

    pub fn hold(self) -> Option<Hold> {
        if let Self::Held(hold) = self { Some(hold) } else { None }
    }
}

/// The terms on which a request may be held. By default it may not.
#[derive(Clone, Copy, Debug, Default)]
pub struct HoldTerms<'a> {
    /// The reaches in which earlier requests wait; `None` if it must not be held.
    pub behind: Option<&'a FullReaches>,
    /// When it was first held, if it has been.
    pub since: Option<Instant>,
    /// Its arrival, and the time from then within which it needs a first token.
    pub deadline: Option<(Instant, Duration)>,
    /// When it joined the queue, if it has.
    pub queued_at: Option<Instant>,
}
