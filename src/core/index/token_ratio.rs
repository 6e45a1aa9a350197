//! Learns how many real tokens a prompt has for each one that is estimated from its bytes.

use std::{num::NonZeroUsize, ops::RangeInclusive};

use lru::LruCache;

use crate::core::payload::BYTES_PER_TOKEN;

/// Outside this, a reply counted something other than the text that we saw, such as stored turns.
pub(super) const PLAUSIBLE: RangeInclusive<f64> = 0.25..=4.0;
/// A shorter prompt is mostly its chat template.
const LEAST_TOKENS: f64 = 128.0;
const KEPT_PER_SAMPLE: f64 = 0.99;
/// Some engines answer to any name, so only this many models are remembered.
const MAX_MODELS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

#[derive(Clone, Copy, Debug, Default)]
pub struct TokenRatio {
    real: f64,
    estimated: f64,
}

impl TokenRatio {
    /// `None` if the sample is of no use.
    pub fn sample(real: u32, estimated: f64) -> Option<Self> {
        let sample = Self { real: real.into(), estimated };
        (estimated >= LEAST_TOKENS && PLAUSIBLE.contains(&sample.value()?)).then_some(sample)
    }

    pub fn value(self) -> Option<f64> {
        (self.estimated > 0.0).then(|| self.real / self.estimated)
    }

    pub fn add(&mut self, sample: Self) {
        self.real = KEPT_PER_SAMPLE * self.real + sample.real;
        self.estimated = KEPT_PER_SAMPLE * self.estimated + sample.estimated;
    }
}

/// The ratio of each target model.
#[derive(Debug)]
pub struct ModelRatios(LruCache<String, TokenRatio>);

impl Default for ModelRatios {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_MODELS))
    }
}

impl ModelRatios {
    pub fn of(&self, model: &str) -> Option<f64> {
        self.0.peek(model)?.value()
    }

    pub fn add(&mut self, model: &str, sample: TokenRatio) {
        self.0.get_or_insert_mut_ref(model, TokenRatio::default).add(sample);
    }

    pub fn bytes_per_token(&self) -> Vec<(String, f64)> {
        let of = |(model, ratio): (&String, &TokenRatio)| {
            Some((model.clone(), BYTES_PER_TOKEN as f64 / ratio.value()?))
        };
        self.0.iter().filter_map(of).collect()
    }
}
