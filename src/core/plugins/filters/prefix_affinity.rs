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
    MissingSignal,
}

const OUTCOMES: [&str; 6] =
    ["not_applicable", "no_match", "load_override", "exploration", "sticky", "missing_signal"];

/// What tells that the sticky endpoints are too far behind the others.
#[derive(Debug)]
enum Penalty {
    Unlimited,
    /// This many more tokens in flight.
    Tokens(LoadRef, f64),
    /// This many more seconds of predicted latency.
    Seconds(PredictorRef, f64),
}

#[derive(Debug)]
struct PrefixAffinity {
    index: IndexRef,
    threshold: f64,
    exploration: f64,
    penalty: Penalty,
    decisions: [AtomicU64; OUTCOMES.len()],
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Filter> {
    let penalty_ms = parameters.number_or("maxTTFTPenaltyMs", NOT_NEGATIVE, 18_000.0);
    let sources = [("prefillThroughput", false), ("latencyPredictor", true)];
    let penalty = if parameters.choice("ttftSource", &sources) == Some(true) && penalty_ms > 0.0 {
        for key in ["peakPrefillThroughput", "inFlightLoadProducerName"] {
            parameters.no_effect(key, "ttftSource is latencyPredictor");
        }
        Penalty::Seconds(inputs.predictor(parameters), penalty_ms / 1000.0)
    } else {
        let reason = "it needs ttftSource: latencyPredictor, and maxTTFTPenaltyMs above 0";
        parameters.no_effect("latencyPredictionInfoProducerName", reason);
        let speeds = if penalty_ms > 0.0 { POSITIVE } else { NOT_NEGATIVE };
        let tokens_per_second = parameters.number_or("peakPrefillThroughput", speeds, 15_928.0);
        match inputs.load(parameters) {
            _ if penalty_ms == 0.0 => Penalty::Unlimited,
            load => Penalty::Tokens(load, penalty_ms / 1000.0 * tokens_per_second),
        }
    };
    Arc::new(PrefixAffinity {
        index: inputs.prefix(parameters),
        threshold: parameters.number_or("affinityThreshold", -1.0..=1.0, 0.8),
        exploration: parameters.number_or("explorationProbability", SHARE, 0.0),
        penalty,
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
        let group = |sticky| candidates.iter().filter(move |c| self.is_sticky(ctx, c) == sticky);
        match [true, false].map(|sticky| group(sticky).next()) {
            [None, _] => return Decision::NoMatch,
            [_, None] => return Decision::Sticky,
            _ => {}
        }
        let excess = |cost: &dyn Fn(&Candidate) -> f64| {
            let least = |sticky| group(sticky).map(cost).fold(f64::INFINITY, f64::min);
            least(true) - least(false)
        };
        let is_behind = match self.penalty {
            Penalty::Unlimited => false,
            Penalty::Tokens(load, most) => excess(&|c| c.tokens_in_flight(ctx, load) as f64) > most,
            Penalty::Seconds(predictor, most) => match predictor.outlook(ctx) {
                Some(outlook) => excess(&|c| outlook.wait(c)) > most,
                None => return Decision::MissingSignal,
            },
        };
        if is_behind {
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
    fn a_predicted_penalty_breaks_affinity() {
        // By the first guess, a hit saves 35 ms, and each open request adds 4 ms.
        for (producer, busy, kept) in [
            ("streamingMode: true", 20, &[0][..]),
            ("streamingMode: true", 40, &[0, 1]),
            ("streamingMode: false", 20, &[0, 1]),
            ("predictInProduce: false", 0, &[0, 1]),
        ] {
            let plugins = format!(
                "[{{type: predicted-latency-producer, parameters: {{{producer}}}}}, \
                 {{type: prefix-cache-affinity-filter, \
                 parameters: {{ttftSource: latencyPredictor, maxTTFTPenaltyMs: 100}}}}]"
            );
            let mut fixture = Fixture::new(&plugins, 2);
            fixture.warm(0, prompt(1, 9, 0));
            fixture.occupy(&[busy]);
            assert_eq!(fixture.kept(prompt(1, 9, 1)), kept, "{producer} {busy}");
        }
    }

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
