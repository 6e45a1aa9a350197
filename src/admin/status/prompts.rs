//! The lengths of each model's prompts, since usher started.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use serde_json::{Value, json};

use super::rounded;
use crate::telemetry::{self, RequestSeries};

pub fn by_model(all: &[Arc<RequestSeries>], ratios: &[(String, f64)]) -> Vec<Value> {
    let mut bounds = telemetry::TOKEN_BOUNDS.to_vec();
    bounds.retain(|&bound| !telemetry::is_newer_token_bound(bound));
    let mut models: BTreeMap<_, (u64, Vec<u64>)> = BTreeMap::new();
    for series in all {
        let (requests, counts) =
            models.entry((&*series.labels.model, &*series.labels.target_model)).or_default();
        *requests += series.requests.load(Relaxed);
        counts.resize(bounds.len() + 1, 0);
        if let Some(telemetry::Value::Histogram { counts: more, .. }) =
            series.input_tokens.value_without(telemetry::is_newer_token_bound)
        {
            counts.iter_mut().zip(more).for_each(|(sum, count)| *sum += count);
        }
    }
    let describe = |((model, target_model), (requests, counts))| {
        let input_tokens = json!({"upper_bounds": bounds, "counts": counts});
        let ratio = ratios.iter().find(|(name, _)| name == target_model);
        json!({
            "model": model, "target_model": target_model, "requests": requests,
            "input_tokens": input_tokens, "bytes_per_token": ratio.map(|(_, bytes)| rounded(*bytes)),
        })
    };
    models.into_iter().map(describe).collect()
}
