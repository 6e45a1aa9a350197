//! The gateway-independent handling of a request: parsing, queueing, assignment to an endpoint, and
//! tracking of the reply.
//!
//! Picking and counting happen under one short lock, so a pick is counted before the next one
//! reads. Scrapes and ordinary tokens never take that lock.

mod body;
mod budget;
mod bursts;
mod flow_control;
pub mod headers;
mod health;
mod holds;
mod ids;
mod in_flight;
mod models;
mod parse;
mod refusal;
mod request;
mod response;
mod shadow;
pub mod tokenizer;
mod unobserved;
mod usage_report;

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, ArcSwapOption};
pub use body::BodyPlan;
pub use budget::{Budget, Claim, FREE_BYTES};
use bursts::Bursts;
use flow_control::FlowController;
pub use flow_control::{Admission, Rejection, Ticket, Verdict};
pub use holds::HeldRequest;
use ids::{IdMemory, RequestIds};
pub use in_flight::InFlightGuard;
use parking_lot::{Mutex, MutexGuard};
pub use parse::{Edits, ParseJob, Parsed, RequestSummary, read_headers_alone, unread_features};
pub use refusal::Refusal;
pub use request::RouteRequest;
pub use response::ResponseTracker;
pub use shadow::ShadowPick;
use tracing::warn;
use unobserved::Unobserved;

use crate::core::{
    flow_control::HoldTerms,
    index::{Adapters, ExactIndex, Extent},
    pool::{Endpoint, Pool},
    scheduler::{
        Assignment, Detector, Journal, LOOKUP_STEP, Outcome, Overview, PREDICTION_STEP, PluginInfo,
        Policy, RequestFeatures, Saturation, Scheduler, Settings, Stage, Unassigned,
    },
    signal::Signal,
};
use crate::support::log::Throttle;
use crate::telemetry::Metrics;
use tokenizer::Tokenizer;

#[derive(Debug)]
pub struct Router {
    pub pool: Arc<Pool>,
    pub metrics: Metrics,
    pub flow_control: FlowController,
    pub tokenizer: ArcSwapOption<Tokenizer>,
    pub adapters: Adapters,
    pub ids: IdMemory,
    /// The config in force, as `usher check` prints it.
    pub config_description: Mutex<String>,
    policy: ArcSwap<Policy>,
    scheduler: Mutex<Scheduler>,
    bursts: Bursts,
    unobserved: Unobserved,
    /// Raised when a request is dispatched or queued.
    has_requests: Signal,
    knows_endings: AtomicBool,
}

impl Router {
    pub fn new(pool: Arc<Pool>, policy: Arc<Policy>, metrics: Metrics, settings: Settings) -> Self {
        let mut scheduler = Scheduler::new(settings, fastrand::u64(..), Instant::now());
        scheduler.set_indexes(&policy.indexes);
        Self {
            pool,
            metrics,
            flow_control: FlowController::new(&policy),
            tokenizer: ArcSwapOption::default(),
            adapters: Adapters::default(),
            ids: IdMemory::new(settings.follows_ids),
            config_description: Mutex::default(),
            policy: ArcSwap::new(policy),
            scheduler: Mutex::new(scheduler),
            bursts: Bursts::default(),
            unobserved: Unobserved::default(),
            has_requests: Signal::default(),
            knows_endings: AtomicBool::new(false),
        }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }

