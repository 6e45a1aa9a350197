//! The hold: a request that would evict a live session's history waits until there is room for its own.
//!
//! Once the live sessions outgrow the caches, each turn evicts another's history, and every turn
//! becomes a full prefill. No choice of endpoint prevents that, but letting some sessions wait does.

use std::time::{Duration, Instant};

use super::{
    Candidate, EndpointState, Group, Narrowing, PickRequest, Place, PluginContext, RequestFeatures,
    Scheduler, Selector, Unassigned,
};
use crate::core::{
    flow_control::{FullReaches, Hold, HoldTerms, Reach, Wait},
    health::HealthTier,
    index::{BlockCache, IndexId},
    sessions::{History, Home, Pauses},
};

/// A request below this share of a cache evicts too little to be held, or to be kept for.
const SMALL_SHARE: f64 = 0.01;
/// A request that misses less than this share of its prompt is a turn of a session that is there.
const WARM_MISS_SHARE: f64 = 0.3;
/// Up to this share of a cache, the cost alone decides whether a session moves.
const MOVABLE_SHARE: f64 = 0.03;
/// An endpoint that has been idle for this many usual pauses is not merely between turns.
const IDLE_PAUSES: f64 = 1.1;
/// A request is let go when this share of the time to its deadline has passed, less its prefill.
const USABLE_SHARE: f64 = 0.8;

/// What sending a request to one cache would do, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// It adds little to what is there.
    Warm,
    /// It would evict no live session's history.
    Room,
    Evicts,
}

/// What the hold needs to know of a large request among sessions.
#[derive(Clone, Copy)]
pub(super) struct Holding<'a> {
    /// `None` once it may wait no longer. It still goes where it evicts least.
    pub terms: Option<Terms<'a>>,
    pub is_crowded: bool,
    pub is_next_turn: bool,
    /// A next turn that would lose more than this goes only where the batch is half as large.
    pub movable_tokens: u32,
    pub generation: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    pub since: Instant,
    pub until: Instant,
    /// The reaches in which an earlier request is held.
    pub full: &'a FullReaches,
}

/// What has been learned of the sessions.
#[derive(Clone, Copy, Debug, Default)]
pub struct SessionReport {
    /// How long a history is kept for its session; `None` while no sessions return.
    pub lease: Option<Duration>,
    /// The endpoints' worth of cache that running and paused sessions take.
    pub endpoints_taken: f64,
    /// The mean of what an endpoint holds, in tokens as estimated from bytes.
    pub endpoint_tokens: f64,
}

impl Group {
    /// Whether a request has been held lately, so that any room is spoken for.
    pub fn is_crowded(&self, now: Instant) -> bool {
        self.last_held_at.is_some_and(|at| now <= at + self.sessions.pauses.lease())
    }
}

