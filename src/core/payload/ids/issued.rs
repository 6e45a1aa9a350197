//! Finds the ids in a reply as it passes, whether that is a document or a stream of events.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::{Id, IdKind, MAX_ID_BYTES, NamedIds, is_id_byte, is_tool_call_key};

const MAX_IDS: usize = 64;
const MAX_KEY_BYTES: usize = 40;
/// The longest member that is found, with room for its punctuation and white space.
const MAX_MEMBER_BYTES: usize = MAX_KEY_BYTES + MAX_ID_BYTES + 16;
/// A generation's id matters while it runs, so one that comes this late is not waited for.
const GENERATION_BYTES: usize = 16 << 10;

/// A quote inside a JSON string is escaped, so generated text never has this.
static KEY_END: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(br#"id""#));

#[derive(Debug)]
pub struct IdScanner {
    /// The kind of the reply's first id.
    kind: IdKind,
    /// A reply echoes some of its request, such as metadata, and that is not the server's.
    echoes: NamedIds,
    found: Vec<Id>,
    /// The end of what has passed, in which a member may have begun.
    tail: Vec<u8>,
    bytes_read: usize,
}

impl IdScanner {
    pub fn new(kind: IdKind, echoes: NamedIds) -> Self {
        Self { kind, echoes, found: Vec::new(), tail: Vec::new(), bytes_read: 0 }
    }

    pub fn is_done(&self) -> bool {
        match self.kind {
            IdKind::Generation => !self.found.is_empty() || self.bytes_read >= GENERATION_BYTES,
            _ => self.found.len() >= MAX_IDS,
        }
    }

    /// Calls `issue` once for each id, with the chunk that completes it.
    pub fn feed(&mut self, chunk: &[u8], mut issue: impl FnMut(Id, IdKind)) {
        let mut seam = std::mem::take(&mut self.tail);
        if !seam.is_empty() {
            seam.extend(&chunk[..chunk.len().min(MAX_MEMBER_BYTES)]);
            self.scan(&seam, &mut issue);
        }
        let has_seen_all = !seam.is_empty() && chunk.len() <= MAX_MEMBER_BYTES;
        if !has_seen_all {
            self.scan(chunk, &mut issue);
        }
        let passed = if has_seen_all { &seam } else { chunk };
        self.bytes_read += chunk.len();
        // SGLang answers `/open_session` with the id alone, as a string.
        if passed.len() == self.bytes_read
            && let Some(id) = quoted_id(passed)
        {
            self.note(id, true, &mut issue);
        }
        if !self.is_done() {
            self.tail = passed[passed.len().saturating_sub(MAX_MEMBER_BYTES)..].to_vec();
        }
    }

    fn scan(&mut self, text: &[u8], issue: &mut impl FnMut(Id, IdKind)) {
        for at in KEY_END.find_iter(text) {
            if self.is_done() {
                return;
            }
            let (before, after) = text.split_at(at + "id".len());
            let before = &before[before.len().saturating_sub(MAX_KEY_BYTES)..];
            let Some(quote) = memchr::memrchr(b'"', before) else { continue };
            let key = &before[quote + 1..];
            let value = after[1..].trim_ascii_start().strip_prefix(b":");
            if (key == b"id" || key.ends_with(b"_id") && !is_tool_call_key(key))
                && let Some(id) = value.and_then(quoted_id)
            {
                self.note(id, key == b"id", issue);
            }
        }
    }

    /// A client may choose the id of what it creates, so the reply's own id is never an echo.
    fn note(&mut self, id: Id, may_be_own: bool, issue: &mut impl FnMut(Id, IdKind)) {
        let is_first = self.found.is_empty();
        let is_echo = || !(is_first && may_be_own) && self.echoes.iter().any(|named| named == id);
        if !self.found.contains(&id) && !is_echo() {
            self.found.push(id);
            issue(id, if is_first { self.kind } else { IdKind::Part });
        }
    }
}

/// The id in the string with which `text` begins.
fn quoted_id(text: &[u8]) -> Option<Id> {
    let text = text.trim_ascii_start().strip_prefix(b"\"")?;
    let length = text.iter().take(MAX_ID_BYTES).take_while(|byte| is_id_byte(byte)).count();
    Id::of(&text[..length]).filter(|_| text.get(length) == Some(&b'"'))
}
