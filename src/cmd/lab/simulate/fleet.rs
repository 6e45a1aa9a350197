//! The simulated pods, and what the picker can and cannot know of them.

use std::time::Duration;

use anyhow::ensure;
use fastrand::Rng;

use crate::app::flags::values;
use crate::cmd::lab::{
    engine::Spec,
    number_in,
    workload::{Part, log_normal},
};
use crate::core::{payload::BYTES_PER_TOKEN, pool::Discovered};

/// The simulated block size, which is larger than a real engine's for speed.
pub const BLOCK_TOKENS: u32 = 256;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct FleetFlags {
    /// How many model servers there are
    #[arg(long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1000))]
    pods: u16,
    /// How many of them only prefill, and hand each request to one of the others to decode
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub prefill_pods: u16,
    /// The size of each one's KV cache
    #[arg(long, value_name = "N", default_value_t = 400_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1024..=1 << 28))]
    kv_tokens: u32,
    /// 1 is roughly an 8B model on an H100; 0.5 takes twice as long
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = number_in(0.001..=1e3))]
    speed: f64,
    /// How many of the pods run at half that speed
    #[arg(long, value_name = "N", default_value_t = 0)]
    slow_pods: u16,
    /// How many of the pods have prefix caching off, which shows only in their hit counters
    #[arg(long, value_name = "N", default_value_t = 0)]
    uncached_pods: u16,
    /// Hide the pods' hit counters, so that nothing corrects the index
    #[arg(long)]
    pub no_hit_counters: bool,
    /// The true mean length of a token; the picker assumes 4
    #[arg(long, value_name = "N", default_value_t = 4.0, value_parser = number_in(1.0..=16.0))]
    bytes_per_token: f64,
    /// How much that varies between texts: the sigma of a log-normal
    #[arg(long, value_name = "SIGMA", default_value_t = 0.0, value_parser = number_in(0.0..=1.0))]
    token_error: f64,
    /// Replies are not streamed, so the picker sees no first token
    #[arg(long)]
    pub no_stream: bool,
    /// Scrape this often [default: as usher would for each policy]
    #[arg(long, value_name = "DURATION", value_parser = scrape_interval)]
    pub refresh_metrics_interval: Option<Duration>,
}

fn scrape_interval(text: &str) -> Result<Duration, String> {
    let interval = Some(values::duration(text)?).filter(|&given| given >= Duration::from_millis(1));
    interval.ok_or_else(|| "it must be at least 1ms".into())
}

impl FleetFlags {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(self.slow_pods <= self.pods, "--slow-pods is more than --pods");
        ensure!(self.uncached_pods <= self.pods, "--uncached-pods is more than --pods");
        ensure!(self.prefill_pods < self.pods, "--prefill-pods leaves no pod to decode");
        Ok(())
    }

    pub fn pods(&self) -> usize {
        self.pods.into()
    }

    pub fn half_slow(self) -> Self {
        Self { slow_pods: self.pods / 2, ..self }
    }

    /// Prefill pods are spread evenly, so that both roles get their share of slow ones.
    pub fn endpoints(&self) -> impl Iterator<Item = Discovered> {
        let (pods, prefillers) = (self.pods(), usize::from(self.prefill_pods));
        (0..pods).map(move |pod| match pod * prefillers % pods < prefillers {
            _ if prefillers == 0 => Discovered::numbered(pod),
            true => Discovered::numbered(pod).in_role("prefill"),
            false => Discovered::numbered(pod).in_role("decode"),
        })
    }

    /// Slow pods come last and uncached ones first, so that they overlap as little as they can.
    pub fn specs(&self) -> impl Iterator<Item = Spec> {
        (0..self.pods).map(|pod| Spec {
            kv_tokens: self.kv_tokens,
            block_tokens: BLOCK_TOKENS,
            speed: if pod >= self.pods - self.slow_pods { self.speed / 2.0 } else { self.speed },
            caches_prefixes: pod >= self.uncached_pods,
        })
    }

    /// A part's length as the picker estimates it from its bytes.
    pub fn as_estimated(&self, part: Part) -> Part {
        let error = log_normal(self.token_error, &mut Rng::with_seed(part.id));
        let bytes = f64::from(part.tokens) * self.bytes_per_token * error;
        Part { tokens: (bytes / BYTES_PER_TOKEN as f64).ceil() as u32, ..part }
    }
}
