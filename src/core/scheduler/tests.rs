mod forecasts;
mod hold;
mod issuers;
mod models;
mod room;
mod stages;

use std::time::Duration;

use super::{test_support::*, *};
use crate::testing::{found, policy, target};

fn idle(endpoints: usize) -> Fixture {
    Fixture::new("[]", endpoints)
}

#[test]
fn r10_a_burst_is_spread_although_metrics_are_frozen() {
    let mut fixture = idle(4);
    let _open: Vec<_> = (0..64).map(|request| fixture.send(prompt(request, 8, 0))).collect();
    assert_eq!(fixture.in_flight(), [16; 4]);
}

#[test]
fn r11_a_hot_prefix_sticks_at_low_load_and_spreads_at_high() {
    let mut fixture = idle(4);
    let mut open = Vec::new();
    for request in 0..64 {
        let mut assignment = fixture.send(prompt(1, 32, request));
        fixture.now += Duration::from_millis(20);
        fixture.scheduler.first_token(&mut assignment, fixture.now);
        open.push(assignment);
    }
    assert!(open[..8].iter().all(|assignment| index_of(assignment) == index_of(&open[0])));
    assert!(fixture.in_flight().iter().all(|count| (1..=32).contains(count)));
}

#[test]
fn r15_an_endpoint_that_leaves_and_returns_keeps_true_counts() {
    let mut fixture = idle(1);
    let mut first = fixture.send(prompt(1, 4, 1));
    fixture.pool.replace([]);
    fixture.pool.replace([found(0)]);
    let second = fixture.send(prompt(1, 4, 2));
    assert_eq!((&second.matched[..], fixture.in_flight()), (&[4][..], vec![2]));
    fixture.scheduler.first_token(&mut first, fixture.now);
    fixture.finish(first, RAN);
    assert_eq!(fixture.in_flight(), [1]);
    fixture.finish(second, RAN);
    assert_eq!(fixture.in_flight(), [0]);
    assert_eq!(fixture.scheduler.endpoints[0].load.backlog_tokens, 0);
}

#[test]
fn queue_and_kv_usage_each_turn_requests_away() {
    for busy in [waiting(1), Reading { kv_usage: Some(0.6), ..waiting(0) }] {
        let mut fixture = idle(2);
        fixture.report(0, busy);
        assert!((0..20).all(|request| fixture.serve(prompt(request, 4, 0)) == 1));
    }
}

#[test]
fn an_endpoint_of_unknown_load_ranks_last_but_is_not_starved() {
    let mut fixture = idle(2);
    fixture.now += Duration::from_secs(3);
    fixture.report(1, waiting(3));
    assert!((0..20).all(|request| fixture.serve(prompt(request, 4, 0)) == 1));
    let _open: Vec<_> = (20..40).map(|request| fixture.send(prompt(request, 4, 0))).collect();
    assert!((8..=10).contains(&fixture.in_flight()[0]));
}

#[test]
fn a_slow_endpoint_gets_less() {
    let mut fixture = idle(2);
    let mut pair = [fixture.send(prompt(1, 1000, 0)), fixture.send(prompt(2, 1000, 0))];
    for assignment in &mut pair {
        let wait = Duration::from_millis([100, 400][index_of(assignment)]);
        fixture.scheduler.first_token(assignment, fixture.now + wait);
    }
    let _open: Vec<_> = (3..33).map(|request| fixture.send(prompt(request, 4, 0))).collect();
    let [fast, slow] = fixture.in_flight()[..] else { unreachable!() };
    assert!(fast > 2 * slow, "{fast} and {slow}");
}

#[test]
fn ties_are_broken_at_random() {
    let mut fixture = idle(3);
    let mut counts = [0; 3];
    (0..300).for_each(|group| counts[fixture.serve(prompt(group, 0, 0))] += 1);
    assert!(counts.iter().all(|count| (70..130).contains(count)), "{counts:?}");
}

#[test]
fn the_index_covers_whole_prompts_and_forgets_refused_ones() {
    let mut fixture = idle(1);
    let refused = fixture.send(prompt(1, 5000, 0));
    fixture.finish(refused, Outcome::Refused);
    assert_eq!(fixture.indexed_blocks(), [0]);
    fixture.serve(prompt(1, 5000, 0));
    assert_eq!(fixture.send(prompt(1, 5000, 1)).matched, [5000]);
}

#[test]
fn the_index_is_bounded_by_the_kv_cache_and_the_memory_cap() {
    let mut fixture = idle(2);
    fixture.scheduler.settings.index_bytes = 200 * BYTES_PER_BLOCK;
    fixture.report(0, Reading { capacity_tokens: Some(640), ..waiting(0) });
    (0..100).for_each(|request| _ = fixture.serve(prompt(request, 30, 0)));
    assert_eq!(fixture.indexed_blocks(), [10 + 100]);
}

#[test]
fn load_and_prefix_move_to_the_endpoint_that_served() {
    let mut fixture = idle(2);
    fixture.report(1, waiting(1));
    let mut assignment = fixture.send(prompt(1, 30, 0));
    assert!(!fixture.scheduler.relocate(&mut assignment, target(7).address));
    assert_eq!(fixture.in_flight(), [1, 0]);
    assert!(fixture.scheduler.relocate(&mut assignment, target(1).address));
    assert_eq!(fixture.in_flight(), [0, 1]);
    fixture.finish(assignment, RAN);
    assert_eq!(fixture.serve(prompt(1, 30, 1)), 1);
}

