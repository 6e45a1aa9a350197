//! Which endpoints could take a request now. The queue and the pick share this one answer.

use super::{Candidate, Narrowing, PluginContext, Profile, Selector, Unassigned};
use crate::core::{
    flow_control::{Reach, Wait},
    health::{HealthTier, Probe},
};

/// What a request that may wait is judged by.
#[derive(Clone, Copy)]
pub(super) struct Gate {
    /// An endpoint has room while its saturation is below this.
    pub ceiling: f64,
    /// Changes whenever the pool, its labels or the policy do.
    pub generation: u64,
    pub has_subset: bool,
}

impl Selector<'_> {
    /// Ends early in the usual case of a wait, where no request could go anywhere.
    pub(super) fn check_pool_has_room(&self, all: &[Candidate]) -> Result<(), Unassigned> {
        match self.gate {
            Some(gate)
                if !gate.has_subset && !all.iter().any(|c| self.has_room(gate, c, false)) =>
            {
                Err(Unassigned::MustWait(Wait::NoRoom(None)))
            }
            _ => Ok(()),
        }
    }

    /// Keeps the candidates that the request may use and that have room for it. Without a gate,
    /// that is for the profile's own filters to say.
    pub(super) fn keep_with_room(
        &mut self,
        profile: &Profile,
        candidates: &mut Vec<Candidate>,
    ) -> Result<(), Unassigned> {
        let Some(gate) = self.gate else { return Ok(()) };
        let ctx = PluginContext { profile, ..self.ctx };
        profile.narrow(Narrowing::Identity, ctx, candidates, self.random);
        if candidates.is_empty() {
            return Err(Unassigned::FilteredOut);
        }
        // A retry waits for another endpoint, since leaving a hung one is what made room there.
        if candidates.iter().any(|c| c.is_in_use() && !c.is_avoided) {
            candidates.retain(|c| !c.is_avoided);
        }
        let reach = Reach::of(
            (gate.generation, &profile.name),
            candidates.iter().map(Candidate::reach_key),
        );

        // A broken endpoint looks idle, which is no reason to overflow onto it, but for a probe.
        let tiers = candidates.iter().filter(|c| c.probe == Probe::No).map(|c| c.tier);
        let worst_usable = tiers.min().unwrap_or(HealthTier::Good).max(HealthTier::Degraded);
        candidates.retain(|c| c.tier <= worst_usable || c.probe > Probe::No);
        profile.narrow(Narrowing::Load, ctx, candidates, self.random);
        // Headroom lets a request follow its prefix, but does not let more requests in.
        if !candidates.iter().any(|c| self.has_room(gate, c, false)) {
            return Err(Unassigned::MustWait(Wait::NoRoom(Some(reach))));
        }
        candidates.retain(|c| self.has_room(gate, c, true));
        Ok(())
    }

    fn has_room(&self, gate: Gate, candidate: &Candidate, with_headroom: bool) -> bool {
        let detector = &self.ctx.features.policy.detector.plugin;
        candidate.tier < HealthTier::Unavailable
            && !candidate.endpoint().awaits_scrape()
            && detector.saturation_of(self.ctx, candidate, with_headroom) < gate.ceiling
    }
}
