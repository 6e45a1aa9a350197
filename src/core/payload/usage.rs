//! Token usage, as the OpenAI, Anthropic, SGLang and llama.cpp replies report it.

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
    /// OpenAI's `prompt_tokens`, which leaves nothing out, whatever stands beside it.
    prompt: Option<u32>,
    /// llama.cpp's `timings`, whose `input` leaves out the cached tokens.
    timed: Usage,
}

impl Tally {
    pub fn read_usage(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        let (earlier_input, mut input) = (self.input(), None);
        let result = cursor.object(|cursor, key| match key {
            b"prompt_tokens" => update(&mut self.prompt, cursor),
            b"input_tokens" => update(&mut input, cursor),
            b"completion_tokens" | b"output_tokens" => update(&mut self.reported.output, cursor),
            b"cached_tokens" => update(&mut self.reported.cached, cursor),
            b"cache_read_input_tokens" => update(&mut self.cache_read, cursor),
            b"cache_creation_input_tokens" => update(&mut self.cache_written, cursor),
            b"prompt_tokens_details" | b"input_tokens_details" => {
                cursor.object(|cursor, key| match key {
                    b"cached_tokens" => update(&mut self.reported.cached, cursor),
                    _ => cursor.skip(),
                })
            }
            _ => cursor.skip(),
        });
        self.reported.input = match input {
            // The zero is a placeholder, or else the cache now accounts for the whole prompt.
            Some(0) => Some(earlier_input.unwrap_or(0).saturating_sub(self.through_cache())),
            _ => input.or(self.reported.input),
        };
        result
    }

    pub fn read_input(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        update(&mut self.prompt, cursor)
    }

    pub fn read_output(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        update(&mut self.reported.output, cursor)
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
        let Self { reported, timed, cache_read, prompt, .. } = *self;
        let timed_input = timed.input.map(|input| input.saturating_add(timed.cached.unwrap_or(0)));
        let usage = Usage {
            input: prompt.filter(|&tokens| tokens > 0).or(self.input()).or(prompt).or(timed_input),
            output: reported.output.or(timed.output),
            cached: reported.cached.or(cache_read).or(timed.cached),
        };
        (usage != Usage::default()).then_some(usage)
    }

    fn input(&self) -> Option<u32> {
        Some(self.reported.input?.saturating_add(self.through_cache()))
    }

    fn through_cache(&self) -> u32 {
        self.cache_read.unwrap_or(0).saturating_add(self.cache_written.unwrap_or(0))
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

#[cfg(test)]
mod tests {
    use crate::core::payload::reply::{Framing, ReplyReader};

    #[test]
    fn the_prompt_counts_once_however_a_stream_divides_it() {
        let (read, written) = ("cache_read_input_tokens", "cache_creation_input_tokens");
        let input = "input_tokens";
        for usages in [
            [&[(input, 64)][..], &[(input, 0), (read, 32), (written, 32)]],
            [&[(input, 64)], &[(read, 32), (written, 32), (input, 0)]],
            [&[(input, 64)], &[(input, 2), (read, 32), (written, 30)]],
            [&[(input, 0)], &[(input, 0), (read, 32), (written, 32)]],
            [&[(input, 32), (read, 32)], &[(input, 0), (read, 32)]],
            [&[(input, 32), (read, 32)], &[(input, 0), (read, 0)]],
            [&[(input, 32)], &[(read, 32)]],
            [&[], &[("prompt_tokens", 64), (read, 32)]],
        ] {
            let mut reader = ReplyReader::new(Framing::Events, None);
            for counts in usages {
                let fields = Vec::from_iter(counts.iter().map(|(key, n)| format!("{key:?}:{n}")));
                let event = format!("data: {{\"usage\":{{{}}}}}\n\n", fields.join(","));
                reader.feed(event.as_bytes(), false);
            }
            let usage = reader.usage().unwrap();
            assert_eq!((usage.input, usage.cached), (Some(64), Some(32)), "{usages:?}");
        }
    }
}
