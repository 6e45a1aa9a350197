use super::*;

#[test]
fn only_a_5xx_of_the_endpoint_that_served_counts_against_it() {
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
    let cases = [(500, None), (429, None), (400, None), (503, Some("127.0.0.9:1"))];
    assert_eq!(cases.map(|(code, report)| ejections_after(code, report)), [1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn unread_requests_and_retries_on_a_fallback_each_count_as_a_failure() {
    let listing = "plugins: [{type: random-picker, parameters: {maxNumOfEndpoints: 2}}]";
    for (code, report) in [(500, None), (200, Some(SECOND))] {
        let (rig, mut sent_first) = (Rig::configured(listing, 2), 0);
        for _ in 0..100 {
            let mut stream = rig.stream();
            let is_first = stream.send(post("/v1/rerank", &[]))[0].destination().starts_with(FIRST);
            sent_first += usize::from(is_first);
            let reply = status(if is_first { code } else { 200 }, &[]);
            stream.send(ProcessingRequest { metadata_context: report.map(served), ..reply });
        }
        assert_eq!((sent_first, rig.metric("usher_ejections_total")), (3, Some(1.0)));
    }
}
