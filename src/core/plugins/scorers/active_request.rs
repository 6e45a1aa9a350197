//! Prefers the fewest of our own requests in flight.

use crate::core::plugins::prelude::*;

#[derive(Debug)]
struct ActiveRequest {
    idle_threshold: u64,
    max_busy_score: f64,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Scorer> {
    parameters.no_effect("requestTimeout", "a request counts for as long as its stream lasts");
    inputs.load(parameters);
    Arc::new(ActiveRequest {
        idle_threshold: parameters.positive_or("idleThreshold", 0),
        max_busy_score: parameters.number_or("maxBusyScore", SHARE, 1.0),
    })
}

impl Observer for ActiveRequest {}

impl Scorer for ActiveRequest {
    fn score(&self, _: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let most = candidates.iter().map(Candidate::in_flight).max().unwrap_or(0);
        score_each(candidates, scores, |candidate| match candidate.in_flight() {
            count if u64::from(count) <= self.idle_threshold => Some(1.0),
            count => Some(self.max_busy_score * f64::from(most - count) / f64::from(most)),
        });
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    #[test]
    fn a_worked_example() {
        let plugins =
            "[{type: active-request-scorer, parameters: {idleThreshold: 1, maxBusyScore: 0.5}}]";
        let mut fixture = Fixture::new(plugins, 3);
        fixture.occupy(&[1, 2, 8]);
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [1.0, 0.375, 0.0]);
    }

    #[test]
    fn r10_a_burst_is_spread() {
        let mut fixture = Fixture::new("[{type: active-request-scorer}]", 4);
        (0..64).for_each(|request| drop(fixture.send(prompt(request, 0, 0))));
        assert_eq!(fixture.in_flight(), [16; 4]);
    }
}
