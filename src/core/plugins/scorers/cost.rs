//! usher's own policy: the delay, in tokens, that a request would suffer and cause.

use crate::core::plugins::prelude::*;

/// A miss on a prefill endpoint delays later requests too, and evicts another prefix.
const MISS_WEIGHT: f64 = 5.0;
/// A request costs a decode step as much as this many tokens of context do.
const REQUEST_TOKENS: f64 = 500.0;
/// A decode endpoint must fetch and find room for what it does not hold.
const FETCH_WEIGHT: f64 = 4.0;

/// Moving an adapter to the device takes about as long as prefilling this many tokens.
const ADAPTER_TOKENS: f64 = 500.0;

#[derive(Debug)]
struct Cost(IndexRef);

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Scorer> {
    Arc::new(Cost(inputs.backlog_prefix(parameters)))
}

impl Cost {
    fn of(&self, ctx: PluginContext, candidate: &Candidate) -> f64 {
        self.of_tokens(ctx, candidate) + Self::of_adapter(ctx, candidate)
    }

    /// The wait for an adapter that is not on the device. With no free slot, another must end first.
    fn of_adapter(ctx: PluginContext, candidate: &Candidate) -> f64 {
        let slots = candidate.reading.filter(|_| candidate.service != Service::Model);
        let slots = slots.and_then(|reading| reading.lora.as_ref());
        let Some(slots) = slots.filter(|s| !s.running.contains(&ctx.features.target_model)) else {
            return 0.0;
        };
        let is_full = slots.max.is_some_and(|max| slots.running.len() as u64 >= max);
        OWN_WAIT_WEIGHT * ADAPTER_TOKENS * if is_full { 4.0 } else { 1.0 }
    }

    fn of_tokens(&self, ctx: PluginContext, candidate: &Candidate) -> f64 {
        let (workload, uncached) = (candidate.workload(), candidate.uncached_tokens(ctx, self.0));
        if ctx.profile.stage == Stage::Whole {
            return workload.cost(uncached, ctx.features.prompt_tokens) * candidate.slowness;
        }
        let (uncached, prompt) =
            (f64::from(uncached.max(1)), f64::from(ctx.features.prompt_tokens));
        let (backlog, batch) = (workload.backlog_tokens, workload.requests + 1.0);
        let external = candidate.external as f64;
        let drag = workload.fullness() * candidate.slowness;
        let tokens = match ctx.profile.stage {
            Stage::Prefill => {
                // Scaling the miss too would idle a slow endpoint until the fast ones are swamped.
                let wait = backlog + (1.0 + external) * uncached;
                return drag * wait + MISS_WEIGHT * uncached;
            }
            Stage::Decode => {
                let context = candidate.context_tokens() as f64 + external * prompt;
                OWN_WAIT_WEIGHT * backlog
                    + context
                    + batch * REQUEST_TOKENS
                    + FETCH_WEIGHT * uncached
            }
            Stage::Encode | Stage::Whole => batch,
        };
        drag * tokens
    }
}

impl Observer for Cost {}

impl Scorer for Cost {
    fn prices_adapters(&self) -> bool {
        true
    }

    fn terms(&self, ctx: PluginContext, candidate: &Candidate) -> Option<Vec<(&'static str, f64)>> {
        let workload = candidate.workload();
        let mut terms = vec![
            ("Cost", self.of(ctx, candidate)),
            ("Uncached u", candidate.uncached_tokens(ctx, self.0).max(1).into()),
            ("Backlog W", workload.backlog_tokens),
            ("Requests n", workload.requests),
            ("full", workload.fullness()),
            ("slow", candidate.slowness),
        ];
        if ctx.profile.stage == Stage::Decode {
            terms.push(("Context C", candidate.context_tokens() as f64));
        }
        Some(terms)
    }

    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        score_each(candidates, scores, |candidate| Some(self.of(ctx, candidate)));
        let lowest = scores.iter().copied().fold(f64::INFINITY, f64::min);
        scores.iter_mut().for_each(|score| *score = lowest / *score);
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;
    use crate::testing::found;

    #[test]
    fn a_hampered_prefiller_takes_a_miss_before_the_others_are_swamped() {
        let config = "[{type: header-profile-handler, parameters: {defaultProfile: p}}, \
            {type: prefill-filter, name: f}, {type: usher-cost-scorer, name: s}]\n\
            schedulingProfiles: [{name: p, plugins: [{pluginRef: f}, {pluginRef: s}]}]";
        let mut fixture = Fixture::new(config, 2);
        fixture.pool.replace([0, 1].map(|index| found(index).in_role("prefill")));
        fixture.report(1, Reading { kv_usage: Some(0.75), ..waiting(0) });
        fixture.occupy(&[2, 0]);
        // 128 + 64 + 5 * 64 = 512; 1.75 * 64 + 5 * 64 = 432.
        assert_eq!(fixture.scores(prompt(1, 0, 1)), [0.844, 1.0]);
    }

    #[test]
    fn a_worked_example() {
        let three_quarters_full = Reading { kv_usage: Some(0.75), ..waiting(0) };
        let readings = [waiting(2), waiting(0), three_quarters_full];
        let mut fixture = Fixture::reading("{type: usher-cost-scorer}", readings);
        fixture.warm(0, prompt(1, 2, 0));
        fixture.occupy(&[0, 1, 0]);
        // 4 * 64 + 3 * (64 + 64) = 640; 4 * (64 + 192) + 2 * 256 = 1536; 1.75 * 1024 = 1792.
        assert_eq!(fixture.scores(prompt(1, 2, 1)), [1.0, 0.417, 0.357]);
    }
}
