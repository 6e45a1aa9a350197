//! Which API a path belongs to, and which fields hold its prompt.

use super::prompt::Section;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Completions,
    Chat,
    Responses,
    Embeddings,
    Messages,
}

/// A suffix comes before any shorter one that it ends with.
const SUFFIXES: &[(&str, Api)] = &[
    ("/chat/completions", Api::Chat),
    ("/completions", Api::Completions),
    ("/responses", Api::Responses),
    ("/embeddings", Api::Embeddings),
    ("/messages", Api::Messages),
];

impl Api {
    /// Matches whole trailing segments, since gateways mount the APIs under any prefix.
    pub fn of_path(path: &str) -> Option<Self> {
        let path = path.split('?').next()?.trim_end_matches('/');
        let (_, api) = SUFFIXES.iter().find(|(suffix, _)| path.ends_with(suffix))?;
        Some(*api)
    }

    /// Where the top-level field `key` goes in the rendered prompt, if it is part of it.
    pub(super) fn section_of(self, key: &[u8]) -> Option<Section> {
        use Api::*;
        match (self, key) {
            (Chat | Responses | Messages, b"tools") | (Chat, b"documents") => Some(Section::Tools),
            (Responses, b"instructions") | (Messages, b"system") => Some(Section::System),
            (Completions, b"prompt")
            | (Chat | Messages | Embeddings, b"messages")
            | (Responses | Embeddings, b"input") => Some(Section::Turns),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_match_by_whole_trailing_segments() {
        for (path, api) in [
            ("/v1/completions", Some(Api::Completions)),
            ("/team/v1/chat/completions?api-version=1", Some(Api::Chat)),
            ("/v1/messages/", Some(Api::Messages)),
            ("/v1/responses", Some(Api::Responses)),
            ("/embeddings", Some(Api::Embeddings)),
            ("/foo-completions", None),
            ("/v1/rerank?next=/v1/completions", None),
            ("/v1/responses/resp_1/cancel", None),
            ("/v1/messages/count_tokens", None),
            ("", None),
        ] {
            assert_eq!(Api::of_path(path), api, "{path}");
        }
    }
}
