//! Drops the endpoints that are above any of several caps.

use crate::core::plugins::prelude::*;

type Measure = fn(&Candidate) -> f64;

/// The gauge or, if it is unknown, the number of our own requests in flight.
fn gauge_or_own_count(candidate: &Candidate, gauge: Option<u64>) -> f64 {
    gauge.unwrap_or(candidate.in_flight().into()) as f64
}

const METRICS: [(&str, (Measure, f64)); 4] = [
    ("active-requests", (|c| c.in_flight().into(), f64::MAX)),
    ("running-requests", (|c| gauge_or_own_count(c, c.reading.and_then(|r| r.running)), f64::MAX)),
    ("waiting-queue", (|c| gauge_or_own_count(c, c.reading.and_then(|r| r.waiting)), f64::MAX)),
    ("kv-cache-utilization", (|c| c.reading.and_then(|r| r.kv_usage).unwrap_or(0.0), 1.0)),
];

#[derive(Debug)]
struct Utilization {
    caps: Vec<(Measure, f64)>,
    falls_back: bool,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Filter> {
    inputs.load(parameters);
    parameters.require("conditions");
    let caps = parameters.sections("conditions", |condition| {
        condition.require("metric");
        condition.require("maxValue");
        let (measure, highest) = condition.choice("metric", &METRICS)?;
        Some((measure, condition.number("maxValue", 0.0..=highest)?))
    });
    Arc::new(Utilization { caps, falls_back: parameters.flag_or("fallbackOnEmpty", false) })
}

impl Observer for Utilization {}

impl Filter for Utilization {
    fn narrowing(&self) -> Narrowing {
        if self.falls_back { Narrowing::Preference } else { Narrowing::Load }
    }

    fn needs_live_gauges(&self) -> bool {
        true
    }

    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        let passes = |c: &Candidate| self.caps.iter().all(|(measure, cap)| measure(c) <= *cap);
        let falls_back = self.falls_back || !ctx.features.has_body;
        if falls_back { prefer(candidates, passes) } else { candidates.retain(passes) }
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    fn fixture(parameters: &str) -> Fixture {
        let plugin = format!("{{type: utilization-filter, parameters: {{{parameters}}}}}");
        let full = Reading { kv_usage: Some(0.95), ..waiting(1) };
        let mut fixture =
            Fixture::reading(&plugin, [waiting(2), waiting(3), full, Reading::default()]);
        fixture.occupy(&[0, 0, 0, 3]);
        fixture
    }

    #[test]
    fn a_worked_example() {
        let caps = "conditions: [{metric: waiting-queue, maxValue: 2}, \
                    {metric: kv-cache-utilization, maxValue: 0.9}]";
        assert_eq!(fixture(caps).kept(prompt(1, 0, 0)), [0]);

        let none = "conditions: [{metric: waiting-queue, maxValue: 0}]";
        assert_eq!(fixture(none).try_send(prompt(1, 0, 0)).unwrap_err(), Unassigned::FilteredOut);
        let with_fallback = format!("{none}, fallbackOnEmpty: true");
        assert_eq!(fixture(&with_fallback).kept(prompt(1, 0, 0)).len(), 4);
    }
}
