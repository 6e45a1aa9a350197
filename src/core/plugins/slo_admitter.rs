//! Sheds a request of negative priority if no endpoint is predicted to meet its objectives.

use super::prelude::*;

/// An endpoint whose KV cache is emptier than this has too little load to be judged by.
const COLD_KV_USAGE: f64 = 0.02;

#[derive(Debug)]
struct SloAdmitter(PredictorRef);

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Admitter> {
    Arc::new(SloAdmitter(inputs.predictor(parameters)))
}

impl Observer for SloAdmitter {}

impl Admitter for SloAdmitter {
    fn admits(&self, ctx: PluginContext, candidates: &[Candidate], _: &mut Rng) -> bool {
        let Some(outlook) = self.0.outlook(ctx) else { return true };
        let Objectives { first_token, per_token } = outlook.objectives;
        candidates.iter().any(|candidate| {
            let headroom = outlook.headroom(candidate);
            let is_in_time = (first_token.is_none() || headroom.first_token >= 0.0)
                && (per_token.is_none() || headroom.per_token >= 0.0);
            let (running, kv_usage) =
                candidate.reading.map_or((None, None), |r| (r.running, r.kv_usage));
            is_in_time
                || running.unwrap_or(candidate.in_flight().into()) == 0
                || kv_usage.is_some_and(|usage| usage < COLD_KV_USAGE)
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    #[test]
    fn it_sheds_only_what_may_be_shed_and_would_be_late_everywhere() {
        let (first, each) = ("x-llm-d-slo-ttft-ms", "x-llm-d-slo-tpot-ms");
        for (priority, headers, running, kv_usage, is_shed) in [
            (-1, vec![(first, "10")], 1, 0.5, true),
            (-1, vec![(first, "500"), (each, "1")], 1, 0.5, true),
            (0, vec![(first, "10")], 1, 0.5, false),
            (-1, vec![(first, "10")], 0, 0.5, false),
            (-1, vec![(first, "10")], 1, 0.01, false),
            (-1, vec![(first, "500")], 1, 0.5, false),
            (-1, vec![(each, "50")], 1, 0.5, false),
            (-1, vec![(first, "0"), (each, "soon")], 1, 0.5, false),
        ] {
            let plugins = "{type: latency-slo-admitter}, \
                           {type: predicted-latency-producer, parameters: {streamingMode: true}}";
            let reading = |running, kv_usage| Reading {
                running: Some(running),
                kv_usage: Some(kv_usage),
                ..waiting(0)
            };
            let mut fixture =
                Fixture::reading(plugins, [reading(9, 0.5), reading(running, kv_usage)]);
            (fixture.priority, fixture.headers) = (priority, headers);
            let refusal = fixture.try_send(prompt(1, 0, 0)).err();
            assert_eq!(refusal, is_shed.then_some(Unassigned::Shed), "{:?}", fixture.headers);
        }
    }
}
