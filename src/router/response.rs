//! A routed request, followed through its reply and recorded once, on drop, however it ends.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use tracing::{debug, warn};

use super::{Claim, InFlightGuard, RequestSummary, headers::Headers, usage_report::UsageReport};
use crate::core::{
    health::Fault,
    payload::{Framing, IdScanner, Rename, ReplyReader, Usage},
    scheduler::{Assignment, Outcome, Reported},
};
use crate::support::log::Throttle;
use crate::telemetry::{Ending, ErrorCode, OpenDecision, RequestSeries};

/// The shortest plausible reply. A stream that closes sooner did not last until the reply's end.
const MIN_REPLY_TIME: Duration = Duration::from_millis(20);
/// A client that leaves sooner than this has not been kept waiting.
const LEAST_WAIT: Duration = Duration::from_millis(100);
/// A longer reply may have filled the buffers on its way, so that it waits for its reader.
const BUFFERED_REPLY_BYTES: u64 = 64 << 10;
/// A stream whose output we do not recognise is taken to have some after this many events.
const OPENING_EVENTS: u64 = 4;

#[derive(Debug)]
pub struct ResponseTracker {
    in_flight: InFlightGuard,
    /// The request's metrics; `None` for a request with no body, which is not inference.
    series: Option<Arc<RequestSeries>>,
    summary: RequestSummary,
    status: Option<u16>,
    framing: Option<Framing>,
    reader: Option<ReplyReader>,
    /// Present while a good reply may still give an id.
    id_scanner: Option<Box<IdScanner>>,
    /// `None` if no plugin reports usage to the gateway.
    usage_report: Option<UsageReport>,
    /// The buffer budget for the unfinished line that the reader keeps.
    claim: Claim,
    decision: OpenDecision,
    reply_bytes: u64,
    arrived_at: Instant,
    headers_at: Option<Instant>,
    first_token_at: Option<Instant>,
    last_token_at: Option<Instant>,
    last_chunk_at: Option<Instant>,
    ended_at: Option<Instant>,
    is_headers_only: bool,
    /// Why it did not get its reply, once that is known.
    fault: Option<Fault>,
    /// Whether the gateway shows too little to tell how the request ends.
    is_end_unseen: bool,
}

impl ResponseTracker {
    pub fn new(
        in_flight: InFlightGuard,
        series: Option<Arc<RequestSeries>>,
        summary: RequestSummary,
        claim: Claim,
        decision: OpenDecision,
        arrived_at: Instant,
    ) -> Self {
        if let Some(series) = &series {
            series.requests.fetch_add(1, Relaxed);
            series.running.fetch_add(1, Relaxed);
            if let Some(rule) = &summary.rule {
                *series.rewrites.lock().entry(Arc::clone(rule)).or_default() += 1;
            }
        }
        let features = &in_flight.assignment().features;
        let reports_usage = features.has_body && !features.policy.usage_reporters.is_empty();
        Self {
            usage_report: reports_usage.then(UsageReport::default),
            in_flight,
            series,
            summary,
            status: None,
            framing: None,
            reader: None,
            id_scanner: None,
            claim,
            decision,
            reply_bytes: 0,
            arrived_at,
            headers_at: None,
            first_token_at: None,
            last_token_at: None,
            last_chunk_at: None,
            ended_at: None,
            is_headers_only: false,
            fault: None,
            is_end_unseen: false,
        }
    }

    pub fn assignment(&self) -> &Assignment {
        self.in_flight.assignment()
    }

    pub fn record_request_size(&self, bytes: usize) {
        if let Some(series) = &self.series {
            series.request_bytes.observe(bytes as f64);
        }
    }

    /// Whether the reply's length may change on its way.
    pub fn edits_reply(&self) -> bool {
        self.restores_model()
            || self.summary.usage_removal.is_some() && self.framing != Some(Framing::Document)
    }

