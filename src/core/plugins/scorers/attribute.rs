//! Scores an attribute by its place in a range: a fixed one, or that of the candidates.

use crate::core::plugins::{attributes::Number, prelude::*};

const DIRECTIONS: [(&str, bool); 2] =
    [("linear_lower_is_better", true), ("linear_higher_is_better", false)];

#[derive(Debug)]
struct Linear {
    attribute: Number,
    is_lower_better: bool,
    fixed_range: Option<(f64, f64)>,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Scorer> {
    let attribute = inputs.attributes().number(parameters, "attributeKey");
    parameters.section("algorithm", |algorithm| {
        algorithm.require("type");
        let is_lower_better = algorithm.choice("type", &DIRECTIONS).unwrap_or_default();
        let fixed_range = algorithm.section("normalization", read_fixed_range);
        Arc::new(Linear { attribute, is_lower_better, fixed_range })
    })
}

fn read_fixed_range(normalization: &mut Fields) -> Option<(f64, f64)> {
    let is_adaptive = normalization.has("adaptiveRange");
    if !normalization.has("fixedRange") {
        return None;
    }
    let (min, max) = normalization.section("fixedRange", |range| {
        (range.number_or("min", ANY_NUMBER, 0.0), range.number_or("max", ANY_NUMBER, 0.0))
    });
    if is_adaptive {
        normalization.error("fixedRange", "and adaptiveRange exclude each other");
    } else if min >= max {
        normalization
            .error("fixedRange", format_args!("needs a min below its max, not {min} and {max}"));
    }
    Some((min, max))
}

impl Observer for Linear {}

impl Scorer for Linear {
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let values: Vec<_> = candidates.iter().map(|c| self.attribute.of(c, ctx)).collect();
        let widen = |(min, max): (f64, f64), &value: &f64| (min.min(value), max.max(value));
        let observed = || values.iter().flatten().fold((f64::MAX, f64::MIN), widen);
        let (min, max) = self.fixed_range.unwrap_or_else(observed);
        // Halved, so that the span of two finite numbers is finite.
        let span = max / 2.0 - min / 2.0;
        for (score, value) in scores.iter_mut().zip(&values) {
            let Some(value) = value else { continue };
            let share = ((value / 2.0 - min / 2.0) / span).clamp(0.0, 1.0);
            *score = match self.is_lower_better {
                _ if span == 0.0 => 1.0,
                true => 1.0 - share,
                false => share,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::core::{plugins::attributes::fixture_with_heat, scheduler::test_support::*};

    fn scores(better: &str, normalization: &str, heats: &[Option<f64>]) -> Vec<f64> {
        let algorithm =
            format!("type: linear_{better}_is_better, normalization: {{{normalization}}}");
        let parameters = format!("attributeKey: heat, algorithm: {{{algorithm}}}");
        let plugin = format!("{{type: endpoint-attribute-scorer, parameters: {{{parameters}}}}}");
        fixture_with_heat(&plugin, heats).scores(prompt(1, 0, 0))
    }

    #[test]
    fn worked_examples() {
        let heats = [Some(-20.0), Some(5.0), Some(80.0), None];
        assert_eq!(scores("lower", "", &heats), [1.0, 0.75, 0.0, 0.0]);
        assert_eq!(scores("higher", "adaptiveRange: {}", &heats), [0.0, 0.25, 1.0, 0.0]);
        assert_eq!(scores("lower", "fixedRange: {max: 50}", &heats), [1.0, 0.9, 0.0, 0.0]);
        assert_eq!(scores("higher", "fixedRange: {min: 0, max: 50}", &heats), [0.0, 0.1, 1.0, 0.0]);
    }

    #[test]
    fn equal_missing_and_extreme_values_have_plain_scores() {
        assert_eq!(scores("lower", "", &[Some(7.0), Some(7.0), None]), [1.0, 1.0, 0.0]);
        assert_eq!(scores("lower", "", &[None, None]), [0.0, 0.0]);
        assert_eq!(scores("higher", "", &[f64::MIN, 0.0, f64::MAX].map(Some)), [0.0, 0.5, 1.0]);
    }
}
