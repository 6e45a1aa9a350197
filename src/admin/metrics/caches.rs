//! What has been learned of the engines' caches.

use super::endpoint_labels;
use crate::core::scheduler::Overview;
use crate::router::Router;
use crate::telemetry::{Labels, Page, Value};

pub(super) fn write(page: &mut Page, router: &Router, endpoints: &[Overview]) {
    let ratios =
        page.family("usher_bytes_per_token", "Bytes of prompt for each token, as learned.");
    let mut models: Vec<_> = router.bytes_per_token();
    // Names that differ only past a label's length would give one series twice.
    models
        .iter_mut()
        .for_each(|(model, _)| *model = Labels::new("", model, None, 0).target_model.to_string());
    models.sort_by(|a, b| a.0.cmp(&b.0));
    models.dedup_by(|a, b| a.0 == b.0);
    for (model, bytes) in models {
        ratios.add(&[("target_model", &model)], Value::Gauge(bytes));
    }
    for Overview { endpoint, size, ranks, .. } in endpoints {
        let [name, namespace] = endpoint_labels(endpoint);
        let capacity = size.map(|size| size.capacity);
        let tiers = capacity
            .into_iter()
            .flat_map(|c| [("device", c.device_tokens), ("all", c.total_tokens)]);
        for (tier, tokens) in tiers {
            page.family(
                "usher_endpoint_cache_tokens",
                "Tokens that fit in the KV cache of each of an endpoint's ranks.",
            )
            .add(&[name, namespace, ("tier", tier)], Value::Gauge(tokens.round()));
        }
        for (rank, requests) in ranks {
            page.family(
                "usher_rank_inflight_requests",
                "Requests in flight on each data-parallel rank.",
            )
            .add(&[name, namespace, ("rank", &rank.to_string())], Value::Gauge((*requests).into()));
        }
    }
}
