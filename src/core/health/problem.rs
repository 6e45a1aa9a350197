//! What to tell an operator about an endpoint that is not simply healthy.

use std::time::Instant;

use super::{EndpointHealth, Fault, fault::Class};

/// Every `reason` for which an endpoint can be set aside.
pub const REASONS: [&str; 11] = [
    "abandoned",
    "device_lost",
    "errors_in_replies",
    "halted",
    "incomplete_replies",
    "loading",
    "refusals",
    "server_errors",
    "silent",
    "stalled",
    "unreachable",
];

/// One conversation that fails everywhere says nothing about the pool.
const CONVERSATIONS_TO_FAIL_A_POOL: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub state: &'static str,
    /// One of [`REASONS`], if the endpoint is set aside.
    pub reason: Option<&'static str>,
    pub explanation: String,
}

impl Problem {
    pub fn in_use(state: &'static str, explanation: &str) -> Self {
        Self { state, reason: None, explanation: explanation.into() }
    }

    fn aside(state: &'static str, explanation: &str) -> Self {
        Self { reason: Some(state), ..Self::in_use(state, explanation) }
    }
}

impl EndpointHealth {
    /// `None` if the endpoint is healthy.
    pub fn problem(&self, now: Instant) -> Option<Problem> {
        let hung = || Problem::aside("silent", "it answers neither scrapes nor requests");
        match self.halted {
            _ if !self.endpoint.is_reachable() => {
                Some(Problem::aside("unreachable", "it takes no connections"))
            }
            _ if self.endpoint.is_loading() => {
                Some(Problem::aside("loading", "it answers 503 to scrapes and health checks"))
            }
            Some(why) => Some(Problem::aside("halted", &format!("the engine {why}"))),
            None => self.problem_with_replies(now).or_else(|| self.seems_hung().then(hung)),
        }
    }

    /// The problem with its replies, if that is not the one that this returned last time.
    pub fn take_news(&mut self, now: Instant) -> Option<Option<Problem>> {
        let problem = self.problem_with_replies(now);
        let state = problem.as_ref().map(|problem| problem.state);
        let before = std::mem::replace(&mut self.reported_state, state);
        // The scraper reports an outage, and a ramp ends as a matter of course.
        let is_news = before != state && self.is_available();
        (is_news && (before, state) != (Some("returning"), None)).then_some(problem)
    }

    fn problem_with_replies(&self, now: Instant) -> Option<Problem> {
        match self.standing.aside.filter(|aside| aside.is_ejected) {
            Some(aside) => Some(ejected_for(aside.cause)),
            None if self.has_stalled => {
                Some(Problem::aside("stalled", "it has stopped sending tokens to open requests"))
            }
            None => self.standing.rising_share(now).map(|_| {
                Problem::in_use("returning", "a probe succeeded, and its share is rising")
            }),
        }
    }
}

fn ejected_for(cause: Fault) -> Problem {
    Problem { state: "ejected", reason: Some(cause.label()), explanation: cause.explanation() }
}

/// Whether the latest request on every endpoint that may serve has ended in the engine's error.
pub fn is_pool_failing<'a>(pool: impl Iterator<Item = &'a EndpointHealth>) -> bool {
    let mut conversations = Vec::new();
    for health in pool.filter(|health| health.may_serve()) {
        let errors = &health.strikes[Class::Error as usize];
        if errors.len() == 0 {
            return false;
        }
        conversations.extend(errors.conversations().take(CONVERSATIONS_TO_FAIL_A_POOL));
    }
    conversations.sort_unstable();
    conversations.dedup();
    conversations.len() >= CONVERSATIONS_TO_FAIL_A_POOL
}
