//! What the scheduler knows of each endpoint, for an operator.

use std::{sync::Arc, time::Instant};

use super::{Ledger, Scheduler, speed::PoolSpeed};
use crate::core::pool::Endpoint;

pub struct Overview {
    pub endpoint: Arc<Endpoint>,
    /// A state and its reason; `None` if all is well.
    pub trouble: Option<(&'static str, String)>,
    pub predicted_hit_rate: Option<f64>,
    pub reported_hit_rate: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub slowness: f64,
}

impl Scheduler {
    pub fn overview(&mut self, now: Instant) -> Vec<Overview> {
        self.catch_up(now);
        self.age_evidence(now);
        let pool_speed = PoolSpeed::of(self.ledgers.iter().map(|ledger| &ledger.speed));
        let describe = |ledger: &Ledger| Overview {
            endpoint: Arc::clone(&ledger.endpoint),
            trouble: match ledger.health.trouble(now) {
                _ if !ledger.endpoint.is_reachable() => {
                    Some(("unreachable", "it takes no connections".into()))
                }
                None if ledger.seems_hung() => {
                    Some(("silent", "it answers neither scrapes nor requests".into()))
                }
                trouble => trouble,
            },
            predicted_hit_rate: ledger.hit_rates.predicted(),
            reported_hit_rate: ledger.hit_rates.reported(),
            tokens_per_second: PoolSpeed::of([&ledger.speed].into_iter()).tokens_per_second,
            slowness: pool_speed.slowness(&ledger.speed),
        };
        self.ledgers.iter().map(describe).collect()
    }
}
