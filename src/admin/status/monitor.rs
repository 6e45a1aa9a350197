//! Looks at the pool every few seconds, and when it changes, and remembers what it saw.
//!
//! It only reads counters that are kept anyway, so requests do no work for it.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::{Mutex, MutexGuard};
use tokio::time::sleep;

use super::{
    Level, Summary,
    events::{Events, Kind},
    findings::{Evidence, Finding},
    history::{Errors, Gauges, History, INTERVAL},
    ledger::Ledger,
    roster::Roster,
    tally::Ratio,
};
use crate::core::scheduler::Overview;
use crate::router::Router;
use crate::sources::kubernetes::lease::Leadership;

/// The least time between two looks that changes ask for, however many endpoints flap.
const REST: Duration = Duration::from_millis(250);

pub struct Monitor {
    pub(super) router: Arc<Router>,
    pub(super) started: SystemTime,
    started_at: Instant,
    /// This lock is taken before the queue's and the scheduler's.
    memory: Mutex<Memory>,
}

pub(super) struct Memory {
    pub roster: Roster,
    pub ledger: Ledger,
    pub history: History,
    pub events: Events,
    pub summary: Summary,
    /// `None` if there is no election.
    pub leadership: Option<Leadership>,
    pub is_draining: bool,
    gauges: Gauges,
    counted: Counters,
    /// When each finding began, and the event for its end.
    open_findings: BTreeMap<String, (SystemTime, Option<&'static str>)>,
}

#[derive(Default)]
struct Counters {
    errors: Errors,
    predicted_hits: Ratio,
    reloads: u64,
    failed_reloads: u64,
}

impl Monitor {
    pub fn new(router: Arc<Router>) -> Arc<Self> {
        let (started, started_at) = (SystemTime::now(), Instant::now());
        let mut events = Events::default();
        let text = concat!("usher ", env!("CARGO_PKG_VERSION"), " started.");
        events.add(Kind::Process, Level::Note, text, started);
        let memory = Mutex::new(Memory {
            roster: Roster::default(),
            ledger: Ledger::default(),
            history: History::new(started_at),
            events,
            summary: Summary::default(),
            leadership: None,
            is_draining: false,
            gauges: Gauges::default(),
            counted: Counters::default(),
            open_findings: BTreeMap::new(),
        });
        Arc::new(Self { router, started, started_at, memory })
    }

    pub async fn run(self: Arc<Self>) {
        let membership = self.router.pool.changes();
        let look = || drop(self.look(Instant::now(), SystemTime::now()));
        let follow_changes = async {
            loop {
                look();
                sleep(REST).await;
                tokio::select! {
                    () = membership.notified() => {}
                    () = self.router.metrics.changes.notified() => {}
                }
            }
        };
        let take_samples = async {
            loop {
                sleep(INTERVAL).await;
                self.sample(Instant::now(), SystemTime::now());
            }
        };
        tokio::join!(follow_changes, take_samples);
    }

    pub fn note_leadership(&self, leadership: Leadership) {
        let (level, text) = match leadership {
            Leadership::Ours => (Level::Note, "This replica became the leader."),
            Leadership::Theirs => (Level::Note, "Another replica leads, so this one stands by."),
            Leadership::Unknown => (Level::Warning, "This replica does not hold the Lease."),
        };
        let mut memory = self.memory.lock();
        if memory.leadership.replace(leadership) != Some(leadership) {
            memory.events.add(Kind::Leader, level, text, SystemTime::now());
            self.router.metrics.changes.notify_one();
        }
    }

    pub fn note_draining(&self) {
        let mut memory = self.memory.lock();
        if mem::replace(&mut memory.is_draining, true) {
            return;
        }
        memory.events.add(
            Kind::Process,
            Level::Warning,
            "usher was told to stop.",
            SystemTime::now(),
        );
        self.router.metrics.changes.notify_one();
    }

    pub(super) fn sample(&self, now: Instant, time: SystemTime) {
        let (mut memory, _) = self.look(now, time);
        let gauges = memory.gauges;
        memory.history.close_sample(gauges, now, time);
    }

