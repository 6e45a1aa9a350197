//! Writes each decision as a line of JSON, on a thread of its own so that no request waits for it.

use std::{
    fs::File,
    io::{self, Write},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use tracing::warn;

use super::Decision;
use crate::support::{log::Throttle, process::vital};

const MAX_WAITING: usize = 8192;
const LINES_PER_WRITE: usize = 256;

#[derive(Debug)]
pub struct DecisionLog {
    lines: SyncSender<Arc<Decision>>,
    counts: Arc<Counts>,
}

#[derive(Debug, Default)]
struct Counts {
    waiting: AtomicU64,
    dropped: AtomicU64,
}

impl DecisionLog {
    /// Opens the log for appending. The path `-` is standard output.
    pub fn open(path: &Path) -> io::Result<Self> {
        let out: Box<dyn Write + Send> = match path.to_str() {
            Some("-") => Box::new(io::stdout()),
            _ => Box::new(File::options().create(true).append(true).open(path)?),
        };
        let (lines, waiting) = mpsc::sync_channel(MAX_WAITING);
        let counts = Arc::<Counts>::default();
        let shared = Arc::clone(&counts);
        vital::spawn_thread("usher-decisions".into(), move || copy(&waiting, out, &shared))?;
        Ok(Self { lines, counts })
    }

    pub fn write(&self, decision: Arc<Decision>) {
        self.counts.waiting.fetch_add(1, Relaxed);
        if self.lines.try_send(decision).is_err() {
            self.counts.waiting.fetch_sub(1, Relaxed);
            self.counts.dropped.fetch_add(1, Relaxed);
        }
    }

    pub fn dropped(&self) -> u64 {
        self.counts.dropped.load(Relaxed)
    }

    /// Blocks until every line is written, or for `timeout`.
    pub fn flush(&self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        while self.counts.waiting.load(Relaxed) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

fn copy(waiting: &Receiver<Arc<Decision>>, mut out: impl Write, counts: &Counts) {
    let throttle = Throttle::new();
    while let Ok(first) = waiting.recv() {
        let batch = [first].into_iter().chain(waiting.try_iter()).take(LINES_PER_WRITE);
        let lines: Vec<_> = batch.map(|decision| format!("{}\n", decision.to_json())).collect();
        if let Err(error) = out.write_all(lines.concat().as_bytes()).and_then(|()| out.flush()) {
            counts.dropped.fetch_add(lines.len() as u64, Relaxed);
            if throttle.allows(Instant::now()) {
                warn!(%error, "cannot write to --decision-log");
            }
        }
        counts.waiting.fetch_sub(lines.len() as u64, Relaxed);
    }
}
