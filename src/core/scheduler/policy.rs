//! A policy: the plugins that choose an endpoint, and the data that they read.

use std::{borrow::Cow, fmt::Debug, sync::Arc, time::Instant};

use fastrand::Rng;

use super::{
    Assignment, Candidate, Handler, IndexSpec, LoadSpec, Participant, Profile, RequestFeatures,
    Stage,
};
use crate::core::{
    flow_control,
    payload::{MediaCosts, Parsers},
    pool::Endpoint,
};
use crate::telemetry::Value;

/// A request's headers, by name.
pub trait HeaderLookup {
    fn header(&self, name: &str) -> Option<Cow<'_, str>>;
}

pub struct NoHeaders;

impl HeaderLookup for NoHeaders {
    fn header(&self, _: &str) -> Option<Cow<'_, str>> {
        None
    }
}

/// What a plugin may know of the request.
#[derive(Clone, Copy)]
pub struct PluginContext<'a> {
    pub features: &'a RequestFeatures,
    pub headers: &'a dyn HeaderLookup,
    /// The one that is running.
    pub profile: &'a Profile,
    pub now: Instant,
}

/// The gateway's report of the endpoint that served, or the reason that there is none.
pub type Served<'a> = Result<&'a str, &'a str>;

/// One of a plugin's own series.
pub struct PluginMetric {
    pub suffix: &'static str,
    pub help: &'static str,
    /// Beside `plugin_name`, and `plugin_type` if it `has_type_label`.
    pub labels: Vec<(&'static str, String)>,
    pub has_type_label: bool,
    pub value: Value,
}

/// A plugin implements the methods of its role. Those that get candidates run under the
/// scheduler's lock, and `candidates` is never empty.
pub trait Plugin: Debug + Send + Sync {
    /// Whether it needs scraped gauges that are fresher than a second.
    fn needs_live_gauges(&self) -> bool {
        false
    }

    /// Whether its filter drops endpoints for being busy, rather than for what they are.
    fn limits_load(&self) -> bool {
        false
    }

    fn filter(&self, _context: PluginContext, _candidates: &mut Vec<Candidate>, _random: &mut Rng) {
    }

    /// Gives each candidate a score from 0 to 1. They all start at 0.
    fn score(&self, _context: PluginContext, _candidates: &[Candidate], _scores: &mut [f64]) {}

    /// The figures behind a candidate's score, for the status page.
    fn terms(
        &self,
        _context: PluginContext,
        _candidate: &Candidate,
    ) -> Option<Vec<(&'static str, f64)>> {
        None
    }

    /// At least one of the candidates, best first.
    fn pick<'a>(&self, candidates: &[Candidate<'a>], _random: &mut Rng) -> Vec<Candidate<'a>> {
        candidates.to_vec()
    }

    /// 1 or more if the pool is saturated.
    fn saturation(&self, _context: PluginContext, _candidates: &[Candidate]) -> f64 {
        0.0
    }

    /// Sees the candidates that passed the filters, and the one that was chosen.
    fn picked(&self, _context: PluginContext, _candidates: &[Candidate], _chosen: &Candidate) {}

    /// Whether a request with a negative priority may go on.
    fn admits(
        &self,
        _context: PluginContext,
        _candidates: &[Candidate],
        _random: &mut Rng,
    ) -> bool {
        true
    }

    /// Whether the destination should hand a stage to another endpoint.
    fn splits(&self, _context: PluginContext, _destination: &Candidate) -> bool {
        false
    }

    /// A peer to pull KV blocks from. The destination is the first of `participants`.
    fn source<'c>(
        &self,
        _context: PluginContext,
        _team: &[Participant],
        _all: &[Candidate<'c>],
        _random: &mut Rng,
    ) -> Option<Candidate<'c>> {
        None
    }

    fn reply_headers(&self, _: &Assignment, _: Served, _add: &mut dyn FnMut(&str, &str)) {}

    fn metrics(&self, _members: &[Arc<Endpoint>]) -> Vec<PluginMetric> {
        Vec::new()
    }
}

/// Is told as each step ends, with its extension point.
pub type PluginTimer<'a> = &'a mut dyn FnMut(&'static str, &Step);

#[derive(Clone, Debug)]
pub struct Step {
    pub name: Arc<str>,
    pub kind: &'static str,
    /// Its parameters in force.
    pub settings: String,
    pub plugin: Arc<dyn Plugin>,
}

#[derive(Debug)]
pub struct Policy {
    pub parsers: Parsers,
    pub media: MediaCosts,
    pub indexes: Vec<IndexSpec>,
    pub loads: Vec<LoadSpec>,
    /// The index that tells how much of a prompt joins its endpoint's backlog.
    pub backlog_index: Option<usize>,
    pub detector: Step,
    /// `None` without flow control.
    pub queueing: Option<Arc<flow_control::Rules>>,
    /// Where a request names no tenant, the first of these headers that it has does.
    pub identity_headers: Vec<String>,
    pub admitters: Vec<Step>,
    pub screeners: Vec<Step>,
    pub cache_sources: Vec<Step>,
    pub handler: Handler,
    /// At least one.
    pub profiles: Vec<Profile>,
    /// Every declared plugin, in a profile or not, hears of picks and may add a reply header.
    pub observers: Vec<Step>,
}

impl Policy {
    pub fn exact_index(&self) -> Option<usize> {
        self.indexes.iter().position(|index| index.exact.is_some())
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

    /// With flow control, such a request waits instead.
    pub(super) fn sheds(&self, priority: i32) -> bool {
        priority < 0 && self.queueing.is_none()
    }
}
