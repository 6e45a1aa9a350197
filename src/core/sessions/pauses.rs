//! How often sessions come back, and after how long.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

const SAMPLES: usize = 256;
/// The lease covers this share of the pauses, and a little more time.
const COVERED_SHARE: f64 = 0.97;
const MARGIN: f64 = 1.2;
/// A longer pause is the end of a task. Its history is not worth the room that it takes meanwhile.
const LONGEST_LEASE: Duration = Duration::from_secs(120);
const SHORTEST_LEASE: Duration = Duration::from_secs(1);
const KEPT_PER_SAMPLE: f64 = 0.98;
/// With fewer returns than this, the traffic has no sessions.
const LEAST_RETURNS: f64 = 2.5;
const LAPSES_THAT_END_SESSIONS: u32 = 8;
/// Evicting a history sets off a chain of evictions only if nearly all of them are wanted again.
const LEAST_ODDS: f64 = 3.0;

#[derive(Clone, Copy, Debug, Default)]
struct Odds {
    returns: f64,
    lapses: f64,
}

#[derive(Debug, Default)]
pub struct Pauses {
    recent: VecDeque<Duration>,
    /// The median, and the lease; `None` until a session has returned.
    learned: Option<(Duration, Duration)>,
    /// For first turns, which may be one-shot requests, and for later ones.
    odds: [Odds; 2],
    /// When a session last returned, and how many turns have lapsed since.
    last_return: Option<(Instant, u32)>,
}

impl Pauses {
    pub fn lease(&self) -> Duration {
        self.learned.map_or(LONGEST_LEASE, |(_, lease)| lease)
    }

    pub fn usual(&self) -> Duration {
        self.learned.map_or(Duration::ZERO, |(median, _)| median)
    }

    /// Whether any history is worth keeping.
    pub fn has_sessions(&self) -> bool {
        self.will_return(false) || self.will_return(true)
    }

    /// Whether a turn is likely to be followed by another within the lease.
    pub fn will_return(&self, has_returned: bool) -> bool {
        let [first, later] = self.odds;
        // Until later turns have been seen to end, the first ones speak for them.
        let is_unknown = later.returns + later.lapses < LEAST_RETURNS;
        let Odds { returns, lapses } = if has_returned && !is_unknown { later } else { first };
        returns >= LEAST_RETURNS && returns > LEAST_ODDS * lapses
    }

    pub(super) fn add(&mut self, pause: Duration) {
        if pause > LONGEST_LEASE {
            return;
        }
        self.recent.truncate(SAMPLES - 1);
        self.recent.push_front(pause);
        let mut sorted = Vec::from(self.recent.clone());
        sorted.sort_unstable();
        let quantile = |share: f64| sorted[(sorted.len() as f64 * share) as usize];
        let lease = quantile(COVERED_SHARE).mul_f64(MARGIN).clamp(SHORTEST_LEASE, LONGEST_LEASE);
        self.learned = Some((quantile(0.5), lease));
    }

    /// A session that `had_lapsed` came back after all, so the lease was too short.
    pub(super) fn count_return(&mut self, has_returned: bool, had_lapsed: bool, now: Instant) {
        self.last_return = Some((now, 0));
        let Odds { returns, lapses } = self.fade(has_returned);
        *returns += 1.0;
        *lapses = (*lapses - f64::from(had_lapsed)).max(0.0);
    }

    pub(super) fn count_lapse(&mut self, has_returned: bool, now: Instant) {
        self.fade(has_returned).lapses += 1.0;
        if let Some((at, lapses)) = self.last_return {
            self.last_return = Some((at, lapses + 1));
            // One-shot traffic has no later turns, so nothing else would end what they showed.
            if lapses >= LAPSES_THAT_END_SESSIONS && now > at + 3 * self.lease() {
                (self.odds[1], self.last_return) = Default::default();
                self.odds[0].returns = 0.0;
            }
        }
    }

    fn fade(&mut self, has_returned: bool) -> &mut Odds {
        let odds = &mut self.odds[usize::from(has_returned)];
        (odds.returns, odds.lapses) =
            (odds.returns * KEPT_PER_SAMPLE, odds.lapses * KEPT_PER_SAMPLE);
        odds
    }
}
