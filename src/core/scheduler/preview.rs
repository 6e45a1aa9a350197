//! A choice that is made but not acted on, for a shadow.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use super::{Ask, Candidate, Order, Placement, Reasoning, Scheduler, Stage, select::Chooser};
use crate::core::pool::Endpoint;

/// An endpoint as it stood when the choice was made.
#[derive(Clone, Copy, Debug)]
pub struct Standpoint {
    pub address: SocketAddr,
    pub matched_tokens: u32,
    /// `None` if a filter dropped it.
    pub score: Option<f64>,
}

#[derive(Debug, Default)]
pub struct Preview {
    /// `None` if the request would have been refused.
    pub choice: Option<Standpoint>,
    pub reasoning: Vec<Reasoning>,
    /// In the order of their addresses.
    views: Vec<Standpoint>,
}

impl Preview {
    pub fn standpoint_of(&self, address: SocketAddr) -> Option<Standpoint> {
        Some(self.views[self.views.binary_search_by_key(&address, |view| view.address).ok()?])
    }
}

impl Scheduler {
    pub fn preview(
        &mut self,
        Order { demand, flow, headers, subset }: Order,
        now: Instant,
    ) -> Preview {
        self.catch_up(now);
        self.age_evidence(now);
        let Ok(profile) = demand.policy.handler.main_profile(&demand.policy.profiles, headers)
        else {
            return Preview::default();
        };
        let (ask, mut random) =
            (Ask { demand: &demand, headers, profile, now }, self.random.fork());
        let preview = self.with_candidates(ask, subset, &mut random, |candidates, random| {
            let view = |candidate: &Candidate| Standpoint {
                address: candidate.endpoint().target.address,
                matched_tokens: demand.shown_match(candidate.matched),
                score: None,
            };
            let mut preview =
                Preview { views: candidates.iter().map(view).collect(), ..Preview::default() };
            let mut lap = |_, _: &_| {};
            let chooser = Chooser {
                keeps_scores: true,
                ..Chooser::new(ask, flow.priority, random, &mut lap)
            };
            let Ok(choice) = chooser.choose(candidates) else { return preview };
            for (address, score) in choice.scores {
                let place = preview.views.binary_search_by_key(&address, |view| view.address);
                place.into_iter().for_each(|place| preview.views[place].score = Some(score));
            }
            preview.choice =
                preview.standpoint_of(self.ledgers[choice.place].endpoint.target.address);
            Preview { reasoning: choice.reasoning, ..preview }
        });
        // It would have been the probe, so an ejected endpoint is not chosen again at once.
        let chosen = preview.reasoning.first().map(|pick| pick.chosen().endpoint.id);
        if let Some(&place) = chosen.and_then(|id| self.places.get(&id)) {
            self.ledgers[place].health.note_dispatch(now);
        }
        preview
    }

    /// Counts a request on the endpoint that something else chose.
    pub fn observe(
        &mut self,
        endpoint: &Endpoint,
        order: Order,
        now: Instant,
    ) -> Option<Placement> {
        let place = *self.places.get(&endpoint.id)?;
        Some(self.place(place, Stage::Whole, &Arc::clone(&order.demand), Some(order.flow), now))
    }
}
