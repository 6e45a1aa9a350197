//! Chooses among the candidates: the healthiest that the policy accepts, and alternatives to them.

use std::{mem, net::SocketAddr};

use fastrand::Rng;

use super::{
    Ask, Candidate, Unplaced,
    health::Standing,
    policy::{Lap, NoneLeft},
};

pub(super) struct Choice {
    pub place: usize,
    pub fallbacks: Vec<SocketAddr>,
}

pub(super) struct Chooser<'a> {
    pub ask: Ask<'a>,
    pub may_shed: bool,
    pub alternatives: usize,
    pub random: &'a mut Rng,
    pub lap: Lap<'a>,
}

impl Chooser<'_> {
    /// A worse standing is tried only if nothing better is there, or passes the filters.
    pub fn choose(&mut self, mut all: Vec<Candidate>) -> Result<Choice, Unplaced> {
        let policy = &self.ask.demand.policy;
        let standings = all.iter().map(|candidate| candidate.standing);
        let Some((best, worst)) = standings.clone().min().zip(standings.max()) else {
            return Err(if self.may_shed { Unplaced::Shed } else { Unplaced::EmptySubset });
        };
        if self.may_shed && policy.detector.plugin.saturation(self.ask, &usable(&all, best)) >= 1.0
        {
            return Err(Unplaced::Shed);
        }
        (self.lap)("Admission", &policy.detector);

        let mut last = worst;
        for standing in Standing::ALL {
            if !(best..=last.min(worst)).contains(&standing) {
                continue;
            }
            let mut chosen = match standing == worst && self.alternatives == 0 {
                true => mem::take(&mut all),
                false => up_to(&all, standing),
            };
            match policy.choose(self.ask, &mut chosen, self.random, self.lap) {
                Ok(()) => {
                    let first = chosen[0].place;
                    chosen.retain(|c| c.place == first || is_fit_alternative(c, standing));
                    self.add_alternatives(&mut chosen, &all, standing);
                    let fallbacks = chosen[1..].iter().map(|c| c.endpoint().target.address);
                    return Ok(Choice { place: chosen[0].place, fallbacks: fallbacks.collect() });
                }
                // A broken endpoint looks idle, which is no reason to overflow onto it.
                Err(NoneLeft { were_some_busy: true }) => last = standing.max(Standing::Doubtful),
                Err(_) => {}
            }
        }
        Err(Unplaced::FilteredOut)
    }

    /// Ranks the rest anew, so that a filter which only prefers some does not leave the list short.
    fn add_alternatives<'c>(
        &mut self,
        chosen: &mut Vec<Candidate<'c>>,
        all: &[Candidate<'c>],
        standing: Standing,
    ) {
        while chosen.len() <= self.alternatives {
            let mut rest = usable(all, standing);
            rest.retain(|c| {
                is_fit_alternative(c, standing) && chosen.iter().all(|taken| taken.place != c.place)
            });
            let policy = &self.ask.demand.policy;
            if rest.is_empty()
                || policy.rank(self.ask, &mut rest, self.random, &mut |_, _| {}).is_err()
            {
                return;
            }
            self.random.shuffle(&mut rest);
            rest.sort_by(|a, b| a.standing.cmp(&b.standing).then(b.score.total_cmp(&a.score)));
            chosen.extend(rest.into_iter().take(self.alternatives + 1 - chosen.len()));
        }
    }
}

/// An ejected endpoint whose probe is due may be chosen, but a place in a list is no probe.
fn is_fit_alternative(candidate: &Candidate, standing: Standing) -> bool {
    standing >= Standing::Ejected || !candidate.ledger.health.is_ejected()
}

fn up_to<'c>(all: &[Candidate<'c>], standing: Standing) -> Vec<Candidate<'c>> {
    all.iter().filter(|candidate| candidate.standing <= standing).copied().collect()
}

/// Those that are in use, or that are as good as `standing`.
fn usable<'c>(all: &[Candidate<'c>], standing: Standing) -> Vec<Candidate<'c>> {
    up_to(all, standing.max(Standing::Doubtful))
}
