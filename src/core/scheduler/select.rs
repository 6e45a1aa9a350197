//! Chooses among the candidates: for each stage, the healthiest that its profile accepts.

use std::{mem, net::SocketAddr, sync::Arc};

use fastrand::Rng;

use super::{
    Candidate, Gate, HeaderLookup, HelperStage, Holding, Narrowing, Place, PluginContext,
    PluginTimer, Profile, Reasoning, Scores, Stage, Unassigned, profile::NoneLeft,
};
use crate::core::{
    flow_control::{Reach, Wait},
    health::{HealthTier, Probe},
    payload::TransferLimits,
    pool::Endpoint,
};

/// A request is not made a probe if it has this many more tokens cached elsewhere.
const PROBE_MISS_TOKENS: u32 = 2048;

#[derive(Default)]
pub(super) struct Selection {
    /// The destination's place and stage, and then those of the helpers that it is to call.
    pub parts: Vec<(Place, Stage)>,
    pub fallbacks: Vec<SocketAddr>,
    pub cache_source: Option<SocketAddr>,
    pub transfer_limits: TransferLimits,
    pub reasoning: Vec<Reasoning>,
    pub scores: Scores,
    pub best_matches: Vec<BestMatch>,
    /// Whether the request's priority is being slowed, so that the next such request must wait.
    pub is_paced: bool,
}

/// The most blocks of a prompt that any candidate holds, in one index.
#[derive(Clone, Copy, Debug, Default)]
pub struct BestMatch {
    /// The best match before any screener or filter.
    pub available: usize,
    /// The best match among the candidates that were ranked for the prefill.
    pub ranked: usize,
}

/// An endpoint that works on a request, and the stage that it runs.
pub type Participant<'c> = (Candidate<'c>, Stage);

pub(super) struct Selector<'a> {
    pub ctx: PluginContext<'a>,
    pub priority: i32,
    pub alternatives: usize,
    pub random: &'a mut Rng,
    pub timer: PluginTimer<'a>,
    pub keeps_scores: bool,
    /// Set if the request waits while its endpoints are full.
    pub gate: Option<Gate>,
    /// Set if it is a large request among sessions.
    pub holding: Option<Holding<'a>>,
    /// The endpoint that the next pick may want to be near.
    pub peer: Option<Arc<Endpoint>>,
    /// The result, which is filled in as the profiles run.
    pub selection: Selection,
}

impl<'a> Selector<'a> {
    pub fn new(
        ctx: PluginContext<'a>,
        priority: i32,
        random: &'a mut Rng,
        timer: PluginTimer<'a>,
    ) -> Self {
        let (selection, gate) = (Selection::default(), None);
        Self {
            ctx,
            priority,
            alternatives: 0,
            random,
            timer,
            keeps_scores: false,
            gate,
            holding: None,
            peer: None,
            selection,
        }
    }

    pub fn select(mut self, mut all: Vec<Candidate>) -> Result<Selection, Unassigned> {
        let policy = &self.ctx.features.policy;
        self.check_pool_has_room(&all)?;
        self.admit(&all)?;
        let best_in = |index| BestMatch { available: most_matched(&all, index), ranked: 0 };
        self.selection.best_matches = (0..policy.indexes.len()).map(best_in).collect();
        let issuer = self.find_issuer(&all);
        let draws = || policy.screeners.iter().any(|step| step.plugin.draws(self.ctx));
        if self.gate.is_none() && issuer.is_none() || !draws() {
            self.screen(&mut all)?;
            return self.select_among(all, issuer);
        }
        // Groups are drawn until one has room for the request, and holds its issuer if it has one.
        let mut full = None;
        while !all.is_empty() {
            let mut drawn = all.clone();
            if self.screen(&mut drawn).is_err() {
                break;
            }
            all.retain(|other| drawn.iter().all(|c| c.position != other.position));
            if issuer.is_some_and(|issuer| drawn.iter().all(|c| c.position != issuer)) {
                continue;
            }
            match self.select_among(drawn, issuer) {
                Err(Unassigned::MustWait(Wait::NoRoom(Some(Reach(group))))) => {
                    full = Some(Reach(full.map_or(0, |Reach(others)| others) ^ group));
                }
                selected => return selected,
            }
        }
        Err(full.map_or(Unassigned::ScreenedOut, |reach| {
            Unassigned::MustWait(Wait::NoRoom(Some(reach)))
        }))
    }

