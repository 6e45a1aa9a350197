//! Keeps the endpoints that are near the one that runs the request's other stage, if any is.

use crate::core::plugins::{
    prelude::*,
    topology::{LEVELS, Proximity},
};

#[derive(Debug)]
struct Near {
    proximity: Proximity,
    farthest: usize,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Filter> {
    let levels: Vec<_> = LEVELS.into_iter().zip(0..).collect();
    let farthest = parameters.choice("minAffinity", &levels).unwrap_or(0);
    Arc::new(Near { proximity: Proximity::read(parameters, inputs), farthest })
}

impl Observer for Near {}

impl Filter for Near {
    fn narrowing(&self) -> Narrowing {
        Narrowing::Preference
    }

    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        let levels = self.proximity.levels(ctx, candidates);
        let mut are_near = levels.iter().map(|level| level.is_some_and(|at| at <= self.farthest));
        if are_near.clone().any(|is_near| is_near) {
            candidates.retain(|_| are_near.next() == Some(true));
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::core::{plugins::topology::tests::fixture, scheduler::test_support::*};

    fn kept(parameters: &str, peer: &'static str) -> Vec<usize> {
        let mut fixture =
            fixture(&format!("{{type: topology-affinity-filter, parameters: {{{parameters}}}}}"));
        fixture.headers = vec![("x-peer-topology", peer)];
        fixture.kept(prompt(1, 0, 0))
    }

    #[test]
    fn a_worked_example() {
        let (reads, peer) =
            ("peerTopologyHeader: X-Peer-Topology", "host=a,rack=a,zone=a,region=a");
        assert_eq!(kept(reads, peer), [0]);
        assert_eq!(kept(&format!("{reads}, minAffinity: zone"), peer), [0, 1, 2]);
        for (parameters, peer) in
            [("", peer), (reads, "host=x,rack=a"), (reads, "host="), (reads, "")]
        {
            assert_eq!(kept(parameters, peer).len(), 6, "{peer}");
        }
    }
}
