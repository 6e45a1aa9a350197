//! Sessions with the lengths and pauses of recorded coding agents, for those who have no trace.

use fastrand::Rng;

use super::Library;
use crate::cmd::lab::workload::{
    log_normal,
    trace::{BLOCK_TOKENS, Id, Line},
};

const SESSIONS: usize = 300;
const MAX_TURNS: usize = 150;
const MAX_PROMPT_TOKENS: u32 = 200_000;
const SYSTEM_BLOCKS: u32 = 20;
/// This share of the sessions resume a long history.
const RESUMED: f64 = 0.5;
/// From this length on, a turn has this chance to replace the history with a summary.
const COMPACTION: (u32, f64) = (60_000, 0.004);
/// The chance that a turn changes the history near its start, so that all of it is new.
const REWRITTEN: f64 = 0.008;
/// The share of replies that end in a tool call, and not in an answer that a person reads.
const TOOL_CALLS: f64 = 0.87;

impl Library {
    /// Always the same ones: a run's seed decides only who plays which.
    pub(super) fn generated() -> Self {
        let mut random = Rng::with_seed(1);
        Self::new((0..SESSIONS).map(|_| session(&mut random)).collect())
    }
}

fn session(random: &mut Rng) -> Vec<Line> {
    let mut tokens = |mean: f64, sigma| (mean * log_normal(sigma, random)).ceil() as u32;
    let (turns, fresh, resumed) = (tokens(76.0, 0.9), tokens(14e3, 0.4), tokens(72e3, 0.4));
    let mut length = SYSTEM_BLOCKS * BLOCK_TOKENS;
    length += if random.f64() < RESUMED { resumed.min(160_000) } else { fresh };
    let mut blocks: Vec<_> = (0..SYSTEM_BLOCKS).map(|block| Id(block.into())).collect();
    let (mut lines, mut delay) = (Vec::new(), 0.0);
    while lines.len() < (turns as usize).clamp(5, MAX_TURNS) && length <= MAX_PROMPT_TOKENS {
        blocks.resize_with(length.div_ceil(BLOCK_TOKENS) as usize, || Id(random.u64(..)));
        let output_length = (420.0 * log_normal(1.0, random)).ceil() as u32;
        lines.push(Line {
            delay: Some(delay),
            input_length: length,
            output_length,
            hash_ids: blocks.clone(),
            ..Line::default()
        });
        blocks.truncate((length / BLOCK_TOKENS) as usize);
        length += output_length + (900.0 * log_normal(1.4, random)) as u32;
        let is_compacted = length > COMPACTION.0 && random.f64() < COMPACTION.1;
        if is_compacted || random.f64() < REWRITTEN {
            blocks.truncate(SYSTEM_BLOCKS as usize);
        }
        if is_compacted {
            length = SYSTEM_BLOCKS * BLOCK_TOKENS + 2 * fresh;
        }
        delay = match random.f64() < TOOL_CALLS {
            true => 3e3 + 25e3 * log_normal(1.8, random),
            false => 700e3 * log_normal(1.9, random),
        };
    }
    lines
}
