//! Notices replies that stall while no other event comes, and logs each change of health.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use tracing::{error, info, warn};

use super::Router;
use crate::core::{health::Problem, scheduler::HealthNews};

const TICK: Duration = Duration::from_millis(250);

impl Router {
    /// Ticks while any request is open or waits, and sleeps otherwise.
    pub async fn follow_health(self: Arc<Self>) {
        loop {
            self.has_requests.notified().await;
            loop {
                tokio::time::sleep(TICK).await;
                self.report_health(Instant::now());
                // A probe may have come due, or a reading grown stale.
                self.flow_control.wake();
                let is_idle = self.pool.members().iter().all(|e| e.in_flight.load(Relaxed) == 0);
                if is_idle && !self.flow_control.has_waiters() {
                    break;
                }
            }
        }
    }

    pub fn is_pool_failing(&self) -> bool {
        self.scheduler().is_pool_failing()
    }

    pub(super) fn report_health(&self, now: Instant) {
        let HealthNews { endpoints, is_pool_failing } = self.scheduler().health_news(now);
        if !endpoints.is_empty() || is_pool_failing.is_some() {
            self.metrics.changes.notify_one();
        }
        for (endpoint, problem) in endpoints {
            let endpoint = &endpoint.target.name;
            match problem {
                Some(Problem { state, reason: Some(reason), explanation }) => {
                    self.metrics.ejections.fetch_add((state == "ejected").into(), Relaxed);
                    warn!(endpoint, reason, "{state}, because {explanation}");
                }
                Some(_) => info!(endpoint, "answers again, and returns gradually"),
                None => info!(endpoint, "back in use"),
            }
        }
        match is_pool_failing {
            Some(true) => {
                error!("the whole pool is failing: every endpoint of a model answers with errors")
            }
            Some(false) => info!("the pool delivers again"),
            None => {}
        }
    }
}
