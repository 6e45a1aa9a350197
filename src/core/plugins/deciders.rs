//! The deciders, which say whether a stage of a request goes to an endpoint of its own.

use super::prelude::*;

#[derive(Debug)]
enum Decider {
    Always,
    WithMedia,
    /// With no least number of uncached tokens, it never splits.
    ByPrefix {
        index: IndexRef,
        uncached_tokens: Option<u64>,
        prompt_tokens: u64,
    },
}

pub fn build_always(_: &mut Fields, _: &mut dyn Inputs) -> Built {
    Arc::new(Decider::Always)
}

pub fn build_multimodal(_: &mut Fields, _: &mut dyn Inputs) -> Built {
    Arc::new(Decider::WithMedia)
}

pub fn build_prefix_based(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Built {
    Arc::new(Decider::ByPrefix {
        index: inputs.prefix(parameters),
        uncached_tokens: parameters.count("nonCachedTokens").filter(|&tokens| tokens > 0),
        prompt_tokens: parameters.count("promptTokens").unwrap_or(0),
    })
}

impl Plugin for Decider {
    fn splits(&self, context: PluginContext, destination: &Candidate) -> bool {
        match *self {
            Self::Always => true,
            Self::WithMedia => !context.features.modalities.is_empty(),
            Self::ByPrefix { index, uncached_tokens, prompt_tokens } => {
                let uncached = u64::from(destination.uncached_tokens(context, index));
                u64::from(context.features.prompt_tokens) >= prompt_tokens
                    && uncached_tokens.is_some_and(|least| uncached >= least)
            }
        }
    }
}
