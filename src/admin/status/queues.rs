//! The load on flow control's queues, and the hold.

use std::{collections::BTreeMap, time::Instant};

use serde_json::{Value, json};

use super::rounded;
use crate::router::{HeldRequest, Router};

pub fn flow_control(router: &Router) -> Option<Value> {
    let policy = router.policy();
    let rules = policy.queueing.as_ref()?;
    let queues = router.flow_control.loads().1.into_iter().map(|(priority, load)| {
        let most = rules.band(priority).limits.requests;
        json!({"priority": priority, "requests": load.requests, "bytes": load.bytes, "max_requests": most})
    });
    Some(json!({"ceiling": rules.ceilings.highest(), "queues": Vec::from_iter(queues)}))
}

pub fn hold(router: &Router, now: Instant) -> Value {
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
