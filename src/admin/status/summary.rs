//! Whether the pool is well, and if not, why and since when. `usher status` reads this too.

use std::{cmp::Reverse, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{
    counted,
    findings::{Finding, failures},
    history::Errors,
    timestamp,
};
use crate::core::scheduler::Overview;

const MOST_PROBLEMS: usize = 20;
const MOST_NAMES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// Worth knowing, but nothing is wrong.
    Note,
    Warning,
    /// The pool or one of its models serves nobody, or most requests fail.
    Critical,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub well: bool,
    pub headline: String,
    pub detail: String,
    /// The worst first.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub key: String,
    pub level: Level,
    pub text: String,
    pub since: String,
    pub duration_ms: u64,
    pub endpoints: Vec<String>,
    pub models: Vec<String>,
}

impl Summary {
    /// Each finding comes with the time at which it began.
    pub(super) fn new(
        mut findings: Vec<(Finding, SystemTime)>,
        pool: &[Overview],
        (requests, errors): (u64, Errors),
        time: SystemTime,
    ) -> Self {
        findings.sort_by_key(|(finding, _)| Reverse(finding.level));
        let worst = findings.first().map_or(Level::Note, |(finding, _)| finding.level);
        let headline = match worst {
            Level::Note => "The pool is well.",
            Level::Warning => "The pool needs attention.",
            Level::Critical if findings[0].0.models.is_empty() => "The pool is failing.",
            Level::Critical => "Part of the pool is failing.",
        };
        let detail = format!(
            "{} of {} can serve. In the last minute, {} came and {} failed.",
            pool.iter().filter(|overview| overview.can_serve()).count(),
            counted(pool.len(), "endpoint"),
            counted(requests as usize, "request"),
            failures(&errors),
        );
        let problem = |(finding, since): (Finding, SystemTime)| {
            let Finding { key, level, text, mut endpoints, mut models, .. } = finding;
            endpoints.truncate(MOST_NAMES);
            models.truncate(MOST_NAMES);
            let duration_ms = time.duration_since(since).unwrap_or_default().as_millis() as u64;
            Problem { key, level, text, since: timestamp(since), duration_ms, endpoints, models }
        };
        let problems = findings.into_iter().take(MOST_PROBLEMS).map(problem).collect();
        Self { well: worst == Level::Note, headline: headline.into(), detail, problems }
    }
}
