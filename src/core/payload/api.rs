//! Which API a path belongs to, and which fields hold its prompt.

use super::prompt::Section;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Api {
    Completions,
    Chat,
    Responses,
    Embeddings,
    Messages,
    Conversations,
    Images,
    /// vLLM's own API for token ids.
    Generate,
    /// The gateway gave no path, so any field that holds a prompt in some API is read.
    #[default]
    Unnamed,
}

/// Each API's path suffix. A suffix comes before any shorter one that it ends with.
const SUFFIXES: &[(&str, Api)] = &[
    ("/chat/completions", Api::Chat),
    ("/completions", Api::Completions),
    ("/responses", Api::Responses),
    ("/embeddings", Api::Embeddings),
    ("/messages", Api::Messages),
    ("/chat/completions/render", Api::Chat),
    ("/completions/render", Api::Completions),
    ("/conversations", Api::Conversations),
    ("/images/generations", Api::Images),
    ("/inference/v1/generate", Api::Generate),
];

/// The APIs that are read, grouped as upstream's parser plugins group them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Parsers {
    pub openai: bool,
    pub anthropic: bool,
    pub vllm_http: bool,
    /// Any other path is routed unread, instead of being refused.
    pub passthrough: bool,
}

impl Parsers {
    pub const ALL: Self =
        Self { openai: true, anthropic: true, vllm_http: true, passthrough: true };

    /// The API of a path, by its trailing segments, since gateways mount the APIs under any prefix.
    pub fn api_of(self, path: Option<&str>) -> Option<Api> {
        let Some(path) = path else {
            return (self.openai || self.anthropic || self.vllm_http).then_some(Api::Unnamed);
        };
        let &(_, api) = SUFFIXES.iter().find(|(suffix, _)| bare(path).ends_with(suffix))?;
        let is_read = match api {
            Api::Messages => self.anthropic,
            Api::Generate => self.vllm_http,
            _ => self.openai,
        };
        is_read.then_some(api)
    }

    pub fn accepts(self, path: Option<&str>) -> bool {
        let counts_tokens = |path| self.anthropic && bare(path).ends_with("/messages/count_tokens");
        self.passthrough || self.api_of(path).is_some() || path.is_none_or(counts_tokens)
    }
}

fn bare(path: &str) -> &str {
    path.split_once('?').map_or(path, |(path, _)| path).trim_end_matches('/')
}

impl Api {
    /// Whether a good reply holds generated tokens.
    pub fn generates(self) -> bool {
        matches!(self, Self::Completions | Self::Chat | Self::Responses | Self::Messages)
    }

    /// The API that a body is meant for, as far as the top-level field `key` tells.
    pub(super) fn refined_by(self, key: &[u8]) -> Self {
        use Api::*;
        match (self, key) {
            (Unnamed, b"prompt") => Completions,
            (Unnamed | Responses, b"messages") => Chat,
            (Unnamed | Chat, b"system") => Messages,
            (Unnamed, b"instructions" | b"max_output_tokens" | b"reasoning") => Responses,
            _ => self,
        }
    }

    /// Where the top-level field `key` goes in the rendered prompt, if it is part of it.
    pub(super) fn section_of(self, key: &[u8]) -> Option<Section> {
        use Api::*;
        match (self, key) {
            (Unnamed, _) => SUFFIXES.iter().find_map(|(_, api)| api.section_of(key)),
            (Chat | Responses | Messages, b"tools") | (Chat, b"documents") => Some(Section::Tools),
            (Responses, b"instructions") | (Messages, b"system") => Some(Section::System),
            (Completions | Images, b"prompt")
            | (Conversations, b"items")
            | (Generate, b"token_ids")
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
            assert_eq!(Parsers::ALL.api_of(Some(path)), api, "{path}");
        }
    }
}
