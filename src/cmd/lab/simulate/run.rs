//! One run: the shipped scheduler in front of engine models, on a virtual clock.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use futures_util::FutureExt as _;

use super::{
    contender::Contender,
    fleet::{BLOCK_TOKENS, FleetFlags},
};
use crate::cmd::lab::{
    engine::{Engine, Job, Spec, Stats, Token},
    workload::{Request, Workload, block_hashes, tokens_of},
};
use crate::config::Config;
use crate::core::{
    flow_control::Flow,
    index::BlockCache,
    pool::{Endpoint, FIRST_NUMBERED_PORT, Members, Pool, Reading},
    scheduler::{Assignment, NoHeaders, Outcome, PickRequest, RequestFeatures, Scheduler, Stage},
};
use crate::sources::scrape::Pace;

/// This share of the requests must meet the objective.
const ATTAINMENT: f64 = 0.9;
/// A shorter reply is given as much time as one of this length.
const LEAST_JUDGED_TOKENS: u32 = 20;
const STALENESS: Duration = Duration::from_secs(2);
/// An 8B model's 128 KiB a token, over a link of 200 Gbit/s.
const TRANSFER_PER_TOKEN: Duration = Duration::from_micros(5);
/// The block size that vLLM reports on a GPU.
const REPORTED_BLOCK_TOKENS: u64 = 16;

#[derive(Clone, Copy, Debug)]
pub struct Slo {
    pub first_token: Duration,
    pub per_token: Duration,
}

pub struct Scenario {
    pub name: String,
    pub workload: Workload,
    pub requests: usize,
    /// The leading share of the requests that is left out of the results.
    pub warm_up_share: f64,
    pub fleet: FleetFlags,
    pub slo: Slo,
}

/// Totals over the requests after the warm-up.
#[derive(Debug, Default)]
pub struct Results {
    pub judged: usize,
    /// Requests that were too slow or were refused.
    pub missed: usize,
    pub refused: usize,
    pub first_tokens: Vec<Duration>,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
}

impl Scenario {
    pub fn run(&self, contender: &Contender, rate: f64, seed: u64) -> Results {
        Run::new(self, contender, seed).play(rate, seed, usize::MAX)
    }

    pub fn meets_objective(&self, contender: &Contender, rate: f64, seed: u64) -> bool {
        let judged = self.requests - self.warm_up();
        let tolerated = judged - (judged as f64 * ATTAINMENT).ceil() as usize;
        Run::new(self, contender, seed).play(rate, seed, tolerated).missed <= tolerated
    }

    fn warm_up(&self) -> usize {
        (self.requests as f64 * self.warm_up_share) as usize
    }
}

struct Pod {
    spec: Spec,
    engine: Engine<usize>,
    is_stepping: bool,
    /// The first and last tokens that appear when the current step ends.
    pending_tokens: Vec<(usize, Token)>,
    /// As in vLLM, the gauges move only when a step ends.
    published: Stats,
    scraped_at: Option<Duration>,
}

struct OpenRequest {
    assignment: Assignment,
    arrived_at: Duration,
    first_token_at: Duration,
    prompt_tokens: u32,
    /// The decode job, held back until the prefill and the KV transfer have finished.
    decode: Option<Job<usize>>,
    prefill_hits: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    StepEnd(usize),
    TransferEnd(usize),
    ScrapeTick,
}

struct Run<'a> {
    scenario: &'a Scenario,
    config: Config,
    pace: Pace,
    scheduler: Scheduler,
    members: Members,
    pods: Vec<Pod>,
    pooled_cache: Option<BlockCache>,
    epoch: Instant,
    now: Duration,
    events: BinaryHeap<Reverse<(Duration, Event)>>,
    open: HashMap<usize, OpenRequest>,
    results: Results,
}

impl<'a> Run<'a> {
    fn new(scenario: &'a Scenario, contender: &Contender, seed: u64) -> Self {
        let config = contender.config();
        let epoch = Instant::now();
        let pool = Pool::default();
        pool.replace(scenario.fleet.endpoints());
        let members = Arc::clone(&pool.members());
        let mut scheduler = Scheduler::new(Default::default(), seed, epoch);
        scheduler.set_members(&members);
        scheduler.set_indexes(&config.policy.indexes);
        let new_pod = |spec| Pod {
            spec,
            engine: Engine::new(spec),
            is_stepping: false,
            pending_tokens: Vec::new(),
            published: Stats::default(),
            scraped_at: None,
        };
        let all_blocks = scenario.fleet.specs().map(|s| (s.kv_tokens / BLOCK_TOKENS) as usize);
        let interval = config.scraping.as_ref().and_then(|overrides| overrides.interval);
        Self {
            scenario,
            pace: Pace::new(interval.or(scenario.fleet.refresh_metrics_interval)),
            config,
            scheduler,
            members,
            pods: scenario.fleet.specs().map(new_pod).collect(),
            pooled_cache: contender.is_pooled().then(|| BlockCache::new(all_blocks.sum())),
            epoch,
            now: Duration::ZERO,
            events: BinaryHeap::new(),
            open: HashMap::default(),
            results: Results::default(),
        }
    }

