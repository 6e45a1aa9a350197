//! Requests to send, generated or read from a trace. A prompt is a list of parts, with no text.

mod shape;
pub mod trace;

use std::time::Duration;

pub use shape::{Preset, Shape, ShapeFlags, log_normal};
pub use trace::{Trace, TraceFlags};
use twox_hash::XxHash3_64;

/// No prompt part or reply is longer.
pub const MAX_TOKENS: u32 = 4_000_000;

/// A stretch of text. Parts with the same id have the same text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub id: u64,
    pub tokens: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The arrival time, from the start of the run.
    pub at: Duration,
    pub prompt: Vec<Part>,
    /// The reply, which a conversation's next prompt repeats.
    pub reply: Part,
}

#[derive(Debug)]
pub enum Workload {
    Generated(Shape),
    Replayed(Trace),
}

impl Workload {
    pub fn recorded_rate(&self) -> Option<f64> {
        match self {
            Self::Generated(_) => None,
            Self::Replayed(trace) => Some(trace.rate()),
        }
    }

    /// Requests in order of time, at a mean of `rate` a second. Only a trace comes to an end.
    pub fn requests(&self, rate: f64, seed: u64) -> Box<dyn Iterator<Item = Request> + '_> {
        match self {
            Self::Generated(shape) => Box::new(shape.requests(rate, seed)),
            Self::Replayed(trace) => Box::new(trace.requests(rate, seed)),
        }
    }
}

pub fn tokens_of(parts: &[Part]) -> u32 {
    parts.iter().fold(0, |sum, part| sum.saturating_add(part.tokens))
}

/// Multiplies the lengths. Their running sum is what is rounded, so that errors do not add up.
pub fn resize(parts: &mut [Part], factor: f64) {
    let (mut exact, mut rounded) = (0.0, 0);
    for part in parts {
        exact += f64::from(part.tokens) * factor;
        part.tokens = exact.round().max(1.0) as u32 - rounded;
        rounded += part.tokens;
    }
}

/// Chained hashes of the whole blocks in `parts`, as if their text had been hashed.
pub fn block_hashes<'a>(parts: impl IntoIterator<Item = &'a Part>, block_tokens: u32) -> Vec<u64> {
    let (mut hashes, mut so_far, mut tokens) = (Vec::new(), 0, 0);
    for part in parts {
        so_far = mix(so_far, part.id);
        tokens += u64::from(part.tokens);
        let blocks = hashes.len() as u64..tokens / u64::from(block_tokens);
        hashes.extend(blocks.map(|block| mix(so_far, block)));
    }
    hashes
}

pub fn mix(seed: u64, value: u64) -> u64 {
    XxHash3_64::oneshot_with_seed(seed, &value.to_le_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_match_up_to_the_first_part_that_differs() {
        let hashes = |ids: [u64; 3]| block_hashes(&ids.map(|id| Part { id, tokens: 25 }), 10);
        let (a, b) = (hashes([1, 2, 3]), hashes([1, 9, 3]));
        assert_eq!((a.len(), a.iter().filter(|hash| b.contains(hash)).count()), (7, 2));
    }
}
