//! One request's marks on its endpoint's ledger, from its dispatch to its finish.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use super::{
    BestMatch, Demand, Event, Flow, LoadSpec, Reasoning, Scheduler, Scores, Stage,
    endpoint_state::{IndexId, Ledger},
};
use crate::core::{
    index::{Pinned, confidence::Prediction},
    pool::Endpoint,
};

/// A request that is counted on an endpoint until it is handed to [`Scheduler::finish`].
#[derive(Debug)]
#[must_use]
pub struct Placement {
    pub endpoint: Arc<Endpoint>,
    /// The picker's further choices, best first.
    pub fallbacks: Vec<SocketAddr>,
    /// A peer that holds more of the prompt, for the engine to pull from.
    pub cache_source: Option<SocketAddr>,
    /// Why it was chosen, and then its helpers.
    pub reasoning: Vec<Reasoning>,
    /// Only if the settings ask for them.
    pub scores: Scores,
    /// One for each index, if this replica chose the endpoint.
    pub best_matches: Vec<BestMatch>,
    pub stage: Stage,
    /// The stages that this endpoint hands to others. They count until the first token.
    pub helpers: Vec<Placement>,
    pub demand: Arc<Demand>,
    /// Blocks that the endpoint held, in each index.
    pub matched: Vec<usize>,
    pub dispatched_at: Instant,
    /// `None` for another replica's request.
    flow: Option<Flow>,
    number: u64,
    /// This request's share of the endpoint's backlog; zero after its first token.
    backlog_tokens: u32,
    /// Its share of each of the policy's loads.
    load_tokens: Vec<u64>,
    pins: Vec<Option<(IndexId, Pinned)>>,
    /// The endpoint's restarts at dispatch. A later one takes the pinned blocks with it.
    pub(super) restarts: u32,
    /// What the index held, before any correction.
    prediction: Prediction,
    is_late: bool,
}

impl Placement {
    /// This one, then its helpers.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.helpers)
    }

    /// Where the gateway is to send the request.
    pub fn destination(&self) -> SocketAddr {
        let address = self.endpoint.target.address;
        (address.ip(), self.demand.policy.handler.primary_port.unwrap_or(address.port())).into()
    }

    /// It is heard of too late to say anything of its engine's speed or hits.
    pub fn mark_late(&mut self) {
        (self.prediction, self.is_late) = (Prediction::default(), true);
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// The engine worked on it, or may have.
    Ran {
        output_tokens: u32,
        /// As its reply gave them.
        cached_tokens: Option<u32>,
    },
    Refused,
}

impl Outcome {
    pub const fn ran(output_tokens: u32) -> Self {
        Self::Ran { output_tokens, cached_tokens: None }
    }
}

impl Scheduler {
    pub(super) fn place(
        &mut self,
        place: usize,
        stage: Stage,
        demand: &Arc<Demand>,
        flow: Option<Flow>,
        now: Instant,
    ) -> Placement {
        self.placements_made += 1;
        let (policy, share) = (&demand.policy, self.block_share());
        let (mut matched, mut pins, mut prediction) =
            (Vec::new(), Vec::new(), Prediction::default());
        for (spec, chain) in policy.indexes.iter().zip(&demand.chains) {
            let mut held = 0;
            let holds_prompt = !chain.hashes.is_empty() && stage != Stage::Encode;
            pins.push(self.id_of(spec).filter(|_| holds_prompt).map(|id| {
                let ledger = &mut self.ledgers[place];
                let capacity =
                    spec.capacity_blocks(&ledger.endpoint.snapshot().reading, chain.block_tokens);
                let cache = ledger.open_cache(id);
                cache.resize(capacity, share);
                held = cache.matched(&chain.hashes, 0);
                (id, cache.pin(&chain.hashes))
            }));
            if spec.follows_engine_hits && holds_prompt {
                let prompt_tokens = f64::from(demand.prompt_tokens);
                let cached_tokens = prompt_tokens
                    .min(held as f64 * f64::from(chain.block_tokens) * demand.token_ratio);
                prediction = Prediction { cached_tokens, prompt_tokens };
            }
            matched.push(self.ledgers[place].matched(
                spec,
                chain,
                held,
                chain.stride_among(self.ledgers.len()),
            ));
            let lifetime = spec.exact.as_ref().and_then(|exact| exact.speculation);
            if let Some((exact, lifetime)) =
                chain.exact.as_ref().zip(lifetime).filter(|_| holds_prompt)
            {
                self.ledgers[place].holdings.get_or_insert_default().expect(
                    &exact.keys,
                    now + lifetime,
                    share,
                );
            }
        }

        let ledger = &mut self.ledgers[place];
        let backlog_tokens = match stage {
            Stage::Whole | Stage::Prefill => {
                demand.uncached_tokens(policy.backlog_index, &matched).max(1)
            }
            Stage::Encode | Stage::Decode => 0,
        };
        ledger.context_tokens += u64::from(demand.prompt_tokens);
        ledger.backlog_tokens += u64::from(backlog_tokens);
        ledger.endpoint.in_flight.fetch_add(1, Relaxed);
        let charge = |load: &LoadSpec| {
            let tokens = load.tokens_of(demand, &matched);
            ledger.charge(&load.name, &flow, tokens);
            tokens
        };
        let placement = Placement {
            load_tokens: policy.loads.iter().map(charge).collect(),
            endpoint: Arc::clone(&ledger.endpoint),
            fallbacks: Vec::new(),
            cache_source: None,
            reasoning: Vec::new(),
            scores: Scores::new(),
            best_matches: Vec::new(),
            stage,
            helpers: Vec::new(),
            demand: Arc::clone(demand),
            matched,
            flow,
            number: self.placements_made,
            dispatched_at: now,
            backlog_tokens,
            pins,
            restarts: ledger.restarts,
            prediction,
            is_late: false,
        };
        self.announce(&placement, || {
            Event::Dispatch(Arc::clone(&placement.endpoint), stage, Arc::clone(demand))
        });
        placement
    }

