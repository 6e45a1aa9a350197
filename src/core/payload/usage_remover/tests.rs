use super::*;
use crate::core::payload::{Framing, Rename, ReplyReader};

const TOKEN: &str = r#""choices":[{"text":"\"usage\":null","finish_reason":null}]"#;
const LAST: &str = r#""choices":[{"text":"","finish_reason":"stop"}]"#;
const COUNTS: &str = r#""usage":{"prompt_tokens":11}"#;

/// Checks that `asked` becomes `unasked`, with any line ends and in chunks of any size.
fn check(removal: UsageRemoval, asked: &[&str], unasked: &[&str]) {
    for line_end in ["\n", "\r\n", "\r"] {
        let stream = |events: &[&str], model| {
            let expand = |event: &&str| {
                let event = event.replace("TOKEN", TOKEN).replace("LAST", LAST);
                let event = event.replace("COUNTS", COUNTS).replace("MODEL", model);
                format!("data: {event}\n\n").replace("data: :", ":")
            };
            events.iter().chain(&["[DONE]"]).map(expand).collect::<String>().replace('\n', line_end)
        };
        let (input, expected) =
            (stream(asked, r#""model":"t""#), stream(unasked, r#""model":"mine""#));
        for size in (1..40).chain([input.len()]) {
            let mut reader = ReplyReader::new(Framing::Events, Some(Rename::new("mine", "t")));
            reader.remove_usage(removal);
            let chunks = input.as_bytes().chunks(size);
            let sent = Vec::from_iter(chunks.flat_map(|chunk| reader.feed(chunk, false).unwrap()));
            assert_eq!(String::from_utf8(sent).unwrap(), expected);
            assert_eq!((reader.usage().unwrap().input, reader.held_bytes()), (Some(11), 0));
        }
    }
}

#[test]
fn the_event_goes_and_so_does_each_null() {
    let asked = [
        r#"{MODEL,TOKEN,"usage":null}"#,
        r#"{"usage": null, TOKEN}"#,
        r#"{TOKEN, "usage": null, MODEL}"#,
        r#"{"choices":[],"filtered":1,"usage":null}"#,
        r#"{LAST,"usage":null}"#,
        r#"{MODEL,"choices":[],COUNTS}"#,
    ];
    let unasked =
        ["{MODEL,TOKEN}", "{TOKEN}", "{TOKEN, MODEL}", r#"{"choices":[],"filtered":1}"#, "{LAST}"];
    check(UsageRemoval::default(), &asked, &unasked);
}

#[test]
fn what_an_engine_moves_to_the_usage_event_is_moved_back() {
    let vllm = ["{LAST}", r#"{"choices":[],COUNTS,"system_fingerprint":"v"}"#];
    check(UsageRemoval::default(), &vllm, &[r#"{LAST,"system_fingerprint":"v"}"#]);
    let llama = [
        r#"{LAST,"system_fingerprint":"b"}"#,
        r#"{"timings":{"a":1},"system_fingerprint":"b",COUNTS}"#,
    ];
    let unasked = [r#"{LAST,"system_fingerprint":"b","timings":{"a":1}}"#];
    check(UsageRemoval::default(), &llama, &unasked);
}

#[test]
fn counts_beside_tokens_go_if_asking_put_them_there() {
    check(UsageRemoval::default(), &["{TOKEN}", "{LAST,COUNTS}"], &["{TOKEN}", "{LAST}"]);
    let continuous = UsageRemoval { is_continuous: true, ..UsageRemoval::default() };
    check(continuous, &["{TOKEN,COUNTS}", "{LAST,COUNTS}", "{COUNTS}"], &["{TOKEN}", "{LAST}"]);
}

#[test]
fn usage_that_comes_unasked_stays() {
    let llama = ["{TOKEN}", r#"{LAST,COUNTS,"timings":{}}"#];
    let forced = ["{TOKEN,COUNTS}", "{LAST,COUNTS}", r#"{"choices":[],COUNTS}"#];
    check(UsageRemoval::default(), &llama, &llama);
    check(UsageRemoval::default(), &forced, &forced);
    let sglang = [r#"{TOKEN,"usage":null}"#, "{LAST,COUNTS}", "{COUNTS}"];
    check(UsageRemoval { only_adds_event: true, is_continuous: true }, &sglang, &sglang[..2]);
}

#[test]
fn errors_comments_and_other_choices_keep_their_places() {
    let asked = ["{LAST}", ": ping", "{LAST}", "{TOKEN}", r#"{"error":"e",COUNTS}"#];
    check(UsageRemoval::default(), &asked, &asked);
}

#[test]
fn only_a_finishing_event_waits_and_not_past_the_end_or_the_budget() {
    let (token, last) = (format!("data: {{{TOKEN}}}\n\n"), format!("data: {{{LAST}}}\n\n"));
    for (is_last, has_room) in [(true, true), (false, false)] {
        let mut reader = ReplyReader::new(Framing::Events, None);
        reader.remove_usage(UsageRemoval::default());
        assert_eq!(
            reader.feed((token.clone() + &last).as_bytes(), false).unwrap(),
            token.as_bytes()
        );
        if !has_room {
            reader.hold_nothing_once();
        }
        assert_eq!(reader.feed(b"", is_last).unwrap(), last.as_bytes());
    }
}