impl Scheduler {
    /// Notes a large request's arrival, and tells on what terms it may be held.
    pub(super) fn holding<'a>(
        &mut self,
        request: &PickRequest<'a>,
        now: Instant,
    ) -> Option<Holding<'a>> {
        let features = &*request.features;
        let group = self.group_for(features);
        let blocks = self.session_blocks(features, group)?;
        self.note_arrival(group, blocks, features.prompt_tokens, true, now);
        let Group { sessions, smallest_cache_blocks, .. } = &self.groups[group];
        if !sessions.pauses.has_sessions() {
            return None;
        }
        let max_hold = self.settings.max_hold;
        let HoldTerms { behind, since, deadline, .. } = request.hold;
        let terms = behind.map(|full| {
            let credited = sessions.held_since(blocks, max_hold, now);
            let since = since.or(credited).unwrap_or(now);
            let speed = self.speed_of(group);
            let prefill = speed
                .tokens_per_second
                .map_or(0.0, |rate| f64::from(features.prompt_tokens) / rate);
            let in_time = deadline.map(|(arrived_at, allowed)| {
                let usable = allowed.as_secs_f64() * USABLE_SHARE - 2.0 * prefill;
                arrived_at + Duration::from_secs_f64(usable.max(0.0))
            });
            let until = in_time.map_or(since + max_hold, |at| at.min(since + max_hold));
            Terms { since, until, full }
        });
        let terms = terms.filter(|terms| now < terms.until);
        let movable_blocks = MOVABLE_SHARE * (*smallest_cache_blocks)? as f64;
        Some(Holding {
            terms,
            is_crowded: self.groups[group].is_crowded(now),
            is_next_turn: sessions.is_next_turn(blocks),
            movable_tokens: features.prompt_tokens.min(
                (f64::from(features.prompt_tokens) * movable_blocks / blocks.len() as f64) as u32,
            ),
            generation: self.generation,
        })
    }

    pub(super) fn note_hold(&mut self, features: &RequestFeatures, hold: Hold, now: Instant) {
        let group = self.group_for(features);
        if let Some(blocks) = self.session_blocks(features, group) {
            self.groups[group].sessions.note_hold(blocks, hold.since, now);
            self.groups[group].last_held_at = Some(now);
        }
    }

    /// Notes a turn whose endpoint was chosen elsewhere. Only a warm one cannot have been held there.
    pub(super) fn note_foreign_turn(
        &mut self,
        place: Place,
        features: &RequestFeatures,
        now: Instant,
    ) {
        let group = self.group_for(features);
        if let Some(blocks) = self.session_blocks(features, group) {
            let fit = self.fit(&self.endpoints[place.position], place.rank, features, group, now);
            self.note_arrival(group, blocks, features.prompt_tokens, fit == Fit::Warm, now);
        }
    }

    /// Begins to keep the history of a turn that has ended. Its blocks were released from `home`.
    pub(super) fn note_pause(&mut self, features: &RequestFeatures, home: Home, now: Instant) {
        let group = self.group_for(features);
        let Some(blocks) = self.session_blocks(features, group) else { return };
        let sessions = &mut self.groups[group].sessions;
        let Some((has_returned, earlier)) = sessions.pause(blocks, home, now) else { return };
        self.let_go_of(earlier);
        if let Some(&position) = self.positions.get(&home.endpoint) {
            let history = History { paused_at: now, blocks: blocks.len(), has_returned };
            let histories = &mut self.endpoints[position].histories;
            histories.resize_with(histories.len().max(home.rank + 1), Default::default);
            histories[home.rank].add(home.stamp, history, &self.groups[group].sessions.pauses);
        }
    }

    pub(super) fn fit(
        &self,
        state: &EndpointState,
        rank: Option<usize>,
        features: &RequestFeatures,
        group: usize,
        now: Instant,
    ) -> Fit {
        let (rank, pauses) = (rank.unwrap_or(0), &self.groups[group].sessions.pauses);
        let Some((id, blocks)) = self.session_index(features) else { return Fit::Room };
        let Some(cache) = state.index.approximate(id, rank) else { return Fit::Room };
        let (missing, capacity) =
            (blocks.len() - cache.look_up(blocks, 0).believed, cache.believed_capacity());
        let is_idle = state
            .load
            .idle_since(rank)
            .is_some_and(|at| now > at + pauses.usual().mul_f64(IDLE_PAUSES));
        if (missing as f64)
            < (WARM_MISS_SHARE * blocks.len() as f64).max(SMALL_SHARE * capacity as f64)
        {
            Fit::Warm
        } else if is_idle || taken_blocks(state, rank, cache, pauses, now) + missing <= capacity {
            Fit::Room
        } else {
            Fit::Evicts
        }
    }

    pub fn session_report(&self, features: &RequestFeatures, now: Instant) -> SessionReport {
        let Some((id, _)) = self.session_index(features) else { return SessionReport::default() };
        let (mut endpoints_taken, mut blocks, mut caches) = (0.0, 0.0, 0.0);
        for state in &self.endpoints {
            let ranks = self.ranks_of(state, features);
            let pauses = &self.groups[state.health.group].sessions.pauses;
            for (rank, cache) in
                (0..ranks).filter_map(|at| Some((at, state.index.approximate(id, at)?)))
            {
                let capacity = cache.believed_capacity().max(1) as f64;
                endpoints_taken +=
                    taken_blocks(state, rank, cache, pauses, now) as f64 / capacity / ranks as f64;
                (blocks, caches) = (blocks + capacity * ranks as f64, caches + 1.0);
            }
        }
        let block_tokens =
            features.policy.hold_index().map_or(0, |at| features.policy.indexes[at].block_tokens);
        let pauses = self.groups.iter().map(|group| &group.sessions.pauses);
        SessionReport {
            lease: pauses.filter(|pauses| pauses.has_sessions()).map(Pauses::lease).max(),
            endpoints_taken,
            endpoint_tokens: blocks / f64::max(caches, 1.0) * f64::from(block_tokens),
        }
    }

    fn note_arrival(
        &mut self,
        group: usize,
        blocks: &[u64],
        tokens: u32,
        is_timely: bool,
        now: Instant,
    ) {
        let home = self.groups[group].sessions.arrive(blocks, tokens, is_timely, now);
        self.let_go_of(home);
    }

    fn let_go_of(&mut self, home: Option<Home>) {
        if let Some(Home { endpoint, rank, stamp }) = home
            && let Some(&position) = self.positions.get(&endpoint)
            && let Some(histories) = self.endpoints[position].histories.get_mut(rank)
        {
            histories.remove(stamp);
        }
    }

    fn session_index<'f>(&self, features: &'f RequestFeatures) -> Option<(IndexId, &'f [u64])> {
        let at = features.policy.hold_index().filter(|_| !self.settings.max_hold.is_zero())?;
        Some((self.id_of(&features.policy.indexes[at])?, &features.chains[at].hashes))
    }

    /// The prompt's blocks, if the hold is on and it is large beside the smallest cache.
    pub(super) fn session_blocks<'f>(
        &self,
        features: &'f RequestFeatures,
        group: usize,
    ) -> Option<&'f [u64]> {
        let (_, blocks) = self.session_index(features)?;
        let smallest = self.groups[group].smallest_cache_blocks?;
        (blocks.len() as f64 >= SMALL_SHARE * smallest as f64).then_some(blocks)
    }
}

