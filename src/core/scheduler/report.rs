//! What the scheduler knows of each endpoint, for the metrics and the status page.

use std::{sync::Arc, time::Instant};

use super::{Account, EndpointState, Scheduler, speed::PoolSpeed};
use crate::core::{health::Problem, index::Capacity, payload::BYTES_PER_TOKEN, pool::Endpoint};

#[derive(Debug)]
pub struct Overview {
    pub endpoint: Arc<Endpoint>,
    /// `None` if it is healthy.
    pub problem: Option<Problem>,
    pub is_out_of_use: bool,
    pub accounts: Vec<Account>,
    /// The exact index's connected publishers, 1 if events were lost, and its blocks.
    pub exact_index: [usize; 3],
    /// The recent cache hit rate, as the index predicted it and as the engine reported it.
    pub hit_rates: (Option<f64>, Option<f64>),
    pub tokens_per_second: Option<f64>,
    pub slowness: f64,
    /// `None` unless usher's own policy has sent it a prompt.
    pub size: Option<LearnedSize>,
    /// The id of each data-parallel rank that is told apart, and our requests on it.
    pub ranks: Vec<(u16, u32)>,
}

impl Overview {
    /// Whether a new request that is sent there can expect its reply.
    pub fn can_serve(&self) -> bool {
        self.problem.as_ref().is_none_or(|problem| problem.state == "returning")
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LearnedSize {
    /// That of each rank.
    pub capacity: Capacity,
    pub bytes_per_token: f64,
}

impl Scheduler {
    pub fn overview(&mut self, now: Instant) -> Vec<Overview> {
        self.refresh(now);
        let failing = Problem::in_use("failing", "the whole pool is failing, so it stays in use");
        let judge = |group| (self.is_failing(group).then(|| failing.clone()), self.speed_of(group));
        let groups = Vec::from_iter((0..self.groups.len()).map(judge));
        let describe =
            |EndpointState { endpoint, health, load, index, speed, snapshot, .. }: &_| Overview {
                endpoint: Arc::clone(endpoint),
                problem: health.problem(now).or_else(|| groups[health.group].0.clone()),
                is_out_of_use: self.settings.ejects && !health.may_serve(),
                accounts: load.accounts.clone(),
                exact_index: index.exact().map_or([0; 3], |exact| {
                    [exact.feeds as usize, (exact.partial_feeds > 0).into(), exact.len()]
                }),
                hit_rates: index.confidence.hit_rates(),
                tokens_per_second: PoolSpeed::of([speed].into_iter()).tokens_per_second,
                slowness: groups[health.group].1.slowness(speed),
                size: index.size.is_in_use().then(|| LearnedSize {
                    capacity: index.size.capacity(&snapshot.reading),
                    bytes_per_token: BYTES_PER_TOKEN as f64 / index.size.token_ratio(),
                }),
                ranks: (snapshot.reading.ranks.iter().enumerate())
                    .filter(|_| self.settings.names_ranks)
                    .map(|(at, rank)| (rank.id, load.of_rank(Some(at)).0))
                    .collect(),
            };
        let draining = self.draining.iter().map(|state| {
            let problem =
                Problem::in_use("draining", "it has left the pool, and has open requests");
            Overview { problem: Some(problem), is_out_of_use: false, ..describe(state) }
        });
        self.endpoints.iter().map(describe).chain(draining).collect()
    }

    /// What has been learned of each target model.
    pub fn bytes_per_token(&self) -> Vec<(String, f64)> {
        self.token_ratios.bytes_per_token()
    }

    /// Each approximate index's name and number of blocks.
    pub fn index_sizes(&self) -> Vec<(Arc<str>, usize)> {
        let size = |id| self.endpoints.iter().map(|state| state.index.approximate_blocks(id)).sum();
        self.indexes.iter().map(|(id, spec)| (Arc::clone(&spec.name), size(*id))).collect()
    }
}
