mod attributes;
mod latency;
mod queue;
mod reference;
mod router_v1;
mod upstream;

use serde_json::json;

use super::*;
use crate::core::{
    index::Extent,
    payload::{Api, MediaCosts, Request, VideoHints},
    pool::Reading,
    scheduler::{Profile, RequestFeatures},
};
use crate::testing::{PREAMBLE, policy, pool_of};

/// The effective policy if there is one, and each problem as `line: severity: message`.
fn check(text: &str, choice: PolicyChoice) -> (Option<String>, Vec<String>) {
    let report = Report::default();
    let config = Config::load(text, choice, None, &report);
    let problems =
        report.problems().iter().map(|p| p.in_file("").to_string()[1..].to_owned()).collect();
    (config.map(|config| config.to_string()), problems)
}

/// The types of the filters, scorers and picker.
fn steps(text: &str, choice: PolicyChoice) -> Option<String> {
    let policy = Config::load(text, choice, None, &Report::default())?.policy;
    let of_profile = |profile: &Profile| {
        let scorers =
            profile.scorers.iter().map(|(step, weight)| format!("{weight}*{}", step.info.kind));
        let filters = profile.filters.iter().map(|step| step.info.kind.to_owned());
        Vec::from_iter(filters.chain(scorers).chain([profile.picker.info.kind.into()])).join(" ")
    };
    let all = Vec::from_iter(policy.profiles.iter().map(of_profile)).join(" | ");
    Some(all.replace("-scorer", "").replace("-picker", ""))
}

fn check_body(body: &str) -> (Option<String>, Vec<String>) {
    check(&format!("{PREAMBLE}{body}"), PolicyChoice::Config)
}

fn steps_of(body: &str) -> String {
    steps(&format!("{PREAMBLE}{body}"), PolicyChoice::Config).unwrap()
}

#[test]
fn ushers_policy_runs_unless_a_filter_scorer_or_picker_is_declared() {
    for (body, expected) in [
        ("", "1*usher-cost max-score"),
        (
            "plugins: [{type: metrics-data-source}, {type: utilization-detector}]",
            "1*usher-cost max-score",
        ),
        ("schedulingProfiles: [{name: default, plugins: []}]", "1*usher-cost max-score"),
        ("plugins: [{type: random-picker}]", "random"),
        ("plugins: [{type: decode-filter}]", "decode-filter max-score"),
        (
            "plugins: [{type: kv-cache-scorer}, {type: queue-scorer}]",
            "1*kv-cache-utilization 1*queue max-score",
        ),
        (
            "plugins: [{type: random-picker}, {type: max-score-picker}, {type: queue-scorer, name: q}]\n\
             schedulingProfiles: [{name: p, plugins: [{pluginRef: q, weight: '2.5'}]}]",
            "2.5*queue random",
        ),
    ] {
        assert_eq!(steps_of(body), expected, "{body}");
    }
}

#[test]
fn the_policy_flag_keeps_filters_and_fallbacks() {
    let text = format!(
        "{PREAMBLE}plugins:
        - type: decode-filter
        - type: prefix-cache-affinity-filter
        - type: context-length-aware
        - type: acme-scorer
        - type: latency-slo-admitter
        - {{type: weighted-random-picker, parameters: {{maxNumOfEndpoints: 3}}}}"
    );
    assert_eq!(
        steps(&text, PolicyChoice::Usher).unwrap(),
        "decode-filter context-length-aware 1*usher-cost max-score"
    );
    let (described, problems) = check(&text, PolicyChoice::Usher);
    assert!(described.unwrap().contains("maxNumOfEndpoints=3"));
    assert_eq!(problems.len(), 1);
    assert!(problems[0].contains("latency-slo-admitter"));
}

#[test]
fn a_renamed_detector_filters_under_either_policy_but_does_not_shed() {
    let body = "plugins: [{type: queue-scorer}, {type: utilization-detector, name: tight}]";
    let steps = steps(&format!("{PREAMBLE}{body}"), PolicyChoice::Usher);
    assert_eq!(steps.unwrap(), "utilization-detector 1*usher-cost max-score");
    assert_eq!(&*policy(body).detector.info.name, "utilization-detector");
}

