mod traffic;

use std::{ops::Range, sync::atomic::Ordering::Relaxed, time::Duration};

use super::Fault;
use crate::core::scheduler::{Outcome, Unassigned, test_support::*};
use crate::testing::target;

const STOCK: &str = "[{type: queue-scorer}, {type: prefix-cache-scorer}]";

/// Sends requests 10 ms apart, and returns their endpoints. `fails` takes an endpoint and request.
fn serve(
    fixture: &mut Fixture,
    requests: impl IntoIterator<Item = u64>,
    fails: impl Fn(usize, u64) -> bool,
) -> Vec<usize> {
    serve_with(Fault::Status(500), fixture, requests, fails)
}

fn serve_with(
    fault: Fault,
    fixture: &mut Fixture,
    requests: impl IntoIterator<Item = u64>,
    fails: impl Fn(usize, u64) -> bool,
) -> Vec<usize> {
    let serve_one = |request| {
        fixture.now += Duration::from_millis(10);
        let mut assignment = fixture.send(prompt(request, 0, 0));
        let index = index_of(&assignment);
        match fails(index, request) {
            true => _ = fixture.scheduler.record_fault(&mut assignment, fault, fixture.now),
            false => fixture.scheduler.record_delivery(&mut assignment, fixture.now),
        }
        fixture.finish(assignment, Outcome::Refused);
        index
    };
    requests.into_iter().map(serve_one).collect()
}

fn count_on(index: usize, went: &[usize]) -> usize {
    went.iter().filter(|&&other| other == index).count()
}

fn ejected(fixture: &mut Fixture) -> Vec<usize> {
    let all = fixture.scheduler.overview(fixture.now).into_iter().enumerate();
    all.filter(|(_, endpoint)| endpoint.is_out_of_use).map(|(index, _)| index).collect()
}

/// Three endpoints, of which the first has the shortest queue. The readings stay fresh for an hour.
fn with_a_favourite(plugins: &str) -> Fixture {
    let mut fixture = Fixture::new(plugins, 3);
    let now = fixture.now;
    fixture.now += Duration::from_secs(3600);
    for (index, queue) in [0, 5, 5].into_iter().enumerate() {
        fixture.report(index, waiting(queue));
    }
    fixture.now = now;
    fixture
}

#[test]
fn a_broken_endpoint_that_looks_idle_loses_few_requests_under_any_policy() {
    for plugins in ["[]", STOCK, "[{type: random-picker}]"] {
        let distinct = serve(&mut with_a_favourite(plugins), 0..200, |index, _| index == 0);
        let alike = serve(&mut with_a_favourite(plugins), [7; 200], |index, _| index == 0);
        assert_eq!([count_on(0, &distinct), count_on(0, &alike)], [5, 1], "{plugins}");
    }
}

#[test]
fn a_shadow_would_probe_an_ejected_endpoint_only_once() {
    let mut fixture = with_a_favourite(STOCK);
    serve(&mut fixture, 0..10, |index, _| index == 0);
    fixture.now += Duration::from_secs(2);
    let choices = (0..20).map(|request| fixture.preview(prompt(request, 0, 0)).choice.unwrap());
    assert_eq!(choices.filter(|choice| choice.address == target(0).address).count(), 1);
}

#[test]
fn probes_back_off_and_the_return_is_gradual() {
    let mut fixture = with_a_favourite(STOCK);
    let went = serve(&mut fixture, 0..3000, |index, _| index == 0);
    let tries: Vec<_> = (0..3000).filter(|&at| went[at] == 0).collect();
    assert_eq!(tries, [0, 1, 2, 4, 104, 304, 704, 1504, 2304]);

    let went = serve(&mut fixture, 3000..3704, |_, _| false);
    let [waiting, first, fifth, sixth] =
        [4, 104, 504, 604].map(|at| count_on(0, &went[at..at + 100]));
    assert!((waiting, sixth) == (0, 100) && first < 50 && fifth > 80, "{first} {fifth}");
}

#[test]
fn most_of_a_pool_may_be_ejected_but_never_all_of_it() {
    let mut fixture = Fixture::new("[]", 5);
    let went = serve(&mut fixture, 0..90, |index, _| index != 4);
    assert_eq!((ejected(&mut fixture), count_on(4, &went)), (vec![0, 1, 2, 3], 90 - 4 * 3));
    serve(&mut fixture, 90..900, |_, _| true);
    assert!(ejected(&mut fixture).len() < 5);

    fixture.pool.members().iter().for_each(|member| member.is_refusing.store(true, Relaxed));
    assert!(fixture.try_send(prompt(1, 0, 0)).is_ok());
}

