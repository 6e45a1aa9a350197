use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

/// A chain that shares its first blocks with any other whose `path` starts alike.
fn chain(path: &[u8]) -> Vec<u64> {
    let link = |last: &mut u64, step: &u8| {
        *last = *last * 8 + u64::from(*step);
        Some(*last)
    };
    path.iter().scan(1, link).collect()
}

fn serve(cache: &mut BlockCache, blocks: &[u64], filler: usize) {
    let pinned = cache.pin(blocks);
    cache.release(pinned, filler);
}

#[test]
fn the_oldest_prompt_loses_its_tail_first() {
    let (old, new) = (chain(&[1; 4]), chain(&[2; 4]));
    let mut cache = BlockCache::new(6);
    serve(&mut cache, &old, 0);
    serve(&mut cache, &new, 0);
    assert_eq!((cache.matched(&old, 0), cache.matched(&new, 0)), (2, 4));
}

#[test]
fn generated_tokens_take_room() {
    let (old, new) = (chain(&[1; 4]), chain(&[2]));
    let mut cache = BlockCache::new(6);
    serve(&mut cache, &old, 0);
    serve(&mut cache, &new, 4);
    assert_eq!((cache.matched(&old, 0), cache.matched(&new, 0)), (1, 1));
}

#[test]
fn a_refused_request_loses_only_its_new_blocks() {
    let mut cache = BlockCache::new(10);
    serve(&mut cache, &chain(&[1, 1]), 0);
    let refused = cache.pin(&chain(&[1; 5]));
    serve(&mut cache, &chain(&[1, 1, 1, 2]), 0);
    cache.withdraw(refused);
    assert_eq!((cache.matched(&chain(&[1; 5]), 0), cache.len()), (3, 4));
}

#[test]
fn a_refused_request_evicts_nothing_however_long() {
    let mut cache = BlockCache::new(4);
    serve(&mut cache, &chain(&[1; 4]), 0);
    let refused = cache.pin(&chain(&[2; 20]));
    cache.withdraw(refused);
    assert_eq!(cache.matched(&chain(&[1; 4]), 0), 4);
}

#[test]
fn pins_outlast_the_capacity_but_not_the_hard_limit() {
    let mut cache = BlockCache::new(0);
    cache.resize(2, 5);
    let pinned = cache.pin(&chain(&[1; 9]));
    assert_eq!(cache.len(), 5);
    cache.release(pinned, 0);
    assert_eq!(cache.len(), 2);
}

#[test]
fn a_lower_limit_gives_memory_back() {
    let blocks = chain(&[1; 20]);
    let mut cache = BlockCache::new(100);
    serve(&mut cache, &blocks, 0);
    cache.resize(100, 3);
    assert_eq!((cache.matched(&blocks, 0), cache.nodes.len()), (3, 4));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn what_is_held_is_always_an_unbroken_prefix(
        steps in prop::collection::vec(
            (prop::collection::vec(0..2u8, 0..8), 0..4u8, 0..12usize), 1..60),
    ) {
        let mut cache = BlockCache::new(10);
        let mut open = Vec::new();
        for (path, action, number) in &steps {
            match action {
                0 | 1 => open.push(cache.pin(&chain(path))),
                _ if open.is_empty() => cache.resize(*number, number + 4),
                2 => cache.release(open.swap_remove(number % open.len()), number / 4),
                _ => cache.withdraw(open.swap_remove(number % open.len())),
            }
            prop_assert!(cache.len() <= (cache.capacity + cache.tentative_blocks).max(cache.pinned_blocks));
            for blocks in steps.iter().map(|step| chain(&step.0)) {
                let held = blocks.iter().filter(|hash| cache.by_hash.contains_key(hash));
                prop_assert_eq!(cache.matched(&blocks, *number), held.count());
            }
        }
        open.into_iter().for_each(|pinned| cache.withdraw(pinned));
        prop_assert_eq!(cache.pinned_blocks, 0);
    }
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn a_long_list_tells_what_a_cache_of_each_size_holds(
        turns in prop::collection::vec((0..12u64, 0..9usize), 600),
    ) {
        let (mut list, mut caches) = (BlockCache::tiered(), [300, 100].map(BlockCache::new));
        list.resize(450, usize::MAX);
        list.believe(300, 100);
        for (turn, (session, filler)) in turns.into_iter().enumerate() {
            let length = 10 + session * 3 + turn as u64 / 30;
            let blocks = Vec::from_iter((0..length).map(|block| session << 32 | block));
            let Held { believed, on_device, .. } = list.look_up(&blocks, 0);
            for (cache, expected) in caches.iter_mut().zip([believed, on_device]) {
                prop_assert!(cache.matched(&blocks, 0).abs_diff(expected) <= 16);
                serve(cache, &blocks, filler);
            }
            serve(&mut list, &blocks, filler);
        }
    }
}
