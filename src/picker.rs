//! The scheduler as the worker threads share it.
//!
//! Picking and counting happen under one short lock, so a pick is counted before the next one
//! reads. Scrapes and ordinary tokens never take that lock.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use arc_swap::ArcSwap;
use parking_lot::{Mutex, MutexGuard};
use tracing::{info, warn};

use crate::{
    pool::Pool,
    schedule::{
        Change, Extent, Order, Outcome, Placement, Policy, Scheduler, Settings, Step, Unplaced,
    },
    telemetry::{Metrics, log::Throttle},
};

#[derive(Debug)]
pub struct Picker {
    pub pool: Arc<Pool>,
    pub metrics: Metrics,
    policy: ArcSwap<Policy>,
    scheduler: Mutex<Scheduler>,
}

impl Picker {
    pub fn new(pool: Arc<Pool>, policy: Arc<Policy>, metrics: Metrics, settings: Settings) -> Self {
        let mut scheduler = Scheduler::new(settings, fastrand::u64(..), Instant::now());
        scheduler.set_indexes(&policy.indexes);
        Self { pool, metrics, policy: ArcSwap::new(policy), scheduler: Mutex::new(scheduler) }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }

    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.scheduler().set_indexes(&policy.indexes);
        self.metrics.scheduling.retain(&policy);
        self.policy.store(policy);
        self.warn_of_capped_indexes();
    }

    /// `model_label` is the target model as the metrics know it.
    pub fn dispatch(
        self: &Arc<Self>,
        order: Order,
        model_label: &Arc<str>,
        now: Instant,
    ) -> Result<InFlight, Unplaced> {
        let metrics = &self.metrics.scheduling;
        let started = Instant::now();
        let mut lap_started = started;
        let mut lap = |point, step: &Step| {
            let now = Instant::now();
            metrics.record_step(point, step, now - std::mem::replace(&mut lap_started, now));
        };
        let placement = self.scheduler().dispatch(order, now, &mut lap);
        metrics.record(model_label, placement.as_ref().ok(), started.elapsed());
        let outcome = Outcome::ran(0);
        Ok(InFlight { picker: Arc::clone(self), placement: Some(placement?), outcome })
    }

    /// Frees the state of endpoints that leave, even while no request comes.
    pub async fn follow_pool(self: Arc<Self>) {
        let mut changes = self.pool.changes();
        loop {
            self.warn_of_capped_indexes();
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    /// The scheduler, brought up to date with the pool.
    pub fn scheduler(&self) -> MutexGuard<'_, Scheduler> {
        let mut scheduler = self.scheduler.lock();
        scheduler.set_members(&self.pool.members());
        scheduler
    }

    fn warn_of_capped_indexes(&self) {
        static CAPPED: Throttle = Throttle::new();
        let share = self.scheduler().block_share();
        for index in self.policy().indexes.iter().filter(|index| !index.follows_engine_capacity) {
            if matches!(index.capacity, Extent::Blocks(blocks) if blocks > share as u64)
                && CAPPED.allows(Instant::now())
            {
                warn!(
                    index = &*index.name,
                    blocks = share,
                    "lruCapacityPerServer is cut to fit --prefix-index-memory"
                );
            }
        }
    }
}

/// Counts a request on its endpoint for exactly as long as it lives.
#[derive(Debug)]
pub struct InFlight {
    picker: Arc<Picker>,
    /// Taken only on drop.
    placement: Option<Placement>,
    pub outcome: Outcome,
}

impl InFlight {
    pub fn placement(&self) -> &Placement {
        self.placement.as_ref().expect("present until drop")
    }

    pub fn address(&self) -> SocketAddr {
        self.placement().endpoint.target.address
    }

    pub fn first_token(&mut self, now: Instant) {
        if let Some(placement) = &mut self.placement {
            self.picker.scheduler().first_token(placement, now);
        }
    }

    /// Lets the reply's status count for or against the endpoint. A 4xx is the client's own.
    pub fn judge(&self, status: u16, now: Instant) {
        if !matches!(status, 200..300 | 500..) {
            return;
        }
        let has_failed = status >= 500;
        if has_failed {
            self.doubt();
        }
        let changes = self.picker.scheduler().judge(self.placement(), has_failed, now);
        for (endpoint, change) in changes {
            let endpoint = &endpoint.target.name;
            match change {
                Change::Ejected => {
                    self.picker.metrics.ejections.fetch_add(1, Relaxed);
                    warn!(endpoint, status, "ejected, because its replies fail and others' do not");
                }
                Change::Returning => info!(endpoint, "answers again, and returns gradually"),
                Change::Pardoned => info!(endpoint, "back in use, because the others fail too"),
            }
        }
    }

    /// Has the endpoint scraped at once.
    pub fn doubt(&self) {
        self.placement().endpoint.scrape_now.notify_one();
    }

    /// Moves the count to the endpoint that really served. False if that is not in the pool.
    pub fn served_by(&mut self, address: SocketAddr, now: Instant) -> bool {
        if address == self.address() {
            return true;
        }
        // The gateway comes to a fallback only if it got no reply from our choice.
        if self.placement().fallbacks.contains(&address) {
            self.judge(http::StatusCode::BAD_GATEWAY.as_u16(), now);
        }
        self.placement.as_mut().is_some_and(|p| self.picker.scheduler().relocate(p, address))
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if let Some(placement) = self.placement.take() {
            self.picker.scheduler().finish(placement, self.outcome);
        }
    }
}
