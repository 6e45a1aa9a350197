//! What a config says of the queue.

use std::{collections::BTreeMap, time::Duration};

use super::Load;

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub limits: Limits,
    /// Requests wait while saturation is this high.
    pub ceiling: f64,
    /// Takes the place of the bands' own while the pool is empty.
    pub no_endpoint_ttl: Option<Duration>,
    pub bands: BTreeMap<i32, BandRules>,
    /// For the priorities that are not listed.
    pub usual_band: BandRules,
    pub negative_band: BandRules,
}

impl Rules {
    pub fn band(&self, priority: i32) -> &BandRules {
        let unlisted = if priority < 0 { &self.negative_band } else { &self.usual_band };
        self.bands.get(&priority).unwrap_or(unlisted)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct BandRules {
    pub limits: Limits,
    pub flow_limits: Limits,
    /// Zero is for ever.
    pub ttl: Duration,
    pub fairness: Fairness,
    pub ordering: Ordering,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub requests: Option<u64>,
    pub bytes: Option<u64>,
}

impl Limits {
    pub(super) fn take(self, load: Load, bytes: u64) -> bool {
        self.requests.is_none_or(|most| load.requests < most)
            && self.bytes.is_none_or(|most| load.bytes + bytes <= most)
    }
}

/// Which tenant goes next.
#[derive(Clone, Copy, Debug, Default)]
pub enum Fairness {
    #[default]
    Global,
    RoundRobin,
    ProgramAware(ServiceRule),
}

#[derive(Clone, Copy, Debug)]
pub struct ServiceRule {
    pub service_weight: f64,
    pub wait_weight: f64,
    /// Zero is for ever, in both.
    pub half_life: Duration,
    pub memory: Duration,
}

/// Which of a tenant's requests goes next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ordering {
    #[default]
    Arrival,
    Expiry,
    SloDeadline,
}
