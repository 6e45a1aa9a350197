//! One endpoint's faults of one class, and the test of whether they are too many to be chance.
//!
//! A run is the faults since its last delivery. A spell outlasts deliveries, until they outweigh
//! its faults (a CUSUM test), and so catches an endpoint that fails only some of its requests.

use std::{
    collections::VecDeque,
    f64::consts::LN_2,
    time::{Duration, Instant},
};

use super::{Delivered, fault::Class};
use crate::core::pool::EndpointId;

/// Faults count against an endpoint if their probability, at its peers' rate, is at most this.
const SIGNIFICANCE: f64 = 1e-5;
const LONGEST_NEEDED_RUN: f64 = 30.0;
const MAX_STRIKES: usize = 128;
/// How long a peer's run counts as evidence that the requests are at fault.
const PEER_MEMORY: Duration = Duration::from_secs(3);
/// How long the roles of a failed request are tried apart.
const PARTNER_MEMORY: Duration = Duration::from_secs(10);
/// An endpoint's rate of faults is that of about this many requests, so that it follows the traffic.
const RATE_WINDOW: f64 = 50.0;

impl Class {
    /// The shortest run that counts, and the lowest rate of faults that peers are taken to have.
    fn thresholds(self) -> (f64, f64) {
        if self.is_often_the_clients() { (5.0, 0.08) } else { (3.0, 0.02) }
    }
}

#[derive(Debug)]
pub(super) struct Strike {
    pub number: u64,
    pub conversation: u64,
    /// The position and hash of the prompt's last whole block.
    pub last_block: Option<(usize, u64)>,
    /// The other endpoints that worked on the request.
    pub partners: Vec<EndpointId>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    faults: f64,
    deliveries: f64,
}

#[derive(Debug, Default)]
pub(super) struct Strikes {
    run: VecDeque<Strike>,
    latest_at: Option<Instant>,
    /// Whether the latest fault came after output, so that a first token does not disprove it.
    is_after_output: bool,
    /// The spell's replies, and the peers' rate of faults at its latest fault.
    spell: Counts,
    peers_rate: f64,
    /// The number of the request that began the spell.
    since: Option<u64>,
    /// Requests from this number on were sent after a peer had delivered during the spell.
    witnessed_from: Option<u64>,
    /// The faults that a delivery followed. These are blamed on the requests.
    settled: Counts,
}

/// The endpoints in use, against which one of them is compared.
#[derive(Debug, Default)]
pub(super) struct Peers {
    settled: Counts,
    /// The two shortest recent runs, with their endpoints' positions in the pool.
    shortest: Vec<(usize, usize)>,
}

impl Peers {
    pub fn among<'a>(all: impl Iterator<Item = (usize, &'a Strikes)>, now: Instant) -> Self {
        let mut peers = Self::default();
        for (position, strikes) in all {
            peers.settled.faults += strikes.settled.faults;
            peers.settled.deliveries += strikes.settled.deliveries;
            let is_recent = strikes.has_struck_within(PEER_MEMORY, now);
            peers.shortest.push((if is_recent { strikes.len() } else { 0 }, position));
            peers.shortest.sort_unstable();
            peers.shortest.truncate(2);
        }
        peers
    }

    /// Adds an imaginary peer with no faults, if the endpoint at `position` has no peer.
    pub fn or_sound_peer(mut self, position: usize) -> Self {
        if !self.has_other_than(position) {
            self.shortest.push((0, usize::MAX));
        }
        self
    }

    pub fn has_other_than(&self, position: usize) -> bool {
        self.shortest.iter().any(|&(_, other)| other != position)
    }

    /// The others' rate of faults. `own` is left out, if it is among these peers.
    pub fn rate_without(&self, own: Option<&Strikes>) -> f64 {
        let own = own.map(|own| own.settled).unwrap_or_default();
        let faults = (self.settled.faults - own.faults).max(0.0);
        faults / (faults + (self.settled.deliveries - own.deliveries).max(0.0) + 1.0)
    }

    /// Whether the faults are too many to be chance at `rate`. False for an endpoint with no peer.
    pub fn blame(&self, position: usize, strikes: &Strikes, class: Class, rate: f64) -> bool {
        let Some(&(least, _)) = self.shortest.iter().find(|(_, other)| *other != position) else {
            return false;
        };
        let needed =
            (SIGNIFICANCE.ln() / rate.ln()).clamp(class.thresholds().0, LONGEST_NEEDED_RUN);
        strikes.len() as f64 >= needed + 2.0 * least as f64
            || least == 0 && strikes.suspicion(class, rate) >= 1.0
    }
}

impl Strikes {
    pub fn len(&self) -> usize {
        self.run.len()
    }

    pub fn is_clean(&self) -> bool {
        self.since.is_none()
    }

    /// The conversations that it has failed with no partner to blame.
    pub fn conversations(&self) -> impl Iterator<Item = u64> {
        self.run
            .iter()
            .filter(|strike| strike.partners.is_empty())
            .map(|strike| strike.conversation)
    }

    pub fn has_struck_since(&self, time: Instant) -> bool {
        self.latest_at >= Some(time)
    }

    /// Whether a prompt carries on from one that has a strike, as a conversation with no turns does.
    /// The strike then stands for the longer prompt, so a shared preamble hides one fault at most.
    pub fn absorbs(&mut self, blocks: &[u64]) -> bool {
        let is_continued = |&(at, hash): &(usize, u64)| at + 2 < blocks.len() && blocks[at] == hash;
        let mut last_blocks = self.run.iter_mut().map(|strike| &mut strike.last_block);
        let continued = last_blocks.find(|last| last.as_ref().is_some_and(is_continued));
        continued.map(|last| *last = last_whole_block(blocks)).is_some()
    }

