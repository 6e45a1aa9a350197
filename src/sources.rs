//! Background tasks that tell the router about the pool: its members, load and caches.

pub mod discovery;
pub mod kubernetes;
pub mod kv_events;
pub mod replicas;
pub mod scrape;

use std::{collections::HashMap, sync::Arc};

use crate::core::pool::{Endpoint, Pool};
use crate::support::process::vital;

/// Keeps one task for each endpoint while it is a member, so that a slow one delays no other.
async fn run_for_each<F>(pool: &Pool, mut start: impl FnMut(&Arc<Endpoint>) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let (changes, mut tasks) = (pool.changes(), HashMap::new());
    loop {
        let keep_or_start = |endpoint: &Arc<Endpoint>| {
            let name = || format!("the task for the endpoint {}", endpoint.target.name);
            let spawn = || vital::spawn(name(), start(endpoint));
            (endpoint.id, tasks.remove(&endpoint.id).unwrap_or_else(spawn))
        };
        tasks = pool.members().iter().map(keep_or_start).collect();
        changes.notified().await;
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;
    use crate::testing::{last_words, pool_of, target};

    #[test]
    fn the_death_of_one_endpoints_task_ends_the_process() {
        let work = |endpoint: &Arc<Endpoint>| {
            let is_doomed = endpoint.target.name == target(1).name;
            async move {
                assert!(!is_doomed, "a planted bug");
                pending().await
            }
        };
        let words = last_words(async || run_for_each(&pool_of(3), work).await);
        let name = target(1).name;
        assert_eq!(
            words,
            format!("error: the task for the endpoint {name} panicked: a planted bug")
        );
    }
}
