//! Follows an InferencePool and its pods.

use std::future::pending;

use kube::{ResourceExt as _, runtime::watcher};
use tokio::sync::watch;
use tracing::{info, warn};

use super::{Cluster, POOL_GROUP, PodQuery, rules::RuleSet, watch::Watch};
use crate::core::pool::Pool;

pub async fn follow_pool(
    cluster: &Cluster,
    name: &str,
    pool: &Pool,
    rules: &RuleSet<'_>,
    set_loaded: impl Fn(bool),
) {
    let (query, mut queries) = watch::channel(None);
    let pools = Watch {
        what: format!("the InferencePool {}/{name}", cluster.namespace),
        api: cluster.api(POOL_GROUP, "v1", "InferencePool"),
        config: watcher::Config::default().fields(&format!("metadata.name={name}")),
        is_optional: false,
        digest: Box::new(|pool| Some((PodQuery::of_pool(pool)?, pool.labels().clone()))),
    };
    let follow_spec = pools.run(|pools| {
        let (pods, labels) = pools.get(name).cloned().unzip();
        rules.set_pool_labels(labels);
        let found = Some(pods);
        query.send_if_modified(|current| std::mem::replace(current, found.clone()) != found);
    });
    // After an edit, the old endpoints serve until the new ones are listed.
    let follow_members = async {
        loop {
            let current = queries.borrow_and_update().clone();
            let follow_current = async {
                match &current {
                    Some(Some(query)) => {
                        follow_pods(cluster, query, pool, || set_loaded(true)).await
                    }
                    Some(None) => {
                        warn!(
                            name,
                            "there is no such InferencePool; usher is not ready until there is"
                        );
                        set_loaded(false);
                        pool.replace([]);
                    }
                    None => {}
                }
                pending().await
            };
            tokio::select! {
                () = follow_current => {}
                _ = queries.changed() => {}
            }
        }
    };
    tokio::join!(follow_spec, follow_members);
}

pub async fn follow_pods(cluster: &Cluster, query: &PodQuery, pool: &Pool, on_listed: impl Fn()) {
    info!(selector = query.selector, ports = ?query.ports, "following pods");
    let owned = query.clone();
    let pods = Watch {
        what: format!("the pods of {}", cluster.namespace),
        api: cluster.pods(),
        config: watcher::Config::default().labels(&query.selector).page_size(100),
        is_optional: false,
        digest: Box::new(move |pod| owned.endpoints_of(pod)),
    };
    pods.run(|pods| {
        pool.replace(pods.values().flatten().cloned());
        on_listed();
    })
    .await;
}
