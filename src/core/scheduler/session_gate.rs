//! The role of a plugin that admits whole sessions, which their clients name in a header.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use twox_hash::XxHash3_64;

use super::{
    Candidate, Detector, HeaderLookup, Outcome, PickRequest, PluginContext, PluginMetric, Policy,
    RequestFeatures, Scheduler, Scorer, Selector, Stage, Unassigned,
};
use crate::core::{
    flow_control::{Fairness, Gated, Reach, Wait},
    payload::BYTES_PER_TOKEN,
    pool::{Endpoint, EndpointId},
};

/// A request as a session gate knows it.
#[derive(Clone, Copy, Debug)]
pub struct SessionTurn {
    /// A hash of the session's id.
    pub session: u64,
    /// An estimate from the size of the whole body. It is at least 1.
    pub tokens: u64,
}

impl SessionTurn {
    /// `None` if the request names no session, or the policy has no gate.
    pub fn of(policy: &Policy, headers: &dyn HeaderLookup, body_bytes: usize) -> Option<Self> {
        policy.session_gate.as_ref()?;
        let mut ids = policy.identity_headers.iter().filter_map(|name| headers.header(name));
        let id = ids.find(|id| !id.trim().is_empty())?;
        let tokens = (body_bytes / BYTES_PER_TOKEN).max(1) as u64;
        Some(Self { session: XxHash3_64::oneshot(id.trim().as_bytes()), tokens })
    }
}

/// Why a gate keeps a turn waiting.
pub struct NoFit {
    /// The one endpoint that it waits for, if it may not take another.
    pub home: Option<EndpointId>,
    /// The room that it needs. A turn that needs more would not fit either.
    pub tokens: u64,
    /// When it will be let in even so.
    pub until: Option<Instant>,
}

/// One plugin that is a scorer, a saturation detector and a fairness policy. All but `series` run
/// under the scheduler's lock.
pub trait SessionGate: Scorer + Detector {
    /// Called before each pick, to drop old sessions and the endpoints that have left.
    fn forget(&self, is_member: &dyn Fn(EndpointId) -> bool, now: Instant);

    /// Whether a request that has waited `since` may go to one of the candidates.
    fn judge(
        &self,
        ctx: PluginContext,
        candidates: &[Candidate],
        since: Instant,
    ) -> Result<(), NoFit>;

    /// Called when a request that it has judged gets its destination, before `start`.
    fn release(&self, turn: Option<SessionTurn>, to: &Endpoint, waited: Duration, now: Instant);

    /// Called for each of this replica's turns, whether or not it was judged.
    fn start(&self, turn: SessionTurn, on: &Endpoint, now: Instant);

    fn end(&self, turn: SessionTurn, outcome: Outcome, now: Instant);

    /// Its metrics, which have no label for the plugin.
    fn series(&self, members: &[Arc<Endpoint>], now: Instant) -> Vec<PluginMetric>;
}

impl RequestFeatures {
    /// The gate that counts this stage of the request. A session lives where it is decoded.
    pub(super) fn counted_by(&self, stage: Stage) -> Option<(&dyn SessionGate, SessionTurn)> {
        let turn = self.turn.filter(|_| self.has_body)?;
        let gate = self.policy.session_gate.as_deref()?;
        matches!(stage, Stage::Whole | Stage::Decode).then_some((gate, turn))
    }
}

impl Scheduler {
    /// Brings the gate up to date. If it decides for the request's band, returns when the request
    /// began to wait.
    pub(super) fn approach_session_gate(
        &self,
        PickRequest { features, flow, hold, .. }: &PickRequest,
        now: Instant,
    ) -> Option<Instant> {
        features.policy.session_gate.as_ref()?.forget(&|id| self.positions.contains_key(&id), now);
        let band = features.policy.queueing.as_ref()?.band(flow.priority);
        (features.has_body && matches!(band.fairness, Fairness::Sessions))
            .then(|| hold.queued_at.unwrap_or(now))
    }
}

impl Selector<'_> {
    pub(super) fn pass_session_gate(&self, candidates: &[Candidate]) -> Result<(), Unassigned> {
        let plugin = self.ctx.features.policy.session_gate.as_ref();
        let (Some(plugin), Some(since), Some(gate)) = (plugin, self.ctx.gated_since, self.gate)
        else {
            return Ok(());
        };
        plugin.judge(self.ctx, candidates, since).map_err(|NoFit { home, tokens, until }| {
            let positions = candidates.iter().map(|c| c.position);
            let reach = Reach::of((gate.generation, self.priority, home), positions);
            Unassigned::MustWait(Wait::Gated(Gated {
                reach,
                is_new: home.is_none(),
                tokens,
                until,
            }))
        })
    }
}
