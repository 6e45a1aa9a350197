//! Makes a stream what it would have been, had usher not asked for its usage.

use std::{mem, ops::Range};

use super::{
    events::may_finish_or_have_usage,
    json::{self, Cursor},
};

/// vLLM and llama.cpp put these on a stream's last event, whichever that is.
const ON_LAST_EVENT: [&[u8]; 2] = [b"system_fingerprint", b"timings"];
/// The line ends that close an event, in the longest spelling.
const EVENT_END: &[u8] = b"\r\n\r\n";

/// What asking for usage does to a stream, beyond adding an event.
#[derive(Clone, Copy, Debug, Default)]
pub struct UsageRemoval {
    /// Nothing: any `usage` beside the tokens would have been there anyway.
    pub only_adds_event: bool,
    /// It puts counts in every event, since the client sent `continuous_usage_stats`.
    pub is_continuous: bool,
}

#[derive(Debug)]
pub(super) struct UsageRemover {
    removal: UsageRemoval,
    /// An event with a finish reason. It waits for the next line, in case that holds fields of its.
    finishing: Option<Finishing>,
    /// The engine has shown that it sends usage whether it is asked or not.
    is_forced: bool,
    drops_line_ends: bool,
    /// Whether the last line ended in a carriage return, whose line feed then comes alone.
    is_after_return: bool,
    is_inside_event: bool,
}

#[derive(Debug)]
struct Finishing {
    bytes: Vec<u8>,
    closing_brace: usize,
    /// How long `bytes` may grow with the line ends that follow.
    longest: usize,
    has: [bool; ON_LAST_EVENT.len()],
}

/// The parts of a `data:` line. A member's range takes in the comma before it.
#[derive(Default)]
struct Members {
    usage: Option<Range<usize>>,
    has_counts: bool,
    has_content: bool,
    finishes: bool,
    on_last_event: [Option<Range<usize>>; ON_LAST_EVENT.len()],
    closing_brace: usize,
}

impl UsageRemover {
    pub fn new(removal: UsageRemoval) -> Self {
        Self {
            removal,
            finishing: None,
            is_forced: false,
            drops_line_ends: false,
            is_after_return: false,
            is_inside_event: false,
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.finishing.as_ref().map_or(0, |event| event.bytes.len())
    }

    /// Sends what is held, before anything that does not come through `pass`.
    pub fn release(&mut self, out: &mut Vec<u8>) {
        out.extend(self.finishing.take().map(|event| event.bytes).unwrap_or_default());
        self.drops_line_ends = false;
    }

    /// Takes one line, with the one byte that ends it.
    pub fn pass(&mut self, line: &[u8], out: &mut Vec<u8>) {
        let is_after_return = mem::replace(&mut self.is_after_return, line.ends_with(b"\r"));
        if let [] | [b'\r' | b'\n'] = line {
            self.is_inside_event &= is_after_return && line == b"\n";
            return self.pass_line_end(line, out);
        }
        let opens_event = !mem::replace(&mut self.is_inside_event, true);
        let is_wanted = !self.is_forced && line.starts_with(b"data:");
        let members = (is_wanted && may_finish_or_have_usage(line)).then(|| Members::of(line));
        let Some(Ok(members)) = members else {
            self.release(out);
            return out.extend_from_slice(line);
        };
        if members.has_counts && !members.has_content {
            self.give_back(line, &members);
            self.release(out);
            // An `id:` or `event:` before it still needs its end.
            self.drops_line_ends = opens_event;
            return;
        }
        self.release(out);
        self.pass_tokens(line, &members, out);
    }

    fn pass_line_end(&mut self, end: &[u8], out: &mut Vec<u8>) {
        match &mut self.finishing {
            _ if self.drops_line_ends => {}
            Some(event) if event.bytes.len() < event.longest => event.bytes.extend_from_slice(end),
            _ => {
                self.release(out);
                out.extend_from_slice(end);
            }
        }
    }

    fn pass_tokens(&mut self, line: &[u8], members: &Members, out: &mut Vec<u8>) {
        let UsageRemoval { only_adds_event, is_continuous } = self.removal;
        self.is_forced = members.has_counts && !members.finishes && !is_continuous;
        // llama.cpp ends a completion with usage and timings, asked or not.
        let [_, timings] = &members.on_last_event;
        let stays = only_adds_event || self.is_forced || members.has_counts && timings.is_some();
        let cut = members.usage.clone().filter(|_| !stays).unwrap_or_default();
        let kept = [&line[..cut.start], &line[cut.end..]];
        if !members.finishes || timings.is_some() {
            return kept.iter().for_each(|part| out.extend_from_slice(part));
        }
        let bytes = kept.concat();
        self.finishing = Some(Finishing {
            closing_brace: members.closing_brace - cut.len(),
            longest: bytes.len() - 1 + EVENT_END.len(),
            has: members.on_last_event.each_ref().map(Option::is_some),
            bytes,
        });
    }

    /// Returns to the finishing event what it lost to the usage event in `line`.
    fn give_back(&mut self, line: &[u8], members: &Members) {
        let Some(Finishing { bytes, closing_brace, has, .. }) = &mut self.finishing else { return };
        for (span, _) in members.on_last_event.iter().zip(has).filter(|(_, has)| !**has).rev() {
            let Some(span) = span.clone() else { continue };
            let member = &line[span];
            let comma = if member.trim_ascii_start().starts_with(b",") { "" } else { "," };
            bytes.splice(
                *closing_brace..*closing_brace,
                comma.bytes().chain(member.iter().copied()),
            );
        }
    }
}

impl Members {
    fn of(line: &[u8]) -> json::Result<Self> {
        const DATA: usize = "data:".len();
        let mut found = Self::default();
        Cursor::document(&line[DATA..], |cursor| {
            cursor.peek()?;
            let first = DATA + cursor.offset() + 1;
            let mut start = first;
            cursor.object(|cursor, key| {
                let value = match key {
                    b"choices" => found.read_choices(cursor).map(|()| &[][..])?,
                    _ => cursor.raw()?,
                };
                let end = DATA + cursor.offset();
                let span = mem::replace(&mut start, end)..end;
                if key == b"usage" {
                    found.has_counts = value != b"null";
                    // A first member goes with the comma after it.
                    let after = line[end..].trim_ascii_start().strip_prefix(b",");
                    let after = after.filter(|_| span.start == first).map(<[u8]>::trim_ascii_start);
                    found.usage =
                        Some(span.start..after.map_or(end, |rest| line.len() - rest.len()));
                } else if value == b"null" {
                    // It tells the client nothing.
                } else if let Some(at) = ON_LAST_EVENT.iter().position(|&name| name == key) {
                    found.on_last_event[at] = Some(span);
                } else {
                    found.has_content |= key == b"error";
                }
                Ok(())
            })?;
            found.closing_brace = DATA + cursor.offset() - 1;
            Ok(())
        })?;
        Ok(found)
    }

    fn read_choices(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        cursor.array(|cursor| {
            self.has_content = true;
            cursor.object(|cursor, key| {
                let value = cursor.raw()?;
                self.finishes |= key == b"finish_reason" && !matches!(value, b"null" | b"\"\"");
                Ok(())
            })
        })
    }
}

#[cfg(test)]
mod tests;
