//! How saturated the whole pool is, as flow control sees it.

use std::{sync::Arc, time::Instant};

use super::{
    Candidate, Detector, NoHeaders, PluginContext, Policy, RequestFeatures, Scheduler, Servers,
    Service, Stage, select::in_use,
};
use crate::core::{
    health::HealthTier,
    pool::{DECODING_ROLES, PREFILLING_ROLES},
};

/// The pool's saturation by stage. A stage with no endpoints has `None`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Saturation {
    pub prefill: Option<f64>,
    pub decode: Option<f64>,
    /// `None` if no endpoint could take a request.
    pub effective: Option<f64>,
}

impl Scheduler {
    pub fn saturation(&mut self, policy: &Arc<Policy>, now: Instant) -> Saturation {
        self.saturation_by(&*policy.detector.plugin, policy, now)
    }

    pub fn saturation_by(
        &mut self,
        detector: &dyn Detector,
        policy: &Arc<Policy>,
        now: Instant,
    ) -> Saturation {
        self.sync_with_scrapes(now);
        let features = &RequestFeatures::empty(Arc::clone(policy), true);
        let profile = &policy.profiles[0];
        let ctx = PluginContext::new(features, &NoHeaders, profile, now);
        let has_helper_stages = !policy.handler.helper_stages.is_empty();
        let (mut random, mut matched) = (self.random.fork(), Vec::new());
        let mut all =
            self.candidates(ctx, None, &Servers::All(Service::Model), &mut matched, &mut random);
        all.retain(|candidate| candidate.tier < HealthTier::Unavailable);
        let is_screened_out = policy.screeners.iter().any(|step| {
            let mut kept = all.clone();
            step.plugin.filter(ctx, &mut kept, &mut random);
            kept.is_empty()
        });
        // One model's spare room is of no use to another, so the fullest model counts.
        let of = |stage, candidates: &[Candidate]| {
            let of_model = |group| {
                let mut own = candidates.to_vec();
                own.retain(|c| c.state.health.is_in(group) || c.state.models.is_none());
                (!own.is_empty()).then(|| detector.saturation_in(stage, ctx, &in_use(&own)))
            };
            self.model_groups().filter_map(of_model).reduce(f64::max)
        };
        let with_role = |roles, or_none| -> Vec<_> {
            all.iter().filter(|c| c.endpoint().has_role(roles, or_none)).copied().collect()
        };
        let mut prefillers = with_role(PREFILLING_ROLES, false);
        // If no prefill endpoint is in use, the decode endpoints do the prefill.
        prefillers.retain(|candidate| !has_helper_stages || candidate.is_in_use());
        let prefill = of(Stage::Prefill, &prefillers);
        let decode = of(Stage::Decode, &with_role(DECODING_ROLES, true));
        let effective = match (prefill, decode) {
            _ if is_screened_out => None,
            (_, None) if has_helper_stages => None,
            (None, None) => of(Stage::Whole, &all),
            _ => prefill.into_iter().chain(decode).reduce(f64::max),
        };
        Saturation { prefill, decode, effective }
    }
}
