//! Checks a default that `plugins.yaml` states against what the loader builds.

use regex::Regex;
use serde_json::{Value, json};

use super::parameters::{Parameter, load, with};

/// Whether, in one of the configs, `default` builds the same as no value, and another value does not.
pub fn holds(
    kind: &str,
    configs: &[Value],
    path: &str,
    parameter: &Parameter,
    default: &Value,
) -> bool {
    let path = format!("plugins[].parameters.{path}");
    let other = match default {
        Value::Bool(flag) => json!(!flag),
        Value::Number(number) => json!(number.as_f64().unwrap() as u64 + 7),
        _ => json!(parameter.choices.iter().find(|&choice| default != choice).unwrap_or(&"7s")),
    };
    // The text of a plugin's settings tells whether a value was written out.
    let settings = Regex::new(r#"settings: "(\\.|[^"\\])*""#).unwrap();
    configs.iter().chain([&json!({})]).any(|config| {
        let build = |value: &Value| {
            let config = with(config.clone(), "plugins[].type", kind.into());
            let config = load(with(config, &path, value.clone()))?;
            Some(settings.replace_all(&format!("{config:?}"), "").into_owned())
        };
        let usual = build(&Value::Null);
        usual.is_some() && usual == build(default) && usual != build(&other)
    })
}
