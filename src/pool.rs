//! The endpoints and what was last read from each. Writers publish whole snapshots, so a reader
//! never waits.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;

/// What a model server says of itself. `None` is unknown, which is not zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Reading {
    pub waiting: Option<u64>,
    pub running: Option<u64>,
    /// From 0 to 1.
    pub kv_usage: Option<f64>,
    pub capacity_tokens: Option<u64>,
    pub prefix_hits: Option<u64>,
    pub prefix_queries: Option<u64>,
    pub lora: Option<Adapters>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Adapters {
    pub max: Option<u64>,
    pub running: Vec<String>,
    pub waiting: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Snapshot {
    pub reading: Reading,
    /// Requests on the server that are not ours, when it last gave a load gauge.
    pub last_foreign: Option<u64>,
    /// `None` until the first scrape.
    fresh_until: Option<Instant>,
}

impl Snapshot {
    pub fn fresh(&self, now: Instant) -> Option<&Reading> {
        self.fresh_until.is_some_and(|until| now <= until).then_some(&self.reading)
    }

    pub fn foreign(&self, now: Instant) -> Option<u64> {
        let reading = self.fresh(now)?;
        reading.waiting.or(reading.running).and(self.last_foreign)
    }
}

/// An endpoint as discovery describes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub name: String,
    pub address: SocketAddr,
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self { name: address.to_string(), address }
    }
}

/// Never reused, so an endpoint that leaves and returns starts with clean counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId(u64);

#[derive(Debug)]
pub struct Endpoint {
    pub id: EndpointId,
    pub target: Target,
    /// Only the scheduler writes this.
    pub in_flight: AtomicU32,
    /// Picks by target model. They live here so that their series end with the endpoint.
    pub picks: Mutex<BTreeMap<Arc<str>, u64>>,
    snapshot: ArcSwap<Snapshot>,
}

impl Endpoint {
    fn new(target: Target) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: EndpointId(NEXT_ID.fetch_add(1, Relaxed)),
            target,
            in_flight: AtomicU32::new(0),
            picks: Mutex::default(),
            snapshot: ArcSwap::default(),
        }
    }

    pub fn snapshot(&self) -> Guard<Arc<Snapshot>> {
        self.snapshot.load()
    }

    /// Publishes a scrape, during which `ours` of the server's requests were sent by us.
    pub fn publish(&self, reading: Reading, ours: u32, fresh_until: Instant) {
        let load = [reading.waiting, reading.running].into_iter().flatten();
        let foreign = load.reduce(u64::saturating_add).map(|n| n.saturating_sub(ours.into()));
        let last_foreign = foreign.or(self.snapshot().last_foreign);
        let fresh_until = Some(fresh_until);
        self.snapshot.store(Arc::new(Snapshot { reading, last_foreign, fresh_until }));
    }
}

pub type Members = Arc<Vec<Arc<Endpoint>>>;

#[derive(Debug, Default)]
pub struct Pool {
    members: ArcSwap<Vec<Arc<Endpoint>>>,
    changes: watch::Sender<()>,
}

impl Pool {
    pub fn members(&self) -> Guard<Members> {
        self.members.load()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Makes `targets` the pool. Those already in it keep their state. There is one writer.
    pub fn replace(&self, targets: impl IntoIterator<Item = Target>) {
        let before = self.members.load_full();
        let mut known: HashMap<_, _> = before.iter().map(|old| (&old.target, old)).collect();
        let mut targets: Vec<_> = targets.into_iter().collect();
        targets.sort_by_key(|target| target.address);
        targets.dedup_by_key(|target| target.address);
        let mut has_new = false;
        let keep_or_add = |target| match known.remove(&target) {
            Some(endpoint) => Arc::clone(endpoint),
            None => {
                has_new = true;
                Arc::new(Endpoint::new(target))
            }
        };
        let after: Vec<_> = targets.into_iter().map(keep_or_add).collect();
        if has_new || after.len() != before.len() {
            self.members.store(Arc::new(after));
            self.changes.send_replace(());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::testing::{pool_of, target};

    #[test]
    fn endpoints_that_stay_keep_their_identity() {
        let pool = pool_of(2);
        let (kept, changes) = (pool.members()[1].id, pool.changes());
        pool.replace([target(1), target(0), target(1)]);
        assert!(!changes.has_changed().unwrap());
        pool.replace([target(1), target(2)]);
        assert!(changes.has_changed().unwrap());
        assert_eq!((pool.members().len(), pool.members()[0].id), (2, kept));
    }

    #[test]
    fn foreign_load_is_what_we_did_not_send() {
        let (endpoint, now) = (Endpoint::new(target(0)), Instant::now());
        for (waiting, running, foreign) in
            [(None, Some(1), Some(0)), (Some(3), Some(4), Some(5)), (None, None, None)]
        {
            endpoint.publish(Reading { waiting, running, ..Reading::default() }, 2, now);
            assert_eq!(endpoint.snapshot().foreign(now), foreign);
            assert_eq!(endpoint.snapshot().foreign(now + Duration::from_millis(1)), None);
        }
        assert_eq!(endpoint.snapshot().last_foreign, Some(5));
    }
}