    /// Stops early once more than `tolerated` requests have missed the objective.
    fn play(mut self, rate: f64, seed: u64, tolerated: usize) -> Results {
        let requests = self.scenario.workload.requests(rate, seed).take(self.scenario.requests);
        for (number, request) in requests.enumerate() {
            self.advance(request.at, tolerated);
            self.now = request.at;
            self.arrive(number, &request);
        }
        self.advance(Duration::MAX, tolerated);
        self.results
    }

    fn advance(&mut self, until: Duration, tolerated: usize) {
        while self.results.missed <= tolerated
            && let Some(&Reverse((at, event))) = self.events.peek()
            && at <= until
        {
            self.events.pop();
            self.now = at;
            match event {
                Event::StepEnd(pod) => self.end_step(pod),
                Event::TransferEnd(number) => self.end_transfer(number),
                Event::ScrapeTick => self.scrape_due_pods(),
            }
        }
    }

    fn arrive(&mut self, number: usize, request: &Request) {
        // Scrape ticks stop while the fleet is idle, so restart them.
        if self.events.is_empty() {
            self.scrape_due_pods();
            self.events.push(Reverse((self.now + self.pace.shortest(), Event::ScrapeTick)));
        }
        let prompt_tokens = tokens_of(&request.prompt);
        let length = prompt_tokens.saturating_add(request.reply.tokens);
        if length > Engine::<usize>::max_length(self.pods[0].spec) {
            return self.refuse(number);
        }
        let mut blocks = block_hashes(request.prompt.iter().chain([&request.reply]), BLOCK_TOKENS);
        let prompt_blocks = (prompt_tokens / BLOCK_TOKENS) as usize;
        let shared_blocks = self.pooled_cache.as_mut().map(|cache| {
            let (held, pinned) = (cache.matched(&blocks[..prompt_blocks], 0), cache.pin(&blocks));
            cache.release(pinned, 0);
            held as u32
        });
        let pick = PickRequest {
            features: Arc::new(self.features_of(request, shared_blocks)),
            flow: Flow { fairness_id: "".into(), priority: 0 },
            headers: &NoHeaders,
            subset: None,
        };
        let Ok(assignment) = self.scheduler.dispatch(pick, self.epoch + self.now, &mut |_, _| {})
        else {
            return self.refuse(number);
        };
        let reply_blocks = blocks.split_off(prompt_blocks);
        let job = Job {
            reply_blocks,
            loadable_blocks: shared_blocks.unwrap_or(0),
            ..Job::new(number, prompt_tokens, blocks, request.reply.tokens)
        };
        let prefiller = assignment.helpers.iter().find(|helper| helper.stage == Stage::Prefill);
        let (pod, first, decode) = match prefiller {
            None => (pod_of(&assignment), job, None),
            Some(prefiller) => {
                let prefill = Job::new(number, prompt_tokens, job.blocks.clone(), 1);
                let prefill = Job { loadable_blocks: job.loadable_blocks, ..prefill };
                (pod_of(prefiller), prefill, Some(Job { loadable_blocks: u32::MAX, ..job }))
            }
        };
        let open = OpenRequest {
            assignment,
            arrived_at: self.now,
            first_token_at: self.now,
            prompt_tokens,
            decode,
            prefill_hits: None,
        };
        self.open.insert(number, open);
        self.submit(pod, first);
    }

    fn submit(&mut self, pod: usize, job: Job<usize>) {
        self.pods[pod].engine.submit(job);
        if !self.pods[pod].is_stepping {
            self.begin_step(pod);
        }
    }

    /// The decode pod fetches the blocks that it lacks.
    fn begin_transfer(&mut self, number: usize, cached_tokens: u32) {
        let Some(open) = self.open.get_mut(&number) else { return };
        open.prefill_hits = Some(cached_tokens);
        let engine = &self.pods[pod_of(&open.assignment)].engine;
        let held = open.decode.as_ref().map_or(0, |job| engine.held_tokens(&job.blocks));
        let time = TRANSFER_PER_TOKEN * (open.prompt_tokens - held);
        self.events.push(Reverse((self.now + time, Event::TransferEnd(number))));
    }

    fn end_transfer(&mut self, number: usize) {
        let Some(open) = self.open.get_mut(&number) else { return };
        if let (pod, Some(job)) = (pod_of(&open.assignment), open.decode.take()) {
            self.submit(pod, job);
        }
    }

