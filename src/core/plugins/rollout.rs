//! Keeps all stages of a request on one revision of a DisaggregatedSet while it rolls out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use kube::core::{Selector, SelectorExt as _};
use twox_hash::XxHash3_64;

use super::{label_query, prelude::*};
use crate::core::pool::Endpoint;

const REVISION_HEADER: &str = "x-llm-d-disagg-revision";
/// The coordinator gives one of these to all the requests that it makes of one, some at once.
const DECISION_HEADER: &str = "x-llm-d-revision-decision-id";

#[derive(Debug)]
struct Screener {
    revision_key: String,
    gating: Option<Gating>,
    selectors: Vec<HeaderSelector>,
}

#[derive(Debug)]
struct Gating {
    scope: Selector,
    mode: &'static str,
    roles: Vec<String>,
    revision_key: String,
    role_key: String,
    /// Whether requests with one id get one revision.
    coordinates: bool,
}

#[derive(Debug)]
struct HeaderSelector {
    name: String,
    header: String,
    label: String,
    is_strict: bool,
    misses: AtomicU64,
}

pub fn build(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Filter> {
    let scope = parameters.section("scope", |scope| {
        scope.require("labelSelector");
        scope.parsed("labelSelector", "a label selector, such as app=llama", label_query::parse)
    });
    let mut selectors = parameters.sections("headerSelectors", read_selector);
    let has_gating = parameters.has("revisionGating");
    let (revision, gating) = parameters.section("revisionGating", |fields| {
        let revision = HeaderSelector {
            name: "revision".into(),
            header: fields.header_name("revisionHeaderName").unwrap_or(REVISION_HEADER.into()),
            label: fields.text_or("revisionLabelKey", "disaggregatedset.x-k8s.io/revision"),
            is_strict: true,
            misses: AtomicU64::new(0),
        };
        let gating = read_gating(fields, scope, &revision.label);
        (revision, gating)
    });
    let revision_key = revision.label.clone();
    // Router v1.0.0 has no headerSelectors, and always takes the revision from a header.
    if has_gating && selectors.iter().all(|selector| selector.label != revision_key) {
        selectors.push(revision);
    }
    Arc::new(Screener { gating, selectors, revision_key })
}

fn read_gating(fields: &mut Fields, scope: Option<Selector>, revision_key: &str) -> Option<Gating> {
    fields.require("mode");
    let modes = [("sum", Some("sum")), ("max-role", Some("max-role")), ("disabled", None)];
    let mode = fields.choice("mode", &modes).flatten();
    let older = fields.section("requireRoles", |roles| roles.texts("values"));
    let roles: Vec<_> = fields.texts("requiredRoles").into_iter().chain(older).collect();
    if mode.is_some() && roles.is_empty() {
        fields.error("requiredRoles", "is required, unless the mode is disabled");
    }
    Some(Gating {
        revision_key: revision_key.into(),
        role_key: fields.text_or("roleLabelKey", "disaggregatedset.x-k8s.io/role"),
        roles: roles.into_iter().map(|(role, _)| role).collect(),
        coordinates: !fields.report.only_warning(|| fields.flag_or("disableCoordination", false)),
        scope: scope?,
        mode: mode?,
    })
}

fn read_selector(fields: &mut Fields) -> Option<HeaderSelector> {
    ["headerName", "mode"].into_iter().for_each(|key| fields.require(key));
    let name = fields.required_text("name");
    let label = fields.required_text("labelKey");
    let header = fields.header_name("headerName");
    let is_strict = fields.choice("mode", &[("strict", true), ("prefer", false)])?;
    let misses = AtomicU64::new(0);
    Some(HeaderSelector { name: name?, header: header?, label: label?, is_strict, misses })
}

impl Gating {
    /// Each revision's weight, which is 0 while one of its roles has no pod.
    fn weights<'e>(
        &self,
        endpoints: impl Iterator<Item = &'e Endpoint>,
    ) -> BTreeMap<String, usize> {
        let mut pods: BTreeMap<String, Vec<BTreeSet<&str>>> = BTreeMap::new();
        for endpoint in endpoints {
            let labels = endpoint.labels.load();
            let Some(revision) = labels.get(&self.revision_key) else { continue };
            let role = self.roles.iter().position(|role| labels.get(&self.role_key) == Some(role));
            if let Some(role) = role.filter(|_| self.scope.matches(&labels)) {
                let empty = || vec![BTreeSet::new(); self.roles.len()];
                pods.entry(revision.clone()).or_insert_with(empty)[role]
                    .insert(endpoint.target.pod());
            }
        }
        let is_whole = |roles: &&Vec<BTreeSet<&str>>| roles.iter().all(|pods| !pods.is_empty());
        let total = |&role: &usize| -> usize {
            pods.values().filter(is_whole).map(|roles| roles[role].len()).sum()
        };
        let largest = (0..self.roles.len()).rev().max_by_key(total).unwrap_or(0);
        let weight = |roles: &Vec<BTreeSet<&str>>| match self.mode {
            _ if !is_whole(&roles) => 0,
            "sum" => roles.iter().map(BTreeSet::len).sum(),
            _ => roles[largest].len(),
        };
        pods.iter().map(|(revision, roles)| (revision.clone(), weight(roles))).collect()
    }

    /// The hash of the id in a header, by which every replica draws the same revision.
    fn seed_in(&self, ctx: PluginContext, header: &str) -> Option<u64> {
        let id = ctx.headers.header(header).filter(|id| self.coordinates && !id.is_empty())?;
        Some(XxHash3_64::oneshot(id.as_bytes()))
    }

    /// Keeps the complete revisions or, with a `seed`, one of them.
    fn screen(&self, candidates: &mut Vec<Candidate>, seed: Option<u64>) {
        let working = candidates.iter().filter(|candidate| candidate.is_in_use());
        let mut weights = self.weights(working.map(Candidate::endpoint));
        if seed.is_none() || weights.values().all(|&weight| weight == 0) {
            weights = self.weights(candidates.iter().map(Candidate::endpoint));
        }
        weights.retain(|_, &mut weight| weight > 0);
        if let Some(seed) = seed {
            // Rendezvous hashing, so that replicas whose counts differ by a pod seldom disagree.
            let distance = |(revision, weight): &(String, usize)| {
                let hash = XxHash3_64::oneshot_with_seed(seed, revision.as_bytes());
                -(hash as f64 / u64::MAX as f64).ln() / *weight as f64
            };
            let nearest = weights.into_iter().min_by(|a, b| distance(a).total_cmp(&distance(b)));
            weights = nearest.into_iter().collect();
        }
        candidates.retain(|candidate| {
            let labels = candidate.endpoint().labels.load();
            labels.get(&self.revision_key).is_some_and(|revision| weights.contains_key(revision))
        });
    }
}

