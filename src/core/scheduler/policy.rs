//! A policy: the plugins that choose an endpoint, and the data that they read.

use std::sync::Arc;

use super::{
    Admitter, CacheSource, Detector, EncoderCache, Filter, Handler, LoadSpec, Observer, Plugin,
    PredictorSpec, Profile, SessionGate, Stage, TransferPolicy, UsageReporter,
};
use crate::core::{
    flow_control,
    index::IndexSpec,
    payload::{MediaCosts, Parsers},
};

/// A callback for timing plugins. It is called as each step ends, with the extension point's name.
pub type PluginTimer<'a> = &'a mut dyn FnMut(&'static str, &PluginInfo);

/// A plugin as the config declares it.
#[derive(Clone, Debug, PartialEq)]
pub struct PluginInfo {
    pub name: Arc<str>,
    pub kind: &'static str,
    /// The plugin's effective parameters, as text.
    pub settings: String,
}

/// One plugin of a policy, in the role `P`.
#[derive(Debug)]
pub struct Step<P: ?Sized> {
    pub info: PluginInfo,
    pub plugin: Arc<P>,
}

impl<P: ?Sized> Step<P> {
    pub fn with<Q: ?Sized>(&self, plugin: Arc<Q>) -> Step<Q> {
        Step { info: self.info.clone(), plugin }
    }
}

impl Step<Plugin> {
    pub fn as_detector(&self) -> Option<Step<dyn Detector>> {
        match &*self.plugin {
            Plugin::Detector(plugin) => Some(self.with(plugin.clone())),
            Plugin::SessionGate(plugin) => Some(self.with(plugin.clone() as _)),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub struct Policy {
    pub parsers: Parsers,
    pub media: MediaCosts,
    pub indexes: Vec<IndexSpec>,
    pub loads: Vec<LoadSpec>,
    /// Empty unless latency is predicted.
    pub predictors: Vec<PredictorSpec>,
    /// The index that tells how much of a prompt joins its endpoint's backlog.
    pub backlog_index: Option<usize>,
    pub detector: Step<dyn Detector>,
    /// The flow control rules; `None` if flow control is off.
    pub queueing: Option<Arc<flow_control::Rules>>,
    /// Fallback headers for a request that names no tenant. The first one present is used.
    pub identity_headers: Vec<String>,
    pub session_gate: Option<Arc<dyn SessionGate>>,
    pub admitters: Vec<Step<dyn Admitter>>,
    pub screeners: Vec<Step<dyn Filter>>,
    pub cache_sources: Vec<Step<dyn CacheSource>>,
    pub usage_reporters: Vec<Step<dyn UsageReporter>>,
    /// Whether some plugin asks how much of a prompt the cache sources could supply.
    pub reads_reusable_tokens: bool,
    pub encoder_caches: Vec<Step<dyn EncoderCache>>,
    pub transfer_policies: Vec<Step<dyn TransferPolicy>>,
    pub handler: Handler,
    /// The scheduling profiles. There is at least one.
    pub profiles: Vec<Profile>,
    /// Every declared plugin, whether or not anything above names it.
    pub plugins: Vec<Step<Plugin>>,
}

impl Policy {
    pub fn observers(&self) -> impl Iterator<Item = &dyn Observer> {
        self.plugins.iter().map(|step| step.plugin.observer())
    }

    pub fn exact_index(&self) -> Option<usize> {
        self.indexes.iter().position(|index| index.exact.is_some())
    }

    /// The most accurate index, whose matches are shown to operators.
    pub fn reported_index(&self) -> Option<usize> {
        let first = self.indexes.iter().position(|index| index.burst.is_none());
        self.exact_index().or(self.backlog_index).or(first)
    }

    /// The index by which requests are held. Only usher's own policy, with one stage, holds any.
    pub fn hold_index(&self) -> Option<usize> {
        let is_own = matches!(&self.profiles[..], [profile] if profile.scorers.len() == 1);
        self.backlog_index.filter(|&at| is_own && self.indexes[at].learns_size())
    }

    /// A sidecar would pass a rank's header on to other pods, so only whole requests name one.
    pub(super) fn may_name_ranks(&self) -> bool {
        self.profiles.len() == 1 && self.handler.primary_port.is_none()
    }

    pub(super) fn uses_output_buckets(&self) -> bool {
        self.loads.iter().any(|load| load.output.is_some_and(|output| output.ratio.is_none()))
    }

    pub(super) fn needs_live_gauges(&self) -> bool {
        self.profiles.iter().any(Profile::needs_live_gauges)
            || self.queueing.is_some() && self.detector.plugin.needs_live_gauges()
    }

    /// The stage of the profile called `name`, if the destination hands that to another endpoint.
    pub fn helper_stage(&self, name: &str) -> Option<Stage> {
        let mut handed =
            self.handler.helper_stages.iter().map(|stage| &self.profiles[stage.profile]);
        handed.find(|profile| *profile.name == *name).map(|profile| profile.stage)
    }

    /// Whether a request of this priority may be shed. With flow control, it waits instead.
    pub(super) fn sheds(&self, priority: i32) -> bool {
        priority < 0 && self.queueing.is_none()
    }
}
