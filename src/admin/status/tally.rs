//! Sums of the request metrics, which can be added and subtracted.

use std::{array, iter::Sum, ops, sync::atomic::Ordering::Relaxed};

use super::rounded;
use crate::telemetry::{RequestSeries, histogram::bounds::FIRST_TOKEN};

/// A part of a whole, such as the cached tokens of some prompts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ratio {
    pub part: u64,
    pub whole: u64,
}

impl Ratio {
    pub fn value(self) -> Option<f64> {
        (self.whole > 0).then(|| rounded((self.part as f64 / self.whole as f64).min(1.0)))
    }

    /// What was added since `earlier`. That is nothing if the counters have begun again.
    pub fn since(self, earlier: Self) -> Self {
        let rise = self.part.checked_sub(earlier.part).zip(self.whole.checked_sub(earlier.whole));
        rise.map_or_else(Self::default, |(part, whole)| Self { part, whole })
    }
}

impl ops::AddAssign for Ratio {
    fn add_assign(&mut self, other: Self) {
        // An engine may report any number.
        self.part = self.part.saturating_add(other.part);
        self.whole = self.whole.saturating_add(other.whole);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub requests: u64,
    /// usher's refusals, and replies with an error.
    pub errors: u64,
    /// The buckets of the time to the first token, for streamed replies.
    first_tokens: [u64; FIRST_TOKEN.len() + 1],
    input_tokens: u64,
    cached_tokens: u64,
    /// The replies that said how many tokens were cached.
    cache_reports: u64,
}

impl Tally {
    pub fn of(series: &RequestSeries) -> Self {
        let mut first_tokens = series.first_token[1].counts();
        Self {
            requests: series.requests.load(Relaxed),
            errors: series.errors.iter().map(|count| count.load(Relaxed)).sum(),
            first_tokens: array::from_fn(|_| first_tokens.next().unwrap_or(0)),
            input_tokens: series.input_tokens.sum() as u64,
            cached_tokens: series.cached_tokens.sum() as u64,
            cache_reports: series.cached_tokens.counts().sum(),
        }
    }

    pub fn since(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    /// The share of prompt tokens that replies say were cached; `None` if none says.
    pub fn hit_rate(&self) -> Option<f64> {
        let ratio = Ratio { part: self.cached_tokens, whole: self.input_tokens };
        ratio.value().filter(|_| self.cache_reports > 0)
    }

    /// Interpolates within a bucket, as Prometheus does.
    pub fn first_token_ms(&self, quantile: f64) -> Option<f64> {
        let mut rank = self.first_tokens.iter().sum::<u64>() as f64 * quantile;
        for (at, &count) in self.first_tokens.iter().enumerate().filter(|(_, count)| **count > 0) {
            if rank <= count as f64 {
                let low = at.checked_sub(1).map_or(0.0, |below| FIRST_TOKEN[below]);
                let high = FIRST_TOKEN.get(at).unwrap_or(&low);
                return Some(((low + (high - low) * rank / count as f64) * 1e3).round());
            }
            rank -= count as f64;
        }
        None
    }

    fn combine(&self, other: &Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            requests: with(self.requests, other.requests),
            errors: with(self.errors, other.errors),
            first_tokens: array::from_fn(|at| with(self.first_tokens[at], other.first_tokens[at])),
            input_tokens: with(self.input_tokens, other.input_tokens),
            cached_tokens: with(self.cached_tokens, other.cached_tokens),
            cache_reports: with(self.cache_reports, other.cache_reports),
        }
    }
}

impl ops::AddAssign<&Self> for Tally {
    fn add_assign(&mut self, other: &Self) {
        *self = self.combine(other, u64::saturating_add);
    }
}

impl<'a> Sum<&'a Self> for Tally {
    fn sum<I: Iterator<Item = &'a Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |sum, tally| sum.combine(tally, u64::saturating_add))
    }
}
