//! The flow control queue: priority bands, each with one queue per tenant.
//!
//! It has no I/O and no clock. It offers its requests in turn to the scheduler, which says whether
//! each has an endpoint with room. One that has none does not hold up those that can go elsewhere.

mod band;
mod ceilings;
mod programs;
mod rules;
#[cfg(test)]
mod tests;
mod wait;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use band::Band;
pub use ceilings::{Ceiling, Ceilings, Holdback};
pub use programs::Programs;
pub use rules::{BandRules, Fairness, Limits, Ordering, Rules, ServiceRule, Strategy};
pub use wait::{FullReaches, Gated, Hold, HoldTerms, Reach, Wait};

/// A held request is offered this often even if it is not first, since it may have become warm.
const HOLD_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// That interval grows by itself for every so many requests that wait.
const REQUESTS_PER_INTERVAL: u64 = 200;

/// A request's tenant and priority. The queue gets the real tenant, the scheduler its metric label.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flow {
    pub fairness_id: Arc<str>,
    pub priority: i32,
}

/// Why a request left the queue without an endpoint, or never joined it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    Full { has_endpoints: bool },
    Expired { has_endpoints: bool },
    ShuttingDown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Load {
    pub requests: u64,
    pub bytes: u64,
}

impl Load {
    fn add(&mut self, bytes: u64) {
        *self = Self { requests: self.requests + 1, bytes: self.bytes + bytes };
    }

    fn remove(&mut self, bytes: u64) {
        *self = Self { requests: self.requests - 1, bytes: self.bytes - bytes };
    }
}

#[derive(Debug)]
pub struct Item<T> {
    pub flow: Flow,
    pub bytes: u64,
    pub enqueued_at: Instant,
    /// The client's deadline for the first token.
    pub due_at: Option<Instant>,
    /// The client's own limit on the wait for capacity, which can only shorten the band's TTL.
    pub ttl: Option<Duration>,
    /// Its latest hold, if it has been held.
    pub hold: Option<Hold>,
    pub payload: T,
}

impl<T> Item<T> {
    /// When `ttl` runs out. `None` while the pool is empty, because `ttl` does not limit that wait.
    fn own_expiry(&self, served_since: Option<Instant>) -> Option<Instant> {
        Some(served_since?.max(self.enqueued_at) + self.ttl?)
    }
}

/// The handle of a queued request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    priority: i32,
    number: u64,
}

#[derive(Debug)]
pub struct Queue<T> {
    rules: Arc<Rules>,
    /// The bands that hold requests, by priority.
    bands: BTreeMap<i32, Band<T>>,
    load: Load,
    arrivals: u64,
    /// The time since which the pool has had endpoints; `None` while it is empty.
    served_since: Option<Instant>,
    /// When each request that has a TTL of its own expires.
    own_expiries: BTreeSet<(Instant, QueueKey)>,
    /// When held requests are to be offered again, and which those are.
    hold_checks: BTreeSet<(Instant, QueueKey)>,
    awaiting_check: BTreeSet<QueueKey>,
    /// The earliest time at which a request that is being paced may go.
    paced_until: Option<Instant>,
}

impl<T> Queue<T> {
    pub fn new(rules: Arc<Rules>) -> Self {
        Self {
            rules,
            bands: BTreeMap::new(),
            load: Load::default(),
            arrivals: 0,
            served_since: None,
            own_expiries: BTreeSet::new(),
            hold_checks: BTreeSet::new(),
            awaiting_check: BTreeSet::new(),
            paced_until: None,
        }
    }

    pub fn rules(&self) -> &Arc<Rules> {
        &self.rules
    }

    /// Replaces the rules. Queued requests stay, even if they exceed a new limit.
    pub fn set_rules(&mut self, rules: Arc<Rules>) {
        self.bands.iter_mut().for_each(|(&priority, band)| band.set_rules(*rules.band(priority)));
        self.rules = rules;
    }

    pub fn note_endpoints(&mut self, has_endpoints: bool, now: Instant) {
        if has_endpoints == self.served_since.is_some() {
            return;
        }
        self.served_since = has_endpoints.then_some(now);
        self.own_expiries.clear();
        for (&priority, band) in &self.bands {
            self.own_expiries.extend(band.items().filter_map(|(number, item)| {
                Some((item.own_expiry(self.served_since)?, QueueKey { priority, number }))
            }));
        }
    }

    pub fn load(&self) -> Load {
        self.load
    }

    /// The load of each priority that is configured or has requests, highest priority first.
    pub fn band_loads(&self) -> Vec<(i32, Load)> {
        let mut loads: BTreeMap<_, _> =
            self.rules.bands.keys().map(|&p| (p, Load::default())).collect();
        loads.extend(self.bands.iter().map(|(&priority, band)| (priority, band.load)));
        loads.into_iter().rev().collect()
    }

    pub fn has_room(&self, flow: &Flow, bytes: u64) -> bool {
        let rules = self.rules.band(flow.priority);
        let band = self.bands.get(&flow.priority);
        let own = band.map(|band| band.load_of(&flow.fairness_id)).unwrap_or_default();
        self.rules.limits.admit(self.load, bytes)
            && rules.limits.admit(band.map(|band| band.load).unwrap_or_default(), bytes)
            && rules.flow_limits.admit(own, bytes)
    }

    pub fn push(&mut self, item: Item<T>) -> QueueKey {
        self.arrivals += 1;
        self.load.add(item.bytes);
        let key = QueueKey { priority: item.flow.priority, number: self.arrivals };
        self.own_expiries.extend(item.own_expiry(self.served_since).map(|at| (at, key)));
        let open = || Band::new(*self.rules.band(key.priority));
        self.bands.entry(key.priority).or_insert_with(open).push(key.number, item);
        key
    }

