//! Scores the waiting queue against a fixed threshold.

use crate::core::plugins::prelude::*;

#[derive(Debug)]
struct LoadAware {
    threshold: f64,
}

pub fn build(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Scorer> {
    Arc::new(LoadAware { threshold: parameters.positive_or("threshold", 128) as f64 })
}

impl Observer for LoadAware {}

impl Scorer for LoadAware {
    fn needs_live_gauges(&self) -> bool {
        true
    }

    fn score(&self, _: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        score_each(candidates, scores, |c| {
            Some(0.5 * (1.0 - c.reading?.waiting? as f64 / self.threshold))
        });
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    #[test]
    fn a_worked_example() {
        let plugin = "{type: load-aware-scorer, parameters: {threshold: 10}}";
        let mut fixture = Fixture::reading(plugin, [waiting(0), waiting(4), waiting(50)]);
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [0.5, 0.3, 0.0]);
    }
}
