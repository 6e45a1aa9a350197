//! Learns how fast each endpoint prefills, relative to the pool, from its first tokens.

use std::time::Instant;

const KEPT_PER_SAMPLE: f64 = 0.99;
/// Each endpoint starts with this much evidence of being average.
const PRIOR_TOKENS: f64 = 20_000.0;
/// A smaller difference is noise, and would hand every tie in a quiet pool to one endpoint.
const LEAST_DIFFERENCE: f64 = 0.15;

#[derive(Debug, Default)]
pub struct Speed {
    seconds: f64,
    tokens: f64,
    last_first_token: Option<Instant>,
}

impl Speed {
    /// Records a prefill. Time that the request spent behind an earlier one is not counted again.
    pub fn learn(&mut self, tokens: u32, dispatched_at: Instant, now: Instant) {
        let began = self.last_first_token.map_or(dispatched_at, |last| last.max(dispatched_at));
        let seconds = now.saturating_duration_since(began).as_secs_f64();
        self.seconds = KEPT_PER_SAMPLE * self.seconds + seconds;
        self.tokens = KEPT_PER_SAMPLE * self.tokens + f64::from(tokens);
        self.last_first_token = Some(now.max(began));
    }

    pub fn fade(&mut self, kept: f64) {
        (self.seconds, self.tokens) = (self.seconds * kept, self.tokens * kept);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PoolSpeed {
    pub tokens_per_second: Option<f64>,
}

impl PoolSpeed {
    pub fn of<'a>(speeds: impl Iterator<Item = &'a Speed>) -> Self {
        let add =
            |(seconds, tokens), speed: &Speed| (seconds + speed.seconds, tokens + speed.tokens);
        let (seconds, tokens) = speeds.fold((0.0, 0.0), add);
        Self { tokens_per_second: Some(tokens / seconds).filter(|rate: &f64| rate.is_normal()) }
    }

    /// 1 for an average endpoint, 2 for one that takes twice as long.
    pub fn slowness(self, speed: &Speed) -> f64 {
        let Some(rate) = self.tokens_per_second else { return 1.0 };
        let slowness = (speed.seconds * rate + PRIOR_TOKENS) / (speed.tokens + PRIOR_TOKENS);
        if (slowness - 1.0).abs() < LEAST_DIFFERENCE { 1.0 } else { slowness.clamp(0.25, 4.0) }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn slowness_is_learned_and_fades() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let slowness = |speeds: &[Speed; 2]| {
            let pool = PoolSpeed::of(speeds.iter());
            speeds.each_ref().map(|speed| pool.slowness(speed))
        };
        let mut speeds = [Speed::default(), Speed::default()];
        assert_eq!(slowness(&speeds), [1.0, 1.0]);

        speeds[0].learn(60_000, start, after(1));
        speeds[1].learn(60_000, start, after(3));
        assert_eq!(slowness(&speeds), [0.625, 1.375]);

        speeds.iter_mut().for_each(|speed| speed.fade(0.5));
        assert_eq!(slowness(&speeds), [0.7, 1.3]);
    }

    #[test]
    fn waiting_behind_a_prefill_is_not_slowness() {
        let (start, mut speed) = (Instant::now(), Speed::default());
        speed.learn(100, start, start + Duration::from_secs(1));
        speed.learn(100, start, start + Duration::from_secs(2));
        assert_eq!((speed.seconds, speed.tokens), (1.99, 199.0));
    }
}
