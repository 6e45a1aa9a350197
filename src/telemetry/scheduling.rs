//! Metrics of the scheduler and its prefix index.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::histogram::{Histogram, bounds};
use crate::{payload::BYTES_PER_TOKEN, pool::Endpoint};

#[derive(Debug)]
pub struct SchedulingMetrics {
    pub(super) duration: Histogram,
    pub(super) hit_ratio: Histogram,
    pub(super) hit_bytes: Histogram,
    /// By target model.
    pub(super) failures: Mutex<BTreeMap<Arc<str>, u64>>,
}

impl Default for SchedulingMetrics {
    fn default() -> Self {
        Self {
            duration: Histogram::new(bounds::FAST),
            hit_ratio: Histogram::new(bounds::RATIO),
            hit_bytes: Histogram::new(bounds::HIT_BYTES),
            failures: Mutex::default(),
        }
    }
}

impl SchedulingMetrics {
    pub fn record(&self, target_model: &Arc<str>, picked: Option<&Endpoint>, took: Duration) {
        self.duration.observe_time(took);
        let counts = picked.map_or(&self.failures, |endpoint| &endpoint.picks);
        *counts.lock().entry(Arc::clone(target_model)).or_default() += 1;
    }

    pub fn record_match(&self, matched_blocks: usize, blocks: usize, block_tokens: u32) {
        if blocks > 0 {
            self.hit_ratio.observe(matched_blocks as f64 / blocks as f64);
            let block_bytes = block_tokens as usize * BYTES_PER_TOKEN;
            self.hit_bytes.observe((matched_blocks * block_bytes) as f64);
        }
    }
}
