//! What the scheduler knows of one endpoint.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use super::{forecasts::EndpointLatency, load::Load, speed::Speed};
use crate::core::{
    health::{EndpointHealth, Moment},
    index::EndpointIndex,
    pool::{Endpoint, ModelList, Snapshot},
    sessions::Histories,
};

#[derive(Debug)]
pub struct EndpointState {
    pub endpoint: Arc<Endpoint>,
    pub load: Load,
    pub speed: Speed,
    pub latency: EndpointLatency,
    pub index: EndpointIndex,
    /// Those in each rank's cache.
    pub histories: Vec<Histories>,
    pub health: EndpointHealth,
    /// When it last got a request of a priority that is being slowed.
    pub paced_at: Option<Instant>,
    /// This field and the next three are copied from the endpoint by [`Self::sync_with_scrapes`].
    pub snapshot: Arc<Snapshot>,
    pub models: Option<Arc<ModelList>>,
    pub restarts: u32,
    publications: u32,
    /// Set when `models` changes, until the scheduler has seen that.
    pub has_new_models: bool,
}

impl EndpointState {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self {
            load: Load::default(),
            speed: Speed::default(),
            latency: EndpointLatency::default(),
            index: EndpointIndex::default(),
            histories: Vec::new(),
            health: EndpointHealth::new(Arc::clone(&endpoint)),
            paced_at: None,
            snapshot: Arc::default(),
            restarts: endpoint.restarts.load(Relaxed),
            models: None,
            publications: 0,
            has_new_models: false,
            endpoint,
        }
    }

    pub fn sync_with_scrapes(&mut self, ejects: bool, at: Moment) {
        let publications = self.endpoint.publications();
        if mem::replace(&mut self.publications, publications) != publications {
            self.snapshot = Arc::clone(&self.endpoint.snapshot());
            let before = mem::replace(&mut self.models, self.endpoint.models());
            self.has_new_models |=
                before.as_ref().map(Arc::as_ptr) != self.models.as_ref().map(Arc::as_ptr);
            self.index.confidence.read_counters(&self.snapshot.reading);
            self.index.size.read_counters(&self.snapshot.reading);
        }
        let restarts = self.endpoint.restarts.load(Relaxed);
        let has_restarted = mem::replace(&mut self.restarts, restarts) != restarts;
        if has_restarted {
            self.index.note_restart();
            self.histories.clear();
            self.speed = Speed::default();
            self.latency.slowness = Default::default();
        }
        self.index.expire_speculation(at.now);
        let halted = self.snapshot.fresh(at.now).and_then(|reading| reading.halted);
        self.health.sync_with_scrapes(has_restarted, halted, ejects, at);
    }

    /// Keeps only the share `kept` of what has been learned of its speed and hits.
    pub fn fade(&mut self, kept: f64) {
        self.speed.fade(kept);
        self.latency.slowness.fade(kept);
        self.index.size.update(&self.snapshot.reading, kept);
        self.index.confidence.update(&self.snapshot.reading, kept);
    }
}
