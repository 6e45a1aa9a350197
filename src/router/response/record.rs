//! Records a request once, on drop, however it ends.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use tracing::debug;

use super::ResponseTracker;
use crate::core::{
    payload::{ReplyReader, Usage},
    scheduler::Outcome,
};
use crate::telemetry::{Ending, ErrorCode, RequestSeries};

impl ResponseTracker {
    /// Clients may hang up on seeing the last event.
    fn reply_ended_at(&self) -> Option<Instant> {
        let has_last_event = self.reader.as_ref().is_some_and(ReplyReader::has_last_event);
        self.ended_at.or(self.last_chunk_at.filter(|_| has_last_event))
    }

    fn ending(&self, usage: Option<Usage>) -> Ending {
        let (served, picked) = (&self.assignment().endpoint, self.decision.decision.picks.first());
        let is_other = picked.is_none_or(|pick| pick.chosen().endpoint.id != served.id);
        let is_complete = self.reply_ended_at().is_some() || self.is_headers_only;
        Ending {
            outcome: match (self.has_failed(), is_complete) {
                (true, _) => "failed",
                (false, true) => "completed",
                (false, false) if self.in_flight.is_unobserved => "unobserved",
                (false, false) => "abandoned",
            },
            status: self.status,
            served_by: is_other.then(|| served.target.name.clone()),
            usage,
            first_token: self.first_token_at.map(|at| at - self.arrived_at),
            duration: self.reply_ended_at().unwrap_or_else(Instant::now) - self.arrived_at,
        }
    }

    fn record(&self, series: &RequestSeries, usage: Option<Usage>) {
        series.running.fetch_sub(1, Relaxed);
        if self.has_failed() {
            series.count_error(ErrorCode::ModelServerError);
        }
        let Usage { input, output, cached } = usage.unwrap_or_default();
        let (input, output) = (input.filter(|&n| n > 0), output.filter(|&n| n > 0));
        for (histogram, tokens) in [
            (&series.input_tokens, input),
            (&series.output_tokens, output),
            (&series.cached_tokens, cached),
        ] {
            if let Some(tokens) = tokens {
                histogram.observe(tokens.into());
            }
        }

        let Some(ended_at) = self.reply_ended_at() else { return };
        let duration = ended_at - self.arrived_at;
        series.duration.observe_time(duration);
        if self.summary.is_understood && usage.is_none() && !self.has_failed() {
            series.without_usage.fetch_add(1, Relaxed);
        }
        let Some(reader) = &self.reader else { return };
        series.response_bytes.observe(self.reply_bytes as f64);
        if self.has_failed() {
            return;
        }
        let first_token_at = self.first_token_at.unwrap_or(ended_at);
        series.first_token[usize::from(reader.is_streamed())]
            .observe_time(first_token_at - self.arrived_at);
        if let Some(output) = output {
            series.normalized_per_token.observe_time(duration / output);
            if self.first_token_at.is_some() && output > 1 {
                series.per_token.observe_time((ended_at - first_token_at) / (output - 1));
            }
        }
    }
}

impl Drop for ResponseTracker {
    fn drop(&mut self) {
        let usage = self.reader.as_ref().and_then(ReplyReader::usage);
        self.in_flight.outcome = match self.status {
            Some(300..) => Outcome::Refused,
            _ => {
                // Without usage, the reply's size gives a rough count.
                let bytes_per_token = if self.first_token_at.is_some() { 200 } else { 4 };
                let estimate = u32::try_from(self.reply_bytes / bytes_per_token).unwrap_or(0);
                let generates = self.summary.is_understood && usage.is_none();
                let estimate = if generates { estimate } else { 0 };
                let Usage { output, cached: cached_tokens, .. } = usage.unwrap_or_default();
                Outcome::Ran { output_tokens: output.unwrap_or(estimate), cached_tokens }
            }
        };
        if let Some(series) = &self.series {
            self.record(series, usage);
        }
        self.decision.close(self.ending(usage));
        let (endpoint, is_complete) = (self.in_flight.address(), self.ended_at.is_some());
        debug!(%endpoint, status = self.status, is_complete, ?usage, "request ended");
    }
}
