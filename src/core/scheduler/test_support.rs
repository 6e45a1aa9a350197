//! A scheduler on a config, with endpoints that tests can set up.

use std::{
    borrow::Cow,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::*;
use crate::core::{
    health::{Fault, Identity},
    index::{Chain, KeyChange, TokenKeys},
    payload::MediaItem,
    pool::{Issuer, Pool},
};
pub use crate::core::{pool::Reading, scheduler::Unassigned};
use crate::testing::{policy, pool_of};

pub const RAN: Outcome = Outcome::ran(0);

impl HeaderLookup for Vec<(&str, &str)> {
    fn header(&self, name: &str) -> Option<Cow<'_, str>> {
        self.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, v)| Cow::from(*v))
    }
}

/// `shared` blocks of the prefix `group`, then one block that only `request` has.
#[derive(Clone, Copy)]
pub struct Prompt {
    pub group: u64,
    pub shared: u64,
    pub request: u64,
}

pub fn prompt(group: u64, shared: u64, request: u64) -> Prompt {
    Prompt { group, shared, request }
}

pub fn waiting(count: u64) -> Reading {
    Reading { waiting: Some(count), ..Reading::default() }
}

pub fn index_of(assignment: &Assignment) -> usize {
    usize::from(assignment.endpoint.target.address.port() - 8000)
}

/// Ends a request with its whole reply, or with a fault.
pub fn end(
    scheduler: &mut Scheduler,
    mut assignment: Assignment,
    fault: Option<Fault>,
    now: Instant,
) {
    match fault {
        Some(fault) => _ = scheduler.record_fault(&mut assignment, fault, now),
        None => scheduler.record_delivery(&mut assignment, now),
    }
    scheduler.finish(assignment, fault.map_or(RAN, |_| Outcome::Refused), now);
}

pub fn states(fixture: &mut Fixture) -> Vec<&'static str> {
    fixture.scheduler.set_members(&fixture.pool.members());
    let all = fixture.scheduler.overview(fixture.now).into_iter();
    all.map(|overview| overview.problem.map_or("healthy", |problem| problem.state)).collect()
}

pub struct Fixture {
    pub pool: Arc<Pool>,
    pub policy: Arc<Policy>,
    pub scheduler: Scheduler,
    pub now: Instant,
    /// The headers and priority of the requests sent from now on.
    pub headers: Vec<(&'static str, &'static str)>,
    pub priority: i32,
    pub model: &'static str,
    pub streams: bool,
    /// If set, the requests are turns of this conversation.
    pub conversation: Option<u64>,
    pub media_items: Vec<MediaItem>,
    /// Whether the requests have keys for the exact index.
    pub is_tokenized: bool,
    pub issuer: Option<Issuer>,
}

impl Fixture {
    /// `plugins` is the YAML list of a config's plugins. The endpoints start idle.
    pub fn new(plugins: &str, endpoints: usize) -> Self {
        let (now, policy) = (Instant::now(), policy(&format!("plugins: {plugins}")));
        let (pool, scheduler) = (pool_of(endpoints), Scheduler::new(Settings::default(), 1, now));
        let (headers, priority, streams, conversation) = Default::default();
        let (media_items, is_tokenized) = Default::default();
        let fixture = Self {
            pool,
            policy,
            scheduler,
            now,
            headers,
            priority,
            model: "m",
            streams,
            conversation,
            media_items,
            is_tokenized,
            issuer: None,
        };
        (0..endpoints).for_each(|index| fixture.report(index, waiting(0)));
        fixture
    }

    /// One plugin, with one endpoint for each of the `readings`.
    pub fn reading<const N: usize>(plugin: &str, readings: [Reading; N]) -> Self {
        let fixture = Self::new(&format!("[{plugin}]"), N);
        for (index, reading) in readings.into_iter().enumerate() {
            fixture.report(index, reading);
        }
        fixture
    }

    /// One plugin, with one endpoint for each of the `values` of a label. An empty one is absent.
    pub fn labelled(plugin: &str, key: &str, values: &[&str]) -> Self {
        let fixture = Self::new(&format!("[{plugin}]"), values.len());
        let members = fixture.pool.members();
        for (member, value) in members.iter().zip(values).filter(|(_, v)| !v.is_empty()) {
            member.labels.store(Arc::new([(key.to_owned(), value.to_string())].into()));
        }
        fixture
    }

    pub fn report(&self, index: usize, reading: Reading) {
        self.pool.members()[index].publish(reading, 0, self.now, Duration::from_secs(2));
    }

    /// Has an engine announce that one tier holds the first `blocks` of the prefix `group`.
    pub fn announce(&mut self, index: usize, tier: usize, group: u64, blocks: u64) {
        self.is_tokenized = true;
        self.scheduler.set_members(&self.pool.members());
        let exact = self.scheduler.exact_index_of(&self.pool.members()[index]).unwrap();
        exact.feeds = 1;
        for block in 0..blocks {
            exact.apply(KeyChange { key: group << 32 | block, tier, is_stored: true });
        }
    }

    pub fn try_send(&mut self, prompt: Prompt) -> Result<Assignment, Unassigned> {
        self.offer(prompt, HoldTerms::default())
    }

    pub fn offer(&mut self, prompt: Prompt, hold: HoldTerms) -> Result<Assignment, Unassigned> {
        let (features, flow) = self.prepare(prompt);
        let request = PickRequest { features, flow, headers: &self.headers, subset: None, hold };
        self.scheduler.dispatch(request, self.now, &mut |_, _| {})
    }

