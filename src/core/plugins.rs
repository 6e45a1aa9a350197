//! The filters, scorers and pickers that a config can name.
//!
//! To add one, write a file like `scorers/load_aware.rs`: a `build` function, the role's trait
//! from `scheduler/roles.rs`, and `Observer`. Declare its module, give it a line in
//! [`CATALOGUE`], and describe it in `config/tests/reference/plugins.yaml`, which a test checks.

mod attribute_reporter;
mod attributes;
mod cache_source;
mod deciders;
mod encoder_cache;
mod filters;
mod label_query;
mod max_saturation;
mod models_responder;
mod pickers;
mod rollout;
mod saturation;
mod scorers;
mod selective_kv;
mod served_verifier;
mod session;
mod session_id;
mod slo_admitter;
mod thunder_agent;
mod topology;
mod topology_stamp;

pub use attributes::{Attributes, DCGM_EXTRACTOR, METRICS_EXTRACTOR};
pub use filters::labels::read_label_selector;
pub use max_saturation::MaxSaturation;
use prelude::*;
pub use topology::{TOPOLOGY_EXTRACTOR, TopologyLabels};

pub const COST_SCORER: &str = "usher-cost-scorer";
pub const ENCODER_PRODUCER: &str = "mm-embeddings-cache-producer";
pub const ENCODER_SCORER: &str = "mm-embeddings-cache-scorer";
pub const PEER_SOURCE: &str = "p2p-source-producer";
pub const PREFIX_SCORER: &str = "prefix-cache-scorer";
pub const PRECISE_SCORER: &str = "precise-prefix-cache-scorer";
pub const MAX_SCORE_PICKER: &str = "max-score-picker";
pub const MODELS_RESPONDER: &str = "models-responder";
pub const PREFIX_DECIDER: &str = "prefix-based-pd-decider";
pub const SESSION_SCORER: &str = "session-affinity-scorer";
pub const SESSION_FILTER: &str = "session-affinity-filter";
pub const SESSION_ID_PRODUCER: &str = "session-id-producer";
/// The name by which a config asks for what that producer finds.
pub const SESSION_ID_ATTRIBUTE: &str = "SessionIDDataKey";
pub const SLO_ADMITTER: &str = "latency-slo-admitter";
pub const THUNDER_AGENT: &str = "thunder-agent";
pub const CONCURRENCY_DETECTOR: &str = "concurrency-detector";
pub const UTILIZATION_DETECTOR: &str = "utilization-detector";

/// Builds a plugin from its parameters in the config.
type Build<P> = fn(&mut Fields, &mut dyn Inputs) -> Arc<P>;

/// What a type of plugin does, with the function that builds one.
#[derive(Clone, Copy)]
pub enum Role {
    Filter(Build<dyn Filter>),
    Scorer(Build<dyn Scorer>),
    FilterAndScorer(Build<dyn FilterAndScorer>),
    Picker(Build<dyn Picker>),
    Detector(Build<dyn Detector>),
    Admitter(Build<dyn Admitter>),
    Decider(Build<dyn Decider>),
    CacheSource(Build<dyn CacheSource>),
    EncoderCache(Build<dyn EncoderCache>),
    TransferPolicy(Build<dyn TransferPolicy>),
    SessionGate(Build<dyn SessionGate>),
    SessionNamer(Build<dyn SessionNamer>),
    UsageReporter(Build<dyn UsageReporter>),
    Observer(Build<dyn Observer>),
    /// A filter that expresses a preference, which usher's own policy replaces.
    AffinityFilter(Build<dyn Filter>),
    /// A filter that runs before every profile.
    Screener(Build<dyn Filter>),
}

