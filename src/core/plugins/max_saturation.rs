//! `max-saturation-detector`: the highest saturation that any of several detectors reports.

use super::prelude::*;
use crate::core::pool::{DECODING_ROLES, PREFILLING_ROLES};

#[derive(Debug)]
pub struct MaxSaturation(pub Vec<DetectorPart>);

impl MaxSaturation {
    /// The parts that judge this endpoint. Only flow control tells the stages apart.
    fn parts_for(&self, ctx: PluginContext, of: &Candidate) -> impl Iterator<Item = &dyn Detector> {
        let is_staged = ctx.features.policy.queueing.is_some();
        let applies = move |part: &&DetectorPart| match part.only_for.filter(|_| is_staged) {
            Some(Stage::Prefill) => of.endpoint().has_role(PREFILLING_ROLES, false),
            Some(_) => of.endpoint().has_role(DECODING_ROLES, true),
            None => true,
        };
        self.0.iter().filter(applies).map(|part| &*part.detector.plugin as _)
    }
}

impl Observer for MaxSaturation {}

impl Detector for MaxSaturation {
    fn saturation_of(&self, ctx: PluginContext, candidate: &Candidate, with_headroom: bool) -> f64 {
        let parts = self.parts_for(ctx, candidate);
        parts.map(|part| part.saturation_of(ctx, candidate, with_headroom)).fold(0.0, f64::max)
    }

    fn ignores(&self, ctx: PluginContext, candidate: &Candidate) -> bool {
        self.parts_for(ctx, candidate).any(|part| part.ignores(ctx, candidate))
    }

    fn saturation(&self, ctx: PluginContext, candidates: &[Candidate]) -> f64 {
        self.0
            .iter()
            .map(|part| part.detector.plugin.saturation(ctx, candidates))
            .fold(0.0, f64::max)
    }

    fn saturation_in(&self, stage: Stage, ctx: PluginContext, candidates: &[Candidate]) -> f64 {
        let parts = self.0.iter().filter(|part| part.counts_in(stage));
        parts.map(|part| part.detector.plugin.saturation(ctx, candidates)).fold(0.0, f64::max)
    }

    fn parts(&self) -> &[DetectorPart] {
        &self.0
    }
}

/// It drops nothing. A profile names the parts that are to filter.
impl Filter for MaxSaturation {
    fn filter(&self, _: PluginContext, _: &mut Vec<Candidate>, _: &mut Rng) {}

    fn needs_live_gauges(&self) -> bool {
        self.0.iter().any(|part| part.detector.plugin.needs_live_gauges())
    }
}

#[cfg(test)]
mod tests {
    use crate::core::{pool::ROLE, scheduler::test_support::*};
    use crate::testing::policy;

    /// A prefill endpoint and a decode endpoint, each of which takes two requests.
    fn fixture(gates: &str, stages: &str) -> Fixture {
        let config = format!(
            "featureGates: [{gates}]\nflowControl: {{saturationDetector: {{pluginRef: m}}}}\nplugins:
- {{name: m, type: max-saturation-detector, parameters: {{detectors: [c, u], stages: {{{stages}}}}}}}
- {{name: c, type: concurrency-detector, parameters: {{maxConcurrency: 2}}}}
- {{name: u, type: utilization-detector}}"
        );
        Fixture { policy: policy(&config), ..Fixture::labelled("", ROLE, &["prefill", "decode"]) }
    }

    fn fill(fixture: &mut Fixture) -> Vec<u32> {
        (0..9).for_each(|request| drop(fixture.try_send(prompt(1, 0, request))));
        fixture.in_flight()
    }

    #[test]
    fn an_endpoint_is_full_if_any_detector_for_its_stage_says_so() {
        for (stages, expected, prefill) in [
            ("", [0, 2], 1.2),
            ("u: [prefill, decode]", [0, 2], 1.2),
            ("u: [decode]", [2, 2], 1.0),
            ("c: [prefill]", [0, 5], 1.2),
        ] {
            let mut fixture = fixture("flowControl", stages);
            fixture.report(0, waiting(6));
            assert_eq!(fill(&mut fixture), expected, "{stages}");
            let found = fixture.scheduler.saturation(&fixture.policy, fixture.now);
            assert_eq!((found.prefill, found.decode), (Some(prefill), Some(1.0)), "{stages}");
        }
    }

    #[test]
    fn without_flow_control_any_detector_sheds() {
        let mut fixture = Fixture { priority: -1, ..fixture("", "u: [decode]") };
        fixture.report(0, waiting(10));
        assert_eq!(fill(&mut fixture), [0, 0]);
        fixture.report(0, waiting(0));
        assert_eq!(fill(&mut fixture).iter().sum::<u32>(), 4);
    }
}
