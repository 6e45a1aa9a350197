//! A choice that is made but not acted on, for a shadow.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use super::{
    Assignment, Candidate, Order, PluginContext, Reasoning, Scheduler, Stage, select::Selector,
};
use crate::core::pool::Endpoint;

/// An endpoint as it stood when the choice was made.
#[derive(Clone, Copy, Debug)]
pub struct EndpointView {
    pub address: SocketAddr,
    pub matched_tokens: u32,
    /// `None` if a filter dropped it.
    pub score: Option<f64>,
}

#[derive(Debug, Default)]
pub struct Preview {
    /// `None` if the request would have been refused.
    pub choice: Option<EndpointView>,
    pub reasoning: Vec<Reasoning>,
    /// In the order of their addresses.
    views: Vec<EndpointView>,
}

impl Preview {
    pub fn view_of(&self, address: SocketAddr) -> Option<EndpointView> {
        Some(self.views[self.views.binary_search_by_key(&address, |view| view.address).ok()?])
    }
}

impl Scheduler {
    pub fn preview(
        &mut self,
        Order { features, flow, headers, subset }: Order,
        now: Instant,
    ) -> Preview {
        self.sync_with_scrapes(now);
        self.age_evidence(now);
        let Ok(profile) = features.policy.handler.main_profile(&features.policy.profiles, headers)
        else {
            return Preview::default();
        };
        let (context, mut random) =
            (PluginContext { features: &features, headers, profile, now }, self.random.fork());
        let preview = self.with_candidates(context, subset, &mut random, |candidates, random| {
            let view = |candidate: &Candidate| EndpointView {
                address: candidate.endpoint().target.address,
                matched_tokens: features.reported_match(candidate.matched),
                score: None,
            };
            let mut preview =
                Preview { views: candidates.iter().map(view).collect(), ..Preview::default() };
            let mut timer = |_, _: &_| {};
            let selector = Selector {
                keeps_scores: true,
                ..Selector::new(context, flow.priority, random, &mut timer)
            };
            let Ok(choice) = selector.choose(candidates) else { return preview };
            for (address, score) in choice.scores {
                let position = preview.views.binary_search_by_key(&address, |view| view.address);
                position
                    .into_iter()
                    .for_each(|position| preview.views[position].score = Some(score));
            }
            preview.choice =
                preview.view_of(self.endpoints[choice.position].endpoint.target.address);
            Preview { reasoning: choice.reasoning, ..preview }
        });
        // It would have been the probe, so an ejected endpoint is not chosen again at once.
        let chosen = preview.reasoning.first().map(|pick| pick.chosen().endpoint.id);
        if let Some(&position) = chosen.and_then(|id| self.positions.get(&id)) {
            self.endpoints[position].health.note_dispatch(now);
        }
        preview
    }

    /// Counts a request on the endpoint that something else chose.
    pub fn observe(
        &mut self,
        endpoint: &Endpoint,
        order: Order,
        now: Instant,
    ) -> Option<Assignment> {
        let position = *self.positions.get(&endpoint.id)?;
        Some(self.assign(
            position,
            Stage::Whole,
            &Arc::clone(&order.features),
            Some(order.flow),
            now,
        ))
    }
}
