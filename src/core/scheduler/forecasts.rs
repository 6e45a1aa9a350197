//! Predicts each candidate's latency, and teaches the predictor from the replies.
//!
//! None of this runs unless the policy has a `predicted-latency-producer`.

use std::{
    collections::BTreeMap,
    num::NonZeroUsize,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use lru::LruCache;

use super::{
    Assignment, Candidate, EndpointState, HeaderLookup, Objectives, Place, PluginContext,
    PluginTimer, RequestFeatures, Scheduler, Stage,
};
use crate::core::latency::{
    Forecast, Job, Lane, Measure, ModelCosts, Query, Situation, Slowness, Totals, Work,
};

/// The timer's step that ends when every candidate has its forecast.
pub const PREDICTION_STEP: &str = "DataProducer";
/// The timer's step before that, which is no plugin's work.
pub const LOOKUP_STEP: &str = "";
/// Some engines answer to any name, so only this many models are remembered.
const MAX_MODELS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// What has been learned of each target model that has had a reply.
#[derive(Debug)]
pub(super) struct Models(pub(super) LruCache<String, Arc<ModelCosts>>);

impl Default for Models {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_MODELS))
    }
}

impl Models {
    /// A model that is new is taken to be like the latest, as an adapter is like its base.
    fn of(&self, name: &str) -> Arc<ModelCosts> {
        static FIRST_GUESS: LazyLock<Arc<ModelCosts>> = LazyLock::new(Arc::default);
        let latest = || self.0.peek_mru().map(|(_, model)| model);
        Arc::clone(self.0.peek(name).or_else(latest).unwrap_or(&FIRST_GUESS))
    }

    fn learner_of(&mut self, name: &str) -> &mut ModelCosts {
        let new = (!self.0.contains(name)).then(|| Arc::new(self.of(name).successor()));
        Arc::make_mut(self.0.get_or_insert_mut_ref(name, || new.unwrap_or_default()))
    }
}

/// The predictor's view of one endpoint.
#[derive(Debug, Default)]
pub struct EndpointLatency {
    pub(super) slowness: Slowness,
    /// One for each data-parallel rank that has had a request.
    lanes: Vec<Lane>,
    /// Whether its latest request was a prefill for another endpoint.
    is_prefiller: bool,
    /// The number of its open requests with each objective for the time per token.
    objectives: BTreeMap<Duration, u32>,
}

impl EndpointLatency {
    pub(super) fn strictest_per_token(&self) -> Option<Duration> {
        self.objectives.keys().next().copied()
    }
}

/// One request's forecast, and what became of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub forecast: Forecast,
    pub objectives: Objectives,
    /// How long the forecasts for all of its candidates took.
    pub predicted_in: Duration,
    first_token: Option<f64>,
    /// The length of a reply that was delivered in full, in seconds and in tokens.
    reply: Option<(f64, u32)>,
}

impl Timing {
    /// In seconds. `None` if the reply has not shown it.
    pub fn observed(&self, measure: Measure) -> Option<f64> {
        match measure {
            Measure::FirstToken => self.first_token,
            Measure::PerToken => {
                let (whole, tokens) = self.reply.filter(|&(_, tokens)| tokens > 1)?;
                Some((whole - self.first_token?) / f64::from(tokens - 1)).filter(|&time| time > 0.0)
            }
            Measure::Whole => self.reply.map(|(whole, _)| whole),
        }
    }

    /// The forecast's error, as a share of what was observed.
    pub fn error(&self, measure: Measure) -> Option<f64> {
        let observed = self.observed(measure).filter(|&seconds| seconds > 0.0)?;
        Some((self.forecast.of(measure) - observed).abs() / observed)
    }
}

/// What the predictor keeps of one assignment.
#[derive(Debug)]
pub(super) struct Sample {
    timing: Timing,
    situation: Situation,
    job: Job,
    lane: usize,
    totals: Totals,
    /// The time to first token that was forecast for another endpoint, which prefills.
    prefiller_seconds: Option<f64>,
}

impl Assignment {
    /// `None` unless the policy predicts latency.
    pub fn timing(&self) -> Option<&Timing> {
        self.sample.as_ref().map(|sample| &sample.timing)
    }

    pub fn timing_mut(&mut self) -> Option<&mut Timing> {
        self.sample.as_mut().map(|sample| &mut sample.timing)
    }

