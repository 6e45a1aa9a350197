//! Chooses among the data-parallel ranks behind one port, each of which has its own cache.
//!
//! A policy compares endpoints by their best rank, so any config keeps a prefix on one rank.

use super::{EndpointState, RequestFeatures, Scheduler, Workload};

impl Scheduler {
    /// How many caches the endpoint counts as: 1 unless a request's rank can be named.
    pub(super) fn ranks_of(&self, state: &EndpointState, features: &RequestFeatures) -> usize {
        let names_ranks = self.settings.names_ranks && features.policy.may_name_ranks();
        if names_ranks { state.snapshot.reading.ranks.len().max(1) } else { 1 }
    }

    /// The position of the cheapest rank of the lowest `drawback`; `None` if the endpoint is one cache.
    pub(super) fn best_rank<D: PartialOrd>(
        &self,
        state: &EndpointState,
        features: &RequestFeatures,
        drawback: impl Fn(usize) -> D,
    ) -> Option<usize> {
        let ranks = self.ranks_of(state, features);
        if ranks == 1 || !features.has_body {
            return None;
        }
        let cost = |rank: usize| {
            let uncached = features.prompt_tokens - self.cached_tokens(state, rank, features);
            let external = state.snapshot.last_external.unwrap_or(0);
            let cost = state.workload(Some(rank), external).cost(uncached, features.prompt_tokens);
            (state.snapshot.reading.ranks[rank].reading.halted.is_some(), drawback(rank), cost)
        };
        // Ties go to each rank in turn.
        let order = (0..ranks).map(|rank| (rank + self.assignments_made as usize) % ranks);
        let costs = order.map(|rank| (cost(rank), rank));
        costs
            .reduce(|best, other| if other.0 < best.0 { other } else { best })
            .map(|(_, rank)| rank)
    }

    /// What one rank holds of the prompt, by the text that was sent to it.
    fn cached_tokens(&self, state: &EndpointState, rank: usize, features: &RequestFeatures) -> u32 {
        let index = features.policy.backlog_index.unwrap_or(0);
        let Some((spec, chain)) =
            features.policy.indexes.get(index).zip(features.chains.get(index))
        else {
            return 0;
        };
        let cache = self.id_of(spec).and_then(|id| state.index.approximate(id, rank));
        let blocks = cache.map_or(0, |cache| cache.look_up(&chain.hashes, 0).worth());
        let tokens = blocks as f64 * f64::from(chain.block_tokens) * features.token_ratio;
        features.prompt_tokens.min(tokens as u32)
    }
}

impl EndpointState {
    /// The work on one rank, or on all. Other clients' requests are taken to be spread evenly.
    pub(super) fn workload(&self, rank: Option<usize>, external: u64) -> Workload {
        let ranks = &self.snapshot.reading.ranks;
        let (requests, backlog_tokens) = self.load.of_rank(rank);
        let (external, reading) = match rank {
            Some(rank) => (external as f64 / ranks.len() as f64, &ranks[rank].reading),
            None => (external as f64, &self.snapshot.reading),
        };
        Workload {
            requests: f64::from(requests) + external,
            backlog_tokens: backlog_tokens as f64,
            kv_usage: reading.kv_usage,
        }
    }
}
