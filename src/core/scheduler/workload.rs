//! The work on one cache, and the delay in tokens that another request would suffer and cause there.

/// How much the request's own wait weighs against the delay that it causes each neighbour.
pub const OWN_WAIT_WEIGHT: f64 = 4.0;
/// Reading a context while decoding costs about this share of prefilling it.
const DECODE_SHARE: f64 = 1.0 / 3.0;

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// Ours and other clients'.
    pub requests: f64,
    pub backlog_tokens: f64,
    pub kv_usage: Option<f64>,
}

impl Workload {
    /// The cost of a whole request. The backlog is not multiplied by the batch, so a brief queue
    /// does not scatter prefixes. A hit is never free, so a hot prefix spreads.
    pub fn cost(self, uncached_tokens: u32, prompt_tokens: u32) -> f64 {
        let (uncached, prompt) = (f64::from(uncached_tokens.max(1)), f64::from(prompt_tokens));
        let wait = OWN_WAIT_WEIGHT * (self.backlog_tokens + uncached);
        self.fullness() * (wait + (self.requests + 1.0) * (uncached + prompt * DECODE_SHARE))
    }

    /// A cost factor for KV memory pressure: 1 up to a half-full cache, rising to 4 at a full one.
    pub fn fullness(self) -> f64 {
        let past_half = (2.0 * self.kv_usage.unwrap_or(0.0) - 1.0).max(0.0);
        1.0 + 3.0 * past_half * past_half
    }
}