    fn screen(&mut self, candidates: &mut Vec<Candidate>) -> Result<(), Unassigned> {
        for step in &self.ctx.features.policy.screeners {
            step.plugin.filter(self.ctx, candidates, self.random);
            (self.timer)("Screener", &step.info);
            if candidates.is_empty() {
                return Err(Unassigned::ScreenedOut);
            }
        }
        Ok(())
    }

    fn select_among(
        &mut self,
        mut all: Vec<Candidate>,
        issuer: Option<usize>,
    ) -> Result<Selection, Unassigned> {
        let PluginContext { features, headers, profile, .. } = self.ctx;
        let policy = &features.policy;
        self.selection.reasoning.clear();
        let helper_stages = if features.has_body { &policy.handler.helper_stages[..] } else { &[] };
        let needs_others = !helper_stages.is_empty() || !policy.cache_sources.is_empty();
        let others = if needs_others { all.clone() } else { Vec::new() };
        if let Some(&issuer) = issuer.and_then(|at| all.iter().find(|c| c.position == at)) {
            all = vec![issuer];
        }
        self.keep_with_room(profile, &mut all)?;
        self.pass_session_gate(&all)?;
        let kept = if self.alternatives > 0 { all.clone() } else { Vec::new() };
        if self.holding.is_some() && !wants_only_a_hit(headers) {
            self.keep_fitting(&mut all)?;
        }
        let mut early_prefill = self.choose_prefill_first(helper_stages, &others)?;
        let (main, fallbacks) =
            self.choose_destination(all, &kept).ok_or(Unassigned::FilteredOut)?;
        if features.has_body && main.state.health.is_halted() {
            return Err(Unassigned::Halted);
        }
        let is_miss = || main.matched.iter().all(|&held| held == 0);
        if features.has_body && wants_only_a_hit(headers) && is_miss() {
            return Err(Unassigned::NotCached);
        }
        let mut participants = vec![(main, profile.stage)];
        let goes_alone = main.state.health.must_try_alone(self.ctx.now);
        for helper_stage in helper_stages.iter().filter(|_| !goes_alone) {
            let stage = policy.profiles[helper_stage.profile].stage;
            self.peer = (stage == Stage::Prefill).then(|| Arc::clone(&main.state.endpoint));
            let early = early_prefill.take_if(|_| stage == Stage::Prefill);
            let chosen = match early.and_then(|early| self.confirm(early, &participants)) {
                Some(helper) => vec![helper],
                None => self.choose_helpers(helper_stage, &participants, &others)?,
            };
            participants.extend(chosen.into_iter().map(|helper| (helper, stage)));
        }
        let mut sources = policy.cache_sources.iter();
        let source = sources
            .find_map(|step| step.plugin.source(self.ctx, &participants, &others, self.random));
        let cache_source = source.map(|peer| peer.endpoint().target.address);
        for step in &policy.transfer_policies {
            step.plugin.limit(self.ctx, &main, &mut self.selection.transfer_limits);
        }
        let mut parts: Vec<_> = participants.iter().map(|(c, stage)| (c.place(), *stage)).collect();
        // With no helper to prefill for it, the destination does all of the work.
        if !helper_stages.is_empty() && parts[1..].iter().all(|&(_, stage)| stage != Stage::Prefill)
        {
            parts[0].1 = Stage::Whole;
        }
        Ok(Selection { parts, fallbacks, cache_source, ..mem::take(&mut self.selection) })
    }

    fn admit(&mut self, all: &[Candidate]) -> Result<(), Unassigned> {
        let (ctx, policy) = (self.ctx, &self.ctx.features.policy);
        let may_shed = policy.sheds(self.priority);
        if all.is_empty() {
            return Err(if may_shed { Unassigned::Shed } else { Unassigned::EmptySubset });
        }
        if may_shed && policy.detector.plugin.saturation(ctx, &in_use(all)) >= 1.0 {
            return Err(Unassigned::Shed);
        }
        (self.timer)("Admission", &policy.detector.info);
        for step in policy.admitters.iter().filter(|_| self.priority < 0) {
            if !step.plugin.admits(ctx, &in_use(all), self.random) {
                return Err(Unassigned::Shed);
            }
            (self.timer)("Admission", &step.info);
        }
        Ok(())
    }

