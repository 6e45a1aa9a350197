//! Predicts a request's time to first token and time per token, and learns them from the replies.
//!
//! `formula` gives those times from a few costs, such as that of prefilling a token. Each model
//! has its [`ModelCosts`], and each endpoint a [`Slowness`] that scales them. A reply's error is shared
//! between the two by how unsure each is.

mod formula;
mod kalman;
mod lane;
#[cfg(test)]
mod tests;

pub use formula::Situation;
use formula::{COSTS, ENGINE_COSTS, Formula, GUESSES, Usual};
use kalman::{Estimate, Guess};
pub use lane::{Company, Job, Lane, Totals, Traffic, Work};

/// An observation's variance is this times its error, and at least this times the least error.
/// So an outlier pulls no harder than a small miss, and the estimate follows the median.
const NOISE: f64 = 0.3;
const LEAST_ERROR: f64 = 0.05;
/// How far each observation takes a model's costs back to their first guesses. Without this, a cost
/// that the traffic has long not needed would sink too low to be learned again.
const COST_FADING: f64 = 2e-5;
/// The variance that each observation adds to an endpoint's slowness.
const SLOWNESS_DRIFT: f64 = 2e-5;
/// The same for the numbers that foretell a reply's company, which change with the load.
const TRAFFIC_DRIFT: f64 = 1e-4;
/// An endpoint whose errors lean one way by more than this has changed its speed.
const CHANGE_BIAS: f64 = 0.3;
const CHANGE_DRIFT: f64 = 0.15;
/// The weight of one error in that bias, and the most that it counts for.
const BIAS_WEIGHT: f64 = 0.15;
const MOST_BIAS: f64 = 0.5;
/// The weight of one request in what is usual for its model.
const USUAL_WEIGHT: f64 = 0.02;
/// Slowness fades this many times slower than other evidence, since a quiet pool has few replies.
const SLOWNESS_MEMORY: f64 = 20.0;
const SLOWNESS: [Guess; 2] = [Guess { value: 1.0, doubt: 0.1, shared_doubt: 0.2 }; 2];

/// In seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Forecast {
    pub first_token: f64,
    pub per_token: f64,
    pub whole: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    FirstToken,
    PerToken,
    Whole,
}

impl Measure {
    pub const ALL: [Self; 3] = [Self::FirstToken, Self::PerToken, Self::Whole];

    pub fn name(self) -> &'static str {
        ["ttft", "tpot", "e2e"][self as usize]
    }
}

impl Forecast {
    pub fn of(self, measure: Measure) -> f64 {
        [self.first_token, self.per_token, self.whole][measure as usize]
    }
}

/// How many times as long as others an endpoint takes to prefill, and to decode.
#[derive(Clone, Debug)]
pub struct Slowness {
    factors: Estimate<2>,
    /// The recent mean error of each measure.
    biases: [f64; Measure::ALL.len()],
}

impl Default for Slowness {
    fn default() -> Self {
        Self { factors: Estimate::new(&SLOWNESS), biases: Default::default() }
    }
}

impl Slowness {
    /// Without this, an endpoint that was slow once might never get the request that clears it.
    pub fn fade(&mut self, kept: f64) {
        self.factors.fade(kept.powf(1.0 / SLOWNESS_MEMORY));
    }
}

/// A request, and the gauges of the engine that would get it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Query {
    pub prompt_tokens: u32,
    /// `None` if another engine prefills it.
    pub prefill: Option<Work>,
    pub max_tokens: Option<u32>,
    pub has_handover: bool,
    /// Other clients' requests.
    pub external_requests: f64,
    pub kv_usage: Option<f64>,
    pub capacity_tokens: Option<u64>,
    /// The most requests that it runs at once, if it says so.
    pub slots: Option<u64>,
}

/// What has been learned of one model.
#[derive(Clone, Debug)]
pub struct ModelCosts {
    costs: Estimate<COSTS>,
    usual: Usual,
    /// The share of the replies to requests with a token limit that reached it.
    share_at_limit: f64,
    replies: u32,
}

impl Default for ModelCosts {
    fn default() -> Self {
        Self {
            costs: Estimate::new(&GUESSES),
            usual: Usual::GUESS,
            share_at_limit: 0.0,
            replies: 0,
        }
    }
}

impl ModelCosts {
    /// A new model, which starts from this one's costs but is unsure of them.
    pub fn successor(&self) -> Self {
        let mut successor = Self::default();
        successor.costs.values = self.costs.values;
        successor
    }

