use std::time::Instant;

use serde_json::{Value, json};

use super::{
    feed::{Feed, Message},
    *,
};
use crate::core::{
    index::{Cursor, ExactIndex, Mark, TokenKeys},
    scheduler::{RequestFeatures, Tokenized},
};
use crate::router::{RouteRequest, Router, headers::Headers};
use crate::telemetry::{Metrics, Unindexed};
use crate::testing::{policy, pool_of, shared_files};

fn spec(block_tokens: u32) -> Arc<ExactSpec> {
    let tiers = vec![("gpu".into(), 1.0), ("cpu".into(), 0.5)];
    Arc::new(ExactSpec { block_tokens, tiers, speculation: None })
}

fn keys(adapter: &str, tokens: &[u32], marks: &[Mark], block_tokens: u32) -> Vec<u64> {
    let mut keys = Vec::new();
    Cursor::start(adapter).advance(tokens, marks, block_tokens, &mut keys);
    keys
}

fn count(tokens: u32) -> Vec<u32> {
    (0..tokens).collect()
}

fn packed(events: Value) -> Vec<u8> {
    rmp_serde::to_vec(&json!([1.5, events])).unwrap()
}

/// A `BlockStored` event for consecutive token ids. Each block's hash is its index.
fn stored(first: u32, blocks: u32, size: u32) -> Value {
    json!({
        "type": "BlockStored", "block_hashes": Vec::from_iter(first..first + blocks),
        "parent_block_hash": first.checked_sub(1), "block_size": size,
        "token_ids": Vec::from_iter(first * size..(first + blocks) * size),
    })
}

fn with(mut event: Value, more: Value) -> Value {
    event.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    event
}

/// A mirror, and the keys that it has announced.
struct Index(Mirror, Vec<(u64, usize)>);

impl Index {
    fn of(block_tokens: u32, events: Value) -> Self {
        let mut index = Self(Mirror::new(spec(block_tokens)), Vec::new());
        index.feed(&packed(events));
        index
    }

    fn feed(&mut self, payload: &[u8]) -> Vec<Unindexed> {
        let events = decode(payload).expect("it decodes").events;
        let skipped = events.iter().filter_map(|event| self.0.apply(event, 1000).err()).collect();
        for change in self.0.changes.drain(..) {
            match self.1.iter().position(|&held| held == (change.key, change.tier)) {
                Some(position) if !change.is_stored => _ = self.1.remove(position),
                _ => self.1.push((change.key, change.tier)),
            }
        }
        skipped
    }

    fn holds(&self, keys: &[u64]) -> usize {
        keys.iter().take_while(|&&key| self.1.iter().any(|&(held, _)| held == key)).count()
    }
}

fn payloads(capture: &[u8]) -> Vec<Vec<u8>> {
    let payload = |line: &str| {
        let hex = serde_json::from_str::<Vec<String>>(line).unwrap().pop().unwrap();
        let byte = |at: usize| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        Vec::from_iter((0..hex.len()).step_by(2).map(byte))
    };
    let lines = str::from_utf8(capture).unwrap().lines();
    lines.map(payload).filter(|bytes| !bytes.is_empty()).collect()
}

#[test]
#[ignore = "needs ../shared"]
fn every_captured_prompt_is_found_by_its_tokens_until_the_cache_is_cleared() {
    for (name, capture) in shared_files("engines/captures") {
        if name.ends_with("kv-replay.jsonl") {
            assert!(payloads(&capture).iter().all(|payload| decode(payload).is_some()), "{name}");
        }
        if !name.ends_with("kv-live.jsonl") {
            continue;
        }
        let (mut index, mut roots) = (Index::of(16, json!([])), 0);
        for payload in
            payloads(&capture).iter().filter(|payload| decode(payload).unwrap().rank == 0)
        {
            assert_eq!(index.feed(payload), [], "{name}");
            let events = decode(payload).unwrap().events;
            for event in events.iter().filter(|e| !e.tokens.is_empty() && e.parent.is_none()) {
                let is_salted = event.adapter.is_none() && event.extra_keys[0].is_some();
                let salt = Vec::from_iter(is_salted.then(|| Mark::new(0, b"tenant-a")));
                let keys = keys(event.adapter.as_deref().unwrap_or(""), &event.tokens, &salt, 16);
                assert_eq!(index.holds(&keys), 2 * event.hashes.len(), "{name}");
                roots += 1;
            }
        }
        assert!(roots >= 4 && index.1.len() == 2, "{name}: {roots}, {}", index.1.len());
    }
}

