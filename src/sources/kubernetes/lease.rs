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

use super::{
    CALL_TIMEOUT, Cluster, answer_by,
    backoff::{Backoff, paced},
};

#[derive(Clone, Debug)]
pub struct Settings {
    /// The Lease's name. The default is the Go picker's, which derives from the pool's name.
    pub name: Option<String>,
    pub duration: Duration,
    /// A leader that cannot renew for this long steps down, before others may take over.
    pub renew_deadline: Duration,
    pub retry_period: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leadership {
    Ours,
    Theirs,
    /// The lease cannot be read, or we have given it up.
    Unknown,
}

pub struct Candidate {
    api: Api<Lease>,
    name: String,
    settings: Settings,
    identity: String,
    /// The identity prefix of this pod's earlier containers. `None` once we have held the lease,
    /// so that two live processes with one name do not keep taking it from each other.
    predecessors: Option<String>,
    /// The lease as last read, and since when it has been so.
    seen: Option<(LeaseSpec, Instant)>,
}

impl Candidate {
    pub fn new(
        cluster: &Cluster,
        settings: Settings,
        pool_name: &str,
        pod_name: Option<&str>,
    ) -> Self {
        let usual_name = || format!("epp-{}-{pool_name}.llm-d.ai", cluster.namespace);
        Self {
            api: Api::namespaced(paced(&cluster.client), &cluster.namespace),
            name: settings.name.clone().unwrap_or_else(usual_name),
            settings,
            identity: format!("{}_{:016x}", pod_name.unwrap_or("usher"), fastrand::u64(..)),
            predecessors: pod_name.map(|pod| format!("{pod}_")),
            seen: None,
        }
    }

    /// Stands for election until `resign` is cancelled, and then gives the lease up.
    pub async fn run(mut self, resign: CancellationToken, report: impl Fn(Leadership)) {
        let Settings { duration, renew_deadline, retry_period, .. } = self.settings;
        let mut backoff = Backoff::up_to(duration);
        let (mut leads_until, mut is_failing) = (None::<Instant>, false);
        while !resign.is_cancelled() {
            let started = Instant::now();
            let bounded = |at: Instant| leads_until.map_or(at, |until| until.min(at));
            // A user who allows for a slow API server has made the deadline longer.
            let limit = CALL_TIMEOUT.max(renew_deadline / 2);
            let result = answer_by(bounded(started + limit), self.claim()).await;
            let was_leading = leads_until.is_some();
            match &result {
                Ok(holds) => leads_until = holds.then_some(started + renew_deadline),
                Err(_) => leads_until = leads_until.filter(|&until| Instant::now() < until),
            }
            report(match (leads_until, &result) {
                (Some(_), _) => Leadership::Ours,
                (None, Ok(_)) => Leadership::Theirs,
                (None, Err(_)) => Leadership::Unknown,
            });
            if !is_failing && let Err(cause) = &result {
                warn!(lease = self.name, "cannot claim the lease: {cause}");
            }
            is_failing = result.is_err();
            match (was_leading, leads_until) {
                (false, Some(_)) => info!(lease = self.name, identity = self.identity, "leading"),
                (true, None) => warn!(lease = self.name, "lost the lease; standing by"),
                _ => {}
            }
            let next = started + retry_period;
            let next = match (leads_until, &result) {
                // A leader has only until then to renew, so it does not back off.
                (Some(until), _) => until.min(next),
                (None, Err(failure)) => next.max(Instant::now() + failure.pause(&mut backoff)),
                (None, Ok(_)) => next,
            };
            resign.run_until_cancelled(sleep_until(next)).await;
        }
        report(Leadership::Unknown);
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
        let unchanged = self.seen.take().filter(|(seen, _)| *seen == old);
        let since = unchanged.map_or_else(Instant::now, |(_, at)| at);
        self.seen = Some((old.clone(), since));

        let holder = old.holder_identity.as_deref().unwrap_or_default();
        let our_seconds = self.settings.duration.as_secs_f64().ceil() as i32;
        let duration =
            Duration::from_secs(old.lease_duration_seconds.unwrap_or(our_seconds).max(0) as u64);
        let is_ours = holder == self.identity;
        // The kubelet starts a container only once the one before it has ended.
        let is_vacant = holder.is_empty()
            || self.predecessors.as_ref().is_some_and(|prefix| holder.starts_with(prefix));
        if !is_ours && !is_vacant && since.elapsed() < duration {
            return Ok(false);
        }
        let now = Some(MicroTime(Timestamp::now()));
        let spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(our_seconds),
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
            Err(error) => Err(error),
            Ok(_) => {
                self.predecessors = None;
                Ok(true)
            }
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
