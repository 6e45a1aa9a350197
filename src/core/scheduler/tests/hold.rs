//! Sessions of 301 blocks each, on caches of 1,000 blocks.

use super::*;
use crate::core::flow_control::{FullReaches, Hold};

const SECOND: Duration = Duration::from_secs(1);

fn turn(session: u64) -> Prompt {
    prompt(session, 300, 0)
}

/// Three sessions that pause for 10 s fill the first endpoint, which also runs a small request.
fn crowded(plugins: &str, has_sessions: bool) -> Fixture {
    let mut fixture = Fixture::new(plugins, 1);
    fixture.report(0, Reading { capacity_tokens: Some(64_000), ..waiting(0) });
    fixture.occupy(&[1]);
    for round in 0..4 {
        fixture.now += 10 * SECOND;
        let first = if has_sessions { 1 } else { 10 * round + 10 };
        (first..first + 3).for_each(|session| _ = fixture.serve(turn(session)));
    }
    fixture
}

fn hold_on(terms: HoldTerms, fixture: &mut Fixture, prompt: Prompt) -> Option<Hold> {
    match fixture.offer(prompt, terms) {
        Ok(assignment) => {
            fixture.finish(assignment, RAN);
            None
        }
        Err(Unassigned::MustWait(wait)) => wait.hold(),
        Err(other) => panic!("{other:?}"),
    }
}

fn hold_of(fixture: &mut Fixture, prompt: Prompt) -> Option<Hold> {
    hold_on(HoldTerms { behind: Some(&FullReaches::default()), ..<_>::default() }, fixture, prompt)
}

#[test]
fn a_request_that_would_evict_a_live_session_waits_until_one_has_ended() {
    let mut fixture = crowded("[]", true);
    let hold = hold_of(&mut fixture, turn(4)).unwrap();
    assert_eq!((hold.since, hold.until), (fixture.now, fixture.now + 240 * SECOND));
    assert!(fixture.preview(turn(4)).would_hold);
    fixture.now += 10 * SECOND;
    assert_eq!([2, 3].map(|session| hold_of(&mut fixture, turn(session))), [None; 2]);
    assert!(hold_of(&mut fixture, turn(4)).is_some());
    fixture.now += 3 * SECOND;
    assert_eq!(hold_of(&mut fixture, turn(4)), None);
}

#[test]
fn what_is_small_or_fits_is_not_held() {
    let mut fixture = crowded("[]", true);
    assert_eq!(hold_of(&mut fixture, prompt(4, 90, 0)), None);
    assert!(hold_of(&mut fixture, prompt(5, 90, 0)).is_some());
    assert_eq!(hold_of(&mut fixture, prompt(6, 8, 0)), None);
}

#[test]
fn nothing_is_held_without_sessions_under_other_scorers_or_with_the_hold_off() {
    assert_eq!(hold_of(&mut crowded("[]", false), turn(4)), None);
    for plugins in
        ["[{type: prefix-cache-scorer}]", "[{type: usher-cost-scorer}, {type: queue-scorer}]"]
    {
        assert_eq!(hold_of(&mut crowded(plugins, true), turn(4)), None);
    }
    let mut fixture = crowded("[]", true);
    fixture.scheduler.settings.max_hold = Duration::ZERO;
    assert_eq!(hold_of(&mut fixture, turn(4)), None);
}

#[test]
fn a_retry_keeps_the_time_that_it_has_waited_and_goes_at_the_limit() {
    let mut fixture = crowded("[]", true);
    let since = fixture.now;
    for _ in 0..24 {
        assert_eq!(hold_of(&mut fixture, turn(4)).unwrap().since, since);
        fixture.now += 10 * SECOND;
        (1..=3).for_each(|session| _ = fixture.serve(turn(session)));
    }
    assert_eq!(hold_of(&mut fixture, turn(4)), None);
}

#[test]
fn a_request_is_let_go_in_time_for_its_deadline() {
    let mut fixture = crowded("[]", true);
    let (full, now) = (FullReaches::default(), fixture.now);
    let terms =
        HoldTerms { behind: Some(&full), deadline: Some((now, 5 * SECOND)), ..<_>::default() };
    assert_eq!(hold_on(terms, &mut fixture, turn(4)).unwrap().until, now + 4 * SECOND);
    fixture.now += 4 * SECOND;
    assert_eq!(hold_on(terms, &mut fixture, turn(4)), None);
}

