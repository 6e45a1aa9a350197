//! The flags for leader election.

use std::time::Duration;

use anyhow::ensure;

use super::values::{self, GoBool as _};
use crate::sources::kubernetes::lease;

#[derive(Debug, clap::Args)]
pub struct ElectionFlags {
    /// Elect a leader among the replicas through a Kubernetes Lease, and be ready only as the leader
    #[arg(long, go_bool = false)]
    pub ha_enable_leader_election: bool,
    /// The Lease's name [default: epp-NAMESPACE-POOL.llm-d.ai]
    #[arg(long, value_name = "NAME")]
    ha_lease_name: Option<String>,
    /// How long the other replicas wait, after the leader's last renewal, before they take the Lease
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = values::duration)]
    ha_lease_duration: Duration,
    /// How long a leader that cannot renew the Lease goes on leading
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = values::duration)]
    ha_renew_deadline: Duration,
    /// How often the leader renews the Lease, and the other replicas try to take it
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = values::duration)]
    ha_retry_period: Duration,
}

impl ElectionFlags {
    /// The validated Lease settings; `None` if there is no election.
    pub fn settings(&self) -> anyhow::Result<Option<lease::Settings>> {
        if !self.ha_enable_leader_election {
            return Ok(None);
        }
        let settings = lease::Settings {
            name: self.ha_lease_name.clone().filter(|name| !name.is_empty()),
            duration: self.ha_lease_duration,
            renew_deadline: self.ha_renew_deadline,
            retry_period: self.ha_retry_period,
        };
        let lease::Settings { duration, renew_deadline, retry_period, .. } = settings;
        ensure!(!retry_period.is_zero(), "--ha-retry-period must be above zero");
        ensure!(
            renew_deadline > retry_period,
            "--ha-renew-deadline ({renew_deadline:?}) must be longer than --ha-retry-period \
             ({retry_period:?}), or the leader would step down between two renewals"
        );
        ensure!(
            duration > renew_deadline,
            "--ha-lease-duration ({duration:?}) must be longer than --ha-renew-deadline \
             ({renew_deadline:?}), or two replicas could lead at once"
        );
        Ok(Some(settings))
    }
}
