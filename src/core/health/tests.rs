use std::{ops::Range, sync::atomic::Ordering::Relaxed, time::Duration};

use crate::core::scheduler::{Outcome, Unassigned, test_support::*};
use crate::testing::target;

const STOCK: &str = "[{type: queue-scorer}, {type: prefix-cache-scorer}]";

/// Sends requests 10 ms apart, and returns their endpoints. `fails` takes an endpoint and request.
fn serve(
    fixture: &mut Fixture,
    requests: impl IntoIterator<Item = u64>,
    fails: impl Fn(usize, u64) -> bool,
) -> Vec<usize> {
    let serve_one = |request| {
        fixture.now += Duration::from_millis(10);
        let assignment = fixture.send(prompt(request, 0, 0));
        let (index, has_failed) = (index_of(&assignment), fails(index_of(&assignment), request));
        fixture.scheduler.record_response(&assignment, has_failed, fixture.now);
        fixture.scheduler.finish(assignment, Outcome::Refused);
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
        assert_eq!([count_on(0, &distinct), count_on(0, &alike)], [4, 1], "{plugins}");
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
    assert_eq!(tries, [0, 1, 2, 102, 302, 702, 1502, 2302]);

    let went = serve(&mut fixture, 3000..3702, |_, _| false);
    let [waiting, first, fifth, sixth] =
        [2, 102, 502, 602].map(|at| count_on(0, &went[at..at + 100]));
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
        assert_eq!(ejected(&mut fixture), [0; 0]);
    }
}

#[test]
fn an_endpoint_is_restored_if_its_failures_follow_the_traffic() {
    let mut fixture = with_a_favourite(STOCK);
    let went = serve(&mut fixture, 0..3, |_, _| true);
    assert_eq!((went, ejected(&mut fixture)), (vec![0; 3], vec![0]));
    let is_restored = |request: &u64| {
        serve(&mut fixture, [*request], |_, _| true);
        ejected(&mut fixture).is_empty()
    };
    assert!((3..8).find(is_restored).is_some());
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
    [open, again].into_iter().for_each(|assignment| fixture.scheduler.finish(assignment, RAN));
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
    assert_eq!(Vec::from_iter((0..24).filter(&mut is_probe)), [1, 3, 7, 15, 23]);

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
    let open: Vec<_> = (9..14).map(|request| fixture.send(prompt(request, 0, 0))).collect();
    assert_eq!((fixture.in_flight()[0], ejected(&mut fixture)), (3, vec![]));
    fixture.scheduler.record_response(&open[0], false, fixture.now);
    assert_eq!(fixture.serve(prompt(14, 0, 0)), 0);
}
