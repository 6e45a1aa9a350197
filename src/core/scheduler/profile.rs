//! A scheduling profile: the filters, scorers and picker for one stage of a request's work.

use std::sync::Arc;

use fastrand::Rng;

use super::{Candidate, PluginContext, Step, policy::PluginTimer};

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
    pub filters: Vec<Step>,
    pub scorers: Vec<(Step, f64)>,
    pub picker: Step,
}

/// The filters dropped every candidate.
pub(super) struct NoneLeft {
    pub were_some_busy: bool,
}

impl Profile {
    pub(super) fn needs_live_gauges(&self) -> bool {
        let mut steps = self.filters.iter().chain(self.scorers.iter().map(|(step, _)| step));
        steps.any(|step| step.plugin.needs_live_gauges())
    }

    /// The best of the ranked `candidates`, best first.
    pub(super) fn pick<'c>(
        &self,
        context: PluginContext,
        candidates: &[Candidate<'c>],
        random: &mut Rng,
        timer: PluginTimer,
    ) -> Vec<Candidate<'c>> {
        let chosen = self.picker.plugin.pick(candidates, random);
        timer("Picker", &self.picker);
        for step in &context.features.policy.observers {
            step.plugin.picked(context, candidates, &chosen[0]);
        }
        chosen
    }

    /// Filters and scores. Returns each scorer's own scores, one scorer after another.
    pub(super) fn rank(
        &self,
        context: PluginContext,
        candidates: &mut Vec<Candidate>,
        random: &mut Rng,
        timer: PluginTimer,
    ) -> Result<Vec<f64>, NoneLeft> {
        let mut were_some_busy = false;
        for step in &self.filters {
            let before = candidates.len();
            step.plugin.filter(context, candidates, random);
            were_some_busy |= candidates.len() < before && step.plugin.limits_load();
            timer("Filter", step);
            if candidates.is_empty() {
                return Err(NoneLeft { were_some_busy });
            }
        }
        let mut all = vec![0.0; candidates.len() * self.scorers.len()];
        for ((step, weight), scores) in self.scorers.iter().zip(all.chunks_mut(candidates.len())) {
            step.plugin.score(context, candidates, scores);
            for (candidate, score) in candidates.iter_mut().zip(scores) {
                candidate.score += weight * score.clamp(0.0, 1.0);
            }
            timer("Scorer", step);
        }
        Ok(all)
    }
}
