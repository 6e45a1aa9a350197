//! Requests from a gateway that shows no reply.

use super::*;
use crate::core::pool::Reading;

const LONGEST: Duration = Duration::from_secs(300);

fn hand_off(rig: &Rig) -> String {
    let mut stream = rig.stream();
    stream.send(headers(&[("x-epp-host", "usher")], false));
    let body = BODY.replace("Hi", &fastrand::u64(..).to_string());
    stream.send(upload(&body, true))[0].destination().into()
}

fn after(seconds: u64) -> Instant {
    Instant::now() + Duration::from_secs(seconds)
}

#[test]
fn a_burst_between_two_scrapes_is_spread() {
    let rig = Rig::new(4);
    (0..40).for_each(|_| drop(hand_off(&rig)));
    assert!(rig.in_flight().iter().all(|count| (9..=11).contains(count)), "{:?}", rig.in_flight());
}

#[test]
fn the_count_follows_only_gauges_that_were_read_after_the_requests_arrived() {
    let rig = Rig::new(1);
    (0..5).for_each(|_| drop(hand_off(&rig)));
    let report = |waiting, running| {
        let reading =
            Reading { waiting: Some(waiting), running: Some(running), ..Reading::default() };
        rig.0.pool.members()[0].publish(reading, 0, after(60), Duration::ZERO);
        rig.0.settle_unobserved(LONGEST, after(1));
        (rig.in_flight()[0], rig.metric("llm_d_epp_inflight_tokens") > Some(0.0))
    };
    let seen = [report(0, 0), report(2, 9), report(0, 3), report(0, 0)];
    assert_eq!(seen, [(5, true), (5, true), (3, false), (0, false)]);
}

#[test]
fn with_no_gauges_a_request_counts_for_ten_seconds() {
    let rig = Rig::new(1);
    hand_off(&rig);
    let is_counted = [9, 11].map(|seconds| rig.0.settle_unobserved(LONGEST, after(seconds)));
    assert_eq!(is_counted, [true, false]);
    assert_eq!(rig.in_flight(), [0]);
}

#[test]
fn an_endpoint_counts_the_latest_4096_and_the_status_page_keeps_500() {
    let rig = Rig::new(1);
    (0..4100).for_each(|_| drop(hand_off(&rig)));
    rig.0.settle_unobserved(LONGEST, after(0) - Duration::from_secs(60));
    assert_eq!((rig.in_flight(), rig.0.metrics.decisions.recent().len()), (vec![4096], 500));
}