    /// Adds a fault. One that `is_outdated` by a later request's delivery is not part of the run.
    pub fn add(&mut self, strike: Strike, is_after_output: bool, is_outdated: bool, now: Instant) {
        self.since.get_or_insert(strike.number);
        (self.latest_at, self.is_after_output) = (Some(now), is_after_output);
        if is_outdated {
            self.settled.faults += 1.0;
            return;
        }
        if self.run.len() == MAX_STRIKES {
            self.run.pop_front();
        }
        self.run.push_back(strike);
    }

    /// Adds a fault to the spell. Past twice what is needed, more would only delay its end.
    pub fn raise_suspicion(&mut self, class: Class, peers_rate: f64) {
        self.peers_rate = peers_rate;
        self.spell.faults += f64::from(self.suspicion(class, peers_rate) < 2.0);
    }

    /// The log-likelihood ratio of the spell, where 1 is significant. A broken endpoint is taken
    /// to fail half of what its peers deliver.
    fn suspicion(&self, class: Class, peers_rate: f64) -> f64 {
        let sound = peers_rate.max(class.thresholds().1);
        let for_each_fault = ((1.0 + sound) / 2.0 / sound).ln();
        (self.spell.faults * for_each_fault - self.spell.deliveries * LN_2) / -SIGNIFICANCE.ln()
    }

    pub fn is_disproved_by(&self, is_whole_reply: bool) -> bool {
        is_whole_reply || !self.is_after_output
    }

    /// Clears the strikes of requests that were sent no later than the delivered one.
    pub fn note_delivery(&mut self, class: Class, number: u64, is_whole_reply: bool) {
        let Counts { faults, deliveries } = &mut self.settled;
        if is_whole_reply {
            let kept = (RATE_WINDOW / (*faults + *deliveries + 1.0)).min(1.0);
            (*faults, *deliveries) = (*faults * kept, *deliveries * kept + 1.0);
        }
        if self.since.is_none_or(|since| number < since) || !self.is_disproved_by(is_whole_reply) {
            return;
        }
        let before = self.run.len();
        self.run.retain(|strike| strike.number > number);
        self.settled.faults += (before - self.run.len()) as f64;
        self.spell.deliveries += f64::from(is_whole_reply);
        if self.suspicion(class, self.peers_rate) <= 0.0 && self.run.is_empty() {
            self.clear();
        }
    }

    /// Ends the spell, for faults that turned out to be everyone's. The run still informs peers.
    pub fn drop_suspicion(&mut self) {
        (self.spell, self.witnessed_from) = Default::default();
        self.since = self.run.back().map(|strike| strike.number);
    }

    pub fn clear(&mut self) {
        *self = Self { settled: self.settled, ..Self::default() };
    }

    /// Notes the latest request that a peer has delivered, as the request `next` is sent.
    pub fn note_witness(&mut self, delivered: Delivered, next: u64) {
        if self.since.is_some_and(|since| self.disproof_among(delivered) > since) {
            self.witnessed_from.get_or_insert(next);
        }
    }

    /// The latest request that got past the point where this endpoint's requests fail.
    fn disproof_among(&self, delivered: Delivered) -> u64 {
        if self.is_after_output { delivered.whole_reply } else { delivered.first_output }
    }

    /// Whether a peer delivered between the spell's first fault and this request. Without that,
    /// the whole pool may have been failing each time.
    pub fn is_witnessed(&self, number: u64) -> bool {
        self.witnessed_from.is_some_and(|from| from <= number)
    }

    /// Whether partners that have not delivered since can account for the whole run.
    pub fn is_explained_by_partners(
        &self,
        run_of: impl Fn(EndpointId) -> usize,
        is_helper: bool,
    ) -> bool {
        let mut partners: Vec<_> = self.run.iter().flat_map(|s| &s.partners).copied().collect();
        partners.sort_unstable();
        let accounted =
            partners.chunk_by(PartialEq::eq).map(|same| same.len().min(run_of(same[0])));
        // A destination can be tried alone, so its faults may be spread over several helpers.
        let accounted = if is_helper { accounted.max().unwrap_or(0) } else { accounted.sum() };
        self.is_latest_shared() && accounted >= self.len()
    }

    /// Whether the next request must run without helpers, to show which endpoint is failing.
    pub fn must_try_alone(&self, now: Instant) -> bool {
        self.len() >= 3 && self.is_latest_shared() && self.has_struck_within(PARTNER_MEMORY, now)
    }

    pub fn fails_only_with(&self, other: EndpointId, now: Instant) -> bool {
        self.len() > 1
            && self.run.iter().all(|strike| strike.partners.contains(&other))
            && self.has_struck_within(PARTNER_MEMORY, now)
    }

    pub fn discount_shared_with(&mut self, culprit: EndpointId) {
        self.run.retain(|strike| !strike.partners.contains(&culprit));
    }

    fn is_latest_shared(&self) -> bool {
        self.run.back().is_some_and(|strike| !strike.partners.is_empty())
    }

    fn has_struck_within(&self, time: Duration, now: Instant) -> bool {
        self.latest_at.is_some_and(|at| now < at + time)
    }
}

pub(super) fn last_whole_block(blocks: &[u64]) -> Option<(usize, u64)> {
    blocks.len().checked_sub(2).map(|at| (at, blocks[at]))
}
