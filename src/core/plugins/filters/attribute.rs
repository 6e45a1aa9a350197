//! Keeps the endpoints on one side of a threshold on an attribute.

use crate::core::plugins::{attributes::Number, prelude::*};

type Comparison = fn(&f64, &f64) -> bool;

const OPERATORS: [(&str, Comparison); 6] = [
    ("LessThan", f64::lt),
    ("LessThanOrEqual", f64::le),
    ("GreaterThan", f64::gt),
    ("GreaterThanOrEqual", f64::ge),
    ("Equal", f64::eq),
    ("NotEqual", f64::ne),
];

#[derive(Debug)]
struct Threshold {
    attribute: Number,
    compare: Comparison,
    value: f64,
    passes_missing: bool,
    falls_back: bool,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Filter> {
    let attribute = inputs.attributes().number(parameters, "attribute");
    let (compare, value) = parameters.section("algorithm", |algorithm| {
        algorithm.require("type");
        algorithm.choice("type", &[("threshold", ())]);
        algorithm.section("threshold", |threshold| {
            threshold.require("operator");
            let compare = threshold.choice("operator", &OPERATORS);
            (compare.unwrap_or(f64::eq), threshold.number_or("value", ANY_NUMBER, 0.0))
        })
    });
    let on_missing = parameters.choice("onMissing", &[("Pass", true), ("Fail", false)]);
    let falls_back = parameters.flag_or("fallbackOnEmpty", false);
    let passes_missing = on_missing.unwrap_or(true);
    Arc::new(Threshold { attribute, compare, value, passes_missing, falls_back })
}

impl Observer for Threshold {}

impl Filter for Threshold {
    fn narrowing(&self) -> Narrowing {
        if self.falls_back { Narrowing::Preference } else { Narrowing::Load }
    }

    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        // Each value is read once, since a scrape may replace it meanwhile.
        let passes = |candidate: &Candidate| match self.attribute.of(candidate, ctx) {
            Some(value) => (self.compare)(&value, &self.value),
            None => self.passes_missing,
        };
        let passing: Vec<_> = candidates.iter().copied().filter(passes).collect();
        if !passing.is_empty() || !self.falls_back && ctx.features.has_body {
            *candidates = passing;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::core::{plugins::attributes::fixture_with_heat, scheduler::test_support::*};

    fn plugin(operator: &str, value: u32, more: &str) -> String {
        let algorithm =
            format!("{{type: threshold, threshold: {{operator: {operator}, value: {value}}}}}");
        format!(
            "{{type: endpoint-attribute-filter, parameters: {{algorithm: {algorithm}, {more}}}}}"
        )
    }

    fn fixture(operator: &str, value: u32, more: &str) -> Fixture {
        let plugin = plugin(operator, value, &format!("attribute: heat, {more}"));
        fixture_with_heat(&plugin, &[Some(60.0), Some(70.0), Some(80.0), None])
    }

    #[test]
    fn each_operator_keeps_its_side() {
        for (operator, kept) in [
            ("LessThan", &[0][..]),
            ("LessThanOrEqual", &[0, 1]),
            ("GreaterThan", &[2]),
            ("GreaterThanOrEqual", &[1, 2]),
            ("Equal", &[1]),
            ("NotEqual", &[0, 2]),
        ] {
            assert_eq!(fixture(operator, 70, "onMissing: Fail").kept(prompt(1, 0, 0)), kept);
        }
    }

    #[test]
    fn a_missing_or_stale_value_passes_by_default() {
        let mut fixture = fixture("LessThan", 70, "");
        assert_eq!(fixture.kept(prompt(1, 0, 0)), [0, 3]);
        fixture.now += Duration::from_secs(1);
        assert_eq!(fixture.kept(prompt(1, 0, 0)), [0, 1, 2, 3]);
    }

    #[test]
    fn with_none_left_the_request_is_refused_unless_the_filter_falls_back() {
        let refused = fixture("LessThan", 0, "onMissing: Fail").try_send(prompt(1, 0, 0));
        assert_eq!(refused.unwrap_err(), Unassigned::FilteredOut);
        let mut falling_back = fixture("LessThan", 0, "onMissing: Fail, fallbackOnEmpty: true");
        assert_eq!(falling_back.kept(prompt(1, 0, 0)).len(), 4);
    }

    #[test]
    fn vllms_failed_transfers_need_no_custom_metric() {
        let failed = |count| Reading { nixl_failures: [count, Some(9), None], ..waiting(0) };
        let plugin = plugin("LessThan", 3, "attribute: NixlFailedTransfers");
        let mut fixture = Fixture::reading(&plugin, [Some(2), Some(3), None].map(failed));
        assert_eq!(fixture.kept(prompt(1, 0, 0)), [0, 2]);
    }
}
