//! The ids that servers issue in replies, and that later requests name.

mod issued;
mod named;
#[cfg(test)]
mod tests;

pub use issued::IdScanner;
pub use named::NamedIds;
use twox_hash::XxHash3_64;

const MIN_ID_BYTES: usize = 4;
const MAX_ID_BYTES: usize = 200;
/// Text this long may be an id even if it has only letters.
const RANDOM_WORD_BYTES: usize = 16;

/// The hash of an id. Replicas share it, so it must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(pub u64);

/// Each kind is remembered apart, so that the plentiful ones cannot push out the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdKind {
    /// What a server keeps: a response, conversation, session, file or job.
    Object,
    /// Any further id in an object's reply, such as an output item's.
    Part,
    /// A chat or completion, which a client names only to abort or fetch it.
    Generation,
}

impl Id {
    /// `None` for text that is too short, too long or too much like a word to be an id.
    pub fn of(text: &[u8]) -> Option<Self> {
        let is_id = (MIN_ID_BYTES..=MAX_ID_BYTES).contains(&text.len())
            && text.iter().all(is_id_byte)
            && (text.len() >= RANDOM_WORD_BYTES || !text.iter().all(u8::is_ascii_alphabetic));
        is_id.then(|| Self(XxHash3_64::oneshot(text)))
    }
}

fn is_id_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.:=+@".contains(byte)
}

/// A tool call's id pairs two messages of a history, and no server keeps anything under it.
fn is_tool_call_key(key: &[u8]) -> bool {
    key.ends_with(b"call_id") || key == b"tool_use_id"
}
