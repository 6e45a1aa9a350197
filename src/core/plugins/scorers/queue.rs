//! Prefers the fewest waiting, or running, requests, scaled between the pool's extremes.

use crate::core::{plugins::prelude::*, pool::Reading};

#[derive(Debug)]
struct Fewest(fn(&Reading) -> Option<u64>);

pub fn build_waiting(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Scorer> {
    Arc::new(Fewest(|reading| reading.waiting))
}

pub fn build_running(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Scorer> {
    Arc::new(Fewest(|reading| reading.running))
}

impl Observer for Fewest {}

impl Scorer for Fewest {
    fn needs_live_gauges(&self) -> bool {
        true
    }

    fn score(&self, _: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let count = |candidate: &Candidate| candidate.reading.and_then(self.0);
        let known = candidates.iter().filter_map(count);
        let Some((min, max)) = known.clone().min().zip(known.max()) else { return };
        let scaled = |n| if min == max { 1.0 } else { (max - n) as f64 / (max - min) as f64 };
        score_each(candidates, scores, |candidate| count(candidate).map(scaled));
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    #[test]
    fn a_worked_example() {
        let readings = [waiting(2), waiting(4), waiting(10), Reading::default()];
        let mut fixture = Fixture::reading("{type: queue-scorer}", readings);
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [1.0, 0.75, 0.0, 0.0]);

        let running = Reading { running: Some(7), ..waiting(9) };
        let readings = [running.clone(), running, waiting(0)];
        let mut fixture = Fixture::reading("{type: running-requests-size-scorer}", readings);
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [1.0, 1.0, 0.0]);
    }
}
