//! One run: the shipped scheduler in front of engine models, on a virtual clock.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use futures_util::FutureExt as _;

use super::{
    contender::Contender,
    fleet::FleetFlags,
    picker::Picker,
    pod::{Pod, Rank},
    slo::Slo,
};
use crate::cmd::lab::{
    engine::{Engine, Job, Token},
    sessions::Served,
    workload::{Request, block_hashes, tokens_of},
};
use crate::config::Config;
use crate::core::{
    index::BlockCache,
    payload::Usage,
    pool::{FIRST_NUMBERED_PORT, Members, Pool},
    scheduler::{Assignment, Outcome, RequestFeatures, Scheduler, Stage, Timing},
};
use crate::sources::scrape::Pace;

const STALENESS: Duration = Duration::from_secs(2);
/// An 8B model's 128 KiB a token, over a link of 200 Gbit/s.
const TRANSFER_PER_TOKEN: Duration = Duration::from_micros(5);

/// How a request ended: what its client saw, or why it was refused.
pub type End = Result<Served, &'static str>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    pod: usize,
    rank: usize,
}

struct Waiting {
    job: Job<usize>,
    arrived_at: Duration,
}

struct OpenRequest {
    assignment: Assignment,
    arrived_at: Duration,
    first_token_at: Duration,
    prompt_tokens: u32,
    /// The decode job, held back until the prefill and the KV transfer have finished.
    decode: Option<(Place, Job<usize>)>,
    prefill_hits: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    StepEnd(Place),
    TransferEnd(usize),
    ScrapeTick,
}

pub struct Run {
    fleet: FleetFlags,
    config: Config,
    pace: Pace,
    picker: Picker<Waiting>,
    members: Members,
    pods: Vec<Pod>,
    pooled_cache: Option<BlockCache>,
    epoch: Instant,
    now: Duration,
    events: BinaryHeap<Reverse<(Duration, Event)>>,
    open: HashMap<usize, OpenRequest>,
    ended: VecDeque<(usize, End)>,
    /// If set, it collects each request's number and latency forecast.
    pub timings: Option<Vec<(usize, Timing)>>,
}

impl Run {
    pub fn new(fleet: FleetFlags, contender: &Contender, seed: u64) -> Self {
        let config = contender.config();
        let epoch = Instant::now();
        let pool = Pool::default();
        pool.replace(fleet.endpoints());
        let members = Arc::clone(&pool.members());
        let mut scheduler = Scheduler::new(fleet.scheduling(), seed, epoch);
        if !contender.may_hold() {
            scheduler.settings.max_hold = Duration::ZERO;
        }
        scheduler.set_members(&members);
        scheduler.set_indexes(&config.policy.indexes);
        let blocks = fleet.specs().map(|spec| (spec.kv_tokens / spec.block_tokens) as usize);
        let all_blocks = blocks.sum::<usize>() * fleet.ranks();
        let interval = config.scraping.as_ref().and_then(|overrides| overrides.interval);
        Self {
            fleet,
            pace: Pace::new(interval.or(fleet.refresh_metrics_interval)),
            picker: Picker::new(scheduler, &config.policy),
            config,
            members,
            pods: fleet.specs().map(|spec| Pod::new(spec, fleet.ranks())).collect(),
            pooled_cache: contender.is_pooled().then(|| BlockCache::new(all_blocks)),
            epoch,
            now: Duration::ZERO,
            events: BinaryHeap::new(),
            open: HashMap::default(),
            ended: VecDeque::new(),
            timings: None,
        }
    }

