//! The `dataLayer` block: how metrics are scraped, and where endpoints are listed.

use std::{path::PathBuf, time::Duration};

use super::{
    attributes,
    declarations::{Declaration, Declarations},
    exporters,
    kinds::*,
    redis_syncer::{self, RedisSyncer},
};
use crate::sources::{
    discovery::file::EndpointsFile,
    scrape::{CustomEngine, Exporter, Extraction, MetricSpec, Overrides, engine_names},
};
use crate::support::{
    text,
    yaml::{Fields, suggestion},
};

const SOURCES: &[&str] = &[SOURCE, DCGM_SOURCE, MODELS_SOURCE, NOTIFICATIONS, OBJECT_NOTIFICATIONS];

pub const SHARED_BY_FLAG: &str =
    "replicas share all of their load with redis-syncer or --shared-state, and none without";

pub fn read(
    document: &mut Fields,
    declared: &mut Declarations,
) -> (Option<Overrides>, Vec<Exporter>, Option<EndpointsFile>, Option<RedisSyncer>) {
    let key = if document.has("dataLayer") { "dataLayer" } else { "data" };
    let mut block = document.child(key);
    block.no_effect("peerDiscovery", SHARED_BY_FLAG);
    let syncer = redis_syncer::read(&mut block, declared);
    let (scraping, exporters) = read_scraping(&mut block, declared);
    (scraping, exporters, read_discovery(&mut block, declared), syncer)
}

/// One entry of `sources`, as positions among the declarations.
pub struct Binding {
    pub source: Option<usize>,
    pub extractor: Option<usize>,
    pub gpu_extractor: Option<usize>,
}

fn read_binding(mut entry: Fields, declared: &Declarations) -> Binding {
    let is_source = |declaration: &Declaration| SOURCES.iter().any(|kind| declaration.is(kind));
    let source = declared.resolve(&mut entry, "pluginRef", "a data source", is_source);
    // Producers are listed as extractors too, to be told of endpoints that leave.
    let resolve = |mut item| declared.resolve(&mut item, "pluginRef", "an extractor", |_| true);
    let extractors: Vec<_> = entry.children("extractors").into_iter().filter_map(resolve).collect();
    let first = |kind| extractors.iter().copied().find(|&at| declared.all[at].is(kind));
    Binding { source, extractor: first(EXTRACTOR), gpu_extractor: first(DCGM_EXTRACTOR) }
}

/// The scrape that gives the endpoints' load, and those that give only attributes.
fn read_scraping(
    block: &mut Fields,
    declared: &mut Declarations,
) -> (Option<Overrides>, Vec<Exporter>) {
    let entries = block.children("sources").into_iter();
    let bindings: Vec<_> = entries.map(|entry| read_binding(entry, declared)).collect();
    let is_of =
        |binding: &Binding, kind| binding.source.is_some_and(|at| declared.all[at].is(kind));
    let is_only_for_gpus = |b: &Binding| b.gpu_extractor.is_some() && b.extractor.is_none();
    let main = bindings.iter().find(|b| is_of(b, SOURCE) && !is_only_for_gpus(b));
    let extractor = bindings.iter().filter(|b| !is_of(b, DCGM_SOURCE)).find_map(|b| b.extractor);
    let source = main.and_then(|main| main.source);
    let gpu_extractor = main.and_then(|main| main.gpu_extractor);
    let (mut exporters, mut used) = (Vec::new(), Vec::from_iter(gpu_extractor));
    for binding in bindings.iter().filter(|binding| binding.source != source) {
        if let Some(exporter) = exporters::read(binding, declared) {
            exporters.push(exporter);
            used.extend(
                [binding.source, binding.extractor, binding.gpu_extractor].iter().flatten(),
            );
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
    let is_chosen = |chosen: Option<usize>, position| {
        is_scraped && chosen.map_or(!used.contains(&position), |chosen| chosen == position)
    };
    let overrides = read_one(declared, SOURCE, &used, |at| is_chosen(source, at), read_source);
    let extraction =
        read_one(declared, EXTRACTOR, &used, |at| is_chosen(extractor, at), read_extractor);
    read_one(declared, DCGM_SOURCE, &used, |_| false, exporters::read_dcgm_source);
    read_one(declared, DCGM_EXTRACTOR, &used, |_| false, |_| ());
    let extraction =
        Extraction { reads_gpu: gpu_extractor.is_some(), ..extraction.unwrap_or_default() };
    (is_scraped.then(|| Overrides { extraction, ..overrides.unwrap_or_default() }), exporters)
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
    read_one(declared, FILE_DISCOVERY, &[], |position| chosen == Some(Some(position)), read_file)
}

/// Checks every plugin of one type, and returns the first that `is_chosen`. The others have no
/// effect, unless they are `used` elsewhere.
pub fn read_one<T>(
    declared: &mut Declarations,
    kind: &str,
    used: &[usize],
    is_chosen: impl Fn(usize) -> bool,
    read: impl Fn(&mut Fields) -> T,
) -> Option<T> {
    let mut chosen = None;
    for (position, declaration) in declared.all.iter_mut().enumerate().filter(|(_, d)| d.is(kind)) {
        let value = read(&mut declaration.parameters);
        if chosen.is_none() && is_chosen(position) {
            chosen = Some(value);
        } else if !used.contains(&position) {
            let message = format!("{} has no effect: dataLayer does not use it", declaration.name);
            declared.report.note(declaration.line, message);
        }
    }
    chosen
}

pub(super) fn read_source(parameters: &mut Fields) -> Overrides {
    parameters.no_effect("families", "usher always reads just the metrics that it uses");
    Overrides {
        ca_file: parameters.text("caCertPath").map(PathBuf::from),
        identity: read_identity(parameters),
        ..read_location(parameters)
    }
}

/// The paths of a client's certificate and key.
pub(super) fn read_identity(parameters: &mut Fields) -> Option<(PathBuf, PathBuf)> {
    let certificate = parameters.text("clientCertPath").map(PathBuf::from);
    let key = parameters.text("clientKeyPath").map(PathBuf::from);
    if certificate.is_some() != key.is_some() {
        parameters.error("clientCertPath", "and clientKeyPath must be given together");
    }
    certificate.zip(key)
}

/// Where a page is, and how often to fetch it.
pub(super) fn read_location(parameters: &mut Fields) -> Overrides {
    let parse_path = |text: &str| format!("/{}", text.trim_start_matches('/')).parse().ok();
    let parse_interval = |text: &str| match text {
        "" => Some(Duration::ZERO),
        _ => text::parse_duration(text),
    };
    let interval = parameters.parsed("interval", "a duration, such as 200ms", parse_interval);
    Overrides {
        scheme: parameters.choice("scheme", &[("http", "http"), ("https", "https")]),
        path: parameters.parsed("path", "a URL path", parse_path),
        port: parameters.parsed("port", "a port number", |text| text.parse().ok()),
        interval: interval.filter(|interval| !interval.is_zero()),
        skips_verification: parameters.flag("insecureSkipVerify"),
        ..Overrides::default()
    }
}

pub(super) fn read_extractor(parameters: &mut Fields) -> Extraction {
    let extraction = Extraction {
        label: parameters.text("engineLabelKey"),
        default_engine: parameters.text("defaultEngine"),
        engines: parameters.sections("engineConfigs", read_engine),
        reads_gpu: false,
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
    let mut spec = |key| fields.parsed(key, MetricSpec::SYNTAX, MetricSpec::parse)?;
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
        custom_metrics: attributes::read_custom_metrics(fields),
    };
    Some((fields.required_text("name")?, engine))
}
