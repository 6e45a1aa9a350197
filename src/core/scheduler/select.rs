//! Chooses among the candidates: for each stage, the healthiest that its profile accepts.

use std::{mem, net::SocketAddr};

use fastrand::Rng;

use super::{
    Ask, Candidate, Profile, Reasoning, Scores, Stage, Unplaced,
    handler::{Handover, wants_only_a_hit},
    policy::Lap,
    profile::NoneLeft,
};
use crate::core::health::Standing;

pub(super) struct Choice {
    pub place: usize,
    pub stage: Stage,
    pub fallbacks: Vec<SocketAddr>,
    /// The endpoints that the destination is to call.
    pub helpers: Vec<(usize, Stage)>,
    pub cache_source: Option<SocketAddr>,
    pub reasoning: Vec<Reasoning>,
    pub scores: Scores,
    pub best_matches: Vec<BestMatch>,
}

/// The most blocks of a prompt that any candidate holds, in one index.
#[derive(Clone, Copy, Debug, Default)]
pub struct BestMatch {
    /// Before any screener or filter.
    pub available: usize,
    /// Among those that were ranked for the prefill.
    pub ranked: usize,
}

/// An endpoint that works on a request, and its part.
pub type Member<'c> = (Candidate<'c>, Stage);

pub(super) struct Chooser<'a> {
    pub ask: Ask<'a>,
    pub priority: i32,
    pub alternatives: usize,
    pub random: &'a mut Rng,
    pub lap: Lap<'a>,
    pub keeps_scores: bool,
    /// These three are filled in as the profiles run.
    pub reasoning: Vec<Reasoning>,
    pub scores: Scores,
    pub best_matches: Vec<BestMatch>,
}

impl<'a> Chooser<'a> {
    pub fn new(ask: Ask<'a>, priority: i32, random: &'a mut Rng, lap: Lap<'a>) -> Self {
        let (reasoning, scores, best_matches) = Default::default();
        Self {
            ask,
            priority,
            alternatives: 0,
            random,
            lap,
            keeps_scores: false,
            reasoning,
            scores,
            best_matches,
        }
    }

    pub fn choose(mut self, mut all: Vec<Candidate>) -> Result<Choice, Unplaced> {
        let (Ask { demand, headers, profile, .. }, policy) = (self.ask, &self.ask.demand.policy);
        self.admit(&all)?;
        let best_in = |index| BestMatch { available: most_matched(&all, index), ranked: 0 };
        self.best_matches = (0..policy.indexes.len()).map(best_in).collect();
        for step in &policy.screeners {
            step.plugin.filter(self.ask, &mut all, self.random);
            (self.lap)("Screener", step);
            if all.is_empty() {
                return Err(Unplaced::ScreenedOut);
            }
        }

        let handovers = if demand.has_body { &policy.handler.handovers[..] } else { &[] };
        let needs_others = !handovers.is_empty() || !policy.cache_sources.is_empty();
        let others = if needs_others { all.clone() } else { Vec::new() };
        let (main, fallbacks) = self.choose_destination(all).ok_or(Unplaced::FilteredOut)?;
        if demand.has_body
            && wants_only_a_hit(headers)
            && main.matched.iter().all(|&held| held == 0)
        {
            return Err(Unplaced::NotCached);
        }
        let mut team = vec![(main, profile.stage)];
        let goes_alone = main.ledger.health.must_try_alone(self.ask.now);
        for handover in handovers.iter().filter(|_| !goes_alone) {
            let chosen = self.choose_helpers(handover, &team, &others);
            team.extend(chosen.into_iter().map(|c| (c, policy.profiles[handover.profile].stage)));
        }
        let mut sources = policy.cache_sources.iter();
        let source =
            sources.find_map(|step| step.plugin.source(self.ask, &team, &others, self.random));
        let cache_source = source.map(|peer| peer.endpoint().target.address);
        let helpers: Vec<_> =
            team[1..].iter().map(|(helper, stage)| (helper.place, *stage)).collect();
        let prefills_itself =
            !handovers.is_empty() && helpers.iter().all(|&(_, stage)| stage != Stage::Prefill);
        let stage = if prefills_itself { Stage::Whole } else { profile.stage };
        let Self { reasoning, scores, best_matches, .. } = self;
        Ok(Choice {
            place: main.place,
            stage,
            fallbacks,
            helpers,
            cache_source,
            reasoning,
            scores,
            best_matches,
        })
    }

    fn admit(&mut self, all: &[Candidate]) -> Result<(), Unplaced> {
        let (ask, policy) = (self.ask, &self.ask.demand.policy);
        let may_shed = policy.sheds(self.priority);
        if all.is_empty() {
            return Err(if may_shed { Unplaced::Shed } else { Unplaced::EmptySubset });
        }
        if may_shed && policy.detector.plugin.saturation(ask, &in_use(all)) >= 1.0 {
            return Err(Unplaced::Shed);
        }
        (self.lap)("Admission", &policy.detector);
        for step in policy.admitters.iter().filter(|_| self.priority < 0) {
            if !step.plugin.admits(ask, &in_use(all), self.random) {
                return Err(Unplaced::Shed);
            }
            (self.lap)("Admission", step);
        }
        Ok(())
    }

