//! Sends uncached prompts to the endpoint that least recently got one, so that new prefixes spread.

use std::num::NonZeroUsize;

use foldhash::HashMap;
use lru::LruCache;
use parking_lot::Mutex;

use crate::core::{plugins::prelude::*, pool::EndpointId};

#[derive(Debug)]
struct NoHitLru {
    index: IndexRef,
    cold_picks: Mutex<LruCache<EndpointId, ()>>,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Scorer> {
    for key in ["prefixPluginType", "prefixPluginName"] {
        parameters.no_effect(key, "prefixMatchInfoProducerName names the index");
    }
    let size = NonZeroUsize::new(parameters.positive_or("lruSize", 1024) as usize);
    let cold_picks = Mutex::new(LruCache::sparse(size.unwrap_or(NonZeroUsize::MIN)));
    Arc::new(NoHitLru { index: inputs.prefix(parameters), cold_picks })
}

impl NoHitLru {
    fn is_cold(&self, ctx: PluginContext, candidates: &[Candidate]) -> bool {
        candidates.iter().all(|candidate| candidate.matched_tokens(ctx, self.index) == 0)
    }
}

impl Scorer for NoHitLru {
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        if !self.is_cold(ctx, candidates) {
            return scores.fill(0.5);
        }
        // Only candidates are ranked, so endpoints that have left do not push the rest to zero.
        let ages: HashMap<_, _> =
            self.cold_picks.lock().iter().rev().map(|(id, ())| *id).zip(0..).collect();
        let mut order: Vec<_> = (0..candidates.len()).collect();
        order.sort_by_key(|&position| ages.get(&candidates[position].endpoint().id).copied());
        let last_rank = (candidates.len() - 1).max(1) as f64;
        for (rank, position) in order.into_iter().enumerate() {
            scores[position] = 1.0 - rank as f64 / last_rank;
        }
    }
}

impl Observer for NoHitLru {
    fn picked(&self, ctx: PluginContext, candidates: &[Candidate], chosen: &Candidate) {
        if ctx.features.has_body && self.is_cold(ctx, candidates) {
            self.cold_picks.lock().put(chosen.endpoint().id, ());
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    #[test]
    fn a_worked_example() {
        let mut fixture = Fixture::new("[{type: no-hit-lru-scorer}]", 3);
        assert_eq!([1, 2].map(|group| fixture.serve(prompt(group, 2, 0))), [0, 1]);
        assert_eq!(fixture.scores(prompt(3, 2, 0)), [0.5, 0.0, 1.0]);
        assert_eq!(fixture.scores(prompt(1, 2, 1)), [0.5; 3]);
        fixture.serve(prompt(1, 2, 1));
        assert_eq!([3, 4, 5].map(|group| fixture.serve(prompt(group, 2, 0))), [2, 0, 1]);
    }
}
