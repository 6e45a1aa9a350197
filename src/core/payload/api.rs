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
    /// SGLang's own API, for text or token ids.
    SglangGenerate,
    /// Ollama's chat and completions, which stream unless they are told not to.
    Ollama,
    /// Any other route that runs a model on a prompt.
    OtherPrompt,
    /// A route that names a model, but leaves no prompt in its cache.
    ModelOnly,
    /// A path that is not listed. Only a `model` tells that its body is for a model at all.
    Unlisted,
    /// The gateway gave no path, so any field that holds a prompt in some API is read.
    #[default]
    Unnamed,
}

/// The parser plugin that claims a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Parser {
    OpenAi,
    Anthropic,
    VllmHttp,
    SglangHttp,
    Passthrough,
}

/// Each route's path suffix. A suffix comes before any shorter one that it ends with.
#[rustfmt::skip]
const ROUTES: &[(&str, Api, Parser)] = {
    use {Api::*, Parser::*};
    &[
        ("/chat/completions", Chat, OpenAi),
        ("/completions", Completions, OpenAi),
        ("/responses", Responses, OpenAi),
        ("/embeddings", Embeddings, OpenAi),
        ("/messages", Messages, Anthropic),
        ("/chat/completions/render", Chat, OpenAi),
        ("/completions/render", Completions, OpenAi),
        ("/conversations", Conversations, OpenAi),
        ("/images/generations", Images, OpenAi),
        ("/inference/v1/generate", Generate, VllmHttp),
        ("/api/chat", Ollama, Passthrough),
        ("/api/generate", Ollama, Passthrough),
        ("/generate", SglangGenerate, SglangHttp),
        ("/encode", SglangGenerate, Passthrough),

        ("/audio/speech", OtherPrompt, OpenAi),
        ("/chat/completions/batch", OtherPrompt, Passthrough),
        ("/classify", OtherPrompt, Passthrough),
        ("/completion", OtherPrompt, Passthrough),
        ("/decisions", OtherPrompt, Passthrough),
        ("/embed", OtherPrompt, Passthrough),
        ("/embedding", OtherPrompt, Passthrough),
        ("/generative_scoring", OtherPrompt, Passthrough),
        ("/infill", OtherPrompt, Passthrough),
        ("/invocations", OtherPrompt, Passthrough),
        ("/pooling", OtherPrompt, Passthrough),
        ("/rerank", OtherPrompt, Passthrough),
        ("/reranking", OtherPrompt, Passthrough),
        ("/score", OtherPrompt, Passthrough),
        ("/systemone", OtherPrompt, Passthrough),
        ("/v2/chat", OtherPrompt, Passthrough),
        ("/vertex_generate", SglangGenerate, Passthrough),

        ("/messages/count_tokens", ModelOnly, Anthropic),
        ("/messages/render", ModelOnly, Anthropic),
        ("/images/edits", ModelOnly, OpenAi),
        ("/api/show", ModelOnly, Passthrough),
        ("/apply-template", ModelOnly, Passthrough),
        ("/audio/transcriptions", ModelOnly, Passthrough),
        ("/audio/translations", ModelOnly, Passthrough),
        ("/completions/derender", ModelOnly, Passthrough),
        ("/detokenize", ModelOnly, Passthrough),
        ("/input_tokens", ModelOnly, Passthrough),
        ("/responses/render", ModelOnly, Passthrough),
        ("/tokenize", ModelOnly, Passthrough),
        ("/videos", ModelOnly, Passthrough),
    ]
};

/// The APIs that are read, grouped as upstream's parser plugins group them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Parsers {
    pub openai: bool,
    pub anthropic: bool,
    pub vllm_http: bool,
    pub sglang_http: bool,
    /// Any other path is routed, instead of being refused.
    pub passthrough: bool,
}

/// How the bodies on a path are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub api: Api,
    /// Whether a body that is malformed or past a limit is refused. Otherwise it passes as it is.
    pub is_strict: bool,
    /// Whether its streams carry usage when `stream_options` asks for it.
    pub takes_stream_options: bool,
}

impl Parsers {
    pub const DEFAULT: Self = Self {
        openai: true,
        anthropic: true,
        vllm_http: true,
        sglang_http: false,
        passthrough: true,
    };

