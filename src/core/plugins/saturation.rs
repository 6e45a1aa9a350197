//! The two detectors, which say how near the pool is to saturation and can also filter,
//! and the admitter that sheds more as saturation grows.

use std::time::Duration;

use super::prelude::*;

#[derive(Debug)]
struct Utilization {
    queue_limit: f64,
    kv_limit: f64,
    staleness: Duration,
    when_stale: WhenStale,
    headroom: f64,
}

/// How an endpoint is judged while its metrics are stale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum WhenStale {
    ByOwnCount,
    Saturated,
    Ignored,
}

pub fn build_utilization(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Detector> {
    let limits = Utilization::read(parameters);
    let policies = [("saturated", WhenStale::Saturated), ("ignore", WhenStale::Ignored)];
    parameters.no_effect("inFlightLoadProducerName", "every producer counts the same requests");
    Arc::new(Utilization {
        when_stale: parameters.choice("stalenessPolicy", &policies).unwrap_or(limits.when_stale),
        staleness: parameters.duration("metricsStalenessThreshold").unwrap_or(limits.staleness),
        headroom: parameters.number_or("headroom", NOT_NEGATIVE, 0.0),
        ..limits
    })
}

impl Utilization {
    fn read(parameters: &mut Fields) -> Self {
        Self {
            queue_limit: parameters.number_or("queueDepthThreshold", POSITIVE, 5.0),
            kv_limit: parameters.number_or("kvCacheUtilThreshold", f64::MIN_POSITIVE..=1.0, 0.8),
            staleness: Duration::from_millis(200),
            when_stale: WhenStale::ByOwnCount,
            headroom: 0.0,
        }
    }

    fn is_stale(&self, ctx: PluginContext, candidate: &Candidate) -> bool {
        candidate.reading_within(self.staleness, ctx).is_none()
    }

    /// The endpoint's utilization: 1 at either limit. An unknown queue is replaced by our count.
    fn of(&self, ctx: PluginContext, candidate: &Candidate) -> f64 {
        let reading = candidate.reading_within(self.staleness, ctx);
        // Count requests sent since the scrape, or flow control would release its whole queue.
        let unseen = if ctx.features.policy.queueing.is_some() { candidate.growth() } else { 0 };
        let waiting = reading.and_then(|r| r.waiting).map(|n| n.saturating_add_signed(unseen));
        let queue = waiting.unwrap_or(candidate.in_flight().into());
        let kv_usage = reading.and_then(|r| r.kv_usage).unwrap_or(0.0);
        (queue as f64 / self.queue_limit).max(kv_usage / self.kv_limit)
    }
}

impl Observer for Utilization {}

impl Detector for Utilization {
    fn saturation_of(&self, ctx: PluginContext, candidate: &Candidate, with_headroom: bool) -> f64 {
        match self.when_stale {
            WhenStale::Saturated if self.is_stale(ctx, candidate) => 1.0,
            WhenStale::Ignored if self.is_stale(ctx, candidate) => 0.0,
            _ => self.of(ctx, candidate) / (1.0 + self.headroom * f64::from(with_headroom)),
        }
    }

    fn ignores(&self, ctx: PluginContext, candidate: &Candidate) -> bool {
        self.when_stale == WhenStale::Ignored && self.is_stale(ctx, candidate)
    }
}

impl Filter for Utilization {
    fn narrowing(&self) -> Narrowing {
        Narrowing::Preference
    }

    fn needs_live_gauges(&self) -> bool {
        true
    }

    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        prefer(candidates, |candidate| {
            !self.is_stale(ctx, candidate) && self.saturation_of(ctx, candidate, true) < 1.0
        });
    }
}

#[derive(Debug)]
struct Probabilistic {
    detector: Utilization,
    power: f64,
    factor: f64,
}

