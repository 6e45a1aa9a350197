//! The results of runs of sessions, as a table or as JSON.

use std::fmt;

use serde::Serialize;

use super::{Crowd, Score, Served, chart::Chart};
use crate::cmd::lab::{failures::Failures, spread::Spread};

/// One policy with one number of sessions, over all seeds.
#[derive(Debug, Serialize)]
pub struct Row {
    /// In `usher load`, the server's URL.
    policy: String,
    /// `None` if a trace was played as it was recorded.
    sessions: Option<u32>,
    /// The measured time, and the turns that ended in it.
    seconds: f64,
    pub turns: usize,
    pub turns_per_second: f64,
    turns_per_second_by_seed: Vec<f64>,
    /// These three are `None` if no reply had the usage for them.
    pub hit_rate: Option<f64>,
    output_tokens_per_second: Option<f64>,
    prefill_tokens_per_second: Option<f64>,
    pub first_token_ms: Option<Spread>,
    per_token_ms: Option<Spread>,
    /// From sending a turn to the end of the nineteenth after it, pauses included.
    pub twenty_turns_ms: Option<Spread>,
    pub failed: usize,
    errors: Failures,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub simulated: bool,
    /// In order of `sessions`.
    pub results: Vec<Row>,
}

impl Row {
    pub fn new(policy: &str, crowd: Crowd, runs: &[Score]) -> Self {
        let seconds_of = |run: &Score| run.measured_time().as_secs_f64();
        let rate = |count: f64, seconds: f64| if seconds > 0.0 { count / seconds } else { 0.0 };
        let seconds = runs.iter().map(seconds_of).sum();
        let turns = runs.iter().flat_map(|run| &run.in_time);
        let total = |count: fn(&Served) -> Option<u32>| {
            turns.clone().filter_map(count).map(f64::from).reduce(|a, b| a + b)
        };
        let tokens = total(|turn| turn.usage.cached).zip(total(|turn| turn.usage.input));
        let served = || runs.iter().flat_map(Score::served);
        let mut errors = Failures::default();
        for (cause, count) in runs.iter().flat_map(|run| run.failures.by_cause()) {
            errors.add_many(cause.into(), count);
        }
        let pace_of = |run: &Score| rate(run.in_time.len() as f64, seconds_of(run));
        Self {
            policy: policy.into(),
            sessions: crowd.size(),
            seconds,
            turns: turns.clone().count(),
            turns_per_second: rate(turns.clone().count() as f64, seconds),
            turns_per_second_by_seed: runs.iter().map(pace_of).collect(),
            hit_rate: tokens.map(|(cached, input)| cached / input.max(1.0)),
            output_tokens_per_second: total(|turn| turn.usage.output).map(|n| rate(n, seconds)),
            prefill_tokens_per_second: tokens.map(|(cached, input)| rate(input - cached, seconds)),
            first_token_ms: Spread::of(served().filter_map(|turn| turn.first_token)),
            per_token_ms: Spread::of(served().filter_map(Served::per_token)),
            twenty_turns_ms: Spread::of(runs.iter().flat_map(|run| &run.tasks).copied()),
            failed: errors.total(),
            errors,
        }
    }
}

impl Report {
    fn by_crowd(&self) -> impl Iterator<Item = &[Row]> {
        self.results.chunk_by(|a, b| a.sessions == b.sessions)
    }

    pub(super) fn chart(&self) -> Chart<'_> {
        let policies = self.by_crowd().next().unwrap_or_default().iter().enumerate();
        let curves = policies.map(|(position, first)| {
            let rows = self.by_crowd().map(|rows| &rows[position]);
            let point = |row: &Row| (row.sessions.unwrap_or(0), row.turns_per_second);
            (&*first.policy, rows.map(point).collect())
        });
        let title = if self.simulated { "Turns a second (simulated)" } else { "Turns a second" };
        Chart { title, curves: curves.collect() }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let width = self.results.iter().map(|row| row.policy.chars().count()).max().unwrap_or(0);
        let origin = if self.simulated { "Simulated. " } else { "" };
        writeln!(
            f,
            "{origin}Times are in seconds; those for 20 turns in a row include the pauses."
        )?;
        for rows in self.by_crowd() {
            writeln!(f, "\n{}", rows[0].sessions.map_or(Crowd::AsRecorded, Crowd::Of))?;
            let headings = "turns/s  hit rate  first token: p50     p99  20 turns: p50     p99";
            writeln!(f, "  {:width$}  {headings}", "")?;
            for row in rows {
                let hits = row.hit_rate.map_or("-".into(), |rate| format!("{:.0}%", rate * 100.0));
                let times = |spread: Option<Spread>, digits: usize| match spread {
                    Some(s) => [s.p50, s.p99].map(|ms| format!("{:.digits$}", ms / 1e3)),
                    None => ["-".into(), "-".into()],
                };
                write!(f, "  {:width$}  {:>7.2}{hits:>10}", row.policy, row.turns_per_second)?;
                let (first, task) = (times(row.first_token_ms, 2), times(row.twenty_turns_ms, 0));
                writeln!(f, "{:>18}{:>8}{:>15}{:>8}", first[0], first[1], task[0], task[1])?;
            }
            for Row { policy, errors, .. } in rows {
                for (cause, count) in errors.by_cause() {
                    writeln!(f, "  {policy}: {count} turns failed: {cause}")?;
                }
            }
        }
        match self.by_crowd().count() > 1 {
            true => write!(f, "\n{}", self.chart()),
            false => Ok(()),
        }
    }
}
