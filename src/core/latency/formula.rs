//! How long an engine that batches continuously takes over a request, given what its work costs.
//!
//! Each step of the engine makes one token for every running request, and takes longer for each of
//! them and for their contexts. Prefills run in order of arrival, and hold up those steps.

use super::{Company, Forecast, Guess, Traffic, Work};

/// The numbers that are learned. Those up to `HandoverToken` are seconds, and the rest are factors.
#[derive(Clone, Copy)]
enum Cost {
    /// The network and the server's front end.
    Overhead,
    /// Reading and tokenizing, which a cached token needs too.
    PromptToken,
    PrefillToken,
    AttentionPair,
    Step,
    StepRequest,
    StepContextToken,
    /// Moving one token's KV blocks between engines.
    HandoverToken,
    /// The rest of the current step, and the request's own.
    StepsToFirstToken,
    /// Above 1, since later arrivals join the same step.
    QueuedPrefills,
    /// A queue that is already later than it should be tends to stay so.
    OverduePrefills,
    /// Near 1 if the widest batch so far is the engine's limit, and near 0 if it is not.
    FullBatch,
    FullCache,
    /// What a token takes, in steps, before any prefills are foretold.
    StepsPerToken,
    /// How well the prefills lately sent to this engine foretell those during the reply.
    RecentPrefills,
    /// The same for those sent to any engine of the model.
    UsualPrefills,
    /// How much of the batch that a request finds, and of the usual one, it will have beside it.
    OwnBatch,
    UsualBatch,
}
use Cost::*;

pub const COSTS: usize = UsualBatch as usize + 1;
/// The numbers before this one describe the engine, and the others its traffic.
pub const ENGINE_COSTS: usize = StepsPerToken as usize;

/// On other hardware, all the times are off together.
const fn time(value: f64) -> Guess {
    Guess { value, doubt: 1.0, shared_doubt: 2.0 }
}

const fn factor(value: f64, doubt: f64) -> Guess {
    Guess { value, doubt, shared_doubt: 0.0 }
}

/// Round figures for a model of middling size on one GPU.
pub const GUESSES: [Guess; COSTS] = {
    let mut guesses = [time(0.0); COSTS];
    guesses[Overhead as usize] = time(5e-3);
    guesses[PromptToken as usize] = time(5e-7);
    guesses[PrefillToken as usize] = time(6e-5);
    guesses[AttentionPair as usize] = time(2e-9);
    guesses[Step as usize] = time(1e-2);
    guesses[StepRequest as usize] = time(1e-4);
    guesses[StepContextToken as usize] = time(5e-8);
    guesses[HandoverToken as usize] = time(5e-6);
    guesses[StepsToFirstToken as usize] = factor(1.5, 0.3);
    guesses[QueuedPrefills as usize] = factor(1.0, 0.3);
    guesses[OverduePrefills as usize] = factor(0.5, 0.5);
    guesses[FullBatch as usize] = factor(0.05, 1.5);
    guesses[FullCache as usize] = factor(0.5, 1.0);
    guesses[StepsPerToken as usize] = factor(1.0, 0.5);
    guesses[RecentPrefills as usize] = factor(0.3, 0.7);
    guesses[UsualPrefills as usize] = factor(0.5, 0.7);
    guesses[OwnBatch as usize] = factor(0.7, 0.5);
    guesses[UsualBatch as usize] = factor(0.3, 0.7);
    guesses
};

/// What a model's requests have lately been, and have found.
#[derive(Clone, Copy, Debug)]
pub struct Usual {
    /// A geometric mean, which a few long replies do not sway.
    pub reply_tokens: f64,
    rate: Work,
    requests: f64,
    context_tokens: f64,
}

impl Usual {
    pub const GUESS: Self =
        Self { reply_tokens: 200.0, rate: Work::NONE, requests: 0.0, context_tokens: 0.0 };

    pub fn follow(&mut self, traffic: &Traffic, reply_tokens: f64, weight: f64) {
        self.reply_tokens *= (reply_tokens / self.reply_tokens).powf(weight);
        self.requests += weight * (traffic.requests - self.requests);
        self.context_tokens += weight * (traffic.context_tokens - self.context_tokens);
        self.rate = self.rate.times(1.0 - weight).plus(traffic.rate.times(weight));
    }
}

