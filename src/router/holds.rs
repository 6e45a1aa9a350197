//! What an operator sees of the hold.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::info;

use super::{Router, headers::REQUEST_ID};
use crate::core::scheduler::RequestFeatures;
use crate::telemetry::{Decision, Labels};

/// Holding counts as starting again after this long with no new hold.
const QUIET: Duration = Duration::from_secs(300);
const MOST_LISTED: usize = 100;

#[derive(Debug, Default)]
pub struct HoldReport {
    /// How long a history is kept for its session; `None` while no sessions return.
    pub lease: Option<Duration>,
    /// How many endpoints the running, paused and held sessions would fill.
    pub endpoints_needed: f64,
    pub requests: usize,
    /// The first few of the held requests.
    pub listed: Vec<HeldRequest>,
}

#[derive(Debug)]
pub struct HeldRequest {
    pub request_id: String,
    pub labels: Labels,
    pub prompt_tokens: u32,
    pub held_for: Duration,
    pub time_left: Duration,
}

#[derive(Debug, Default)]
pub(super) struct HoldLog(Mutex<Option<Instant>>);

impl HoldLog {
    pub fn note_hold(&self, now: Instant) {
        if self.0.lock().replace(now).is_none_or(|last| now > last + QUIET) {
            info!("holding requests, because the live sessions fill the caches; see --max-hold");
        }
    }
}

impl Router {
    pub fn hold_report(&self, now: Instant) -> HoldReport {
        let features = RequestFeatures::empty(self.policy(), true);
        let sessions = self.scheduler().session_report(&features, now);
        let mut report = HoldReport { lease: sessions.lease, ..HoldReport::default() };
        let mut held_tokens = 0.0;
        self.flow_control.for_each_waiting(|request, hold| {
            let Some(hold) = hold else { return };
            let RequestFeatures { prompt_tokens, token_ratio, .. } = *request.features;
            held_tokens += f64::from(prompt_tokens) / token_ratio;
            report.requests += 1;
            if report.listed.len() < MOST_LISTED {
                let id = request.headers.get(REQUEST_ID).unwrap_or_default();
                report.listed.push(HeldRequest {
                    request_id: Decision::truncate_id(&id).into(),
                    labels: request.series.labels.clone(),
                    prompt_tokens,
                    held_for: now.saturating_duration_since(hold.since),
                    time_left: hold.until.saturating_duration_since(now),
                });
            }
        });
        report.endpoints_needed =
            sessions.endpoints_taken + held_tokens / sessions.endpoint_tokens.max(1.0);
        report
    }
}
