//! Each engine's metric names, and how their series combine.

use super::{
    Engine, Mapping,
    family::{Families, Family},
    ranks::Ranking,
};
use crate::core::pool::{LoraSlots, Reading};

const MAX_ADAPTERS: usize = 1024;
const MAX_ADAPTER_NAME_BYTES: usize = 1024;

/// Where a page has the names of several, the earlier one wins.
pub(super) const ALL: [Mapping; 9] =
    [VLLM, SGLANG, TRTLLM_SERVE, TRITON_TRTLLM, TRITON, TGI, LLAMA_CPP, ATOM, TOKENSPEED];

pub(super) const VLLM: Mapping = Mapping {
    engine: Engine::Vllm,
    prefix: "vllm",
    names: &[
        "num_requests_waiting",
        "num_requests_swapped",
        "num_requests_running",
        "engine_sleep_state",
        "sleep_mode_operations_in_flight",
        "rl_weight_update_operations_in_flight",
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
        "external_prefix_cache_hits_total",
        "external_prefix_cache_hits",
        "external_prefix_cache_queries_total",
        "prompt_tokens_cached_by_source_total",
        "nixl_bytes_transferred_count",
        "simple_kv_offload_info",
        VLLM_NIXL_FAILURES[0],
        VLLM_NIXL_FAILURES[1],
        VLLM_NIXL_FAILURES[2],
    ],
    ranking: Some(Ranking { label: "engine", counts_from_port: true }),
    read: |page| {
        let config = |label| page.get("cache_config_info").valued_by(label);
        // Each data-parallel engine reports its own size in tokens, but the blocks of all.
        let capacity = config("kv_cache_size_tokens").sum();
        let block_tokens = config("block_size").max();
        let hits = ["prefix_cache_hits_total", "prefix_cache_hits", "gpu_prefix_cache_hits_total"];
        let queries = [
            "prefix_cache_queries_total",
            "prefix_cache_queries",
            "gpu_prefix_cache_queries_total",
        ];
        let uncached = page.get("cache_config_info").with("enable_prefix_caching", "False");
        let host_blocks = page.get("simple_kv_offload_info").valued_by("capacity_blocks").sum();
        let (host_hits, swapped) = (vllm_host_hits(page), page.get("num_requests_swapped").sum());
        Reading {
            halted: vllm_halt(page),
            model: model_of(&page.first_of(&["num_requests_running", "num_requests_waiting"])),
            has_host_tier: page.get("external_prefix_cache_queries_total").is_positive()
                && !page.get("nixl_bytes_transferred_count").is_positive(),
            waiting: plus(page.get("num_requests_waiting").sum(), swapped),
            running: page.get("num_requests_running").sum(),
            kv_usage: page.first_of(&["kv_cache_usage_perc", "gpu_cache_usage_perc"]).mean_share(),
            capacity_tokens: positive(capacity)
                .or_else(|| product(config("num_gpu_blocks").max(), block_tokens)),
            host_capacity_tokens: product(host_blocks, block_tokens),
            prefix_hits: plus(page.first_of(&hits).sum(), host_hits),
            host_hits,
            prefix_queries: page.first_of(&queries).sum(),
            block_tokens,
            is_prefix_caching_off: !uncached.is_empty(),
            nixl_failures: VLLM_NIXL_FAILURES.map(|name| page.get(name).sum()),
            lora: adapters(&page.get("lora_requests_info")),
            ..Reading::default()
        }
    },
};

fn model_of(series: &Family) -> Option<String> {
    series.common_label("model_name").filter(|name| name.len() <= MAX_ADAPTER_NAME_BYTES)
}
/// In the order of [`NIXL_FAILURES`](crate::core::pool::NIXL_FAILURES).
const VLLM_NIXL_FAILURES: [&str; 3] = [
    "nixl_num_failed_transfers_total",
    "nixl_num_failed_notifications_total",
    "nixl_num_kv_expired_reqs_total",
];

