//! The turns that one client sends. They depend on the seed alone, so every policy meets the same.

use std::time::Duration;

use fastrand::Rng;

use super::{Crowd, Plan};
use crate::cmd::lab::workload::{Part, Request, mix, resize, trace::Line};

pub struct Turn {
    /// The wait after the client's last reply, or from the start of the run.
    pub pause: Duration,
    /// Differs for each play of a session.
    pub session: u64,
    pub request: Request,
}

pub struct Client<'a> {
    plan: &'a Plan,
    random: Rng,
    common_seed: u64,
    session: u64,
    turns_left: &'a [Line],
    /// Replaces the pause before the first turn.
    start: Option<Duration>,
    plays_on: bool,
}

impl Plan {
    pub fn clients(&self, crowd: Crowd, seed: u64) -> Vec<Client<'_>> {
        let mut random = Rng::with_seed(mix(seed, 0));
        let mut deck: Vec<_> = self.library.sessions.iter().collect();
        random.shuffle(&mut deck);
        let start_of = |turns: &[Line]| turns[0].timestamp.unwrap_or(0.0);
        let earliest = deck.iter().map(|turns| start_of(turns)).fold(f64::INFINITY, f64::min);
        let count = crowd.size().map_or(deck.len(), |clients| clients as usize);
        let clients = deck.into_iter().cycle().take(count).map(|turns| {
            let mut random = random.fork();
            let (skipped, start) = (random.usize(..turns.len()), random.f64());
            let (skipped, start) = match crowd {
                Crowd::AsRecorded => (0, milliseconds((start_of(turns) - earliest) * self.scale)),
                Crowd::Of(_) if self.from_first_turn => (0, self.ramp_up.mul_f64(start)),
                Crowd::Of(_) => (skipped, self.ramp_up.mul_f64(start)),
            };
            Client {
                plan: self,
                common_seed: mix(seed, 1),
                session: random.u64(..),
                random,
                turns_left: &turns[skipped..],
                start: Some(start),
                plays_on: crowd != Crowd::AsRecorded,
            }
        });
        clients.collect()
    }
}

fn milliseconds(count: f64) -> Duration {
    Duration::from_secs_f64(count / 1e3)
}

impl Iterator for Client<'_> {
    type Item = Turn;

    fn next(&mut self) -> Option<Turn> {
        let Plan { ref library, scale, max_pause, .. } = *self.plan;
        if self.turns_left.is_empty() && self.plays_on {
            self.turns_left = &library.sessions[self.random.usize(..library.sessions.len())];
            self.session = self.random.u64(..);
        }
        let line = self.turns_left.split_off_first()?;
        let seed_of = |id| match library.common_blocks.contains(&id) {
            true => self.common_seed,
            false => self.session,
        };
        let mut prompt = line.parts(seed_of, self.random.u64(..));
        resize(&mut prompt, scale);
        let tokens = (f64::from(line.output_length) * scale).round().max(1.0) as u32;
        let reply = Part { id: self.random.u64(..), tokens };
        let pause = milliseconds(line.delay.unwrap_or(0.0)).min(max_pause).mul_f64(scale);
        Some(Turn {
            pause: self.start.take().unwrap_or(pause),
            session: self.session,
            request: Request { at: Duration::ZERO, prompt, reply },
        })
    }
}
