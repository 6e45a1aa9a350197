//! The mock's metrics, under vLLM's names.

use std::sync::Arc;

use axum::{extract::State, http::header, response::IntoResponse};

use super::Mock;
use crate::cmd::lab::engine::Spec;
use crate::telemetry::{CONTENT_TYPE, Page, Value};

/// At an 8B model's 128 KiB a token.
const TOKENS_PER_GIB: f64 = 8192.0;

pub(super) async fn page(State(mock): State<Arc<Mock>>) -> impl IntoResponse {
    let page = mock.saved_page.clone().unwrap_or_else(|| render(&mock).into());
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], page)
}

fn render(mock: &Mock) -> String {
    let Spec { kv_tokens, block_tokens, host_tokens, .. } = mock.spec;
    let blocks = kv_tokens / block_tokens;
    let offloading_size = (host_tokens > 0).then(|| host_tokens as f64 / TOKENS_PER_GIB);
    let config = [
        ("block_size", block_tokens.to_string()),
        ("kv_cache_size_tokens", (blocks * block_tokens).to_string()),
        ("kv_offloading_size", offloading_size.map_or("None".into(), |gib| format!("{gib:?}"))),
        // vLLM gives every rank the sum over all ranks here.
        ("num_gpu_blocks", (blocks as usize * mock.ranks.len()).to_string()),
    ];
    let mut page = Page::default();
    for (number, rank) in mock.ranks.iter().enumerate() {
        let (stats, number) = (*rank.published.lock(), number.to_string());
        let labels = [("engine", &*number), ("model_name", &*mock.model)];
        let prefilled = stats.prefilled;
        for (name, value) in [
            ("num_requests_waiting", Value::Gauge(stats.waiting as f64)),
            ("num_requests_running", Value::Gauge(stats.running as f64)),
            ("kv_cache_usage_perc", Value::Gauge(stats.kv_usage)),
            ("prefix_cache_hits_total", Value::Counter(stats.prefix_hits)),
            ("prefix_cache_queries_total", Value::Counter(stats.prefix_queries)),
            ("external_prefix_cache_hits_total", Value::Counter(stats.host_hits)),
            ("external_prefix_cache_queries_total", Value::Counter(stats.host_queries)),
            ("prompt_tokens_total", Value::Counter(prefilled.total())),
            ("prompt_tokens_cached_total", Value::Counter(prefilled.total() - prefilled.computed)),
            ("generation_tokens_total", Value::Counter(stats.generated_tokens)),
            ("num_preemptions_total", Value::Counter(stats.preemptions)),
        ] {
            page.family(format!("vllm:{name}"), "Simulated.").add(&labels, value);
        }
        for (name, source, tokens) in [
            ("prompt_tokens_by_source_total", "local_compute", prefilled.computed),
            ("prompt_tokens_by_source_total", "local_cache_hit", prefilled.from_gpu),
            ("prompt_tokens_by_source_total", "external_kv_transfer", prefilled.from_host),
            ("prompt_tokens_cached_by_source_total", "device", stats.prefix_hits),
            ("prompt_tokens_cached_by_source_total", "host", stats.host_hits),
        ] {
            page.family(format!("vllm:{name}"), "Simulated.")
                .add(&[labels[0], labels[1], ("source", source)], Value::Counter(tokens));
        }
        let config = config.iter().map(|(name, value)| (*name, &**value));
        page.family("vllm:cache_config_info", "Simulated.")
            .add(&Vec::from_iter([labels[0]].into_iter().chain(config)), Value::Gauge(1.0));
    }
    page.into_text()
}
