//! The windows in which requests wait to be placed together, for `burst-prefix-cache-producer`.

use std::{mem, sync::Arc, time::Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::{sync::oneshot, task::spawn_blocking, time::sleep};

use super::Router;
use crate::core::{
    index::{BurstSpec, Chain},
    scheduler::RequestFeatures,
};

/// The open windows, by the names of their producers.
#[derive(Debug, Default)]
pub(super) struct Bursts(Mutex<HashMap<Arc<str>, Vec<Waiter>>>);

#[derive(Debug)]
struct Waiter {
    model: String,
    chain: Chain,
    placed: oneshot::Sender<Chain>,
}

impl Router {
    /// Waits for the end of each of the policy's windows, unless it is full.
    pub(super) async fn join_bursts(self: &Arc<Self>, features: &mut RequestFeatures) {
        for (index, chain) in features.policy.indexes.iter().zip(&mut features.chains) {
            let Some(spec) = index.burst.as_ref().filter(|_| chain.units() > 0) else { continue };
            let (placed, receiver) = oneshot::channel();
            {
                let mut windows = self.bursts.0.lock();
                let waiters = windows.entry(Arc::clone(&index.name)).or_insert_with(|| {
                    let name = Arc::clone(&index.name);
                    tokio::spawn(Arc::clone(self).close_window(name, spec.clone()));
                    Vec::new()
                });
                if waiters.len() >= spec.max_requests {
                    continue;
                }
                let model = features.target_model.clone();
                waiters.push(Waiter { model, chain: mem::take(chain), placed });
            }
            *chain = receiver.await.unwrap_or_default();
        }
    }

    async fn close_window(self: Arc<Self>, name: Arc<str>, spec: BurstSpec) {
        sleep(spec.window).await;
        let mut waiters = self.bursts.0.lock().remove(&name).unwrap_or_default();
        waiters.retain(|waiter| !waiter.placed.is_closed());
        spawn_blocking(move || self.place_burst(&spec, waiters));
    }

    fn place_burst(&self, spec: &BurstSpec, waiters: Vec<Waiter>) {
        let (mut all, mut by_model) = (HashMap::default(), HashMap::default());
        for Waiter { model, .. } in &waiters {
            by_model.entry(model.clone()).or_insert_with(|| {
                let mut features = RequestFeatures::empty(self.policy(), true);
                features.target_model.clone_from(model);
                let able = self.scheduler().endpoints_for(&features, Instant::now());
                all.extend(able.iter().map(|endpoint| (endpoint.id, Arc::clone(endpoint))));
                HashSet::from_iter(able.iter().map(|endpoint| endpoint.id))
            });
        }
        let mut endpoints = Vec::from_iter(all.into_values());
        endpoints.sort_by_cached_key(|endpoint| {
            (endpoint.snapshot().reading.running.unwrap_or(0), endpoint.target.name.clone())
        });
        let prompts = Vec::from_iter(waiters.iter().map(|waiter| &*waiter.chain.hashes));
        let able = Vec::from_iter(waiters.iter().map(|waiter| &by_model[&waiter.model]));
        let may_serve = |request: usize, at: usize| able[request].contains(&endpoints[at].id);
        let places = spec.place(&prompts, endpoints.len(), may_serve);
        for (Waiter { chain, placed, .. }, place) in waiters.into_iter().zip(places) {
            let _ = placed.send(Chain { placed_on: place.map(|at| endpoints[at].id), ..chain });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;
    use tokio::time::Instant;

    use super::*;
    use crate::router::RouteRequest;
    use crate::telemetry::Metrics;
    use crate::testing::{policy, pool_of};

    #[tokio::test(start_paused = true)]
    async fn equal_prompts_wait_to_go_together_unless_the_window_is_full() {
        let policy = policy(
            "plugins: [{type: burst-prefix-cache-producer, name: b, parameters: {maxBatchSize: 5}}, \
             {type: prefix-cache-scorer, parameters: {prefixMatchInfoProducerName: b}}]",
        );
        let router = Arc::new(Router::new(pool_of(9), policy, Metrics::new(9), Default::default()));
        let send = async |hash: u64| {
            let started = Instant::now();
            let mut features = RequestFeatures::hashed(router.policy(), &[], |_, _| vec![hash]);
            router.join_bursts(&mut features).await;
            let request = RouteRequest::bare(&router, features);
            let sent = router.dispatch(&request, Default::default(), started.into()).unwrap();
            let port = (sent.assignment().matched == [1]).then(|| sent.address().port());
            (port, started.elapsed() >= Duration::from_millis(100))
        };
        let (first, second, alone) = ((Some(8000), true), (Some(8001), true), (None, true));
        let sent = join_all([1, 2, 3, 1, 2, 1].map(&send)).await;
        assert_eq!(sent, [first, second, alone, first, second, (None, false)]);
        assert_eq!(send(1).await, alone, "a window leaves nothing behind");
    }
}
