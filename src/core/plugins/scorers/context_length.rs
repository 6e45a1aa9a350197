//! Matches a prompt's length to the range, `min-max`, that an endpoint is labelled with.

use crate::core::plugins::{PEER_SOURCE, prelude::*};

const USUAL_LABEL: &str = "llm-d.ai/context-length-range";
const BEST_OUTSIDE: f64 = 0.3;

#[derive(Debug)]
struct ContextLength {
    label: String,
    filters: bool,
    /// The cache source whose tokens need no prefill, and so do not count.
    source: Option<String>,
}

enum Range {
    Unlabelled,
    Unreadable,
    Tokens { min: f64, max: f64 },
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn FilterAndScorer> {
    let label = parameters.text_or("label", USUAL_LABEL);
    let source = inputs.producer_name(parameters, "reusableTokensProducerName", PEER_SOURCE);
    // That label says what fits an endpoint, which a cache does not change.
    if source.is_some() && label == USUAL_LABEL {
        let problem = format!("needs a label of ranges of work, other than {USUAL_LABEL}");
        parameters.error("reusableTokensProducerName", problem);
    }
    Arc::new(ContextLength { label, filters: parameters.flag_or("enableFiltering", false), source })
}

impl ContextLength {
    fn length(&self, ctx: PluginContext) -> f64 {
        let mut sources = ctx.features.policy.cache_sources.iter().zip(ctx.reusable_tokens);
        let named = sources.find(|(step, _)| Some(&*step.info.name) == self.source.as_deref());
        let all = u64::from(ctx.features.prompt_tokens);
        // An engine always computes the last token.
        named.map_or(all, |(_, &reusable)| all.saturating_sub(reusable).max(all.min(1))) as f64
    }

    fn range_of(&self, candidate: &Candidate) -> Range {
        let labels = candidate.endpoint().labels.load();
        let Some(text) = labels.get(&self.label) else { return Range::Unlabelled };
        let bound = |text: &str| text.trim().parse::<u64>().ok().map(|tokens| tokens as f64);
        match text.split_once('-').and_then(|(min, max)| bound(min).zip(bound(max))) {
            Some((min, max)) if min <= max => Range::Tokens { min, max },
            _ => Range::Unreadable,
        }
    }
}

impl Observer for ContextLength {}

impl FilterAndScorer for ContextLength {}

impl Filter for ContextLength {
    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        if self.filters && ctx.features.has_body {
            let length = self.length(ctx);
            candidates.retain(|candidate| match self.range_of(candidate) {
                Range::Unlabelled => true,
                Range::Unreadable => false,
                Range::Tokens { min, max } => (min..=max).contains(&length),
            });
        }
    }
}

impl Scorer for ContextLength {
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let length = self.length(ctx);
        score_each(candidates, scores, |candidate| match self.range_of(candidate) {
            Range::Unlabelled => Some(0.5),
            Range::Unreadable => None,
            Range::Tokens { min, max } => Some(fit(length, min, max)),
        });
    }
}

/// A narrow range with room to spare fits best; any range that holds the prompt beats any other.
fn fit(length: f64, min: f64, max: f64) -> f64 {
    let (width, distance) = (max - min, (min - length).max(length - max));
    if distance > 0.0 {
        BEST_OUTSIDE / (1.0 + distance / 1000.0)
    } else if width == 0.0 {
        1.0
    } else {
        let inside = 0.7 / (1.0 + width / 10_000.0) + 0.3 * (max - length) / width;
        BEST_OUTSIDE + (1.0 - BEST_OUTSIDE) * inside
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    #[test]
    fn a_worked_example() {
        let ranges = ["0-10000", "640-640", "1640-9000", "", "long"];
        let label = "llm-d.ai/context-length-range";
        let mut fixture = Fixture::labelled("{type: context-length-aware}", label, &ranges);
        // 0.3 + 0.7 * (0.7 / 2 + 0.3 * 0.936) = 0.742
        assert_eq!(fixture.scores(prompt(1, 9, 0)), [0.742, 1.0, 0.15, 0.5, 0.0]);

        let filter = "{type: context-length-aware, parameters: {enableFiltering: true}}";
        assert_eq!(Fixture::labelled(filter, label, &ranges).kept(prompt(1, 9, 0)), [0, 1, 3]);
    }
}
