//! The metrics and estimates that Router v1.0.0 added.

use super::*;

const REPLY: &str = r#"{"usage":{"prompt_tokens":32770}}"#;

#[test]
fn predictions_tell_the_pick_from_the_best_that_was_filtered_out() {
    let rig = Rig::configured(
        "plugins: [{type: header-based-testing-filter}, {type: prefix-cache-affinity-filter}]",
        2,
    );
    let body = BODY.replace("Hi", &"word".repeat(127));
    for endpoint in [FIRST, SECOND, SECOND] {
        rig.complete(&[("test-epp-endpoint-selection", endpoint)], &body, 200, REPLY);
    }
    let labels = r#"_sum{endpoint_role="decode",modality="none",plugin_name="approx-"#;
    for (name, tokens) in [
        ("prompt_tokens", 384.0),
        ("predicted_cached_tokens", 128.0),
        ("best_predicted_cached_tokens", 128.0),
        ("best_available_cached_tokens", 256.0),
    ] {
        assert_eq!(rig.metric(&format!("llm_d_epp_prefix_{name}{labels}")), Some(tokens), "{name}");
    }
    let alone =
        r#"decisions_total{outcome="not_applicable",plugin_name="prefix-cache-affinity-filter"}"#;
    assert_eq!(rig.metric(&format!("llm_d_epp_prefix_cache_affinity_filter_{alone}")), Some(3.0));
}

#[test]
fn only_the_newest_generation_has_the_corrected_token_bound() {
    let rig = Rig::new(1);
    rig.complete(&[], BODY, 200, REPLY);
    let page = rig.page();
    let count = |name: &str, bound: &str| {
        let mut lines = page.lines().filter(|line| line.starts_with(name));
        Some(lines.find(|line| line.contains(&format!("le=\"{bound}\"")))?.rsplit_once(' ')?.1)
    };
    let (new, old) = ("llm_d_epp_request_input_tokens", "inference_objective_input_tokens");
    assert_eq!([count(new, "32768"), count(new, "32778")], [Some("0"), Some("1")]);
    assert_eq!([count(old, "32768"), count(old, "32778")], [None, Some("1")]);
    assert_eq!(count("inference_objective_request_sizes", "32768"), Some("1"));
}

#[test]
fn tenants_past_their_limit_are_lumped_but_keep_their_model() {
    for (limit, expected) in [(2, &["a", "b", "other"][..]), (0, &["other"])] {
        let mut rig = Rig::new(1);
        Arc::get_mut(&mut rig.0).unwrap().metrics.requests.label_sets.max_tenants = Some(limit);
        for tenant in ["a", "b", "c", "a", "d"] {
            rig.complete(&[("x-llm-d-inference-fairness-id", tenant)], BODY, 200, REPLY);
        }
        let page = rig.page();
        let totals =
            page.lines().filter_map(|l| l.strip_prefix("llm_d_epp_request_total{fairness_id=\""));
        let tenants = totals.map(|rest| rest.split_once(r#"",model_name="m""#).unwrap().0);
        assert_eq!(Vec::from_iter(tenants), expected);
    }
}

#[test]
fn output_is_estimated_by_bucket_only_where_that_is_declared() {
    let load = "{type: inflight-load-producer, parameters: {addEstimatedOutputTokens: true}}";
    for (more, options, tokens) in [
        ("", "", 4.0 + 6.0),
        (", {type: outlen-bucket}", "", 4.0 + 1000.0),
        (", {type: outlen-bucket}", r#","tool_choice":"required""#, 4.0 + 100.0),
        (", {type: outlen-bucket}", r#","max_tokens":30"#, 4.0 + 30.0),
    ] {
        let rig = Rig::configured(&format!("plugins: [{load}{more}]"), 1);
        let mut stream = rig.stream();
        stream.request("/v1/completions", &[], &format!(r#"{{"prompt":[1,2,3,4]{options}}}"#));
        assert_eq!(rig.metric("llm_d_epp_inflight_tokens"), Some(tokens), "{more} {options}");
    }
}
