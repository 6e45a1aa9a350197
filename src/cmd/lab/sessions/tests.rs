use std::collections::HashSet;

use super::*;
use crate::cmd::lab::{
    spread::Spread,
    workload::{
        tokens_of,
        trace::{Line, lines_of},
    },
};
use crate::core::payload::Usage;

const SECOND: Duration = Duration::from_secs(1);

/// Two sessions that share their first block.
const TRACE: &str = r#"
{"session_id": "a", "timestamp": 9000, "input_length": 600, "output_length": 50, "hash_ids": [0, 1]}
{"session_id": "b", "timestamp": 5000, "input_length": 700, "output_length": 1, "hash_ids": [0, 2]}
{"session_id": "a", "delay": 90000, "input_length": 1100, "output_length": 9, "hash_ids": [0, 1, 3]}
"#;

fn plan(library: Library) -> Plan {
    Plan {
        library,
        crowds: Vec::new(),
        scale: 1.0,
        max_pause: 60 * SECOND,
        from_first_turn: true,
        ramp_up: Duration::ZERO,
        measure_after: 10 * SECOND,
        duration: 50 * SECOND,
    }
}

fn library(text: &str) -> anyhow::Result<Library> {
    Library::of(lines_of(text)?)
}

#[test]
fn plays_of_one_session_share_only_what_sessions_share() {
    let plan = plan(library(TRACE).unwrap());
    let clients = plan.clients(Crowd::Of(4), 1).into_iter();
    let turns: Vec<_> = clients.flat_map(|client| client.take(10)).collect();
    let distinct = |of: fn(&Turn) -> u64| turns.iter().map(of).collect::<HashSet<_>>().len();
    assert_eq!(distinct(|turn| turn.request.prompt[0].id), 1);
    assert_eq!(distinct(|turn| turn.request.prompt[1].id), distinct(|turn| turn.session));
    assert!((20..40).contains(&distinct(|turn| turn.session)));
}

#[test]
fn recorded_sessions_start_at_their_times_and_scale_after_the_cut() {
    let plan = Plan { scale: 0.1, ..plan(library(TRACE).unwrap()) };
    let shape = |Turn { pause, request, .. }| {
        (pause.as_millis(), tokens_of(&request.prompt), request.reply.tokens)
    };
    let clients = plan.clients(Crowd::AsRecorded, 1).into_iter();
    let mut played: Vec<Vec<_>> = clients.map(|client| client.map(shape).collect()).collect();
    played.sort();
    assert_eq!(played, [vec![(0, 70, 1)], vec![(400, 60, 5), (6000, 110, 1)]]);
}

#[test]
fn clients_start_at_random_turns_unless_told_otherwise() {
    let starts_late = |from_first_turn| {
        let plan = Plan { from_first_turn, ..plan(library(TRACE).unwrap()) };
        let mut clients = plan.clients(Crowd::Of(20), 1).into_iter();
        clients.any(|mut client| client.next().unwrap().request.prompt.len() == 3)
    };
    assert_eq!([false, true].map(starts_late), [true, false]);
}

#[test]
fn a_later_turn_needs_a_delay_or_a_timestamp() {
    let timed = library(&TRACE.replace("delay", "timestamp")).unwrap();
    assert_eq!(timed.sessions[1][1].delay, Some(81_000.0));
    let error = library(&TRACE.replace("delay", "pause")).err().unwrap();
    assert_eq!(error.to_string(), "turn 2 of session number 1 has no delay");
}

#[test]
fn generated_sessions_have_the_shape_of_the_recorded_ones() {
    let library = Library::generated();
    let turns = library.sessions.iter().flatten();
    let count = turns.clone().count() as f64;
    let mean = |of: fn(&Line) -> f64| turns.clone().map(of).sum::<f64>() / count;
    let shape = [
        count / library.sessions.len() as f64,
        mean(|turn| turn.input_length.into()),
        mean(|turn| turn.output_length.into()),
        mean(|turn| turn.delay.unwrap().min(60e3)),
    ];
    let is_near = |(ours, recorded): (&f64, f64)| (ours / recorded - 1.0).abs() < 0.1;
    assert!(shape.iter().zip([60.6, 94_245.0, 430.0, 20_630.0]).all(is_near), "{shape:?}");
    assert_eq!(library.common_blocks.len(), 20);
}

#[test]
fn rates_count_the_measured_time_and_waits_count_late_turns_too() {
    let mut score = Score::new(&plan(library(TRACE).unwrap()), 2);
    let served = |whole| {
        let usage = Usage { input: Some(100), output: Some(2), cached: Some(75) };
        Ok(Served { first_token: Some(whole), whole, usage })
    };
    (1..=21).for_each(|turn| score.add(0, 7, 2 * turn * SECOND, served(SECOND)));
    score.add(0, 8, 44 * SECOND, served(SECOND));
    score.add(1, 9, 45 * SECOND, Err("no pod".into()));
    score.add(1, 9, 90 * SECOND, served(44 * SECOND));
    assert_eq!(score.tasks, [39 * SECOND; 2]);
    let row = Row::new("", Crowd::Of(2), &[score]);
    assert_eq!((row.turns_per_second, row.hit_rate, row.failed), (18.0 / 40.0, Some(0.75), 1));
    assert!(matches!(row.first_token_ms, Some(Spread { p50: 1e3, max: 44e3, .. })));
}
