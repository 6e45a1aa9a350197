//! The families of the exact index and its tokenizer.

use super::{alpha, endpoint_labels};
use crate::core::scheduler::Overview;
use crate::router::{Router, tokenizer::Tokenizer};
use crate::telemetry::{
    Page, Value,
    kv_events::{BREAKS, KvEvents},
    renders::{FAILURES, RESULTS},
};

pub(super) fn write(page: &mut Page, shows_llm_d: bool, router: &Router, endpoints: &[Overview]) {
    if let Some(tokenizer) = &*router.tokenizer.load() {
        page.family(
            "usher_tokenizer_up",
            "1 while the tokenizer answers, and 0 while requests skip it.",
        )
        .add(&[], Value::Gauge((!tokenizer.is_down()).into()));
        if shows_llm_d {
            write_renders(page, tokenizer);
        }
    }
    if router.policy().exact_index().is_none() {
        return;
    }
    let metrics = &router.metrics.kv_events;
    let mut subscribers = 0;
    for &Overview { ref endpoint, exact_index: [feeds, is_partial, blocks], .. } in endpoints {
        subscribers += feeds;
        let mut gauge = |name, help, value| {
            page.family(name, help).add(&endpoint_labels(endpoint), Value::Gauge(value as f64));
        };
        let help = "1 while an endpoint's KV-cache events are followed, and 0 while the approximate index stands in.";
        gauge("usher_kv_events_connected", help, feeds.min(1));
        let help = "1 if an endpoint may hold blocks that the exact index lacks.";
        gauge("usher_kv_index_partial", help, is_partial);
        gauge("usher_kv_index_blocks", "An endpoint's blocks in the exact index.", blocks);
    }
    page.family("usher_kv_events_total", "KV-cache events that were read.")
        .add(&[], Value::from(&metrics.events));
    let breaks =
        page.family("usher_kv_events_breaks_total", "Breaks in the sequences of KV-cache events.");
    breaks.add_each("cause", BREAKS, &metrics.breaks);
    if !shows_llm_d {
        return;
    }

    let prefix = "llm_d_epp_kv_cache";
    alpha(
        page,
        prefix,
        "events_active_subscribers",
        "Publishers of KV-cache events that are connected.",
    )
    .add(&[], Value::Gauge(subscribers as f64));
    for (what, help, counter) in [
        ("forwarded", "Removal events for a block's last copy.", &metrics.removals_forwarded),
        (
            "suppressed",
            "Removal events that left another copy of the block.",
            &metrics.removals_suppressed,
        ),
    ] {
        let suffix = format!("events_dedup_removed_hashes_{what}_total");
        alpha(page, prefix, &suffix, help).add(&[], Value::from(counter));
    }
    for (what, help, counter) in [
        (
            "max_pod_hit_count",
            "Blocks of each prompt that the best candidate held, summed.",
            &metrics.best_hits,
        ),
        ("admissions", "Blocks that entered the exact index.", &metrics.admissions),
        ("evictions", "Blocks that left the exact index.", &metrics.evictions),
        ("lookup_requests", "Requests that were looked up in the exact index.", &metrics.lookups),
        (
            "lookup_hits",
            "Blocks of each prompt that the chosen endpoint held, summed.",
            &metrics.hits,
        ),
    ] {
        alpha(page, prefix, &format!("index_{what}_total"), help).add(&[], Value::from(counter));
    }
    let help = "Seconds to choose an endpoint with the exact index.";
    alpha(page, prefix, "index_lookup_latency_seconds", help).add(&[], metrics.lookup_time.value());
    for (what, counts) in
        [("stores", &metrics.skipped_stores), ("removals", &metrics.skipped_removals)]
    {
        let suffix = format!("events_{what}_skipped_total");
        for (&(kind, reason), &count) in counts.lock().iter() {
            alpha(page, prefix, &suffix, &format!("KV-cache {what} that were not indexed."))
                .add(&[("cache_kind", kind), ("reason", reason)], Value::Counter(count));
        }
    }
    write_publishers(page, metrics);
}

fn write_publishers(page: &mut Page, metrics: &KvEvents) {
    let prefix = "llm_d_epp_kv_cache_events";
    for (identifier, publisher) in metrics.publishers() {
        let pod = ("pod_identifier", &*identifier);
        alpha(
            page,
            prefix,
            "messages_received_total",
            "Batches of KV-cache events that were received.",
        )
        .add(&[pod], Value::from(&publisher.messages));
        alpha(
            page,
            prefix,
            "subscriber_reconnections_total",
            "Attempts to reconnect to a publisher of KV-cache events.",
        )
        .add(&[pod], Value::from(&publisher.reconnections));
        for (&operation, &count) in publisher.errors.lock().iter() {
            alpha(page, prefix, "zmq_errors_total", "Failures of a connection to a publisher.")
                .add(&[pod, ("operation", operation)], Value::Counter(count));
        }
    }
}

fn write_renders(page: &mut Page, Tokenizer { spec, metrics, .. }: &Tokenizer) {
    let prefix = "llm_d_epp_token_producer_render";
    let name = ("plugin_name", &*spec.name);
    let with = |label| [("plugin_type", "token-producer"), name, ("backend", "vllm"), label];
    for (result, durations) in RESULTS.into_iter().zip(&metrics.durations) {
        alpha(page, prefix, "duration_seconds", "Seconds of each call to the tokenizer.")
            .add(&with(("result", result)), durations.value());
    }
    for (reason, count) in FAILURES.into_iter().zip(&metrics.failures) {
        alpha(page, prefix, "failures_total", "Calls to the tokenizer that brought no tokens.")
            .add(&with(("reason", reason)), Value::from(count));
    }
}
