//! Puts the service file into force, at start and at each edit, in an order that loses no request.

mod sources;

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

pub use sources::Sources;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{error, info, warn};

use super::{roster::Roster, routes::Routes};
use crate::core::pool::Rules;
use crate::router::Router;

const TIME_TO_PICK: Duration = Duration::from_millis(250);
const LONGEST_HANDOVER: Duration = Duration::from_secs(5);

pub struct Service {
    pub sources: Sources,
    pub roster: Roster,
    pub routes: Routes,
    pub router: Arc<Router>,
    pub default_configs: watch::Sender<&'static str>,
}

impl Service {
    /// Puts what the sources hold into force.
    pub async fn apply(&mut self) {
        let (file, pool) = (self.sources.file(), &self.router.pool);
        // Keys go first, so that a slow server cannot delay a revocation. Until Envoy has them,
        // requests come with both the old and the new priorities.
        let (old, new) = (pool.rules.load_full(), file.rules());
        let priorities = old.priorities.clone().into_iter().chain(new.priorities.clone()).collect();
        pool.rules.store(Arc::new(Rules { priorities, exact: old.exact.clone(), catch_all: None }));
        let config = file.default_config();
        self.default_configs.send_if_modified(|old| std::mem::replace(old, config) != config);
        self.routes.admit(file.keys.as_deref(), self.sources.authorization()).await;

        // An alias may move to a model that only a new server has.
        self.roster.introduce(&file.servers, pool).await;
        let moves_alias = old.exact.iter().any(|(name, rule)| new.exact.get(name) != Some(rule));
        pool.rules.store(Arc::new(new));
        if moves_alias {
            // Requests that have been given the old model still need its servers.
            sleep(TIME_TO_PICK).await;
            _ = timeout(LONGEST_HANDOVER, self.until_none_waits()).await;
        }
        self.roster.keep_only(&file.servers);
        self.warn_of_idle_settings();
    }

    pub async fn follow(&mut self) -> Infallible {
        let (router, mut is_failing) = (self.router.clone(), false);
        let reloads = &router.metrics.reloads;
        loop {
            let edit = self.sources.next_edit().await;
            // The config's reloads share this gauge, so their failure is left standing.
            if std::mem::replace(&mut is_failing, edit.is_err()) || is_failing {
                reloads.is_failing.store(is_failing, Relaxed);
            }
            match edit {
                Ok(name) => {
                    self.apply().await;
                    reloads.successes.fetch_add(1, Relaxed);
                    info!(file = name, "edit in force");
                }
                Err(problem) => {
                    reloads.failures.fetch_add(1, Relaxed);
                    error!("edit refused; keeping the last good servers and keys: {problem:#}");
                }
            }
        }
    }

    async fn until_none_waits(&self) {
        while self.router.flow_control.loads().0.requests > 0 {
            sleep(TIME_TO_PICK).await;
        }
    }

    fn warn_of_idle_settings(&self) {
        let file = self.sources.file();
        if file.has_priorities() && self.router.policy().queueing.is_none() {
            warn!(
                "with this config nothing is queued, so a priority below 0 is refused at saturation \
                 and the others are alike; add --feature-gates=flowControl"
            );
        }
        let members = self.router.pool.members();
        let Some(lists) = Option::<Vec<_>>::from_iter(members.iter().map(|m| m.models())) else {
            return;
        };
        for (alias, model) in &file.aliases {
            if !lists.iter().any(|list| list.resolve(model).is_some()) {
                warn!(alias, model, "no server lists this alias's model");
            }
        }
    }
}
