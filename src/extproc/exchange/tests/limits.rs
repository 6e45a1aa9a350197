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

#[test]
fn a_silent_upload_is_refused_only_while_it_holds_buffers_that_are_short() {
    let rig = Rig::new(1);
    let uploading = |bytes| {
        let mut stream = rig.stream();
        stream.send(post(CHAT, &[]));
        stream.send(upload(&" ".repeat(bytes), false));
        stream
    };
    let (mut small, mut first) = (uploading(100), uploading(MAX_BODY / 2));
    assert_eq!(first.fall_silent(), []);
    let mut second = uploading(MAX_BODY / 2);
    assert_eq!((small.fall_silent(), first.fall_silent()[0].status), (vec![], Some(408)));
    assert_eq!(second.fall_silent(), []);
}

#[test]
fn a_very_long_model_name_passes_but_is_never_restored() {
    let (rig, body) = (Rig::new(1), format!("{{\"model\":\"{}\"}}", "é".repeat(600)));
    assert_eq!(body_of(&rig.stream().request(CHAT, &[], &body)), body);
    assert!(rig.stream().request(CHAT, &[REWRITE], &body)[0].message().contains("1024 bytes"));
}
