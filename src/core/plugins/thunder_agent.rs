//! `thunder-agent`: lets a named session in only where its history fits, and keeps it there.
//!
//! An admitted session's turns always go. One that has been idle for the lease is paused when
//! another needs its room, and its next turn waits for room on the same endpoint.

mod ledger;
mod metrics;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use ledger::{Ledger, Session};
use metrics::Counters;
use parking_lot::Mutex;

use super::prelude::*;
use crate::core::pool::{Endpoint, EndpointId};

/// A shorter wait is not counted as a delay.
const LEAST_DELAY: Duration = Duration::from_secs(1);
/// Longer times are cut to this, so that they can be added to an instant.
const MOST_SECONDS: f64 = 1e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Admitted,
    Paused,
    New,
}

impl Class {
    fn of(session: Option<Session>) -> Self {
        match session {
            None | Some(Session { home: None, .. }) => Self::New,
            Some(Session { is_paused: true, .. }) => Self::Paused,
            Some(_) => Self::Admitted,
        }
    }
}

#[derive(Debug)]
struct ThunderAgent {
    /// For an endpoint that does not state its own.
    usual_capacity: u64,
    usable_share: f64,
    lease: Duration,
    longest_wait: Option<Duration>,
    memory: Duration,
    ledger: Mutex<Ledger>,
    counters: Mutex<Counters>,
}

pub fn build(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn SessionGate> {
    let time = |seconds: f64| Duration::from_secs_f64(seconds.min(MOST_SECONDS));
    let capacity = parameters.number_or("capacityTokens", 1.0..=f64::MAX, 4_194_304.0);
    let usable_share = parameters.number_or("utilThreshold", f64::MIN_POSITIVE..=1.0, 1.0);
    let lease = parameters.number_or("idleLeaseSeconds", NOT_NEGATIVE, 30.0);
    let longest_wait = parameters.number_or("headWaitStarvationMs", NOT_NEGATIVE, 30_000.0) / 1e3;
    let memory = parameters.number_or("evictionTtlSeconds", POSITIVE, 3600.0);
    if memory <= longest_wait {
        let problem = "must be longer than headWaitStarvationMs, or a session would be forgotten \
                       while it waits";
        parameters.error("evictionTtlSeconds", problem);
    }
    parameters.number("evictionSweepSeconds", POSITIVE);
    parameters.no_effect("evictionSweepSeconds", "a session is forgotten at exactly its lifetime");
    Arc::new(ThunderAgent {
        usual_capacity: capacity as u64,
        usable_share,
        lease: time(lease),
        longest_wait: (longest_wait > 0.0).then(|| time(longest_wait)),
        memory: time(memory),
        ledger: Mutex::default(),
        counters: Mutex::default(),
    })
}

/// The session's size once this turn has started.
fn tokens_with(session: Option<Session>, turn: SessionTurn) -> u64 {
    session.map_or(turn.tokens, |session| session.tokens_with(turn))
}

/// The position of the session's endpoint, if that is a candidate.
fn home_among(session: Option<Session>, candidates: &[Candidate]) -> Option<usize> {
    let home = session?.home?;
    candidates.iter().position(|candidate| candidate.endpoint().id == home)
}

impl ThunderAgent {
    fn capacity_of(&self, endpoint: &Endpoint) -> u64 {
        let stated = endpoint.snapshot().reading.capacity_tokens;
        stated.filter(|&tokens| tokens > 0).unwrap_or(self.usual_capacity)
    }

    /// A whole number, so that sums of tokens are exact.
    fn ceiling_of(&self, endpoint: &Endpoint) -> f64 {
        (self.capacity_of(endpoint) as f64 * self.usable_share).floor()
    }

    /// Negative where admitted sessions have outgrown the ceiling.
    fn free_on(&self, ledger: &Ledger, endpoint: &Endpoint) -> f64 {
        self.ceiling_of(endpoint) - ledger.tokens_on(endpoint.id) as f64
    }

    /// The room that a session needs. One that is over the ceiling fits if it is alone.
    fn need_on(&self, endpoint: &Endpoint, tokens: u64) -> f64 {
        self.ceiling_of(endpoint).min(tokens as f64)
    }

    /// Whether a session would fit, if those whose lease is over were paused.
    fn fits(&self, ledger: &Ledger, endpoint: &Endpoint, tokens: u64, now: Instant) -> bool {
        let mut lacking = self.need_on(endpoint, tokens) - self.free_on(ledger, endpoint);
        lacking <= 0.0
            || ledger.idle_on(endpoint.id, self.lease, now).any(|(_, tokens)| {
                lacking -= tokens as f64;
                lacking <= 0.0
            })
    }

    /// The position of the candidate with the most free room, of those where a session would fit.
    fn roomiest(
        &self,
        ledger: &Ledger,
        candidates: &[Candidate],
        tokens: u64,
        now: Instant,
    ) -> Option<usize> {
        let endpoints = candidates.iter().map(Candidate::endpoint).enumerate();
        let fitting = endpoints.filter(|(_, endpoint)| self.fits(ledger, endpoint, tokens, now));
        let rooms = fitting.map(|(at, endpoint)| (at, self.free_on(ledger, endpoint)));
        rooms.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(at, _)| at)
    }

    /// Pauses idle sessions until the turn has room or none is left, and returns how many.
    fn make_room(
        &self,
        ledger: &mut Ledger,
        turn: SessionTurn,
        on: &Endpoint,
        now: Instant,
    ) -> u64 {
        let session = ledger.session(turn.session);
        let tokens = tokens_with(session, turn);
        let need = match session.filter(|session| session.home == Some(on.id)) {
            Some(session) if !session.is_paused => (tokens - session.tokens()) as f64,
            None if !self.fits(ledger, on, tokens, now) => return 0,
            _ => self.need_on(on, tokens),
        };
        let mut paused = 0;
        while self.free_on(ledger, on) < need {
            let other = ledger.idle_on(on.id, self.lease, now).find(|&(id, _)| id != turn.session);
            let Some((id, _)) = other else { break };
            ledger.pause(id);
            paused += 1;
        }
        paused
    }
}

