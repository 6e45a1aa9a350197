mod bodies;
mod envoy;
mod failures;
mod labels;
mod limits;
mod queued;
mod router_v1;
mod unobserved;
mod usage;

use envoy::*;
use envoy_types::pb::envoy::extensions::filters::http::ext_proc::v3::processing_mode::BodySendMode as Mode;
use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::testing::{seeded, shared_files};

const CHAT: &str = "/v1/chat/completions";
const BODY: &str = r#"{"model":"m","messages":[{"role":"user","content":"Hi"}]}"#;
const REWRITE: (&str, &str) = ("x-gateway-model-name-rewrite", "target");
const EVENTS: (&str, &str) = ("content-type", "text/event-stream");
const TOKEN: &str = "data: {\"choices\":[{\"text\":\"a\"}]}\n\n";
const USAGE: &str = "data: {\"usage\":{\"prompt_tokens\":11,\"completion_tokens\":5}}\n\n";
const FIRST: &str = "127.0.0.1:8000";
const SECOND: &str = "127.0.0.1:8001";

fn kinds(replies: &[Reply]) -> Vec<&str> {
    replies.iter().map(|reply| reply.kind).collect()
}

fn body_of(replies: &[Reply]) -> String {
    replies.iter().filter_map(|reply| reply.body.clone()).collect()
}

#[test]
fn r16_the_destination_comes_first_then_the_body_in_order() {
    let body = BODY.replace("Hi", &"long ".repeat(30_000));
    let mut stream = Rig::new(1).stream();
    assert_eq!(stream.send(post(CHAT, &[])), []);
    assert_eq!(stream.send(upload(&body[..10], false)), []);
    assert_eq!(stream.send(upload(&body[10..99_999], false)), []);
    let replies = stream.send(upload(&body[99_999..], true));

    let expected = ["request headers", "request body", "request body", "request body"];
    assert_eq!(kinds(&replies), expected);
    assert_eq!((replies[0].destination(), replies[0].clears_route), (FIRST, true));
    assert_eq!(replies[0].set["content-length"], body.len().to_string());
    assert_eq!(replies.iter().map(|r| r.ends).collect::<Vec<_>>(), [false, false, false, true]);
    assert!(body_of(&replies) == body);
}

#[test]
fn r17_a_repeated_last_chunk_is_ignored() {
    let rig = Rig::new(2);
    let mut stream = rig.stream();
    stream.request(CHAT, &[], BODY);
    assert_eq!(stream.send(upload(BODY, true)), []);
    assert_eq!(rig.in_flight().iter().sum::<u32>(), 1);
}

#[test]
fn trailers_end_a_request_and_a_reply() {
    let rig = Rig::new(1);
    let mut stream = rig.stream();
    stream.send(post(CHAT, &[REWRITE]));
    stream.send(upload(BODY, false));
    let replies = stream.send(request_trailers());
    assert_eq!(kinds(&replies), ["request headers", "request body", "request trailers"]);
    assert!(!replies[1].ends);

    stream.send(status(200, &[EVENTS]));
    assert_eq!(stream.send(download("data: {\"model\":\"target\"}", false)), []);
    let replies = stream.send(response_trailers());
    assert_eq!(kinds(&replies), ["response body", "response trailers"]);
    assert_eq!((body_of(&replies), rig.in_flight()), ("data: {\"model\":\"m\"}".into(), vec![0]));
}

#[test]
fn r19_upgrades_and_bodyless_requests_are_routed_from_their_headers() {
    let rig = Rig::new(1);
    let upgrade = [(":method", "GET"), (":path", "/v1/responses"), ("upgrade", "websocket")];
    let mut stream = rig.stream();
    assert_eq!(stream.send(headers(&upgrade, false))[0].destination(), FIRST);
    stream.send(status(101, &[]));
    assert_eq!(body_of(&stream.send(upload("frame", false))), "frame");

    let replies = rig.stream().send(headers(&[(":method", "GET"), (":path", "/v1/models")], true));
    assert_eq!((replies.len(), replies[0].destination()), (1, FIRST));
    assert_eq!(rig.metric("inference_model_request_total"), None);
}

