//! How holds ended, and how long they lasted.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use super::{
    Page, Value,
    histogram::{Histogram, bounds},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HoldEnd {
    Room,
    /// `--max-hold`, or the request's own deadline.
    TimeLimit,
    /// The queue's expiry.
    Expiry,
    /// The queue or the buffers had no space for it, so it did not wait at all.
    NoSpace,
    Drain,
    ClientLeft,
    /// A shadow would have held it.
    Shadow,
}

const NAMES: [&str; 7] =
    ["room", "time_limit", "expiry", "no_space", "drain", "client_left", "shadow"];

impl HoldEnd {
    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }
}

#[derive(Debug)]
pub struct HoldMetrics {
    ends: [AtomicU64; NAMES.len()],
    durations: Histogram,
}

impl Default for HoldMetrics {
    fn default() -> Self {
        Self { ends: Default::default(), durations: Histogram::new(bounds::LATENCY) }
    }
}

impl HoldMetrics {
    pub fn count(&self, end: HoldEnd, waited: Option<Duration>) {
        self.ends[end as usize].fetch_add(1, Relaxed);
        waited.into_iter().for_each(|waited| self.durations.observe_time(waited));
    }

    pub fn counts(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.into_iter().zip(self.ends.iter().map(|count| count.load(Relaxed)))
    }

    pub fn write(&self, page: &mut Page) {
        let family = page.family("usher_holds_total", "Held requests, by what ended the hold.");
        self.counts().for_each(|(end, count)| family.add(&[("end", end)], Value::Counter(count)));
        page.family("usher_hold_duration_seconds", "How long requests were held.")
            .add(&[], self.durations.value());
    }
}
