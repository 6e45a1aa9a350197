//! Traces in Mooncake's format: one JSON object a line, with a hash for each 512 prompt tokens.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context as _, anyhow, ensure};
use serde::{Deserialize, Deserializer, de::Error as _};

use super::{MAX_TOKENS, Part, Request, mix};
use crate::support::text;

const MAX_BYTES: u64 = 512 << 20;
const BLOCK_TOKENS: u32 = 512;
/// The limit on timestamps. It catches microseconds since 1970, which would be read as centuries.
const LATEST_MILLISECONDS: f64 = 1e14;

#[derive(Debug, Deserialize)]
struct Line {
    /// In milliseconds.
    timestamp: f64,
    #[serde(deserialize_with = "whole_number")]
    input_length: u32,
    #[serde(deserialize_with = "whole_number")]
    output_length: u32,
    hash_ids: Vec<i128>,
}

/// Takes `12.0` too, which is how a data frame with a gap in it saves 12.
fn whole_number<'de, D: Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    match f64::deserialize(from)? {
        number if f64::from(number as u32) == number => Ok(number as u32),
        number => Err(D::Error::custom(format!("{number} is no count of tokens"))),
    }
}

#[derive(Debug, clap::Args)]
pub struct TraceFlags {
    /// Replay this trace: JSON lines in Mooncake's format
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Space out requests that share a timestamp, for a trace whose clock is coarse
    #[arg(long, requires = "trace")]
    smooth_trace: bool,
}

impl TraceFlags {
    pub fn open(&self) -> anyhow::Result<Option<Trace>> {
        let Some(path) = &self.trace else { return Ok(None) };
        let read = || Trace::parse(&text::read_file(path, MAX_BYTES)?);
        let mut trace = read().with_context(|| format!("--trace {path:?}"))?;
        if self.smooth_trace {
            trace.smooth();
        }
        Ok(Some(trace))
    }
}

/// A trace's requests in order of time. There is at least one.
#[derive(Debug)]
pub struct Trace(Vec<Line>);

impl Trace {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut lines = Vec::new();
        let mut objects = serde_json::Deserializer::from_str(text).into_iter::<Line>();
        while let Some(line) = objects.next() {
            let line = line.map_err(|error| anyhow!("{error}; expected Mooncake's JSON lines"))?;
            let number = || text[..objects.byte_offset()].lines().count();
            line.check().with_context(|| format!("line {}", number()))?;
            lines.push(line);
        }
        ensure!(!lines.is_empty(), "it holds no request");
        lines.sort_by(|a, b| a.timestamp.total_cmp(&b.timestamp));
        Ok(Self(lines))
    }

    /// Spreads each group of simultaneous requests over the time until the next.
    fn smooth(&mut self) {
        let mut groups = self.0.chunk_by_mut(|a, b| a.timestamp == b.timestamp).peekable();
        while let Some((group, next)) = groups.next().zip(groups.peek()) {
            let step = (next[0].timestamp - group[0].timestamp) / group.len() as f64;
            for (position, line) in group.iter_mut().enumerate() {
                line.timestamp += position as f64 * step;
            }
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Requests a second, as recorded. Requests that all share one time count as one second's.
    pub fn rate(&self) -> f64 {
        let milliseconds = self.0[self.len() - 1].timestamp - self.0[0].timestamp;
        self.len() as f64 / if milliseconds >= 1e-3 { milliseconds / 1e3 } else { 1.0 }
    }

    pub fn requests(&self, rate: f64, seed: u64) -> impl Iterator<Item = Request> {
        let (start, stretch) = (self.0[0].timestamp, self.rate() / rate);
        (0..).zip(&self.0).map(move |(number, line)| Request {
            at: Duration::from_secs_f64((line.timestamp - start) / 1e3 * stretch),
            prompt: line.parts(mix(seed, 0), mix(mix(seed, 1), number)),
            reply: Part { id: mix(mix(seed, 2), number), tokens: line.output_length.max(1) },
        })
    }
}

impl Line {
    fn check(&self) -> anyhow::Result<()> {
        let Self { timestamp, input_length, output_length, ref hash_ids } = *self;
        ensure!(
            (0.0..LATEST_MILLISECONDS).contains(&timestamp),
            "timestamp is {timestamp}; expected milliseconds"
        );
        ensure!(
            (1..=MAX_TOKENS).contains(&input_length) && output_length <= MAX_TOKENS,
            "input_length must be at least 1, and neither length may pass {MAX_TOKENS}"
        );
        ensure!(
            hash_ids.len() <= input_length.div_ceil(BLOCK_TOKENS) as usize,
            "{} hash_ids are too many for {input_length} tokens: each stands for {BLOCK_TOKENS}",
            hash_ids.len()
        );
        Ok(())
    }

    /// The prompt's parts. Tokens that the hashes do not cover are unique to this request.
    fn parts(&self, seed: u64, own_id: u64) -> Vec<Part> {
        let mut left = self.input_length;
        let block = |&id: &i128| {
            let tokens = left.min(BLOCK_TOKENS);
            left -= tokens;
            Part { id: mix(seed, id as u64), tokens }
        };
        let mut parts: Vec<_> = self.hash_ids.iter().map(block).collect();
        parts.extend((left > 0).then_some(Part { id: own_id, tokens: left }));
        parts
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
        assert!(trace.0.iter().map(|line| line.timestamp).eq([0., 100., 200., 300., 350., 400.]));
    }

    #[test]
    fn a_bad_line_is_named() {
        for (second, expected) in [
            (line(-1, 1, ""), "line 2: timestamp is -1"),
            (line(0, 7, "").replace('7', "7.5"), "7.5 is no count of tokens at line 2"),
            (line(0, 0, ""), "line 2: input_length must be"),
            (line(0, 512, "1, 2"), "line 2: 2 hash_ids are too many"),
            ("{\"timestamp\": 1}".into(), "missing field `input_length` at line 2"),
        ] {
            let error = format!("{:#}", Trace::parse(&(line(0, 1, "") + &second)).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
        assert_eq!(Trace::parse(" \n").unwrap_err().to_string(), "it holds no request");
    }
}
