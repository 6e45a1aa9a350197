//! A model of a vLLM-like engine, roughly an 8B model on an H100. It has no clock: each step
//! says how long it would take.
//!
//! Prefill is chunked and first come, first served. Running requests and an LRU prefix cache share
//! the KV cache; requests queue while it is full, and the newest is preempted when it overflows.
//! A host tier keeps a copy of every prompt's blocks in an LRU of its own, as vLLM's offloading does.

mod costs;
mod flags;
mod ranks;

use std::{collections::VecDeque, time::Duration};

pub use costs::Costs;
pub use flags::EngineFlags;
pub use ranks::Dealer;

use crate::core::index::{BlockCache, Pinned};

#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub kv_tokens: u32,
    /// The size of the host tier; 0 if there is none.
    pub host_tokens: u64,
    pub block_tokens: u32,
    pub costs: Costs,
    /// 2 is twice as fast as the model.
    pub speed: f64,
    pub caches_prefixes: bool,
}

#[derive(Debug)]
pub struct Job<T> {
    pub tag: T,
    pub prompt_tokens: u32,
    /// The prompt's whole blocks.
    pub blocks: Vec<u64>,
    /// The reply's length, which is at least 1.
    pub output_tokens: u32,
    /// The whole blocks that the reply completes, where a later prompt can repeat it.
    pub reply_blocks: Vec<u64>,
    /// Leading blocks that a cache outside the engine supplies at no cost.
    pub loadable_blocks: u32,
}

impl<T> Job<T> {
    pub fn new(tag: T, prompt_tokens: u32, blocks: Vec<u64>, output_tokens: u32) -> Self {
        let reply_blocks = Vec::new();
        Self { tag, prompt_tokens, blocks, output_tokens, reply_blocks, loadable_blocks: 0 }
    }
}

/// One generated token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub index: u32,
    pub is_last: bool,
    /// The prompt tokens that either tier held.
    pub cached_tokens: u32,
    /// Those of them that were loaded from the host tier.
    pub host_tokens: u32,
}

/// Prompt tokens by their source.
#[derive(Clone, Copy, Debug, Default)]
pub struct Prefilled {
    pub computed: u64,
    pub from_gpu: u64,
    pub from_host: u64,
}

impl Prefilled {
    pub fn total(self) -> u64 {
        self.computed + self.from_gpu + self.from_host
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub waiting: usize,
    pub running: usize,
    pub kv_usage: f64,
    /// These four count tokens as a request is admitted. The host is asked for what the GPU lacks.
    pub prefix_hits: u64,
    pub prefix_queries: u64,
    pub host_hits: u64,
    pub host_queries: u64,
    /// Counted at a request's first token.
    pub prefilled: Prefilled,
    pub generated_tokens: u64,
    pub preemptions: u64,
}

#[derive(Debug)]
struct Sequence<T> {
    job: Job<T>,
    /// The prompt tokens that hit the prefix cache. `None` until the sequence first runs.
    cached_tokens: Option<u32>,
    host_tokens: u32,
    computed: u32,
    generated: u32,
    pinned: Pinned,
}

impl<T> Sequence<T> {
    fn length(&self) -> u32 {
        self.job.prompt_tokens + self.generated
    }

    /// The blocks that no other request can share: the prompt's tail and the output.
    fn own_blocks(&self, block_tokens: u32) -> usize {
        (self.length() + 1).div_ceil(block_tokens) as usize - self.job.blocks.len()
    }
}

#[derive(Debug)]
pub struct Engine<T> {
    spec: Spec,
    cache: BlockCache,
    host: Option<BlockCache>,
    waiting: VecDeque<Sequence<T>>,
    running: Vec<Sequence<T>>,
    counters: Stats,
}

impl<T> Engine<T> {
    pub fn new(spec: Spec) -> Self {
        let host_blocks = (spec.host_tokens / u64::from(spec.block_tokens)) as usize;
        Self {
            spec,
            cache: BlockCache::new(0),
            host: (host_blocks > 0).then(|| BlockCache::new(host_blocks)),
            waiting: VecDeque::new(),
            running: Vec::new(),
            counters: Stats::default(),
        }
    }

