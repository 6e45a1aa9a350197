//! How the data layer's plugins are wired to the filters and scorers that read them.

use super::*;

const GPU_SCORER: &str = "{type: endpoint-attribute-scorer, parameters: {attributeKey: GPUUtilization, \
                          producer: dcgm-extractor, algorithm: {type: linear_lower_is_better}}}";
const HEAT: &str = "{type: core-metrics-extractor, name: heat, parameters: {engineConfigs: \
                    [{name: vllm, customMetrics: [{attributeKey: heat, metricSpec: celsius}]}]}}";

/// The description's lines on scraping, and the problems.
fn scrapes(plugins: &str, sources: &[(&str, &str)]) -> (Vec<String>, Vec<String>) {
    let bind = |(source, extractor): &(&str, &str)| {
        format!("{{pluginRef: {source}, extractors: [{{pluginRef: {extractor}}}]}}")
    };
    let sources = Vec::from_iter(sources.iter().map(bind)).join(", ");
    let (config, problems) =
        check_body(&format!("plugins: [{plugins}]\ndataLayer: {{sources: [{sources}]}}"));
    let is_scrape = |line: &&str| line.contains("://ENDPOINT");
    (config.unwrap().lines().filter(is_scrape).map(|line| line[11..].into()).collect(), problems)
}

#[test]
fn either_extractor_reads_either_source() {
    let gpus = format!("{GPU_SCORER}, {{type: dcgm-extractor, name: gpus}}");
    let (usual, gpu) = ("http://ENDPOINT/metrics", "DCGM_FI_DEV_GPU_UTIL from http://ENDPOINT");
    for (plugins, extractor, expected) in [
        (
            format!("{gpus}, {{type: dcgm-data-source, name: s}}"),
            "gpus",
            format!("s: {gpu}:9400/metrics"),
        ),
        (
            format!(
                "{gpus}, {{type: dcgm-data-source, name: s, parameters: {{useNodeAddress: true, port: 1, interval: 0s}}}}"
            ),
            "gpus",
            format!("s: {gpu}:1/metrics, on its node"),
        ),
        (
            format!("{gpus}, {{type: metrics-data-source, name: s, parameters: {{port: 2}}}}"),
            "gpus",
            format!("s: {gpu}:2/metrics"),
        ),
        (
            format!("{HEAT}, {{type: dcgm-data-source, name: s}}"),
            "heat",
            "s: celsius from http://ENDPOINT:9400/metrics; own metric names for \"vllm\"".into(),
        ),
    ] {
        let (lines, problems) = scrapes(&plugins, &[("s", extractor)]);
        assert_eq!((lines, problems), (vec![usual.into(), expected], vec![]));
    }
}

#[test]
fn what_is_not_wired_up_says_so() {
    let weights = "{type: endpoint-attribute-weight-scorer, parameters: {attributeKey: gpu, producer: p, weights: {a: 1}}}";
    let labels = "{type: label-producer, parameters: {labels: [{label: l, attributeKey: gpu}]}}";
    for (plugins, expected) in [
        ("{type: dcgm-data-source}", "note: dcgm-data-source has no effect"),
        ("{type: dcgm-extractor}", "note: dcgm-extractor has no effect"),
        (GPU_SCORER, "warning: no endpoint will have \"GPUUtilization\""),
        (&format!("{weights}, {labels}"), "its producer is \"label-producer\""),
        ("{type: topology-affinity-scorer}", "no topology-extractor is named"),
        (
            "{type: k8s-notification-source, parameters: {version: v1, kind: Pod}}",
            "always follows its pods",
        ),
        (&HEAT.replace("celsius", "'a{b'"), "warning: metricSpec must be a metric"),
        (&HEAT.replace("attributeKey: heat,", ""), "warning: attributeKey is required"),
        (
            "{type: metrics-data-source, parameters: {families: [a]}}",
            "note: families has no effect",
        ),
    ] {
        let (config, problems) = check_body(&format!("plugins: [{plugins}]"));
        assert!(
            config.is_some() && problems.len() == 1 && problems[0].contains(expected),
            "{problems:?}"
        );
    }
}

