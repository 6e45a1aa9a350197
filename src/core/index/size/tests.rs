use std::time::Instant;

use fastrand::Rng;

use crate::core::{
    index::{BlockCache, Capacity},
    scheduler::{Outcome, test_support::*},
};

const STATED_TOKENS: u64 = 64_000;

/// An engine that states its device's size, and really holds `real_tokens`.
#[derive(Clone, Copy, Debug)]
struct Engine {
    real_tokens: f64,
    bytes_per_token: f64,
    has_host_tier: bool,
    has_usage: bool,
}

/// Plays 400 turns in 20 seconds, of sessions that take about twice the real cache.
fn learned(engine: Engine) -> (f64, Capacity) {
    let mut fixture = Fixture::new("[]", 1);
    let block_tokens = 64.0 * 4.0 / engine.bytes_per_token;
    let real_blocks = (engine.real_tokens / block_tokens) as usize;
    let (mut cache, mut random) = (BlockCache::new(real_blocks), Rng::with_seed(1));
    let (mut hits, mut queries, start): (_, _, Instant) = (0, 0, fixture.now);
    for turn in 0..400 {
        fixture.now = start + std::time::Duration::from_millis(50 * turn);
        let reading = Reading {
            capacity_tokens: Some(STATED_TOKENS),
            prefix_hits: Some(hits),
            prefix_queries: Some(queries),
            has_host_tier: engine.has_host_tier,
            ..waiting(0)
        };
        fixture.report(0, reading);
        let assignment = fixture.send(prompt(random.u64(..20), real_blocks as u64 / 10, turn));
        let blocks = &assignment.features.chains[0].hashes;
        let tokens = |blocks: usize| (blocks as f64 * block_tokens) as u32;
        let (cached, input) = (tokens(cache.matched(blocks, 0)), tokens(blocks.len()));
        let pinned = cache.pin(blocks);
        cache.release(pinned, 0);
        (hits, queries) = (hits + u64::from(cached), queries + u64::from(input));
        let usage = |tokens| Some(tokens).filter(|_| engine.has_usage);
        let outcome = Outcome::Ran {
            input_tokens: usage(input),
            output_tokens: 0,
            cached_tokens: usage(cached),
        };
        fixture.finish(assignment, outcome);
    }
    let size = fixture.scheduler.overview(fixture.now).remove(0).size.unwrap();
    (size.bytes_per_token, size.capacity)
}

#[test]
fn bytes_per_token_and_capacity_settle_within_a_tenth() {
    let is_near = |learned: f64, real: f64| (learned / real - 1.0).abs() < 0.1;
    for (times_stated, has_host_tier) in [(1.0, false), (0.6, false), (1.4, false), (4.0, true)] {
        for (bytes_per_token, has_usage) in [(3.0, true), (5.0, true), (3.0, false), (5.0, false)] {
            let real_tokens = STATED_TOKENS as f64 * times_stated;
            let engine = Engine { real_tokens, bytes_per_token, has_host_tier, has_usage };
            let (bytes, capacity) = learned(engine);
            let on_device = if has_host_tier { STATED_TOKENS as f64 } else { real_tokens };
            assert!(
                is_near(bytes, bytes_per_token)
                    && is_near(capacity.total_tokens, real_tokens)
                    && is_near(capacity.device_tokens, on_device),
                "{engine:?}: {bytes}, {capacity:?}"
            );
        }
    }
}

#[test]
fn a_hit_in_host_memory_counts_for_a_little_less() {
    let mut fixture = Fixture::new("[]", 1);
    let (capacity_tokens, host_capacity_tokens) = (Some(6400), Some(25_600));
    fixture.report(0, Reading { capacity_tokens, host_capacity_tokens, ..waiting(0) });
    (0..5).for_each(|group| _ = fixture.serve(prompt(group, 99, 0)));
    let matched =
        [0, 1, 4].map(|group| fixture.preview(prompt(group, 99, 0)).choice.unwrap().matched_tokens);
    assert_eq!(matched, [0, 92 * 64, 100 * 64]);
}

#[test]
fn upstreams_scorer_remembers_a_host_tier_too() {
    let mut fixture = Fixture::new("[{type: prefix-cache-scorer}]", 1);
    fixture.report(0, Reading { capacity_tokens: Some(6400), has_host_tier: true, ..waiting(0) });
    (0..9).for_each(|group| _ = fixture.serve(prompt(group, 99, 0)));
    assert_eq!(fixture.indexed_blocks(), [400]);
}
