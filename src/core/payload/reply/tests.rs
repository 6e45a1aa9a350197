use proptest::prelude::*;

use super::*;
use crate::core::payload::events::MAX_LINE_BYTES;
use crate::testing::{seeded, shared_files};

const CHAT: &str = concat!(
    "data: {\"model\":\"t\",\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n",
    "data: {\"model\":\"t\",\"choices\":[{\"delta\":{\"content\":\"é\"}}],\"usage\":null}\r\n\r\n",
    ": keep-alive\n\n",
    "data:{\"model\":\"t\",\"usage\" : {\"prompt_tokens\":11,\"completion_tokens\":5}}\n\n",
    "data: [DONE]\n\n",
);
const RESPONSES: &str = concat!(
    "event: response.output_text.delta\n",
    "data: {\"type\":\"response.output_text.delta\",\"delta\":\"Hi\"}\n\n",
    "event: response.completed\n",
    "data: {\"type\":\"response.completed\",\"response\":{\"model\":\"t\",",
    "\"usage\":{\"input_tokens\":11,\"output_tokens\":5}}}",
);
const DOCUMENT: &str = r#"{
    "content": [{"input": {"usage": {"input_tokens": 9}, "model" :"t"}, "text": "\\\"}, ["}],
    "model":"t",
    "usage": {"input_tokens": 11, "output_tokens": 5}
}"#;
const SAMPLES: [(Framing, &str); 3] =
    [(Framing::Events, CHAT), (Framing::Events, RESPONSES), (Framing::Document, DOCUMENT)];

fn usage(input: u32, output: u32, cached: Option<u32>) -> Option<Usage> {
    Some(Usage { input: Some(input), output: Some(output), cached })
}

fn rename() -> Option<Rename> {
    Some(Rename::new("mine", "t"))
}

fn read(framing: Framing, rename: Option<Rename>, chunks: &[&[u8]]) -> (ReplyReader, String) {
    let mut reader = ReplyReader::new(framing, rename);
    let mut sent = Vec::new();
    for (index, chunk) in chunks.iter().enumerate() {
        sent.extend(reader.feed(chunk, index + 1 == chunks.len()).unwrap_or(chunk.to_vec()));
    }
    (reader, String::from_utf8(sent).unwrap())
}

fn events(text: &str) -> ReplyReader {
    read(Framing::Events, None, &[text.as_bytes()]).0
}

#[test]
fn r28_usage_survives_a_cut_at_every_offset_and_nothing_is_held() {
    for (framing, reply) in SAMPLES {
        for cut in 0..=reply.len() {
            let (head, tail) = reply.as_bytes().split_at(cut);
            let mut reader = ReplyReader::new(framing, None);
            assert_eq!((reader.feed(head, false), reader.feed(tail, true)), (None, None));
            assert_eq!(reader.usage(), usage(11, 5, None), "cut at {cut}");
        }
    }
}

#[test]
fn a_rewrite_holds_back_only_the_unfinished_line() {
    let mut reader = ReplyReader::new(Framing::Events, rename());
    let sent = reader.feed(b"data: {\"model\": \"t\"}\n\ndata: {\"mod", false);
    assert_eq!(sent.unwrap(), b"data: {\"model\": \"mine\"}\n\n");
    assert_eq!(reader.feed(b"", true).unwrap(), b"data: {\"mod");
}

