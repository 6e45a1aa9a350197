//! Metrics of the calls to the tokenizer.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use super::histogram::{Histogram, bounds};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenderFailure {
    Timeout,
    Status,
    Connection,
    Decode,
}

pub const FAILURES: [&str; 4] = ["timeout", "status", "connection", "decode"];
pub const RESULTS: [&str; 3] = ["success", "timeout", "error"];

#[derive(Debug)]
pub struct RenderMetrics {
    pub durations: [Histogram; RESULTS.len()],
    pub failures: [AtomicU64; FAILURES.len()],
}

impl Default for RenderMetrics {
    fn default() -> Self {
        Self { durations: [bounds::RENDER; 3].map(Histogram::new), failures: Default::default() }
    }
}

impl RenderMetrics {
    pub fn record(&self, failure: Option<RenderFailure>, took: Duration) {
        let [success, timeout, error] = &self.durations;
        let Some(failure) = failure else { return success.observe_time(took) };
        self.failures[failure as usize].fetch_add(1, Relaxed);
        (if failure == RenderFailure::Timeout { timeout } else { error }).observe_time(took);
    }
}
