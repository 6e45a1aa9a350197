//! Prefers the endpoints whose label equals a header of the request.

use crate::core::plugins::prelude::*;

#[derive(Debug)]
struct HeaderLabel {
    header: String,
    label: String,
    /// Whether a reply carries its endpoint's label in the same header.
    stamps: bool,
}

pub fn build(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Scorer> {
    let header = parameters.required_text("headerName").unwrap_or_default().to_lowercase();
    let label = parameters.required_text("labelKey").unwrap_or_default();
    let stamps = parameters.report.only_warning(|| parameters.flag_or("stampResponseHeader", true));
    let stamps = stamps && http::HeaderName::try_from(&header).is_ok();
    Arc::new(HeaderLabel { header, label, stamps })
}

impl Observer for HeaderLabel {
    fn reply_headers(&self, assignment: &Assignment, _: Served, add: &mut dyn FnMut(&str, &str)) {
        let labels = assignment.endpoint.labels.load();
        let is_fit = |value: &&String| !value.is_empty() && !value.contains(char::is_control);
        if let Some(value) = labels.get(&self.label).filter(|_| self.stamps).filter(is_fit) {
            add(&self.header, value);
        }
    }
}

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

    #[test]
    fn a_reply_names_its_endpoints_label_unless_told_not_to() {
        for (more, expected) in [("", &["x-zone: a"][..]), ("stampResponseHeader: false", &[])] {
            let parameters = format!("headerName: X-Zone, labelKey: zone, {more}");
            let plugin =
                format!("{{type: header-label-affinity-scorer, parameters: {{{parameters}}}}}");
            let (mut fixture, mut added) =
                (Fixture::labelled(&plugin, "zone", &["a", "", "\n"]), vec![]);
            for index in 0..3 {
                let assignment = fixture.send_to(index, prompt(1, 0, 0));
                let scorer = fixture.policy.observers().next().unwrap();
                scorer.reply_headers(&assignment, Err(""), &mut |k, v| {
                    added.push(format!("{k}: {v}"))
                });
            }
            assert_eq!(added, expected);
        }
    }
}
