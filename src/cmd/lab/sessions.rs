//! Sessions in a closed loop: a client sends its next turn only when the last has ended.
//! `usher simulate` and `usher load` play the same turns, and score them alike.

mod chart;
mod client;
mod generated;
mod library;
mod report;
mod score;

use std::{fmt, fs, path::PathBuf, time::Duration};

use anyhow::{Context as _, bail, ensure};
use client::Turn;
use library::Library;
pub use report::{Report, Row};
pub use score::{Score, Served};

use super::workload::{Trace, TraceFlags};
use crate::app::flags::values;

const USUAL_MAX_PAUSE: Duration = Duration::from_secs(60);
const USUAL_WARM_UP: Duration = Duration::from_secs(600);
/// Without this, a client whose turns are all refused would spin.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct SessionFlags {
    /// Keep this many agent sessions going, generated or from --trace. Each of several values
    /// gets a run
    #[arg(long, value_name = "N", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["workload", "rate", "requests"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    sessions: Vec<u32>,
    /// The longest pause between a session's turns, before --scale applies [default: 60s with --sessions]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    max_pause: Option<Duration>,
    /// Start each client at a session's first turn, instead of a random one
    #[arg(long, requires = "sessions")]
    from_first_turn: bool,
    /// Let sessions share no block, not even a system prompt's
    #[arg(long, requires = "sessions")]
    no_shared_prefix: bool,
    /// Measure only the turns that end after this much of the run [default: 10m times --scale, at most a third of the run]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    measure_after: Option<Duration>,
    /// Start the clients over this time [default: half of --measure-after]
    #[arg(long, value_name = "DURATION", value_parser = values::duration, requires = "sessions")]
    ramp_up: Option<Duration>,
    /// Also draw the results for each number of sessions, as an SVG chart in this file
    #[arg(long, value_name = "FILE", requires = "sessions")]
    svg: Option<PathBuf>,
}

/// What the flags ask to be sent.
pub enum Traffic {
    Sessions(Plan),
    /// Requests that leave at their own times: a trace's, or else generated ones.
    Timed(Option<Trace>),
}

/// How long to play, and at what size. Each command has its own flags for these.
pub struct Extent {
    pub duration: Option<Duration>,
    pub usual_duration: Duration,
    pub scale: Option<f64>,
}

/// Who plays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crowd {
    /// This many clients, each of which plays one session after another.
    Of(u32),
    /// Each session once, from its recorded start.
    AsRecorded,
}

pub struct Plan {
    library: Library,
    pub crowds: Vec<Crowd>,
    pub scale: f64,
    max_pause: Duration,
    from_first_turn: bool,
    ramp_up: Duration,
    measure_after: Duration,
    /// No turn is sent after this.
    pub duration: Duration,
}

impl SessionFlags {
    pub fn traffic(&self, replay: &TraceFlags, extent: &Extent) -> anyhow::Result<Traffic> {
        let has_clients = !self.sessions.is_empty();
        let read = replay.read(|lines| {
            if !has_clients && lines.iter().all(|line| line.timestamp.is_some()) {
                return Ok(Traffic::Timed(Some(replay.timed(lines)?)));
            }
            let library = Library::of(lines)?;
            let can_play = has_clients || library.has_starts();
            ensure!(can_play, "not every session has a timestamp to start at; give --sessions N");
            Ok(Traffic::Sessions(self.plan(library, extent)))
        })?;
        let traffic = match read {
            Some(traffic) => traffic,
            None if has_clients => Traffic::Sessions(self.plan(Library::generated(), extent)),
            None => Traffic::Timed(None),
        };
        match &traffic {
            Traffic::Sessions(plan) if plan.measure_after >= plan.duration => {
                bail!("--measure-after leaves nothing of the run; give a longer --duration")
            }
            Traffic::Timed(_) if extent.scale.is_some() => bail!("--scale needs --sessions"),
            Traffic::Timed(_) if self.max_pause.or(self.measure_after).is_some() => {
                bail!("--max-pause and --measure-after need --sessions")
            }
            _ => Ok(traffic),
        }
    }

    fn plan(&self, mut library: Library, extent: &Extent) -> Plan {
        if self.no_shared_prefix {
            library.common_blocks.clear();
        }
        let scale = extent.scale.unwrap_or(1.0);
        let (crowds, max_pause, duration, warm_up) = match self.sessions.is_empty() {
            true => (vec![Crowd::AsRecorded], Duration::MAX, Duration::MAX, Duration::ZERO),
            false => {
                let mut counts = self.sessions.clone();
                counts.sort_unstable();
                counts.dedup();
                let crowds = counts.into_iter().map(Crowd::Of).collect();
                (crowds, USUAL_MAX_PAUSE, extent.usual_duration, USUAL_WARM_UP.mul_f64(scale))
            }
        };
        let duration = extent.duration.unwrap_or(duration);
        let measure_after = self.measure_after.unwrap_or(warm_up.min(duration / 3));
        Plan {
            library,
            crowds,
            scale,
            max_pause: self.max_pause.unwrap_or(max_pause),
            from_first_turn: self.from_first_turn,
            ramp_up: self.ramp_up.unwrap_or(measure_after / 2),
            measure_after,
            duration,
        }
    }

    pub fn draw(&self, report: &Report) -> anyhow::Result<()> {
        let Some(path) = &self.svg else { return Ok(()) };
        fs::write(path, report.chart().svg()?).with_context(|| format!("--svg {path:?}"))
    }
}

impl Crowd {
    pub fn size(self) -> Option<u32> {
        match self {
            Self::Of(clients) => Some(clients),
            Self::AsRecorded => None,
        }
    }
}

impl fmt::Display for Crowd {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Of(clients) => write!(f, "{clients} sessions"),
            Self::AsRecorded => write!(f, "the sessions as recorded"),
        }
    }
}

impl Plan {
    /// When to send `turn`, if the run lasts that long. The client's last turn ended at `now`.
    pub fn due(&self, turn: &Turn, now: Duration, has_failed: bool) -> Option<Duration> {
        let least =
            if has_failed { PAUSE_AFTER_FAILURE.mul_f64(self.scale) } else { Duration::ZERO };
        Some(now + turn.pause.max(least)).filter(|&due| due < self.duration)
    }
}

#[cfg(test)]
mod tests;
