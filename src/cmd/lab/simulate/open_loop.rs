//! Plays requests that arrive at a rate, whether or not earlier ones have ended.

use std::time::Duration;

use super::{
    contender::Contender,
    fleet::FleetFlags,
    run::{End, Run},
    slo::{Slo, tolerated_misses},
};
use crate::cmd::lab::workload::Workload;
use crate::core::scheduler::Timing;

pub struct Scenario {
    pub name: String,
    pub workload: Workload,
    pub requests: usize,
    /// The leading share of the requests that is left out of the results.
    pub warm_up_share: f64,
    pub fleet: FleetFlags,
    pub slo: Slo,
    /// Whether requests state the objectives in their headers.
    pub states_slo: bool,
}

/// Totals over the requests after the warm-up.
#[derive(Debug, Default)]
pub struct Results {
    pub judged: usize,
    /// Requests that were too slow or were refused.
    pub missed: usize,
    pub refused: usize,
    pub first_tokens: Vec<Duration>,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    /// Empty unless the policy predicts latency.
    pub timings: Vec<Timing>,
}

impl Scenario {
    pub fn run(&self, contender: &Contender, rate: f64, seed: u64) -> Results {
        let mut run = Run::new(self.fleet, contender, seed);
        run.timings = Some(Vec::new());
        self.play(run, rate, seed, usize::MAX)
    }

    pub fn meets_objective(&self, run: Run, rate: f64, seed: u64) -> bool {
        let tolerated = tolerated_misses(self.requests - self.warm_up());
        self.play(run, rate, seed, tolerated).missed <= tolerated
    }

    fn warm_up(&self) -> usize {
        (self.requests as f64 * self.warm_up_share) as usize
    }

    /// Stops early once more than `tolerated` requests have missed the objective.
    fn play(&self, mut run: Run, rate: f64, seed: u64, tolerated: usize) -> Results {
        run.state_objectives(self.states_slo.then_some(self.slo));
        let requests = self.workload.requests(rate, seed).take(self.requests);
        let (mut requests, mut results) = (requests.enumerate().peekable(), Results::default());
        while results.missed <= tolerated {
            match run.next_end(requests.peek().map_or(Duration::MAX, |(_, next)| next.at)) {
                Some((number, _)) if number < self.warm_up() => {}
                Some((_, end)) => results.add(end, self.slo),
                None => match requests.next() {
                    Some((number, request)) => run.send(request.at, number, &request, None),
                    None => break,
                },
            }
        }
        let judged = run.timings.iter().flatten().filter(|(number, _)| *number >= self.warm_up());
        Results { timings: judged.map(|&(_, timing)| timing).collect(), ..results }
    }
}

impl Results {
    fn add(&mut self, end: End, slo: Slo) {
        self.judged += 1;
        self.missed += usize::from(!end.is_ok_and(|served| slo.is_met_by(&served)));
        let Ok(served) = end else { return self.refused += 1 };
        self.first_tokens.extend(served.first_token);
        self.prompt_tokens += u64::from(served.usage.input.unwrap_or(0));
        self.cached_tokens += u64::from(served.usage.cached.unwrap_or(0));
    }
}
