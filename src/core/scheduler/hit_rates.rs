//! An endpoint's recent hit rate, as the index predicted it and as the engine reported it.

use crate::core::pool::Reading;

#[derive(Clone, Copy, Debug, Default)]
struct Share {
    part: f64,
    whole: f64,
}

impl Share {
    fn add(&mut self, part: f64, whole: f64) {
        *self = Self { part: self.part + part, whole: self.whole + whole };
    }

    fn value(self) -> Option<f64> {
        (self.whole > 0.0).then(|| (self.part / self.whole).min(1.0))
    }
}

#[derive(Debug, Default)]
pub struct HitRates {
    predicted: Share,
    by_replies: Share,
    by_counters: Share,
    counters: Option<(u64, u64)>,
}

impl HitRates {
    pub fn note_request(&mut self, prompt_tokens: u32, predicted: u32, reported: Option<u32>) {
        self.predicted.add(predicted.into(), prompt_tokens.into());
        reported.inspect(|&cached| self.by_replies.add(cached.into(), prompt_tokens.into()));
    }

    pub fn read(&mut self, reading: &Reading) {
        let counters = reading.prefix_hits.zip(reading.prefix_queries);
        if let Some((now, before)) = counters.zip(std::mem::replace(&mut self.counters, counters)) {
            self.by_counters
                .add(now.0.saturating_sub(before.0) as f64, now.1.saturating_sub(before.1) as f64);
        }
    }

    pub fn fade(&mut self, kept: f64) {
        for share in [&mut self.predicted, &mut self.by_replies, &mut self.by_counters] {
            *share = Share { part: share.part * kept, whole: share.whole * kept };
        }
    }

    pub fn predicted(&self) -> Option<f64> {
        self.predicted.value()
    }

    pub fn reported(&self) -> Option<f64> {
        self.by_counters.value().or(self.by_replies.value())
    }
}
