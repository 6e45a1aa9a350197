//! Scheduling profiles, which filter, score and pick for one stage of a request's work, and the
//! handler that says which profiles run.

use std::sync::Arc;

use fastrand::Rng;

use super::{
    Candidate, Decider, Filter, HeaderLookup, Narrowing, Picker, PluginContext, PluginTimer,
    Scorer, Step, Unassigned,
};

/// The part of a request's work that an endpoint does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Whole,
    Encode,
    Prefill,
    Decode,
}

impl Stage {
    pub fn name(self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::Encode => "encode",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

#[derive(Debug)]
pub struct Profile {
    pub name: Arc<str>,
    pub stage: Stage,
    pub filters: Vec<Step<dyn Filter>>,
    pub scorers: Vec<(Step<dyn Scorer>, f64)>,
    pub picker: Step<dyn Picker>,
}

/// The filters dropped every candidate.
pub(super) struct NoneLeft {
    pub were_some_busy: bool,
}

impl Profile {
    pub(super) fn needs_live_gauges(&self) -> bool {
        self.filters.iter().any(|step| step.plugin.needs_live_gauges())
            || self.scorers.iter().any(|(step, _)| step.plugin.needs_live_gauges())
    }

    /// Runs only the filters of one kind.
    pub(super) fn narrow(
        &self,
        kind: Narrowing,
        ctx: PluginContext,
        candidates: &mut Vec<Candidate>,
        random: &mut Rng,
    ) {
        for step in self.filters.iter().filter(|step| step.plugin.narrowing() == kind) {
            if !candidates.is_empty() {
                step.plugin.filter(ctx, candidates, random);
            }
        }
    }

    /// Filters and scores. Returns each scorer's own scores, one scorer after another.
    pub(super) fn rank(
        &self,
        ctx: PluginContext,
        candidates: &mut Vec<Candidate>,
        random: &mut Rng,
        timer: PluginTimer,
    ) -> Result<Vec<f64>, NoneLeft> {
        let mut were_some_busy = false;
        for step in &self.filters {
            let before = candidates.len();
            step.plugin.filter(ctx, candidates, random);
            were_some_busy |=
                candidates.len() < before && step.plugin.narrowing() == Narrowing::Load;
            timer("Filter", &step.info);
            if candidates.is_empty() {
                return Err(NoneLeft { were_some_busy });
            }
        }
        let mut all = vec![0.0; candidates.len() * self.scorers.len()];
        for ((step, weight), scores) in self.scorers.iter().zip(all.chunks_mut(candidates.len())) {
            step.plugin.score(ctx, candidates, scores);
            for (candidate, score) in candidates.iter_mut().zip(scores) {
                candidate.score += weight * score.clamp(0.0, 1.0);
            }
            timer("Scorer", &step.info);
        }
        Ok(all)
    }
}

#[derive(Debug)]
pub struct Handler {
    pub name: Arc<str>,
    pub kind: &'static str,
    /// The position of the profile that picks the destination.
    pub main: Option<usize>,
    /// Headers in which a request may name another profile. The first one present is used.
    pub headers: Vec<String>,
    /// The stages that the destination hands to other endpoints, in order.
    pub helper_stages: Vec<HelperStage>,
    /// Whether the prefill's endpoint is picked before the destination, which may then follow it.
    pub prefills_first: bool,
    /// If set, requests go to this port of the chosen pod instead of the chosen rank's port.
    pub primary_port: Option<u16>,
}

#[derive(Debug)]
pub struct HelperStage {
    pub profile: usize,
    /// The plugin that decides whether the stage runs. Without one, it always does.
    pub decider: Option<Step<dyn Decider>>,
}

impl Handler {
    pub(super) fn main_profile<'p>(
        &self,
        profiles: &'p [Profile],
        headers: &dyn HeaderLookup,
    ) -> Result<&'p Profile, Unassigned> {
        let named = self.headers.iter().find_map(|name| headers.header(name));
        let found = match named.as_deref().map(str::trim) {
            _ if profiles.len() == 1 => profiles.first(),
            None | Some("") => self.main.map(|position| &profiles[position]),
            Some(name) => profiles.iter().find(|profile| *profile.name == *name),
        };
        found.ok_or(Unassigned::UnknownProfile)
    }
}
