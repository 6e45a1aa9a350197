//! The pool gauges, computed from the current snapshots.

use std::{sync::Arc, time::Instant};

use super::{Era, alpha};
use crate::core::pool::{NIXL_FAILURES, Reading};
use crate::router::Router;
use crate::telemetry::{Page, Value};

type Gauge = (&'static str, &'static str, fn(&Reading) -> Option<f64>);

const GAUGES: [Gauge; 3] = [
    ("kv_cache_utilization", "KV-cache usage", |reading| reading.kv_usage),
    ("queue_size", "waiting requests", |reading| Some(reading.waiting? as f64)),
    ("running_requests", "running requests", |reading| Some(reading.running? as f64)),
];

pub(super) fn write(page: &mut Page, era: Era, name: &str, router: &Router, now: Instant) {
    let members = router.pool.members();
    let prefix = era.choose("inference_pool", "llm_d_epp");
    let pool = ("name", name);
    let snapshots: Vec<_> = members.iter().map(|member| Arc::clone(&member.snapshot())).collect();
    let fresh: Vec<_> = snapshots.iter().filter_map(|snapshot| snapshot.fresh(now)).collect();

    let suffix = era.choose("ready_pods", "ready_endpoints");
    alpha(page, prefix, suffix, "Endpoints with fresh metrics.")
        .add(&[pool], Value::Gauge(fresh.len() as f64));

    for (suffix, what, read) in GAUGES {
        // With nothing known there is no series, since 0 would read as an idle pool.
        let values: Vec<_> = fresh.iter().filter_map(|reading| read(reading)).collect();
        let Some((mean, deviation)) = mean_and_deviation(&values) else { continue };
        alpha(
            page,
            prefix,
            &format!("average_{suffix}"),
            &format!("The mean of the endpoints' {what}."),
        )
        .add(&[pool], Value::Gauge(mean));
        if era == Era::New {
            alpha(
                page,
                prefix,
                &format!("std_dev_{suffix}"),
                &format!("The standard deviation of the endpoints' {what}."),
            )
            .add(&[pool], Value::Gauge(deviation));
        }
    }

    let (suffix, label) = era.choose(
        ("per_pod_queue_size", "model_server_pod"),
        ("per_endpoint_queue_size", "model_server_endpoint"),
    );
    let queues = alpha(page, prefix, suffix, "Waiting requests that each endpoint last reported.");
    for (member, snapshot) in members.iter().zip(&snapshots) {
        let waiting = snapshot.reading.waiting.map(|count| Value::Gauge(count as f64));
        queues.add(&[pool, (label, &member.target.name)], waiting);
    }

    for (kind, failure) in NIXL_FAILURES.iter().enumerate().filter(|_| era == Era::New) {
        let series = format!("per_endpoint_{}", failure.series);
        let counters = alpha(
            page,
            prefix,
            &series,
            "The NIXL failures of this kind that each endpoint last reported.",
        );
        for (member, snapshot) in members.iter().zip(&snapshots) {
            let count = snapshot.reading.nixl_failures[kind].map(Value::Counter);
            counters.add(&[pool, (label, &member.target.name)], count);
        }
    }
}

fn mean_and_deviation(values: &[f64]) -> Option<(f64, f64)> {
    let count = values.len() as f64;
    let mean = values.iter().copied().reduce(|a, b| a + b)? / count;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    Some((mean, (squares / (count - 1.0).max(1.0)).sqrt()))
}