    /// With a pooled cache, every pod would match alike, so the picker sees only the rest.
    fn features_of(&self, request: &Request, shared_blocks: Option<u32>) -> RequestFeatures {
        let estimate = |&part| self.scenario.fleet.as_estimated(part);
        let parts: Vec<_> = request.prompt.iter().map(estimate).collect();
        let hash = |block_tokens, reach| {
            let mut hashes = block_hashes(&parts, block_tokens);
            hashes.truncate(if shared_blocks.is_some() { 0 } else { reach });
            hashes
        };
        let shared_tokens = shared_blocks.unwrap_or(0) * BLOCK_TOKENS;
        RequestFeatures {
            prompt_tokens: tokens_of(&parts).saturating_sub(shared_tokens),
            max_tokens: Some(request.reply.tokens),
            ..RequestFeatures::hashed(Arc::clone(&self.config.policy), &self.members, hash)
        }
    }

    fn refuse(&mut self, number: usize) {
        if number >= self.scenario.warm_up() {
            self.results.judged += 1;
            self.results.missed += 1;
            self.results.refused += 1;
        }
    }

    fn begin_step(&mut self, index: usize) {
        let Pod { engine, pending_tokens, is_stepping, .. } = &mut self.pods[index];
        *is_stepping = !engine.is_idle();
        if *is_stepping {
            let time = engine.step(|&number, token| {
                if token.index == 0 || token.is_last {
                    pending_tokens.push((number, token));
                }
            });
            self.events.push(Reverse((self.now + time, Event::StepEnd(index))));
        }
    }

    fn end_step(&mut self, pod: usize) {
        self.pods[pod].published = self.pods[pod].engine.stats();
        for (number, token) in mem::take(&mut self.pods[pod].pending_tokens) {
            if self.open.get(&number).is_some_and(|open| open.decode.is_some()) {
                self.begin_transfer(number, token.cached_tokens);
                continue;
            }
            if let Some(open) = self.open.get_mut(&number).filter(|_| token.index == 0) {
                open.first_token_at = self.now;
                if !self.scenario.fleet.no_stream {
                    self.scheduler.first_token(&mut open.assignment, self.epoch + self.now);
                }
            }
            if token.is_last
                && let Some(open) = self.open.remove(&number)
            {
                if number >= self.scenario.warm_up() {
                    self.check_objective(&open, token);
                }
                self.scheduler.finish(open.assignment, Outcome::ran(token.index + 1));
            }
        }
        self.begin_step(pod);
    }

    fn check_objective(&mut self, open: &OpenRequest, last: Token) {
        let Slo { first_token, per_token } = self.scenario.slo;
        let results = &mut self.results;
        let wait = open.first_token_at - open.arrived_at;
        let pace = (self.now - open.first_token_at) / last.index.max(LEAST_JUDGED_TOKENS);
        results.judged += 1;
        results.missed += usize::from(wait > first_token || pace > per_token);
        results.first_tokens.push(wait);
        results.prompt_tokens += u64::from(open.prompt_tokens);
        results.cached_tokens += u64::from(open.prefill_hits.unwrap_or(last.cached_tokens));
    }

    fn scrape_due_pods(&mut self) {
        let (now, pace) = (self.now, self.pace);
        let scraped = self.pods.iter_mut().zip(self.members.iter());
        for (pod, endpoint) in scraped.filter(|_| self.config.scraping.is_some()) {
            let is_overdue = pod.scraped_at.is_none_or(|at| now - at >= pace.longest());
            if pace.demand(endpoint).now_or_never().is_some() || is_overdue {
                pod.scraped_at = Some(now);
                let due_at = self.epoch + now + pace.longest();
                pod.report(endpoint, due_at, !self.scenario.fleet.no_hit_counters);
            }
        }
        if !self.events.is_empty() {
            self.events.push(Reverse((now + pace.shortest(), Event::ScrapeTick)));
        }
    }
}

fn pod_of(assignment: &Assignment) -> usize {
    usize::from(assignment.endpoint.target.address.port() - FIRST_NUMBERED_PORT)
}

impl Pod {
    fn report(&self, endpoint: &Endpoint, due_at: Instant, has_hit_counters: bool) {
        let stats = self.published;
        let reading = Reading {
            waiting: Some(stats.waiting as u64),
            running: Some(stats.running as u64),
            kv_usage: Some(stats.kv_usage),
            capacity_tokens: Some(self.spec.kv_tokens.into()),
            block_tokens: Some(REPORTED_BLOCK_TOKENS),
            prefix_hits: has_hit_counters.then_some(stats.prefix_hits),
            prefix_queries: has_hit_counters.then_some(stats.prefix_queries),
            ..Reading::default()
        };
        endpoint.publish(reading, endpoint.in_flight.load(Relaxed), due_at, STALENESS);
    }
}
