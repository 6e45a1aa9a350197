//! Keeps the endpoints that hold most of the prompt, unless they are far more loaded than the rest.

use crate::plugins::prelude::*;

#[derive(Debug)]
struct PrefixAffinity {
    index: IndexRef,
    load: LoadRef,
    threshold: f64,
    exploration: f64,
    /// How many more tokens may be in flight on a sticky endpoint; `None` for any number.
    tolerated_tokens: Option<f64>,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Built {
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
    })
}

impl Plugin for PrefixAffinity {
    fn filter(&self, ask: Ask, candidates: &mut Vec<Candidate>, random: &mut Rng) {
        let is_sticky = |c: &Candidate| c.matched_share(ask, self.index) >= self.threshold;
        let least_load = |sticky| {
            let group = candidates.iter().filter(|candidate| is_sticky(candidate) == sticky);
            group.map(|candidate| candidate.tokens_in_flight(ask, self.load)).min()
        };
        let Some((sticky, other)) = least_load(true).zip(least_load(false)) else { return };
        let excess = sticky.saturating_sub(other) as f64;
        if self.tolerated_tokens.is_none_or(|tokens| excess <= tokens)
            && random.f64() >= self.exploration
        {
            candidates.retain(is_sticky);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::schedule::bench::*;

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
            let parameters =
                format!("{{maxTTFTPenaltyMs: 1000, peakPrefillThroughput: 128, {more}}}");
            let plugins =
                format!("[{{type: prefix-cache-affinity-filter, parameters: {parameters}}}]");
            let mut bench = Bench::new(&plugins, 3);
            bench.warm(0, prompt(1, 8, 0));
            bench.warm(1, prompt(1, 7, 0));
            bench.occupy(&[busy]);
            assert_eq!(bench.kept(prompt(1, 9, 1)), kept, "{more}");
        }
    }
}