    /// `None` if the config reads no bodies.
    pub fn route_of(self, path: Option<&str>) -> Option<Route> {
        if !(self.openai || self.anthropic || self.vllm_http || self.sglang_http) {
            return None;
        }
        let Some(path) = path else {
            return Some(Route { api: Api::Unnamed, is_strict: true, takes_stream_options: false });
        };
        let (suffix, api, parser) = listed(path);
        let takes_stream_options = matches!(
            suffix,
            "/chat/completions" | "/completions" | "/inference/v1/generate" | "/invocations"
        );
        Some(Route { api, is_strict: api.is_main() && self.has(parser), takes_stream_options })
    }

    pub fn accepts(self, path: Option<&str>) -> bool {
        self.passthrough || path.is_none_or(|path| self.has(listed(path).2))
    }

    fn has(self, parser: Parser) -> bool {
        match parser {
            Parser::OpenAi => self.openai,
            Parser::Anthropic => self.anthropic,
            Parser::VllmHttp => self.vllm_http,
            Parser::SglangHttp => self.sglang_http,
            Parser::Passthrough => self.passthrough,
        }
    }
}

/// Matches a path by its trailing segments, since gateways mount the APIs under any prefix.
fn listed(path: &str) -> (&'static str, Api, Parser) {
    let path = bare(path);
    let found = ROUTES.iter().find(|(suffix, ..)| path.ends_with(suffix));
    found.copied().unwrap_or(("", Api::Unlisted, Parser::Passthrough))
}

fn bare(path: &str) -> &str {
    path.split_once('?').map_or(path, |(path, _)| path).trim_end_matches('/')
}

impl Api {
    pub fn of_path(path: &str) -> Self {
        listed(path).1
    }

    /// Whether its requests and replies are known to be JSON, whatever their content type says.
    pub fn is_main(self) -> bool {
        use Api::*;
        !matches!(self, SglangGenerate | Ollama | OtherPrompt | ModelOnly | Unlisted)
    }

    pub fn has_prompt(self) -> bool {
        !matches!(self, Self::ModelOnly | Self::Unlisted)
    }

    /// Whether its server may keep what it makes, for later requests to name.
    pub fn may_store(self) -> bool {
        use Api::*;
        matches!(self, Responses | Conversations | Images | ModelOnly | Unlisted | Unnamed)
    }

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
            (Unnamed, b"input_ids") => Some(Section::Turns),
            (Unnamed, _) => [Chat, Completions, Responses, Messages, Conversations, Generate]
                .iter()
                .find_map(|api| api.section_of(key)),
            (Ollama | OtherPrompt, _) => other_section_of(key),
            // TGI and vLLM's demo server have this path too, with the last two names.
            (SglangGenerate, b"text" | b"input_ids" | b"instances" | b"inputs" | b"prompt") => {
                Some(Section::Turns)
            }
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

/// The prompt's fields in all the lesser APIs. What a series of requests shares comes first.
fn other_section_of(key: &[u8]) -> Option<Section> {
    match key {
        b"tools" | b"input_extra" => Some(Section::Tools),
        b"system" | b"instruction" | b"instructions" | b"query" | b"queries" | b"text_1"
        | b"data_1" | b"input_prefix" | b"state" | b"context" => Some(Section::System),
        b"prompt" | b"messages" | b"input" | b"inputs" | b"input_ids" | b"text" | b"texts"
        | b"content" | b"documents" | b"items" | b"text_2" | b"data_2" | b"input_suffix" => {
            Some(Section::Turns)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_match_by_whole_trailing_segments() {
        for (path, api) in [
            ("/v1/completions", Api::Completions),
            ("/team/v1/chat/completions?api-version=1", Api::Chat),
            ("/v1/messages/", Api::Messages),
            ("/embeddings", Api::Embeddings),
            ("/foo-completions", Api::Unlisted),
            ("/v1/rerank?next=/v1/completions", Api::OtherPrompt),
            ("/v1/responses/resp_1/cancel", Api::Unlisted),
            ("/v1/messages/count_tokens", Api::ModelOnly),
            ("", Api::Unlisted),
        ] {
            assert_eq!(Api::of_path(path), api, "{path}");
        }
    }

    #[test]
    fn no_route_is_hidden_by_an_earlier_one() {
        ROUTES.iter().for_each(|route| assert_eq!(listed(route.0), *route));
    }
}