#[test]
fn a_real_vllms_events_give_the_hits_that_it_reported() {
    let mut index = Index::of(32, json!([]));
    for line in include_str!("../../../tests/fixtures/vllm-kv-events.jsonl").lines() {
        let step: Value = serde_json::from_str(line).unwrap();
        let tokens: Vec<u32> = serde_json::from_value(step["token_ids"].clone()).unwrap();
        let salt =
            Vec::from_iter(step["cache_salt"].as_str().map(|salt| Mark::new(0, salt.as_bytes())));
        let held = index.holds(&keys("", &tokens[..tokens.len() - 1], &salt, 32));
        assert_eq!(step["cached_tokens"], 32 * held);
        for frames in step["messages"].as_array().unwrap() {
            assert_eq!(index.feed(&payloads(frames.to_string().as_bytes())[0]), []);
        }
    }
}

#[test]
fn the_engines_block_size_makes_no_difference() {
    for size in [1, 12, 16, 96] {
        let index =
            Index::of(16, json!([stored(0, 96 / size, size), stored(96 / size, 96 / size, size)]));
        assert_eq!(index.holds(&keys("", &count(300), &[], 16)), 12, "{size}");
    }
}

#[test]
fn arrays_signed_hashes_and_unknown_fields_and_kinds_are_read() {
    let wanted = keys("", &count(4), &[], 2);
    let old = json!([
        ["BlockStored", [-5], null, [0, 1], 2, null],
        ["BlockStored", [6], -5, [[2, 3], [3, 4]], 2]
    ]);
    let mut index = Index::of(2, old);
    let mut longer = vec![json!("BlockRemoved"), json!([6]), json!("GPU"), json!(0)];
    longer.extend([json!({"new": [1]}), json!("fields")]);
    assert_eq!(index.holds(&wanted), 2);
    index.feed(&packed(json!([["Novel", 1, [2]], {"type": "Novel", "x": 1}, longer])));
    assert_eq!(index.holds(&wanted), 1);
    let extended = with(stored(0, 2, 2), json!({"x": {"y": []}}));
    assert_eq!(Index::of(2, json!([extended])).holds(&wanted), 2);
}

#[test]
fn salt_adapter_and_media_tell_prefixes_apart() {
    let (salt, image) = (Mark::new(0, b"s"), Mark::new(10, b"image"));
    let requests =
        [("", &[][..]), ("", &[salt]), ("a", &[]), ("a", &[salt, image]), ("", &[image])];
    for (more, expected) in [
        (json!({}), [8, 0, 0, 0, 2]),
        (json!({"cache_salt": "s"}), [0, 8, 0, 0, 0]),
        (json!({"extra_keys": [["s"], null]}), [0, 8, 0, 0, 0]),
        (json!({"lora_id": 1}), [0; 5]),
        (json!({"lora_name": "a", "extra_keys": [["a"], ["a"]]}), [0, 0, 8, 0, 0]),
        (
            json!({"lora_name": "a", "extra_keys": [["a", ["image", 10], "s"], ["a", ["image", -6]]]}),
            [0, 0, 0, 8, 0],
        ),
    ] {
        let index = Index::of(4, json!([with(stored(0, 2, 16), more.clone())]));
        let held =
            requests.map(|(adapter, marks)| index.holds(&keys(adapter, &count(32), marks, 4)));
        assert_eq!(held, expected, "{more}");
    }
}

