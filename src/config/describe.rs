//! A human-readable description of the active config.

use std::{fmt, time::Duration};

use bytesize::ByteSize;

use super::{Config, kinds};
use crate::core::{
    flow_control::{BandRules, Ceilings, Fairness, Limits, Ordering, Rules, ServiceRule, Strategy},
    index::{BurstSpec, Extent, IndexSpec},
    plugins::THUNDER_AGENT,
    scheduler::{Handler, LoadSpec, OutputEstimate, PluginInfo, PredictorSpec, Step},
};
use crate::router::tokenizer::TokenizerSpec;
use crate::sources::kv_events::Settings;

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let policy = &self.policy;
        let mut row = |name: &str, text: String| writeln!(f, "{name:<11}{text}");

        let parsers = [
            (policy.parsers.openai, kinds::OPENAI),
            (policy.parsers.anthropic, kinds::ANTHROPIC),
            (policy.parsers.vllm_http, kinds::VLLM_HTTP),
            (policy.parsers.sglang_http, kinds::SGLANG_HTTP),
            (policy.parsers.passthrough, kinds::PASSTHROUGH),
        ];
        let parsers: Vec<_> =
            parsers.into_iter().filter_map(|(is_on, name)| is_on.then_some(name)).collect();
        row("parsers", parsers.join(", "))?;
        policy.admitters.iter().try_for_each(|admitter| row("admitter", step(admitter)))?;
        policy.screeners.iter().try_for_each(|screener| row("screener", step(screener)))?;
        policy.encoder_caches.iter().try_for_each(|cache| row("encoder", step(cache)))?;
        policy.cache_sources.iter().try_for_each(|source| row("peers", step(source)))?;
        policy.transfer_policies.iter().try_for_each(|limits| row("transfers", step(limits)))?;
        if policy.handler.kind != kinds::SINGLE {
            row("handler", self::handler(&policy.handler))?;
        }
        for (position, profile) in policy.profiles.iter().enumerate() {
            if policy.profiles.len() > 1 {
                let stage = profile.stage.name();
                row("profile", format!("{:?}, for the {stage} stage", profile.name))?;
            }
            for stage in policy.handler.helper_stages.iter().filter(|s| s.profile == position) {
                stage.decider.iter().try_for_each(|decider| row("decider", step(decider)))?;
            }
            profile.filters.iter().try_for_each(|filter| row("filter", step(filter)))?;
            for (scorer, weight) in &profile.scorers {
                row("scorer", format!("{weight} x {}", step(scorer)))?;
            }
            row("picker", step(&profile.picker))?;
        }
        row("saturation", step(&policy.detector))?;
        policy
            .detector
            .plugin
            .parts()
            .iter()
            .try_for_each(|part| row("detector", step(&part.detector)))?;
        if let Some(rules) = &policy.queueing {
            row("queue", queue(rules))?;
            for (priority, rules) in rules.bands.iter().rev() {
                row("band", format!("priority {priority}: {}", band(rules)))?;
            }
            row("band", format!("others from 0 up: {}", band(&rules.usual_band)))?;
            row("band", format!("others below 0: {}", band(&rules.negative_band)))?;
        }
        policy.usage_reporters.iter().try_for_each(|reporter| row("reporter", step(reporter)))?;
        self.syncer.iter().try_for_each(|syncer| row("sharing", syncer.to_string()))?;
        if !policy.identity_headers.is_empty() {
            row("tenant", format!("the fairness id, or else {:?}", policy.identity_headers))?;
        }
        policy.indexes.iter().try_for_each(|spec| row("index", index(spec)))?;
        self.events.iter().try_for_each(|settings| row("events", events(settings)))?;
        for TokenizerSpec { renderers, model, timeout, .. } in self.tokenizer.iter() {
            row("tokenizer", format!("{renderers}, for {model:?}, within {timeout:?}"))?;
        }
        policy.loads.iter().try_for_each(|spec| row("load", load(spec)))?;
        for PredictorSpec { info, .. } in &policy.predictors {
            row("latency", format!("{} ({})", info.name.escape_debug(), info.settings))?;
        }
        let (image, video) = policy.media.usual_tokens();
        row("media", format!("{image} tokens for an image of unknown size, {video} for a video"))?;
        row("scraping", self.scraping.as_ref().map_or("off".into(), ToString::to_string))?;
        self.exporters.iter().try_for_each(|exporter| row("attributes", exporter.to_string()))?;
        self.endpoints_file.iter().try_for_each(|file| {
            let watched = if file.is_watched { ", watched" } else { "" };
            row("endpoints", format!("{:?}{watched}", file.path))
        })
    }
}

fn step<P: ?Sized>(step: &Step<P>) -> String {
    let PluginInfo { name, kind, settings } = &step.info;
    let name = if &**name == *kind { String::new() } else { format!(" {name:?}") };
    let settings = if settings.is_empty() { String::new() } else { format!(" ({settings})") };
    format!("{kind}{name}{settings}")
}