    /// Says that the whole reply has passed. Only such a reply teaches the time per token.
    pub fn note_whole_reply(&mut self, tokens: u32, now: Instant) {
        let seconds = now.saturating_duration_since(self.dispatched_at).as_secs_f64();
        self.timing_mut().into_iter().for_each(|timing| timing.reply = Some((seconds, tokens)));
    }

    /// Whether its times are this replica's own measurements, of a prompt that it has read.
    fn can_teach(&self) -> bool {
        self.flow().is_some() && !self.is_late && self.features.prompt_tokens > 0
    }
}

/// The target model's costs, for one pick.
pub(super) struct Forecaster(Option<Arc<ModelCosts>>);

impl Forecaster {
    pub(super) fn predict(self, ctx: PluginContext, all: &mut [Candidate], timer: PluginTimer) {
        let policy = &ctx.features.policy;
        let Some((model, producer)) = self.0.zip(policy.predictors.first()) else { return };
        timer(LOOKUP_STEP, &producer.info);
        // Whether the destination hands its prefill to a helper is not decided yet.
        let has_helpers = !policy.handler.helper_stages.is_empty();
        for candidate in all {
            let Candidate { state, rank, matched, .. } = *candidate;
            let stage = match has_helpers {
                true if state.latency.is_prefiller => Stage::Prefill,
                true => Stage::Whole,
                false => ctx.profile.stage,
            };
            let query = state.query(ctx.features, stage, rank, matched, ctx.now);
            let lane = state.latency.lanes.get(rank.unwrap_or(0));
            let traffic = lane.map(|lane| lane.traffic(ctx.now)).unwrap_or_default();
            candidate.forecast =
                model.forecast(&state.latency.slowness, &model.situation(&query, traffic));
        }
        timer(PREDICTION_STEP, &producer.info);
    }
}

impl EndpointState {
    fn query(
        &self,
        features: &RequestFeatures,
        stage: Stage,
        rank: Option<usize>,
        matched: &[usize],
        now: Instant,
    ) -> Query {
        let uncached = features.uncached_tokens(Some(features.policy.predictors[0].index), matched);
        let prefills = matches!(stage, Stage::Whole | Stage::Prefill);
        let ranks = &self.snapshot.reading.ranks;
        let reading = self.snapshot.fresh(now).map(|all| rank.map_or(all, |at| &ranks[at].reading));
        let external = self.snapshot.external(now).unwrap_or(0) as f64;
        Query {
            prompt_tokens: features.prompt_tokens,
            prefill: prefills.then(|| Work::of(features.prompt_tokens, uncached)),
            max_tokens: features.max_tokens,
            has_handover: matches!(stage, Stage::Prefill | Stage::Decode),
            external_requests: external / rank.map_or(1, |_| ranks.len()) as f64,
            kv_usage: reading.and_then(|reading| reading.kv_usage),
            capacity_tokens: reading.and_then(|reading| reading.capacity_tokens),
            slots: reading.and_then(|reading| reading.slots),
        }
    }
}

impl Scheduler {
    pub(super) fn forecaster(&self, features: &RequestFeatures) -> Forecaster {
        let predicts = features.policy.predictors.iter().any(|producer| producer.predicts);
        Forecaster(predicts.then(|| self.latency_models.of(&features.target_model)))
    }

    /// Makes the forecast for a request that has just been assigned, and counts it on its lane.
    pub(super) fn open_sample(
        &mut self,
        place: Place,
        stage: Stage,
        features: &RequestFeatures,
        matched: &[usize],
        now: Instant,
    ) -> Option<Box<Sample>> {
        if features.policy.predictors.is_empty() || !features.has_body || stage == Stage::Encode {
            return None;
        }
        let model = self.latency_models.of(&features.target_model);
        let state = &mut self.endpoints[place.position];
        let query = state.query(features, stage, place.rank, matched, now);
        let EndpointLatency { slowness, lanes, is_prefiller, .. } = &mut state.latency;
        *is_prefiller = stage == Stage::Prefill;
        let lane = place.rank.unwrap_or(0);
        lanes.resize_with(lanes.len().max(lane + 1), || Lane::new(now));
        lanes[lane].presume_prefills(now, |work| model.prefill_seconds(slowness, work));
        let situation = model.situation(&query, lanes[lane].traffic(now));
        let job = Job {
            id: self.assignments_made,
            prompt_tokens: features.prompt_tokens,
            prefill: query.prefill,
            shows_first_token: features.streams,
        };
        let totals = lanes[lane].start(job, now);
        let timing = Timing { forecast: model.forecast(slowness, &situation), ..Timing::default() };
        Some(Box::new(Sample { timing, situation, job, lane, totals, prefiller_seconds: None }))
    }

