//! Holds the start of a body that may never be refused, for as long as its model may yet come.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{Exchange, Upload, forward::BodyEnd, progress::Progress, upload::append};
use crate::core::payload::{Api, ModelSearch};
use crate::router::{BodyPlan, FREE_BYTES, ParseJob};

/// Once the model is known, the rest is awaited this long, for its prompt and options.
const PATIENCE: Duration = Duration::from_millis(250);
/// It is awaited only up to this size, or up to `FREE_BYTES` on a route that has no prompt.
const PROMPT_BYTES: usize = 1 << 20;
/// On a path that is not listed, a client may send nothing until the server has answered.
const UNLISTED_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Lookout {
    /// `None` for a body that is held only because it may be queued.
    plan: Option<(BodyPlan, ModelSearch)>,
    body: Vec<u8>,
    pub progress: Progress,
    /// When the model passed, or it became plain that there is none.
    settled_at: Option<Instant>,
    /// Flow control counts a body's bytes, and should give no endpoint's room to a slow upload.
    wants_all: bool,
}

impl Lookout {
    /// How long the upload may now be silent before it is passed on.
    pub fn patience(&self) -> Option<Duration> {
        let (plan, _) = self.plan.as_ref()?;
        let may_never_begin = plan.route.api == Api::Unlisted && self.body.is_empty();
        self.settled_at.map(|_| PATIENCE).or(may_never_begin.then_some(UNLISTED_PATIENCE))
    }

    fn has_enough(&mut self, now: Instant) -> bool {
        let Some((plan, search)) = self.plan.as_mut().filter(|_| !self.wants_all) else {
            return false;
        };
        let enough = if plan.route.api.has_prompt() { PROMPT_BYTES } else { FREE_BYTES };
        search.is_over(&self.body)
            && (now >= *self.settled_at.get_or_insert(now) + PATIENCE || self.body.len() >= enough)
    }
}

impl Exchange {
    pub(super) fn start_looking(
        &self,
        plan: Option<BodyPlan>,
        wants_all: bool,
        now: Instant,
    ) -> Upload {
        Upload::Looking(Box::new(Lookout {
            plan: plan.map(|plan| (plan.clone(), plan.search())),
            body: Vec::new(),
            progress: Progress::new(0, &self.settings.budget, now),
            settled_at: None,
            wants_all,
        }))
    }

    pub(super) fn look_at(
        &mut self,
        chunk: Bytes,
        is_last: bool,
        now: Instant,
    ) -> Option<ParseJob> {
        let Upload::Looking(lookout) = &mut self.upload else { return None };
        let (before, limit) = (lookout.body.len(), self.settings.max_body_bytes);
        append(&mut lookout.body, chunk, &self.headers);
        let length = lookout.body.len();
        lookout.progress.note(length, &self.settings.budget, now);
        let end = if is_last { BodyEnd::LastChunk } else { BodyEnd::Open };
        if !self.upload_claim.resize(length.min(limit)) {
            self.stop_looking(end, Some(before.max(FREE_BYTES).min(length)))
        } else if length > limit {
            self.stop_looking(end, Some(limit))
        } else if is_last || lookout.has_enough(now) || self.is_upload_stalled(now) {
            self.stop_looking(end, None)
        } else {
            None
        }
    }

    /// Has what has come read, or `only_first` bytes of it, and then routed.
    pub(super) fn stop_looking(
        &mut self,
        end: BodyEnd,
        only_first: Option<usize>,
    ) -> Option<ParseJob> {
        let Upload::Looking(lookout) = &mut self.upload else { return None };
        let (plan, body) = (lookout.plan.take(), std::mem::take(&mut lookout.body));
        let only_first = only_first.or((end == BodyEnd::Open).then_some(body.len()));
        Some(ParseJob { only_first, ..self.start_parsing(plan.map(|(plan, _)| plan), body, end) })
    }
}
