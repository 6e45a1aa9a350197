//! Scores the headroom that a candidate's predicted latency leaves under the request's objectives.

use crate::core::plugins::prelude::*;

/// Headrooms that differ by less than this many seconds are equal.
const LEAST_RANGE: f64 = 1e-12;

#[derive(Debug)]
struct Latency {
    predictor: PredictorRef,
    index: IndexRef,
    /// Of the time to first token, and of the time per token.
    weights: [f64; 2],
    prefers_most: bool,
    /// Of free KV memory, a short queue and the matched prefix, where there are no predictions.
    composite_weights: [f64; 3],
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Scorer> {
    let mut weight = |(key, usual)| parameters.number_or(key, NOT_NEGATIVE, usual);
    let weights = [("ttftWeight", 0.8), ("tpotWeight", 0.2)].map(&mut weight);
    let composite = ["compositeKVWeight", "compositeQueueWeight", "compositePrefixWeight"];
    let composite_weights = composite.map(|key| weight((key, 1.0)));
    let strategies = [("least", false), ("most", true)];
    Arc::new(Latency {
        predictor: inputs.predictor(parameters),
        index: inputs.prefix(parameters),
        weights: as_shares(weights),
        prefers_most: parameters.choice("headroomSelectionStrategy", &strategies) == Some(true),
        composite_weights: as_shares(composite_weights),
    })
}

/// If all are zero, the first takes the whole.
fn as_shares<const N: usize>(weights: [f64; N]) -> [f64; N] {
    let sum: f64 = weights.iter().sum();
    std::array::from_fn(|at| if sum > 0.0 { weights[at] / sum } else { f64::from(at == 0) })
}

/// From best to worst. Only the candidates of the best class are scored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    MeetsBoth,
    Idle,
    MissesPerToken,
    MissesFirstToken,
    MissesBoth,
}

impl Class {
    fn of(headroom: Headroom, is_idle: bool) -> Self {
        match (headroom.first_token < 0.0, headroom.per_token < 0.0) {
            (false, false) => Self::MeetsBoth,
            _ if is_idle => Self::Idle,
            (false, true) => Self::MissesPerToken,
            (true, false) => Self::MissesFirstToken,
            (true, true) => Self::MissesBoth,
        }
    }
}

impl Latency {
    fn score_by_gauges(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let queue = |c: &Candidate| c.reading.and_then(|reading| reading.waiting);
        let longest = candidates.iter().filter_map(queue).max().unwrap_or(0).max(1) as f64;
        let [kv_weight, queue_weight, prefix_weight] = self.composite_weights;
        score_each(candidates, scores, |c| {
            let kv_usage = c.reading.and_then(|reading| reading.kv_usage);
            let score = kv_weight * kv_usage.map_or(0.0, |usage| 1.0 - usage)
                + queue_weight * queue(c).map_or(0.0, |length| 1.0 - length as f64 / longest)
                + prefix_weight * c.matched_share(ctx, self.index);
            Some((score * 100.0).round() / 100.0)
        });
    }
}

impl Observer for Latency {}

