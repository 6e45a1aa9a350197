//! Finds a type's parameters by loading it, again with each value that could reveal more of them.

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Value, json};

use crate::config::{Config, PolicyChoice};
use crate::support::yaml::{
    Report,
    survey::{self, Fact},
};
use crate::testing::reference::quoted;

const FLAG: &str = "true or false";

#[derive(Default)]
pub struct Parameter {
    pub takes: Option<String>,
    pub choices: Vec<&'static str>,
    pub default: Option<String>,
    /// True only if it is required whatever the other parameters are.
    pub is_required: bool,
    /// The reason, if it had no effect with any of the other parameters.
    pub no_effect: Option<String>,
}

/// The parameters by their paths, such as `conditions[].metric`.
pub fn of(kind: &str) -> BTreeMap<String, Parameter> {
    let mut found = BTreeMap::<String, Parameter>::new();
    let mut untried = VecDeque::from([json!({})]);
    while let Some(given) = untried.pop_front() {
        let asked = facts_about(kind, &given);
        let has_revealed_more = asked.keys().any(|path| !found.contains_key(path));
        for (path, facts) in asked {
            if has_revealed_more {
                let values = facts.iter().flat_map(values_to_try);
                untried.extend(values.map(|value| with(given.clone(), &path, value)));
            }
            let is_new = !found.contains_key(&path);
            found.entry(path).or_default().learn(facts, is_new);
        }
    }
    found
}

/// Loads a config, given without its preamble, with flow control on.
pub fn load(mut document: Value) -> Option<Config> {
    document["apiVersion"] = "llm-d.ai/v1".into();
    document["kind"] = "EndpointPickerConfig".into();
    document["featureGates"] = json!(["flowControl"]);
    Config::load(&document.to_string(), PolicyChoice::Config, None, &Report::default())
}

/// Sets the field at `path`. In a list, that is the first item's.
pub fn with(mut document: Value, path: &str, value: Value) -> Value {
    let place = path.split('.').fold(&mut document, |parent, key| match key.strip_suffix("[]") {
        Some(key) => {
            if !parent[key].is_array() {
                parent[key] = json!([{}]);
            }
            &mut parent[key][0]
        }
        None => &mut parent[key],
    });
    *place = value;
    document
}

fn facts_about(kind: &str, given: &Value) -> BTreeMap<String, Vec<Fact>> {
    let document = json!({"plugins": [{"type": kind, "parameters": given}]});
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for (path, fact) in survey::record(|| drop(load(document))) {
        if let Some(path) = path.strip_prefix("plugins[].parameters.") {
            all.entry(path.to_owned()).or_default().push(fact);
        }
    }
    // A derived setting has a default, but cannot be given.
    all.retain(|_, facts| facts.contains(&Fact::Asked));
    all
}

fn values_to_try(fact: &Fact) -> Vec<Value> {
    match fact {
        Fact::Asked => vec![json!({})],
        Fact::ListOfMappings => vec![json!([{}])],
        Fact::OneOf(choices) => choices.iter().map(|&choice| choice.into()).collect(),
        Fact::Takes(kind) if kind == FLAG => vec![true.into(), false.into()],
        Fact::Takes(kind) if kind.ends_with("URL") => vec!["https://localhost".into()],
        _ => Vec::new(),
    }
}

impl Parameter {
    fn learn(&mut self, facts: Vec<Fact>, is_new: bool) {
        self.is_required = (is_new || self.is_required) && facts.contains(&Fact::Required);
        let never_had_effect = self.no_effect.take().is_some() || is_new;
        for fact in facts {
            match fact {
                Fact::Takes(kind) => {
                    self.takes = self.takes.take().filter(|known| known != "text").or(Some(kind))
                }
                Fact::OneOf(choices) => {
                    (self.takes, self.choices) = (Some(quoted(&choices)), choices)
                }
                Fact::ListOfMappings => self.takes = Some("a list".into()),
                Fact::Default(value) => _ = self.default.get_or_insert(value),
                Fact::NoEffect(reason) if never_had_effect => self.no_effect = Some(reason),
                Fact::Asked | Fact::Required | Fact::NoEffect(_) => {}
            }
        }
    }
}
