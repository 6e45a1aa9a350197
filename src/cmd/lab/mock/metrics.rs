//! The mock's metrics, under vLLM's names.

use std::sync::Arc;

use axum::{extract::State, http::header, response::IntoResponse};

use super::Mock;
use crate::telemetry::{CONTENT_TYPE, Page, Value};

pub(super) async fn page(State(mock): State<Arc<Mock>>) -> impl IntoResponse {
    let page = mock.saved_page.clone().unwrap_or_else(|| render(&mock).into());
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], page)
}

fn render(mock: &Mock) -> String {
    let stats = *mock.published.lock();
    let mut page = Page::default();
    for (name, value) in [
        ("num_requests_waiting", Value::Gauge(stats.waiting as f64)),
        ("num_requests_running", Value::Gauge(stats.running as f64)),
        ("kv_cache_usage_perc", Value::Gauge(stats.kv_usage)),
        ("prefix_cache_hits_total", Value::Counter(stats.prefix_hits)),
        ("prefix_cache_queries_total", Value::Counter(stats.prefix_queries)),
        ("prompt_tokens_total", Value::Counter(stats.prefix_queries)),
        ("generation_tokens_total", Value::Counter(stats.generated_tokens)),
        ("num_preemptions_total", Value::Counter(stats.preemptions)),
    ] {
        page.family(format!("vllm:{name}"), "Simulated.")
            .add(&[("engine", "0"), ("model_name", &mock.model)], value);
    }
    let blocks = (mock.spec.kv_tokens / mock.spec.block_tokens).to_string();
    let block_size = mock.spec.block_tokens.to_string();
    let config = [("engine", "0"), ("block_size", &*block_size), ("num_gpu_blocks", &*blocks)];
    page.family("vllm:cache_config_info", "Simulated.").add(&config, Value::Gauge(1.0));
    page.into_text()
}