    /// Brings the memory up to date, and returns it with the endpoints as it saw them.
    pub(super) fn look(
        &self,
        now: Instant,
        time: SystemTime,
    ) -> (MutexGuard<'_, Memory>, Vec<Overview>) {
        let (router, mut guard) = (&*self.router, self.memory.lock());
        let (memory, pool) = (&mut *guard, router.overview(now));
        let minute = now.saturating_duration_since(self.started_at).as_secs() / 60;
        let activity = &mut memory.history.open;
        activity.traffic += &memory.ledger.update(&router.metrics.requests.used(), minute);
        activity.reported_hits += memory.roster.update(&pool, &mut memory.events, now, time);
        memory.count(Counters::of(router), time);
        memory.gauges = gauges(router, &pool, now);

        let findings =
            Evidence { router, pool: &pool, memory, gauges: memory.gauges, now }.findings();
        let dated = memory.date(findings, time);
        memory.summary = Summary::new(dated, &pool, memory.history.last_minute(), time);
        (guard, pool)
    }
}

impl Memory {
    pub fn is_open(&self, finding: &str) -> bool {
        self.open_findings.contains_key(finding)
    }

    fn count(&mut self, total: Counters, time: SystemTime) {
        let (earlier, activity) = (&self.counted, &mut self.history.open);
        for (at, sum) in activity.errors.iter_mut().enumerate() {
            *sum += total.errors[at] - earlier.errors[at];
        }
        activity.predicted_hits += total.predicted_hits.since(earlier.predicted_hits);
        if total.failed_reloads > earlier.failed_reloads {
            let text = "The config file changed, and was refused.";
            self.events.add(Kind::Config, Level::Warning, text, time);
        }
        if total.reloads > earlier.reloads {
            self.events.add(Kind::Config, Level::Note, "The config was reloaded.", time);
        }
        self.counted = total;
    }

    /// Gives each finding the time at which it began, and records those that begin and end.
    fn date(&mut self, findings: Vec<Finding>, time: SystemTime) -> Vec<(Finding, SystemTime)> {
        let mut earlier = mem::take(&mut self.open_findings);
        let date = |finding: Finding| {
            let known = earlier.remove(&finding.key).map(|(since, _)| since);
            if known.is_none() && finding.ending.is_some() {
                self.events.add(Kind::Pool, finding.level, &finding.text, time);
            }
            let since = finding.since.or(known).unwrap_or(time);
            self.open_findings.insert(finding.key.clone(), (since, finding.ending));
            (finding, since)
        };
        let dated = findings.into_iter().map(date).collect();
        for text in earlier.into_values().filter_map(|(_, ending)| ending) {
            self.events.add(Kind::Pool, Level::Note, text, time);
        }
        dated
    }
}

impl Counters {
    fn of(router: &Router) -> Self {
        let (metrics, policy) = (&router.metrics, router.policy());
        let shown = policy.reported_index().map(|at| &policy.indexes[at].name);
        let mut predicted_hits = Ratio::default();
        for ((index, ..), tokens) in metrics.scheduling.predictions.lock().iter() {
            if Some(index) == shown {
                let (part, whole) = (tokens.picked.sum() as u64, tokens.prompt.sum() as u64);
                predicted_hits += Ratio { part, whole };
            }
        }
        Self {
            errors: metrics.errors.counts(),
            predicted_hits,
            reloads: metrics.reloads.successes.load(Relaxed),
            failed_reloads: metrics.reloads.failures.load(Relaxed),
        }
    }
}

fn gauges(router: &Router, pool: &[Overview], now: Instant) -> Gauges {
    let mut gauges = Gauges::default();
    for Overview { endpoint, .. } in pool {
        let waiting = endpoint.snapshot().fresh(now).and_then(|reading| reading.waiting);
        gauges.in_engine_queues = gauges.in_engine_queues.saturating_add(waiting.unwrap_or(0));
        gauges.in_flight += u64::from(endpoint.in_flight.load(Relaxed));
    }
    router.flow_control.for_each_waiting(|_, hold| match hold {
        Some(_) => gauges.held += 1,
        None => gauges.queued += 1,
    });
    gauges
}
