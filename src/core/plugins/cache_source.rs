//! Names a peer from which the endpoint that prefills can pull more of the prompt than it holds.

use super::prelude::*;

#[derive(Debug)]
struct BestPeer {
    index: IndexRef,
    min_gain: u64,
    prefill_profile: String,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn CacheSource> {
    Arc::new(BestPeer {
        index: inputs.prefix(parameters),
        min_gain: parameters.positive_or("minCachedTokenDelta", 1),
        prefill_profile: parameters.text_or("prefillProfileName", "prefill"),
    })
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
        let needed = puller.held_tokens(ctx, self.index, false, all.len()) + self.min_gain;
        let peers = all.iter().filter(|c| c.is_in_use() && c.endpoint().id != puller.endpoint().id);
        let offers: Vec<_> =
            peers.map(|peer| (peer, peer.held_tokens(ctx, self.index, true, all.len()))).collect();
        let most = offers.iter().map(|&(_, tokens)| tokens).max()?;

        // Peers within a block of the best are drawn at random, weighted towards short queues.
        let least =
            needed.max(most.saturating_sub(ctx.features.chains[self.index.0].unit_tokens().into()));
        let draw = |&(peer, _): &(&Candidate<'c>, u64)| {
            let waiting = peer.reading.and_then(|reading| reading.waiting).unwrap_or(0);
            (random.f64().ln() * (1.0 + waiting as f64), *peer)
        };
        let drawn = offers.iter().filter(|&&(_, tokens)| tokens >= least).map(draw);
        drawn.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, peer)| peer)
    }
}