    /// Whether a request may have to wait for its tokens, or for the rest of its burst.
    fn makes_requests_wait(&self) -> bool {
        self.tokenizer.load().is_some()
            || self.policy.load().indexes.iter().any(|index| index.burst.is_some())
    }

    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.scheduler().set_indexes(&policy.indexes);
        self.metrics.scheduling.retain(&policy);
        self.policy.store(Arc::clone(&policy));
        self.flow_control.set_rules(policy.queueing.clone());
        self.warn_of_capped_indexes();
    }

    /// Assigns an endpoint now. Requests come here through [`Self::admit`], in `flow_control.rs`.
    pub fn dispatch(
        self: &Arc<Self>,
        request: &RouteRequest,
        hold: HoldTerms,
        now: Instant,
    ) -> Result<InFlightGuard, Unassigned> {
        let RouteRequest { features, series, .. } = request;
        let metrics = &self.metrics.scheduling;
        let started = Instant::now();
        let (mut step_started, mut predicted_in) = (started, Duration::ZERO);
        let mut timer = |point, step: &PluginInfo| {
            let now = Instant::now();
            let took = now - std::mem::replace(&mut step_started, now);
            match point {
                LOOKUP_STEP => return,
                PREDICTION_STEP => predicted_in = took,
                _ => {}
            }
            metrics.record_step(point, step, took);
        };
        let mut scheduler = self.scheduler();
        if features.policy.queueing.is_some() {
            scheduler.pool_rules = self.pool.rules.load_full();
        }
        let assignment = scheduler.dispatch(request.pick_request(hold), now, &mut timer);
        drop(scheduler);
        if let Err(must_wait @ Unassigned::MustWait(_)) = assignment {
            return Err(must_wait);
        }
        let took = started.elapsed();
        metrics.record(&series.labels.target_model, assignment.as_ref().ok(), took);
        let mut assignment = assignment?;
        assignment.timing_mut().into_iter().for_each(|timing| timing.predicted_in = predicted_in);
        if let Some(index) = features.chains.iter().position(|chain| chain.exact.is_some()) {
            let best = assignment.best_matches[index].available;
            self.metrics.kv_events.count_lookup(assignment.matched[index], best, took);
        }
        Ok(InFlightGuard::new(self, assignment))
    }

    /// Frees the state of endpoints that leave, even while no request comes.
    pub async fn follow_pool(self: Arc<Self>) {
        let changes = self.pool.changes();
        loop {
            self.warn_of_capped_indexes();
            self.flow_control.wake();
            changes.notified().await;
        }
    }

    pub fn routes_by_model(&self) -> bool {
        self.scheduler().settings.routes_by_model
    }

    pub fn overview(&self, now: Instant) -> Vec<Overview> {
        self.scheduler().overview(now)
    }

    pub fn bytes_per_token(&self) -> Vec<(String, f64)> {
        self.scheduler().bytes_per_token()
    }

    pub fn index_sizes(&self) -> Vec<(Arc<str>, usize)> {
        self.scheduler().index_sizes()
    }

    pub fn saturation(&self, policy: &Arc<Policy>, now: Instant) -> Saturation {
        self.scheduler().saturation(policy, now)
    }

    pub fn saturation_by(
        &self,
        detector: &dyn Detector,
        policy: &Arc<Policy>,
        now: Instant,
    ) -> Saturation {
        self.scheduler().saturation_by(detector, policy, now)
    }

    /// The limit on one endpoint's blocks in the exact index, which stores two keys per block.
    pub fn exact_index_limit(&self) -> usize {
        self.scheduler().block_share() / 2
    }

    pub fn change_exact_index(&self, endpoint: &Endpoint, change: impl FnOnce(&mut ExactIndex)) {
        self.scheduler().exact_index_of(endpoint).map(change);
    }

    /// Starts to record this replica's events, for publishing to the other replicas.
    pub fn open_journal(&self) -> Arc<Journal> {
        let journal = Arc::clone(self.ids.journal.get_or_init(Arc::default));
        Arc::clone(self.scheduler().journal.insert(journal))
    }

    /// Replays another replica's assignment. The other `peer_` methods replay its later events.
    pub fn peer_dispatch(
        &self,
        endpoint: &Endpoint,
        rank: Option<u16>,
        stage: Stage,
        features: RequestFeatures,
        now: Instant,
    ) -> Option<Assignment> {
        self.scheduler().assign_to(endpoint, rank, stage, &Arc::new(features), None, now)
    }

    pub fn peer_first_token(&self, assignment: &mut Assignment, now: Instant) {
        self.scheduler().first_token(assignment, now);
    }

    pub fn peer_finish(&self, assignment: Assignment, outcome: Outcome, now: Instant) {
        self.scheduler().finish(assignment, outcome, now);
    }

    #[cfg(test)]
    pub fn replace_scheduler(&self, scheduler: Scheduler) {
        *self.scheduler.lock() = scheduler;
    }

    /// Takes the lock, and brings the scheduler up to date with the pool.
    fn scheduler(&self) -> MutexGuard<'_, Scheduler> {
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