fn handler(Handler { kind, headers, primary_port, .. }: &Handler) -> String {
    let header = (!headers.is_empty()).then(|| format!(", by the header {}", headers.join(" or ")));
    let port = primary_port.map(|port| format!(", through each pod's port {port}"));
    format!("{kind}{}{}", header.unwrap_or_default(), port.unwrap_or_default())
}

fn queue(rules: &Rules) -> String {
    let empty = rules.no_endpoint_ttl.map(|ttl| format!("; with no endpoints, {}", expiry(ttl)));
    let ceiling = match &rules.ceilings {
        Ceilings::Static(ceiling) => ceiling.to_string(),
        Ceilings::Holdback(holdback) => holdback.to_string(),
        Ceilings::Reflective => "1, and lower priorities are slowed before".into(),
    };
    let limits = limits(rules.limits);
    format!("from a saturation of {ceiling}; {limits} in all{}", empty.unwrap_or_default())
}

fn band(rules: &BandRules) -> String {
    let fairness = match rules.fairness {
        Fairness::Global => kinds::GLOBAL,
        Fairness::RoundRobin => kinds::ROUND_ROBIN,
        Fairness::ProgramAware(ServiceRule { strategy: Strategy::MostTurns { .. }, .. }) => {
            &format!("{} by turns", kinds::PROGRAM_AWARE)
        }
        Fairness::ProgramAware(_) => kinds::PROGRAM_AWARE,
        Fairness::Sessions => THUNDER_AGENT,
    };
    let ordering = match rules.ordering {
        Ordering::Arrival => kinds::FCFS,
        Ordering::Expiry => kinds::EDF,
        Ordering::SloDeadline => kinds::SLO_DEADLINE,
    };
    let (all, each) = (limits(rules.limits), limits(rules.flow_limits));
    format!("{fairness}, {ordering}; {all}, {each} for a tenant; {}", expiry(rules.ttl))
}

fn limits(Limits { requests, bytes }: Limits) -> String {
    match (requests, bytes.map(ByteSize)) {
        (Some(requests), Some(bytes)) => format!("{requests} requests or {bytes}"),
        (Some(requests), None) => format!("{requests} requests"),
        (None, Some(bytes)) => bytes.to_string(),
        (None, None) => "no limit".into(),
    }
}

fn expiry(ttl: Duration) -> String {
    if ttl.is_zero() { "no expiry".into() } else { format!("expiry after {ttl:?}") }
}

fn extent(extent: Extent) -> String {
    match extent {
        Extent::Tokens(tokens) => format!("{tokens} tokens"),
        Extent::Blocks(blocks) => format!("{blocks} blocks"),
    }
}

fn index(spec: &IndexSpec) -> String {
    if let Some(BurstSpec { window, max_requests, .. }) = &spec.burst {
        let name = spec.name.escape_debug();
        return format!(
            "{name}: up to {max_requests} requests wait {window:?} to be placed together"
        );
    }
    let or_engine = |follows| if follows { " or the engine's" } else { "" };
    format!(
        "{}: {}blocks of {} tokens{}; {}{} per endpoint; matches {}",
        spec.name.escape_debug(),
        if spec.exact.is_some() { "exact, or else by " } else { "" },
        spec.block_tokens,
        or_engine(spec.follows_engine_blocks),
        extent(spec.capacity),
        or_engine(spec.follows_engine_capacity),
        spec.reach.map_or("whole prompts".into(), extent),
    )
}

fn events(settings: &Settings) -> String {
    let Settings { index, topic_prefix, pod_port, replay_port, snapshot_port, listener } = settings;
    let tiers = index.tiers.iter().map(|(name, worth)| format!("{}={worth}", name.escape_debug()));
    let parts = [
        Some(format!("topics that start with {topic_prefix:?}")),
        pod_port.map(|port| format!("from each pod's port {port}")),
        listener.map(|(_, port)| format!("from publishers that call port {port}")),
        replay_port.map(|port| format!("replay from port {port}")),
        snapshot_port.map(|port| format!("snapshots from port {port}")),
        Some(format!("blocks of {} tokens", index.block_tokens)),
        Some(format!("tiers {}", Vec::from_iter(tiers).join(", "))),
        index.speculation.map(|time| format!("picks count for {time:?}")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join("; ")
}

fn load(spec: &LoadSpec) -> String {
    let counted = match spec.output {
        Some(OutputEstimate { ratio: Some(ratio), .. }) => {
            format!("prompt tokens plus {ratio} times as many for output, to the end")
        }
        Some(_) => "prompt tokens plus the output's bucket, to the end".into(),
        None => "prompt tokens, until the first token".into(),
    };
    let uncached = if spec.index.is_some() { "uncached " } else { "" };
    format!("{}: {uncached}{counted}", spec.name.escape_debug())
}
