use super::{IdKind::*, *};

fn ids(texts: &[&str]) -> Vec<Id> {
    texts.iter().map(|text| Id::of(text.as_bytes()).unwrap()).collect()
}

fn in_body(body: &str) -> NamedIds {
    let mut named = NamedIds::default();
    named.read_body(body.as_bytes());
    named
}

/// What a reply issues, which must not depend on how it is cut.
fn issued(kind: IdKind, request: &str, reply: &str) -> Vec<(Id, IdKind)> {
    let read = |size| {
        let (mut scanner, mut found) = (IdScanner::new(kind, in_body(request)), Vec::new());
        for chunk in reply.as_bytes().chunks(size) {
            scanner.feed(chunk, |id, kind| found.push((id, kind)));
        }
        found
    };
    (1..reply.len()).for_each(|size| assert_eq!(read(size), read(usize::MAX), "{size}"));
    read(usize::MAX)
}

#[test]
fn the_hash_of_an_id_is_part_of_the_shared_format() {
    assert_eq!(Id::of(b"resp_1"), Some(Id(0x4cf1b676695311c6)));
}

#[test]
fn words_and_prose_are_no_ids() {
    for text in ["", "a1", "assistant", "see resp_1", "a/b/c1", &"a".repeat(201)] {
        assert_eq!(Id::of(text.as_bytes()), None, "{text}");
    }
}

#[test]
fn an_id_is_found_in_a_path_a_query_or_a_header() {
    let mut named = NamedIds::default();
    named.read_header("x-session-id", b"session-1");
    named.read_header("x-request-id", b"request-1");
    named.read_path("/v1/responses/resp%5F1/input_items?after=msg_2&model=llama-3&limit=5");
    assert_eq!(Vec::from_iter(named.iter()), ids(&["resp_1", "input_items", "msg_2", "session-1"]));
    assert!(!named.has_reference);
    named.read_path("/v1/models/Llama-3.1-8B-Instruct");
    assert!(!named.has_reference);
    named.read_path("/v1/responses/resp_0123456789abcdef");
    assert!(named.has_reference);
}

#[test]
fn an_id_is_found_at_any_depth_and_the_outermost_comes_first() {
    let named = in_body(
        r#"{"model": "llama-3", "input": [{"type": "item_reference", "id": "msg_1"},
            {"role": "user", "content": [{"type": "input_file", "file_id": "file-2"}]}],
            "tools": [{"vector_store_ids": ["vs_3"], "parameters": {"enum": ["read_file"]}}],
            "session_params": {"id": "4abc", "offset": 0}, "previous_response_id": "resp_5"}"#,
    );
    assert_eq!(Vec::from_iter(named.iter()), ids(&["resp_5", "msg_1", "file-2", "vs_3", "4abc"]));
    assert!(named.has_reference);
}

#[test]
fn a_history_that_is_sent_again_names_nothing() {
    let named = in_body(
        r#"{"input": [{"id": "rs_1", "type": "reasoning", "summary": []},
            {"type": "function_call", "arguments": "{}", "id": "fc_2", "call_id": "call_3"},
            {"role": "user", "content": "what is \"resp_4\"?"}],
            "messages": [{"tool_calls": [{"id": "call_5", "function": {"name": "read_file"}}]},
            {"role": "tool", "tool_call_id": "call_5"}]}"#,
    );
    assert!(named.is_empty(), "{named:?}");
}

#[test]
fn forms_and_bodies_that_break_off_are_read() {
    let part =
        |name, value| format!("--b\r\nContent-Disposition: a; name=\"{name}\"\r\n\r\n{value}\r\n");
    let form = part("model", "sora-2") + &part("video", "vid_1") + &part("text", "a_b c") + "--b--";
    for body in [&form, "model=sora-2&video=vid%5F1", r#"{"video": "vid_1", "text": "cut sh"#] {
        assert_eq!(Vec::from_iter(in_body(body).iter()), ids(&["vid_1"]), "{body}");
    }
}

#[test]
fn a_body_full_of_ids_is_bounded_and_hides_none_at_its_top() {
    let many = Vec::from_iter((0..5000).map(|number| format!("\"doc_{number}\""))).join(",");
    let named = in_body(&format!(r#"{{"input": [{many}], "conversation": "conv_1"}}"#));
    assert_eq!((named.iter().count(), named.iter().next()), (257, Id::of(b"conv_1")));
}

#[test]
fn a_reply_issues_its_own_id_and_its_parts_once() {
    let padding = "x".repeat(300);
    let reply = format!(
        "event: response.created\ndata: {{\"response\": {{\"id\" : \"resp_1\", \
         \"previous_response_id\": \"resp_0\", \"metadata\": {{\"user_id\": \"user-7\"}}}}}}\n\n\
         data: {{\"item\":{{\"id\":\"fc_2\",\"call_id\":\"call_3\",\"valid\":\"a_b_c\"}}}}\n\n\
         data: {{\"item_id\":\"fc_2\",\"delta\":\"{padding} \\\"id\\\":\\\"text_4\\\"\"}}\n\n\
         data: {{\"container_id\":\"cntr_5\"}}\n\n"
    );
    let request = r#"{"previous_response_id": "resp_0", "metadata": {"user_id": "user-7"}}"#;
    let expected = ids(&["resp_1", "fc_2", "cntr_5"]).into_iter().zip([Object, Part, Part]);
    assert_eq!(issued(Object, request, &reply), Vec::from_iter(expected));
}

#[test]
fn an_id_that_the_client_chose_is_issued_too() {
    let expected = [(ids(&["mine-1"])[0], Object)];
    assert_eq!(issued(Object, r#"{"request_id": "mine-1"}"#, r#"{"id":"mine-1"}"#), expected);
    assert_eq!(issued(Object, r#"{"session_id": "mine-1"}"#, r#""mine-1""#), expected);
}

#[test]
fn a_generation_issues_one_id() {
    let reply = r#"{"id":"chatcmpl-1","choices":[{"tool_calls":[{"id":"call_2"}]}]}"#;
    assert_eq!(issued(Generation, "{}", reply), [(ids(&["chatcmpl-1"])[0], Generation)]);
}

#[test]
fn a_reply_issues_no_more_than_the_limit() {
    let list = Vec::from_iter((0..70).map(|number| format!(r#"{{"id":"file-{number}"}}"#)));
    let mut count = 0;
    IdScanner::new(Object, NamedIds::default()).feed(list.join(",").as_bytes(), |_, _| count += 1);
    assert_eq!(count, 64);
}
