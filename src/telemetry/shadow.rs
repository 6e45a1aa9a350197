//! Metrics that compare a shadow's picks with those of the active picker.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::RequestSeries;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Agreement {
    Same,
    /// The endpoint that served scored as high as ours.
    Tie,
    Other,
    /// usher would have refused it, or does not know the endpoint that served.
    Unknown,
}

pub const CHOICES: [&str; 4] = ["same", "tie", "other", "unknown"];

#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    pub agreement: Agreement,
    pub prompt_tokens: u32,
    /// The estimated cached tokens on usher's pick, minus those on the endpoint that served.
    pub gain: i64,
}

#[derive(Debug, Default)]
pub struct ShadowSeries {
    pub choices: [AtomicU64; CHOICES.len()],
    pub prompt_tokens: AtomicU64,
    pub gained: AtomicU64,
    pub lost: AtomicU64,
}

impl ShadowSeries {
    pub fn count(&self, Comparison { agreement, prompt_tokens, gain }: Comparison) {
        self.prompt_tokens.fetch_add(prompt_tokens.into(), Relaxed);
        (if gain > 0 { &self.gained } else { &self.lost }).fetch_add(gain.unsigned_abs(), Relaxed);
        self.choices[agreement as usize].fetch_add(1, Relaxed);
    }

    pub fn is_used(&self) -> bool {
        self.choices.iter().any(|count| count.load(Relaxed) > 0)
    }
}

pub fn summary(all: &[Arc<RequestSeries>]) -> serde_json::Value {
    let total = |of: &dyn Fn(&ShadowSeries) -> &AtomicU64| -> i64 {
        all.iter().map(|series| of(&series.shadow).load(Relaxed) as i64).sum()
    };
    let choices =
        (0..CHOICES.len()).map(|at| (CHOICES[at].to_owned(), total(&|s| &s.choices[at]).into()));
    serde_json::json!({
        "choices": serde_json::Map::from_iter(choices),
        "estimated_prompt_tokens": total(&|s| &s.prompt_tokens),
        "estimated_gain_tokens": total(&|s| &s.gained) - total(&|s| &s.lost),
    })
}
