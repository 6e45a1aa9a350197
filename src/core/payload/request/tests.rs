use base64::Engine as _;
use serde_json::json;

use super::*;
use crate::core::payload::Piece;

fn scan(api: Api, body: impl ToString) -> Request {
    Request::scan(api, body.to_string().as_bytes()).unwrap()
}

fn rendered(api: Api, body: impl ToString) -> Vec<u8> {
    let piece_bytes = |piece| match piece {
        Piece::Text(text) => text.to_vec(),
        Piece::Media { hash, .. } => format!("<{}>", hash).into_bytes(),
    };
    scan(api, body).prompt.pieces().flat_map(piece_bytes).collect()
}

fn holds(prompt: &[u8], text: &str) -> bool {
    memchr::memmem::find(prompt, text.as_bytes()).is_some()
}

fn rewritten(body: &str, target: &str) -> String {
    let mut bytes = body.as_bytes().to_vec();
    scan(Api::Chat, body).set_model(&mut bytes, target);
    String::from_utf8(bytes).unwrap()
}

fn png(width: u32, height: u32, padding: usize) -> String {
    let mut bytes = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR".to_vec();
    bytes.extend(width.to_be_bytes().into_iter().chain(height.to_be_bytes()));
    bytes.resize(bytes.len() + padding, 7);
    base64::engine::general_purpose::STANDARD.encode(bytes)
}

#[test]
fn reads_options() {
    let body = r#"{"mod\u0065l":"a\/b","stream":true,"cache_salt":"s","max_tokens":7}"#;
    let request = scan(Api::Completions, body);
    assert_eq!(request.model, "a/b");
    assert_eq!((request.stream, request.max_tokens), (true, Some(7)));
    assert_eq!(request.cache_salt, b"s");
}

#[test]
fn missing_and_mistyped_fields_are_left_to_the_engine() {
    for body in ["{}", "[1]", "null", r#"{"model":7,"messages":null,"stream":"true"}"#] {
        let request = scan(Api::Chat, body);
        assert_eq!((&*request.model, request.stream, request.prompt.tokens()), ("", false, 0));
    }
}

#[test]
fn spelling_does_not_change_the_prompt() {
    let compact = r#"{"tools":[{"name":"é"}],"messages":[{"role":"user","content":"é\n"}]}"#;
    let spaced = r#"{ "messages": [ {"content": [{"text": "\u00e9\u000a", "type": "text",
        "cache_control": {"type": "ephemeral"}}], "role": "user"} ],
        "tools": [ {"name": "\u00e9", "cache_control": {}} ] }"#;
    assert_eq!(rendered(Api::Chat, compact), rendered(Api::Chat, spaced));
}

#[test]
fn a_longer_conversation_extends_the_shorter() {
    let question = json!({"role": "user", "content": "Weather?"});
    let call = json!({"role": "assistant", "content": null, "tool_calls": [
        {"id": "1", "function": {"name": "weather", "arguments": "{\"city\":\"Oslo\"}"}}]});
    let tools = json!([{"function": {"name": "weather"}}]);
    let short = rendered(Api::Chat, json!({"messages": [question], "tools": tools}));
    let long = rendered(Api::Chat, json!({"messages": [question, call], "tools": tools}));
    assert!(long.starts_with(&short) && holds(&long, "Oslo"));
}

#[test]
fn roles_tell_prompts_apart() {
    let said_by = |role| rendered(Api::Chat, json!({"messages": [{"role": role, "content": "a"}]}));
    assert_ne!(said_by("user"), said_by("a-new-role"));
}

#[test]
fn token_arrays_count_exactly() {
    for prompt in [json!([1, 2, 300_000]), json!([[1, 2], [3]])] {
        assert_eq!(scan(Api::Completions, json!({"prompt": prompt})).prompt.tokens(), 3);
    }
}