    fn choose_destination<'c>(
        &mut self,
        mut all: Vec<Candidate<'c>>,
        alternatives: &[Candidate<'c>],
    ) -> Option<(Candidate<'c>, Vec<SocketAddr>)> {
        // The header names a rank of the first pod, which no other pod could serve.
        let takes_fallbacks = self.ctx.features.policy.handler.primary_port.is_none();
        let (mut chosen, tier) = self.run(self.ctx.profile, &mut all)?;
        let first = chosen[0];
        chosen.retain(|c| c.position == first.position || is_fit_alternative(c, tier));
        self.add_alternatives(&mut chosen, alternatives, tier);
        // An engine refuses a request that names a rank that it lacks.
        let ranks = |c: &Candidate<'c>| c.state.snapshot.reading.ranks.len();
        let has_rank = |other: &Candidate<'c>| first.rank.is_none_or(|rank| rank < ranks(other));
        let fallbacks = chosen[1..].iter().filter(|other| takes_fallbacks && has_rank(other));
        Some((first, fallbacks.map(|c| c.endpoint().target.address).collect()))
    }

    /// Chooses a stage's helpers among the endpoints in use. With none, the destination does the
    /// work itself. `participants` has the destination, then the helpers so far.
    pub(super) fn choose_helpers<'c>(
        &mut self,
        helper_stage: &HelperStage,
        participants: &[Participant],
        all: &[Candidate<'c>],
    ) -> Result<Vec<Candidate<'c>>, Unassigned> {
        let profile = &self.ctx.features.policy.profiles[helper_stage.profile];
        let decider = helper_stage.decider.as_ref();
        if decider.is_some_and(|step| !step.plugin.splits(self.ctx, &participants[0].0)) {
            return Ok(Vec::new());
        }
        let mut fit = up_to(all, HealthTier::Degraded);
        for (other, _) in participants {
            fit.retain(|c| {
                !c.state.health.fails_only_together_with(&other.state.health, self.ctx.now)
            });
        }
        if let Err(full @ Unassigned::MustWait(_)) = self.keep_with_room(profile, &mut fit) {
            return Err(full);
        }
        let (mut chosen, _) = self.run(profile, &mut fit).unwrap_or((Vec::new(), HealthTier::Good));
        if profile.stage == Stage::Prefill {
            chosen.truncate(1);
        }
        Ok(chosen)
    }

    /// Runs a profile on the best health tier, and adds worse tiers until one passes the filters.
    fn run<'c>(
        &mut self,
        profile: &'a Profile,
        all: &mut Vec<Candidate<'c>>,
    ) -> Option<(Vec<Candidate<'c>>, HealthTier)> {
        let ctx = PluginContext { profile, peer: self.peer.as_deref(), ..self.ctx };
        let tiers = all.iter().map(|candidate| candidate.tier);
        let (best, worst) = tiers.clone().min().zip(tiers.max())?;
        let mut last = worst;
        for tier in HealthTier::ALL {
            if !(best..=last.min(worst)).contains(&tier) {
                continue;
            }
            let mut ranked = if tier == worst { mem::take(all) } else { up_to(all, tier) };
            keep_overdue_probe(ctx, &mut ranked, self.random);
            let scores = match profile.rank(ctx, &mut ranked, self.random, self.timer) {
                Ok(scores) => scores,
                Err(NoneLeft { were_some_busy }) => {
                    // A broken endpoint looks idle, which is no reason to overflow onto it.
                    if were_some_busy {
                        last = tier.max(HealthTier::Degraded);
                    }
                    continue;
                }
            };
            let mut chosen = profile.picker.plugin.pick(&ranked, self.random);
            put_probe_first(ctx, &ranked, &mut chosen);
            (self.timer)("Picker", &profile.picker.info);
            for observer in ctx.features.policy.observers() {
                observer.picked(ctx, &ranked, &chosen[0]);
            }
            let Selection { reasoning, best_matches, scores: totals, .. } = &mut self.selection;
            if self.keeps_scores && reasoning.is_empty() {
                *totals = ranked.iter().map(|c| (c.endpoint().target.address, c.score)).collect();
            }
            if reasoning.is_empty() || profile.stage == Stage::Prefill {
                for (index, best) in best_matches.iter_mut().enumerate() {
                    best.ranked = most_matched(&ranked, index);
                }
            }
            // Hundreds of these vectors are kept, and most hold one profile's reasoning.
            reasoning.reserve_exact(1);
            reasoning.push(Reasoning::of(ctx, &chosen[0], &ranked, &scores));
            return Some((chosen, tier));
        }
        None
    }

    /// Fills up the fallbacks. It ranks the rest anew, so an affinity filter cannot shorten them.
    fn add_alternatives<'c>(
        &mut self,
        chosen: &mut Vec<Candidate<'c>>,
        all: &[Candidate<'c>],
        tier: HealthTier,
    ) {
        while chosen.len() <= self.alternatives {
            let mut rest = up_to(all, tier.max(HealthTier::Degraded));
            let is_new = |c: &Candidate| chosen.iter().all(|taken| taken.position != c.position);
            rest.retain(|c| is_fit_alternative(c, tier) && is_new(c));
            let ctx = PluginContext { peer: self.peer.as_deref(), ..self.ctx };
            let random = &mut *self.random;
            if rest.is_empty() || ctx.profile.rank(ctx, &mut rest, random, &mut |_, _| {}).is_err()
            {
                return;
            }
            self.random.shuffle(&mut rest);
            rest.sort_by(|a, b| a.tier.cmp(&b.tier).then(b.score.total_cmp(&a.score)));
            chosen.extend(rest.into_iter().take(self.alternatives + 1 - chosen.len()));
        }
    }
}

