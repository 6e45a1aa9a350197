//! How far to believe the index about one endpoint, given the hits that the engine reports.

use std::mem;

use crate::core::pool::Reading;

/// Our token counts are estimates, so an engine may report this share of them and be believed.
const TOLERATED_SHARE: f64 = 0.6;
/// Each endpoint starts with this much evidence that the index is right.
const PRIOR_TOKENS: f64 = 10_000.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Prediction {
    pub cached_tokens: f64,
    pub prompt_tokens: f64,
}

#[derive(Debug, Default)]
pub struct IndexConfidence {
    predicted: f64,
    reported: f64,
    /// The engine's hits and queries, when they last moved.
    counters: Option<(u64, u64)>,
    /// Scrapes lag, so a prediction is judged only when the counters have moved twice since.
    recent: Prediction,
    older: Prediction,
    is_caching_off: bool,
}

impl IndexConfidence {
    /// From 0 to 1: how much of a match to count.
    pub fn share(&self) -> f64 {
        let expected = TOLERATED_SHARE * self.predicted;
        match self.is_caching_off {
            true => 0.0,
            false => ((self.reported + PRIOR_TOKENS) / (expected + PRIOR_TOKENS)).min(1.0),
        }
    }

    /// A request has ended. Its reply's own count serves where the engine has no counters.
    pub fn add(&mut self, prediction: Prediction, cached_tokens: Option<u32>) {
        if self.counters.is_some() {
            self.recent.cached_tokens += prediction.cached_tokens;
            self.recent.prompt_tokens += prediction.prompt_tokens;
        } else if let Some(tokens) = cached_tokens {
            self.predicted += prediction.cached_tokens;
            self.reported += f64::from(tokens);
        }
    }

    /// Counters that stand still are no evidence.
    pub fn read(&mut self, reading: &Reading) {
        self.is_caching_off = reading.is_prefix_caching_off;
        let counters = reading.prefix_hits.zip(reading.prefix_queries);
        let Some((now, before)) = counters.zip(mem::replace(&mut self.counters, counters)) else {
            return;
        };
        if now.1 > before.1 {
            let judged = mem::replace(&mut self.older, mem::take(&mut self.recent));
            let (hits, queries) =
                (now.0.saturating_sub(before.0) as f64, (now.1 - before.1) as f64);
            self.predicted += judged.cached_tokens;
            // Old vLLMs count blocks, which spoils the first; other clients dilute the second.
            self.reported += hits.max(hits / queries * judged.prompt_tokens);
        }
    }

    pub fn fade(&mut self, kept: f64) {
        (self.predicted, self.reported) = (self.predicted * kept, self.reported * kept);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL_BUT_A_TENTH: Prediction = Prediction { cached_tokens: 9e4, prompt_tokens: 1e5 };

    /// After 11 such requests, each followed by a scrape whose counters rose by this much.
    fn share_after(hits: u64, queries: u64) -> f64 {
        let mut confidence = IndexConfidence::default();
        for step in 0..=11 {
            let (prefix_hits, prefix_queries) = (Some(step * hits), Some(step * queries));
            confidence.read(&Reading { prefix_hits, prefix_queries, ..Reading::default() });
            confidence.add(ALL_BUT_A_TENTH, None);
        }
        (confidence.share() * 100.0).round() / 100.0
    }

    #[test]
    fn only_far_fewer_hits_than_predicted_lower_the_confidence() {
        assert_eq!(share_after(0, 100_000), 0.02);
        assert_eq!(share_after(20_000, 100_000), 0.42);
        let (longer_tokens, in_blocks) = ((60_000, 67_000), (5_600, 6_250));
        let (with_other_clients, frozen) = ((90_000, 900_000), (0, 0));
        for (hits, queries) in [longer_tokens, in_blocks, with_other_clients, frozen] {
            assert_eq!(share_after(hits, queries), 1.0, "{hits} of {queries}");
        }
    }

    #[test]
    fn replies_serve_where_there_are_no_counters_and_evidence_fades() {
        let mut confidence = IndexConfidence::default();
        confidence.add(ALL_BUT_A_TENTH, None);
        assert_eq!(confidence.share(), 1.0);
        confidence.add(ALL_BUT_A_TENTH, Some(6000));
        assert_eq!(confidence.share(), 0.25);
        confidence.fade(0.0);
        assert_eq!(confidence.share(), 1.0);
    }

    #[test]
    fn an_engine_that_says_that_caching_is_off_is_believed_at_once() {
        let mut confidence = IndexConfidence::default();
        confidence.read(&Reading { is_prefix_caching_off: true, ..Reading::default() });
        assert_eq!(confidence.share(), 0.0);
    }
}
