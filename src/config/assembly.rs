//! Builds the plugins, and puts the policy together.

use std::sync::Arc;

use super::{
    Config,
    declarations::{Class, Declaration, Declarations},
    flow_control::FlowControl,
    handler, max_detector,
    producers::{Produced, Producers},
    profile,
};
use crate::core::{
    index::IndexSpec,
    payload::Parsers,
    plugins::PEER_SOURCE,
    scheduler::{LoadSpec, Plugin, PluginInfo, Policy, Step},
};
use crate::support::yaml::Fields;

/// Builds the config, except for the data layer, which the caller fills in.
pub fn assemble(
    document: &mut Fields,
    mut declared: Declarations,
    FlowControl { detector, queueing, identity_headers }: FlowControl,
    parsers: Parsers,
    previous: Option<&Policy>,
) -> Option<Config> {
    let mut profiles = profile::read(document, &declared);
    let names: Vec<_> = profiles.iter().map(|profile| &*profile.name).collect();
    let handler = handler::read(&mut declared, &names, document.line_of("schedulingProfiles"));
    let detector_parts = max_detector::read(&mut declared, detector);
    let judges = |position| position == detector || detector_parts.contains_key(&position);
    profile::note_unused(&profiles, &handler, judges, &declared);
    profile::add_defaults(&mut profiles, &mut declared);
    profile::apply_fail_open(&mut profiles, detector, judges, &mut declared);

    let mut producers = Producers::read(&mut declared);
    let mut build = |declaration: &mut Declaration| {
        let Class::Scheduling(kind) = declaration.class else { return None };
        let plugin = Arc::new(kind.role.build(&mut declaration.parameters, &mut producers));
        let (name, settings) = (Arc::from(&*declaration.name), declaration.parameters.effective());
        Some(Step { info: PluginInfo { name, kind: kind.names[0], settings }, plugin })
    };
    let mut steps: Vec<_> = declared.all.iter_mut().map(&mut build).collect();
    let reads_reusable_tokens = producers.is_named(PEER_SOURCE);
    let Produced { indexes, loads, predictors, backlog_index, media, tokenizer, events } =
        producers.finish(declared.report);
    let previous = previous.filter(|old| {
        old.predictors.iter().map(|p| &p.info.name).eq(predictors.iter().map(|p| &p.info.name))
    });
    if let Some(previous) = previous.filter(|old| has_same_data(old, &indexes, &loads)) {
        steps.iter_mut().flatten().for_each(|step| keep_if_unchanged(step, previous));
    }
    max_detector::build(&declared, detector, &detector_parts, &mut steps);

    let (mut admitters, mut screeners, mut cache_sources) = (Vec::new(), Vec::new(), Vec::new());
    let (mut encoder_caches, mut transfer_policies) = (Vec::new(), Vec::new());
    let (mut session_gate, mut usage_reporters) = (None, Vec::new());
    for step in steps.iter().flatten() {
        match &*step.plugin {
            Plugin::Admitter(plugin) => admitters.push(step.with(plugin.clone())),
            Plugin::Screener(plugin) => screeners.push(step.with(plugin.clone())),
            Plugin::CacheSource(plugin) => cache_sources.push(step.with(plugin.clone())),
            Plugin::UsageReporter(plugin) => usage_reporters.push(step.with(plugin.clone())),
            Plugin::EncoderCache(plugin) => encoder_caches.push(step.with(plugin.clone())),
            Plugin::TransferPolicy(plugin) => transfer_policies.push(step.with(plugin.clone())),
            Plugin::SessionGate(plugin) => session_gate = Some(plugin.clone()),
            _ => {}
        }
    }
    let policy = Policy {
        parsers,
        media,
        indexes,
        loads,
        predictors,
        backlog_index,
        detector: steps[detector].as_ref()?.as_detector()?,
        queueing: queueing.map(Arc::new),
        identity_headers,
        session_gate,
        admitters,
        screeners,
        cache_sources,
        usage_reporters,
        reads_reusable_tokens,
        encoder_caches,
        transfer_policies,
        profiles: profile::finish(&profiles, &handler, &declared, &steps)?,
        handler: handler.finish(&steps),
        plugins: steps.into_iter().flatten().collect(),
    };
    let policy = Arc::new(policy);
    Some(Config {
        policy,
        tokenizer,
        events,
        scraping: None,
        model_lists: None,
        exporters: Vec::new(),
        endpoints_file: None,
        syncer: None,
    })
}

/// Whether indexes and loads keep their positions, by which a reused plugin refers to them.
fn has_same_data(old: &Policy, indexes: &[IndexSpec], loads: &[LoadSpec]) -> bool {
    old.indexes.iter().map(|index| &index.name).eq(indexes.iter().map(|index| &index.name))
        && old.loads.iter().map(|load| &load.name).eq(loads.iter().map(|load| &load.name))
}

fn keep_if_unchanged(step: &mut Step<Plugin>, previous: &Policy) {
    if let Some(old) = previous.plugins.iter().find(|old| old.info == step.info) {
        step.plugin = Arc::clone(&old.plugin);
    }
}
