//! Prefers the fewest tokens in flight, this request's included.

use crate::core::plugins::prelude::*;

#[derive(Debug)]
struct TokenLoad {
    load: LoadRef,
    threshold: f64,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Scorer> {
    let threshold = parameters.positive_or("queueThresholdTokens", 4_194_304) as f64;
    Arc::new(TokenLoad { load: inputs.load(parameters), threshold })
}

impl Observer for TokenLoad {}

impl Scorer for TokenLoad {
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        score_each(candidates, scores, |candidate| {
            let tokens =
                candidate.tokens_in_flight(ctx, self.load) + candidate.added_tokens(ctx, self.load);
            Some(1.0 - tokens as f64 / self.threshold)
        });
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    const SCORER: &str = "{type: token-load-scorer, parameters: {queueThresholdTokens: 1000}}";

    #[test]
    fn uncached_tokens_count_until_the_first_token() {
        let mut fixture =
            Fixture::new(&format!("[{SCORER}, {{type: approx-prefix-cache-producer}}]"), 2);
        let mut open = fixture.send_to(0, prompt(1, 4, 0));
        // 320 in flight and 64 more; none in flight and 320 more.
        assert_eq!(fixture.scores(prompt(1, 4, 1)), [0.616, 0.68]);
        fixture.scheduler.first_token(&mut open, fixture.now);
        assert_eq!(fixture.scores(prompt(1, 4, 1)), [0.936, 0.68]);
    }

    #[test]
    fn estimated_output_counts_until_the_end() {
        let producer = "{type: inflight-load-producer, parameters: \
                        {addEstimatedOutputTokens: true, maxEstimatedOutputTokens: 100}}";
        let mut fixture = Fixture::new(&format!("[{SCORER}, {producer}]"), 1);
        let mut open = fixture.send(prompt(1, 1, 0));
        fixture.scheduler.first_token(&mut open, fixture.now);
        // 128 + 100 in flight, and 64 + 96 more.
        assert_eq!(fixture.scores(prompt(2, 0, 0)), [0.612]);
        fixture.finish(open, RAN);
        assert_eq!(fixture.scores(prompt(2, 0, 0)), [0.84]);
    }
}
