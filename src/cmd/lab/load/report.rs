//! Sums up a run.

use std::{
    fmt,
    time::{Duration, Instant},
};

use serde::Serialize;

use crate::cmd::lab::{failures::Failures, sessions::Served, spread::Spread};

const NOTABLE_LATENESS_MS: f64 = 100.0;

pub struct Tally {
    started: Instant,
    timings: Vec<Served>,
    errors: Failures,
    unfinished: usize,
    lateness: Duration,
}

#[derive(Debug, Serialize)]
pub struct Report {
    seconds: f64,
    pub succeeded: usize,
    failed: usize,
    /// Requests still open when the run was interrupted.
    unfinished: usize,
    errors: Failures,
    requests_per_second: f64,
    /// These three are `None` if no reply had the usage for them.
    input_tokens_per_second: Option<f64>,
    output_tokens_per_second: Option<f64>,
    cached_share: Option<f64>,
    first_token_ms: Option<Spread>,
    per_token_ms: Option<Spread>,
    request_ms: Option<Spread>,
    /// The longest delay between a request's scheduled time and its sending.
    send_lag_ms: f64,
}

impl Tally {
    pub fn start() -> Self {
        let (started, timings, errors) = (Instant::now(), Vec::new(), Failures::default());
        Self { started, timings, errors, unfinished: 0, lateness: Duration::ZERO }
    }

    pub fn add(&mut self, result: Result<Served, String>) {
        match result {
            Ok(timing) => self.timings.push(timing),
            Err(cause) => self.errors.add(cause),
        }
    }

    pub fn note_lateness(&mut self, lateness: Duration) {
        self.lateness = self.lateness.max(lateness);
    }

    pub fn interrupted(self, unfinished: usize) -> Self {
        Self { unfinished, ..self }
    }

    pub fn status(&self, open: usize) -> String {
        let (seconds, done) = (self.started.elapsed().as_secs(), self.timings.len());
        format!("{seconds} s: {done} succeeded, {} failed, {open} open", self.errors.total())
    }

    pub fn into_report(self) -> Report {
        let (seconds, timings) = (self.started.elapsed().as_secs_f64(), self.timings.iter());
        let total = |count: fn(&Served) -> Option<u32>| {
            timings.clone().filter_map(count).map(f64::from).reduce(|a, b| a + b)
        };
        // An engine that reports cached tokens leaves them out of some replies that have none.
        let (input, cached) = (total(|t| t.usage.input), total(|t| t.usage.cached));
        Report {
            seconds,
            succeeded: self.timings.len(),
            failed: self.errors.total(),
            unfinished: self.unfinished,
            requests_per_second: self.timings.len() as f64 / seconds,
            input_tokens_per_second: input.map(|tokens| tokens / seconds),
            output_tokens_per_second: total(|t| t.usage.output).map(|tokens| tokens / seconds),
            cached_share: cached.zip(input).map(|(cached, input)| cached / input.max(1.0)),
            first_token_ms: Spread::of(timings.clone().filter_map(|timing| timing.first_token)),
            per_token_ms: Spread::of(timings.clone().filter_map(Served::per_token)),
            request_ms: Spread::of(timings.clone().map(|timing| timing.whole)),
            send_lag_ms: self.lateness.as_secs_f64() * 1e3,
            errors: self.errors,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { seconds, succeeded, failed, unfinished, requests_per_second, .. } = self;
        let known = |value: Option<String>| value.unwrap_or("unknown".into());
        let tokens = |rate: Option<f64>| known(rate.map(|rate| format!("{rate:.0}")));
        write!(f, "requests      {succeeded} succeeded and {failed} failed in {seconds:.1} s")?;
        match unfinished {
            0 => writeln!(f)?,
            _ => writeln!(f, "; {unfinished} were still open")?,
        }
        writeln!(
            f,
            "each second   {requests_per_second:.2} requests, {} input tokens, {} output tokens",
            tokens(self.input_tokens_per_second),
            tokens(self.output_tokens_per_second),
        )?;
        let cached = self.cached_share.map(|share| format!("{:.1}% of input", share * 100.0));
        writeln!(f, "cached        {}\n", known(cached))?;

        let headings = ["mean", "p50", "p90", "p99", "max"].map(|name| format!("{name:>10}"));
        writeln!(f, "{:<14}{}", "ms", headings.concat())?;
        for (name, spread) in [
            ("first token", self.first_token_ms),
            ("per token", self.per_token_ms),
            ("whole request", self.request_ms),
        ] {
            let cells = spread.map(|s| [s.mean, s.p50, s.p90, s.p99, s.max]);
            let cells = cells.map(|cells| cells.map(|ms| format!("{ms:>10.1}")).concat());
            writeln!(f, "{name:<14}{:>10}", known(cells))?;
        }
        if self.failed > 0 {
            writeln!(f, "\nfailures")?;
        }
        self.errors.by_cause().try_for_each(|(cause, count)| writeln!(f, "{count:>8}  {cause}"))?;
        if self.send_lag_ms > NOTABLE_LATENESS_MS {
            let lag = self.send_lag_ms;
            writeln!(f, "\nRequests left up to {lag:.0} ms late: this machine could not keep up.")?;
        }
        Ok(())
    }
}