#[test]
fn each_named_index_has_its_own_capacity() {
    let mut fixture = Fixture::new(
        "[{type: approx-prefix-cache-producer, name: cpu, parameters: {autoTune: false, lruCapacityPerServer: 50}},
          {type: prefix-cache-scorer, name: a},
          {type: prefix-cache-scorer, name: b, parameters: {prefixMatchInfoProducerName: cpu}}]",
        1,
    );
    fixture.report(0, Reading { capacity_tokens: Some(640), ..waiting(0) });
    (0..10).for_each(|group| _ = fixture.serve(prompt(group, 9, 0)));
    assert_eq!(fixture.indexed_blocks(), [10, 50]);
    assert_eq!(fixture.scores(prompt(7, 9, 0)), [1.0]);
}

#[test]
fn a_reload_keeps_counts_and_the_index_unless_its_block_size_changes() {
    let sized = |tokens| {
        let parameters = format!("{{blockSizeTokens: {tokens}}}");
        policy(&format!("plugins: [{{type: prefix-cache-scorer, parameters: {parameters}}}]"))
    };
    let mut fixture = idle(1);
    let first = fixture.send(prompt(1, 9, 0));
    fixture.policy = sized(64);
    assert_eq!((fixture.scores(prompt(1, 9, 0)), fixture.in_flight()), (vec![1.0], vec![1]));
    for tokens in [128, 64] {
        fixture.policy = sized(tokens);
        assert_eq!(fixture.scores(prompt(1, 9, 0)), [0.0]);
    }
    fixture.serve(prompt(2, 3, 0));
    fixture.finish(first, RAN);
    assert_eq!((fixture.indexed_blocks(), fixture.in_flight()), (vec![4], vec![0]));
    assert!(fixture.scheduler.overview(fixture.now)[0].accounts.is_empty());
}

#[test]
fn r03_tiny_blocks_are_raised_and_the_index_levels_off_at_its_cap() {
    let producer = "{type: approx-prefix-cache-producer, parameters: {blockSizeTokens: 1}}";
    let mut fixture = Fixture::new(&format!("[{producer}, {{type: prefix-cache-scorer}}]"), 20);
    assert_eq!(fixture.policy.indexes[0].block_tokens, crate::core::index::MIN_BLOCK_TOKENS);
    fixture.scheduler.settings.index_bytes = 20_000 * BYTES_PER_BLOCK;
    (0..600).for_each(|group| _ = fixture.serve(prompt(group, 400, 0)));
    assert_eq!(fixture.indexed_blocks(), [20_000]);
}

#[test]
fn scrapes_are_asked_for_only_where_a_policy_ranks_by_gauges_that_may_have_moved() {
    use futures_util::FutureExt as _;
    let wanted = |plugin, priority| {
        let mut fixture = Fixture::reading(plugin, [waiting(0), waiting(1), Reading::default()]);
        fixture.priority = priority;
        assert_eq!(fixture.serve(prompt(1, 0, 0)), 0);
        let members = fixture.pool.members();
        [0, 1, 2].map(|at| members[at].gauges_wanted.notified().now_or_never().is_some())
    };
    assert_eq!(wanted("{type: queue-scorer}", 0), [true, true, false]);
    assert_eq!([wanted("", 0), wanted("", -1)], [[false; 3], [true; 3]]);
}

#[test]
fn an_observer_hears_how_each_of_this_replicas_requests_ended() {
    #[derive(Debug, Default)]
    struct Recorder(parking_lot::Mutex<Vec<(usize, bool)>>);
    impl Observer for Recorder {
        fn finished(&self, assignment: &Assignment, outcome: Outcome) {
            self.0.lock().push((index_of(assignment), matches!(outcome, Outcome::Ran { .. })));
        }
    }
    let mut fixture = Fixture::new("[]", 2);
    let recorder = Arc::new(Recorder::default());
    let policy = Arc::get_mut(&mut fixture.policy).unwrap();
    policy.plugins.push(policy.detector.with(Arc::new(Plugin::Observer(recorder.clone()))));
    fixture.warm(1, prompt(1, 0, 0));
    let refused = fixture.send_to(0, prompt(2, 0, 0));
    let peers = fixture.scheduler.assign(
        Place { position: 0, rank: None },
        Stage::Whole,
        &refused.features,
        None,
        fixture.now,
    );
    fixture.finish(peers, RAN);
    fixture.finish(refused, Outcome::Refused);
    assert_eq!(*recorder.0.lock(), [(1, true), (0, false)]);
}

#[test]
fn each_rank_has_its_own_load_and_prefixes_under_any_policy() {
    use crate::core::pool::Rank;
    for plugins in ["[]", "[{type: queue-scorer}, {type: prefix-cache-scorer}]"] {
        let mut fixture = Fixture::new(plugins, 1);
        let rank = |id| Rank { id, global_id: id + 4, reading: waiting(0) };
        fixture.report(0, Reading { ranks: (0..4).map(rank).collect(), ..waiting(0) });
        let first = [1, 2, 3, 4].map(|group| fixture.send(prompt(group, 50, 0)));
        let homes = first.each_ref().map(|assignment| assignment.rank.unwrap());
        assert_eq!(
            fixture.scheduler.overview(fixture.now)[0].ranks,
            [(0, 1), (1, 1), (2, 1), (3, 1)]
        );
        first.into_iter().for_each(|assignment| fixture.finish(assignment, RAN));
        for group in [3, 3, 1, 4, 2] {
            let turn = fixture.send(prompt(group, 60, 1));
            assert_eq!(turn.rank, Some(homes[group as usize - 1]), "{plugins}");
            assert!(turn.matched[0] >= 50);
            fixture.finish(turn, RAN);
        }
        fixture.scheduler.settings.names_ranks = false;
        assert_eq!(fixture.send(prompt(1, 60, 2)).rank, None);
    }
}
