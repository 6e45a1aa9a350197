//! Each engine's metric names, and how their series combine.

use super::{Engine, Mapping, family::Family};
use crate::core::pool::{LoraSlots, Reading};

/// Where a page has the names of several, the earlier one wins.
pub(super) const ALL: [Mapping; 7] =
    [VLLM, SGLANG, TRTLLM_SERVE, TRITON_TRTLLM, TRITON, TGI, LLAMA_CPP];

pub(super) const VLLM: Mapping = Mapping {
    engine: Engine::Vllm,
    prefix: "vllm",
    names: &[
        "num_requests_waiting",
        "num_requests_running",
        "kv_cache_usage_perc",
        "gpu_cache_usage_perc",
        "cache_config_info",
        "lora_requests_info",
        "prefix_cache_hits_total",
        "prefix_cache_hits",
        "gpu_prefix_cache_hits_total",
        "prefix_cache_queries_total",
        "prefix_cache_queries",
        "gpu_prefix_cache_queries_total",
    ],
    read: |page| {
        let config = |label| page.get("cache_config_info").valued_by(label);
        // Each data-parallel engine reports its own size in tokens, but the blocks of all.
        let capacity = config("kv_cache_size_tokens").sum();
        let hits = ["prefix_cache_hits_total", "prefix_cache_hits", "gpu_prefix_cache_hits_total"];
        let queries = [
            "prefix_cache_queries_total",
            "prefix_cache_queries",
            "gpu_prefix_cache_queries_total",
        ];
        let uncached = page.get("cache_config_info").with("enable_prefix_caching", "False");
        Reading {
            waiting: page.get("num_requests_waiting").sum(),
            running: page.get("num_requests_running").sum(),
            kv_usage: page.first_of(&["kv_cache_usage_perc", "gpu_cache_usage_perc"]).mean_share(),
            capacity_tokens: positive(capacity)
                .or_else(|| product(config("num_gpu_blocks").max(), config("block_size").max())),
            prefix_hits: page.first_of(&hits).sum(),
            prefix_queries: page.first_of(&queries).sum(),
            block_tokens: config("block_size").max(),
            is_prefix_caching_off: !uncached.is_empty(),
            lora: adapters(&page.get("lora_requests_info")),
            ..Reading::default()
        }
    },
};

/// Old label sets stay on the page; the value is the time at which each was current.
pub(super) fn adapters(series: &Family) -> Option<LoraSlots> {
    let latest = series.largest()?;
    let names = |label| {
        let list = latest.label(label);
        list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect()
    };
    Some(LoraSlots {
        max: latest.label("max_lora").parse().ok(),
        running: names("running_lora_adapters"),
        waiting: names("waiting_lora_adapters"),
    })
}

const SGLANG: Mapping = Mapping {
    engine: Engine::Sglang,
    prefix: "sglang",
    names: &[
        "num_queue_reqs",
        "num_running_reqs",
        "token_usage",
        "max_total_num_tokens",
        "num_pages",
        "page_size",
        "cached_tokens_total",
        "prompt_tokens_total",
    ],
    read: |page| {
        let per_scheduler = |name| per_scheduler(page.get(name));
        let hits = per_scheduler("cached_tokens_total").sum();
        Reading {
            waiting: per_scheduler("num_queue_reqs").sum(),
            running: per_scheduler("num_running_reqs").sum(),
            kv_usage: per_scheduler("token_usage").mean_share(),
            capacity_tokens: positive(per_scheduler("max_total_num_tokens").sum())
                .or_else(|| product(per_scheduler("num_pages").sum(), page.get("page_size").max())),
            prefix_hits: hits,
            prefix_queries: hits.and(per_scheduler("prompt_tokens_total").sum()),
            block_tokens: page.get("page_size").max(),
            ..Reading::default()
        }
    },
};