impl Filter for Screener {
    fn draws(&self, ctx: PluginContext) -> bool {
        let names_revision = |selector: &HeaderSelector| {
            selector.is_strict
                && selector.label == self.revision_key
                && ctx.headers.header(&selector.header).is_some_and(|value| !value.is_empty())
        };
        let is_free = |gating: &Gating| gating.seed_in(ctx, DECISION_HEADER).is_none();
        self.gating.as_ref().is_some_and(is_free) && !self.selectors.iter().any(names_revision)
    }

    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, random: &mut Rng) {
        let strict = self.selectors.iter().filter(|selector| selector.is_strict);
        let wanted: Vec<_> = strict
            .filter_map(|s| Some((s, ctx.headers.header(&s.header).filter(|v| !v.is_empty())?)))
            .collect();
        if let Some(gating) = &self.gating {
            // A strict header for something else, such as a slice, still leaves the revision open.
            let is_given = wanted.iter().any(|(selector, _)| selector.label == gating.revision_key);
            if !is_given {
                wanted.iter().for_each(|(selector, value)| selector.keep(value, candidates));
            }
            let by_id = [DECISION_HEADER, "x-request-id"].map(|name| gating.seed_in(ctx, name));
            let seed = by_id.into_iter().flatten().next().unwrap_or_else(|| random.u64(..));
            gating.screen(candidates, (!is_given).then_some(seed));
        }
        wanted.iter().for_each(|(selector, value)| selector.keep(value, candidates));
    }
}

impl Observer for Screener {
    fn reply_headers(&self, assignment: &Assignment, _: Served, add: &mut dyn FnMut(&str, &str)) {
        let labels = assignment.endpoint.labels.load();
        for selector in &self.selectors {
            let value = labels.get(&selector.label);
            let is_fit = |value: &&String| http::HeaderValue::from_str(value).is_ok();
            value.filter(is_fit).inspect(|value| add(&selector.header, value));
        }
    }

    fn metrics(&self, members: &[Arc<Endpoint>]) -> Vec<PluginMetric> {
        let misses = self.selectors.iter().filter(|s| s.is_strict).map(|selector| PluginMetric {
            suffix: "disaggregatedset_strict_header_no_match_total",
            help: "Requests whose strict header matched no endpoint.",
            labels: vec![("selector", selector.name.clone())],
            has_type_label: true,
            value: MetricValue::Counter(selector.misses.load(Relaxed)),
        });
        let mut metrics: Vec<_> = misses.collect();
        let by_revision = self.selectors.iter().filter(|s| s.label == self.revision_key);
        metrics.push(PluginMetric {
            suffix: "disaggregatedset_strict_revision_no_match_total",
            help: "Requests for a revision that has no endpoint.",
            labels: Vec::new(),
            has_type_label: true,
            value: MetricValue::Counter(by_revision.map(|s| s.misses.load(Relaxed)).sum()),
        });
        let Some(gating) = &self.gating else { return metrics };
        let weights = gating.weights(members.iter().map(|member| &**member));
        let total = weights.values().sum::<usize>().max(1) as f64;
        metrics.extend(weights.into_iter().map(|(revision, weight)| PluginMetric {
            suffix: "disaggregatedset_revision_gating_share",
            help: "Each revision's share of the requests.",
            labels: vec![("mode", gating.mode.into()), ("revision", revision)],
            has_type_label: true,
            value: MetricValue::Gauge(weight as f64 / total),
        }));
        metrics
    }
}

impl HeaderSelector {
    fn keep(&self, value: &str, candidates: &mut Vec<Candidate>) {
        let had_some = !candidates.is_empty();
        candidates
            .retain(|c| c.endpoint().labels.load().get(&self.label).is_some_and(|v| v == value));
        self.misses.fetch_add(u64::from(had_some && candidates.is_empty()), Relaxed);
    }
}
