//! The engine model's settings, which `usher mock` and `usher simulate` share.

use std::time::Duration;

use super::{Costs, Spec};
use crate::app::flags::values;
use crate::cmd::lab::{SCALES, number_in};

const USUAL_KV_TOKENS: u32 = 400_000;
const KV_TOKENS_FOR_SESSIONS: u32 = 1_000_000;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Preset {
    /// Qwen3-Coder-30B-A3B-FP8 on two H100s, with 2,237,040 KV tokens. A simulation has four pods
    #[value(name = "h100-qwen3-30b")]
    H100Qwen3,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct EngineFlags {
    /// Model this measured server, instead of an 8B model on an H100
    #[arg(long, value_name = "NAME")]
    preset: Option<Preset>,
    /// The tokens that each KV cache holds [default: 400000, or 1000000 for sessions and with --scale]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(64..=1 << 28))]
    kv_tokens: Option<u32>,
    /// The engine's speed, where 1 is that of the modelled server and 0.5 takes twice as long
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = number_in(0.001..=1e6))]
    speed: f64,
    /// Offload each KV cache to host memory of this many times its size
    #[arg(long, value_name = "TIMES", value_parser = number_in(0.0..=1e3))]
    host_tier: Option<f64>,
    /// Offload each KV cache to host memory of this many tokens
    #[arg(long, value_name = "N", conflicts_with = "host_tier")]
    host_tokens: Option<u32>,
    /// The time to load one token from host memory
    #[arg(long, value_name = "DURATION", default_value = "2us", value_parser = host_token_time)]
    host_token_time: Duration,
    /// How many data-parallel ranks are behind each port, each with a cache of its own
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=64))]
    pub ranks: u16,
    /// Shrink sizes and times by this factor, to match sessions that are scaled by it
    #[arg(long, value_name = "FACTOR", value_parser = number_in(SCALES))]
    pub scale: Option<f64>,
}

fn host_token_time(text: &str) -> Result<Duration, String> {
    let time = Some(values::duration(text)?).filter(|&time| time <= Duration::from_millis(1));
    time.ok_or_else(|| "it must be at most 1ms".into())
}

impl EngineFlags {
    /// The same, with the default size for sessions.
    pub fn for_sessions(self) -> Self {
        Self { scale: self.scale.or(Some(1.0)), ..self }
    }

    pub fn usual_pods(&self) -> u16 {
        match self.preset {
            Some(Preset::H100Qwen3) => 4,
            None => 8,
        }
    }

    /// One rank's engine.
    pub fn spec(&self, block_tokens: u32) -> Spec {
        let (costs, usual_kv_tokens) = match (self.preset, self.scale) {
            (Some(Preset::H100Qwen3), _) => (Costs::H100_QWEN3_30B, 2_237_040),
            (None, Some(_)) => (Costs::USUAL, KV_TOKENS_FOR_SESSIONS),
            (None, None) => (Costs::USUAL, USUAL_KV_TOKENS),
        };
        let scale = self.scale.unwrap_or(1.0);
        let kv_tokens = f64::from(self.kv_tokens.unwrap_or(usual_kv_tokens));
        let host_tokens = self.host_tier.map(|times| times * kv_tokens);
        let host_tokens = host_tokens.or(self.host_tokens.map(f64::from)).unwrap_or(0.0);
        Spec {
            kv_tokens: ((kv_tokens * scale).round() as u32).max(block_tokens),
            host_tokens: (host_tokens * scale).round() as u64,
            block_tokens,
            costs: Costs { host_token: self.host_token_time.as_secs_f64(), ..costs.scaled(scale) },
            speed: self.speed,
            caches_prefixes: true,
        }
    }
}