#[test]
fn retries_of_a_poison_request_eject_nothing() {
    let mut fixture = with_a_favourite(STOCK);
    for _ in 0..3000 {
        serve(&mut fixture, [7], |_, _| true);
        assert_eq!(states(&mut fixture), ["healthy"; 3]);
    }
}

#[test]
fn failures_that_follow_the_traffic_eject_nobody_and_show_a_failing_pool() {
    let mut fixture = with_a_favourite(STOCK);
    let went = serve(&mut fixture, 0..3, |_, _| true);
    assert_eq!((went, serve(&mut fixture, [3], |_, _| true) == [0]), (vec![0; 3], false));
    for request in 4..100 {
        serve(&mut fixture, [request], |_, _| true);
        assert_eq!(ejected(&mut fixture), [0; 0]);
    }
    assert_eq!(states(&mut fixture), ["failing"; 3]);
    assert_eq!(fixture.scheduler.health_news(fixture.now).is_pool_failing, Some(true));
    assert_eq!(serve(&mut fixture, 100..200, |_, _| false)[99], 0);
    assert_eq!(states(&mut fixture), ["healthy"; 3]);
}

#[test]
fn one_clients_varied_poison_among_good_traffic_keeps_every_endpoint_in_use() {
    let mut fixture = Fixture::new("[]", 8);
    let mut out_after = |requests: Range<u64>| {
        let out_after_one = |request| {
            serve(&mut fixture, [request], |_, request| request % 2 == 0);
            ejected(&mut fixture).len()
        };
        requests.map(out_after_one).sum::<usize>()
    };
    out_after(0..200);
    assert!(out_after(200..4200) < 8 * 4000 / 50);
}

#[test]
fn r05_r12_a_refusing_endpoint_is_out_and_returns_whole_but_cold() {
    let mut fixture = with_a_favourite(STOCK);
    let open = fixture.send_to(0, prompt(1, 8, 0));
    serve(&mut fixture, 2..5, |_, _| true);
    let endpoint = fixture.pool.members()[0].clone();
    endpoint.is_refusing.store(true, Relaxed);
    assert_eq!(count_on(0, &serve(&mut fixture, 5..500, |_, _| false)), 0);

    endpoint.restarts.fetch_add(1, Relaxed);
    endpoint.is_refusing.store(false, Relaxed);
    assert_eq!(serve(&mut fixture, 500..550, |_, _| false), [0; 50]);
    let again = fixture.send_to(0, prompt(1, 8, 0));
    assert_eq!(again.matched, [0]);
    [open, again].into_iter().for_each(|assignment| fixture.finish(assignment, RAN));
    assert_eq!((fixture.in_flight(), fixture.indexed_blocks()), (vec![0; 3], vec![9]));
}

#[test]
fn a_lost_device_ejects_until_a_probe_succeeds() {
    let mut fixture = with_a_favourite(STOCK);
    fixture.pool.members()[0].device_losses.fetch_add(1, Relaxed);
    assert_eq!(count_on(0, &serve(&mut fixture, 0..100, |index, _| index == 1)), 0);
    assert_eq!(serve(&mut fixture, [100], |_, _| false), [0]);
    assert!(!ejected(&mut fixture).contains(&0));
}

#[test]
fn the_flag_turns_it_all_off() {
    let mut fixture = with_a_favourite(STOCK);
    fixture.scheduler.settings.ejects = false;
    fixture.pool.members()[0].is_refusing.store(true, Relaxed);
    assert_eq!(serve(&mut fixture, 0..20, |_, _| true), [0; 20]);
}

#[test]
fn a_label_may_force_an_ejected_endpoint_but_a_load_limit_may_not() {
    let by_label = "{type: by-label, parameters: {label: role, validValues: [a]}}";
    let mut fixture = Fixture::labelled(by_label, "role", &["a", "b"]);
    fixture.pool.members()[0].is_refusing.store(true, Relaxed);
    assert_eq!(fixture.serve(prompt(1, 0, 0)), 0);

    let limit = "{type: utilization-filter, parameters: {conditions: [{metric: waiting-queue, maxValue: 1}]}}";
    let mut fixture = Fixture::reading(limit, [waiting(0), waiting(9)]);
    fixture.pool.members()[0].is_refusing.store(true, Relaxed);
    assert_eq!(fixture.try_send(prompt(1, 0, 0)).err(), Some(Unassigned::FilteredOut));
}