#[test]
fn copies_tiers_and_groups_are_counted_apart_and_the_index_is_bounded() {
    let removed = |more| with(json!({"type": "BlockRemoved", "block_hashes": [0]}), more);
    let copy = with(stored(0, 1, 4), json!({"parent_block_hash": 9}));
    let offloaded = with(stored(0, 1, 4), json!({"token_ids": [], "medium": "CPU"}));
    let window =
        with(stored(0, 1, 4), json!({"group_idx": 1, "kv_cache_spec_kind": "sliding_window"}));
    let mut index =
        Index::of(4, json!([stored(0, 1, 4), stored(0, 1, 4), copy, offloaded, window]));
    for (event, tiers) in [
        (removed(json!({"group_idx": 1})), &[0, 1][..]),
        (removed(json!({})), &[0, 1]),
        (removed(json!({"medium": "GPU"})), &[1]),
        (removed(json!({"medium": "CPU_PINNED"})), &[]),
    ] {
        index.feed(&packed(json!([event])));
        assert_eq!(Vec::from_iter(index.1.iter().map(|&(_, tier)| tier)), tiers);
    }
    let skipped = index.feed(&packed(json!([stored(5, 1, 4), stored(0, 2000, 4)])));
    assert_eq!((skipped, index.1.len()), (vec![Unindexed::UnknownParent, Unindexed::Full], 1000));
}

#[test]
fn a_batch_that_is_too_deep_or_claims_too_much_is_refused() {
    let nested = (0..40).fold(json!(1), |inner, _| json!([inner]));
    assert!(decode(&packed(json!([{"type": "AllBlocksCleared", "x": nested}]))).is_none());
    assert!(decode(b"\x92\x01\xdd\xff\xff\xff\xff").is_none());
    assert!(decode(b"\x92\x01\x91\x92\xabBlockStored\xdd\xff\xff\xff\xff").is_none());
}

#[test]
fn a_hole_ends_a_match() {
    let (keys, mut exact_index) = (Vec::from_iter(0..10), ExactIndex::default());
    for key in (0..10).filter(|&key| key != 5) {
        exact_index.apply(crate::core::index::KeyChange { key, tier: 0, is_stored: true });
    }
    assert_eq!([1, 3].map(|stride| exact_index.held_run(&keys, stride, |_| 1.0)), [5, 5]);
}

struct Rig {
    router: Arc<Router>,
    now: Instant,
}

impl Rig {
    fn new(parameters: &str, more: &str, endpoints: usize) -> Self {
        let policy = policy(&format!(
            "plugins: [{{type: precise-prefix-cache-producer, parameters: {{{parameters}}}}}, {more}]"
        ));
        let router = Router::new(pool_of(endpoints), policy, Metrics::new(9), Default::default());
        Self { router: Arc::new(router), now: Instant::now() }
    }

    async fn feed(&self, endpoint: usize) -> Feed {
        let endpoint = Arc::clone(&self.router.pool.members()[endpoint]);
        let mut feed = Feed::new(
            Arc::clone(&self.router),
            endpoint,
            spec(16),
            Default::default(),
            Arc::default(),
        );
        feed.connect().await;
        feed
    }

    /// The cached tokens that are expected of a prompt of 128, and the peer to pull from.
    fn send(&self, headers: Vec<(&'static str, &'static str)>) -> (u32, Option<u16>) {
        let mut features = RequestFeatures::hashed(self.router.policy(), &[], |_, _| vec![1, 2]);
        features.prompt_tokens = 128;
        let keys =
            Some(TokenKeys { block_tokens: 16, keys: keys("", &count(128), &[], 16).into() });
        features.set_tokens(Tokenized { count: 128, keys, ..Tokenized::default() });
        let headers = Headers(headers.into_iter().map(|(k, v)| (k.into(), v.into())).collect());
        let mut request = RouteRequest::bare(&self.router, features);
        request.headers = Arc::new(headers);
        let mut sent = self.router.dispatch(&request, Default::default(), self.now).unwrap();
        sent.outcome = crate::core::scheduler::Outcome::ran(0);
        let assignment = sent.assignment();
        let cached_tokens = assignment.features.tokens_in(0, assignment.matched[0]);
        (cached_tokens, assignment.cache_source.map(|peer| peer.port()))
    }

    fn expected(&self) -> u32 {
        self.send(vec![]).0
    }
}

fn message(number: u64, event: Value) -> Message {
    Message { number, payload: packed(json!([event])) }
}

