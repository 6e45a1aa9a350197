//! Scores an attribute that is text, such as a GPU's model, from a table of weights.

use std::collections::BTreeMap;

use crate::core::plugins::prelude::*;

#[derive(Debug)]
struct Weights {
    /// `None` if nothing produces the attribute.
    label: Option<String>,
    scores: BTreeMap<String, f64>,
    /// The score of a value that is missing or not in the table.
    lowest: f64,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Scorer> {
    let label = inputs.attributes().label(parameters, "attributeKey");
    let written = parameters.labels("weights");
    if written.is_empty() {
        parameters.error("weights", "is required");
    }
    let read = |(value, text): (String, String)| {
        let weight = text.trim().parse().ok().filter(|weight| POSITIVE.contains(weight));
        if weight.is_none() {
            let problem = format_args!("must be numbers above 0, but {value:?} has {text:?}");
            parameters.error("weights", problem);
        }
        Some((value, weight?))
    };
    let mut scores: BTreeMap<_, f64> = written.into_iter().filter_map(read).collect();
    let highest = scores.values().copied().fold(0.0, f64::max);
    scores.values_mut().for_each(|weight| *weight /= highest);
    Arc::new(Weights { label, lowest: scores.values().copied().fold(1.0, f64::min), scores })
}

impl Observer for Weights {}

impl Scorer for Weights {
    fn score(&self, _: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        score_each(candidates, scores, |candidate| {
            let labels = candidate.endpoint().labels.load();
            let listed = self.label.as_ref().and_then(|label| self.scores.get(labels.get(label)?));
            Some(listed.copied().unwrap_or(self.lowest))
        });
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    #[test]
    fn a_worked_example() {
        let plugins = "{type: endpoint-attribute-weight-scorer, parameters: \
                       {attributeKey: gpu, producer: mine, weights: {H100: 4, A100: 2, L4: 1}}}, \
                       {type: label-producer, name: mine, parameters: \
                       {labels: [{label: product, attributeKey: gpu}]}}";
        let mut fixture = Fixture::labelled(plugins, "product", &["A100", "H100", "L4", "T4", ""]);
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [0.5, 1.0, 0.25, 0.25, 0.25]);
    }
}