    pub fn situation(&self, query: &Query, mut traffic: Traffic) -> Situation {
        let prompt_tokens = f64::from(query.prompt_tokens);
        traffic.requests += query.external_requests;
        traffic.context_tokens += query.external_requests * prompt_tokens;
        let prefill = query.prefill.unwrap_or_default();
        let cache_excess =
            query.kv_usage.zip(query.capacity_tokens).map_or(0.0, |(usage, size)| {
                (usage + (traffic.queued.tokens + prefill.tokens) / size.max(1) as f64 - 1.0)
                    .max(0.0)
            });
        let only_prefills = query.has_handover && query.prefill.is_some();
        let batch_excess = match query.slots.map_or(traffic.widest_batch, |slots| slots as f64) {
            widest if widest == 0.0 || only_prefills => 0.0,
            widest => ((traffic.requests + 1.0) / widest - 1.0).max(0.0),
        };
        let Self { usual, share_at_limit, .. } = *self;
        // A limit foretells a reply's length only as far as replies run up to their limits.
        let limit = if only_prefills { Some(1) } else { query.max_tokens };
        let reply_tokens = limit.map_or(usual.reply_tokens, |limit| {
            let (limit, free) = (f64::from(limit.max(1)), usual.reply_tokens);
            if limit > free { free * (limit / free).powf(share_at_limit) } else { limit }
        });
        let has_handover = query.has_handover;
        Situation {
            prompt_tokens,
            prefill,
            reply_tokens,
            has_handover,
            traffic,
            external_requests: query.external_requests,
            usual,
            batch_excess,
            cache_excess,
            company: None,
        }
    }

    pub fn forecast(&self, slowness: &Slowness, situation: &Situation) -> Forecast {
        Formula { costs: &self.costs.values, slowness: slowness.factors.values }.forecast(situation)
    }

    pub fn prefill_seconds(&self, slowness: &Slowness, work: Work) -> f64 {
        Formula { costs: &self.costs.values, slowness: slowness.factors.values }
            .prefill_seconds(work)
    }

    /// Learns what is usual from a reply that was delivered in full.
    pub fn note_reply(&mut self, situation: &Situation, tokens: u32, max_tokens: Option<u32>) {
        self.replies = self.replies.saturating_add(1);
        let weight = USUAL_WEIGHT.max(1.0 / f64::from(self.replies));
        self.usual.follow(&situation.traffic, tokens.max(1).into(), weight);
        if let Some(limit) = max_tokens {
            self.share_at_limit += weight * (f64::from(tokens >= limit) - self.share_at_limit);
        }
    }

    /// The error is that of today's costs, so that replies which were awaited together do not each
    /// correct the same mistake.
    ///
    /// An engine is judged by the company that a reply really had. Judged by what was foretold, one
    /// that got a burst would seem slow, be shunned, then seem fast, and get the next burst.
    pub fn learn(
        &mut self,
        slowness: &mut Slowness,
        situation: &Situation,
        measure: Measure,
        seconds: f64,
    ) {
        self.learn_engine(slowness, situation, measure, seconds);
        if situation.company.is_some() {
            let foretold = Situation { company: None, ..*situation };
            self.learn_traffic(slowness, &foretold, measure, seconds);
        }
    }

    fn learn_traffic(
        &mut self,
        slowness: &Slowness,
        situation: &Situation,
        measure: Measure,
        seconds: f64,
    ) {
        let known = self.costs.values;
        let predict = |tried: &[f64; COSTS]| {
            let mut costs = *tried;
            costs[..ENGINE_COSTS].copy_from_slice(&known[..ENGINE_COSTS]);
            let formula = Formula { costs: &costs, slowness: slowness.factors.values };
            formula.forecast(situation).of(measure)
        };
        let error = (seconds / predict(&known)).ln();
        if error.is_finite() {
            let influence = self.costs.influence(predict);
            self.costs.correct(&influence, error, influence.variance() + noise_of(error));
            self.costs.unsettle(&influence, TRAFFIC_DRIFT);
        }
    }

    fn learn_engine(
        &mut self,
        slowness: &mut Slowness,
        situation: &Situation,
        measure: Measure,
        seconds: f64,
    ) {
        let predict =
            |costs: &_, slowness| Formula { costs, slowness }.forecast(situation).of(measure);
        let (costs, factors) = (&mut self.costs, &mut slowness.factors);
        let error = (seconds / predict(&costs.values, factors.values)).ln();
        if !error.is_finite() {
            return;
        }
        let of_costs = costs.influence(|costs| predict(costs, factors.values));
        let of_factors = factors.influence(|&factors| predict(&costs.values, factors));
        let variance = of_costs.variance() + of_factors.variance() + noise_of(error);

        let bias = &mut slowness.biases[measure as usize];
        *bias += BIAS_WEIGHT * (error.clamp(-MOST_BIAS, MOST_BIAS) - *bias);
        let change = CHANGE_DRIFT * (bias.abs() - CHANGE_BIAS).max(0.0);
        costs.correct(&of_costs, error, variance);
        costs.fade(1.0 - COST_FADING);
        factors.correct(&of_factors, error, variance);
        factors.unsettle(&of_factors, SLOWNESS_DRIFT + change);
    }
}

fn noise_of(error: f64) -> f64 {
    NOISE * error.abs().max(LEAST_ERROR)
}