    fn restores_model(&self) -> bool {
        self.summary.is_rewritten() && !self.summary.model.is_empty()
    }

    pub fn has_reply_begun(&self) -> bool {
        self.status.is_some()
    }

    pub fn has_first_token(&self) -> bool {
        self.first_token_at.is_some()
    }

    /// Records the reply's headers. The status counts for health unless `served` is another host.
    pub fn handle_headers(&mut self, headers: &Headers, served: Option<&str>, now: Instant) {
        (self.status, self.framing) = (headers.status(), headers.framing());
        self.headers_at = Some(now);
        let is_ours = served.is_none_or(|served| served.parse() == Ok(self.in_flight.address()));
        let ids = std::mem::take(&mut self.summary.ids);
        // A server that has restarted is right not to know its old ids.
        let names_id = ids.has_reference() || self.assignment().features.issuer.is_some();
        if !is_ours || names_id && self.status == Some(404) {
            self.in_flight.stop_watching();
        }
        if is_ours && self.status < Some(300) && self.framing != Some(Framing::Opaque) {
            self.id_scanner = ids.into_scanner().map(Box::new);
        }
        if let Some(status @ 300..) = self.status {
            self.fail(Fault::Status(status), now);
        }
    }

    /// Ends a request whose reply body is not sent to usher, so that the stream's close marks its
    /// end. True if the close came too soon for that, leaving only the engine's gauges to tell.
    pub fn close_unseen(mut self, now: Instant) -> bool {
        self.is_end_unseen = true;
        let has_more_to_come = self.headers_at.is_none() || self.framing == Some(Framing::Events);
        let last_heard_at = self.headers_at.unwrap_or(self.assignment().dispatched_at);
        let is_early = has_more_to_come && now - last_heard_at < MIN_REPLY_TIME;
        if is_early {
            self.assignment().endpoint.gauges_wanted.notify_one();
        }
        match (self.has_reply_begun(), is_early) {
            (true, _) => self.complete(now),
            (false, true) => self.hand_off(),
            (false, false) => self.in_flight.request_scrape(),
        }
        is_early
    }

    /// Stops tracking a request whose reply the gateway will not show.
    pub fn hand_off(mut self) {
        match self.assignment().features.has_body {
            true => self.in_flight.is_unobserved = true,
            false => self.end_on_headers(),
        }
    }

    /// The time spent in the queue, if flow control applied to the request.
    pub fn queue_duration(&self) -> Option<Duration> {
        let features = &self.assignment().features;
        (features.has_body && features.policy.queueing.is_some())
            .then_some(self.decision.decision.wait)
    }

    pub fn handle_served(&mut self, served: &str, now: Instant) {
        static FOREIGN: Throttle = Throttle::new();
        let is_member = served.parse().is_ok_and(|address| self.in_flight.served_by(address, now));
        if !is_member && FOREIGN.allows(now) {
            let picked = self.in_flight.address();
            warn!(served, %picked, "served from outside the pool; does another pool use this picker?");
        }
    }