#[tokio::test]
async fn r12_a_gap_or_a_new_sequence_clears_the_pod_and_a_lost_connection_falls_back() {
    let rig = Rig::new("", "", 1);
    let mut feed = rig.feed(0).await;
    assert_eq!([rig.expected(), rig.expected()], [0, 0], "a quiet pod holds nothing");
    for (number, event, expected) in [
        (0, stored(0, 2, 16), 32),
        (1, with(stored(2, 5, 16), json!({"medium": "CPU"})), 32 + 80 * 4 / 5),
        (3, stored(7, 1, 16), 0),
        (4, stored(0, 3, 16), 48),
        (0, stored(0, 1, 16), 16),
        (1, json!("no event"), 0),
        (2, stored(0, 2, 16), 32),
    ] {
        feed.receive(message(number, event)).await;
        assert_eq!(rig.expected(), expected, "{number}");
    }
    feed.disconnect();
    assert_eq!(rig.expected(), 128);
    feed.connect().await;
    assert_eq!(rig.expected(), 0, "it may have restarted meanwhile");
    feed.receive(message(3, stored(2, 1, 16))).await;
    assert_eq!(rig.expected(), 48);
}

#[tokio::test]
async fn a_speculative_entry_lasts_for_its_time() {
    let mut rig = Rig::new("speculativeIndexing: true", "", 1);
    let _feed = rig.feed(0).await;
    assert_eq!([rig.expected(), rig.expected()], [0, 128]);
    rig.now += std::time::Duration::from_secs(2);
    assert_eq!(rig.expected(), 0);
}

#[tokio::test]
async fn a_peer_is_named_if_it_has_offloaded_enough_more() {
    let source = "{type: header-based-testing-filter}, {type: p2p-source-producer, parameters: \
                  {prefixMatchInfoProducerName: precise-prefix-cache-producer, minCachedTokenDelta: 64}}";
    let rig = Rig::new("", source, 2);
    let (mut own, mut peer) = (rig.feed(0).await, rig.feed(1).await);
    let pulls_from = || rig.send(vec![("test-epp-endpoint-selection", "127.0.0.1:8000")]).1;
    peer.receive(message(0, stored(0, 5, 16))).await;
    assert_eq!(pulls_from(), None);
    peer.receive(message(1, with(stored(0, 5, 16), json!({"medium": "CPU"})))).await;
    assert_eq!(pulls_from(), Some(8001));
    own.receive(message(0, stored(0, 2, 16))).await;
    assert_eq!(pulls_from(), None);
}

#[tokio::test]
async fn only_whole_blocks_of_the_engines_count() {
    let rig = Rig::new("", "", 1);
    let mut diverging = stored(0, 2, 64);
    diverging["token_ids"][120] = json!(0);
    let mut feed = rig.feed(0).await;
    feed.receive(message(0, diverging)).await;
    assert_eq!(rig.expected(), 64);
}

#[test]
fn sglangs_metadata_gives_the_salt_and_a_field_of_another_type_is_skipped() {
    let requests = [("", &[][..]), ("", &[Mark::new(0, b"t")]), ("a", &[])];
    for (more, expected) in [
        (json!([{"cache_salt": "t"}]), [0, 1, 0]),
        (json!([{"cache_salt": "t", "session_id": "s"}, "x", "y", 1]), [0, 1, 0]),
        (json!([{"session_id": "s"}]), [1, 0, 0]),
        (json!([7]), [1, 0, 0]),
        (json!(["a"]), [0, 0, 1]),
    ] {
        let mut event = json!(["BlockStored", [9], null, count(16), 16, null, "GPU"]);
        event.as_array_mut().unwrap().extend(more.as_array().unwrap().clone());
        let index = Index::of(16, json!([event]));
        let held = requests.map(|(name, marks)| index.holds(&keys(name, &count(16), marks, 16)));
        assert_eq!(held, expected, "{more}");
    }
}

#[test]
fn each_owner_holds_and_removes_only_its_own_copy() {
    let by = |owner: Option<&str>| json!({"medium": "STORAGE", "ownership": owner});
    let removed = json!({"type": "BlockRemoved", "block_hashes": [0]});
    let stores = [Some("a"), Some("a"), Some("b")].map(|owner| with(stored(0, 1, 4), by(owner)));
    let mut index = Index::of(4, json!(stores));
    for (owner, held) in [(None, 1), (Some("c"), 1), (Some("b"), 1), (Some("b"), 1), (Some("a"), 0)]
    {
        index.feed(&packed(json!([with(removed.clone(), by(owner))])));
        assert_eq!(index.1.len(), held, "{owner:?}");
    }
}

