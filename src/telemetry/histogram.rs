//! A histogram that takes no lock, and the Go picker's bucket bounds.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use super::page::Value;

/// Bucket bounds. They are label values in users' stored series, so 32778 and 0.00205 must stay.
#[rustfmt::skip]
pub mod bounds {
    pub const TOKENS: &[f64] = &[
        1., 8., 16., 32., 64., 128., 256., 512., 1024., 2048., 4096., 8192., 16384., 32768., 65536.,
        131072., 262144., 524288., 1048576.,
    ];
    /// Router v1.0.0 corrected 32778 to 32768. With both, a query for either finds its bucket.
    pub const ALL_TOKENS: &[f64] = &[
        1., 8., 16., 32., 64., 128., 256., 512., 1024., 2048., 4096., 8192., 16384., 32768., 32778.,
        65536., 131072., 262144., 524288., 1048576.,
    ];
    pub const OUTPUT_TOKENS: &[f64] = TOKENS.split_at(12).0;
    pub const RESPONSE_BYTES: &[f64] = ALL_TOKENS.split_at(16).0;
    pub const REQUEST_BYTES: &[f64] = &[
        64., 128., 256., 512., 1024., 2048., 4096., 8192., 16384., 32768., 65536., 131072., 262144.,
        524288., 1048576., 2097152., 4194304., 8388608., 16777216., 33554432., 67108864.,
        134217728., 268435456., 536870912., 1073741824.,
    ];
    pub const LATENCY: &[f64] = &[
        0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1., 1.25, 1.5, 2., 3., 4., 5., 6., 8., 10., 15.,
        20., 30., 45., 60., 120., 180., 240., 300., 360., 480., 600., 900., 1200., 1800., 2700., 3600.,
    ];
    pub const FIRST_TOKEN: &[f64] = LATENCY.split_at(24).0;
    pub const NORMALIZED_PER_TOKEN: &[f64] =
        &[0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1., 2., 5., 10.];
    pub const PER_TOKEN: &[f64] = &[
        0.0005, 0.00205, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.125, 0.15, 0.2, 0.3, 0.4, 0.5,
        0.6, 0.8, 1., 2.,
    ];
    pub const BETWEEN_TOKENS: &[f64] =
        &[0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1., 2.];
    pub const SCHEDULING: &[f64] =
        &[0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.];
    pub const FAST: &[f64] = SCHEDULING.split_at(10).0;
    pub const RENDER: &[f64] =
        &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 20., 30., 60.];
    pub const LOOKUP: &[f64] = RENDER.split_at(11).0;
    pub const STREAM: &[f64] =
        &[0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1., 5., 10., 30., 60., 120., 300., 600.];
    pub const QUEUE: &[f64] =
        &[0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60.];
    pub const RATIO: &[f64] = &[0., 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.];
    pub const HIT_BYTES: &[f64] =
        &[0., 16., 32., 64., 128., 256., 512., 1024., 2048., 4096., 8192., 16384., 32768., 65536.];
    pub const REQUEST_PROCESSING: &[f64] = &[
        0.0005, 0.001, 0.002, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.25, 0.5, 1., 2.5, 5., 10.,
    ];
    pub const RESPONSE_PROCESSING: &[f64] =
        &[0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5.];
}

/// True for the token bound that the status page and the older metric generations lack.
pub fn is_newer_token_bound(bound: f64) -> bool {
    bound == 32768.0
}

#[derive(Debug)]
pub struct Histogram {
    bounds: &'static [f64],
    /// A count for each bound, and a last one for larger values.
    counts: Box<[AtomicU64]>,
    sum_bits: AtomicU64,
}

impl Histogram {
    pub fn new(bounds: &'static [f64]) -> Self {
        let counts = (0..=bounds.len()).map(|_| AtomicU64::new(0)).collect();
        Self { bounds, counts, sum_bits: AtomicU64::new(0) }
    }

    pub fn observe(&self, value: f64) {
        self.counts[self.bounds.partition_point(|&bound| bound < value)].fetch_add(1, Relaxed);
        self.sum_bits.update(Relaxed, Relaxed, |sum| (f64::from_bits(sum) + value).to_bits());
    }

    pub fn observe_time(&self, time: Duration) {
        self.observe(time.as_secs_f64());
    }

    pub fn counts(&self) -> impl Iterator<Item = u64> {
        self.counts.iter().map(|count| count.load(Relaxed))
    }

    pub fn sum(&self) -> f64 {
        f64::from_bits(self.sum_bits.load(Relaxed))
    }

    /// A snapshot of the histogram; `None` before the first observation.
    pub fn value(&self) -> Option<Value> {
        let counts: Vec<_> = self.counts().collect();
        let sum = self.sum();
        let is_used = counts.iter().any(|&count| count > 0);
        is_used.then(|| Value::Histogram { bounds: self.bounds.into(), counts, sum })
    }

    /// A snapshot in which each bucket whose bound `is_dropped` is merged into the next.
    pub fn value_without(&self, is_dropped: impl Fn(f64) -> bool) -> Option<Value> {
        let mut value = self.value()?;
        if let Value::Histogram { bounds, counts, .. } = &mut value {
            while let Some(index) = bounds.iter().position(|&bound| is_dropped(bound)) {
                bounds.to_mut().remove(index);
                let merged = counts.remove(index);
                counts[index] += merged;
            }
        }
        Some(value)
    }
}
