//! Prefers the endpoint that holds most of the prompt.

use crate::core::plugins::prelude::*;

#[derive(Debug)]
struct PrefixCache {
    index: IndexRef,
    length_weight: f64,
    length_scale: f64,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Scorer> {
    Arc::new(PrefixCache {
        index: inputs.prefix(parameters),
        length_weight: parameters.number_or("matchLengthWeight", SHARE, 0.0),
        length_scale: parameters.positive_or("matchLengthScaleTokens", 8192) as f64,
    })
}

/// The older form, which declares the exact index as well.
pub fn build_precise(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Scorer> {
    let index = inputs.exact_prefix(parameters);
    Arc::new(PrefixCache { index, length_weight: 0.0, length_scale: 1.0 })
}

impl Observer for PrefixCache {}

impl Scorer for PrefixCache {
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        score_each(candidates, scores, |candidate| {
            let length =
                (candidate.matched_tokens(ctx, self.index) as f64 / self.length_scale).min(1.0);
            let share = candidate.matched_share(ctx, self.index);
            Some((1.0 - self.length_weight) * share + self.length_weight * length * length)
        });
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    #[test]
    fn a_worked_example() {
        for (parameters, expected) in [
            ("{}", [0.8, 0.4, 0.0]),
            ("{matchLengthWeight: 0.5, matchLengthScaleTokens: 512}", [0.9, 0.325, 0.0]),
        ] {
            let plugins = format!("[{{type: prefix-cache-scorer, parameters: {parameters}}}]");
            let mut fixture = Fixture::new(&plugins, 3);
            fixture.warm(0, prompt(1, 8, 0));
            fixture.warm(1, prompt(1, 4, 0));
            assert_eq!(fixture.scores(prompt(1, 9, 1)), expected);
        }
    }
}