fn taken_blocks(
    state: &EndpointState,
    rank: usize,
    cache: &BlockCache,
    pauses: &Pauses,
    now: Instant,
) -> usize {
    let taken = state.histories.get(rank).map(|h| h.taken_blocks(cache, pauses, now));
    taken.unwrap_or(cache.pinned_blocks())
}

impl Selector<'_> {
    /// Keeps the candidates where the request evicts no live session, or holds it if there are none.
    pub(super) fn keep_fitting(&mut self, all: &mut Vec<Candidate>) -> Result<(), Unassigned> {
        let Some(Holding { terms, is_crowded, is_next_turn, movable_tokens, generation }) =
            self.holding
        else {
            return Ok(());
        };
        let ctx @ PluginContext { profile, features, .. } = self.ctx;
        let mut usable = all.clone();
        profile.narrow(Narrowing::Identity, ctx, &mut usable, self.random);
        let reach = Reach::of((generation, "hold"), usable.iter().map(Candidate::reach_key));
        usable.retain(|c| c.tier <= HealthTier::Degraded && !c.is_avoided);
        profile.narrow(Narrowing::Load, ctx, &mut usable, self.random);
        let Some(best) = usable.iter().map(|c| c.fit).min() else { return Ok(()) };

        let is_behind = |terms: &Terms| best == Fit::Room && terms.full.has(Some(reach));
        if let Some(Terms { since, until, .. }) =
            terms.filter(|t| best == Fit::Evicts || is_behind(t))
        {
            return Err(Unassigned::MustWait(Wait::Held(Hold { reach, since, until })));
        }
        if best == Fit::Warm && (is_crowded || is_next_turn) {
            // A turn that moves leaves its history behind, and takes room that others may wait for.
            let cached = |c: &Candidate| features.reported_match(c.matched);
            let most = usable.iter().filter(|c| c.fit == Fit::Warm).map(cached).max().unwrap_or(0);
            let is_home = |c: &Candidate| c.fit == Fit::Warm && cached(c) >= most - most / 20;
            let batch = |c: &Candidate| c.workload().requests + 1.0;
            let at_home = usable.iter().filter(|c| is_home(c)).map(batch).fold(f64::MAX, f64::min);
            let may_move_to = |c: &Candidate| {
                cached(c).saturating_add(movable_tokens) >= most || 2.0 * batch(c) <= at_home
            };
            usable.retain(|c| is_home(c) || !is_crowded && may_move_to(c));
        }
        usable.retain(|c| c.fit <= best.max(Fit::Room));
        *all = usable;
        Ok(())
    }
}
