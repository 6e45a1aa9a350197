//! The families that belong to a profile handler or to one plugin.

use std::time::Instant;

use super::{Era, alpha};
use crate::core::scheduler::{MetricValue, PluginMetric};
use crate::router::Router;
use crate::telemetry::{Page, Value};

pub(super) fn write(page: &mut Page, era: Era, router: &Router) {
    let policy = router.policy();
    let prefix = era.choose("llm_d_inference_scheduler", "llm_d_epp");
    let handler = [("plugin_name", &*policy.handler.name), ("plugin_type", policy.handler.kind)];
    let is_older = policy.handler.kind == "pd-profile-handler";
    let suffix = if is_older { "pd_decision_total" } else { "disagg_decision_total" };
    for ((model, decision), &count) in router.metrics.scheduling.splits.lock().iter() {
        let model = if model.is_empty() { "unknown" } else { model };
        let labels = [("model_name", model), ("decision_type", *decision)];
        alpha(page, prefix, suffix, "Requests, by the stages that went to endpoints of their own.")
            .add(&[&labels[..], era.choose(&[], &handler)].concat(), Value::Counter(count));
    }

    for step in policy.plugins.iter().filter(|_| era == Era::New) {
        for PluginMetric { suffix, help, labels, has_type_label, value } in
            step.plugin.observer().metrics(&router.pool.members())
        {
            let mut all = vec![("plugin_name", &*step.info.name)];
            all.extend(has_type_label.then_some(("plugin_type", step.info.kind)));
            all.extend(labels.iter().map(|(name, value)| (*name, &**value)));
            alpha(page, prefix, suffix, help).add(&all, page_value(value));
        }
    }
    if let Some(gate) = policy.session_gate.as_ref().filter(|_| era == Era::New) {
        for PluginMetric { suffix, help, labels, value, .. } in
            gate.series(&router.pool.members(), Instant::now())
        {
            let labels = Vec::from_iter(labels.iter().map(|(name, value)| (*name, &**value)));
            alpha(page, prefix, suffix, help).add(&labels, page_value(value));
        }
    }
}

fn page_value(value: MetricValue) -> Value {
    match value {
        MetricValue::Counter(count) => Value::Counter(count),
        MetricValue::Gauge(level) => Value::Gauge(level),
        MetricValue::Histogram { bounds, counts, sum } => {
            Value::Histogram { bounds: bounds.into(), counts, sum }
        }
    }
}
