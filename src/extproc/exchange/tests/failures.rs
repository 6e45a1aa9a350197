use super::*;
use crate::core::pool::Reading;

#[test]
fn only_the_endpoint_that_served_answers_for_an_error() {
    let ejections_after = |code, report: Option<&str>| {
        let rig = Rig::new(2);
        for number in 0..100 {
            let mut stream = rig.stream();
            let replies = stream.request(CHAT, &[], &format!("{{\"n\":{number}}}"));
            let reply = status(if replies[0].destination() == FIRST { code } else { 200 }, &[]);
            stream.send(ProcessingRequest { metadata_context: report.map(served), ..reply });
        }
        rig.metric("usher_ejections_total").unwrap()
    };
    let cases = [(500, None), (503, Some("127.0.0.9:1"))];
    assert_eq!(cases.map(|(code, report)| ejections_after(code, report)), [1.0, 0.0]);
}

#[test]
fn unread_requests_and_retries_on_a_fallback_each_count_as_a_failure() {
    let listing = "plugins: [{type: random-picker, parameters: {maxNumOfEndpoints: 2}}]";
    for (code, report) in [(500, None), (200, Some(SECOND))] {
        let (rig, mut sent_first) = (Rig::configured(listing, 2), 0);
        for _ in 0..100 {
            let mut stream = rig.stream();
            let is_first = stream.request("/other", &[], "a")[0].destination().starts_with(FIRST);
            sent_first += usize::from(is_first);
            let reply = status(if is_first { code } else { 200 }, &[]);
            stream.send(ProcessingRequest { metadata_context: report.map(served), ..reply });
        }
        assert!((3..=4).contains(&sent_first), "{sent_first}");
        assert_eq!(rig.metric("usher_ejections_total"), Some(1.0));
    }
}

#[test]
fn each_ending_is_counted_by_its_kind_and_whose_fault_it_was() {
    const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
    const DONE: &str = "data: [DONE]\n\n";
    let rig = Rig::new(1);
    let play = |code, events: &[&str], ends| {
        let mut stream = rig.stream();
        stream.request(CHAT, &[], BODY);
        stream.send(status(code, &[EVENTS]));
        stream.send(download(&events.concat(), ends));
    };
    play(200, &[TOKEN, DONE], true);
    for (code, events, ends, source, kind) in [
        (500, &[][..], true, "engine", "server_error"),
        (200, &["data: {\"error\":{\"code\":500}}\n\n", DONE], true, "engine", "error_in_reply"),
        (429, &[], true, "engine", "refused"),
        (200, &[DONE], true, "engine", "empty_reply"),
        (200, &[TOKEN], true, "engine", "cut_reply"),
        (200, &[TOKEN, "data: {\"error\":{\"code\":400}}\n\n"], true, "client", "bad_request"),
        (200, &[TOKEN], false, "client", "left"),
    ] {
        let series = format!(r#"usher_request_errors_total{{kind="{kind}",source="{source}"}}"#);
        assert_eq!(rig.metric(&series), Some(0.0), "{kind}");
        play(code, events, ends);
        assert_eq!(rig.metric(&series), Some(1.0), "{kind}");
    }
    let model_server_errors = r#"llm_d_epp_request_error_total{error_code="ModelServerError""#;
    assert_eq!(rig.metric(model_server_errors), Some(4.0));
    let outcomes =
        rig.0.metrics.decisions.recent().into_iter().map(|d| d.to_json()["outcome"].clone());
    assert_eq!(outcomes.filter(|outcome| outcome == "failed").count(), 4);
}

#[test]
fn a_prompt_whose_client_leaves_before_any_output_evicts_nothing() {
    let rig = Rig::new(1);
    let reading = Reading { capacity_tokens: Some(2000), ..Reading::default() };
    rig.0.pool.members()[0].publish(reading, 0, Instant::now(), Duration::from_secs(60));
    let body = |letter: &str, bytes| format!(r#"{{"prompt":"{}"}}"#, letter.repeat(bytes));
    let matched = |body: &str, is_answered| {
        let mut stream = rig.stream();
        stream.request("/v1/completions", &[], body);
        if is_answered {
            stream.send(status(200, &[]));
            stream.send(download("{}", true));
        }
        drop(stream);
        rig.0.metrics.decisions.recent()[0].to_json()["matched_tokens"].clone()
    };
    matched(&body("a", 4096), true);
    matched(&body("b", 50_000), false);
    assert_eq!(matched(&body("a", 4096), true), 1024);
}
