//! Which endpoints are set aside and why, and the requests that failed.

use super::endpoint_labels;
use crate::core::{health::REASONS, scheduler::Overview};
use crate::router::Router;
use crate::telemetry::{Page, Value};

pub(super) fn write(page: &mut Page, router: &Router, endpoints: &[Overview]) {
    let reason_of = |overview: &Overview| overview.problem.as_ref()?.reason;
    let help = "1 for an endpoint that is set aside, with the reason.";
    let each = page.family("usher_endpoint_set_aside", help);
    for overview in endpoints {
        let [name, namespace] = endpoint_labels(&overview.endpoint);
        if let Some(reason) = reason_of(overview) {
            each.add(&[name, namespace, ("reason", reason)], Value::Gauge(1.0));
        }
    }
    let totals =
        page.family("usher_endpoints_set_aside", "Endpoints that are set aside, by reason.");
    for reason in REASONS {
        let count = endpoints.iter().filter(|overview| reason_of(overview) == Some(reason)).count();
        totals.add(&[("reason", reason)], Value::Gauge(count as f64));
    }
    page.family("usher_pool_failing", "1 while the requests on every endpoint fail.")
        .add(&[], Value::Gauge(router.is_pool_failing().into()));
    router.metrics.errors.write(page);
}
