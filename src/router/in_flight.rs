//! The guard that counts a request on its endpoints for exactly as long as it lives.

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use super::Router;
use crate::core::{
    health::Fault,
    payload::{Id, IdKind},
    pool::IssuedId,
    scheduler::{Assignment, Outcome},
};
use crate::telemetry::{Decision, ErrorKind, HoldEnd, Labels};

#[derive(Debug)]
pub struct InFlightGuard {
    router: Arc<Router>,
    /// The assignment, which is `None` only during drop.
    assignment: Option<Assignment>,
    pub outcome: Outcome,
    /// When the whole reply had passed, if it did.
    pub delivered_at: Option<Instant>,
    /// True if the gateway will not show the reply, so the request stays counted after drop.
    pub is_unobserved: bool,
    /// The program that its output tokens are charged to, under program-aware fairness.
    pub(super) program: Option<Arc<str>>,
    pub(super) hold: Option<HoldEnd>,
    pub(super) error: Option<ErrorKind>,
    pub(super) is_retried: bool,
}

impl InFlightGuard {
    pub(super) fn new(router: &Arc<Router>, assignment: Assignment) -> Self {
        router.has_requests.notify_one();
        Self {
            router: Arc::clone(router),
            assignment: Some(assignment),
            outcome: Outcome::Refused,
            delivered_at: None,
            is_unobserved: false,
            program: None,
            hold: None,
            error: None,
            is_retried: false,
        }
    }

    /// Adds the picks to a request's record.
    pub fn explain(&mut self, decision: Decision) -> Decision {
        let assignment = self.assignment.as_mut().expect("present until drop");
        Decision { picks: mem::take(&mut assignment.reasoning), hold: self.hold, ..decision }
    }

    pub fn assignment(&self) -> &Assignment {
        self.assignment.as_ref().expect("present until drop")
    }

    pub fn address(&self) -> SocketAddr {
        self.assignment().destination()
    }

    pub fn first_token(&mut self, now: Instant) {
        if let Some(assignment) = &mut self.assignment {
            self.router.scheduler().first_token(assignment, now);
            self.router.flow_control.wake();
        }
    }

    /// Remembers that the destination has issued an id.
    pub fn issue(&self, id: Id, kind: IdKind) {
        let issuer = self.assignment().endpoint.issuer;
        self.router.ids.issue(IssuedId { id, kind, issuer });
    }

    /// Sets the latency forecast, if there is one, against the reply, which had this many tokens.
    pub fn judge_forecast(&mut self, labels: &Labels, tokens: Option<u32>) {
        let assignment = self.assignment.as_mut().expect("present until drop");
        if let Some((tokens, at)) = tokens.zip(self.delivered_at) {
            assignment.note_whole_reply(tokens, at);
        }
        let Some(timing) = assignment.timing() else { return };
        for producer in &assignment.features.policy.predictors {
            self.router.metrics.predictions.record(producer, labels, timing);
        }
    }

    /// Records that the request will not get its reply, and counts the error.
    pub fn record_fault(&mut self, fault: Fault, now: Instant) {
        let (fault, is_set_aside) = self.judge(fault, now);
        let kind = match fault {
            Fault::Status(500..) | Fault::NoReply | Fault::DeviceLost => ErrorKind::ServerError,
            Fault::Status(..400 | 429) => ErrorKind::EngineRefusal,
            Fault::Status(_) if is_set_aside => ErrorKind::EngineRefusal,
            Fault::Status(_) => ErrorKind::BadRequest,
            Fault::ErrorInReply => ErrorKind::ErrorInReply,
            Fault::Silent => ErrorKind::Stalled,
            Fault::Left => ErrorKind::Left,
            Fault::Empty => ErrorKind::EmptyReply,
            Fault::Cut => ErrorKind::CutReply,
        };
        self.error = Some(kind);
        if self.assignment().features.has_body {
            self.router.metrics.errors.count(kind);
        }
    }

    /// Leaves the reply out of the endpoint's health, because it says nothing about that.
    pub fn stop_watching(&mut self) {
        if let Some(assignment) = &mut self.assignment {
            self.router.scheduler().stop_watching(assignment);
        }
    }

    /// Whether some stream has shown that this pool's engines end theirs in a way that we know.
    pub fn knows_endings(&self, has_seen_one: bool) -> bool {
        self.router.knows_endings.fetch_or(has_seen_one, Relaxed) || has_seen_one
    }

    /// Requests an immediate scrape of the assigned endpoints.
    pub fn request_scrape(&self) {
        self.assignment().parts().for_each(|part| part.endpoint.scrape_now.notify_one());
    }

    /// Moves the count to the endpoint that really served. False if that is not in the pool.
    pub fn served_by(&mut self, address: SocketAddr, now: Instant) -> bool {
        if address == self.address() {
            return true;
        }
        // The gateway comes to a fallback only if it got no reply from our choice.
        if self.assignment().fallbacks.contains(&address) {
            self.is_retried = true;
            self.judge(Fault::NoReply, now);
        }
        self.assignment.as_mut().is_some_and(|a| self.router.scheduler().relocate(a, address))
    }

    /// Returns the fault as the scheduler sees it, and whether the endpoint is set aside.
    fn judge(&mut self, fault: Fault, now: Instant) -> (Fault, bool) {
        if !matches!(fault, Fault::Status(..500)) {
            self.request_scrape();
        } else if fault == Fault::Status(404) {
            self.assignment().endpoint.models_wanted.store(true, Relaxed);
        }
        let assignment = self.assignment.as_mut().expect("present until drop");
        let mut scheduler = self.router.scheduler();
        let fault = scheduler.record_fault(assignment, fault, now);
        let is_set_aside = scheduler.is_set_aside(&assignment.endpoint);
        drop(scheduler);
        self.router.report_health(now);
        self.router.flow_control.wake();
        (fault, is_set_aside)
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        if let Some(id) = &self.program {
            let tokens = self.outcome.output_tokens();
            self.router.flow_control.programs.lock().note_end(id, tokens, Instant::now());
        }
        match self.assignment.take() {
            Some(assignment) if self.is_unobserved => self.router.keep_unobserved(assignment),
            Some(mut assignment) => {
                let mut scheduler = self.router.scheduler();
                if let Some(at) = self.delivered_at {
                    scheduler.record_delivery(&mut assignment, at);
                }
                scheduler.finish(
                    assignment,
                    self.outcome,
                    self.delivered_at.unwrap_or_else(Instant::now),
                );
                drop(scheduler);
                self.router.flow_control.wake();
            }
            None => {}
        }
    }
}