    fn choose_destination<'c>(
        &mut self,
        mut all: Vec<Candidate<'c>>,
    ) -> Option<(Candidate<'c>, Vec<SocketAddr>)> {
        // The header names a rank of the first pod, which no other pod could serve.
        let takes_fallbacks = self.ask.demand.policy.handler.primary_port.is_none();
        let kept = if self.alternatives > 0 { all.clone() } else { Vec::new() };
        let (mut chosen, standing) = self.run(self.ask.profile, &mut all)?;
        let first = chosen[0];
        chosen.retain(|c| c.place == first.place || is_fit_alternative(c, standing));
        self.add_alternatives(&mut chosen, &kept, standing);
        let fallbacks = chosen[1..].iter().filter(|_| takes_fallbacks);
        Some((first, fallbacks.map(|c| c.endpoint().target.address).collect()))
    }

    /// Rather than call an endpoint that is out of use, the destination does the work itself.
    /// `team` has the destination, then the helpers so far.
    fn choose_helpers<'c>(
        &mut self,
        handover: &Handover,
        team: &[Member],
        all: &[Candidate<'c>],
    ) -> Vec<Candidate<'c>> {
        let profile = &self.ask.demand.policy.profiles[handover.profile];
        if handover.decider.as_ref().is_some_and(|step| !step.plugin.splits(self.ask, &team[0].0)) {
            return Vec::new();
        }
        let mut fit = up_to(all, Standing::Doubtful);
        fit.retain(|helper| {
            !team.iter().any(|(c, _)| helper.ledger.is_entangled_with(c.ledger, self.ask.now))
        });
        let (mut chosen, _) = self.run(profile, &mut fit).unwrap_or((Vec::new(), Standing::Good));
        if profile.stage == Stage::Prefill {
            chosen.truncate(1);
        }
        chosen
    }

    /// A worse standing is tried only if nothing better is there, or passes the filters.
    fn run<'c>(
        &mut self,
        profile: &'a Profile,
        all: &mut Vec<Candidate<'c>>,
    ) -> Option<(Vec<Candidate<'c>>, Standing)> {
        let ask = Ask { profile, ..self.ask };
        let standings = all.iter().map(|candidate| candidate.standing);
        let (best, worst) = standings.clone().min().zip(standings.max())?;
        let mut last = worst;
        for standing in Standing::ALL {
            if !(best..=last.min(worst)).contains(&standing) {
                continue;
            }
            let mut ranked = if standing == worst { mem::take(all) } else { up_to(all, standing) };
            match profile.rank(ask, &mut ranked, self.random, self.lap) {
                Ok(scores) => {
                    let chosen = profile.pick(ask, &ranked, self.random, self.lap);
                    if self.keeps_scores && self.reasoning.is_empty() {
                        self.scores =
                            ranked.iter().map(|c| (c.endpoint().target.address, c.score)).collect();
                    }
                    if self.reasoning.is_empty() || profile.stage == Stage::Prefill {
                        for (index, best) in self.best_matches.iter_mut().enumerate() {
                            best.ranked = most_matched(&ranked, index);
                        }
                    }
                    // Hundreds of these are kept, and most have one profile.
                    self.reasoning.reserve_exact(1);
                    self.reasoning.push(Reasoning::of(ask, &chosen[0], &ranked, &scores));
                    return Some((chosen, standing));
                }
                // A broken endpoint looks idle, which is no reason to overflow onto it.
                Err(NoneLeft { were_some_busy: true }) => last = standing.max(Standing::Doubtful),
                Err(_) => {}
            }
        }
        None
    }

    /// Ranks the rest anew, so that a filter which only prefers some does not leave the list short.
    fn add_alternatives<'c>(
        &mut self,
        chosen: &mut Vec<Candidate<'c>>,
        all: &[Candidate<'c>],
        standing: Standing,
    ) {
        while chosen.len() <= self.alternatives {
            let mut rest = up_to(all, standing.max(Standing::Doubtful));
            rest.retain(|c| {
                is_fit_alternative(c, standing) && chosen.iter().all(|taken| taken.place != c.place)
            });
            if rest.is_empty()
                || self.ask.profile.rank(self.ask, &mut rest, self.random, &mut |_, _| {}).is_err()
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

fn most_matched(candidates: &[Candidate], index: usize) -> usize {
    candidates.iter().map(|candidate| candidate.matched[index]).max().unwrap_or(0)
}

fn up_to<'c>(all: &[Candidate<'c>], standing: Standing) -> Vec<Candidate<'c>> {
    all.iter().filter(|candidate| candidate.standing <= standing).copied().collect()
}

/// Those that are in use, or else the best that there are.
pub(super) fn in_use<'c>(all: &[Candidate<'c>]) -> Vec<Candidate<'c>> {
    let best = all.iter().map(|candidate| candidate.standing).min();
    up_to(all, best.unwrap_or(Standing::Good).max(Standing::Doubtful))
}
