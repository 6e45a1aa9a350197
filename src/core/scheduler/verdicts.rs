//! Turns replies, and what scrapes have seen, into ejections and returns.
//!
//! A destination passes on its helpers' errors, so a failure is a strike for every endpoint that
//! was involved, and the one that the failures have in common is ejected.

use std::{sync::Arc, time::Instant};

use super::{Ledger, Placement, Scheduler};
use crate::core::{
    health::Peers,
    pool::{Endpoint, EndpointId},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Ejected,
    /// A probe succeeded.
    Returning,
    /// The same failures appeared on the other endpoints.
    Pardoned,
}

pub type HealthChanges = Vec<(Arc<Endpoint>, Change)>;

impl Scheduler {
    /// A reply has begun with a status of 2xx or 5xx.
    pub fn judge(
        &mut self,
        placement: &Placement,
        has_failed: bool,
        now: Instant,
    ) -> HealthChanges {
        let parts: Vec<_> = placement.parts().collect();
        self.judge_parts(&parts, has_failed, now)
    }

    /// The gateway got no reply from the destination, which therefore called no helper.
    pub fn judge_unanswered(&mut self, placement: &Placement, now: Instant) -> HealthChanges {
        self.judge_parts(&[placement], true, now)
    }

    fn judge_parts(
        &mut self,
        parts: &[&Placement],
        has_failed: bool,
        now: Instant,
    ) -> HealthChanges {
        let (mut changes, main) = (Vec::new(), parts[0]);
        let Some(fingerprint) = main.demand.fingerprint.filter(|_| self.settings.ejects) else {
            return changes;
        };
        let (mut involved, mut is_explained) = (Vec::new(), false);
        for part in parts {
            let place = self.places.get(&part.endpoint.id).copied();
            let place = place.filter(|&place| self.ledgers[place].hear_reply(part.restarts, now));
            is_explained |= place.is_none();
            involved.extend(place.filter(|place| !involved.contains(place)));
        }
        if !has_failed {
            for place in involved {
                let ledger = &mut self.ledgers[place];
                let returns = ledger.health.note_success(main.dispatched_at, now);
                changes.extend(returns.then(|| (Arc::clone(&ledger.endpoint), Change::Returning)));
            }
            return changes;
        }

        // One that is known to be gone or broken accounts for the failure by itself.
        let is_ejected = |&place: &usize| self.ledgers[place].health.is_ejected();
        if is_explained || involved.iter().any(is_ejected) {
            involved.retain(is_ejected);
        }
        let ids: Vec<_> = involved.iter().map(|&place| self.ledgers[place].endpoint.id).collect();
        for (&place, id) in involved.iter().zip(&ids) {
            let health = &mut self.ledgers[place].health;
            if health.note_failure(fingerprint, main.dispatched_at, now) {
                ids.iter()
                    .filter(|other| *other != id)
                    .for_each(|&other| health.share_strike(other));
            }
        }
        let has_roles = main.demand.policy.profiles.len() > 1;
        for place in involved {
            let is_helper = self.ledgers[place].endpoint.id != main.endpoint.id;
            self.try_suspect(place, has_roles, is_helper, now, &mut changes);
        }
        changes
    }

    /// Compares it with the endpoints that do the same work.
    fn try_suspect(
        &mut self,
        place: usize,
        has_roles: bool,
        is_helper: bool,
        now: Instant,
        changes: &mut HealthChanges,
    ) {
        let suspect = Arc::clone(&self.ledgers[place].endpoint);
        let is_peer = |ledger: &Ledger| !has_roles || ledger.endpoint.has_role_of(&suspect);
        let peers = self.ledgers.iter().enumerate();
        let peers = peers.filter(|(_, ledger)| ledger.endpoint.is_reachable() && is_peer(ledger));
        let peers = Peers::among(peers.map(|(place, ledger)| (place, &ledger.health)), now);
        for (other, ledger) in self.ledgers.iter_mut().enumerate().filter(|(at, _)| *at != place) {
            if ledger.health.is_ejected()
                && is_peer(ledger)
                && ledger.health.pardon_if_excused(other, &peers)
            {
                changes.push((Arc::clone(&ledger.endpoint), Change::Pardoned));
            }
        }

        let strikes_of = |id: EndpointId| {
            self.places.get(&id).map_or(0, |&place| self.ledgers[place].health.strikes())
        };
        if self.ledgers[place].health.may_be_victim(strikes_of, is_helper) {
            return;
        }
        // A lone helper has an alternative too: the destination can do its work.
        let peers = if is_helper { peers.or_clean_one(place) } else { peers };
        if self.ledgers[place].health.eject_if_to_blame(place, &peers, now) {
            self.ledgers.iter_mut().for_each(|ledger| ledger.health.forgive(suspect.id));
            changes.push((suspect, Change::Ejected));
        }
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
