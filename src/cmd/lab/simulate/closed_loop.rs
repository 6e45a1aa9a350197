//! Plays sessions, whose clients wait for each reply.

use std::{collections::BTreeMap, time::Duration};

use super::{
    run::Run,
    slo::{Slo, tolerated_misses},
};
use crate::cmd::lab::sessions::{Crowd, Plan, Score};

pub fn play(mut run: Run, plan: &Plan, crowd: Crowd, seed: u64) -> Score {
    let mut clients = plan.clients(crowd, seed);
    let mut score = Score::new(plan, clients.len());
    let mut sessions = vec![0; clients.len()];
    let mut next_turn = |client: usize, now, has_failed| {
        let turn = clients[client].next()?;
        Some(((plan.due(&turn, now, has_failed)?, client), turn))
    };
    let first_turn = |client| next_turn(client, Duration::ZERO, false);
    let mut paused: BTreeMap<_, _> = (0..sessions.len()).filter_map(first_turn).collect();
    loop {
        let until = paused.first_key_value().map_or(Duration::MAX, |(&(due, _), _)| due);
        if let Some((client, end)) = run.next_end(until) {
            paused.extend(next_turn(client, run.now(), end.is_err()));
            score.add(client, sessions[client], run.now(), end.map_err(String::from));
        } else if let Some(((due, client), turn)) = paused.pop_first() {
            sessions[client] = turn.session;
            run.send(due, client, &turn.request, Some(turn.session));
        } else {
            return score;
        }
    }
}

pub fn meets_objective(score: &Score, slo: Slo) -> bool {
    let failed = score.failures.total();
    let missed = score.served().filter(|served| !slo.is_met_by(served)).count() + failed;
    missed <= tolerated_misses(score.served().count() + failed)
}
