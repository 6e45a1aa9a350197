//! When to scrape: as the user says, or else as often as the policy and the traffic need.

use std::{future::pending, time::Duration};

use crate::core::pool::Endpoint;

const SHORTEST: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    fixed: Option<Duration>,
}

impl Pace {
    pub fn new(fixed: Option<Duration>) -> Self {
        Self { fixed }
    }

    /// Scrapes start on multiples of this, so that one wake-up serves many endpoints.
    pub fn shortest(self) -> Duration {
        self.fixed.unwrap_or(SHORTEST)
    }

    pub fn longest(self) -> Duration {
        self.fixed.unwrap_or(LONGEST)
    }

    /// Returns when there is a reason not to wait for [`Self::longest`].
    pub async fn demand(self, endpoint: &Endpoint) {
        match self.fixed {
            Some(_) => pending().await,
            None => endpoint.gauges_wanted.notified().await,
        }
    }

    /// The last multiple of [`Self::shortest`] up to `time`.
    pub fn round_down(self, time: Duration) -> Duration {
        time - Duration::from_nanos((time.as_nanos() % self.shortest().as_nanos()) as u64)
    }
}
