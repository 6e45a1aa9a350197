use super::*;

#[test]
fn full_buffers_refuse_large_requests_but_not_small_ones_and_free_themselves() {
    let (rig, large) = (Rig::new(1), format!("{{\"prompt\":\"{}\"}}", "a".repeat(MAX_BODY - 20)));
    let mut stalled = rig.stream();
    stalled.send(post(CHAT, &[]));
    stalled.send(upload(&large, false));

    let refusal = &rig.stream().request(CHAT, &[], &large)[0];
    assert_eq!((refusal.status, &*refusal.set["retry-after"]), (Some(429), "1"));
    assert!(refusal.message().contains("--max-buffered-bytes"));
    assert_eq!(rig.stream().request(CHAT, &[], BODY)[0].destination(), FIRST);

    // R01: a body's room is given back as soon as it has been forwarded.
    assert_eq!(body_of(&stalled.send(upload("", true))), large);
    assert_eq!((rig.1.used(), rig.in_flight()), (0, vec![1]));
}

#[test]
fn with_full_buffers_a_long_event_line_passes_whole_and_unread() {
    let (rig, half) = (Rig::new(1), "a".repeat(MAX_BODY * 2 / 3));
    let mut streams = [rig.stream(), rig.stream()];
    let line = format!("data: {{\"text\":\"{half}");
    let sent = streams.each_mut().map(|stream| {
        stream.request(CHAT, &[REWRITE], BODY);
        stream.send(status(200, &[EVENTS]));
        body_of(&stream.send(download(&line, false)))
    });
    assert_eq!(sent, ["", &line]);
    assert_eq!(body_of(&streams[0].send(download("\"}\n", false))), line + "\"}\n");
    assert_eq!(rig.1.used(), 0);
}

fn uploading(rig: &Rig, bytes: usize) -> Stream {
    let mut stream = rig.stream();
    stream.send(post(CHAT, &[]));
    stream.send(upload(&" ".repeat(bytes), false));
    stream
}

/// The second at which an upload that adds `rate` bytes a second gets 408, if it does in a minute.
fn stalls_at(stream: &mut Stream, rate: usize) -> Option<u32> {
    (1..=60).find(|_| {
        stream.now += Duration::from_secs(1);
        let replies = match rate {
            0 => stream.fall_silent(),
            _ => stream.send(upload(&" ".repeat(rate), false)),
        };
        replies.first().is_some_and(|reply| reply.status == Some(408))
    })
}

#[test]
fn an_upload_that_is_silent_or_drips_is_refused_only_while_it_holds_buffers_that_are_short() {
    for rate in [0, 1, 1000] {
        let rig = Rig::new(1);
        let (mut small, mut first) = (uploading(&rig, 100), uploading(&rig, MAX_BODY / 2));
        assert_eq!(stalls_at(&mut first, rate.min(1)), None);
        let mut second = uploading(&rig, MAX_BODY / 2);
        assert_eq!((stalls_at(&mut small, rate), stalls_at(&mut second, rate)), (None, Some(10)));
        assert_eq!(stalls_at(&mut first, rate.min(1)), None);
    }
}

#[test]
fn a_slow_upload_that_keeps_growing_is_left_alone_in_full_buffers() {
    let rig = Rig::new(1);
    let _hog = uploading(&rig, MAX_BODY * 2 / 3);
    assert_eq!(stalls_at(&mut uploading(&rig, 70_000), 3000), None);
}

#[test]
fn a_stalled_upload_gives_way_to_a_request_that_it_shut_out_of_half_empty_buffers() {
    let rig = Rig::new(1);
    let mut stalled = uploading(&rig, MAX_BODY / 3);
    assert_eq!(rig.stream().request(CHAT, &[], &" ".repeat(MAX_BODY))[0].status, Some(429));
    assert_eq!((stalls_at(&mut stalled, 0), rig.1.used()), (Some(10), 0));
}

#[test]
fn the_hashes_of_long_videos_are_counted_while_they_run_and_cut_when_buffers_are_short() {
    let rig = Rig::new(1);
    let body = json!({"messages": [{"content": vec![json!({"video_url": "v"}); 4]}]}).to_string();
    let mut streams = Vec::from_iter((0..40).map(|_| rig.stream()));
    let (mut whole, mut held) = (0, 0);
    for stream in &mut streams {
        let replies = stream.request(CHAT, &[("x-llm-d-video-duration-seconds", "600")], &body);
        assert_eq!(replies[0].destination(), FIRST);
        whole += usize::from(stream.held_by_features() > 100_000);
        held += stream.held_by_features().saturating_sub(64 << 10);
    }
    assert!((5..10).contains(&whole) && held <= MAX_BODY / 2, "{whole} hold {held}");
    assert_eq!(rig.1.used(), held);
    for stream in &mut streams {
        stream.send(status(200, &[]));
        stream.send(download("{}", true));
    }
    assert_eq!(rig.1.used(), 0);
}

#[test]
fn a_body_stays_counted_while_it_is_scanned_for_a_client_that_left() {
    let rig = Rig::new(1);
    let job = uploading(&rig, MAX_BODY).end_upload_unparsed();
    assert_eq!(rig.1.used(), MAX_BODY - (64 << 10));
    drop(job);
    assert_eq!(rig.1.used(), 0);
}

#[test]
fn a_very_long_model_name_passes_but_is_never_restored() {
    let (rig, body) = (Rig::new(1), format!("{{\"model\":\"{}\"}}", "é".repeat(600)));
    assert_eq!(body_of(&rig.stream().request(CHAT, &[], &body)), body);
    assert!(rig.stream().request(CHAT, &[REWRITE], &body)[0].message().contains("1024 bytes"));
}

#[test]
fn an_endless_upload_is_refused_after_256_mib_more() {
    let rig = Rig::new(1);
    let (mut stream, chunk) = (uploading(&rig, MAX_BODY + 1), " ".repeat(8 << 20));
    let refusal = (1..40).find_map(|n| Some((n, stream.send(upload(&chunk, false)).pop()?.status)));
    assert_eq!((refusal, rig.1.used()), (Some((256 / 8 + 1, Some(413))), 0));
}

#[test]
fn a_usage_value_over_64_kib_passes_unread() {
    for (padding, tokens) in [(60 << 10, Some(11.0)), (64 << 10, None)] {
        let (rig, padding) = (Rig::new(1), "a".repeat(padding));
        let reply = json!({"usage": {"prompt_tokens": 11, "x": padding}}).to_string();
        let mut stream = rig.stream();
        stream.request(CHAT, &[], BODY);
        stream.send(status(200, &[]));
        assert!(body_of(&stream.send(download(&reply, true))) == reply);
        assert_eq!(rig.metric("inference_objective_input_tokens_sum"), tokens);
    }
}
