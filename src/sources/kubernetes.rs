//! Everything that usher asks of Kubernetes.

mod backoff;
pub mod lease;
mod membership;
mod objects;
mod review;
mod rules;
#[cfg(test)]
mod schemas;

mod watch;

use std::{
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context as _, bail};
use kube::{
    Api, Client, Config,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
    config::Kubeconfig,
};
pub use objects::{POOL_GROUP, PodQuery};
pub use review::{Reviewer, Verdict};
use tokio::time::{Instant, timeout_at};

use crate::core::pool::Pool;

/// Short, so that usher notices the API server's return soon.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const NO_ANSWER: &str = "the API server did not answer";

#[derive(Clone, Debug)]
pub enum PoolSource {
    /// An InferencePool, with the objectives and rewrites that refer to it in this group.
    Resource {
        name: String,
        group: String,
    },
    Selector(PodQuery),
}

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    namespace: String,
}

impl Cluster {
    /// Makes no call, so usher can start while the API server is away.
    pub async fn open(kubeconfig: Option<&Path>, namespace: &str) -> anyhow::Result<Self> {
        let mut config = match kubeconfig {
            Some(path) => {
                let file = Kubeconfig::read_from(path).context("cannot read --kubeconfig")?;
                Config::from_custom_kubeconfig(file, &Default::default()).await?
            }
            None => Config::infer().await.context(
                "no Kubernetes cluster was found; set KUBECONFIG, or give --endpoints HOST:PORT,...",
            )?,
        };
        config.connect_timeout = Some(CALL_TIMEOUT);
        // Each caller has its own deadline and retries.
        config.default_retry = false;
        Ok(Self { client: Client::try_from(config)?, namespace: namespace.into() })
    }

    /// Has the API server validate the selector. If it is down, the watch reports errors later.
    pub async fn check_selector(&self, query: &PodQuery) -> anyhow::Result<()> {
        let (pods, parameters) =
            (self.pods(), ListParams::default().labels(&query.selector).limit(1));
        match tokio::time::timeout(CALL_TIMEOUT, pods.list(&parameters)).await {
            Ok(Err(kube::Error::Api(status))) if status.code == 400 => {
                bail!("--endpoint-selector: {}", status.message)
            }
            _ => Ok(()),
        }
    }

    /// Keeps `pool` current, and tells `set_loaded` whether the pool exists and has been read.
    pub async fn follow(self, source: PoolSource, pool: Arc<Pool>, set_loaded: impl Fn(bool)) {
        match source {
            PoolSource::Selector(query) => {
                membership::follow_pods(&self, &query, &pool, || set_loaded(true)).await
            }
            PoolSource::Resource { name, group } => {
                // Until the rules are known, requests would reach the wrong models.
                let (has_rules, has_members) = (AtomicBool::default(), AtomicBool::default());
                let report = |flag: &AtomicBool, value| {
                    flag.store(value, Relaxed);
                    set_loaded(has_rules.load(Relaxed) && has_members.load(Relaxed));
                };
                let rules = rules::RuleSet::new(&pool);
                let set_has_pool = |is_there| report(&has_members, is_there);
                tokio::join!(
                    rules.follow(&self, &name, &group, || report(&has_rules, true)),
                    membership::follow_pool(&self, &name, &pool, &rules, set_has_pool),
                );
            }
        }
    }

    fn api(&self, group: &str, version: &str, kind: &str) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        Api::namespaced_with(backoff::paced(&self.client), &self.namespace, &resource)
    }

    fn pods(&self) -> Api<DynamicObject> {
        self.api("", "v1", "Pod")
    }
}

/// Awaits `call` until `deadline`.
async fn answer_by<T>(
    deadline: Instant,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, Failure> {
    let answer = timeout_at(deadline, call).await.map_err(|_| Failure::new(NO_ANSWER))?;
    answer.map_err(|error| Failure::from(&error))
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
struct Failure {
    /// The cause alone, without the layers that it came through.
    cause: String,
    is_refused_connection: bool,
}

impl Failure {
    fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), is_refused_connection: false }
    }

    /// How long to wait before the next call.
    fn pause(&self, backoff: &mut backoff::Backoff) -> Duration {
        match self.is_refused_connection {
            true => backoff::short_pause(),
            false => backoff.pause(Instant::now()),
        }
    }
}

impl From<&kube::Error> for Failure {
    fn from(error: &kube::Error) -> Self {
        if let kube::Error::Api(status) = error {
            return Self::new(format!("HTTP {}: {}", status.code, status.message));
        }
        let is_refused_connection = anyhow::Chain::new(error)
            .filter_map(|cause| cause.downcast_ref::<io::Error>())
            .any(|cause| cause.kind() == io::ErrorKind::ConnectionRefused);
        Self { cause: crate::support::http_client::root_cause(error), is_refused_connection }
    }
}