    /// Has every request state these objectives in its headers.
    pub fn state_objectives(&mut self, slo: Option<Slo>) {
        self.picker.stated_slo = slo;
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    /// Runs until a request ends, and returns its number. `None` if none does by `until`.
    pub fn next_end(&mut self, until: Duration) -> Option<(usize, End)> {
        while self.ended.is_empty()
            && let Some(&Reverse((at, event))) = self.events.peek()
            && at <= until
        {
            self.events.pop();
            self.now = at;
            match event {
                Event::StepEnd(place) => self.end_step(place),
                Event::TransferEnd(number) => self.end_transfer(number),
                Event::ScrapeTick => {
                    self.scrape_due_pods();
                    self.settle_queue();
                }
            }
        }
        self.ended.pop_front()
    }

    /// No open request may have the same number, and [`Self::next_end`] must have reached `at`.
    pub fn send(&mut self, at: Duration, number: usize, request: &Request, session: Option<u64>) {
        self.now = at;
        // Scrape ticks stop while the fleet is idle, so restart them.
        if self.events.is_empty() {
            self.scrape_due_pods();
            self.events.push(Reverse((self.now + self.pace.shortest(), Event::ScrapeTick)));
        }
        if let Err(cause) = self.dispatch(number, request, session) {
            self.ended.push_back((number, Err(cause)));
        }
    }

    fn dispatch(
        &mut self,
        number: usize,
        request: &Request,
        session: Option<u64>,
    ) -> Result<(), &'static str> {
        let (prompt_tokens, spec) = (tokens_of(&request.prompt), self.pods[0].spec);
        if prompt_tokens.saturating_add(request.reply.tokens) > Engine::<usize>::max_length(spec) {
            return Err("longer than --kv-tokens");
        }
        let parts = request.prompt.iter().chain([&request.reply]);
        let mut blocks = block_hashes(parts, spec.block_tokens);
        let prompt_blocks = (prompt_tokens / spec.block_tokens) as usize;
        let shared_blocks = self.pooled_cache.as_mut().map(|cache| {
            let (held, pinned) = (cache.matched(&blocks[..prompt_blocks], 0), cache.pin(&blocks));
            cache.release(pinned, 0);
            held as u32
        });
        let shared_tokens = shared_blocks.map(|blocks| blocks * spec.block_tokens);
        let reply_blocks = blocks.split_off(prompt_blocks);
        let job = Job {
            reply_blocks,
            loadable_blocks: shared_blocks.unwrap_or(0),
            ..Job::new(number, prompt_tokens, blocks, request.reply.tokens)
        };
        let features = self.features_of(request, shared_tokens);
        let waiting = Waiting { job, arrived_at: self.now };
        self.picker.admit(features, session, waiting, self.epoch + self.now);
        self.settle_queue();
        Ok(())
    }

    fn settle_queue(&mut self) {
        for (waiting, verdict) in self.picker.settle(self.epoch + self.now) {
            match verdict {
                Ok(assignment) => self.start(waiting, assignment),
                Err(cause) => self.ended.push_back((waiting.job.tag, Err(cause))),
            }
        }
    }

    fn start(&mut self, Waiting { job, arrived_at }: Waiting, assignment: Assignment) {
        let (number, prompt_tokens) = (job.tag, job.prompt_tokens);
        let destination = self.place_of(&assignment);
        let prefiller = assignment.helpers.iter().find(|helper| helper.stage == Stage::Prefill);
        let (place, first, decode) = match prefiller {
            None => (destination, job, None),
            Some(prefiller) => {
                let prefill = Job::new(number, prompt_tokens, job.blocks.clone(), 1);
                let prefill = Job { loadable_blocks: job.loadable_blocks, ..prefill };
                let decode = Job { loadable_blocks: u32::MAX, ..job };
                (self.place_of(prefiller), prefill, Some((destination, decode)))
            }
        };
        let open = OpenRequest {
            assignment,
            arrived_at,
            first_token_at: self.now,
            prompt_tokens,
            decode,
            prefill_hits: None,
        };
        self.open.insert(number, open);
        self.submit(place, first);
    }

    fn place_of(&mut self, assignment: &Assignment) -> Place {
        let pod = usize::from(assignment.endpoint.target.address.port() - FIRST_NUMBERED_PORT);
        Place { pod, rank: self.pods[pod].rank_for(assignment.rank.map(usize::from)) }
    }

    fn rank(&mut self, place: Place) -> &mut Rank {
        &mut self.pods[place.pod].ranks[place.rank]
    }

    fn submit(&mut self, place: Place, job: Job<usize>) {
        self.rank(place).engine.submit(job);
        if !self.rank(place).is_stepping {
            self.begin_step(place);
        }
    }

    /// The decode pod fetches the blocks that it lacks.
    fn begin_transfer(&mut self, number: usize, cached_tokens: u32) {
        let Some(open) = self.open.get_mut(&number) else { return };
        let Some((Place { pod, rank }, job)) = &open.decode else { return };
        open.prefill_hits = Some(cached_tokens);
        let held = self.pods[*pod].ranks[*rank].engine.held_tokens(&job.blocks);
        let time = TRANSFER_PER_TOKEN * (open.prompt_tokens - held);
        self.events.push(Reverse((self.now + time, Event::TransferEnd(number))));
    }

