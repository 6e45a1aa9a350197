//! Upstream's plugins that usher does not have, each with the nearest thing that works.

const EVICTION: &[&str] =
    &["sheddable-eviction-filter", "priority-then-time-eviction-order-policy"];

const LATENCY: &[&str] =
    &["predicted-latency-scorer", "slo-aware-routing", "slo-aware-profile-handler"];

pub const ADVICE: &[(&[&str], &str)] = &[
    (LATENCY, "use predicted-latency-producer and latency-scorer, or pass --policy=usher"),
    (
        &[
            "decision-tree-filter",
            "low-queue-filter",
            "least-queue-filter",
            "least-kv-cache-filter",
            "lora-affinity-filter",
        ],
        "use queue-scorer, kv-cache-utilization-scorer and lora-affinity-scorer",
    ),
];

/// These do nothing upstream either, until flow control is turned on.
pub fn is_queue_policy(kind: &str) -> bool {
    EVICTION.contains(&kind)
}

pub fn is_latency(kind: &str) -> bool {
    LATENCY.contains(&kind)
}

pub fn advice(kind: &str) -> Option<&'static str> {
    let listed = || ADVICE.iter().find(|(kinds, _)| kinds.contains(&kind));
    super::router_types::refusal_of(kind).or_else(|| Some(listed()?.1))
}
