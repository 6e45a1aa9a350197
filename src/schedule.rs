//! Chooses an endpoint, and keeps the counts and the prefix index that the choice rests on.
//!
//! There is no I/O and no clock here. State changes through three events: dispatch, first token
//! and finish.

mod cost;
mod speed;
mod subset;

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use foldhash::HashMap;
use speed::{PoolSpeed, Speed};
pub use subset::Subset;

use crate::{
    pool::{Endpoint, EndpointId, Members},
    prefix::{BLOCK_TOKENS, BYTES_PER_BLOCK, BlockCache, Pinned},
};

/// Too large a guess costs far less than too small a one.
const UNKNOWN_CAPACITY_TOKENS: u64 = 500_000;

/// What a request asks of an endpoint. The default is a request that was not read.
#[derive(Debug, Default)]
pub struct Demand {
    pub prompt_tokens: u32,
    pub blocks: Vec<u64>,
}

impl Demand {
    fn uncached_tokens(&self, matched_blocks: usize) -> u32 {
        let matched_tokens = matched_blocks as u32 * BLOCK_TOKENS;
        self.prompt_tokens.saturating_sub(matched_tokens).max(1)
    }
}

/// A request that is counted on an endpoint until it is handed to [`Scheduler::finish`].
#[derive(Debug)]
#[must_use]
pub struct Placement {
    pub endpoint: Arc<Endpoint>,
    pub demand: Demand,
    pub matched_blocks: usize,
    dispatched_at: Instant,
    /// This request's share of the endpoint's backlog; zero after its first token.
    backlog_tokens: u32,
    pinned: Pinned,
}

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// The engine worked on it, or may have.
    Ran {
        output_tokens: u32,
    },
    Refused,
}

/// What the scheduler knows of one endpoint from its own dispatches.
#[derive(Debug)]
struct Ledger {
    endpoint: Arc<Endpoint>,
    /// Uncached tokens of the requests that have no first token yet.
    backlog_tokens: u64,
    speed: Speed,
    cache: BlockCache,
}

#[derive(Debug)]
pub struct Scheduler {
    members: Members,
    ledgers: Vec<Ledger>,
    places: HashMap<EndpointId, usize>,
    index_blocks: usize,
    faded_at: Instant,
    random: fastrand::Rng,
}

