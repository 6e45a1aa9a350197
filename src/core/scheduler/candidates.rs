//! Gathers what the plugins may know of each endpoint, for one request.

use fastrand::Rng;

use super::{Ask, Candidate, Policy, Scheduler, Subset, speed::PoolSpeed};
use crate::core::health::Standing;

/// An endpoint with no load gauge is charged this many more requests than the busiest that is
/// known, so that it ranks behind its peers without being starved.
const UNKNOWN_LOAD_MARGIN: u64 = 2;

impl Scheduler {
    pub(super) fn with_candidates<T>(
        &self,
        ask: Ask,
        subset: Option<&Subset>,
        random: &mut Rng,
        use_them: impl FnOnce(Vec<Candidate>, &mut Rng) -> T,
    ) -> T {
        let busiest = self.ledgers.iter().filter_map(|ledger| ledger.snapshot.last_foreign).max();
        let unknown_foreign = busiest.unwrap_or(0).saturating_add(UNKNOWN_LOAD_MARGIN);
        let pool_speed = PoolSpeed::of(self.ledgers.iter().map(|ledger| &ledger.speed));

        let specs = &ask.demand.policy.indexes;
        let mut matched = vec![0; self.ledgers.len() * specs.len()];
        for (index, (spec, chain)) in specs.iter().zip(&ask.demand.chains).enumerate() {
            let Some(id) = self.id_of(spec) else { continue };
            // Endpoints that hold any of a prompt tend to hold the same part of it.
            let (mut guess, stride) = (0, chain.stride_among(self.ledgers.len()));
            for (place, ledger) in self.ledgers.iter().enumerate() {
                let held = ledger.cache(id).map(|cache| cache.matched(&chain.hashes, guess));
                guess = held.unwrap_or(guess);
                matched[place * specs.len() + index] =
                    ledger.matched(spec, chain, held.unwrap_or(0), stride);
            }
        }

        let mut allowed = Vec::with_capacity(self.ledgers.len());
        for (place, ledger) in self.ledgers.iter().enumerate() {
            if subset.is_some_and(|subset| !subset.allows(ledger.endpoint.target.address)) {
                continue;
            }
            allowed.push(Candidate {
                place,
                ledger,
                standing: match self.settings.ejects {
                    true => ledger.standing(ask.demand.fingerprint, ask.now, random),
                    false => Standing::Good,
                },
                matched: &matched[place * specs.len()..][..specs.len()],
                reading: ledger.snapshot.fresh(ask.now),
                foreign: ledger.snapshot.foreign(ask.now).unwrap_or(unknown_foreign),
                slowness: pool_speed.slowness(&ledger.speed),
                score: 0.0,
            });
        }
        use_them(allowed, random)
    }
}

/// A queue drains, and other clients come and go, with no event that we would see. A request that
/// may be shed is judged by the whole pool.
pub(super) fn ask_for_gauges(policy: &Policy, priority: i32, candidates: &[Candidate]) {
    let judges_all = policy.sheds(priority) && policy.detector.plugin.needs_live_gauges()
        || priority < 0 && !policy.admitters.is_empty();
    if judges_all || policy.needs_live_gauges() {
        let may_move = |c: &&Candidate| {
            judges_all
                || c.reading.is_some_and(|r| {
                    r.waiting > Some(0) || c.ledger.snapshot.last_foreign > Some(0)
                })
        };
        candidates.iter().filter(may_move).for_each(|c| c.endpoint().gauges_wanted.notify_one());
    }
}
