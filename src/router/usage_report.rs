//! What the policy's plugins tell the gateway of a reply's usage.

use std::time::Instant;

use tracing::warn;

use crate::core::{
    payload::{ReplyReader, Usage},
    scheduler::{Policy, Reported},
};
use crate::support::log::Throttle;

#[derive(Debug, Default)]
pub(super) struct UsageReport {
    reported: Option<Usage>,
}

impl UsageReport {
    /// Reports as soon as the usage is final. A client may hang up on the reply's last byte, and
    /// the gateway would then log the request before its end had reached us.
    pub fn update(
        &mut self,
        policy: &Policy,
        reader: &ReplyReader,
        is_last: bool,
        now: Instant,
    ) -> Vec<Reported> {
        static FAILED: Throttle = Throttle::new();
        let usage = reader.usage();
        let is_final =
            is_last || reader.has_last_event() || !reader.is_streamed() && usage.is_some();
        let usage = usage.unwrap_or_default();
        let mut all = Vec::new();
        if is_final && self.reported.replace(usage) != Some(usage) {
            for step in &policy.usage_reporters {
                for result in step.plugin.report(usage) {
                    match result {
                        Ok(reported) => all.push(reported),
                        Err(problem) if FAILED.allows(now) => {
                            warn!(
                                plugin = &*step.info.name,
                                problem, "an attribute was not reported"
                            );
                        }
                        Err(_) => {}
                    }
                }
            }
        }
        all
    }
}