    /// Reads a chunk of the reply, and returns a replacement if it must change.
    pub fn handle_chunk(&mut self, chunk: &[u8], is_last: bool, now: Instant) -> Option<Vec<u8>> {
        if let Some(recording) = &mut self.summary.recording {
            recording.read_reply(chunk);
        }
        if let Some(scanner) = &mut self.id_scanner {
            scanner.feed(chunk, |id, kind| self.in_flight.issue(id, kind));
            self.id_scanner.take_if(|scanner| scanner.is_done());
        }
        if self.reader.is_none() {
            self.reader = Some(self.new_reader());
        }
        let reader = self.reader.as_mut()?;
        if !self.claim.resize(reader.held_bytes() + chunk.len()) {
            reader.hold_nothing_once();
        }
        let events_before = reader.data_events();
        let replacement = reader.feed(chunk, is_last);
        let _ = self.claim.resize(reader.held_bytes());
        let (has_output, events) = (reader.has_output(), reader.data_events());
        let has_tokens = match reader.is_streamed() {
            true => events > events_before && (has_output || events > OPENING_EVENTS),
            false => self.summary.asks_for_stream,
        };
        if let Some(error) = reader.error() {
            let status = error.status.filter(|&status| status < 500);
            self.fail(status.map_or(Fault::ErrorInReply, Fault::Status), now);
        }
        if !chunk.is_empty() {
            self.reply_bytes += chunk.len() as u64;
            if let Some(attempt) = self.assignment().attempt.as_ref().filter(|_| has_tokens) {
                attempt.note_tokens(self.reply_bytes > BUFFERED_REPLY_BYTES, now);
            }
            self.last_token_at = has_tokens.then_some(now).or(self.last_token_at);
            let previous = self.last_chunk_at.replace(now);
            if self.first_token_at.is_some() {
                if let (Some(series), Some(previous)) = (&self.series, previous) {
                    series.between_tokens.observe_time(now - previous);
                }
            } else if has_output && !self.has_failed() {
                self.first_token_at = Some(now);
                self.in_flight.first_token(now);
            }
        }
        replacement
    }

    pub fn reports_usage(&self) -> bool {
        self.usage_report.is_some()
    }

    /// What is to go to the gateway with the chunk that was just read.
    pub fn report_usage(&mut self, is_last: bool, now: Instant) -> Vec<Reported> {
        let (Some(report), Some(reader)) = (&mut self.usage_report, &self.reader) else {
            return Vec::new();
        };
        report.update(&self.in_flight.assignment().features.policy, reader, is_last, now)
    }

    /// Ends the request after its whole reply has passed. Dropping `self` records it.
    pub fn complete(mut self, now: Instant) {
        self.ended_at = Some(now);
    }

    /// Ends a request whose reply has no body, and so no duration worth recording.
    pub fn end_on_headers(mut self) {
        self.is_headers_only = true;
    }

    /// When a stream that is still under way last had a token, or else its headers.
    pub fn silent_since(&self) -> Option<Instant> {
        let is_under_way = self.assignment().features.streams
            && self.fault.is_none()
            && !self.reader.as_ref().is_some_and(ReplyReader::has_last_event);
        self.last_token_at.or(self.headers_at).filter(|_| is_under_way)
    }

    pub fn fail(&mut self, fault: Fault, now: Instant) {
        if self.fault.is_none() {
            self.fault = Some(fault);
            self.in_flight.record_fault(fault, now);
        }
    }

    /// Tells health how the request ended, unless a fault has been recorded already.
    fn judge_ending(&mut self, usage: Option<Usage>, now: Instant) {
        let is_unseen = self.is_end_unseen && !self.has_reply_begun();
        if self.fault.is_some() || self.in_flight.is_unobserved || is_unseen {
            return;
        }
        let is_complete = self.ended_at.is_some() || self.is_headers_only;
        let has_no_output = usage.is_some_and(|usage| usage.output == Some(0));
        let expects_tokens = self.summary.expects_tokens && !self.is_end_unseen;
        let is_soon_after = |time| now < time + LEAST_WAIT;
        let dispatched_at = self.assignment().dispatched_at;
        let is_document_on_its_way =
            self.framing != Some(Framing::Events) && self.headers_at.is_some_and(is_soon_after);
        let fault = match &self.reader {
            Some(stream) if stream.is_streamed() => {
                let has_tokens = stream.has_output()
                    || stream.data_events() > OPENING_EVENTS
                    || usage.is_some_and(|usage| usage.output > Some(0));
                let is_whole = stream.has_ending();
                let is_judged = self.in_flight.knows_endings(has_tokens && is_whole);
                match (is_whole, is_complete) {
                    (false, false) => Some(Fault::Left),
                    _ if !expects_tokens => None,
                    _ if !has_tokens => Some(Fault::Empty),
                    _ => (is_judged && !is_whole && usage.is_none()).then_some(Fault::Cut),
                }
            }
            // A client may hang up on a document's last byte, before the gateway marks its end.
            _ if is_complete || self.reply_bytes > 0 || is_document_on_its_way => {
                let is_empty = has_no_output || is_complete && self.reply_bytes == 0;
                (is_empty && expects_tokens).then_some(Fault::Empty)
            }
            _ => Some(Fault::Left),
        };
        match fault {
            Some(Fault::Left) if !self.has_first_token() && is_soon_after(dispatched_at) => {
                self.in_flight.stop_watching();
                self.fail(Fault::Left, now);
            }
            Some(fault) => self.fail(fault, now),
            None => self.in_flight.delivered_at = Some(now),
        }
    }

