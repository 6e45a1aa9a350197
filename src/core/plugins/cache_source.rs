//! Names a peer from which the endpoint that prefills can pull more of the prompt than it holds.

use super::prelude::*;

#[derive(Debug)]
struct BestPeer {
    index: IndexRef,
    min_gain: u64,
    prefill_profile: String,
    costs: Option<CostModel>,
}

/// What a pull saves and takes, in milliseconds.
#[derive(Debug)]
struct CostModel {
    prefill_per_token: f64,
    transfer_per_token: f64,
    transfer_fixed: f64,
    source_wait: f64,
    requeue: f64,
    fleet_weight: f64,
    busy_queue: u64,
}

/// A peer, and the prompt's tokens that can be pulled from it.
type Offer<'c> = (Candidate<'c>, u64);

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn CacheSource> {
    Arc::new(BestPeer {
        index: inputs.prefix(parameters),
        min_gain: parameters.positive_or("minCachedTokenDelta", 1),
        prefill_profile: parameters.text_or("prefillProfileName", "prefill"),
        costs: parameters.has("costModel").then(|| parameters.section("costModel", read_costs)),
    })
}

fn read_costs(model: &mut Fields) -> CostModel {
    model.require("prefillMicrosecondsPerToken");
    let prefill = model.number("prefillMicrosecondsPerToken", POSITIVE);
    let transfer = model.number_or("transferMicrosecondsPerToken", NOT_NEGATIVE, 0.0);
    if prefill.is_some_and(|prefill| transfer >= prefill) {
        model.error("transferMicrosecondsPerToken", "must be below prefillMicrosecondsPerToken");
    }
    CostModel {
        prefill_per_token: prefill.unwrap_or(0.0) / 1000.0,
        transfer_per_token: transfer / 1000.0,
        transfer_fixed: model.number_or("transferFixedMs", NOT_NEGATIVE, 0.0),
        source_wait: model.number_or("sourceWaitMs", NOT_NEGATIVE, 0.0),
        requeue: model.number_or("requeueMs", NOT_NEGATIVE, 0.0),
        fleet_weight: model.number_or("fleetWeight", NOT_NEGATIVE, 0.0),
        busy_queue: model.positive_or("busyQueueThreshold", 1),
    }
}

fn waiting(endpoint: &Candidate) -> u64 {
    endpoint.reading.and_then(|reading| reading.waiting).unwrap_or(0)
}

impl CostModel {
    fn saved_per_token(&self) -> f64 {
        self.prefill_per_token - self.transfer_per_token
    }

    fn if_busy(&self, endpoint: &Candidate, wait: f64) -> f64 {
        if waiting(endpoint) >= self.busy_queue { wait } else { 0.0 }
    }

    /// A prefill also delays every request that runs on the puller, which a pull does not.
    fn pays(&self, tokens: u64, source: &Candidate, puller: &Candidate) -> bool {
        let running = puller.reading.and_then(|reading| reading.running).unwrap_or(0) as f64;
        let spared = self.fleet_weight * running * self.prefill_per_token;
        let waits = self.if_busy(source, self.source_wait) + self.if_busy(puller, self.requeue);
        tokens as f64 * (self.saved_per_token() + spared) > self.transfer_fixed + waits
    }
}

impl BestPeer {
    /// The offers within a block of the best. A busy source's wait counts as tokens that it lacks.
    fn best_offers<'c>(
        &self,
        ctx: PluginContext,
        all: &[Candidate<'c>],
        puller: Option<&Candidate>,
    ) -> Vec<Offer<'c>> {
        let is_puller = |c: &Candidate| puller.is_some_and(|p| p.endpoint().id == c.endpoint().id);
        let peers = all.iter().filter(|c| c.is_in_use() && !is_puller(c));
        let offers = peers.map(|&peer| (peer, peer.held_tokens(ctx, self.index, true, all.len())));
        let mut offers = Vec::from_iter(offers.filter(|&(_, tokens)| tokens > 0));
        let worth = |(peer, tokens): &Offer| {
            let wait = |costs: &CostModel| costs.if_busy(peer, costs.source_wait);
            let lost = self.costs.as_ref().map(|costs| wait(costs) / costs.saved_per_token());
            *tokens as f64 - lost.unwrap_or(0.0)
        };
        let best = offers.iter().map(worth).fold(f64::MIN, f64::max);
        let block = f64::from(ctx.features.chains[self.index.0].unit_tokens());
        offers.retain(|offer| worth(offer) >= best - block);
        offers
    }
}

impl Observer for BestPeer {}

