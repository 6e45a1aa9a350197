//! The mean and percentiles of some times.

use std::time::Duration;

use serde::Serialize;

/// A latency distribution, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Spread {
    /// Percentiles are by nearest rank. `None` if there are no times.
    pub fn of(times: impl IntoIterator<Item = Duration>) -> Option<Self> {
        let mut times: Vec<_> = times.into_iter().map(|t| t.as_micros() as f64 / 1e3).collect();
        times.sort_by(f64::total_cmp);
        let at = |percent: usize| times[(times.len() * percent).div_ceil(100) - 1];
        let max = *times.last()?;
        let mean = times.iter().sum::<f64>() / times.len() as f64;
        Some(Self { mean, p50: at(50), p90: at(90), p99: at(99), max })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let spread = Spread::of((1..=20).rev().map(Duration::from_millis));
        assert_eq!(spread, Some(Spread { mean: 10.5, p50: 10., p90: 18., p99: 20., max: 20. }));
        assert_eq!(Spread::of([]), None);
    }
}
