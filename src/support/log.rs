//! Log set-up, and a throttle for lines that each request could repeat.

use std::{
    io::{self, IsTerminal as _},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[value(alias = "console")]
    Text,
    Json,
}

/// `level` applies to usher's own lines; `RUST_LOG` overrides it and reaches the libraries too.
pub fn init(format: Format, level: LevelFilter) {
    // kube would repeat, at each retry, what our watches report once.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| {
        EnvFilter::new(format!("{},kube=off,usher={level}", level.min(LevelFilter::WARN)))
    });
    let builder = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    // Reporting a failed write would panic, since the report goes to the same closed stream.
    let builder = builder.log_internal_errors(false).with_target(false);
    match format {
        Format::Text => builder.with_ansi(io::stderr().is_terminal()).init(),
        Format::Json => builder.json().flatten_event(true).init(),
    }
}

#[derive(Debug, Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    const QUIET: Duration = Duration::from_secs(30);

    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn allows(&self, now: Instant) -> bool {
        let mut last = self.0.lock();
        let is_due = last.is_none_or(|last| now >= last + Self::QUIET);
        if is_due {
            *last = Some(now);
        }
        is_due
    }
}
