//! Runs the subscriptions to KV-cache events that the config in force asks for.

use std::{net::TcpListener, sync::Arc};

use tokio::runtime::Handle;

use crate::router::Router;
use crate::sources::kv_events::{self, Settings};
use crate::support::process::{listen, run_on_own_thread, single_threaded_runtime, vital};

#[derive(Default)]
pub struct Subscriptions {
    settings: Option<Settings>,
    /// The socket for publishers, kept across reloads since its port cannot be rebound at once.
    listener: Option<TcpListener>,
    /// The subscriptions' own thread, so that a flood of events delays no scrape.
    runtime: Option<Handle>,
    _tasks: Vec<vital::Task>,
}

impl Subscriptions {
    /// Restarts the subscriptions if their settings differ. Changes nothing if it fails.
    pub fn apply(
        &mut self,
        router: &Arc<Router>,
        settings: Option<Settings>,
    ) -> anyhow::Result<()> {
        let both = settings.as_ref().zip(self.settings.as_ref());
        let is_kept = both.is_some_and(|(new, old)| new.subscribes_as(old));
        if is_kept || settings == self.settings {
            return Ok(());
        }
        let address_of = |settings: &Option<Settings>| settings.as_ref().and_then(|s| s.listener);
        let listener = match (address_of(&settings), &self.listener) {
            (same, Some(open)) if same == address_of(&self.settings) => Some(open.try_clone()?),
            (Some((ip, port)), _) => Some(listen::bind(ip, port, "zmqEndpoint")?.into_std()?),
            (None, _) => None,
        };
        let runtime = match self.runtime.clone() {
            Some(runtime) => runtime,
            None => run_on_own_thread("usher-kv-events".into(), single_threaded_runtime()?)?,
        };
        let mut tasks = Vec::new();
        if let Some(settings) = settings.clone().map(Arc::new) {
            if let Some(listener) = listener.as_ref().map(TcpListener::try_clone).transpose()? {
                let serve = kv_events::serve_publishers(router.clone(), settings.clone(), listener);
                tasks.push(vital::spawn_on(&runtime, "the port for KV events", serve));
            }
            if let Some(port) = settings.pod_port {
                let follow = kv_events::follow_pods(router.clone(), settings, port);
                tasks.push(vital::spawn_on(&runtime, "the subscription to KV events", follow));
            }
        }
        *self = Self { settings, listener, runtime: Some(runtime), _tasks: tasks };
        Ok(())
    }
}