impl SessionGate for ThunderAgent {
    fn forget(&self, is_member: &dyn Fn(EndpointId) -> bool, now: Instant) {
        let mut ledger = self.ledger.lock();
        ledger.keep_endpoints(is_member);
        ledger.expire(self.memory, now);
    }

    fn judge(
        &self,
        PluginContext { features, now, .. }: PluginContext,
        candidates: &[Candidate],
        since: Instant,
    ) -> Result<(), NoFit> {
        let Some(turn) = features.turn else { return Ok(()) };
        let ledger = self.ledger.lock();
        let session = ledger.session(turn.session);
        let until = self.longest_wait.map(|wait| since + wait);
        if Class::of(session) == Class::Admitted || until.is_some_and(|until| until <= now) {
            return Ok(());
        }
        let home = home_among(session, candidates);
        let allowed = home.map_or(candidates, |at| &candidates[at..=at]);
        let tokens = tokens_with(session, turn);
        match allowed.iter().any(|c| self.fits(&ledger, c.endpoint(), tokens, now)) {
            true => Ok(()),
            false => Err(NoFit { home: home.map(|_| allowed[0].endpoint().id), tokens, until }),
        }
    }

    fn release(&self, turn: Option<SessionTurn>, to: &Endpoint, waited: Duration, now: Instant) {
        let mut ledger = self.ledger.lock();
        let class = turn.map_or(Class::Admitted, |turn| Class::of(ledger.session(turn.session)));
        let mut counters = self.counters.lock();
        counters.pauses += turn.map_or(0, |turn| self.make_room(&mut ledger, turn, to, now));
        counters.releases[class as usize] += 1;
        counters.delayed[class as usize] += u64::from(waited >= LEAST_DELAY);
        counters.forced += u64::from(self.longest_wait.is_some_and(|longest| waited >= longest));
    }

    fn start(&self, turn: SessionTurn, on: &Endpoint, now: Instant) {
        let mut ledger = self.ledger.lock();
        if ledger.session(turn.session).is_some_and(|session| session.is_paused) {
            self.counters.lock().resumes += 1;
        }
        ledger.start(turn, on.id, now);
    }

    fn end(&self, turn: SessionTurn, outcome: Outcome, now: Instant) {
        let total_tokens = match outcome {
            Outcome::Ran { input_tokens: Some(input), output_tokens, .. } => {
                Some(u64::from(input) + u64::from(output_tokens))
            }
            _ => None,
        };
        self.ledger.lock().end(turn, total_tokens.filter(|&tokens| tokens > 0), now);
    }

    fn series(&self, members: &[Arc<Endpoint>], now: Instant) -> Vec<PluginMetric> {
        let mut ledger = self.ledger.lock();
        ledger.expire(self.memory, now);
        let endpoints = members.iter().map(|endpoint| (&**endpoint, self.capacity_of(endpoint)));
        metrics::series(&self.counters.lock(), &ledger, endpoints)
    }
}

impl Scorer for ThunderAgent {
    /// Gives 1 to the session's endpoint or, if it has none, to where the gate found it room.
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let Some(turn) = ctx.features.turn else { return };
        let ledger = self.ledger.lock();
        let session = ledger.session(turn.session);
        let best = home_among(session, candidates).or_else(|| {
            ctx.gated_since?;
            self.roomiest(&ledger, candidates, tokens_with(session, turn), ctx.now)
        });
        best.into_iter().for_each(|at| scores[at] = 1.0);
    }
}

impl Detector for ThunderAgent {
    /// Saturation would stop the admitted sessions too, and only their ending makes room.
    fn saturation_of(&self, _: PluginContext, _: &Candidate, _: bool) -> f64 {
        0.0
    }
}

impl Filter for ThunderAgent {
    fn filter(&self, _: PluginContext, _: &mut Vec<Candidate>, _: &mut Rng) {}
}

impl Observer for ThunderAgent {}
