//! Turns replies, and what scrapes have seen, into ejections and returns.

use std::{sync::Arc, time::Instant};

use super::{Ledger, Placement, Scheduler, health::Peers};
use crate::pool::Endpoint;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Ejected,
    /// A probe succeeded.
    Returning,
    /// The same failures appeared on the other endpoints.
    Pardoned,
}

impl Scheduler {
    /// A reply has begun with a status of 2xx or 5xx.
    pub fn judge(
        &mut self,
        placement: &Placement,
        has_failed: bool,
        now: Instant,
    ) -> Vec<(Arc<Endpoint>, Change)> {
        let mut changes = Vec::new();
        let place = self.places.get(&placement.endpoint.id).filter(|_| self.settings.ejects);
        let Some((&place, fingerprint)) = place.zip(placement.demand.fingerprint) else {
            return changes;
        };
        let ledger = &mut self.ledgers[place];
        ledger.unanswered = 0;
        ledger.catch_up(true, now);
        // What an earlier life of the engine did says nothing of this one.
        if ledger.restarts != placement.restarts || !ledger.endpoint.is_reachable() {
            return changes;
        }
        if !has_failed {
            let returns = ledger.health.note_success(placement.dispatched_at, now);
            changes.extend(returns.then(|| (Arc::clone(&ledger.endpoint), Change::Returning)));
            return changes;
        }

        ledger.health.note_failure(fingerprint, placement.dispatched_at, now);
        let reachable = self.ledgers.iter().enumerate().filter(|(_, l)| l.endpoint.is_reachable());
        let peers = Peers::among(reachable.map(|(place, ledger)| (place, &ledger.health)), now);
        for (other, ledger) in self.ledgers.iter_mut().enumerate() {
            let change = match other == place {
                true => {
                    ledger.health.eject_if_to_blame(place, &peers, now).then_some(Change::Ejected)
                }
                false => ledger.health.pardon_if_excused(other, &peers).then_some(Change::Pardoned),
            };
            changes.extend(change.map(|change| (Arc::clone(&ledger.endpoint), change)));
        }
        changes
    }

    /// Each endpoint, and whether it is out of use.
    pub fn ejections(&mut self, now: Instant) -> Vec<(Arc<Endpoint>, bool)> {
        self.catch_up(now);
        let is_out = |l: &Ledger| l.health.is_ejected() || !l.endpoint.is_reachable();
        let entry = |ledger: &Ledger| {
            (Arc::clone(&ledger.endpoint), self.settings.ejects && is_out(ledger))
        };
        self.ledgers.iter().map(entry).collect()
    }

    pub(super) fn catch_up(&mut self, now: Instant) {
        self.ledgers.iter_mut().for_each(|ledger| ledger.catch_up(self.settings.ejects, now));
    }
}