/// One series for each of SGLang's schedulers.
pub(super) fn per_scheduler(series: Family) -> Family {
    // Numbered priorities break down the unnumbered total.
    let totals = series.clone().with("priority", "");
    let series = if totals.is_empty() { series } else { totals };
    // The ranks of one data-parallel group repeat one scheduler's numbers.
    series.max_over(&["tp_rank", "pp_rank", "moe_ep_rank"])
}

const TRTLLM_SERVE: Mapping = Mapping {
    engine: Engine::TrtllmServe,
    prefix: "trtllm",
    names: &[
        "num_requests_waiting",
        "num_requests_running",
        "kv_cache_utilization",
        "kv_cache_max_blocks",
        "kv_cache_tokens_per_block",
        "prompt_cached_tokens_total",
        "prompt_tokens_total",
    ],
    read: |page| {
        let hits = page.get("prompt_cached_tokens_total").sum();
        let block_tokens = page.get("kv_cache_tokens_per_block").max();
        Reading {
            waiting: page.get("num_requests_waiting").sum(),
            running: page.get("num_requests_running").sum(),
            kv_usage: page.get("kv_cache_utilization").mean_share(),
            capacity_tokens: product(page.get("kv_cache_max_blocks").sum(), block_tokens),
            prefix_hits: hits,
            prefix_queries: hits.and(page.get("prompt_tokens_total").sum()),
            block_tokens,
            ..Reading::default()
        }
    },
};

const TRITON_TRTLLM: Mapping = Mapping {
    engine: Engine::TritonTrtllm,
    prefix: "nv_trt_llm",
    names: &["request_metrics", "kv_cache_block_metrics"],
    read: |page| {
        let requests = |kind| page.get("request_metrics").with("request_type", kind).sum();
        let blocks = |kind| page.get("kv_cache_block_metrics").with("kv_cache_block_type", kind);
        let used_share = || {
            let (used, max) = (blocks("used").sum()?, positive(blocks("max").sum())?);
            (used <= max).then_some(used as f64 / max as f64)
        };
        Reading {
            waiting: requests("waiting"),
            running: requests("scheduled"),
            kv_usage: blocks("fraction").mean_share().or_else(used_share),
            capacity_tokens: product(blocks("max").sum(), blocks("tokens_per").max()),
            block_tokens: blocks("tokens_per").max(),
            ..Reading::default()
        }
    },
};

const TRITON: Mapping = Mapping {
    engine: Engine::Triton,
    prefix: "nv_inference",
    names: &["pending_request_count"],
    read: |page| Reading { waiting: page.get("pending_request_count").sum(), ..Reading::default() },
};

const TGI: Mapping = Mapping {
    engine: Engine::Tgi,
    prefix: "tgi",
    names: &["queue_size", "batch_current_size", "batch_max_total_tokens"],
    read: |page| Reading {
        waiting: page.get("queue_size").sum(),
        running: page.get("batch_current_size").sum(),
        capacity_tokens: positive(page.get("batch_max_total_tokens").sum()),
        ..Reading::default()
    },
};

const LLAMA_CPP: Mapping = Mapping {
    engine: Engine::LlamaCpp,
    prefix: "llamacpp",
    names: &[
        "requests_deferred",
        "requests_processing",
        "kv_cache_usage_ratio",
        "prompt_tokens_cached_total",
        "prompt_tokens_total",
    ],
    read: |page| {
        let hits = page.get("prompt_tokens_cached_total").sum();
        let misses = page.get("prompt_tokens_total").sum();
        Reading {
            waiting: page.get("requests_deferred").sum(),
            running: page.get("requests_processing").sum(),
            kv_usage: page.get("kv_cache_usage_ratio").mean_share(),
            prefix_hits: hits,
            prefix_queries: hits.zip(misses).map(|(hits, misses)| hits.saturating_add(misses)),
            ..Reading::default()
        }
    },
};

/// A cache of no size is one that has not been measured yet.
fn positive(size: Option<u64>) -> Option<u64> {
    size.filter(|&size| size > 0)
}

pub(super) fn product(blocks: Option<u64>, block_tokens: Option<u64>) -> Option<u64> {
    positive(blocks?.checked_mul(block_tokens?))
}
