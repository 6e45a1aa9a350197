//! Keeps endpoints by their labels.

use std::collections::BTreeSet;

use kube::core::{Expression, Selector, SelectorExt as _};

use crate::core::{
    plugins::prelude::*,
    pool::{DECODING_ROLES, ENCODING_ROLES, PREFILLING_ROLES},
};

#[derive(Debug)]
struct ByRole {
    roles: &'static [&'static str],
    or_none: bool,
}

#[derive(Debug)]
struct ByLabel {
    key: String,
    values: BTreeSet<String>,
    allows_no_label: bool,
}

pub fn build_decode(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Filter> {
    Arc::new(ByRole { roles: DECODING_ROLES, or_none: true })
}

pub fn build_prefill(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Filter> {
    Arc::new(ByRole { roles: PREFILLING_ROLES, or_none: false })
}

pub fn build_encode(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Filter> {
    Arc::new(ByRole { roles: ENCODING_ROLES, or_none: false })
}

impl Observer for ByRole {}

impl Filter for ByRole {
    fn filter(&self, _: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        candidates.retain(|candidate| candidate.endpoint().has_role(self.roles, self.or_none));
    }
}

pub fn build_by_label(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Filter> {
    let key = parameters.required_text("label").unwrap_or_default();
    let values = values_of(parameters, "validValues");
    let allows_no_label = parameters.flag_or("allowsNoLabel", false);
    if values.is_empty() && !allows_no_label {
        parameters.error("validValues", "is required, unless allowsNoLabel is true");
    }
    Arc::new(ByLabel { key, values, allows_no_label })
}

impl Observer for ByLabel {}

impl Filter for ByLabel {
    fn filter(&self, _: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        candidates.retain(|candidate| match candidate.endpoint().labels.load().get(&self.key) {
            Some(value) => self.values.contains(value),
            None => self.allows_no_label,
        });
    }
}

pub fn build_selector(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Filter> {
    Arc::new(read_label_selector(parameters))
}

pub fn read_label_selector(parameters: &mut Fields) -> Selector {
    let labels = parameters.labels("matchLabels").into_iter();
    let equalities = labels.map(|(key, value)| Expression::Equal(key, value));
    let expressions = parameters.sections("matchExpressions", read_expression);
    Selector::from_iter(equalities.chain(expressions))
}

fn read_expression(fields: &mut Fields) -> Option<Expression> {
    type Operator = fn(String, BTreeSet<String>) -> Expression;
    let operators: [(_, (Operator, _)); 4] = [
        ("In", (Expression::In, true)),
        ("NotIn", (Expression::NotIn, true)),
        ("Exists", (|key, _| Expression::Exists(key), false)),
        ("DoesNotExist", (|key, _| Expression::DoesNotExist(key), false)),
    ];
    let (key, values) = (fields.required_text("key"), values_of(fields, "values"));
    fields.require("operator");
    let (operator, takes_values) = fields.choice("operator", &operators)?;
    if values.is_empty() == takes_values {
        fields.error("values", "must be given with In and NotIn, and only with those");
    }
    Some(operator(key?, values))
}

fn values_of(fields: &mut Fields, key: &'static str) -> BTreeSet<String> {
    fields.texts(key).into_iter().map(|(text, _)| text).collect()
}

impl Observer for Selector {}

impl Filter for Selector {
    fn filter(&self, _: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        candidates.retain(|candidate| self.matches(&candidate.endpoint().labels.load()));
    }
}

#[cfg(test)]
mod tests {
    use crate::core::{pool::ROLE, scheduler::test_support::*};

    #[test]
    fn worked_examples() {
        let roles = ["decode", "prefill", "both", "encode-prefill", ""];
        let selector =
            |parameters| format!("type: label-selector-filter, parameters: {parameters}");
        let expression =
            |rest| selector(format!("{{matchExpressions: [{{key: {ROLE}, {rest}}}]}}"));
        for (plugin, kept) in [
            ("type: decode-filter".into(), &[0, 2, 4][..]),
            ("type: prefill-filter".into(), &[1, 2, 3]),
            ("type: encode-filter".into(), &[3]),
            (format!("type: by-label, parameters: {{label: {ROLE}, validValues: [both]}}"), &[2]),
            (selector(format!("{{matchLabels: {{{ROLE}: prefill}}}}")), &[1]),
            (expression("operator: NotIn, values: [decode, both]"), &[1, 3, 4]),
            (expression("operator: In, values: [decode, both]"), &[0, 2]),
            (expression("operator: Exists"), &[0, 1, 2, 3]),
            (expression("operator: DoesNotExist"), &[4]),
        ] {
            let mut fixture = Fixture::labelled(&format!("{{{plugin}}}"), ROLE, &roles);
            assert_eq!(fixture.kept(prompt(1, 0, 0)), kept, "{plugin}");
        }
    }
}