impl Scorer for Latency {
    fn terms(&self, ctx: PluginContext, candidate: &Candidate) -> Option<Vec<(&'static str, f64)>> {
        let forecast = self.predictor.outlook(ctx).map(|_| candidate.forecast)?;
        Some(vec![
            ("First token ms", forecast.first_token * 1e3),
            ("Per token ms", forecast.per_token * 1e3),
            ("Whole reply ms", forecast.whole * 1e3),
        ])
    }

    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let Some(outlook) = self.predictor.outlook(ctx) else {
            return self.score_by_gauges(ctx, candidates, scores);
        };
        // Only a request's destination counts as busy with it.
        let is_helper = ctx.features.policy.helper_stage(&ctx.profile.name).is_some();
        let judge = |candidate: &Candidate| {
            let headroom = outlook.headroom(candidate);
            let class = Class::of(headroom, is_helper || candidate.in_flight() == 0);
            (class, [headroom.first_token.abs(), headroom.per_token.abs()])
        };
        let judged: Vec<_> = candidates.iter().map(judge).collect();
        let Some(best) = judged.iter().map(|&(class, _)| class).min() else { return };
        let spans = [0, 1].map(|measure| {
            let sizes = judged.iter().filter(|(class, _)| *class == best).map(|(_, s)| s[measure]);
            let least = sizes.clone().fold(f64::MAX, f64::min);
            Some((least, sizes.fold(0.0, f64::max) - least))
                .filter(|&(_, range)| range > LEAST_RANGE)
        });
        let weights = match spans {
            [None, Some(_)] if self.weights[1] > 0.0 => [0.0, 1.0],
            [Some(_), None] if self.weights[0] > 0.0 => [1.0, 0.0],
            _ => self.weights,
        };
        for (score, (_, sizes)) in scores.iter_mut().zip(judged).filter(|(_, (c, _))| *c == best) {
            let place =
                |at: usize| spans[at].map_or(0.5, |(least, range)| (sizes[at] - least) / range);
            let size = weights[0] * place(0) + weights[1] * place(1);
            // Where the objectives are missed, the most headroom is the smallest deficit.
            let merit =
                if self.prefers_most && best == Class::MeetsBoth { size } else { 1.0 - size };
            *score = ((merit * 100.0).floor() + 1.0) / 100.0;
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    const FIRST: &str = "x-llm-d-slo-ttft-ms";
    const EACH: &str = "x-llm-d-slo-tpot-ms";

    /// By the first guess, a first token takes 24 ms and 4 more for each open request, and each
    /// later token 10.1 ms and 0.1 more.
    fn fixture(producer: &str, scorer: &str, open: &[u64]) -> Fixture {
        let producer = format!("{{type: predicted-latency-producer, parameters: {{{producer}}}}}");
        let scorer = format!("{{type: latency-scorer, parameters: {{{scorer}}}}}");
        let mut fixture = Fixture::new(&format!("[{producer}, {scorer}]"), open.len());
        fixture.occupy(open);
        fixture
    }

    #[test]
    fn with_no_objectives_it_prefers_the_idle_and_then_the_fastest() {
        assert_eq!(fixture("", "", &[1, 2, 4]).scores(prompt(1, 0, 0)), [1.0, 0.67, 0.01]);
        assert_eq!(fixture("", "", &[0, 2, 0]).scores(prompt(1, 0, 0)), [0.51, 0.0, 0.51]);
    }

    #[test]
    fn only_the_best_class_is_scored_by_the_strategy() {
        let most = "headroomSelectionStrategy: most";
        for (scorer, first, each, open, expected) in [
            ("", "38", "100", [0, 1, 3, 8], [0.01, 0.34, 1.0, 0.0]),
            (most, "38", "100", [0, 1, 3, 8], [1.0, 0.67, 0.01, 0.0]),
            // To miss the time per token alone is better than to miss both.
            (most, "42", "1", [1, 2, 4, 8], [0.2, 0.41, 0.81, 0.0]),
            (most, "1", "100", [1, 2, 4, 8], [0.8, 0.72, 0.55, 0.2]),
            ("tpotWeight: 0", "1", "100", [1, 2, 4, 8], [1.0, 0.86, 0.58, 0.01]),
        ] {
            let mut fixture = fixture("streamingMode: true", scorer, &open);
            fixture.headers = vec![(FIRST, first), (EACH, each)];
            let scores = fixture.scores(prompt(1, 0, 0));
            let is_near = |(score, expected): (&f64, f64)| (score - expected).abs() < 0.0101;
            assert!(scores.iter().zip(expected).all(is_near), "{first} {each}: {scores:?}");
        }
    }

    #[test]
    fn with_no_predictions_it_scores_the_gauges_and_the_prefix() {
        let mut fixture = fixture("predictInProduce: false", "compositePrefixWeight: 2", &[0, 0]);
        fixture.report(0, Reading { kv_usage: Some(0.6), ..waiting(4) });
        fixture.report(1, Reading { kv_usage: Some(0.2), ..waiting(0) });
        fixture.warm(0, prompt(1, 3, 0));
        // (0.4 + 0 + 2 * 0.6) / 4, and (0.8 + 1 + 0) / 4.
        assert_eq!(fixture.scores(prompt(1, 4, 1)), [0.4, 0.45]);
    }
}
