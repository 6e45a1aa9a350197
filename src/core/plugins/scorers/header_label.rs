//! Prefers the endpoints whose label equals a header of the request.

use crate::core::plugins::prelude::*;

#[derive(Debug)]
struct HeaderLabel {
    header: String,
    label: String,
}

pub fn build(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Scorer> {
    Arc::new(HeaderLabel {
        header: parameters.required_text("headerName").unwrap_or_default(),
        label: parameters.required_text("labelKey").unwrap_or_default(),
    })
}

impl Observer for HeaderLabel {}

impl Scorer for HeaderLabel {
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let header = ctx.headers.header(&self.header);
        let Some(wanted) = header.filter(|value| !value.is_empty()) else { return };
        score_each(candidates, scores, |candidate| {
            Some(f64::from(*candidate.endpoint().labels.load().get(&self.label)? == wanted))
        });
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    #[test]
    fn a_worked_example() {
        let plugin = "{type: header-label-affinity-scorer, parameters: {headerName: X-Zone, labelKey: zone}}";
        let mut fixture = Fixture::labelled(plugin, "zone", &["a", "b", ""]);
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [0.0; 3]);
        fixture.headers = vec![("x-zone", "b")];
        assert_eq!(fixture.scores(prompt(1, 0, 0)), [0.0, 1.0, 0.0]);
    }
}
