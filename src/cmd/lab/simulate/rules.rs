//! Other routers' rules, as scorers that no config can name.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::core::scheduler::{Candidate, IndexRef, Observer, PluginContext, Scorer};

const INDEX: IndexRef = IndexRef(0);

fn prefer_lowest(candidates: &[Candidate], scores: &mut [f64], cost: impl Fn(&Candidate) -> f64) {
    scores.iter_mut().zip(candidates).for_each(|(score, c)| *score = 1.0 / (1.0 + cost(c)));
}

#[derive(Debug, Default)]
pub struct RoundRobin(AtomicUsize);

impl Observer for RoundRobin {}

impl Scorer for RoundRobin {
    fn score(&self, _: PluginContext, _: &[Candidate], scores: &mut [f64]) {
        scores[self.0.fetch_add(1, Relaxed) % scores.len()] = 1.0;
    }
}

#[derive(Debug)]
pub struct LeastRequest;

impl Observer for LeastRequest {}

impl Scorer for LeastRequest {
    fn score(&self, _: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        prefer_lowest(candidates, scores, |candidate| candidate.in_flight().into());
    }
}

/// SGLang's rule: the longest prefix match, unless load is unbalanced or no match is long.
#[derive(Debug)]
pub struct Sglang;

impl Observer for Sglang {}

impl Scorer for Sglang {
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let loads = candidates.iter().map(Candidate::in_flight);
        let (least, most) = (loads.clone().min().unwrap_or(0), loads.max().unwrap_or(0));
        let is_unbalanced = most - least > 64 && f64::from(most) > 1.5 * f64::from(least);
        if is_unbalanced || candidates.iter().all(|c| c.matched_share(ctx, INDEX) <= 0.3) {
            return LeastRequest.score(ctx, candidates, scores);
        }
        prefer_lowest(candidates, scores, |c| 1.0 - c.matched_share(ctx, INDEX));
    }
}

#[derive(Debug)]
pub struct Lmetric;

impl Observer for Lmetric {}

impl Scorer for Lmetric {
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        prefer_lowest(candidates, scores, |candidate| {
            let uncached = candidate.uncached_tokens(ctx, INDEX).max(1);
            let prefill = candidate.backlog_tokens() + u64::from(uncached);
            prefill as f64 * f64::from(candidate.in_flight() + 1)
        });
    }
}
