//! Tools for trying usher without GPUs. Nothing in the server imports this.

mod engine;
mod failures;
pub mod load;
pub mod mock;
mod progress;
mod sessions;
pub mod simulate;
mod spread;
mod workload;

use std::{
    fmt::Display,
    io::{self, Write as _},
    ops::RangeInclusive,
};

#[cfg(any(test, feature = "internals"))]
pub use {
    load::words::Words,
    workload::{Part, Trace},
};

/// The values of `--scale`. Below these, a trace's blocks would be too short to differ.
const SCALES: RangeInclusive<f64> = 0.01..=1.0;

/// The length of a token, on which `usher load` and `usher mock` must agree.
#[derive(Clone, Copy, Debug, clap::Args)]
struct TokenLength {
    /// The bytes in a token, to the nearest quarter. The picker starts by assuming 4
    #[arg(long, value_name = "N", default_value_t = 4.0, value_parser = number_in(1.0..=16.0))]
    bytes_per_token: f64,
}

impl TokenLength {
    fn bytes(self) -> f64 {
        (self.bytes_per_token * 4.0).round() / 4.0
    }
}

fn print(report: &(impl Display + serde::Serialize), as_json: bool) -> anyhow::Result<()> {
    let text = if as_json { serde_json::to_string(report)? + "\n" } else { report.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// A parser for a flag whose value must lie in `range`.
fn number_in(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}
