//! The pool's last 15 minutes, for the charts.

use std::{
    collections::VecDeque,
    mem,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use serde_json::{Map, Value, json};

use super::{
    rounded,
    tally::{Ratio, Tally},
};
use crate::telemetry::ErrorKind;

pub const INTERVAL: Duration = Duration::from_secs(5);
pub const MINUTES: u64 = 15;
const SAMPLES_PER_MINUTE: usize = 60 / INTERVAL.as_secs() as usize;
const KEPT: usize = MINUTES as usize * SAMPLES_PER_MINUTE;

/// In the order of [`ErrorKind::LABELS`].
pub type Errors = [u64; ErrorKind::LABELS.len()];

/// What happened in some span of time.
#[derive(Debug, Default)]
pub struct Activity {
    pub traffic: Tally,
    pub errors: Errors,
    /// Prompt tokens that the index expected to be cached, and that the engines' counters say were.
    pub predicted_hits: Ratio,
    pub reported_hits: Ratio,
}

/// The open requests at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gauges {
    pub in_flight: u64,
    /// In the engines' own queues.
    pub in_engine_queues: u64,
    /// In usher's queue, apart from those that are held.
    pub queued: u64,
    pub held: u64,
}

struct Sample {
    time: SystemTime,
    length: Duration,
    activity: Activity,
    gauges: Gauges,
}

pub struct History {
    samples: VecDeque<Sample>,
    /// What has happened since the last sample.
    pub open: Activity,
    opened_at: Instant,
}

impl History {
    pub fn new(now: Instant) -> Self {
        Self { samples: VecDeque::new(), open: Activity::default(), opened_at: now }
    }

    pub fn close_sample(&mut self, gauges: Gauges, now: Instant, time: SystemTime) {
        if self.samples.len() == KEPT {
            self.samples.pop_front();
        }
        let length = now - mem::replace(&mut self.opened_at, now);
        self.samples.push_back(Sample {
            time,
            length,
            activity: mem::take(&mut self.open),
            gauges,
        });
    }

    /// The requests and errors of the last minute.
    pub fn last_minute(&self) -> (u64, Errors) {
        let closed = self.samples.iter().rev().take(SAMPLES_PER_MINUTE).map(|s| &s.activity);
        let (mut requests, mut errors) = (0, Errors::default());
        for activity in closed.chain([&self.open]) {
            requests += activity.traffic.requests;
            errors.iter_mut().zip(activity.errors).for_each(|(sum, count)| *sum += count);
        }
        (requests, errors)
    }

    /// One array for each measure, with an entry for each sample.
    pub fn to_json(&self) -> Value {
        let column = |of: &dyn Fn(&Sample) -> Value| Value::from_iter(self.samples.iter().map(of));
        let rate = |count: &dyn Fn(&Activity) -> u64| {
            column(&|s| {
                rounded(count(&s.activity) as f64 / s.length.as_secs_f64().max(0.001)).into()
            })
        };
        let errors = (ErrorKind::LABELS.iter().enumerate())
            .filter(|(at, _)| self.samples.iter().any(|sample| sample.activity.errors[*at] > 0))
            .map(|(at, (_, kind))| (kind.to_string(), rate(&|activity| activity.errors[at])));
        let since_1970 = |s: &Sample| s.time.duration_since(UNIX_EPOCH).unwrap_or_default();
        let reported = |a: &Activity| a.reported_hits.value().or(a.traffic.hit_rate());
        json!({
            "window_ms": MINUTES * 60_000,
            "interval_ms": INTERVAL.as_millis() as u64,
            "unix_ms": column(&|s| (since_1970(s).as_millis() as u64).into()),
            "requests_per_second": rate(&|activity| activity.traffic.requests),
            "errors_per_second": Map::from_iter(errors),
            "first_token_p50_ms": column(&|s| s.activity.traffic.first_token_ms(0.5).into()),
            "first_token_p95_ms": column(&|s| s.activity.traffic.first_token_ms(0.95).into()),
            "predicted_hit_rate": column(&|s| s.activity.predicted_hits.value().into()),
            "reported_hit_rate": column(&|s| reported(&s.activity).into()),
            "in_flight": column(&|s| s.gauges.in_flight.into()),
            "in_engine_queues": column(&|s| s.gauges.in_engine_queues.into()),
            "queued": column(&|s| s.gauges.queued.into()),
            "held": column(&|s| s.gauges.held.into()),
        })
    }
}
