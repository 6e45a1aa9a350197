//! Which endpoints are set aside and why, and the requests that failed.

use std::time::Instant;

use super::endpoint_labels;
use crate::admin::catalogue::Catalogue;
use crate::core::{health::REASONS, scheduler::Overview};
use crate::router::Router;
use crate::telemetry::{Page, Value};

/// Servers may list any number of adapters, so only base models get a series.
const MOST_MODELS: usize = 256;
/// Other label values are cut here, but two models that were cut could get one series.
const MAX_NAME_BYTES: usize = 256;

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

pub(super) fn write_models(page: &mut Page, endpoints: &[Overview], now: Instant) {
    let family = page.family("usher_model_endpoints", "The endpoints that list each base model.");
    let Catalogue(listings) = Catalogue::of(endpoints, now);
    let bases = listings
        .iter()
        .filter(|(name, listing)| listing.base.is_none() && name.len() <= MAX_NAME_BYTES);
    for (model, listing) in bases.take(MOST_MODELS) {
        let out = listing.endpoints - listing.serving;
        for (state, count) in [("serving", listing.serving), ("out", out)] {
            family
                .add(&[("target_model_name", model), ("state", state)], Value::Gauge(count as f64));
        }
    }
}
