//! Requests whose replies the gateway does not show us.
//!
//! If they were released at once, every pick between two scrapes would see the same load. So each
//! stays counted on its endpoint, and the oldest are released as the engine's gauges fall.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

use super::Router;
use crate::core::{
    pool::{Endpoint, EndpointId},
    scheduler::{Assignment, Outcome, Scheduler},
};

const TICK: Duration = Duration::from_millis(50);
/// The time after which a request has reached its engine, and shows in the next scrape.
const TRAVEL_TIME: Duration = Duration::from_millis(100);
/// How long a request is taken to run on an endpoint whose load cannot be read.
const ASSUMED_DURATION: Duration = Duration::from_secs(10);
const MAX_PER_ENDPOINT: usize = 4096;

#[derive(Debug, Default)]
pub struct Unobserved {
    /// Non-empty lists of requests, oldest first. This lock is taken before the scheduler's.
    by_endpoint: Mutex<HashMap<EndpointId, VecDeque<Request>>>,
    wakeup: Notify,
}

#[derive(Debug)]
struct Request {
    assignment: Assignment,
    /// The endpoint's snapshot count once `TRAVEL_TIME` had passed. Later ones include the request.
    arrived_by: Option<u32>,
    has_first_token: bool,
}

impl Router {
    pub(super) fn keep_unobserved(&self, mut assignment: Assignment) {
        assignment.mark_late();
        self.scheduler().stop_watching(&mut assignment);
        let mut all = self.unobserved.by_endpoint.lock();
        let requests = all.entry(assignment.endpoint.id).or_default();
        requests.push_back(Request { assignment, arrived_by: None, has_first_token: false });
        self.unobserved.wakeup.notify_one();
    }

    /// Releases unobserved requests in the background. None stays counted beyond `longest`.
    pub async fn follow_unobserved(self: Arc<Self>, longest: Duration) {
        loop {
            self.unobserved.wakeup.notified().await;
            while self.settle_unobserved(longest, Instant::now()) {
                sleep(TICK).await;
            }
        }
    }

    /// Releases the requests that have probably ended. True if some are still counted.
    pub fn settle_unobserved(&self, longest: Duration, now: Instant) -> bool {
        let mut all = self.unobserved.by_endpoint.lock();
        all.retain(|_, requests| {
            let endpoint = Arc::clone(&requests[0].assignment.endpoint);
            settle(requests, &endpoint, &mut self.scheduler(), longest, now);
            endpoint.gauges_wanted.notify_one();
            !requests.is_empty()
        });
        self.flow_control.wake();
        !all.is_empty()
    }
}

fn settle(
    requests: &mut VecDeque<Request>,
    endpoint: &Endpoint,
    scheduler: &mut Scheduler,
    longest: Duration,
    now: Instant,
) {
    let age = |request: &Request| now.saturating_duration_since(request.assignment.dispatched_at);
    let (publications, snapshot) = (endpoint.publications(), endpoint.snapshot());
    for request in requests.iter_mut().filter(|request| age(request) >= TRAVEL_TIME) {
        request.arrived_by.get_or_insert(publications);
    }
    let is_scraped = |request: &&Request| request.arrived_by.is_some_and(|by| by != publications);
    let scraped = requests.iter().take_while(is_scraped).count();
    let observed = (endpoint.in_flight.load(Relaxed) as usize).saturating_sub(requests.len());
    let older_than = |limit| requests.iter().take_while(|request| age(request) >= limit).count();

    // Engines serve in order of arrival, so those that have ended are taken to be the oldest.
    let reading = snapshot.fresh(now).filter(|reading| reading.running.is_some());
    let (ended, started) = match reading {
        Some(reading) => {
            let waiting = reading.waiting.unwrap_or(0) as usize;
            let load = waiting.saturating_add(reading.running.unwrap_or(0) as usize);
            (scraped.saturating_sub(load.saturating_sub(observed)), scraped.saturating_sub(waiting))
        }
        None => (older_than(ASSUMED_DURATION), older_than(ASSUMED_DURATION / 10)),
    };
    let ended = ended.max(older_than(longest)).max(requests.len().saturating_sub(MAX_PER_ENDPOINT));

    for request in requests.iter_mut().take(started).filter(|request| !request.has_first_token) {
        request.has_first_token = true;
        scheduler.first_token(&mut request.assignment, now);
    }
    requests
        .drain(..ended)
        .for_each(|request| scheduler.finish(request.assignment, Outcome::ran(0), now));
}
