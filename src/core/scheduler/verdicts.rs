//! Turns replies, and what scrapes have seen, into ejections and returns.
//!
//! A destination passes on its helpers' errors, so a failure is a strike for every endpoint that
//! was involved, and the one that the failures have in common is ejected.

use std::{sync::Arc, time::Instant};

use super::{Assignment, EndpointState, Scheduler};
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
    Restored,
}

pub type HealthChanges = Vec<(Arc<Endpoint>, Change)>;

impl Scheduler {
    /// A reply has begun with a status of 2xx or 5xx.
    pub fn record_response(
        &mut self,
        assignment: &Assignment,
        has_failed: bool,
        now: Instant,
    ) -> HealthChanges {
        let parts: Vec<_> = assignment.parts().collect();
        self.record_parts(&parts, has_failed, now)
    }

    /// The gateway got no reply from the destination, which therefore called no helper.
    pub fn record_no_response(&mut self, assignment: &Assignment, now: Instant) -> HealthChanges {
        self.record_parts(&[assignment], true, now)
    }

    fn record_parts(
        &mut self,
        parts: &[&Assignment],
        has_failed: bool,
        now: Instant,
    ) -> HealthChanges {
        let (mut changes, main) = (Vec::new(), parts[0]);
        let Some(fingerprint) = main.features.fingerprint.filter(|_| self.settings.ejects) else {
            return changes;
        };
        let (mut involved, mut is_explained) = (Vec::new(), false);
        for part in parts {
            let position = self.positions.get(&part.endpoint.id).copied();
            let position = position
                .filter(|&position| self.endpoints[position].note_response(part.restarts, now));
            is_explained |= position.is_none();
            involved.extend(position.filter(|position| !involved.contains(position)));
        }
        if !has_failed {
            for position in involved {
                let state = &mut self.endpoints[position];
                let returns = state.health.note_success(main.dispatched_at, now);
                changes.extend(returns.then(|| (Arc::clone(&state.endpoint), Change::Returning)));
            }
            return changes;
        }

        // One that is known to be gone or broken accounts for the failure by itself.
        let is_ejected = |&position: &usize| self.endpoints[position].health.is_ejected();
        if is_explained || involved.iter().any(is_ejected) {
            involved.retain(is_ejected);
        }
        let ids: Vec<_> =
            involved.iter().map(|&position| self.endpoints[position].endpoint.id).collect();
        for (&position, id) in involved.iter().zip(&ids) {
            let health = &mut self.endpoints[position].health;
            if health.note_failure(fingerprint, main.dispatched_at, now) {
                ids.iter()
                    .filter(|other| *other != id)
                    .for_each(|&other| health.share_failure(other));
            }
        }
        let has_roles = main.features.policy.profiles.len() > 1;
        for position in involved {
            let is_helper = self.endpoints[position].endpoint.id != main.endpoint.id;
            self.maybe_eject(position, has_roles, is_helper, now, &mut changes);
        }
        changes
    }

    /// Compares it with the endpoints that do the same work.
    fn maybe_eject(
        &mut self,
        position: usize,
        has_roles: bool,
        is_helper: bool,
        now: Instant,
        changes: &mut HealthChanges,
    ) {
        let suspect = Arc::clone(&self.endpoints[position].endpoint);
        let is_peer = |state: &EndpointState| !has_roles || state.endpoint.has_role_of(&suspect);
        let peers = self.endpoints.iter().enumerate();
        let peers = peers.filter(|(_, state)| state.endpoint.is_reachable() && is_peer(state));
        let peers = Peers::among(peers.map(|(position, state)| (position, &state.health)), now);
        for (other, state) in
            self.endpoints.iter_mut().enumerate().filter(|(at, _)| *at != position)
        {
            if state.health.is_ejected()
                && is_peer(state)
                && state.health.restore_if_peers_fail_too(other, &peers)
            {
                changes.push((Arc::clone(&state.endpoint), Change::Restored));
            }
        }

        let failures_of = |id: EndpointId| {
            self.positions
                .get(&id)
                .map_or(0, |&position| self.endpoints[position].health.failures())
        };
        if self.endpoints[position].health.is_explained_by_partners(failures_of, is_helper) {
            return;
        }
        // A lone helper has an alternative too: the destination can do its work.
        let peers = if is_helper { peers.or_clean_one(position) } else { peers };
        if self.endpoints[position].health.eject_if_to_blame(position, &peers, now) {
            self.endpoints.iter_mut().for_each(|state| state.health.forgive(suspect.id));
            changes.push((suspect, Change::Ejected));
        }
    }

    /// Each endpoint, and whether it is out of use.
    pub fn ejections(&mut self, now: Instant) -> Vec<(Arc<Endpoint>, bool)> {
        self.sync_with_scrapes(now);
        let is_out = |l: &EndpointState| l.health.is_ejected() || !l.endpoint.is_reachable();
        let entry = |state: &EndpointState| {
            (Arc::clone(&state.endpoint), self.settings.ejects && is_out(state))
        };
        self.endpoints.iter().map(entry).collect()
    }

    pub(super) fn sync_with_scrapes(&mut self, now: Instant) {
        self.endpoints
            .iter_mut()
            .for_each(|state| state.sync_with_scrapes(self.settings.ejects, now));
    }
}
