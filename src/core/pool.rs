//! The endpoints and what was last read from each. Writers publish whole snapshots, so a reader
//! never waits.

mod attributes;
mod issuers;
mod models;
mod numbered;
mod reading;
mod rules;

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool, AtomicU32, AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, ArcSwapOption, Guard};
pub use attributes::{Measure, Measures, Node};
pub use issuers::{IssuedId, Issuer, Issuers};
pub use models::{Model, ModelList, adapter_after_base};
pub use numbered::FIRST_NUMBERED_PORT;
use parking_lot::Mutex;
pub use reading::{LoraSlots, NIXL_FAILURES, Rank, Reading, Snapshot};
pub use rules::{Rewrite, Rules};

use super::signal::Signal;

pub const ROLE: &str = "llm-d.ai/role";
pub const ENCODING_ROLES: &[&str] = &["encode", "encode-prefill", "encode-prefill-decode"];
pub const PREFILLING_ROLES: &[&str] =
    &["prefill", "encode-prefill", "prefill-decode", "both", "encode-prefill-decode"];
pub const DECODING_ROLES: &[&str] = &["decode", "prefill-decode", "both", "encode-prefill-decode"];

pub type Labels = BTreeMap<String, String>;

/// The state of an endpoint's scrapes, for the status page.
#[derive(Clone, Debug, Default)]
pub struct Scraping {
    pub engine: Option<&'static str>,
    pub fault: Option<String>,
}

/// The identity of an endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub name: String,
    pub namespace: String,
    pub address: SocketAddr,
    pub node: Node,
    /// The rank that an endpoints file gives it. Otherwise its name may tell.
    pub rank_index: Option<u16>,
}

impl Target {
    pub fn new(name: String, namespace: String, address: SocketAddr) -> Self {
        Self { name, namespace, address, node: Node::default(), rank_index: None }
    }

    /// The pod's name. A pod has one endpoint for each of its ranks.
    pub fn pod(&self) -> &str {
        self.name.rsplit_once("-rank-").map_or(&self.name, |(pod, _)| pod)
    }

    pub fn rank(&self) -> u16 {
        let named = || self.name.rsplit_once("-rank-")?.1.parse().ok();
        self.rank_index.or_else(named).unwrap_or(0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Discovered {
    pub target: Target,
    pub labels: Labels,
}

/// An endpoint's id. One that leaves and returns gets a new one, unless it was still draining.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId(u64);

#[derive(Debug)]
pub struct Endpoint {
    pub id: EndpointId,
    pub target: Target,
    pub issuer: Issuer,
    pub labels: ArcSwap<Labels>,
    pub measures: Measures,
    /// The number of our requests on the endpoint. Only the scheduler writes it.
    pub in_flight: AtomicU32,
    /// Picks by target model. They live here so that their series end with the endpoint.
    pub picks: Mutex<BTreeMap<Arc<str>, u64>>,
    /// The times that it was picked to encode or prefill for another endpoint.
    pub helper_picks: AtomicU64,
    /// Asks for an early scrape: the gauges have probably moved, and a policy ranks by them.
    pub gauges_wanted: Signal,
    /// Asks for a scrape at once, whatever the interval: something may have gone wrong.
    pub scrape_now: Signal,
    /// Asks for its list of models to be read soon, because that may have changed.
    pub models_wanted: AtomicBool,
    /// Whether scrapes go unanswered. Only the scraper writes this field and the next seven.
    pub is_silent: AtomicBool,
    pub is_refusing: AtomicBool,
    /// Whether its port has been closed since the last reading.
    pub was_closed: AtomicBool,
    pub is_loading: AtomicBool,
    /// Whether it has joined or returned, and no scrape has yet shown that it can serve.
    pub is_unconfirmed: AtomicBool,
    pub restarts: AtomicU32,
    pub device_losses: AtomicU32,
    pub scraping: Mutex<Scraping>,
    snapshot: ArcSwap<Snapshot>,
    models: ArcSwapOption<ModelList>,
    publications: AtomicU32,
}

impl Endpoint {
    fn new(target: Target) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: EndpointId(NEXT_ID.fetch_add(1, Relaxed)),
            issuer: Issuer::of(&target),
            target,
            labels: ArcSwap::default(),
            measures: Measures::default(),
            in_flight: AtomicU32::new(0),
            picks: Mutex::default(),
            helper_picks: AtomicU64::new(0),
            gauges_wanted: Signal::default(),
            scrape_now: Signal::default(),
            models_wanted: AtomicBool::new(false),
            is_silent: AtomicBool::new(false),
            is_refusing: AtomicBool::new(false),
            was_closed: AtomicBool::new(false),
            is_loading: AtomicBool::new(false),
            is_unconfirmed: AtomicBool::new(false),
            restarts: AtomicU32::new(0),
            device_losses: AtomicU32::new(0),
            scraping: Mutex::default(),
            snapshot: ArcSwap::default(),
            models: ArcSwapOption::default(),
            publications: AtomicU32::new(0),
        }
    }

    pub fn is_reachable(&self) -> bool {
        !self.is_refusing.load(Relaxed)
    }

    pub fn is_loading(&self) -> bool {
        self.is_loading.load(Relaxed)
    }

    /// Whether requests that can wait should do so until its first scrape, unless that is slow.
    pub fn awaits_scrape(&self) -> bool {
        self.is_unconfirmed.load(Relaxed) && !self.is_silent.load(Relaxed)
    }

    pub fn has_role(&self, roles: &[&str], or_none: bool) -> bool {
        self.labels.load().get(ROLE).map_or(or_none, |role| roles.contains(&&**role))
    }

    pub fn has_role_of(&self, other: &Self) -> bool {
        self.labels.load().get(ROLE) == other.labels.load().get(ROLE)
    }

    pub fn count_pick(&self, target_model: &Arc<str>) {
        *self.picks.lock().entry(Arc::clone(target_model)).or_default() += 1;
    }

    pub fn snapshot(&self) -> Guard<Arc<Snapshot>> {
        self.snapshot.load()
    }

    /// `None` until its list has been read. The list outlasts an outage.
    pub fn models(&self) -> Option<Arc<ModelList>> {
        self.models.load_full()
    }

    pub fn publish_models(&self, list: ModelList) {
        self.models.store(Some(Arc::new(list)));
        self.publications.fetch_add(1, Release);
    }

    /// The number of snapshots and lists published. Reading it is far cheaper than loading a snapshot.
    pub fn publications(&self) -> u32 {
        self.publications.load(Acquire)
    }

    /// Publishes a scrape, during which `ours` of the server's requests were sent by us.
    pub fn publish(&self, reading: Reading, ours: u32, due_at: Instant, staleness: Duration) {
        let load = [reading.waiting, reading.running].into_iter().flatten();
        let external = load.reduce(u64::saturating_add).map(|n| n.saturating_sub(ours.into()));
        let last_external = external.or(self.snapshot().last_external);
        let (due_at, stale_at) = (Some(due_at), Some(due_at + staleness));
        self.snapshot.store(Arc::new(Snapshot { reading, last_external, ours, due_at, stale_at }));
        self.publications.fetch_add(1, Release);
    }
}

pub type Members = Arc<Vec<Arc<Endpoint>>>;

#[derive(Debug, Default)]
pub struct Pool {
    pub rules: ArcSwap<Rules>,
    /// Whether the endpoints' metrics are read.
    pub is_scraped: AtomicBool,
    members: ArcSwap<Vec<Arc<Endpoint>>>,
    /// Endpoints that have left, in case they return with requests still open.
    departed: Mutex<Vec<Weak<Endpoint>>>,
    watchers: Mutex<Vec<Weak<Signal>>>,
}

impl Pool {
    pub fn members(&self) -> Guard<Members> {
        self.members.load()
    }