    /// Counts a request that another replica sent.
    pub fn place_for_peer(
        &mut self,
        endpoint: &Endpoint,
        stage: Stage,
        demand: &Arc<Demand>,
        now: Instant,
    ) -> Option<Placement> {
        let place = *self.places.get(&endpoint.id)?;
        self.ledgers[place].catch_up(self.settings.ejects, now);
        Some(self.place(place, stage, demand, None, now))
    }

    /// Moves a request to the member at `address`, which served it instead.
    pub fn relocate(&mut self, placement: &mut Placement, address: SocketAddr) -> bool {
        let serves = |ledger: &Ledger| ledger.endpoint.target.address == address;
        let Some(place) = self.ledgers.iter().position(serves) else { return false };
        let Placement { stage, demand, flow, dispatched_at, .. } = &*placement;
        let mut moved = self.place(place, *stage, demand, flow.clone(), *dispatched_at);
        moved.helpers = std::mem::take(&mut placement.helpers);
        self.finish(std::mem::replace(placement, moved), Outcome::Refused);
        true
    }

    /// The first streamed output of a successful reply has arrived.
    pub fn first_token(&mut self, placement: &mut Placement, now: Instant) {
        for mut helper in std::mem::take(&mut placement.helpers) {
            self.first_token(&mut helper, now);
            self.finish(helper, Outcome::ran(0));
        }
        self.announce(placement, || Event::FirstToken);
        let tokens = std::mem::take(&mut placement.backlog_tokens);
        let Some(ledger) = self.ledger_of(&placement.endpoint) else { return };
        ledger.backlog_tokens -= u64::from(tokens);
        // The wait for a prompt of unknown length says nothing about speed.
        if tokens > 0 && placement.demand.prompt_tokens > 0 && !placement.is_late {
            ledger.speed.learn(tokens, placement.dispatched_at, now);
        }
        let loads = placement.demand.policy.loads.iter().zip(&mut placement.load_tokens);
        for (load, tokens) in loads.filter(|(load, _)| load.output.is_none()) {
            ledger.refund(&load.name, &placement.flow, 0, std::mem::take(tokens));
        }
    }

    pub fn finish(&mut self, mut placement: Placement, outcome: Outcome) {
        for helper in std::mem::take(&mut placement.helpers) {
            let has_run = matches!(outcome, Outcome::Ran { .. });
            self.finish(helper, if has_run { Outcome::ran(0) } else { outcome });
        }
        placement.endpoint.in_flight.fetch_sub(1, Relaxed);
        self.announce(&placement, || Event::Finish(outcome));
        let Some(ledger) = self.ledger_of(&placement.endpoint) else { return };
        ledger.backlog_tokens -= u64::from(placement.backlog_tokens);
        ledger.context_tokens -= u64::from(placement.demand.prompt_tokens);
        for (load, tokens) in placement.demand.policy.loads.iter().zip(&placement.load_tokens) {
            ledger.refund(&load.name, &placement.flow, 1, *tokens);
        }
        if ledger.restarts != placement.restarts {
            return;
        }
        if let Outcome::Ran { cached_tokens, .. } = outcome {
            ledger.credit.add(placement.prediction, cached_tokens);
            let Placement { demand, matched, .. } = &placement;
            let predicted = demand.shown_match(matched);
            ledger.hit_rates.note_request(demand.prompt_tokens, predicted, cached_tokens);
        }
        for (chain, pins) in placement.demand.chains.iter().zip(placement.pins) {
            let Some((id, pinned)) = pins else { continue };
            let Some(cache) = ledger.cache_mut(id) else { continue };
            match outcome {
                Outcome::Ran { output_tokens, .. } => {
                    let filler = output_tokens.saturating_add(chain.block_tokens / 2);
                    cache.release(pinned, (filler / chain.block_tokens) as usize);
                }
                Outcome::Refused => cache.withdraw(pinned),
            }
        }
    }

    /// Something happened to a request that its engine's gauges will show, and peers should hear.
    fn announce(&self, placement: &Placement, event: impl FnOnce() -> Event) {
        if placement.demand.policy.needs_live_gauges() {
            placement.endpoint.gauges_wanted.notify_one();
        }
        if let Some(journal) = &self.journal
            && placement.flow.is_some()
            && placement.demand.has_body
        {
            journal.note(placement.number, event());
        }
    }

    fn ledger_of(&mut self, endpoint: &Endpoint) -> Option<&mut Ledger> {
        Some(&mut self.ledgers[*self.places.get(&endpoint.id)?])
    }
}
