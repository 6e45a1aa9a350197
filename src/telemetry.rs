//! What an operator sees: logs and metrics.
//!
//! Each fact is recorded once. The generations of metric names are views, made when `/metrics`
//! is read.

mod histogram;
pub mod log;
mod page;
mod requests;
mod scheduling;
mod views;

pub use page::{CONTENT_TYPE, Page, Value};
pub use requests::{ErrorCode, Labels, RequestSeries};
pub use views::{Generation, View};

#[derive(Debug)]
pub struct Metrics {
    pub requests: requests::RequestMetrics,
    pub scheduling: scheduling::SchedulingMetrics,
}

impl Metrics {
    pub fn new(max_label_sets: usize) -> Self {
        Self {
            requests: requests::RequestMetrics::new(max_label_sets),
            scheduling: scheduling::SchedulingMetrics::default(),
        }
    }
}
