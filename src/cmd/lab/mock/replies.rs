//! The mock's replies, in each API's shape.

use std::time::SystemTime;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::cmd::lab::engine::Token;
use crate::core::payload::Api;

const WORDS: [&str; 8] =
    [" This", " is", " a", " simulated", " reply", " from", " usher", " mock."];

#[derive(Default, Deserialize)]
struct Options {
    stream_options: StreamOptions,
}

#[derive(Default, Deserialize)]
struct StreamOptions {
    include_usage: bool,
}

pub struct Reply {
    api: Api,
    id: String,
    created: u64,
    model: String,
    prompt_tokens: u32,
    includes_usage: bool,
    reports_cached_tokens: bool,
}

impl Reply {
    pub fn is_simulated(api: &Api) -> bool {
        api.generates() || *api == Api::Embeddings
    }

    pub fn new(
        api: Api,
        model: &str,
        prompt_tokens: u32,
        request: &[u8],
        reports_cached_tokens: bool,
    ) -> Self {
        let options: Options = serde_json::from_slice(request).unwrap_or_default();
        Self {
            api,
            id: format!("mock-{:016x}", fastrand::u64(..)),
            created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            model: model.to_owned(),
            prompt_tokens,
            includes_usage: options.stream_options.include_usage,
            reports_cached_tokens,
        }
    }

    /// The whole reply, given its last token.
    pub fn document(&self, last: Token) -> Value {
        let text: String = (0..=last.index).map(word).collect();
        let mut document = match self.api {
            Api::Completions => self.choice("text_completion", json!({"text": text}), true),
            Api::Chat => {
                let message = json!({"message": {"role": "assistant", "content": text}});
                self.choice("chat.completion", message, true)
            }
            Api::Responses => self.response("completed", json!([output_item(&text)])),
            Api::Messages => {
                self.message(json!([{"type": "text", "text": text}]), "max_tokens".into())
            }
            _ => {
                let embedding = json!({"object": "embedding", "index": 0, "embedding": [0.6, 0.8]});
                json!({"object": "list", "model": self.model, "data": [embedding]})
            }
        };
        document["usage"] = self.usage(last.index + 1, last.cached_tokens);
        document
    }

    /// The server-sent events that go with one token.
    pub fn events(&self, token: Token) -> String {
        let events = match self.api {
            Api::Responses => self.response_events(token),
            Api::Messages => self.message_events(token),
            _ => return self.chunks(token),
        };
        let named = |event: &Value| {
            format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default())
        };
        events.iter().map(named).collect()
    }

    fn chunks(&self, token: Token) -> String {
        let text = word(token.index);
        let (object, choice) = match (self.api, token.index) {
            (Api::Chat, 0) => {
                ("chat.completion.chunk", json!({"delta": {"role": "assistant", "content": text}}))
            }
            (Api::Chat, _) => ("chat.completion.chunk", json!({"delta": {"content": text}})),
            _ => ("text_completion", json!({"text": text})),
        };
        let mut chunk = self.choice(object, choice, token.is_last);
        let mut events = format!("data: {chunk}\n\n");
        if token.is_last && self.includes_usage {
            chunk["choices"] = json!([]);
            chunk["usage"] = self.usage(token.index + 1, token.cached_tokens);
            events += &format!("data: {chunk}\n\n");
        }
        if token.is_last {
            events += "data: [DONE]\n\n";
        }
        events
    }

    fn response_events(&self, token: Token) -> Vec<Value> {
        let mut events = Vec::new();
        if token.index == 0 {
            let (item, part) = (output_item(""), json!({"type": "output_text", "text": ""}));
            events.extend([
                json!({"type": "response.created", "response": self.response("in_progress", json!([]))}),
                json!({"type": "response.output_item.added", "output_index": 0, "item": item}),
                json!({"type": "response.content_part.added", "output_index": 0, "part": part}),
            ]);
        }
        events.push(json!({
            "type": "response.output_text.delta", "item_id": "msg_mock", "output_index": 0,
            "content_index": 0, "delta": word(token.index), "logprobs": [],
        }));
        if token.is_last {
            events.push(json!({"type": "response.completed", "response": self.document(token)}));
        }
        events
    }

    fn message_events(&self, token: Token) -> Vec<Value> {
        let mut events = Vec::new();
        if token.index == 0 {
            let mut message = self.message(json!([]), Value::Null);
            message["usage"] = self.usage(0, token.cached_tokens);
            let block = json!({"type": "text", "text": ""});
            events.push(json!({"type": "message_start", "message": message}));
            events.push(json!({"type": "content_block_start", "index": 0, "content_block": block}));
        }
        let delta = json!({"type": "text_delta", "text": word(token.index)});
        events.push(json!({"type": "content_block_delta", "index": 0, "delta": delta}));
        if token.is_last {
            let (delta, usage) =
                (json!({"stop_reason": "max_tokens"}), json!({"output_tokens": token.index + 1}));
            events.extend([
                json!({"type": "content_block_stop", "index": 0}),
                json!({"type": "message_delta", "delta": delta, "usage": usage}),
                json!({"type": "message_stop"}),
            ]);
        }
        events
    }

    fn choice(&self, object: &str, mut choice: Value, is_last: bool) -> Value {
        choice["index"] = json!(0);
        choice["finish_reason"] = json!(is_last.then_some("length"));
        json!({
            "id": self.id, "object": object, "created": self.created, "model": self.model,
            "choices": [choice],
        })
    }

    fn response(&self, status: &str, output: Value) -> Value {
        json!({
            "id": self.id, "object": "response", "created_at": self.created, "model": self.model,
            "status": status, "output": output,
        })
    }

    fn message(&self, content: Value, stop_reason: Value) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model,
            "content": content, "stop_reason": stop_reason,
        })
    }

    fn usage(&self, output: u32, cached: u32) -> Value {
        let (input, cached) = (self.prompt_tokens, self.reports_cached_tokens.then_some(cached));
        let details = cached.map(|cached| json!({"cached_tokens": cached}));
        match self.api {
            Api::Completions | Api::Chat => json!({
                "prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output,
                "prompt_tokens_details": details,
            }),
            Api::Responses => json!({
                "input_tokens": input, "output_tokens": output, "total_tokens": input + output,
                "input_tokens_details": details,
            }),
            Api::Messages => json!({
                "input_tokens": input - cached.unwrap_or(0), "cache_read_input_tokens": cached,
                "output_tokens": output,
            }),
            _ => json!({"prompt_tokens": input, "total_tokens": input}),
        }
    }
}

fn word(index: u32) -> &'static str {
    WORDS[index as usize % WORDS.len()]
}

fn output_item(text: &str) -> Value {
    let content = json!([{"type": "output_text", "text": text, "annotations": []}]);
    json!({"id": "msg_mock", "type": "message", "role": "assistant", "content": content})
}