    pub fn find(&self, address: SocketAddr) -> Option<Arc<Endpoint>> {
        let members = self.members();
        let position = members.binary_search_by_key(&address, |member| member.target.address);
        Some(Arc::clone(&members[position.ok()?]))
    }

    /// A signal that is raised whenever an endpoint joins, leaves or gets other labels.
    pub fn changes(&self) -> Arc<Signal> {
        let signal = Arc::default();
        let mut watchers = self.watchers.lock();
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(Arc::downgrade(&signal));
        signal
    }

    /// Replaces the members with `found`. Those that stay keep their state. Assumes one writer.
    pub fn replace(&self, found: impl IntoIterator<Item = Discovered>) {
        let before = self.members.load_full();
        let mut known: HashMap<_, _> = before.iter().map(|old| (&old.target, old)).collect();
        let mut found: Vec<_> = found.into_iter().collect();
        found.sort_by_key(|found| found.target.address);
        found.dedup_by_key(|found| found.target.address);
        let mut departed = self.departed.lock();
        let mut draining: Vec<_> = departed.iter().filter_map(Weak::upgrade).collect();
        let mut has_changed = false;
        let keep_or_add = |Discovered { target, labels }| {
            let endpoint = known.remove(&target).cloned().unwrap_or_else(|| {
                has_changed = true;
                let is_back =
                    |e: &Arc<Endpoint>| e.target == target && e.in_flight.load(Relaxed) > 0;
                let returned = draining.iter().position(is_back).map(|at| draining.swap_remove(at));
                let endpoint = returned.unwrap_or_else(|| Arc::new(Endpoint::new(target)));
                endpoint.is_unconfirmed.store(self.is_scraped.load(Relaxed), Relaxed);
                endpoint
            });
            if **endpoint.labels.load() != labels {
                has_changed = true;
                endpoint.labels.store(Arc::new(labels));
            }
            endpoint
        };
        let after: Vec<_> = found.into_iter().map(keep_or_add).collect();
        draining.retain(|endpoint| endpoint.in_flight.load(Relaxed) > 0);
        *departed = draining.iter().chain(known.into_values()).map(Arc::downgrade).collect();
        if has_changed || after.len() != before.len() {
            self.members.store(Arc::new(after));
            self.watchers.lock().iter().filter_map(Weak::upgrade).for_each(|s| s.notify_one());
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;

    use super::*;
    use crate::testing::{found, pool_of, target};

    #[test]
    fn endpoints_that_stay_keep_their_identity() {
        let pool = pool_of(2);
        let (kept, changes) = (pool.members()[1].id, pool.changes());
        pool.replace([1, 0, 1].map(found));
        assert!(changes.notified().now_or_never().is_none());
        pool.replace([1, 2].map(found));
        assert!(changes.notified().now_or_never().is_some());
        assert_eq!((pool.members().len(), pool.members()[0].id), (2, kept));
    }

    #[test]
    fn external_load_is_what_we_did_not_send() {
        let (endpoint, now) = (Endpoint::new(target(0)), Instant::now());
        for (waiting, running, external) in
            [(None, Some(1), Some(0)), (Some(3), Some(4), Some(5)), (None, None, None)]
        {
            let reading = Reading { waiting, running, ..Reading::default() };
            endpoint.publish(reading, 2, now, Duration::ZERO);
            assert_eq!(endpoint.snapshot().external(now), external);
            assert_eq!(endpoint.snapshot().external(now + Duration::from_millis(1)), None);
        }
        assert_eq!(endpoint.snapshot().last_external, Some(5));
    }
}
