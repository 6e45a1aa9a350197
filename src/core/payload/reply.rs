//! Follows a reply as it passes: its first token, its usage, and a model name to restore.

use super::{
    ReplyError,
    document::DocumentReader,
    events::EventReader,
    usage::{Tally, Usage},
    usage_remover::{UsageRemoval, UsageRemover},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// Server-sent events.
    Events,
    /// One JSON document.
    Document,
    /// Anything else, compressed replies included; it passes unread.
    Opaque,
}

impl Framing {
    /// The framing that a content type implies, if any.
    pub fn of_content_type(content_type: &str) -> Option<Self> {
        let content_type = content_type.to_ascii_lowercase();
        if content_type.contains("text/event-stream") {
            Some(Self::Events)
        } else {
            content_type.contains("json").then_some(Self::Document)
        }
    }
}

/// A model rewrite to undo.
#[derive(Clone, Debug)]
pub struct Rename {
    pub(super) target: String,
    pub(super) original_json: String,
}

impl Rename {
    pub fn new(original: &str, target: &str) -> Self {
        let original_json = serde_json::Value::from(original).to_string();
        Self { target: target.to_owned(), original_json }
    }
}

#[derive(Debug, Default)]
pub(super) struct Findings {
    pub tally: Tally,
    pub has_output: bool,
    pub has_last_event: bool,
    pub has_finish_reason: bool,
    pub data_events: u64,
    pub error: Option<ReplyError>,
}

#[derive(Debug)]
enum Reader {
    Events(EventReader),
    Document(DocumentReader),
    Opaque,
}

#[derive(Debug)]
pub struct ReplyReader {
    reader: Reader,
    findings: Findings,
}

impl ReplyReader {
    pub fn new(framing: Framing, rename: Option<Rename>) -> Self {
        let reader = match framing {
            Framing::Events => Reader::Events(EventReader::new(rename)),
            Framing::Document => Reader::Document(DocumentReader::new(rename)),
            Framing::Opaque => Reader::Opaque,
        };
        Self { reader, findings: Findings::default() }
    }

    /// Has usage that the client did not ask for taken out of a stream.
    pub fn remove_usage(&mut self, removal: UsageRemoval) {
        if let Reader::Events(reader) = &mut self.reader {
            reader.remover = Some(Box::new(UsageRemover::new(removal)));
        }
    }

    /// Reads a chunk. If the reply is being edited, returns what to send in its place.
    pub fn feed(&mut self, chunk: &[u8], is_last: bool) -> Option<Vec<u8>> {
        match &mut self.reader {
            Reader::Events(reader) => reader.feed(chunk, is_last, &mut self.findings),
            Reader::Document(reader) => reader.feed(chunk, is_last, &mut self.findings),
            Reader::Opaque => None,
        }
    }

    /// The buffered bytes of an unfinished event line. A document buffers too little to count.
    pub fn held_bytes(&self) -> usize {
        if let Reader::Events(reader) = &self.reader { reader.held_bytes() } else { 0 }
    }

    /// Turns buffering off for the next chunk, so a line that it leaves unfinished passes unread.
    pub fn hold_nothing_once(&mut self) {
        if let Reader::Events(reader) = &mut self.reader {
            reader.next_limit = 0;
        }
    }

    pub fn is_streamed(&self) -> bool {
        matches!(self.reader, Reader::Events(_))
    }

    /// Whether a streamed event has carried generated output.
    pub fn has_output(&self) -> bool {
        self.findings.has_output
    }

    /// Whether the event that closes the stream has passed. Clients may hang up on seeing it.
    pub fn has_last_event(&self) -> bool {
        self.findings.has_last_event
    }

    /// Whether the stream has said in any way that the output is whole.
    pub fn has_ending(&self) -> bool {
        self.has_last_event() || self.findings.has_finish_reason
    }

    /// The number of events so far that carry data, which keep-alives do not.
    pub fn data_events(&self) -> u64 {
        self.findings.data_events
    }

    pub fn error(&self) -> Option<ReplyError> {
        self.findings.error
    }

    pub fn usage(&self) -> Option<Usage> {
        self.findings.tally.usage()
    }
}

#[cfg(test)]
mod tests;
