//! What becomes of each of Router v1.0.0's plugin types and sample configs.

use std::collections::BTreeSet;

use super::*;
use crate::config::router_types::{EVICTION, ROUTER_TYPES, Standing};
use crate::core::scheduler::test_support::{Fixture, prompt, waiting};
use crate::testing::{found, shared_files};

/// The parameters that a type requires, and the plugins that it needs beside it.
fn least_for(kind: &str) -> (&'static str, &'static str) {
    match kind {
        "disagg-profile-handler" => ("profiles: {decode: default}", ""),
        "disaggregatedset-rollout-screener" => {
            ("scope: {labelSelector: a=b}, revisionGating: {mode: disabled}", "")
        }
        "endpoint-attribute-filter" => (
            "attribute: NixlFailedTransfers, algorithm: {type: threshold, threshold: {operator: Equal}}",
            "",
        ),
        "endpoint-attribute-scorer" => {
            ("attributeKey: NixlFailedTransfers, algorithm: {type: linear_lower_is_better}", "")
        }
        "endpoint-attribute-weight-scorer" => (
            "attributeKey: k, producer: label-producer, weights: {a: 1}",
            "{type: label-producer, parameters: {labels: [{label: l, attributeKey: k}]}}",
        ),
        "file-discovery" => ("path: endpoints.yaml", ""),
        "header-based-testing-filter" => ("requireHeader: false", ""),
        "header-label-affinity-scorer" => ("headerName: h, labelKey: l", ""),
        "k8s-notification-source" => ("version: v1, kind: Pod", ""),
        "label-producer" => ("labels: [{label: l, attributeKey: k}]", ""),
        "max-saturation-detector" => {
            ("detectors: [concurrency-detector]", "{type: concurrency-detector}")
        }
        "priority-holdback-policy" => ("minCeiling: 0.5", ""),
        "request-attribute-reporter" => {
            ("attributes: [{key: {name: n}, expression: usage.total_tokens}]", "")
        }
        "selective-kv-policy" => ("offloadPolicy: disable", ""),
        "session-id-producer" => ("cookieName: c", ""),
        "session-state-producer" | "thunder-agent" => ("", "{type: agent-identity}"),
        "topology-affinity-filter" | "topology-affinity-scorer" | "topology-stamp-handler" => {
            ("", "{type: topology-extractor}")
        }
        "utilization-filter" => ("conditions: [{metric: waiting-queue, maxValue: 1}]", ""),
        _ => ("", ""),
    }
}

/// The config's errors and warnings or, if it has none, why it does not route a request.
fn faults_of(text: &str) -> Vec<String> {
    let (_, mut problems) = check(text, PolicyChoice::Config);
    problems.retain(|problem| !problem.contains(": note: "));
    let config = Config::load(text, PolicyChoice::Config, None, &Report::default());
    if let Some(Config { policy, .. }) = config {
        let mut fixture = Fixture { policy, ..Fixture::new("[]", 0) };
        let roles = ["encode", "prefill", "decode"].into_iter().enumerate();
        let members = roles.map(|(index, role)| found(index).in_role(role));
        let mut members = Vec::from_iter(members.chain([found(3)]));
        members[2].labels.insert("environment".into(), "production".into());
        fixture.pool.replace(members);
        (0..4).for_each(|index| fixture.report(index, waiting(0)));
        problems.extend(fixture.try_send(prompt(1, 4, 0)).err().map(|why| format!("{why:?}")));
    }
    problems
}

#[test]
fn each_type_routes_a_request_or_is_refused_by_name_with_its_reason() {
    assert_eq!(BTreeSet::from(ROUTER_TYPES.map(|(kind, _)| kind)).len(), 104);
    let mut wrong = Vec::new();
    for (kind, standing) in ROUTER_TYPES {
        let (parameters, others) = least_for(kind);
        let plugins = format!("[{{type: {kind}, parameters: {{{parameters}}}}}, {others}]");
        let faults =
            faults_of(&format!("{PREAMBLE}featureGates: [flowControl]\nplugins: {plugins}"));
        let expected = match standing {
            Standing::Works => Vec::new(),
            Standing::Refused(why) => {
                vec![format!("4: error: usher lacks the plugin {kind}: {why}")]
            }
        };
        if faults != expected {
            wrong.push((kind, faults));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn eviction_is_refused_only_where_it_would_take_effect() {
    let eviction =
        "plugins: [{type: sheddable-eviction-filter}]\nflowControl: {enableEviction: true}";
    assert_eq!(faults_of(&format!("{PREAMBLE}{eviction}")), [""; 0]);
    let faults = faults_of(&format!("{PREAMBLE}featureGates: [flowControl]\n{eviction}"));
    assert!(
        faults.len() == 2 && faults.iter().all(|fault| fault.ends_with(EVICTION)),
        "{faults:?}"
    );
    assert!(faults[1].contains("error: enableEviction"));
}

#[test]
#[ignore = "needs ../shared"]
fn each_sample_config_loads_and_routes_a_request() {
    let files = shared_files("upstream/router-v1.0.0/configs");
    assert_eq!(files.len(), 31);
    let mut wrong = Vec::new();
    for (name, bytes) in files {
        let text = String::from_utf8(bytes).unwrap().replace("${MODEL_NAME}", "m");
        let text = text.replace("<vllm-service>.<namespace>", "vllm.default");
        let faults = faults_of(&text.replace("${VLLM_RENDER_URL}", "http://127.0.0.1:8000"));
        if !faults.is_empty() {
            wrong.push((name, faults));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
