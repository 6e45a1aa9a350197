//! Scores endpoints by how near they are to the one that runs the request's other stage.

use crate::core::plugins::{prelude::*, topology::Proximity};

/// Router's score for each level, which follows the bandwidth that a KV transfer has there.
const SCORES: [f64; 4] = [1.0, 0.2, 0.05, 0.02];

#[derive(Debug)]
struct Near(Proximity);

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Scorer> {
    Arc::new(Near(Proximity::read(parameters, inputs)))
}

impl Observer for Near {}

impl Scorer for Near {
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        for (score, level) in scores.iter_mut().zip(self.0.levels(ctx, candidates)) {
            *score = level.map_or(0.0, |level| SCORES[level]);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::core::{plugins::topology::tests::fixture, scheduler::test_support::*};

    #[test]
    fn a_worked_example() {
        let plugin =
            "{type: topology-affinity-scorer, parameters: {peerTopologyHeader: x-peer-topology}}";
        let mut fixture = fixture(plugin);
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [0.0; 6]);
        fixture.headers = vec![("x-peer-topology", "host=a,rack=a,zone=a,region=a")];
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [1.0, 0.2, 0.05, 0.02, 0.0, 0.0]);
    }
}
