//! Why a profile chose as it did, in a form that is cheap to keep.

use std::{net::SocketAddr, sync::Arc};

use super::{Candidate, PluginContext};
use crate::core::{
    health::{HealthTier, Probe},
    pool::Endpoint,
};

const CONTENDERS: usize = 4;

#[derive(Debug)]
pub struct Reasoning {
    pub profile: Arc<str>,
    pub reason: &'static str,
    /// How many endpoints passed the filters.
    pub ranked: usize,
    /// The chosen endpoint, followed by the best of the others.
    pub contenders: Vec<Contender>,
    /// The names of each contender's `terms`. A scorer that reports no terms gives its score.
    pub term_names: Box<[&'static str]>,
}

#[derive(Debug)]
pub struct Contender {
    pub endpoint: Arc<Endpoint>,
    pub score: f64,
    pub matched_tokens: u32,
    pub terms: Box<[f32]>,
}

pub type Scores = Vec<(SocketAddr, f64)>;

impl Reasoning {
    pub fn chosen(&self) -> &Contender {
        &self.contenders[0]
    }

    /// Explains a choice. `scores` holds one row per scorer, with one score for each of `ranked`.
    pub(super) fn of(
        ctx: PluginContext,
        chosen: &Candidate,
        ranked: &[Candidate],
        scores: &[f64],
    ) -> Self {
        let mut order: Vec<_> = (0..ranked.len()).collect();
        let key = |at: usize| {
            if ranked[at].position == chosen.position { f64::INFINITY } else { ranked[at].score }
        };
        let best_first = |&a: &usize, &b: &usize| key(b).total_cmp(&key(a));
        if order.len() > CONTENDERS {
            order.select_nth_unstable_by(CONTENDERS, best_first);
            order.truncate(CONTENDERS);
        }
        order.sort_unstable_by(best_first);

        let mut terms = Vec::new();
        let describe = |at: usize| {
            let candidate = &ranked[at];
            terms.clear();
            for ((step, _), own) in ctx.profile.scorers.iter().zip(scores.chunks(ranked.len())) {
                match step.plugin.terms(ctx, candidate) {
                    Some(given) => terms.extend(given),
                    None => terms.push((step.info.kind, own[at].clamp(0.0, 1.0))),
                }
            }
            Contender {
                endpoint: Arc::clone(&candidate.state.endpoint),
                score: candidate.score,
                matched_tokens: ctx.features.reported_match(candidate.matched),
                terms: terms.iter().map(|&(_, value)| value as f32).collect(),
            }
        };
        let contenders: Vec<_> = order.into_iter().map(describe).collect();
        let reason = match &contenders[..] {
            _ if chosen.probe > Probe::No => "probe",
            _ if chosen.tier >= HealthTier::Ejected => "last_resort",
            [first, second, ..] if first.score < second.score => "drawn",
            [first, second, ..] if first.score == second.score => "tie",
            [first, second, ..] if first.matched_tokens > second.matched_tokens => "prefix",
            [_, _, ..] => "load",
            _ => "only_candidate",
        };
        let profile = Arc::clone(&ctx.profile.name);
        let term_names = terms.iter().map(|&(name, _)| name).collect();
        Self { profile, reason, ranked: ranked.len(), contenders, term_names }
    }
}
