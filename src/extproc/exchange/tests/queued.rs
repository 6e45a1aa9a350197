//! Requests that flow control holds.

use super::*;
use crate::core::pool::Reading;
use crate::testing::{found, policy};

const ONE_AT_A_TIME: &str = "featureGates: [flowControl]
plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 1}}]
saturationDetector: {pluginRef: concurrency-detector}
";
const WAITING: &str = "llm_d_epp_flow_control_queue_size";

fn sent(rig: &Rig, path: &str, body: &str) -> (Stream, Vec<Reply>) {
    let mut stream = rig.stream();
    let replies = stream.request(path, &[], body);
    (stream, replies)
}

fn reason(replies: &[Reply]) -> (i32, &str) {
    (replies[0].status.unwrap(), &replies[0].set["x-llm-d-request-dropped-reason"])
}

#[test]
fn a_request_waits_for_a_stream_to_end_and_one_that_left_is_never_sent() {
    for path in [CHAT, "/v1/rerank"] {
        let rig = Rig::configured(ONE_AT_A_TIME, 1);
        let (first, _) = sent(&rig, path, BODY);
        let ((left, _), (mut last, replies)) = (sent(&rig, path, BODY), sent(&rig, path, BODY));
        assert!(replies.is_empty() && last.wait(Duration::from_secs(30)).is_empty());
        assert_eq!(rig.metric(WAITING), Some(2.0));
        let listing =
            rig.stream().send(headers(&[(":method", "GET"), (":path", "/v1/models")], true));
        assert_eq!(listing[0].destination(), FIRST);

        drop((left, first));
        let replies = last.wait(Duration::ZERO);
        assert_eq!((replies[0].destination(), replies[1].body.as_deref()), (FIRST, Some(BODY)));
        assert_eq!((rig.metric(WAITING), rig.1.used(), rig.in_flight()), (Some(0.0), 0, vec![1]));
        assert!(rig.page().contains(r#"outcome="EvictedContextCancelled",priority="0"} 1"#));
    }
}

#[test]
fn a_request_that_the_gateway_answers_leaves_the_queue_with_a_record() {
    let rig = Rig::configured(ONE_AT_A_TIME, 0);
    let (mut waiting, _) = sent(&rig, CHAT, BODY);
    waiting.send(status(504, &[]));
    let record = rig.0.metrics.decisions.recent()[0].to_json();
    assert_eq!((&record["outcome"], &record["status"]), (&"abandoned".into(), &504.into()));
    assert_eq!(rig.metric(WAITING), Some(0.0));
}

#[test]
fn each_way_out_of_the_queue_has_its_status() {
    for (endpoints, full, expired) in [
        (1, (429, "rejected-saturated"), (429, "rejected-ttl-expired")),
        (0, (503, "rejected-no-endpoints"), (503, "rejected-no-endpoints")),
    ] {
        let rig =
            Rig::configured(&format!("{ONE_AT_A_TIME}flowControl: {{maxRequests: 1}}"), endpoints);
        let _running = (endpoints > 0).then(|| sent(&rig, CHAT, BODY));
        let (mut waiting, _) = sent(&rig, CHAT, BODY);
        assert_eq!(reason(&sent(&rig, CHAT, BODY).1), full);
        assert_eq!(reason(&waiting.wait(Duration::from_secs(61))), expired);
        let (mut waiting, _) = sent(&rig, CHAT, BODY);
        rig.0.flow_control.close();
        assert_eq!(reason(&waiting.wait(Duration::ZERO)), (503, "rejected-shutting-down"));
    }
}

#[test]
fn all_that_queued_requests_hold_fills_the_buffer_limit() {
    let filler = "a".repeat(60_000);
    let videos = json!({"messages": [{"content": [{"video_url": "v"}]}]});
    for (headers, body, least_bytes) in [
        (&[][..], json!({"prompt": filler}), 60_000),
        (&[("x-filler", &*filler)], json!({}), 60_000),
        (&[("x-llm-d-video-duration-seconds", "300")], videos, 16 << 10),
        (&[], json!({}), 0),
    ] {
        let rig = Rig::configured(ONE_AT_A_TIME, 0);
        let mut streams = Vec::from_iter((0..200).map(|_| rig.stream()));
        streams.retain_mut(|stream| stream.request(CHAT, headers, &body.to_string()).is_empty());
        let each = MAX_BODY / 4 * 3 / streams.len();
        assert!((8 << 10..16 << 10).contains(&(each - least_bytes)), "{each} for {least_bytes}");
    }
}

#[test]
fn a_reload_keeps_the_queue_and_one_without_flow_control_empties_it() {
    let filtering = format!(
        "{ONE_AT_A_TIME}schedulingProfiles: [{{name: p, plugins: [{{pluginRef: concurrency-detector}}]}}]"
    );
    let rig = Rig::configured(&filtering, 1);
    let mut streams = [(); 3].map(|()| sent(&rig, CHAT, BODY).0);
    rig.0.set_policy(policy(&filtering.replace("maxConcurrency: 1", "maxConcurrency: 2")));
    assert_eq!(streams[1].wait(Duration::ZERO)[0].destination(), FIRST);
    assert!(streams[2].wait(Duration::ZERO).is_empty());
    rig.0.set_policy(policy(""));
    assert_eq!(streams[2].wait(Duration::ZERO)[0].destination(), FIRST);
}

#[test]
fn neither_an_idle_reading_nor_a_stale_one_releases_or_blocks_the_queue_for_good() {
    let rig = Rig::configured("featureGates: [flowControl]", 0);
    let mut streams = Vec::from_iter((0..20).map(|_| sent(&rig, CHAT, BODY).0));
    rig.0.pool.replace([found(0)]);
    let report = |waiting, ours| {
        let reading = Reading { waiting: Some(waiting), ..Reading::default() };
        let fresh_until = Instant::now() + Duration::from_secs(5);
        rig.0.pool.members()[0].publish(reading, ours, fresh_until, Duration::ZERO);
    };
    for (waiting, ours, expected) in [(0, 0, 5), (3, 5, 7), (9, 7, 7)] {
        report(waiting, ours);
        streams[19].wait(Duration::ZERO);
        assert_eq!(rig.in_flight(), [expected]);
    }
    streams.drain(..4);
    streams[15].wait(Duration::from_secs(10));
    assert_eq!(rig.in_flight(), [5]);
}

#[test]
fn a_session_header_names_the_program_whose_tokens_are_counted() {
    let config = "featureGates: [flowControl]
plugins: [{type: agent-identity}, {type: program-aware-fairness, parameters: {lasHalfLifeSeconds: 0}}]
flowControl: {defaultPriorityBand: {fairnessPolicyRef: program-aware-fairness}}";
    let rig = Rig::configured(config, 1);
    let mut stream = rig.stream();
    stream.request(CHAT, &[("session-id", "s")], BODY);
    stream.send(status(200, &[EVENTS]));
    stream.send(download(USAGE, true));
    let service = r#"llm_d_epp_program_aware_attained_service_tokens{program_id="s"}"#;
    assert_eq!(rig.metric(service), Some(2.0 + 2.0 * 5.0));
}

#[test]
fn a_pod_that_refuses_connections_is_waited_for_and_many_tenants_keep_the_model_label() {
    let rig = Rig::configured(ONE_AT_A_TIME, 1);
    rig.0.pool.members()[0].is_refusing.store(true, Relaxed);
    let mut streams = Vec::from_iter((0..15).map(|_| rig.stream()));
    for (tenant, stream) in streams.iter_mut().enumerate() {
        let tenant = ("x-llm-d-inference-fairness-id", &*tenant.to_string());
        assert!(stream.request(CHAT, &[tenant], BODY).is_empty());
    }
    let lumped =
        format!(r#"{WAITING}{{fairness_id="other",inference_pool="default",model_name="m""#);
    assert_eq!(rig.metric(&lumped), Some(5.0));
    rig.0.pool.members()[0].is_refusing.store(false, Relaxed);
    assert_eq!(streams[0].wait(Duration::ZERO)[0].destination(), FIRST);
}

#[test]
fn a_requests_own_ttl_only_shortens_the_wait_for_room_on_an_endpoint() {
    let rig = Rig::configured(ONE_AT_A_TIME, 0);
    let [mut first, mut hasty, mut hopeful] = ["", "5s", "1h"].map(|ttl| {
        let mut stream = rig.stream();
        stream.request(CHAT, &[("x-llm-d-inference-ttl", ttl)], BODY);
        stream
    });
    assert!(hasty.wait(Duration::from_secs(10)).is_empty());
    rig.0.pool.replace([found(0)]);
    assert_eq!(first.wait(Duration::from_secs(10))[0].destination(), FIRST);
    assert!(hasty.wait(Duration::from_secs(4)).is_empty());
    assert_eq!(reason(&hasty.wait(Duration::from_secs(2))), (429, "rejected-ttl-expired"));
    assert!(hopeful.wait(Duration::from_secs(69)).is_empty());
    assert_eq!(reason(&hopeful.wait(Duration::from_secs(2))), (429, "rejected-ttl-expired"));
}
