//! Prefers the emptiest KV cache.

use crate::core::plugins::prelude::*;

#[derive(Debug)]
struct KvCache;

pub fn build(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Scorer> {
    Arc::new(KvCache)
}

impl Observer for KvCache {}

impl Scorer for KvCache {
    fn needs_live_gauges(&self) -> bool {
        true
    }

    fn score(&self, _: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        score_each(candidates, scores, |candidate| Some(1.0 - candidate.reading?.kv_usage?));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::core::scheduler::test_support::*;

    #[test]
    fn a_worked_example_in_which_unknown_and_stale_score_nothing() {
        let readings = [Reading { kv_usage: Some(0.3), ..waiting(0) }, waiting(0)];
        let mut fixture = Fixture::reading("{type: kv-cache-scorer}", readings);
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [0.7, 0.0]);
        fixture.now += Duration::from_secs(3);
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [0.0, 0.0]);
    }
}
