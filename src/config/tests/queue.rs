//! What is said of the plugins for flow control, sessions, usage and shared state.

use super::*;
use crate::testing::shared_files;

fn problems_of(plugins: &str, block: &str) -> String {
    let body =
        format!("featureGates: [flowControl]\nplugins: [{plugins}]\nflowControl: {{{block}}}");
    check_body(&body).1.join("\n")
}

fn assert_each_is_refused(kind: &str, others: &str, block: &str, cases: &[(&str, &str)]) {
    for (parameters, cause) in cases {
        let plugins = format!("{{name: it, type: {kind}, parameters: {{{parameters}}}}}, {others}");
        let problems = problems_of(&plugins, block);
        let names_cause = |line: &str| line.contains(": error: ") && line.contains(cause);
        assert!(problems.lines().any(names_cause), "{parameters}: {problems}");
    }
}

#[test]
fn unsound_ceilings_are_refused() {
    let cases = [
        ("", "minCeiling is required"),
        ("minCeiling: 1", "below maxCeiling"),
        ("minCeiling: 0.5, maxCeiling: 1.5", "maxCeiling must be"),
        ("minCeiling: 0.5, shape: sigmoid", "shape must be"),
        ("minCeiling: 0.5, ceilings: {0: 1}", "needs the domain explicit"),
        ("domain: explicit", "ceilings is required"),
        ("domain: explicit, ceilings: {0: 1}, minCeiling: 0", "does not go with"),
        ("domain: explicit, ceilings: {high: 1}", "whole numbers"),
        ("domain: explicit, ceilings: {0: NaN}", "from 0 to 1"),
        ("domain: explicit, ceilings: {9: 0.9, 10: 0.5}", "higher for a lower priority"),
    ];
    assert_each_is_refused("priority-holdback-policy", "", "usageLimitPolicyPluginRef: it", &cases);
}

#[test]
fn a_max_detector_must_name_detectors() {
    let others = "{name: c, type: concurrency-detector}, {name: s, type: queue-scorer}, \
                  {name: m, type: max-saturation-detector, parameters: {detectors: [it]}}";
    let cases = [
        ("", "detectors is required"),
        ("detectors: [x]", "not declared"),
        ("detectors: [s]", "not a saturation detector"),
        ("detectors: [c, c]", "twice"),
        ("detectors: [c, m]", "leads back"),
        ("detectors: [c], stages: {s: [decode]}", "not among the detectors"),
        ("detectors: [c], stages: {c: []}", "prefill, decode or both"),
        ("detectors: [c], stages: {c: [encode]}", "prefill, decode or both"),
        ("detectors: [c], stages: {c: decode}", "must hold lists"),
    ];
    let block = "saturationDetector: {pluginRef: it}";
    assert_each_is_refused("max-saturation-detector", others, block, &cases);
}

#[test]
fn a_max_detector_may_name_another() {
    let policy = policy(
        "saturationDetector: {pluginRef: a}\nplugins:
- {name: a, type: max-saturation-detector, parameters: {detectors: [b], stages: {b: [decode]}}}
- {name: b, type: max-saturation-detector, parameters: {detectors: [concurrency-detector]}}
- type: concurrency-detector",
    );
    let [part] = policy.detector.plugin.parts() else { panic!() };
    assert_eq!(part.detector.info.kind, "concurrency-detector");
    assert_eq!(part.only_for, Some(crate::core::scheduler::Stage::Decode));
}

#[test]
fn the_strict_order_of_bands_may_be_named() {
    let kind = "strict-band-selection-policy";
    let block = format!("bandSelectionPolicyPluginRef: {kind}");
    assert_eq!(problems_of(&format!("{{type: {kind}}}"), &block), "");
    assert_eq!(problems_of("", &block), "");
    assert!(problems_of("", "bandSelectionPolicyPluginRef: other").contains("has no effect"));
}

#[test]
#[ignore = "needs ../shared"]
fn upstreams_samples_for_flow_control_load() {
    let files = shared_files("upstream/router-v1.0.0/configs");
    for (file, expected) in [
        ("pd-hybrid-saturation-epp-config.yaml", "saturation max-saturation-detector"),
        ("soft-reflective-ceiling-epp-config.yaml", "lower priorities are slowed"),
    ] {
        let (_, bytes) = files.iter().find(|(name, _)| name == file).unwrap();
        for choice in [PolicyChoice::Config, PolicyChoice::Usher] {
            let (described, problems) = check(str::from_utf8(bytes).unwrap(), choice);
            assert!(described.unwrap().contains(expected), "{file}");
            assert!(problems.iter().all(|line| line.contains("--policy")), "{problems:?}");
        }
    }
}

