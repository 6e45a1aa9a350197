//! Picks a few top-level values out of a JSON reply as it passes, without keeping the reply.

use super::{
    Rename, ReplyError, events::emit, json::Cursor, reply::Findings, separators::Separators,
};

/// A longer value passes unread.
const MAX_VALUE_BYTES: usize = 64 << 10;
const MAX_KEY_BYTES: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Position {
    Key,
    Usage,
    Timings,
    /// Ollama's counts.
    InputTokens,
    OutputTokens,
    Error,
    /// The `model` value, which is the only part of a reply that is ever held back.
    Model,
    OtherValue,
}

#[derive(Debug)]
pub(super) struct DocumentReader {
    rename: Option<Rename>,
    separators: Separators,
    position: Position,
    /// The text of the current key or wanted value.
    kept: Vec<u8>,
}

impl DocumentReader {
    pub fn new(rename: Option<Rename>) -> Self {
        let (position, kept) = (Position::OtherValue, Vec::new());
        Self { rename, separators: Separators::default(), position, kept }
    }

    pub fn feed(&mut self, chunk: &[u8], is_last: bool, found: &mut Findings) -> Option<Vec<u8>> {
        let mut out = self.rename.as_ref().map(|_| Vec::with_capacity(chunk.len() + 32));
        let mut rest = chunk;
        while let Some(at) = self.separators.find(rest) {
            self.consume(&rest[..at], &mut out);
            self.pass_separator(rest[at], found, &mut out);
            rest = &rest[at + 1..];
        }
        self.consume(rest, &mut out);
        if is_last {
            self.flush(&mut out);
        }
        out
    }

    fn consume(&mut self, bytes: &[u8], out: &mut Option<Vec<u8>>) {
        let bytes_to_keep = match self.position {
            Position::Key if self.kept.is_empty() => bytes.trim_ascii_start(),
            _ => bytes,
        };
        let limit = if self.position == Position::Key { MAX_KEY_BYTES } else { MAX_VALUE_BYTES };
        if self.kept.len() + bytes_to_keep.len() > limit {
            self.flush(out);
        }
        if self.position != Position::OtherValue {
            self.kept.extend_from_slice(bytes_to_keep);
        }
        if self.position != Position::Model {
            emit(out, bytes);
        }
    }

    fn pass_separator(&mut self, separator: u8, found: &mut Findings, out: &mut Option<Vec<u8>>) {
        let mut next =
            if matches!(separator, b'{' | b',') { Position::Key } else { Position::OtherValue };
        // An invalid value is passed on for the client to deal with.
        match self.position {
            Position::Key if separator == b':' => {
                next = match self.kept.trim_ascii() {
                    br#""usage""# | br#""meta_info""# => Position::Usage,
                    br#""timings""# => Position::Timings,
                    br#""prompt_eval_count""# => Position::InputTokens,
                    br#""eval_count""# => Position::OutputTokens,
                    br#""error""# => Position::Error,
                    br#""model""# if self.rename.is_some() => Position::Model,
                    _ => Position::OtherValue,
                };
            }
            Position::Usage => {
                _ = Cursor::document(&self.kept, |value| found.tally.read_usage(value))
            }
            Position::Timings => {
                _ = Cursor::document(&self.kept, |value| found.tally.read_timings(value))
            }
            Position::InputTokens => {
                _ = Cursor::document(&self.kept, |value| found.tally.read_input(value))
            }
            Position::OutputTokens => {
                _ = Cursor::document(&self.kept, |value| found.tally.read_output(value))
            }
            Position::Error => {
                let mut error = ReplyError::default();
                let is_error = Cursor::document(&self.kept, |value| error.read(value));
                found.error = is_error.is_ok_and(|is_error| is_error).then_some(error);
            }
            Position::Model => self.restore_model(),
            Position::Key | Position::OtherValue => {}
        }
        self.flush(out);
        self.position = next;
        emit(out, &[separator]);
    }

    fn restore_model(&mut self) {
        let value = Cursor::document(&self.kept, |value| value.spanned(Cursor::string));
        if let (Some(rename), Ok((span, Some(name)))) = (&self.rename, value)
            && *name == *rename.target.as_bytes()
        {
            self.kept.splice(span, rename.original_json.bytes());
        }
    }

    /// Stops keeping the current key or value, and releases it if it was held back.
    fn flush(&mut self, out: &mut Option<Vec<u8>>) {
        if self.position == Position::Model {
            emit(out, &self.kept);
        }
        self.kept.clear();
        self.position = Position::OtherValue;
    }
}
