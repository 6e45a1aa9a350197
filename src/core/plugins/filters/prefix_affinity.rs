//! Keeps the endpoints that hold most of the prompt, unless they are far more loaded than the rest.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::core::{plugins::prelude::*, pool::Endpoint};

/// The filter's outcome for one request. Only `Sticky` drops candidates.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Decision {
    NotApplicable,
    NoMatch,
    LoadOverride,
    Exploration,
    Sticky,
}

const OUTCOMES: [&str; 5] =
    ["not_applicable", "no_match", "load_override", "exploration", "sticky"];

#[derive(Debug)]
struct PrefixAffinity {
    index: IndexRef,
    load: LoadRef,
    threshold: f64,
    exploration: f64,
    /// How many more tokens may be in flight on a sticky endpoint; `None` for any number.
    tolerated_tokens: Option<f64>,
    decisions: [AtomicU64; OUTCOMES.len()],
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Filter> {
    let penalty_ms = parameters.number_or("maxTTFTPenaltyMs", NOT_NEGATIVE, 18_000.0);
    let speeds = if penalty_ms > 0.0 { POSITIVE } else { NOT_NEGATIVE };
    let tokens_per_second = parameters.number_or("peakPrefillThroughput", speeds, 15_928.0);
    let sources = [("prefillThroughput", false), ("latencyPredictor", true)];
    if parameters.choice("ttftSource", &sources) == Some(true) && penalty_ms > 0.0 {
        let problem = "latencyPredictor needs predicted-latency-producer, which usher lacks; use \
                       prefillThroughput, or pass --policy=usher";
        parameters.error("ttftSource", problem);
    }
    parameters.no_effect("latencyPredictionInfoProducerName", "usher has no latency predictor");
    Arc::new(PrefixAffinity {
        index: inputs.prefix(parameters),
        load: inputs.load(parameters),
        threshold: parameters.number_or("affinityThreshold", -1.0..=1.0, 0.8),
        exploration: parameters.number_or("explorationProbability", SHARE, 0.0),
        tolerated_tokens: (penalty_ms > 0.0).then_some(penalty_ms / 1000.0 * tokens_per_second),
        decisions: Default::default(),
    })
}

impl PrefixAffinity {
    fn is_sticky(&self, ctx: PluginContext, candidate: &Candidate) -> bool {
        candidate.matched_share(ctx, self.index) >= self.threshold
    }

    fn decide(&self, ctx: PluginContext, candidates: &[Candidate], random: &mut Rng) -> Decision {
        if candidates.len() == 1 || self.threshold <= 0.0 {
            return Decision::NotApplicable;
        }
        let least_load = |sticky| {
            let group = candidates.iter().filter(|c| self.is_sticky(ctx, c) == sticky);
            group.map(|candidate| candidate.tokens_in_flight(ctx, self.load)).min()
        };
        let Some(sticky) = least_load(true) else { return Decision::NoMatch };
        let Some(other) = least_load(false) else { return Decision::Sticky };
        let excess = sticky.saturating_sub(other) as f64;
        if self.tolerated_tokens.is_some_and(|tokens| excess > tokens) {
            Decision::LoadOverride
        } else if random.f64() < self.exploration {
            Decision::Exploration
        } else {
            Decision::Sticky
        }
    }
}

impl Filter for PrefixAffinity {
    fn narrowing(&self) -> Narrowing {
        Narrowing::Preference
    }

    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, random: &mut Rng) {
        let decision = self.decide(ctx, candidates, random);
        self.decisions[decision as usize].fetch_add(1, Relaxed);
        if decision == Decision::Sticky {
            candidates.retain(|candidate| self.is_sticky(ctx, candidate));
        }
    }
}

impl Observer for PrefixAffinity {
    fn metrics(&self, _: &[Arc<Endpoint>]) -> Vec<PluginMetric> {
        let measure = |(outcome, count): (&str, &AtomicU64)| PluginMetric {
            suffix: "prefix_cache_affinity_filter_decisions_total",
            help: "What the affinity filter did with each request.",
            labels: vec![("outcome", outcome.into())],
            has_type_label: false,
            value: MetricValue::Counter(count.load(Relaxed)),
        };
        OUTCOMES.into_iter().zip(&self.decisions).map(measure).collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    #[test]
    fn a_worked_example() {
        // One second at 128 tokens a second tolerates two requests of 64 tokens.
        for (more, busy, kept) in [
            ("", 2, &[0][..]),
            ("", 3, &[0, 1, 2]),
            ("affinityThreshold: 0.7", 3, &[0, 1]),
            ("affinityThreshold: 0.9", 0, &[0, 1, 2]),
            ("explorationProbability: 1", 0, &[0, 1, 2]),
        ] {
            let limits = "maxTTFTPenaltyMs: 1000, peakPrefillThroughput: 128";
            let plugin =
                format!("type: prefix-cache-affinity-filter, parameters: {{{limits}, {more}}}");
            let mut fixture = Fixture::new(&format!("[{{{plugin}}}]"), 3);
            fixture.warm(0, prompt(1, 8, 0));
            fixture.warm(1, prompt(1, 7, 0));
            fixture.occupy(&[busy]);
            assert_eq!(fixture.kept(prompt(1, 9, 1)), kept, "{more}");
        }
    }
}
