//! Leader election on a Lease, by the rules of client-go, so that a Go picker can take part.
//!
//! Clocks are never compared: a lease expires when it has not changed for its duration, as seen
//! from here. Every write carries the version that was read, so of two rivals only one succeeds.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, api::ObjectMeta};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{CALL_TIMEOUT, Cluster, answer_by};

const LEASE_SECONDS: i32 = 15;
/// A leader that cannot renew steps down this long before others may take over.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(2);

pub struct Candidate {
    api: Api<Lease>,
    name: String,
    identity: String,
    /// The lease as last read, and since when it has been so.
    seen: Option<(LeaseSpec, Instant)>,
}

impl Candidate {
    pub fn new(cluster: &Cluster, pool_name: &str, pod_name: &str) -> Self {
        Self {
            api: Api::namespaced(cluster.client.clone(), &cluster.namespace),
            name: format!("epp-{}-{pool_name}.llm-d.ai", cluster.namespace),
            // A restarted container must not mistake its predecessor's lease for its own.
            identity: format!("{pod_name}_{:016x}", fastrand::u64(..)),
            seen: None,
        }
    }

    /// Stands for election until `resign` is cancelled, and then gives the lease up.
    pub async fn run(mut self, resign: CancellationToken, set_leading: impl Fn(bool)) {
        let (mut leads_until, mut is_failing) = (None::<Instant>, false);
        while !resign.is_cancelled() {
            let started = Instant::now();
            let bounded = |at: Instant| leads_until.map_or(at, |until| until.min(at));
            let result = answer_by(bounded(started + CALL_TIMEOUT), self.claim()).await;
            let was_leading = leads_until.is_some();
            match &result {
                Ok(holds) => leads_until = holds.then_some(started + RENEW_DEADLINE),
                Err(_) => leads_until = leads_until.filter(|&until| Instant::now() < until),
            }
            if let (false, Err(cause)) =
                (std::mem::replace(&mut is_failing, result.is_err()), result)
            {
                warn!(lease = self.name, "cannot claim the lease: {cause}");
            }
            set_leading(leads_until.is_some());
            match (was_leading, leads_until) {
                (false, Some(_)) => info!(lease = self.name, identity = self.identity, "leading"),
                (true, None) => warn!(lease = self.name, "lost the lease; standing by"),
                _ => {}
            }
            let next = started + RETRY_PERIOD;
            resign
                .run_until_cancelled(sleep_until(leads_until.map_or(next, |until| until.min(next))))
                .await;
        }
        set_leading(false);
        if leads_until.is_some()
            && !matches!(timeout(CALL_TIMEOUT, self.release()).await, Ok(Ok(())))
        {
            warn!(lease = self.name, "cannot release the lease; it will expire");
        }
    }

    /// Takes or renews the lease if it can be had, and tells whether we hold it.
    async fn claim(&mut self) -> kube::Result<bool> {
        let found = self.api.get_opt(&self.name).await?;
        let old = found.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
        let since = self
            .seen
            .take()
            .filter(|(seen, _)| *seen == old)
            .map_or_else(Instant::now, |(_, at)| at);
        self.seen = Some((old.clone(), since));

        let holder = old.holder_identity.as_deref().unwrap_or_default();
        let duration =
            Duration::from_secs(old.lease_duration_seconds.unwrap_or(LEASE_SECONDS).max(0) as u64);
        let is_ours = holder == self.identity;
        if !is_ours && !holder.is_empty() && since.elapsed() < duration {
            return Ok(false);
        }
        let now = Some(MicroTime(Timestamp::now()));
        let spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_SECONDS),
            acquire_time: if is_ours { old.acquire_time.clone() } else { now.clone() },
            renew_time: now,
            lease_transitions: Some(
                old.lease_transitions.map_or(0, |n| n.saturating_add((!is_ours).into())),
            ),
            ..old
        });
        let written = match found {
            Some(lease) => {
                self.api.replace(&self.name, &Default::default(), &Lease { spec, ..lease }).await
            }
            None => {
                let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
                self.api.create(&Default::default(), &Lease { metadata, spec }).await
            }
        };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 && !is_ours => Ok(false),
            written => written.map(|_| true),
        }
    }

    async fn release(&self) -> kube::Result<()> {
        let mut lease = self.api.get(&self.name).await?;
        if let Some(spec) =
            lease.spec.as_mut().filter(|spec| spec.holder_identity.as_ref() == Some(&self.identity))
        {
            (spec.holder_identity, spec.lease_duration_seconds) = (Some(String::new()), Some(1));
            self.api.replace(&self.name, &Default::default(), &lease).await?;
        }
        Ok(())
    }
}