#[test]
fn an_endpoint_that_is_idle_for_longer_than_the_usual_pause_takes_a_held_request() {
    let mut fixture = Fixture::new("[]", 1);
    fixture.report(0, Reading { capacity_tokens: Some(64_000), ..waiting(0) });
    for pause in [1, 1, 60, 1, 1, 1] {
        fixture.now += pause * SECOND;
        (1..=3).for_each(|session| _ = fixture.serve(turn(session)));
    }
    assert!(hold_of(&mut fixture, turn(4)).is_some());
    fixture.now += 2 * SECOND;
    assert_eq!(hold_of(&mut fixture, turn(4)), None);
}

#[test]
fn questions_about_popular_documents_are_no_sessions() {
    let mut fixture = crowded("[]", false);
    let mut random = Rng::with_seed(1);
    for question in 0..300 {
        fixture.now += SECOND;
        let asked = prompt(random.u64(1..9), 300 + random.u64(..3), question);
        assert!(hold_of(&mut fixture, asked).is_none() || question < 50, "{question}");
    }
}

#[test]
fn a_long_session_moves_only_to_an_endpoint_with_half_the_batch() {
    for (busy, expected) in [([9, 6], 0), ([9, 4], 1)] {
        let mut fixture = Fixture::new("[]", 2);
        let reading = |kv_usage| Reading { capacity_tokens: Some(64_000), kv_usage, ..waiting(0) };
        [Some(1.0), None]
            .into_iter()
            .enumerate()
            .for_each(|(at, kv)| fixture.report(at, reading(kv)));
        for _ in 0..6 {
            fixture.now += SECOND / 4;
            fixture.warm(0, turn(1));
        }
        fixture.occupy(&busy);
        // The cost alone would move it, away from a full cache with a long backlog.
        let _backlog = fixture.send_to(0, prompt(2, 600, 0));
        assert_eq!(fixture.serve(turn(1)), expected, "{busy:?}");
    }
}

#[test]
fn one_shot_requests_are_not_held_once_the_sessions_have_gone() {
    let mut fixture = crowded("[]", true);
    for request in 100..120 {
        fixture.now += 10 * SECOND;
        fixture.serve(turn(request));
    }
    let _running = [200, 201, 202].map(|request| fixture.send(turn(request)));
    assert_eq!(hold_of(&mut fixture, turn(203)), None);
}

#[test]
fn a_held_request_that_may_wait_no_longer_passes_an_endpoints_limit() {
    let mut fixture = crowded("[]", true);
    let since = hold_of(&mut fixture, turn(4)).map(|hold| hold.since);
    fixture.policy = policy("featureGates: [flowControl]");
    fixture.report(0, waiting(99));
    assert!(fixture.try_send(turn(4)).is_err());
    assert!(fixture.offer(turn(4), HoldTerms { since, ..<_>::default() }).is_ok());
}

#[test]
fn a_request_that_wants_only_a_hit_gets_its_answer_at_once() {
    let (mut fixture, full) = (crowded("[]", true), FullReaches::default());
    fixture.headers = vec![("prefer", "if-available")];
    let verdict = fixture.offer(turn(4), HoldTerms { behind: Some(&full), ..<_>::default() });
    assert_eq!(verdict.err(), Some(Unassigned::NotCached));
}

#[test]
fn a_crowded_model_holds_up_no_other_and_takes_none_of_its_room() {
    let mut fixture = models::serving("[]", &["m", "other"]);
    (0..2)
        .for_each(|at| fixture.report(at, Reading { capacity_tokens: Some(64_000), ..waiting(0) }));
    fixture.occupy(&[1, 0]);
    for _ in 0..4 {
        fixture.now += 10 * SECOND;
        (1..4).for_each(|session| _ = fixture.serve(turn(session)));
    }
    assert!(hold_of(&mut fixture, turn(4)).is_some());
    fixture.model = "other";
    assert_eq!(hold_of(&mut fixture, turn(5)), None);
}
