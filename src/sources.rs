//! Background tasks that tell the router about the pool: its members, load and caches.

pub mod discovery;
pub mod kubernetes;
pub mod kv_events;
pub mod replicas;
pub mod scrape;

use std::{collections::HashMap, sync::Arc};

use tokio_util::task::AbortOnDropHandle;

use crate::core::pool::{Endpoint, Pool};

/// Keeps one task for each endpoint while it is a member, so that a slow one delays no other.
async fn run_for_each<F>(pool: &Pool, mut start: impl FnMut(&Arc<Endpoint>) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let (changes, mut tasks) = (pool.changes(), HashMap::new());
    loop {
        let keep_or_start = |endpoint: &Arc<Endpoint>| {
            let spawn = || AbortOnDropHandle::new(tokio::spawn(start(endpoint)));
            (endpoint.id, tasks.remove(&endpoint.id).unwrap_or_else(spawn))
        };
        tasks = pool.members().iter().map(keep_or_start).collect();
        changes.notified().await;
    }
}
