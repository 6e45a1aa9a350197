//! The names of the plugin types that shape data, and have no role in scheduling.

pub use crate::core::plugins::{
    DCGM_EXTRACTOR, METRICS_EXTRACTOR as EXTRACTOR, TOPOLOGY_EXTRACTOR,
};

pub const SINGLE: &str = "single-profile-handler";
pub const DISAGGREGATED: &str = "disagg-profile-handler";
pub const PREFILL_DECODE: &str = "pd-profile-handler";
pub const BY_HEADER: &str = "header-profile-handler";
pub const DATA_PARALLEL: &str = "data-parallel-profile-handler";
pub const HEADERS: &str = "disagg-headers-handler";

pub const PREFIX: &str = "approx-prefix-cache-producer";
pub const PRECISE: &str = "precise-prefix-cache-producer";
pub const BURST: &str = "burst-prefix-cache-producer";
pub const LOAD: &str = "inflight-load-producer";
pub const LATENCY: &str = "predicted-latency-producer";
pub const TOKENS: &str = "token-producer";
pub const OUTPUT_BUCKETS: &str = "outlen-bucket";

pub const SOURCE: &str = "metrics-data-source";
pub const MODELS_SOURCE: &str = "models-data-source";
pub const MODELS_EXTRACTOR: &str = "models-data-extractor";
pub const DCGM_SOURCE: &str = "dcgm-data-source";
pub const LABEL_PRODUCER: &str = "label-producer";
pub const OBJECT_NOTIFICATIONS: &str = "k8s-notification-source";
pub const NOTIFICATIONS: &str = "endpoint-notification-source";
pub const FILE_DISCOVERY: &str = "file-discovery";

pub const OPENAI: &str = "openai-parser";
pub const ANTHROPIC: &str = "anthropic-parser";
pub const VLLM_HTTP: &str = "vllmhttp-parser";
pub const SGLANG_HTTP: &str = "sglanghttp-parser";
pub const PASSTHROUGH: &str = "passthrough-parser";

pub const GLOBAL: &str = "global-strict-fairness-policy";
pub const ROUND_ROBIN: &str = "round-robin-fairness-policy";
pub const PROGRAM_AWARE: &str = "program-aware-fairness";
pub const FCFS: &str = "fcfs-ordering-policy";
pub const EDF: &str = "edf-ordering-policy";
pub const SLO_DEADLINE: &str = "slo-deadline-ordering-policy";
pub const STATIC_LIMIT: &str = "static-usage-limit-policy";
pub const HOLDBACK: &str = "priority-holdback-policy";
pub const REFLECTIVE: &str = "soft-reflective-ceiling-policy";
pub const STRICT_BANDS: &str = "strict-band-selection-policy";
pub const POLICIES: [&str; 10] = [
    GLOBAL,
    ROUND_ROBIN,
    PROGRAM_AWARE,
    FCFS,
    EDF,
    SLO_DEADLINE,
    STATIC_LIMIT,
    HOLDBACK,
    REFLECTIVE,
    STRICT_BANDS,
];

pub const MAX_DETECTOR: &str = "max-saturation-detector";
pub const AGENT_IDENTITY: &str = "agent-identity";
pub const SESSION_STATE: &str = "session-state-producer";
pub const REDIS_SYNCER: &str = "redis-syncer";

/// Each type's current name, then its older ones.
pub const SUPPORT: &[&[&str]] = &[
    &[SINGLE],
    &[DISAGGREGATED],
    &[PREFILL_DECODE],
    &[BY_HEADER],
    &[DATA_PARALLEL],
    &[HEADERS, "prefill-header-handler"],
    &[MAX_DETECTOR],
    &[AGENT_IDENTITY],
    &[SESSION_STATE],
    &[REDIS_SYNCER],
    &[PREFIX],
    &[PRECISE],
    &[BURST],
    &[LOAD],
    &[LATENCY],
    &[OUTPUT_BUCKETS],
    &[TOKENS, "tokenizer"],
    &[SOURCE],
    &[EXTRACTOR, "model-server-protocol-metrics"],
    &[MODELS_SOURCE],
    &[MODELS_EXTRACTOR],
    &[DCGM_SOURCE],
    &[DCGM_EXTRACTOR],
    &[LABEL_PRODUCER],
    &[TOPOLOGY_EXTRACTOR],
    &[OBJECT_NOTIFICATIONS],
    &[NOTIFICATIONS],
    &[FILE_DISCOVERY],
    &[OPENAI],
    &[ANTHROPIC],
    &[VLLM_HTTP],
    &[SGLANG_HTTP],
    &[PASSTHROUGH],
];
