//! The deciders, which say whether a stage of a request goes to an endpoint of its own.

use super::prelude::*;

#[derive(Debug)]
enum Split {
    /// Splits every request.
    Always,
    /// Splits the requests that carry media.
    WithMedia,
    /// Splits the prompts that reach both minimums, or none if `uncached_tokens` is `None`.
    ByPrefix { index: IndexRef, uncached_tokens: Option<u64>, prompt_tokens: u64 },
}

pub fn build_always(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Decider> {
    Arc::new(Split::Always)
}

pub fn build_multimodal(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Decider> {
    Arc::new(Split::WithMedia)
}

pub fn build_prefix_based(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Decider> {
    Arc::new(Split::ByPrefix {
        index: inputs.prefix(parameters),
        uncached_tokens: parameters.count("nonCachedTokens").filter(|&tokens| tokens > 0),
        prompt_tokens: parameters.count("promptTokens").unwrap_or(0),
    })
}

impl Observer for Split {}

impl Decider for Split {
    fn splits(&self, ctx: PluginContext, destination: &Candidate) -> bool {
        match *self {
            Self::Always => true,
            Self::WithMedia => !ctx.features.modalities.is_empty(),
            Self::ByPrefix { index, uncached_tokens, prompt_tokens } => {
                let uncached = u64::from(destination.uncached_tokens(ctx, index));
                u64::from(ctx.features.prompt_tokens) >= prompt_tokens
                    && uncached_tokens.is_some_and(|least| uncached >= least)
            }
        }
    }
}
