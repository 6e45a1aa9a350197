//! The in-flight gauges for autoscalers, and the families for ejections, scrapes, reloads and logs.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Era, alpha, endpoint_labels};
use crate::core::scheduler::{Account, Overview};
use crate::router::Router;
use crate::support::log;
use crate::telemetry::{Metrics, OVERFLOW, Page, Value, page::escaped_len};

/// The room on the page for tenants' load on each endpoint, which is the product of the two.
const IN_FLIGHT_ROOM_BYTES: usize = 512 << 10;

pub(super) fn write_in_flight(page: &mut Page, router: &Router, endpoints: &[Overview]) {
    let policy = router.policy();
    let is_limited = router.metrics.requests.label_sets.limits_bytes;
    let mut room = if is_limited { IN_FLIGHT_ROOM_BYTES } else { usize::MAX };
    for Overview { endpoint, accounts, .. } in endpoints {
        let mut add = |producer: &str, fairness_id: &str, priority: i32, counts: [u64; 2]| {
            let labels = [
                ("endpoint_name", &*endpoint.target.name),
                ("namespace", &endpoint.target.namespace),
                ("producer_name", producer),
                ("fairness_id", fairness_id),
                ("priority", &priority.to_string()),
            ];
            for (what, count) in ["requests", "tokens"].into_iter().zip(counts) {
                let help = format!("This replica's {what} in flight on each endpoint.");
                alpha(page, "llm_d_epp", &format!("inflight_{what}"), &help)
                    .add(&labels, Value::Gauge(count as f64));
            }
        };
        // An idle endpoint has series too, so that zero load differs from missing data.
        let tenant = router.metrics.requests.idle_tenant();
        policy.loads.iter().for_each(|load| add(&load.name, tenant, 0, [0, 0]));
        for Account { producer, flow, requests, tokens } in accounts {
            if let Some(flow) = flow {
                let mut label = &*flow.fairness_id;
                if label != tenant {
                    room = room.saturating_sub(2 * (180 + escaped_len(label)));
                    label = if room > 0 { label } else { OVERFLOW };
                }
                add(producer, label, flow.priority, [*requests, *tokens]);
            }
        }
    }
}

pub(super) fn write_scrape_errors(page: &mut Page, era: Era, metrics: &Metrics) {
    let prefix = era.choose("llm_d_inference_scheduler", "llm_d_epp");
    let source = ("source_type", "metrics-data-source");
    let extractor = ("extractor_type", "core-metrics-extractor");

    let dcgm = [("source_type", "dcgm-data-source"), ("extractor_type", "dcgm-extractor")];
    let if_any = |count: &AtomicU64| (count.load(Relaxed) > 0).then(|| Value::from(count));

    let unfetched = alpha(
        page,
        prefix,
        "datalayer_poll_errors_total",
        "Scrapes of an endpoint that failed to fetch its metrics.",
    );
    unfetched.add(&[source], Value::from(&metrics.scrapes.unfetched));
    unfetched.add(&dcgm[..1], if_any(&metrics.dcgm.unfetched));
    let unread = alpha(
        page,
        prefix,
        "datalayer_extract_errors_total",
        "Scraped pages that had no known metric, or lacked a needed attribute.",
    );
    unread.add(&[source, extractor], Value::from(&metrics.scrapes.unrecognised));
    unread.add(&dcgm, if_any(&metrics.dcgm.unrecognised));
}

pub(super) fn write_ejections(page: &mut Page, router: &Router, endpoints: &[Overview]) {
    let gauges = page.family("usher_endpoint_ejected", "1 while an endpoint is out of use.");
    for Overview { endpoint, is_out_of_use, .. } in endpoints {
        gauges.add(&endpoint_labels(endpoint), Value::Gauge(f64::from(*is_out_of_use)));
    }
    page.family("usher_ejections_total", "Times that failed replies ejected an endpoint.")
        .add(&[], Value::from(&router.metrics.ejections));
}

pub(super) fn write_reloads(page: &mut Page, Metrics { reloads, .. }: &Metrics) {
    let counts = page.family(
        "usher_config_reloads_total",
        "Attempts to reload the config file after it changed.",
    );
    counts.add(&[("result", "success")], Value::from(&reloads.successes));
    counts.add(&[("result", "failure")], Value::from(&reloads.failures));
    let help = "0 while the config file is not the one in force.";
    page.family("usher_config_last_reload_successful", help)
        .add(&[], Value::Gauge(f64::from(!reloads.is_failing.load(Relaxed))));
}

pub(super) fn write_dropped_lines(page: &mut Page, metrics: &Metrics) {
    page.family(
        "usher_log_lines_dropped_total",
        "Log lines that could not be written to standard error.",
    )
    .add(&[], Value::Counter(log::dropped_lines()));
    page.family(
        "usher_decision_log_dropped_total",
        "Records that could not be written to the decision log.",
    )
    .add(&[], metrics.decisions.log.as_ref().map(|log| Value::Counter(log.dropped())));
    let recorder = metrics.decisions.recorder.as_ref();
    page.family(
        "usher_recorded_trace_dropped_total",
        "Requests that could not be written to the recorded trace.",
    )
    .add(&[], recorder.map(|recorder| Value::Counter(recorder.turns.dropped())));
}
