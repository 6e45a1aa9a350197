//! Pickers whose flags, configs and traffic together give every metric family a series.

use std::{
    mem,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use crate::admin::View;
use crate::app::flags::ServeFlags;
use crate::cmd::Cli;
use crate::config::{Config, PolicyChoice};
use crate::core::{
    flow_control::Fairness,
    payload::MediaItem,
    pool::{Model, ModelList, Rank, Reading},
    scheduler::{
        Outcome,
        test_support::{Fixture, prompt, waiting},
    },
};
use crate::router::{Router, tokenizer::Tokenizer};
use crate::support::yaml::Report;
use crate::telemetry::{
    Agreement, Comparison, Decisions, ErrorCode, HoldEnd, Labels, Metrics, QueueOutcome, Recorder,
    Unindexed, open_decision_log,
};
use crate::testing::{PREAMBLE, found};

const MOMENT: Duration = Duration::from_millis(100);

pub struct Setup {
    /// The page's section. It has the families that no earlier set-up has.
    pub heading: &'static str,
    pub condition: &'static str,
    flags: &'static str,
    config: &'static str,
}

pub const SETUPS: &[Setup] = &[
    Setup {
        heading: "By default",
        condition: "These need no flag and no plugin.",
        flags: "",
        config: "",
    },
    Setup {
        heading: "With flow control",
        condition: "These need the `flowControl` feature gate. The `program_aware` families also \
            need `program-aware-fairness`, and a `capacity_utilization` needs its limit.",
        flags: "",
        config: "featureGates: [flowControl]
plugins:
- type: program-aware-fairness
- type: utilization-detector
- {type: max-saturation-detector, parameters: {detectors: [utilization-detector]}}
flowControl:
  maxRequests: 9
  maxBytes: 9
  saturationDetector: {pluginRef: max-saturation-detector}
  priorityBands: [{priority: 0, fairnessPolicyRef: program-aware-fairness}]",
    },
    Setup {
        heading: "With shared state",
        condition: "These need `--shared-state` or `redis-syncer`.",
        flags: "--shared-state=redis://localhost",
        config: "",
    },
    Setup {
        heading: "With KV events",
        condition: "These need `precise-prefix-cache-producer`. Those of the tokenizer need \
            `token-producer` with its `vllm` parameter.",
        flags: "",
        config: "plugins:
- {type: token-producer, parameters: {modelName: m}}
- type: precise-prefix-cache-producer",
    },
    Setup {
        heading: "With the latency predictor",
        condition: "These need `predicted-latency-producer`, or a plugin that reads it.",
        flags: "",
        config: "plugins: [{type: predicted-latency-producer, parameters: {streamingMode: true}}]",
    },
    Setup {
        heading: "With disaggregation",
        condition: "`disagg-profile-handler` counts in the first of these.",
        flags: "",
        config: "plugins:
- {type: disagg-profile-handler, parameters: {deciders: {prefill: always-disagg-pd-decider}}}
- type: always-disagg-pd-decider
schedulingProfiles: [{name: prefill}, {name: decode}]",
    },
    Setup {
        heading: "With disaggregation",
        condition: "The older `pd-profile-handler` counts in the second.",
        flags: "",
        config: "plugins: [{type: pd-profile-handler}, {type: prefix-based-pd-decider}]
schedulingProfiles: [{name: prefill}, {name: decode}]",
    },
    Setup {
        heading: "With other plugins",
        condition: "These belong to `disaggregatedset-rollout-screener`, \
            `mm-embeddings-cache-producer`, `prefix-cache-affinity-filter` and `thunder-agent`.",
        flags: "",
        config: "plugins:
- type: disaggregatedset-rollout-screener
  parameters:
    scope: {labelSelector: app=a}
    revisionGating: {mode: sum, requiredRoles: [a], revisionLabelKey: app, roleLabelKey: app}
    headerSelectors: [{name: a, headerName: a, labelKey: app, mode: strict}]
- type: mm-embeddings-cache-scorer
- type: prefix-cache-affinity-filter
- type: agent-identity
- type: thunder-agent",
    },
    Setup {
        heading: "With other flags",
        condition: "These need `--enable-grpc-stream-metrics`, `--decision-log` or \
            `--record-trace`.",
        flags: "--enable-grpc-stream-metrics --decision-log=/dev/null --record-trace=/dev/null",
        config: "",
    },
    Setup {
        heading: "In a shadow",
        condition: "These need `--shadow`. A shadow has only `usher_` families, so that no query \
            adds its counts to those of the active picker.",
        flags: "--shadow",
        config: "",
    },
];

impl Setup {
    /// A picker that has served some requests, its view of the metrics, and the time.
    pub fn run(&self) -> (Router, View, Instant) {
        let words = ["usher"].into_iter().chain(self.flags.split_whitespace());
        let flags = Cli::read(words.map(Into::into).collect()).unwrap().0.serve;
        let (text, report) = (format!("{PREAMBLE}{}", self.config), Report::default());
        let config = Config::load(&text, PolicyChoice::Config, None, &report);
        let config = report.conclude(self.heading, config).unwrap();

        let mut fixture = Fixture { policy: config.policy, ..Fixture::new("[]", 0) };
        let metrics = metrics_for(&flags);
        add_endpoints(&fixture);
        serve_requests(&mut fixture, &metrics);
        let Fixture { pool, policy, scheduler, now, .. } = fixture;
        let router = Router::new(pool, policy, metrics, Default::default());
        router.replace_scheduler(scheduler);
        count_request(&router, now);
        count_exact_index(&router.metrics, config.events.is_some());
        if let Some(spec) = config.tokenizer {
            let tokenizer = Tokenizer::new(spec, Arc::clone(&router.pool)).unwrap();
            tokenizer.metrics.record(None, MOMENT);
            router.tokenizer.store(Some(tokenizer.into()));
        }
        (router, flags.metrics_view(), now)
    }
}

fn metrics_for(flags: &ServeFlags) -> Metrics {
    let mut metrics = flags.telemetry.metrics();
    let log = flags.log.decision_log.as_deref().map(|path| open_decision_log(path).unwrap());
    let record = |path: &Path| Recorder::open(path, 1).unwrap();
    let recorder = flags.log.record_trace.as_deref().map(record);
    metrics.decisions = Arc::new(Decisions::new(log, None, recorder));
    metrics.sharing.is_on.store(flags.sharing.url().is_some(), Relaxed);
    metrics.streams.iter().for_each(|streams| streams.duration.observe_time(MOMENT));
    metrics
}

/// One endpoint that reports all that an engine can, and one that is set aside.
fn add_endpoints(fixture: &Fixture) {
    fixture.pool.replace([0, 1].map(found).map(|mut member| {
        member.labels.insert("app".into(), "a".into());
        member
    }));
    let idle = Reading { running: Some(0), kv_usage: Some(0.0), ..waiting(0) };
    let ranks = (0..2).map(|id| Rank { id, global_id: id, reading: idle.clone() }).collect();
    fixture.report(0, Reading { ranks, nixl_failures: [Some(0); 3], ..idle });
    fixture.report(1, Reading { halted: Some("is asleep"), ..waiting(0) });
    fixture.pool.members()[0].publish_models(ModelList::new(vec![Model::base("m")], true));
}

/// Serves the same prompt twice, and misses its objectives.
fn serve_requests(fixture: &mut Fixture, metrics: &Metrics) {
    fixture.streams = true;
    fixture.headers = vec![("x-llm-d-slo-ttft-ms", "1"), ("x-llm-d-slo-tpot-ms", "1")];
    fixture.media_items = vec![MediaItem::named(b"image", b"id", 1)];
    let labels = Labels::new("m", "m", None, 0);
    for _ in 0..2 {
        let mut assignment = fixture.send(prompt(1, 15, 0));
        metrics.scheduling.record(&labels.target_model, Some(&assignment), MOMENT);
        metrics.scheduling.record_step("Picker", &fixture.policy.profiles[0].picker.info, MOMENT);
        fixture.now += MOMENT;
        fixture.scheduler.first_token(&mut assignment, fixture.now);
        fixture.now += MOMENT;
        assignment.note_whole_reply(2, fixture.now);
        for predictor in &fixture.policy.predictors {
            metrics.predictions.record(predictor, &labels, assignment.timing().unwrap());
        }
        let usage =
            Outcome::Ran { input_tokens: Some(1024), output_tokens: 2, cached_tokens: None };
        fixture.finish(assignment, usage);
    }
}

/// Records what the router and the gateway's stream would, of a request that was held and failed.
fn count_request(router: &Router, now: Instant) {
    let Router { metrics, flow_control, .. } = router;
    let series = metrics.requests.series(Labels::new("m", "m", None, 0));
    series.requests.fetch_add(1, Relaxed);
    series.count_error(ErrorCode::ModelServerError);
    series.rewrites.lock().insert("rule".into(), 1);
    series.shadow.count(Comparison { agreement: Agreement::Same, prompt_tokens: 1, gain: 0 });
    metrics.holds.count(HoldEnd::Room, Some(MOMENT));
    for histogram in [
        &series.request_bytes,
        &series.response_bytes,
        &series.duration,
        &series.input_tokens,
        &series.output_tokens,
        &series.cached_tokens,
        &series.normalized_per_token,
        &series.first_token[1],
        &series.per_token,
        &series.between_tokens,
        &metrics.requests.request_processing,
        &metrics.requests.response_processing,
        &metrics.dispatch_cycle,
    ] {
        histogram.observe(1.0);
    }
    let Some(rules) = &router.policy().queueing else { return };
    series.queue.count_enqueue(QueueOutcome::NotYetFinalized, MOMENT);
    series.queue.count_outcome(QueueOutcome::Dispatched, MOMENT);
    if let Fairness::ProgramAware(rule) = rules.band(0).fairness {
        flow_control.programs.lock().note_dispatch(&"tenant".into(), rule, 1, MOMENT, now);
    }
}

fn count_exact_index(Metrics { kv_events, scheduling, .. }: &Metrics, is_on: bool) {
    if !is_on {
        return;
    }
    kv_events.count_lookup(1, 1, MOMENT);
    kv_events.skip(Unindexed::PartialGroup, None, true);
    let publisher = kv_events.add_publisher("pod".into());
    publisher.count_error("connect");
    // Its series would end with it.
    mem::forget(publisher);
    for predictions in scheduling.predictions.lock().values() {
        predictions.media.observe(1.0);
        predictions.picked_media.observe(1.0);
    }
}
