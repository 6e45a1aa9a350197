//! The replies that an endpoint still owes, and when their silence has lasted too long.
//!
//! How long is too long is learned from the pool, with an allowance for the prefill that may be
//! running: while an engine prefills a long prompt, all of its other requests may have to wait.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::Attempt;

const LEAST_PATIENCE: Duration = Duration::from_millis(300);
/// The patience with a stream, until the pool has delivered one.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
/// No prefill is expected to be faster than this, however fast the pool has been.
const FASTEST_EXPECTED_PREFILL: f64 = 1000.0;
/// Cached tokens take some time too.
const CACHED_TOKENS_PER_SECOND: f64 = 20_000.0;
const SEVERAL: usize = 5;
/// A stream that is silent for this long, past every allowance, is worth reporting.
const CONCLUSIVE: Duration = Duration::from_secs(2);
/// An endpoint that has given no token at all for this long has stalled, whatever its peers do.
const STALL_IN_REPLY: Duration = Duration::from_secs(5);
const STALL_BEFORE_REPLY: Duration = Duration::from_secs(30);

/// The longest of the recent samples.
#[derive(Clone, Copy, Debug, Default)]
struct Usual(Option<Duration>);

impl Usual {
    /// A sample counts for at most `cap`, so that one stall does not blind us to the next.
    fn learn(&mut self, sample: Duration, cap: Duration) {
        self.0 = Some(self.0.map_or(sample, |usual| usual.mul_f64(0.98).max(sample.min(cap))));
    }
}

/// How long the pool's replies usually take.
#[derive(Debug, Default)]
pub struct Patience {
    first_token: Usual,
    gap: Usual,
    whole_reply: Usual,
    pub prefill_tokens_per_second: Option<f64>,
}

impl Patience {
    fn for_first_token(&self) -> Duration {
        self.first_token.0.map_or(FIRST_PATIENCE, |usual| (usual * 3).max(LEAST_PATIENCE))
    }

    fn for_next_token(&self) -> Duration {
        self.gap.0.map_or(self.for_first_token(), |usual| (usual * 4).max(LEAST_PATIENCE))
    }

    /// `None` until one has ended, since nothing else tells how long a whole reply takes.
    fn for_whole_reply(&self) -> Option<Duration> {
        self.whole_reply.0.map(|usual| usual.mul_f64(1.25).max(LEAST_PATIENCE))
    }

    fn for_prefill(&self, uncached_tokens: u32, prompt_tokens: u32) -> Duration {
        let learned = self.prefill_tokens_per_second.map_or(f64::MAX, |rate| rate / 4.0);
        // Short prompts make the learned rate far too low, as their time is mostly overhead.
        let rate = learned.clamp(FASTEST_EXPECTED_PREFILL / 2.0, FASTEST_EXPECTED_PREFILL);
        let cached = f64::from(prompt_tokens) / CACHED_TOKENS_PER_SECOND;
        Duration::from_secs_f64(f64::from(uncached_tokens) / rate + cached)
    }

    /// What a prefill should take at the pool's own speed. This is far less than is allowed for it,
    /// so it only ever makes an endpoint a second choice.
    fn likely_prefill(&self, uncached_tokens: u32, allowed: Duration) -> Duration {
        let likely = self.prefill_tokens_per_second.map(|rate| f64::from(uncached_tokens) / rate);
        Duration::from_secs_f64(likely.unwrap_or(f64::MAX).min(allowed.as_secs_f64() / 8.0))
    }

    pub fn learn_first_token(&mut self, attempt: &Attempt, now: Instant) {
        let wait = now.saturating_duration_since(attempt.dispatched_at);
        let prefill = self.for_prefill(attempt.uncached_tokens, attempt.prompt_tokens);
        self.first_token.learn(wait.saturating_sub(prefill), 2 * self.for_first_token());
    }

    pub fn learn_reply(&mut self, attempt: &Attempt, now: Instant) {
        if !attempt.streams {
            let cap = 4 * self.for_whole_reply().unwrap_or_default();
            self.whole_reply.learn(now.saturating_duration_since(attempt.dispatched_at), cap);
        } else if let Some(gap) = attempt.longest_gap().filter(|_| !attempt.may_wait_for_reader()) {
            self.gap.learn(gap, 2 * self.for_next_token());
        }
    }
}

#[derive(Debug)]
struct Debt {
    attempt: Arc<Attempt>,
    /// When it was found overdue, if no token has come since.
    overdue_at: Option<Instant>,
}

/// The open requests on one endpoint, by number.
#[derive(Debug, Default)]
pub(super) struct Debts {
    open: BTreeMap<u64, Debt>,
    /// The latest request to get its first output, and when. Those behind it wait from then.
    advanced: Option<(u64, Instant)>,
}

