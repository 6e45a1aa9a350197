//! Bodies beyond plain JSON on the main APIs.

use std::io::Write as _;

use flate2::{Compression, write::GzEncoder, write::ZlibEncoder};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use super::*;

const AUDIO: &str = "/v1/audio/transcriptions";
const FORM: (&str, &str) = ("content-type", "multipart/form-data; boundary=b");
const GZIP: (&str, &str) = ("content-encoding", "gzip");
const GATED: &str = "featureGates: [flowControl]
plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 1}}]
saturationDetector: {pluginRef: concurrency-detector}";

fn part(name: &str, content: &str) -> String {
    format!("--b\r\ncontent-disposition: form-data; name=\"{name}\"\r\n\r\n{content}\r\n")
}

fn gzip(text: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

/// Uploads in chunks. Returns the replies, and how much had been sent when the first came.
fn trickle(stream: &mut Stream, body: &str) -> (Vec<Reply>, usize) {
    let (mut replies, mut held) = (Vec::new(), 0);
    for chunk in body.as_bytes().chunks(16 << 10) {
        held += if replies.is_empty() { chunk.len() } else { 0 };
        replies.extend(stream.send(upload_bytes(chunk, false)));
    }
    replies.extend(stream.send(upload("", true)));
    (replies, held)
}

#[test]
fn every_route_gets_its_rewrite_and_those_that_run_a_prompt_get_a_prefix() {
    let prompted = [
        ("/generate", "text"),
        ("/generate", "input_ids"),
        ("/encode", "text"),
        ("/pool/v1/rerank?a=b", "query"),
        ("/v2/rerank", "documents"),
        ("/score", "text_1"),
        ("/classify", "input"),
        ("/pooling", "input"),
        ("/v2/embed", "texts"),
        ("/embedding", "content"),
        ("/v1/audio/speech", "input"),
        ("/completion", "prompt"),
        ("/infill", "input_prefix"),
        ("/api/chat", "messages"),
        ("/api/generate", "prompt"),
        ("/invocations", "messages"),
        ("/cohere/v2/chat", "messages"),
    ];
    let plain = ["/v1/messages/count_tokens", "/tokenize", "/v1/messages/render", "/v9/new"];
    let plain = plain.map(|path| (path, "messages", 0));
    for (path, field, tokens) in prompted.map(|(path, field)| (path, field, 3)).iter().chain(&plain)
    {
        let body = format!(r#"{{"{field}":[1,2,3],"model":"m"}}"#);
        let mut stream = Rig::new(1).stream();
        assert_eq!(
            body_of(&stream.request(path, &[REWRITE], &body)),
            body.replace("\"m\"", "\"target\"")
        );
        let features = stream.features();
        assert_eq!(
            (&*features.target_model, features.prompt_tokens),
            ("target", *tokens),
            "{path}"
        );
        stream.send(status(200, &[("content-type", "application/x-ndjson")]));
        let lines = "{\"model\":\"target\"}\n".repeat(2);
        assert_eq!(body_of(&stream.send(download(&lines, true))), lines.replace("target", "m"));
    }
}

#[test]
fn a_missing_model_is_supplied_only_where_the_engine_reads_one() {
    for (path, body, sent) in [
        ("/v1/rerank", "{}", r#"{"model":"target"}"#),
        ("/tokenize", r#"{"model":null}"#, r#"{"model":"target"}"#),
        ("/generate", r#"{"text":"a"}"#, r#"{"text":"a"}"#),
        ("/other", r#"{"model":{"a":1}}"#, r#"{"model":{"a":1}}"#),
    ] {
        assert_eq!(body_of(&Rig::new(1).stream().request(path, &[REWRITE], body)), sent);
    }
}

#[test]
fn a_packed_body_is_read_and_is_unpacked_only_for_a_rewrite() {
    let text = BODY.replace("Hi", "é😀");
    let mut deflate = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflate.write_all(text.as_bytes()).unwrap();
    let (start, rest) = text.as_bytes().split_at(5);
    let zstd =
        [start, rest].map(|frame| compress_to_vec(frame, CompressionLevel::Fastest)).concat();
    // One block that is stored as it is, then an empty last one.
    let block = ((text.len() as u32 - 1) << 4 | 1 << 20).to_le_bytes();
    let brotli = [&block[..3], text.as_bytes(), &[3]].concat();
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let utf32 = Vec::from_iter(text.chars().flat_map(|c| u32::from(c).to_be_bytes()));
    let plain = ("a", "b");
    for (header, body, is_compressed) in [
        (GZIP, gzip(text.as_bytes()), true),
        (GZIP, gzip(&utf16), true),
        (("content-encoding", "deflate"), deflate.finish().unwrap(), true),
        (("content-encoding", "zstd"), zstd.clone(), true),
        (("x-body-compressed", "zstd"), zstd, true),
        (("content-encoding", "br"), brotli, true),
        (GZIP, text.clone().into(), false),
        (("content-encoding", "utf-8"), text.clone().into(), false),
        (plain, utf16, false),
        (plain, utf32, false),
    ] {
        let rig = Rig::new(1);
        let send = |more| {
            let mut stream = rig.stream();
            stream.send(post(CHAT, &[header, more]));
            let replies = stream.send(upload_bytes(&body, true));
            assert_eq!(stream.features().prompt_tokens, 3, "{header:?}");
            (body_of(&replies), replies[0].removed.iter().any(|name| name == header.0))
        };
        assert_eq!(send(plain), (String::from_utf8_lossy(&body).into(), false));
        assert_eq!(send(REWRITE), (text.replace("\"m\"", "\"target\""), is_compressed));
    }
}

#[test]
fn a_bomb_is_read_up_to_the_limit_and_goes_on_as_it_came() {
    let (rig, bomb) = (Rig::new(1), gzip(BODY.replace("Hi", &"a".repeat(4 * MAX_BODY)).as_bytes()));
    let mut stream = rig.stream();
    stream.send(post(CHAT, &[GZIP, REWRITE]));
    assert!(body_of(&stream.send(upload_bytes(&bomb, true))) == String::from_utf8_lossy(&bomb));
    assert_eq!((&*stream.features().target_model, rig.1.used()), ("m", 0));
    assert!(stream.features().prompt_tokens as usize <= MAX_BODY / 4);
}

#[test]
fn an_upload_is_held_until_its_model_or_the_limit_and_never_refused() {
    let (model, end) = (part("model", "alias"), "--b--\r\n");
    let file = |bytes| part("file", &"x".repeat(bytes));
    let json = |bytes| format!(r#"{{"model":"alias","query":"{}"}}"#, "x".repeat(bytes));
    for (path, body, most_held, target) in [
        (AUDIO, model.clone() + &file(3 * MAX_BODY) + end, 64 << 10, "target"),
        (AUDIO, file(MAX_BODY / 2) + &model + &file(MAX_BODY) + end, MAX_BODY * 6 / 10, "target"),
        (AUDIO, file(2 * MAX_BODY) + &model + end, MAX_BODY + (16 << 10), ""),
        ("/other", json(2 * MAX_BODY), 64 << 10, "target"),
        ("/v1/rerank", json(2 * MAX_BODY), 1 << 20, "target"),
        ("/other", "x".repeat(2 * MAX_BODY), 64 << 10, ""),
    ] {
        let (rig, length) = (Rig::new(1), body.len().to_string());
        let mut stream = rig.stream();
        let kind = if path == AUDIO { FORM } else { ("content-type", "application/json") };
        stream.send(post(path, &[kind, REWRITE, ("content-length", &length)]));
        let (replies, held) = trickle(&mut stream, &body);
        let expected = if target.is_empty() { body } else { body.replace("alias", target) };
        assert!(held <= most_held && body_of(&replies) == expected, "{path} held {held}");
        assert_eq!(
            replies[0].set.get("content-length").unwrap_or(&length),
            &expected.len().to_string()
        );
        assert_eq!(replies.iter().filter(|reply| reply.ends).count(), 1);
        assert_eq!((&*stream.features().target_model, rig.1.used()), (target, 0));
    }
}

#[test]
fn a_pause_a_drip_full_buffers_and_a_stall_each_end_the_wait() {
    let opened = |rig: &Rig, start: &str| {
        let mut stream = rig.stream();
        stream.send(post("/v1/rerank", &[]));
        let replies = stream.send(upload(start, false));
        (stream, replies)
    };
    let (rig, named) = (Rig::new(1), r#"{"model":"m","query":"a"#);
    assert_eq!(body_of(&opened(&rig, named).0.fall_silent()), named);
    let mut silent = rig.stream();
    assert_eq!(silent.send(post("/other", &[])), []);
    assert_eq!(kinds(&silent.fall_silent()), ["request headers"]);
    let (mut dripping, _) = opened(&rig, named);
    dripping.now += Duration::from_secs(1);
    assert_eq!(body_of(&dripping.send(upload("a", false))), named.to_owned() + "a");

    let unnamed = format!(r#"{{"query":"{}"#, "a".repeat(MAX_BODY * 2 / 3));
    let (mut stalled, _) = opened(&rig, &unnamed);
    assert_eq!(stalled.fall_silent(), []);
    assert!(body_of(&opened(&rig, &unnamed).1) == unnamed);
    stalled.now += Duration::from_secs(10);
    assert!(body_of(&stalled.fall_silent()) == unnamed);
    assert_eq!(kinds(&stalled.send(request_trailers())), ["request trailers"]);
    assert_eq!(rig.1.used(), 0);
}

#[test]
fn a_form_is_rewritten_before_trailers_and_in_buffered_mode_even_past_the_limit() {
    let form = |bytes| part("model", "alias") + &part("file", &"x".repeat(bytes)) + "--b--";
    let mut stream = Rig::new(1).stream();
    stream.send(post(AUDIO, &[FORM, REWRITE]));
    stream.send(upload(&form(1), false));
    let replies = stream.send(request_trailers());
    assert_eq!(kinds(&replies), ["request headers", "request body", "request trailers"]);
    assert_eq!(body_of(&replies), form(1).replace("alias", "target"));

    let mut stream = Rig::new(1).stream();
    stream.send(in_modes(Mode::Buffered, Mode::Streamed, post(AUDIO, &[FORM, REWRITE])));
    let routed = stream.send(upload(&form(MAX_BODY), true)).remove(0);
    assert_eq!(routed.set["content-length"], (form(MAX_BODY).len() + 1).to_string());
    assert!(routed.body == Some(form(MAX_BODY).replace("alias", "target")));
}

#[test]
fn a_queued_body_past_the_limit_waits_with_its_rest_unread() {
    let rig = Rig::configured(GATED, 1);
    let mut running = rig.stream();
    running.request(CHAT, &[], BODY);
    let mut waiting = rig.stream_with(|settings| settings.max_body_bytes = 20);
    waiting.send(post("/other", &[REWRITE]));
    assert_eq!(waiting.send(upload(&BODY[..30], false)), []);
    assert!(waiting.takes_no_messages());
    drop(running);
    let mut replies = waiting.wait(Duration::ZERO);
    assert!(!waiting.takes_no_messages());
    replies.extend(waiting.send(upload(&BODY[30..], true)));
    assert_eq!(body_of(&replies), BODY.replace("\"m\"", "\"target\""));
}

#[test]
fn a_name_too_long_to_restore_is_left_alone_on_a_lesser_route() {
    let body = json!({"model": "m".repeat(2000)}).to_string();
    assert_eq!(body_of(&Rig::new(1).stream().request("/rerank", &[REWRITE], &body)), body);
}

#[test]
fn a_model_in_the_query_counts_unless_the_body_names_one() {
    let (rig, path) = (Rig::new(1), "/props?model=a%2Fb&x=1");
    let mut stream = rig.stream();
    let routed = stream.send(headers(&[(":path", path)], true)).remove(0);
    assert_eq!((routed.set.get(":path"), &*stream.features().target_model), (None, "a/b"));
    let routed = rig.stream().send(headers(&[(":path", path), REWRITE], true)).remove(0);
    assert_eq!(routed.set[":path"], "/props?model=target&x=1");
    for (body, is_in_query) in [("{}", true), ("bytes", true), (BODY, false)] {
        let replies = rig.stream().request("/tokenize?model=a", &[REWRITE], body);
        assert_eq!(replies[0].set.contains_key(":path"), is_in_query);
    }
}

#[test]
fn sglangs_own_api_is_matched_by_namespace_and_its_usage_is_read() {
    let config = "plugins: [{type: sglanghttp-parser}]\nparser: {pluginRef: sglanghttp-parser}";
    assert_eq!(Rig::configured(config, 1).stream().request(CHAT, &[], BODY)[0].status, Some(400));
    let rig = Rig::configured(config, 1);
    let start = |more: &str| {
        let mut stream = rig.stream();
        let body =
            format!(r#"{{"input_ids":[1,2],"sampling_params":{{"max_new_tokens":9}}{more}}}"#);
        stream.request("/generate", &[], &body);
        assert_eq!(stream.features().max_tokens, Some(9));
        stream
    };
    let spaces = ["", r#","extra_key":"a""#, r#","cache_salt":"a""#, r#","lora_path":"a""#];
    let hashes = spaces.map(|more| start(more).features().chains[0].hashes.clone());
    assert_eq!(std::collections::HashSet::from(hashes).len(), spaces.len());

    let reply = |reason| {
        let counts = r#""prompt_tokens":2,"completion_tokens":1,"cached_tokens":1"#;
        format!(r#"{{"text":"a","meta_info":{{"finish_reason":{reason},{counts}}}}}"#)
    };
    let (stop, abort) = (r#"{"type":"stop"}"#, r#"{"type":"abort","status_code":503}"#);
    let events = |last| format!("data: {}\n\ndata: {}\n\n", reply("null"), reply(last));
    for (more, body) in [("", reply(stop)), (r#","stream":true"#, events(stop))] {
        let mut stream = start(more);
        stream.send(status(200, &[]));
        stream.send(download(&body, true));
    }
    assert_eq!(rig.metric("inference_objective_input_tokens_sum"), Some(4.0));
    let mut stream = start(r#","stream":true"#);
    stream.send(status(200, &[EVENTS]));
    stream.send(download(&events(abort), true));
    assert_eq!(rig.0.metrics.decisions.recent()[0].to_json()["outcome"], "failed");
}
