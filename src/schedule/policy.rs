//! A policy: the plugins that choose an endpoint, and the data that they read.

use std::{borrow::Cow, fmt::Debug, sync::Arc, time::Instant};

use fastrand::Rng;

use super::{Candidate, Demand, IndexSpec, LoadSpec};
use crate::{
    payload::{MediaCosts, Parsers},
    pool::Target,
};

/// A request's headers, by name.
pub trait HeaderLookup {
    fn header(&self, name: &str) -> Option<Cow<'_, str>>;
}

pub struct NoHeaders;

impl HeaderLookup for NoHeaders {
    fn header(&self, _: &str) -> Option<Cow<'_, str>> {
        None
    }
}

/// What a plugin may know of the request.
#[derive(Clone, Copy)]
pub struct Ask<'a> {
    pub demand: &'a Demand,
    pub headers: &'a dyn HeaderLookup,
    pub now: Instant,
}

/// A plugin implements the methods of its role. All but `reply_header` run under the scheduler's
/// lock, and `candidates` is never empty.
pub trait Plugin: Debug + Send + Sync {
    /// Whether it needs scraped gauges that are fresher than a second.
    fn needs_live_gauges(&self) -> bool {
        false
    }

    /// Whether its filter drops endpoints for being busy, rather than for what they are.
    fn limits_load(&self) -> bool {
        false
    }

    fn filter(&self, _ask: Ask, _candidates: &mut Vec<Candidate>, _random: &mut Rng) {}

    /// Gives each candidate a score from 0 to 1. They all start at 0.
    fn score(&self, _ask: Ask, _candidates: &[Candidate], _scores: &mut [f64]) {}

    /// At least one of the candidates, best first.
    fn pick<'a>(&self, candidates: &[Candidate<'a>], _random: &mut Rng) -> Vec<Candidate<'a>> {
        candidates.to_vec()
    }

    /// 1 or more if the pool is saturated.
    fn saturation(&self, _ask: Ask, _candidates: &[Candidate]) -> f64 {
        0.0
    }

    /// Sees the candidates that passed the filters, and the one that was chosen.
    fn picked(&self, _ask: Ask, _candidates: &[Candidate], _chosen: &Candidate) {}

    /// `served` is the gateway's report, or the reason that there is none.
    fn reply_header(
        &self,
        _picked: &Target,
        _served: Result<&str, &str>,
    ) -> Option<(&str, String)> {
        None
    }
}

/// Is told as each step ends, with its extension point.
pub type Lap<'a> = &'a mut dyn FnMut(&'static str, &Step);

#[derive(Clone, Debug)]
pub struct Step {
    pub name: Arc<str>,
    pub kind: &'static str,
    /// Its parameters in force.
    pub settings: String,
    pub plugin: Arc<dyn Plugin>,
}

#[derive(Debug)]
pub struct Policy {
    pub parsers: Parsers,
    pub media: MediaCosts,
    pub indexes: Vec<IndexSpec>,
    pub loads: Vec<LoadSpec>,
    /// The index that tells how much of a prompt joins its endpoint's backlog.
    pub backlog_index: Option<usize>,
    pub detector: Step,
    pub filters: Vec<Step>,
    pub scorers: Vec<(Step, f64)>,
    pub picker: Step,
    /// Every declared plugin, in the profile or not, hears of picks and may add a reply header.
    pub observers: Vec<Step>,
}

/// The filters dropped every candidate.
pub(super) struct NoneLeft {
    pub were_some_busy: bool,
}

impl Policy {
    pub(super) fn needs_live_gauges(&self) -> bool {
        let mut steps = self.filters.iter().chain(self.scorers.iter().map(|(step, _)| step));
        steps.any(|step| step.plugin.needs_live_gauges())
    }

    /// Filters, scores and picks, leaving the chosen candidates.
    pub(super) fn choose(
        &self,
        ask: Ask,
        candidates: &mut Vec<Candidate>,
        random: &mut Rng,
        lap: Lap,
    ) -> Result<(), NoneLeft> {
        self.rank(ask, candidates, random, lap)?;
        let chosen = self.picker.plugin.pick(candidates, random);
        lap("Picker", &self.picker);
        self.observers.iter().for_each(|step| step.plugin.picked(ask, candidates, &chosen[0]));
        *candidates = chosen;
        Ok(())
    }

    pub(super) fn rank(
        &self,
        ask: Ask,
        candidates: &mut Vec<Candidate>,
        random: &mut Rng,
        lap: Lap,
    ) -> Result<(), NoneLeft> {
        let mut were_some_busy = false;
        for step in &self.filters {
            let before = candidates.len();
            step.plugin.filter(ask, candidates, random);
            were_some_busy |= candidates.len() < before && step.plugin.limits_load();
            lap("Filter", step);
            if candidates.is_empty() {
                return Err(NoneLeft { were_some_busy });
            }
        }
        let mut scores = vec![0.0; candidates.len()];
        for (step, weight) in &self.scorers {
            step.plugin.score(ask, candidates, &mut scores);
            for (candidate, score) in candidates.iter_mut().zip(&mut scores) {
                candidate.score += weight * std::mem::take(score).clamp(0.0, 1.0);
            }
            lap("Scorer", step);
        }
        Ok(())
    }
}
