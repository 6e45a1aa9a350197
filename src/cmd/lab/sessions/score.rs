//! Sums up one run of sessions.

use std::{collections::VecDeque, time::Duration};

use super::Plan;
use crate::cmd::lab::failures::Failures;
use crate::core::payload::Usage;

/// So many turns in a row stand for a task.
const TASK_TURNS: usize = 20;

/// One successful request. Times run from when it was sent.
#[derive(Clone, Copy, Debug)]
pub struct Served {
    /// `None` unless the reply was streamed and had output.
    pub first_token: Option<Duration>,
    pub whole: Duration,
    pub usage: Usage,
}

impl Served {
    pub fn per_token(&self) -> Option<Duration> {
        (self.whole - self.first_token?).checked_div(self.usage.output?.checked_sub(1)?)
    }
}

/// A client's latest session, and when it sent its latest turns of that.
#[derive(Clone, Debug, Default)]
struct Streak {
    session: u64,
    sent: VecDeque<Duration>,
}

#[derive(Debug)]
pub struct Score {
    from: Duration,
    until: Duration,
    last_end: Duration,
    streaks: Vec<Streak>,
    /// The turns that ended in the measured time.
    pub in_time: Vec<Served>,
    /// Those that were open at its end. Their waits count, or a policy could hide its longest.
    pub late: Vec<Served>,
    pub tasks: Vec<Duration>,
    pub failures: Failures,
}

impl Score {
    pub fn new(plan: &Plan, clients: usize) -> Self {
        Self {
            from: plan.measure_after,
            until: plan.duration,
            last_end: Duration::ZERO,
            streaks: vec![Streak::default(); clients],
            in_time: Vec::new(),
            late: Vec::new(),
            tasks: Vec::new(),
            failures: Failures::default(),
        }
    }

    /// Counts a turn that ends `now`.
    pub fn add(&mut self, client: usize, session: u64, now: Duration, end: Result<Served, String>) {
        self.last_end = now;
        let streak = &mut self.streaks[client];
        if streak.session != session || end.is_err() {
            *streak = Streak { session, sent: VecDeque::new() };
        }
        let served = match end {
            Ok(served) => served,
            Err(cause) => return self.failures.add(cause),
        };
        streak.sent.push_back(now.saturating_sub(served.whole));
        let began = (streak.sent.len() == TASK_TURNS).then(|| streak.sent.pop_front()).flatten();
        if now >= self.from {
            self.tasks.extend(began.map(|began| now - began));
            if now <= self.until { &mut self.in_time } else { &mut self.late }.push(served);
        }
    }

    pub fn cut_short(&mut self, now: Duration) {
        self.until = self.until.min(now);
    }

    pub fn measured_time(&self) -> Duration {
        let end = if self.until == Duration::MAX { self.last_end } else { self.until };
        end.saturating_sub(self.from)
    }

    pub fn served(&self) -> impl Iterator<Item = &Served> {
        self.in_time.iter().chain(&self.late)
    }
}
