//! Prefers the endpoint whose encoder cache holds most of the request's media.

use crate::core::plugins::{ENCODER_PRODUCER, prelude::*};

#[derive(Debug)]
struct EncoderAffinity {
    producer: String,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Scorer> {
    let named = inputs.producer_name(parameters, "producerName", ENCODER_PRODUCER);
    Arc::new(EncoderAffinity { producer: named.unwrap_or(ENCODER_PRODUCER.into()) })
}

impl Observer for EncoderAffinity {}

impl Scorer for EncoderAffinity {
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let RequestFeatures { policy, media_items, .. } = ctx.features;
        let producer = policy.encoder_caches.iter().find(|step| *step.info.name == self.producer);
        let Some(producer) = producer.filter(|_| !media_items.is_empty()) else { return };
        score_each(candidates, scores, |candidate| {
            Some(producer.plugin.held_share(media_items, candidate.endpoint()))
        });
    }
}
