//! The guard that counts a request on its endpoints for exactly as long as it lives.

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use tracing::{info, warn};

use super::Picker;
use crate::core::scheduler::{Change, HealthChanges, Outcome, Placement};
use crate::telemetry::Decision;

#[derive(Debug)]
pub struct InFlight {
    picker: Arc<Picker>,
    /// Taken only on drop.
    placement: Option<Placement>,
    pub outcome: Outcome,
    /// Its end will not be seen, so it stays counted after this is dropped.
    pub is_unobserved: bool,
    /// The tenant whose service its output counts towards.
    pub(super) program: Option<Arc<str>>,
}

impl InFlight {
    pub(super) fn new(picker: &Arc<Picker>, placement: Placement) -> Self {
        let (picker, placement) = (Arc::clone(picker), Some(placement));
        Self { picker, placement, outcome: Outcome::Refused, is_unobserved: false, program: None }
    }

    /// Adds the picks to a request's record.
    pub fn explain(&mut self, decision: Decision) -> Decision {
        let placement = self.placement.as_mut().expect("present until drop");
        Decision { picks: mem::take(&mut placement.reasoning), ..decision }
    }

    pub fn placement(&self) -> &Placement {
        self.placement.as_ref().expect("present until drop")
    }

    pub fn address(&self) -> SocketAddr {
        self.placement().destination()
    }

    pub fn first_token(&mut self, now: Instant) {
        if let Some(placement) = &mut self.placement {
            self.picker.scheduler().first_token(placement, now);
            self.picker.gate.wake();
        }
    }

    /// Lets the reply's status count for or against the endpoints. A 4xx is the client's own.
    pub fn judge(&self, status: u16, now: Instant) {
        if !matches!(status, 200..300 | 500..) {
            return;
        }
        let has_failed = status >= 500;
        if has_failed {
            self.doubt();
        }
        let changes = self.picker.scheduler().judge(self.placement(), has_failed, now);
        self.report(changes, status);
    }

    /// Has the endpoints scraped at once.
    pub fn doubt(&self) {
        self.placement().parts().for_each(|part| part.endpoint.scrape_now.notify_one());
    }

    /// Moves the count to the endpoint that really served. False if that is not in the pool.
    pub fn served_by(&mut self, address: SocketAddr, now: Instant) -> bool {
        if address == self.address() {
            return true;
        }
        // The gateway comes to a fallback only if it got no reply from our choice.
        if self.placement().fallbacks.contains(&address) {
            self.doubt();
            let changes = self.picker.scheduler().judge_unanswered(self.placement(), now);
            self.report(changes, http::StatusCode::BAD_GATEWAY.as_u16());
        }
        self.placement.as_mut().is_some_and(|p| self.picker.scheduler().relocate(p, address))
    }

    fn report(&self, changes: HealthChanges, status: u16) {
        for (endpoint, change) in changes {
            let endpoint = &endpoint.target.name;
            match change {
                Change::Ejected => {
                    self.picker.metrics.ejections.fetch_add(1, Relaxed);
                    warn!(endpoint, status, "ejected, because its replies fail and others' do not");
                }
                Change::Returning => info!(endpoint, "answers again, and returns gradually"),
                Change::Pardoned => info!(endpoint, "back in use, because the others fail too"),
            }
            self.picker.gate.wake();
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if let (Some(id), Outcome::Ran { output_tokens, .. }) = (&self.program, self.outcome) {
            self.picker.gate.programs.lock().note_output(id, output_tokens, Instant::now());
        }
        match self.placement.take() {
            Some(placement) if self.is_unobserved => self.picker.keep_unobserved(placement),
            Some(placement) => {
                self.picker.scheduler().finish(placement, self.outcome);
                self.picker.gate.wake();
            }
            None => {}
        }
    }
}
