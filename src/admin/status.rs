//! The status page, and the data that it shows.
//!
//! The [`Monitor`] keeps what has to be remembered. The rest is worked out when someone looks.

pub mod assets;
mod endpoints;
mod events;
mod findings;
mod history;
mod ledger;
mod monitor;
mod prompts;
mod queues;
mod requests;
mod roster;
mod summary;
mod tally;
#[cfg(test)]
mod tests;
mod traffic;

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Instant, SystemTime},
};

pub use monitor::Monitor;
pub use requests::Selection;
use serde_json::{Value, json};
pub use summary::{Level, Summary};

use super::View;
use crate::telemetry;

pub fn data(monitor: &Monitor, view: &View, selection: &Selection) -> Value {
    data_at(monitor, view, selection, Instant::now(), SystemTime::now())
}

fn data_at(
    monitor: &Monitor,
    view: &View,
    selection: &Selection,
    now: Instant,
    time: SystemTime,
) -> Value {
    let router = &*monitor.router;
    let (memory, overview) = monitor.look(now, time);
    let since = Vec::from_iter(overview.iter().map(|o| memory.roster.unwell_since(&o.endpoint)));
    let (summary, losses) = (memory.summary.clone(), memory.roster.losses.clone());
    let (history, events) = (memory.history.to_json(), memory.events.to_json());
    let shares = memory.ledger.shares();
    drop(memory);

    let series = router.metrics.requests.used();
    let endpoints = overview.iter().zip(since).map(|(o, since)| endpoints::row(o, since, now));
    let mut data = json!({
        "pool": view.pool_name,
        "version": env!("CARGO_PKG_VERSION"),
        "time": timestamp(time),
        "started": timestamp(monitor.started),
        "summary": summary,
        "shadow": view.is_shadow.then(|| telemetry::shadow_summary(&series)),
        "pool_failing": router.is_pool_failing(),
        "saturation": router.saturation(&router.policy(), now).effective,
        "flow_control": queues::flow_control(router),
        "config": *router.config_description.lock(),
        "config_reload_failed": router.metrics.reloads.is_failing.load(Relaxed),
    });
    // `json!` would copy these, which are large.
    data["history"] = history;
    data["events"] = events;
    data["endpoints"] = endpoints.collect();
    data["traffic"] = traffic::views(&shares, &overview, &router.pool.rules.load(), now);
    data["models"] = prompts::by_model(&series, &router.bytes_per_token()).into();
    data["hold"] = queues::hold(router, now);
    // The queue is read first, so that a request that leaves it meanwhile is not missed.
    data["waiting"] = requests::waiting(router, selection, now);
    requests::add_picks(&mut data, &router.metrics.decisions.recent(), selection, &losses, time);
    data
}

/// Rounds to four decimals, to keep floating-point noise out of the JSON.
fn rounded(value: f64) -> f64 {
    (value * 1e4).round() / 1e4
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// The first few names, and the number of the rest.
fn listed<S: AsRef<str>>(names: &[S]) -> String {
    const MOST: usize = 3;
    let first = Vec::from_iter(names.iter().take(MOST).map(S::as_ref)).join(", ");
    match names.len().saturating_sub(MOST) {
        0 => first,
        rest => format!("{first} and {rest} more"),
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
