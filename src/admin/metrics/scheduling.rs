//! The scheduler and prefix families.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Era, alpha};
use crate::router::Router;
use crate::telemetry::{Labels, Page, RequestSeries, Value, streams::CODES};

pub(super) fn write(page: &mut Page, era: Era, router: &Router) {
    let prefix = era.choose("inference_extension", "llm_d_epp");
    let metrics = &router.metrics.scheduling;

    let commit = option_env!("USHER_COMMIT").unwrap_or_default();
    let build = [("commit", commit), ("build_ref", concat!("usher-", env!("CARGO_PKG_VERSION")))];
    alpha(page, prefix, "info", "The build that is running.").add(&build, Value::Gauge(1.0));

    alpha(page, prefix, "scheduler_e2e_duration_seconds", "Seconds to choose an endpoint.")
        .add(&[], metrics.duration.value_without(|bound| era == Era::Old && bound > 0.1));
    let steps = alpha(page, prefix, "plugin_duration_seconds", "Seconds spent in each plugin.");
    for ((point, name, kind), durations) in metrics.steps.lock().iter() {
        let labels = [("extension_point", *point), ("plugin_name", name), ("plugin_type", kind)];
        steps.add(&labels, durations.value());
    }

    write_attempts(page, era, prefix, router);
    write_indexes(page, era, prefix, router);
    if era == Era::New {
        write_predictions(page, router);
        write_streams(page, router);
        let requests = &router.metrics.requests;
        for (side, help, histogram) in [
            (
                "request",
                "Seconds from a request's arrival to its routing.",
                &requests.request_processing,
            ),
            (
                "response",
                "Seconds of the picker's work on each reply.",
                &requests.response_processing,
            ),
        ] {
            let suffix = format!("{side}_processing_duration_seconds");
            alpha(page, prefix, &suffix, help).add(&[], histogram.value());
        }
    }
}

fn write_attempts(page: &mut Page, era: Era, prefix: &str, router: &Router) {
    let attempts =
        alpha(page, prefix, "scheduler_attempts_total", "Attempts to choose an endpoint.");
    let mut add_attempts = |status, model: &str, [name, namespace, port]: [&str; 3], count| {
        let labels = [
            ("status", status),
            ("target_model_name", model),
            (era.choose("pod_name", "endpoint_name"), name),
            ("namespace", namespace),
            ("port", port),
        ];
        attempts.add(&labels, Value::Counter(count));
    };
    for (model, count) in router.metrics.scheduling.failures.lock().clone() {
        add_attempts("failure", &model, [""; 3], count);
    }
    for endpoint in router.pool.members().iter() {
        let target = &endpoint.target;
        let port = target.address.port().to_string();
        let picks = endpoint.picks.lock().clone();
        for (model, count) in picks {
            add_attempts("success", &model, [&target.name, &target.namespace, &port], count);
        }
    }
}

pub(super) fn write_rewrites(page: &mut Page, era: Era, all: &[Arc<RequestSeries>]) {
    let prefix = era.choose("inference_extension", "llm_d_epp");
    let help = "Requests that an InferenceModelRewrite matched.";
    let rewrites = alpha(page, prefix, "model_rewrite_decisions_total", help);
    for series in all {
        let Labels { model, target_model, .. } = &series.labels;
        for (rule, count) in series.rewrites.lock().iter() {
            let rule = ("model_rewrite_name", &**rule);
            let labels = [rule, ("model_name", model), ("target_model", target_model)];
            rewrites.add(&labels, Value::Counter(*count));
        }
    }
}

fn write_indexes(page: &mut Page, era: Era, prefix: &str, router: &Router) {
    for (name, blocks) in router.index_sizes() {
        let producer = producer_labels(router, &name);
        let producer = era.choose(&[][..], &producer);
        alpha(page, prefix, "prefix_indexer_size", "Blocks in the prefix index.")
            .add(producer, Value::Gauge(blocks as f64));
        if let Some(hits) = router.metrics.scheduling.hits.lock().get(&name) {
            let help = "The share of each prompt that its endpoint was thought to hold.";
            alpha(page, prefix, "prefix_indexer_hit_ratio", help).add(producer, hits.ratio.value());
            let help = "Bytes of each prompt that its endpoint was thought to hold.";
            alpha(page, prefix, "prefix_indexer_hit_bytes", help).add(producer, hits.bytes.value());
        }
    }
}

fn producer_labels<'a>(router: &Router, name: &'a str) -> [(&'static str, &'a str); 2] {
    let is_exact = router.policy().indexes.iter().any(|i| *i.name == *name && i.exact.is_some());
    let kind =
        if is_exact { "precise-prefix-cache-producer" } else { "approx-prefix-cache-producer" };
    [("plugin_name", name), ("plugin_type", kind)]
}

fn write_predictions(page: &mut Page, router: &Router) {
    for ((index, role, modalities), all) in router.metrics.scheduling.predictions.lock().iter() {
        let [name, kind] = producer_labels(router, index);
        let labels = [name, kind, ("endpoint_role", *role), ("modality", modalities.label())];
        let (with_modality, without) = (&labels[..], &labels[..3]);
        #[rustfmt::skip]
        let families = [
            ("prompt_tokens", "Tokens of each prompt that was looked up.", &all.prompt, with_modality),
            ("predicted_cached_tokens", "Tokens of each prompt that its endpoint was thought to hold.", &all.picked, with_modality),
            ("best_predicted_cached_tokens", "The most tokens of each prompt that a candidate held, after the filters.", &all.best_ranked, with_modality),
            ("best_available_cached_tokens", "The most tokens of each prompt that a candidate held, before the filters.", &all.best_available, with_modality),
            ("mm_prompt_tokens", "Tokens of each prompt's media.", &all.media, without),
            ("mm_predicted_cached_tokens", "Tokens of each prompt's media that its endpoint was thought to hold.", &all.picked_media, without),
        ];
        for (suffix, help, histogram, labels) in families {
            alpha(page, "llm_d_epp_prefix", suffix, help).add(labels, histogram.value());
        }
    }
}

fn write_streams(page: &mut Page, router: &Router) {
    let Some(streams) = &router.metrics.streams else { return };
    let prefix = "llm_d_epp_extproc";
    alpha(page, prefix, "streams_inflight", "Open gRPC streams.")
        .add(&[], Value::Gauge(streams.open.load(Relaxed) as f64));
    let ended = alpha(page, prefix, "streams_total", "gRPC streams that have ended.");
    ended.add_each("code", CODES, &streams.ended);
    alpha(page, prefix, "stream_duration_seconds", "Seconds for which each gRPC stream was open.")
        .add(&[], streams.duration.value());
}
