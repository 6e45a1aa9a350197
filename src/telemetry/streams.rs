//! The gRPC streams of ext_proc, for `--enable-grpc-stream-metrics`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use super::histogram::{Histogram, bounds};

/// The gRPC code of a stream that ended cleanly, and of one that was reset or lost.
pub const CODES: [&str; 2] = ["OK", "Canceled"];

#[derive(Debug)]
pub struct StreamMetrics {
    pub open: AtomicU64,
    pub ended: [AtomicU64; CODES.len()],
    pub duration: Histogram,
}

impl Default for StreamMetrics {
    fn default() -> Self {
        let (open, ended) = Default::default();
        Self { open, ended, duration: Histogram::new(bounds::STREAM) }
    }
}

/// Counts a stream until it is dropped.
pub struct StreamTimer {
    metrics: Arc<StreamMetrics>,
    started_at: Instant,
    is_cancelled: bool,
}

impl StreamTimer {
    pub fn start(metrics: &Arc<StreamMetrics>) -> Self {
        metrics.open.fetch_add(1, Relaxed);
        Self { metrics: Arc::clone(metrics), started_at: Instant::now(), is_cancelled: true }
    }

    pub fn end_cleanly(mut self) {
        self.is_cancelled = false;
    }
}

impl Drop for StreamTimer {
    fn drop(&mut self) {
        self.metrics.open.fetch_sub(1, Relaxed);
        self.metrics.ended[usize::from(self.is_cancelled)].fetch_add(1, Relaxed);
        self.metrics.duration.observe_time(self.started_at.elapsed());
    }
}
