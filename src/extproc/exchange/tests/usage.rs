//! `--request-usage`.

use super::*;

const STREAM: &str = r#"{"stream":true,"prompt":"a"}"#;
const DONE: &str = "data: [DONE]\n\n";

fn asking(rig: &Rig) -> Stream {
    rig.stream_with(|settings| settings.requests_usage = true)
}

#[test]
fn usage_is_asked_for_with_the_smallest_change() {
    for (options, asked) in [
        ("", r#","stream_options":{"include_usage":true}"#),
        (r#","stream_options":null"#, r#","stream_options":{"include_usage":true}"#),
        (r#","stream_options":{ }"#, r#","stream_options":{ "include_usage":true}"#),
        (r#","stream_options":{"a":1}"#, r#","stream_options":{"a":1,"include_usage":true}"#),
        (
            r#","stream_options":{"include_usage":false,"a":1}"#,
            r#","stream_options":{"include_usage":true,"a":1}"#,
        ),
    ] {
        for (before, after) in [("", r#","model":"m""#), (r#""model":"m","#, "")] {
            let body = |options| format!(r#"{{{before}"stream":true{options}{after}}}"#);
            let replies = asking(&Rig::new(1)).request(CHAT, &[REWRITE], &body(options));
            let (sent, expected) = (body_of(&replies), body(asked).replace("\"m\"", "\"target\""));
            let parse = |text| serde_json::from_str::<serde_json::Value>(text).unwrap();
            assert_eq!((parse(&sent), sent.len()), (parse(&expected), expected.len()));
            assert_eq!(replies[0].set["content-length"], sent.len().to_string());
        }
    }
}

#[test]
fn it_is_not_asked_for_where_it_is_not_needed_or_could_not_be_taken_out() {
    let sent = |first, body| {
        let mut stream = asking(&Rig::new(1));
        stream.send(first);
        assert_eq!(body_of(&stream.send(upload(body, true))), body);
    };
    for path in ["/v1/messages", "/v1/responses", "/v1/completions/render", "/generate", "/other"] {
        sent(post(path, &[]), STREAM);
    }
    sent(post(CHAT, &[]), r#"{"stream":false}"#);
    sent(post(CHAT, &[]), r#"{"stream":true,"stream_options":{"include_usage":true}}"#);
    sent(post(CHAT, &[]), r#"{"stream":true,"stream_options":7}"#);
    sent(in_modes(Mode::FullDuplexStreamed, Mode::None, post(CHAT, &[])), STREAM);
    sent(headers(&[("x-original-path", CHAT)], false), STREAM);
}

#[test]
fn the_stream_is_counted_and_its_client_sees_no_usage_in_any_mode() {
    for mode in [Mode::FullDuplexStreamed, Mode::Streamed, Mode::Buffered] {
        let rig = Rig::new(1);
        let mut stream = asking(&rig);
        stream.send(in_modes(Mode::FullDuplexStreamed, mode, post(CHAT, &[])));
        assert_eq!(stream.send(upload(STREAM, true))[0].removed, ["accept-encoding"]);
        let removed = stream.send(status(200, &[EVENTS])).remove(0).removed;
        assert_eq!(removed.is_empty(), mode == Mode::Buffered);
        let replies = stream.send(download(&[TOKEN, USAGE, DONE].concat(), true));
        assert_eq!(body_of(&replies), [TOKEN, DONE].concat());
        assert_eq!(rig.metric("inference_objective_input_tokens_sum"), Some(11.0));
    }
}