#[test]
fn reads_responses_embeddings_and_anthropic_messages() {
    let responses = json!({"input": "question", "instructions": "rules"});
    assert_eq!(rendered(Api::Responses, responses), b"rulesquestion");
    assert_eq!(rendered(Api::Embeddings, json!({"input": ["a", "b"]})), b"ab");

    let messages = json!({
        "system": [{"text": "x-anthropic-billing-header: 1f3"}, {"text": "rules"}],
        "messages": [{"role": "assistant", "content": [
            {"type": "thinking", "thinking": "hmm", "signature": "opaque"},
            {"type": "tool_use", "name": "ls", "input": {"dir": "/etc"}},
            {"type": "tool_result", "content": [{"type": "text", "text": "hosts"}]},
            {"type": "document", "source": {"data": "essay", "media_type": "text/plain"}}]}]});
    let prompt = rendered(Api::Messages, messages);
    assert!(prompt.starts_with(b"rules") && !holds(&prompt, "opaque"));
    assert!(["hmm", "/etc", "hosts", "essay"].iter().all(|text| holds(&prompt, text)));
}

#[test]
fn media_costs_its_estimate_whatever_its_length() {
    let with_part = |part| json!({"messages": [{"role": "user", "content": [part]}]});
    let image = |data| json!({"image_url": {"url": format!("data:image/png;base64,{data}")}});
    for (part, tokens) in [
        (image(png(1024, 512, 30)), 512),
        (image(png(1024, 512, 900_000)), 512),
        (image(png(60_000, 60_000, 30)), 32_768),
        (json!({"source": {"type": "base64", "data": png(64, 64, 30)}}), 4),
        (json!({"image_url": "https://example.com/cat.png"}), 225),
        (json!({"video_url": {"url": "https://example.com/cat.mp4"}}), 4500),
        (json!({"input_audio": {"data": "A".repeat(900_000), "format": "wav"}}), 750),
    ] {
        assert_eq!(scan(Api::Chat, with_part(part)).prompt.tokens(), 1 + tokens);
    }
    let padded = |padding| rendered(Api::Chat, with_part(image(png(8, 8, padding))));
    assert_ne!(padded(30), padded(33));
}

#[test]
fn a_rewrite_changes_the_top_level_model_alone() {
    let body = r#"{"x":{"model":"m"}, "model" : "m" ,"seed":18446744073709551615,"y":"<\u00e9>"}"#;
    assert_eq!(rewritten(body, "t\"1"), body.replace(r#": "m" ,"#, r#": "t\"1" ,"#));
    assert_eq!(rewritten(r#"{"model":"a","model":"b"}"#, "t"), r#"{"model":"a","model":"t"}"#);
}

#[test]
fn a_rewrite_supplies_a_missing_model() {
    assert_eq!(rewritten(r#" {"n":1}"#, "t"), r#" {"model":"t","n":1}"#);
    assert_eq!(rewritten("{ }", "t"), r#"{"model":"t" }"#);
    assert_eq!(rewritten("[]", "t"), "[]");
}

#[test]
fn a_prompt_of_countless_parts_keeps_few_pieces_and_still_tells_them_apart() {
    let images = |last: &str| {
        let parts = r#"{"image":"a"},"#.repeat(20_000);
        format!(r#"{{"messages":[{{"content":[{parts}{{"image":"{last}"}}]}}]}}"#)
    };
    let keys = |last| {
        format!(r#"{{{}"input":"{last}"}}"#, r#""input":"a","instructions":"b","#.repeat(20_000))
    };
    for (api, bodies) in
        [(Api::Chat, ["x", "y"].map(images)), (Api::Responses, ["x", "y"].map(keys))]
    {
        let [x, y] = bodies.map(|body| Request::scan(api, body.as_bytes()).unwrap().prompt);
        assert!((4096..4100).contains(&x.pieces().count()));
        assert!(x.pieces().ne(y.pieces()));
    }
}
