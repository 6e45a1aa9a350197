//! The default policy's cost of sending one request to one endpoint, in tokens of delay.

/// How much the request's own wait weighs against the delay that it causes each neighbour.
const OWN_WAIT_WEIGHT: f64 = 4.0;
/// Reading a context while decoding costs about this share of prefilling it.
const DECODE_SHARE: f64 = 1.0 / 3.0;

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub prompt_tokens: f64,
    pub uncached_tokens: f64,
    pub backlog_tokens: f64,
    /// Ours and other clients'.
    pub requests: f64,
    pub kv_usage: Option<f64>,
    pub slowness: f64,
}

impl Terms {
    /// The backlog is not multiplied by the batch, so a brief queue does not scatter prefixes.
    /// A cache hit is never free, so a hot prefix spreads.
    pub fn total(&self) -> f64 {
        let own_wait = self.backlog_tokens + self.uncached_tokens;
        let delay_to_each = self.uncached_tokens + self.prompt_tokens * DECODE_SHARE;
        let delay = OWN_WAIT_WEIGHT * own_wait + (self.requests + 1.0) * delay_to_each;
        self.fullness() * self.slowness * delay
    }

    /// 1 up to a half-full cache and 4 at a full one: a guard against memory we cannot see.
    fn fullness(&self) -> f64 {
        let past_half = (2.0 * self.kv_usage.unwrap_or(0.0) - 1.0).max(0.0);
        1.0 + 3.0 * past_half * past_half
    }
}

/// An endpoint with no load gauge ranks behind its peers, but is not starved.
pub fn unknown_foreign(largest_known: Option<u64>) -> u64 {
    largest_known.unwrap_or(0).saturating_add(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worked_example() {
        let terms = |kv_usage| Terms {
            prompt_tokens: 3000.0,
            uncached_tokens: 200.0,
            backlog_tokens: 500.0,
            requests: 2.0,
            kv_usage,
            slowness: 1.5,
        };
        // 1.5 * (4 * 700 + 3 * 1200) = 9600
        let totals = [None, Some(0.5), Some(0.75), Some(1.0)].map(|kv| terms(kv).total());
        assert_eq!(totals, [9600.0, 9600.0, 16800.0, 38400.0]);
    }
}
