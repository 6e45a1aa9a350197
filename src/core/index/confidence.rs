//! How far to believe the index about one endpoint, given the hits that the engine reports.

use std::mem;

use crate::core::pool::Reading;

/// The share of the predicted hits that keeps full confidence. Our token counts are only estimates.
const TOLERATED_SHARE: f64 = 0.6;
/// Each endpoint starts with this much evidence that the index is right.
const PRIOR_TOKENS: f64 = 10_000.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Prediction {
    pub cached_tokens: f64,
    pub prompt_tokens: f64,
}

/// A decaying sum of hits, out of a decaying total.
#[derive(Clone, Copy, Debug, Default)]
struct Hits {
    hits: f64,
    total: f64,
}

impl Hits {
    fn add(&mut self, hits: f64, total: f64) {
        *self = Self { hits: self.hits + hits, total: self.total + total };
    }

    fn rate(self) -> Option<f64> {
        (self.total > 0.0).then(|| (self.hits / self.total).min(1.0))
    }
}

#[derive(Debug, Default)]
pub struct IndexConfidence {
    /// The tokens that the engine found in its cache, out of those that the index predicted.
    confirmed: Hits,
    /// The engine's hits and queries at the last scrape.
    counters: Option<(u64, u64)>,
    /// The counters' increase since the last update; `None` if the engine had no counters then.
    rise: Option<Hits>,
    /// Predictions that await a check. Scrapes lag, so each waits until the counters rise twice.
    unchecked: [Prediction; 2],
    is_caching_off: bool,
    /// The hit rates on the status page.
    predicted: Hits,
    by_replies: Hits,
    by_counters: Hits,
}

impl IndexConfidence {
    /// How much of a match to count, from 0 to 1.
    pub fn share(&self) -> f64 {
        let expected = TOLERATED_SHARE * self.confirmed.total;
        match self.is_caching_off {
            true => 0.0,
            false => ((self.confirmed.hits + PRIOR_TOKENS) / (expected + PRIOR_TOKENS)).min(1.0),
        }
    }

    /// Checks a finished request against the engine's counters, or else against its reply's usage.
    pub fn check(&mut self, prediction: Prediction, cached_tokens: Option<u32>) {
        if self.rise.is_some() {
            self.unchecked[0].cached_tokens += prediction.cached_tokens;
            self.unchecked[0].prompt_tokens += prediction.prompt_tokens;
        } else if let Some(tokens) = cached_tokens {
            self.confirmed.add(tokens.into(), prediction.cached_tokens);
        }
    }

    pub fn count_hits(&mut self, prompt_tokens: u32, predicted: u32, reported: Option<u32>) {
        self.predicted.add(predicted.into(), prompt_tokens.into());
        reported.inspect(|&cached| self.by_replies.add(cached.into(), prompt_tokens.into()));
    }

    /// The recent hit rate, as predicted and as reported.
    pub fn hit_rates(&self) -> (Option<f64>, Option<f64>) {
        (self.predicted.rate(), self.by_counters.rate().or(self.by_replies.rate()))
    }

    pub fn read_counters(&mut self, reading: &Reading) {
        let counters = reading.prefix_hits.zip(reading.prefix_queries);
        if let Some((now, before)) = counters.zip(mem::replace(&mut self.counters, counters)) {
            let (hits, queries) = (now.0.saturating_sub(before.0), now.1.saturating_sub(before.1));
            for sum in self.rise.iter_mut().chain([&mut self.by_counters]) {
                sum.add(hits as f64, queries as f64);
            }
        }
    }

    /// Fades the evidence to the share `kept`, and adds what the counters have shown meanwhile.
    pub fn update(&mut self, reading: &Reading, kept: f64) {
        let Self { confirmed, predicted, by_replies, by_counters, .. } = self;
        for sum in [confirmed, predicted, by_replies, by_counters] {
            *sum = Hits { hits: sum.hits * kept, total: sum.total * kept };
        }
        self.is_caching_off = reading.is_prefix_caching_off;
        let rise = mem::replace(&mut self.rise, self.counters.map(|_| Hits::default()));
        if let Some(Hits { hits, total }) = rise.filter(|rise| rise.total > 0.0) {
            let [recent, due] = self.unchecked;
            self.unchecked = [Prediction::default(), recent];
            // Raw hits are too low on old vLLMs, which count blocks; other clients dilute the rate.
            self.confirmed.add(hits.max(hits / total * due.prompt_tokens), due.cached_tokens);
        }
    }

    pub(super) fn note_restart(&mut self) {
        (self.confirmed, self.rise, self.unchecked, self.is_caching_off) = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL_BUT_A_TENTH: Prediction = Prediction { cached_tokens: 9e4, prompt_tokens: 1e5 };

    fn scrape(confidence: &mut IndexConfidence, reading: &Reading) {
        confidence.read_counters(reading);
        confidence.update(reading, 1.0);
    }

    /// The confidence after 11 requests, each followed by a scrape whose counters rose this much.
    fn share_after(hits: u64, queries: u64) -> f64 {
        let mut confidence = IndexConfidence::default();
        for step in 0..=11 {
            let (prefix_hits, prefix_queries) = (Some(step * hits), Some(step * queries));
            scrape(&mut confidence, &Reading { prefix_hits, prefix_queries, ..Reading::default() });
            confidence.check(ALL_BUT_A_TENTH, None);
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
        confidence.check(ALL_BUT_A_TENTH, None);
        assert_eq!(confidence.share(), 1.0);
        confidence.check(ALL_BUT_A_TENTH, Some(6000));
        assert_eq!(confidence.share(), 0.25);
        confidence.update(&Reading::default(), 0.0);
        assert_eq!(confidence.share(), 1.0);
    }

    #[test]
    fn an_engine_that_says_that_caching_is_off_is_believed_at_once() {
        let mut confidence = IndexConfidence::default();
        scrape(&mut confidence, &Reading { is_prefix_caching_off: true, ..Reading::default() });
        assert_eq!(confidence.share(), 0.0);
    }
}
