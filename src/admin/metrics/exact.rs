//! The families of the exact index and its tokenizer.

use super::alpha;
use crate::core::scheduler::Overview;
use crate::router::{Router, tokenizer::Tokenizer};
use crate::telemetry::{
    Page, Value,
    kv_events::{BREAKS, KvEvents},
    renders::{FAILURES, RESULTS},
};

pub(super) fn write(
    page: &mut Page,
    shows_upstream: bool,
    router: &Router,
    endpoints: &[Overview],
) {
    if let Some(tokenizer) = &*router.tokenizer.load() {
        page.family("usher_tokenizer_up", "0 while requests do not wait for the tokenizer.")
            .add(&[], Value::Gauge((!tokenizer.is_down()).into()));
        if shows_upstream {
            write_renders(page, tokenizer);
        }
    }
    if router.policy().exact_index().is_none() {
        return;
    }
    let (metrics, mut subscribers) = (&router.metrics.kv_events, 0);
    for &Overview { ref endpoint, exact_index: [feeds, is_partial, blocks], .. } in endpoints {
        subscribers += feeds;
        let labels =
            [("endpoint_name", &*endpoint.target.name), ("namespace", &endpoint.target.namespace)];
        for (suffix, help, value) in [
            (
                "events_connected",
                "0 while the approximate index stands in for an endpoint.",
                feeds.min(1),
            ),
            (
                "index_partial",
                "1 if an endpoint may hold blocks that the exact index lacks.",
                is_partial,
            ),
            ("index_blocks", "An endpoint's blocks in the exact index.", blocks),
        ] {
            page.family(format!("usher_kv_{suffix}"), help)
                .add(&labels, Value::Gauge(value as f64));
        }
    }
    page.family("usher_kv_events_total", "KV-cache events that were read.")
        .add(&[], Value::from(&metrics.events));
    page.family("usher_kv_events_breaks_total", "Breaks in the publishers' sequences.").add_each(
        "cause",
        BREAKS,
        &metrics.breaks,
    );
    if !shows_upstream {
        return;
    }

    let prefix = "llm_d_epp_kv_cache";
    for (suffix, help, value) in [
        ("events_active_subscribers", "Connected publishers.", Value::Gauge(subscribers as f64)),
        (
            "events_dedup_removed_hashes_forwarded_total",
            "Removals of a last copy.",
            Value::from(&metrics.removals_forwarded),
        ),
        (
            "events_dedup_removed_hashes_suppressed_total",
            "Removals that left a copy.",
            Value::from(&metrics.removals_suppressed),
        ),
        (
            "index_max_pod_hit_count_total",
            "Blocks that the best candidates held.",
            Value::from(&metrics.best_hits),
        ),
        (
            "index_admissions_total",
            "Blocks that entered the index.",
            Value::from(&metrics.admissions),
        ),
        ("index_evictions_total", "Blocks that left the index.", Value::from(&metrics.evictions)),
        (
            "index_lookup_requests_total",
            "Requests that were looked up.",
            Value::from(&metrics.lookups),
        ),
        ("index_lookup_hits_total", "Blocks that their picks held.", Value::from(&metrics.hits)),
    ] {
        alpha(page, prefix, suffix, help).add(&[], value);
    }
    alpha(
        page,
        prefix,
        "index_lookup_latency_seconds",
        "Seconds of each pick that used the index.",
    )
    .add(&[], metrics.lookup_time.value());
    for (what, counts) in
        [("stores", &metrics.skipped_stores), ("removals", &metrics.skipped_removals)]
    {
        let suffix = format!("events_{what}_skipped_total");
        for (&(kind, reason), &count) in counts.lock().iter() {
            alpha(page, prefix, &suffix, "Events that were not indexed.")
                .add(&[("cache_kind", kind), ("reason", reason)], Value::Counter(count));
        }
    }
    write_publishers(page, metrics);
}

fn write_publishers(page: &mut Page, metrics: &KvEvents) {
    let prefix = "llm_d_epp_kv_cache_events";
    for (identifier, publisher) in metrics.publishers() {
        let pod = ("pod_identifier", &*identifier);
        alpha(page, prefix, "messages_received_total", "Batches of events.")
            .add(&[pod], Value::from(&publisher.messages));
        alpha(page, prefix, "subscriber_reconnections_total", "Attempts to subscribe again.")
            .add(&[pod], Value::from(&publisher.reconnections));
        for (&operation, &count) in publisher.errors.lock().iter() {
            alpha(page, prefix, "zmq_errors_total", "Failures of a connection to a publisher.")
                .add(&[pod, ("operation", operation)], Value::Counter(count));
        }
    }
}

fn write_renders(page: &mut Page, Tokenizer { spec, metrics, .. }: &Tokenizer) {
    let prefix = "llm_d_epp_token_producer_render";
    let with = |label| {
        [
            ("plugin_type", "token-producer"),
            ("plugin_name", &*spec.name),
            ("backend", "vllm"),
            label,
        ]
    };
    for (result, durations) in RESULTS.into_iter().zip(&metrics.durations) {
        alpha(page, prefix, "duration_seconds", "Seconds of each call to the tokenizer.")
            .add(&with(("result", result)), durations.value());
    }
    for (reason, count) in FAILURES.into_iter().zip(&metrics.failures) {
        alpha(page, prefix, "failures_total", "Calls to the tokenizer that brought no tokens.")
            .add(&with(("reason", reason)), Value::from(count));
    }
}
