//! `selective-kv-policy`: tells the engine not to load blocks that it would compute sooner, or not
//! to offload any.

use std::{num::NonZeroUsize, time::Instant};

use lru::LruCache;
use parking_lot::Mutex;

use super::prelude::*;
use crate::core::{payload::TransferLimits, pool::EndpointId};

const QUEUE_HALF_LIFE_SECONDS: f64 = 2.0;
const REMEMBERED_ENDPOINTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

#[derive(Debug)]
struct SelectiveKv {
    load: Load,
    forbids_offload: bool,
}

#[derive(Debug)]
enum Load {
    Preserve,
    Disable,
    Threshold(Threshold),
}

#[derive(Debug)]
struct Threshold {
    index: IndexRef,
    min_tokens: u64,
    max_waiting: Option<f64>,
    queues: Mutex<LruCache<EndpointId, Queue>>,
}

/// An endpoint's waiting requests, smoothed.
#[derive(Debug)]
struct Queue {
    mean: f64,
    at: Instant,
    is_long: bool,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn TransferPolicy> {
    #[derive(Clone, Copy)]
    enum Policy {
        Preserve,
        Disable,
        Threshold,
    }
    let policies = [
        ("preserve", Policy::Preserve),
        ("disable", Policy::Disable),
        ("threshold", Policy::Threshold),
    ];
    let offload = parameters.choice("offloadPolicy", &policies[..2]);
    let load = match parameters.choice("loadPolicy", &policies) {
        None | Some(Policy::Preserve) => Load::Preserve,
        Some(Policy::Disable) => Load::Disable,
        Some(Policy::Threshold) => Load::Threshold(Threshold::read(parameters, inputs)),
    };
    if !matches!(load, Load::Threshold(_)) {
        for key in
            ["minExternalReusableTokens", "maxWaitingRequests", "prefixMatchInfoProducerName"]
        {
            parameters.no_effect(key, "loadPolicy is not threshold");
        }
    }
    let forbids_offload = matches!(offload, Some(Policy::Disable));
    if matches!(load, Load::Preserve) && !forbids_offload {
        parameters.error("loadPolicy", "or offloadPolicy must be other than preserve");
    }
    Arc::new(SelectiveKv { load, forbids_offload })
}

impl Threshold {
    fn read(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Self {
        parameters.require("minExternalReusableTokens");
        let min_tokens = parameters.number("minExternalReusableTokens", 1.0..=f64::MAX);
        Self {
            index: inputs.tiered_prefix(parameters),
            min_tokens: min_tokens.unwrap_or(1.0) as u64,
            max_waiting: parameters.number("maxWaitingRequests", NOT_NEGATIVE).filter(|&n| n > 0.0),
            queues: Mutex::new(LruCache::sparse(REMEMBERED_ENDPOINTS)),
        }
    }

    /// True from when the queue reaches the limit until it is down to half of that.
    fn has_long_queue(&self, endpoint: &Candidate, now: Instant) -> bool {
        let waiting = endpoint.reading.and_then(|reading| reading.waiting);
        let Some((limit, waiting)) = self.max_waiting.zip(waiting) else { return false };
        let (mut queues, waiting) = (self.queues.lock(), waiting as f64);
        let first = || Queue { mean: waiting, at: now, is_long: false };
        let queue = queues.get_or_insert_mut(endpoint.endpoint().id, first);
        let seconds = now.saturating_duration_since(queue.at).as_secs_f64();
        let mean = waiting + (queue.mean - waiting) * (-seconds / QUEUE_HALF_LIFE_SECONDS).exp2();
        let is_long = if queue.is_long { mean > limit / 2.0 } else { mean >= limit };
        *queue = Queue { mean, at: now, is_long };
        is_long
    }
}

impl Observer for SelectiveKv {}

impl TransferPolicy for SelectiveKv {
    fn limit(&self, ctx: PluginContext, destination: &Candidate, limits: &mut TransferLimits) {
        let may_load = match &self.load {
            Load::Preserve => None,
            Load::Disable => Some(false),
            Load::Threshold(rule) => destination.loadable_tokens(ctx, rule.index).map(|tokens| {
                tokens >= rule.min_tokens && !rule.has_long_queue(destination, ctx.now)
            }),
        };
        limits.may_load = may_load.or(limits.may_load);
        limits.forbids_offload |= self.forbids_offload;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::core::scheduler::test_support::*;

    fn fixture(parameters: &str) -> Fixture {
        let policy = format!("{{type: selective-kv-policy, parameters: {{{parameters}}}}}");
        Fixture::new(&format!("[{{type: precise-prefix-cache-producer}}, {policy}]"), 1)
    }

    fn may_load(fixture: &mut Fixture) -> Option<bool> {
        fixture.send(prompt(1, 8, 0)).transfer_limits.may_load
    }

    #[test]
    fn blocks_are_loaded_if_one_tier_has_enough_beyond_the_gpus() {
        for (blocks_by_tier, expected) in [
            (&[][..], None),
            (&[0], Some(false)),
            (&[2, 4], Some(true)),
            (&[3, 4], Some(false)),
            (&[3, 4, 5], Some(true)),
        ] {
            let mut fixture = fixture("loadPolicy: threshold, minExternalReusableTokens: 128");
            for (tier, &blocks) in blocks_by_tier.iter().enumerate() {
                fixture.announce(0, tier, 1, blocks);
            }
            assert_eq!(may_load(&mut fixture), expected, "{blocks_by_tier:?}");
        }
    }

    #[test]
    fn a_queue_stops_loads_from_its_limit_until_it_has_halved() {
        let mut fixture =
            fixture("loadPolicy: threshold, minExternalReusableTokens: 1, maxWaitingRequests: 8");
        fixture.announce(0, 1, 1, 4);
        // The means are 0, 6, 9, 4.5 and 2.25.
        for (queue, expected) in [(0, true), (12, true), (12, false), (0, false), (0, true)] {
            fixture.now += Duration::from_secs(2);
            fixture.report(0, waiting(queue));
            assert_eq!(may_load(&mut fixture), Some(expected));
        }
    }
}
