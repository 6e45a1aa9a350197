//! The flow control settings from the config.

use std::{collections::BTreeMap, time::Duration};

use super::{Ceiling, Ceilings, Load};

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub limits: Limits,
    pub ceilings: Ceilings,
    /// The TTL that replaces each band's own while the pool is empty.
    pub no_endpoint_ttl: Option<Duration>,
    pub bands: BTreeMap<i32, BandRules>,
    /// The rules for priorities missing from `bands`. Those below zero use `negative_band`.
    pub usual_band: BandRules,
    pub negative_band: BandRules,
}

impl Rules {
    pub fn band(&self, priority: i32) -> &BandRules {
        let unlisted = if priority < 0 { &self.negative_band } else { &self.usual_band };
        self.bands.get(&priority).unwrap_or(unlisted)
    }

    /// As upstream, the priorities that exist are 0 and those of the bands and the `objectives`.
    pub fn ceiling(&self, priority: i32, objectives: impl Iterator<Item = i32>) -> Ceiling {
        self.ceilings.of(priority, objectives.chain(self.bands.keys().copied()).chain([0]))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct BandRules {
    pub limits: Limits,
    pub flow_limits: Limits,
    /// The longest wait in the queue. Zero means no limit.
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
    pub(super) fn admit(self, load: Load, bytes: u64) -> bool {
        self.requests.is_none_or(|max| load.requests < max)
            && self.bytes.is_none_or(|max| load.bytes + bytes <= max)
    }
}

/// The policy that chooses which tenant goes next.
#[derive(Clone, Copy, Debug, Default)]
pub enum Fairness {
    #[default]
    Global,
    RoundRobin,
    ProgramAware(ServiceRule),
    /// The policy's session gate says which requests wait, and in what order.
    Sessions,
}

#[derive(Clone, Copy, Debug)]
pub struct ServiceRule {
    pub strategy: Strategy,
    /// The half-life of past service. Zero turns decay off, as a zero `memory` turns expiry off.
    pub half_life: Duration,
    pub memory: Duration,
}

/// Which program goes next.
#[derive(Clone, Copy, Debug)]
pub enum Strategy {
    LeastService {
        service_weight: f64,
        wait_weight: f64,
    },
    /// The deepest, whose prefix is likeliest to be cached. One that has been idle for longer than
    /// `inactivity` counts as new, unless that is zero.
    MostTurns {
        turns_per_second: f64,
        inactivity: Duration,
    },
}

/// The policy that chooses which of a tenant's requests goes next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ordering {
    #[default]
    Arrival,
    Expiry,
    SloDeadline,
}