impl Scheduler {
    pub fn new(index_bytes: usize, seed: u64, now: Instant) -> Self {
        Self {
            members: Members::default(),
            ledgers: Vec::new(),
            places: HashMap::default(),
            index_blocks: index_bytes / BYTES_PER_BLOCK,
            faded_at: now,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// Forgets the endpoints that left, and starts afresh with those that came.
    pub fn set_members(&mut self, members: &Members) {
        if Arc::ptr_eq(&self.members, members) {
            return;
        }
        let mut before: HashMap<_, _> =
            self.ledgers.drain(..).map(|l| (l.endpoint.id, l)).collect();
        self.ledgers.extend(members.iter().map(|endpoint| {
            before.remove(&endpoint.id).unwrap_or_else(|| Ledger {
                endpoint: Arc::clone(endpoint),
                backlog_tokens: 0,
                speed: Speed::default(),
                cache: BlockCache::new(0),
            })
        }));
        self.places = members.iter().enumerate().map(|(place, e)| (e.id, place)).collect();
        self.members = Arc::clone(members);
        (0..members.len()).for_each(|place| self.fit_cache(place));
    }

    /// Picks the cheapest endpoint and counts the request on it. `None` if none is eligible.
    pub fn dispatch(
        &mut self,
        demand: Demand,
        subset: Option<&Subset>,
        now: Instant,
    ) -> Option<Placement> {
        speed::fade(self.ledgers.iter_mut().map(|l| &mut l.speed), &mut self.faded_at, now);
        let pool_speed = PoolSpeed::of(self.ledgers.iter().map(|ledger| &ledger.speed));
        let foreign = self.ledgers.iter().filter_map(|l| l.endpoint.snapshot().last_foreign);
        let unknown_foreign = cost::unknown_foreign(foreign.max());

        let (mut best, mut lowest, mut ties, mut matched) = (None, f64::INFINITY, 0, 0);
        for (place, ledger) in self.ledgers.iter().enumerate() {
            if subset.is_some_and(|subset| !subset.allows(ledger.endpoint.target.address)) {
                continue;
            }
            matched = ledger.cache.matched(&demand.blocks, matched);
            let snapshot = ledger.endpoint.snapshot();
            let foreign = snapshot.foreign(now).unwrap_or(unknown_foreign);
            let cost = cost::Terms {
                prompt_tokens: demand.prompt_tokens.into(),
                uncached_tokens: demand.uncached_tokens(matched).into(),
                backlog_tokens: ledger.backlog_tokens as f64,
                requests: f64::from(ledger.endpoint.in_flight.load(Relaxed)) + foreign as f64,
                kv_usage: snapshot.fresh(now).and_then(|reading| reading.kv_usage),
                slowness: pool_speed.slowness(&ledger.speed),
            }
            .total();
            if cost < lowest {
                (lowest, ties) = (cost, 0);
            }
            if cost == lowest {
                ties += 1;
                if self.random.u32(..ties) == 0 {
                    best = Some(place);
                }
            }
        }
        Some(self.place(best?, demand, now))
    }

    /// Moves a request to the member at `address`, which served it instead.
    pub fn relocate(&mut self, placement: &mut Placement, address: SocketAddr) -> bool {
        let serves = |ledger: &Ledger| ledger.endpoint.target.address == address;
        let Some(place) = self.ledgers.iter().position(serves) else { return false };
        let demand = std::mem::take(&mut placement.demand);
        let moved = self.place(place, demand, placement.dispatched_at);
        self.finish(std::mem::replace(placement, moved), Outcome::Refused);
        true
    }

    /// The first streamed output of a successful reply has arrived.
    pub fn first_token(&mut self, placement: &mut Placement, now: Instant) {
        let tokens = std::mem::take(&mut placement.backlog_tokens);
        let Some(ledger) = self.ledger_of(&placement.endpoint) else { return };
        ledger.backlog_tokens -= u64::from(tokens);
        // The wait for a prompt of unknown length says nothing about speed.
        if tokens > 0 && placement.demand.prompt_tokens > 0 {
            ledger.speed.learn(tokens, placement.dispatched_at, now);
        }
    }

    pub fn finish(&mut self, placement: Placement, outcome: Outcome) {
        placement.endpoint.in_flight.fetch_sub(1, Relaxed);
        let Some(ledger) = self.ledger_of(&placement.endpoint) else { return };
        ledger.backlog_tokens -= u64::from(placement.backlog_tokens);
        match outcome {
            Outcome::Ran { output_tokens } => {
                let filler = output_tokens.saturating_add(BLOCK_TOKENS / 2) / BLOCK_TOKENS;
                ledger.cache.release(placement.pinned, filler as usize);
            }
            Outcome::Refused => ledger.cache.withdraw(placement.pinned),
        }
    }

    pub fn indexed_blocks(&self) -> usize {
        self.ledgers.iter().map(|ledger| ledger.cache.len()).sum()
    }

    fn place(&mut self, place: usize, demand: Demand, now: Instant) -> Placement {
        self.fit_cache(place);
        let ledger = &mut self.ledgers[place];
        let matched_blocks = ledger.cache.matched(&demand.blocks, 0);
        let backlog_tokens = demand.uncached_tokens(matched_blocks);
        ledger.backlog_tokens += u64::from(backlog_tokens);
        ledger.endpoint.in_flight.fetch_add(1, Relaxed);
        Placement {
            endpoint: Arc::clone(&ledger.endpoint),
            pinned: ledger.cache.pin(&demand.blocks),
            demand,
            matched_blocks,
            dispatched_at: now,
            backlog_tokens,
        }
    }

    /// An endpoint's index is as large as its KV cache, within its share of the memory cap.
    fn fit_cache(&mut self, place: usize) {
        let share = self.index_blocks / self.ledgers.len();
        let ledger = &mut self.ledgers[place];
        let tokens = ledger.endpoint.snapshot().reading.capacity_tokens;
        let blocks = tokens.unwrap_or(UNKNOWN_CAPACITY_TOKENS).div_ceil(BLOCK_TOKENS.into());
        ledger.cache.resize(blocks as usize, share);
    }

    fn ledger_of(&mut self, endpoint: &Endpoint) -> Option<&mut Ledger> {
        Some(&mut self.ledgers[*self.places.get(&endpoint.id)?])
    }
}

#[cfg(test)]
mod tests;
