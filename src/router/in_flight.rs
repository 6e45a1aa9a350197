//! The guard that counts a request on its endpoints for exactly as long as it lives.

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use tracing::{info, warn};

use super::Router;
use crate::core::{
    health::{Change, HealthChanges},
    scheduler::{Assignment, Outcome},
};
use crate::telemetry::Decision;

#[derive(Debug)]
pub struct InFlightGuard {
    router: Arc<Router>,
    /// The assignment, which is `None` only during drop.
    assignment: Option<Assignment>,
    pub outcome: Outcome,
    /// True if the gateway will not show the reply, so the request stays counted after drop.
    pub is_unobserved: bool,
    /// The program that its output tokens are charged to, under program-aware fairness.
    pub(super) program: Option<Arc<str>>,
}

impl InFlightGuard {
    pub(super) fn new(router: &Arc<Router>, assignment: Assignment) -> Self {
        let (router, assignment) = (Arc::clone(router), Some(assignment));
        Self { router, assignment, outcome: Outcome::Refused, is_unobserved: false, program: None }
    }

    /// Adds the picks to a request's record.
    pub fn explain(&mut self, decision: Decision) -> Decision {
        let assignment = self.assignment.as_mut().expect("present until drop");
        Decision { picks: mem::take(&mut assignment.reasoning), ..decision }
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

    /// Records the reply's status for the endpoints' health. A 4xx is the client's fault.
    pub fn record_response(&self, status: u16, now: Instant) {
        if !matches!(status, 200..300 | 500..) {
            return;
        }
        let has_failed = status >= 500;
        if has_failed {
            self.request_scrape();
        }
        let changes = self.router.scheduler().record_response(self.assignment(), has_failed, now);
        self.report(changes, status);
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
            self.request_scrape();
            let changes = self.router.scheduler().record_no_response(self.assignment(), now);
            self.report(changes, http::StatusCode::BAD_GATEWAY.as_u16());
        }
        self.assignment.as_mut().is_some_and(|a| self.router.scheduler().relocate(a, address))
    }

    fn report(&self, changes: HealthChanges, status: u16) {
        for (endpoint, change) in changes {
            let endpoint = &endpoint.target.name;
            match change {
                Change::Ejected => {
                    self.router.metrics.ejections.fetch_add(1, Relaxed);
                    warn!(endpoint, status, "ejected, because its replies fail and others' do not");
                }
                Change::Returning => info!(endpoint, "answers again, and returns gradually"),
                Change::Restored => info!(endpoint, "back in use, because the others fail too"),
            }
            self.router.flow_control.wake();
        }
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        if let (Some(id), Outcome::Ran { output_tokens, .. }) = (&self.program, self.outcome) {
            self.router.flow_control.programs.lock().note_output(id, output_tokens, Instant::now());
        }
        match self.assignment.take() {
            Some(assignment) if self.is_unobserved => self.router.keep_unobserved(assignment),
            Some(assignment) => {
                self.router.scheduler().finish(assignment, self.outcome);
                self.router.flow_control.wake();
            }
            None => {}
        }
    }
}