    pub(super) fn expect_reply(&mut self, assignment: &mut Assignment, headers: &dyn HeaderLookup) {
        if assignment.sample.is_some() {
            self.complete_sample(assignment, Objectives::of(headers));
        }
    }

    pub(super) fn expect_moved_reply(&mut self, moved: &mut Assignment, before: &Assignment) {
        if let Some((timing, before)) = moved.timing_mut().zip(before.timing()) {
            timing.predicted_in = before.predicted_in;
            self.complete_sample(moved, before.objectives);
        }
    }

    /// Completes a destination's forecast with its prefiller's, and notes the request's objectives.
    fn complete_sample(&mut self, assignment: &mut Assignment, given: Objectives) {
        let Some(sample) = &mut assignment.sample else { return };
        let Timing { forecast, objectives, .. } = &mut sample.timing;
        if let Some(prefill) = assignment.helpers.iter().find_map(|helper| helper.sample.as_ref()) {
            let first_token = prefill.timing.forecast.first_token;
            forecast.whole += first_token - forecast.first_token;
            (forecast.first_token, sample.prefiller_seconds) = (first_token, Some(first_token));
        }
        *objectives = given;
        if let Some((time, state)) = objectives.per_token.zip(self.state_of(&assignment.endpoint)) {
            *state.latency.objectives.entry(time).or_default() += 1;
        }
    }

    pub(super) fn learn_first_token(&mut self, assignment: &mut Assignment, now: Instant) {
        if assignment.sample.is_none() {
            return;
        }
        // A gateway that buffers the reply shows its first token only with its last.
        let features = Arc::clone(&assignment.features);
        let can_teach = assignment.can_teach() && features.streams;
        let seconds = now.saturating_duration_since(assignment.dispatched_at).as_secs_f64();
        let Some((sample, latency, models)) = self.sample_of(assignment) else { return };
        latency.lanes[sample.lane].first_token(sample.job, now);
        sample.timing.first_token = can_teach.then_some(seconds);
        if can_teach && sample.prefiller_seconds.is_none() {
            let situation = sample.situation;
            let model = models.learner_of(&features.target_model);
            model.learn(&mut latency.slowness, &situation, Measure::FirstToken, seconds);
        }
    }

    pub(super) fn close_sample(&mut self, assignment: &mut Assignment, now: Instant) {
        if assignment.sample.is_none() {
            return;
        }
        let (can_teach, features) = (assignment.can_teach(), Arc::clone(&assignment.features));
        let Some((sample, latency, models)) = self.sample_of(assignment) else { return };
        let Sample { timing, situation, job, lane, totals, prefiller_seconds } = *sample;
        latency.lanes[lane].finish(job, now);
        if let Some(time) = timing.objectives.per_token {
            latency.objectives.entry(time).and_modify(|requests| *requests -= 1);
            latency.objectives.retain(|_, requests| *requests > 0);
        }
        let Some((whole, tokens)) = timing.reply.filter(|_| can_teach) else { return };
        let model = models.learner_of(&features.target_model);
        if !latency.is_prefiller {
            model.note_reply(&situation, tokens, features.max_tokens);
        }
        let lane = &mut latency.lanes[lane];
        lane.presume_prefills(now, |work| model.prefill_seconds(&latency.slowness, work));
        let situation = situation.in_hindsight(tokens, lane.company(totals, now));
        let lesson = match (timing.first_token, prefiller_seconds) {
            (Some(_), _) => {
                timing.observed(Measure::PerToken).map(|time| (Measure::PerToken, time))
            }
            (None, None) => Some((Measure::Whole, whole)),
            (None, Some(prefill)) => (tokens > 1 && whole > prefill)
                .then(|| (Measure::PerToken, (whole - prefill) / f64::from(tokens - 1))),
        };
        if let Some((measure, seconds)) = lesson {
            model.learn(&mut latency.slowness, &situation, measure, seconds);
        }
    }

    fn sample_of<'a>(
        &'a mut self,
        assignment: &'a mut Assignment,
    ) -> Option<(&'a mut Sample, &'a mut EndpointLatency, &'a mut Models)> {
        let id = assignment.endpoint.id;
        let state = match self.positions.get(&id) {
            Some(&position) => &mut self.endpoints[position],
            None => self.draining.iter_mut().find(|state| state.endpoint.id == id)?,
        };
        Some((assignment.sample.as_deref_mut()?, &mut state.latency, &mut self.latency_models))
    }
}