    fn end_transfer(&mut self, number: usize) {
        if let Some((place, job)) = self.open.get_mut(&number).and_then(|open| open.decode.take()) {
            self.submit(place, job);
        }
    }

    /// With a pooled cache, every pod would match alike, so the picker sees only the rest.
    fn features_of(&self, request: &Request, shared_tokens: Option<u32>) -> RequestFeatures {
        let estimate = |&part| self.fleet.as_estimated(part);
        let parts: Vec<_> = request.prompt.iter().map(estimate).collect();
        let hash = |block_tokens, reach| {
            let mut hashes = block_hashes(&parts, block_tokens);
            hashes.truncate(if shared_tokens.is_some() { 0 } else { reach });
            hashes
        };
        RequestFeatures {
            prompt_tokens: tokens_of(&parts).saturating_sub(shared_tokens.unwrap_or(0)),
            max_tokens: Some(request.reply.tokens),
            streams: !self.fleet.no_stream,
            ..RequestFeatures::hashed(Arc::clone(&self.config.policy), &self.members, hash)
        }
    }

    fn begin_step(&mut self, place: Place) {
        let Rank { engine, pending_tokens, is_stepping, .. } = self.rank(place);
        *is_stepping = !engine.is_idle();
        if *is_stepping {
            let time = engine.step(|&number, token| {
                if token.index == 0 || token.is_last {
                    pending_tokens.push((number, token));
                }
            });
            self.events.push(Reverse((self.now + time, Event::StepEnd(place))));
        }
    }

    fn end_step(&mut self, place: Place) {
        let rank = self.rank(place);
        rank.published = rank.engine.stats();
        let may_make_room = !rank.pending_tokens.is_empty();
        for (number, token) in mem::take(&mut rank.pending_tokens) {
            if self.open.get(&number).is_some_and(|open| open.decode.is_some()) {
                self.begin_transfer(number, token.cached_tokens);
                continue;
            }
            if let Some(open) = self.open.get_mut(&number).filter(|_| token.index == 0) {
                open.first_token_at = self.now;
                if !self.fleet.no_stream {
                    self.picker.scheduler.first_token(&mut open.assignment, self.epoch + self.now);
                }
            }
            if token.is_last {
                self.finish(number, token);
            }
        }
        if may_make_room {
            self.settle_queue();
        }
        self.begin_step(place);
    }

    fn finish(&mut self, number: usize, last: Token) {
        let Some(mut open) = self.open.remove(&number) else { return };
        let output_tokens = last.index + 1;
        let usage = Usage {
            input: Some(open.prompt_tokens),
            output: Some(output_tokens),
            cached: Some(open.prefill_hits.unwrap_or(last.cached_tokens)),
        };
        let seen = self.fleet.as_reported(usage);
        let outcome =
            Outcome::Ran { input_tokens: seen.input, output_tokens, cached_tokens: seen.cached };
        open.assignment.note_whole_reply(output_tokens, self.epoch + self.now);
        if let Some((timings, timing)) = self.timings.as_mut().zip(open.assignment.timing()) {
            timings.push((number, *timing));
        }
        self.picker.finish(open.assignment, outcome, self.epoch + self.now);
        let first_token = Some(open.first_token_at - open.arrived_at);
        let served = Served { first_token, whole: self.now - open.arrived_at, usage };
        self.ended.push_back((number, Ok(served)));
    }

    fn scrape_due_pods(&mut self) {
        let (now, pace) = (self.now, self.pace);
        let scraped = self.pods.iter_mut().zip(self.members.iter());
        for (pod, endpoint) in scraped.filter(|_| self.config.scraping.is_some()) {
            let is_overdue = pod.scraped_at.is_none_or(|at| now - at >= pace.longest());
            if pace.demand(endpoint).now_or_never().is_some() || is_overdue {
                pod.scraped_at = Some(now);
                let reading = pod.reading(!self.fleet.no_hit_counters);
                let due_at = self.epoch + now + pace.longest();
                endpoint.publish(reading, endpoint.in_flight.load(Relaxed), due_at, STALENESS);
            }
        }
        if !self.events.is_empty() || self.picker.has_waiters() {
            self.events.push(Reverse((now + pace.shortest(), Event::ScrapeTick)));
        }
    }
}
