//! The status page, and the data that it shows. Nothing here runs unless someone looks.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use serde::Deserialize;
use serde_json::{Value, json};

use super::View;
use crate::core::scheduler::{Contender, Overview, Reasoning};
use crate::router::{HeldRequest, Router};
use crate::telemetry::{self, Decision, RequestSeries};

pub const PAGE: &str = concat!(
    include_str!("status/page.html"),
    "<style>\n",
    include_str!("status/style.css"),
    "</style>\n<script>\n",
    include_str!("status/script.js"),
    "</script>\n"
);

/// The Content-Security-Policy, under which the page can load only its own data.
pub const CONTENT_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; \
    style-src 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'";

/// The most names that are shown of one endpoint's list.
const MOST_MODELS: usize = 32;

/// The query parameters that filter the recent picks.
#[derive(Debug, Deserialize)]
pub struct Selection {
    /// A substring of the request id.
    #[serde(default)]
    request_id: String,
    /// The maximum number of picks to show.
    picks: Option<usize>,
}

pub fn data(router: &Router, view: &View, selection: &Selection, now: Instant) -> Value {
    let (overview, series) = (router.overview(now), router.metrics.requests.used());
    let saturation = router.saturation(&router.policy(), now).effective;
    let recent = router.metrics.decisions.recent();
    let wanted = Decision::truncate_id(selection.request_id.trim());
    let picks = recent.iter().filter(|decision| decision.request_id.contains(wanted));
    json!({
        "pool": view.pool_name,
        "version": env!("CARGO_PKG_VERSION"),
        "shadow": view.is_shadow.then(|| telemetry::shadow_summary(&series)),
        "endpoints": Vec::from_iter(overview.iter().map(|overview| endpoint(overview, now))),
        "pool_failing": router.is_pool_failing(),
        "models": models(&series, &router.bytes_per_token()),
        "saturation": saturation,
        "flow_control": flow_control(router),
        "hold": hold(router, now),
        "config": *router.config_description.lock(),
        "config_reload_failed": router.metrics.reloads.is_failing.load(Relaxed),
        "picks": Vec::from_iter(picks.take(selection.picks.unwrap_or(usize::MAX)).map(|d| pick(d))),
    })
}

/// Rounds to four decimals, to keep floating-point noise out of the JSON.
fn rounded(value: f64) -> f64 {
    (value * 1e4).round() / 1e4
}

fn endpoint(overview: &Overview, now: Instant) -> Value {
    let Overview { endpoint, problem, .. } = overview;
    let (snapshot, scraping) = (endpoint.snapshot(), endpoint.scraping.lock().clone());
    let reading = snapshot.fresh(now);
    let (health, reason) = match (problem, reading) {
        (Some(problem), _) => (problem.state, problem.explanation.clone()),
        (None, Some(_)) => ("healthy", String::new()),
        (None, None) => {
            let fault = scraping.fault.as_deref().unwrap_or("it has no fresh metrics");
            ("unmeasured", format!("in use, but its load is unknown: {fault}"))
        }
    };
    json!({
        "name": endpoint.target.name,
        "address": endpoint.target.address,
        "role": endpoint.labels.load().get(crate::core::pool::ROLE),
        "engine": scraping.engine,
        "models": endpoint.models().map(|list| Vec::from_iter(list.names().take(MOST_MODELS).map(String::from))),
        "health": health,
        "reason": reason,
        "waiting": reading.and_then(|reading| reading.waiting),
        "running": reading.and_then(|reading| reading.running),
        "kv_usage": reading.and_then(|reading| reading.kv_usage).map(rounded),
        "in_flight": endpoint.in_flight.load(Relaxed),
        "picks": endpoint.picks.lock().values().sum::<u64>(),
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

fn models(all: &[Arc<RequestSeries>], ratios: &[(String, f64)]) -> Vec<Value> {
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

fn flow_control(router: &Router) -> Option<Value> {
    let policy = router.policy();
    let rules = policy.queueing.as_ref()?;
    let queues = router.flow_control.loads().1.into_iter().map(|(priority, load)| {
        let most = rules.band(priority).limits.requests;
        json!({"priority": priority, "requests": load.requests, "bytes": load.bytes, "max_requests": most})
    });
    Some(json!({"ceiling": rules.ceilings.highest(), "queues": Vec::from_iter(queues)}))
}

fn hold(router: &Router, now: Instant) -> Value {
    let report = router.hold_report(now);
    let held = report.listed.iter().map(|HeldRequest { request_id, labels, prompt_tokens, held_for, time_left }| {
        json!({
            "request_id": request_id, "model": &*labels.model, "fairness_id": &*labels.fairness_id,
            "priority": labels.priority, "prompt_tokens": prompt_tokens,
            "held_ms": held_for.as_millis() as u64, "time_left_ms": time_left.as_millis() as u64,
        })
    });
    json!({
        "requests": report.requests,
        "held": Vec::from_iter(held),
        "lease_ms": report.lease.map(|lease| lease.as_millis() as u64),
        "endpoints_needed": rounded(report.endpoints_needed),
        "ends": BTreeMap::from_iter(router.metrics.holds.counts()),
    })
}

fn pick(decision: &Decision) -> Value {
    let profile = |Reasoning { profile, reason, ranked, contenders, term_names }: &Reasoning| {
        let candidate = |Contender { endpoint, score, matched_tokens, terms }: &Contender| {
            let terms = term_names.iter().zip(terms).map(|(name, &n)| (name, rounded(n.into())));
            json!({
                "endpoint": endpoint.target.name, "score": rounded(*score),
                "matched_tokens": matched_tokens, "terms": Vec::from_iter(terms),
            })
        };
        let candidates = Vec::from_iter(contenders.iter().map(candidate));
        json!({"profile": &**profile, "reason": reason, "ranked": ranked, "candidates": candidates})
    };
    let mut pick = decision.to_json();
    pick["profiles"] = decision.picks.iter().map(profile).collect();
    pick
}