/// Stores `blocks` blocks of one token each after `parent`. Their hashes are their tokens.
fn branch(parent: Option<u32>, first: u32, blocks: u32) -> Value {
    with(stored(first, blocks, 1), json!({"parent_block_hash": parent}))
}

#[test]
fn a_full_index_drops_its_oldest_prompts_and_keeps_the_prefix_that_they_share() {
    let mut index = Index::of(1, json!([stored(0, 100, 1)]));
    let prompt = |n: u32| keys("", &Vec::from_iter((0..100).chain(n * 100..n * 100 + 90)), &[], 1);
    for number in 1..=30 {
        assert_eq!(index.feed(&packed(json!([branch(Some(99), number * 100, 90)]))), []);
        assert_eq!(index.holds(&prompt(number)), 190);
        assert!(index.1.len() <= 1000);
    }
    let held = Vec::from_iter((1..=30).map(|number| index.holds(&prompt(number))));
    assert!(held.is_sorted() && held[19] == 100 && held[22] == 190, "{held:?}");
    assert_eq!(held.iter().map(|blocks| blocks - 100).sum::<usize>() + 100, index.1.len());
    assert!(index.0.is_partial());
}

#[test]
fn a_prompt_that_is_extended_or_announced_again_is_young_again() {
    for again in [branch(Some(399), 400, 1), branch(None, 0, 400)] {
        let events = json!([branch(None, 0, 400), branch(None, 1000, 400), again]);
        let mut index = Index::of(1, events);
        index.feed(&packed(json!([branch(None, 2000, 400)])));
        let held = [0, 1000, 2000]
            .map(|first| index.holds(&keys("", &Vec::from_iter(first..first + 400), &[], 1)));
        assert!(matches!(held, [400, ..200, 400]), "{held:?}");
    }
}

#[test]
fn a_prompts_end_inside_a_block_is_no_loss() {
    let part = with(stored(6, 1, 16), json!({"block_hashes": [777], "parent_block_hash": 776}));
    for events in [json!([stored(0, 1, 64), part]), json!([part, stored(0, 1, 64), part])] {
        let mut index = Index::of(16, events);
        assert_eq!((index.1.len(), index.0.keys_per_block, index.0.is_partial()), (4, 4, false));
        index.feed(&packed(json!([stored(5, 1, 64)])));
        assert!(index.0.is_partial());
    }
}

#[tokio::test]
async fn a_model_with_no_full_attention_uses_the_approximate_index() {
    for kind in ["sliding_window", "mamba", "chunked_local_attention"] {
        let rig = Rig::new("", "", 1);
        let mut feed = rig.feed(0).await;
        let windowed = with(stored(0, 8, 16), json!({"group_idx": 0, "kv_cache_spec_kind": kind}));
        feed.receive(message(0, windowed.clone())).await;
        assert_eq!([rig.expected(), rig.expected()], [0, 128], "{kind}");
        feed.receive(message(1, with(stored(0, 2, 16), json!({"group_idx": 1})))).await;
        feed.receive(message(2, windowed)).await;
        assert_eq!(rig.expected(), 32, "a hybrid model has a group that tells");
        feed.receive(message(0, stored(0, 3, 16))).await;
        assert_eq!(rig.expected(), 48, "another model may come up at the address");
    }
}

#[test]
fn endpoints_on_one_host_are_told_apart_by_place_and_then_by_topic() {
    let pool = pool_of(3);
    let members = pool.members();
    let offsets = members.iter().map(|endpoint| neighbours::port_offset(&pool, endpoint));
    assert_eq!(Vec::from_iter(offsets), [0, 1, 2]);
    for (topic, rank, expected) in [
        ("kv@pod@m", 0, Some(8001)),
        ("kv@127.0.0.1:8002@m", 0, Some(8002)),
        ("kv@127.0.0.1:8000@m", 1, Some(8001)),
        ("kv@127.0.0.1:9000@m", 0, None),
    ] {
        let payload = rmp_serde::to_vec(&json!([1.5, [], rank])).unwrap();
        let sender = neighbours::sender(&pool, &members[1], &[topic.into(), vec![], payload]);
        assert_eq!(sender.map(|sender| sender.target.address.port()), expected, "{topic}");
    }
}
