//! A request's latency objectives, and the room that a candidate's forecast leaves under them.

use std::time::Duration;

use super::{Candidate, HeaderLookup, PluginContext, PluginInfo};
use crate::core::latency::Measure;

// The newer name comes first, and wins even when it is empty.
pub const FIRST_TOKEN_SLO: [&str; 2] = ["x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"];
pub const PER_TOKEN_SLO: [&str; 2] = ["x-llm-d-slo-tpot-ms", "x-slo-tpot-ms"];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Objectives {
    pub first_token: Option<Duration>,
    pub per_token: Option<Duration>,
}

impl Objectives {
    /// A value that is not a time above zero is no objective.
    pub fn of(headers: &dyn HeaderLookup) -> Self {
        let [first_token, per_token] = [FIRST_TOKEN_SLO, PER_TOKEN_SLO].map(|names| {
            let text = names.iter().find_map(|name| headers.header(name))?;
            let time = Duration::try_from_secs_f64(text.trim().parse::<f64>().ok()? / 1e3).ok();
            time.filter(|time| !time.is_zero())
        });
        Self { first_token, per_token }
    }
}

/// A `predicted-latency-producer`, by its position in [`Policy::predictors`](super::Policy).
#[derive(Clone, Copy, Debug)]
pub struct PredictorRef(pub usize);

/// One way to hold the forecasts against the objectives.
#[derive(Clone, Debug)]
pub struct PredictorSpec {
    pub info: PluginInfo,
    /// The index that tells how much of a prompt is cached. Only the first producer's is read.
    pub index: usize,
    /// False if it only learns.
    pub predicts: bool,
    pub is_streaming: bool,
    /// Multiplies the objective for the time per token.
    pub buffer_factor: f64,
    /// The label whose value is `prefill` on endpoints that generate no tokens.
    pub role_label: Option<String>,
}

impl PredictorSpec {
    /// What stands for the time to first token.
    pub fn wait_measure(&self) -> Measure {
        if self.is_streaming { Measure::FirstToken } else { Measure::Whole }
    }
}

/// Each objective less its forecast, in seconds. An absent objective counts as zero, so that its
/// headroom still tells the faster of two candidates.
#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    pub first_token: f64,
    /// Zero where the time per token does not count.
    pub per_token: f64,
}

impl Headroom {
    pub fn is_positive(self) -> bool {
        self.first_token >= 0.0 && self.per_token >= 0.0
    }
}

/// The forecasts, as one producer presents them for one request.
#[derive(Clone, Copy)]
pub struct Outlook<'a> {
    spec: &'a PredictorSpec,
    pub objectives: Objectives,
}

impl PredictorRef {
    /// `None` if the producer makes no predictions.
    pub fn outlook(self, ctx: PluginContext<'_>) -> Option<Outlook<'_>> {
        let spec = &ctx.features.policy.predictors[self.0];
        spec.predicts.then(|| Outlook { spec, objectives: Objectives::of(ctx.headers) })
    }
}

impl Outlook<'_> {
    /// The seconds to the first token or, outside streaming mode, to the reply's end.
    pub fn wait(self, candidate: &Candidate) -> f64 {
        candidate.forecast.of(self.spec.wait_measure())
    }

    pub fn headroom(self, candidate: &Candidate) -> Headroom {
        let seconds = |objective: Option<Duration>| objective.unwrap_or_default().as_secs_f64();
        let only_prefills = |label: &String| {
            candidate.endpoint().labels.load().get(label).is_some_and(|role| role == "prefill")
        };
        let per_token = if self.spec.is_streaming
            && !self.spec.role_label.as_ref().is_some_and(only_prefills)
        {
            // The request would slow those that run there, so their objectives bind it too.
            let strictest = candidate.state.latency.strictest_per_token();
            let objective = self.objectives.per_token.min(strictest.or(self.objectives.per_token));
            seconds(objective) * self.spec.buffer_factor - candidate.forecast.per_token
        } else {
            0.0
        };
        Headroom {
            first_token: seconds(self.objectives.first_token) - self.wait(candidate),
            per_token,
        }
    }
}
