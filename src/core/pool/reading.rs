//! What was last read from an endpoint, and how long it holds.

use std::time::{Duration, Instant};

use serde::Serialize;

/// The metrics from one scrape of a model server. `None` is unknown, which is not zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Reading {
    /// Why the engine says that it cannot take work, in words that follow "the engine".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub halted: Option<&'static str>,
    /// The requests in all of the engine's queues.
    pub waiting: Option<u64>,
    pub running: Option<u64>,
    /// From 0 to 1.
    pub kv_usage: Option<f64>,
    /// The size of the cache on the device.
    pub capacity_tokens: Option<u64>,
    /// The size of the cache that blocks are offloaded to. Few engines state it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_capacity_tokens: Option<u64>,
    /// Whether the engine looks for blocks in such a cache, even if it has found none yet.
    #[serde(skip)]
    pub has_host_tier: bool,
    /// The most requests that llama.cpp runs at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slots: Option<u64>,
    #[serde(skip)]
    pub block_tokens: Option<u64>,
    /// The prompt tokens that were found in any tier of the cache.
    pub prefix_hits: Option<u64>,
    /// The part of `prefix_hits` that was loaded from host memory or a tier below it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_hits: Option<u64>,
    pub prefix_queries: Option<u64>,
    #[serde(skip)]
    pub is_prefix_caching_off: bool,
    /// The server's start time, in seconds since 1970.
    #[serde(skip)]
    pub started_at: Option<u64>,
    #[serde(skip)]
    pub device_losses: Option<u64>,
    /// The base model that its series are labelled with.
    #[serde(skip)]
    pub model: Option<String>,
    /// The engine's count of each of [`NIXL_FAILURES`].
    #[serde(skip)]
    pub nixl_failures: [Option<u64>; 3],
    pub lora: Option<LoraSlots>,
    /// In order of id, if the port has several that a request can name. The other fields are then
    /// their total.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<Rank>,
}

/// A way in which KV transfers between endpoints fail.
pub struct NixlFailure {
    /// Its name as an endpoint attribute.
    pub key: &'static str,
    /// Its name among usher's metrics.
    pub series: &'static str,
}

pub const NIXL_FAILURES: [NixlFailure; 3] = [
    NixlFailure { key: "NixlFailedTransfers", series: "nixl_failed_transfers_total" },
    NixlFailure { key: "NixlFailedNotifications", series: "nixl_failed_notifications_total" },
    NixlFailure { key: "NixlKVExpiredRequests", series: "nixl_kv_expired_requests_total" },
];

impl Reading {
    pub fn uses_host_tier(&self) -> bool {
        self.has_host_tier || self.host_hits > Some(0)
    }
}

/// One of the data-parallel ranks behind a port. Each has its own queue and cache.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Rank {
    /// What the header `x-data-parallel-rank` names it by.
    pub id: u16,
    /// What metrics and KV events name it by. It differs from `id` where vLLM spreads its ranks
    /// over several ports.
    pub global_id: u16,
    #[serde(flatten)]
    pub reading: Reading,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct LoraSlots {
    pub max: Option<u64>,
    pub running: Vec<String>,
    pub waiting: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Snapshot {
    pub reading: Reading,
    /// The number of other clients' requests on the server, when it last gave a load gauge.
    pub last_external: Option<u64>,
    /// The number of our own requests on the server during the scrape.
    pub ours: u32,
    /// When the next reading is due; `None` until the first scrape.
    pub(super) due_at: Option<Instant>,
    pub(super) stale_at: Option<Instant>,
}

impl Snapshot {
    pub fn fresh(&self, now: Instant) -> Option<&Reading> {
        (Some(now) <= self.stale_at).then_some(&self.reading)
    }

    /// The reading, unless the next is overdue by more than `tolerance`, whatever the interval.
    pub fn within(&self, tolerance: Duration, now: Instant) -> Option<&Reading> {
        self.due_at.is_some_and(|due_at| now <= due_at + tolerance).then_some(&self.reading)
    }

    pub fn external(&self, now: Instant) -> Option<u64> {
        let reading = self.fresh(now)?;
        reading.waiting.or(reading.running).and(self.last_external)
    }
}
