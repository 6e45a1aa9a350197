//! Plays sessions, whose clients wait for each reply.

use std::{sync::Arc, time::Duration};

use tokio::{
    task::JoinSet,
    time::{Instant, interval, sleep_until},
};

use super::client::Client;
use crate::cmd::lab::{
    progress::Progress,
    sessions::{Crowd, Plan, Report, Row, Score},
    workload::mix,
};
use crate::support::process::Signals;

/// Plays each crowd in turn. A signal ends the run with the results so far.
pub async fn play_all(plan: &Plan, sender: &Arc<Client>, seed: u64) -> anyhow::Result<Report> {
    let (mut signals, mut results) = (Signals::new()?, Vec::new());
    for (earlier, &crowd) in (0..).zip(&plan.crowds) {
        // A crowd must not find the last one's prompts in the caches.
        let seed = if earlier == 0 { seed } else { mix(seed, earlier) };
        let (score, is_interrupted) = play(plan, crowd, sender, seed, &mut signals).await?;
        results.push(Row::new(&sender.server(), crowd, &[score]));
        if is_interrupted {
            break;
        }
    }
    Ok(Report { simulated: false, results })
}

async fn play(
    plan: &Plan,
    crowd: Crowd,
    sender: &Arc<Client>,
    seed: u64,
    signals: &mut Signals,
) -> anyhow::Result<(Score, bool)> {
    let mut clients = plan.clients(crowd, seed);
    let count = clients.len();
    let (mut score, mut turns, started) = (Score::new(plan, count), JoinSet::new(), Instant::now());
    let mut next_turn = |client: usize, now, has_failed| {
        let turn = clients[client].next()?;
        let (due, sender) = (plan.due(&turn, now, has_failed)?, Arc::clone(sender));
        Some(async move {
            sleep_until(started + due).await;
            (client, turn.session, sender.send(turn.request, Some(turn.session)).await)
        })
    };
    turns.extend((0..count).filter_map(|client| next_turn(client, Duration::ZERO, false)));
    let (mut progress, mut redraw) = (Progress::start(), interval(Duration::from_millis(250)));
    loop {
        tokio::select! {
            biased;
            _ = signals.next() => {
                score.cut_short(started.elapsed());
                return Ok((score, true));
            }
            ended = turns.join_next() => {
                let Some((client, session, end)) = ended.transpose()? else {
                    return Ok((score, false));
                };
                turns.extend(next_turn(client, started.elapsed(), end.is_err()));
                score.add(client, session, started.elapsed(), end);
            }
            _ = redraw.tick() => {
                let (seconds, judged) = (started.elapsed().as_secs(), score.in_time.len());
                let failed = score.failures.total();
                progress.show(format_args!(
                    "{count} sessions, {seconds} s: {judged} turns measured, {failed} failed"
                ));
            }
        }
    }
}
