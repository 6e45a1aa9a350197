//! Keeps the endpoints that are predicted to meet the request's objectives, if any is.

use crate::core::plugins::prelude::*;

#[derive(Debug)]
struct HeadroomTier {
    predictor: PredictorRef,
    /// How often the others are kept instead, so that their predictions can recover.
    exploration: f64,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Filter> {
    let exploration = parameters.number_or("epsilonExploreNeg", SHARE, 0.01);
    Arc::new(HeadroomTier { predictor: inputs.predictor(parameters), exploration })
}

impl Observer for HeadroomTier {}

impl Filter for HeadroomTier {
    fn narrowing(&self) -> Narrowing {
        Narrowing::Preference
    }

    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, random: &mut Rng) {
        let Some(outlook) = self.predictor.outlook(ctx) else { return };
        let wants_positive = random.f64() >= self.exploration;
        prefer(candidates, |c| outlook.headroom(c).is_positive() == wants_positive);
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    /// By the first guess, their first tokens take 24, 44 and 104 ms, their later ones 10.1, 10.6
    /// and 12.2 ms, and their whole replies 2.03, 2.16 and 2.54 s.
    fn fixture(producer: &str, filter: &str) -> Fixture {
        let plugins = format!(
            "[{{type: predicted-latency-producer, parameters: {{{producer}}}}}, \
             {{type: slo-headroom-tier-filter, parameters: {{{filter}}}}}]"
        );
        let mut fixture = Fixture::new(&plugins, 3);
        fixture.occupy(&[0, 5, 20]);
        fixture
    }

    #[test]
    fn it_keeps_one_tier() {
        let streaming = "streamingMode: true";
        for (producer, filter, first, each, kept) in [
            (streaming, "", "50", "50", &[0, 1][..]),
            (streaming, "epsilonExploreNeg: 1", "50", "50", &[2]),
            (streaming, "", "500", "10.3", &[0]),
            ("streamingMode: true, sloBufferFactor: 0.5", "", "500", "22", &[0, 1]),
            (streaming, "", "5", "50", &[0, 1, 2]),
            (streaming, "", "NaN", "-1", &[0, 1, 2]),
            ("", "", "2100", "1", &[0]),
            ("predictInProduce: false", "", "2100", "1", &[0, 1, 2]),
        ] {
            let mut fixture = fixture(producer, filter);
            fixture.headers = vec![("x-slo-ttft-ms", first), ("x-llm-d-slo-tpot-ms", each)];
            assert_eq!(fixture.kept(prompt(1, 0, 0)), kept, "{producer} {first} {each}");
        }
    }

    #[test]
    fn an_open_request_protects_its_time_per_token_until_it_ends() {
        let mut fixture = fixture("streamingMode: true", "epsilonExploreNeg: 0");
        fixture.headers = vec![("x-slo-ttft-ms", "500"), ("x-slo-tpot-ms", "10.15")];
        let strict = fixture.send(prompt(1, 0, 0));
        fixture.headers[1].1 = "50";
        assert_eq!(fixture.kept(prompt(2, 0, 0)), [1, 2]);
        fixture.finish(strict, RAN);
        assert_eq!(fixture.kept(prompt(2, 0, 0)), [0, 1, 2]);
    }

    #[test]
    fn the_time_per_token_does_not_count_on_a_prefill_endpoint() {
        let plugins = "{type: slo-headroom-tier-filter}, {type: predicted-latency-producer, \
                       parameters: {streamingMode: true, endpointRoleLabel: role}}";
        let mut fixture = Fixture::labelled(plugins, "role", &["decode", "prefill"]);
        fixture.headers = vec![("x-slo-ttft-ms", "500"), ("x-slo-tpot-ms", "1")];
        assert_eq!(fixture.kept(prompt(1, 0, 0)), [1]);
    }
}