fn vllm_halt(page: &Families) -> Option<&'static str> {
    if page.get("engine_sleep_state").with("sleep_state", "awake").has_zero() {
        Some("is asleep")
    } else if page.get("sleep_mode_operations_in_flight").is_positive() {
        Some("is going to sleep or waking")
    } else if page.get("rl_weight_update_operations_in_flight").is_positive() {
        Some("is updating its weights")
    } else {
        None
    }
}

/// vLLM counts what a prefill server or a peer sent as an external hit too, though no cache of
/// this server held it.
fn vllm_host_hits(page: &Families) -> Option<u64> {
    let by_source = page.get("prompt_tokens_cached_by_source_total");
    let external =
        page.first_of(&["external_prefix_cache_hits_total", "external_prefix_cache_hits"]);
    if page.get("nixl_bytes_transferred_count").is_positive() {
        by_source.without("source", &["device", "p2p", "external_unspecified"]).sum()
    } else {
        Some(external.sum()?.saturating_sub(by_source.with("source", "p2p").sum().unwrap_or(0)))
    }
}

/// Old label sets stay on the page; the value is the time at which each was current.
pub(super) fn adapters(series: &Family) -> Option<LoraSlots> {
    let latest = series.largest()?;
    let names = |label| {
        let list = latest.label(label);
        let names = list.split(',').map(str::trim);
        let names = names.filter(|name| (1..=MAX_ADAPTER_NAME_BYTES).contains(&name.len()));
        names.take(MAX_ADAPTERS).map(Into::into).collect()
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
        "num_grammar_queue_reqs",
        "num_paused_reqs",
        "num_prefill_bootstrap_queue_reqs",
        "num_prefill_prealloc_queue_reqs",
        "num_prefill_inflight_queue_reqs",
        "num_prefill_infight_queue_reqs",
        "num_decode_prealloc_queue_reqs",
        "num_decode_transfer_queue_reqs",
        "num_running_reqs",
        "token_usage",
        "max_total_num_tokens",
        "num_pages",
        "page_size",
        "hicache_host_total_tokens",
        "cached_tokens_total",
        "prompt_tokens_total",
    ],
    ranking: Some(Ranking { label: "dp_rank", counts_from_port: false }),
    read: |page| {
        let queues = SGLANG_SIDE_QUEUES.map(|names| per_scheduler(page.first_of(names)).sum());
        let per_scheduler = |name| per_scheduler(page.get(name));
        // A counter's `priority=""` is no total: it counts the requests that had no priority.
        let counter = |name| page.get(name).max_over(&SGLANG_SHARDS);
        let cached = counter("cached_tokens_total");
        let hits = cached.sum();
        // A source has no series until its first hit.
        let host_hits = cached.without("cache_source", &["", "device", "total"]).sum();
        Reading {
            model: model_of(&page.first_of(&["num_running_reqs", "num_queue_reqs"])),
            waiting: queues.into_iter().fold(per_scheduler("num_queue_reqs").sum(), plus),
            running: per_scheduler("num_running_reqs").sum(),
            kv_usage: per_scheduler("token_usage").mean_share(),
            capacity_tokens: positive(per_scheduler("max_total_num_tokens").sum())
                .or_else(|| product(per_scheduler("num_pages").sum(), page.get("page_size").max())),
            host_capacity_tokens: positive(per_scheduler("hicache_host_total_tokens").sum()),
            prefix_hits: hits,
            host_hits: hits.map(|_| host_hits.unwrap_or(0)),
            prefix_queries: hits.and(counter("prompt_tokens_total").sum()),
            block_tokens: page.get("page_size").max(),
            ..Reading::default()
        }
    },
};

/// The queues whose requests are not in `num_queue_reqs`, each with its names, newest first.
/// Retracted requests go back to that queue, and the host-receive queue is part of the transfer's.
const SGLANG_SIDE_QUEUES: [&[&str]; 6] = [
    &["num_grammar_queue_reqs"],
    &["num_paused_reqs"],
    &["num_prefill_bootstrap_queue_reqs", "num_prefill_prealloc_queue_reqs"],
    &["num_prefill_inflight_queue_reqs", "num_prefill_infight_queue_reqs"],
    &["num_decode_prealloc_queue_reqs"],
    &["num_decode_transfer_queue_reqs"],
];

