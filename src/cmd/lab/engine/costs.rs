//! How long an engine's work takes.

/// Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    pub step: f64,
    pub token: f64,
    /// The attention cost of one prefilled token for each token before it.
    pub attention_pair: f64,
    pub decoded_context_token: f64,
    /// Loading one token from the host tier.
    pub host_token: f64,
    pub tokens_per_step: u32,
}

impl Costs {
    /// Roughly an 8B model on an H100.
    pub const USUAL: Self = Self {
        step: 6e-3,
        token: 25e-6,
        attention_pair: 1.1e-9,
        decoded_context_token: 45e-9,
        host_token: 2e-6,
        tokens_per_step: 8192,
    };

    /// Qwen3-Coder-30B-A3B-FP8 on two H100s. `docs/reference/sessions.md` says how it was fitted.
    pub const H100_QWEN3_30B: Self = Self {
        step: 2.5e-3,
        token: 5e-6,
        attention_pair: 0.33e-9,
        decoded_context_token: 45e-9,
        ..Self::USUAL
    };

    /// The costs at which a request of `scale` times the tokens takes `scale` times as long.
    pub fn scaled(self, scale: f64) -> Self {
        Self {
            attention_pair: self.attention_pair / scale,
            decoded_context_token: self.decoded_context_token / scale,
            ..self
        }
    }
}
