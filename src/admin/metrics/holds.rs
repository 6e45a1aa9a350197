//! The hold, and the sessions that it is for.

use std::time::Instant;

use crate::router::Router;
use crate::telemetry::{Page, Value};

pub(super) fn write(page: &mut Page, router: &Router, now: Instant) {
    let report = router.hold_report(now);
    page.family("usher_held_requests", "Requests that wait for room in a cache.")
        .add(&[], Value::Gauge(report.requests as f64));
    page.family(
        "usher_endpoints_needed",
        "How many endpoints' caches the live sessions would fill.",
    )
    .add(&[], Value::Gauge(report.endpoints_needed));
    page.family(
        "usher_session_lease_seconds",
        "How long a paused session's history is kept for it.",
    )
    .add(&[], Value::Gauge(report.lease.unwrap_or_default().as_secs_f64()));
    router.metrics.holds.write(page);
}
