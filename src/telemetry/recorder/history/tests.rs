use std::sync::LazyLock;

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::core::{
    index::hash_blocks,
    payload::{Api, Request},
};

/// A turn of one second. Its prompt has runs of one letter, each of so many bytes and tokens.
fn turn(second: u64, runs: &[(char, usize, u32)]) -> Turn {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let text: String =
        runs.iter().map(|(letter, bytes, _)| letter.to_string().repeat(*bytes)).collect();
    let body = json!({"input": text}).to_string();
    let prompt = Request::scan(Api::Responses, body.as_bytes()).unwrap().prompt;
    let since_epoch = Duration::from_secs(second);
    Turn {
        blocks: hash_blocks(&prompt, "m", b"", BLOCK_TOKENS, usize::MAX),
        estimated_tokens: prompt.tokens(),
        input_tokens: runs.iter().map(|(.., tokens)| tokens).sum(),
        output_tokens: 7,
        finish_reason: None,
        since_epoch,
        arrived_at: *START + since_epoch,
        ended_at: *START + since_epoch + Duration::from_secs(1),
    }
}

/// A turn at four bytes a token.
fn plain(second: u64, runs: &[(char, u32)]) -> Turn {
    turn(second, &Vec::from_iter(runs.iter().map(|&(letter, n)| (letter, n as usize * 4, n))))
}

/// The session of each turn, numbered in order of appearance.
fn sessions(turns: &[Turn]) -> Vec<usize> {
    let (mut history, mut seen) = (History::new(), Vec::new());
    let number = |turn| {
        let id = history.add(turn).session_id;
        if !seen.contains(&id) {
            seen.push(id.clone());
        }
        seen.iter().position(|other| *other == id).unwrap()
    };
    turns.iter().map(number).collect()
}

fn shared_ids(a: &Line, b: &Line) -> usize {
    a.hash_ids.iter().zip(&b.hash_ids).take_while(|(a, b)| a == b).count()
}

const SYSTEM: (char, u32) = ('s', 10_000);

#[test]
fn interleaved_sessions_with_one_system_prompt_are_told_apart() {
    let turns = [
        plain(0, &[SYSTEM, ('a', 3000)]),
        plain(2, &[SYSTEM, ('b', 4000)]),
        plain(4, &[SYSTEM, ('a', 3000), ('c', 10)]),
        plain(6, &[SYSTEM, ('b', 3500), ('d', 900)]),
        plain(8, &[SYSTEM, ('a', 3000), ('c', 10)]),
        plain(10, &[SYSTEM, ('a', 3000), ('c', 10), ('e', 50_000)]),
    ];
    assert_eq!(sessions(&turns), [0, 1, 0, 1, 0, 0]);
}

#[test]
fn a_prompt_that_overlaps_shrinks_or_drops_its_history_begins_a_session() {
    for next in [
        plain(0, &[SYSTEM, ('a', 5000), ('b', 100)]),
        plain(2, &[SYSTEM, ('a', 4900)]),
        plain(2, &[SYSTEM, ('b', 9000)]),
    ] {
        assert_eq!(sessions(&[plain(0, &[SYSTEM, ('a', 5000)]), next]), [0, 1]);
    }
}

#[test]
fn short_questions_after_a_prefix_that_is_known_to_be_shared_are_no_session() {
    let ask = |second, letter, tokens| plain(second, &[SYSTEM, (letter, tokens)]);
    let turns = [ask(0, 'a', 30), ask(2, 'b', 20), ask(4, 'c', 40), ask(6, 'd', 50)];
    assert_eq!(sessions(&turns), [0, 1, 2, 3]);
}

#[test]
fn a_line_has_the_traces_fields_and_the_pause_since_the_last_reply() {
    let mut history = History::new();
    history.add(&plain(0, &[('a', 1000)]));
    let line = history.add(&Turn { finish_reason: Some("stop"), ..plain(4, &[('a', 1025)]) });
    let expected = json!({
        "session_id": line.session_id, "timestamp": 4000, "delay": 3000, "input_length": 1025,
        "output_length": 7, "finish_reason": "stop", "hash_ids": line.hash_ids[..3],
    });
    assert_eq!(json!(line), expected);
}

#[test]
fn shared_text_shares_its_ids_whatever_the_bytes_per_token_of_the_rest() {
    let (mut history, system) = (History::new(), ('s', 30_720, 10_240));
    let first = history.add(&turn(0, &[system, ('a', 3000, 1000)]));
    let other = history.add(&turn(2, &[system, ('b', 60_000, 10_000)]));
    let next = history.add(&turn(4, &[system, ('b', 60_000, 10_000), ('c', 9000, 9000)]));
    assert_eq!((shared_ids(&first, &other), shared_ids(&other, &next)), (20, 20_240 / 512));
}

#[test]
fn two_recordings_have_no_id_in_common() {
    let [a, b] = [(); 2].map(|()| History::new().add(&plain(0, &[SYSTEM])));
    assert!(a.session_id != b.session_id && a.hash_ids.iter().all(|id| !b.hash_ids.contains(id)));
}

#[test]
fn old_blocks_and_sessions_are_forgotten() {
    let (mut history, model) = (History::new(), plain(0, &[('a', 22 * BLOCK_TOKENS)]));
    for number in 0..=MAX_SESSIONS.get() as u64 {
        history.add(&Turn { blocks: (number * 22..).take(22).collect(), ..model });
    }
    let sizes = (history.blocks.len(), history.sessions.len());
    assert_eq!(sizes, (MAX_BLOCKS.get(), MAX_SESSIONS.get()));
}

proptest! {
    #![proptest_config(crate::testing::seeded(64))]

    #[test]
    fn any_usage_gives_one_distinct_id_for_each_512_tokens(
        prompts in prop::collection::vec((1..4000usize, 0..4000usize, 1..5000u32), 1..12)
    ) {
        let mut history = History::new();
        for (shared, own, tokens) in prompts {
            let mut ids = history.add(&turn(0, &[('s', shared, tokens), ('a', own, 0)])).hash_ids;
            ids.sort_unstable();
            ids.dedup();
            prop_assert_eq!(ids.len() as u32, tokens.div_ceil(512));
        }
    }
}
