//! Learns how much an endpoint's cache really holds.
//!
//! Each request tells how many hits a cache of any size would have given it. The size that the
//! engine states is believed for as long as the hits that it reports agree with that. Otherwise the
//! size that explains them is taken. All amounts here are tokens as estimated from bytes.

use super::{MIN_BLOCK_TOKENS, TokenRatio, token_ratio::PLAUSIBLE};
use crate::core::pool::Reading;

const BINS_PER_OCTAVE: f64 = 16.0;
/// A host tier of unknown size is taken to be this many times the device's, until a miss shows less.
const HOPED_HOST_TIER: f64 = 8.0;
/// The index remembers this many times what it believes, or it could never see that it is wrong.
const REMEMBERED: f64 = 1.5;
/// However few the hits, the cache is taken to be at least this share of what is stated.
const LEAST_SHARE: f64 = 0.25;
/// An engine reuses only whole blocks of its own, which may be this large.
const ROUNDING_TOKENS: f64 = 256.0;
/// Sizes seldom change, so their evidence lasts this many times longer than other evidence.
const DURABILITY: f64 = 5.0;

/// How much of one request's prompt was in the index, and how deep.
#[derive(Clone, Debug, Default)]
pub struct Reuse {
    pub prompt_tokens: f64,
    /// Depths, each with the tokens that lay about there.
    pub depths: Vec<(f64, f64)>,
}

/// What a cache holds, in real tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    pub device_tokens: f64,
    /// What any tier holds. It is more than the device's only with a host tier.
    pub total_tokens: f64,
}

/// A sum of requests.
#[derive(Debug, Default)]
struct Evidence {
    /// The reused tokens, by the logarithm of their depth.
    by_depth: Vec<f64>,
    prompt_tokens: f64,
    requests: f64,
}

impl Evidence {
    fn add(&mut self, reuse: &Reuse) {
        for &(depth, tokens) in &reuse.depths {
            let bin = (depth.max(1.0).log2() * BINS_PER_OCTAVE).ceil() as usize;
            self.by_depth.resize(self.by_depth.len().max(bin + 1), 0.0);
            self.by_depth[bin] += tokens;
        }
        self.prompt_tokens += reuse.prompt_tokens;
        self.requests += 1.0;
    }

    fn fade(&mut self, kept: f64) {
        let sums = self.by_depth.iter_mut().chain([&mut self.prompt_tokens, &mut self.requests]);
        sums.for_each(|sum| *sum *= kept);
    }

    fn hits_at(&self, size: f64) -> f64 {
        self.by_depth.iter().take((size.log2() * BINS_PER_OCTAVE).round() as usize + 1).sum()
    }

    /// The smallest size that gives more than this many hits, or else all that there could be.
    fn size_for(&self, hits: f64) -> f64 {
        let mut sum = 0.0;
        let bin = self.by_depth.iter().position(|tokens| {
            sum += tokens;
            sum > hits
        });
        (bin.unwrap_or(self.by_depth.len()) as f64 / BINS_PER_OCTAVE).exp2()
    }
}

#[derive(Debug, Default)]
pub struct CacheSize {
    /// The number of ranks, and the capacity to take if the engine states none.
    shape: Option<(usize, f64)>,
    ratio: TokenRatio,
    /// The ratio of the latest request's model, for an endpoint whose own replies have no usage.
    pub model_ratio: Option<f64>,
    /// Every request, for comparison with the engine's counters.
    sent: Evidence,
    counters: Option<(u64, u64)>,
    counted_hits: f64,
    counted_queries: f64,
    /// The requests whose replies said how much was cached.
    answered: Evidence,
    answered_hits: f64,
    /// An engine also keeps its replies, which the index does not, so it may hit this much more.
    output_tokens: f64,
    /// The size of each rank's cache in real tokens, if it is not as stated.
    learned: Option<f64>,
}

impl CacheSize {
    pub fn set_shape(&mut self, ranks: usize, fallback_tokens: f64) {
        if self.shape.replace((ranks, fallback_tokens)).is_some_and(|(before, _)| before != ranks) {
            *self = Self { shape: self.shape, ratio: self.ratio, ..Self::default() };
        }
    }

    /// Whether an index that learns its size has been sent a prompt.
    pub fn is_in_use(&self) -> bool {
        self.shape.is_some()
    }

    /// Real tokens for each estimated one.
    pub fn token_ratio(&self) -> f64 {
        let counted = || self.counted_queries / self.sent.prompt_tokens;
        let counted =
            || Some(counted()).filter(|r| self.sent.requests > 20.0 && PLAUSIBLE.contains(r));
        self.ratio.value().or(self.model_ratio).or_else(counted).unwrap_or(1.0)
    }

    /// The capacity of each rank.
    pub fn capacity(&self, reading: &Reading) -> Capacity {
        let (device_tokens, stated) = self.stated(reading);
        let hoped = stated.unwrap_or(device_tokens * HOPED_HOST_TIER);
        let total_tokens = self.learned.unwrap_or(hoped);
        let has_host_tier = stated != Some(device_tokens);
        let device_tokens =
            if has_host_tier { device_tokens.min(total_tokens) } else { total_tokens };
        Capacity { device_tokens, total_tokens }
    }

