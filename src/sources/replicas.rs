//! Shares assignments with the pool's other replicas, through a Valkey or Redis stream.
//!
//! All of it runs on a thread of its own, so the store is never on a request's path.

mod link;
mod peers;
mod prefix_history;
mod store;
#[cfg(test)]
mod tests;
mod wire;

use std::{
    cell::RefCell,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use link::Link;
pub use peers::{Moment, Peers};
pub use store::{Credentials, Store};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::router::Router;
use crate::support::process::{single_threaded_runtime, vital};

/// How long a new replica may stay unready, once its pool is loaded, to read what it has missed.
const CATCH_UP: Duration = Duration::from_secs(10);
const EXPIRY_INTERVAL: Duration = Duration::from_millis(500);

/// Begins once the pool `has_loaded`, since events for unknown endpoints are lost.
pub fn start(
    router: Arc<Router>,
    store: Store,
    mut has_loaded: tokio::sync::watch::Receiver<bool>,
    set_caught_up: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    let journal = router.open_journal();
    let runtime = single_threaded_runtime()?;

    router.metrics.sharing.is_on.store(true, Relaxed);
    let run = async move || {
        let _ = has_loaded.wait_for(|&has_loaded| has_loaded).await;
        let peers = RefCell::new(Peers::new(Arc::clone(&router), fastrand::u64(..), store.size));
        peers.borrow_mut().state_ttl = store.state_ttl;
        let metrics = &router.metrics.sharing;
        let caught_up = &CancellationToken::new();
        let link = Link { store: &store, journal: &journal, peers: &peers, metrics, caught_up };
        let become_ready = async {
            if timeout(CATCH_UP, caught_up.cancelled()).await.is_err() {
                warn!("the shared state is not all read yet; serving without the rest");
            }
            set_caught_up();
        };
        let expire = async {
            loop {
                sleep(EXPIRY_INTERVAL).await;
                peers.borrow_mut().expire(Instant::now());
            }
        };
        tokio::join!(link.stay_connected(), become_ready, expire);
    };
    vital::spawn_thread("usher-replica".into(), move || runtime.block_on(run()))
}
