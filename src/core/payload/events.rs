//! Reads server-sent events line by line, however the chunks are cut.

use std::{mem, ops::Range, sync::LazyLock};

use memchr::memmem::Finder;

use super::{
    Rename,
    json::{self, Cursor, Kind},
    reply::Findings,
};

/// A longer line passes unread. `response.completed` repeats the whole answer on one line.
pub(super) const MAX_LINE_BYTES: usize = 8 << 20;

static USAGE_KEYS: LazyLock<[Finder<'static>; 2]> =
    LazyLock::new(|| [Finder::new(br#""usage""#), Finder::new(br#""timings""#)]);

#[derive(Debug)]
pub(super) struct EventReader {
    rename: Option<Rename>,
    /// The unfinished line. It is held back if there is a rename, and otherwise only a copy.
    partial: Vec<u8>,
    is_skipping_line: bool,
    /// How long an unfinished line may be after the next chunk.
    pub next_limit: usize,
}

impl EventReader {
    pub fn new(rename: Option<Rename>) -> Self {
        Self { rename, partial: Vec::new(), is_skipping_line: false, next_limit: MAX_LINE_BYTES }
    }

    pub fn held_bytes(&self) -> usize {
        self.partial.len()
    }

    pub fn feed(&mut self, chunk: &[u8], is_last: bool, found: &mut Findings) -> Option<Vec<u8>> {
        let mut out = self.rename.as_ref().map(|_| Vec::with_capacity(chunk.len() + 32));
        let limit = mem::replace(&mut self.next_limit, MAX_LINE_BYTES);
        let mut rest = chunk;
        while let Some(end) = memchr::memchr2(b'\n', b'\r', rest) {
            let (tail, after) = rest.split_at(end + 1);
            self.end_line(tail, found, &mut out);
            rest = after;
        }
        if is_last {
            self.end_line(rest, found, &mut out);
        } else if self.is_skipping_line || self.partial.len() + rest.len() > limit {
            self.is_skipping_line = true;
            emit(&mut out, &mem::take(&mut self.partial));
            emit(&mut out, rest);
        } else {
            self.partial.extend_from_slice(rest);
        }
        out
    }

    fn end_line(&mut self, tail: &[u8], found: &mut Findings, out: &mut Option<Vec<u8>>) {
        if mem::take(&mut self.is_skipping_line) {
            emit(out, tail);
        } else if self.partial.is_empty() {
            self.read_line(tail, found, out);
        } else {
            let mut line = mem::take(&mut self.partial);
            line.extend_from_slice(tail);
            self.read_line(&line, found, out);
        }
    }

    fn read_line(&self, line: &[u8], found: &mut Findings, out: &mut Option<Vec<u8>>) {
        const DATA: &[u8] = b"data:";
        let Some(data) = line.strip_prefix(DATA) else {
            return emit(out, line);
        };
        let mut event = Event { found, rename: self.rename.as_ref(), renamed: None };
        if data.trim_ascii() == b"[DONE]" {
            event.found.has_last_event = true;
        } else if !event.found.has_output || event.rename.is_some() || may_hold_usage(data) {
            // An invalid event is passed on for the client to deal with.
            let _ = Cursor::document(data, |cursor| event.read(cursor));
        }
        match (event.renamed, event.rename) {
            (Some(span), Some(rename)) => {
                emit(out, &line[..DATA.len() + span.start]);
                emit(out, rename.original_json.as_bytes());
                emit(out, &data[span.end..]);
            }
            _ => emit(out, line),
        }
    }
}

pub(super) fn emit(out: &mut Option<Vec<u8>>, bytes: &[u8]) {
    if let Some(out) = out {
        out.extend_from_slice(bytes);
    }
}

/// A cheap test that saves parsing ordinary token events, including those with `"usage":null`.
fn may_hold_usage(data: &[u8]) -> bool {
    USAGE_KEYS.iter().any(|key| {
        key.find_iter(data).any(|at| {
            let after_key = data[at + key.needle().len()..].trim_ascii_start();
            after_key.strip_prefix(b":").is_some_and(|v| v.trim_ascii_start().starts_with(b"{"))
        })
    })
}

struct Event<'a> {
    found: &'a mut Findings,
    rename: Option<&'a Rename>,
    renamed: Option<Range<usize>>,
}

impl Event<'_> {
    fn read(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        cursor.object(|cursor, key| match key {
            b"type" => cursor.string().map(|kind| self.note_type(&kind.unwrap_or_default())),
            b"choices" => cursor.array(|cursor| self.read_choice(cursor)),
            b"response" | b"message" => cursor.object(|cursor, key| self.read_summary(cursor, key)),
            _ => self.read_summary(cursor, key),
        })
    }

    fn note_type(&mut self, kind: &[u8]) {
        self.found.has_last_event |=
            matches!(kind, b"response.completed" | b"response.incomplete" | b"message_delta");
        self.found.has_output |= kind == b"content_block_delta" || kind.ends_with(b".delta");
    }

    fn read_summary(&mut self, cursor: &mut Cursor, key: &[u8]) -> json::Result<()> {
        match (key, self.rename) {
            (b"usage", _) => self.found.tally.read_usage(cursor),
            (b"timings", _) => self.found.tally.read_timings(cursor),
            (b"model", Some(rename)) => {
                let (span, name) = cursor.spanned(Cursor::string)?;
                if name.as_deref() == Some(rename.target.as_bytes()) {
                    self.renamed = Some(span);
                }
                Ok(())
            }
            _ => cursor.skip(),
        }
    }

    fn read_choice(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        cursor.object(|cursor, key| match key {
            b"text" => self.note_output(cursor),
            b"delta" => cursor.object(|cursor, key| match key {
                b"role" => cursor.skip(),
                _ => self.note_output(cursor),
            }),
            _ => cursor.skip(),
        })
    }

    fn note_output(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        let is_scalar = matches!(cursor.peek()?, Kind::Word | Kind::Number);
        let is_empty = matches!(cursor.raw()?, b"\"\"" | b"[]" | b"{}");
        self.found.has_output |= !is_scalar && !is_empty;
        Ok(())
    }
}
