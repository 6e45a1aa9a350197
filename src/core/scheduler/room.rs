//! Which endpoints could take a request now. The queue and the pick share this one answer.

use super::{Candidate, Narrowing, PluginContext, Profile, Selector, Unassigned, mean_of};
use crate::core::{
    flow_control::{Ceiling, Reach, Wait},
    health::{HealthTier, Probe},
};

/// What a request that may wait is judged by.
#[derive(Clone, Copy)]
pub(super) struct Gate {
    pub ceiling: Ceiling,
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
        let priority = (!matches!(gate.ceiling, Ceiling::Each(_))).then_some(self.priority);
        let reach = Reach::of(
            (gate.generation, &profile.name, priority),
            candidates.iter().map(Candidate::reach_key),
        );

        // A broken endpoint looks idle, which is no reason to overflow onto it, but for a probe.
        let tiers = candidates.iter().filter(|c| c.probe == Probe::No).map(|c| c.tier);
        let worst_usable = tiers.min().unwrap_or(HealthTier::Good).max(HealthTier::Degraded);
        candidates.retain(|c| c.tier <= worst_usable || c.probe > Probe::No);
        let detector = &ctx.features.policy.detector.plugin;
        if candidates.iter().any(|c| c.can_take_work() && !detector.ignores(ctx, c)) {
            candidates.retain(|c| !detector.ignores(ctx, c));
        }
        self.check_ceiling(gate, reach, candidates).map_err(Unassigned::MustWait)?;
        profile.narrow(Narrowing::Load, ctx, candidates, self.random);
        // Headroom lets a request follow its prefix, but does not let more requests in.
        if !candidates.iter().any(|c| self.has_room(gate, c, false)) {
            return Err(Unassigned::MustWait(Wait::NoRoom(Some(reach))));
        }
        candidates.retain(|c| self.has_room(gate, c, true));
        Ok(())
    }

    /// Holds a request to what its priority may take of the `usable` endpoints together.
    fn check_ceiling(
        &mut self,
        gate: Gate,
        reach: Reach,
        usable: &[Candidate],
    ) -> Result<(), Wait> {
        let ctx = self.ctx;
        let mean_below = |ceiling| {
            let detector = &ctx.features.policy.detector.plugin;
            // One long queue must not count against the room on other endpoints.
            let share = |c| detector.saturation_of(ctx, c, false).min(1.0);
            let mean = mean_of(usable.iter().filter(|c| c.can_take_work()).map(share));
            mean.filter(|&mean| mean < ceiling).ok_or(Wait::NoRoom(Some(reach)))
        };
        let interval = match gate.ceiling {
            Ceiling::Each(_) => None,
            Ceiling::Reserve(ceiling) => mean_below(ceiling).map(|_| None)?,
            Ceiling::Paced(policy) => policy.interval(mean_below(1.0)?),
        };
        let Some(interval) = interval else { return Ok(()) };
        self.selection.is_paced = true;
        match usable.iter().filter_map(|c| c.state.paced_at).max().map(|last| last + interval) {
            Some(until) if ctx.now < until => Err(Wait::Paced { reach, until }),
            _ => Ok(()),
        }
    }

    fn has_room(&self, gate: Gate, candidate: &Candidate, with_headroom: bool) -> bool {
        let detector = &self.ctx.features.policy.detector.plugin;
        candidate.can_take_work()
            && detector.saturation_of(self.ctx, candidate, with_headroom)
                < gate.ceiling.per_endpoint()
    }
}

impl Candidate<'_> {
    fn can_take_work(&self) -> bool {
        self.tier < HealthTier::Unavailable && !self.endpoint().awaits_scrape()
    }
}
