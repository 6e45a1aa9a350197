//! The sessions, and the tokens of theirs that each endpoint is taken to hold.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use lru::LruCache;

use crate::core::{pool::EndpointId, scheduler::SessionTurn};

/// Clients choose the ids, so only this many are remembered.
const MAX_SESSIONS: usize = 200_000;

#[derive(Clone, Copy, Debug)]
pub struct Session {
    /// `None` once its endpoint has left the pool.
    pub home: Option<EndpointId>,
    /// Whether it has given up its room.
    pub is_paused: bool,
    /// Its length after its last reply.
    history_tokens: u64,
    /// The estimates of its open turns, added up.
    open_tokens: u64,
    active_at: Instant,
}

impl Session {
    /// Each turn repeats the history, so the two counts are of the same tokens.
    pub fn tokens(&self) -> u64 {
        self.history_tokens.max(self.open_tokens)
    }

    pub fn tokens_with(&self, turn: SessionTurn) -> u64 {
        self.history_tokens.max(self.open_tokens + turn.tokens)
    }

    pub fn is_running(&self) -> bool {
        self.open_tokens > 0
    }

    /// The endpoint on which it takes room.
    fn counted_on(&self) -> Option<EndpointId> {
        self.home.filter(|_| !self.is_paused)
    }
}

#[derive(Debug, Default)]
struct WorkingSet {
    tokens: u64,
    /// The sizes of the sessions that are between turns, by last reply and id.
    idle: BTreeMap<(Instant, u64), u64>,
}

#[derive(Debug)]
pub struct Ledger {
    /// In order of `active_at`.
    sessions: LruCache<u64, Session>,
    working_sets: HashMap<EndpointId, WorkingSet>,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { sessions: LruCache::unbounded(), working_sets: HashMap::default() }
    }
}

impl Ledger {
    pub fn session(&self, id: u64) -> Option<Session> {
        self.sessions.peek(&id).copied()
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.sessions.iter().map(|(_, session)| session)
    }

    pub fn tokens_on(&self, endpoint: EndpointId) -> u64 {
        self.working_sets.get(&endpoint).map_or(0, |set| set.tokens)
    }

    /// The ids and sizes of an endpoint's sessions that have been idle for `lease`, longest first.
    pub fn idle_on(
        &self,
        endpoint: EndpointId,
        lease: Duration,
        now: Instant,
    ) -> impl Iterator<Item = (u64, u64)> {
        let idle = self.working_sets.get(&endpoint).into_iter().flat_map(|set| &set.idle);
        let past_lease = idle.take_while(move |&(&(since, _), _)| since + lease <= now);
        past_lease.map(|(&(_, id), &tokens)| (id, tokens))
    }

    pub fn start(&mut self, turn: SessionTurn, on: EndpointId, now: Instant) {
        self.sessions.get_or_insert(turn.session, || Session {
            home: None,
            is_paused: false,
            history_tokens: 0,
            open_tokens: 0,
            active_at: now,
        });
        self.change(turn.session, |session| {
            (session.home, session.is_paused, session.active_at) = (Some(on), false, now);
            session.open_tokens += turn.tokens;
        });
        if self.sessions.len() > MAX_SESSIONS {
            self.drop_oldest();
        }
    }

    /// `total_tokens` is the prompt and the output together, if the reply gave its usage.
    pub fn end(&mut self, turn: SessionTurn, total_tokens: Option<u64>, now: Instant) {
        self.sessions.promote(&turn.session);
        self.change(turn.session, |session| {
            session.open_tokens = session.open_tokens.saturating_sub(turn.tokens);
            session.history_tokens =
                total_tokens.unwrap_or(session.history_tokens.max(turn.tokens));
            session.active_at = now;
        });
    }

    pub fn pause(&mut self, id: u64) {
        self.change(id, |session| session.is_paused = true);
    }

    /// Drops the sessions that have been idle for longer than `memory`.
    pub fn expire(&mut self, memory: Duration, now: Instant) {
        while let Some((&id, oldest)) = self.sessions.peek_lru()
            && oldest.active_at + memory < now
        {
            if oldest.is_running() {
                self.sessions.promote(&id);
                self.change(id, |session| session.active_at = now);
            } else {
                self.drop_oldest();
            }
        }
    }

    /// The sessions of an endpoint that has left keep their sizes, and must be admitted anew.
    pub fn keep_endpoints(&mut self, is_member: impl Fn(EndpointId) -> bool) {
        let before = self.working_sets.len();
        self.working_sets.retain(|&endpoint, _| is_member(endpoint));
        if self.working_sets.len() < before {
            for (_, session) in &mut self.sessions {
                session.home.take_if(|home| !self.working_sets.contains_key(home));
            }
        }
    }

    fn drop_oldest(&mut self) {
        if let Some((&id, _)) = self.sessions.peek_lru() {
            self.change(id, |session| session.home = None);
            self.sessions.pop(&id);
        }
    }

    /// Edits a session, and keeps the working sets in step.
    fn change(&mut self, id: u64, edit: impl FnOnce(&mut Session)) {
        let Some(session) = self.sessions.peek_mut(&id) else { return };
        if let Some(set) = session.counted_on().and_then(|home| self.working_sets.get_mut(&home)) {
            set.tokens -= session.tokens();
            set.idle.remove(&(session.active_at, id));
        }
        edit(session);
        if let Some(home) = session.counted_on() {
            let set = self.working_sets.entry(home).or_default();
            set.tokens += session.tokens();
            if !session.is_running() {
                set.idle.insert((session.active_at, id), session.tokens());
            }
        }
    }
}