#[test]
fn r23_alternatives_are_healthy_best_first_and_outlast_an_affinity_filter() {
    let plugins = "{type: prefix-cache-affinity-filter}, {type: queue-scorer}";
    let mut fixture = Fixture::reading(plugins, [9, 0, 2, 1, 3].map(waiting));
    fixture.warm(0, prompt(1, 9, 0));
    fixture.pool.members()[1].is_refusing.store(true, Relaxed);
    for (count, expected) in [(2, &[3, 2][..]), (9, &[3, 2, 4])] {
        fixture.scheduler.settings.alternatives = count;
        let assignment = fixture.send(prompt(1, 9, 1));
        let expected: Vec<_> = expected.iter().map(|&index| target(index).address).collect();
        assert_eq!((index_of(&assignment), assignment.fallbacks), (0, expected));
    }
}

#[test]
fn unanswered_probes_back_off_too_and_a_due_one_is_no_alternative() {
    let mut fixture = with_a_favourite(STOCK);
    fixture.pool.members()[0].device_losses.fetch_add(1, Relaxed);
    let mut is_probe = |second: &u64| {
        let index = fixture.serve(prompt(*second, 0, 0));
        fixture.now += Duration::from_secs(1);
        index == 0
    };
    assert_eq!(Vec::from_iter((0..30).filter(&mut is_probe)), [2, 7, 16, 25]);

    fixture.now += Duration::from_secs(60);
    fixture.report(0, waiting(99));
    fixture.scheduler.settings.alternatives = 2;
    assert_eq!(fixture.send(prompt(99, 0, 0)).fallbacks.len(), 1);
}

#[test]
fn a_silent_endpoint_is_passed_over_only_while_it_owes_replies() {
    let mut fixture = with_a_favourite(STOCK);
    fixture.pool.members()[0].is_silent.store(true, Relaxed);
    assert_eq!(serve(&mut fixture, 0..9, |_, _| false), [0; 9]);
    let mut open: Vec<_> = (9..14).map(|request| fixture.send(prompt(request, 0, 0))).collect();
    assert_eq!((fixture.in_flight()[0], ejected(&mut fixture)), (3, vec![]));
    fixture.scheduler.first_token(&mut open[0], fixture.now);
    assert_eq!(fixture.serve(prompt(14, 0, 0)), 0);
}

#[test]
fn one_conversation_is_one_strike_and_its_next_turn_goes_elsewhere() {
    let mut fixture = with_a_favourite(STOCK);
    fixture.conversation = Some(7);
    assert_eq!(count_on(0, &serve(&mut fixture, 0..3, |_, _| true)), 1);
    serve(&mut fixture, 3..50, |_, _| true);
    fixture.conversation = None;
    assert_eq!(serve(&mut fixture, 50..60, |_, _| false), [0; 10]);
}

#[test]
fn a_prompt_that_grows_without_turns_is_one_conversation_too() {
    let mut fixture = with_a_favourite(STOCK);
    for turn in 1..9 {
        let assignment = fixture.send(prompt(1, 3 * turn, turn));
        assert_eq!(index_of(&assignment), 0);
        end(&mut fixture.scheduler, assignment, Some(Fault::Status(500)), fixture.now);
    }
}

#[test]
fn a_retry_after_a_hang_goes_elsewhere_whatever_its_prefix() {
    for plugins in ["[]", STOCK, "[{type: prefix-cache-affinity-filter}]"] {
        let mut fixture = Fixture::new(plugins, 3);
        fixture.warm(0, prompt(1, 500, 0));
        let hung = fixture.send(prompt(1, 500, 1));
        assert_eq!(index_of(&hung), 0);
        end(&mut fixture.scheduler, hung, Some(Fault::Left), fixture.now);
        assert_ne!(fixture.serve(prompt(1, 500, 1)), 0, "{plugins}");
        assert_eq!(index_of(&fixture.send(prompt(1, 500, 2))), 0, "{plugins}");
    }
}

