//! What becomes of each real document from upstream's charts and llm-d's guides.

use super::*;
use crate::testing::shared_files;

enum Outcome {
    Runs(&'static str),
    Refused(&'static str),
}
use Outcome::*;

const STOCK: Outcome = Runs("2*queue 2*kv-cache-utilization 3*prefix-cache max-score");
const WITH_LRU: Outcome =
    Runs("2*queue 2*kv-cache-utilization 3*prefix-cache 2*no-hit-lru max-score");
const AFFINITY: Outcome = Runs("prefix-cache-affinity-filter 1*token-load max-score");
const WIDE: Outcome = Runs(
    "prefill-filter 3*prefix-cache 2*queue 2*active-request max-score | \
     decode-filter 1*active-request max-score",
);
const PD: Outcome = Runs(
    "prefill-filter prefix-cache-affinity-filter 1*token-load max-score | \
     decode-filter 1*active-request max-score",
);

fn outcome_of(name: &str) -> Outcome {
    match name {
        "gie-v0.5-chart-plugins-v2" => {
            Runs("1*queue 1*kv-cache-utilization 1*prefix-cache max-score")
        }
        "gie-v1.5-chart-default" | "router-chart-default" => STOCK,
        "gie-v1.5-chart-latency-predictor" => Runs(
            "prefix-cache-affinity-filter slo-headroom-tier-filter prefix-cache-affinity-filter \
             1*latency weighted-random",
        ),
        "predicted-latency-routing" => {
            Runs("prefix-cache-affinity-filter 1*latency weighted-random")
        }
        "gie-v1.5-conformance" => Runs("header-based-testing-filter max-score"),
        "router-chart-payload-agnostic" => Runs("1*active-request 1*session-affinity max-score"),
        "router-epp-config" => Runs("decode-filter 2*prefix-cache max-score"),
        "router-epp-estimate-prefix-cache-config" => {
            Runs("decode-filter 1*prefix-cache 1*load-aware max-score")
        }
        "router-dp-epp-config" => Runs("decode-filter 2*prefix-cache max-score"),
        "router-probabilistic-admitter-epp-config" => Runs("random"),
        "router-epp-precise-prefix-cache-config" => {
            Runs("decode-filter 2*prefix-cache 1*kv-cache-utilization 1*queue max-score")
        }
        "precise-prefix-cache-routing" => AFFINITY,
        "p2p-kv-cache-sharing" => {
            Runs("3*prefix-cache 2*queue 2*kv-cache-utilization 2*no-hit-lru max-score")
        }
        "router-pd-epp-config" => Runs(
            "prefill-filter 2*prefix-cache 1*queue max-score | \
             decode-filter 2*prefix-cache 1*queue max-score",
        ),
        "router-sim-e-p-d-epp-config" => Runs(
            "encode-filter max-score | prefill-filter 1*queue max-score | \
             decode-filter 1*queue max-score",
        ),
        "pd-disaggregation" | "models-nemotron-3-ultra" => PD,
        "wide-ep-amd" | "wide-ep-v1alpha1" | "models-glm-5-2" => WIDE,
        "multimodal-serving-e-p-d" => Runs(
            "encode-filter 2*queue max-score | \
             prefill-filter prefix-cache-affinity-filter 1*token-load max-score | \
             decode-filter 1*active-request max-score",
        ),
        "coord-disaggregation" => Runs(
            "encode-filter 1*active-request max-score | \
             prefill-filter prefix-cache-affinity-filter 1*token-load max-score | \
             decode-filter 1*active-request max-score",
        ),
        "router-sim-program-aware-config" => Runs("1*queue max-score"),
        "agentic-serving-program-aware" => AFFINITY,
        "flow-control" => STOCK,
        "workload-autoscaling-keda-epp" => WITH_LRU,
        "agentic-serving" | "models-qwen3-coder-480b" | "optimized-baseline" => AFFINITY,
        "multimodal-serving-aggregation"
        | "no-kubernetes-deployment"
        | "optimized-baseline-trtllm" => WITH_LRU,
        "omni-serving-text-to-image" => Runs("1*active-request max-score"),
        "tiered-prefix-cache-cpu" => Runs(
            "1*queue 1*kv-cache-utilization 1*prefix-cache 1*prefix-cache 1*no-hit-lru max-score",
        ),
        "multi-cluster-routing-hub-load" => Refused("multicluster-file-discovery"),
        _ => panic!("{name} has no stated outcome"),
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_thunder_agent_sample_loads_with_no_remark() {
    let files = shared_files("upstream/router-v1.0.0/configs");
    let (_, bytes) = files.iter().find(|(name, _)| name == "thunderagent-config.yaml").unwrap();
    let text = str::from_utf8(bytes).unwrap();
    let (described, problems) = check(text, PolicyChoice::Config);
    assert!(described.unwrap().contains("from 0 up: thunder-agent") && problems.is_empty());
    assert_eq!(steps(text, PolicyChoice::Config).unwrap(), "1*thunder-agent max-score");
    assert_eq!(steps(text, PolicyChoice::Usher).unwrap(), "1*usher-cost max-score");
}

#[test]
#[ignore = "needs ../shared"]
fn each_document_has_its_stated_outcome() {
    for (file, bytes) in ["upstream/configs", "upstream/guides"].into_iter().flat_map(shared_files)
    {
        let Some(name) = file.strip_suffix(".yaml") else { continue };
        let text = String::from_utf8(bytes).unwrap();
        let problems = check(&text, PolicyChoice::Config).1.join("\n");
        let is_misread =
            ["warning:", "error: unknown", "must be"].iter().any(|word| problems.contains(word));
        assert!(!is_misread, "{name}: {problems}");

        let own = steps(&text, PolicyChoice::Usher);
        let outcome = outcome_of(name);
        match outcome {
            Runs(expected) => {
                assert_eq!(steps(&text, PolicyChoice::Config).as_deref(), Some(expected), "{name}")
            }
            Refused(cause) => {
                let names_it =
                    |line: &str| line.contains("error: usher lacks") && line.contains(cause);
                assert!(problems.lines().any(names_it), "{name}: {problems}");
            }
        }
        let runs_own = own
            .is_some_and(|steps| steps.split(" | ").all(|s| s.ends_with("1*usher-cost max-score")));
        assert_eq!(runs_own, !matches!(outcome, Refused(_)), "{name}");
    }
}
