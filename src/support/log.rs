//! Log set-up, and a throttle for lines that each request could repeat.
//!
//! One thread writes to standard error, so that a reader who stops reading blocks nothing else.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    io::{self, IsTerminal as _, Write},
    panic::{self, PanicHookInfo},
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use super::spool::{Sink, Spool};

const MAX_WAITING_BYTES: usize = 1 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static LINES: OnceLock<Spool<Vec<u8>>> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[value(alias = "console")]
    Text,
    Json,
}

/// `level` applies to usher's own lines; `RUST_LOG` overrides it and reaches the libraries too.
pub fn init(format: Format, level: LevelFilter) -> io::Result<()> {
    let spool = Spool::start("usher-log", MAX_WAITING_BYTES, StandardError)?;
    let lines = LINES.get_or_init(|| spool);
    // The usual hook writes by itself, and would block a dying task before its death is noticed.
    panic::set_hook(Box::new(|panic| _ = Queue(lines).write(describe(panic).as_bytes())));
    // kube would repeat, at each retry, what our watches report once.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| {
        EnvFilter::new(format!("{},kube=off,usher={level}", level.min(LevelFilter::WARN)))
    });
    let builder = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| Queue(lines));
    // The subscriber would write those reports by itself too.
    let builder = builder.log_internal_errors(false).with_target(false);
    match format {
        Format::Text => builder.with_ansi(io::stderr().is_terminal()).init(),
        Format::Json => builder.json().flatten_event(true).init(),
    }
    Ok(())
}

/// The number of lines that standard error did not take.
pub fn dropped_lines() -> u64 {
    LINES.get().map_or(0, Spool::dropped)
}

/// Blocks until the lines that wait are written, or for a second if nobody reads them.
pub fn flush() {
    LINES.get().inspect(|lines| lines.flush(FLUSH_TIMEOUT));
}

/// Writes why the process ends, after all other lines and however many of them wait.
pub fn write_last_words(words: String) {
    match LINES.get() {
        Some(lines) => lines.push_last(words.into()),
        None => _ = io::stderr().write_all(words.as_bytes()),
    }
}

fn describe(panic: &PanicHookInfo) -> String {
    let (thread, backtrace) = (thread::current(), Backtrace::capture());
    let report = format!("thread '{}' {panic}\n", thread.name().unwrap_or("<unnamed>"));
    match backtrace.status() {
        BacktraceStatus::Captured => format!("{report}{backtrace}"),
        _ => report,
    }
}

/// The subscriber gives each line in one write.
struct Queue(&'static Spool<Vec<u8>>);

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.push(line.into(), line.len());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct StandardError;

impl Sink<Vec<u8>> for StandardError {
    /// One write for each line, so that a pipe which other writers share does not split it.
    fn write(&mut self, lines: Vec<Vec<u8>>) -> usize {
        lines.iter().filter(|line| io::stderr().write_all(line).is_err()).count()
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::process::vital;
    use crate::testing::last_words;

    #[test]
    fn last_words_come_last_even_if_the_log_was_full() {
        let words = last_words(async || {
            init(Format::Text, LevelFilter::INFO).unwrap();
            let _unread = io::stderr().lock();
            while dropped_lines() == 0 {
                tracing::error!("{}", "x".repeat(1000));
            }
            vital::finite("the queue", async { panic!("a planted bug") }).await;
        });
        assert_eq!(words, "error: the queue panicked: a planted bug");
    }
}
