//! What is shown of each endpoint.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Instant, SystemTime},
};

use serde_json::{Value, json};

use super::{rounded, timestamp};
use crate::core::scheduler::Overview;

/// The most names that are shown of one endpoint's list.
const MOST_MODELS: usize = 32;

/// An endpoint's state, and the reason for it.
pub fn health(
    Overview { endpoint, problem, .. }: &Overview,
    now: Instant,
) -> (&'static str, String) {
    match problem {
        Some(problem) => (problem.state, problem.explanation.clone()),
        None if endpoint.snapshot().fresh(now).is_some() => ("healthy", String::new()),
        None => {
            let scraping = endpoint.scraping.lock();
            let fault = scraping.fault.as_deref().unwrap_or("it has no fresh metrics");
            ("unmeasured", format!("in use, but its load is unknown: {fault}"))
        }
    }
}

pub fn row(overview: &Overview, unwell_since: Option<SystemTime>, now: Instant) -> Value {
    let endpoint = &overview.endpoint;
    let (snapshot, models) = (endpoint.snapshot(), endpoint.models());
    let reading = snapshot.fresh(now);
    let (health, reason) = health(overview, now);
    // Base models go first, so that adapters cannot crowd them out.
    let names = models.as_ref().map(|list| {
        let mut models = Vec::from_iter(list.models());
        models.sort_by_key(|model| model.parent.is_some());
        Vec::from_iter(models.iter().take(MOST_MODELS).map(|model| &*model.name))
    });
    json!({
        "name": endpoint.target.name,
        "address": endpoint.target.address,
        "role": endpoint.labels.load().get(crate::core::pool::ROLE),
        "engine": endpoint.scraping.lock().engine,
        "models": names,
        "model_count": models.as_ref().map(|list| list.models().len()),
        "health": health,
        "reason": reason,
        "since": unwell_since.map(timestamp),
        "waiting": reading.and_then(|reading| reading.waiting),
        "running": reading.and_then(|reading| reading.running),
        "kv_usage": reading.and_then(|reading| reading.kv_usage).map(rounded),
        "in_flight": endpoint.in_flight.load(Relaxed),
        "picks": endpoint.picks.lock().values().sum::<u64>(),
        "helper_picks": endpoint.helper_picks.load(Relaxed),
        "predicted_hit_rate": overview.hit_rates.0.map(rounded),
        "reported_hit_rate": overview.hit_rates.1.map(rounded),
        "prefill_tokens_per_second": overview.tokens_per_second.map(f64::round),
        "cache_tokens": overview.size.map(|size| size.capacity.total_tokens.round()),
        "device_cache_tokens": overview.size.map(|size| size.capacity.device_tokens.round()),
        "bytes_per_token": overview.size.map(|size| rounded(size.bytes_per_token)),
        "ranks": Vec::from_iter(overview.ranks.iter().map(|(id, n)| json!({"rank": id, "in_flight": n}))),
        "relative_speed": rounded(1.0 / overview.slowness),
    })
}