#[derive(Debug, Default)]
pub(super) struct Review {
    pub newly_overdue: Vec<Arc<Attempt>>,
    /// Whether a token has come for a request that was overdue.
    pub has_resumed: bool,
    /// Whether a stream is so late that no prefill or queue explains it.
    pub is_conclusive: bool,
    /// The latest request that is overdue even if none of the prompts was cached.
    pub latest_surely_overdue: u64,
    pub has_stalled: bool,
    /// Whether the requests since its last delivery have waited long enough to be worth counting.
    pub is_behind: bool,
    /// Whether there are several of those, and the first is all but overdue.
    pub is_late: bool,
}

impl Debts {
    pub fn add(&mut self, attempt: Arc<Attempt>) {
        self.open.insert(attempt.number, Debt { attempt, overdue_at: None });
    }

    pub fn remove(&mut self, number: u64) {
        self.open.remove(&number);
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn is_overdue(&self, number: u64) -> bool {
        self.open.get(&number).is_some_and(|debt| debt.overdue_at.is_some())
    }

    /// Notes a request's first output or its end, and returns whether that was overdue.
    pub fn note_progress(&mut self, number: u64, is_first_output: bool, now: Instant) -> bool {
        if is_first_output {
            self.advanced = Some((number, now));
        }
        self.open.get_mut(&number).is_some_and(|debt| debt.overdue_at.take().is_some())
    }

    /// `has_queue` tells whether the engine says that requests wait in it. A request that was sent
    /// before the one that was last `delivered` whole is no sign that the engine has stalled.
    pub fn review(
        &mut self,
        patience: &mut Patience,
        has_queue: bool,
        delivered: u64,
        now: Instant,
    ) -> Review {
        let (mut prefill, mut cold_prefill, mut latest_token_at) = Default::default();
        let mut most_uncached = 0;
        for Debt { attempt, .. } in self.open.values() {
            let Attempt { uncached_tokens, prompt_tokens, .. } = **attempt;
            latest_token_at = attempt.latest_token_at().max(latest_token_at);
            if attempt.latest_token_at().is_none() {
                prefill = patience.for_prefill(uncached_tokens, prompt_tokens).max(prefill);
                most_uncached = uncached_tokens.max(most_uncached);
                cold_prefill = patience.for_prefill(prompt_tokens, 0).max(cold_prefill);
            }
            patience.gap.0 = patience.gap.0.or(attempt.longest_gap());
        }
        let likely_prefill = patience.likely_prefill(most_uncached, prefill);
        let working_at = latest_token_at.max(self.advanced.map(|(_, at)| at));
        let (mut review, mut unanswered) = (Review::default(), 0);
        for Debt { attempt, overdue_at } in self.open.values_mut() {
            let token_at = attempt.latest_token_at();
            review.has_resumed |= overdue_at.take_if(|at| token_at > Some(*at)).is_some();
            let ahead = self.advanced.filter(|&(number, _)| number < attempt.number);
            let turn_at = if has_queue { working_at } else { ahead.map(|(_, at)| at) };
            let sent_at = attempt.dispatched_at;
            let (since, allowed) = match token_at {
                _ if attempt.may_wait_for_reader() => continue,
                Some(at) => (at, Some(patience.for_next_token())),
                None if attempt.streams => (
                    turn_at.map_or(sent_at, |at| at.max(sent_at)),
                    Some(patience.for_first_token()),
                ),
                None if has_queue => {
                    (turn_at.map_or(sent_at, |at| at.max(sent_at)), patience.for_whole_reply())
                }
                None => (sent_at, patience.for_whole_reply()),
            };
            let silence = now.saturating_duration_since(since);
            let is_unanswered = token_at.is_none() && (ahead.is_some() || self.advanced.is_none());
            let noticeable =
                (allowed.unwrap_or_default() / 8 + 2 * likely_prefill).max(LEAST_PATIENCE / 2);
            review.is_behind |= is_unanswered && silence >= noticeable;
            unanswered += usize::from(is_unanswered);
            review.is_late |= is_unanswered
                && allowed
                    .is_some_and(|allowed| silence >= allowed.mul_f64(0.85) + 4 * likely_prefill);
            let Some(allowed) = allowed.filter(|&allowed| silence >= allowed + prefill) else {
                continue;
            };
            if overdue_at.is_none() {
                *overdue_at = Some(now);
                review.newly_overdue.push(Arc::clone(attempt));
            }
            if silence >= allowed + cold_prefill && attempt.number > delivered {
                review.latest_surely_overdue = attempt.number;
                let idle = now.saturating_duration_since(working_at.unwrap_or(since).max(since));
                let stall = if token_at.is_some() { STALL_IN_REPLY } else { STALL_BEFORE_REPLY };
                review.is_conclusive |= attempt.streams && silence >= CONCLUSIVE;
                review.has_stalled |= attempt.streams && idle >= stall;
            }
        }
        review.is_late &= unanswered >= SEVERAL;
        review
    }
}
