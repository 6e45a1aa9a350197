//! Decides which endpoint, if any, to eject after a failed reply.
//!
//! A destination passes on its helpers' errors, so a failure counts against every endpoint that was
//! involved, and the one that the failures have in common is ejected.

use std::{sync::Arc, time::Instant};

use super::{Change, EndpointHealth, HealthChanges, failures::Peers};
use crate::core::pool::EndpointId;

/// A request that got a 5xx or no reply.
pub struct Failure {
    pub fingerprint: u64,
    pub dispatched_at: Instant,
    pub destination: EndpointId,
    /// The positions in the pool of the endpoints that worked on it.
    pub involved: Vec<usize>,
    /// Whether an endpoint that worked on it has since left, restarted or become unreachable.
    pub has_lost_endpoint: bool,
    /// Whether the pool has roles. If so, an endpoint is compared only with those of its own role.
    pub has_roles: bool,
}

pub fn record_failure(
    pool: &mut [&mut EndpointHealth],
    mut failure: Failure,
    now: Instant,
) -> HealthChanges {
    // An endpoint that is known to be gone or broken accounts for the failure by itself.
    let is_ejected = |&position: &usize| pool[position].is_ejected();
    if failure.has_lost_endpoint || failure.involved.iter().any(is_ejected) {
        failure.involved.retain(is_ejected);
    }
    let ids: Vec<_> = failure.involved.iter().map(|&position| pool[position].endpoint.id).collect();
    for (&position, id) in failure.involved.iter().zip(&ids) {
        let record = &mut pool[position].record;
        if record.note_failure(failure.fingerprint, failure.dispatched_at, now) {
            ids.iter().filter(|other| *other != id).for_each(|&other| record.share_failure(other));
        }
    }
    let involved = failure.involved.iter();
    involved.flat_map(|&position| maybe_eject(pool, position, &failure, now)).collect()
}

/// Ejects the endpoint at `position` if it fails far more than its peers, and restores any ejected
/// peer that no longer stands out.
fn maybe_eject(
    pool: &mut [&mut EndpointHealth],
    position: usize,
    failure: &Failure,
    now: Instant,
) -> HealthChanges {
    let suspect = Arc::clone(&pool[position].endpoint);
    let mut changes = Vec::new();
    let is_peer =
        |other: &EndpointHealth| !failure.has_roles || other.endpoint.has_role_of(&suspect);
    let peers = pool.iter().enumerate().filter(|(_, h)| h.endpoint.is_reachable() && is_peer(h));
    let peers = Peers::among(peers.map(|(position, health)| (position, &health.record)), now);
    for (at, other) in pool.iter_mut().enumerate().filter(|(at, _)| *at != position) {
        if other.is_ejected()
            && is_peer(other)
            && other.record.restore_if_peers_fail_too(at, &peers)
        {
            changes.push((Arc::clone(&other.endpoint), Change::Restored));
        }
    }

    let is_helper = suspect.id != failure.destination;
    let failures_of =
        |id| pool.iter().find(|h| h.endpoint.id == id).map_or(0, |h| h.record.failures);
    if pool[position].record.is_explained_by_partners(failures_of, is_helper) {
        return changes;
    }
    // A helper with no peers can still be ejected, because the destination can do its work.
    let peers = if is_helper { peers.or_healthy_peer(position) } else { peers };
    if pool[position].record.eject_if_to_blame(position, &peers, now) {
        pool.iter_mut().for_each(|health| health.record.discount_shared_with(suspect.id));
        changes.push((suspect, Change::Ejected));
    }
    changes
}
