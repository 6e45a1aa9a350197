//! The objective that requests are judged by.

use std::time::Duration;

use crate::cmd::lab::sessions::Served;

/// This share of the requests must meet the objective.
const ATTAINMENT: f64 = 0.9;
/// A shorter reply is given as much time as one of this length.
const LEAST_JUDGED_TOKENS: u32 = 20;

#[derive(Clone, Copy, Debug)]
pub struct Slo {
    pub first_token: Duration,
    pub per_token: Duration,
}

impl Slo {
    pub fn is_met_by(self, served: &Served) -> bool {
        let wait = served.first_token.unwrap_or(served.whole);
        let later_tokens = served.usage.output.unwrap_or(1).saturating_sub(1);
        let pace = (served.whole - wait) / later_tokens.max(LEAST_JUDGED_TOKENS);
        wait <= self.first_token && pace <= self.per_token
    }
}

pub fn tolerated_misses(requests: usize) -> usize {
    requests - (requests as f64 * ATTAINMENT).ceil() as usize
}
