//! Picks the prefill's endpoint before the destination, for a handler that asks for that order.

use std::{mem, sync::Arc};

use super::{
    BestMatch, Candidate, HelperStage, Participant, Reasoning, Selector, Stage, Unassigned,
};

/// A pick that is set aside while the destination is chosen, whose records come first.
pub(super) struct EarlyPrefill<'c> {
    helper: Candidate<'c>,
    reasoning: Vec<Reasoning>,
    best_matches: Vec<BestMatch>,
}

impl Selector<'_> {
    /// Makes the pick, if the handler asks for it, and leaves it as the destination's peer.
    pub(super) fn choose_prefill_first<'c>(
        &mut self,
        helper_stages: &[HelperStage],
        all: &[Candidate<'c>],
    ) -> Result<Option<EarlyPrefill<'c>>, Unassigned> {
        self.peer = None;
        let policy = &self.ctx.features.policy;
        let is_early = |helper: &&HelperStage| {
            policy.handler.prefills_first && policy.profiles[helper.profile].stage == Stage::Prefill
        };
        let Some(stage) = helper_stages.iter().find(is_early) else { return Ok(None) };
        let Some(helper) = self.choose_helpers(stage, &[], all)?.pop() else { return Ok(None) };
        self.peer = Some(Arc::clone(&helper.state.endpoint));
        let reasoning = mem::take(&mut self.selection.reasoning);
        let best_matches = self.selection.best_matches.clone();
        Ok(Some(EarlyPrefill { helper, reasoning, best_matches }))
    }

    /// Adopts the early pick, unless it is known to fail together with one of the `participants`.
    pub(super) fn confirm<'c>(
        &mut self,
        EarlyPrefill { helper, reasoning, best_matches }: EarlyPrefill<'c>,
        participants: &[Participant],
    ) -> Option<Candidate<'c>> {
        let fails_with = |(other, _): &Participant| {
            helper.state.health.fails_only_together_with(&other.state.health, self.ctx.now)
        };
        if participants.iter().any(fails_with) {
            return None;
        }
        self.selection.reasoning.extend(reasoning);
        self.selection.best_matches = best_matches;
        Some(helper)
    }
}
