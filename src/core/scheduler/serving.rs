//! Which endpoints serve the model that a request names.

use std::{
    num::NonZeroUsize,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use lru::LruCache;

use super::{EndpointState, RequestFeatures, Scheduler};
use crate::core::pool::{Model, ModelList};

/// How long a model counts as down, and not as unknown, after its last pod has left the pool.
const DEPARTURE_MEMORY: Duration = Duration::from_secs(3600);
const MAX_DEPARTED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// What an endpoint can do for a request's model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// It lists the model, or may serve it for all that is known.
    Model,
    /// It lists the LoRA adapter, or may.
    Adapter,
    /// It serves the adapter's base model, so it could at best load the adapter on demand.
    BaseOnly,
}

/// Who serves a model.
pub(super) enum Servers {
    All(Service),
    /// By position in the pool.
    Some(Vec<Option<Service>>),
    /// No endpoint lists it, or may serve it, and such requests are refused.
    Unknown,
}

impl Servers {
    pub fn service_at(&self, position: usize) -> Option<Service> {
        match self {
            Self::All(service) => Some(*service),
            Self::Some(services) => services[position],
            Self::Unknown => None,
        }
    }
}

#[derive(Debug)]
pub(super) struct Catalogue {
    /// Whether a list or the pool has changed since the fields below were set.
    pub is_outdated: bool,
    /// Whether every list that has been read has the same names.
    pub is_uniform: bool,
    /// The names that endpoints took with them when they left, and when that was noticed.
    departed: LruCache<String, Option<Instant>>,
}

impl Default for Catalogue {
    fn default() -> Self {
        Self { is_outdated: false, is_uniform: true, departed: LruCache::sparse(MAX_DEPARTED) }
    }
}

impl EndpointState {
    pub(super) fn listed(&self, name: &str) -> Option<&Model> {
        self.models.as_ref()?.resolve(name)
    }

    fn has_base(&self, base: &str) -> bool {
        self.models.as_ref().is_some_and(|list| list.bases().any(|own| own == base))
    }
}

impl Scheduler {
    pub(super) fn update_catalogue(&mut self, now: Instant) {
        if std::mem::take(&mut self.catalogue.is_outdated) {
            let mut lists = self.endpoints.iter().filter_map(|state| state.models.as_deref());
            let first = lists.next();
            self.catalogue.is_uniform =
                first.is_none_or(|first| lists.all(|list| list.names().eq(first.names())));
            let unstamped = self.catalogue.departed.iter_mut().take_while(|(_, at)| at.is_none());
            unstamped.for_each(|(_, at)| *at = Some(now));
            self.generation += 1;
            self.regroup();
        }
    }

    /// A pod leaves the pool when it is not ready, and its model must not pass for unknown then.
    pub(super) fn note_departure(&mut self, list: &ModelList) {
        list.names().for_each(|name| _ = self.catalogue.departed.put(name.into(), None));
    }

    pub(super) fn servers_of(&self, features: &RequestFeatures, now: Instant) -> Servers {
        let name = &*features.target_model;
        if name.is_empty() || !self.settings.routes_by_model {
            return Servers::All(Service::Model);
        }
        let mut read = self.endpoints.iter().filter(|state| state.models.is_some());
        let lister = match self.catalogue.is_uniform {
            true => read.next().and_then(|state| state.listed(name)),
            false => read.find_map(|state| state.listed(name)),
        };
        let is_newcomer = |e: &EndpointState| e.models.is_none() && e.endpoint.awaits_scrape();
        match lister {
            Some(model) if self.catalogue.is_uniform && !self.endpoints.iter().any(is_newcomer) => {
                Servers::All(model.parent.as_ref().map_or(Service::Model, |_| Service::Adapter))
            }
            Some(model) => Servers::Some(self.services_for(name, model.parent.is_some())),
            None => self.servers_of_unlisted(name, now),
        }
    }

    fn services_for(&self, name: &str, is_adapter: bool) -> Vec<Option<Service>> {
        let mut bases = Vec::new();
        for state in &self.endpoints {
            let Some((list, model)) = state.models.as_ref().zip(state.listed(name)) else {
                continue;
            };
            // Metrics show one of a model's names, so any of them tells who else has it.
            let others = list.bases().filter(|_| model.parent.is_none());
            for base in model.parent.as_deref().into_iter().chain(others) {
                if !bases.contains(&base) {
                    bases.push(base);
                }
            }
        }
        let listing = if is_adapter { Service::Adapter } else { Service::Model };
        let service = |state: &EndpointState| match &state.models {
            // Its list is moments away, and until then it might answer as another model.
            None if state.endpoint.awaits_scrape() => None,
            None => Some(if is_adapter { Service::BaseOnly } else { Service::Model }),
            Some(list) if list.resolve(name).is_some() => Some(listing),
            Some(_) if !bases.iter().any(|base| state.has_base(base)) => None,
            Some(list) if !list.is_whole => Some(listing),
            Some(_) => is_adapter.then_some(Service::BaseOnly),
        };
        self.endpoints.iter().map(service).collect()
    }

    fn servers_of_unlisted(&self, name: &str, now: Instant) -> Servers {
        // It may have been loaded since the lists were read.
        self.endpoints.iter().for_each(|state| state.endpoint.models_wanted.store(true, Relaxed));
        let left_at = self.catalogue.departed.peek(name);
        let is_down = left_at.is_some_and(|at| at.is_none_or(|at| now < at + DEPARTURE_MEMORY));
        let is_unread = |state: &EndpointState| state.models.is_none();
        if !is_down && !self.settings.rejects_unknown_models || self.endpoints.is_empty() {
            Servers::All(Service::Model)
        } else if is_down || self.endpoints.iter().any(is_unread) {
            let may_serve =
                |state| is_unread(state) && !(is_down && state.endpoint.awaits_scrape());
            let service = |state| may_serve(state).then_some(Service::Model);
            Servers::Some(self.endpoints.iter().map(service).collect())
        } else {
            Servers::Unknown
        }
    }

    /// Whether the pool has other models, but no endpoint that could serve the request's now.
    pub fn is_model_down(&self, features: &RequestFeatures, now: Instant) -> bool {
        self.are_all_down(&self.servers_of(features, now))
    }

    pub(super) fn are_all_down(&self, servers: &Servers) -> bool {
        let Servers::Some(services) = servers else { return false };
        let mut serving = self.endpoints.iter().zip(services).filter(|(_, s)| s.is_some());
        serving.all(|(state, _)| self.settings.ejects && !state.health.is_available())
    }
}
