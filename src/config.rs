//! An `EndpointPickerConfig` document, as a validated and typed policy.

mod assembly;
mod attributes;
mod data_layer;
mod declarations;
mod describe;
mod exporters;
mod flow_control;
mod handler;
mod kinds;
mod max_detector;
mod models;
mod producers;
mod profile;
mod queueing;
mod redis_syncer;
mod request_handler;
mod router_types;
mod sessions;
#[cfg(test)]
mod tests;
mod unsupported;

use std::sync::Arc;

use declarations::Declarations;
pub use flow_control::FeatureGate;
pub use kinds::LATENCY as LATENCY_PRODUCER;
pub use redis_syncer::RedisSyncer;

use crate::core::scheduler::Policy;
use crate::router::tokenizer::TokenizerSpec;
use crate::sources::{discovery::file::EndpointsFile, kv_events, scrape};
use crate::support::yaml::{Fields, Node, Report};

pub const MAX_BYTES: u64 = 1 << 20;

/// The config that applies when none is given. `add_defaults`, in `profile.rs`, gives it
/// `usher-cost-scorer` and `max-score-picker`.
pub const EMPTY: &str = "{apiVersion: llm-d.ai/v1, kind: EndpointPickerConfig}";

/// The conformance suite's fixture, for its releases that pass no config.
pub const CONFORMANCE: &str = "
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
- {type: header-based-testing-filter, parameters: {requireHeader: false}}
- {type: destination-endpoint-served-verifier}
- {type: usher-cost-scorer}
";

/// The accepted `apiVersion` values, each with whether it is in the older API group.
const API_VERSIONS: [(&str, bool); 3] = [
    ("llm-d.ai/v1", false),
    ("llm-d.ai/v1alpha1", false),
    ("inference.networking.x-k8s.io/v1alpha1", true),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum PolicyChoice {
    /// Run the config's plugins, or usher's own policy if the config has no filter, scorer or picker
    #[default]
    Config,
    /// Run usher's own policy in place of the config's scorers, picker, latency predictor,
    /// thunder-agent, prefix-cache-affinity-filter and slo-headroom-tier-filter. All other filters
    /// stay, including session-affinity-filter
    Usher,
}

/// Command-line settings that take precedence over the config.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub policy: PolicyChoice,
    pub feature_gates: Vec<FeatureGate>,
}

impl From<PolicyChoice> for Overrides {
    fn from(policy: PolicyChoice) -> Self {
        Self { policy, feature_gates: Vec::new() }
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    pub policy: Arc<Policy>,
    /// `None` if nothing is to be scraped.
    pub scraping: Option<scrape::Overrides>,
    /// Set if the config has a plugin that reads or needs the lists of models.
    pub model_lists: Option<scrape::Overrides>,
    pub exporters: Vec<scrape::Exporter>,
    pub endpoints_file: Option<EndpointsFile>,
    pub tokenizer: Option<TokenizerSpec>,
    pub events: Option<kv_events::Settings>,
    pub syncer: Option<RedisSyncer>,
}

impl Config {
    /// Parses a config, without opening anything it refers to. `None` if `report` has an error.
    ///
    /// A plugin that is unchanged since `previous` is kept, with its state.
    pub fn load(
        text: &str,
        overrides: impl Into<Overrides>,
        previous: Option<&Policy>,
        report: &Report,
    ) -> Option<Self> {
        let Overrides { policy: choice, feature_gates } = overrides.into();
        let root = Node::parse(text, report)?;
        let mut document = Fields::of(&root, report);
        document.require("apiVersion");
        let is_older_api = document.choice("apiVersion", &API_VERSIONS) == Some(true);
        document.require("kind");
        if document.choice("kind", &[("EndpointPickerConfig", ())]).is_none()
            && document.has("data")
        {
            report.note(root.line, "if this is a ConfigMap, pass the document that it holds");
        }
        document.has("metadata");
        document.no_effect("metrics", "usher's flags choose its metrics");

        let queues = flow_control::read_gates(&mut document, &feature_gates);
        let mut declared = Declarations::read(&mut document, choice, queues);
        let flow_control = flow_control::read(&mut document, &mut declared, is_older_api);
        sessions::check(&mut declared);
        let parsers = request_handler::read(&mut document, &declared);
        let (scraping, exporters, endpoints_file, syncer) =
            data_layer::read(&mut document, &mut declared);
        declared.attributes = attributes::read(&mut declared, scraping.as_ref(), &exporters);
        let model_lists = models::read(&mut declared);
        let assembled =
            assembly::assemble(&mut document, declared, flow_control, parsers, previous);
        drop(document);
        (!report.has_errors()).then_some(Self {
            scraping,
            model_lists,
            exporters,
            endpoints_file,
            syncer,
            ..assembled?
        })
    }

    /// Whether these are the scorers that the upstream charts install by default.
    pub fn is_stock(&self) -> bool {
        let scorers = self.policy.profiles.iter().flat_map(|profile| &profile.scorers);
        let mut scorers: Vec<_> = scorers.map(|(step, weight)| (step.info.kind, *weight)).collect();
        scorers.sort_by_key(|&(kind, _)| kind);
        scorers
            == [
                ("kv-cache-utilization-scorer", 2.0),
                ("prefix-cache-scorer", 3.0),
                ("queue-scorer", 2.0),
            ]
    }
}