/// All that is known of a request and an endpoint before the request is sent.
#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub prompt_tokens: f64,
    pub prefill: Work,
    pub reply_tokens: f64,
    /// Whether the prompt's KV blocks pass between two engines.
    pub has_handover: bool,
    pub traffic: Traffic,
    /// Other clients' part of that traffic.
    pub external_requests: f64,
    pub usual: Usual,
    /// By what share the request would overfill the widest batch, and the KV cache.
    pub batch_excess: f64,
    pub cache_excess: f64,
    /// Set only in hindsight, when it takes the place of what the traffic foretold.
    pub company: Option<Company>,
}

impl Situation {
    pub fn in_hindsight(self, reply_tokens: u32, company: Option<Company>) -> Self {
        let company = company.map(|ours| Company {
            requests: ours.requests + self.external_requests,
            context_tokens: ours.context_tokens + self.external_requests * self.prompt_tokens,
            ..ours
        });
        Self { reply_tokens: reply_tokens.max(1).into(), company, ..self }
    }
}

/// One model's costs on one endpoint.
#[derive(Clone, Copy)]
pub struct Formula<'a> {
    pub costs: &'a [f64; COSTS],
    /// How many times as long as usual the endpoint takes to prefill, and to decode.
    pub slowness: [f64; 2],
}

impl Formula<'_> {
    pub fn forecast(self, situation: &Situation) -> Forecast {
        let (first_token, per_token) = (self.first_token(situation), self.per_token(situation));
        let whole = first_token + (situation.reply_tokens - 1.0) * per_token;
        Forecast { first_token, per_token, whole }
    }

    pub fn prefill_seconds(self, Work { tokens, pairs }: Work) -> f64 {
        self.slowness[0] * (self.cost(PrefillToken) * tokens + self.cost(AttentionPair) * pairs)
    }

    fn first_token(self, situation: &Situation) -> f64 {
        let Situation { prompt_tokens, traffic, batch_excess, cache_excess, .. } = *situation;
        let step = self.step_seconds(traffic.requests, traffic.context_tokens);
        let ahead = self.prefill_seconds(traffic.queued) - traffic.queued_seconds;
        let overdue = -ahead - 2.0 * step;
        // Room is made only as other replies end.
        let excess = self.cost(FullBatch) * batch_excess + self.cost(FullCache) * cache_excess;
        let handover = if situation.has_handover { self.cost(HandoverToken) } else { 0.0 };
        self.cost(Overhead)
            + (self.cost(PromptToken) + handover) * prompt_tokens
            + self.cost(QueuedPrefills) * ahead.max(0.0)
            + self.cost(OverduePrefills) * overdue.max(0.0)
            + (self.cost(StepsToFirstToken) + excess * situation.usual.reply_tokens) * step
            + self.prefill_seconds(situation.prefill)
    }

    fn per_token(self, situation: &Situation) -> f64 {
        let Situation { prompt_tokens, reply_tokens, traffic, usual, .. } = situation;
        if let Some(Company { requests, context_tokens, prefills }) = situation.company {
            let held_up = self.prefill_seconds(prefills) / (reply_tokens - 1.0).max(1.0);
            return self.step_seconds(requests, context_tokens) + held_up;
        }
        let prefilling = self.cost(RecentPrefills) * self.prefill_seconds(traffic.rate)
            + self.cost(UsualPrefills) * self.prefill_seconds(usual.rate);
        let blend = |own, usual| self.cost(OwnBatch) * own + self.cost(UsualBatch) * usual;
        let step = self.step_seconds(
            blend(traffic.requests, usual.requests) + 1.0,
            blend(traffic.context_tokens, usual.context_tokens) + prompt_tokens,
        );
        step * (self.cost(StepsPerToken) + prefilling)
    }

    fn step_seconds(self, requests: f64, context_tokens: f64) -> f64 {
        let batch =
            self.cost(StepRequest) * requests + self.cost(StepContextToken) * context_tokens;
        self.slowness[1] * (self.cost(Step) + batch)
    }

    fn cost(self, cost: Cost) -> f64 {
        self.costs[cost as usize]
    }
}
