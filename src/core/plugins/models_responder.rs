//! `models-responder`'s screen. The router sees that it is declared, and answers `/v1/models`.

use super::prelude::*;

#[derive(Debug)]
struct ModelsResponder;

pub fn build(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Filter> {
    Arc::new(ModelsResponder)
}

impl Observer for ModelsResponder {}

impl Filter for ModelsResponder {
    /// Keeps the endpoints that list the model, and those with no list unless it is an adapter.
    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        let name = &*ctx.features.target_model;
        if name.is_empty() {
            return;
        }
        let is_adapter =
            candidates.iter().any(|c| c.listed(name).is_some_and(|model| model.parent.is_some()));
        prefer(candidates, |c| c.listed(name).is_some() || !is_adapter && !c.has_model_list());
    }
}
