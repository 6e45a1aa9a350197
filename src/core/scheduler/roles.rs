//! The roles that a plugin can have. Each is a trait.
//!
//! A method that gets candidates runs under the scheduler's lock, and always gets at least one.

use std::{borrow::Cow, fmt::Debug, sync::Arc, time::Instant};

use fastrand::Rng;

use super::{
    Assignment, Candidate, Outcome, Participant, Profile, RequestFeatures, SessionGate, Stage, Step,
};
use crate::core::{
    payload::{MediaItem, TransferLimits, Usage},
    pool::Endpoint,
};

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
    /// The profile that is running.
    pub profile: &'a Profile,
    pub now: Instant,
    /// When it began to wait, if a session gate decides when it goes.
    pub gated_since: Option<Instant>,
    /// The endpoint for the other of the prefill and the decode, if that was picked first.
    pub peer: Option<&'a Endpoint>,
    /// Each cache source's [`CacheSource::reusable_tokens`]; empty if no plugin reads them.
    pub reusable_tokens: &'a [u64],
}

impl<'a> PluginContext<'a> {
    pub(super) fn new(
        features: &'a RequestFeatures,
        headers: &'a dyn HeaderLookup,
        profile: &'a Profile,
        now: Instant,
    ) -> Self {
        Self {
            features,
            headers,
            profile,
            now,
            gated_since: None,
            peer: None,
            reusable_tokens: &[],
        }
    }
}

/// The gateway's report of the endpoint that served, or the reason that there is none.
pub type Served<'a> = Result<&'a str, &'a str>;

/// One of a plugin's own series.
pub struct PluginMetric {
    pub suffix: &'static str,
    pub help: &'static str,
    /// The labels in addition to `plugin_name` and, if `has_type_label` is set, `plugin_type`.
    pub labels: Vec<(&'static str, String)>,
    pub has_type_label: bool,
    pub value: MetricValue,
}

pub enum MetricValue {
    Counter(u64),
    Gauge(f64),
    /// `counts` has one for each bound, and a last one for larger values.
    Histogram {
        bounds: &'static [f64],
        counts: Vec<u64>,
        sum: f64,
    },
}

/// Hooks into the life of a request. Every plugin is an observer, whether or not a profile names
/// it, so one that needs no hooks writes `impl Observer for MyPlugin {}`.
pub trait Observer: Debug + Send + Sync {
    /// Called when a profile has `chosen` one of the `candidates` that passed its filters.
    fn picked(&self, _: PluginContext, _candidates: &[Candidate], _chosen: &Candidate) {}

    /// Called when a reply begins. The plugin may `add` headers to it.
    fn reply_headers(&self, _: &Assignment, _: Served, _add: &mut dyn FnMut(&str, &str)) {}

    /// Called, under the scheduler's lock, when one of this replica's requests leaves an endpoint.
    fn finished(&self, _: &Assignment, _: Outcome) {}

    fn metrics(&self, _members: &[Arc<Endpoint>]) -> Vec<PluginMetric> {
        Vec::new()
    }
}

/// Why a filter drops endpoints, which tells flow control whether to wait for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Narrowing {
    /// For what they are: the request may never use them.
    Identity,
    /// For being busy: the request may use them later.
    Load,
    /// For being second best: the request may use them if it must.
    Preference,
}

pub trait Filter: Observer {
    /// Removes the candidates that must not get the request.
    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, random: &mut Rng);

    fn narrowing(&self) -> Narrowing {
        Narrowing::Identity
    }

    /// Whether it chooses among groups of endpoints at random, so that another would do as well.
    fn draws(&self, _: PluginContext) -> bool {
        false
    }

    /// Whether it needs scraped gauges that are fresher than a second.
    fn needs_live_gauges(&self) -> bool {
        false
    }
}

pub trait Scorer: Observer {
    /// Gives each candidate a score, where 1 is best. Scores start at 0, and the profile clamps
    /// them to `0.0..=1.0` before it applies the weight.
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]);

    /// The figures behind a candidate's score, for the status page.
    fn terms(&self, _: PluginContext, _: &Candidate) -> Option<Vec<(&'static str, f64)>> {
        None
    }

    /// Whether it knows what loading a LoRA adapter costs. If so, an endpoint that does not list
    /// the request's adapter is a last resort.
    fn prices_adapters(&self) -> bool {
        false
    }

    /// Whether it needs scraped gauges that are fresher than a second.
    fn needs_live_gauges(&self) -> bool {
        false
    }
}

pub trait FilterAndScorer: Filter + Scorer {}

pub trait Picker: Observer {
    /// Returns at least one of the scored candidates, best first.
    fn pick<'a>(&self, candidates: &[Candidate<'a>], random: &mut Rng) -> Vec<Candidate<'a>>;
}

/// A saturation detector. A profile may also name it as a filter.
pub trait Detector: Filter {
    /// Returns 1 or more if the endpoint is at its limit, or `with_headroom` at that much more.
    fn saturation_of(&self, ctx: PluginContext, candidate: &Candidate, with_headroom: bool) -> f64;

    /// Whether the endpoint is to count neither as room nor as load, unless all are like it.
    fn ignores(&self, _: PluginContext, _: &Candidate) -> bool {
        false
    }

