//! The simulated pods, and what the picker can and cannot know of them.

use std::time::Duration;

use anyhow::ensure;
use fastrand::Rng;

use crate::app::flags::values;
use crate::cmd::lab::{
    engine::{EngineFlags, Spec},
    number_in,
    workload::{Part, log_normal},
};
use crate::core::{
    payload::{BYTES_PER_TOKEN, Usage},
    pool::Discovered,
    scheduler,
};

/// The simulated block size, which is larger than a real engine's for speed.
const BLOCK_TOKENS: f64 = 256.0;
/// The least that `--scale` makes of it.
const LEAST_BLOCK_TOKENS: u32 = 16;
pub const MAX_PODS: u16 = 1000;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct FleetFlags {
    /// How many model servers there are [default: 8, or the preset's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_PODS.into()))]
    pods: Option<u16>,
    /// How many of the pods only prefill, and hand each request to one of the others to decode
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub prefill_pods: u16,
    #[command(flatten)]
    pub engine: EngineFlags,
    /// How many of the pods run at half of --speed
    #[arg(long, value_name = "N", default_value_t = 0)]
    slow_pods: u16,
    /// How many of the pods have prefix caching off, which shows only in their hit counters
    #[arg(long, value_name = "N", default_value_t = 0)]
    uncached_pods: u16,
    /// Hide the pods' cache hit counters, so that nothing corrects the picker's prefix index
    #[arg(long)]
    pub no_hit_counters: bool,
    /// Give cached_tokens in usage, as vLLM does with --enable-prompt-tokens-details
    #[arg(long)]
    cached_tokens: bool,
    /// Leave the usage out of replies, as when a client streams without include_usage
    #[arg(long, conflicts_with = "cached_tokens")]
    no_usage: bool,
    /// The true mean number of bytes in a token. The picker starts by assuming 4
    #[arg(long, value_name = "N", default_value_t = 4.0, value_parser = number_in(1.0..=16.0))]
    bytes_per_token: f64,
    /// How much --bytes-per-token varies between texts, as the sigma of a log-normal distribution
    #[arg(long, value_name = "SIGMA", default_value_t = 0.0, value_parser = number_in(0.0..=1.0))]
    token_error: f64,
    /// Do not stream replies, so that the picker sees no first token
    #[arg(long)]
    pub no_stream: bool,
    /// The longest that usher's own policy holds a request; 0 for no hold [default: 240s times --scale]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    max_hold: Option<Duration>,
    /// How often the picker reads each pod's metrics [default: as usher would for each policy]
    #[arg(long, value_name = "DURATION", value_parser = scrape_interval)]
    pub refresh_metrics_interval: Option<Duration>,
}

fn scrape_interval(text: &str) -> Result<Duration, String> {
    let interval = Some(values::duration(text)?).filter(|&given| given >= Duration::from_millis(1));
    interval.ok_or_else(|| "it must be at least 1ms".into())
}

impl FleetFlags {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(self.slow_pods <= self.pod_count(), "--slow-pods is more than --pods");
        ensure!(self.uncached_pods <= self.pod_count(), "--uncached-pods is more than --pods");
        ensure!(self.prefill_pods < self.pod_count(), "--prefill-pods leaves no pod to decode");
        Ok(())
    }

    fn pod_count(&self) -> u16 {
        self.pods.unwrap_or(self.engine.usual_pods())
    }

    pub fn pods(&self) -> usize {
        self.pod_count().into()
    }

    pub fn ranks(&self) -> usize {
        self.engine.ranks.into()
    }

    pub fn for_sessions(self) -> Self {
        Self { engine: self.engine.for_sessions(), ..self }
    }

    pub fn scheduling(&self) -> scheduler::Settings {
        let usual = scheduler::Settings::default();
        let scaled = usual.max_hold.mul_f64(self.engine.scale.unwrap_or(1.0));
        scheduler::Settings { max_hold: self.max_hold.unwrap_or(scaled), ..usual }
    }

    pub fn half_slow(self) -> Self {
        Self { slow_pods: self.pod_count() / 2, ..self }
    }

    /// Another number of pods, of which the same shares are slow and uncached.
    pub fn resized(self, pods: u16) -> Self {
        let share = |some: u16| (usize::from(some) * usize::from(pods) / self.pods()) as u16;
        let (slow_pods, uncached_pods) = (share(self.slow_pods), share(self.uncached_pods));
        Self { pods: Some(pods), slow_pods, uncached_pods, ..self }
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
        let block_tokens = (BLOCK_TOKENS * self.engine.scale.unwrap_or(1.0)) as u32;
        let (pods, spec) =
            (self.pod_count(), self.engine.spec(block_tokens.max(LEAST_BLOCK_TOKENS)));
        (0..pods).map(move |pod| Spec {
            speed: if pod >= pods - self.slow_pods { spec.speed / 2.0 } else { spec.speed },
            caches_prefixes: pod >= self.uncached_pods,
            ..spec
        })
    }

    /// What the picker finds of a reply's true usage.
    pub fn as_reported(&self, usage: Usage) -> Usage {
        match self.no_usage {
            true => Usage::default(),
            false => Usage { cached: usage.cached.filter(|_| self.cached_tokens), ..usage },
        }
    }

    /// A part's length as the picker estimates it from its bytes.
    pub fn as_estimated(&self, part: Part) -> Part {
        let error = log_normal(self.token_error, &mut Rng::with_seed(part.id));
        let bytes = f64::from(part.tokens) * self.bytes_per_token * error;
        Part { tokens: (bytes / BYTES_PER_TOKEN as f64).ceil() as u32, ..part }
    }
}