pub fn build_admitter(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Admitter> {
    Arc::new(Probabilistic {
        detector: Utilization::read(parameters),
        power: parameters.number_or("power", POSITIVE, 5.0),
        factor: parameters.number_or("k", POSITIVE, 300.0),
    })
}

impl Observer for Probabilistic {}

impl Admitter for Probabilistic {
    fn admits(&self, ctx: PluginContext, candidates: &[Candidate], random: &mut Rng) -> bool {
        random.f64() >= self.factor * self.detector.saturation(ctx, candidates).powf(self.power)
    }
}

#[derive(Debug)]
struct Concurrency {
    load: LoadRef,
    /// The limits per endpoint. One that the mode does not use is infinite.
    request_limit: f64,
    token_limit: f64,
    /// Whether the filter keeps all endpoints if all are full.
    fails_open: bool,
    headroom: f64,
}

pub fn build_concurrency(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Detector> {
    let modes = [("requests", (true, false)), ("tokens", (false, true)), ("hybrid", (true, true))];
    let (by_requests, by_tokens) =
        parameters.choice("concurrencyMode", &modes).unwrap_or(modes[0].1);
    let mut limit = |key, default, applies| {
        let limit = parameters.number_or(key, 1.0..=f64::MAX, default);
        if applies { limit } else { f64::INFINITY }
    };
    Arc::new(Concurrency {
        request_limit: limit("maxConcurrency", 100.0, by_requests),
        token_limit: limit("maxTokenConcurrency", 1e6, by_tokens),
        headroom: parameters.number_or("headroom", NOT_NEGATIVE, 0.0),
        fails_open: parameters.flag("failOpen") == Some(true),
        load: inputs.load(parameters),
    })
}

impl Observer for Concurrency {}

impl Detector for Concurrency {
    fn saturation_of(&self, ctx: PluginContext, candidate: &Candidate, with_headroom: bool) -> f64 {
        let factor = 1.0 + self.headroom * f64::from(with_headroom);
        let share = |count: f64, limit: f64| count / (limit * factor).floor();
        let tokens = candidate.tokens_in_flight(ctx, self.load) as f64;
        share(candidate.in_flight().into(), self.request_limit).max(share(tokens, self.token_limit))
    }
}

impl Filter for Concurrency {
    fn narrowing(&self) -> Narrowing {
        if self.fails_open { Narrowing::Preference } else { Narrowing::Load }
    }

    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        let has_room = |candidate: &Candidate| self.saturation_of(ctx, candidate, true) < 1.0;
        match (ctx.features.has_body, self.fails_open) {
            (false, _) => {}
            (true, true) => prefer(candidates, has_room),
            (true, false) => candidates.retain(has_room),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::core::scheduler::test_support::*;
    use crate::testing::policy;

    fn is_shed(fixture: &mut Fixture, priority: i32) -> bool {
        fixture.priority = priority;
        let result = fixture.try_send(prompt(1, 0, 0));
        result.map(|assignment| fixture.finish(assignment, RAN)) == Err(Unassigned::Shed)
    }

    fn filtering(detector: &str, endpoints: usize) -> Fixture {
        let config = format!(
            "plugins: [{{name: d, {detector}}}]\nsaturationDetector: {{pluginRef: d}}\n\
             schedulingProfiles: [{{name: p, plugins: [{{pluginRef: d}}]}}]"
        );
        Fixture { policy: policy(&config), ..Fixture::new("[]", endpoints) }
    }

    #[test]
    fn only_negative_priorities_are_shed_and_only_at_saturation() {
        let kv = |usage| Reading { kv_usage: Some(usage), ..waiting(0) };
        // (8 / 5 + 0.32 / 0.8) / 2 = 1
        let mut fixture = Fixture::reading("", [waiting(8), kv(0.32)]);
        assert_eq!([-1, 0].map(|priority| is_shed(&mut fixture, priority)), [true, false]);
        fixture.report(1, kv(0.31));
        assert!(!is_shed(&mut fixture, -1));
    }

    #[test]
    fn a_stale_endpoint_is_judged_by_our_own_count() {
        let mut fixture = Fixture::reading("", [waiting(100)]);
        fixture.now += Duration::from_millis(201);
        fixture.occupy(&[4]);
        assert!(!is_shed(&mut fixture, -1));
        fixture.occupy(&[1]);
        assert!(is_shed(&mut fixture, -1));
    }

    #[test]
    fn a_stale_endpoint_can_count_as_full_or_be_left_out() {
        for (policy, expected) in
            [("saturated", [true, false, true]), ("ignore", [false, false, true])]
        {
            let plugin = format!(
                "{{type: utilization-detector, parameters: {{stalenessPolicy: {policy}}}}}"
            );
            let mut fixture = Fixture::reading(&plugin, [waiting(0), waiting(100)]);
            fixture.now += Duration::from_millis(201);
            let found = [None, Some(4), Some(5)].map(|queue| {
                queue.into_iter().for_each(|queue| fixture.report(0, waiting(queue)));
                is_shed(&mut fixture, -1)
            });
            assert_eq!(found, expected, "{policy}");
        }
    }

    #[test]
    fn fail_open_decides_what_a_full_pool_does_even_if_no_profile_names_the_detector() {
        for (fails_open, expected) in [(true, None), (false, Some(Unassigned::FilteredOut))] {
            let parameters = format!("{{maxConcurrency: 1, failOpen: {fails_open}}}");
            let mut fixture = Fixture::new(
                &format!(
                    "[{{name: d, type: concurrency-detector, parameters: {parameters}}}]\n\
                     saturationDetector: {{pluginRef: d}}"
                ),
                2,
            );
            fixture.occupy(&[1, 0]);
            assert_eq!(fixture.kept(prompt(1, 0, 0)), [1]);
            fixture.occupy(&[0, 1]);
            assert_eq!(fixture.try_send(prompt(1, 0, 0)).err(), expected);
        }
    }

    #[test]
    fn utilization_keeps_fresh_endpoints_under_the_limits_or_else_all() {
        let mut fixture = filtering("type: utilization-detector, parameters: {headroom: 0.2}", 3);
        fixture.now += Duration::from_secs(1);
        assert_eq!(fixture.kept(prompt(1, 0, 0)), [0, 1, 2]);
        fixture.report(0, waiting(5));
        fixture.report(1, waiting(6));
        assert_eq!(fixture.kept(prompt(1, 0, 0)), [0]);
    }

    #[test]
    fn concurrency_counts_requests_tokens_or_both() {
        for (mode, kept, is_saturated) in
            [("requests", &[0, 1][..], false), ("tokens", &[0], true), ("hybrid", &[0], true)]
        {
            let limits =
                format!("maxConcurrency: 3, maxTokenConcurrency: 128, concurrencyMode: {mode}");
            let mut fixture =
                filtering(&format!("type: concurrency-detector, parameters: {{{limits}}}"), 3);
            fixture.occupy(&[1, 2, 3]);
            assert_eq!(fixture.kept(prompt(1, 0, 0)), kept);
            assert_eq!(is_shed(&mut fixture, -1), is_saturated);
        }
    }
}