    /// Gives a request that was just pushed its place among the sessions that wait.
    pub fn note_wait(&mut self, key: QueueKey, wait: Wait) {
        self.bands.entry(key.priority).and_modify(|band| band.note_wait(key.number, wait));
    }

    pub fn remove(&mut self, key @ QueueKey { priority, number }: QueueKey) -> Option<Item<T>> {
        let band = self.bands.get_mut(&priority)?;
        let item = band.remove(number)?;
        if band.load.requests == 0 {
            self.bands.remove(&priority);
        }
        if let Some(at) = item.own_expiry(self.served_since) {
            self.own_expiries.remove(&(at, key));
        }
        self.load.remove(item.bytes);
        Some(item)
    }

    /// Removes the next request to dispatch, from the band with the highest priority.
    pub fn pop(&mut self, programs: &Programs, now: Instant) -> Option<Item<T>> {
        let released = self.release(&mut FullReaches::default(), programs, now, |_, _| Ok(()));
        released.map(|(item, ())| item)
    }

    pub fn get(&self, key: QueueKey) -> Option<&Item<T>> {
        self.bands.get(&key.priority)?.item(key.number)
    }

    /// The waiting requests, by priority and then by arrival.
    pub fn items(&self) -> impl Iterator<Item = &Item<T>> {
        self.bands.values().rev().flat_map(|band| band.items().map(|(_, item)| item))
    }

    /// Removes one request that has expired or can go. `offer` gets the reaches that it is behind,
    /// or `None` if it must not be held any longer.
    pub fn settle<R>(
        &mut self,
        full: &mut FullReaches,
        programs: &Programs,
        now: Instant,
        mut offer: impl FnMut(&mut Item<T>, Option<&FullReaches>) -> Result<R, Wait>,
    ) -> Option<(Item<T>, Result<R, Dropped>)> {
        self.paced_until.take_if(|at| *at <= now);
        while let Some(&(_, key)) = self.hold_checks.first().filter(|&&(at, _)| at <= now) {
            self.hold_checks.pop_first();
            self.awaiting_check.remove(&key);
            self.bands.entry(key.priority).and_modify(|band| band.set_reach(key.number, None));
        }
        if let Some(mut item) = self.pop_expired(now) {
            let taken = item.hold.and_then(|_| offer(&mut item, None).ok());
            let expired = Dropped::Expired { has_endpoints: self.served_since.is_some() };
            return Some((item, taken.ok_or(expired)));
        }
        let released = self.release(full, programs, now, |item, full| offer(item, Some(full)));
        released.map(|(item, taken)| (item, Ok(taken)))
    }

    /// Offers requests in turn until one is taken, and removes that one.
    fn release<R>(
        &mut self,
        full: &mut FullReaches,
        programs: &Programs,
        now: Instant,
        mut offer: impl FnMut(&mut Item<T>, &FullReaches) -> Result<R, Wait>,
    ) -> Option<(Item<T>, R)> {
        loop {
            let (priority, band, number) = self.bands.iter_mut().rev().find_map(|(&p, band)| {
                let number = band.next_turn(full, programs, now)?;
                Some((p, band, number))
            })?;
            let (key, item) = (QueueKey { priority, number }, band.item_mut(number)?);
            let wait = match offer(item, full) {
                Ok(taken) => {
                    band.note_turn(number);
                    return Some((self.remove(key)?, taken));
                }
                Err(wait) => wait,
            };
            item.hold = wait.hold().or(item.hold);
            full.0.insert(wait.reach()?);
            band.set_reach(number, wait.reach());
            band.note_wait(number, wait);
            if let Wait::Paced { until, .. } = wait {
                self.paced_until = Some(self.paced_until.map_or(until, |at| at.min(until)));
            }
            let intervals = 1 + self.load.requests / REQUESTS_PER_INTERVAL;
            let check = wait.next_check(now + HOLD_CHECK_INTERVAL * intervals as u32);
            if let Some(at) = check.filter(|_| self.awaiting_check.insert(key)) {
                self.hold_checks.insert((at, key));
            }
        }
    }

    pub fn pop_expired(&mut self, now: Instant) -> Option<Item<T>> {
        let (_, key) = self.first_to_expire().filter(|&(at, _)| at <= now)?;
        self.remove(key)
    }

    /// When [`Self::settle`] is next due, if nothing happens before.
    pub fn next_expiry(&self) -> Option<Instant> {
        let due = self.first_to_expire().into_iter().chain(self.hold_checks.first().copied());
        let paced = self.paced_until.filter(|_| self.load.requests > 0);
        due.map(|(at, _)| at).chain(paced).min()
    }

    /// The earliest expiry and its request. TTLs restart when an empty pool gains an endpoint.
    fn first_to_expire(&self) -> Option<(Instant, QueueKey)> {
        let oldest = |(&priority, band): (&i32, &Band<T>)| {
            let (number, &Item { enqueued_at, .. }) = band.items().next()?;
            let ttl = self.rules.band(priority).ttl;
            let (from, ttl): (_, Duration) = match self.served_since {
                Some(since) => (since.max(enqueued_at), ttl),
                None => (enqueued_at, self.rules.no_endpoint_ttl.unwrap_or(ttl)),
            };
            (!ttl.is_zero()).then_some((from + ttl, QueueKey { priority, number }))
        };
        self.bands.iter().filter_map(oldest).chain(self.own_expiries.first().copied()).min()
    }
}