impl Role {
    pub fn build(self, parameters: &mut Fields, inputs: &mut dyn Inputs) -> Plugin {
        match self {
            Self::Filter(build) | Self::AffinityFilter(build) => {
                Plugin::Filter(build(parameters, inputs))
            }
            Self::Scorer(build) => Plugin::Scorer(build(parameters, inputs)),
            Self::FilterAndScorer(build) => Plugin::FilterAndScorer(build(parameters, inputs)),
            Self::Picker(build) => Plugin::Picker(build(parameters, inputs)),
            Self::Detector(build) => Plugin::Detector(build(parameters, inputs)),
            Self::Admitter(build) => Plugin::Admitter(build(parameters, inputs)),
            Self::Decider(build) => Plugin::Decider(build(parameters, inputs)),
            Self::CacheSource(build) => Plugin::CacheSource(build(parameters, inputs)),
            Self::EncoderCache(build) => Plugin::EncoderCache(build(parameters, inputs)),
            Self::TransferPolicy(build) => Plugin::TransferPolicy(build(parameters, inputs)),
            Self::SessionGate(build) => Plugin::SessionGate(build(parameters, inputs)),
            Self::SessionNamer(build) => Plugin::SessionNamer(build(parameters, inputs)),
            Self::UsageReporter(build) => Plugin::UsageReporter(build(parameters, inputs)),
            Self::Observer(build) => Plugin::Observer(build(parameters, inputs)),
            Self::Screener(build) => Plugin::Screener(build(parameters, inputs)),
        }
    }
}

/// Resolves the indexes and load counters that a plugin's parameters name, and marks them as used.
pub trait Inputs {
    fn attributes(&self) -> &Attributes;
    fn prefix(&mut self, parameters: &mut Fields) -> IndexRef;
    fn load(&mut self, parameters: &mut Fields) -> LoadRef;
    fn predictor(&mut self, parameters: &mut Fields) -> PredictorRef;
    /// The exact index, or the default index if there is none.
    fn exact_prefix(&mut self, parameters: &mut Fields) -> IndexRef;
    /// The exact index, since no other knows the tiers. A config that names another is refused.
    fn tiered_prefix(&mut self, parameters: &mut Fields) -> IndexRef;
    /// The name in `key`, which must be that of a plugin of the type `kind`.
    fn producer_name(
        &mut self,
        parameters: &mut Fields,
        key: &'static str,
        kind: &str,
    ) -> Option<String>;
    /// The named index, or else as `exact_prefix`. Settings left out take usher's defaults.
    fn backlog_prefix(&mut self, parameters: &mut Fields) -> IndexRef;
}

pub struct Kind {
    /// The type's name, then its older names.
    pub names: &'static [&'static str],
    pub role: Role,
}

const fn kind(names: &'static [&'static str], role: Role) -> Kind {
    Kind { names, role }
}