#[test]
fn r20_only_headers_that_must_change_are_touched() {
    let sent = [
        ("x-request-id", "1"),
        ("authorization", "Bearer k"),
        ("x-gateway-destination-endpoint", "192.0.2.1:22"),
        ("x-prefiller-host-port", "192.0.2.1:22"),
        ("X-Gateway-Inference-Objective", "gold"),
    ];
    let mut stream = Rig::new(1).stream();
    let routed = stream.request(CHAT, &sent, BODY).remove(0);
    let set = Vec::from_iter(routed.set.keys());
    assert_eq!(set, ["content-length", "x-gateway-destination-endpoint"]);
    assert_eq!(routed.removed, ["x-gateway-inference-objective", "x-prefiller-host-port"]);
    assert_eq!(routed.destination(), FIRST);

    let answered = stream.send(status(200, &[("set-cookie", "a"), ("set-cookie", "b")])).remove(0);
    assert_eq!(Vec::from_iter(answered.set.keys()), ["x-went-into-resp-headers"]);
    assert!(!answered.clears_route);
}

#[test]
fn a_missing_request_id_is_supplied() {
    let routed = Rig::new(1).stream().request(CHAT, &[], BODY).remove(0);
    assert!(uuid::Uuid::parse_str(&routed.set["x-request-id"]).is_ok());
}

#[test]
fn subset_hints_are_taken_in_every_form_from_any_message() {
    let rig = Rig::new(3);
    for hint in
        [json!([SECOND]), json!(format!("127.0.0.9, {SECOND}")), json!(["a,127.0.0.1:8001"])]
    {
        for position in 0..2 {
            let mut messages = [post(CHAT, &[]), upload(BODY, true)];
            messages[position].metadata_context = Some(subset_hint(&hint));
            let mut stream = rig.stream();
            let replies: Vec<_> = messages.into_iter().flat_map(|m| stream.send(m)).collect();
            assert_eq!(replies[0].destination(), SECOND);
        }
    }
    for hint in [json!([]), json!("127.0.0.9"), json!(7)] {
        let metadata_context = Some(subset_hint(&hint));
        let message = ProcessingRequest { metadata_context, ..headers(&[(":path", "/")], true) };
        assert_eq!(rig.stream().send(message)[0].status, Some(503));
    }
}

#[test]
fn r24_an_empty_pool_gets_503_and_a_foreign_server_harms_no_count() {
    let rig = Rig::new(0);
    let refused = rig.stream().request(CHAT, &[], BODY).remove(0);
    assert_eq!(refused.status, Some(503));
    assert_eq!(refused.set["x-llm-d-request-dropped-reason"], "rejected-no-endpoints");
    let errors =
        r#"inference_model_request_error_total{error_code="ServiceUnavailable",model_name="m""#;
    assert_eq!(rig.metric(errors), Some(1.0));
    assert_eq!(rig.metric("inference_model_request_total"), Some(1.0));

    let rig = Rig::new(2);
    let mut stream = rig.stream();
    stream.request(CHAT, &[], BODY);
    let before = rig.in_flight();
    let metadata_context = Some(served("192.0.2.1:80"));
    stream.send(ProcessingRequest { metadata_context, ..status(200, &[]) });
    assert_eq!(rig.in_flight(), before);
    stream.send(download("{}", true));
    assert_eq!(rig.in_flight(), [0, 0]);
}

#[test]
fn the_count_moves_to_the_endpoint_that_served() {
    let rig = Rig::new(2);
    let mut stream = rig.stream();
    let went_first = stream.request(CHAT, &[], BODY)[0].destination() == FIRST;
    let (other, expected) = if went_first { (SECOND, [0, 1]) } else { (FIRST, [1, 0]) };
    stream.send(ProcessingRequest { metadata_context: Some(served(other)), ..status(200, &[]) });
    assert_eq!(rig.in_flight(), expected);
}

#[test]
fn malformed_json_gets_400_that_says_where() {
    let refused = Rig::new(1).stream().request(CHAT, &[], "{\"model\": 'm'}").remove(0);
    assert_eq!((refused.status, &*refused.set["content-type"]), (Some(400), "application/json"));
    assert!(refused.message().ends_with("expected a value at line 1 column 11 (byte 10)"));
}

