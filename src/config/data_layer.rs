//! The `dataLayer` block: how metrics are scraped, and where endpoints are listed.

use std::path::PathBuf;

use super::{
    declarations::{Declaration, Declarations},
    kinds::*,
};
use crate::sources::{
    discovery::file::EndpointsFile,
    scrape::{CustomEngine, Extraction, MetricSpec, Overrides, engine_names},
};
use crate::support::yaml::{Fields, suggestion};

pub const SHARED_BY_FLAG: &str = "replicas share their state if --shared-state is given";

pub fn read(
    document: &mut Fields,
    declared: &mut Declarations,
) -> (Option<Overrides>, Option<EndpointsFile>) {
    let key = if document.has("dataLayer") { "dataLayer" } else { "data" };
    let mut block = document.child(key);
    for key in
        ["peerDiscovery", "crossReplica", "crossReplicaSyncerPluginRef", "crossReplicaSyncInterval"]
    {
        block.no_effect(key, SHARED_BY_FLAG);
    }
    (read_scraping(&mut block, declared), read_discovery(&mut block, declared))
}

fn read_scraping(block: &mut Fields, declared: &mut Declarations) -> Option<Overrides> {
    let (mut source, mut extractor) = (None, None);
    for mut entry in block.children("sources") {
        let is_source = |declaration: &Declaration| {
            [SOURCE, NOTIFICATIONS, MODELS_SOURCE].iter().any(|kind| declaration.is(kind))
        };
        let position = declared.resolve(&mut entry, "pluginRef", "a data source", is_source);
        source = source.or(position.filter(|&position| declared.all[position].is(SOURCE)));
        for mut reference in entry.children("extractors") {
            // Producers are listed as extractors too, to be told of endpoints that leave.
            let position = declared.resolve(&mut reference, "pluginRef", "an extractor", |_| true);
            extractor =
                extractor.or(position.filter(|&position| declared.all[position].is(EXTRACTOR)));
        }
    }
    for declaration in declared.all.iter().filter(|declaration| declaration.is(NOTIFICATIONS)) {
        let message = format!("{NOTIFICATIONS} has no effect: usher always follows its endpoints");
        declared.report.note(declaration.line, message);
    }

    let is_scraped = block.flag_or("injectDefaults", true) || source.is_some();
    if !is_scraped {
        let message = "nothing is scraped, so every endpoint's queue and KV usage are unknown";
        declared.report.note(block.line_of("injectDefaults"), message);
    }
    let is_chosen = |position| is_scraped && source.is_none_or(|chosen| chosen == position);
    let overrides = read_one(declared, SOURCE, is_chosen, read_source);
    let is_chosen = |position| is_scraped && extractor.is_none_or(|chosen| chosen == position);
    let extraction = read_one(declared, EXTRACTOR, is_chosen, read_extractor);
    is_scraped.then(|| Overrides {
        extraction: extraction.unwrap_or_default(),
        ..overrides.unwrap_or_default()
    })
}

fn read_discovery(block: &mut Fields, declared: &mut Declarations) -> Option<EndpointsFile> {
    let mut discovery = block.child("discovery");
    discovery.no_effect("peers", SHARED_BY_FLAG);
    let mut nested = discovery.child("endpoints");
    let reference = if nested.has("pluginRef") { &mut nested } else { &mut discovery };
    let is_discovery = |declaration: &Declaration| declaration.is(FILE_DISCOVERY);
    let chosen = reference
        .has("pluginRef")
        .then(|| declared.resolve(reference, "pluginRef", FILE_DISCOVERY, is_discovery));
    let read_file = |parameters: &mut Fields| EndpointsFile {
        path: parameters.required_text("path").unwrap_or_default().into(),
        is_watched: parameters.flag_or("watchFile", false),
    };
    read_one(declared, FILE_DISCOVERY, |position| chosen == Some(Some(position)), read_file)
}

/// Checks every plugin of one type, and returns the first that `is_chosen`.
fn read_one<T>(
    declared: &mut Declarations,
    kind: &str,
    is_chosen: impl Fn(usize) -> bool,
    read: impl Fn(&mut Fields) -> T,
) -> Option<T> {
    let mut chosen = None;
    for (position, declaration) in declared.all.iter_mut().enumerate().filter(|(_, d)| d.is(kind)) {
        let value = read(&mut declaration.parameters);
        if chosen.is_none() && is_chosen(position) {
            chosen = Some(value);
        } else {
            let message = format!("{} has no effect: dataLayer does not use it", declaration.name);
            declared.report.note(declaration.line, message);
        }
    }
    chosen
}

pub(super) fn read_source(parameters: &mut Fields) -> Overrides {
    let certificate = parameters.text("clientCertPath").map(PathBuf::from);
    let key = parameters.text("clientKeyPath").map(PathBuf::from);
    if certificate.is_some() != key.is_some() {
        parameters.error("clientCertPath", "and clientKeyPath must be given together");
    }
    let parse_path = |text: &str| format!("/{}", text.trim_start_matches('/')).parse().ok();
    Overrides {
        scheme: parameters.choice("scheme", &[("http", "http"), ("https", "https")]),
        path: parameters.parsed("path", "a URL path", parse_path),
        port: parameters.parsed("port", "a port number", |text| text.parse().ok()),
        interval: parameters.duration("interval"),
        skips_verification: parameters.flag("insecureSkipVerify"),
        ca_file: parameters.text("caCertPath").map(PathBuf::from),
        identity: certificate.zip(key),
        extraction: Extraction::default(),
    }
}

fn read_extractor(parameters: &mut Fields) -> Extraction {
    let extraction = Extraction {
        label: parameters.text("engineLabelKey"),
        default_engine: parameters.text("defaultEngine"),
        engines: parameters.sections("engineConfigs", read_engine),
    };
    let known = || engine_names().chain(extraction.engines.iter().map(|(name, _)| &**name));
    if let Some(name) = &extraction.default_engine
        && known().all(|known| known != name)
    {
        let hint = suggestion(name, known());
        let problem = format!("{name:?} is neither built in nor in engineConfigs{hint}");
        parameters.error("defaultEngine", problem);
    }
    extraction
}

fn read_engine(fields: &mut Fields) -> Option<(String, CustomEngine)> {
    fields.no_effect("customMetrics", "no plugin of usher's reads endpoint attributes");
    let mut spec =
        |key| fields.parsed(key, "a metric, as name or name{label=value}", MetricSpec::parse)?;
    let engine = CustomEngine {
        waiting: spec("queuedRequestsSpec"),
        running: spec("runningRequestsSpec"),
        kv_usage: spec("kvUsageSpec"),
        lora: spec("loraSpec"),
        cache_info: spec("cacheInfoSpec"),
        block_size: spec("cacheBlockSizeSpec"),
        block_count: spec("cacheNumBlocksSpec"),
        block_size_label: fields.text("cacheBlockSizeLabelName"),
        block_count_label: fields.text("cacheNumBlocksLabelName"),
    };
    Some((fields.required_text("name")?, engine))
}