    fn new_reader(&self) -> ReplyReader {
        let RequestSummary {
            is_understood, asks_for_stream, has_usage, model, target_model, ..
        } = &self.summary;
        let framing = match self.framing {
            _ if !is_understood => Framing::Opaque,
            Some(framing) => framing,
            // Otherwise it may be audio, which has no lines to wait for.
            None if *asks_for_stream && (*has_usage || self.summary.usage_removal.is_some()) => {
                Framing::Events
            }
            None => Framing::Document,
        };
        let rename = self.restores_model().then(|| Rename::new(model, target_model));
        let mut reader = ReplyReader::new(framing, rename);
        if let Some(mut removal) = self.summary.usage_removal {
            let engine = self.assignment().endpoint.scraping.lock().engine;
            removal.only_adds_event |= engine == Some("sglang");
            reader.remove_usage(removal);
        }
        reader
    }

    /// By the reply's usage, or else by its events. `None` if neither is seen.
    fn generated_tokens(&self, usage: Option<Usage>) -> Option<u32> {
        let stream = self.reader.as_ref().filter(|reader| reader.is_streamed());
        // One event ends the stream, and carries no token.
        let events = stream.and_then(|stream| stream.data_events().checked_sub(1)?.try_into().ok());
        usage.and_then(|usage| usage.output).or(events).or(usage.map(|_| 0))
    }

    fn has_failed(&self) -> bool {
        matches!(self.fault, Some(Fault::Status(400..) | Fault::ErrorInReply))
    }

    /// The reply's end time. The last event counts as the end, since clients may disconnect on it.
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
            error: self.in_flight.error,
            is_retried: self.in_flight.is_retried,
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
        if self.summary.has_usage && usage.is_none() && !self.has_failed() {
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
        self.judge_ending(usage, self.reply_ended_at().unwrap_or_else(Instant::now));
        let has_output = self.first_token_at.is_some();
        self.in_flight.outcome = match self.fault {
            // With no output, the engine may never have read the prompt.
            Some(_) if !has_output => Outcome::Refused,
            _ => {
                // Without usage, the reply's size gives a rough count.
                let bytes_per_token = if has_output { 200 } else { 4 };
                let estimate = u32::try_from(self.reply_bytes / bytes_per_token).unwrap_or(0);
                let generates = self.summary.has_usage && usage.is_none();
                let estimate = if generates { estimate } else { 0 };
                let Usage { input: input_tokens, output, cached: cached_tokens } =
                    usage.unwrap_or_default();
                Outcome::Ran {
                    input_tokens,
                    output_tokens: output.unwrap_or(estimate),
                    cached_tokens,
                }
            }
        };
        if let Some(series) = &self.series {
            self.in_flight.judge_forecast(&series.labels, self.generated_tokens(usage));
            self.record(series, usage);
        }
        self.decision.close(self.ending(usage));
        if let Some(recording) = self.summary.recording.take() {
            recording.end(&self.decision.decision, self.arrived_at);
        }
        let (endpoint, is_complete) = (self.in_flight.address(), self.ended_at.is_some());
        debug!(%endpoint, status = self.status, is_complete, ?usage, "request ended");
    }
}
