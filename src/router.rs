//! The scheduler as the worker threads share it.
//!
//! Picking and counting happen under one short lock, so a pick is counted before the next one
//! reads. Scrapes and ordinary tokens never take that lock.

pub mod budget;
mod flow_control;
pub mod headers;
mod in_flight;
pub mod parse;
mod refusal;
pub mod response;
pub mod tokenizer;
mod unobserved;

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, ArcSwapOption};
pub use budget::Budget;
use flow_control::FlowController;
pub use flow_control::{Admission, Rejection, Ticket, Verdict};
pub use in_flight::InFlightGuard;
use parking_lot::{Mutex, MutexGuard};
pub use refusal::Refusal;
use tracing::warn;
use unobserved::Unobserved;

use crate::core::{
    index::Adapters,
    pool::Pool,
    scheduler::{
        Extent, Flow, HeaderLookup, Order, Policy, RequestFeatures, Scheduler, Settings, Step,
        Subset, Unassigned,
    },
};
use crate::support::log::Throttle;
use crate::telemetry::{Labels, Metrics, RequestSeries};
use tokenizer::Tokenizer;

#[derive(Debug)]
pub struct Router {
    pub pool: Arc<Pool>,
    pub metrics: Metrics,
    pub flow_control: FlowController,
    pub tokenizer: ArcSwapOption<Tokenizer>,
    pub adapters: Adapters,
    /// The config in force, as `usher check` prints it.
    pub config_description: Mutex<String>,
    policy: ArcSwap<Policy>,
    scheduler: Mutex<Scheduler>,
    unobserved: Unobserved,
}

/// A request that wants an endpoint.
pub struct RouteRequest {
    pub features: Arc<RequestFeatures>,
    /// Unlike those of `series`, these two are never lumped with others.
    pub tenant: Arc<str>,
    pub priority: i32,
    pub series: Arc<RequestSeries>,
    pub headers: Arc<dyn HeaderLookup + Send + Sync>,
    pub subset: Option<Subset>,
    pub bytes: u64,
    /// When its client wants a first token.
    pub due_at: Option<Instant>,
    /// The longest that its client wants it queued.
    pub queue_ttl: Option<Duration>,
}

impl RouteRequest {
    pub fn new(
        router: &Router,
        features: RequestFeatures,
        labels: Labels,
        headers: Arc<dyn HeaderLookup + Send + Sync>,
    ) -> Self {
        Self {
            tenant: Arc::clone(&labels.fairness_id),
            priority: if features.has_body { labels.priority } else { 0 },
            features: Arc::new(features),
            series: router.metrics.requests.series(labels),
            headers,
            subset: None,
            bytes: 0,
            due_at: None,
            queue_ttl: None,
        }
    }

    /// One that no gateway sent.
    #[cfg(any(test, feature = "internals"))]
    pub fn bare(router: &Router, features: RequestFeatures) -> Self {
        Self::new(
            router,
            features,
            Labels::new("m", "m", None, 0),
            Arc::new(crate::core::scheduler::NoHeaders),
        )
    }

    /// The in-flight gauges know its tenant only as the other metrics do.
    pub fn order(&self) -> Order<'_> {
        let flow = Flow {
            fairness_id: Arc::clone(&self.series.labels.fairness_id),
            priority: self.priority,
        };
        Order {
            features: Arc::clone(&self.features),
            flow,
            headers: &*self.headers,
            subset: self.subset.as_ref(),
        }
    }

    fn queue_flow(&self) -> Flow {
        Flow { fairness_id: Arc::clone(&self.tenant), priority: self.priority }
    }
}

/// The headers may hold secrets.
impl fmt::Debug for RouteRequest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Application").field("flow", &self.queue_flow()).finish_non_exhaustive()
    }
}

impl Router {
    pub fn new(pool: Arc<Pool>, policy: Arc<Policy>, metrics: Metrics, settings: Settings) -> Self {
        let mut scheduler = Scheduler::new(settings, fastrand::u64(..), Instant::now());
        scheduler.set_indexes(&policy.indexes);
        let (flow_control, scheduler) = (FlowController::new(&policy), Mutex::new(scheduler));
        let (tokenizer, adapters, config_description) = Default::default();
        Self {
            pool,
            metrics,
            flow_control,
            tokenizer,
            adapters,
            config_description,
            policy: ArcSwap::new(policy),
            scheduler,
            unobserved: Unobserved::default(),
        }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }

    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.scheduler().set_indexes(&policy.indexes);
        self.metrics.scheduling.retain(&policy);
        self.policy.store(Arc::clone(&policy));
        self.flow_control.set_rules(policy.queueing.clone());
        self.warn_of_capped_indexes();
    }

    /// Picks at once, whatever flow control would say.
    pub fn dispatch(
        self: &Arc<Self>,
        request: &RouteRequest,
        now: Instant,
    ) -> Result<InFlightGuard, Unassigned> {
        let (RouteRequest { features, series, .. }, order) = (request, request.order());
        let metrics = &self.metrics.scheduling;
        let started = Instant::now();
        let mut step_started = started;
        let mut timer = |point, step: &Step| {
            let now = Instant::now();
            metrics.record_step(point, step, now - std::mem::replace(&mut step_started, now));
        };
        let assignment = self.scheduler().dispatch(order, now, &mut timer);
        let took = started.elapsed();
        metrics.record(&series.labels.target_model, assignment.as_ref().ok(), took);
        let assignment = assignment?;
        if let Some(index) = features.chains.iter().position(|chain| chain.exact.is_some()) {
            self.metrics.kv_events.count_lookup(
                assignment.matched[index],
                assignment.best_matches[index].available,
                took,
            );
        }
        Ok(InFlightGuard::new(self, assignment))
    }

    /// Counts a request that another picker sent to `address`, if that is in the pool.
    pub fn observe(
        self: &Arc<Self>,
        request: &RouteRequest,
        address: SocketAddr,
        now: Instant,
    ) -> Option<InFlightGuard> {
        let endpoint = self.pool.find(address)?;
        let assignment = self.scheduler().observe(&endpoint, request.order(), now)?;
        endpoint.count_pick(&request.series.labels.target_model);
        Some(InFlightGuard::new(self, assignment))
    }

    /// Frees the state of endpoints that leave, even while no request comes.
    pub async fn follow_pool(self: Arc<Self>) {
        let mut changes = self.pool.changes();
        loop {
            self.warn_of_capped_indexes();
            self.flow_control.wake();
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
