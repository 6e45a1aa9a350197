//! What the scheduler knows of each endpoint, for an operator.

use std::{sync::Arc, time::Instant};

use super::{EndpointState, Scheduler, speed::PoolSpeed};
use crate::core::pool::Endpoint;

pub struct Overview {
    pub endpoint: Arc<Endpoint>,
    /// A state and its reason; `None` if all is well.
    pub problem: Option<(&'static str, String)>,
    pub predicted_hit_rate: Option<f64>,
    pub reported_hit_rate: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub slowness: f64,
}

impl Scheduler {
    pub fn overview(&mut self, now: Instant) -> Vec<Overview> {
        self.sync_with_scrapes(now);
        self.age_evidence(now);
        let pool_speed = PoolSpeed::of(self.endpoints.iter().map(|state| &state.speed));
        let describe = |state: &EndpointState| Overview {
            endpoint: Arc::clone(&state.endpoint),
            problem: match state.health.problem(now) {
                _ if !state.endpoint.is_reachable() => {
                    Some(("unreachable", "it takes no connections".into()))
                }
                None if state.seems_hung() => {
                    Some(("silent", "it answers neither scrapes nor requests".into()))
                }
                problem => problem,
            },
            predicted_hit_rate: state.hit_rates.predicted(),
            reported_hit_rate: state.hit_rates.reported(),
            tokens_per_second: PoolSpeed::of([&state.speed].into_iter()).tokens_per_second,
            slowness: pool_speed.slowness(&state.speed),
        };
        self.endpoints.iter().map(describe).collect()
    }
}