    /// The mean saturation of the candidates.
    fn saturation(&self, ctx: PluginContext, candidates: &[Candidate]) -> f64 {
        let judged = candidates.iter().filter(|c| !self.ignores(ctx, c));
        mean_of(judged.map(|c| self.saturation_of(ctx, c, false))).unwrap_or(0.0)
    }

    /// The same, of the endpoints that run one stage.
    fn saturation_in(&self, _: Stage, ctx: PluginContext, candidates: &[Candidate]) -> f64 {
        self.saturation(ctx, candidates)
    }

    /// The detectors that it combines.
    fn parts(&self) -> &[DetectorPart] {
        &[]
    }
}

#[derive(Debug)]
pub struct DetectorPart {
    pub detector: Step<dyn Detector>,
    pub only_for: Option<Stage>,
}

impl DetectorPart {
    pub fn counts_in(&self, stage: Stage) -> bool {
        stage == Stage::Whole || self.only_for.is_none_or(|only| only == stage)
    }
}

/// Rounded, so that shares which add up to exactly 1 are not a hair below it.
pub(super) fn mean_of(shares: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = shares.fold((0.0, 0.0), |(sum, count), share| (sum + share, count + 1.0));
    (count > 0.0).then(|| (sum / count * 1e9_f64).round() / 1e9)
}

pub trait Admitter: Observer {
    /// Whether a request with a negative priority may go on.
    fn admits(&self, ctx: PluginContext, candidates: &[Candidate], random: &mut Rng) -> bool;
}

pub trait Decider: Observer {
    /// Whether the destination should hand a stage, such as the prefill, to another endpoint.
    fn splits(&self, ctx: PluginContext, destination: &Candidate) -> bool;
}

pub trait CacheSource: Observer {
    /// Names one of `all` to pull KV blocks from. The destination is the first of `participants`.
    fn source<'c>(
        &self,
        ctx: PluginContext,
        participants: &[Participant],
        all: &[Candidate<'c>],
        random: &mut Rng,
    ) -> Option<Candidate<'c>>;

    /// The prompt's tokens that any of `all` would either hold or pull.
    fn reusable_tokens(&self, ctx: PluginContext, all: &[Candidate]) -> u64;
}

/// Remembers which media each endpoint has encoded. It hears only of requests that have some.
pub trait EncoderCache: Observer {
    /// The share of the items' tokens that need no encoding on `endpoint`.
    fn held_share(&self, items: &[MediaItem], endpoint: &Endpoint) -> f64;

    /// Called once a request has its destination and its helpers.
    fn place(&self, assignment: &Assignment, members: &[Arc<Endpoint>]);

    /// Called for each of a request's parts at its first token, and again at its end.
    fn release(&self, part: &Assignment, has_run: bool);
}

pub trait TransferPolicy: Observer {
    /// Adds to the limits on the KV blocks that `destination` moves for the request.
    fn limit(&self, ctx: PluginContext, destination: &Candidate, limits: &mut TransferLimits);
}

pub trait SessionNamer: Observer {
    fn session_id<'h>(&self, headers: &'h dyn HeaderLookup) -> Option<Cow<'h, str>>;
}

/// A number for the gateway's dynamic metadata.
#[derive(Debug)]
pub struct Reported {
    pub namespace: String,
    pub name: String,
    pub value: i64,
}

pub trait UsageReporter: Observer {
    /// What to tell the gateway of a reply, or why that could not be computed.
    fn report(&self, usage: Usage) -> Vec<Result<Reported, String>>;
}

/// A plugin that has been built, in its role.
#[derive(Debug)]
pub enum Plugin {
    Filter(Arc<dyn Filter>),
    Scorer(Arc<dyn Scorer>),
    FilterAndScorer(Arc<dyn FilterAndScorer>),
    Picker(Arc<dyn Picker>),
    Detector(Arc<dyn Detector>),
    Admitter(Arc<dyn Admitter>),
    /// A filter that runs before every profile.
    Screener(Arc<dyn Filter>),
    Decider(Arc<dyn Decider>),
    CacheSource(Arc<dyn CacheSource>),
    EncoderCache(Arc<dyn EncoderCache>),
    TransferPolicy(Arc<dyn TransferPolicy>),
    SessionGate(Arc<dyn SessionGate>),
    SessionNamer(Arc<dyn SessionNamer>),
    UsageReporter(Arc<dyn UsageReporter>),
    Observer(Arc<dyn Observer>),
}

impl Plugin {
    pub fn observer(&self) -> &dyn Observer {
        match self {
            Self::Filter(plugin) | Self::Screener(plugin) => &**plugin,
            Self::Scorer(plugin) => &**plugin,
            Self::FilterAndScorer(plugin) => &**plugin,
            Self::Picker(plugin) => &**plugin,
            Self::Detector(plugin) => &**plugin,
            Self::Admitter(plugin) => &**plugin,
            Self::Decider(plugin) => &**plugin,
            Self::CacheSource(plugin) => &**plugin,
            Self::EncoderCache(plugin) => &**plugin,
            Self::TransferPolicy(plugin) => &**plugin,
            Self::SessionGate(plugin) => &**plugin,
            Self::SessionNamer(plugin) => &**plugin,
            Self::UsageReporter(plugin) => &**plugin,
            Self::Observer(plugin) => &**plugin,
        }
    }
}
