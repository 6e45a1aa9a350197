//! Gathers what the plugins may know of each endpoint, for one request.

use fastrand::Rng;

use super::{Candidate, PluginContext, Policy, Scheduler, Subset, speed::PoolSpeed};
use crate::core::health::HealthTier;

/// An endpoint with no load gauge is charged this many more requests than the busiest that is
/// known, so that it ranks behind its peers without being starved.
const UNKNOWN_LOAD_MARGIN: u64 = 2;

impl Scheduler {
    pub(super) fn with_candidates<T>(
        &self,
        context: PluginContext,
        subset: Option<&Subset>,
        random: &mut Rng,
        use_them: impl FnOnce(Vec<Candidate>, &mut Rng) -> T,
    ) -> T {
        let busiest = self.endpoints.iter().filter_map(|state| state.snapshot.last_external).max();
        let unknown_external = busiest.unwrap_or(0).saturating_add(UNKNOWN_LOAD_MARGIN);
        let pool_speed = PoolSpeed::of(self.endpoints.iter().map(|state| &state.speed));

        let specs = &context.features.policy.indexes;
        let mut matched = vec![0; self.endpoints.len() * specs.len()];
        for (index, (spec, chain)) in specs.iter().zip(&context.features.chains).enumerate() {
            let Some(id) = self.id_of(spec) else { continue };
            // Endpoints that hold any of a prompt tend to hold the same part of it.
            let (mut guess, stride) = (0, chain.stride_among(self.endpoints.len()));
            for (position, state) in self.endpoints.iter().enumerate() {
                let held = state.cache(id).map(|cache| cache.matched(&chain.hashes, guess));
                guess = held.unwrap_or(guess);
                matched[position * specs.len() + index] =
                    state.matched(spec, chain, held.unwrap_or(0), stride);
            }
        }

        let mut allowed = Vec::with_capacity(self.endpoints.len());
        for (position, state) in self.endpoints.iter().enumerate() {
            if subset.is_some_and(|subset| !subset.allows(state.endpoint.target.address)) {
                continue;
            }
            allowed.push(Candidate {
                position,
                state,
                tier: match self.settings.ejects {
                    true => state.tier(context.features.fingerprint, context.now, random),
                    false => HealthTier::Good,
                },
                matched: &matched[position * specs.len()..][..specs.len()],
                reading: state.snapshot.fresh(context.now),
                external: state.snapshot.external(context.now).unwrap_or(unknown_external),
                slowness: pool_speed.slowness(&state.speed),
                score: 0.0,
            });
        }
        use_them(allowed, random)
    }
}

/// A queue drains, and other clients come and go, with no event that we would see. A request that
/// may be shed is judged by the whole pool.
pub(super) fn request_gauges(policy: &Policy, priority: i32, candidates: &[Candidate]) {
    let judges_all = policy.sheds(priority) && policy.detector.plugin.needs_live_gauges()
        || priority < 0 && !policy.admitters.is_empty();
    if judges_all || policy.needs_live_gauges() {
        let may_move = |c: &&Candidate| {
            judges_all
                || c.reading.is_some_and(|r| {
                    r.waiting > Some(0) || c.state.snapshot.last_external > Some(0)
                })
        };
        candidates.iter().filter(may_move).for_each(|c| c.endpoint().gauges_wanted.notify_one());
    }
}
