//! The request families.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Generation, alpha};
use crate::telemetry::{
    ErrorCode, Labels, Page, RequestSeries, Value, histogram::Histogram, is_newer_token_bound,
};

/// The Go picker's help text, which dashboards and tests match exactly.
const FIRST_INPUT_TOKENS_HELP: &str =
    "Inference model input token count distribution for requests in each model.";

/// A histogram's old suffix (empty if it had none), its `llm_d_epp` suffix, its help and its data.
type Row<'a> = (&'static str, &'static str, &'static str, &'a Histogram);

fn histograms(s: &RequestSeries, generation: Generation) -> [Row<'_>; 9] {
    let (input_help, cached) = match generation {
        Generation::InferenceModel => (FIRST_INPUT_TOKENS_HELP, ""),
        _ => ("Prompt tokens per request.", "prompt_cached_tokens"),
    };
    let duration = "request_duration_seconds";
    let tpot_help = "Mean seconds per token after the first.";
    [
        ("request_sizes", "request_size_bytes", "Bytes in each request body.", &s.request_bytes),
        ("response_sizes", "response_size_bytes", "Bytes in each reply.", &s.response_bytes),
        (duration, duration, "Seconds from a request's arrival to its reply's end.", &s.duration),
        ("input_tokens", "request_input_tokens", input_help, &s.input_tokens),
        ("output_tokens", "request_output_tokens", "Tokens per reply.", &s.output_tokens),
        (cached, "request_cached_tokens", "Prompt tokens found in cache.", &s.cached_tokens),
        (
            "normalized_time_per_output_token_seconds",
            "request_ntpot_seconds",
            "A request's duration divided by its output tokens.",
            &s.normalized_per_token,
        ),
        ("", "request_streaming_tpot_seconds", tpot_help, &s.per_token),
        (
            "",
            "request_streaming_itl_seconds",
            "Seconds between streamed chunks.",
            &s.between_tokens,
        ),
    ]
}

pub(super) fn write(page: &mut Page, generation: Generation, all: &[Arc<RequestSeries>]) {
    use Generation::*;
    let prefix = ["inference_model", "inference_objective", "llm_d_epp"][generation as usize];
    for series in all {
        let priority = series.labels.priority.to_string();
        let labels = labels_in(generation, &series.labels, &priority);
        let priority = ("priority", &*priority);
        let with = |label| [&labels[..], &[label]].concat();

        let total_labels =
            if generation == InferenceObjective { with(priority) } else { labels.clone() };
        alpha(page, prefix, "request_total", "Requests, routed or refused.")
            .add(&total_labels, Value::from(&series.requests));

        for (code, count) in ErrorCode::NAMES.into_iter().zip(&series.errors) {
            let count = Some(count.load(Relaxed)).filter(|&count| count > 0);
            alpha(page, prefix, "request_error_total", "Requests that were refused or failed.")
                .add(&with(("error_code", code)), count.map(Value::Counter));
        }

        if !series.labels.model.is_empty() {
            let (suffix, labels) = match generation {
                LlmDEpp => ("request_running", &labels[..]),
                _ => ("running_requests", &labels[..1]),
            };
            alpha(page, prefix, suffix, "Requests that were routed and have not ended.")
                .add(labels, Value::Gauge(series.running.load(Relaxed) as f64));
        }

        let priority = series.histogram_labels.priority.to_string();
        let labels = labels_in(generation, &series.histogram_labels, &priority);
        let with = |label| [&labels[..], &[label]].concat();
        for (old, new, help, histogram) in histograms(series, generation) {
            let suffix = if generation == LlmDEpp { new } else { old };
            if suffix.is_empty() {
                continue;
            }
            // Token buckets: the older generations have only 32778, the newest has 32768 too.
            let has_older_bound = !std::ptr::eq(histogram, &series.request_bytes);
            let is_newer =
                |bound| generation != LlmDEpp && has_older_bound && is_newer_token_bound(bound);
            alpha(page, prefix, suffix, help).add(&labels, histogram.value_without(is_newer));
        }

        if generation == LlmDEpp {
            for (streaming, histogram) in ["false", "true"].into_iter().zip(&series.first_token) {
                alpha(page, prefix, "request_ttft_seconds", "Seconds to a reply's first token.")
                    .add(&with(("streaming", streaming)), histogram.value());
            }
        }
    }
}

pub(super) fn write_own(page: &mut Page, all: &[Arc<RequestSeries>]) {
    let family = page.family(
        "usher_replies_without_usage_total",
        "Successful replies that the token histograms miss, because they carried no usage.",
    );
    for series in all {
        family.add(&model_labels(&series.labels), Value::from(&series.without_usage));
    }
}

fn labels_in<'a>(
    generation: Generation,
    labels: &'a Labels,
    priority: &'a str,
) -> Vec<(&'static str, &'a str)> {
    let mut all = model_labels(labels).to_vec();
    if generation == Generation::LlmDEpp {
        all.extend([("fairness_id", &*labels.fairness_id), ("priority", priority)]);
    }
    all
}

pub(super) fn model_labels(labels: &Labels) -> [(&'static str, &str); 2] {
    [("model_name", &labels.model), ("target_model_name", &labels.target_model)]
}