#[rustfmt::skip]
pub const CATALOGUE: &[Kind] = {
    use {Role::*, filters::*, scorers::*};
    &[
        kind(&[COST_SCORER], Scorer(cost::build)),
        kind(&["queue-scorer"], Scorer(queue::build_waiting)),
        kind(&["running-requests-size-scorer"], Scorer(queue::build_running)),
        kind(&["load-aware-scorer"], Scorer(load_aware::build)),
        kind(&["kv-cache-utilization-scorer", "kv-cache-scorer"], Scorer(kv_cache::build)),
        kind(&[PREFIX_SCORER], Scorer(prefix_cache::build)),
        kind(&[PRECISE_SCORER], Scorer(prefix_cache::build_precise)),
        kind(&["no-hit-lru-scorer"], Scorer(no_hit_lru::build)),
        kind(&["active-request-scorer"], Scorer(active_request::build)),
        kind(&["token-load-scorer"], Scorer(token_load::build)),
        kind(&["latency-scorer"], Scorer(latency::build)),
        kind(&["lora-affinity-scorer"], Scorer(lora::build)),
        kind(&["header-label-affinity-scorer"], Scorer(header_label::build)),
        kind(&["endpoint-attribute-scorer"], Scorer(scorers::attribute::build)),
        kind(&["endpoint-attribute-weight-scorer"], Scorer(attribute_weight::build)),
        kind(&["topology-affinity-scorer"], Scorer(scorers::topology::build)),
        kind(&[SESSION_SCORER], Scorer(session::build_scorer)),
        kind(&["context-length-aware"], FilterAndScorer(context_length::build)),
        kind(&[SESSION_FILTER], Filter(session::build_filter)),
        kind(&[SESSION_ID_PRODUCER], SessionNamer(session_id::build)),
        kind(&["prefix-cache-affinity-filter"], AffinityFilter(prefix_affinity::build)),
        kind(&["slo-headroom-tier-filter"], AffinityFilter(slo_headroom::build)),
        kind(&["decode-filter"], Filter(labels::build_decode)),
        kind(&["prefill-filter"], Filter(labels::build_prefill)),
        kind(&["encode-filter"], Filter(labels::build_encode)),
        kind(&["by-label"], Filter(labels::build_by_label)),
        kind(&["label-selector-filter", "by-label-selector"], Filter(labels::build_selector)),
        kind(&["utilization-filter"], Filter(utilization::build)),
        kind(&["endpoint-attribute-filter"], Filter(filters::attribute::build)),
        kind(&["topology-affinity-filter"], Filter(filters::topology::build)),
        kind(&["topology-stamp-handler"], Observer(topology_stamp::build)),
        kind(&["endpoint-pin-screener"], Screener(pin::build)),
        kind(&["header-based-testing-filter"], Filter(testing_header::build)),
        kind(&[UTILIZATION_DETECTOR], Detector(saturation::build_utilization)),
        kind(&[CONCURRENCY_DETECTOR], Detector(saturation::build_concurrency)),
        kind(&[THUNDER_AGENT], SessionGate(thunder_agent::build)),
        kind(&["probabilistic-admitter"], Admitter(saturation::build_admitter)),
        kind(&[SLO_ADMITTER], Admitter(slo_admitter::build)),
        kind(&["disaggregatedset-rollout-screener"], Screener(rollout::build)),
        kind(&[MODELS_RESPONDER], Screener(models_responder::build)),
        kind(&[PEER_SOURCE], CacheSource(cache_source::build)),
        kind(&[ENCODER_PRODUCER], EncoderCache(self::encoder_cache::build)),
        kind(&[ENCODER_SCORER], Scorer(scorers::encoder_cache::build)),
        kind(&["selective-kv-policy"], TransferPolicy(selective_kv::build)),
        kind(&[PREFIX_DECIDER], Decider(deciders::build_prefix_based)),
        kind(&["always-disagg-pd-decider"], Decider(deciders::build_always)),
        kind(&["always-disagg-multimodal-decider"], Decider(deciders::build_multimodal)),
        kind(&[MAX_SCORE_PICKER], Picker(pickers::build_max_score)),
        kind(&["weighted-random-picker"], Picker(pickers::build_weighted_random)),
        kind(&["random-picker"], Picker(pickers::build_random)),
        kind(&["request-attribute-reporter"], UsageReporter(attribute_reporter::build)),
        kind(&["destination-endpoint-served-verifier"], Observer(served_verifier::build)),
    ]
};

pub fn find(name: &str) -> Option<&'static Kind> {
    CATALOGUE.iter().find(|kind| kind.names.contains(&name))
}

/// The catalogue entry for one of this module's name constants. Panics on an unknown name.
pub fn kind_of(name: &str) -> &'static Kind {
    find(name).expect("the catalogue has it")
}

/// The imports and helpers that the plugins share.
mod prelude {
    pub use std::{ops::RangeInclusive, sync::Arc};

    pub use fastrand::Rng;

    pub use super::Inputs;
    pub use crate::{core::scheduler::*, support::yaml::Fields};

    pub const ANY_NUMBER: RangeInclusive<f64> = f64::MIN..=f64::MAX;
    pub const SHARE: RangeInclusive<f64> = 0.0..=1.0;
    pub const NOT_NEGATIVE: RangeInclusive<f64> = 0.0..=f64::MAX;
    pub const POSITIVE: RangeInclusive<f64> = f64::MIN_POSITIVE..=f64::MAX;

    /// Scores each candidate by itself. One whose score is unknown gets 0.
    pub fn score_each(
        candidates: &[Candidate],
        scores: &mut [f64],
        score: impl Fn(&Candidate) -> Option<f64>,
    ) {
        scores.iter_mut().zip(candidates).for_each(|(slot, c)| *slot = score(c).unwrap_or(0.0));
    }

    /// Keeps the candidates that pass, or all of them if none does.
    pub fn prefer(candidates: &mut Vec<Candidate>, passes: impl Fn(&Candidate) -> bool) {
        if candidates.iter().any(&passes) {
            candidates.retain(passes);
        }
    }
}