#[test]
fn what_has_no_effect_says_so() {
    for plugin in [
        "type: inflight-load-producer, parameters: {outputRatio: 2}",
        "type: token-producer, parameters: {estimate: {image: {static: {staticToken: 1}}}}",
        "type: approx-prefix-cache-producer, name: unread",
        "type: concurrency-detector",
        "type: passthrough-parser",
        "type: fcfs-ordering-policy",
        "type: file-discovery, parameters: {path: x}",
    ] {
        let (config, notes) = check_body(&format!("plugins: [{{{plugin}}}]"));
        assert!(config.is_some() && notes.len() == 1 && notes[0].contains("no effect"), "{plugin}");
    }
}

#[test]
fn every_mistake_is_reported_with_its_line() {
    let text = "apiVersion: llm-d.ai/v2
kind: EndpointPickerConfig
featureGates: [flowControll]
plugins:
- type: queue-scoer
- type: prefix-cache-scorer
  parameters:
    matchLengthWeight: 2
    blockSizeTokes: 64
- type: predicted-latency-scorer
- type: by-label
schedulingProfiles:
- name: default
  plugins:
  - pluginRef: prefix-cache
    wieght: 3
  - pluginRef: queue-scoer
    weight: heavy
";
    let (config, problems) = check(text, PolicyChoice::Config);
    let mistakes: Vec<_> =
        problems.iter().filter(|problem| !problem.contains(": note: ")).collect();
    let expected = [
        ("1: error: apiVersion must be one of", r#"did you mean "llm-d.ai/v1"?"#),
        ("3: error: unknown feature gate", r#""flowControl"?"#),
        ("5: error: unknown plugin type", r#""queue-scorer"?"#),
        ("8: error: matchLengthWeight must be a number from 0 to 1", r#"not "2""#),
        ("9: warning: unknown parameter", r#""blockSizeTokens"?"#),
        ("10: error: usher lacks the plugin predicted-latency-scorer", "--policy=usher"),
        ("11: error: label is required", ""),
        ("11: error: validValues is required", ""),
        (r#"15: error: pluginRef "prefix-cache" is not declared"#, r#""prefix-cache-scorer"?"#),
        ("16: error: unknown field", r#""weight"?"#),
        ("18: error: weight must be a number", ""),
    ];
    assert_eq!((config, mistakes.len()), (None, expected.len()), "{mistakes:#?}");
    for (mistake, (start, end)) in mistakes.iter().zip(expected) {
        assert!(mistake.starts_with(start) && mistake.ends_with(end), "{mistake}");
    }
}

#[test]
fn broken_documents_are_refused_by_their_cause() {
    let laughs = (0..30).map(|n| format!("k{}: &a{0} [*a{n}, *a{n}, *a{n}]\n", n + 1));
    for (body, cause) in [
        ("plugins: [", "not valid YAML"),
        ("plugins: []\nplugins: []", "not valid YAML"),
        (&format!("k0: &a0 x\n{}", String::from_iter(laughs)), "not valid YAML"),
        (&format!("plugins: {}", "[".repeat(100_000)), "not valid YAML"),
        ("---\nplugins: []", "only one document"),
        ("plugins: {type: queue-scorer}", "must be a list"),
        ("plugins: [queue-scorer]", "expected a mapping"),
        ("plugins: [{type: queue-scorer}, {type: queue-scorer}]", "declared twice"),
        ("plugins: [{type: random-picker}, {type: max-score-picker}]", "second picker"),
        (
            "plugins: [{type: core-metrics-extractor, parameters: {defaultEngine: sglnag}}]",
            "\"sglang\"?",
        ),
        ("schedulingProfiles: [{name: a}, {name: b}]", "one profile"),
        ("plugins: [{type: queue-scorer}]\nparser: {pluginRef: queue-scorer}", "is not a parser"),
        (
            "plugins: [{type: no-hit-lru-scorer, parameters: {prefixMatchInfoProducerName: x}}]",
            "not a producer",
        ),
    ] {
        let (config, problems) = check_body(body);
        let names_cause = problems.iter().any(|problem| problem.contains(cause));
        assert!(config.is_none() && names_cause, "{cause}: {problems:?}");
    }
}

#[test]
fn a_password_in_the_tokenizers_url_is_refused_and_not_repeated() {
    let plugin = "{type: token-producer, parameters: {modelName: m, vllm: {url: 'http://a:pw@h'}}}";
    let (text, report) = (format!("{PREAMBLE}plugins: [{plugin}]"), Report::default());
    assert!(Config::load(&text, PolicyChoice::Config, None, &report).is_none());
    let problems = format!("{:?}", report.problems());
    assert!(problems.contains("has a user or password") && !problems.contains(":pw"), "{problems}");
}

#[test]
fn spelling_does_not_change_the_meaning() {
    let clean = format!(
        "{PREAMBLE}plugins:\n- type: load-aware-scorer\n  parameters:\n    threshold: 10\n"
    );
    let as_json = json!({"kind": "EndpointPickerConfig", "apiVersion": "llm-d.ai/v1alpha1",
        "plugins": [{"type": "load-aware-scorer", "parameters": {"threshold": 10}}]});
    let tabbed = serde_json::to_string_pretty(&as_json).unwrap().replace("  ", "\t");
    for text in [
        format!("# mine\n---\n{}\n---\n", clean.replace('\n', " # note\r\n")),
        format!("\u{feff}{}", clean.replace("10", "\"10\"").replace("threshold", "Threshold")),
        as_json.to_string(),
        tabbed,
    ] {
        let expected = check(&clean, PolicyChoice::Config);
        assert_eq!(check(&text, PolicyChoice::Config), expected, "{text}");
    }
}

#[test]
fn index_parameters_are_taken_in_old_and_new_places() {
    let spec = |kind: &str, parameters: &str| {
        let plugins = format!(
            "plugins: [{{type: no-hit-lru-scorer}}, {{type: {kind}, parameters: {{{parameters}}}}}]"
        );
        let index = &policy(&plugins).indexes[0];
        (index.block_tokens, index.reach)
    };
    let (scorer, producer) = ("prefix-cache-scorer", "approx-prefix-cache-producer");
    for (kind, parameters, block_tokens, reach) in [
        (scorer, "hashBlockSize: 128, maxPrefixBlocksToMatch: 9", 128, Some(Extent::Blocks(9))),
        (producer, "blockSize: 256, maxPrefixBlocksToMatch: 9", 256, Some(Extent::Tokens(131_072))),
        (producer, "blockSizeTokens: 1, maxPrefixTokensToMatch: 0", 64, Some(Extent::Blocks(2048))),
        (producer, "maxPrefixTokensToMatch: 0, maxPrefixBlocksToMatch: 0", 64, None),
    ] {
        assert_eq!(spec(kind, parameters), (block_tokens, reach), "{parameters}");
    }

    let older = policy("saturationDetector: {queueDepthThreshold: 9}");
    assert!(older.detector.info.settings.contains("queueDepthThreshold=9"));
}

#[test]
fn an_index_follows_the_engines_block_size_and_stops_at_its_reach() {
    let pool = pool_of(1);
    let reading = Reading { block_tokens: Some(128), ..Reading::default() };
    pool.members()[0].publish(reading, 0, std::time::Instant::now(), Default::default());
    let body = json!({"prompt": "x".repeat(4096)}).to_string();
    let request = Request::scan(Api::Completions, body.as_bytes()).unwrap();
    for (parameters, blocks) in
        [("", 8), ("autoTune: false", 16), ("maxPrefixTokensToMatch: 256", 2)]
    {
        let plugin = format!("type: prefix-cache-scorer, parameters: {{{parameters}}}");
        let policy = policy(&format!("plugins: [{{{plugin}}}]"));
        let features = RequestFeatures::of(&request, "m", policy, &pool.members());
        assert_eq!(features.chains[0].hashes.len(), blocks);
    }
}

#[test]
fn the_token_producer_estimates_images_and_videos() {
    let hinted = VideoHints { seconds: Some(4.0), fps: Some(30.0), pixels: Some(2048) };
    let qwen = "video: {defaultResolution: {width: 1280, height: 720}, maxVideoTokens: 8000, \
                frames: {minFrames: 10, sampled: {sampleFPS: 2, temporalPatchSize: 2}}}";
    let gemma = "video: {tokensPerFrame: {mode: static, static: {numTokensPerFrame: 70}}, \
                 frames: {mode: strided, maxFrames: 32, strided: {frameStride: 6}}}";
    let dynamic = "image: {defaultResolution: {width: 1280, height: 720}, dynamic: {factor: 512}}";
    for (estimate, part, hints, tokens) in [
        (dynamic, "image_url", None, 1800),
        ("image: {mode: static, static: {staticToken: 256}}", "image_url", None, 256),
        (qwen, "video_url", None, 8000),
        (qwen, "video_url", Some(hinted), 10 / 2 * 2),
        (gemma, "video_url", None, 32 * 70),
        (gemma, "video_url", Some(hinted), 4 * 30 / 6 * 70),
    ] {
        let plugin = format!("type: token-producer, parameters: {{estimate: {{{estimate}}}}}");
        let media = policy(&format!("plugins: [{{{plugin}}}]")).media;
        let body = json!({"messages": [{"content": [{part: {"url": "https://example.com/a"}}]}]});
        let mut request = Request::scan(Api::Chat, body.to_string().as_bytes()).unwrap();
        request.prompt.media_costs = MediaCosts { hints: hints.unwrap_or_default(), ..media };
        assert_eq!(request.prompt.tokens(), 1 + tokens, "{estimate}");
    }
}

#[test]
fn an_unchanged_plugin_keeps_its_state_over_a_reload() {
    let body = |threshold| {
        format!(
            "plugins: [{{type: no-hit-lru-scorer}}, {{type: load-aware-scorer, parameters: {{threshold: {threshold}}}}}]"
        )
    };
    let (old, text) = (policy(&body(1)), format!("{PREAMBLE}{}", body(2)));
    let new =
        Config::load(&text, PolicyChoice::Config, Some(&old), &Report::default()).unwrap().policy;
    let scorer = |policy: &Policy, at: usize| policy.profiles[0].scorers[at].0.plugin.clone();
    let is_kept = |at| Arc::ptr_eq(&scorer(&old, at), &scorer(&new, at));
    assert_eq!([0, 1].map(is_kept), [true, false]);
}

#[test]
fn thunder_agent_needs_session_ids_and_sound_parameters() {
    for (plugins, expected) in [
        ("{type: thunder-agent}", "needs the plugin agent-identity"),
        ("{type: agent-identity}, {type: thunder-agent}, {type: thunder-agent, name: t}", "second"),
    ] {
        let problems = check_body(&format!("plugins: [{plugins}]")).1.join("\n");
        assert!(problems.contains("error") && problems.contains(expected), "{problems}");
    }
    for (key, value) in [
        ("capacityTokens", "0"),
        ("utilThreshold", "0"),
        ("utilThreshold", "1.1"),
        ("idleLeaseSeconds", "-1"),
        ("headWaitStarvationMs", "-1"),
        ("evictionTtlSeconds", "30"),
        ("evictionSweepSeconds", "0"),
    ] {
        let gate = format!("{{type: thunder-agent, parameters: {{{key}: {value}}}}}");
        let problems = check_body(&format!("plugins: [{{type: agent-identity}}, {gate}]")).1;
        assert!(problems.join("\n").contains(&format!("error: {key} must be")), "{problems:?}");
    }
}