/// A probe that is long overdue goes out even if an affinity filter would drop its endpoint.
fn keep_overdue_probe(ctx: PluginContext, candidates: &mut Vec<Candidate>, random: &mut Rng) {
    let mut overdue =
        Vec::from_iter(candidates.iter().filter(|c| c.probe == Probe::Overdue).copied());
    for kind in [Narrowing::Identity, Narrowing::Load] {
        ctx.profile.narrow(kind, ctx, &mut overdue, random);
    }
    if !overdue.is_empty() {
        *candidates = overdue;
    }
}

/// A due probe goes out whatever its score, or an endpoint whose cache is cold would never get one.
fn put_probe_first<'c>(
    ctx: PluginContext,
    ranked: &[Candidate<'c>],
    chosen: &mut Vec<Candidate<'c>>,
) {
    let cached = |candidate: &Candidate| ctx.features.reported_match(candidate.matched);
    let is_wanted = |candidate: &&Candidate| {
        candidate.probe == Probe::Due
            && cached(&chosen[0]) < cached(candidate).saturating_add(PROBE_MISS_TOKENS)
    };
    if let Some(&probe) = ranked.iter().find(is_wanted) {
        let length = chosen.len();
        chosen.retain(|candidate| candidate.position != probe.position);
        chosen.insert(0, probe);
        chosen.truncate(length);
    }
}

/// Whether a candidate may be a fallback. One that is due a probe may not: it may never be called.
fn is_fit_alternative(candidate: &Candidate, tier: HealthTier) -> bool {
    let health = &candidate.state.health;
    !health.is_halted() && (tier >= HealthTier::Suspect || !health.is_set_aside())
}

fn most_matched(candidates: &[Candidate], index: usize) -> usize {
    candidates.iter().map(|candidate| candidate.matched[index]).max().unwrap_or(0)
}

fn up_to<'c>(all: &[Candidate<'c>], tier: HealthTier) -> Vec<Candidate<'c>> {
    all.iter().filter(|candidate| candidate.tier <= tier).copied().collect()
}

/// The candidates that are in use or, if none is, those of the best health tier.
pub(super) fn in_use<'c>(all: &[Candidate<'c>]) -> Vec<Candidate<'c>> {
    let best = all.iter().map(|candidate| candidate.tier).min();
    up_to(all, best.unwrap_or(HealthTier::Good).max(HealthTier::Degraded))
}

/// Whether the request has `Prefer: if-available`, by which a coordinator tries to skip a prefill.
fn wants_only_a_hit(headers: &dyn HeaderLookup) -> bool {
    let is_if_available = |preference: &str| {
        preference.split(';').next().is_some_and(|w| w.trim().eq_ignore_ascii_case("if-available"))
    };
    headers.header("prefer").is_some_and(|list| list.split(',').any(is_if_available))
}
