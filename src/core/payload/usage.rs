//! Token usage, as the OpenAI, Anthropic and llama.cpp replies report it.

use super::json::{self, Cursor};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The whole prompt, cached tokens included.
    pub input: Option<u32>,
    pub output: Option<u32>,
    pub cached: Option<u32>,
}

/// The latest value of each count, since streams repeat usage or send it in parts.
#[derive(Debug, Default)]
pub(super) struct Tally {
    reported: Usage,
    /// Tokens read from and written to the cache, which Anthropic's `input_tokens` leaves out.
    cache_read: Option<u32>,
    cache_written: Option<u32>,
    /// llama.cpp's `timings`, whose `input` leaves out the cached tokens.
    timed: Usage,
}

impl Tally {
    pub fn read_usage(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        cursor.object(|cursor, key| match key {
            b"prompt_tokens" | b"input_tokens" => update(&mut self.reported.input, cursor),
            b"completion_tokens" | b"output_tokens" => update(&mut self.reported.output, cursor),
            b"cache_read_input_tokens" => update(&mut self.cache_read, cursor),
            b"cache_creation_input_tokens" => update(&mut self.cache_written, cursor),
            b"prompt_tokens_details" | b"input_tokens_details" => {
                cursor.object(|cursor, key| match key {
                    b"cached_tokens" => update(&mut self.reported.cached, cursor),
                    _ => cursor.skip(),
                })
            }
            _ => cursor.skip(),
        })
    }

    pub fn read_timings(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        cursor.object(|cursor, key| match key {
            b"prompt_n" => update(&mut self.timed.input, cursor),
            b"predicted_n" => update(&mut self.timed.output, cursor),
            b"cache_n" => update(&mut self.timed.cached, cursor),
            _ => cursor.skip(),
        })
    }

    pub fn usage(&self) -> Option<Usage> {
        let Self { reported, timed, cache_read, cache_written } = *self;
        let plus = |base: Option<u32>, more: Option<u32>| {
            base.map(|base| base.saturating_add(more.unwrap_or(0)))
        };
        let usage = Usage {
            input: plus(plus(reported.input, cache_read), cache_written)
                .or(plus(timed.input, timed.cached)),
            output: reported.output.or(timed.output),
            cached: reported.cached.or(cache_read).or(timed.cached),
        };
        (usage != Usage::default()).then_some(usage)
    }
}

/// Reads a count. A later zero is a placeholder, so it does not replace an earlier count.
fn update(count: &mut Option<u32>, cursor: &mut Cursor) -> json::Result<()> {
    match cursor.count()? {
        Some(0) => *count = count.or(Some(0)),
        Some(tokens) => *count = Some(tokens),
        None => {}
    }
    Ok(())
}
