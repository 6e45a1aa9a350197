//! Decides which endpoint, if any, to set aside after a fault.
//!
//! A destination passes on its helpers' errors, so a fault counts against every endpoint that was
//! involved, and the one that the faults have in common is set aside.

use super::{
    Attempt, Delivered, EndpointHealth, Fault, Moment, Retries, WHOLE_POOL,
    fault::Class,
    standing::Standing,
    strikes::{Peers, Strike, last_whole_block},
};

/// The failed probes that eject for a fault that is often the client's: if the peers have had no
/// such fault meanwhile, and if they have.
const PROBES_TO_EJECT: [u32; 2] = [2, 6];

pub struct Failure<'a> {
    pub attempt: &'a Attempt,
    pub fault: Fault,
    /// The prompt's block hashes, if they are at hand.
    pub blocks: &'a [u64],
    /// The positions in the pool of the endpoints that worked on it.
    pub involved: Vec<usize>,
    /// Whether an endpoint that worked on it has since left, restarted or become unreachable.
    pub has_lost_endpoint: bool,
}

pub fn record_failure(
    pool: &mut [&mut EndpointHealth],
    retries: &mut Retries,
    mut failure: Failure,
    at: Moment,
) {
    // An endpoint that is known to be gone or broken accounts for the failure by itself.
    let is_set_aside = |&position: &usize| pool[position].is_set_aside();
    if failure.has_lost_endpoint || failure.involved.iter().any(is_set_aside) {
        failure.involved.retain(is_set_aside);
    }
    let ids: Vec<_> = failure.involved.iter().map(|&position| pool[position].endpoint.id).collect();
    let Failure { attempt, fault, blocks, .. } = failure;
    let (class, number) = (fault.class(), attempt.number);
    let is_after_output = attempt.latest_token_at().is_some();
    let may_be_the_body = class.is_often_the_clients() && (fault != Fault::Left || is_after_output);
    let mut struck = Vec::new();
    for (&position, &id) in failure.involved.iter().zip(&ids) {
        let health = &mut *pool[position];
        let is_news = retries.note_failure(attempt.identity, id, may_be_the_body, at.now);
        // What it was sent before it was set aside has been counted enough.
        let is_old = health.standing.aside.is_some_and(|aside| number <= aside.since.requests);
        let strikes = &mut health.strikes[class as usize];
        let is_excused = attempt.may_be_misplaced && fault.may_mean_not_here();
        if is_news && !is_old && !is_excused && !strikes.absorbs(blocks) {
            let strike = Strike {
                number,
                conversation: attempt.identity.conversation,
                last_block: last_whole_block(blocks),
                partners: ids.iter().copied().filter(|&other| other != id).collect(),
            };
            let Delivered { first_output, whole_reply } = health.delivered;
            let is_outdated = number < if is_after_output { whole_reply } else { first_output };
            strikes.add(strike, is_after_output, is_outdated, at.now);
            struck.push(position);
        }
    }
    struck.into_iter().for_each(|position| judge(pool, position, &failure, at));
}

/// Sets the endpoint at `position` aside if it fails far more than its peers, and restores any peer
/// that no longer stands out.
fn judge(pool: &mut [&mut EndpointHealth], position: usize, failure: &Failure, at: Moment) {
    let Failure { attempt, fault, .. } = *failure;
    let (suspect, class) = (pool[position].endpoint.clone(), fault.class());
    let group = if attempt.is_for_any_model { WHOLE_POOL } else { pool[position].group };
    let is_peer = |other: &EndpointHealth| {
        other.is_in(group) && (!attempt.has_roles || other.endpoint.has_role_of(&suspect))
    };
    let in_use = pool.iter().enumerate().filter(|(_, h)| h.may_serve() && is_peer(h));
    let peers = Peers::among(in_use.map(|(at, h)| (at, &h.strikes[class as usize])), at.now);
    for (at, other) in pool.iter_mut().enumerate() {
        if at != position && is_peer(other) {
            restore_if_peers_fail_too(other, at, class, &peers);
        }
    }

    let is_helper = suspect.id != attempt.parts[0].0;
    let run_of = |id| {
        pool.iter().find(|h| h.endpoint.id == id).map_or(0, |h| h.strikes[class as usize].len())
    };
    if pool[position].strikes[class as usize].is_explained_by_partners(run_of, is_helper) {
        return;
    }
    // A helper with no peers can still be set aside, because the destination can do its work.
    let peers = if is_helper { peers.or_sound_peer(position) } else { peers };
    let aside_since = pool[position].standing.aside.map(|aside| aside.since.now);
    let has_company = aside_since.is_some_and(|since| {
        let mut in_use = pool.iter().filter(|h| h.is_in(group) && !h.is_set_aside());
        in_use.any(|h| h.strikes[class as usize].has_struck_since(since))
    });

    let health = &mut *pool[position];
    let rate = peers.rate_without(health.may_serve().then(|| &health.strikes[class as usize]));
    let EndpointHealth { standing, strikes, .. } = health;
    let strikes = &mut strikes[class as usize];
    if failure.involved.len() == 1 {
        strikes.raise_suspicion(class, rate);
    }
    let is_witnessed = strikes.is_witnessed(attempt.number);
    match &mut standing.aside {
        Some(aside) => aside.failed_probes += u32::from(is_witnessed),
        None if peers.blame(position, strikes, class, rate) => standing.set_aside(fault, at),
        None => return,
    }
    let failed_probes = standing.aside.map_or(0, |aside| aside.failed_probes);
    let is_proven = match class {
        Class::Error => is_witnessed,
        // The review of its open requests decides, as it knows how long they have been silent.
        Class::Silence => false,
        _ => failed_probes >= PROBES_TO_EJECT[usize::from(has_company)],
    };
    if is_proven {
        standing.eject(fault, at);
    }
    pool.iter_mut().for_each(|h| h.strikes[class as usize].discount_shared_with(suspect.id));
}

/// Faults that move on to the peers were the requests' own.
fn restore_if_peers_fail_too(
    health: &mut EndpointHealth,
    position: usize,
    class: Class,
    peers: &Peers,
) {
    let Some(cause) = health.standing.aside.map(|aside| aside.cause) else { return };
    let strikes = &health.strikes[class as usize];
    let rate = peers.rate_without(health.may_serve().then_some(strikes));
    if cause.class() == class
        && cause != Fault::DeviceLost
        && peers.has_other_than(position)
        && !peers.blame(position, strikes, class, rate)
    {
        health.standing = Standing::default();
        health.strikes[class as usize].drop_suspicion();
    }
}