#[test]
fn custom_metrics_are_bounded() {
    let one = "{attributeKey: heat, metricSpec: celsius}";
    let text = format!("{PREAMBLE}plugins: [{}]", HEAT.replace(one, &[one; 65].join(", ")));
    let report = Report::default();
    let scraping = Config::load(&text, PolicyChoice::Config, None, &report).unwrap().scraping;
    assert_eq!(scraping.unwrap().extraction.custom_metrics().count(), 64);
    assert!(report.problems()[0].message.contains("past the first 64"));
}

#[test]
fn bad_parameters_are_refused_by_their_cause() {
    let linear = "attributeKey: a, algorithm: {type: linear_lower_is_better, normalization:";
    let twice = "{label: a, attributeKey: k}, {label: b, attributeKey: k}";
    for (kind, parameters, cause) in [
        ("endpoint-attribute-filter", "", "attribute is required"),
        ("endpoint-attribute-filter", "attribute: a/b", "needs a producer"),
        ("endpoint-attribute-filter", "algorithm: {type: topK}", "type must be one of threshold"),
        ("endpoint-attribute-filter", "algorithm: {type: threshold}", "operator is required"),
        ("endpoint-attribute-filter", "onMissing: pass", "did you mean \"Pass\""),
        (
            "endpoint-attribute-scorer",
            &format!("{linear} {{fixedRange: {{min: 1}}}}}}"),
            "a min below its max",
        ),
        (
            "endpoint-attribute-scorer",
            &format!("{linear} {{fixedRange: {{max: 1}}, adaptiveRange: {{}}}}}}"),
            "exclude each other",
        ),
        ("endpoint-attribute-weight-scorer", "attributeKey: a", "producer is required"),
        ("endpoint-attribute-weight-scorer", "weights: {}", "weights is required"),
        ("endpoint-attribute-weight-scorer", "weights: {a: 0}", "above 0, but \"a\" has \"0\""),
        ("endpoint-attribute-weight-scorer", "weights: {a: inf}", "above 0"),
        ("label-producer", "", "labels is required"),
        ("label-producer", &format!("labels: [{twice}]"), "is that of an earlier label"),
        ("topology-affinity-filter", "minAffinity: pod", "must be one of host, rack, zone, region"),
        ("topology-affinity-scorer", "peerTopologyHeader: x-mine", "must be x-peer-topology"),
        ("topology-stamp-handler", "headerName: x-mine", "must be x-peer-topology"),
        ("dcgm-data-source", "useNodeAddress: true, port: 0", "must not be 0"),
        ("dcgm-data-source", "scheme: ftp", "must be one of http, https"),
        ("k8s-notification-source", "kind: Pod", "version is required"),
    ] {
        let (config, problems) =
            check_body(&format!("plugins: [{{type: {kind}, parameters: {{{parameters}}}}}]"));
        let names_cause = |problem: &String| problem.contains("error: ") && problem.contains(cause);
        assert!(config.is_none() && problems.iter().any(names_cause), "{cause}: {problems:?}");
    }
}

#[test]
fn a_plugin_is_rebuilt_when_only_its_producer_changes() {
    let weights = "{type: endpoint-attribute-weight-scorer, parameters: {attributeKey: k, producer: p, weights: {a: 1}}}, \
                   {type: label-producer, name: p, parameters: {labels: [{label: OLD, attributeKey: k}]}}";
    let near =
        "{type: topology-affinity-scorer}, {type: topology-extractor, parameters: {zone: OLD}}";
    for plugins in [weights, near] {
        let old = policy(&format!("plugins: [{plugins}]"));
        let is_kept = |label| {
            let text = format!("{PREAMBLE}plugins: [{}]", plugins.replace("OLD", label));
            let new = Config::load(&text, PolicyChoice::Config, Some(&old), &Report::default());
            Arc::ptr_eq(&old.plugins[0].plugin, &new.unwrap().policy.plugins[0].plugin)
        };
        assert_eq!(["OLD", "NEW"].map(is_kept), [true, false]);
    }
}