#[test]
fn r26_r27_what_usher_cannot_read_is_routed_untouched() {
    let unknown_fields =
        r#"{"reasoning_effort":"xhigh","messages":[{"role":"x","content":[{"type":"y"}]}]}"#;
    for (path, header, body) in [
        (CHAT, ("a", "b"), unknown_fields),
        (CHAT, ("a", "b"), "{}"),
        (CHAT, ("a", "b"), ""),
        (CHAT, ("content-encoding", "gzip"), "\u{1f}not json"),
        ("/v1/load_lora_adapter", REWRITE, r#"{"lora_name":"a"}"#),
        ("/v1/audio/transcriptions", ("content-type", "multipart/form-data"), "--x\r\n"),
    ] {
        let replies = Rig::new(1).stream().request(path, &[header], body);
        assert_eq!((replies[0].destination(), body_of(&replies)), (FIRST, body.into()));
        assert!(replies[1].ends);
    }
}

#[test]
fn the_newer_rewrite_header_wins_even_when_empty() {
    for (newer, model) in [("new", "new"), ("", "m")] {
        let sent = [REWRITE, ("x-llm-d-model-name-rewrite", newer)];
        let replies = Rig::new(1).stream().request(CHAT, &sent, BODY);
        assert_eq!(body_of(&replies), BODY.replace("\"m\"", &format!("\"{model}\"")));
    }
}

#[test]
fn a_body_past_the_limit_is_refused_once_it_has_ended() {
    let mut stream = Rig::new(1).stream();
    stream.send(post(CHAT, &[]));
    assert_eq!(stream.send(upload(&"x".repeat(MAX_BODY + 1), false)), []);
    assert_eq!(stream.send(upload("x", true))[0].status, Some(413));
}

#[test]
fn buffered_and_streamed_modes_answer_each_message() {
    for response_mode in [Mode::Buffered, Mode::Streamed] {
        let mut stream = Rig::new(1).stream();
        let first = stream.send(in_modes(Mode::Buffered, response_mode, post(CHAT, &[REWRITE])));
        assert_eq!(first[0].removed, ["x-gateway-destination-endpoint"]);
        let routed = stream.send(upload(BODY, true)).remove(0);
        let body = BODY.replace("\"m\"", "\"target\"");
        assert_eq!((routed.kind, routed.destination()), ("request body", FIRST));
        assert_eq!(routed.set["content-length"], body.len().to_string());
        assert_eq!(routed.body, Some(body));

        stream.send(status(200, &[]));
        let restored = stream.send(download(r#"{"model":"target"}"#, true)).remove(0);
        assert_eq!(restored.body.as_deref(), Some(r#"{"model":"m"}"#));
        assert_eq!(restored.set.contains_key("content-length"), response_mode == Mode::Buffered);
    }
}

#[test]
fn without_bodies_the_count_lasts_until_the_stream_closes() {
    let rig = Rig::new(1);
    let mut stream = rig.stream();
    let replies = stream.send(in_modes(Mode::None, Mode::None, post(CHAT, &[])));
    assert_eq!(replies[0].destination(), FIRST);
    stream.send(status(200, &[EVENTS]));
    assert_eq!(rig.in_flight(), [1]);
    drop(stream);
    assert_eq!(rig.in_flight(), [0]);
    assert_eq!(rig.metric("inference_model_request_duration_seconds_count"), Some(1.0));
}

#[test]
fn a_mode_that_cannot_work_is_named() {
    let upgrade = headers(&[(":method", "GET"), ("upgrade", "websocket")], false);
    let chat_in = |request, response| in_modes(request, response, post(CHAT, &[]));
    for (message, named) in [
        (chat_in(Mode::Streamed, Mode::None), "request_body_mode is STREAMED"),
        (chat_in(Mode::None, Mode::BufferedPartial), "response_body_mode is BUFFERED_P"),
        (in_modes(Mode::Buffered, Mode::None, upgrade), "request_body_mode is BUFFERED"),
        (upload(BODY, true), "request_header_mode is SKIP"),
        (ProcessingRequest { observability_mode: true, ..post(CHAT, &[]) }, "observability_mode"),
    ] {
        let refused = Rig::new(1).stream().send(message).remove(0);
        assert_eq!(refused.status, Some(500));
        assert!(refused.message().contains(named), "{}", refused.message());
    }
}

#[test]
fn a_reply_from_an_earlier_filter_passes() {
    let mut stream = Rig::new(1).stream();
    assert_eq!(kinds(&stream.send(status(401, &[]))), ["response headers"]);
    assert_eq!(body_of(&stream.send(download("no", true))), "no");
}

#[test]
fn exposes_the_required_input_token_histogram() {
    let rig = Rig::new(1);
    for (model, target, tokens) in
        [("m10", "t10", 10), ("m10", "t10", 20), ("m10", "t11", 30), ("m20", "t20", 40)]
    {
        let reply = json!({"usage": {"prompt_tokens": tokens}}).to_string();
        rig.complete(&[(REWRITE.0, target)], &json!({"model": model}).to_string(), 200, &reply);
    }
    let required = include_str!("../../../tests/fixtures/input_tokens.prom");
    assert!(rig.page().contains(required));
}

#[test]
#[ignore = "needs ../shared"]
fn the_required_histogram_is_the_reference_copy() {
    let ours = include_bytes!("../../../tests/fixtures/input_tokens.prom").to_vec();
    assert!(shared_files("seeds").contains(&("input_tokens.prom".into(), ours)));
}

#[test]
fn a_stream_is_timed_and_its_usage_counts_once_even_if_the_client_leaves_at_done() {
    let rig = Rig::new(1);
    let mut stream = rig.stream();
    stream.request(CHAT, &[("x-llm-d-inference-fairness-id", "a\"\n")], BODY);
    stream.send(status(200, &[EVENTS]));
    for chunk in [": wait\n\n", TOKEN, USAGE, USAGE, "data: [DONE]\n\n"] {
        stream.now += Duration::from_secs(1);
        assert_eq!(body_of(&stream.send(download(chunk, false))), chunk);
    }
    drop(stream);
    for (series, value) in [
        (r#"llm_d_epp_request_total{fairness_id="a\"\n",model_name="m",priority="0","#, 1.0),
        ("inference_objective_input_tokens_count", 1.0),
        ("llm_d_epp_request_output_tokens_sum", 5.0),
        ("llm_d_epp_request_duration_seconds_sum", 5.0),
        ("llm_d_epp_request_ttft_seconds_sum", 2.0),
        ("llm_d_epp_request_streaming_tpot_seconds_sum", 0.75),
        ("llm_d_epp_request_streaming_itl_seconds_count", 3.0),
        ("llm_d_epp_request_ntpot_seconds_sum", 1.0),
        ("usher_replies_without_usage_total", 0.0),
    ] {
        assert_eq!(rig.metric(series), Some(value), "{series}");
    }
}

#[test]
fn failures_and_missing_usage_are_counted_apart() {
    let rig = Rig::new(1);
    for code in [500, 200] {
        rig.complete(&[], BODY, code, "{}");
        assert_eq!(rig.metric("llm_d_epp_prefix_indexer_size"), Some(f64::from(code == 200)));
    }
    let failed = r#"inference_objective_request_error_total{error_code="ModelServerError""#;
    assert_eq!(rig.metric(failed), Some(1.0));
    assert_eq!(rig.metric("usher_replies_without_usage_total"), Some(1.0));
}

#[test]
fn clients_cannot_make_more_label_sets_than_the_limit() {
    let rig = Rig::new(1);
    for index in 0..MAX_LABEL_SETS + 5 {
        let model = format!("{index}{}", "é".repeat(1000));
        rig.stream().request(CHAT, &[], &json!({"model": model}).to_string());
    }
    let page = rig.page();
    let totals = page.lines().filter(|line| line.starts_with("inference_model_request_total"));
    assert_eq!(totals.count(), MAX_LABEL_SETS + 1);
    assert_eq!(rig.metric(r#"inference_model_request_total{model_name="other""#), Some(5.0));
    assert!(page.lines().all(|line| line.len() < 800));
}

#[test]
fn r13_a_request_abandoned_at_any_stage_leaves_no_count() {
    let rig = Rig::new(1);
    for stage in 0..=5 {
        let mut stream = rig.stream();
        let script = [
            post(CHAT, &[]),
            upload(BODY, false),
            upload("", true),
            status(200, &[EVENTS]),
            download(TOKEN, false),
        ];
        script.into_iter().take(stage).for_each(|message| drop(stream.send(message)));
        assert_eq!(rig.in_flight(), [u32::from(stage >= 3)]);
        drop(stream);
        assert_eq!(rig.in_flight(), [0]);
    }
    assert_eq!(rig.metric("inference_objective_running_requests"), Some(0.0));
    assert_eq!(rig.metric("inference_objective_request_duration_seconds_count"), None);
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn any_chunking_of_a_request_gives_the_same_replies(size in 1..120usize, cut in 0..3usize) {
        let whole = format!(r#"{{"messages":[{{"content":"{}"}}],"model":"m"}}"#, r"a\n".repeat(30));
        let body = &whole[..whole.len() - cut];
        let replies = |size| {
            let (mut stream, pieces) = (Rig::new(1).stream(), body.as_bytes().chunks(size));
            let mut replies = stream.send(post(CHAT, &[REWRITE, ("x-request-id", "1")]));
            for (piece, ends) in pieces.map(|piece| (piece, false)).chain([(&[][..], true)]) {
                replies.extend(stream.send(upload(str::from_utf8(piece).unwrap(), ends)));
            }
            replies
        };
        prop_assert_eq!(replies(size), replies(usize::MAX));
    }

    #[test]
    fn any_order_of_messages_neither_panics_nor_leaks(
        modes in (0..5, 0..5),
        script in prop::collection::vec((0..9, any::<bool>()), 0..10),
    ) {
        let rig = Rig::new(2);
        let mut stream = rig.stream();
        for (kind, ends) in script {
            let message = match kind {
                0 | 1 => post(CHAT, &[REWRITE]),
                2 => headers(&[(":path", "/other")], ends),
                3 | 4 => upload(BODY, ends),
                5 => request_trailers(),
                6 => ProcessingRequest { metadata_context: Some(served(FIRST)), ..status(200, &[EVENTS]) },
                7 => download(TOKEN, ends),
                _ => response_trailers(),
            };
            let mode = |number: i32| Mode::try_from(number).unwrap();
            stream.send(in_modes(mode(modes.0), mode(modes.1), message));
        }
        drop(stream);
        rig.0.settle_unobserved(Duration::ZERO, Instant::now());
        prop_assert_eq!(rig.in_flight(), [0, 0]);
    }
}

#[test]
fn in_flight_gauges_exist_under_every_policy_and_follow_the_stream() {
    let renamed = "plugins: [{type: inflight-load-producer, name: mine}, {type: random-picker}]";
    for rig in [Rig::new(1), Rig::configured(renamed, 1)] {
        let gauges = || {
            ["requests", "tokens"].map(|what| {
                rig.metric(&format!(
                    "llm_d_epp_inflight_{what}{{endpoint_name=\"{FIRST}\",fairness_id=\"default-flow\",\
                     namespace=\"default\",priority=\"0\",producer_name=\"inflight-load-producer\"}}"
                ))
            })
        };
        assert_eq!(gauges(), [Some(0.0); 2]);
        let mut stream = rig.stream();
        stream.request("/v1/completions", &[], r#"{"prompt":[1,2,3]}"#);
        assert_eq!(gauges(), [Some(1.0), Some(3.0)]);
        stream.send(status(200, &[EVENTS]));
        stream.send(download(TOKEN, false));
        assert_eq!(gauges(), [Some(1.0), Some(0.0)]);
        drop(stream);
        assert_eq!(gauges(), [Some(0.0); 2]);
    }
}

#[test]
fn the_configs_parsers_decide_what_is_read() {
    let with = |kind| {
        Rig::configured(&format!("plugins: [{{type: {kind}}}]\nparser: {{pluginRef: {kind}}}"), 1)
    };
    let lenient = with("passthrough-parser");
    assert_eq!(lenient.stream().request(CHAT, &[], "not json")[0].destination(), FIRST);
    let strict = with("openai-parser");
    assert_eq!(strict.stream().request("/v1/messages", &[], BODY)[0].status, Some(400));
    assert_eq!(strict.stream().send(list_models())[0].destination(), FIRST);
}

#[test]
fn filters_that_leave_nothing_give_429_even_without_a_body() {
    let rig = Rig::configured("plugins: [{type: prefill-filter}]", 1);
    let refused = rig.stream().send(list_models()).remove(0);
    assert_eq!(refused.status, Some(429));
    assert_eq!(refused.set["x-llm-d-request-dropped-reason"], "rejected-saturated");
}

#[test]
fn plugins_add_fallbacks_and_reply_headers() {
    let rig = Rig::configured(
        "plugins: [{type: destination-endpoint-served-verifier}, {type: session-affinity-scorer}, \
         {type: max-score-picker, parameters: {maxNumOfEndpoints: 5}}]",
        2,
    );
    for (metadata_context, echoed) in
        [(Some(served(SECOND)), SECOND), (None, "fail: missing envoy lb metadata")]
    {
        let mut stream = rig.stream();
        let token = ("x-session-token", "ZGVmYXVsdC8xMjcuMC4wLjE6ODAwMQ==");
        let routed = stream.request(CHAT, &[token], BODY).remove(0);
        assert_eq!(routed.destination(), format!("{SECOND},{FIRST}"));
        let reply =
            stream.send(ProcessingRequest { metadata_context, ..status(200, &[]) }).remove(0);
        assert_eq!(reply.set["x-conformance-test-served-endpoint"], echoed);
        assert_eq!(reply.set[token.0], token.1);
    }
}

#[test]
fn r14_a_silent_request_is_counted_for_as_long_as_its_stream_lasts() {
    let limit = "plugins: [{name: d, type: concurrency-detector, parameters: {maxConcurrency: 2}}]\n\
                 schedulingProfiles: [{name: p, plugins: [{pluginRef: d}]}]";
    let rig = Rig::configured(limit, 1);
    let [mut first, mut second, mut third] = [(); 3].map(|()| rig.stream());
    first.request(CHAT, &[], BODY);
    second.request(CHAT, &[], BODY);
    third.now += Duration::from_secs(600);
    assert_eq!((third.request(CHAT, &[], BODY)[0].status, rig.in_flight()), (Some(429), vec![2]));
}