impl CacheSource for BestPeer {
    fn source<'c>(
        &self,
        ctx: PluginContext,
        participants: &[Participant],
        all: &[Candidate<'c>],
        random: &mut Rng,
    ) -> Option<Candidate<'c>> {
        let stage = ctx.features.policy.helper_stage(&self.prefill_profile);
        let prefiller = participants[1..].iter().find(|(_, does)| Some(*does) == stage);
        let (puller, _) = prefiller.unwrap_or(&participants[0]);
        let held = puller.held_tokens(ctx, self.index, false, all.len());
        let is_worthwhile = |(peer, tokens): &Offer| {
            let gain = tokens.saturating_sub(held);
            gain >= self.min_gain && self.costs.iter().all(|costs| costs.pays(gain, peer, puller))
        };
        // Short queues are likelier to be drawn, unless the cost model has priced the queues.
        let draw = |(peer, _): Offer<'c>| {
            let queue = if self.costs.is_some() { 0 } else { waiting(&peer) };
            (random.f64().ln() * (1.0 + queue as f64), peer)
        };
        let offers = self.best_offers(ctx, all, Some(puller)).into_iter().filter(is_worthwhile);
        offers.map(draw).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, peer)| peer)
    }

    fn reusable_tokens(&self, ctx: PluginContext, all: &[Candidate]) -> u64 {
        // Only an engine's events can promise that the blocks are there.
        if ctx.features.chains[self.index.0].exact.is_none() {
            return 0;
        }
        let least = self.best_offers(ctx, all, None).into_iter().map(|(_, tokens)| tokens).min();
        least.map_or(0, |tokens| (tokens + 1).saturating_sub(self.min_gain))
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    const CPU: usize = 1;

    fn fixture(parameters: &str, more: &str) -> Fixture {
        let index = "precise-prefix-cache-producer";
        let parameters = format!("prefixMatchInfoProducerName: {index}, {parameters}");
        let source = format!("{{type: p2p-source-producer, parameters: {{{parameters}}}}}");
        Fixture::new(&format!("[{{type: {index}}}, {source}, {more}]"), 3)
    }

    #[test]
    fn the_cost_model_chooses_the_source_and_whether_to_pull() {
        // A pull saves 6.4 ms for each block: 51.2 from the first peer, and 25.6 from the second.
        let rates = "prefillMicrosecondsPerToken: 150, transferMicrosecondsPerToken: 50";
        let busy = |running| Reading { running: Some(running), ..waiting(2) };
        for (costs, puller, expected) in [
            ("transferFixedMs: 51", busy(0), Some(8001)),
            ("transferFixedMs: 52", busy(0), None),
            ("sourceWaitMs: 10", busy(0), Some(8001)),
            ("sourceWaitMs: 40", busy(0), Some(8002)),
            ("sourceWaitMs: 40, busyQueueThreshold: 3", busy(0), Some(8001)),
            ("requeueMs: 80", waiting(0), Some(8001)),
            ("requeueMs: 80, fleetWeight: 0.1", busy(3), None),
            ("requeueMs: 80, fleetWeight: 0.1", busy(4), Some(8001)),
        ] {
            let model = format!("costModel: {{{rates}, {costs}}}");
            let mut fixture = fixture(&model, "{type: header-based-testing-filter}");
            fixture.headers = vec![("test-epp-endpoint-selection", "127.0.0.1:8000")];
            fixture.report(0, puller);
            fixture.report(1, waiting(2));
            for (endpoint, blocks) in [0, 8, 4].into_iter().enumerate() {
                fixture.announce(endpoint, CPU, 1, blocks);
            }
            let source = fixture.send(prompt(1, 8, 0)).cache_source;
            assert_eq!(source.map(|peer| peer.port()), expected, "{costs}");
        }
    }

    #[test]
    fn a_prompt_that_a_peer_has_offloaded_counts_as_short() {
        let by_work = "{type: context-length-aware, parameters: {label: work, \
                       enableFiltering: true, reusableTokensProducerName: p2p-source-producer}}";
        let mut fixture = fixture("minCachedTokenDelta: 65", by_work);
        for (member, range) in fixture.pool.members().iter().zip(["128-128", "129-999", "0-1"]) {
            member.labels.store(std::sync::Arc::new([("work".into(), range.into())].into()));
        }
        fixture.announce(2, 0, 1, 8);
        assert_eq!(fixture.serve(prompt(1, 8, 0)), 1);
        // Of 576 tokens, 512 can be pulled; a puller that holds all but 64 of those pulls none.
        fixture.announce(2, CPU, 1, 8);
        assert_eq!(fixture.serve(prompt(1, 8, 0)), 0);
    }
}