    /// The most tokens that one request, prompt and output together, may have.
    pub fn max_length(spec: Spec) -> u32 {
        (spec.kv_tokens / spec.block_tokens * spec.block_tokens).saturating_sub(1)
    }

    pub fn submit(&mut self, mut job: Job<T>) {
        if !self.spec.caches_prefixes {
            (job.blocks, job.reply_blocks) = (Vec::new(), Vec::new());
        }
        let pinned = Pinned::default();
        let sequence = Sequence {
            job,
            cached_tokens: None,
            host_tokens: 0,
            computed: 0,
            generated: 0,
            pinned,
        };
        self.waiting.push_back(sequence);
    }

    pub fn abort(&mut self, is_gone: impl Fn(&T) -> bool) {
        self.waiting.retain(|sequence| !is_gone(&sequence.job.tag));
        for mut sequence in self.running.extract_if(.., |sequence| is_gone(&sequence.job.tag)) {
            Self::free(&mut self.cache, &mut sequence, self.spec);
        }
    }

    pub fn held_tokens(&self, blocks: &[u64]) -> u32 {
        self.cache.matched(blocks, 0) as u32 * self.spec.block_tokens
    }

    /// The blocks that have left the cache since the last call. The first call starts the count.
    pub fn take_evictions(&mut self) -> Vec<u64> {
        self.cache.departures.replace(Vec::new()).unwrap_or_default()
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn stats(&self) -> Stats {
        Stats {
            waiting: self.waiting.len(),
            running: self.running.len(),
            kv_usage: (self.used_blocks() as f64 / self.total_blocks() as f64).min(1.0),
            ..self.counters
        }
    }

    /// Runs one step. The tokens given to `emit` appear when the returned time has passed.
    pub fn step(&mut self, mut emit: impl FnMut(&T, Token)) -> Duration {
        self.fit_memory();
        let costs = self.spec.costs;
        let (mut seconds, mut budget) = (costs.step, costs.tokens_per_step);
        let mut next = 0;
        while budget > 0 {
            if next == self.running.len() {
                let Some(loaded_tokens) = self.admit() else { break };
                seconds += f64::from(loaded_tokens) * costs.host_token;
            }
            let sequence = &mut self.running[next];
            next += 1;
            let tokens = (sequence.length().max(1) - sequence.computed).min(budget);
            let (before, count) = (f64::from(sequence.computed), f64::from(tokens));
            seconds += count * costs.token;
            seconds += match tokens == 1 && sequence.generated > 0 {
                true => before * costs.decoded_context_token,
                false => count * (before + count / 2.0) * costs.attention_pair,
            };
            budget -= tokens;
            sequence.computed += tokens;
            if sequence.computed >= sequence.length() {
                let Sequence { generated: index, host_tokens, ref job, .. } = *sequence;
                let cached_tokens = sequence.cached_tokens.unwrap_or(0);
                if index == 0 {
                    let prefilled = &mut self.counters.prefilled;
                    prefilled.computed += u64::from(job.prompt_tokens - cached_tokens);
                    prefilled.from_gpu += u64::from(cached_tokens - host_tokens);
                    prefilled.from_host += u64::from(host_tokens);
                    if let Some(host) = &mut self.host {
                        let pinned = host.pin(&job.blocks);
                        host.release(pinned, 0);
                    }
                }
                sequence.computed = sequence.length();
                sequence.generated += 1;
                self.counters.generated_tokens += 1;
                let is_last = sequence.generated >= sequence.job.output_tokens;
                emit(&sequence.job.tag, Token { index, is_last, cached_tokens, host_tokens });
            }
        }
        for mut sequence in self.running.extract_if(.., |s| s.generated >= s.job.output_tokens) {
            Self::free(&mut self.cache, &mut sequence, self.spec);
        }
        Duration::from_secs_f64(seconds / self.spec.speed)
    }

    /// Starts the first waiting request, if it fits. Returns the tokens to load from the host.
    fn admit(&mut self) -> Option<u32> {
        let first = self.waiting.front()?;
        let shared = first.job.blocks.len() - self.cache.matched_pinned(&first.job.blocks);
        let own = first.own_blocks(self.spec.block_tokens);
        if self.used_blocks() + shared + own > self.total_blocks() {
            return None;
        }
        let mut sequence = self.waiting.pop_front()?;
        let Job { ref blocks, loadable_blocks, prompt_tokens, .. } = sequence.job;
        // The last token is always computed, since it yields the first output.
        let reusable = sequence.length().saturating_sub(1) / self.spec.block_tokens;
        let tokens_in = |matched: u32| matched.min(reusable) * self.spec.block_tokens;
        let on_gpu = tokens_in((self.cache.matched(blocks, 0) as u32).max(loadable_blocks));
        let on_host = self.host.as_ref().map(|host| tokens_in(host.matched(blocks, 0) as u32));
        let loaded = on_host.unwrap_or(0).saturating_sub(on_gpu);
        sequence.computed = on_gpu + loaded;
        if sequence.cached_tokens.is_none() {
            (sequence.cached_tokens, sequence.host_tokens) = (Some(sequence.computed), loaded);
            self.counters.prefix_hits += u64::from(on_gpu);
            self.counters.prefix_queries += u64::from(prompt_tokens);
            self.counters.host_hits += u64::from(loaded);
            self.counters.host_queries += on_host.map_or(0, |_| u64::from(prompt_tokens - on_gpu));
        }
        sequence.pinned = self.cache.pin(&sequence.job.blocks);
        self.running.push(sequence);
        self.shrink_cache();
        Some(loaded)
    }

    fn fit_memory(&mut self) {
        while self.used_blocks() > self.total_blocks()
            && let Some(mut newest) = self.running.pop()
        {
            Self::free(&mut self.cache, &mut newest, self.spec);
            self.waiting.push_front(newest);
            self.counters.preemptions += 1;
        }
        self.shrink_cache();
    }

    fn shrink_cache(&mut self) {
        let blocks = self.total_blocks().saturating_sub(self.own_blocks());
        self.cache.resize(blocks, blocks);
    }

    fn free(cache: &mut BlockCache, sequence: &mut Sequence<T>, spec: Spec) {
        let pinned = std::mem::take(&mut sequence.pinned);
        if sequence.computed < sequence.job.prompt_tokens {
            return cache.withdraw(pinned);
        }
        let blocks = cache.capacity() + sequence.own_blocks(spec.block_tokens);
        cache.resize(blocks, blocks);
        let Job { blocks, reply_blocks, output_tokens, .. } = &sequence.job;
        if reply_blocks.is_empty() || sequence.generated < *output_tokens {
            return cache.release(pinned, (sequence.generated / spec.block_tokens) as usize);
        }
        let with_reply = cache.pin(&[&blocks[..], reply_blocks].concat());
        cache.withdraw(pinned);
        cache.release(with_reply, 0);
    }

    fn own_blocks(&self) -> usize {
        self.running.iter().map(|sequence| sequence.own_blocks(self.spec.block_tokens)).sum()
    }

    fn used_blocks(&self) -> usize {
        self.cache.pinned_blocks() + self.own_blocks()
    }

    fn total_blocks(&self) -> usize {
        (self.spec.kv_tokens / self.spec.block_tokens) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn engine(kv_tokens: u32) -> Engine<u64> {
        Engine::new(Spec {
            kv_tokens,
            host_tokens: 0,
            block_tokens: 100,
            costs: Costs::USUAL,
            speed: 1.0,
            caches_prefixes: true,
        })
    }

    fn job(tag: u64, prompt_tokens: u32, output_tokens: u32) -> Job<u64> {
        let blocks = (0..u64::from(prompt_tokens / 100)).map(|block| tag << 32 | block).collect();
        Job::new(tag, prompt_tokens, blocks, output_tokens)
    }

    /// Each token, with its request and the microsecond at which it appears.
    fn run(engine: &mut Engine<u64>) -> Vec<(u64, Token, u128)> {
        let (mut tokens, mut now) = (Vec::new(), Duration::ZERO);
        while !engine.is_idle() {
            let mut step = Vec::new();
            now += engine.step(|&tag, token| step.push((tag, token)));
            tokens.extend(step.into_iter().map(|(tag, token)| (tag, token, now.as_micros())));
        }
        tokens
    }

    #[test]
    fn steps_take_the_modelled_time() {
        let mut engine = engine(400_000);
        engine.submit(job(1, 10_000, 2));
        let times: Vec<_> = run(&mut engine).iter().map(|token| token.2).collect();
        // Two steps, 10,000 tokens and 50 million pairs; then a step, a token and its context.
        assert_eq!((times[0] + 1) / 10, (12_000 + 250_000 + 55_000) / 10);
        assert!((times[1] - times[0]).abs_diff(6_000 + 25 + 450) <= 1);
    }

    #[test]
    fn a_prefix_is_reused_until_it_is_evicted() {
        let mut engine = engine(2000);
        let mut cached = |tag, prompt_tokens| {
            engine.submit(job(tag, prompt_tokens, 1));
            run(&mut engine)[0].1.cached_tokens
        };
        assert_eq!([cached(1, 1050), cached(1, 1050), cached(1, 1000)], [0, 1000, 900]);
        assert_eq!([cached(2, 1550), cached(1, 1050)], [0, 400]);
    }

    #[test]
    fn the_host_tier_supplies_what_the_gpu_evicted_until_it_is_full_too() {
        let mut engine = Engine::new(Spec { host_tokens: 3000, ..engine(2000).spec });
        let mut first_token = |tag, prompt_tokens| {
            engine.submit(job(tag, prompt_tokens, 1));
            let (_, token, micros) = run(&mut engine)[0];
            (token.cached_tokens, token.host_tokens, micros)
        };
        let [.., (cached, loaded, micros)] =
            [(1, 1050), (2, 1550), (1, 1050)].map(|(tag, tokens)| first_token(tag, tokens));
        assert_eq!((cached, loaded), (1000, 600));
        assert!(micros.abs_diff(6000 + 600 * 2 + 50 * 25 + 56) <= 1, "{micros}");
        first_token(3, 1550);
        assert_eq!(first_token(2, 1550).0, 500);
        let Stats { prefix_hits, prefix_queries, host_hits, host_queries, prefilled, .. } =
            engine.stats();
        assert_eq!((prefix_hits, prefix_queries, host_hits, host_queries), (400, 6750, 1100, 6350));
        assert_eq!((prefilled.from_gpu, prefilled.from_host, prefilled.total()), (400, 1100, 6750));
    }

    #[test]
    fn a_tenth_of_the_tokens_takes_a_tenth_of_the_time_at_that_scale() {
        let micros = |scale: f64| {
            let costs = Costs::USUAL.scaled(scale);
            let mut engine = Engine::new(Spec { costs, ..engine(400_000).spec });
            engine.submit(job(1, (100_000.0 * scale) as u32, (400.0 * scale) as u32));
            run(&mut engine).pop().unwrap().2 as f64
        };
        assert!((micros(0.1) / micros(1.0) - 0.1).abs() < 0.001);
    }

    #[test]
    fn a_reply_is_cached_for_the_next_turn_unless_caching_is_off() {
        for (caches_prefixes, expected) in [(true, 300), (false, 0)] {
            let mut engine = Engine::new(Spec { caches_prefixes, ..engine(2000).spec });
            let reply_blocks = job(1, 300, 1).blocks[1..].into();
            engine.submit(Job { reply_blocks, ..job(1, 150, 160) });
            run(&mut engine);
            engine.submit(job(1, 450, 1));
            assert_eq!(run(&mut engine)[0].1.cached_tokens, expected);
        }
    }

    #[test]
    fn a_full_cache_queues_and_preempts_but_loses_nothing() {
        let mut engine = engine(1000);
        (0..3).for_each(|tag| engine.submit(job(tag, 350, 300)));
        engine.step(|_, _| {});
        let stats = engine.stats();
        assert_eq!((stats.running, stats.waiting, stats.kv_usage), (2, 1, 0.8));
        assert_eq!(run(&mut engine).len(), 900 - 2);
        assert!(engine.stats().preemptions > 0 && engine.stats().kv_usage == 0.0);
    }
}
