//! The flow-control families.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use super::{Era, alpha, requests::model_labels};
use crate::core::{
    flow_control::{Limits, Load},
    pool::{DECODING_ROLES, PREFILLING_ROLES},
    scheduler::Stage,
};
use crate::router::Router;
use crate::telemetry::{Page, RequestSeries, Value, page::escaped_len};

/// The limit on programs with series. Clients choose the ids, so only the latest are shown.
const MAX_PROGRAM_SERIES: usize = 1000;
const MAX_PROGRAM_ID_BYTES: usize = 64 << 10;

pub(super) fn write_queues(page: &mut Page, era: Era, pool: &str, all: &[Arc<RequestSeries>]) {
    let prefix = era.choose("inference_extension_flow_control", "llm_d_epp_flow_control");
    let pool = ("inference_pool", pool);
    for series in all.iter().filter(|series| series.queue.is_used()) {
        let RequestSeries { labels, histogram_labels: wider, queue, .. } = &**series;
        let priority = labels.priority.to_string();
        let priority = ("priority", &*priority);
        let tenant = ("fairness_id", &*labels.fairness_id);
        let labels = [&model_labels(labels)[..], &[pool, priority, tenant]].concat();
        alpha(page, prefix, "queue_size", "Requests that wait in the picker.")
            .add(&labels, Value::Gauge(queue.requests.load(Relaxed) as f64));
        alpha(page, prefix, "queue_bytes", "Bytes of the requests that wait in the picker.")
            .add(&labels, Value::Gauge(queue.bytes.load(Relaxed) as f64));

        let wider_priority = wider.priority.to_string();
        let flow = [("fairness_id", &*wider.fairness_id), ("priority", &wider_priority)];
        for (outcome, times) in queue.enqueues.lock().iter() {
            alpha(
                page,
                prefix,
                "request_enqueue_duration_seconds",
                "Seconds of work to put a request in the queue.",
            )
            .add(&[flow[0], flow[1], ("outcome", &format!("{outcome:?}"))], times.value());
        }
        for (outcome, times) in queue.waits.lock().iter() {
            let outcome = ("outcome", &*format!("{outcome:?}"));
            alpha(page, prefix, "request_queue_duration_seconds", "Seconds spent in the queue.")
                .add(&[&model_labels(wider)[..], &flow, &[pool, outcome]].concat(), times.value());
            if era == Era::New {
                alpha(
                    page,
                    prefix,
                    "requests_total",
                    "Requests that left the queue, or were refused a place in it.",
                )
                .add(&[outcome, priority, pool], Value::Counter(times.counts().sum()));
            }
        }
    }
}

pub(super) fn write_load(page: &mut Page, era: Era, pool: &str, router: &Router, now: Instant) {
    let prefix = era.choose("inference_extension_flow_control", "llm_d_epp_flow_control");
    let policy = router.policy();
    let pool = ("inference_pool", pool);
    let Some(rules) = &policy.queueing else { return };
    alpha(
        page,
        prefix,
        "dispatch_cycle_duration_seconds",
        "Seconds of work to dispatch one request from the queue.",
    )
    .add(&[], router.metrics.dispatch_cycle.value());
    let found = router.saturation(&policy, now);
    let effective = found.effective.or(Some(1.0));
    for (stage, value) in
        [("prefill", found.prefill), ("decode", found.decode), ("effective", effective)]
    {
        alpha(
            page,
            prefix,
            "pool_saturation",
            "The pool's saturation, which is 1 or more while it has no room.",
        )
        .add(&[pool, ("stage", stage)], value.map(Value::Gauge));
    }
    if era == Era::Old {
        return;
    }

    let parts = policy.detector.plugin.parts();
    for part in parts {
        let found = router.saturation_by(&*part.detector.plugin, &policy, now);
        for (stage, value) in [(Stage::Prefill, found.prefill), (Stage::Decode, found.decode)] {
            let labels = [("detector", &*part.detector.info.name), ("stage", stage.name())];
            alpha(
                page,
                prefix,
                "detector_saturation",
                "The saturation that each detector of a max-saturation-detector reports.",
            )
            .add(&labels, value.filter(|_| part.counts_in(stage)).map(Value::Gauge));
        }
    }
    let alone = parts.is_empty().then_some(&policy.detector);
    let detectors = parts.iter().map(|part| &part.detector).chain(alone);
    for detector in detectors.filter(|detector| detector.plugin.needs_live_gauges()) {
        let members = router.pool.members();
        let stages = [("prefill", PREFILLING_ROLES, false), ("decode", DECODING_ROLES, true)];
        let help = "Endpoints whose saturation is judged without fresh metrics.";
        let mut add = |stage, stale: usize| {
            let labels = [("detector", &*detector.info.name), ("stage", stage)];
            alpha(page, prefix, "stale_endpoints", help).add(&labels, Value::Gauge(stale as f64));
        };
        for (stage, roles, or_none) in stages {
            for member in members.iter().filter(|member| member.has_role(roles, or_none)) {
                add(stage, member.snapshot().fresh(now).is_none().into());
            }
        }
        if members.is_empty() {
            add("", 0);
        }
    }
    let mut add_use = |scope: &str, labels: &[(&'static str, &str)], load: Load, limits: Limits| {
        for (unit, used, limit) in
            [("requests", load.requests, limits.requests), ("bytes", load.bytes, limits.bytes)]
        {
            let suffix = format!("{scope}capacity_utilization_{unit}");
            alpha(
                page,
                prefix,
                &suffix,
                &format!("The share of the limit on queued {unit} that is in use."),
            )
            .add(labels, limit.map(|limit| Value::Gauge(used as f64 / limit as f64)));
        }
    };
    let (total, bands) = router.flow_control.loads();
    add_use("global_", &[pool], total, rules.limits);
    for (priority, load) in bands {
        let limits = rules.band(priority).limits;
        add_use("", &[pool, ("priority", &priority.to_string())], load, limits);
    }
    write_programs(page, router, now);
}

fn write_programs(page: &mut Page, router: &Router, now: Instant) {
    let prefix = "llm_d_epp_program_aware";
    let programs: Vec<_> =
        router.flow_control.programs.lock().reports(now).take(MAX_PROGRAM_SERIES).collect();
    let (mut sum, mut squares, mut id_bytes) = (0.0, 0.0, 0);
    for program in &programs {
        let labels = [("program_id", &*program.id)];
        let wait = program.mean_wait.as_secs_f64() * 1e3;
        (sum, squares) = (sum + wait, squares + wait * wait);
        id_bytes += escaped_len(&program.id);
        if id_bytes > MAX_PROGRAM_ID_BYTES {
            continue;
        }
        alpha(page, prefix, "avg_wait_time_milliseconds", "Each tenant's mean wait in the queue.")
            .add(&labels, Value::Gauge(wait));
        alpha(
            page,
            prefix,
            "attained_service_tokens",
            "Tokens that each tenant was recently served.",
        )
        .add(&labels, program.service_tokens.map(Value::Gauge));
    }
    let index = if squares > 0.0 { sum * sum / (programs.len() as f64 * squares) } else { 1.0 };
    alpha(
        page,
        prefix,
        "jains_fairness_index",
        "The fairness of the tenants' mean waits, which is 1 if all are equal.",
    )
    .add(&[], (!programs.is_empty()).then_some(Value::Gauge(index)));
}