#[test]
fn clients_own_bad_requests_eject_nobody_alone_or_among_good_ones() {
    for (good_before, every) in [(0, 1), (0, 2), (200, 1), (200, 2), (200, 5)] {
        for fault in [Fault::Status(400), Fault::Left] {
            let mut fixture = with_a_favourite(STOCK);
            serve(&mut fixture, 0..good_before, |_, _| false);
            for request in 1000..1400 {
                serve_with(fault, &mut fixture, [request], |_, request| request % every == 0);
                assert_eq!(states(&mut fixture), ["healthy"; 3], "{good_before}, {every}");
            }
        }
    }
}

#[test]
fn other_clients_bad_requests_do_not_part_a_conversation_from_its_endpoint() {
    let mut fixture = with_a_favourite(STOCK);
    serve(&mut fixture, [99], |_, _| false);
    assert_eq!(count_on(0, &serve_with(Fault::Status(400), &mut fixture, 0..6, |_, _| true)), 5);
    assert_eq!(serve(&mut fixture, [99], |_, _| false), [0]);
}

#[test]
fn a_quiet_pool_ejects_too_and_takes_the_endpoint_back() {
    for (fault, lost) in [(Fault::Status(500), 4), (Fault::Status(404), 7)] {
        let mut fixture = with_a_favourite(STOCK);
        let slowly = |fixture: &mut Fixture, request, is_broken| {
            fixture.now += Duration::from_secs(15);
            serve_with(fault, fixture, [request], |index, _| is_broken && index == 0)[0]
        };
        let went = Vec::from_iter((0..12).map(|request| slowly(&mut fixture, request, true)));
        assert!(count_on(0, &went) <= lost + 1, "{went:?}");
        assert_eq!(ejected(&mut fixture), [0]);
        let went = Vec::from_iter((12..30).map(|request| slowly(&mut fixture, request, false)));
        assert_eq!(went[10..], [0; 8]);
    }
}

#[test]
fn an_engine_that_is_asleep_gets_nothing_until_it_wakes() {
    let asleep = || Reading { halted: Some("is asleep"), ..waiting(0) };
    let mut fixture = Fixture::reading("", [asleep(), waiting(9)]);
    assert_eq!(serve(&mut fixture, 0..10, |_, _| false), [1; 10]);
    assert_eq!(states(&mut fixture), ["halted", "healthy"]);
    fixture.report(1, asleep());
    assert_eq!(fixture.try_send(prompt(1, 0, 0)).err(), Some(Unassigned::Halted));
    fixture.report(0, waiting(0));
    assert_eq!(serve(&mut fixture, 10..20, |_, _| false), [0; 10]);
}

#[test]
fn one_short_question_after_a_shared_preamble_hides_no_later_fault() {
    let mut fixture = with_a_favourite(STOCK);
    let mut lost = 0;
    for request in 0..50 {
        let question = if request == 0 { 0 } else { 2 };
        let assignment = fixture.send_with_tail(prompt(1, 8, request), question);
        let fault = (index_of(&assignment) == 0).then_some(Fault::Status(500));
        lost += usize::from(fault.is_some());
        end(&mut fixture.scheduler, assignment, fault, fixture.now);
    }
    assert!(lost <= 5, "{lost}");
}

#[test]
fn an_affinity_filter_delays_a_probe_but_does_not_prevent_it() {
    let mut fixture = Fixture::new("[{type: prefix-cache-affinity-filter}]", 2);
    fixture.warm(1, prompt(1, 50, 0));
    fixture.pool.members()[0].device_losses.fetch_add(1, Relaxed);
    fixture.serve(prompt(1, 50, 0));
    fixture.now += Duration::from_secs(1);
    let first_probe = (1..50).position(|request| fixture.serve(prompt(1, 50, request)) == 0);
    assert!(matches!(first_probe, Some(30..40)), "{first_probe:?}");
}

#[test]
fn a_stall_outlasts_the_clients_that_give_up() {
    let mut fixture = Fixture::new("[]", 1);
    fixture.streams = true;
    let hung = fixture.send(prompt(1, 0, 0));
    fixture.now += Duration::from_secs(31);
    assert_eq!(states(&mut fixture), ["stalled"]);
    end(&mut fixture.scheduler, hung, Some(Fault::Left), fixture.now);
    fixture.now += Duration::from_secs(1);
    assert_eq!(states(&mut fixture), ["stalled"]);
    serve(&mut fixture, [2], |_, _| false);
    assert_eq!(states(&mut fixture), ["healthy"]);
}
