//! A pick that is computed but not acted on, for shadow mode.

use std::{net::SocketAddr, time::Instant};

use super::{PickRequest, Reasoning, Scheduler, Selector, Unassigned};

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
    /// Whether it would have been held first. The choice is where it would go if it could not be.
    pub would_hold: bool,
    /// Every candidate, sorted by address.
    views: Vec<EndpointView>,
}

impl Preview {
    pub fn view_of(&self, address: SocketAddr) -> Option<EndpointView> {
        Some(self.views[self.views.binary_search_by_key(&address, |view| view.address).ok()?])
    }
}

impl Scheduler {
    pub fn preview(&mut self, request: PickRequest, now: Instant) -> Preview {
        let (mut views, mut would_hold) = (Vec::new(), false);
        self.refresh(now);
        let servers = self.servers_of(&request.features, now);
        let holding = self.holding(&request, now);
        let forecaster = self.forecaster(&request.features);
        let selected =
            self.with_candidates_for(&request, &servers, now, |ctx, mut candidates, random| {
                forecaster.predict(ctx, &mut candidates, &mut |_, _| {});
                views.extend(candidates.iter().map(|candidate| EndpointView {
                    address: candidate.endpoint().target.address,
                    matched_tokens: request.features.reported_match(candidate.matched),
                    score: None,
                }));
                let mut timer = |_, _: &_| {};
                let selector = Selector::new(ctx, request.flow.priority, random, &mut timer);
                let mut selector = Selector { keeps_scores: true, holding, ..selector };
                if let Some(holding) = holding {
                    let verdict = selector.keep_fitting(&mut candidates.clone());
                    would_hold = matches!(verdict, Err(Unassigned::MustWait(_)));
                    selector.holding = Some(super::Holding { terms: None, ..holding });
                }
                selector.select(candidates)
            });
        let Ok(Ok(selection)) = selected else { return Preview { views, ..Preview::default() } };
        for (address, score) in selection.scores {
            let position = views.binary_search_by_key(&address, |view| view.address);
            position.into_iter().for_each(|position| views[position].score = Some(score));
        }
        let at = self.moment(now);
        let chosen = &mut self.endpoints[selection.parts[0].0.position];
        chosen.health.note_pick(false, at);
        let preview = Preview { views, reasoning: selection.reasoning, would_hold, choice: None };
        Preview { choice: preview.view_of(chosen.endpoint.target.address), ..preview }
    }
}
