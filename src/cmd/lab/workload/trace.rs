//! Traces in Mooncake's format: a JSON object for each request, with a hash for each 512 prompt
//! tokens. A session's turns may have a `delay` in place of a `timestamp`.

mod line;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context as _, ensure};
pub use line::{BLOCK_TOKENS, Id, Line};

use super::{Part, Request, mix};

#[derive(Debug, clap::Args)]
pub struct TraceFlags {
    /// Replay this trace: JSON lines or a JSON array in Mooncake's format, gzipped or not
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Space out requests that share a timestamp, for a trace whose clock is coarse
    #[arg(long, requires = "trace", conflicts_with = "sessions")]
    smooth_trace: bool,
}

impl TraceFlags {
    /// Reads the file, if there is one, and gives its lines to `interpret`.
    pub fn read<T>(
        &self,
        interpret: impl FnOnce(Vec<Line>) -> anyhow::Result<T>,
    ) -> anyhow::Result<Option<T>> {
        let Some(path) = &self.trace else { return Ok(None) };
        let read = || interpret(lines_of(&line::read_text(path)?)?);
        read().map(Some).with_context(|| format!("--trace {path:?}"))
    }

    pub fn timed(&self, lines: Vec<Line>) -> anyhow::Result<Trace> {
        let mut trace = Trace::new(lines)?;
        if self.smooth_trace {
            trace.smooth();
        }
        Ok(trace)
    }
}

pub fn lines_of(text: &str) -> anyhow::Result<Vec<Line>> {
    let lines = line::parse_all(text)?;
    ensure!(!lines.is_empty(), "it holds no request");
    Ok(lines)
}

/// A trace's requests with their timestamps, in order of time. There is at least one.
#[derive(Debug)]
pub struct Trace(Vec<(f64, Line)>);

impl Trace {
    #[cfg(any(test, feature = "internals"))]
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        Self::new(lines_of(text)?)
    }

    fn new(lines: Vec<Line>) -> anyhow::Result<Self> {
        let timed: Option<Vec<_>> = lines.into_iter().map(|l| Some((l.timestamp?, l))).collect();
        let mut timed = timed.context("not every request has a timestamp; give --sessions N")?;
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(Self(timed))
    }

    /// Spreads each group of simultaneous requests over the time until the next.
    fn smooth(&mut self) {
        let mut groups = self.0.chunk_by_mut(|a, b| a.0 == b.0).peekable();
        while let Some((group, next)) = groups.next().zip(groups.peek()) {
            let step = (next[0].0 - group[0].0) / group.len() as f64;
            for (position, (at, _)) in group.iter_mut().enumerate() {
                *at += position as f64 * step;
            }
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Requests a second, as recorded. Requests that all share one time count as one second's.
    pub fn rate(&self) -> f64 {
        let milliseconds = self.0[self.len() - 1].0 - self.0[0].0;
        self.len() as f64 / if milliseconds >= 1e-3 { milliseconds / 1e3 } else { 1.0 }
    }

    pub fn requests(&self, rate: f64, seed: u64) -> impl Iterator<Item = Request> {
        let (start, stretch, blocks_seed) = (self.0[0].0, self.rate() / rate, mix(seed, 0));
        (0..).zip(&self.0).map(move |(number, (at, line))| Request {
            at: Duration::from_secs_f64((at - start) / 1e3 * stretch),
            prompt: line.parts(|_| blocks_seed, mix(mix(seed, 1), number)),
            reply: Part { id: mix(mix(seed, 2), number), tokens: line.output_length.max(1) },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(timestamp: i64, tokens: u32, ids: &str) -> String {
        format!(
            "{{\"timestamp\": {timestamp}, \"input_length\": {tokens}, \"output_length\": 0.0, \
             \"hash_ids\": [{ids}]}}\r\n"
        )
    }

    #[test]
    fn requests_are_sorted_scaled_and_share_their_blocks() {
        let trace = Trace::parse(&(line(9000, 600, "7, -8") + "\n" + &line(5000, 2000, "7")));
        let trace = trace.unwrap();
        let requests: Vec<_> = trace.requests(1.0, 1).collect();
        assert_ne!(requests[0].prompt[0], trace.requests(1.0, 2).next().unwrap().prompt[0]);
        let lengths = |at: usize| Vec::from_iter(requests[at].prompt.iter().map(|p| p.tokens));
        assert_eq!((lengths(0), lengths(1)), (vec![512, 1488], vec![512, 88]));
        assert_eq!(requests[0].prompt[0], requests[1].prompt[0]);
        assert_eq!((requests[1].at, requests[1].reply.tokens), (Duration::from_secs(2), 1));
    }

    #[test]
    fn smoothing_fills_the_gaps() {
        let mut trace =
            Trace::parse(&[0, 0, 0, 300, 300, 400].map(|at| line(at, 1, "")).concat()).unwrap();
        trace.smooth();
        assert!(trace.0.iter().map(|&(at, _)| at).eq([0., 100., 200., 300., 350., 400.]));
    }

    #[test]
    fn a_trace_needs_a_request_and_a_time_for_each() {
        let error = |text: &str| Trace::parse(text).unwrap_err().to_string();
        assert_eq!([error(" \n"), error("[]")], ["it holds no request"; 2]);
        let untimed = line(5, 1, "").replace("timestamp", "session_id");
        assert!(error(&(line(0, 1, "") + &untimed)).contains("--sessions"));
    }
}
