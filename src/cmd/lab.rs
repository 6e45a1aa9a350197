//! Tools for trying usher without GPUs. Nothing in the server imports this.

mod engine;
pub mod load;
pub mod mock;
mod progress;
pub mod simulate;
mod spread;
mod workload;

use std::ops::RangeInclusive;

#[cfg(any(test, feature = "internals"))]
pub use {
    load::words::Words,
    workload::{Part, Trace},
};

/// A parser for a flag whose value must lie in `range`.
fn number_in(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}