#[test]
fn session_producers_say_when_nothing_reads_them() {
    let affinity = |source: &str| {
        format!(
            "{{type: session-id-producer, parameters: {{cookieName: c}}}}, {{type: session-affinity-scorer, \
             parameters: {{strategy: session_id, sessionIdConfig: {{sources: [{{{source}}}]}}}}}}"
        )
    };
    let named = "attribute: SessionIDDataKey, producer: session-id-producer";
    assert_eq!(problems_of(&affinity(named), ""), "");
    for (plugins, expected) in [
        (&*affinity("header: h"), "note: session-id-producer has no effect"),
        (&affinity("attribute: SessionIDDataKey"), "note: attribute has no effect: producer must"),
        (&affinity("attribute: agent-identity"), "note: attribute has no effect: it needs"),
        (&affinity("attribute: agent-identity, header: h"), "error: header or attribute"),
        ("{type: session-id-producer}", "error: headerName or cookieName"),
        ("{type: session-state-producer}", "error: session-state-producer needs"),
        (
            "{type: agent-identity}, {type: session-state-producer}",
            "no plugin reads what it records",
        ),
    ] {
        let problems = problems_of(plugins, "");
        assert!(problems.contains(expected), "{expected}: {problems}");
    }
}

#[test]
fn a_bad_expression_is_found_when_it_is_loaded() {
    let of = |expression: &str| {
        format!("attributes: [{{key: {{name: n}}, expression: '{expression}'}}]")
    };
    let cases = [
        ("", "attributes is required"),
        ("attributes: [{expression: '1'}]", "name is required"),
        (&of(""), "expression is required"),
        (&of("usage."), "not valid CEL"),
        (&of("request.size"), "\"request\", which is unknown"),
        (&of("cost(usage)"), "\"cost\", which is unknown"),
        (&of(&format!("{}1{}", "[".repeat(2000), "]".repeat(2000))), "not valid CEL"),
        (&of(&format!("{}1", "1+".repeat(2000))), "not valid CEL"),
        (&of(&"1".repeat(4097)), "longer than 4096"),
    ];
    assert_each_is_refused("request-attribute-reporter", "", "", &cases);
    let long = format!("{}true{} ? 1 : 2", "[1,2,3,4,5,6].all(x, ".repeat(9), ")".repeat(9));
    for expression in ["usage.prompt_tokens * 2", "usage.prompt_token", "true", &long] {
        let plugin =
            format!("{{type: request-attribute-reporter, parameters: {{{}}}}}", of(expression));
        assert!(problems_of(&plugin, "").contains("warning: expression fails"), "{expression}");
    }
}

#[test]
fn the_syncer_that_is_named_gives_the_server() {
    let plugins = "plugins: [{name: a, type: redis-syncer}, \
                   {name: b, type: redis-syncer, parameters: {address: '[::1]:7000', db: 3}}]";
    for (block, url) in [
        ("", "redis://localhost:6379/0"),
        ("crossReplica: {syncerPluginRef: b, syncInterval: 1s}", "redis://[::1]:7000/3"),
        ("crossReplicaSyncerPluginRef: b, crossReplicaPublishTimeout: 1s", "redis://[::1]:7000/3"),
    ] {
        let (described, _) = check_body(&format!("{plugins}\ndataLayer: {{{block}}}"));
        assert!(described.unwrap().contains(url), "{block}");
    }
    let cases = [
        ("address: 'redis://u:secret@h:1'", "must be HOST:PORT"),
        ("address: 'u:secret@h:1'", "must be HOST:PORT"),
        ("password: secret", "use passwordEnv"),
        ("passwordEnv: A, passwordFile: b", "cannot both"),
        ("db: -1", "db must be"),
        ("stateTTL: 0s", "stateTTL must be"),
    ];
    assert_each_is_refused("redis-syncer", "", "", &cases);
    for (parameters, _) in cases {
        let plugin = format!("{{type: redis-syncer, parameters: {{{parameters}}}}}");
        assert!(!problems_of(&plugin, "").contains("secret"));
    }
}
