//! Reads server-sent events line by line, however the chunks are cut.

use std::{mem, ops::Range, sync::LazyLock};

use memchr::memmem::Finder;

use super::{
    Rename, ReplyError,
    json::{self, Cursor, Kind},
    reply::Findings,
    usage_remover::UsageRemover,
};

/// A longer line passes unread. `response.completed` repeats the whole answer on one line.
pub(super) const MAX_LINE_BYTES: usize = 8 << 20;

/// Only a keep-alive, or an event that ends a stream, is shorter than this.
const PING_BYTES: usize = 32;

static USAGE_KEYS: LazyLock<[Finder<'static>; 2]> =
    LazyLock::new(|| [Finder::new(br#""usage""#), Finder::new(br#""timings""#)]);
static FINISH_REASON: LazyLock<Finder<'static>> =
    LazyLock::new(|| Finder::new(br#""finish_reason""#));
static ERROR_MARKS: LazyLock<[Finder<'static>; 2]> =
    LazyLock::new(|| [Finder::new(br#""error""#), Finder::new(br#".failed""#)]);

#[derive(Debug)]
pub(super) struct EventReader {
    rename: Option<Rename>,
    pub remover: Option<Box<UsageRemover>>,
    /// The unfinished line. It is held back if lines are edited, and otherwise only a copy.
    partial: Vec<u8>,
    is_skipping_line: bool,
    /// Whether the event's name is `error`, so that its data is the error itself.
    is_error_event: bool,
    /// How long an unfinished line may be after the next chunk.
    pub next_limit: usize,
}

impl EventReader {
    pub fn new(rename: Option<Rename>) -> Self {
        let (partial, next_limit) = (Vec::new(), MAX_LINE_BYTES);
        Self {
            rename,
            remover: None,
            partial,
            is_skipping_line: false,
            is_error_event: false,
            next_limit,
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.partial.len() + self.remover.as_ref().map_or(0, |remover| remover.held_bytes())
    }

    pub fn feed(&mut self, chunk: &[u8], is_last: bool, found: &mut Findings) -> Option<Vec<u8>> {
        let edits = self.rename.is_some() || self.remover.is_some();
        let mut out = edits.then(|| Vec::with_capacity(chunk.len() + 32));
        let limit = mem::replace(&mut self.next_limit, MAX_LINE_BYTES);
        let mut rest = chunk;
        while let Some(end) = memchr::memchr2(b'\n', b'\r', rest) {
            let (tail, after) = rest.split_at(end + 1);
            self.end_line(tail, found, &mut out);
            rest = after;
        }
        if is_last {
            self.end_line(rest, found, &mut out);
            self.release(&mut out);
        } else if self.is_skipping_line || self.held_bytes() + rest.len() > limit {
            self.is_skipping_line |= !(self.partial.is_empty() && rest.is_empty());
            self.release(&mut out);
            emit(&mut out, &mem::take(&mut self.partial));
            emit(&mut out, rest);
        } else {
            self.partial.extend_from_slice(rest);
        }
        out
    }

    fn release(&mut self, out: &mut Option<Vec<u8>>) {
        if let (Some(remover), Some(out)) = (&mut self.remover, out) {
            remover.release(out);
        }
    }

    fn send(&mut self, line: &[u8], out: &mut Option<Vec<u8>>) {
        match (&mut self.remover, out) {
            (Some(remover), Some(out)) => remover.pass(line, out),
            (_, out) => emit(out, line),
        }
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

    fn read_line(&mut self, line: &[u8], found: &mut Findings, out: &mut Option<Vec<u8>>) {
        const DATA: &[u8] = b"data:";
        let Some(data) = line.strip_prefix(DATA) else {
            if let Some(name) = line.strip_prefix(b"event:") {
                self.is_error_event = name.trim_ascii() == b"error";
            } else if let Some(error) = line.strip_prefix(b"error:") {
                note_error(error, found);
            }
            return self.send(line, out);
        };
        if mem::take(&mut self.is_error_event) {
            note_error(data, found);
        }
        let mut event = Event::new(found, self.rename.as_ref());
        if data.trim_ascii() == b"[DONE]" {
            event.found.has_last_event = true;
        } else if !event.found.has_output || event.rename.is_some() || is_worth_parsing(data) {
            // An invalid event is passed on for the client to deal with.
            let _ = Cursor::document(data, |cursor| event.read(cursor));
        }
        event.found.data_events += u64::from(!event.is_ping);
        if event.has_failed {
            note_error(data, event.found);
        }
        match (event.renamed, event.rename) {
            (Some(span), Some(rename)) => {
                let (before, after) = (&line[..DATA.len() + span.start], &data[span.end..]);
                self.send(&[before, rename.original_json.as_bytes(), after].concat(), out);
            }
            _ => self.send(line, out),
        }
    }
}

pub(super) fn emit(out: &mut Option<Vec<u8>>, bytes: &[u8]) {
    if let Some(out) = out {
        out.extend_from_slice(bytes);
    }
}

fn has_value(data: &[u8], key: &Finder) -> bool {
    key.find_iter(data).any(|at| {
        let after_key = data[at + key.needle().len()..].trim_ascii_start();
        after_key.strip_prefix(b":").is_some_and(|v| !v.trim_ascii_start().starts_with(b"n"))
    })
}

/// A cheap test for the events that asking for usage can change.
pub(super) fn may_finish_or_have_usage(data: &[u8]) -> bool {
    let [usage, _] = &*USAGE_KEYS;
    usage.find(data).is_some() || has_value(data, &FINISH_REASON)
}

/// A cheap test that saves parsing ordinary token events, including those with `"usage":null`.
fn is_worth_parsing(data: &[u8]) -> bool {
    let has_value = |key: &Finder| has_value(data, key);
    data.len() < PING_BYTES
        || USAGE_KEYS.iter().any(has_value)
        || has_value(&FINISH_REASON)
        || ERROR_MARKS.iter().any(|mark| mark.find(data).is_some())
}

/// Records an event that is known to be an error. Its code may be in it or beside it.
fn note_error(data: &[u8], found: &mut Findings) {
    fn read(error: &mut ReplyError, cursor: &mut Cursor) -> json::Result<()> {
        cursor.object(|cursor, key| match key {
            b"error" => error.read(cursor).map(drop),
            b"response" => cursor.object(|cursor, key| match key {
                b"error" => error.read(cursor).map(drop),
                _ => cursor.skip(),
            }),
            b"meta_info" => cursor.object(|cursor, key| match key {
                b"finish_reason" => error.read(cursor).map(drop),
                _ => cursor.skip(),
            }),
            _ => error.read_field(cursor, key),
        })
    }
    let error = found.error.get_or_insert_default();
    let _ = Cursor::document(data, |cursor| read(error, cursor));
}

struct Event<'a> {
    found: &'a mut Findings,
    rename: Option<&'a Rename>,
    renamed: Option<Range<usize>>,
    has_failed: bool,
    is_ping: bool,
}

impl<'a> Event<'a> {
    fn new(found: &'a mut Findings, rename: Option<&'a Rename>) -> Self {
        Self { found, rename, renamed: None, has_failed: false, is_ping: false }
    }

    fn read(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        cursor.object(|cursor, key| match key {
            b"type" | b"object" => {
                cursor.string().map(|kind| self.note_type(&kind.unwrap_or_default()))
            }
            b"error" => ReplyError::default().read(cursor).map(|is| self.has_failed |= is),
            b"choices" => cursor.array(|cursor| self.read_choice(cursor)),
            // The engines' own APIs: SGLang's, then llama.cpp's.
            b"text" | b"output_ids" | b"content" => self.note_output(cursor),
            b"meta_info" => self.read_meta_info(cursor),
            b"stop" => cursor.raw().map(|stop| self.found.has_last_event |= stop == b"true"),
            b"response" | b"message" => cursor.object(|cursor, key| self.read_summary(cursor, key)),
            _ => self.read_summary(cursor, key),
        })
    }

    fn note_type(&mut self, kind: &[u8]) {
        self.found.has_last_event |= matches!(
            kind,
            b"response.completed" | b"response.incomplete" | b"message_delta" | b"message_stop"
        );
        self.found.has_output |= kind == b"content_block_delta" || kind.ends_with(b".delta");
        self.has_failed |= matches!(kind, b"error" | b"response.failed");
        self.is_ping |= kind == b"ping";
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

    fn read_meta_info(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        let (info, mut is_finished) = (cursor.raw()?, false);
        Cursor::at_start_of(info).object(|cursor, key| match key {
            b"finish_reason" => cursor.object(|cursor, key| {
                is_finished = true;
                let value = cursor.raw()?;
                self.has_failed |= key == b"type" && value == br#""abort""#;
                Ok(())
            }),
            _ => cursor.skip(),
        })?;
        self.found.has_finish_reason |= is_finished;
        // Until the end, the counts are only those so far.
        if is_finished {
            self.found.tally.read_usage(&mut Cursor::at_start_of(info))
        } else {
            Ok(())
        }
    }

    fn read_choice(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        cursor.object(|cursor, key| match key {
            b"text" | b"token_ids" => self.note_output(cursor),
            b"finish_reason" => cursor.string().map(|reason| {
                self.found.has_finish_reason |= reason.as_ref().is_some_and(|r| !r.is_empty());
                self.has_failed |= matches!(reason.as_deref(), Some(b"error" | b"abort"));
            }),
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
