//! What a trace needs of a reply besides its usage. Only a recorded request pays for this search.

use memchr::memmem;

#[derive(Debug, Default)]
pub struct Reply {
    /// Stands in for the count of tokens when a stream has no usage.
    pub events: u32,
    /// One of a few fixed words, so that no text of a reply can reach the trace.
    pub finish_reason: Option<&'static str>,
}

impl Reply {
    /// Misses a key or value that is split between two chunks, which engines seldom send.
    pub fn read(&mut self, chunk: &[u8]) {
        let events = chunk.split(|&byte| byte == b'\n').filter(|line| is_event(line)).count();
        self.events = self.events.saturating_add(events as u32);
        // This ends OpenAI's `finish_reason` and Anthropic's `stop_reason`. Inside a string, the
        // quote would be escaped.
        const KEY_END: &[u8] = b"_reason\"";
        for at in memmem::find_iter(chunk, KEY_END) {
            self.finish_reason =
                reason_after_key(&chunk[at + KEY_END.len()..]).or(self.finish_reason);
        }
    }
}

fn is_event(line: &[u8]) -> bool {
    line.strip_prefix(b"data:").is_some_and(|data| data.trim_ascii_start().starts_with(b"{"))
}

fn reason_after_key(rest: &[u8]) -> Option<&'static str> {
    let value =
        rest.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start().strip_prefix(b"\"")?;
    match &value[..memchr::memchr(b'"', value)?] {
        b"tool_calls" | b"function_call" | b"tool_use" => Some("tool_calls"),
        b"stop" | b"end_turn" | b"stop_sequence" => Some("stop"),
        b"length" | b"max_tokens" => Some("length"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_reasons_are_kept_and_only_events_are_counted() {
        for (text, events, reason) in [
            (r#"{"choices":[{"finish_reason": "length","stop_reason":null}]}"#, 0, Some("length")),
            (
                "data: {\"finish_reason\":null}\n\ndata:{\"stop_reason\":\"tool_use\"}\n\n",
                2,
                Some("tool_calls"),
            ),
            (
                "data: {\"finish_reason\":\"stop\",\"stop_reason\":\"secret\"}\n\ndata: [DONE]",
                1,
                Some("stop"),
            ),
            (r#"{"text":"data: {\"finish_reason\":\"stop\"}","finish_reason":"secret"}"#, 0, None),
            (r#"{"finish_reason":"sto"#, 0, None),
        ] {
            let mut reply = Reply::default();
            reply.read(text.as_bytes());
            assert_eq!((reply.events, reply.finish_reason), (events, reason), "{text}");
        }
    }
}
