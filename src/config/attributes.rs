//! The plugins that give endpoints their attributes.

use std::collections::BTreeMap;

use super::{declarations::Declarations, kinds::*};
use crate::core::plugins::{Attributes, TopologyLabels};
use crate::sources::scrape::{CustomMetric, Exporter, Extraction, MetricSpec, Overrides};
use crate::support::yaml::Fields;

/// Each costs a pass over every scraped page.
const MAX_CUSTOM_METRICS: usize = 64;

/// The parameter for each level's label, with its default.
const TOPOLOGY_LABELS: [(&str, &str); 4] = [
    ("hostname", "kubernetes.io/hostname"),
    ("rack", "topology.kubernetes.io/rack"),
    ("zone", "topology.kubernetes.io/zone"),
    ("region", "topology.kubernetes.io/region"),
];

/// What the declared plugins and the scrapes offer to filters and scorers.
pub fn read(
    declared: &mut Declarations,
    scraping: Option<&Overrides>,
    exporters: &[Exporter],
) -> Attributes {
    let pages = scraping.into_iter().chain(exporters.iter().map(|exporter| &exporter.overrides));
    let mut extractions = pages.map(|page| &page.extraction);
    let custom = extractions.clone().flat_map(Extraction::custom_metrics);
    let mut attributes = Attributes {
        has_engine_metrics: scraping.is_some(),
        custom: custom.map(|metric| metric.key.clone()).collect(),
        has_gpu_utilization: extractions.any(|extraction| extraction.reads_gpu),
        ..Attributes::default()
    };
    for plugin in &mut declared.all {
        if plugin.is(LABEL_PRODUCER) {
            let labels = read_labels(&mut plugin.parameters);
            if attributes.labels.replace((plugin.name.clone(), labels)).is_some() {
                let problem = format!("there can be only one {LABEL_PRODUCER}; join their labels");
                declared.report.error(plugin.line, problem);
            }
        } else if plugin.is(TOPOLOGY_EXTRACTOR) {
            let labels = TOPOLOGY_LABELS.map(|(key, usual)| plugin.parameters.text_or(key, usual));
            attributes.topologies.insert(plugin.name.clone(), TopologyLabels(labels));
        } else if plugin.is(OBJECT_NOTIFICATIONS) {
            let reason = read_watched_kind(&mut plugin.parameters);
            declared.report.note(plugin.line, format!("{} has no effect: {reason}", plugin.name));
        }
    }
    attributes
}

fn read_labels(parameters: &mut Fields) -> BTreeMap<String, String> {
    parameters.require("labels");
    let mut labels = BTreeMap::new();
    for mut entry in parameters.children("labels") {
        let (key, label) = (entry.required_text("attributeKey"), entry.required_text("label"));
        if key.zip(label).is_some_and(|(key, label)| labels.insert(key, label).is_some()) {
            entry.error("attributeKey", "is that of an earlier label");
        }
    }
    labels
}

/// Checks the kind of object that a source is to watch, and says why usher need not.
fn read_watched_kind(parameters: &mut Fields) -> &'static str {
    parameters.required_text("version");
    match (parameters.text("group"), parameters.required_text("kind").as_deref()) {
        (None, Some("Pod")) => "usher always follows its pods, with their labels and nodes",
        _ => "no plugin reads objects other than pods",
    }
}

/// An entry with a mistake is left out with a warning, since older releases loaded any.
pub fn read_custom_metrics(engine: &mut Fields) -> Vec<CustomMetric> {
    let read = |entry: &mut Fields| {
        let key = entry.required_text("attributeKey");
        entry.require("metricSpec");
        let spec = entry.parsed("metricSpec", MetricSpec::SYNTAX, MetricSpec::parse);
        let is_optional = entry.flag_or("optional", false);
        Some(CustomMetric { key: key?.into(), spec: spec??, is_optional })
    };
    engine.report.only_warning(|| {
        let mut metrics = engine.sections("customMetrics", read);
        if metrics.len() > MAX_CUSTOM_METRICS {
            engine.error(
                "customMetrics",
                format_args!("past the first {MAX_CUSTOM_METRICS} are not read"),
            );
            metrics.truncate(MAX_CUSTOM_METRICS);
        }
        metrics
    })
}
