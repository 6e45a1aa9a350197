//! Endpoint attributes: what a config's extractors offer, and how a plugin names one.

use std::collections::BTreeMap;

use super::{prelude::*, topology::TopologyLabels};
use crate::core::pool::{Measure, NIXL_FAILURES};
use crate::support::yaml::{Severity, suggestion};

/// Numbers are published under their extractor's type, whatever its name.
pub const METRICS_EXTRACTOR: &str = "core-metrics-extractor";
pub const DCGM_EXTRACTOR: &str = "dcgm-extractor";
const GPU_UTILIZATION: &str = "GPUUtilization";

#[derive(Clone, Debug, Default)]
pub struct Attributes {
    /// Whether the model servers' own metrics are read.
    pub has_engine_metrics: bool,
    pub has_gpu_utilization: bool,
    /// The keys of the custom metrics.
    pub custom: Vec<Arc<str>>,
    /// The name of the `label-producer`, and the label behind each of its keys.
    pub labels: Option<(String, BTreeMap<String, String>)>,
    /// Each `topology-extractor`, by its name.
    pub topologies: BTreeMap<String, TopologyLabels>,
}

/// An attribute that is a number.
#[derive(Clone, Debug)]
pub enum Number {
    Measured(Measure),
    /// A position in [`NIXL_FAILURES`].
    NixlFailures(usize),
    /// Nothing produces it.
    Missing,
}

impl Number {
    pub fn of(&self, candidate: &Candidate, ctx: PluginContext) -> Option<f64> {
        match self {
            Self::Measured(measure) => {
                // Nothing says when a custom metric moves, so it is kept fresh while requests come.
                if let Measure::Custom(_) = measure {
                    candidate.endpoint().gauges_wanted.notify_one();
                }
                candidate.endpoint().measures.get(measure, ctx.now)
            }
            Self::NixlFailures(kind) => Some(candidate.reading?.nixl_failures[*kind]? as f64),
            Self::Missing => None,
        }
    }
}

impl Attributes {
    /// The number that the parameters `key` and `producer` name.
    pub fn number(&self, parameters: &mut Fields, key: &'static str) -> Number {
        let (name, producer) = (parameters.required_text(key), producer_of(parameters));
        let Some(name) = name else { return Number::Missing };
        if let Some((attribute, producer)) = name.rsplit_once('/').filter(|_| producer.is_none()) {
            let problem = format_args!(
                "has a slash, so it needs a producer; for {attribute:?} of {producer:?}, give the \
                 two apart"
            );
            parameters.error(key, problem);
            return Number::Missing;
        }
        let producer = producer.as_deref().unwrap_or(METRICS_EXTRACTOR);
        let found = self.numbers().find(|&(by, known, _)| (by, known) == (producer, &name));
        parameters.derive("produced", found.is_some());
        found.map(|(.., number)| number).unwrap_or_else(|| {
            warn_of_missing(parameters, key, (producer, &name), self.numbers().map(|n| (n.0, n.1)));
            Number::Missing
        })
    }

    /// The label behind the text that the parameters `key` and `producer` name.
    pub fn label(&self, parameters: &mut Fields, key: &'static str) -> Option<String> {
        let (name, producer) = (parameters.required_text(key), producer_of(parameters));
        if producer.is_none() {
            parameters.error("producer", "is required; it is the name of the label-producer");
        }
        let (name, producer) = (name?, producer?);
        let own = self.labels.as_ref().filter(|(by, _)| *by == producer);
        let label = own.and_then(|(_, labels)| labels.get(&name));
        match label {
            Some(label) => parameters.derive("label", label.escape_debug()),
            None => {
                let keys =
                    self.labels.iter().flat_map(|(by, all)| all.keys().map(move |k| (by, k)));
                warn_of_missing(
                    parameters,
                    key,
                    (&producer, &name),
                    keys.map(|(a, b)| (&**a, &**b)),
                );
            }
        }
        label.cloned()
    }

    /// Each number, after its producer and its key.
    fn numbers(&self) -> impl Iterator<Item = (&str, &str, Number)> {
        let custom = self.custom.iter().map(|key| {
            (METRICS_EXTRACTOR, &**key, Number::Measured(Measure::Custom(Arc::clone(key))))
        });
        let nixl = NIXL_FAILURES.iter().enumerate().filter(|_| self.has_engine_metrics);
        let nixl = nixl.map(|(at, kind)| (METRICS_EXTRACTOR, kind.key, Number::NixlFailures(at)));
        let gpu = (DCGM_EXTRACTOR, GPU_UTILIZATION, Number::Measured(Measure::GpuUtilization));
        custom.chain(nixl).chain(self.has_gpu_utilization.then_some(gpu))
    }
}

/// Unlike other text, an empty producer differs from one that is left out.
fn producer_of(parameters: &mut Fields) -> Option<String> {
    parameters.parsed("producer", "text", |text| Some(text.to_owned()))
}

/// Router loads such a config too, and finds the attribute missing on every endpoint.
fn warn_of_missing<'a>(
    parameters: &Fields,
    key: &str,
    (producer, name): (&str, &str),
    offered: impl Iterator<Item = (&'a str, &'a str)>,
) {
    let offered: Vec<_> = offered.collect();
    let hint = match offered.iter().find(|&&(_, known)| known == name) {
        Some((other, _)) => format!("; its producer is {other:?}"),
        None => suggestion(name, offered.iter().map(|&(_, known)| known)),
    };
    let message = format!("no endpoint will have {name:?}: {producer:?} does not produce it{hint}");
    parameters.report.add(Severity::Warning, parameters.line_of(key), message);
}

/// Endpoints with a custom metric, for the tests of the plugins that read numbers.
#[cfg(test)]
pub(super) fn fixture_with_heat(plugin: &str, heats: &[Option<f64>]) -> test_support::Fixture {
    let extractor = "{type: core-metrics-extractor, parameters: {engineConfigs: \
                     [{name: vllm, customMetrics: [{attributeKey: heat, metricSpec: celsius}]}]}}";
    let fixture = test_support::Fixture::new(&format!("[{plugin}, {extractor}]"), heats.len());
    for (member, heat) in fixture.pool.members().iter().zip(heats) {
        let found = Vec::from_iter(heat.map(|heat| (Measure::Custom("heat".into()), heat)));
        member.measures.publish(found, fixture.now, fixture.now);
    }
    fixture
}