    pub fn preview(&mut self, prompt: Prompt) -> Preview {
        let (features, flow) = self.prepare(prompt);
        let hold = HoldTerms { behind: Some(&Default::default()), ..HoldTerms::default() };
        let request = PickRequest { features, flow, headers: &self.headers, subset: None, hold };
        self.scheduler.preview(request, self.now)
    }

    pub fn send(&mut self, prompt: Prompt) -> Assignment {
        self.try_send(prompt).unwrap()
    }

    /// Sends a prompt with this many more blocks of its own.
    pub fn send_with_tail(&mut self, prompt: Prompt, blocks: u64) -> Assignment {
        let (mut features, flow) = self.prepare(prompt);
        for chain in &mut Arc::get_mut(&mut features).unwrap().chains {
            chain.hashes.extend((1..=blocks).map(|block| block << 56 | prompt.request));
        }
        let (headers, hold) = (&self.headers, HoldTerms::default());
        let request = PickRequest { features, flow, headers, subset: None, hold };
        self.scheduler.dispatch(request, self.now, &mut |_, _| {}).unwrap()
    }

    pub fn send_to(&mut self, index: usize, prompt: Prompt) -> Assignment {
        let (features, flow) = self.prepare(prompt);
        let endpoint = &self.pool.members()[index];
        self.scheduler
            .assign_to(endpoint, None, Stage::Whole, &features, Some(flow), self.now)
            .unwrap()
    }

    pub fn finish(&mut self, assignment: Assignment, outcome: Outcome) {
        self.scheduler.finish(assignment, outcome, self.now);
    }

    /// Runs one request to its end, and tells where it went.
    pub fn serve(&mut self, prompt: Prompt) -> usize {
        let assignment = self.send(prompt);
        let index = index_of(&assignment);
        self.finish(assignment, RAN);
        index
    }

    pub fn warm(&mut self, index: usize, prompt: Prompt) {
        let assignment = self.send_to(index, prompt);
        self.finish(assignment, RAN);
    }

    /// Leaves this many requests of 64 tokens open on each endpoint.
    pub fn occupy(&mut self, counts: &[u64]) {
        for (index, &count) in counts.iter().enumerate() {
            (0..count).for_each(|request| drop(self.send_to(index, prompt(999, 0, request))));
        }
    }

    /// The endpoints that pass the filters.
    pub fn kept(&mut self, prompt: Prompt) -> Vec<usize> {
        self.rank(prompt).into_iter().map(|(position, _)| position).collect()
    }

    /// The weighted scores of the endpoints that pass the filters, to three decimal places.
    pub fn scores(&mut self, prompt: Prompt) -> Vec<f64> {
        self.rank(prompt).into_iter().map(|(_, score)| (score * 1000.0).round() / 1000.0).collect()
    }

    pub fn in_flight(&self) -> Vec<u32> {
        self.pool.members().iter().map(|endpoint| endpoint.in_flight.load(Relaxed)).collect()
    }

    pub fn indexed_blocks(&self) -> Vec<usize> {
        self.scheduler.index_sizes().into_iter().map(|(_, blocks)| blocks).collect()
    }

    fn rank(&mut self, prompt: Prompt) -> Vec<(usize, f64)> {
        let (features, _) = self.prepare(prompt);
        let profile = &self.policy.profiles[0];
        let (headers, now) = (&self.headers, self.now);
        let ctx = PluginContext::new(&features, headers, profile, now);
        let (mut random, mut matched) = (Rng::with_seed(1), Vec::new());
        let servers = self.scheduler.servers_of(&features, now);
        let mut candidates =
            self.scheduler.candidates(ctx, None, &servers, &mut matched, &mut random);
        self.scheduler.forecaster(&features).predict(ctx, &mut candidates, &mut |_, _| {});
        let _ = profile.rank(ctx, &mut candidates, &mut random, &mut |_, _| {});
        candidates.iter().map(|candidate| (candidate.position, candidate.score)).collect()
    }

    fn prepare(&mut self, prompt: Prompt) -> (Arc<RequestFeatures>, Flow) {
        let Prompt { group, shared, request } = prompt;
        self.scheduler.set_members(&self.pool.members());
        if !self.scheduler.indexes.iter().map(|(_, spec)| spec).eq(&self.policy.indexes) {
            self.scheduler.set_indexes(&self.policy.indexes);
        }
        self.scheduler.sync_with_scrapes(self.now);
        let blocks = (0..shared).map(|block| group << 32 | block).chain([!(group << 32 | request)]);
        let chain = |spec: &IndexSpec| {
            let keys = TokenKeys { block_tokens: 64, keys: blocks.clone().collect() };
            let exact = (self.is_tokenized && spec.exact.is_some()).then_some(keys);
            Chain { exact, ..Chain::new(64, blocks.clone().collect()) }
        };
        let body = group << 32 | request;
        let features = RequestFeatures {
            target_model: self.model.into(),
            identity: Some(Identity { body, conversation: self.conversation.unwrap_or(body) }),
            streams: self.streams,
            issuer: self.issuer,
            media_items: self.media_items.clone(),
            turn: SessionTurn::of(&self.policy, &self.headers, (shared as usize + 1) * 256),
            prompt_tokens: (shared as u32 + 1) * 64,
            chains: self.policy.indexes.iter().map(chain).collect(),
            ..RequestFeatures::empty(Arc::clone(&self.policy), true)
        };
        (Arc::new(features), Flow { fairness_id: "flow".into(), priority: self.priority })
    }
}