/// The ranks of one data-parallel group, which repeat one scheduler's numbers.
const SGLANG_SHARDS: [&str; 3] = ["tp_rank", "pp_rank", "moe_ep_rank"];

/// One series of a gauge for each of SGLang's schedulers.
pub(super) fn per_scheduler(series: Family) -> Family {
    // Numbered priorities break down the unnumbered total.
    let totals = series.clone().with("priority", "");
    let series = if totals.is_empty() { series } else { totals };
    series.max_over(&SGLANG_SHARDS)
}

const TRTLLM_SERVE: Mapping = Mapping {
    engine: Engine::TrtllmServe,
    prefix: "trtllm",
    names: &[
        "num_requests_waiting",
        "num_requests_running",
        "num_paused_requests",
        "kv_cache_utilization",
        "kv_cache_max_blocks",
        "kv_cache_tokens_per_block",
        "prompt_cached_tokens_total",
        "prompt_cache_hit_tokens_total",
        "prompt_tokens_total",
    ],
    ranking: None,
    read: |page| {
        let hits = page.get("prompt_cached_tokens_total").sum();
        let block_tokens = page.get("kv_cache_tokens_per_block").max();
        let by_tier = page.get("prompt_cache_hit_tokens_total");
        // The running count includes requests that were paused for want of KV cache.
        let active = page.get("num_requests_running").sum();
        let paused = page.get("num_paused_requests").sum().min(active);
        Reading {
            waiting: plus(page.get("num_requests_waiting").sum(), paused),
            running: active.map(|active| active - paused.unwrap_or(0)),
            kv_usage: page.get("kv_cache_utilization").mean_share(),
            capacity_tokens: product(page.get("kv_cache_max_blocks").sum(), block_tokens),
            prefix_hits: hits,
            host_hits: by_tier.without("cache_tier", &["", "gpu", "remote"]).sum().min(hits),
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
    ranking: None,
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
    ranking: None,
    read: |page| Reading { waiting: page.get("pending_request_count").sum(), ..Reading::default() },
};

const TGI: Mapping = Mapping {
    engine: Engine::Tgi,
    prefix: "tgi",
    names: &["queue_size", "batch_current_size", "batch_max_total_tokens"],
    ranking: None,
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
    ranking: None,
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

const ATOM: Mapping = Mapping {
    engine: Engine::Atom,
    prefix: "atom",
    names: &["requests_waiting", "requests_running", "kv_cache_usage_ratio", "cache_config_info"],
    ranking: None,
    read: |page| {
        let config = |label| page.get("cache_config_info").valued_by(label).max();
        Reading {
            waiting: page.get("requests_waiting").sum(),
            running: page.get("requests_running").sum(),
            kv_usage: page.get("kv_cache_usage_ratio").mean_share(),
            capacity_tokens: product(config("num_gpu_blocks"), config("block_size")),
            block_tokens: config("block_size"),
            ..Reading::default()
        }
    },
};

const TOKENSPEED: Mapping = Mapping {
    engine: Engine::TokenSpeed,
    prefix: "tokenspeed",
    names: &["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"],
    ranking: None,
    read: |page| Reading {
        waiting: page.get("num_requests_waiting").sum(),
        running: page.get("num_requests_running").sum(),
        kv_usage: page.get("kv_cache_usage_perc").mean_share(),
        ..Reading::default()
    },
};

/// A cache of no size is one that has not been measured yet.
fn positive(size: Option<u64>) -> Option<u64> {
    size.filter(|&size| size > 0)
}

/// Adds a count that only some releases or set-ups have.
pub(super) fn plus(count: Option<u64>, more: Option<u64>) -> Option<u64> {
    Some(count?.saturating_add(more.unwrap_or(0)))
}

pub(super) fn product(blocks: Option<u64>, block_tokens: Option<u64>) -> Option<u64> {
    positive(blocks?.checked_mul(block_tokens?))
}
