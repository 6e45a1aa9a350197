//! The recent traffic by model, adapter, tenant, objective and rewrite.

use std::{collections::BTreeMap, time::Instant};

use serde_json::{Value, json};

use super::{ledger::Share, tally::Tally};
use crate::admin::catalogue::Catalogue;
use crate::core::{pool::Rules, scheduler::Overview};

#[derive(Default)]
struct Row {
    tally: Tally,
    running: u64,
    waiting: u64,
}

impl Row {
    fn add(&mut self, share: &Share) {
        self.tally += &share.tally;
        self.running += share.running;
        self.waiting += share.waiting;
    }

    /// Adds its figures to the object that says what it is about.
    fn to_json(&self, mut subject: Value) -> Value {
        subject["requests"] = self.tally.requests.into();
        subject["errors"] = self.tally.errors.into();
        subject["running"] = self.running.into();
        subject["waiting"] = self.waiting.into();
        subject["first_token_p50_ms"] = self.tally.first_token_ms(0.5).into();
        subject["first_token_p95_ms"] = self.tally.first_token_ms(0.95).into();
        subject["hit_rate"] = self.tally.hit_rate().into();
        subject
    }
}

/// What the pool lists or its rules declare has a row even with no traffic.
fn rows<K: Ord>(keys: impl Iterator<Item = K>) -> BTreeMap<K, Row> {
    keys.map(|key| (key, Row::default())).collect()
}

pub fn views(shares: &[Share], pool: &[Overview], rules: &Rules, now: Instant) -> Value {
    let catalogue = Catalogue::of(pool, now);
    let mut models = rows(catalogue.0.keys().map(String::as_str));
    let mut tenants = BTreeMap::<&str, Row>::new();
    let mut priorities = rows(rules.priorities.values().copied());
    let mut rewrites = rows(rules.exact.iter().flat_map(|(model, rewrite)| {
        rewrite.targets.iter().map(|(target, _)| (model.as_str(), target.as_str()))
    }));
    for share @ Share { labels, .. } in shares {
        models.entry(catalogue.resolve(&labels.target_model)).or_default().add(share);
        tenants.entry(&labels.fairness_id).or_default().add(share);
        priorities.entry(labels.priority).or_default().add(share);
        let pair = (&*labels.model, &*labels.target_model);
        if pair.0 != pair.1 || rewrites.contains_key(&pair) {
            rewrites.entry(pair).or_default().add(share);
        }
    }

    let model = |(name, row): (&str, Row)| {
        let listing = catalogue.0.get(name);
        let mut subject = json!({
            "name": name,
            "endpoints": listing.map(|listing| listing.endpoints),
            "serving": listing.map(|listing| listing.serving),
        });
        if let Some(adapter) = listing.filter(|listing| listing.base.is_some()) {
            subject["base"] = adapter.base.clone().into();
            subject["active"] = adapter.active.into();
        }
        row.to_json(subject)
    };
    let (adapters, models): (Vec<_>, Vec<_>) =
        models.into_iter().map(model).partition(|row| row.get("base").is_some());
    let tenant = |(name, row): (&str, Row)| row.to_json(json!({"name": name}));
    let priority = |(priority, row): (i32, Row)| {
        let named = rules.priorities.iter().filter(|(_, own)| **own == priority);
        let mut objectives = Vec::from_iter(named.map(|(name, _)| name));
        objectives.sort();
        row.to_json(json!({"priority": priority, "objectives": objectives}))
    };
    let rewrite = |((model, target), row): ((&str, &str), Row)| {
        // With no such rule, a header asked for the target.
        let rule = rules.rewrite_of(model).filter(|r| r.targets.iter().any(|(to, _)| to == target));
        let rule = rule.map(|rule| &*rule.source);
        row.to_json(json!({"model": model, "target_model": target, "rule": rule}))
    };
    json!({
        "models": models,
        "adapters": adapters,
        "tenants": Value::from_iter(tenants.into_iter().map(tenant)),
        "priorities": Value::from_iter(priorities.into_iter().map(priority)),
        "rewrites": Value::from_iter(rewrites.into_iter().map(rewrite)),
    })
}
