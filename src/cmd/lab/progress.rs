//! A status line on standard error: redrawn on a terminal, and repeated now and then elsewhere.

use std::{
    fmt::Display,
    io::{self, IsTerminal as _, Write as _},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

const ERASE_LINE: &str = "\r\x1b[K";

pub struct Progress {
    is_terminal: bool,
    shown_at: Instant,
}

impl Progress {
    pub fn start() -> Self {
        Self { is_terminal: io::stderr().is_terminal(), shown_at: Instant::now() }
    }

    pub fn show(&mut self, status: impl Display) {
        let (pause, before, after) = match self.is_terminal {
            true => (Duration::from_millis(100), ERASE_LINE, ""),
            false => (Duration::from_secs(2), "", "\n"),
        };
        if self.shown_at.elapsed() >= pause {
            self.shown_at = Instant::now();
            let _ = write!(io::stderr(), "{before}{status}{after}");
        }
    }
}

/// The progress of simulations on several threads.
pub struct Counter {
    total: usize,
    done: Mutex<(usize, Progress)>,
}

impl Counter {
    pub fn start(total: usize) -> Self {
        Self { total, done: Mutex::new((0, Progress::start())) }
    }

    pub fn count_one(&self) {
        let ((done, progress), total) = (&mut *self.done.lock(), self.total);
        *done += 1;
        progress.show(format_args!("simulated {done} of {total} pairs of workload and policy"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal {
            let _ = write!(io::stderr(), "{ERASE_LINE}");
        }
    }
}
