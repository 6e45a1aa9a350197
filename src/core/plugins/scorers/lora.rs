//! Prefers an endpoint that runs the request's LoRA adapter, or has room to load it.

use crate::core::plugins::prelude::*;

#[derive(Debug)]
struct Lora;

pub fn build(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Scorer> {
    Arc::new(Lora)
}

impl Observer for Lora {}

impl Scorer for Lora {
    fn needs_live_gauges(&self) -> bool {
        true
    }

    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let model = &ctx.features.target_model;
        score_each(candidates, scores, |candidate| {
            let lora = candidate.reading?.lora.as_ref()?;
            // vLLM puts one adapter in both lists, and it takes only one slot.
            let only_waiting = lora.waiting.iter().filter(|name| !lora.running.contains(name));
            let taken = (lora.running.len() + only_waiting.count()) as u64;
            if lora.running.contains(model) {
                Some(1.0)
            } else if lora.max.is_some_and(|max| taken < max) {
                Some(0.8)
            } else {
                lora.waiting.contains(model).then_some(0.6)
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use crate::core::{pool::LoraSlots, scheduler::test_support::*};

    #[test]
    fn a_worked_example() {
        let serving = |running: &str, queued: &str| {
            let (running, queued) = (vec![running.into()], vec![queued.into()]);
            let lora = Some(LoraSlots { max: Some(2), running, waiting: queued });
            Reading { lora, ..waiting(0) }
        };
        let readings = [serving("m", "a"), serving("a", "a"), serving("a", "m"), serving("a", "b")];
        let mut fixture = Fixture::reading("{type: lora-affinity-scorer}", readings);
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [1.0, 0.8, 0.6, 0.0]);
    }
}
