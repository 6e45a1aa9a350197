//! The scheduler as the worker threads share it.
//!
//! Picking and counting happen under one short lock, so a pick is counted before the next one
//! reads. Scrapes and ordinary tokens never take that lock.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::{
    pool::Pool,
    prefix::BLOCK_TOKENS,
    schedule::{Demand, Outcome, Placement, Scheduler, Subset},
    telemetry::Metrics,
};

#[derive(Debug)]
pub struct Picker {
    pub pool: Arc<Pool>,
    pub metrics: Metrics,
    scheduler: Mutex<Scheduler>,
}

impl Picker {
    pub fn new(pool: Arc<Pool>, metrics: Metrics, index_bytes: usize) -> Self {
        let scheduler = Scheduler::new(index_bytes, fastrand::u64(..), Instant::now());
        Self { pool, metrics, scheduler: Mutex::new(scheduler) }
    }

    /// `model_label` is the target model as the metrics know it.
    pub fn dispatch(
        self: &Arc<Self>,
        demand: Demand,
        subset: Option<&Subset>,
        model_label: &Arc<str>,
        now: Instant,
    ) -> Option<InFlight> {
        let started = Instant::now();
        let placement = self.scheduler().dispatch(demand, subset, now);
        let metrics = &self.metrics.scheduling;
        metrics.record(model_label, placement.as_ref().map(|p| &*p.endpoint), started.elapsed());
        let placement = placement?;
        metrics.record_match(placement.matched_blocks, placement.demand.blocks.len(), BLOCK_TOKENS);
        let outcome = Outcome::Ran { output_tokens: 0 };
        Some(InFlight { picker: Arc::clone(self), placement: Some(placement), outcome })
    }

    pub fn indexed_blocks(&self) -> usize {
        self.scheduler().indexed_blocks()
    }

    /// Frees the state of endpoints that leave, even while no request comes.
    pub async fn follow_pool(self: Arc<Self>) {
        let mut changes = self.pool.changes();
        while changes.changed().await.is_ok() {
            drop(self.scheduler());
        }
    }

    fn scheduler(&self) -> MutexGuard<'_, Scheduler> {
        let mut scheduler = self.scheduler.lock();
        scheduler.set_members(&self.pool.members());
        scheduler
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
    pub fn address(&self) -> SocketAddr {
        self.placement.as_ref().expect("present until drop").endpoint.target.address
    }

    pub fn first_token(&mut self, now: Instant) {
        if let Some(placement) = &mut self.placement {
            self.picker.scheduler().first_token(placement, now);
        }
    }

    /// Moves the count to the endpoint that really served. False if that is not in the pool.
    pub fn served_by(&mut self, address: SocketAddr) -> bool {
        address == self.address()
            || self.placement.as_mut().is_some_and(|p| self.picker.scheduler().relocate(p, address))
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if let Some(placement) = self.placement.take() {
            self.picker.scheduler().finish(placement, self.outcome);
        }
    }
}