#[test]
fn another_model_name_and_a_cut_document_pass_unchanged() {
    for (framing, reply) in [
        (Framing::Events, "data: {\"model\":\"t2\"}\n\ndata: not json\n\n"),
        (Framing::Document, r#"{"model":"t2"}"#),
        (Framing::Document, r#"{"id":1,"model":"t"#),
        (Framing::Document, "upstream connect error: ]}, \"model\""),
    ] {
        assert_eq!(read(framing, rename(), &[reply.as_bytes()]).1, reply);
    }
}

#[test]
fn an_overlong_line_passes_whole_and_reading_resumes() {
    let reply = format!("data: {{\"model\":\"t\",\"x\":\"{}\"}}\n", "x".repeat(MAX_LINE_BYTES * 2));
    let whole = reply.clone() + CHAT;
    let chunks: Vec<_> = whole.as_bytes().chunks(1 << 20).collect();
    let (reader, sent) = read(Framing::Events, rename(), &chunks);
    assert!(sent == reply + &CHAT.replace("\"t\"", "\"mine\""));
    assert_eq!(reader.usage(), usage(11, 5, None));
}

#[test]
fn the_first_token_is_the_first_event_with_output() {
    for (event, has_output) in [
        (r#"{"choices":[{"delta":{"role":"assistant","content":null,"tool_calls":[]}}]}"#, false),
        (r#"{"choices":[{"text":""}]}"#, false),
        (r#"{"type":"response.created"}"#, false),
        (r#"{"type":"message_start","message":{"usage":{"input_tokens":1}}}"#, false),
        (r#"{"type":"content_block_start"}"#, false),
        (r#"{"choices":[{"text":"a"}]}"#, true),
        (r#"{"choices":[{"delta":{"reasoning_content":"a"}}]}"#, true),
        (r#"{"choices":[{"delta":{"tool_calls":[{"index":0}]}}]}"#, true),
        (r#"{"type":"response.function_call_arguments.delta"}"#, true),
        (r#"{"type":"content_block_delta"}"#, true),
    ] {
        assert_eq!(events(&format!("data: {event}\n\n")).has_output(), has_output, "{event}");
    }
}

#[test]
fn usage_comes_from_timings_parts_and_repeats() {
    let timings = r#"data: {"timings":{"cache_n":36,"prompt_n":1,"predicted_n":8}}"#;
    assert_eq!(events(timings).usage(), usage(37, 8, Some(36)));

    let anthropic = r#"data: {"message":{"usage":{"cache_read_input_tokens":36,"input_tokens":1}}}
data: {"usage":{"output_tokens":1}}
data: {"usage":{"input_tokens":0,"output_tokens":3}}"#;
    assert_eq!(events(anthropic).usage(), usage(37, 3, Some(36)));

    let nonsense = r#"data: {"usage":{"prompt_tokens":"many","completion_tokens":-1}}"#;
    assert_eq!(events(nonsense).usage(), None);
}

#[test]
#[ignore = "needs ../shared"]
fn reads_the_captured_replies_of_real_engines() {
    for (name, reply) in shared_files("engines/captures") {
        let (framing, kind) = match name.rsplit_once('.').unwrap() {
            (kind, "sse") => (Framing::Events, kind),
            (kind, "json") => (Framing::Document, kind),
            _ => continue,
        };
        let (reader, _) = read(framing, None, &[&reply]);
        let is_vllm = name.starts_with("vllm");
        let expected = match kind.splitn(3, '-').nth(2).unwrap() {
            "chat-stream" | "completion-stream" if is_vllm => None,
            api if api.starts_with("completion") => Some(5),
            api if ["chat", "messages", "responses"].iter().any(|a| api.starts_with(a)) => Some(37),
            _ => None,
        };
        assert_eq!(reader.usage().and_then(|usage| usage.input), expected, "{name}");
        let is_streamed = framing == Framing::Events;
        assert_eq!((reader.has_output(), reader.has_last_event()), (is_streamed, is_streamed));
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_chunking_undoes_a_rewrite_alike(sample in 0..3usize, size in 1..90usize) {
        let (framing, reply) = SAMPLES[sample];
        let chunks: Vec<_> = reply.as_bytes().chunks(size).collect();
        let (reader, sent) = read(framing, rename(), &chunks);
        prop_assert_eq!(sent, reply.replace(r#""model":"t""#, r#""model":"mine""#));
        prop_assert_eq!(reader.usage(), usage(11, 5, None));
    }
}

#[test]
fn each_engines_error_inside_a_reply_is_found_before_and_after_output() {
    let token =
        "data: {\"choices\":[{\"delta\":{\"content\":\"error\"},\"finish_reason\":null}]}\n\n";
    for (event, status) in [
        (r#"data: {"error":{"message":"m","type":"InternalServerError","code":500}}"#, Some(500)),
        (r#"data: {"error":{"object":"error","type":"BadRequestError","code":400}}"#, Some(400)),
        (r#"data: {"object":"error","message":"the engine is dead","code":503}"#, Some(503)),
        (r#"data: {"type":"error","error":{"type":"overloaded_error"}}"#, None),
        (r#"data: {"type":"error","error":{"type":"invalid_request_error"}}"#, Some(400)),
        (r#"data: {"type":"response.failed","response":{"id":"r","status":"failed"}}"#, None),
        (
            r#"data: {"type":"response.failed","response":{"error":{"code":"invalid_prompt"}}}"#,
            Some(400),
        ),
        (
            "event: error\ndata: {\"code\":500,\"message\":\"m\",\"type\":\"server_error\"}",
            Some(500),
        ),
        (r#"error: {"code":400,"message":"the context is too small"}"#, Some(400)),
        (r#"data: {"error":"too many tokens","error_type":"validation"}"#, Some(400)),
        (r#"data: {"choices":[{"delta":{},"finish_reason":"abort"}]}"#, None),
    ] {
        for before in ["", token] {
            let mut reader = ReplyReader::new(Framing::Events, None);
            reader.feed(before.as_bytes(), false);
            assert_eq!(reader.error(), None);
            reader.feed(format!("{event}\n\n").as_bytes(), false);
            assert_eq!(reader.error(), Some(ReplyError { status }), "{event}");
        }
    }
    for (document, is_error) in [
        (r#"{"status":"failed","error":{"code":"server_error"}}"#, true),
        (r#"{"status":"completed","error":null,"output":[{"error":{"code":500}}]}"#, false),
    ] {
        let mut reader = ReplyReader::new(Framing::Document, None);
        reader.feed(document.as_bytes(), true);
        assert_eq!(reader.error().is_some(), is_error, "{document}");
    }
}

#[test]
fn keep_alives_are_not_data() {
    let mut reader = ReplyReader::new(Framing::Events, None);
    reader.feed(RESPONSES.as_bytes(), false);
    reader.feed(b"\n\n: keep-alive\n\nevent: ping\ndata: {\"type\": \"ping\"}\n\n", false);
    assert_eq!((reader.data_events(), reader.has_ending()), (2, true));
}