    /// How many real tokens the index should remember.
    pub fn remembered_tokens(&self, reading: &Reading) -> f64 {
        let (device_tokens, stated) = self.stated(reading);
        let believed = self.capacity(reading).total_tokens;
        REMEMBERED * believed.max(stated.unwrap_or(device_tokens))
    }

    pub fn note_request(&mut self, reuse: &Reuse) {
        if self.counters.is_some() && reuse.prompt_tokens > 0.0 {
            self.sent.add(reuse);
        }
    }

    pub fn note_reply(
        &mut self,
        reuse: &Reuse,
        sample: Option<TokenRatio>,
        cached: Option<u32>,
        output: u32,
    ) {
        sample.into_iter().for_each(|sample| self.ratio.add(sample));
        let ratio = sample.and_then(TokenRatio::value).unwrap_or(self.token_ratio());
        self.output_tokens += f64::from(output) / ratio;
        if let Some(cached) = cached.filter(|_| reuse.prompt_tokens > 0.0) {
            self.answered.add(reuse);
            self.answered_hits += reuse.prompt_tokens.min(f64::from(cached) / ratio);
        }
    }

    pub fn read_counters(&mut self, reading: &Reading) {
        let counters = reading.prefix_hits.zip(reading.prefix_queries);
        if let Some((now, before)) = counters.zip(std::mem::replace(&mut self.counters, counters))
            && self.is_in_use()
        {
            self.counted_hits += now.0.saturating_sub(before.0) as f64;
            self.counted_queries += now.1.saturating_sub(before.1) as f64;
        }
    }

    /// Fades the evidence, and takes the size that agrees with it.
    pub fn update(&mut self, reading: &Reading, kept: f64) {
        if !self.is_in_use() {
            return;
        }
        let kept = kept.powf(DURABILITY.recip());
        [&mut self.sent, &mut self.answered].into_iter().for_each(|evidence| evidence.fade(kept));
        let Self { counted_hits, counted_queries, answered_hits, output_tokens, .. } = self;
        for sum in [counted_hits, counted_queries, answered_hits, output_tokens] {
            *sum *= kept;
        }
        let believed = self.capacity(reading).total_tokens;
        let Some((evidence, hits, lag)) = self.best_evidence(believed) else { return };
        let ratio = self.token_ratio();
        let misses = evidence.prompt_tokens - hits;
        let noise = 0.01 * evidence.prompt_tokens + 0.1 * misses + lag;
        let (fewest, most) =
            (hits - noise - self.output_tokens, hits + noise + ROUNDING_TOKENS * evidence.requests);
        let agrees = |size: &f64| (fewest..=most).contains(&evidence.hits_at(size / ratio));

        let (device_tokens, stated) = self.stated(reading);
        if stated.is_some_and(|stated| agrees(&stated)) {
            self.learned = None;
        } else if self.learned.is_some() || !agrees(&believed) {
            let block_tokens = reading.block_tokens.unwrap_or(0).max(MIN_BLOCK_TOKENS.into());
            let rounding = block_tokens as f64 * evidence.requests;
            let (least, greatest) = (hits - self.output_tokens, hits + rounding);
            let size = match evidence.hits_at(believed / ratio) {
                expected if expected > greatest => ratio * evidence.size_for(hits + rounding / 2.0),
                expected if expected < least => believed.max(ratio * evidence.size_for(least)),
                _ => believed,
            };
            self.learned = Some(size.max(LEAST_SHARE * device_tokens));
        }
    }

    /// Some requests, the hits that they had, and how far off that may be since scrapes lag.
    fn best_evidence(&self, believed: f64) -> Option<(&Evidence, f64, f64)> {
        let Self { sent, answered, counted_hits, counted_queries, .. } = self;
        if answered.prompt_tokens > sent.prompt_tokens / 2.0 {
            return Some((answered, self.answered_hits, 0.0));
        }
        if *counted_queries <= 0.0 || sent.requests < 1.0 {
            return None;
        }
        // Old vLLMs count blocks, so the rate is used. Other clients would dilute that.
        let by_rate = counted_hits / counted_queries * sent.prompt_tokens;
        let has_other_clients = *counted_queries > 1.1 * self.token_ratio() * sent.prompt_tokens;
        let hits = match has_other_clients {
            // Their hits cannot be told from ours, so they never show a cache to be larger.
            true => {
                (counted_hits / self.token_ratio()).min(sent.hits_at(believed / self.token_ratio()))
            }
            false => by_rate,
        };
        Some((sent, hits, 3.0 * sent.prompt_tokens / sent.requests))
    }

    /// One rank's device capacity, and its total if the engine's metrics tell that.
    fn stated(&self, reading: &Reading) -> (f64, Option<f64>) {
        let (ranks, fallback) = self.shape.unwrap_or((1, 0.0));
        let each = |tokens: u64| tokens as f64 / ranks as f64;
        let device = reading.capacity_tokens.map_or(fallback, each);
        // llama.cpp, the one engine with slots, keeps idle prompts in memory without saying so.
        let has_host_tier = reading.uses_host_tier() || reading.slots.is_some();
        match reading.host_capacity_tokens {
            // The host keeps a copy of what the device has.
            Some(host) => (device, Some(device.max(each(host)))),
            None => (device, (!has_host_tier).then_some(device)),
        }
    }
}

#[cfg(test)]
mod tests;
